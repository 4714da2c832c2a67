"""Other papers' blocks, as overrides of the one model."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

import utm
from utm import BLANK, PAD, Arrays, Context, Task, Thought, project, widen
from utm_extras.config import Config
from utm_extras.houses import HouseAttention


class ConvSwiGLU(utm.SwiGLU):
    """URM (Gao et al.): each hidden feature mixes with the previous token's."""

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.conv = utm.normal(rngs, 3, 1, self.up.shape[1], std=0.5)

    def hidden(self, x: Array) -> Array:
        a = super().hidden(x)
        previous = jnp.pad(a[:, :-1], [(0, 0), (1, 0), (0, 0)])
        w0, w1, bias = widen(self.conv[:, 0], x).astype(x.dtype)
        return jax.nn.silu(w0 * previous + w1 * a + bias)


class Relu(utm.SwiGLU):
    """The MLP of Dehghani et al., which has no gate."""

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        del self.gate

    def activate(self, up: Array) -> Array:
        return jax.nn.relu(up)

    def hidden(self, x: Array) -> Array:
        [up] = project(x, widen(self.up[...], x))
        return self.activate(up)


class LeakyRelu2(Relu):
    """The looped language model's MLP."""

    def activate(self, up: Array) -> Array:
        return jax.nn.leaky_relu(up, 0.5) ** 2


MLPS = {"swiglu": utm.SwiGLU, "convswiglu": ConvSwiGLU, "relu": Relu, "leaky_relu2": LeakyRelu2}


class BlindMemoryAttention(utm.Attention):
    """A control: memory keeps its content, but RoPE acts only between one cell and another."""

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.memory_tokens = config.memory_tokens

    def mix(self, q: Array, k: Array, v: Array, context: Context) -> tuple[Array, Array]:
        is_cell = jnp.arange(q.shape[2]) >= self.memory_tokens
        turned = utm.rotate(q, context.angles) @ utm.rotate(k, context.angles).mT
        logits = jnp.where(is_cell[:, None] & is_cell, turned, q @ k.mT) / self.width**0.5
        weights = jax.nn.softmax(logits, where=context.mask)
        return weights.astype(v.dtype) @ v, weights.mean(axis=0)


class PostNormLayer(utm.Layer):
    """The state keeps its scale, however many loops it runs."""

    def __call__(self, u: Array, context: Context) -> tuple[Array, Array]:
        y, weights = self.attention(u.astype(self.dtype), context)
        u = self.attention_norm(u + y)
        u = self.mlp_norm(u + self.mlp(u.astype(self.dtype)))
        return u, weights


def sinusoid(positions: Array, width: int) -> Array:
    """Dehghani et al. add these to the state, for its position and for the loop's number."""
    angles = utm.rope_angles(positions, width)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)


def grid_angles(side: int, memory_tokens: int, pairs: int) -> Array:
    """After sotaku: RoPE's pairs take turns to follow the row, the column and the box. Each makes
    a whole number of turns across the grid, so "the same house" is one dot product away."""
    harmonic, kind = np.divmod(np.arange(pairs), 3)
    turns = utm.houses(side)[kind].T * (1 + harmonic % (side // 2)) / side  # (L, pairs)
    return jnp.pad(2 * np.pi * turns, [(memory_tokens, 0), (0, 0)])


class Model(utm.Model):
    """The flags combine freely, so one subclass holds all their branches."""

    config: Config

    def __init__(self, config: Config, task: Task, rngs: nnx.Rngs) -> None:
        by_cell = config.cell_embedding or config.positions == "grid"
        super().__init__(dataclasses.replace(config, cell_embedding=by_cell), task, rngs)
        self.config = config
        if config.post_norm:  # Post-norm states have unit scale.
            for table in (self.embedding.token, self.embedding.cell):
                if table is not None:
                    table[...] *= config.hidden_size**0.5
        if config.step_signal != "learned":
            del self.step_embedding
        if config.hints:
            self.hint = nnx.Linear(
                len(task.alphabet), config.hidden_size, use_bias=False, rngs=rngs
            )

    def make_norm(self) -> Callable:
        rms = functools.partial(nnx.RMSNorm, use_scale=not self.config.post_norm)  # As in URM
        norms: dict[str, Callable] = {"derf": utm.Derf, "rms": rms, "layer": nnx.LayerNorm}
        return norms[self.config.norm]

    def make_layer(self, rngs: nnx.Rngs) -> utm.Layer:
        config = self.config
        layer = PostNormLayer if config.post_norm else utm.Layer
        attention = BlindMemoryAttention if config.blind_memory else utm.Attention
        if config.positions == "houses":
            attention = HouseAttention
        return layer(config, rngs, self.make_norm(), attention, MLPS[config.mlp])

    def context(self, questions: Array) -> Context:
        x, angles, mask = super().context(questions)
        T = self.config.memory_tokens
        if self.config.positions == "grid":
            angles = grid_angles(len(self.task.alphabet), T, angles.shape[1])
        if self.config.positions == "sinusoid":
            angles = jnp.zeros_like(angles)
        if self.task.padded or self.config.causal:
            real = jnp.pad(questions != PAD, [(0, 0), (T, 0)], constant_values=True)  # (B, N)
            mask = real[:, None, None, :]
            if self.config.causal:
                mask = mask & jnp.tri(len(angles), dtype=bool)
        return Context(x, angles, mask)

    def loop_input(self, h: Array, t: Array, context: Context) -> Array:
        config = self.config
        if config.inject_input:  # This keeps the clues in view for ever.
            h = h + context.x
        if config.step_signal == "learned":
            h = super().loop_input(h, t, context)
        if config.step_signal == "sinusoid":
            h = h + sinusoid(t, config.hidden_size)
        if config.positions == "sinusoid":
            T = config.memory_tokens
            positions = jnp.concatenate([jnp.arange(T), jnp.arange(h.shape[1] - T)])
            h = h + sinusoid(positions, config.hidden_size)
        return h

    def embed_hint(self, questions: Array, hint: Array) -> Array:
        """What a hint adds to the input, (B, N, D). Clues and memory get none."""
        cells = self.hint(hint * (questions == BLANK)[..., None])
        return jnp.pad(cells, [(0, 0), (self.config.memory_tokens, 0), (0, 0)])

    def ponder(
        self,
        questions: Array,
        loops: int,
        trace: bool = False,
        h: Array | float = 0,
        hint: Array | None = None,
    ) -> tuple[Thought, Arrays]:
        """The paper's loop, from a carried state h, and with a hint (see carried.py)."""
        context = self.context(questions)
        if hint is not None:
            context = context._replace(x=context.x + self.embed_hint(questions, hint))
        first = jnp.zeros_like(context.x) if self.config.inject_input else context.x
        thought = self.start(first + h)
        think = functools.partial(self.think, context, loops)

        # URM's truncated backpropagation buys depth at the price of a forward pass.
        free = 0 if trace else min(self.config.forward_only_loops, loops - 1)
        if free:
            thought, _ = utm.repeat(self.config, think, thought, jnp.arange(free), trace)
            thought = jax.lax.stop_gradient(thought)
        return utm.repeat(self.config, think, thought, jnp.arange(free, loops), trace)
