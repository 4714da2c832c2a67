"""`solve`: answer your own questions with a trained run, or a Sudoku with the shipped weights."""

import argparse
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import utm
from utm import BLANK, FIRST_DIGIT, PAD, Record, require
from utm_extras.commands.parsing import LOADING, parse
from utm_extras.data import retest, strings, sudoku
from utm_extras.data.grids import box_shape
from utm_extras.data.puzzles import read_any_size, read_puzzles
from utm_extras.data.tables import Row, decode, refuse
from utm_extras.data.task import BYTES, SYMBOLS, sudoku_task
from utm_extras.runs import pods
from utm_extras.scoring import paths, scores
from utm_extras.settings import MAX_LENGTH, Settings

SHIPPED = Path(__file__).parents[1] / "shipped"  # A run folder with only its averaged weights
Text = str | os.PathLike | Sequence[str]


class Solution(NamedTuple):
    puzzle: str
    grid: str  # The clues and the model's digits, or its answer to a maze, a string or a prompt
    solved: bool | None  # A check of the rules, made afterwards. Strings and text have none.
    loops: int


def read_text(puzzles: Text) -> str:
    if not isinstance(puzzles, str | os.PathLike):
        return "\n".join(puzzles)
    is_file = puzzles == "-" or isinstance(puzzles, os.PathLike) or os.path.exists(puzzles)
    return decode(os.fspath(puzzles)).read() if is_file else str(puzzles)


def guess(model: utm.Model, questions: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """The model's tokens for each question, and the loops that it took."""
    outcome, _ = scores.predict(model, np.stack([questions, np.zeros_like(questions)], axis=1))
    return outcome["guess"], outcome["mean_loops"].astype(int).tolist()


def joined(characters: np.ndarray) -> list[str]:
    return ["".join(row) for row in characters.reshape(len(characters), -1).tolist()]


def solve_sudoku(run: utm.Run, text: str, changes: Record) -> list[Solution]:
    side = len(retest.run_task(run).alphabet)
    clues = read_any_size(text) if retest.fits_any_size(run) else read_puzzles(text, side)
    is_alone = len(clues) == 1 and "multihost" not in changes  # Then one device is the fastest.
    model = run.load(**{"batch_size": 1} | changes if is_alone else changes)
    if clues.shape[1] != side * side:
        model = scores.refitted(model, sudoku_task(math.isqrt(clues.shape[1])))
    tokens, loops = guess(model, clues)
    grids = np.where(clues == BLANK, np.maximum(tokens, FIRST_DIGIT), clues)
    characters = np.array(list(".." + SYMBOLS))
    solved = (~sudoku.breaks_rules(grids)).tolist()
    return list(map(Solution, joined(characters[clues]), joined(characters[grids]), solved, loops))


def solve_mazes(run: utm.Run, text: str, changes: Record) -> list[Solution]:
    """A maze is one line of n x n characters, or n lines of n. Its path is marked with o."""
    task = retest.run_task(run)
    lines = [Row(f"line {i}", line) for i, line in enumerate(text.splitlines(), 1) if line]
    require(lines, "there is no maze to solve")
    width = max(len(line.question) for line in lines)
    is_whole = all("S" in line.question and "G" in line.question for line in lines)
    height = 1 if is_whole else width
    cells = [line.question.ljust(width) for line in lines]  # Editors trim spaces at a line's end.
    rows = [
        Row(lines[i].place, "".join(cells[i : i + height])) for i in range(0, len(lines), height)
    ]
    L = width * height
    shape = f"a maze must be a square of at most {MAX_LENGTH} cells, with one S and one G"
    refuse(rows, [len(row.question) != L or L > MAX_LENGTH for row in rows], shape)
    has_others = [not set(row.question) <= set("# SG") for row in rows]
    refuse(rows, has_others, "a cell must be # S G or a space")

    tokens = {symbol: token for token, symbol in enumerate(paths.symbols(task))}
    questions = np.array([[tokens[symbol] for symbol in row.question] for row in rows], np.uint8)
    refuse(rows, [not paths.are_mazes(task, question[None]) for question in questions], shape)
    answers, loops = guess(run.load(**changes), questions)
    mazes, grids = (paths.as_grids(task, x) for x in (questions, answers))
    solved = paths.is_shortest(mazes, grids).tolist()
    return list(map(Solution, joined(mazes), joined(grids), solved, loops))


def solve_strings(run: utm.Run, text: str, changes: Record) -> list[Solution]:
    """A question to a line. An answer ends at its first blank."""
    task = retest.run_task(run)
    lines = enumerate(text.split("\n"), 1)
    rows = [Row(f"line {number}", line) for number, line in lines if line.strip()]
    require(rows, "there is no question to answer")
    questions = strings.column_tokens(rows, [row.question for row in rows], task)
    solutions = []
    characters = "\0" * FIRST_DIGIT + task.alphabet
    for row, tokens, loops in zip(rows, *guess(run.load(**changes), questions)):
        room = len(row.question) + (task.blanks or 0)
        answer = "".join(characters[token] for token in tokens[:room]).split("\0")[0]
        solutions.append(Solution(row.question, answer, None, loops))
    return solutions


def carry_on(
    run: utm.Run, prompt: str, length: int = 200, temperature: float = 0.7, **changes: Any
) -> list[Solution]:
    """The prompt and `length` more bytes, each drawn given as many before it as the run saw."""
    require(prompt, "give a prompt to carry on from")
    require(length >= 0 and temperature >= 0, "--length and --temperature must be at least 0")
    model = run.load(**changes)
    context = retest.settings(run).context
    loops = model.config.test_loops or model.config.max_ponder_steps
    predict = jax.jit(lambda model, tokens: model.settle(tokens[None], loops).logits[0])
    random = np.random.default_rng(0)
    text = bytearray(prompt.encode(errors="surrogateescape"))
    for _ in range(length):
        seen = np.array(text[-context:], int) + 1
        padded = np.pad(seen, (0, context - len(seen)), constant_values=PAD)
        logits = np.array(predict(model, padded))
        text.append(np.argmax(logits[len(seen) - 1, 1:] + temperature * random.gumbel(size=256)))
    return [Solution(prompt, text.decode(errors="replace"), None, loops)]


def solve(run_dir: Text, puzzles: Text | None = None, **changes: Any) -> list[Solution]:
    """Solve the puzzles in a piece of text, a list, a file, or standard input ("-").
    Given only puzzles, the shipped weights solve them."""
    if puzzles is None:
        require(not os.path.isdir(str(run_dir)), f"give the puzzles to solve after {run_dir}")
        return solve(SHIPPED, run_dir, **changes)
    run = utm.Run(str(run_dir))
    task = retest.run_task(run)
    if task == BYTES:
        return carry_on(run, read_text(puzzles), **changes)
    require(not {"length", "temperature"} & set(changes), "--length and --temperature are for text")
    if task.sudoku:
        return solve_sudoku(run, read_text(puzzles), changes)
    if paths.symbols(task).size:
        return solve_mazes(run, read_text(puzzles), changes)
    instead = f"{run_dir} has no characters for its tokens: save its answers with eval --answers"
    require(task.blanks is not None, instead)
    return solve_strings(run, read_text(puzzles), changes)


def draw(solution: Solution) -> str:
    if solution.solved is None:
        return solution.grid
    side = math.isqrt(len(solution.grid))
    if "S" in solution.puzzle:
        lines = [solution.grid[i : i + side] for i in range(0, side * side, side)]
        verdict = "A shortest path, in {} loops" if solution.solved else "WRONG after {} loops"
        return "\n".join([*lines, verdict.format(solution.loops), ""])

    height, width = box_shape(side)
    cells = [f" {d} " if c == "." else f"[{d}]" for c, d in zip(solution.puzzle, solution.grid)]
    rule = ("+" + "---" * width) * (side // width) + "+"
    lines = []
    for number, boxes in enumerate(np.reshape(cells, (side, -1, width))):
        lines += [rule] * (number % height == 0) + ["|" + "|".join(map("".join, boxes)) + "|"]
    verdict = "Solved in {} loops" if solution.solved else "WRONG after {} loops: breaks the rules"
    return "\n".join([*lines, rule, f"{verdict.format(solution.loops)}. [n] is a clue.\n"])


def one_line(solution: Solution) -> str:
    if solution.solved is None:
        return solution.grid
    return f"{solution.grid} {'solved' if solution.solved else 'WRONG'} {solution.loops}"


def command(words: list[str]) -> Record:
    parser = argparse.ArgumentParser("utm solve", description="Answer puzzles, or carry on a text.")
    parser.add_argument("run_dir", metavar="[run_dir]", help="by default, the shipped Sudoku model")
    parser.add_argument("puzzles", nargs="?", help="a puzzle, a file, or - for standard input")
    of_text = parser.add_argument_group("for a language model", argument_default=argparse.SUPPRESS)
    of_text.add_argument("--length", type=int, help="bytes to add (200)")
    of_text.add_argument("--temperature", type=float, help="0 takes the likeliest byte (0.7)")
    names = {*Settings.TESTING, *LOADING} - {"test_puzzles", "first_rows", "breakdown"}
    solutions = solve(**parse(parser, words, names))
    show = draw if sys.stdout.isatty() else one_line
    try:
        if pods.is_first():
            print("\n".join(map(show, solutions)), flush=True)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return {}
