"""The figures of `report`: runs side by side, and the inside of one model."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING

import jax
import numpy as np
from jax import Array

import utm
from utm import BLANK, PAD
from utm_extras.commands import results
from utm_extras.commands.results import Result
from utm_extras.data import retest
from utm_extras.data.grids import box_shape
from utm_extras.data.task import task_of
from utm_extras.scoring import paths

if TYPE_CHECKING:  # matplotlib is optional.
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure

CURVES = {
    "eval_exact_match": "test exact match",
    "eval_cell_accuracy": "test cell accuracy",
    "loss": "training loss",
    "mean_halt": "mean halt",
    "router_grad_norm": "norm of the router's gradient",
}
CELLS_TESTED = 256 * 81  # For accuracy by loop: 256 Sudoku, or fewer longer puzzles,
LOOPS_TESTED = 256 * 48  # or fewer that think for long,
PAIRS_AT_ONCE = 16 * 81**2  # in batches whose attention is no larger than that of 16 Sudoku
HEADS_IN_A_ROW = 4
SNAPSHOTS = 4
MAZE_COLOURS = {
    "#": (0.2,) * 3,
    " ": (1,) * 3,
    "S": (0, 0.7, 0),
    "G": (1, 0, 0),
    "o": (0.4, 0.6, 1),
}


def plain(text: str) -> str:
    """matplotlib would read a path with $ in it as mathematics."""
    return text.replace("$", r"\$")


def curve(result: Result, name: str) -> tuple[list[int], list[float]]:
    records = [record for record in result.history if name in record]
    return [record["step"] for record in records], [record[name] for record in records]


def plot_runs(figure: Figure, groups: list[list[Result]]) -> None:
    """Exact match against T, and the curves. The trap shows as a low halt and a quiet router."""
    figure.set_size_inches(13, 7.5)
    by_memory, *panels = figure.subplots(2, 3).flat
    by_memory.set(xlabel="memory tokens T", ylabel="final exact match")
    by_memory.set_xticks(sorted({seeds[0].config.memory_tokens for seeds in groups}))
    labels = [results.label(seeds[0], groups).split(" --") for seeds in groups]
    common = set.intersection(*map(set, labels))
    for index, (seeds, words) in enumerate(zip(groups, labels)):
        T = seeds[0].config.memory_tokens
        finished = seeds[0].finished
        label = ", ".join([f"T = {T}", *(w for w in words if w not in common or "UNFINISHED" in w)])
        finals = [result.scores["exact_match"] for result in seeds if finished]
        by_memory.plot([T] * len(finals), finals, f"C{index}o", label=plain(label))
        for axes, (name, title) in zip(panels, CURVES.items()):
            for result in seeds:
                style = f"C{index}.-" if finished else f"C{index}.--"
                axes.plot(*curve(result, name), style, markersize=2, linewidth=1)
            axes.set(xlabel="training step", ylabel=title)
    panels[-1].set_yscale("symlog", linthresh=1e-3)
    figure.legend(loc="outside upper center", ncols=3)


def as_trained(run: utm.Run) -> utm.Model:
    """A run's model, unless an edit since would pass other scores off as that run's."""
    model = run.load()
    then = run.record()["code"].get(utm.VERSIONS)
    edited = then and then[0] != utm.program(model.config, model.task)
    utm.require(not edited, f"the code has been edited since {run.folder} was trained")
    return model


@functools.partial(jax.jit, static_argnames="loops")
def watch(model: utm.Model, questions: Array, loops: int) -> tuple[Array, Array]:
    """Each loop's own guess, not the blend, (loops, B, L), and each cell's halting step."""
    thought, trace = model(questions, loops)
    halts = thought.steps[:, model.config.memory_tokens :]
    return trace["logits"].argmax(axis=-1).astype(questions.dtype), halts


def watch_all(model: utm.Model, puzzles: np.ndarray, loops: int) -> tuple[np.ndarray, np.ndarray]:
    B = max(1, PAIRS_AT_ONCE // puzzles.shape[2] ** 2)
    rows = np.arange(-(-len(puzzles) // B) * B).reshape(-1, B) % len(puzzles)
    guesses, halts = zip(*(watch(model, puzzles[batch, 0], loops) for batch in rows))
    return np.concatenate(guesses, axis=1)[:, : len(puzzles)], np.concatenate(halts)[: len(puzzles)]


@jax.jit
def mean_attention(model: utm.Model, questions: Array) -> Array:
    _, trace = model.ponder(questions, model.config.max_ponder_steps, trace=True)
    return trace["attention"].mean(axis=0)  # (H, N, N)


def draw_grid(axes: Axes, numbers: np.ndarray, shades: np.ndarray, **colours: object) -> None:
    """A number, unless it is 0, on a shade in each cell, and heavy lines around the boxes."""
    side = math.isqrt(len(numbers))
    height, width = box_shape(side)
    axes.imshow(shades.reshape(side, side, *shades.shape[1:]), extent=(0, side, side, 0), **colours)  # type: ignore
    for cell, number in enumerate(numbers):
        row, column = divmod(cell, side)
        text = f"{number:.0f}" if number else ""
        axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", fontsize=8)
    for line in range(side + 1):
        axes.axhline(line, color="k", linewidth=0.3 if line % height else 1.8)
        axes.axvline(line, color="k", linewidth=0.3 if line % width else 1.8)
    axes.set(xticks=[], yticks=[])


def plot_solving(
    figure: SubFigure, puzzle: np.ndarray, guesses: np.ndarray, halts: np.ndarray
) -> None:
    """A puzzle at a few loops up to the one that solves it, and its halting map."""
    question, answer = puzzle
    last = (guesses == answer).all(axis=1).argmax() or len(guesses) - 1
    *snapshots, halting = figure.subplots(1, SNAPSHOTS + 1)
    for axes, t in zip(snapshots, np.linspace(0, last, SNAPSHOTS).astype(int)):
        shades = np.where((question == BLANK)[:, None], (1, 1, 1), (0.8, 0.8, 0.8))
        shades[guesses[t] != answer] = (1, 0.7, 0.7)
        draw_grid(axes, np.maximum(guesses[t], BLANK) - BLANK, shades)
        axes.set(title=f"loop {t + 1}", xlabel="grey: clue, pink: wrong")
    draw_grid(halting, halts, halts, cmap="Blues", vmin=0, vmax=1.6 * halts.max())
    halting.set(title="halting map", xlabel="the loops that each cell ran")


def plot_maze(figure: SubFigure, grids: np.ndarray) -> None:
    """The model's path at a few loops, and last the labelled one: (loops + 1, side, side)."""
    last = (grids[:-1] == grids[-2]).all(axis=(1, 2)).argmax()  # From here it has its final answer.
    shown = {f"loop {t + 1}": t for t in np.linspace(0, last, SNAPSHOTS).astype(int)}
    shown["label"] = -1
    for axes, (title, t) in zip(figure.subplots(1, len(shown)), shown.items()):
        axes.imshow([[MAZE_COLOURS.get(cell, (1, 0, 1)) for cell in row] for row in grids[t]])
        axes.set(title=title, xticks=[], yticks=[], xlabel="green: start, red: goal")


def plot_attention(figure: SubFigure, attention: np.ndarray, T: int) -> None:
    """Square roots, so that faint weights show. Red lines part the memory from the cells."""
    H, N, _ = attention.shape
    ticks = {T / 2: "memory", (T + N) / 2: "cells"} if T else {N / 2: "cells"}
    for head, weights in enumerate(attention):
        axes = figure.add_subplot(math.ceil(H / HEADS_IN_A_ROW), min(H, HEADS_IN_A_ROW), head + 1)
        axes.imshow(weights**0.5, extent=(0, N, N, 0))
        axes.set(title=f"head {head}", xlabel="key", ylabel="query")
        axes.set_xticks(list(ticks), ticks.values())
        axes.set_yticks(list(ticks), ticks.values(), rotation=90, va="center")
        axes.axhline(T, color="red", linewidth=bool(T))
        axes.axvline(T, color="red", linewidth=bool(T))


def plot_model(figure: Figure, run: utm.Run) -> None:
    """Accuracy by loop, to twice the trained depth; a puzzle being solved; attention by head."""
    data = retest.own_data(run)
    model = as_trained(run)
    task = task_of(model)
    T = model.config.memory_tokens
    depth = retest.settings(run).segments * model.config.max_ponder_steps
    count = min(CELLS_TESTED // data.test.shape[2], math.ceil(LOOPS_TESTED / (2 * depth)))
    puzzles = data.test[utm.test_rows(model.config, data, count)]
    guesses, halts = watch_all(model, puzzles, 2 * depth)
    solved = ((guesses == puzzles[:, 1]) | (puzzles[:, 1] == PAD)).all(axis=2)  # (loops, B)
    few = max(1, PAIRS_AT_ONCE // puzzles.shape[2] ** 2)
    attention = np.array(mean_attention(model, puzzles[:few, 0]))

    heads = 3.3 * math.ceil(len(attention) / HEADS_IN_A_ROW)
    is_maze = paths.are_mazes(task, puzzles[:, 0])
    heights = [2.6, 2.8 if task.sudoku or is_maze else 0.01, heads or 0.01]
    figure.set_size_inches(12, sum(heights))
    top, middle, bottom = np.ravel(figure.subfigures(3, height_ratios=heights))  # type: ignore
    axes = top.add_subplot(title=plain(f"{run.folder.name}, step {max(run.checkpoints()):,}"))
    axes.plot(np.arange(len(solved)) + 1, solved.mean(axis=1))
    axes.set(xlabel=f"loop (trained on {depth})", ylabel=f"exact match of {len(puzzles)}")
    shown = solved.argmax(axis=0).argmax()  # The one that took longest to solve
    if task.sudoku:
        as_tested = np.minimum(halts[shown], depth)
        plot_solving(middle, puzzles[shown], guesses[:, shown], as_tested)
    if is_maze:
        plot_maze(middle, paths.as_grids(task, np.vstack([guesses[:, shown], puzzles[shown, 1]])))
    plot_attention(bottom, attention, T)
