"""The figure of `./run_sweep.sh findings`: a panel for each claim, the paper's result in grey."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

import utm
from utm_extras.commands import figures
from utm_extras.commands.results import Result
from utm_extras.data import retest

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

PAPER_STYLE: utm.Record = {"color": "0.45", "marker": "x", "linestyle": "", "label": "the paper"}
PAPER_LOOPS = 18
PAPER_MEMORY = [56.6, 57.7, 57.9]  # Each seed's exact match with T = 8,
PAPER_NO_MEMORY = [2.3, 2.6, 2.7]
PAPER_SHALLOW = [7.3, 3.3, 4.1]  # and with T = 8 from a bias of 0
PAPER_PONDER = {"no cost": (17.1, 56.9), "warm-up": (11.4, 57.0), "no warm-up": (3.7, 3.8)}
PAPER_BY_LOOP = {17: 52, 36: 66}
VARIED = ["memory_tokens", "router_init_bias", "ponder_lambda", "lambda_warmup_steps"]
VARIED += ["cell_embedding", "blind_memory"]


class Sweep:
    """The runs of the sweep, found by how they differ from its base run."""

    def __init__(self, runs: list[Result]) -> None:
        shallow = [run for run in runs if run.config.router_init_bias >= 0]
        utm.require(shallow, "these are not the runs of `./run_sweep.sh findings`")
        self.runs = sorted(runs, key=lambda run: run.config.seed)
        self.base = dict(vars(shallow[0].config))
        self.base["router_init_bias"] = utm.Config.router_init_bias

    def seeds(self, **changes: object) -> list[Result]:
        wanted = self.base | changes
        return [r for r in self.runs if all(vars(r.config)[k] == wanted[k] for k in VARIED)]

    def values(self, name: str) -> list:
        return sorted({vars(run.config)[name] for run in self.runs})


def percent(runs: list[Result]) -> list[float]:
    return [100 * run.scores["exact_match"] for run in runs]


def plot_seeds(axes: Axes, title: str, columns: dict[str, tuple[list[Result], list]]) -> None:
    """For each setting, a dot for each of our seeds beside a cross for each of the paper's."""
    for x, (runs, papers) in enumerate(columns.values()):
        axes.plot(x + np.linspace(-0.25, 0, len(runs)), percent(runs), "C0o", label="ours")
        axes.plot(x + np.linspace(0.12, 0.25, len(papers)), papers, **PAPER_STYLE)
    axes.set_xticks(range(len(columns)), columns)
    axes.set(title=title, ylabel="exact match %", xlim=(-0.5, len(columns) - 0.5), ylim=(-4, 104))


def plot_ponder(axes: Axes, sweep: Sweep) -> None:
    K = sweep.base["max_ponder_steps"]
    costs = sorted({(r.config.ponder_lambda, r.config.lambda_warmup_steps) for r in sweep.runs})
    for cost, warmup in costs:
        runs = sweep.seeds(ponder_lambda=cost, lambda_warmup_steps=warmup)
        label = f"λ = {cost:g}" + (", warm-up" if warmup else "")
        axes.plot([run.scores["mean_halt"] / K for run in runs], percent(runs), "o", label=label)
    for name, (halt, solved) in PAPER_PONDER.items():
        axes.plot(halt / PAPER_LOOPS, solved, **PAPER_STYLE)
        axes.text(halt / PAPER_LOOPS, solved + 4, name, ha="center", color="0.45", fontsize=9)
    axes.set(title="3. The ponder cost", xlabel="mean halt / K", ylabel="exact match %")
    axes.set(xlim=(0, 1.05), ylim=(-4, 104))


def deduction_rounds(questions: np.ndarray) -> np.ndarray:
    """(rows, 36): the round of `utm.deduce` in which each cell becomes known. A clue has 0."""
    known = (questions.T[:, None] == utm.DIGITS[:, None]).reshape(*utm.GRID, -1)
    rounds = np.zeros(questions.shape, int)
    for _ in range(utm.ROUNDS):
        rounds += ~known.any(axis=4).reshape(36, -1).T
        known = utm.deduce(known)
    return rounds


def plot_thinking(longer: Axes, by_round: Axes, sweep: Sweep) -> None:
    """Each loop's own guess, as in the paper, and not the blend. Its figures are printed too."""
    K = sweep.base["max_ponder_steps"]
    for result in sweep.seeds():
        model = figures.as_trained(result.run)
        puzzles = retest.own_data(result.run).test[: result.config.test_puzzles or None]
        guesses, halts = figures.watch_all(model, puzzles, 3 * K)
        right = guesses == puzzles[:, 1]  # (loops, rows, L)
        solved = 100 * right.all(axis=2).mean(axis=1)
        longer.plot(np.arange(1, 3 * K + 1) / K, solved, "C0", lw=1, label="ours")
        at = ", ".join(f"{solved[n - 1]:.1f}% at {n}" for n in (K, 3 * K // 2, 2 * K, 3 * K))
        print(f"Seed {result.config.seed}, by loop: {at}")

        if puzzles.shape[2] == 36:
            rounds = deduction_rounds(puzzles[:, 0])
            rounds[~right[K - 1].all(axis=1)] = -1  # Only the puzzles that K loops solve
            stays_right = 1 + K - np.logical_and.accumulate(right[K - 1 :: -1]).sum(axis=0)
            lines = {"right from loop": stays_right, "halts at loop": np.minimum(halts, K)}
            for colour, (label, loops) in zip(("C0", "C1"), lines.items()):
                means = {n: loops[rounds == n].mean() for n in np.unique(rounds[rounds >= 0])}
                by_round.plot(list(means), list(means.values()), colour, lw=1, label=label)
                print(f"  {label}, by round:", *(f"{mean:.1f}" for mean in means.values()))

    shares = np.array(list(PAPER_BY_LOOP)) / PAPER_LOOPS
    longer.plot(shares, list(PAPER_BY_LOOP.values()), **PAPER_STYLE)
    longer.set(title="4. More loops at test time", xlabel="loops / K", ylabel="exact match %")
    by_round.set(title="6. Do harder cells take longer?", ylabel="mean loop", ylim=(0, K + 1))
    by_round.set_xlabel("round in which the cell can be deduced (0: a clue)")


def plot_findings(figure: Figure, runs: list[Result]) -> None:
    sweep = Sweep(runs)
    figure.set_size_inches(9, 9.5)
    memory, trap, ponder, longer, control, by_round = figure.subplots(3, 2).flat
    T = f"T = {sweep.base['memory_tokens']}"
    columns = {"T = 0": (sweep.seeds(memory_tokens=0), PAPER_NO_MEMORY)}
    columns[T] = (sweep.seeds(), PAPER_MEMORY)
    plot_seeds(memory, "1. Is memory needed?", columns)

    papers = {utm.Config.router_init_bias: PAPER_MEMORY, 0: PAPER_SHALLOW}
    biases = sweep.values("router_init_bias")
    starts = {f"bias {b:g}": (sweep.seeds(router_init_bias=b), papers.get(b, [])) for b in biases}
    plot_seeds(trap, "2. A shallow start is a trap", starts)
    plot_ponder(ponder, sweep)
    plot_thinking(longer, by_round, sweep)

    controls: dict = {name: (runs, []) for name, (runs, _) in columns.items()}
    told = sweep.seeds(memory_tokens=0, cell_embedding=True)
    controls["T = 0, and each\ncell told its place"] = (told, [])
    plot_seeds(control, "5. What memory is for", controls)
    for axes in figure.axes:
        lines = {line.get_label(): line for line in axes.lines if np.size(line.get_xdata())}
        place: Any = "center left" if axes in (memory, control) else "best"
        axes.legend(handles=list(lines.values()), fontsize=9, loc=place)
