"""What the related models add to the paper's loss: random offsets, and a halting head's loss."""

from typing import Any

import jax
import optax
from jax import Array

import utm
from utm import Thought
from utm import loss_fn as paper_loss
from utm_extras import carried, variants

HALTING_WEIGHT = 0.5


def is_solved(thought: Thought, puzzles: Array) -> Array:
    scores = utm.score(thought, puzzles)
    return scores["correct"] == scores["cells"]


def loss_fn(model: utm.Model, puzzles: Array, step: Array, **inputs: Any) -> tuple[Array, tuple]:
    if isinstance(model, variants.Model) and model.config.position_offsets:
        key = jax.random.fold_in(jax.random.key(model.config.seed), step)
        limit = model.config.position_offsets
        inputs["offsets"] = jax.random.randint(key, (len(puzzles),), 0, limit)

    loss, (metrics, thought) = paper_loss(model, puzzles, step, **inputs)

    if isinstance(model, carried.Model) and model.config.halting_head:
        logit = model.halting_logit(thought)
        halting_loss = optax.sigmoid_binary_cross_entropy(logit, is_solved(thought, puzzles)).mean()
        loss += HALTING_WEIGHT * halting_loss
        metrics["halting_loss"] = halting_loss
    return loss, (metrics, thought)
