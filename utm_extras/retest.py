"""The test set of a saved run: its own, or another that is tokenised as its own was."""

import contextlib
import dataclasses
import os

import numpy as np
from etils import epath

import utm
from utm import Data, Task, require
from utm import test_data as paper_test_data
from utm_extras import strings, sudoku, tables
from utm_extras.data import GENERATED, csv_files, note_overlap


def own_data(run: utm.Run) -> Data:
    """The data that a run was trained with, if it is still there and unchanged."""
    source = run.settings().config.data
    gone = os.path.isabs(source) and not os.path.exists(source)
    require(not gone, f"this run's data, {source}, has moved: give its new place with --data")
    return paper_test_data(run)


def run_task(run: utm.Run) -> Task:
    """Format 1 did not save how many blanks follow a question, so that comes from the data."""
    task = run.settings().task
    is_strings = not task.sudoku and task.vocab == utm.FIRST_DIGIT + len(task.alphabet)
    return own_data(run).task if is_strings and task.blanks is None else task


def test_file(path: epath.Path, task: Task) -> Data:
    """A CSV file of test rows, which may use only part of the run's alphabet."""
    rows = list(tables.read_csv(path))
    require(rows, f"{path} has no rows")
    if task.sudoku:
        test = sudoku.sudoku_tokens(rows, side=len(task.alphabet))
    else:
        require(task.blanks is not None, f"{path} has other tokens than this run learned")
        test = strings.string_tokens(rows, task)
    ratings = np.array([tables.rating(row.rating) for row in rows])
    return Data(task, test[:0], test, {"rating": ratings})


def note_trained_on(run: utm.Run, data: Data) -> Data:
    """Mark the test puzzles that the run trained on, if its own data is still there to tell."""
    data = data._replace(notes={name: x for name, x in data.notes.items() if name != "seen"})
    with contextlib.suppress(utm.Refusal):
        data = note_overlap(data._replace(train=own_data(run).train))
    return data


def test_data(run: utm.Run, source: str | None = None) -> Data:
    if source is None:
        return own_data(run)
    saved = run.settings()
    config = dataclasses.replace(saved.config, data=source)
    with contextlib.suppress(utm.Refusal):  # A test file alone is not a whole data set.
        data = utm.load_data(config)
        if utm.checksum(data) == saved.data:  # The run's own data, in a new place
            return data

    own_only = f"{source} is not this run's data, and its puzzle embedding knows no other"
    require(not saved.task.identifiers, own_only)
    path = epath.Path(source).expanduser()
    is_local = source not in GENERATED and path.exists()
    if is_local and saved.task != strings.BYTES and not (path / "train").is_dir():
        return note_trained_on(run, test_file(csv_files(path)[-1], run_task(run)))
    data = utm.load_data(config)
    same = data.task._replace(padded=saved.task.padded) == run_task(run)
    require(same, f"{source} has other tokens than this run learned")
    return note_trained_on(run, data)
