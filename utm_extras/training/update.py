"""The paper's update on a whole batch, with random offsets and a halting head's loss."""

from typing import Any

import jax
import optax
from jax import Array

import utm
from utm import Thought
from utm_extras.models import carried, variants

HALTING_WEIGHT = 0.5


def is_solved(thought: Thought, puzzles: Array) -> Array:
    return utm.score(thought, puzzles, axis=1)["exact_match"] == 1


def loss_fn(model: Any, puzzles: Array, step: Array, **inputs: Any) -> tuple[Array, tuple]:
    if model.config.position_offsets:
        key = jax.random.fold_in(jax.random.key(model.config.seed), step)
        limit = model.config.position_offsets
        inputs["offsets"] = jax.random.randint(key, (len(puzzles),), 0, limit)

    informed = model.given(**inputs) if isinstance(model, variants.Model) else model
    loss, (metrics, thought) = utm.loss_fn(informed, puzzles, step)

    if isinstance(model, carried.Model) and model.config.halting_head:
        logit = model.halting_logit(thought)
        halting_loss = optax.sigmoid_binary_cross_entropy(logit, is_solved(thought, puzzles)).mean()
        loss += HALTING_WEIGHT * halting_loss
        metrics["halting_loss"] = halting_loss
    return loss, (metrics, thought)


def learn(state: utm.TrainState, puzzles: Array, **inputs: Any) -> tuple:
    """The new state, the metrics and the model's last Thought. XLA shares out the work."""
    gradient = jax.grad(loss_fn, has_aux=True)
    grads, (metrics, thought) = gradient(state.model, puzzles, state.step, **inputs)
    state, metrics = state.update(grads, metrics)
    return state, metrics, thought
