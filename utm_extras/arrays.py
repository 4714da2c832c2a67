"""The .npy folders that HRM, TRM, URM and utm-jax build for Sudoku, mazes and ARC."""

import json

import numpy as np
from etils import epath

import utm
from utm import PAD, Data, Refusal, Task, require
from utm_extras import sudoku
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


def load_arrays(folder: epath.Path) -> Data:
    vocab, train = read_split(folder / "train")
    test_vocab, test = read_split(folder / "test")
    require(vocab == test_vocab, f"{folder}: train/ and test/ differ in their vocab_size")
    padded = not (train[:, 0].all() and test[:, 0].all())
    is_sudoku = vocab == Task().vocab and test.shape[2] == 81 and not padded
    if is_sudoku:
        refuse(folder / "train", sudoku.faults(train))
        refuse(folder / "test", sudoku.faults(test))
    return Data(Task(vocab, is_sudoku, padded), train, test)
