"""The related models: each part against its formula, and each preset at a task."""

import math
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
from conftest import PUZZLES, write_csv

import utm
from test_utm import (
    HERE,
    SHARED,
    TINY,
    assert_parity,
    close,
    command,
    configure,
    edit,
    forward,
    gradient,
    model_of,
    needs_shared,
    refusal,
    small,
)
from utm_extras.data.grids import houses
from utm_extras.data.task import BYTES, Task
from utm_extras.models import variants
from utm_extras.models.positions import places
from utm_extras.scoring import scores
from utm_extras.settings import Settings
from utm_extras.training import update

X = np.random.default_rng(0).normal(size=(2, 5, 16)).astype("float32")
HOUSES = dict(positions="houses", memory_tokens=0, hidden_size=12, num_heads=3)


def silu(x):
    return x / (1 + np.exp(-x))


def weights(module):
    return jax.device_get(utm.named(module))


def test_convswiglu():
    mlp = small(mlp="convswiglu").layers[0].mlp
    w = weights(mlp)
    a = silu(X @ w["gate"]) * (X @ w["up"])
    w0, w1, bias = w["conv"][:, 0]
    c = [(w0 * a[:, i - 1] if i else 0) + w1 * a[:, i] + bias for i in range(5)]
    close(mlp(X), silu(np.stack(c, axis=1)) @ w["down"])


@pytest.mark.parametrize(
    "name, activate",
    [("relu", lambda x: x.clip(0)), ("leaky_relu2", lambda x: np.where(x > 0, x, x / 2) ** 2)],
)
def test_the_mlps_without_a_gate(name, activate):
    mlp = small(mlp=name).layers[0].mlp
    w = weights(mlp)
    assert w.keys() == {"up", "down"}
    close(mlp(X), activate(X @ w["up"]) @ w["down"])


def test_sinusoids_of_the_position_and_the_loop_replace_rope():
    model = small(positions="sinusoid", step_signal="sinusoid", hidden_size=4, memory_tokens=1)
    context = model.start(PUZZLES[:1, 0, :3])[1]

    def signal(n):
        return np.array([math.sin(n), math.sin(n / 100), math.cos(n), math.cos(n / 100)])

    added = model.loop_input(0 * context.x, np.array(3), context)
    close(added[0], [signal(position) + signal(3) for position in (0, 0, 1, 2)])
    assert not context.angles.any()


def test_positions_count_from_the_offset_and_from_both_ends_of_each_row():
    model = small(positions="both_ends", hidden_size=4, memory_tokens=0)
    signal = (
        model.given(offsets=np.array([0, 10])).start(np.array([[5, 6, 7], [5, 6, 0]]))[1].signal
    )
    close(signal[0, :, ::2], np.sin([[0, 2], [1, 1], [2, 0]]))
    close(signal[1, :2, ::2], np.sin([[10, 11], [11, 10]]))


def test_offsets_are_drawn_for_each_row_and_step_in_training_only():
    model = small(positions="sinusoid", position_offsets=50)
    twins = PUZZLES[[0, 0], :, :9]
    logits = jax.jit(lambda step: update.loss_fn(model, twins, step)[1][1].logits)
    assert np.abs(logits(0)[0] - logits(0)[1]).max() > 0.01
    assert np.abs(logits(0) - logits(1)).max() > 0.01
    without = small(positions="sinusoid")
    close(forward(model, twins[:, 0])[0].logits, forward(without, twins[:, 0])[0].logits)


def test_ut_carries_reversal_over_to_twice_the_length():
    runpy.run_path(HERE / "docs/write_strings.py")
    flags = f"--preset ut {TINY} --memory_tokens 0 --hidden_size 64"
    flags += " --batch_size 32 --steps 600 --lr 3e-3 --warmup_steps 100 --data reverse"
    folder = command(flags)["run_dir"]
    longer = command(f"eval {folder} --data reverse/40.csv --test_puzzles 64")
    assert longer["cell_accuracy"] > 0.9


def test_shared_keys_and_values_are_full_attention_with_copied_weights():
    shared = small(num_heads=4, kv_heads=2)
    copied = utm.named(shared)
    for name in ("layers.0.attention.key", "layers.0.attention.value"):
        assert copied[name].shape == (16, 8)
        copied[name] = copied[name].reshape(16, 2, 4)[:, [0, 0, 1, 1]].reshape(16, 16)
    full = edit(small(num_heads=4), copied)
    close(forward(shared, PUZZLES[:1, 0])[0].logits, forward(full, PUZZLES[:1, 0])[0].logits)
    assert "must divide" in refusal("--kv_heads 3")


def test_tied_embeddings_read_the_output():
    model = small(tie_embeddings=True, disable_act=True, memory_tokens=0)
    thought, _ = forward(model, PUZZLES[:1, 0])
    normalised = thought.h / np.sqrt((thought.h**2).mean(-1, keepdims=True))
    close(thought.logits, normalised @ model.embedding.token[...].T)
    assert "head.kernel" not in utm.named(model)


def test_grid_rope_follows_row_column_and_box():
    angles = small(positions="grid").start(PUZZLES[:1, 0])[1].angles
    cell = 2 + 9 * 4 + 7  # After two memory tokens: row 4, column 7, box 5
    close(angles[cell], 2 * np.pi / 9 * np.array([4, 7, 5, 2 * 4]))
    assert not angles[:2].any()


def test_post_norm_and_injection():
    flags = dict(post_norm=True, norm="rms", inject_input=True, step_signal="none")
    model = small(**flags, disable_act=True, max_ponder_steps=2)
    layer = model.layers[0]
    context = model.start(PUZZLES[:1, 0])[1]

    def rms(x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)

    h = 0
    for _ in range(2):
        h = h + context.x
        h = rms(h + layer.attention(h, context)[0])
        h = rms(h + layer.mlp(h))
    close(forward(model, PUZZLES[:1, 0])[0].h, h)


def test_blind_memory_tells_no_position_and_leaves_rope_between_cells():
    context = small().start(PUZZLES[:1, 0, :3])[1]
    _, seeing = small().layers[0].attention(X[:1], context)
    _, blind = small(blind_memory=True).layers[0].attention(X[:1], context)
    context.angles *= 0
    _, unturned = small().layers[0].attention(X[:1], context)
    close(blind[:, :2], unturned[:, :2])
    close(blind[:, 2:, 0] / blind[:, 2:, 1], unturned[:, 2:, 0] / unturned[:, 2:, 1])
    close(blind[:, 2:, 3] / blind[:, 2:, 4], seeing[:, 2:, 3] / seeing[:, 2:, 4])


@pytest.mark.parametrize("side", [6, 9])
def test_house_heads_are_attention_under_a_mask(side):
    q, k, v = np.random.default_rng(0).normal(size=(3, 2, 3, side * side, 4)).astype("float32")
    house = houses(side)
    mask = (house[:, :, None] == house[:, None]) & ~np.eye(side * side, dtype=bool)
    attention = small(**HOUSES).layers[0].attention
    context = utm.Context(q[:, 0], 0, 4)
    context.angles *= 0
    context.mask = mask
    ours = jax.jit(attention.attend)(q, k, v, None)
    for actual, expected in zip(ours, utm.Attention.attend(attention, q, k, v, context)):
        close(actual, expected)


def candidate_model():
    flags = dict(preset="laptop", memory_tokens=0, layers=1, forward_only_loops=0)
    return small(**flags, test_loops=8, test_noise=0.0)


@pytest.mark.parametrize("side", [6, 9])
def test_a_candidate_reads_the_others_of_its_houses_and_triads(side):
    pooling = candidate_model().layers[0].attention
    w = weights(pooling)
    x = np.random.default_rng(0).normal(size=(side * side, side, 16)).astype("float32")
    values = np.exp(x @ w["value"])
    cell = 2 * side + 4
    digit = 3
    others = [np.delete(values[cell], digit, axis=0)]
    row, column, box = houses(side)
    for kind in (row, column, box, side * box + row, side * box + column):
        others.append(values[(kind == kind[cell]) & (np.arange(len(kind)) != cell), digit])
    parts = [house[:, 4 * i : 4 * i + 4].mean(axis=0) for i, house in enumerate(others)]
    y, _ = jax.jit(pooling)(x[None], None)
    close(y[0, cell, digit], np.log(np.concatenate(parts) + 1e-3) @ w["out"], 1e-3)


def test_candidates_treat_all_digits_alike():
    relabel = np.array([0, 1, 5, 2, 3, 4, 10, 9, 8, 7, 6])
    questions = np.stack([PUZZLES[0, 0], relabel[PUZZLES[0, 0]]])
    _, trace = forward(candidate_model(), questions)
    before, after = trace["logits"][1]
    assert before[:, 2:].std(axis=1).min() > 0.001
    close(after[:, relabel], before)


def test_forward_only_loops_get_no_gradient():
    _, _, grads = gradient(small(forward_only_loops=2, disable_act=True), PUZZLES[:2])
    assert np.any(grads.step_embedding[...], axis=1).tolist() == [False, False, True, True]


def test_no_position_sees_the_future():
    model = small(BYTES, preset="lm", mlp="convswiglu", disable_act=False)
    tokens = np.random.default_rng(0).integers(1, 257, (1, 12)).repeat(12, 0)
    tokens[np.arange(1, 12), np.arange(1, 12)] = 7  # Row i differs from row 0 at position i.
    logits = np.array(forward(model, tokens)[0].logits)
    changed = np.abs(logits - logits[0]).max(-1) > 1e-5
    assert not np.tril(changed, -1).any()
    assert changed[1:, -1].all()


def test_padding_changes_nothing_even_for_a_model_that_never_met_any():
    puzzles = PUZZLES[:2, :, :9]
    padded, _ = scores.predict(small(), np.pad(puzzles, [(0, 0), (0, 0), (0, 5)]))
    plain, _ = scores.predict(small(), puzzles)
    close(padded["loss"], plain["loss"])


@needs_shared
def test_a_padded_batch_matches_the_authors_code():
    case = np.load(SHARED / "parity/padded.npz")
    assert_parity(model_of(case, Task(sudoku=False, padded=True), augment=False), case)


def test_digits_of_one_place_value_share_a_position():
    question = np.array([[3, 4, 2, 5, 6, 1, 0]])  # "01+23", a blank and padding
    place, number = places(question, "+0123")
    assert (place[0, :5].tolist(), number[0, :5].tolist()) == ([0, 1, 2, 0, 1], [0, 0, 0, 1, 1])

    task = Task(7, "+0123", sudoku=False, padded=True)
    model = small(task, positions="places", memory_tokens=0)
    _, trace = forward(model, np.array([[3, 4, 5, 6, 2, 3, 4, 5, 6, 0]]))
    assert np.flatnonzero(trace["attention"][0, 0, 0]).tolist() == [0, 1, 2, 5, 6, 7]
    assert np.isfinite(trace["logits"]).all()


def test_a_cell_reads_its_four_neighbours_and_nothing_past_the_edge():
    mix = small(positions="neighbours", memory_tokens=0).layers[0].attention
    x = np.zeros((2, 9, 16), "float32")
    x[0, 4] = x[1, 2] = 1
    reached = np.abs(mix(x, None)[0]).any(axis=2)
    assert [np.flatnonzero(row).tolist() for row in reached] == [[1, 3, 5, 7], [1, 5]]


def test_the_variant_model_with_no_variant_is_the_papers():
    paper = small()
    shapes = jax.eval_shape(
        lambda: variants.Model(Settings(**vars(paper.config)), Task(), utm.nnx.Rngs(0))
    )
    same = edit(shapes, utm.named(paper))
    close(forward(same, PUZZLES[:2, 0])[0].logits, forward(paper, PUZZLES[:2, 0])[0].logits)


def test_the_fast_preset_lowers_for_a_tpu_with_a_small_pool():
    config = utm.Config(preset="fast", dtype="bfloat16")
    parts = utm.recipe(config)
    data = utm.Data(Task(), *np.ones((2, 256, 2, 81), "uint8"))
    state = jax.eval_shape(lambda: parts.initial_state(config, data))
    step = jax.jit(parts.train_step).trace(state, data.train)
    assert "bf16" in step.lower(lowering_platforms=("tpu",)).as_text()
    state, _ = step.out_info
    assert state.pool.h.size * state.pool.h.dtype.itemsize < 0.2 * 2**30


LEARN = f"{TINY} --hidden_size 32 --batch_size 32 --test_puzzles 0 --layers 1"
LEARN += " --steps 200 --lr 1e-2 --warmup_steps 20"


def test_the_demo_preset_learns_what_needs_attention(tmp_path):
    """To swap the first and last letters of words that it has not seen."""
    letters = np.random.default_rng(0).choice(list("abcd"), (900, 5))
    rows = [f"{w},{w[-1]}{w[1:-1]}{w[0]}" for w in dict.fromkeys(map("".join, letters))]
    data = write_csv(tmp_path, rows[50:], rows[:50])
    result = utm.train(configure(f"--preset demo --pool 4 {LEARN} --data {data}"))
    assert result["exact_match"] > 0.9


def test_the_language_model_learns_what_the_last_byte_cannot_tell():
    Path("a.txt").write_text("a b " * 500)  # After a space, a bigram can only toss a coin.
    result = utm.train(configure(f"--preset lm {LEARN} --data a.txt --context 16"))
    assert result["bits_per_byte"] == pytest.approx(result["loss"] / math.log(2))
    assert result["bits_per_byte"] < 0.25
    assert result["bigram_bits"] == pytest.approx(0.5, abs=0.02)
    [carried_on] = utm.solve(result["run_dir"], "a b a", length=27, temperature=0)
    assert carried_on.grid == "a b " * 8
