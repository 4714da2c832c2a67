"""Universal Transformers Need Memory (Sapunov, arXiv 2604.21999), in one file.

    python utm.py --preset demo                  learn easy Sudoku on a laptop, offline
    python utm.py --memory_tokens 16 --seed 0    the paper's run, on a TPU or GPU
    python utm.py eval RUN_DIR                   score a saved run
    python utm.py solve RUN_DIR PUZZLE           solve a puzzle, a file of them, or - (stdin)
    python utm.py report RUN_DIR...              a table and figures

One transformer block is applied again and again, so depth costs no parameters. The paper adds:
  - memory tokens, a scratchpad beside the puzzle, without which it does not learn Sudoku;
  - Adaptive Computation Time (ACT), by which each token decides when it has thought enough;
  - a deep start for the router that decides, which otherwise settles on thinking too little.

The defaults are the paper's. Lines marked "Variant" serve the other presets: skip them at first.

Shapes: B batch, L cells, T memory tokens, N = T + L, D width, H heads, K loops, V vocabulary.
"""

import argparse
import collections
import contextlib
import csv
import dataclasses
import functools
import importlib.util
import io
import itertools
import json
import os
import re
import shlex
import signal
import sys
import time
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

try:
    import jax
    import jax.numpy as jnp
    import numpy as np
    import optax
    import orbax.checkpoint as ocp
    from etils import epath
    from flax import nnx
    from jax import Array
    from jax.experimental import multihost_utils
    from tqdm import tqdm
except ImportError as error:
    sys.exit(f'utm: {error}. Run pip install -U flax "jax<0.12.2" tqdm, then restart Python.')

NOTEBOOK_ARGS = "--preset demo"  # The flags that this file runs with when pasted into a cell.

# ======================================== Configuration ========================================
CARRIED = """--augment --disable_act --norm rms --post_norm --inject_input --step_signal none
    --optimizer muon --memory_tokens 0 --segments 16 --steps 50000 --eval_interval 5000"""
PRESETS = {
    "paper": "",
    "demo": f"""{CARRIED} --data demo --positions grid --hidden_size 64 --num_heads 2 --mlp_ratio 2
        --memory_tokens 4 --max_ponder_steps 3 --segments 4 --pool 32 --test_loops 96 --lr 1e-2
        --warmup_steps 100 --ema_decay 0.95 --batch_size 16 --steps 1500 --eval_interval 500""",
    "fast": f"""{CARRIED} --positions grid --hidden_size 256 --layers 2 --max_ponder_steps 4 --pool
        128 --test_loops 1024 --lr 4e-3 --weight_decay 0.05 --warmup_steps 100 --ema_decay 0.995""",
    "urm": f"""{CARRIED} --layers 4 --mlp convswiglu --max_ponder_steps 12 --forward_only_loops 6
        --lr 1e-4 --batch_size 128""",
    "ut": """--memory_tokens 0 --norm layer --post_norm --mlp relu --mlp_ratio 4
        --positions sinusoid --step_signal sinusoid""",
    "lm": """--causal --hidden_size 1024 --num_heads 16 --memory_tokens 0 --max_ponder_steps 24
        --disable_act --norm rms --mlp leaky_relu2 --mlp_ratio 3 --batch_size 16""",
}


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)  # The command line shows it as one line.


def flag(default: Any, doc: str, *others: str, low: float = 0, high: float = 2**31 - 1) -> Any:
    """A field of Config: its value in the paper, its help, and its other choices or its range."""
    about = dict(paper=default, type=type(default), doc=doc, range=(low, high))
    return dataclasses.field(default=None, metadata=about | {"of": others and (default, *others)})


@dataclasses.dataclass(frozen=True)
class Config:
    """Every setting, and so every flag. One left out comes from the preset, else the paper."""

    preset: str = flag("paper", "the settings to start from", *list(PRESETS)[1:])
    # The paper's model
    memory_tokens: int = flag(16, "T: scratchpad tokens beside the cells", high=1024)
    hidden_size: int = flag(512, "D: the width of each token's state", low=2)
    num_heads: int = flag(8, "H: attention heads", low=1)
    norm: str = flag("derf", "the block's normalisation", "rms", "layer")
    max_ponder_steps: int = flag(18, "K: the most loops of the block", low=1)
    disable_act: bool = flag(False, "run every token for all K loops")
    router_init_bias: float = flag(-3.0, "-3 is the deep start; 0 and 1 are the trap", low=-100)
    ponder_lambda: float = flag(0.0, "the weight of the ponder cost in the loss")
    lambda_warmup_steps: int = flag(0, "steps over which that weight rises from 0")
    # Training
    data: str = flag("sapientinc/sudoku-extreme", "a Hub data set, a folder, a text file or demo")
    augment: bool = flag(False, "apply a random symmetry to each Sudoku")
    seed: int = flag(0, "decides the initial weights and every batch")
    batch_size: int = flag(256, "B: puzzles per step, over all devices", low=1)
    epochs: int = flag(4, "passes over the training set", low=1)
    steps: int = flag(0, "optimiser steps; 0 takes them from --epochs")
    optimizer: str = flag("adamw", "what updates the block's matrices", "muon")
    lr: float = flag(3e-4, "the peak learning rate")
    warmup_steps: int = flag(1000, "steps over which the learning rate rises from 0")
    weight_decay: float = flag(0.01, "on every weight; with Muon, on its matrices (others: 0.01)")
    ema_decay: float = flag(0.999, "decay of the averaged weights that get evaluated", high=1)
    # Variants
    layers: int = flag(1, "layers in the looped block", low=1)
    post_norm: bool = flag(False, "normalise after each residual sum, not before each branch")
    inject_input: bool = flag(False, "add the embedded input before every loop")
    positions: str = flag("rope", "grid is RoPE by row, column and box", "grid", "sinusoid")
    step_signal: str = flag("learned", "how a loop knows its number", "sinusoid", "none")
    mlp: str = flag("swiglu", "the block's MLP", "convswiglu", "relu", "leaky_relu2")
    mlp_ratio: float = flag(8 / 3, "the MLP's inner width over D", low=0.5)
    causal: bool = flag(False, "a language model: attend only backwards; --data is a text file")
    context: int = flag(512, "bytes per sequence of a text file", low=1, high=2048)
    forward_only_loops: int = flag(0, "how many of the first loops get no gradient")
    segments: int = flag(1, "mean optimiser steps that a puzzle's state is carried for", low=1)
    pool: int = flag(1, "batches of carried puzzles, visited in turn", low=1)
    state_noise: float = flag(0.0, "std of the noise added to a carried state in training")
    test_loops: int = flag(0, "the most loops at test time; 0 means K times --segments")
    stop_confidence: float = flag(0.9, "a carried puzzle stops once every cell is this sure")
    # Running
    run_dir: str = flag("", "a folder or gs:// path; by default named from the flags, in runs/")
    dtype: str = flag("auto", "of products; auto is bfloat16 where native", "bfloat16", "float32")
    multihost: bool = flag(False, "join the other hosts of a pod, which run the same command")
    log_interval: int = flag(50, "steps between lines of metrics.jsonl", low=1)
    eval_interval: int = flag(1000, "steps between periodic evaluations", low=1)
    checkpoint_interval: int = flag(2500, "steps between checkpoints", low=1)
    eval_puzzles: int = flag(512, "test puzzles in a periodic evaluation; 0 for none")
    test_puzzles: int = flag(0, "test puzzles in the final evaluation; 0 for all")

    def __post_init__(self) -> None:
        words = PRESETS.get(self.preset, "").split()
        preset = vars(add_flags(argparse.ArgumentParser()).parse_args(words))
        if self.epochs is not None:
            preset.pop("steps", None)  # Or the preset's --steps would outrank the user's --epochs.
        for field in dataclasses.fields(self):
            name, value, about = field.name, getattr(self, field.name), field.metadata
            value = preset.get(name, about["paper"]) if value is None else value
            object.__setattr__(self, name, float(value) if about["type"] is float else value)
            choices, (low, high) = about["of"], about["range"]
            require(not choices or value in choices, f"--{name} must be one of {choices}")
            if not isinstance(value, str):
                require(low <= value <= high, f"--{name} must be {low} to {high}, not {value}")
        D, H, K = self.hidden_size, self.num_heads, self.max_ponder_steps
        require(D % (2 * H) == 0, f"--num_heads {H} must divide --hidden_size {D} into even widths")
        require(self.forward_only_loops < K, "--forward_only_loops must be below the K loops")
        require(not self.causal or self.segments == 1, "--causal cannot carry --segments")


def add_flags(parser: argparse.ArgumentParser, *only: str) -> argparse.ArgumentParser:
    """Make a flag of each field of Config, or of those named."""
    for field in (f for f in dataclasses.fields(Config) if f.name in only or not only):
        about = field.metadata
        kind: dict[str, Any] = {"type": about["type"], "choices": about["of"] or None}
        kind = {"action": argparse.BooleanOptionalAction} if about["type"] is bool else kind
        doc = f"{about['doc']} (paper: {about['paper']!r})"
        parser.add_argument(f"--{field.name}", default=argparse.SUPPRESS, help=doc, **kind)
    return parser


# ============================================ Data =============================================
# A puzzle is two rows of L tokens, its question and its answer, so a split is (rows, 2, L).
# Token 0 is padding, which is neither attended to nor scored; 1 is a blank; 2..10 are the digits.

PAD, BLANK, MAX_LENGTH = 0, 1, 2048
HOUSES = np.array([(i // 9, i % 9, i // 27 * 3 + i % 9 // 3) for i in range(81)]).T  # Row, col, box
Table = dict[str, Any]  # From a place, such as "train.csv line 2", to (question, answer, rating).


class Task(NamedTuple):  # What a model needs to know of its data. The defaults are Sudoku's.
    vocab: int = 11
    sudoku: bool = True
    padded: bool = False
    alphabet: str = "123456789"  # The characters of tokens 2, 3, ...


class Data(NamedTuple):
    task: Task
    train: np.ndarray
    test: np.ndarray
    ratings: np.ndarray = np.zeros(0)  # How hard each test puzzle is, where the data says.


def decode(path: Any) -> io.TextIOWrapper:
    """The lines of a UTF-8 or UTF-16 file, or stdin. Bytes of other encodings stay distinct."""
    content = sys.stdin.buffer.read() if path == "-" else epath.Path(path).read_bytes()
    return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content), "surrogateescape")


def read_csv(path: epath.Path) -> Iterator[tuple[str, Any]]:
    """Read the rows below the first line that names a question and an answer column."""
    file, where = decode(path), f"{path} line "
    for top, line in enumerate(file, 1):
        header = re.sub("quizzes|puzzle", "question", re.sub("solutions?", "answer", line.lower()))
        names = [name.strip('" \n') for name in re.split("[,;\t|]", header)]
        if "question" in names and "answer" in names:
            comma = max(",;\t|", key=line.count)  # The header shows how fields are set apart.
            rows = csv.reader(file, delimiter=comma, skipinitialspace=f"{comma} " in line)
            for row in (row for row in rows if "".join(row).strip()):
                place, cell = where + str(top + rows.line_num), dict(zip(names, row)).get
                if any(row[len(names) :]):
                    raise ValueError(f"{place}: more fields than the header names")
                yield place, (cell("question", ""), cell("answer", ""), cell("rating", ""))


def read_hub(name: str, split: str) -> Iterator[tuple[str, Any]]:
    """Download a split. It must be read as text, or an answer's 81 digits would become a float."""
    try:
        load_dataset = importlib.import_module("datasets").load_dataset  # Slow, so only if needed.
        rows = load_dataset(name, split=split, converters={"question": str, "answer": str})
    except Exception as error:
        advice = "Offline, give --data a folder with train.csv and test.csv, or try --preset demo"
        raise ValueError(f"no folder {name}, and its download failed: {error}. {advice}") from error
    column = rows.to_dict().get
    cells = zip(column("question", []), column("answer", []), column("rating", [""] * len(rows)))
    return ((f"{name} {split}.csv line {number}", row) for number, row in enumerate(cells, 2))


def refuse(table: Table, bad: Any, cause: str) -> None:
    require(not np.any(bad), f"{list(table)[np.argmax(bad)]}: {cause}")


def tokenise(texts: Sequence[str], alphabet: str, length: int) -> np.ndarray:
    """Look up all characters at once: (rows, length). One outside the alphabet becomes PAD."""
    lookup = np.zeros(sys.maxunicode + 1, np.min_scalar_type(len(alphabet) + 1))
    lookup[list(map(ord, alphabet))] = range(2, len(alphabet) + 2)
    return lookup[np.array(texts, f"U{length}").view(np.uint32)].reshape(-1, length)


def breaks_rules(grids: np.ndarray) -> np.ndarray:
    """Whether each of the (rows, 81) grids repeats a digit within a row, column or box."""
    bits = (np.uint16(1) << np.ascontiguousarray(grids.T)) >> 2  # A bit per digit; blanks get none.
    houses = (bits[house == index] for house in HOUSES for index in range(9))
    return np.any([h.sum(0, np.uint16) != np.bitwise_or.reduce(h) for h in houses], axis=0)


def sudoku_tokens(table: Table, columns: int) -> np.ndarray:
    """Tokenise and check the questions, or the questions and answers: (rows, columns, 81)."""
    grids = []
    for column in range(columns):
        texts = [row[column].strip(" '=\"") for row in table.values()]
        refuse(table, ["E+" in text for text in texts], "a spreadsheet rounded the digits")
        refuse(table, [len(text) != 81 for text in texts], "a Sudoku must have 81 cells")
        tokens = tokenise(texts, Task().alphabet + ".0", 81)
        refuse(table, ~tokens.all(1), "a cell must be a digit, or . or 0 for a blank")
        grids.append(np.where(tokens > 10, BLANK, tokens))
        refuse(table, breaks_rules(grids[-1]), "a digit is repeated in a row, column or box")
    for answer in grids[1:]:
        agrees = np.where(grids[0] == BLANK, answer != BLANK, answer == grids[0])
        refuse(table, ~agrees.all(1), "the answer contradicts its clues or has a blank")
    return np.stack(grids, axis=1)


def string_puzzles(table: Table) -> tuple[Task, np.ndarray]:
    """Variant: any strings. Every question gets the same number of blanks after it, enough for
    any answer, and a shorter answer ends in blanks. So the padding never tells its length."""
    columns = list(zip(*table.values()))[:2]
    size = np.array([list(map(len, texts)) for texts in columns])  # (2, rows)
    refuse(table, (size.min(0) < 1) | (size.max(0) > MAX_LENGTH), f"not 1 to {MAX_LENGTH} long")
    ends: Any = size[0] + (size[1] - size[0]).max(initial=0)
    alphabet = "".join(sorted(set("".join(columns[0] + columns[1])) - {"\0"}))
    tokens = np.stack([tokenise(texts, alphabet, ends.max()) for texts in columns], axis=1)
    tokens = np.maximum(tokens, np.arange(ends.max()) < ends[:, None, None])
    return Task(len(alphabet) + 2, False, not tokens.all(), alphabet), tokens


@contextlib.contextmanager
def replacing(path: epath.Path) -> Iterator[Any]:
    """Gives a file to write, which then takes the place of `path` in one move."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with (draft := path.with_name(f"{path.name}.{os.getpid()}.tmp")).open("wb") as file:
        yield file
    draft.replace(path)


def load_tables(source: epath.Path) -> Data:
    """Tokenise a folder of CSV files or a Hub data set, once: the arrays are cached."""
    files, local = [source / "train.csv", source / "test.csv"], source.exists()
    key = "-".join([f"{zlib.crc32(f.read_bytes()):x}" for f in files] if local else source.parts)
    cache = epath.Path(os.getenv("UTM_CACHE", "~/.cache/utm")).expanduser() / f"{key}.v1.npz"
    if not cache.exists():
        train, rest = (read_csv(f) if local else read_hub(str(source), f.stem) for f in files)
        head, test = dict(itertools.islice(train, 100)), dict(rest)
        require(head and test, f"{files[bool(head)]} has no rows under question and answer columns")
        sample = ["\n".join(row[:2]) for row in head.values()]
        if np.mean([bool(re.search(r"(?m)^\W*([.\d]{81}|.*E\+80)\W*$", s)) for s in sample]) > 0.5:
            chunks = iter(lambda: dict(itertools.islice(train, 2000)), {})  # To bound the memory
            parts = [sudoku_tokens(table, 2) for table in itertools.chain([head], chunks, [test])]
            task, tokens = Task(), np.concatenate(parts)
        else:
            task, tokens = string_puzzles(head | dict(train) | test)
        ratings = [int(r) if str(r).strip().isdecimal() else -1 for *_, r in test.values()]
        with replacing(cache) as out:
            np.savez(out, json.dumps(task), *np.split(tokens, [-len(test)]), ratings)
    description, *arrays = np.load(cache).values()
    return Data(Task(*json.loads(description.item())), *arrays)


def load_arrays(folder: epath.Path) -> Data:
    """Variant: the .npy folders that HRM, TRM, URM and utm-jax build for Sudoku, mazes and ARC."""
    V, splits = json.loads((folder / "train/dataset.json").read_text())["vocab_size"], []
    for split in (folder / "train", folder / "test"):
        x, y = (np.load(split / f"all__{name}.npy", "r") for name in ("inputs", "labels"))
        require(x.shape == y.shape and x.shape[1] <= MAX_LENGTH, f"{split}: unequal or too long")
        require(all(0 <= a.min() <= a.max() < V for a in (x, y)), f"{split}: a token is not < {V}")
        splits.append(np.stack([x, y], 1, dtype=np.min_scalar_type(V), casting="unsafe"))
    padded = not all(split[:, 0].all() for split in splits)
    return Data(Task(V, sudoku=(V, x.shape[1], padded) == (11, 81, False), padded=padded), *splits)


def load_text(path: epath.Path, config: Config) -> Data:
    """Variant: the answer to each byte is the next one. The last tenth is held out."""
    tokens, splits = np.frombuffer(path.read_bytes(), np.uint8).astype(np.uint16) + 1, []
    require(config.causal, f"--data {path} is a file: give its folder, or use --preset lm for text")
    require(len(tokens) >= 20, f"{path} is too short to learn from")
    for part in np.split(tokens, [len(tokens) * 9 // 10]):
        pairs = np.pad([part[:-1], part[1:]], [(0, 0), (0, -(len(part) - 1) % config.context)])
        splits.append(pairs.reshape(2, -1, config.context).swapaxes(0, 1).copy())
    return Data(Task(257, sudoku=False, padded=True, alphabet="bytes"), *splits)


def generate_sudoku(tries: int) -> np.ndarray:
    """Easy puzzles for the demo. Fill grids at random, tightest cell first, and drop dead ends.
    Then blank each cell whose peers still show the other eight digits: the solution is unique."""
    peers = (HOUSES[:, :, None] == HOUSES[:, None]).any(0) & ~np.eye(81, dtype=bool)  # (81, 81)
    rng, each = np.random.default_rng(0), np.arange(tries)
    answers, allowed = np.zeros((tries, 81), np.uint8), np.ones((9, tries, 81), bool)
    for _ in range(81):
        cell = np.where(answers, 10, allowed.sum(0, np.uint8)).argmin(1)
        digit = (allowed[:, each, cell] * rng.random((9, tries))).argmax(0)
        answers[each, cell] = digit + 2
        allowed[digit, each] &= ~peers[cell]
    questions = answers.copy()
    for cell in rng.random((81, tries)).argsort(0):
        seen = np.bitwise_or.reduce(np.uint16(1) << questions * peers[cell], axis=1) >> 2
        questions[each, cell] = np.where(np.bitwise_count(seen) == 8, BLANK, answers[each, cell])
    return np.stack([questions, answers], axis=1)[~breaks_rules(answers)]


def load_data(config: Config) -> Data:
    path = epath.Path(config.data)
    require(path.exists() or not config.causal, f"no file {path}: give --data a text file")
    if config.data == "demo":
        return Data(Task(), *np.split(generate_sudoku(4000), [-512]))
    if (path / "train/dataset.json").exists():
        return load_arrays(path)
    return load_text(path, config) if os.path.isfile(path) else load_tables(path)


def augment(key: Array, puzzle: Array) -> Array:
    """One of Sudoku's symmetries: relabel the digits, shuffle the bands and the rows within each,
    do the same to the columns, and perhaps transpose. Sorting random numbers is the shuffle."""
    digits, bands, lines, flip = jnp.split(jax.random.uniform(key, (34,)), [9, 15, 33])
    relabel = jnp.append(jnp.array([PAD, BLANK]), 2 + digits.argsort()).astype(puzzle.dtype)
    order = 3 * bands.reshape(2, 3, 1).argsort(1) + lines.reshape(2, 3, 3).argsort(2)
    rows, columns = order.reshape(2, 9)
    cells = 9 * rows[:, None] + columns  # (9, 9): where each cell comes from
    return relabel[puzzle[:, jnp.where(flip < 0.5, cells, cells.T).ravel()]]


def batches(config: Config, rows: int, first_step: int) -> Iterator[np.ndarray]:
    """The row numbers of each batch, from the seed and step alone, so a run can resume anywhere."""
    B, per_epoch = config.batch_size, max(1, rows // config.batch_size)
    for epoch in itertools.count(first_step // per_epoch):
        order = np.random.default_rng([config.seed, epoch]).permutation(rows).astype(np.int32)
        yield from np.resize(order, (per_epoch, B))[max(0, first_step - epoch * per_epoch) :]


# =================================== Memory tokens and RoPE ====================================
# A cell's state must hold its own digit, which leaves little room for working. So T learned
# tokens, which have no label, go in front of the cells; without them the paper solves almost none:
#
#     h = [memory + type[0] ; embedding[question] + type[1]]
#
# RoPE (Su et al.) turns each pair of a query's or key's features by an angle proportional to its
# position, so attention sees relative position. Memory counts 0..T-1 and the cells start again
# from 0, so that a cell's angles do not depend on T.


def weight(rngs: nnx.Rngs, *shape: int, std: float = 0) -> nnx.Param:
    """Normal with the given std, or else LeCun normal, which keeps its input's scale."""
    draw = nnx.initializers.normal(std) if std else nnx.initializers.lecun_normal()
    return nnx.Param(draw(rngs.params(), shape))


class Embedding(nnx.Module):
    def __init__(self, config: Config, vocab: int, rngs: nnx.Rngs) -> None:
        T, D = config.memory_tokens, config.hidden_size
        std = 1 if config.post_norm else D**-0.5  # Variant: post-norm states have unit scale.
        self.token = weight(rngs, vocab, D, std=std)
        self.type = weight(rngs, 2, D, std=D**-0.5)
        self.memory = weight(rngs, T, D, std=0.02) if T else None
        self.cell = weight(rngs, 81, D, std=std) if config.positions == "grid" else None  # Variant

    def __call__(self, questions: Array) -> Array:  # (B, L) to (B, N, D)
        h = self.token[questions] + self.type[1] + (0 if self.cell is None else self.cell[...])
        if self.memory is None:
            return h
        return jnp.concatenate([jnp.tile(self.memory[...] + self.type[0], (len(h), 1, 1)), h], 1)


def angles(positions: Any, width: int) -> Array:
    """An angle per position and pair of features, at rates that fall from 1 to 1/10,000."""
    return positions[..., None] * 10_000.0 ** -jnp.linspace(0, 1, width // 2, endpoint=False)


def rope_angles(config: Config, length: int) -> Array:
    T, width = config.memory_tokens, config.hidden_size // config.num_heads
    if config.positions == "grid":
        # Variant (after sotaku): the pairs take turns to follow the row, the column and the box,
        # a whole number of turns per nine, so each "same house" is one dot product away.
        harmonic, house = np.divmod(np.arange(width // 2), 3)
        return jnp.pad(HOUSES[house].T * (1 + harmonic % 4) * 2 * np.pi / 9, [(T, 0), (0, 0)])
    return angles(np.r_[:T, :length], width) * (config.positions == "rope")  # (N, width / 2)


def rotate(x: Array, angle: Array) -> Array:
    """RoPE on (B, H, N, D/H): feature i is paired with feature i + half."""
    (a, b), cos, sin = jnp.split(x, 2, axis=-1), jnp.cos(angle), jnp.sin(angle)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


# ========================================== The block ==========================================
#     u = u + Attention(Derf(u))
#     u = u + (silu(n Wgate) * (n Wup)) Wdown,    n = Derf(u) = erf(alpha * u + shift)
#
# Derf bounds each feature as a norm would, but with no statistics. Queries and keys do get an
# RMSNorm, or attention's logits could grow from loop to loop until the softmax saturates.
# Weights, states and the softmax are float32. Only the products are bfloat16, where it is native.


def native_dtype() -> str:
    """bfloat16 on TPUs and on GPUs from Ampere on, which also have cuDNN's fused attention."""
    device = jax.devices()[0]
    ampere = "cuda" in device.client.platform_version and float(device.compute_capability) >= 8
    return "bfloat16" if ampere or device.platform == "tpu" else "float32"


def project(x: Array, *matrices: Array) -> list[Array]:
    """x times each matrix, as one large product, which is faster than several small ones."""
    y = x.reshape(-1, x.shape[-1]) @ jnp.concatenate(matrices, axis=1).astype(x.dtype)
    return jnp.split(y.reshape(*x.shape[:-1], -1), len(matrices), axis=-1)


class Derf(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.alpha = nnx.Param(1 + weight(rngs, width, std=0.02)[...])
        self.shift = nnx.Param(jnp.zeros(width))

    def __call__(self, x: Array) -> Array:
        return jax.lax.erf(self.alpha[...] * x + self.shift[...])


def make_norm(config: Config, rngs: nnx.Rngs) -> Derf | nnx.RMSNorm | nnx.LayerNorm:
    if config.norm == "rms":  # The paper's ablation. As a post-norm it has no gain (URM).
        return nnx.RMSNorm(config.hidden_size, use_scale=not config.post_norm, rngs=rngs)
    return (Derf if config.norm == "derf" else nnx.LayerNorm)(config.hidden_size, rngs=rngs)


def fused_attention(q: Array, k: Array, v: Array) -> Array:
    """softmax(q k) v by cuDNN, which never stores the N x N weights but needs N to be even."""
    B, _, N, _ = q.shape
    q, k, v = (jnp.pad(x.swapaxes(1, 2), [(0, 0), (0, N % 2), (0, 0), (0, 0)]) for x in (q, k, v))
    attend = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
    return attend(q, k, v, key_value_seq_lengths=jnp.full(B, N, jnp.int32))[:, :N].swapaxes(1, 2)


class Attention(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        D, self.heads = config.hidden_size, config.num_heads
        self.query, self.key, self.value, self.out = (weight(rngs, D, D) for _ in range(4))
        self.query_norm = nnx.RMSNorm(D // self.heads, rngs=rngs)
        self.key_norm = nnx.RMSNorm(D // self.heads, rngs=rngs)

    def __call__(self, x: Array, angle: Array, mask: Array | None) -> tuple[Array, Array]:
        """Also returns the (H, N, N) weights, which cost nothing unless a caller reads them."""
        (B, N, D), width = x.shape, x.shape[-1] // self.heads
        qkv = project(x, self.query[...], self.key[...], self.value[...])
        q, k, v = (y.reshape(B, N, self.heads, width).swapaxes(1, 2) for y in qkv)  # (B, H, N, D/H)
        q = rotate(self.query_norm(q), angle).astype(x.dtype)
        k = rotate(self.key_norm(k), angle).astype(x.dtype)
        logits = jnp.matmul(q, k.mT, preferred_element_type=jnp.float32) / width**0.5
        weights = jax.nn.softmax(logits if mask is None else jnp.where(mask, logits, -1e9))
        cudnn = jax.default_backend() == "gpu" and x.dtype == native_dtype() == "bfloat16"
        fused = cudnn and mask is None and width in (32, 64, 128)
        y = fused_attention(q, k, v) if fused else weights.astype(x.dtype) @ v
        return project(y.swapaxes(1, 2).reshape(B, N, D), self.out[...])[0], weights.mean(0)


class MLP(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        D, inner = config.hidden_size, int(config.mlp_ratio * config.hidden_size)
        self.kind = config.mlp
        self.gate = weight(rngs, D, inner) if "swiglu" in self.kind else None
        self.up, self.down = weight(rngs, D, inner), weight(rngs, inner, D)
        self.conv = weight(rngs, 3, 1, inner, std=0.5) if self.kind == "convswiglu" else None

    def __call__(self, x: Array) -> Array:
        def widen(w: Array) -> Array:
            """Zeros change no result, and matrix units run far better at 1408 than at 1365."""
            extra = -w.shape[-1] % 64 if x.dtype == jnp.bfloat16 else 0
            return jnp.pad(w, [(0, 0)] * (w.ndim - 1) + [(0, extra)]).astype(x.dtype)

        if self.gate is not None:
            gate, up = project(x, widen(self.gate[...]), widen(self.up[...]))
            a = jax.nn.silu(gate) * up
        else:  # Variants: the 2018 model's MLP, and the language model's.
            [up] = project(x, widen(self.up[...]))
            a = jax.nn.relu(up) if self.kind == "relu" else jax.nn.leaky_relu(up, 0.5) ** 2
        if self.conv is not None:  # Variant (URM): each feature mixes with the previous token's.
            w0, w1, bias = widen(self.conv[...])
            a = jax.nn.silu(w0 * jnp.pad(a[:, :-1], [(0, 0), (1, 0), (0, 0)]) + w1 * a + bias)
        return project(a, widen(self.down[...].T).T)[0]


class Layer(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.post_norm = config.post_norm
        self.dtype = native_dtype() if config.dtype == "auto" else config.dtype
        self.attention, self.attention_norm = Attention(config, rngs), make_norm(config, rngs)
        self.mlp, self.mlp_norm = MLP(config, rngs), make_norm(config, rngs)

    def __call__(self, u: Array, angle: Array, mask: Array | None) -> tuple[Array, Array]:
        if self.post_norm:  # Variant: the state keeps its scale, however many loops it runs.
            y, weights = self.attention(u.astype(self.dtype), angle, mask)
            u = self.attention_norm(u + y)
            return self.mlp_norm(u + self.mlp(u.astype(self.dtype))), weights
        y, weights = self.attention(self.attention_norm(u).astype(self.dtype), angle, mask)
        u = u + y
        return u + self.mlp(self.mlp_norm(u).astype(self.dtype)), weights


# ========================= ACT, the deep start and the ponder gradient =========================
# After each loop a router gives every token a probability of halting (Graves, 2016). A token halts
# once they add up to nearly 1, and its output blends its states, by weights that sum to 1:
#
#     p = sigmoid(u Wrouter + b)
#     w = p while mass + p < 1 - epsilon; then the remainder, 1 - mass; then 0        mass += w
#     logits = sum over loops of w * (u Whead + bhead)
#
# The head is linear, so blending V logits is the same as the paper's blending of D features.
#
# The deep start (the paper's section 3). With b = 0, p is near 1/2 and tokens halt after two
# loops. Later loops then get no gradient, so they stay useless, so the router never asks for
# them. With b = -3, p is near 0.05: training starts at full depth and can shorten it later.
#
# The ponder gradient (section 5). The cost of thinking is steps + remainder. The count of steps is
# an integer with no gradient, so alone it would leave lambda doing nothing. The remainder is 1
# minus the earlier p's, and lowering it raises them: that is how the cost reaches the router.


class Thought(NamedTuple):  # What one loop hands to the next, and the last one to the caller.
    h: Array  # (B, N, D) each token's state
    running: Array  # (B, N) whether it has yet to halt
    mass: Array  # (B, N) the sum of its weights so far
    steps: Array  # (B, N) the loops it has run
    remainder: Array  # (B, N) its weight at the loop where it halted
    logits: Array  # (B, L, V) the blend so far


def halt(old: Thought, u: Array, p: Array, logits: Array, last: Array) -> tuple[Thought, Array]:
    """One step of ACT, given the block's output u. Also returns this loop's weights w."""
    wants_more = old.running & (old.mass + p < 0.95)  # 1 - epsilon, with epsilon = 0.05
    running = wants_more & ~last
    remainder = jnp.where(old.running & ~running, 1 - old.mass, 0)
    w = jnp.where(running, p, remainder)
    h = jnp.where(wants_more[..., None], u, old.h)  # A halted token is frozen, but still read.
    blend = old.logits + w[:, -logits.shape[1] :, None] * logits
    steps = old.steps + old.running
    return Thought(h, running, old.mass + w, steps, old.remainder + remainder, blend), w


class Model(nnx.Module):
    def __init__(self, config: Config, task: Task, rngs: nnx.Rngs) -> None:
        self.config, self.task = config, task
        D, K, learned = config.hidden_size, config.max_ponder_steps, config.step_signal == "learned"
        self.embedding = Embedding(config, task.vocab, rngs)
        self.step_embedding = weight(rngs, K, D, std=D**-0.5) if learned else None
        self.layers = nnx.List([Layer(config, rngs) for _ in range(config.layers)])
        deep_start = nnx.initializers.constant(config.router_init_bias)
        self.router = nnx.Linear(D, 1, bias_init=deep_start, rngs=rngs)
        self.head = nnx.Linear(D, task.vocab, rngs=rngs)

    def block(self, u: Array, t: Array, questions: Array) -> tuple[Array, Array]:
        """Loop number t. The step embedding lets the same weights act differently each time."""
        config, L, (_, N, D) = self.config, questions.shape[1], u.shape
        if self.step_embedding is not None:
            u += self.step_embedding[t % config.max_ponder_steps]
        for kind, index in ((config.step_signal, t), (config.positions, np.r_[: N - L, :L])):
            if kind == "sinusoid":  # Variant (Dehghani et al.): add the angles' sines and cosines.
                u += jnp.concatenate([jnp.sin(angles(index, D)), jnp.cos(angles(index, D))], -1)
        mask = None
        if self.task.padded or config.causal:
            mask = jnp.pad(questions != PAD, [(0, 0), (N - L, 0)], constant_values=True)
            mask = mask[:, None, None, :] & (jnp.tri(N, dtype=bool) if config.causal else True)
        for layer in self.layers:
            u, attention = layer(u, rope_angles(config, L), mask)
        return u, attention

    def __call__(self, questions: Array, state: Any = 0, loops: int = 0, skip: bool = True) -> Any:
        """Loop until all have halted, at most K or `loops` times: (Thought, trace by loop)."""
        config, (B, L), loops = self.config, questions.shape, loops or self.config.max_ponder_steps
        x = self.embedding(questions)

        def think(old: Thought, t: Array) -> tuple[Thought, dict[str, Array]]:
            # Variant: adding the input at every loop keeps the clues in view for ever.
            u, attention = self.block(old.h + x if config.inject_input else old.h, t, questions)
            p = jnp.zeros(()) if config.disable_act else jax.nn.sigmoid(self.router(u)[..., 0])
            logits = self.head(u[:, -L:])
            new, w = halt(old, u, p, logits, last=t == loops - 1)
            return new, dict(p=p.mean(), w=w.mean(), guess=logits.argmax(-1), attention=attention)

        def think_if_needed(old: Thought, t: Array) -> tuple[Thought, dict[str, Array]]:
            """Once all have halted every w is 0: skipping changes no output and no gradient."""
            nothing = optax.tree.zeros_like(jax.eval_shape(think, old, t)[1])
            return jax.lax.cond(old.running.any(), think, lambda old, t: (old, nothing), old, t)

        # A scan compiles the block once, whatever K is. The backward pass recomputes each loop,
        # which is cheaper than storing and fetching it, except for an accelerator's products.
        keep = None
        if jax.default_backend() != "cpu":
            keep = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
            think = jax.checkpoint(think, prevent_cse=False, policy=keep)  # Fuses within the cond.
        body = think_if_needed if skip and not config.disable_act else think
        body = jax.checkpoint(body, prevent_cse=False, policy=keep)
        h, zero = state + (jnp.zeros_like(x) if config.inject_input else x), jnp.zeros(x.shape[:2])
        thought = Thought(h, zero == 0, zero, zero, zero, jnp.zeros((B, L, self.task.vocab)))
        # Variant (URM): truncated backpropagation, which buys depth at the price of a forward pass.
        if free := min(config.forward_only_loops, loops - 1) if skip else 0:
            thought = jax.lax.stop_gradient(jax.lax.scan(body, thought, jnp.arange(free))[0])
        return jax.lax.scan(body, thought, jnp.arange(free, loops))


def score(thought: Thought, puzzles: Array) -> dict[str, Array]:
    """How each puzzle went, as sums over its cells or its tokens, leaving out the padding."""
    answers, T = puzzles[:, 1].astype(int), thought.steps.shape[1] - puzzles.shape[-1]
    loss = optax.softmax_cross_entropy_with_integer_labels(thought.logits, answers)
    by_cell = {"cells": 1, "correct": thought.logits.argmax(-1) == answers, "loss": loss}
    by_token = {"tokens": 1, "steps": thought.steps, "remainder": thought.remainder}
    tokens = jnp.pad(puzzles[:, 0] != PAD, [(0, 0), (T, 0)], constant_values=True)
    sums = jax.tree.map(lambda x: (x * (answers != PAD)).sum(1), by_cell)
    return sums | jax.tree.map(lambda x: (x * tokens).sum(1), by_token)


def summarise(scores: dict[str, Any]) -> dict[str, Any]:
    """Exact match counts whole puzzles. Cell accuracy, which includes the clues, is far higher."""
    return {
        "exact_match": (scores["correct"] == scores["cells"]).mean(),
        "cell_accuracy": scores["correct"].sum() / scores["cells"].sum(),
        "loss": scores["loss"].sum() / scores["cells"].sum(),
        "mean_halt": scores["steps"].sum() / scores["tokens"].sum(),
    }


def loss_fn(model: Model, puzzles: Array, step: Array, state: Array | float) -> tuple[Array, Any]:
    """Cross-entropy + lambda * ponder cost. Lambda warms up, or the router would learn to halt
    before the later loops had learned anything worth waiting for."""
    thought, trace = model(puzzles[:, 0], state)
    scores, warmup = score(thought, puzzles), model.config.lambda_warmup_steps
    ponder_cost = (scores["steps"] + scores["remainder"]).sum() / scores["tokens"].sum()
    ponder_lambda = model.config.ponder_lambda * (jnp.minimum(1, step / warmup) if warmup else 1)
    metrics = summarise(scores) | {"ponder_cost": ponder_cost, "p": trace["p"], "w": trace["w"]}
    solved = scores["correct"] == scores["cells"]
    return metrics["loss"] + ponder_lambda * ponder_cost, (metrics, thought.h, solved)


# ==================================== Muon and the schedule ====================================
# A matrix's gradient is dominated by a few directions. For the block's matrices, Muon (Jordan et
# al.) turns the momentum U S V' into U V', in five Newton-Schulz steps, so rare directions learn as
# fast. Scaled by 0.2 sqrt(max(rows, columns)), its update is as large as AdamW's: one rate serves.


def make_optimizer(config: Config, steps: int) -> optax.GradientTransformation:
    """The rate rises linearly from 0, then falls along a cosine to 1e-5 at the last step."""
    warmup, floor = min(config.warmup_steps, steps - 1), min(1e-5, config.lr)
    rate = optax.warmup_cosine_decay_schedule(0.0, config.lr, warmup, steps, floor)
    decay = config.weight_decay if config.optimizer == "adamw" else 0.01
    adamw = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, weight_decay=decay))
    if config.optimizer == "adamw":
        return adamw
    muon = optax.contrib.muon(rate, weight_decay=config.weight_decay, consistent_rms=0.2)

    def group(path: Any, array: Array) -> str:  # Tables, read-outs and vectors stay on AdamW.
        return "muon" if path[0].name == "layers" and array.ndim == 2 else "adamw"

    groups = functools.partial(jax.tree.map_with_path, group)
    return optax.partition({"muon": muon, "adamw": adamw}, groups)


# ================================ The sharded step and the EMA =================================
# Every device holds the weights and the training set, and takes a slice of each batch. XLA derives
# the rest, so the step is written as for one device and gives the same numbers on any count.
# What gets evaluated is an average of the weights, which smooths away the last steps' noise:
#
#     ema = decay * ema + (1 - decay) * weights


def sharding(*axes: str | None) -> jax.NamedSharding:
    """sharding() copies an array to every device; sharding("data") splits its first axis."""
    return jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("data",)), jax.P(*axes))


# Variant (HRM, TRM, URM): a puzzle keeps its state h from one optimiser step, or segment, to the
# next, so the model learns to think for far longer than it backpropagates. But weights that meet a
# puzzle many steps in a row memorise it. So a pool of R batches is in flight, visited in turn.
Pool = collections.namedtuple("Pool", "puzzles h stays")  # (R, B, 2, L), (R, B, N, D), (R, B)
TrainState = collections.namedtuple("TrainState", "step model ema optimizer pool")


def train_step(state: TrainState, rows: Array, table: Array, steps: int) -> tuple[TrainState, Any]:
    """Take these rows of the (rows, 2 L) training table, and update the weights and their EMA."""
    step, model, ema, optimizer, pool = state
    config, B = model.config, len(rows)
    keys = jax.random.split(jax.random.fold_in(jax.random.key(config.seed), step), 3)
    puzzles = table[jax.lax.with_sharding_constraint(rows, sharding("data"))].reshape(B, 2, -1)
    if config.augment:
        puzzles = jax.vmap(augment)(jax.random.split(keys[0], B), puzzles)
    h: Any = 0
    if pool:  # Variant: new puzzles enter the free slots only. The rest go on from their state.
        old, h, stays = jax.tree.map(lambda x: x[step % config.pool], pool)
        if config.state_noise:  # Noise is meant to teach the loop to recover from a wrong turn.
            h += config.state_noise * jax.random.normal(keys[1], h.shape)
        puzzles, h = jnp.where(stays[:, None, None], old, puzzles), h * stays[:, None, None]

    grads, (metrics, h, solved) = jax.grad(loss_fn, has_aux=True)(model, puzzles, step, h)
    updates, optimizer = make_optimizer(config, steps).update(grads, optimizer, model)
    model = optax.apply_updates(model, updates)
    ema = optax.incremental_update(model, ema, 1 - config.ema_decay)

    if pool:  # Leaving at random mixes the ages. A few solved puzzles stay, to learn to hold still.
        stays = jax.random.uniform(keys[2], (B,)) > jnp.where(solved, 0.75, 1 / config.segments)
        pool = Pool(*(x.at[step % config.pool].set(y) for x, y in zip(pool, (puzzles, h, stays))))
    norms = {"grad_norm": grads, "router_grad_norm": grads.router, "weight_norm": model}
    metrics |= {name: optax.tree.norm(tree) for name, tree in norms.items()}
    return TrainState(step + 1, model, ema, optimizer, pool), metrics


def initial_state(config: Config, data: Data, steps: int) -> TrainState:
    model, slots = Model(config, data.task, nnx.Rngs(config.seed)), (config.pool, config.batch_size)
    puzzles = jnp.zeros((*slots, *data.train.shape[1:]), data.train.dtype)
    h = jnp.zeros((*slots, config.memory_tokens + puzzles.shape[-1], config.hidden_size))
    pool = Pool(puzzles, h, stays=jnp.zeros(slots, bool)) if config.segments > 1 else None
    return TrainState(jnp.int32(0), model, model, make_optimizer(config, steps).init(model), pool)


def compile_training(config: Config, data: Data, steps: int) -> tuple[TrainState, Any]:
    """The first state, and the step as a function of a state and the row numbers of a batch."""
    copied = sharding()
    layout = TrainState(copied, copied, copied, copied, pool=sharding(None, "data"))
    state = jax.jit(lambda: initial_state(config, data, steps), out_shardings=layout)()
    table = jax.make_array_from_process_local_data(copied, data.train.reshape(len(data.train), -1))
    step = jax.jit(train_step, static_argnums=3, donate_argnums=0, out_shardings=(layout, copied))
    compiled = step.lower(state, np.zeros(config.batch_size, np.int32), table, steps).compile()
    return state, lambda state, rows: compiled(state, rows, table)


# ========================================= Evaluation ==========================================
# The paper's model answers after one segment of K loops. One that carries its state runs segment
# after segment, until its least sure cell is sure enough, and then gives its slot to the next
# puzzle: so the cost is what the puzzles need. The answers are used only to keep the score.


@functools.partial(jax.jit, static_argnames="loops", donate_argnames="h")
def test_step(model: Model, puzzles: Array, h: Array, fresh: Array, loops: int) -> Any:
    puzzles = jax.lax.with_sharding_constraint(puzzles, sharding("data"))
    thought, _ = model(puzzles[:, 0], jnp.where(fresh[:, None, None], 0, h), loops)
    confidence = jax.nn.softmax(thought.logits).max(-1).min(1, where=puzzles[:, 0] > PAD, initial=1)
    outcome = {"guess": thought.logits.argmax(-1), "loops": thought.steps.max(1)}
    scores = score(thought, puzzles) | outcome | {"confidence": confidence}
    return jax.lax.with_sharding_constraint((thought.h, scores), (sharding("data"), sharding()))


def predict(model: Model, puzzles: np.ndarray) -> tuple[dict[str, Any], float]:
    """Each puzzle's guess and scores, in order, and the seconds taken once compiled."""
    config, (count, _, L), K = model.config, puzzles.shape, model.config.max_ponder_steps
    limit = config.test_loops or config.segments * K
    loops = min(limit, K) if config.segments > 1 else limit  # In each segment
    B = -(-min(config.batch_size, count) // jax.device_count()) * jax.device_count()  # Rounded up
    rows, age, spent, finished = np.arange(B), np.zeros(B), np.zeros((2, B)), []  # Slot by slot
    h = jnp.zeros((B, config.memory_tokens + L, config.hidden_size), device=sharding("data"))
    step = test_step.lower(model, puzzles.take(rows, 0, mode="clip"), h, age == 0, loops).compile()
    started = time.perf_counter()
    with tqdm(total=count, unit=" puzzles", leave=False, disable=jax.process_index() > 0) as bar:
        while rows.min() < count:
            h, scores = step(model, puzzles.take(rows, 0, mode="clip"), h, age == 0)
            scores = jax.device_get(scores)
            spent, age = spent * (age > 0) + [scores["steps"], scores["loops"]], age + 1
            done = (scores["confidence"] >= config.stop_confidence) | (age == limit // loops)
            scores |= {"row": rows, "steps": spent[0], "loops": spent[1]}
            finished.append({name: x[done & (rows < count)] for name, x in scores.items()})
            bar.update(len(finished[-1]["row"]))
            rows[done], age[done] = rows.max() + 1 + np.arange(done.sum()), 0
    order = np.concatenate([part["row"] for part in finished]).argsort()
    scores = jax.tree.map(lambda *parts: np.concatenate(parts)[order], *finished)
    return scores, time.perf_counter() - started


def evaluate(model: Model, data: Data, count: int = 0) -> dict[str, Any]:
    """Score the first `count` test puzzles, or all of them, each exactly once."""
    scores, seconds = predict(model, data.test[: count or None])
    result: dict[str, Any] = {name: float(value) for name, value in summarise(scores).items()}
    solved, loops = scores["correct"] == scores["cells"], scores["loops"]
    result |= {"puzzles": len(solved), "mean_loops": loops.mean(), "max_loops": int(loops.max())}
    result |= {"bits_per_byte": result["loss"] / np.log(2)} if data.task.alphabet == "bytes" else {}
    ratings = data.ratings[: len(solved)]
    for low, high in itertools.pairwise([0, 1, 10, 30, 100, np.inf]):
        if (band := (low <= ratings) & (ratings < high)).any():
            result.setdefault("by_rating", {})[f"{low}-{high - 1}"] = solved[band].mean()
    return result | {"eval_seconds": seconds}


@functools.partial(jax.jit, static_argnames="loops")
def watch(model: Model, questions: Array, loops: int = 0) -> tuple[Array, Array]:
    """Each loop's own guess, not the blend, and the attention averaged over loops and puzzles."""
    _, trace = model(questions, loops=loops, skip=False)
    return trace["guess"], trace["attention"].mean(0)  # (loops, B, L), (H, N, N)


def monitor(model: Model, data: Data) -> dict[str, Any]:
    """The periodic evaluation, with the share of each head's attention in each quadrant."""
    result, T = evaluate(model, data, model.config.eval_puzzles), model.config.memory_tokens
    record = {f"eval_{name}": result[name] for name in result if name != "eval_seconds"}
    if T:
        attention = np.array(watch(model, data.test[:8, 0])[1])
        parts = {"memory": slice(T), "cell": slice(T, None)}
        for a, b in itertools.product(parts, parts):
            record[f"{a}_to_{b}"] = attention[:, parts[a], parts[b]].sum(2).mean(1).tolist()
    return record


# ================================== Checkpoints and training ===================================
# A run folder holds config.json, metrics.jsonl, checkpoints/ and, at the end, result.json. Each
# appears whole or not at all, so the process can be killed at any moment and started again.

FORMAT, FILES = 1, ("config.json", "metrics.jsonl", "checkpoints", "result.json")
# These change no weight and no result, so they may differ when a run resumes.
FREE = re.compile(r"run_dir|multihost|eval_puzzles|\w+_interval")


def describe(config: Config, *omit: str) -> str:
    """The shortest flags that give these settings, but for the free ones and those in `omit`."""
    preset, words = vars(Config(preset=config.preset)), [config.preset]
    for name, value in vars(config).items():
        if value != preset[name] and name not in omit and not FREE.match(name):
            words += [f"--no-{name}" if value is False else f"--{name}"]
            words += [] if isinstance(value, bool) else [str(value)]
    return shlex.join(words)


def named(tree: Any) -> dict[str, Any]:
    """Each array by its path, such as "ema.router.bias": the names in a checkpoint."""
    name = functools.partial(jax.tree_util.keystr, simple=True, separator=".")
    return {name(path).removesuffix(".value"): x for path, x in jax.tree.leaves_with_path(tree)}


@jax.jit
def checksums(arrays: dict[str, Array]) -> dict[str, Array]:
    """The sum of each array's bit patterns, which is the same on any devices. Orbax keeps none."""
    return {k: x.view(f"uint{8 * x.itemsize}").sum(dtype="uint32") for k, x in arrays.items()}


class Run:
    def __init__(self, folder: Any) -> None:
        path = epath.Path(folder).expanduser()
        self.folder = path if "://" in str(folder) else path.resolve()  # Orbax wants it absolute.

    def read(self, name: str) -> list[dict[str, Any]]:
        """The JSON records in a file, one per line; none if there is no such file."""
        text = (self.folder / name).read_text() if (self.folder / name).exists() else ""
        return [json.loads(line) for line in text.splitlines()]

    def write(self, name: str, *records: dict[str, Any]) -> None:
        if jax.process_index() == 0:
            with replacing(self.folder / name) as file:
                file.write("".join(json.dumps(record) + "\n" for record in records).encode())

    def settings(self) -> tuple[Config, Task, str]:
        [saved] = self.read("config.json") or [{}]
        require(saved.get("format") == FORMAT, f"{self.folder} holds no run of format {FORMAT}")
        return Config(**saved["config"]), Task(*saved["task"]), saved["data"]

    def claim(self, config: Config, data: Data) -> None:
        """Make the folder this run's, unless it holds another. Data is known by its content."""
        crc = zlib.crc32(data.test.data, zlib.crc32(data.train.data))
        content = f"of {len(data.train)} + {len(data.test)} rows, CRC {crc:x}"
        if any((self.folder / name).exists() for name in FILES):
            saved, _, saved_content = self.settings()
            old, new = vars(saved) | {"data": saved_content}, vars(config) | {"data": content}
            names = [name for name in old if old[name] != new[name] and not FREE.match(name)]
            changes = "; ".join(f"--{name} {old[name]}, not {new[name]}" for name in names)
            require(not changes, f"{self.folder} was made with {changes}")
        multihost_utils.sync_global_devices("every host looks before the first one writes")
        local = config.data != "demo" and os.path.exists(config.data)
        flags = vars(config) | {"data": os.path.abspath(config.data) if local else config.data}
        self.write("config.json", dict(format=FORMAT, config=flags, task=data.task, data=content))

    def checkpoints(self, write: bool = False) -> ocp.CheckpointManager:
        options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=write)
        return ocp.CheckpointManager(self.folder / "checkpoints", options=options)

    def save(self, state: TrainState, seconds: float) -> None:
        notes = {"seconds": seconds, "checksums": jax.tree.map(int, checksums(named(state)))}
        args = ocp.args.PyTreeSave(named(state))
        with self.checkpoints(write=True) as manager:
            manager.save(int(state.step), args=args, force=True, custom_metadata=notes)

    def restore(self, like: Any) -> tuple[Any, float]:
        """The arrays that `like` names, on its devices, and the seconds trained so far."""
        manager, wanted = self.checkpoints(), named(like)
        require(step := manager.latest_step(), f"{self.folder} has no checkpoint yet")
        layout = ocp.checkpoint_utils.construct_restore_args(wanted)
        try:
            args = ocp.args.PyTreeRestore(wanted, restore_args=layout, partial_restore=True)
            saved, notes = manager.restore(step, args=args), manager.metadata(step).custom_metadata
            require(jax.tree.map(int, checksums(saved)).items() <= notes["checksums"].items(), "")
        except Exception as error:
            advice = "is damaged or unreadable: move it away to go back to the one before"
            raise ValueError(f"{self.folder}/checkpoints/{step} {advice}") from error
        arrays = [saved[name] for name in wanted]
        return jax.tree.unflatten(jax.tree.structure(like), arrays), notes["seconds"]

    def load(self, **changes: Any) -> Model:
        """The averaged weights, on the devices here, with any test-time settings changed."""
        saved, task, _ = self.settings()
        config = dataclasses.replace(saved, **changes)
        build = jax.jit(lambda: Model(config, task, nnx.Rngs(0)), out_shardings=sharding())
        return self.restore({"ema": build.eval_shape()})[0]["ema"]


def say(message: str) -> None:
    if jax.process_index() == 0:
        tqdm.write(message)


def fit(run: Run, state: TrainState, step_fn: Any, data: Data, steps: int) -> tuple[Model, float]:
    """Train from the latest checkpoint to the last step. Returns the EMA and the seconds taken."""
    state, seconds = run.restore(state) if run.checkpoints().latest_step() else (state, 0.0)
    config, first, previous = state.model.config, int(state.step), None
    history = [record for record in run.read("metrics.jsonl") if record["step"] <= first]
    bar = tqdm(total=steps, initial=first, unit=" steps", disable=jax.process_index() > 0)
    caught: list[int] = []  # Ctrl-C and SIGTERM are only noted, so that the run can save first.
    with bar, contextlib.ExitStack() as undo:
        for kind in (signal.SIGINT, signal.SIGTERM):
            undo.callback(signal.signal, kind, signal.signal(kind, lambda n, _: caught.append(n)))
        for step, rows in zip(range(first + 1, steps + 1), batches(config, len(data.train), first)):
            started = time.perf_counter()
            state, metrics = step_fn(state, rows)
            _, previous = jax.block_until_ready(previous), metrics  # One step ahead, never idle.
            tests = config.eval_puzzles and step % config.eval_interval == 0
            logs = tests or step % config.log_interval == 0 or step in (1, steps)
            stops = bool(caught)
            if config.multihost:  # The hosts must all stop at the same step.
                stops = logs and multihost_utils.process_allgather(stops).any()
            saves = stops or step % config.checkpoint_interval == 0 or step == steps
            if logs or saves:
                record = {"step": step} | jax.tree.map(np.ndarray.tolist, jax.device_get(metrics))
                finite = np.isfinite(record["loss"] + record["weight_norm"])
                require(finite, f"the loss is NaN by step {step}; earlier checkpoints are kept")
                shown = ("loss", "cell_accuracy", "exact_match", "mean_halt")
                bar.set_postfix({name: record[name] for name in shown}, refresh=False)
            seconds += time.perf_counter() - started
            bar.update()
            if step == first + 1 and jax.default_backend() == "cpu":
                say(f"This CPU may need up to {seconds / step * (steps - first) / 3600:.2f} hours")
            if logs:
                history.append(record | (monitor(state.ema, data) if tests else {}))
                run.write("metrics.jsonl", *history)
            if saves:
                run.save(state, seconds)
            if stops:
                say(f"Saved step {step:,}. The same command resumes.")
                raise KeyboardInterrupt
    return state.ema, seconds


def train(config: Config) -> dict[str, Any]:
    """Train, or resume, then test. Returns what result.json holds, and the `run_dir`."""
    if config.multihost and not jax.distributed.is_initialized():
        jax.distributed.initialize()
    B, devices, flags = config.batch_size, jax.device_count(), describe(config)
    require(B % devices == 0, f"--batch_size {B} does not divide over {devices} devices")
    data = load_data(config)
    steps = config.steps or config.epochs * (len(data.train) // B)
    require(steps, f"{len(data.train)} rows are fewer than --batch_size {B}, so give --steps")
    if not data.task.sudoku:  # A preset does without its Sudoku parts; asking for them is an error.
        require(not re.search("--augment|--positions grid", flags), f"{flags}: this is not Sudoku")
        positions = "rope" if config.positions == "grid" else config.positions
        config = dataclasses.replace(config, augment=False, positions=positions)
    name = re.sub(r"[^\w.]+", "-", flags)[:80] + f"-{zlib.crc32(flags.encode()):08x}"
    run = Run(config.run_dir or f"{os.getenv('UTM_RUNS', 'runs')}/{name}")
    run.claim(config, data)
    device, cpu = f"{devices} x {jax.devices()[0].device_kind}", jax.default_backend() == "cpu"
    say(f"Run: {run.folder}\nDevice: {device}" + (" (no TPU or GPU was found)" if cpu else ""))
    say(f"Data: {config.data}, {len(data.train):,} to train on and {len(data.test):,} to test")
    if finished := run.read("result.json"):
        say("This run has already finished.")
        return finished[0] | {"run_dir": str(run.folder)}
    started = time.perf_counter()
    state, step_fn = compile_training(config, data, steps)
    result = {"device": device, "parameters": optax.tree.size(state.model), "steps": steps}
    result["compile_seconds"] = time.perf_counter() - started
    say(f"Model: {result['parameters']:,} parameters, {steps:,} steps of batch {B}")
    ema, seconds = fit(run, state, step_fn, data, steps)
    result |= {"train_seconds": seconds, "step_ms": 1000 * seconds / steps}
    result["peak_bytes"] = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    run.write("result.json", result := evaluate(ema, data, config.test_puzzles) | result)
    return result | {"run_dir": str(run.folder)}


# ==================================== Solving your puzzles =====================================
# `grid` has the clues and the model's digits. `solved` is a check of the rules, made afterwards.
Solution = collections.namedtuple("Solution", "puzzle grid solved loops")


def read_puzzles(text: str) -> np.ndarray:
    """One rule reads every layout. A line's cells are its long run of digits and dots (the one with
    most blanks, if the answer is there too); failing that, all its digits and dots, unless it has
    words and so is a title. 81 cells are a puzzle, and so are nine lines of nine."""
    table: Table = {}
    grid = place = ""
    for number, line in enumerate([*text.splitlines(), "end"], 1):
        line = re.sub(r"(^|\s)#.*|\.?---+\.?", "", line)  # Comments and box lines
        title, long_runs = re.search(r"[^\W\d_]", line), re.findall(r"[.\d]{12,}", line)
        require(not re.search(r"\dE\+\d", line), f"line {number}: a spreadsheet rounded the digits")
        cells = "" if title else re.sub(r"[^.\d]", "", line)
        cells = max(long_runs, key=lambda run: run.count(".") + run.count("0"), default=cells)
        if grid and len(cells) != 9 and (cells or title):
            raise ValueError(f"line {number}: the grid from {place} needs nine rows of nine cells")
        place, grid = place if grid else f"line {number}", grid + cells
        if cells and (len(cells) != 9 or len(grid) == 81):
            table[place], grid = (grid,), ""
    require(table, "no such file, or no puzzle in it: give 81 cells, with . or 0 for a blank")
    return sudoku_tokens(table, 1)[:, 0]


def solve(run_dir: Any, puzzles: Any, **changes: Any) -> list[Solution]:
    """Solve the puzzles in a piece of text, in a file, or on standard input ("-")."""
    text = decode(puzzles).read() if puzzles == "-" or os.path.exists(puzzles) else str(puzzles)
    clues, model = read_puzzles(text), Run(run_dir).load(**changes)
    require(model.task.sudoku, f"{run_dir} was not trained on Sudoku")
    scores, _ = predict(model, np.stack([clues, np.zeros_like(clues)], axis=1))
    grids = np.where(clues == BLANK, scores["guess"].clip(2), clues)
    texts = np.array(list("..123456789"))[np.stack([clues, grids])].view("U81")[..., 0].tolist()
    solved, loops = (~breaks_rules(grids)).tolist(), scores["loops"].astype(int).tolist()
    return list(map(Solution, *texts, solved, loops))


def draw(solution: Solution) -> str:
    cells = [f" {d} " if c == "." else f"[{d}]" for c, d in zip(solution.puzzle, solution.grid)]
    rule, row = "+---------" * 3 + "+\n", "|{}{}{}" * 3 + "|\n"
    verdict = "Solved in {} loops" if solution.solved else "WRONG after {} loops: breaks the rules"
    return f"{(rule + row * 3) * 3}{rule}{verdict}. [n] is a clue.\n".format(*cells, solution.loops)


# ====================================== Table and figures ======================================
PAPER = {  # The paper's exact match in %, as the mean of its seeds, by flags and then by T.
    "": {0: 2.5, 4: 38.9, 8: 57.4, 16: 56.9, 32: 56.4, 64: 38.7},
    " --router_init_bias 0.0": {0: 3.6, 8: 4.9, 16: 34.7, 32: 21.7, 64: 40.5},
    " --ponder_lambda 0.001 --lambda_warmup_steps 20000": {8: 57.1, 16: 57.0, 32: 56.9, 64: 54.9},
    " --ponder_lambda 0.001": {16: 3.8},
    " --disable_act": {16: 53.4},
    " --norm rms --router_init_bias 0.0": {16: 0.0},
}


def experiment(config: Config) -> tuple[str, int, float | None]:
    """What seeds have in common: their other flags, their T, and any figure from the paper."""
    flags = describe(config, "seed", "memory_tokens", "test_puzzles")
    paper = PAPER.get(flags.removeprefix("paper"), {}).get(config.memory_tokens)
    return flags, config.memory_tokens, paper


def plot_runs(figure: Any, groups: dict[Any, list[dict[str, Any]]]) -> None:
    """Exact match against T, and the curves where the trap shows: a low halt, a quiet router."""
    by_memory, *curves = figure.subplots(2, 2).flat
    by_memory.set(xlabel="memory tokens T", ylabel="final exact_match")
    common = set.intersection(*(set(flags.split(" --")) for flags, *_ in groups))
    for index, ((flags, T, _), runs) in enumerate(groups.items()):
        label = ", ".join([f"T = {T}", *(f for f in flags.split(" --") if f not in common)])
        finals = [run["exact_match"] for run in runs]
        by_memory.plot([T] * len(runs), finals, f"C{index}o", label=label.replace("$", r"\$"))
        for axes, name in zip(curves, ("eval_exact_match", "mean_halt", "router_grad_norm")):
            for run in runs:
                points = {line["step"]: line[name] for line in run["history"] if name in line}
                axes.plot(list(points), list(points.values()), f"C{index}.-", markersize=2)
            axes.set(xlabel="training step", ylabel=name)
    curves[-1].set_yscale("symlog", linthresh=1e-3)
    figure.legend(loc="outside upper center", ncols=3)


def plot_model(figure: Any, run: Any) -> None:
    """Accuracy by loop, to twice the trained depth; a Sudoku being solved; attention by head."""
    config = (model := run.load()).config
    test, depth = load_data(config).test, config.segments * config.max_ponder_steps
    questions, answers = test[: 256 * 81 // test.shape[-1]].swapaxes(0, 1)
    guesses, attention = jax.device_get(watch(model, questions, 2 * depth))
    right = (guesses == answers) | (answers == PAD)  # (loops, B, L)
    top, middle, bottom = figure.subfigures(3)
    axes = top.add_subplot(xlabel=f"test-time loops (trained on {depth})", ylabel="exact match")
    axes.plot(np.arange(2 * depth) + 1, right.all(2).mean(1))
    solved_at = right.all(2).argmax(0)  # Show the puzzle that took longest to solve.
    shown, loops = solved_at.argmax(), np.linspace(0, solved_at.max() or depth, 5).astype(int)
    for axes, t in zip(middle.subplots(1, 5) if model.task.sudoku else [], loops):
        shade = np.where(right[t, shown], np.where(questions[shown] == BLANK, "w", "0.8"), "pink")
        digits = np.maximum(guesses[t, shown] - 1, 0).reshape(9, 9)
        axes.table(digits, shade.reshape(9, 9), cellLoc="center", bbox=(0, 0, 1, 1))
        axes.set(title=f"loop {t + 1}", xticks=[], yticks=[], xlabel="grey: clue, pink: wrong")
    for head, weights in enumerate(attention):  # The grid lines part the memory from the cells.
        axes = bottom.add_subplot(1, len(attention), head + 1, title=f"head {head}", xlabel="key")
        axes.imshow(weights**0.5, extent=(0, len(weights), len(weights), 0))
        axes.set(xticks=[config.memory_tokens], yticks=[config.memory_tokens], ylabel="query")
        axes.grid(color="red")


def table_row(runs: list[dict[str, Any]], flags: str, T: int, paper: float | None) -> str:
    cells = [re.sub(r"([\\|<*`\[])", r"\\\1", flags), T, len(runs)]
    for name, unit in dict(exact_match=100, mean_halt=1, train_seconds=1 / 60).items():
        values = [unit * run[name] for run in runs]
        spread = f" ± {np.std(values, ddof=1):.1f}" if len(runs) > 1 else ""
        cells.append(f"{np.mean(values):.1f}{spread}")
    return f"| {' | '.join(map(str, cells))} | {'' if paper is None else paper} |"


def report(run_dirs: list[str], out: str = "figures") -> None:
    """Print a table of those that have finished. Draw their curves, and inside the best one."""
    groups: dict[Any, list[Any]] = collections.defaultdict(list)
    for run in map(Run, run_dirs):
        key, history = experiment(run.settings()[0]), run.read("metrics.jsonl")
        for result in run.read("result.json"):  # None until the run has finished.
            groups[key].append(result | {"history": history, "run": run})
    require(groups, "none of these runs has finished")
    print("| settings | T | runs | exact match % | mean halt | minutes | paper % |")
    print("|---" * 7 + "|", *(table_row(groups[key], *key) for key in sorted(groups)), sep="\n")
    if not importlib.util.find_spec("matplotlib"):
        return print("For figures too: pip install matplotlib", file=sys.stderr)
    pyplot = importlib.import_module("matplotlib.pyplot")  # A notebook shows its figures inline.
    best = max(itertools.chain(*groups.values()), key=lambda run: run["exact_match"])["run"]
    os.makedirs(out, exist_ok=True)
    for name, plot, subject in (("runs", plot_runs, groups), ("model", plot_model, best)):
        plot(figure := pyplot.figure(figsize=(11, 7.5), layout="constrained"), subject)
        figure.savefig(f"{out}/{name}.png")
    print(f"Drew {out}/runs.png, and {out}/model.png from {best.folder}", file=sys.stderr)


# ======================================== Command line =========================================


def show_training(**flags: Any) -> None:
    result = train(config := Config(**flags))
    say(json.dumps(result, indent=2))
    if config.data == "demo" and not config.multihost:
        say(draw(solve(result["run_dir"], "".join(map(str, load_data(config).test[0, 0] - 1)))[0]))
    paper = "" if (figure := experiment(config)[2]) is None else f" (the paper: {figure}%)"
    say(f"Exact match: {result['exact_match']:.1%} of {result['puzzles']:,} test puzzles{paper}")


def show_eval(run_dir: str, **flags: Any) -> None:
    model = Run(run_dir).load(**flags)
    data = load_data(model.config)
    require(data.task == model.task, f"{model.config.data} has other tokens than this run learned")
    print(json.dumps(evaluate(model, data, model.config.test_puzzles), indent=2))


def show_solutions(run_dir: str, puzzle: str, **flags: Any) -> None:
    for solution in solve(run_dir, puzzle, **flags):
        line = f"{solution.grid} {'solved' if solution.solved else 'WRONG'} {solution.loops}"
        print(draw(solution) if sys.stdout.isatty() else line)


def main(argv: list[str] | None = None) -> None:
    words = sys.argv[1:] if argv is None else argv
    commands: dict[str, Any] = {"eval": show_eval, "solve": show_solutions, "report": report}
    name = words[0] if words and words[0] in commands else ""
    parser = argparse.ArgumentParser(f"utm {name or '[eval|solve|report]'}", allow_abbrev=False)
    parser.error = functools.partial(require, False)  # type: ignore  # One line, and no usage.
    for argument in {"eval": ["run_dir"], "solve": ["run_dir", "puzzle"]}.get(name, []):
        parser.add_argument(argument)
    if name == "report":
        parser.add_argument("run_dirs", nargs="+")
        parser.add_argument("--out", default="figures", help="the folder for the figures")
    else:
        loops = ["test_loops", "stop_confidence", "batch_size", "dtype"]
        add_flags(parser, *{"": [], "solve": loops, "eval": [*loops, "data", "test_puzzles"]}[name])
    try:
        commands.get(name, show_training)(**vars(parser.parse_args(words[bool(name) :])))
    except (ValueError, OSError, ImportError, csv.Error, jax.errors.JaxRuntimeError) as error:
        sys.exit(f"utm: {' '.join(str(error).split())}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main(None if "__file__" in globals() else shlex.split(NOTEBOOK_ARGS))
