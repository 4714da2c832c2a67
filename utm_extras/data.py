"""From --data to tokens: which reader it needs, and the cache."""

import contextlib
import dataclasses
import itertools
import json
import os
import zlib
from collections.abc import Callable, Iterator

import numpy as np
from etils import epath

import utm
from utm import Data, Task, require
from utm import load_data as load_paper_data
from utm import prepare as prepare_paper
from utm_extras import arrays, strings, sudoku, tables
from utm_extras.config import Config
from utm_extras.tables import Row

GENERATED = ("mini", "demo")
CHUNK = 2000  # Rows of Sudoku tokenised at a time, to bound the memory
MAX_HELD_OUT = 10_000
SUDOKU_ONLY = {"augment": False, "cell_embedding": False, "hints": False, "candidates": False}


def cache_folder() -> str:
    return os.path.expanduser(os.getenv("UTM_CACHE", "~/.cache/utm"))


def cached(name: str, build: Callable[[], Data]) -> Data:
    """Tokenise a data set only once. A cache that is missing or damaged is built again."""
    path = os.path.join(cache_folder(), f"{name}.v2.npz")
    with contextlib.suppress(Exception), open(path, "rb") as file:
        saved = dict(np.load(file))
        task = Task(*json.loads(saved.pop("task").item()))
        return Data(task, saved.pop("train"), saved.pop("test"), notes=saved)
    data = build()
    os.makedirs(cache_folder(), exist_ok=True)
    saved = data.notes | {"train": data.train, "test": data.test}
    np.savez(path, task=json.dumps(data.task), **saved)
    return data


def note_overlap(data: Data) -> Data:
    """Mark the test puzzles whose question is also in the training set."""

    def unpadded(puzzles: np.ndarray) -> Iterator[bytes]:
        return (question.tobytes().rstrip(b"\0") for question in puzzles[:, 0])

    questions = list(unpadded(data.test))
    shared = set(questions).intersection(unpadded(data.train))
    return data._replace(notes=data.notes | {"seen": np.array([q in shared for q in questions])})


def tokenise_rows(rows: Iterator[Row], source: str) -> tuple[Task, np.ndarray, np.ndarray]:
    """The task that the rows are, their tokens and their ratings."""
    first = list(itertools.islice(rows, CHUNK))
    require(first, f"{source} has no rows")
    if not sudoku.looks_like_sudoku(first):
        every = [*first, *rows]
        task = strings.string_task(every)
        ratings = [tables.rating(row.rating) for row in every]
        return task, strings.string_tokens(every, task), np.array(ratings)
    parts = []
    ratings = []
    for chunk in itertools.chain([first], iter(lambda: list(itertools.islice(rows, CHUNK)), [])):
        parts.append(sudoku.sudoku_tokens(chunk))
        ratings += [tables.rating(row.rating) for row in chunk]
    return Task(), np.concatenate(parts), np.array(ratings)


def load_rows(source: str, train: Iterator[Row], test: Iterator[Row] | None = None) -> Data:
    """Without test rows, a fixed random tenth of the others is held out."""
    test_rows = list(test or [])
    require(test is None or test_rows, f"{source} has no test rows")
    task, tokens, ratings = tokenise_rows(itertools.chain(train, test_rows), source)
    count = len(test_rows) or min(max(1, len(tokens) // 10), MAX_HELD_OUT)
    require(len(tokens) > count, f"{source} has no rows to train on")
    if test is None:
        order = np.random.RandomState(0).permutation(len(tokens))
        tokens = tokens[order]
        ratings = ratings[order]
    return note_overlap(Data(task, tokens[:-count], tokens[-count:], {"rating": ratings[-count:]}))


def csv_files(path: epath.Path) -> list[epath.Path]:
    """train.csv and test.csv, or one file that holds all the rows."""
    pair = [path / "train.csv", path / "test.csv"]
    if path.is_dir() and all(file.exists() for file in pair):
        return pair
    files = sorted(path.glob("*.csv")) if path.is_dir() else [path]
    require(len(files) == 1, f"{path} needs train.csv and test.csv, or just one CSV file")
    return files


def load_data(config: Config) -> Data:
    source = config.data
    path = epath.Path(source).expanduser()
    if config.causal:
        require(path.exists() and not path.is_dir(), f"no file {path}: give --data a text file")
        return strings.load_text(path, config.context)
    if source in GENERATED:
        return load_paper_data(config)
    if not path.exists():
        is_hub_name = source.count("/") == 1 and source[0].isalnum() and not source.endswith("/")
        require(is_hub_name, f"there is no folder or file {source}")
        if source == Config.data:
            return cached(source.replace("/", "-"), lambda: load_paper_data(config))
        splits = (tables.read_hub(source, split) for split in ("train", "test"))
        return cached(source.replace("/", "-"), lambda: load_rows(source, *splits))
    if path.is_dir() and (path / "train").is_dir():
        return note_overlap(arrays.load_arrays(path, config.plain_rows))
    files = csv_files(path)
    require(files[0].name != "test.csv", f"{source} has a test set, but nothing to train on")
    content = "-".join(f"{zlib.crc32(file.read_bytes()):x}" for file in files)
    return cached(content, lambda: load_rows(source, *map(tables.read_csv, files)))


def without_sudoku(config: Config) -> Config:
    """On other data a preset does without its Sudoku parts. Asking for one of them is an error."""
    plain: utm.Record = dict(SUDOKU_ONLY)
    if config.positions in ("grid", "houses"):
        plain["positions"] = "rope"
    for name, value in utm.changed_flags(config).items():
        require(plain.get(name, value) == value, f"--{name} needs Sudoku, which this data is not")
    return dataclasses.replace(config, **plain)


def prepare(config: Config) -> tuple[Config, Data]:
    """As utm.prepare, with a path that holds from any folder and settings that suit the data."""
    path = os.path.expanduser(config.data)
    if config.data not in GENERATED and os.path.exists(path):
        config = dataclasses.replace(config, data=os.path.abspath(path))
    _, data = prepare_paper(config)
    seen = np.sum(data.notes.get("seen", 0))
    if seen:
        utm.say(f"{seen:,} of the {len(data.test):,} test puzzles are also in the training set")
    return (config if data.task.sudoku else without_sudoku(config)), data
