"""Universal Transformers Need Memory (Sapunov, arXiv 2604.21999), in one file.

    python utm.py --preset mini                  the paper's model on 6 x 6 Sudoku, in a minute
    python utm.py --memory_tokens 16 --seed 0    the paper's run, on a TPU or GPU
    python utm.py eval RUN_DIR                   score a saved run

One transformer block is applied again and again, so depth costs no parameters. The paper adds:
  - memory tokens, extra tokens beside the puzzle, without which it does not learn Sudoku;
  - Adaptive Computation Time (ACT), by which each token decides when it has thought enough;
  - a deep start for the router that decides, which otherwise settles on thinking too little.

The method runs from "Memory tokens" to "Evaluation". What follows it is speed and plumbing.

Shapes: B batch, L cells, T memory tokens, N = T + L, D width, H heads, K loops, V vocabulary.
"""

import argparse
import contextlib
import dataclasses
import functools
import importlib.util
import itertools
import json
import logging
import math
import os
import re
import shlex
import signal
import sys
import tempfile
import threading
import time
import zlib
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, TypeVar

try:
    import filelock
    import jax
    import jax.numpy as jnp
    import numpy as np
    import optax
    import orbax.checkpoint as ocp
    from etils import epath
    from flax import nnx
    from jax import Array
    from tqdm import tqdm
except ImportError as error:
    INSTALL = 'pip install "flax>=0.12.8" "jax<0.12.2" datasets'
    raise SystemExit(f"utm: {error}. Run {INSTALL}, then restart Python.") from None

NOTEBOOK_ARGS = "--preset mini"  # The flags that this file runs with when pasted into a cell.

# ======================================== Configuration ========================================

Record = dict[str, Any]  # Settings or results by name, as in a JSON file
Value = TypeVar("Value")

PRESETS: dict[str, Record] = {
    "paper": {},
    "mini": {  # The same model, smaller, with rates to suit
        "data": "mini",
        "memory_tokens": 8,
        "hidden_size": 64,
        "num_heads": 2,
        "max_ponder_steps": 8,
        "batch_size": 16,
        "steps": 1500,
        "lr": 4e-3,
        "warmup_steps": 300,
        "log_interval": 10,
        "eval_interval": 150,
    },
}


def flag(default: Value, doc: str, *others: str, low: float = 0, high: float = 2**31 - 1) -> Value:
    """A field of Config: its default, its help, and its other choices or its range."""
    about = {"doc": doc, "others": others, "low": low, "high": high}
    return dataclasses.field(default=default, metadata=about)


@dataclasses.dataclass(frozen=True, init=False)
class Config:
    """Every setting, and so every flag. The defaults are the paper's."""

    preset: str = flag("paper", "the settings to start from")
    # The model
    memory_tokens: int = flag(16, "T: learned tokens beside the cells", high=1024)
    hidden_size: int = flag(512, "D: the width of each token's state", low=2)
    num_heads: int = flag(8, "H: attention heads", low=1)
    max_ponder_steps: int = flag(18, "K: the most loops of the block", low=1)
    router_init_bias: float = flag(-3.0, "-3 is the deep start; 0 and 1 are the trap", low=-100)
    disable_act: bool = flag(False, "run every token for all K loops")
    ponder_lambda: float = flag(0.0, "the weight of the ponder cost in the loss")
    lambda_warmup_steps: int = flag(0, "steps over which that weight rises from 0")
    norm: str = flag("derf", "the block's normalisation", "rms")
    mlp_ratio: float = flag(8 / 3, "the MLP's inner width over D", low=0.5)
    layers: int = flag(1, "layers in the looped block", low=1)
    cell_embedding: bool = flag(False, "tell each cell where it is: a control for memory")
    # Training
    data: str = flag("sapientinc/sudoku-extreme", "or generated Sudoku: mini (6x6) or demo (9x9)")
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
    # Testing and running
    test_loops: int = flag(0, "the most loops at test time; 0 means as many as in training")
    test_puzzles: int = flag(0, "test puzzles in the final evaluation; 0 for all")
    eval_puzzles: int = flag(512, "test puzzles in a periodic evaluation; 0 for none")
    eval_interval: int = flag(1000, "steps between periodic evaluations", low=1)
    log_interval: int = flag(50, "steps between lines of metrics.jsonl", low=1)
    checkpoint_interval: int = flag(2500, "steps between checkpoints", low=1)
    run_dir: str = flag("", "the run's folder; by default named from the flags, in runs/")
    dtype: str = flag("auto", "of products; auto is bfloat16 where native", "bfloat16", "float32")

    def __init__(self, **flags: Any) -> None:
        """A setting comes from its flag, else from the preset, else from the paper."""
        preset = flags.get("preset", "paper")
        require(preset in PRESETS, unknown(f"--preset {preset}"))
        by_epochs = {"steps": 0} if "epochs" in flags else {}  # They outrank a preset's steps.
        given = PRESETS[preset] | by_epochs | flags
        for field in dataclasses.fields(self):
            vars(self)[field.name] = checked(field, given.pop(field.name, field.default))
        if given:
            raise Refusal(unknown(f"--{min(given)}"))
        sizes = f"--num_heads {self.num_heads} must divide --hidden_size {self.hidden_size}"
        require(self.hidden_size % (2 * self.num_heads) == 0, f"{sizes} into even widths")

    def to_save(self) -> Record:
        return vars(self)


# =========================================== Sudoku ============================================
# A puzzle is two rows of L tokens, its question and its answer, so a split is (rows, 2, L).
# Token 0 is padding, which is not scored; 1 is a blank; the digits 1, 2, ... are 2, 3, ...

PAD = 0
BLANK = 1
FIRST_DIGIT = 2
BOXES = {9: (3, 3), 6: (2, 3)}  # A box's height and width, by the side of the grid


class Task(NamedTuple):
    """What a model knows of its data. The defaults are 9 x 9 Sudoku's; others need utm_extras."""

    vocab: int = 11
    sudoku: bool = True
    padded: bool = False
    alphabet: str = "123456789"  # The characters of tokens 2, 3, ...
    blanks: int | None = None  # How many follow a question, to make room for a longer answer
    identifiers: int = 0  # How many tasks a question's first token can name, as in ARC


class Data(NamedTuple):
    task: Task
    train: np.ndarray
    test: np.ndarray
    notes: dict[str, np.ndarray] = {}  # What else is known, such as each test puzzle's "rating"


def tokenise(grids: list[str]) -> np.ndarray:
    """From strings of 81 digits and dots to (rows, 81) tokens."""
    characters = np.array(grids, "S81").view(np.uint8).reshape(-1, 81)
    return np.where(characters == ord("."), BLANK, characters - ord("1") + FIRST_DIGIT)


def download(name: str, split: str) -> dict[str, list]:
    """A split's columns. They must be read as text, or an answer's digits would become a float."""
    with explained(f"no folder {name}, and its download failed. Offline, try --preset mini"):
        datasets = importlib.import_module("datasets")  # Slow to import, so only when needed
        text = {"question": str, "answer": str}
        return datasets.load_dataset(name, split=split, converters=text).to_dict()


def houses(side: int) -> np.ndarray:
    """Each cell's row, column and box: (3, L). A house holds every digit once."""
    height, width = BOXES[side]
    row, column = np.divmod(np.arange(side * side), side)
    box = row // height * height + column // width
    return np.stack([row, column, box])


def generate_sudoku(side: int, tries: int, held_out: int) -> Data:
    """Easy puzzles, which need no download. No two have the same answer."""
    L = side * side
    house = houses(side)
    peers = (house[:, :, None] == house[:, None, :]).any(axis=0) & ~np.eye(L, dtype=bool)
    random = np.random.default_rng(0)
    each = np.arange(tries)

    # Fill all the grids at once, at random, tightest cell first. Some reach a dead end.
    answers = np.zeros((tries, L), np.uint8)
    allowed = np.ones((side, tries, L), bool)
    valid = np.ones(tries, bool)
    for _ in range(L):
        cell = np.where(answers, side + 1, allowed.sum(0, np.uint8)).argmin(axis=1)
        digit = (allowed[:, each, cell] * random.random((side, tries))).argmax(axis=0)
        valid &= allowed[digit, each, cell]
        answers[each, cell] = FIRST_DIGIT + digit
        allowed[digit, each] &= ~peers[cell]

    # Blank each cell whose peers still show all the other digits, so the solution stays unique.
    questions = answers.copy()
    for cell in random.random((L, tries)).argsort(axis=0):
        bits = np.uint16(1) << (questions * peers[cell])  # One bit for each peer's token
        seen = np.bitwise_count(np.bitwise_or.reduce(bits, axis=1) >> FIRST_DIGIT)
        questions[each, cell] = np.where(seen == side - 1, BLANK, answers[each, cell])

    _, distinct = np.unique(answers, axis=0, return_index=True)
    puzzles = np.stack([questions, answers], axis=1)[valid & np.isin(each, distinct)]
    task = Task(vocab=FIRST_DIGIT + side, alphabet=Task().alphabet[:side])
    return Data(task, train=puzzles[:-held_out], test=puzzles[-held_out:])


def load_data(config: Config) -> Data:
    if config.data == "mini":
        return generate_sudoku(side=6, tries=30_000, held_out=1024)
    if config.data == "demo":
        return generate_sudoku(side=9, tries=4000, held_out=512)
    require(config.data == Config.data, unknown(f"--data {config.data}"))
    splits = []  # Sapient Intelligence's Sudoku-Extreme: 3.83M puzzles to train on, 423k to test
    for split in ("train", "test"):
        table = download(config.data, split)
        splits.append(np.stack([tokenise(table["question"]), tokenise(table["answer"])], axis=1))
    return Data(Task(), splits[0], splits[1], {"rating": np.array(table["rating"])})


def augment(key: Array, puzzle: Array) -> Array:
    """One of Sudoku's symmetries: relabel the digits, shuffle the bands and the rows within each,
    do the same to the columns, and perhaps transpose. Sorting random numbers is the shuffle."""
    side = math.isqrt(puzzle.shape[1])
    height, width = BOXES[side]
    sizes = [side, side // height, side // width, side, side]
    draws = jax.random.uniform(key, (sum(sizes) + 1,))
    digits, bands, stacks, rows, columns, coin = jnp.split(draws, np.cumsum(sizes))

    def shuffle(groups: Array, lines: Array) -> Array:
        within = lines.reshape(len(groups), -1).argsort(axis=1)
        return (within.shape[1] * groups.argsort()[:, None] + within).ravel()

    source = side * shuffle(bands, rows)[:, None] + shuffle(stacks, columns)  # (side, side)
    if height == width:
        source = jnp.where(coin < 0.5, source, source.T)
    relabel = jnp.append(jnp.array([PAD, BLANK]), FIRST_DIGIT + digits.argsort())
    return relabel[puzzle[:, source.ravel()]].astype(puzzle.dtype)


def batches(config: Config, data: Data, first_step: int) -> Iterator[np.ndarray]:
    """(B, 2, L) puzzles for each step, from the seed and step alone, so that a run can resume."""
    per_epoch = max(1, len(data.train) // config.batch_size)
    first_epoch, skipped = divmod(first_step, per_epoch)
    for epoch in itertools.count(first_epoch):
        order = np.random.default_rng([config.seed, epoch]).permutation(len(data.train))
        for rows in np.resize(order, (per_epoch, config.batch_size))[skipped:]:
            yield data.train[rows]
        skipped = 0


# =================================== Memory tokens and RoPE ====================================
# T learned tokens, which have no label, go in front of the cells. Without them the paper's model
# solves 2.5% of Sudoku-Extreme, and with eight of them 57%:
#
#     h = [memory + type[0] ; embedding[question] + type[1]]
#
# RoPE (Su et al.) turns each pair of a query's or key's features by an angle proportional to its
# position, so attention sees only relative position. Memory counts 0..T-1 and the cells start
# again from 0, so that a cell's angles do not depend on T.
#
# The paper reads memory as a scratchpad. At a small size it mainly gives the cells a landmark: a
# cell must know its row and box, and its distance from a memory token is its absolute position.
# One memory token is then enough, and so is --cell_embedding with none (docs/experiments.md).
#
# Try it: python utm.py --preset mini --steps 900 --memory_tokens 0
# It solves far fewer puzzles than with memory, though with twice the steps it catches up.


def normal(rngs: nnx.Rngs, *shape: int, std: float) -> nnx.Param:
    return nnx.Param(std * jax.random.normal(rngs.params(), shape))


class Embedding(nnx.Module):
    """From the question's tokens, (B, L), to the first state, (B, N, D)."""

    def __init__(self, config: Config, task: Task, rngs: nnx.Rngs) -> None:
        T = config.memory_tokens
        D = config.hidden_size
        L = len(task.alphabet) ** 2
        self.token = normal(rngs, task.vocab, D, std=D**-0.5)
        self.type = normal(rngs, 2, D, std=D**-0.5)
        self.memory = normal(rngs, T, D, std=0.02) if T else None
        self.cell = normal(rngs, L, D, std=D**-0.5) if config.cell_embedding else None

    def __call__(self, questions: Array) -> Array:
        cells = self.token[questions] + self.type[1]  # (B, L, D)
        if self.cell is not None:
            cells = cells + self.cell[...]
        if self.memory is None:
            return cells
        memory = self.memory[...] + self.type[0]  # (T, D)
        memory = jnp.tile(memory, (len(cells), 1, 1))  # (B, T, D): the same for every puzzle
        return jnp.concatenate([memory, cells], axis=1)


def rope_angles(positions: Array, width: int) -> Array:
    """An angle per position and pair of features, at rates that fall from 1 to 1/10,000."""
    rates = 10_000.0 ** (-jnp.arange(0, width, 2) / width)
    return positions[..., None] * rates


def rotate(x: Array, angles: Array) -> Array:
    """Turn each pair of features of x, (B, H, N, D/H). Feature i is paired with i + half."""
    a, b = jnp.split(x, 2, axis=-1)
    cos = jnp.cos(angles)
    sin = jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


@dataclasses.dataclass
class Context:
    """What stays the same from loop to loop."""

    x: Array  # (B, N, D) the embedded puzzle
    angles: Array  # (N, D/H/2) for RoPE
    mask: Array | None = None  # Who may attend to whom. In Sudoku, everyone.


# ========================================== The block ==========================================
#     u = u + Attention(Derf(u))
#     u = u + SwiGLU(Derf(u))
#
# Derf bounds each feature as a norm would, but with no statistics. Queries and keys do get an
# RMSNorm, or attention's logits could grow from loop to loop until the softmax saturates.
# Read `project` as x @ W, `attend` as softmax(q k / sqrt(D/H)) v, and `widen` as nothing.
#
# Try it: python utm.py --preset mini --max_ponder_steps 2
# The block has as many weights as before, but in two loops it solves about one puzzle in ten.


def matrix(rngs: nnx.Rngs, inputs: int, outputs: int) -> nnx.Param:
    """LeCun normal, which keeps its input's scale."""
    return nnx.Param(nnx.initializers.lecun_normal()(rngs.params(), (inputs, outputs)))


class Derf(nnx.Module):
    """erf(alpha * x + shift), with an alpha and a shift per feature."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.alpha = nnx.Param(1 + 0.02 * jax.random.normal(rngs.params(), (width,)))
        self.shift = nnx.Param(jnp.zeros(width))

    def __call__(self, x: Array) -> Array:
        return jax.lax.erf(self.alpha[...] * x + self.shift[...])


class Attention(nnx.Module):
    """Every token, cell or memory, reads every other."""

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        D = config.hidden_size
        self.width = D // config.num_heads
        self.query = matrix(rngs, D, D)
        self.key = matrix(rngs, D, D)
        self.value = matrix(rngs, D, D)
        self.out = matrix(rngs, D, D)
        self.query_norm = nnx.RMSNorm(self.width, rngs=rngs)
        self.key_norm = nnx.RMSNorm(self.width, rngs=rngs)

    def __call__(self, x: Array, context: Context) -> tuple[Array, Array]:
        """Also returns the (H, N, N) weights, which cost nothing unless a caller reads them."""
        B, N, D = x.shape
        qkv = project(x, self.query[...], self.key[...], self.value[...])
        q, k, v = (y.reshape(B, N, -1, self.width).swapaxes(1, 2) for y in qkv)  # (B, H, N, D/H)
        y, weights = self.mix(self.query_norm(q), self.key_norm(k), v, context)
        [y] = project(y.swapaxes(1, 2).reshape(B, N, D), self.out[...])
        return y, weights

    def mix(self, q: Array, k: Array, v: Array, context: Context) -> tuple[Array, Array]:
        return attend(rotate(q, context.angles), rotate(k, context.angles), v, context.mask)


class SwiGLU(nnx.Module):
    """(silu(x Wgate) * (x Wup)) Wdown, on each token by itself."""

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        D = config.hidden_size
        inner = int(config.mlp_ratio * D)
        self.gate = matrix(rngs, D, inner)
        self.up = matrix(rngs, D, inner)
        self.down = matrix(rngs, inner, D)

    def hidden(self, x: Array) -> Array:
        gate, up = project(x, widen(self.gate[...], x), widen(self.up[...], x))
        return jax.nn.silu(gate) * up

    def __call__(self, x: Array) -> Array:
        [y] = project(self.hidden(x), widen(self.down[...].T, x).T)
        return y


class Layer(nnx.Module):
    """The two residual branches. The state u is float32; the branches may be bfloat16."""

    def __init__(
        self,
        config: Config,
        rngs: nnx.Rngs,
        norm: Callable,
        attention: Callable = Attention,
        mlp: Callable = SwiGLU,
    ) -> None:
        self.dtype = product_dtype(config)
        self.attention = attention(config, rngs)
        self.attention_norm = norm(config.hidden_size, rngs=rngs)
        self.mlp = mlp(config, rngs)
        self.mlp_norm = norm(config.hidden_size, rngs=rngs)

    def __call__(self, u: Array, context: Context) -> tuple[Array, Array]:
        y, weights = self.attention(self.attention_norm(u).astype(self.dtype), context)
        u = u + y
        u = u + self.mlp(self.mlp_norm(u).astype(self.dtype))
        return u, weights


# =================================== ACT and the deep start ====================================
# After each loop a router gives every token a probability of halting (Graves, 2016). A token halts
# once they add up to nearly 1, and its output blends its states, by weights that sum to 1:
#
#     p = sigmoid(u Wrouter + b)
#     w = p while mass + p < 1 - epsilon; then the remainder, 1 - mass; then 0        mass += w
#     logits = sum over loops of w * (u Whead + bhead)
#
# So p = 0.3, 0.4, 0.5 gives w = 0.3, 0.4, 0.3: three steps, and a remainder of 0.3.
# The head is linear, so blending V logits is the same as the paper's blending of D features.
#
# The deep start (the paper's section 3). With b = 0, p is near 1/2 and tokens halt after two
# loops. Later loops then get no gradient, so they stay useless, so the router never asks for
# them. With b = -3, p is near 0.05: training starts at full depth and can shorten it later.
#
# Try it: python utm.py --preset mini --steps 900 --router_init_bias 1 --seed 123
# The mean halt stays near 2 and almost nothing is solved. Some other seeds escape the trap.

EPSILON = 0.05
Arrays = dict[str, Array]


class Thought(NamedTuple):
    """What one loop hands to the next, and the last one to the caller."""

    h: Array  # (B, N, D) each token's state
    running: Array  # (B, N) whether it has yet to halt
    mass: Array  # (B, N) the sum of its weights so far
    steps: Array  # (B, N) the loops it has run
    remainder: Array  # (B, N) its weight at the loop where it halted
    logits: Array  # (B, L, V) the blend so far


def halt(old: Thought, u: Array, p: Array, logits: Array, last: Array) -> tuple[Thought, Array]:
    """One step of ACT, given the block's output u. Also returns this loop's weights w."""
    wants_more = old.running & (old.mass + p < 1 - EPSILON)
    running = wants_more & ~last
    halts_now = old.running & ~running

    remainder = jnp.where(halts_now, 1 - old.mass, 0)
    w = jnp.where(running, p, remainder)
    L = logits.shape[1]
    new = Thought(
        h=jnp.where(wants_more[..., None], u, old.h),  # A halted token is frozen, but still read.
        running=running,
        mass=old.mass + w,
        steps=old.steps + old.running,
        remainder=old.remainder + remainder,
        logits=old.logits + w[:, -L:, None] * logits,  # Memory halts too, but predicts nothing.
    )
    return new, w


class Model(nnx.Module):
    """Embed the puzzle, then apply one block until every token has halted."""

    def __init__(self, config: Config, task: Task, rngs: nnx.Rngs) -> None:
        D = config.hidden_size
        self.config = config
        self.task = task
        self.embedding = Embedding(config, task, rngs)
        self.step_embedding = normal(rngs, config.max_ponder_steps, D, std=D**-0.5)
        self.layers = nnx.List([self.make_layer(rngs) for _ in range(config.layers)])
        deep_start = nnx.initializers.constant(config.router_init_bias)
        self.router = nnx.Linear(D, 1, bias_init=deep_start, rngs=rngs)
        self.head = nnx.Linear(D, task.vocab, rngs=rngs)

    def make_layer(self, rngs: nnx.Rngs) -> Layer:
        norm = Derf if self.config.norm == "derf" else nnx.RMSNorm  # The paper's ablation
        return Layer(self.config, rngs, norm)

    def context(self, questions: Array) -> Context:
        memory = jnp.arange(self.config.memory_tokens)
        cells = jnp.arange(questions.shape[1])
        width = self.config.hidden_size // self.config.num_heads
        angles = rope_angles(jnp.concatenate([memory, cells]), width)
        return Context(self.embedding(questions), angles)

    def start(self, h: Array) -> Thought:
        B, N, _ = h.shape
        zeros = jnp.zeros((B, N))
        logits = jnp.zeros((B, N - self.config.memory_tokens, self.task.vocab))
        return Thought(h, jnp.ones((B, N), bool), zeros, zeros, zeros, logits)

    def loop_input(self, h: Array, t: Array, context: Context) -> Array:
        """The step embedding lets the same weights act differently at each loop. It wraps."""
        return h + self.step_embedding[t % self.config.max_ponder_steps]

    def think(self, context: Context, loops: int, old: Thought, t: Array) -> tuple[Thought, Arrays]:
        """Loop number t: the block, then the router and the head, then ACT."""
        u = self.loop_input(old.h, t, context)
        for layer in self.layers:
            u, attention = layer(u, context)

        p = jax.nn.sigmoid(self.router(u)[..., 0])  # (B, N)
        if self.config.disable_act:
            p = jnp.zeros_like(p)  # No token halts, so the last loop takes all the weight.
        logits = self.head(u[:, self.config.memory_tokens :])  # (B, L, V)

        new, w = halt(old, u, p, logits, last=t == loops - 1)
        return new, {"p": p, "w": w, "logits": logits, "attention": attention}

    def ponder(self, questions: Array, loops: int, trace: bool = False) -> tuple[Thought, Arrays]:
        """`for t in range(loops): thought = think(thought, t)`. With `trace`, every loop runs, and
        all that `think` reports is stacked by loop. Without, only the mean p and w are."""
        context = self.context(questions)
        think = functools.partial(self.think, context, loops)
        return repeat(self.config, think, self.start(context.x), jnp.arange(loops), trace)

    def __call__(self, questions: Array, loops: int = 0) -> tuple[Thought, Arrays]:
        """The answers that `eval` scores, and a trace of every loop."""
        loops = loops or self.config.test_loops or self.config.max_ponder_steps
        return self.ponder(questions, loops, trace=True)


def make_model(config: Config, task: Task) -> Model:
    return Model(config, task, nnx.Rngs(config.seed))


# ============================== The loss and the ponder gradient ===============================


def score(thought: Thought, puzzles: Array) -> Arrays:
    """How each puzzle went, as sums over its cells or over its tokens. Padding counts in none."""
    questions = puzzles[:, 0]
    answers = puzzles[:, 1].astype(int)
    T = thought.steps.shape[1] - questions.shape[1]
    cells = answers != PAD  # (B, L)
    tokens = jnp.pad(questions != PAD, [(0, 0), (T, 0)], constant_values=True)  # (B, N)
    loss = optax.softmax_cross_entropy_with_integer_labels(thought.logits, answers)
    return {
        "cells": cells.sum(axis=1),
        "correct": (thought.logits.argmax(-1) == answers).sum(axis=1, where=cells),
        "loss": loss.sum(axis=1, where=cells),
        "tokens": tokens.sum(axis=1),
        "steps": thought.steps.sum(axis=1, where=tokens),
        "remainder": thought.remainder.sum(axis=1, where=tokens),
    }


def summarise(scores: Record) -> Record:
    """Exact match counts whole puzzles. Cell accuracy, which includes the clues, is far higher."""
    return {
        "exact_match": (scores["correct"] == scores["cells"]).mean(),
        "cell_accuracy": scores["correct"].sum() / scores["cells"].sum(),
        "loss": scores["loss"].sum() / scores["cells"].sum(),
        "mean_halt": scores["steps"].sum() / scores["tokens"].sum(),
    }


#     loss = cross-entropy + lambda * mean(steps + remainder)
#
# The paper's section 5. The count of steps is an integer with no gradient, so alone it would leave
# lambda doing nothing. The remainder is 1 minus the earlier p's, and lowering it raises them: that
# is how the cost reaches the router. Lambda warms up, or the router would learn to halt before
# the later loops had learned anything worth waiting for.
#
# Try it: python utm.py --preset mini --steps 900 --ponder_lambda 0.005 --lambda_warmup_steps 900
# It solves about as many puzzles as without the cost, in under six loops where that takes eight.


def loss_fn(model: Model, puzzles: Array, step: Array, **inputs: Any) -> tuple[Array, tuple]:
    """The loss of a batch, with its metrics and the model's last Thought."""
    config = model.config
    thought, by_loop = model.ponder(puzzles[:, 0], config.max_ponder_steps, **inputs)
    scores = score(thought, puzzles)
    metrics = summarise(scores)

    pondering = scores["steps"] + scores["remainder"]  # The fix: the remainder has a gradient.
    ponder_cost = pondering.sum() / scores["tokens"].sum()
    warmth = jnp.minimum(1, step / config.lambda_warmup_steps) if config.lambda_warmup_steps else 1
    loss = metrics["loss"] + warmth * config.ponder_lambda * ponder_cost
    return loss, (metrics | by_loop | {"ponder_cost": ponder_cost}, thought)


# =============================== Muon, the schedule and the EMA ================================
# A matrix's gradient is dominated by a few directions. For the block's matrices, Muon (Jordan et
# al.) turns the momentum U S V' into U V', in five Newton-Schulz steps, so rare directions learn as
# fast. Scaled by 0.2 sqrt(max(rows, columns)), its update is as large as AdamW's: one rate serves.
#
# What gets evaluated is an average of the weights, which smooths away the last steps' noise:
#
#     ema = decay * ema + (1 - decay) * weights
#
# The average starts at the random weights, which at a decay of 0.999 would fill most of a short
# run's. So it never looks back further than about a fortieth of the steps so far. From step
# 40,000 on that changes nothing, and the paper's run ends with the paper's average.
#
# Try it: python utm.py --preset mini --optimizer muon
# It solves most puzzles too. At this size, and at a rate chosen for AdamW, it is a little behind.

EMA_WARMUP = 40


def make_optimizer(config: Config, steps: int) -> optax.GradientTransformation:
    """The rate rises linearly from 0, then falls along a cosine to 1e-5 at the last step."""
    warmup = min(config.warmup_steps, steps - 1)
    rate = optax.warmup_cosine_decay_schedule(0.0, config.lr, warmup, steps, min(1e-5, config.lr))

    def adamw(decay: float) -> optax.GradientTransformation:
        return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, weight_decay=decay))

    def group(path: tuple, array: Array) -> str:  # Tables, read-outs and vectors stay on AdamW.
        return "muon" if path[0].name == "layers" and array.ndim == 2 else "adamw"

    if config.optimizer == "adamw":
        return adamw(config.weight_decay)
    muon = optax.contrib.muon(rate, weight_decay=config.weight_decay, consistent_rms=0.2)
    groups = functools.partial(jax.tree.map_with_path, group)
    return optax.partition({"muon": muon, "adamw": adamw(0.01)}, groups)


def update_ema(ema: Model, model: Model, step: Array) -> Model:
    decay = jnp.minimum(model.config.ema_decay, step / (step + EMA_WARMUP))
    return optax.incremental_update(model, ema, step_size=1 - decay)


# ====================================== The sharded step =======================================
# Every device holds the weights and takes a slice of each batch. XLA derives the rest, so the step
# is written as for one device, and gives the same numbers on any count of them.


class TrainState(NamedTuple):
    step: Array
    model: Model
    ema: Model
    optimizer: optax.OptState
    pool: Any = None  # The paper keeps no puzzle from one step to the next. utm_extras does.


def initial_state(config: Config, data: Data, steps: int) -> TrainState:
    model = make_model(config, data.task)
    return TrainState(jnp.int32(0), model, model, make_optimizer(config, steps).init(model))


def learn(state: TrainState, puzzles: Array, steps: int, **inputs: Any) -> tuple:
    """One update of the weights and their EMA: the new state, the metrics and the Thought."""
    gradient = jax.grad(loss_fn, has_aux=True)
    grads, (metrics, thought) = gradient(state.model, puzzles, state.step, **inputs)
    optimizer = make_optimizer(state.model.config, steps)
    updates, moments = optimizer.update(grads, state.optimizer, state.model)
    model = optax.apply_updates(state.model, updates)
    ema = update_ema(state.ema, model, state.step + 1)

    metrics["grad_norm"] = optax.tree.norm(grads)
    metrics["router_grad_norm"] = optax.tree.norm(grads.router)
    metrics["weight_norm"] = optax.tree.norm(model)
    return TrainState(state.step + 1, model, ema, moments, state.pool), metrics, thought


def augment_batch(config: Config, puzzles: Array, step: Array) -> Array:
    if not config.augment:
        return puzzles
    [key] = jax.random.split(jax.random.fold_in(jax.random.key(config.seed), step), 1)
    return jax.vmap(augment)(jax.random.split(key, len(puzzles)), puzzles)


def train_step(state: TrainState, puzzles: Array, steps: int) -> tuple[TrainState, Arrays]:
    puzzles = augment_batch(state.model.config, puzzles, state.step)
    state, metrics, _ = learn(state, puzzles, steps)
    return state, metrics


def sharding(*axes: str | None) -> jax.NamedSharding:
    """sharding() copies an array to every device; sharding("data") splits its first axis."""
    return jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("data",)), jax.P(*axes))


def shard(array: np.ndarray, like: jax.sharding.Sharding | None = None) -> Array:
    """Send each device its slice of a batch, or of another array, that every host has."""
    return jax.make_array_from_process_local_data(like or sharding("data"), array, array.shape)


def layout() -> TrainState:
    copied: Any = sharding()
    return TrainState(copied, copied, copied, copied, pool=sharding(None, "data"))


def first_state(config: Config, data: Data, steps: int) -> TrainState:
    return jax.jit(lambda: initial_state(config, data, steps), out_shardings=layout())()


def compile_step(config: Config, data: Data, steps: int) -> tuple[TrainState, Callable]:
    """The shapes of the state, and the step as one program, which writes over the old state."""
    build = jax.jit(lambda: initial_state(config, data, steps), out_shardings=layout())
    shapes = build.eval_shape()
    outputs = (layout(), sharding())
    step = jax.jit(train_step, static_argnums=2, donate_argnums=0, out_shardings=outputs)
    batch = shard(next(batches(config, data, 0)))
    return shapes, step.lower(shapes, batch, steps).compile()


# ========================================= Evaluation ==========================================
# With --test_loops above K, the model may think for longer than it ever did in training.
#
# Try it: python utm.py --preset mini --test_loops 16
# The weights trained on 8 loops are tested again, and still work. The paper's gain from this does
# not show here, since 8 loops already solve nearly every puzzle.


@jax.jit
def test_step(model: Model, puzzles: Array) -> Arrays:
    loops = model.config.test_loops or model.config.max_ponder_steps
    thought, _ = model.ponder(puzzles[:, 0], loops)
    return jax.lax.with_sharding_constraint(outcome(thought, puzzles), sharding())


def outcome(thought: Thought, puzzles: Array) -> Arrays:
    """Each puzzle's scores, its guess and each token's halting step."""
    guess = thought.logits.argmax(-1).astype(puzzles.dtype)
    return score(thought, puzzles) | {"guess": guess, "halts": thought.steps}


def test_batch_size(config: Config, count: int) -> int:
    devices = jax.device_count()
    return devices * math.ceil(min(config.batch_size, count) / devices)


def predict(model: Model, puzzles: np.ndarray) -> tuple[Record, float]:
    """Each puzzle's outcome, in order, and the seconds taken once compiled."""
    B = test_batch_size(model.config, len(puzzles))

    def batch(first: int) -> Array:  # The last is filled up with copies, which are dropped below.
        return shard(puzzles.take(first + np.arange(B), axis=0, mode="clip"))

    step = test_step.lower(model, batch(0)).compile()
    started = time.perf_counter()
    parts = [jax.device_get(step(model, batch(i))) for i in progress(range(0, len(puzzles), B))]
    scores = jax.tree.map(lambda *arrays: np.concatenate(arrays)[: len(puzzles)], *parts)
    return scores, time.perf_counter() - started


def tally(scores: Record, data: Data) -> Record:
    loops = scores["halts"].max(axis=1)  # A puzzle takes as long as its slowest token.
    result = {name: float(value) for name, value in summarise(scores).items()}
    result["puzzles"] = len(loops)
    return result | {"mean_loops": float(loops.mean()), "max_loops": int(loops.max())}


def evaluate(model: Model, data: Data, count: int = 0) -> Record:
    """Score the first `count` test puzzles, or all of them, each exactly once."""
    scores, seconds = predict(model, data.test[: count or None])
    return tally(scores, data) | {"eval_seconds": seconds}


def monitor(model: Model, data: Data) -> Record:
    """The periodic evaluation, for the log."""
    result = evaluate(model, data, model.config.eval_puzzles)
    return {f"eval_{name}": result[name] for name in result if name != "eval_seconds"}


# ===================================== What makes it fast ======================================
# The method ends here. Nothing in this section changes the function, except by rounding.


def native_dtype() -> str:
    """bfloat16 on TPUs and on GPUs from Ampere on, which also have cuDNN's fused attention."""
    device = jax.devices()[0]
    ampere = "cuda" in device.client.platform_version and float(device.compute_capability) >= 8
    return "bfloat16" if ampere or device.platform == "tpu" else "float32"


def product_dtype(config: Config) -> str:
    return native_dtype() if config.dtype == "auto" else config.dtype


def project(x: Array, *matrices: Array) -> list[Array]:
    """x times each matrix, as one large product, which is faster than several small ones."""
    joined = jnp.concatenate(matrices, axis=1).astype(x.dtype)
    y = (x.reshape(-1, x.shape[-1]) @ joined).reshape(*x.shape[:-1], -1)
    ends = np.cumsum([w.shape[1] for w in matrices])
    return jnp.split(y, ends[:-1], axis=-1)


def widen(w: Array, x: Array) -> Array:
    """Columns of zeros change no result, and matrix units run far better at 1408 than at 1365."""
    extra = -w.shape[1] % 64 if x.dtype == jnp.bfloat16 else 0
    return jnp.pad(w, [(0, 0), (0, extra)])


def attend(q: Array, k: Array, v: Array, mask: Array | None) -> tuple[Array, Array]:
    """softmax(q k / sqrt(D/H)) v, and the weights averaged over the batch."""
    width = q.shape[-1]
    q = q.astype(v.dtype)
    k = k.astype(v.dtype)
    logits = jnp.matmul(q, k.mT, preferred_element_type=jnp.float32) / width**0.5
    weights = jax.nn.softmax(logits if mask is None else jnp.where(mask, logits, -1e9))
    has_cudnn = jax.default_backend() == "gpu" and v.dtype == native_dtype() == "bfloat16"
    if has_cudnn and mask is None and width in (32, 64, 128):
        return fused_attention(q, k, v), weights.mean(axis=0)
    return weights.astype(v.dtype) @ v, weights.mean(axis=0)


def fused_attention(q: Array, k: Array, v: Array) -> Array:
    """The same by cuDNN, which never stores the N x N weights, but needs N to be even."""
    B, _, N, _ = q.shape
    q, k, v = (jnp.pad(x.swapaxes(1, 2), [(0, 0), (0, N % 2), (0, 0), (0, 0)]) for x in (q, k, v))
    lengths = jnp.full(B, N, jnp.int32)
    y = jax.nn.dot_product_attention(q, k, v, key_value_seq_lengths=lengths, implementation="cudnn")
    return y[:, :N].swapaxes(1, 2)


def repeat(config: Config, think: Callable, first: Thought, ts: Array, trace: bool) -> tuple:
    """The loop, as a scan, which compiles the block once. The backward pass recomputes each loop,
    which is cheaper than storing and fetching it, except for an accelerator's bfloat16 products."""

    def briefly(old: Thought, t: Array) -> tuple[Thought, Arrays]:
        new, report = think(old, t)
        return new, {"p": report["p"].mean(), "w": report["w"].mean()}

    def if_needed(old: Thought, t: Array) -> tuple[Thought, Arrays]:
        """Once all have halted every w is 0, so skipping changes no output and no gradient."""
        skipped = {"p": 0.0, "w": 0.0}
        return jax.lax.cond(old.running.any(), briefly, lambda old, t: (old, skipped), old, t)

    keep = None
    if jax.default_backend() != "cpu" and product_dtype(config) == "bfloat16":
        keep = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
        briefly = jax.checkpoint(briefly, prevent_cse=False, policy=keep)  # Fuses within the cond
    body = think if trace else briefly if config.disable_act else if_needed
    return jax.lax.scan(jax.checkpoint(body, prevent_cse=False, policy=keep), first, ts)


def one_ahead(step_fn: Callable) -> Callable:
    """The host prepares a batch while the devices work on the last, but gets no further ahead."""
    metrics = None

    def step(state: TrainState, puzzles: np.ndarray) -> tuple[TrainState, Arrays]:
        nonlocal metrics
        previous = metrics
        state, metrics = step_fn(state, shard(puzzles))
        jax.block_until_ready(previous)
        return state, metrics

    return step


# ==================================== Settings and refusals ====================================

NEEDS_EXTRAS = "is not in utm.py alone. For the extras, run `pip install .` in the project's folder"
# These change no weight, so they may differ when a run resumes. The first kind changes its test.
TESTING = ["test_loops", "test_puzzles"]
RUNNING = ["run_dir", "eval_puzzles", "eval_interval", "log_interval", "checkpoint_interval"]


class Refusal(ValueError):
    """Bad input, which the command line shows as one line. A bug keeps its traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise Refusal(message)


@contextlib.contextmanager
def explained(message: str) -> Iterator[None]:
    """Turn any failure of a library into a refusal."""
    try:
        yield
    except Exception as error:
        raise Refusal(f"{message} ({str(error)[:200] or type(error).__name__})") from error


def unknown(word: str) -> str:
    return f"{word} {NEEDS_EXTRAS}"


def checked(field: dataclasses.Field, value: Any) -> Any:
    """The value of a flag as its own plain type, if it is among its choices or in its range."""
    kind: type = type(field.default)
    others, low, high = (field.metadata[name] for name in ("others", "low", "high"))
    if kind is str:
        choices = (field.default, *others)
        require(not others or value in choices, f"--{field.name} must be one of {choices}")
    else:
        valid = not isinstance(value, str) and low <= value <= high and kind(value) == value
        require(valid, f"--{field.name} must be {kind.__name__}, {low} to {high}, not {value!r}")
    return kind(value)


def changed_flags(config: Config) -> Record:
    preset = vars(Config(preset=config.preset))
    return {name: value for name, value in vars(config).items() if value != preset[name]}


def check_use(config: Config, given: Collection[str]) -> None:
    """A flag does what it says, or is refused."""
    require("epochs" not in given or not config.steps, "--epochs does nothing beside --steps")
    if "lambda_warmup_steps" in given:
        require(config.ponder_lambda, "--lambda_warmup_steps does nothing without --ponder_lambda")
    for name in {"router_init_bias", "ponder_lambda"}.intersection(given):
        require(not config.disable_act, f"--{name} does nothing without ACT: add --no-disable_act")


# ================================ Knowing a run's data and code =================================
# A run's numbers belong to the data and the code that made them. Data is known by its content.
# Code is known by what it computes, on a toy of the run's model: so an edit to the model, the
# loss or the optimiser shows, in a notebook too, and a comment or another device does not.


def checksum(data: Data) -> str:
    crc = zlib.crc32(data.test.data, zlib.crc32(data.train.data))
    return f"of {len(data.train)} + {len(data.test)} rows, CRC {crc:x}"


def shrink(config: Config) -> Config:
    """The same model and recipe, small, and at rates that show within a few steps."""
    toy: Record = {"hidden_size": 8 * config.num_heads, "max_ponder_steps": 4, "test_loops": 5}
    toy |= {"router_init_bias": -1, "ponder_lambda": bool(config.ponder_lambda), "seed": 0}
    toy |= {"lr": 0.01, "weight_decay": 1, "warmup_steps": 1, "lambda_warmup_steps": 2}
    return dataclasses.replace(config, batch_size=2, dtype="float32", **toy)


def fingerprint(config: Config, task: Task, part: str) -> list[float]:
    """What the toy predicts from fixed weights ("model"), or how it learns ("training")."""
    toy = shrink(config)
    random = np.random.RandomState(0)
    L = len(task.alphabet) ** 2 if task.sudoku else 16
    puzzles = random.randint(BLANK, task.vocab, (toy.batch_size, 2, L), "int32")

    def predicts() -> Array:
        shapes = jax.eval_shape(lambda: make_model(toy, task))
        model = jax.tree.map(lambda x: jnp.array(random.normal(0, 0.3, x.shape), x.dtype), shapes)
        thought, _ = model(jnp.array(puzzles[:, 0]))
        return thought.logits.mean(axis=(0, 1))[:8]

    def learns(steps: int = 4) -> Array:
        state = initial_state(toy, Data(task, puzzles, puzzles), steps)
        step = functools.partial(train_step, steps=steps)
        state, metrics = jax.lax.scan(step, state, jnp.array([puzzles] * steps))
        lag = optax.tree.norm(optax.tree.sub(state.model, state.ema))
        return jnp.hstack([metrics["loss"], metrics["grad_norm"], metrics["weight_norm"], lag])

    probe = predicts if part == "model" else learns
    with jax.default_matmul_precision("highest"):
        return jax.jit(probe, compiler_options={"xla_backend_optimization_level": 0})().tolist()


# ======================================== The run folder ========================================
# It holds config.json, metrics.jsonl, checkpoints/ and, at the end, result.json. The process can
# be killed at any moment and started again: only a line of the metrics can be left half written.

FORMAT = 2
# Format 1 lists the settings of utm_extras in every run. At these values they are not in use.
UNUSED_IN_FORMAT_1 = json.loads("""{"post_norm": false, "inject_input": false, "positions": "rope",
    "step_signal": "learned", "mlp": "swiglu", "causal": false, "context": 512, "segments": 1,
    "forward_only_loops": 0, "pool": 1, "state_noise": 0.0, "stop_confidence": 0.9,
    "multihost": false}""")


class Settings(NamedTuple):
    config: Config
    task: Task
    data: str  # Its checksum

    def differences(self, new: "Settings") -> list[str]:
        """What keeps this run from being carried on with the new settings."""
        then = vars(self.config) | {"data": self.data}
        now = vars(new.config) | {"data": new.data}
        names = [name for name in then if then[name] != now[name] and name not in TESTING + RUNNING]
        return [f"--{name} {then[name]}, not {now[name]}" for name in names]


def named(tree: Any) -> Arrays:
    """Each array by its path, such as "ema.router.bias": the names in a checkpoint."""
    name = functools.partial(jax.tree_util.keystr, simple=True, separator=".")
    return {name(path).removesuffix(".value"): x for path, x in jax.tree.leaves_with_path(tree)}


def bit_sums(arrays: dict[str, np.ndarray]) -> dict[str, int]:
    """A checksum of each array, which Orbax does not keep."""
    return {name: int(x.view(f"u{x.itemsize}").sum(dtype="u4")) for name, x in arrays.items()}


class Run:
    def __init__(self, folder: str | os.PathLike) -> None:
        require("://" not in str(folder), unknown("a bucket"))
        self.folder = epath.Path(folder).expanduser().resolve()  # Orbax wants it absolute.

    def read(self, name: str) -> Record:
        """A JSON file, or nothing if there is no such file."""
        path = self.folder / name
        with explained(f"{path} cannot be read"):
            return dict(json.loads(path.read_bytes())) if path.exists() else {}

    def history(self) -> list[Record]:
        """The whole lines of metrics.jsonl."""
        path = self.folder / "metrics.jsonl"
        with explained(f"{path} cannot be read"):
            text = path.read_bytes() if path.exists() else b""
            *lines, last = text.split(b"\n")
            records = [json.loads(line) for line in lines if line.strip()]
        with contextlib.suppress(ValueError):  # A last line with no newline may be half written.
            records.append(json.loads(last))
        return records

    def write(self, name: str, *records: Record) -> None:
        """Write a draft, which takes the file's place in one move."""
        self.folder.mkdir(parents=True, exist_ok=True)
        draft = self.folder / f"{name}.tmp"
        draft.write_text("".join(json.dumps(record) + "\n" for record in records))
        draft.replace(self.folder / name)

    def log(self, record: Record) -> None:
        with (self.folder / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(record) + "\n")

    def settings(self) -> Settings:
        saved = self.read("config.json")
        require(saved.get("format") in (1, FORMAT), f"{self.folder} holds no run of a known format")
        defaults = {field.name: field.default for field in dataclasses.fields(Config)}
        with explained(f"{self.folder}/config.json was written by another utm.py"):
            used = dict(saved["config"].items() - UNUSED_IN_FORMAT_1.items())
            config = Config(**defaults | used | {"run_dir": self.folder})
            return Settings(config, Task(*saved["task"]), saved["data"])

    def check_code(self, part: str, now: list[float]) -> None:
        then = self.read("config.json").get("code", {}).get(part, now)  # Format 1 has none.
        same = np.allclose(now, then, rtol=1e-3, atol=1e-4, equal_nan=True)
        advice = "Train the edited code in a new --run_dir, or undo the edit"
        require(same, f"the {part} code has been edited since {self.folder} was trained. {advice}")

    def claim(self, new: Settings, steps: int) -> None:
        """Make the folder this run's, unless it holds the weights or the result of another."""
        step = self.latest_step()
        result = self.read("result.json")
        trained = step or result
        old = self.settings() if trained or self.read("config.json") or self.history() else new
        if trained:
            changes = "; ".join(old.differences(new))
            require(not changes, f"{self.folder} was made with {changes}")
        else:
            check_use(new.config, changed_flags(new.config))
        code = {part: fingerprint(new.config, new.task, part) for part in ("model", "training")}
        for part in code if trained else ():
            self.check_code(part, code[part])

        retest = any(vars(old.config)[name] != vars(new.config)[name] for name in TESTING)
        if result and (retest or step < steps):
            self.write("earlier_result.json", result)
            (self.folder / "result.json").unlink(missing_ok=True)
        record = {"format": FORMAT, "config": new.config.to_save(), "task": new.task}
        self.write("config.json", record | {"data": new.data, "code": code})

    def latest_step(self) -> int:
        folder = self.folder / "checkpoints"
        return max(ocp.utils.checkpoint_steps(folder), default=0) if folder.exists() else 0

    @contextlib.contextmanager
    def saving(self, first_step: int) -> Iterator[Callable[[TrainState, float], None]]:
        """Go back to this step, and give a function that saves a state in the background."""
        self.write("metrics.jsonl", *(old for old in self.history() if old["step"] <= first_step))
        options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
        manager = ocp.CheckpointManager(self.folder / "checkpoints", options=options)
        failure = f"saving in {self.folder} failed; earlier checkpoints are kept"

        def save(state: TrainState, seconds: float) -> None:
            arrays = jax.tree.map(np.array, named(state))  # Copies, on the host
            notes = {"seconds": seconds, "checksums": bit_sums(arrays)}
            with explained(failure):
                args = ocp.args.PyTreeSave(arrays)
                manager.save(int(state.step), args=args, force=True, custom_metadata=notes)

        try:
            yield save
        finally:
            with explained(failure):
                manager.close()

    def restore(self, like: Value) -> tuple[Value, float]:
        """The latest of the arrays that `like` names, on its devices, and the seconds trained."""
        step = self.latest_step()
        require(step, f"{self.folder} has no checkpoint yet")
        wanted = named(like)
        to_host = dict.fromkeys(wanted, ocp.RestoreArgs(restore_type=np.ndarray))
        args = ocp.args.PyTreeRestore(wanted, restore_args=to_host, partial_restore=True)
        advice = "is damaged or unreadable: move it away to go back to the one before"
        with explained(f"{self.folder}/checkpoints/{step} {advice}"):
            manager = ocp.CheckpointManager(self.folder / "checkpoints")
            saved = manager.restore(step, args=args)
            notes = manager.metadata(step).custom_metadata
            require(bit_sums(saved).items() <= notes["checksums"].items(), "its checksums differ")
        arrays = [shard(saved[name], like=wanted[name].sharding) for name in wanted]
        return jax.tree.unflatten(jax.tree.structure(like), arrays), notes["seconds"]

    def load(self, **changes: Any) -> Model:
        """The averaged weights, on the devices here, with any test-time settings changed."""
        start_jax()
        saved, task, _ = self.settings()
        config = dataclasses.replace(saved, **changes)
        check_use(config, changes)
        self.check_code("model", fingerprint(saved, task, "model"))
        build = jax.jit(lambda: make_model(config, task), out_shardings=sharding())
        restored, _ = self.restore({"ema": build.eval_shape()})
        return restored["ema"]


def find_run(settings: Settings) -> Run:
    """The folder given, or else one named from the flags and the data's content."""
    config = settings.config
    flags = changed_flags(config)
    omitted = ["preset", "data", *TESTING, *RUNNING]
    words = [f"{name}-{flags[name]}" for name in flags if name not in omitted]
    name = re.sub(r"[^\w.]+", "-", " ".join([config.preset, *words]))[:80]
    crc = zlib.crc32(json.dumps([PRESETS[config.preset], words, settings.data]).encode())
    return Run(config.run_dir or f"{os.getenv('UTM_RUNS', 'runs')}/{name}-{crc:08x}")


def lock(run: Run) -> contextlib.AbstractContextManager:
    """Keep this machine's other trainers out of the folder, until this one ends or is killed."""
    name = f"utm-{zlib.crc32(os.fsencode(run.folder)):08x}-{jax.process_index()}.lock"
    with explained(f"another command is training in {run.folder}"):
        return filelock.FileLock(os.path.join(tempfile.gettempdir(), name)).acquire(blocking=False)


# =========================================== Training ===========================================


def say(message: str) -> None:
    with contextlib.suppress(OSError):  # A terminal that has gone must not cost the run.
        tqdm.write(message)
        sys.stdout.flush()


def progress(items: range, **options: Any) -> tqdm:
    """A bar that fits 80 columns, for a terminal or a notebook. A log file gets none."""
    watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    layout = "{n}/{total} {bar} {remaining} left{postfix}"
    return tqdm(items, bar_format=layout, disable=not watched, leave=False, **options)


def headline(record: Record, prefix: str = "") -> str:
    names = ("exact_match", "cell_accuracy", "mean_halt")
    exact, cells, halts = (record[prefix + name] for name in names)
    return f"exact match {exact:.1%}, cells {cells:.1%}, mean halt {halts:.1f}"


@contextlib.contextmanager
def noting_signals() -> Iterator[Callable[[], bool]]:
    """Ctrl-C, a kill or a lost terminal is only noted, so that the run can save before it stops."""
    caught: list[int] = []
    kinds = [signal.SIGINT, signal.SIGTERM]
    if os.name == "posix" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As in nohup
        kinds.append(signal.SIGHUP)
    with contextlib.ExitStack() as undo:
        for kind in kinds if threading.current_thread() is threading.main_thread() else ():
            before = signal.signal(kind, lambda number, _: caught.append(number))
            undo.callback(signal.signal, kind, before)
        yield lambda: bool(caught)


def fit(run: Run, config: Config, data: Data, steps: int, on_record: Callable) -> tuple:
    """Train from the latest checkpoint to the last step. Returns the EMA, and how long it took."""
    started = time.perf_counter()
    shapes, compiled = compile_step(config, data, steps)
    step_fn = one_ahead(compiled)
    first = run.latest_step()
    state, seconds = run.restore(shapes) if first else (first_state(config, data, steps), 0.0)
    timings = {"compile_seconds": time.perf_counter() - started}
    say(f"Model: {optax.tree.size(state.model):,} parameters, at step {first:,} of {steps:,}")

    bar = progress(range(first + 1, steps + 1), initial=first, total=steps, smoothing=0.05)
    with noting_signals() as signalled, run.saving(first) as save, bar:
        started = time.perf_counter() - seconds
        for step, puzzles in zip(bar, batches(config, data, first)):
            state, metrics = step_fn(state, puzzles)

            stops = signalled()
            tests = step % config.eval_interval == 0 and config.eval_puzzles > 0
            logs = step % config.log_interval == 0 or step in (1, steps) or tests
            saves = step % config.checkpoint_interval == 0 or step == steps or stops
            if logs or saves:
                record = {"step": step} | jax.tree.map(np.ndarray.tolist, jax.device_get(metrics))
                finite = np.isfinite(record["loss"] + record["weight_norm"])
                require(finite, f"the loss is NaN by step {step}; earlier checkpoints are kept")
                bar.set_postfix_str(headline(record), refresh=False)
                seconds = time.perf_counter() - started
            if tests:
                record |= monitor(state.ema, data)
                say(f"Step {step:,} at {seconds / 60:.1f} min: test {headline(record, 'eval_')}")
                started = time.perf_counter() - seconds  # The clock stands still for a test.
            if logs:
                run.log(record)
                on_record(record)
            if saves:
                save(state, seconds)
            if stops:
                break

    if int(state.step) < steps:
        say(f"Saved step {int(state.step):,}. The same command resumes.")
        raise KeyboardInterrupt
    return state.ema, timings | {"train_seconds": seconds, "step_ms": 1000 * seconds / steps}


def start_jax() -> None:
    with explained("JAX cannot start its devices. For the CPU, set JAX_PLATFORMS=cpu"):
        jax.devices()


def prepare(config: Config) -> tuple[Config, Data]:
    data = load_data(config)
    say(f"Data: {config.data}, {len(data.train):,} to train on and {len(data.test):,} to test")
    return config, data


def train(config: Config, on_record: Callable[[Record], object] = lambda record: None) -> Record:
    """Train, or resume, then test. `on_record` gets each new line of metrics.jsonl.
    Returns what result.json holds, and the `run_dir`."""
    start_jax()
    jax.clear_caches()  # In a notebook, a function may have been edited since it was compiled.
    B = config.batch_size
    devices = jax.device_count()
    require(B % devices == 0, f"--batch_size {B} does not divide over {devices} devices")
    config, data = prepare(config)
    steps = config.steps or config.epochs * (len(data.train) // B)
    require(steps, f"{len(data.train)} rows are fewer than --batch_size {B}, so give --steps")

    settings = Settings(config, data.task, checksum(data))
    run = find_run(settings)
    device = f"{devices} x {jax.devices()[0].device_kind}"
    remark = " (no TPU or GPU was found)" if jax.default_backend() == "cpu" else ""
    say(f"Device: {device}{remark}\nRun: {run.folder}")
    with lock(run):
        run.claim(settings, steps)
        result = run.read("result.json")
        if result:
            say("This run has already finished.")
        else:
            ema, result = fit(run, config, data, steps, on_record)
            memory = jax.local_devices()[0].memory_stats() or {}
            result |= {"steps": steps, "parameters": optax.tree.size(ema), "device": device}
            result |= {"peak_bytes": memory.get("peak_bytes_in_use")}
            result |= evaluate(ema, data, config.test_puzzles)
            run.write("result.json", result)
    return result | {"run_dir": str(run.folder)}


# ========================================= Command line =========================================

LOADING = ["batch_size", "dtype"]  # How a saved model is run
HEADINGS = {"memory_tokens": "the paper's model", "data": "training", "test_loops": "running"}


def parse(parser: argparse.ArgumentParser, words: list[str], only: Collection[str] = ()) -> Record:
    """Read a command line, with a flag for each field of Config, or only for those named."""
    group: Any = parser
    for field in dataclasses.fields(Config):
        if field.name in HEADINGS:
            group = parser.add_argument_group(HEADINGS[field.name])
        others = list(PRESETS)[1:] if field.name == "preset" else field.metadata["others"]
        doc = f"{field.metadata['doc']} ({', '.join([f'default {field.default}', *others])})"
        options: Record = {"type": type(field.default), "metavar": "X"}
        if isinstance(field.default, bool):
            options = {"action": argparse.BooleanOptionalAction}
        if field.name in only or not only:
            group.add_argument(f"--{field.name}", default=argparse.SUPPRESS, help=doc, **options)
    parser.allow_abbrev = False
    parser.error = functools.partial(require, False)  # type: ignore  # One line, and no usage
    flags, rest = parser.parse_known_args(words)
    if rest:
        raise Refusal(unknown(rest[0]))
    return vars(flags)


def show_puzzle(model: Model, data: Data) -> None:
    """Print the first test puzzle that the model solves, beside each cell's halting step."""
    puzzles = data.test[: model.config.batch_size]
    scores, _ = predict(model, puzzles)
    solved = scores["correct"] == scores["cells"]
    shown = solved.argmax()
    side = len(data.task.alphabet)
    digits = np.maximum(scores["guess"][shown], BLANK) - BLANK
    cells = [f" {d} " if q == BLANK else f"[{d}]" for d, q in zip(digits, puzzles[shown, 0])]
    halts = [f"{loop:3.0f}" for loop in scores["halts"][shown, model.config.memory_tokens :]]
    verdict = "solved" if solved[shown] else "answered WRONGLY"
    say(f"\nA test puzzle, {verdict} ([n] is a clue), and the loop at which each cell halted:")
    for i in range(0, len(cells), side):
        say("  " + "".join(cells[i : i + side]) + "    " + "".join(halts[i : i + side]))


def configure(flags: Record) -> Config:
    return Config(**flags)


def train_command(words: list[str]) -> Record:
    usage = f"utm [flags]  or  utm {'|'.join(COMMANDS)} --help"
    config = configure(parse(argparse.ArgumentParser(usage=usage), words))
    result = train(config)
    if config.data in ("mini", "demo"):
        show_puzzle(Run(result["run_dir"]).load(), load_data(config))
    say(f"\nTrained {result['steps']:,} steps in {result['train_seconds'] / 60:.1f} minutes.")
    say(f"On {result['puzzles']:,} test puzzles: {headline(result)}")
    return result


def test_data(run: Run, source: str | None = None) -> Data:
    """The data that a run was trained with, unchanged, or other data with the same tokens."""
    saved = run.settings()
    data = load_data(dataclasses.replace(saved.config, data=source or saved.config.data))
    if checksum(data) != saved.data:
        changed = f"{saved.config.data} has changed since {run.folder} was trained"
        require(source, f"{changed}. To score it as it is now, name it with --data")
        require(data.task == saved.task, f"{source} has other tokens than this run learned")
    return data


def eval_command(words: list[str]) -> Record:
    parser = argparse.ArgumentParser("utm eval", description="Score a run's latest checkpoint.")
    parser.add_argument("run_dir")
    flags = parse(parser, words, only=[*TESTING, *LOADING, "data"])
    run = Run(flags["run_dir"])
    model = run.load(**flags)
    result = {"run_dir": str(run.folder), "step": run.latest_step()}
    result |= evaluate(model, test_data(run, flags.get("data")), model.config.test_puzzles)
    say(json.dumps(result, indent=2))
    return result


def needs_extras(*arguments: object, **options: object) -> Any:
    raise Refusal(unknown("this command"))


solve = draw = report = needs_extras
COMMANDS: dict[str, Callable] = {"eval": eval_command, "solve": solve, "report": report}


def quieten_orbax() -> None:
    """Keep a failed save to one line. Orbax logs each error as well as raising it, and each of its
    writes that was still under way would then print a traceback of its own."""

    def unless_late_write(failure: "sys.UnraisableHookArgs") -> None:
        if str(failure.exc_value) != "Event loop is closed":
            sys.__unraisablehook__(failure)

    logging.getLogger("absl").setLevel(logging.CRITICAL)
    sys.unraisablehook = unless_late_write


def run_command(words: list[str]) -> Record:
    """Run a command line. Whatever is not a bug ends in one line."""
    quieten_orbax()
    try:
        if words and words[0] in COMMANDS:
            return COMMANDS[words[0]](words[1:])
        return train_command(words)
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except (Refusal, OSError, jax.errors.JaxRuntimeError) as error:
        line = " ".join(str(error).split())
        if "RESOURCE_EXHAUSTED" in line:
            line = "the device ran out of memory: lower --batch_size"
        raise SystemExit(f"utm: {line}") from None


def main(argv: list[str] | None = None) -> None:
    run_command(sys.argv[1:] if argv is None else argv)


# ========================================== The extras ==========================================
# utm_extras/ is optional. It adds other models, local files, pods, `solve` and `report`, by
# putting its own versions in place of the names listed in utm_extras/seams.py. With the paper's
# settings each of them calls the one above. Run as a script or a cell, this file first takes the
# name "utm", so that the extras build on it, edits and all, and not on a copy.

if importlib.util.find_spec("utm_extras"):
    if __name__ != "utm":
        sys.modules["utm"] = sys.modules[__name__]
        for stale in [name for name in sys.modules if name.startswith("utm_extras")]:
            del sys.modules[stale]
    globals().update(importlib.import_module("utm_extras.seams").OVERRIDES)

if __name__ == "__main__" and "__file__" in globals():
    main()
elif __name__ == "__main__":  # In a notebook, the next cell finds `result` and `model`.
    result = run_command(shlex.split(NOTEBOOK_ARGS))
    model = Run(result["run_dir"]).load() if result else None
