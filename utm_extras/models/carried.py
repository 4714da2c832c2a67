"""A model that carries its state from one segment of K loops to the next (HRM, TRM, URM).

In training a segment is one optimiser step (see pool.py), so the model learns to think for far
longer than it backpropagates. At test time it runs segment after segment, until it is sure
enough. That is judged by its least sure cell, or by URM's halting head, which learns whether the
whole answer is right. Neither the answer nor a rule of Sudoku has any part in stopping.

Hints (Drozdova et al.). In training each blank's input also gets its answer under noise:

    hint = sin(pi t / 2) * one_hot(answer) + cos(pi t / 2) * noise

where t goes from 0 to 1 over the puzzle's stay. So the model meets every stage of a solution, even
of a puzzle that it cannot yet solve.

At test time there is no answer to show. Noise in its place keeps the model trying, but it returns
again and again to the same wrong guesses. So with --fatigue it is also shown its own beliefs, less
its habits, which are their running average:

    hint = test_noise * noise + fatigue * (belief - 2 * habit + 0.2)

A new guess is backed, until it has been followed through. One that has long been held, and has
not made the model sure, is opposed. Backed too strongly, a guess can overrule a clue.
"""

import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from tqdm import tqdm

import utm
from utm import FIRST_DIGIT, PAD, Arrays, Record, Thought, Value
from utm_extras.data.task import Task
from utm_extras.models import variants
from utm_extras.settings import Settings

HALTING_BIAS = -5.0  # A new halting head never halts.
FATIGUE_LOOPS = 4  # With fatigue a test's segments are short, so that a hint follows the beliefs.
HABIT_SEGMENTS = 8  # About how many of them a habit averages
BASELINE = 0.2  # Added to every digit's hint. Trials did a little better with it.
SEGMENTS_AT_ONCE = 128  # Then the host hears from the devices, and can be interrupted.
CPU_STATE = 32_768  # The numbers of state that keep a core busy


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


def no_habits(thought: Thought) -> Array:
    return jnp.zeros_like(thought.logits[..., FIRST_DIGIT:])


class Model(variants.Model):
    def __init__(self, config: Settings, task: Task, rngs: nnx.Rngs) -> None:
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
        loops = FATIGUE_LOOPS if self.config.hints and self.config.fatigue else K
        return max(1, limit // loops), min(limit, loops)

    def carrying(self, old: Thought, habit: Array, age: Array) -> tuple["Model", Array]:
        """The model as it begins one more segment at test time, and its habits, (B, L, digits).
        A puzzle of age 0 starts afresh."""
        has_begun = age[:, None, None] > 0
        hint = None
        if self.config.hints:
            belief = has_begun * jax.nn.softmax(old.logits[..., FIRST_DIGIT:])
            habit = has_begun * (habit + (belief - habit) / HABIT_SEGMENTS)
            noise = jax.vmap(noise_hint, (0, None))(age, len(self.task.alphabet))
            hint = self.config.test_noise * noise
            hint += self.config.fatigue * (belief - 2 * habit + BASELINE)
        return self.given(h=jnp.where(has_begun, old.h, 0), hint=hint), habit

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
            thought, habit, answer, stopped = carry
            model, habit = self.carrying(thought, habit, jnp.full(B, age))
            thought, trace = model.ponder(questions, loops, trace=True)
            thought = thought._replace(steps=thought.steps + carry[0].steps)
            answer = choose(stopped, answer, thought)
            return (thought, habit, answer, stopped | self.is_sure(questions, thought)), trace

        first, _ = self.start(questions)
        carry = (first, no_habits(first), first, jnp.zeros(B, bool))
        (_, _, answer, _), trace = jax.lax.scan(advance, carry, jnp.arange(segments))
        return answer, {name: jax.lax.collapse(x, 0, 2) for name, x in trace.items()}


class Slots(NamedTuple):
    """A batch of puzzles in the middle of their tests."""

    thought: Thought
    habit: Array
    age: Array  # (B,) the segments run
    done: Array  # (B,) whether the puzzle has stopped, and so its slot is free


def empty_slots(model: Model, puzzles: Array) -> Slots:
    thought, _ = model.start(puzzles[:, 0])
    B = len(puzzles)
    return Slots(thought, no_habits(thought), jnp.zeros(B, int), jnp.ones(B, bool))


def until_one_stops(model: Model, puzzles: Array, slots: Slots, live: Array) -> tuple:
    """On one device: start new puzzles in the free slots, and run segments until a live one stops
    on any device. So the devices wait for each other once a segment, and not at every loop."""
    segments, loops = model.plan()
    questions = puzzles[:, 0]

    def advance(carry: tuple[Slots, Array]) -> tuple[Slots, Array]:
        old, count = carry
        informed, habit = model.carrying(old.thought, old.habit, old.age)
        thought = informed.settle(questions, loops)
        earlier = old.thought.steps * (old.age[:, None] > 0)
        thought = thought._replace(steps=earlier + thought.steps)
        done = model.is_sure(questions, thought) | (old.age + 1 >= segments)
        return Slots(thought, habit, old.age + 1, done & live), count + 1

    def goes_on(carry: tuple[Slots, Array]) -> Array:
        stopped = jax.lax.psum(carry[0].done.sum(), "data")
        return (stopped == 0) & (carry[1] < SEGMENTS_AT_ONCE)

    slots = slots._replace(age=jnp.where(slots.done, 0, slots.age), done=jnp.zeros_like(live))
    slots, _ = jax.lax.while_loop(goes_on, advance, (slots, jnp.int32(0)))
    scores = utm.score(slots.thought, puzzles, axis=1)
    scores["guess"] = slots.thought.logits.argmax(axis=-1)
    return slots, scores | {"confidence": model.confidence(questions, slots.thought)}


def test_step(model: Model, puzzles: Array, slots: Slots, live: Array) -> tuple:
    mesh = utm.sharding(model.config).mesh
    share = jax.P("data")
    inputs = (jax.P(), share, share, share)  # Every device holds the weights.
    on_devices = jax.shard_map(mesh=mesh, in_specs=inputs, out_specs=share, check_vma=False)
    return on_devices(until_one_stops)(model, puzzles, slots, live)


def count_slots(model: Model, puzzles: np.ndarray) -> int:
    """On a CPU, more slots would only overflow the cache, and idle beside the last puzzles."""
    devices = utm.sharding(model.config).num_devices
    B = min(model.config.batch_size, len(puzzles))
    if jax.default_backend() == "cpu":
        state = jax.eval_shape(model.embedding, puzzles[:1, 0])
        B = min(B, devices * max(1, CPU_STATE // state.size))
    return B + -B % devices


def predict(model: Model, puzzles: np.ndarray) -> tuple[Record, float]:
    """As utm.predict. A puzzle that stops gives its slot to the next, so easy ones stay cheap."""
    config = model.config
    count = len(puzzles)
    rows = np.arange(count_slots(model, puzzles))  # The puzzle in each slot

    def batch() -> np.ndarray:
        return puzzles.take(rows, axis=0, mode="clip")

    example = jax.device_put(batch(), utm.sharding(config, "data"))
    slots = utm.compiled(config, empty_slots, model, example)(model, example)
    step = utm.compiled(config, test_step, model, example, slots, rows < count)
    started = time.perf_counter()
    scores: Record = {}
    with tqdm(total=count, disable=None, leave=False, delay=1, miniters=0) as bar:
        while rows.min() < count:
            slots, outcome = step(model, batch(), slots, rows < count)
            done, outcome = jax.device_get((slots.done, outcome))
            for name, values in outcome.items():
                if name not in scores:
                    scores[name] = np.zeros((count, *values.shape[1:]), values.dtype)
                scores[name][rows[done]] = values[done]
            loops = outcome["mean_loops"].max(where=rows < count, initial=0)
            bar.set_postfix_str(f"at loop {loops:,.0f}", refresh=False)
            bar.update(done.sum())
            rows[done] = rows.max() + 1 + np.arange(done.sum())
    return scores, time.perf_counter() - started
