"""Testing the extras' models, and what their data adds to a result."""

import dataclasses
import itertools
import math

import jax
import numpy as np
from flax import nnx

import utm
from utm import PAD, Data, Record
from utm_extras.data.task import BYTES, Task, task_of
from utm_extras.models import carried, variants
from utm_extras.scoring import paths, votes
from utm_extras.settings import Settings

RATING_BANDS = [0, 1, 10, 30, 100, math.inf]


def refitted(model: utm.Model, task: Task) -> utm.Model:
    """The same weights, for padded questions or for a Sudoku of another size."""
    if isinstance(model, variants.Model):
        model = nnx.clone(model)
        model.task = task
        return model
    config = Settings(**vars(model.config))
    shapes = jax.eval_shape(lambda: variants.Model(config, task, nnx.Rngs(0)))
    return jax.tree.unflatten(jax.tree.structure(shapes), jax.tree.leaves(model))


def predict(model: utm.Model, puzzles: np.ndarray) -> tuple[Record, float]:
    task = task_of(model)
    if not task.padded and (puzzles[:, 0] == PAD).any():
        model = refitted(model, dataclasses.replace(task, padded=True))
    if isinstance(model, carried.Model):
        return carried.predict(model, puzzles)
    return utm.predict(model, puzzles)


def weighted(scores: Record, puzzles: np.ndarray, memory_tokens: int) -> Record:
    """Scores whose means count every cell and token the same, in short rows and in long ones."""
    questions, cells = np.count_nonzero(puzzles, axis=2).T
    tokens = memory_tokens + questions
    counts = {"cell_accuracy": cells, "loss": cells, "ponder_cost": tokens, "mean_halt": tokens}
    return scores | {name: scores[name] * (n / n.mean()) for name, n in counts.items()}


def by_rating(solved: np.ndarray, ratings: np.ndarray) -> dict[str, float]:
    shares = {}
    for low, high in itertools.pairwise(RATING_BANDS):
        band = (low <= ratings) & (ratings < high)
        if band.any():
            shares[f"{low}-{high - 1}"] = float(solved[band].mean())
    return shares


def by_loops(solved: np.ndarray, loops: np.ndarray) -> dict[str, float]:
    """The share of puzzles that had stopped, and were right, within 1, 2, 4, ... loops."""
    limits = [2**power for power in range(math.ceil(math.log2(loops.max())) + 1)]
    return {str(limit): float((solved & (loops <= limit)).mean()) for limit in limits}


def breakdown(scores: Record, data: Data, rows: np.ndarray) -> Record:
    solved = scores["exact_match"] == 1
    result = {"by_loops": by_loops(solved, scores["mean_loops"])}
    if np.isfinite(data.notes.get("rating", np.nan)).any():
        result["by_rating"] = by_rating(solved, data.notes["rating"][rows])
    return result


def evaluate(model: utm.Model, data: Data, count: int = 0) -> Record:
    config = Settings(**vars(model.config))
    task = task_of(data)
    if task.sudoku and task.vocab != model.task.vocab:
        model = refitted(model, task)
    rows = utm.test_rows(config, data, count)
    test = data.test[rows]
    scores, seconds = predict(model, test)
    confidence = scores.pop("confidence", np.zeros(len(rows)))
    result = utm.tally(weighted(scores, test, config.memory_tokens), seconds)
    guesses = scores["guess"][:, 1:] if task.identifiers else scores["guess"]
    guesses = guesses.astype(test.dtype)
    if config.answers:
        with open(config.answers, "xb") as file:  # It replaces no file.
            np.save(file, guesses)

    if task == BYTES:
        bigram = float(data.notes["bigram_bits"][rows].sum() / np.count_nonzero(test[:, 1]))
        return result | {"bits_per_byte": result["loss"] / math.log(2), "bigram_bits": bigram}
    if config.breakdown:
        result |= breakdown(scores, data, rows)
    if "name" in data.notes:  # ARC. The first token is the identifier, and the rest the canvas.
        result |= votes.pass_at_k(data.notes["name"][rows], test[:, :, 1:], guesses, confidence)
    if paths.are_mazes(task, test[:, 0]):
        result["shortest_paths"] = paths.share_shortest(task, test[:, 0], guesses)
    if "seen" in data.notes:
        result["also_in_training"] = int(data.notes["seen"][rows].sum())
    return result
