"""Carried state, the pool and hints."""

import dataclasses
import itertools
import shutil

import jax
import numpy as np
import pytest
from conftest import PUZZLES

import utm
from test_utm import (
    close,
    command,
    configure,
    forward,
    outcome,
    refusal,
    small,
    unfinished,
)
from utm_extras.data.generated import easy_sudoku
from utm_extras.data.sudoku import breaks_rules
from utm_extras.models import carried as carrying
from utm_extras.training.symmetry import augment, augment_batch

HINTED = dict(preset="laptop", memory_tokens=0, layers=1, max_ponder_steps=2, test_loops=17)
HINTED |= dict(forward_only_loops=1)


def states(config, count):
    """The states before and after each of the first steps."""
    data = utm.load_data(config)
    parts = utm.recipe(config)
    step = jax.jit(parts.train_step)
    state = jax.jit(lambda: parts.initial_state(config, data))()
    history = [jax.tree.map(np.array, state)]
    for puzzles in itertools.islice(utm.batches(config, data, 0), count):
        state, _ = step(state, puzzles)
        history.append(jax.tree.map(np.array, state))
    return list(itertools.pairwise(history))


@pytest.mark.parametrize("flags", ["", "--no-hints --state_noise 0.1"])
def test_the_pool_is_visited_in_turn_and_refilled(carried, flags):
    config = configure(f"{carried[0]} {flags}")
    pairs = states(config, 24)
    originals = {puzzle.tobytes() for puzzle in PUZZLES}
    for i, (old, new) in enumerate(pairs):
        turn = i % 3
        assert (old.pool.h != new.pool.h).any((1, 2, 3)).tolist() == [j == turn for j in range(3)]
        same = (old.pool.puzzles == new.pool.puzzles).all((2, 3))
        np.testing.assert_array_equal(same[turn], old.pool.stays[turn])
        assert not originals & {puzzle.tobytes() for puzzle in new.pool.puzzles[turn]}  # Augmented
    assert 0.4 < np.mean([new.pool.stays for _, new in pairs[3:]]) < 0.9

    stays = old.pool.stays[turn]
    assert stays.any()
    if config.hints:
        close(new.pool.t[turn], stays * old.pool.t[turn] + new.pool.pace[turn])
        assert (new.pool.t[new.pool.stays] < 1).all()
    else:  # Only carried states get noise.
        h = old.pool.h[turn] * stays[:, None, None]
        model = jax.device_put(old.model)
        quiet, _ = model.given(h=h).ponder(new.pool.puzzles[turn, :, 0], 2)
        noisy = np.abs(quiet.h - new.pool.h[turn]).max((1, 2)) > 1e-3
        assert noisy.tolist() == stays.tolist()


def test_a_hint_goes_from_noise_to_the_answer_and_only_to_blanks():
    key = jax.random.key(0)
    hints = [
        carrying.training_hint(key, PUZZLES[i : i + 2, 1], np.array([0, 1]), 9) for i in (0, 2)
    ]
    np.testing.assert_array_equal(hints[0][0], hints[1][0])
    close(hints[0][0].std(), 1, 0.05)
    close(hints[0][1], np.eye(9)[PUZZLES[1, 1] - 2])
    added = small(**HINTED).embed_hint(PUZZLES[:2, 0], hints[0])
    np.testing.assert_array_equal(added.any(axis=2), PUZZLES[:2, 0] == utm.BLANK)


@pytest.mark.parametrize("flags", [{}, dict(candidates=False, hidden_size=12, num_heads=3)])
def test_a_prediction_depends_on_its_question_alone(flags):
    """Not on its answer, its batch or its place there. It stops when it alone is sure."""
    _, trace = forward(small(**HINTED | flags), PUZZLES[:11, 0])
    by_segment = trace["logits"][3::4]
    confidence = jax.nn.softmax(by_segment).max(-1).min(-1)  # (4, 11)
    threshold = float(np.sort(confidence[:2].max(0))[4:6].mean())
    stop = np.r_[confidence[:3] >= threshold, np.ones((1, 11), bool)].argmax(0)
    expected = np.array(by_segment[stop, np.arange(11)].argmax(-1), "uint8")
    assert len(set(stop)) > 1

    for batch_size, answers in ((4, PUZZLES[:11, 1]), (3, expected), (3, 0 * expected)):
        model = small(**HINTED | flags, stop_confidence=threshold, batch_size=batch_size)
        scores, _ = carrying.predict(model, np.stack([PUZZLES[:11, 0], answers], axis=1))
        np.testing.assert_array_equal(scores["guess"], expected)
        np.testing.assert_array_equal(scores["mean_loops"], 4 * stop + 4)
    thought, _ = forward(model, PUZZLES[:11, 0])  # model(tokens) gives eval's answers.
    np.testing.assert_array_equal(thought.logits.argmax(-1), expected)
    np.testing.assert_array_equal(thought.steps.max(axis=1), scores["mean_loops"])


def test_test_noise_is_fresh_in_each_segment_and_as_large_as_asked():
    assert np.abs(carrying.noise_hint(0, 9) - carrying.noise_hint(1, 9)).mean() > 0.5
    logits = [forward(small(**HINTED, test_noise=x), PUZZLES[:1, 0])[0].logits for x in (0.0, 1.0)]
    assert np.abs(logits[0] - logits[1]).max() > 0.01


def test_fatigue_backs_a_new_guess_opposes_an_old_one_and_forgets_the_last_puzzle():
    model = small(**HINTED, test_noise=0.0)
    thought, _ = model.start(PUZZLES[:1, 0])
    thought = thought._replace(logits=thought.logits.at[..., utm.FIRST_DIGIT].set(9))
    habit = carrying.no_habits(thought)
    leads = []  # Of the digit that it believes in, over another
    for age in [*range(12), 0, 1]:
        informed, habit = model.carrying(thought, habit, np.array([age]))
        leads.append(float(informed.inputs.hint[0, 0, 0] - informed.inputs.hint[0, 0, 1]))
    assert leads[0] == 0
    assert leads[1] > 1 > -1 > leads[11]
    assert leads[12:] == leads[:2]


def test_it_resumes_bit_for_bit(carried):
    unfinished(carried[1])
    command("--run_dir run")
    assert outcome("run") == outcome(carried[1])


def test_other_test_noise_tests_the_same_weights(carried):
    shutil.copytree(carried[1], "run")
    before = utm.Run("run").read("result.json")
    assert command("--run_dir run --test_noise 2")["loss"] != before["loss"]
    assert outcome("run") == outcome(carried[1])


def test_the_laptop_preset_learns_sudoku():
    config = configure("--preset laptop --data mini --steps 200 --hidden_size 16 --pool 8")
    result = utm.train(dataclasses.replace(config, test_puzzles=64, test_loops=32))
    assert result["exact_match"] > 0.9
    assert result["by_loops"][max(result["by_loops"], key=int)] == result["exact_match"]


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--preset demo --epochs 1", "give --steps, not --epochs"),
        ("--data demo --segments 4", "give --steps, not --epochs"),
        ("--preset demo --router_init_bias 0", "--router_init_bias does nothing without ACT"),
        ("--data demo --pool 4", "--pool does nothing"),
        ("--data demo --context 4", "--context does nothing"),
        ("--preset demo --fatigue 1", "--fatigue does nothing"),
        ("--preset demo --triads", "--triads does nothing"),
        ("--preset demo --test_noise 0.1", "--test_noise does nothing"),
        ("--data demo --memory_tokens 0 --blind_memory", "--blind_memory does nothing"),
        ("--data demo --disable_act --ponder_lambda 0.1", "--ponder_lambda does nothing"),
        ("--data demo --lambda_warmup_steps 5", "--lambda_warmup_steps does nothing"),
        ("--data demo --epochs 2 --steps 5", "--epochs does nothing"),
        ("--data demo --forward_only_loops 2", "the embeddings get no gradient"),
        ("--preset laptop --data demo --no-inject_input", "the embeddings get no gradient"),
        ("--preset laptop --mlp convswiglu", "cannot go with"),
        ("--optimizer sgd", "--optimizer must be one of"),
        ("--hints", "--hints needs --segments"),
        ("--positions houses", "--memory_tokens 0"),
        ("--preset laptop --no-candidates --num_heads 4", "multiple of 3"),
        ("--preset laptop --data demo --num_heads 1", "--num_heads does nothing"),
    ],
)
def test_a_flag_does_what_it_says_or_is_refused(flags, cause):
    assert cause in refusal(flags)


@pytest.mark.parametrize("side", [6, 9])
def test_augmentation_keeps_a_puzzle_valid_and_moves_cells_everywhere(side):
    [puzzle] = easy_sudoku(side, tries=9, held_out=1).test
    augment_many = jax.jit(jax.vmap(augment, in_axes=(0, None)))
    keys = jax.random.split(jax.random.key(0), 1000)
    questions, answers = np.array(augment_many(keys, puzzle)).swapaxes(0, 1)
    assert not breaks_rules(answers).any()
    assert ((questions == answers).sum(axis=1) == (puzzle[0] != utm.BLANK).sum()).all()

    two_in_a_row = np.full_like(puzzle, utm.BLANK)
    two_in_a_row[0, :2] = (2, utm.PAD)
    moved = np.array(augment_many(keys, two_in_a_row))[:, 0]
    clue = moved.argmax(axis=1)
    same_row = clue // side == moved.argmin(axis=1) // side
    assert set(clue) == set(range(side * side))
    assert set(moved.max(axis=1)) == set(range(2, 2 + side))
    assert set(same_row) == ({True, False} if side == 9 else {True})  # Only 9 x 9 can transpose.


def test_the_seed_and_the_step_change_the_augmentation():
    configs = [utm.Config(augment=True, seed=seed) for seed in (0, 1)]
    first, *others = (
        augment_batch(configs[i], PUZZLES[:1], n) for i, n in ((0, 0), (1, 0), (0, 1))
    )
    assert all((first != other).mean() > 0.5 for other in others)
