"""The figure of `./run_sweep.sh findings`: a panel for each claim, the paper's in grey."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

import utm
from utm_extras import figures, results
from utm_extras.results import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

PAPER_STYLE: utm.Record = {"color": "0.45", "marker": "x", "linestyle": ":"}
PAPER_LOOPS = 18
PAPER_PONDER = {"no cost": (17.1, 56.9), "warm-up": (11.4, 57.0), "no warm-up": (3.7, 3.8)}
PAPER_BY_LOOP = {18: 52, 36: 66}
VARIED = ["memory_tokens", "router_init_bias", "ponder_lambda", "lambda_warmup_steps", "steps"]
VARIED += ["cell_embedding", "blind_memory"]
PUZZLES_BY_LOOP = 512


class Sweep:
    """The runs of the sweep, found by how they differ from its base run."""

    def __init__(self, runs: list[Result]) -> None:
        shallow = [run for run in runs if run.config.router_init_bias >= 0]
        utm.require(shallow, "these are not the runs of `./run_sweep.sh findings`")
        self.runs = runs
        self.base = vars(shallow[0].config) | {"router_init_bias": utm.Config.router_init_bias}

    def seeds(self, **changes: object) -> list[Result]:
        wanted = self.base | changes
        return [
            r for r in self.runs if all(vars(r.config)[name] == wanted[name] for name in VARIED)
        ]

    def values(self, name: str) -> list:
        return sorted({vars(run.config)[name] for run in self.runs})


def percent(runs: list[Result]) -> list[float]:
    return [100 * run.scores["exact_match"] for run in runs]


def plot_curves(axes: Axes, runs: list[Result], name: str, colour: str, label: str) -> None:
    """A line for each seed, and one entry in the legend."""
    unit = 100 if name == "eval_exact_match" else 1
    for index, run in enumerate(runs):
        steps, values = figures.curve(run, name)
        axes.plot(steps, unit * np.array(values), colour, lw=1, label=None if index else label)
    axes.set_xlabel("training step")


def plot_memory(axes: Axes, sweep: Sweep) -> None:
    paper = results.PAPER["paper"]
    ours = {T: percent(sweep.seeds(memory_tokens=T)) for T in sweep.values("memory_tokens")}
    for T, values in ours.items():
        axes.plot([T] * len(values), values, "C0o", alpha=0.6)
    axes.plot(list(ours), [np.mean(values) for values in ours.values()], "C0-", label="ours")
    axes.plot(list(paper), list(paper.values()), label="paper", **PAPER_STYLE)
    axes.set_xscale("symlog", linthresh=1, base=2)
    ticks = sorted({*ours, *paper})
    axes.set_xticks(ticks, map(str, ticks))
    axes.set(title="1. Memory is needed", xlabel="memory tokens T", ylabel="exact match %")
    axes.set_xlim(-0.3, None)


def plot_longer(axes: Axes, sweep: Sweep) -> None:
    for T, colour in ((sweep.base["memory_tokens"], "C0"), (0, "C3")):
        runs = sweep.seeds(memory_tokens=T, steps=max(sweep.values("steps")))
        plot_curves(axes, runs, "eval_exact_match", colour, f"T = {T}")
    axes.set(title="1. The same, trained for longer", ylabel="exact match %")


def plot_trap(halts: Axes, gradients: Axes, sweep: Sweep) -> None:
    for bias, colour in zip(sweep.values("router_init_bias"), ("C0", "C1", "C3")):
        runs = sweep.seeds(router_init_bias=bias)
        label = f"bias {bias:+g}: {np.mean(percent(runs)):.0f}% solved"
        plot_curves(halts, runs, "mean_halt", colour, label)
        plot_curves(gradients, runs, "router_grad_norm", colour, f"bias {bias:+g}")
    halts.plot([], [], " ", label="paper, T = 8: 57% at -3, 5% at 0")
    halts.set(title="2. The router trap", ylabel="mean halt", ylim=(-1, None))
    gradients.set(title="2. The router's gradient", ylabel="norm", yscale="log")


def plot_ponder(axes: Axes, sweep: Sweep) -> None:
    K = sweep.base["max_ponder_steps"]
    for index, cost in enumerate(sweep.values("ponder_lambda")):
        for warmup in sweep.values("lambda_warmup_steps"):
            runs = sweep.seeds(ponder_lambda=cost, lambda_warmup_steps=warmup)
            if runs:
                shares = [run.scores["mean_halt"] / K for run in runs]
                label = f"λ = {cost:g}" + (", warm-up" if warmup else "")
                fill = "none" if cost and not warmup else f"C{index}"
                axes.plot(shares, percent(runs), f"C{index}o", mfc=fill, label=label)
    for name, (halt, solved) in PAPER_PONDER.items():
        axes.plot(halt / PAPER_LOOPS, solved, **PAPER_STYLE)
        note = f"paper,\n{name}"
        axes.text(halt / PAPER_LOOPS, solved + 2, note, ha="center", color="0.45", fontsize=8)
    axes.set(title="3. The ponder cost", xlabel="mean halt / K", ylabel="exact match %")
    axes.set_xlim(0, 1.05)


def plot_loops(axes: Axes, sweep: Sweep) -> None:
    """Each loop's own state, as in the paper, and not the blend."""
    K = sweep.seeds()[0].config.max_ponder_steps
    shares = np.arange(1, 3 * K + 1) / K
    for index, result in enumerate(sweep.seeds()):
        puzzles = utm.test_data(result.run).test[:PUZZLES_BY_LOOP]
        guesses = figures.guesses_by_loop(result.run.load(), puzzles, 3 * K)
        solved = 100 * (guesses == puzzles[:, 1]).all(axis=2).mean(axis=1)
        axes.plot(shares, solved, "C0", lw=1, label=None if index else "ours")
        at = ", ".join(f"{solved[loops - 1]:.1f}% at {loops}" for loops in (K, 2 * K, 3 * K))
        print(f"Seed {result.config.seed}, by loop: {at}")
    paper = np.array(list(PAPER_BY_LOOP)) / PAPER_LOOPS
    axes.plot(paper, list(PAPER_BY_LOOP.values()), label="paper", **PAPER_STYLE)
    axes.set(title="4. More loops at test time", xlabel="loops / K", ylabel="exact match %")


def plot_controls(axes: Axes, sweep: Sweep) -> None:
    controls = {
        "no memory, told positions": ("C2", sweep.seeds(memory_tokens=0, cell_embedding=True)),
        "memory": ("C0", sweep.seeds()),
        "memory without position": ("C1", sweep.seeds(blind_memory=True)),
        "no memory": ("C3", sweep.seeds(memory_tokens=0)),
    }
    for label, (colour, runs) in controls.items():
        plot_curves(axes, runs, "eval_exact_match", colour, label)
    axes.set(title="5. What memory is for (not in the paper)", ylabel="exact match %")


def plot_findings(figure: Figure, runs: list[Result]) -> None:
    sweep = Sweep(runs)
    figure.set_size_inches(14, 7.5)
    panels = figure.subplot_mosaic("abcd;efgg")
    plot_memory(panels["a"], sweep)
    plot_longer(panels["b"], sweep)
    plot_trap(panels["c"], panels["d"], sweep)
    plot_ponder(panels["e"], sweep)
    plot_loops(panels["f"], sweep)
    plot_controls(panels["g"], sweep)
    for name, axes in panels.items():
        axes.legend(fontsize=8)
        if name not in "cd":
            axes.set_ylim(-3, 103)
