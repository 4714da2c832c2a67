"""The .npy folders that HRM, TRM, URM, nano-trm and utm-jax build for Sudoku, mazes and ARC."""

import dataclasses
import json
import math

import numpy as np
from etils import epath

import utm
from utm import FIRST_DIGIT, PAD, Data, Refusal, require
from utm_extras.data import sudoku
from utm_extras.data.grids import SIDES
from utm_extras.data.task import Task, sudoku_task, task_of
from utm_extras.scoring import votes
from utm_extras.settings import MAX_LENGTH, Settings

IGNORED = -100  # PyTorch's label for a position that is not scored


def refuse(folder: epath.Path, faults: utm.Record) -> None:
    """Name the first bad row, and all that is wrong with it."""
    bad = np.any(list(faults.values()), axis=0)
    if bad.any():
        row = bad.argmax()
        causes = ", and ".join(cause for cause in faults if faults[cause][row])
        raise Refusal(f"{folder} row {row}: {causes}")


def read_split(folder: epath.Path) -> tuple[int, np.ndarray]:
    """The size of the vocabulary, and the (rows, 2, L) tokens."""
    with utm.explained(f"{folder} needs dataset.json, all__inputs.npy and all__labels.npy"):
        about = json.loads((folder / "dataset.json").read_bytes())
        vocab = int(about["vocab_size"])
        inputs = np.load(folder / "all__inputs.npy", mmap_mode="r")
        labels = np.load(folder / "all__labels.npy", mmap_mode="r")
    require(about.get("pad_id", PAD) == PAD, f"{folder}/dataset.json: pad_id must be {PAD}")
    fits = inputs.shape == labels.shape and inputs.ndim == 2 and inputs.size
    require(fits, f"{folder}: inputs and labels must be rows of tokens, of one shape")
    require(inputs.shape[1] <= MAX_LENGTH, f"{folder}: rows are longer than {MAX_LENGTH} tokens")

    unscored = [IGNORED, about.get("ignore_label_id") or PAD]
    labels = np.where(np.isin(labels, unscored), PAD, labels)
    outside = [(x.min(axis=1) < 0) | (x.max(axis=1) >= vocab) for x in (inputs, labels)]
    faults = {f"a token is not from 0 to {vocab - 1}": outside[0] | outside[1]}
    refuse(folder, faults | {"no label is scored": ~labels.any(axis=1)})
    dtype = np.min_scalar_type(vocab)
    return vocab, np.stack([inputs, labels], axis=1, dtype=dtype, casting="unsafe")


def read_starts(path: epath.Path, total: int) -> np.ndarray:
    """Where each puzzle's rows begin, or each group's puzzles, and then where the last ends."""
    with utm.explained(f"{path} cannot be read"):
        starts = np.load(path).astype(int)
        rises = starts[0] == 0 and starts[-1] == total and (np.diff(starts) > 0).all()
    require(rises, f"{path} must rise from 0 to {total}")
    return starts


def read_identifiers(folder: epath.Path, rows: int) -> np.ndarray:
    """Each row's puzzle identifier. Sudoku and mazes have 0 throughout, or no such file."""
    path = folder / "all__puzzle_identifiers.npy"
    with utm.explained(f"{path} cannot be read"):
        identifiers = np.load(path).astype(int) if path.exists() else np.zeros(1, int)
    if not identifiers.any():
        return np.zeros(rows, int)
    starts = read_starts(folder / "all__puzzle_indices.npy", rows)
    fits = identifiers.shape == (len(starts) - 1,) and identifiers.min() >= 0
    require(fits, f"{path} must hold a number from 0 for each puzzle")
    return identifiers.repeat(np.diff(starts))


def read_groups(folder: epath.Path, rows: int) -> dict[str, np.ndarray]:
    if not (folder / "all__group_indices.npy").exists():
        return {}
    puzzles = read_starts(folder / "all__puzzle_indices.npy", rows)
    groups = read_starts(folder / "all__group_indices.npy", len(puzzles) - 1)
    return {"puzzle_starts": puzzles, "group_starts": groups}


def read_names(folder: epath.Path, identifiers: np.ndarray, L: int) -> dict[str, np.ndarray]:
    """Each test row's puzzle name, by which ARC's square grids are turned back and vote."""
    path = folder / "identifiers.json"
    if not path.exists() or math.isqrt(L) ** 2 != L:
        return {}
    with utm.explained(f"{path} must list a name for each identifier"):
        names = np.array(json.loads(path.read_bytes()), str)[identifiers]
    for name in np.unique(names):
        require(votes.NAME.fullmatch(name), f"{path}: {name} is not TASK or TASK|||t3|||0123456789")
    return {"name": names}


def on_canvas(data: Data) -> Data:
    """An answer may be larger than its question, so the padding becomes a token like any other."""
    empty = data.task.vocab
    for split in (data.train, data.test):
        np.putmask(split[:, 0], split[:, 0] == PAD, empty)
    return data._replace(task=dataclasses.replace(task_of(data), vocab=empty + 1, padded=False))


def identified(data: Data, identifiers: list[np.ndarray]) -> Data:
    """Put each row's identifier in front of its question. They count from 1, past the padding."""
    count = 2 + max(int(numbers.max()) for numbers in identifiers)
    dtype = np.min_scalar_type(max(count, data.task.vocab))
    splits = []
    for split, numbers in zip((data.train, data.test), identifiers):
        longer = np.full((len(split), 2, 1 + split.shape[2]), PAD, dtype)
        longer[:, 0, 0] = 1 + numbers
        longer[:, :, 1:] = split
        splits.append(longer)
    return Data(dataclasses.replace(task_of(data), identifiers=count), splits[0], splits[1])


def as_sudoku(vocab: int, train: np.ndarray, test: np.ndarray) -> Data | None:
    """Sudoku of any size, if that is what these are. nano-trm has a token more before the blank,
    and may put a small grid in the corner of a larger canvas."""
    canvas = math.isqrt(test.shape[2])
    side = math.isqrt(np.count_nonzero(test[0, 0]))
    extra = vocab - FIRST_DIGIT - side
    if canvas**2 != test.shape[2] or side not in SIDES or extra not in (0, 1):
        return None
    splits = []
    for split in (train, test):
        grids = split.reshape(-1, 2, canvas, canvas)[..., :side, :side].reshape(-1, 2, side * side)
        tokens = grids - (grids != PAD) * grids.dtype.type(extra)
        if np.count_nonzero(tokens) != np.count_nonzero(split) or not tokens[:, 0].all():
            return None
        splits.append(np.ascontiguousarray(tokens))
    faulty = np.any(list(sudoku.faults(splits[1]).values()), axis=0)
    return Data(sudoku_task(side), splits[0], splits[1]) if faulty.mean() < 0.5 else None


def load_arrays(folder: epath.Path, config: Settings) -> Data:
    has_only_val = (folder / "val").is_dir() and not (folder / "test").is_dir()
    held_out = folder / ("val" if has_only_val else "test")
    vocab, train = read_split(folder / "train")
    test_vocab, test = read_split(held_out)
    differ = f"{folder}: train/ and {held_out.name}/ differ in their vocab_size"
    require(vocab == test_vocab, differ)
    padded = not (train[:, 0].all() and test[:, 0].all())
    is_nine = vocab == Task.vocab and test.shape[2] == 81 and not padded
    data = Data(Task(vocab, sudoku=is_nine, padded=padded), train, test)
    if not config.as_is and train.shape[2] == test.shape[2]:
        data = as_sudoku(vocab, train, test) or data
    if task_of(data).sudoku:
        refuse(folder / "train", sudoku.faults(data.train))
        refuse(held_out, sudoku.faults(data.test))
    if config.plain_rows or not task_of(data).padded:
        return data

    trained = read_identifiers(folder / "train", len(train))
    tested = read_identifiers(held_out, len(test))
    if not trained.any():
        outgrows = any(np.any(x[:, 1], where=x[:, 0] == PAD) for x in (train, test))
        return on_canvas(data) if outgrows else data
    refuse(held_out, {"no training row has its identifier": ~np.isin(tested, trained)})
    notes = read_groups(folder / "train", len(train)) | read_names(folder, tested, test.shape[2])
    return identified(on_canvas(data), [trained, tested])._replace(notes=notes)
