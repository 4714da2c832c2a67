"""Checking Sudoku data, and the model's answers once it has given them."""

import math
from collections.abc import Sequence

import numpy as np

import utm
from utm import BLANK, FIRST_DIGIT, PAD
from utm_extras.strings import tokenise
from utm_extras.tables import Row, refuse

BLANKS = ".0_xX?*-"  # The ways in which people write an empty cell
NO_CELLS = str.maketrans("", "", " \t\n\xa0,|[]'=\"")  # What they put between and around cells
DIGITS = "123456789"


def looks_like_sudoku(rows: Sequence[Row]) -> bool:
    """Whether most answers hold each digit nine times, or did until a spreadsheet rounded them."""
    answers = [row.answer.translate(NO_CELLS) for row in rows]
    votes = [sorted(answer) == sorted(DIGITS * 9) or "E+80" in answer.upper() for answer in answers]
    return 2 * sum(votes) >= len(votes)


def breaks_rules(grids: np.ndarray) -> np.ndarray:
    """Whether each of the (rows, L) grids repeats a digit within a row, column or box."""
    side = math.isqrt(grids.shape[1])
    bits = (np.uint16(1) << np.ascontiguousarray(grids.T)) >> FIRST_DIGIT  # Blanks get no bit.
    broken = np.zeros(len(grids), bool)
    for kind in utm.houses(side):
        for index in range(side):
            house = bits[kind == index]
            broken |= house.sum(axis=0, dtype=np.uint16) != np.bitwise_or.reduce(house)
    return broken


def faults(puzzles: np.ndarray) -> dict[str, np.ndarray]:
    """For each thing that can be wrong with (rows, 2, L) tokens, the rows where it is."""
    questions = puzzles[:, 0]
    answers = np.where(puzzles[:, 1] == PAD, questions, puzzles[:, 1])  # Clues may go unscored.
    contradicts = (questions != BLANK) & (answers != questions)
    repeats = breaks_rules(questions) | breaks_rules(answers)
    return {
        "a digit is repeated in a row, column or box": repeats,
        "the answer contradicts its clues": contradicts.any(axis=1),
        "the answer has blanks": (puzzles[:, 1] == BLANK).any(axis=1),
    }


def grid_tokens(rows: Sequence[Row], texts: Sequence[str], side: int) -> np.ndarray:
    """(rows, L) tokens of one column."""
    L = side * side
    texts = [text.translate(NO_CELLS) for text in texts]
    rounded = ["E+" in text or "e+" in text for text in texts]
    refuse(rows, rounded, "a spreadsheet rounded the digits")
    refuse(rows, [len(text) != L for text in texts], f"a Sudoku must have {L} cells")
    tokens = tokenise("".join(texts), DIGITS[:side] + BLANKS).reshape(-1, L)
    cause = f"a cell must be a digit from 1 to {side}, or one of {BLANKS} for a blank"
    refuse(rows, (tokens == PAD).any(axis=1), cause)
    return np.where(tokens < FIRST_DIGIT + side, tokens, BLANK)


def sudoku_tokens(rows: Sequence[Row], side: int = 9) -> np.ndarray:
    """Tokenise and check questions and their answers: (rows, 2, L)."""
    questions = grid_tokens(rows, [row.question for row in rows], side)
    answers = grid_tokens(rows, [row.answer for row in rows], side)
    puzzles = np.stack([questions, answers], axis=1)
    for cause, bad in faults(puzzles).items():
        refuse(rows, bad, cause)
    return puzzles
