"""Any strings as a task, a character to a token, and any text as a language to model."""

import sys
from collections.abc import Sequence

import numpy as np
from etils import epath

from utm import BLANK, FIRST_DIGIT, PAD, Data, require
from utm_extras.data.tables import Row, refuse
from utm_extras.data.task import BYTES, Task
from utm_extras.settings import MAX_LENGTH

MIN_BYTES = 20
UNSEEN = 0.01  # The count that a bigram model adds to every pair


def tokenise(text: str, alphabet: str) -> np.ndarray:
    """Look up all characters at once. One outside the alphabet becomes PAD."""
    tokens = range(FIRST_DIGIT, FIRST_DIGIT + len(alphabet))
    lookup = np.zeros(sys.maxunicode + 1, np.min_scalar_type(tokens.stop - 1))
    lookup[[ord(character) for character in alphabet]] = tokens
    return lookup[np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)]


def string_task(rows: Sequence[Row]) -> Task:
    """Every question gets the same number of blanks after it, enough for any answer, and a shorter
    answer ends in blanks. So the padding never tells an answer's length."""
    too_long = [max(len(row.question), len(row.answer)) > MAX_LENGTH for row in rows]
    refuse(rows, too_long, f"longer than {MAX_LENGTH} characters")
    alphabet = "".join(sorted(set("".join(row.question + row.answer for row in rows)) - {"\0"}))
    blanks = max(0, *(len(row.answer) - len(row.question) for row in rows))
    padded = len({len(row.question) for row in rows}) > 1
    return Task(FIRST_DIGIT + len(alphabet), alphabet, sudoku=False, padded=padded, blanks=blanks)


def column_tokens(rows: Sequence[Row], texts: list[str], task: Task) -> np.ndarray:
    """(rows, L) tokens of one column, each text followed by blanks to its question's end."""
    ends = np.array([len(row.question) for row in rows]) + (task.blanks or 0)
    sizes = np.array([len(text) for text in texts])
    limit = f"with {task.blanks} blanks for the answer, longer than {MAX_LENGTH} tokens"
    refuse(rows, ends > MAX_LENGTH, limit)
    room = f"this run's answers are at most {task.blanks} longer than questions"
    refuse(rows, sizes > ends, room)

    flat = tokenise("".join(texts), task.alphabet)
    if not flat.all():
        strange = [bool(set(text) - set(task.alphabet)) for text in texts]
        refuse(rows, strange, f"a character is not among this run's, {task.alphabet!r}")
    position = np.arange(ends.max())
    tokens = np.full((len(rows), len(position)), PAD, flat.dtype)
    tokens[position < ends[:, None]] = BLANK
    tokens[position < sizes[:, None]] = flat
    return tokens


def string_tokens(rows: Sequence[Row], task: Task) -> np.ndarray:
    """(rows, 2, L) tokens of questions and their answers."""
    refuse(rows, [not (row.question and row.answer) for row in rows], "a field is empty")
    questions = column_tokens(rows, [row.question for row in rows], task)
    answers = column_tokens(rows, [row.answer for row in rows], task)
    return np.stack([questions, answers], axis=1)


def bigram_bits(train: np.ndarray, test: np.ndarray) -> np.ndarray:
    """The bits that each test row costs a model that looks back one byte: the score to beat."""
    counts = np.full((BYTES.vocab, BYTES.vocab), UNSEEN)
    np.add.at(counts, (train[:, 0], train[:, 1]), 1)
    bits = -np.log2(counts / counts.sum(axis=1, keepdims=True))
    return bits[test[:, 0], test[:, 1]].sum(axis=1, where=test[:, 1] != PAD)


def load_text(path: epath.Path, context: int, as_is: bool) -> Data:
    """The answer to each byte is the next one. The last tenth is held out."""
    content = path.read_bytes()
    binary = "is not UTF-8 text: it may be token ids, as nanoGPT's .bin files are, or UTF-16"
    require(as_is or b"\0" not in content, f"{path} {binary}. For its bytes, give --as_is")
    tokens = np.frombuffer(content, np.uint8).astype(np.uint16) + 1  # 0 is padding.
    require(len(tokens) >= MIN_BYTES, f"{path} is too short to learn from")
    splits = []
    for part in np.split(tokens, [len(tokens) * 9 // 10]):
        pairs = np.stack([part[:-1], part[1:]])
        pairs = np.pad(pairs, [(0, 0), (0, -pairs.shape[1] % context)])
        splits.append(pairs.reshape(2, -1, context).swapaxes(0, 1).copy())
    return Data(BYTES, splits[0], splits[1], {"bigram_bits": bigram_bits(*splits)})
