"""Rows of questions and answers, from tables as people save them and from the Hub."""

import csv
import io
import itertools
import json
import math
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from importlib import import_module
from typing import NamedTuple

import numpy as np
from etils import epath

import utm
from utm import Refusal, require

DELIMITERS = ",;\t|"
KINDS = "CSV, Parquet and JSON Lines"
TOP_LINES = 50  # How far down a header may be
COLUMNS = [  # The names of each column, the likeliest first
    ["question", "questions", "puzzle", "puzzles", "quiz", "quizzes"],
    ["answer", "answers", "solution", "solutions"],
    ["rating", "difficulty"],
]


class Row(NamedTuple):
    place: str  # Such as "train.csv line 2"
    question: str
    answer: str = ""
    rating: str = ""


class Layout(NamedTuple):
    delimiter: str
    spaced: bool  # Whether a space follows each delimiter
    top: int  # Lines above the first row
    width: int
    columns: list[int | None]  # Where the question, the answer and the rating are


def refuse(rows: Sequence[Row], bad: np.ndarray | list[bool], cause: str) -> None:
    """Name the first bad row, if there is one."""
    if np.any(bad):
        raise Refusal(f"{rows[int(np.argmax(bad))].place}: {cause}")


def decode(path: str | epath.Path) -> io.TextIOWrapper:
    """The lines of a UTF-8 or UTF-16 file, or stdin. Bytes of other encodings stay distinct."""
    content = sys.stdin.buffer.read() if path == "-" else epath.Path(path).read_bytes()
    return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content), "surrogateescape")


def has_word(line: str) -> bool:
    """Whether two different letters stand together. Blanks written "xx" are no word."""
    return bool(re.search(r"([^\W\d_])(?!\1)[^\W\d_]", line))


def find_column(names: list[str], wanted: list[str], place: str) -> int | None:
    for name in wanted:
        require(names.count(name) < 2, f"{place}: two columns are named {name}")
        if name in names:
            return names.index(name)
    return None


def find_layout(lines: list[str], path: epath.Path) -> Layout:
    """Find the header, below any titles. Failing that, the first two columns will do, provided
    that the first row has digits and no word, and so is no header with other names."""
    splits = [
        (number, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
        for number, line in enumerate(lines)
        for delimiter in DELIMITERS
        if line.strip(DELIMITERS + " \n")
    ]
    for number, delimiter, fields in splits:
        names = [field.strip().lower() for field in fields]
        columns = [find_column(names, wanted, f"{path} line {number + 1}") for wanted in COLUMNS]
        if None not in columns[:2]:
            [as_written] = csv.reader([lines[number]], delimiter=delimiter)
            spaced = any(field.startswith(" ") for field in as_written[1:])
            return Layout(delimiter, spaced, number + 1, len(names), columns)
    for number, delimiter, fields in splits[: len(DELIMITERS)]:
        if len(fields) == 2 and not has_word(lines[number]) and re.search(r"\d", lines[number]):
            return Layout(delimiter, f"{delimiter} " in lines[number], number, 2, [0, 1, None])
    if lines and all("=" in line for line in lines if line.strip()):
        raise Refusal(f"{path} is not a table: put a comma for each =, or give --causal for text")
    raise Refusal(f"{path} needs a header line that names its question and answer columns")


def read_csv(path: epath.Path) -> Iterator[Row]:
    file = decode(path)
    lines = list(itertools.islice(file, TOP_LINES))
    require(max(map(len, lines), default=0) < csv.field_size_limit(), f"{path} is not a table")
    require("\0" not in "".join(lines[:1]), f"{path} is not text. The tables read are {KINDS}")
    delimiter, spaced, top, width, columns = find_layout(lines, path)
    body = itertools.chain(lines[top:], file)
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    where = f"{path} line "
    line = top + 1
    try:
        for fields in reader:
            place = f"{where}{line}"
            several_lines = top + reader.line_num > line
            line = top + reader.line_num + 1
            if several_lines and any(delimiter in field and "\n" in field for field in fields):
                raise Refusal(f"{place}: a quote is not closed")
            if any(fields[width:]):
                raise Refusal(f"{place}: more fields than the header names")
            if "".join(fields).strip():
                fields += [""] * (width - len(fields))
                yield Row(place, *["" if column is None else fields[column] for column in columns])
    except csv.Error as error:
        raise Refusal(f"{where}{line}: a quote is not closed, or stray ({error})") from None


def read_records(records: Iterable[tuple[str, dict]]) -> Iterator[Row]:
    """Rows from each place's fields by name. A grid may be a list of its cells."""
    for place, record in records:
        require(isinstance(record, dict), f"{place}: not an object with a question and an answer")
        names = [name.strip().lower() for name in record]
        columns = [find_column(names, wanted, place) for wanted in COLUMNS]
        require(None not in columns[:2], f"{place}: there is no question and answer among {names}")
        values = list(record.values())
        fields = [None if column is None else values[column] for column in columns]
        cells = [np.ravel(np.array(x, object)) if isinstance(x, list) else [x] for x in fields]
        yield Row(place, *("".join(str(x) for x in field if x is not None) for field in cells))


def read_json_lines(path: epath.Path) -> Iterator[Row]:
    for number, line in enumerate(decode(path), 1):
        if line.strip():
            with utm.explained(f"{path} line {number} is not JSON"):
                record = json.loads(line)
            yield from read_records([(f"{path} line {number}", record)])


def read_parquet(path: epath.Path) -> Iterator[Row]:
    with utm.explained(f"{path} is not Parquet"):
        table = import_module("pyarrow.parquet").read_table(io.BytesIO(path.read_bytes()))
    places = (f"{path} row {number}" for number in itertools.count())
    records = (record for batch in table.to_batches(10_000) for record in batch.to_pylist())
    return read_records(zip(places, records))


READERS = {".csv": read_csv, ".parquet": read_parquet, ".jsonl": read_json_lines}


def read_tables(paths: list[epath.Path]) -> Iterator[Row]:
    for path in paths:
        suffix = path.suffix.lower()
        other = suffix in (".json", ".npy", ".npz", ".xlsx", ".xls", ".bin", ".gz", ".zip")
        require(not other, f"{path} is a {suffix} file. The tables read are {KINDS}")
        yield from READERS.get(suffix, read_csv)(path)


def read_hub(name: str, split: str) -> Iterator[Row]:
    with utm.explained(f"the download of {name} failed"):
        datasets = import_module("datasets")  # Slow to import, so only when needed
        as_text = {"question": str, "answer": str}  # Or an answer would be read as a float.
        table = datasets.load_dataset(name, split=split, converters=as_text).to_dict()
    require({"question", "answer"} <= set(table), f"{name} has no question and answer columns")
    ratings = table.get("rating", itertools.repeat(""))
    places = (f"{name} {split}.csv line {number}" for number in itertools.count(2))
    return map(Row, places, table["question"], table["answer"], map(str, ratings))


def rating(text: str) -> float:
    """A rating, with a decimal point or comma. A word such as "hard" is none."""
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return math.nan
