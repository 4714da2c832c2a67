"""Training on ARC as HRM, TRM and URM do, with a learned embedding for each task.

The model never sees a task's examples side by side. It trains on them one at a time, each with
the task's identifier, and that identifier is all that links a test input to the rule it needs.
Each augmentation of a task is a puzzle with its own identifier, and together they are a group.

Here the identifier is a question's first token, and has no label (see arrays.py).
"""

import functools
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

import utm
from utm import Config, Data, Task
from utm import batches as even_batches
from utm import fingerprint as any_fingerprint
from utm import make_optimizer as paper_optimizer

RATE = 0.01  # Of the puzzle embedding, as in URM's ARC recipe
DECAY = 0.1


class Embedding(utm.Embedding):
    def __init__(self, config: Config, task: Task, rngs: nnx.Rngs) -> None:
        super().__init__(config, task, rngs)
        self.puzzle = nnx.Param(jnp.zeros((task.identifiers, config.hidden_size)))

    def __call__(self, questions: Array) -> Array:
        x = super().__call__(questions.at[:, 0].set(utm.PAD))
        first_cell = x.shape[1] - questions.shape[1]
        return x.at[:, first_cell].set(self.puzzle[questions[:, 0]] * x.shape[2] ** 0.5)


def sign_descent(gradient: Array, table: Array) -> Array:
    """A row is met too rarely for Adam's averages. It takes a whole step when it is, else none."""
    met = gradient.any(axis=1, keepdims=True)
    return -RATE * (jnp.sign(gradient) + DECAY * met * table)


def make_optimizer(config: Config, steps: int) -> optax.GradientTransformation:
    """The paper's optimiser, but for a puzzle embedding, if the model turns out to have one."""
    paper = paper_optimizer(config, steps)

    def group(path: tuple, array: Array) -> str:
        return "puzzle" if jax.tree_util.keystr(path).startswith(".embedding.puzzle") else "rest"

    parts = {"puzzle": optax.stateless_with_tree_map(sign_descent), "rest": paper}  # type: ignore
    groups = functools.partial(jax.tree.map_with_path, group)
    both = optax.partition(parts, groups)

    def suited(model: optax.Params) -> optax.GradientTransformation:
        return both if "puzzle" in jax.tree.leaves(groups(model)) else paper

    return optax.GradientTransformation(
        init=lambda model: suited(model).init(model),
        update=lambda grads, state, model: suited(model).update(grads, state, model),
    )


def group_batches(config: Config, data: Data, first_step: int) -> Iterator[np.ndarray]:
    """Draw a task, one of its puzzles, and one of that puzzle's examples. So each task counts
    the same, however many distinct augmentations and examples it has."""
    first_puzzle = data.notes["group_starts"]
    first_row = data.notes["puzzle_starts"]
    for step in itertools.count(first_step):
        random = np.random.default_rng([config.seed, step])
        group = random.integers(len(first_puzzle) - 1, size=config.batch_size)
        puzzle = random.integers(first_puzzle[group], first_puzzle[group + 1])
        yield data.train[random.integers(first_row[puzzle], first_row[puzzle + 1])]


def batches(config: Config, data: Data, first_step: int) -> Iterator[np.ndarray]:
    draw = group_batches if "group_starts" in data.notes else even_batches
    return draw(config, data, first_step)


def fingerprint(config: Config, task: Task, part: str) -> list[float]:
    """The toy's identifiers are random tokens, so its table needs a row for each of those."""
    toy = task._replace(identifiers=task.vocab) if task.identifiers else task
    return any_fingerprint(config, toy, part)
