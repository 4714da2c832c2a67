"""Testing the extras' models, and what their data and attention add to a result."""

import itertools
import math

import jax
import numpy as np
from jax import Array

import utm
from utm import PAD, Data, Record
from utm import monitor as paper_monitor
from utm import predict as paper_predict
from utm import tally as paper_tally
from utm_extras import carried, votes
from utm_extras.strings import BYTES

RATING_BANDS = [0, 1, 10, 30, 100, math.inf]


def masking(model: utm.Model) -> utm.Model:
    """The same weights in a model that hides padding, for questions of unequal lengths."""
    task = model.task._replace(padded=True)
    shapes = jax.eval_shape(lambda: utm.make_model(model.config, task))
    return jax.tree.unflatten(jax.tree.structure(shapes), jax.tree.leaves(model))


def predict(model: utm.Model, puzzles: np.ndarray) -> tuple[Record, float]:
    if not model.task.padded and (puzzles[:, 0] == PAD).any():
        model = masking(model)
    if isinstance(model, carried.Model):
        return carried.predict(model, puzzles)
    return paper_predict(model, puzzles)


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


def tally(scores: Record, data: Data) -> Record:
    result = paper_tally(scores, data)
    solved = scores["correct"] == scores["cells"]
    count = len(solved)
    if data.task == BYTES:
        bigram = float(data.notes["bigram_bits"][:count].sum() / scores["cells"].sum())
        return result | {"bits_per_byte": result["loss"] / math.log(2), "bigram_bits": bigram}
    result["by_loops"] = by_loops(solved, scores["halts"].max(axis=1))
    if np.isfinite(data.notes.get("rating", np.nan)).any():
        result["by_rating"] = by_rating(solved, data.notes["rating"][:count])
    if "name" in data.notes:  # ARC. The first token is the identifier, and the rest the canvas.
        confidence = scores.get("confidence", np.zeros(count))
        canvases = data.test[:count, :, 1:]
        result |= votes.pass_at_k(data.notes["name"], canvases, scores["guess"][:, 1:], confidence)
    if "seen" in data.notes:
        result["also_in_training"] = int(data.notes["seen"][:count].sum())
    return result


@jax.jit
def mean_attention(model: utm.Model, questions: Array) -> Array:
    _, trace = model.ponder(questions, model.config.max_ponder_steps, trace=True)
    return trace["attention"].mean(axis=0)  # (H, N, N)


def monitor(model: utm.Model, data: Data) -> Record:
    """The periodic evaluation, with the share of each head's attention to and from memory."""
    record = paper_monitor(model, data)
    T = model.config.memory_tokens
    if T:
        attention = np.array(mean_attention(model, data.test[:8, 0]))
        parts = {"memory": slice(T), "cell": slice(T, None)}
        for reader, read in itertools.product(parts, parts):
            quadrant = attention[:, parts[reader], parts[read]]
            record[f"{reader}_to_{read}"] = quadrant.sum(axis=2).mean(axis=1).tolist()
    return record
