"""A model that carries its state from one segment of K loops to the next (HRM, TRM, URM).

In training a segment is one optimiser step (see pool.py), so the model learns to think for far
longer than it backpropagates. At test time it runs segment after segment, until it is sure
enough. That is judged by its least sure cell, or by URM's halting head, which learns whether the
whole answer is right. Neither the answer nor a rule of Sudoku has any part in stopping.

Hints (Drozdova et al.). In training each blank's input also gets its answer under noise:

    hint = sin(pi t / 2) * one_hot(answer) + cos(pi t / 2) * noise

where t goes from 0 to 1 over the puzzle's stay. So the model meets every stage of a solution, even
of a puzzle that it cannot yet solve. At test time a hint is noise alone, which keeps it trying.
"""

import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

import utm
from utm import FIRST_DIGIT, PAD, Arrays, Record, Task, Thought, Value
from utm_extras import variants
from utm_extras.config import Config

HALTING_BIAS = -5.0  # A new halting head never halts.


def choose(which: Array, these: Value, others: Value) -> Value:
    """Puzzle by puzzle, the arrays of one tree or of the other."""
    return jax.tree.map(lambda x, y: jax.vmap(jnp.where)(which, x, y), these, others)


def training_hint(key: Array, answers: Array, t: Array, digits: int) -> Array:
    """(B, L, digits), for puzzles that are a share t, (B,), of the way through their stay."""
    angle = t[:, None, None] * jnp.pi / 2
    answer = jax.nn.one_hot(answers.astype(int) - FIRST_DIGIT, digits)
    return jnp.sin(angle) * answer + jnp.cos(angle) * jax.random.normal(key, answer.shape)


def noise_hint(age: Array, digits: int) -> Array:
    """(L, digits), from the segment's number alone, so that a puzzle's batch cannot matter."""
    return jax.random.normal(jax.random.fold_in(jax.random.key(0), age), (digits**2, digits))


class Model(variants.Model):
    def __init__(self, config: Config, task: Task, rngs: nnx.Rngs) -> None:
        super().__init__(config, task, rngs)
        if config.halting_head:
            zeros = nnx.initializers.zeros
            bias = nnx.initializers.constant(HALTING_BIAS)
            D = config.hidden_size
            self.halting_head = nnx.Linear(D, 1, kernel_init=zeros, bias_init=bias, rngs=rngs)

    def plan(self, limit: int = 0) -> tuple[int, int]:
        """The most segments at test time, and the loops in each."""
        K = self.config.max_ponder_steps
        limit = limit or self.config.test_loops or self.config.segments * K
        return max(1, limit // K), min(limit, K)

    def segment(
        self, questions: Array, old: Thought, age: Array, loops: int, trace: bool = False
    ) -> tuple[Thought, Arrays]:
        """One more segment at test time. A puzzle of age 0 starts afresh."""
        hint = None
        if self.config.hints:
            noise = jax.vmap(noise_hint, (0, None))(age, len(self.task.alphabet))
            hint = self.config.test_noise * noise
        h = jnp.where(age[:, None, None] > 0, old.h, 0)
        new, report = self.ponder(questions, loops, trace, h, hint)
        return new._replace(steps=new.steps + old.steps * (age[:, None] > 0)), report

    def halting_logit(self, thought: Thought) -> Array:
        """(B,), from the first token's state. In ARC that is the puzzle embedding's."""
        return self.halting_head(thought.h[:, 0])[:, 0]

    def confidence(self, questions: Array, thought: Thought) -> Array:
        if self.config.halting_head:
            return jax.nn.sigmoid(self.halting_logit(thought))
        likeliest = jax.nn.softmax(thought.logits).max(axis=-1)  # (B, L)
        counted = questions != PAD
        if self.task.identifiers:
            counted = counted.at[:, 0].set(False)
        return likeliest.min(axis=1, where=counted, initial=1)

    def is_sure(self, questions: Array, thought: Thought) -> Array:
        return self.confidence(questions, thought) >= self.config.stop_confidence

    def __call__(self, questions: Array, loops: int = 0) -> tuple[Thought, Arrays]:
        """Each puzzle's Thought from when it became sure, and a trace of every loop."""
        segments, loops = self.plan(loops)
        B = len(questions)

        def advance(carry: tuple, age: Array) -> tuple[tuple, Arrays]:
            thought, answer, stopped = carry
            thought, trace = self.segment(questions, thought, jnp.full(B, age), loops, trace=True)
            answer = choose(stopped, answer, thought)
            return (thought, answer, stopped | self.is_sure(questions, thought)), trace

        first = self.start(self.embedding(questions))
        carry = (first, first, jnp.zeros(B, bool))
        (_, answer, _), trace = jax.lax.scan(advance, carry, jnp.arange(segments))
        return answer, {name: jax.lax.collapse(x, 0, 2) for name, x in trace.items()}


class Slots(NamedTuple):
    """A batch of puzzles in the middle of their tests."""

    thought: Thought
    age: Array  # (B,) the segments run
    done: Array  # (B,) whether the puzzle has stopped, and so its slot is free


@jax.jit
def empty_slots(model: Model, puzzles: Array) -> Slots:
    B = len(puzzles)
    slots = Slots(model.start(model.embedding(puzzles[:, 0])), jnp.zeros(B, int), jnp.ones(B, bool))
    return jax.lax.with_sharding_constraint(slots, utm.sharding("data"))


@jax.jit
def until_one_stops(model: Model, puzzles: Array, slots: Slots, live: Array) -> tuple:
    """Start new puzzles in the free slots, and run segments until a live one stops."""
    segments, loops = model.plan()
    questions = puzzles[:, 0]

    def advance(old: Slots) -> Slots:
        thought, _ = model.segment(questions, old.thought, old.age, loops)
        done = model.is_sure(questions, thought) | (old.age + 1 >= segments)
        return Slots(thought, old.age + 1, done & live)

    slots = Slots(slots.thought, jnp.where(slots.done, 0, slots.age), jnp.zeros_like(live))
    slots = jax.lax.while_loop(lambda slots: ~slots.done.any(), advance, slots)
    outcome = utm.outcome(slots.thought, puzzles)
    outcome["confidence"] = model.confidence(questions, slots.thought)
    outputs = (slots, (slots.done, outcome))
    return jax.lax.with_sharding_constraint(outputs, (utm.sharding("data"), utm.sharding()))


def predict(model: Model, puzzles: np.ndarray) -> tuple[Record, float]:
    """As utm.predict. A puzzle that stops gives its slot to the next, so easy ones stay cheap."""
    count = len(puzzles)
    rows = np.arange(utm.test_batch_size(model.config, count))  # The puzzle in each slot

    def batch() -> Array:
        return utm.shard(puzzles.take(rows, axis=0, mode="clip"))

    slots = empty_slots(model, batch())
    step = until_one_stops.lower(model, batch(), slots, rows < count).compile()
    started = time.perf_counter()
    scores: Record = {}
    with utm.progress(range(count)) as bar:
        while rows.min() < count:
            slots, report = step(model, batch(), slots, rows < count)
            done, outcome = jax.device_get(report)
            for name, values in outcome.items():
                if name not in scores:
                    scores[name] = np.zeros((count, *values.shape[1:]), values.dtype)
                scores[name][rows[done]] = values[done]
            rows[done] = rows.max() + 1 + np.arange(done.sum())
            bar.update(done.sum())
    return scores, time.perf_counter() - started
