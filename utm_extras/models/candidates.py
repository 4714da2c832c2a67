"""Candidate tokens: one for each digit of each cell, 729 in all, under the same block and loop.

All digits share every weight, so what the model learns about one it knows about all, and a narrow
state is enough. A candidate has four houses: the other digits of its cell, and the same digit in
its row, its column and its box. The model is told those houses, but not what they are for. No
weight depends on the grid's size. Nandwani et al. (arXiv 2202.03229) and SE-RRM (arXiv 2603.02193)
also have a token for each cell and digit.

With --triads it also reads the three cells that its box shares with its row, and with its column.
Those show directly when a box needs its digit in this very row.

To the loop, a cell's state is its nine candidates' states side by side: (B, L, 9 D).
"""

import math

import jax.numpy as jnp
from flax import nnx
from jax import Array

import utm
from utm import BLANK, FIRST_DIGIT, Context
from utm_extras.data.task import Task
from utm_extras.models import blocks, carried, houses
from utm_extras.settings import Settings

CELL = (4,)  # The digit's axis follows the grid's four.
HOUSES = [CELL, houses.ROW, houses.COLUMN, houses.BOX]
TRIADS = [(3,), (1,)]  # The axis that a box shares with a row, and with a column
MAX_EXPONENT = 8  # So that a sum less one of its terms keeps its precision
FLOOR = 1e-3
NEVER = -30.0  # The logit of padding and of a blank


class Embedding(nnx.Module):
    """A candidate is open, or is its cell's clue, or is ruled out by that clue."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.kind = utm.normal(rngs, 3, width, std=1)

    def __call__(self, questions: Array) -> Array:
        cells = questions[..., None, None]
        digits = math.isqrt(questions.shape[1])
        is_clue = cells == FIRST_DIGIT + jnp.arange(digits)[:, None]  # (B, L, digits, 1)
        is_open, clue, ruled_out = self.kind[...]
        x = jnp.where(cells == BLANK, is_open, jnp.where(is_clue, clue, ruled_out))
        return x.reshape(*questions.shape, -1)


class HousePooling(nnx.Module):
    """Attention without queries or keys. Feature by feature, a candidate reads a soft maximum of
    the others in each of its houses, log(mean(exp(value))). Each house gets D / 4 features."""

    def __init__(self, config: Settings, rngs: nnx.Rngs) -> None:
        D = config.hidden_size
        self.groups = tuple(HOUSES + TRIADS if config.triads else HOUSES)
        width = len(self.groups) * D // 4
        self.value = utm.matrix(rngs, D, width)
        self.out = utm.matrix(rngs, width, D)

    def __call__(self, x: Array, context: Context) -> tuple[Array, Array]:
        B, L, digits, _ = x.shape
        [v] = utm.project(x, self.value[...])
        v = jnp.exp(jnp.minimum(v.astype(jnp.float32), MAX_EXPONENT))
        grid = v.reshape(B, *houses.grid_shape(digits), digits, -1)

        pooled = []
        for axes, part in zip(self.groups, jnp.split(grid, len(self.groups), axis=-1)):
            total = part.sum([1 + axis for axis in axes], keepdims=True)
            members = part.size // total.size
            others = jnp.maximum(total - part, 0) / (members - 1)
            pooled.append(jnp.log(others + FLOOR))

        y = jnp.concatenate(pooled, axis=-1).reshape(v.shape)
        [y] = utm.project(y.astype(x.dtype), self.out[...])
        return y, jnp.zeros((0, L, L))  # There are no attention weights to show.


class Layer(blocks.PostNormLayer):
    def __call__(self, u: Array, context: Context) -> tuple[Array, Array]:
        B, L, _ = u.shape
        y, weights = super().__call__(u.reshape(B, L, math.isqrt(L), -1), context)
        return y.reshape(u.shape), weights


class Head(nnx.Module):
    """Each candidate gives its own digit's logit."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.kernel = utm.normal(rngs, width, std=width**-0.5)

    def __call__(self, u: Array) -> Array:
        B, L, _ = u.shape
        logits = u.reshape(B, L, math.isqrt(L), -1) @ self.kernel[...]
        return jnp.pad(logits, [(0, 0), (0, 0), (FIRST_DIGIT, 0)], constant_values=NEVER)


class Hint(nnx.Module):
    """Each candidate gets its own digit's part of the hint."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.kernel = utm.normal(rngs, width, std=0.5)

    def __call__(self, hint: Array) -> Array:
        B, L, _ = hint.shape
        return (hint[..., None] * self.kernel[...]).reshape(B, L, -1)


class Router(nnx.Linear):
    """It reads a whole cell, so it fits one size of grid. Without ACT nothing reads its answer."""

    def __call__(self, u: Array, out_sharding: object = None) -> Array:
        return super().__call__(u) if u.shape[-1] == self.in_features else u[..., :1]


class Model(carried.Model):
    def __init__(self, config: Settings, task: Task, rngs: nnx.Rngs) -> None:
        super().__init__(config, task, rngs)
        digits = len(task.alphabet)
        D = config.hidden_size
        self.embedding = Embedding(D, rngs)  # type: ignore[assignment]
        deep_start = nnx.initializers.constant(config.router_init_bias)
        self.router = Router(digits * D, 1, bias_init=deep_start, rngs=rngs)
        self.head = Head(D, rngs)  # type: ignore[assignment]
        if config.hints:
            self.hint = Hint(D, rngs)  # type: ignore[assignment]

    def make_layer(self, rngs: nnx.Rngs) -> Layer:
        return Layer(self.config, rngs, HousePooling)
