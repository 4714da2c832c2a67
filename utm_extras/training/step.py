"""Which state and which step a run of the extras needs."""

from typing import Any

import jax.numpy as jnp
from jax import Array

import utm
from utm import Arrays, Data
from utm_extras.data.task import task_of
from utm_extras.settings import Settings
from utm_extras.training import arc, pool
from utm_extras.training.symmetry import augment_batch
from utm_extras.training.update import learn


class Unsliced(utm.TrainState):
    """For rows with padding, where a mean over slices would not be the batch's, or offsets."""


def initial_state(model: utm.Model, config: Settings, data: Data) -> utm.TrainState:
    rule = utm.make_optimizer(config, utm.count_steps(config, data))
    if task_of(data).identifiers:
        rule = arc.with_puzzle_embedding(rule)
    kind = utm.TrainState if data.train.all() and not config.position_offsets else Unsliced
    state = kind(jnp.int32(0), model, model, rule.init(model), rule)
    return pool.with_pool(state, config, data) if config.segments > 1 else state


def train_step(state: Any, puzzles: Array) -> tuple[utm.TrainState, Arrays]:
    if isinstance(state, pool.State):
        return pool.train_step(state, puzzles)
    puzzles = augment_batch(state.model.config, puzzles, state.step)
    if isinstance(state, Unsliced):
        state, metrics, _ = learn(state, puzzles)
        return state, metrics
    return utm.train_step(state, puzzles)
