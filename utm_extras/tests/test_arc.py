"""URM on ARC: its forward pass, its halting head, the identifiers and the vote."""

import collections
import itertools
import json
from pathlib import Path

import jax
import numpy as np
import pytest
from conftest import PUZZLES, load

import utm
from test_utm import (
    HERE,
    SHARED,
    TINY,
    close,
    command,
    edit,
    gradient,
    needs_shared,
    refusal,
    small,
)
from utm_extras.data.task import Task
from utm_extras.recipe import make_model
from utm_extras.scoring import votes
from utm_extras.training import arc, pool, update

URM = f"--preset urm {TINY} --memory_tokens 0 --layers 1 --forward_only_loops 0 --segments 2"
URM += " --hidden_size 32 --batch_size 16 --steps 600 --lr 1e-2 --warmup_steps 10 --test_puzzles 0"
SAME_COLOURS = "0123456789"


def canvas(grid, side=4):
    """A grid as the builder lays it out, with a mark after its last row and column."""
    rows, columns = np.shape(grid)
    tokens = np.zeros((side, side), "uint8")
    tokens[:rows, : columns + 1] = 1
    tokens[: rows + 1, :columns] = 1
    tokens[:rows, :columns] = np.add(grid, 2)
    return tokens.ravel()


def write_split(folder, groups):
    """`groups` is a list of lists of puzzles, each an identifier and its (input, output) grids."""
    puzzles = [puzzle for group in groups for puzzle in group]
    pairs = [pair for _, examples in puzzles for pair in examples]
    arrays = {
        "inputs": [canvas(question) for question, _ in pairs],
        "labels": [canvas(answer) for _, answer in pairs],
        "puzzle_identifiers": [identifier for identifier, _ in puzzles],
        "puzzle_indices": np.cumsum([0, *(len(examples) for _, examples in puzzles)]),
        "group_indices": np.cumsum([0, *map(len, groups)]),
    }
    Path(folder).mkdir(parents=True)
    Path(folder, "dataset.json").write_text('{"vocab_size": 12}')
    for name, array in arrays.items():
        np.save(f"{folder}/all__{name}.npy", array)


def two_tasks():
    """The same inputs: one task flips a row of colours, and the other doubles it downwards."""
    rows = np.random.default_rng(0).permutation(list(itertools.product(range(4), repeat=3)))
    for split, inputs in (("train", rows[8:]), ("test", rows[:8])):
        flips = [([row], [row[::-1]]) for row in inputs]
        doubles = [([row], [row, row]) for row in inputs]
        write_split(f"arc/{split}", [[(1, flips)], [(2, doubles)]])
    Path("arc/identifiers.json").write_text('["<blank>", "flip", "double"]')


def test_two_segments_match_urms_own_code():
    """The file holds what UbiquantAI/URM (41de2c3) computes, in float32, from random weights."""
    case = np.load(HERE / ".ci/urm-outputs.npz")
    config = utm.Config(**json.loads(case["flags"].item()))
    task = Task(12, sudoku=False, identifiers=3)
    shapes = jax.eval_shape(lambda: make_model(config, task, utm.nnx.Rngs(0)))
    model = edit(shapes, {name: case[f"weight/{name}"] for name in utm.named(shapes)})
    segment = jax.jit(
        lambda questions, h: model.given(h=h).ponder(questions, config.max_ponder_steps)
    )
    h = case["first_state"]
    for logits, halting in zip(case["logits"], case["halting"], strict=True):
        thought, _ = segment(case["questions"], h)
        close(thought.logits[:, 1:], logits)
        close(model.halting_logit(thought), halting)
        h = thought.h


def test_the_identifier_tells_tasks_apart_and_an_answer_may_outgrow_its_question():
    two_tasks()
    result = command(f"{URM} --data arc")
    assert result["tasks"] == 2
    assert result["pass@1"] == result["exact_match"] > 0.9
    assert result["mean_loops"] < 3  # The halting head has learned to stop after one segment.
    assert "eval --answers" in refusal(f"solve {result['run_dir']} 123")
    assert command(f"eval {result['run_dir']} --answers own.npy")["pass@2"] == result["pass@2"]
    labels = np.load("arc/test/all__labels.npy")
    right = ((np.load("own.npy") == labels) | (labels == utm.PAD)).all(axis=1)
    assert right.mean() == result["exact_match"]
    assert "already exists" in refusal(f"eval {result['run_dir']} --answers own.npy")

    np.save("arc/test/all__puzzle_identifiers.npy", [2, 1])
    assert "knows no other" in refusal(f"eval {result['run_dir']} --data arc")


def test_tasks_are_drawn_evenly_whatever_their_size_and_a_run_can_resume():
    pair = ([[1]], [[2]])
    groups = [[(1, [pair])], [(2, [pair] * 9), (3, [pair])]]
    write_split("arc/train", groups)
    write_split("arc/test", groups)
    data = load("arc")
    config = utm.Config(batch_size=4000)
    _, second = itertools.islice(arc.batches(config, data, 0), 2)
    drawn = collections.Counter(second[:, 0, 0] - 1)
    close([drawn[1], drawn[2], drawn[3]], [2000, 1000, 1000], 0.03)
    assert (next(arc.batches(config, data, 1)) == second).all()


def test_only_the_rows_that_were_met_move_and_by_their_sign():
    model = small(Task(13, sudoku=False, identifiers=3), optimizer="muon", augment=False)
    puzzles = np.array([[[2, 5, 6], [0, 6, 5]]])
    _, _, grads = gradient(model, puzzles)
    optimizer = arc.with_puzzle_embedding(utm.make_optimizer(model.config, 9))
    updates, _ = jax.jit(optimizer.update)(grads, optimizer.init(model), model)
    step = updates.embedding.puzzle[...]
    assert not step[:2].any()
    decayed = np.sign(grads.embedding.puzzle[2]) + arc.DECAY * model.embedding.puzzle[2]
    close(step[2], -0.01 * decayed)


def test_the_halting_head_learns_whether_the_whole_answer_is_right():
    model = small(segments=2, halting_head=True)
    thought, _ = model.ponder(PUZZLES[:2, 0], 4)
    puzzles = PUZZLES[:2].copy()
    puzzles[0, 1] = thought.logits[0].argmax(axis=-1)
    loss, (metrics, _) = jax.jit(update.loss_fn)(model, puzzles, 0)
    right, wrong = jax.nn.sigmoid(model.halting_logit(thought))
    close(loss - metrics["loss"], 0.5 * -(np.log(right) + np.log(1 - wrong)) / 2)


def test_a_puzzle_leaves_when_the_head_says_or_its_segments_are_up():
    config = utm.Config(preset="urm")

    def share_staying(age, logit):
        batch = pool.Pool(None, None, None, age=np.full(4000, age))
        return pool.depart_by_head(config, batch, logit, jax.random.key(0)).stays.mean()

    assert share_staying(age=14, logit=-1) == 1
    assert share_staying(age=15, logit=-1) == 0
    assert 0.08 < share_staying(age=0, logit=1) < 0.12  # Those that explore


SYMMETRIES = [
    "123 456",
    "36 25 14",
    "654 321",
    "41 52 63",
    "321 654",
    "456 123",
    "14 25 36",
    "63 52 41",
]


@pytest.mark.parametrize("symmetry", range(8))
def test_an_augmentation_is_undone(symmetry):
    shown_as = "0231456789"
    rows = SYMMETRIES[symmetry].split()
    recoloured = [[int(shown_as[int(colour)]) for colour in row] for row in rows]
    assert votes.original(canvas(recoloured), symmetry, shown_as) == ((2, 3), bytes(range(1, 7)))


def test_votes_are_counted_by_test_input_and_averaged_by_task():
    ballots = [  # Task, input, guess, confidence. The right answer is always 7.
        *[("a", 1, 7, 0.1), ("a", 1, 7, 0.1), ("a", 1, 5, 0.9)],  # First, by its votes
        *[("a", 2, 5, 0.9), ("a", 2, 7, 0.8)],  # Second, by confidence
        *[("b", 1, 7, 0.1), ("b", 1, 5, 0.2), ("b", 1, 6, 0.3)],  # Third
    ]
    tasks, inputs, guesses, confidence = zip(*ballots)
    names = [f"{task}|||t{i}|||{SAME_COLOURS}" for i, task in enumerate(tasks)]
    puzzles = [(canvas([[colour]]), canvas([[7]])) for colour in inputs]
    result = votes.pass_at_k(names, puzzles, [canvas([[g]]) for g in guesses], confidence)
    assert result == {"tasks": 2, "pass@1": 0.25, "pass@2": 0.5}


@pytest.mark.parametrize(
    "file, content, cause",
    [
        ("test/all__puzzle_identifiers", [1, 3], "row 8: no training row has its identifier"),
        ("train/all__puzzle_identifiers", [1], "must hold a number from 0 for each puzzle"),
        ("train/all__puzzle_indices", [0, 5, 9], "must rise from 0 to 112"),
        ("train/all__group_indices", [0, 0, 2], "must rise from 0 to 2"),
    ],
)
def test_a_folder_whose_parts_disagree_is_refused(file, content, cause):
    two_tasks()
    np.save(f"arc/{file}.npy", content)
    assert cause in refusal(f"{URM} --data arc")


@needs_shared
def test_every_cell_of_a_larger_answer_is_seen_and_counts_in_stopping():
    data = load(SHARED / "data/user-cases/arc-answer-larger")
    model = small(data.task, memory_tokens=0, segments=2)
    thought, trace = model(data.test[:1, 0])
    assert (trace["attention"][..., 8:] > 0).all()
    unsure = thought._replace(logits=(100 * thought.logits).at[:, 15].set(0))
    close(model.confidence(data.test[:1, 0], unsure), [1 / data.task.vocab])
