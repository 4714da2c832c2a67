"""Other papers' models, as a subclass of the one model."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

import utm
from utm import BLANK, PAD, Arrays, Thought
from utm_extras.data.task import Task
from utm_extras.models import blocks
from utm_extras.models.houses import HouseAttention
from utm_extras.models.positions import grid_angles, nearby_places, position_signal, sinusoid
from utm_extras.settings import SINUSOIDS, Settings


class Inputs(NamedTuple):
    """What a model may be given beside the questions."""

    h: Array | float = 0  # (B, N, D) a carried state (see carried.py)
    hint: Array | None = None  # (B, L, digits)
    offsets: Array | None = None  # (B,) where each row's positions count from


class PuzzleEmbedding(utm.Embedding):
    """ARC's: a question's first token names its task, and has a learned vector of its own."""

    def __init__(self, config: Settings, task: Task, rngs: nnx.Rngs) -> None:
        super().__init__(config, task, rngs)
        self.puzzle = nnx.Param(jnp.zeros((task.identifiers, config.hidden_size)))

    def __call__(self, questions: Array) -> Array:
        x = super().__call__(questions.at[:, 0].set(PAD))
        first_cell = x.shape[1] - questions.shape[1]
        return x.at[:, first_cell].set(self.puzzle[questions[:, 0]] * x.shape[2] ** 0.5)


class Context(utm.Context):
    signal: Array | None = None  # (B, N, D) sinusoids of the positions, added before every loop

    def __init__(self, plain: utm.Context) -> None:
        vars(self).update(vars(plain))


class Model(utm.Model):
    """The flags combine freely, so one subclass holds all their branches."""

    config: Settings
    task: Task

    def __init__(self, config: Settings, task: Task, rngs: nnx.Rngs) -> None:
        by_cell = config.cell_embedding or config.positions == "grid"
        super().__init__(dataclasses.replace(config, cell_embedding=by_cell), task, rngs)
        self.config = config
        self.inputs: Inputs | None = nnx.data(None)
        self.layers = nnx.List([self.make_layer(rngs) for _ in range(config.layers)])
        self.scale = config.hidden_size**0.5 if config.post_norm else 1.0  # To a state of scale 1
        if task.identifiers:
            self.embedding = PuzzleEmbedding(config, task, rngs)
        for table in (self.embedding.token, self.embedding.cell):
            if table is not None:
                table[...] *= self.scale
        if config.tie_embeddings:
            del self.head  # The method below takes its place.
        if config.step_signal != "learned":
            del self.step_embedding
        if config.hints:
            digits = len(task.alphabet)
            self.hint = nnx.Linear(digits, config.hidden_size, use_bias=False, rngs=rngs)

    def head(self, u: Array) -> Array:  # type: ignore[override]
        """With tied embeddings, a token's logit is how well the normalised state matches it."""
        normalised = u * jax.lax.rsqrt((u * u).mean(axis=-1, keepdims=True) + 1e-6)
        return normalised @ self.embedding.token[...].T / self.scale

    def make_layer(self, rngs: nnx.Rngs) -> utm.Layer:
        config = self.config
        attention: Callable = utm.Attention
        if config.kv_heads:
            attention = blocks.SharedKeyAttention
        if config.blind_memory:
            attention = blocks.BlindMemoryAttention
        if config.positions == "houses":
            attention = HouseAttention
        if config.positions == "neighbours":
            attention = blocks.Neighbours
        kind = blocks.PostNormLayer if config.post_norm else blocks.Layer
        return kind(config, rngs, attention)

    def given(self, **inputs: Any) -> Self:
        """The same model, with more inputs. So `utm.loss_fn` and the loop need not know of them."""
        model = nnx.clone(self)
        model.inputs = nnx.data(Inputs(**inputs))
        return model

    def start(self, questions: Array) -> tuple[Thought, Context]:
        config = self.config
        T = config.memory_tokens
        h, hint, offsets = self.inputs or Inputs()
        thought, plain = super().start(questions)
        context = Context(plain)
        if hint is not None:
            context.x += self.embed_hint(questions, hint)
        if config.positions == "grid":
            context.angles = grid_angles(len(self.task.alphabet), T, context.angles.shape[1])
        if config.positions in SINUSOIDS:
            offsets = jnp.zeros(len(questions), int) if offsets is None else offsets
            context.signal = position_signal(config, self.task.alphabet, questions, offsets)
            context.angles = jnp.zeros_like(context.angles)
        if self.task.padded or config.causal:
            real = jnp.pad(questions != PAD, [(0, 0), (T, 0)], constant_values=True)  # (B, N)
            context.mask = real[:, None, None, :]
            if config.causal:
                context.mask &= jnp.tri(real.shape[1], dtype=bool)
        if config.positions == "places":
            near = nearby_places(questions, self.task.alphabet, T)
            context.mask = near if context.mask is None else near & context.mask
            context.mask |= jnp.eye(near.shape[-1], dtype=bool)  # Padding must read something.
        first = jnp.zeros_like(context.x) if config.inject_input else context.x
        return thought._replace(h=first + h), context

    def loop_input(self, h: Array, t: Any, context: Context) -> Array:  # type: ignore[override]
        config = self.config
        if config.inject_input:  # This keeps the clues in view for ever.
            h = h + context.x
        if config.step_signal == "learned":
            h = super().loop_input(h, t, context)
        if config.step_signal == "sinusoid":
            h = h + sinusoid(jnp.asarray(t), config.hidden_size)
        if context.signal is not None:
            h = h + context.signal
        return h

    def embed_hint(self, questions: Array, hint: Array) -> Array:
        """What a hint adds to the input, (B, N, D). Clues and memory get none."""
        cells = self.hint(hint * (questions == BLANK)[..., None])
        return jnp.pad(cells, [(0, 0), (self.config.memory_tokens, 0), (0, 0)])

    def think(
        self, old: Thought, context: utm.Context, t: Any, loops: int
    ) -> tuple[Thought, Arrays]:
        """URM's truncated backpropagation buys depth at the price of a forward pass. A batch with
        inputs is not sliced, so to fit it, the backward pass computes each loop again."""
        if isinstance(t, int) and 0 < t == self.config.forward_only_loops:
            old = jax.lax.stop_gradient(old)

        def think(old: Thought) -> tuple[Thought, Arrays]:
            return utm.Model.think(self, old, context, t, loops)

        return jax.checkpoint(think)(old) if self.inputs else think(old)
