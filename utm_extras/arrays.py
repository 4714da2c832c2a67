"""The .npy folders that HRM, TRM, URM and utm-jax build for Sudoku, mazes and ARC."""

import json
import math

import numpy as np
from etils import epath

import utm
from utm import PAD, Data, Refusal, Task, require
from utm_extras import sudoku, votes
from utm_extras.config import MAX_LENGTH


def refuse(folder: epath.Path, faults: dict[str, np.ndarray]) -> None:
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

    if about.get("ignore_label_id"):
        labels = np.where(labels == about["ignore_label_id"], PAD, labels)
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
    return data._replace(task=data.task._replace(vocab=empty + 1, padded=False))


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
    return Data(data.task._replace(identifiers=count), splits[0], splits[1])


def load_arrays(folder: epath.Path, plain_rows: bool) -> Data:
    vocab, train = read_split(folder / "train")
    test_vocab, test = read_split(folder / "test")
    require(vocab == test_vocab, f"{folder}: train/ and test/ differ in their vocab_size")
    padded = not (train[:, 0].all() and test[:, 0].all())
    is_sudoku = vocab == Task().vocab and test.shape[2] == 81 and not padded
    if is_sudoku:
        refuse(folder / "train", sudoku.faults(train))
        refuse(folder / "test", sudoku.faults(test))
    data = Data(Task(vocab, is_sudoku, padded), train, test)
    if plain_rows or not padded:
        return data

    trained = read_identifiers(folder / "train", len(train))
    tested = read_identifiers(folder / "test", len(test))
    if not trained.any():
        outgrows = any(np.any(x[:, 1], where=x[:, 0] == PAD) for x in (train, test))
        return on_canvas(data) if outgrows else data
    refuse(folder / "test", {"no training row has its identifier": ~np.isin(tested, trained)})
    notes = read_groups(folder / "train", len(train)) | read_names(folder, tested, test.shape[2])
    return identified(on_canvas(data), [trained, tested])._replace(notes=notes)
