"""`solve`: answer your own puzzles with a trained run."""

import argparse
import math
import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import utm
from utm import BLANK, FIRST_DIGIT, Record, Task, require
from utm_extras import pods, retest, strings, sudoku
from utm_extras.puzzles import read_puzzles
from utm_extras.tables import Row, decode


class Solution(NamedTuple):
    puzzle: str
    grid: str  # The clues and the model's digits, or its answer to a string
    solved: bool | None  # A check of Sudoku's rules, made afterwards. Strings have none.
    loops: int


def read_text(puzzles: str | os.PathLike | Sequence[str]) -> str:
    if not isinstance(puzzles, str | os.PathLike):
        return "\n".join(puzzles)
    is_file = puzzles == "-" or isinstance(puzzles, os.PathLike) or os.path.exists(puzzles)
    return decode(os.fspath(puzzles)).read() if is_file else str(puzzles)


def guess(run: utm.Run, questions: np.ndarray, changes: Record) -> tuple[np.ndarray, list[int]]:
    """The model's tokens for each question, and the loops that it took."""
    no_answers = np.zeros_like(questions)
    scores, _ = utm.predict(run.load(**changes), np.stack([questions, no_answers], axis=1))
    return scores["guess"], scores["halts"].max(axis=1).astype(int).tolist()


def solve_sudoku(run: utm.Run, text: str, task: Task, changes: Record) -> list[Solution]:
    clues = read_puzzles(text, side=len(task.alphabet))
    tokens, loops = guess(run, clues, changes)
    grids = np.where(clues == BLANK, np.maximum(tokens, FIRST_DIGIT), clues)
    characters = np.array(list(".." + task.alphabet))
    texts = characters[np.stack([clues, grids])].view(f"U{clues.shape[1]}")[..., 0].tolist()
    solved = (~sudoku.breaks_rules(grids)).tolist()
    return list(map(Solution, texts[0], texts[1], solved, loops))


def solve_strings(run: utm.Run, text: str, task: Task, changes: Record) -> list[Solution]:
    """A question to a line. An answer ends at its first blank."""
    lines = enumerate(text.split("\n"), 1)
    rows = [Row(f"line {number}", line) for number, line in lines if line.strip()]
    require(rows, "there is no question to answer")
    questions = strings.column_tokens(rows, [row.question for row in rows], task)
    solutions = []
    characters = "\0" * FIRST_DIGIT + task.alphabet
    for row, tokens, loops in zip(rows, *guess(run, questions, changes)):
        room = len(row.question) + (task.blanks or 0)
        answer = "".join(characters[token] for token in tokens[:room]).split("\0")[0]
        solutions.append(Solution(row.question, answer, None, loops))
    return solutions


def solve(
    run_dir: str | os.PathLike, puzzles: str | os.PathLike | Sequence[str], **changes: Any
) -> list[Solution]:
    """Solve the puzzles in a piece of text, a list, a file, or standard input ("-")."""
    run = utm.Run(run_dir)
    task = retest.run_task(run)
    if task.sudoku:
        return solve_sudoku(run, read_text(puzzles), task, changes)
    require(task.blanks is not None, f"{run_dir} was trained on neither Sudoku nor strings")
    return solve_strings(run, read_text(puzzles), task, changes)


def draw(solution: Solution) -> str:
    if solution.solved is None:
        return solution.grid
    side = math.isqrt(len(solution.grid))
    height, width = utm.BOXES[side]
    rule = ("+" + "---" * width) * (side // width) + "+\n"
    row = ("|" + "{}" * width) * (side // width) + "|\n"
    frame = (rule + row * height) * (side // height) + rule
    cells = [f" {d} " if c == "." else f"[{d}]" for c, d in zip(solution.puzzle, solution.grid)]
    verdict = "Solved in {} loops" if solution.solved else "WRONG after {} loops: breaks the rules"
    return f"{frame.format(*cells)}{verdict.format(solution.loops)}. [n] is a clue.\n"


def one_line(solution: Solution) -> str:
    if solution.solved is None:
        return solution.grid
    return f"{solution.grid} {'solved' if solution.solved else 'WRONG'} {solution.loops}"


def command(words: list[str]) -> Record:
    parser = argparse.ArgumentParser("utm solve", description="Answer puzzles with a trained run.")
    parser.add_argument("run_dir")
    parser.add_argument("puzzles", help="a puzzle, a file of them, or - for standard input")
    only = {*utm.TESTING, *utm.LOADING} - {"test_puzzles"}
    solutions = solve(**utm.parse(parser, words, only))
    show = draw if sys.stdout.isatty() else one_line
    try:
        if pods.is_first():
            print("\n".join(map(show, solutions)), flush=True)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return {}
