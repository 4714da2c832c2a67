"""Universal Transformers Need Memory (Sapunov, arXiv 2604.21999), in one file.

    python utm.py --preset mini                  the paper in miniature: 6 x 6 Sudoku on a CPU
    python utm.py --memory_tokens 16 --seed 0    the paper's run, on a TPU or GPU
    python utm.py eval RUN_DIR                   score a saved run

One transformer block is applied again and again, so depth costs no parameters. The paper adds:
  - memory tokens, extra tokens beside the puzzle, without which it does not learn Sudoku;
  - Adaptive Computation Time (ACT), by which each token decides when it has thought enough;
  - a deep start for the router that decides, which otherwise settles on thinking too little.

Edit anything and run the same command again: the edited code gets a run of its own.

Shapes: B batch, L cells, T memory tokens, N = T + L, D width, H heads, K loops, V vocabulary.
"""

import argparse
import contextlib
import dataclasses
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
from collections.abc import Callable, Container, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from threading import current_thread, main_thread
from typing import Any, NamedTuple, Self, TypeVar

try:
    import filelock
    import flax
    import jax
    import jax.numpy as jnp
    import numpy as np
    import optax
    from etils import epath
    from flax import nnx
    from jax import Array
    from tqdm import tqdm
except ImportError as error:
    INSTALL = 'pip install "flax>=0.12.8,<=0.12.12" "jax<0.12.2" datasets'
    raise SystemExit(f"utm: {error}. Run {INSTALL}, then restart Python.") from None

__version__ = "3.2.0"
VERSIONS = f"utm {__version__}, " + ", ".join(x.__version__ for x in (jax, flax, optax))
FORMAT = 3  # Of a run's folder
SCORES = "exact match {exact_match:.1%}, cells {cell_accuracy:.1%}, mean halt {mean_halt:.1f}"
NOTEBOOK_ARGS = "--preset mini"  # The flags that this file runs with when pasted into a cell.

# ======================================== Configuration ========================================

Record = dict[str, Any]  # Settings or results by name, as in a JSON file
Arrays = dict[str, Array]
Value = TypeVar("Value")

# The paper's model, smaller, and a recipe to suit
MINI_MODEL = dict(memory_tokens=8, hidden_size=64, num_heads=4, max_ponder_steps=10, mlp_ratio=1.5)
MINI_RECIPE = dict(batch_size=16, steps=3000, lr=7e-3, warmup_steps=700, weight_decay=0.1)
MINI: Record = MINI_MODEL | MINI_RECIPE | dict(data="hard-mini", eval_interval=300)


class Refusal(ValueError):
    """Bad input, which the command line shows as one line. A bug keeps its traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise Refusal(message)


@contextlib.contextmanager
def explained(message: str) -> Iterator[None]:
    """Turn any failure of a library into a refusal, which names its cause."""
    try:
        yield
    except Exception as error:
        cause = error.__cause__ or error
        raise Refusal(f"{message} ({type(cause).__name__}: {cause})") from error


def flag(default: Value, doc: str, *others: str, low: float = 0, high: float = 2**31 - 1) -> Value:
    """A field of Config: its default, its help, and its other choices or its range."""
    about = {"doc": doc, "choices": (default, *others) if others else (), "range": (low, high)}
    return dataclasses.field(default=default, metadata=about)


@dataclasses.dataclass(frozen=True, init=False)
class Config:
    """Every setting, and so every flag. The defaults are the paper's."""

    PRESETS = {"paper": {}, "mini": MINI}
    preset: str = flag("paper", "the settings to start from", *list(PRESETS)[1:])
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
    data: str = flag("sapientinc/sudoku-extreme", "or hard-mini: generated 6 x 6 puzzles")
    seed: int = flag(0, "decides the initial weights and every batch")
    batch_size: int = flag(256, "B: puzzles per step, over all devices", low=1)
    epochs: int = flag(4, "passes over the training set", low=1)
    steps: int = flag(0, "optimiser steps; 0 takes them from --epochs")
    optimizer: str = flag("adamw", "what updates the block's matrices", "muon")
    lr: float = flag(3e-4, "the peak learning rate")
    warmup_steps: int = flag(1000, "steps over which the learning rate rises from 0")
    weight_decay: float = flag(0.01, "on every weight; with Muon, on its matrices (others: 0.01)")
    ema_decay: float = flag(0.999, "decay of the averaged weights that get evaluated", high=1)
    dtype: str = flag("auto", "of products; auto is bfloat16 where native", "bfloat16", "float32")
    # Testing and running
    test_loops: int = flag(0, "the most loops at test time; 0 means as many as in training")
    test_puzzles: int = flag(0, "test puzzles in the final evaluation; 0 for all")
    first_rows: bool = flag(False, "test on the first rows, not on a fixed random sample")
    eval_puzzles: int = flag(512, "test puzzles in a periodic evaluation; 0 for none")
    eval_interval: int = flag(1000, "steps between periodic evaluations", low=1)
    log_interval: int = flag(50, "steps between lines of metrics.jsonl", low=1)
    checkpoint_interval: int = flag(2500, "steps between checkpoints", low=1)
    run_dir: str = flag("", "the run's folder; by default named from the flags, in runs/")

    # These change no weight, so they may differ when a run resumes.
    TESTING = {"test_loops", "test_puzzles", "first_rows"}
    FREE = TESTING | {"eval_puzzles", "eval_interval", "log_interval", "checkpoint_interval"}
    FREE |= {"run_dir", "data"}  # Data is known by its content, not by its place.

    def __init__(self, **flags: Any) -> None:
        """A setting comes from its flag, else from the preset, else from the paper."""
        by_epochs = {"steps": 0} if "epochs" in flags else {}  # They outrank a preset's steps.
        given = self.PRESETS.get(flags.get("preset", "paper"), {}) | by_epochs | flags
        for name, field in self.__dataclass_fields__.items():
            value = given.get(name, field.default)
            kind: type = type(field.default)
            low, high = field.metadata["range"]
            if kind is not str:
                valid = not isinstance(value, str) and low <= value <= high and kind(value) == value
                require(valid, f"--{name} must be {kind.__name__}, {low} to {high}, not {value!r}")
            vars(self)[name] = kind(value)
        sizes = f"--num_heads {self.num_heads} must divide --hidden_size {self.hidden_size}"
        require(self.hidden_size % (2 * self.num_heads) == 0, f"{sizes} into even widths")


# =========================================== Sudoku ============================================
# A puzzle is two rows of L tokens, its question and its answer, so a split is (rows, 2, L).
# Token 0 is padding, which is not scored; 1 is a blank; the digits 1, 2, ... are 2, 3, ...

PAD = 0
BLANK = 1
FIRST_DIGIT = 2


@dataclasses.dataclass(frozen=True)
class Task:
    """What a model knows of its data."""

    vocab: int = 11
    alphabet: str = "123456789"  # The characters of tokens 2, 3, ...


class Data(NamedTuple):
    task: Task
    train: np.ndarray
    test: np.ndarray
    notes: dict[str, np.ndarray] = {}  # What else is known, such as each test puzzle's "rating"


def tokenise(grids: list[str]) -> np.ndarray:
    """From grids of one size, written as digits with . or 0 for a blank, to (rows, L) tokens."""
    characters = np.array(grids, bytes).view(np.uint8).reshape(len(grids), -1)
    tokens = np.where(characters == ord("."), BLANK, characters - ord("0") + BLANK)
    side = np.sqrt(tokens.shape[1])
    valid = side.is_integer() and tokens.min() >= BLANK and tokens.max() <= BLANK + side
    require(valid, "each grid must have n x n cells, and each cell a dot or a digit up to n")
    return tokens


def load_data(config: Config) -> Data:
    if config.data == "hard-mini":
        return generate_sudoku()
    if config.data == "sapientinc/sudoku-extreme":  # Sapient Intelligence's 3.83M + 423k puzzles
        with explained(f"the download of {config.data} failed. Offline, try --preset mini"):
            as_text = {"question": str, "answer": str}  # Or an answer would be read as a float.
            hub = import_module("datasets").load_dataset(config.data, converters=as_text)
        tables = [hub["train"].to_dict(), hub["test"].to_dict()]
        splits = [np.stack([tokenise(t["question"]), tokenise(t["answer"])], 1) for t in tables]
        return Data(Task(), splits[0], splits[1], {"rating": np.array(tables[1]["rating"])})
    return extras(f"--data {config.data}").read_data(config)


def batches(config: Config, data: Data, first_step: int) -> Iterator[np.ndarray]:
    """(B, 2, L) puzzles for each step, from the seed and step alone, so that a run can resume."""
    per_epoch = max(1, len(data.train) // config.batch_size)
    for epoch in itertools.count(first_step // per_epoch):
        order = np.random.default_rng([config.seed, epoch]).permutation(len(data.train))
        done = max(0, first_step - epoch * per_epoch)
        for rows in np.resize(order, (per_epoch, config.batch_size))[done:]:
            yield data.train[rows]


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
# The paper reads memory as a scratchpad. It also gives the cells a landmark: a cell must know its
# row and box, and its distance from a memory token is its absolute position.
#
# Try it: python utm.py --preset mini --memory_tokens 0
# On puzzles this small it still learns, if less well. With --cell_embedding it needs no memory.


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
        slots = jnp.tile(jnp.arange(len(self.memory)), (len(cells), 1))  # 0..T-1 for each puzzle
        memory = self.memory[slots] + self.type[0]  # (B, T, D)
        return jnp.concatenate([memory, cells], axis=1)


class Context:
    """What stays the same from loop to loop: the embedded puzzle x, (B, N, D), and its RoPE."""

    def __init__(self, x: Array, T: int, width: int) -> None:
        positions = jnp.concatenate([jnp.arange(T), jnp.arange(x.shape[1] - T)])
        rates = 10_000.0 ** (-jnp.arange(0, width, 2) / width)  # From 1 down to 1/10,000
        self.angles = positions[:, None] * rates  # (N, D/H/2), one for each pair of features
        self.x = x
        self.mask: Array | None = None  # Who may attend to whom. In Sudoku, everyone.

    def rotate(self, x: Array) -> Array:
        """Turn each pair of features of x, (B, H, N, D/H). Feature i is paired with i + half."""
        a, b = jnp.split(x, 2, axis=-1)
        cos = jnp.cos(self.angles)
        sin = jnp.sin(self.angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


# ========================================== The block ==========================================
#     u = u + Attention(Derf(u))
#     u = u + SwiGLU(Derf(u))
#
# Derf bounds each feature as a norm would, but with no statistics. Queries and keys do get an
# RMSNorm, or attention's logits could grow from loop to loop until the softmax saturates.
#
# Try it: python utm.py --preset mini --max_ponder_steps 2
# The block has as many weights as before, but in two loops it solves almost nothing.


def matrix(rngs: nnx.Rngs, inputs: int, outputs: int) -> nnx.Param:
    """LeCun normal, which keeps its input's scale."""
    return nnx.Param(nnx.initializers.lecun_normal()(rngs.params(), (inputs, outputs)))


def project(x: Array, *matrices: Array) -> list[Array]:
    """x @ W for each W, as one large product, which is faster than several small ones."""
    joined = jnp.concatenate(matrices, axis=1).astype(x.dtype)
    y = (x.reshape(-1, x.shape[-1]) @ joined).reshape(*x.shape[:-1], -1)
    ends = np.cumsum([w.shape[1] for w in matrices])
    return jnp.split(y, ends[:-1], axis=-1)


def widen(w: Array, x: Array) -> Array:
    """Columns of zeros change no result, and matrix units run far better at 1408 than at 1365."""
    extra = -w.shape[1] % 64 if x.dtype == jnp.bfloat16 else 0
    return jnp.pad(w, [(0, 0), (0, extra)])


def product_dtype(config: Config) -> str:
    """TPUs, and NVIDIA's GPUs from Ampere on, multiply far faster in bfloat16."""
    device = jax.devices()[0]
    ampere = "cuda" in device.client.platform_version and float(device.compute_capability) >= 8
    native = "bfloat16" if ampere or device.platform == "tpu" else "float32"
    return native if config.dtype == "auto" else config.dtype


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
        B, N, D = x.shape
        qkv = project(x, self.query[...], self.key[...], self.value[...])
        q, k, v = (y.reshape(B, N, -1, self.width).swapaxes(1, 2) for y in qkv)  # (B, H, N, D/H)
        y, weights = self.attend(self.query_norm(q), self.key_norm(k), v, context)
        [y] = project(y.swapaxes(1, 2).reshape(B, N, D), self.out[...])
        return y, weights

    def attend(self, q: Array, k: Array, v: Array, context: Context) -> tuple[Array, Array]:
        """softmax(q k / sqrt(D/H)) v. Also the weights, which cost nothing unless someone looks."""
        q = (context.rotate(q) / self.width**0.5).astype(v.dtype)
        k = context.rotate(k).astype(v.dtype)
        logits = jnp.matmul(q, k.mT, preferred_element_type="float32")
        weights = jax.nn.softmax(logits, where=context.mask)  # (B, H, N, N)
        return weights.astype(v.dtype) @ v, weights.mean(axis=0)


class SwiGLU(nnx.Module):
    """(silu(x Wgate) * (x Wup)) Wdown, on each token by itself."""

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        D = config.hidden_size
        inner = int(config.mlp_ratio * D)
        self.gate = matrix(rngs, D, inner)
        self.up = matrix(rngs, D, inner)
        self.down = matrix(rngs, inner, D)

    def __call__(self, x: Array) -> Array:
        gate, up = project(x, widen(self.gate[...], x), widen(self.up[...], x))
        return project(jax.nn.silu(gate) * up, widen(self.down[...].T, x).T)[0]


class Layer(nnx.Module):
    """The two residual branches. The state u is float32; the branches may be bfloat16."""

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        norm = Derf if config.norm == "derf" else nnx.RMSNorm  # The paper's ablation
        self.dtype = product_dtype(config)
        self.attention = Attention(config, rngs)
        self.attention_norm = norm(config.hidden_size, rngs=rngs)
        self.mlp = SwiGLU(config, rngs)
        self.mlp_norm = norm(config.hidden_size, rngs=rngs)

    def __call__(self, u: Array, context: Context) -> tuple[Array, Array]:
        y, weights = self.attention(self.attention_norm(u).astype(self.dtype), context)
        u = u + y
        u = u + self.mlp(self.mlp_norm(u).astype(self.dtype))
        return u, weights


# ============================== The loop, ACT and the deep start ===============================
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
# Try it: python utm.py --preset mini --router_init_bias 3 --seed 123
# The mean halt stays near 1, and nothing is solved. Some seeds escape, and from a bias of 1 most.

EPSILON = 0.05


class Thought(NamedTuple):
    """What one loop hands to the next, and the last one to the caller."""

    h: Array  # (B, N, D) each token's state
    running: Array  # (B, N) whether it has yet to halt
    mass: Array  # (B, N) the sum of its weights so far
    steps: Array  # (B, N) the loops it has run
    remainder: Array  # (B, N) its weight at the loop where it halted
    logits: Array  # (B, L, V) the blend so far


def halt(old: Thought, u: Array, p: Array, logits: Array, last: Any) -> tuple[Thought, Array]:
    """One step of ACT, given the block's output u. Also returns this loop's weights w."""
    wants_more = old.running & (old.mass + p < 1 - EPSILON)
    running = wants_more & jnp.logical_not(last)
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
    """Embed the puzzle, then apply one block again and again."""

    def __init__(self, config: Config, task: Task, rngs: nnx.Rngs) -> None:
        D = config.hidden_size
        self.config = config
        self.task = task
        self.embedding = Embedding(config, task, rngs)
        self.step_embedding = normal(rngs, config.max_ponder_steps, D, std=D**-0.5)
        self.layers = nnx.List([Layer(config, rngs) for _ in range(config.layers)])
        deep_start = nnx.initializers.constant(config.router_init_bias)
        self.router = nnx.Linear(D, 1, bias_init=deep_start, rngs=rngs)
        self.head = nnx.Linear(D, task.vocab, rngs=rngs)

    def start(self, questions: Array) -> tuple[Thought, Context]:
        """Before the first loop, every token is running and has no weight."""
        x = self.embedding(questions)
        width = self.config.hidden_size // self.config.num_heads
        zeros = jnp.zeros(x.shape[:2])  # (B, N)
        logits = jnp.zeros((*questions.shape, self.task.vocab))
        thought = Thought(x, zeros == 0, zeros, zeros, zeros, logits)
        return thought, Context(x, self.config.memory_tokens, width)

    def loop_input(self, h: Array, t: Any, context: Context) -> Array:
        """The step embedding lets the same weights act differently at each loop. It wraps."""
        return h + self.step_embedding[t % self.config.max_ponder_steps]

    def think(self, old: Thought, context: Context, t: Any, loops: int) -> tuple[Thought, Arrays]:
        """Loop number t: the block, then the router and the head, then ACT."""
        u = self.loop_input(old.h, t, context)
        for layer in self.layers:
            u, attention = layer(u, context)

        p = jax.nn.sigmoid(self.router(u)[..., 0])  # (B, N)
        if self.config.disable_act:
            p = jnp.zeros_like(p)  # No token halts, so the last loop takes all the weight.
        logits = self.head(u)[:, self.config.memory_tokens :]  # (B, L, V)

        new, w = halt(old, u, p, logits, last=t == loops - 1)
        return new, {"p": p, "w": w, "logits": logits, "attention": attention}

    def ponder(self, questions: Array, loops: int, trace: bool = False) -> tuple[Thought, Arrays]:
        """The loop. Also returns each loop's p and w, and with `trace` its logits and attention."""
        thought, context = self.start(questions)
        reports = []
        for t in range(loops):
            thought, report = self.think(thought, context, t, loops)
            reports.append(report)
        names = list(report) if trace else ["p", "w"]
        return thought, {name: jnp.stack([report[name] for report in reports]) for name in names}

    def settle(self, questions: Array, loops: int) -> Thought:
        """A test needs no gradient, so it can be a `while` loop, which ends at the last halt."""
        first, context = self.start(questions)

        def think(carry: tuple[Thought, int]) -> tuple[Thought, int]:
            thought, t = carry
            thought, _ = self.think(thought, context, t, loops)
            return thought, t + 1

        return jax.lax.while_loop(lambda carry: carry[0].running.any(), think, (first, 0))[0]

    def __call__(self, questions: Array, loops: int = 0) -> tuple[Thought, Arrays]:
        """The answers that `eval` scores, and a trace of every loop."""
        loops = loops or self.config.test_loops or self.config.max_ponder_steps
        return self.ponder(questions, loops, trace=True)


# ============================== The loss and the ponder gradient ===============================
#     loss = cross-entropy + lambda * mean(steps + remainder)
#
# The paper's section 5. The obvious cost of pondering is mean(steps). But a count has no gradient,
# so with that cost lambda does nothing. The fix is to add the remainder: it is 1 minus the earlier
# p's, and lowering it raises them, which is how the cost reaches the router. Lambda warms up, or
# the router would learn to halt before the later loops had learned anything worth waiting for.
#
# Try it: python utm.py --preset mini --ponder_lambda 0.005 --lambda_warmup_steps 3000
# Over five seeds, it solves nearly as many puzzles in a fifth fewer loops.


def score(thought: Thought, puzzles: Array, axis: int | None = None) -> Arrays:
    """Means over the batch, or with axis 1, over each puzzle. Padding counts in none."""
    answers = puzzles[:, 1].astype(int)
    cells = answers != PAD  # (B, L)
    T = thought.steps.shape[1] - answers.shape[1]
    tokens = jnp.pad(puzzles[:, 0] != PAD, [(0, 0), (T, 0)], constant_values=True)  # (B, N)
    right = thought.logits.argmax(axis=-1) == answers
    loss = optax.softmax_cross_entropy_with_integer_labels(thought.logits, answers)
    return {
        "exact_match": right.all(axis=1, keepdims=True, where=cells).mean(axis),  # Whole puzzles
        "cell_accuracy": right.mean(axis, where=cells),  # With the clues, and so far higher
        "loss": loss.mean(axis, where=cells),
        "ponder_cost": (thought.steps + thought.remainder).mean(axis, where=tokens),
        "mean_halt": thought.steps.mean(axis, where=tokens),
        "mean_loops": thought.steps.max(axis=1, keepdims=True).mean(axis),  # The slowest token's
    }


def loss_fn(model: Model, puzzles: Array, step: Array) -> tuple[Array, tuple[Arrays, Thought]]:
    """The loss of a batch, with its metrics and the model's last Thought."""
    config = model.config
    thought, by_loop = model.ponder(puzzles[:, 0], config.max_ponder_steps)
    metrics = score(thought, puzzles)
    warmth = jnp.minimum(1, step / config.lambda_warmup_steps) if config.lambda_warmup_steps else 1
    loss = metrics["loss"] + warmth * config.ponder_lambda * metrics["ponder_cost"]

    metrics["p"] = by_loop["p"].mean(axis=(1, 2))  # (K,)
    metrics["w"] = by_loop["w"].mean(axis=(1, 2))
    return loss, (metrics, thought)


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

EMA_WARMUP = 40


def make_optimizer(config: Config, steps: int) -> optax.GradientTransformation:
    """The rate rises linearly from 0, then falls along a cosine to 1e-5 at the last step."""
    warmup = min(config.warmup_steps, steps - 1)
    rate = optax.warmup_cosine_decay_schedule(0.0, config.lr, warmup, steps, min(1e-5, config.lr))
    decay = config.weight_decay if config.optimizer == "adamw" else 0.01
    adamw = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, weight_decay=decay))
    if config.optimizer == "adamw":
        return adamw

    def group(path: tuple, array: Array) -> str:  # Tables, read-outs and vectors stay on AdamW.
        return "muon" if path[0].name == "layers" and array.ndim == 2 else "adamw"

    muon = optax.contrib.muon(rate, weight_decay=config.weight_decay, consistent_rms=0.2)
    return optax.partition({"muon": muon, "adamw": adamw}, partial(jax.tree.map_with_path, group))


class TrainState(flax.struct.PyTreeNode):
    """All that one step hands to the next, and so all that a checkpoint holds."""

    step: Array
    model: Model
    ema: Model
    optimizer: optax.OptState
    rule: optax.GradientTransformation = flax.struct.field(pytree_node=False)

    def update(self, grads: Model, metrics: Arrays) -> tuple[Self, Arrays]:
        """The next weights and their EMA. The paper watches the router by its gradient's norm."""
        updates, moments = self.rule.update(grads, self.optimizer, self.model)
        model = optax.apply_updates(self.model, updates)
        step = self.step + 1
        decay = jnp.minimum(model.config.ema_decay, step / (step + EMA_WARMUP))
        ema = optax.incremental_update(model, self.ema, step_size=1 - decay)
        trees = {"grad_norm": grads, "router_grad_norm": grads.router, "weight_norm": model}
        metrics = metrics | {name: optax.tree.norm(tree) for name, tree in trees.items()}
        return self.replace(step=step, model=model, ema=ema, optimizer=moments), metrics


def count_steps(config: Config, data: Data) -> int:
    steps = config.steps or config.epochs * (len(data.train) // config.batch_size)
    require(steps, f"{len(data.train)} rows are fewer than --batch_size, so give --steps")
    return steps


def initial_state(config: Config, data: Data) -> TrainState:
    model = Model(config, data.task, nnx.Rngs(config.seed))
    rule = make_optimizer(config, count_steps(config, data))
    return TrainState(jnp.int32(0), model, model, rule.init(model), rule)


# ====================================== The sharded step =======================================
# Every device holds the weights and takes a share of the batch. The backward pass needs all that
# the K loops computed, so a device works through its share in slices that fit its memory. The mean
# of the slices' gradients is the batch's, so neither devices nor slices change the result.


def start() -> None:
    """On a CPU, two devices with slices of their own keep the cores busier than one does."""
    with contextlib.suppress(RuntimeError):  # JAX may have started already.
        if jax.config.values["jax_num_cpu_devices"] < 0:
            jax.config.update("jax_num_cpu_devices", 2)
    with explained("JAX cannot start its devices. For the CPU, set JAX_PLATFORMS=cpu"):
        jax.devices()
    jax.clear_caches()  # In a notebook, a function may have been edited since it was compiled.


def sharding(config: Config, *axes: str) -> jax.NamedSharding:
    """Each device gets a copy of an array, or with "data", a share of its first axis."""
    devices = jax.devices()[: np.gcd(config.batch_size, jax.device_count())]
    return jax.NamedSharding(jax.sharding.Mesh(devices, ("data",)), jax.P(*axes))


def slice_size(config: Config, B: int, L: int) -> int:
    """The most of B puzzles that fit half of a device's memory, or a CPU's cache, and divide B."""
    N = config.memory_tokens + L
    stored = N * (24 * config.hidden_size + 4 * config.num_heads * N)  # Roughly, for each layer
    stored *= config.max_ponder_steps * config.layers * jnp.dtype(product_dtype(config)).itemsize
    memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 16e9)
    cache = max(26e6, 2 * stored)  # Even where they overflow it, two puzzles are faster than one.
    room = cache if jax.default_backend() == "cpu" else memory / 2
    return max(size for size in range(1, B + 1) if B % size == 0 and size <= max(1, room / stored))


def device_step(state: TrainState, puzzles: Array) -> tuple[TrainState, Arrays]:
    """On one device: the mean gradient of its slices, then of all the devices, then the update."""
    B, _, L = puzzles.shape
    slices = puzzles.reshape(-1, slice_size(state.model.config, B, L), 2, L)

    def add_slice(mean: Model, puzzles: Array) -> tuple[Model, Arrays]:
        grads, (metrics, _) = jax.grad(loss_fn, has_aux=True)(state.model, puzzles, state.step)
        return optax.tree.add_scale(mean, 1 / len(slices), grads), metrics

    grads, by_slice = jax.lax.scan(add_slice, optax.tree.zeros_like(state.model), slices)
    metrics = {name: values.mean(axis=0) for name, values in by_slice.items()}
    return state.update(jax.lax.pmean(grads, "data"), jax.lax.pmean(metrics, "data"))


def train_step(state: TrainState, puzzles: Array) -> tuple[TrainState, Arrays]:
    mesh = sharding(state.model.config).mesh
    inputs = (jax.P(), jax.P("data"))  # Only the puzzles are shared out.
    on_devices = jax.shard_map(mesh=mesh, in_specs=inputs, out_specs=jax.P(), check_vma=False)
    return on_devices(device_step)(state, puzzles)


def compiled(config: Config, function: Callable, *args: Any, **options: Any) -> Callable:
    """One XLA program. Unless told, a TPU would multiply float32 in bfloat16, and a GPU in TF32."""
    usual = jax.config.values["jax_default_matmul_precision"]
    if jax.default_backend() == "cpu":
        options["compiler_options"] = {"xla_cpu_prefer_vector_width": 512}  # If it has AVX-512
    with jax.default_matmul_precision("highest" if config.dtype == "float32" else usual):
        return jax.jit(function, out_shardings=sharding(config), **options).lower(*args).compile()


# ========================================= Evaluation ==========================================
# With --test_loops above K, the model may think for longer than it ever did in training.
#
# Try it: python utm.py --preset mini --test_loops 15
# The weights trained on 10 loops are tested again, and solve more puzzles.


def test_step(model: Model, puzzles: Array) -> Arrays:
    loops = model.config.test_loops or model.config.max_ponder_steps
    thought = model.settle(puzzles[:, 0], loops)
    return score(thought, puzzles, axis=1) | {"guess": thought.logits.argmax(axis=-1)}


def predict(model: Model, puzzles: np.ndarray) -> tuple[Record, float]:
    """Each puzzle's scores, in order, and the seconds taken once compiled."""
    config = model.config
    B = min(config.batch_size, len(puzzles))
    B += -B % sharding(config).num_devices
    shape = ((len(puzzles) + B - 1) // B, B, *puzzles.shape[1:])
    padded = np.resize(puzzles, shape)  # The last batch is filled up with copies, dropped below.
    step = compiled(config, test_step, model, jax.device_put(padded[0], sharding(config, "data")))
    started = time.perf_counter()
    parts = [jax.device_get(step(model, x)) for x in tqdm(padded, disable=None, leave=False)]
    scores = jax.tree.map(lambda *arrays: np.concatenate(arrays)[: len(puzzles)], *parts)
    return scores, time.perf_counter() - started


def test_rows(config: Config, data: Data, count: int) -> np.ndarray:
    """All the test rows, or `count` of them: the same every time, and fair to a sorted file."""
    rows = np.arange(len(data.test))
    order = rows if config.first_rows else np.random.RandomState(0).permutation(rows)
    return np.sort(order[: count or None])


def tally(scores: Record, seconds: float) -> Record:
    result = {name: float(x.mean(dtype=float)) for name, x in scores.items() if name != "guess"}
    result["max_loops"] = int(scores["mean_loops"].max())
    return result | {"puzzles": len(scores["guess"]), "eval_seconds": seconds}


def evaluate(model: Model, data: Data, count: int = 0) -> Record:
    return tally(*predict(model, data.test[test_rows(model.config, data, count)]))


@jax.jit
def attention_shares(model: Model, questions: Array) -> Arrays:
    """The paper's diagnostic: how much of each head's attention goes to memory, and to cells."""
    T = model.config.memory_tokens
    parts = [("memory", slice(T)), ("cell", slice(T, None))] if T else []
    _, trace = model.ponder(questions, model.config.max_ponder_steps, trace=True)
    weights = trace["attention"].mean(axis=0)  # (H, N, N)
    return {f"{a}_to_{b}": weights[:, i, j].sum(2).mean(1) for a, i in parts for b, j in parts}


# ==================================== Puzzles for `mini` =======================================
# The method ends here. This section makes 6 x 6 puzzles that take several rounds of deduction.
# What is `known` is a bool for each digit of each cell: (band, row, stack, column, digit, puzzle).

GRID = (3, 2, 2, 3, 6)
GROUPS = [(2, 3), (0, 1), (1, 3), (4,)]  # A digit's places in a row, column, box; a cell's digits
DIGITS = FIRST_DIGIT + np.arange(6, dtype=np.uint8)
ROUNDS = 6


def possible(known: np.ndarray) -> np.ndarray:
    """Each group holds exactly one truth, so knowing that one rules out the others."""
    in_row, in_column, in_box, in_cell = (known.any(axes, keepdims=True) for axes in GROUPS)
    return np.logical_not(in_row | in_column | in_box | in_cell)


def deduce(known: np.ndarray) -> np.ndarray:
    """One round: wherever a group has a single possibility left, it is true."""
    left = possible(known)
    for axes in GROUPS:
        known = known | left & (left.sum(axes, np.uint8, keepdims=True) == 1)
    return known


def generate_sudoku(tries: int = 32_000, held_out: int = 1024) -> Data:
    random = np.random.default_rng(0)
    truth = np.zeros((*GRID, tries), bool)
    for place in np.ndindex(GRID[:4]):  # Fill all the grids at once, cell by cell, at random.
        luck = possible(truth)[place] * random.random((6, tries))
        truth[place] |= (luck > 0) & (luck == luck.max(axis=0))
        truth = deduce(truth)
    valid = np.all([(truth.sum(axes) == 1).reshape(-1, tries) for axes in GROUPS], axis=(0, 1))
    distinct = np.unique(truth.argmax(axis=4).reshape(36, -1).T[valid], axis=0)
    answers = FIRST_DIGIT + random.permutation(distinct).astype(np.uint8)  # (puzzles, 36)

    questions = answers
    for cell in random.random(answers.T.shape).argsort(axis=0):  # Drop each clue that can go.
        fewer = np.where(np.arange(36) == cell[:, None], BLANK, questions)
        known = (fewer.T.copy()[:, None] == DIGITS[:, None]).reshape(*GRID, -1)
        for _ in range(ROUNDS):
            known = deduce(known)
        is_solved = known.any(axis=4).all(axis=(0, 1, 2, 3))
        questions = np.where(is_solved[:, None], fewer, questions)
    puzzles = np.stack([questions, answers], axis=1)
    return Data(Task(FIRST_DIGIT + 6, "123456"), puzzles[:-held_out], puzzles[-held_out:])


# ======================================== The run folder ========================================
# It holds config.json, metrics.jsonl, checkpoints/ and, at the end, result.json. The process can
# be killed at any moment and started again: only a line of the metrics can be left half written.


def named(tree: Any) -> Arrays:
    """Each array by its path, such as "ema.router.bias": the names in a checkpoint."""
    name = partial(jax.tree_util.keystr, simple=True, separator=".")
    return {name(path).removesuffix(".value"): x for path, x in jax.tree.leaves_with_path(tree)}


class Run:
    def __init__(self, folder: str | os.PathLike) -> None:
        path = epath.Path(folder)  # As pathlib's, but it can read from a bucket too
        self.folder = path if "://" in str(folder) else path.expanduser().resolve()

    def read(self, name: str) -> Record:
        path = self.folder / name
        with explained(f"{path} cannot be read"):
            return dict(json.loads(path.read_bytes())) if path.exists() else {}

    def history(self) -> list[Record]:
        """The lines of metrics.jsonl, but for a last one that was left half written."""
        path = self.folder / "metrics.jsonl"
        lines = path.read_bytes().splitlines() if path.exists() else []
        with explained(f"{path} cannot be read"):
            return [json.loads(line) for line in lines if line.count(b"{") == line.count(b"}") > 0]

    def write(self, name: str, *records: Record) -> None:
        self.store(name, "".join(json.dumps(record) + "\n" for record in records).encode())

    def store(self, name: str, content: bytes) -> None:
        """Write a draft, which takes the file's place in one move."""
        with explained(f"{self.folder / name} cannot be saved; what was saved before is kept"):
            (self.folder / "draft.tmp").write_bytes(content)
            (self.folder / "draft.tmp").replace(self.folder / name)

    def log(self, record: Record) -> None:
        with open(self.folder / "metrics.jsonl", "a") as file:
            file.write(json.dumps(record) + "\n")

    def record(self) -> Record:
        saved = self.read("config.json")
        require(saved.get("format") in (1, 2, FORMAT), f"{self.folder} holds no run that we know")
        return saved if saved["format"] == FORMAT else extras("an earlier format").upgrade(saved)

    def checkpoints(self) -> dict[int, epath.Path]:
        folder = self.folder / "checkpoints"
        paths = folder.iterdir() if folder.exists() else []
        return {int(path.stem): path for path in paths if re.fullmatch(r"\d+(.npz)?", path.name)}

    def is_taken(self) -> bool:
        """Whether there is anything here to lose. Another program's folder is refused."""
        has_files = (self.read("config.json") or self.history()) and self.record()
        return bool(self.checkpoints() or (has_files and self.read("result.json")))

    def save(self, state: TrainState, seconds: float) -> None:
        """One .npz file, which has a checksum for each array. The last two are kept."""
        file = io.BytesIO()
        np.savez(file, seconds=seconds, **jax.device_get(named(state)))
        self.store(f"checkpoints/{int(state.step)}.npz", file.getvalue())
        for _, path in sorted(self.checkpoints().items())[:-2]:
            path.rmtree() if path.is_dir() else path.unlink()

    def restore(self, config: Config, like: Value) -> tuple[Value, float]:
        """The latest of the arrays that `like` names, on the devices, and the seconds trained."""
        require(self.checkpoints(), f"{self.folder} has no checkpoint")
        _, path = max(self.checkpoints().items())
        content = path.read_bytes() if path.suffix else extras("an earlier format").as_npz(path)
        with explained(f"{path} is damaged: move it away to go back to the one before"):
            saved = dict(np.load(io.BytesIO(content)))
        for name, array in named(like).items():
            fits = name in saved and saved[name].shape == array.shape
            require(fits, f"{self.folder} holds another model: its weights differ at {name}")
        arrays = jax.device_put([saved[name] for name in named(like)], sharding(config))
        return jax.tree.unflatten(jax.tree.structure(like), arrays), float(saved["seconds"])

    def resume(self, state: TrainState) -> tuple[TrainState, float]:
        """The latest checkpoint, or else this state. Metrics from after it are dropped."""
        step = max(self.checkpoints(), default=0)
        resumed = self.restore(state.model.config, state) if step else (state, 0.0)
        self.write("metrics.jsonl", *(old for old in self.history() if old["step"] <= step))
        return resumed

    def load(self, **changes: Any) -> Model:
        """The averaged weights, on the devices here, with any test-time settings changed."""
        config = Config(**self.record()["config"] | changes)
        recipe(config).start()
        task = recipe(config).Task(**self.record()["task"])
        shapes = jax.eval_shape(lambda: recipe(config).Model(config, task, nnx.Rngs(0)))
        return self.restore(config, {"ema": shapes})[0]["ema"]

    def lock(self) -> contextlib.AbstractContextManager:
        """Keep other trainers out of the folder, until this one ends or is killed."""
        (self.folder / "checkpoints").mkdir(parents=True, exist_ok=True)
        with explained(f"another command is training in {self.folder}, or it cannot be locked"):
            return filelock.FileLock(self.folder / "trainer.lock").acquire(blocking=False)

    @contextlib.contextmanager
    def stop_requests(self) -> Iterator[Callable[[], bool]]:
        """Ctrl-C, a kill or a lost terminal is only noted, so that the run can save first."""
        caught: list[int] = []
        with contextlib.ExitStack() as undo:
            for kind in (x for x in signal.Signals if x.name in ("SIGINT", "SIGTERM", "SIGHUP")):
                if current_thread() is main_thread() and signal.getsignal(kind) != signal.SIG_IGN:
                    before = signal.signal(kind, lambda number, _: caught.append(number))
                    undo.callback(signal.signal, kind, before)
            yield lambda: bool(caught)


# ==================================== An edit takes effect =====================================
# Weights belong to the settings, the data and the code that made them. If one of those has changed,
# the command gets a new folder. Code is known by the program that JAX traces from it, so any edit
# to the arithmetic shows, in a notebook too, and a comment or another device does not. Programs can
# be compared only under the same versions.


def program(config: Config, task: Task) -> int:
    """A checksum of the code that makes a state and updates it, whatever the seed and devices."""
    parts = recipe(config)
    config = dataclasses.replace(config, seed=0, batch_size=1, steps=9999, dtype="bfloat16")
    puzzles = np.ones((1, 2, len(task.alphabet) ** 2), np.uint8)
    data = Data(task, puzzles, puzzles)
    step = jax.jit(lambda: parts.train_step(parts.initial_state(config, data), jnp.array(puzzles)))
    with jax.default_prng_impl("threefry2x32"):
        return zlib.crc32(step.trace().lower(lowering_platforms=("cpu",)).as_text().encode())


def checksum(data: Data) -> str:
    crc = zlib.crc32(data.test.data, zlib.crc32(data.train.data))
    return f"of {len(data.train)} + {len(data.test)} rows, CRC {crc:x}"


def describe(config: Config, data: Data) -> Record:
    """A run's config.json. Its first batch and its last stand for the order of them all."""
    draw = partial(recipe(config).batches, dataclasses.replace(config, seed=0), data)
    order = zlib.crc32(np.array([next(draw(0)), next(draw(count_steps(config, data)))]).data)
    preset = vars(type(config)(preset=config.preset))
    flags = [f"{k}-{x}" for k, x in vars(config).items() if x != preset[k] and k not in config.FREE]
    record = {"format": FORMAT, "config": vars(config), "flags": flags}
    record |= {"task": vars(data.task), "data": checksum(data)}
    return record | {"code": {VERSIONS: [program(config, data.task), order]}}


def find_run(config: Config, ours: Record) -> tuple[Run, Record]:
    """The folder given or named from the flags, else NAME-edit1 and so on, and its config.json."""
    name = re.sub(r"[^\w.]+", "-", " ".join([config.preset, *ours["flags"]]))[:80]
    facts = json.dumps([config.PRESETS[config.preset], ours["flags"], ours["data"]])
    default = f"{os.getenv('UTM_RUNS', 'runs')}/{name}-{zlib.crc32(facts.encode()):08x}"
    run = home = recipe(config).Run(config.run_dir or default)
    edits = (recipe(config).Run(f"{home.folder}-edit{number}") for number in itertools.count(1))
    while run.is_taken():
        saved = run.record()
        changed = {name for name, _ in saved["config"].items() - ours["config"].items()}
        alike = changed <= config.FREE and saved["data"] == ours["data"]
        if alike and VERSIONS not in saved["code"]:
            unclear = f"other versions made {run.folder} and its edits: choose one with --run_dir"
            require(config.run_dir or not next(edits).is_taken(), unclear)
            say("Other versions began this run, so an edit since then would go unseen.")
        if alike and saved["code"].get(VERSIONS) in (ours["code"][VERSIONS], None):
            return run, ours | {"code": saved["code"] | ours["code"]}
        say(f"{run.folder} is kept as it is: it has other code, settings or data.")
        run = next(edits)
    return run, ours


# =========================================== Training ===========================================


def say(message: str) -> None:
    with contextlib.suppress(OSError):  # A terminal that has gone must not cost the run.
        if jax.process_index() == 0:
            tqdm.write(message)
            sys.stdout.flush()


def think_longer(run: Run, config: Config, data: Data) -> None:
    """How `mini` ends: the same test with half as many loops again, and a puzzle that it solves."""
    loops = config.max_ponder_steps * 3 // 2
    test = data.test[test_rows(config, data, config.test_puzzles)]
    scores, seconds = predict(run.load(test_loops=loops), test)
    say(f"With {loops} loops to think in: {SCORES.format_map(tally(scores, seconds))}")
    for row in np.flatnonzero(scores["exact_match"])[:1]:
        frames = np.where(test[row, 0] == BLANK, " %d ", "[%d]")
        cells = np.strings.mod(frames, scores["guess"][row] - BLANK).reshape(6, 6)
        say("\n".join(["One that it solved ([n] is a clue):", *map("".join, cells)]))


def make_record(state: TrainState, metrics: Arrays, data: Data, seconds: float) -> Record:
    """A line of metrics.jsonl: the last batch's figures, and now and then a test of the EMA."""
    config = state.model.config
    record = jax.device_get({"step": state.step} | metrics)
    finite = np.isfinite(record["loss"]) and np.isfinite(record["weight_norm"])
    require(finite, f"the loss is NaN by step {state.step}; earlier checkpoints are kept")
    if int(state.step) % config.eval_interval == 0 and config.eval_puzzles:
        scores = recipe(config).evaluate(state.ema, data, config.eval_puzzles)
        say(f"Step {state.step:,} at {seconds / 60:.1f} min: test {SCORES.format_map(scores)}")
        record |= {f"eval_{name}": x for name, x in scores.items() if name != "eval_seconds"}
        record |= attention_shares(state.ema, data.test[:8, 0])
    return jax.tree.map(lambda x: np.array(x).tolist(), record)


def fit(run: Run, config: Config, data: Data, on_record: Callable) -> Record:
    """Train from the latest checkpoint to the last step, and say how long it took."""
    started = time.perf_counter()
    parts = recipe(config)
    state, seconds = run.resume(compiled(config, lambda: parts.initial_state(config, data))())
    example = jax.device_put(next(parts.batches(config, data, 0)), sharding(config, "data"))
    step_fn = compiled(config, parts.train_step, state, example, donate_argnums=0)
    result = {"compile_seconds": time.perf_counter() - started}

    first = int(state.step)
    steps = count_steps(config, data)
    say(f"Model: {optax.tree.size(state.model):,} parameters, at step {first:,} of {steps:,}")
    bar = tqdm(range(first + 1, steps + 1), initial=first, total=steps, disable=None, leave=False)
    with run.stop_requests() as told_to_stop, bar:
        started = time.perf_counter() - seconds
        for step, puzzles in zip(bar, parts.batches(config, data, first)):
            state.step.block_until_ready()  # The host stays one batch ahead, and no more.
            stops = told_to_stop() and step < steps
            state, metrics = step_fn(state, puzzles)

            due = step % config.log_interval == 0 or step % config.eval_interval == 0
            logs = due or step in (1, steps)
            saves = step % config.checkpoint_interval == 0 or step == steps or stops
            if logs or saves:
                state.step.block_until_ready()
                seconds = time.perf_counter() - started
                record = make_record(state, metrics, data, seconds)
                started = time.perf_counter() - seconds  # The clock stands still for a test.
                bar.set_postfix_str(SCORES.format_map(record), refresh=False)
            if logs and jax.process_index() == 0:
                run.log(record)
                on_record(record)
            if saves:
                run.save(state, seconds)
            if stops:
                say(f"Saved step {step:,}. The same command resumes.")
                raise KeyboardInterrupt

    memory = jax.local_devices()[0].memory_stats() or {}  # A TPU keeps its scratch space apart.
    peak = memory.get("peak_bytes_in_use", 0) + memory.get("peak_bytes_reserved", 0)
    result |= {"train_seconds": seconds, "step_ms": 1000 * seconds / steps, "steps": steps}
    return result | {"parameters": optax.tree.size(state.model), "peak_bytes": peak or None}


def train(config: Config, on_record: Callable[[Record], object] = lambda record: None) -> Record:
    """Train or resume, then test, even if the run has finished. Returns result.json and the
    `run_dir`. `on_record` gets each new line of metrics.jsonl."""
    recipe(config).start()
    on_cpu = jax.default_backend() == "cpu"
    device = f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    divides = on_cpu or config.batch_size % jax.device_count() == 0
    require(divides, f"--batch_size {config.batch_size} does not divide over {device}")
    say(f"Device: {device}{' (no TPU or GPU was found)' if on_cpu else ''}")
    config, data = recipe(config).prepare(config)
    run, record = find_run(config, describe(config, data))
    say(f"Data: {config.data}, {len(data.train):,} puzzles\nRun: {run.folder}")

    with run.lock():
        result = earlier = run.read("result.json")
        if earlier and not run.checkpoints():
            say(f"This run's checkpoints are gone. Its last result: {SCORES.format_map(result)}")
            return result | {"run_dir": str(run.folder)}
        run.write("config.json", record)
        if not earlier or max(run.checkpoints()) < count_steps(config, data):
            result = fit(run, config, data, on_record) | {"device": device}
        result = result | recipe(config).evaluate(run.load(), data, config.test_puzzles)
        if earlier and earlier | {"eval_seconds": result["eval_seconds"]} != result:
            run.write("earlier_result.json", earlier)
        run.write("result.json", result)
    say(f"\nOn {result['puzzles']:,} test puzzles: {SCORES.format_map(result)}")
    if (config.preset, config.data) == ("mini", "hard-mini"):
        think_longer(run, config, data)
    return result | {"run_dir": str(run.folder)}


# =============================== The command line and the extras ================================
# utm_extras/ is optional. It imports this file and replaces nothing in it. This file turns to it
# only for a command, a flag, a preset or data that it lacks.


def parse(parser: argparse.ArgumentParser, words: list[str], kind: type, names: Container) -> tuple:
    """The flags on a command line, among the named fields of a Config, and the other words."""
    for field in (field for field in dataclasses.fields(kind) if field.name in names):
        doc = f"{field.metadata['doc']} ({field.metadata['choices'] or field.default})"
        options: Record = {"type": type(field.default), "metavar": "X"}
        if isinstance(field.default, bool):
            options = {"action": argparse.BooleanOptionalAction}
        parser.add_argument(f"--{field.name}", default=argparse.SUPPRESS, help=doc, **options)
    flags, unknown = parser.parse_known_args(words)
    return vars(flags), unknown


def eval_command(run_dir: str, other: Data | None = None, **changes: Any) -> Record:
    """Print a run's scores. They are its own only if the code is still that which trained it."""
    run = Run(run_dir)
    model = run.load(**changes)
    data = other or load_data(model.config)
    unchanged = other or checksum(data) == run.record()["data"]
    require(unchanged, f"{model.config.data} has changed since training: name it with --data")
    result = {"run_dir": str(run.folder), "step": max(run.checkpoints())}
    result |= recipe(model.config).evaluate(model, data, model.config.test_puzzles)
    then = run.record()["code"].get(VERSIONS)
    if not then or then[0] != program(Config(**run.record()["config"]), model.task):
        result["code"] = "EDITED since training" if then else "of other versions, perhaps edited"
        result["own_exact_match"] = run.read("result.json").get("exact_match")
    say(json.dumps(result, indent=2))
    return result


def run_command(words: list[str]) -> Record:
    """Run a command line. Whatever is not a bug ends in one line."""
    is_alone = not find_spec("utm_extras")
    parser = argparse.ArgumentParser(add_help=is_alone, allow_abbrev=False, exit_on_error=False)
    is_eval = words[:1] == ["eval"]
    names = [*Config.TESTING, "batch_size", "dtype"] if is_eval else vars(Config)
    if is_eval:
        parser.add_argument("run_dir", nargs="?", default=".")
    try:
        flags, unknown = parse(parser, words[is_eval:], Config, names)
        reopens = not is_eval and "run_dir" in flags and Run(flags["run_dir"]).read("config.json")
        if unknown or (reopens and not is_alone):  # With the extras, a folder brings its settings.
            return extras(" ".join(unknown)).dispatch(words)
        return eval_command(**flags) if is_eval else train(Config(**flags))
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except (Refusal, argparse.ArgumentError, OSError, jax.errors.JaxRuntimeError) as error:
        advice = ": lower --batch_size" if "RESOURCE_EXHAUSTED" in str(error) else ""
        raise SystemExit(f"utm: {' '.join(str(error).split())[:1000]}{advice}") from None


def recipe(config: Config) -> Any:
    """Where `train` finds its parts: here, or for the extras' Config, in utm_extras/recipe.py."""
    parts = globals() | {"prepare": lambda config: (config, load_data(config))}
    return getattr(config, "recipe", argparse.Namespace(**parts))


def extras(wanted: str) -> Any:
    advice = "is not in utm.py alone: see --help, or for the extras, `pip install .` in a clone"
    require(find_spec("utm_extras"), f"{wanted} {advice}")
    return import_module("utm_extras")


def new_config(kind: type[Config], /, **flags: Any) -> Config:
    """Config(...) is the extras' subclass, if it has to be."""
    choices = {field.name: field.metadata["choices"] for field in dataclasses.fields(kind)}
    for name, value in flags.items():
        if name not in choices or (choices[name] and value not in choices[name]):
            return object.__new__(extras(f"--{name} {value}").Config)
    in_bucket = "://" in str(flags.get("run_dir") or os.getenv("UTM_RUNS"))
    is_ours = flags.get("data") in (None, Config.data, "hard-mini") or not find_spec("utm_extras")
    return object.__new__(kind if is_ours and not in_bucket else extras("a bucket").Config)


def __getattr__(name: str) -> Any:
    if name in ("solve", "draw", "report", "main"):
        return getattr(extras(name), name)
    raise AttributeError(f"module 'utm' has no attribute {name!r}")


Config.__new__ = new_config  # type: ignore

if __name__ == "__main__":  # The extras must build on this script or cell, edits and all.
    sys.modules["utm"] = sys.modules[__name__]
    for stale in [name for name in sys.modules if name.startswith("utm_extras")]:
        del sys.modules[stale]
    in_cell = "__file__" not in globals()
    result = run_command(shlex.split(NOTEBOOK_ARGS) if in_cell else sys.argv[1:])
    if in_cell:  # The next cell finds `result` and `model`.
        model = Run(result["run_dir"]).load()
