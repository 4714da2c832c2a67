"""Other papers' MLPs, attention and layers, as subclasses of the one block's."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

import utm
from utm import Context, project, widen
from utm_extras.settings import Settings


class ConvSwiGLU(utm.SwiGLU):
    """URM (Gao et al.): each hidden feature mixes with the previous token's."""

    def __init__(self, config: Settings, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.conv = utm.normal(rngs, 3, 1, self.up.shape[1], std=0.5)

    def __call__(self, x: Array) -> Array:
        gate, up = project(x, widen(self.gate[...], x), widen(self.up[...], x))
        a = jax.nn.silu(gate) * up
        previous = jnp.pad(a[:, :-1], [(0, 0), (1, 0), (0, 0)])
        w0, w1, bias = widen(self.conv[:, 0], x).astype(x.dtype)
        mixed = jax.nn.silu(w0 * previous + w1 * a + bias)
        return project(mixed, widen(self.down[...].T, x).T)[0]


class Relu(utm.SwiGLU):
    """The MLP of Dehghani et al., which has no gate."""

    def __init__(self, config: Settings, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        del self.gate

    def activate(self, up: Array) -> Array:
        return jax.nn.relu(up)

    def __call__(self, x: Array) -> Array:
        [up] = project(x, widen(self.up[...], x))
        return project(self.activate(up), widen(self.down[...].T, x).T)[0]


class LeakyRelu2(Relu):
    """The looped language model's MLP."""

    def activate(self, up: Array) -> Array:
        return jax.nn.leaky_relu(up, 0.5) ** 2


MLPS = {"swiglu": utm.SwiGLU, "convswiglu": ConvSwiGLU, "relu": Relu, "leaky_relu2": LeakyRelu2}


class BlindMemoryAttention(utm.Attention):
    """A control: memory keeps its content, but RoPE acts only between one cell and another."""

    def __init__(self, config: Settings, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.memory_tokens = config.memory_tokens

    def attend(self, q: Array, k: Array, v: Array, context: Context) -> tuple[Array, Array]:
        is_cell = jnp.arange(q.shape[2]) >= self.memory_tokens
        turned = context.rotate(q) @ context.rotate(k).mT
        logits = jnp.where(is_cell[:, None] & is_cell, turned, q @ k.mT) / self.width**0.5
        weights = jax.nn.softmax(logits, where=context.mask)
        return weights.astype(v.dtype) @ v, weights.mean(axis=0)


class SharedKeyAttention(utm.Attention):
    """Grouped queries (Ainslie et al.): neighbouring heads share one key and one value."""

    def __init__(self, config: Settings, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.key = utm.matrix(rngs, config.hidden_size, config.kv_heads * self.width)
        self.value = utm.matrix(rngs, config.hidden_size, config.kv_heads * self.width)

    def attend(self, q: Array, k: Array, v: Array, context: Context) -> tuple[Array, Array]:
        group = q.shape[1] // k.shape[1]
        return super().attend(q, k.repeat(group, axis=1), v.repeat(group, axis=1), context)


class Neighbours(nnx.Module):
    """In place of attention, as in a cellular automaton: a cell of a square grid reads a quarter of
    the features of each of its four neighbours. So the same weights fit a grid of any size."""

    def __init__(self, config: Settings, rngs: nnx.Rngs) -> None:
        self.value = utm.matrix(rngs, config.hidden_size, config.hidden_size)
        self.out = utm.matrix(rngs, config.hidden_size, config.hidden_size)

    def __call__(self, x: Array, context: Context) -> tuple[Array, Array]:
        B, L, D = x.shape
        side = math.isqrt(L)
        [v] = project(x, self.value[...])
        quarters = v.reshape(B, side, side, 4, D // 4)
        grid = jnp.pad(quarters, [(0, 0), (1, 1), (1, 1), (0, 0), (0, 0)])
        above = grid[:, :-2, 1:-1, 0]
        below = grid[:, 2:, 1:-1, 1]
        left = grid[:, 1:-1, :-2, 2]
        right = grid[:, 1:-1, 2:, 3]
        y = jnp.concatenate([above, below, left, right], axis=-1).reshape(B, L, D)
        [y] = project(y, self.out[...])
        return y, jnp.zeros((0, L, L))  # There are no attention weights to show.


class NoNorm(nnx.Module):
    def __call__(self, x: Array) -> Array:
        return x


class Layer(utm.Layer):
    """The paper's layer, of other parts."""

    def __init__(self, config: Settings, rngs: nnx.Rngs, attention: Callable) -> None:
        rms = functools.partial(nnx.RMSNorm, use_scale=not config.post_norm)  # As in URM
        others: dict[str, Callable] = {"rms": rms, "layer": nnx.LayerNorm}
        super().__init__(config, rngs)
        self.attention = attention(config, rngs)
        self.mlp = MLPS[config.mlp](config, rngs)
        if config.norm in others:
            self.attention_norm = others[config.norm](config.hidden_size, rngs=rngs)
            self.mlp_norm = others[config.norm](config.hidden_size, rngs=rngs)
        if not config.qk_norm:
            self.attention.query_norm = NoNorm()  # type: ignore[assignment]
            self.attention.key_norm = NoNorm()  # type: ignore[assignment]


class PostNormLayer(Layer):
    """The state keeps its scale, however many loops it runs."""

    def __call__(self, u: Array, context: Context) -> tuple[Array, Array]:
        y, weights = self.attention(u.astype(self.dtype), context)
        u = self.attention_norm(u + y)
        u = self.mlp_norm(u + self.mlp(u.astype(self.dtype)))
        return u, weights
