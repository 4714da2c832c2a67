"""Tests of utm.py. Those that need reference files look in $UTM_SHARED, and skip without it."""

import argparse
import dataclasses
import functools
import itertools
import json
import logging
import math
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

# Compiling is most of the cost here, and tiny models do not need fast code.
os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
os.environ |= {"MPLBACKEND": "agg", "HF_HUB_OFFLINE": "1"}

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import utm

HERE = Path(__file__).parent
SHARED = Path(os.environ["UTM_SHARED"]).resolve() if os.getenv("UTM_SHARED") else None
needs_shared = pytest.mark.skipif(not SHARED, reason="UTM_SHARED is not set")
seeded = settings(derandomize=True, deadline=None, max_examples=25, database=None)

SMALL = dict(hidden_size=16, num_heads=2, memory_tokens=2, max_ponder_steps=4)
TINY = "--hidden_size 16 --num_heads 2 --memory_tokens 2 --max_ponder_steps 2 --batch_size 4"
TINY += " --test_puzzles 6 --eval_puzzles 0"
RUN = f"{TINY} --data demo --augment --steps 40 --warmup_steps 5 --lr 3e-3 --log_interval 4"
RUN += " --checkpoint_interval 10 --eval_interval 20 --eval_puzzles 6"
PUZZLES = utm.generate_sudoku(side=9, tries=90, held_out=1).train
ALONE = "sys.modules['utm_extras'] = None"  # As if only utm.py had been copied


# Helpers


def text(tokens):
    return "".join("..123456789"[token] for token in tokens)


def configure(flags):
    return utm.Config(**utm.parse(argparse.ArgumentParser(), flags.split()))


@functools.cache
def small(task=None, **changes):
    """A small model with every weight random, so that no term hides behind a 0 or a 1."""
    config = utm.Config(**SMALL | changes)
    random = np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: utm.make_model(config, task or utm.Task()))
    return jax.tree.map(lambda x: jnp.array(random.normal(0, 0.4, x.shape), "float32"), shapes)


def edit(model, changes):
    weights = utm.named(model) | {name: jnp.array(x, "float32") for name, x in changes.items()}
    return jax.tree.structure(model).unflatten(weights.values())


@functools.partial(jax.jit, static_argnames="loops")
def forward(model, questions, loops=0):
    return model(questions, loops)


@jax.jit
def gradient(model, puzzles):
    """The loss, the metrics and the gradients."""
    (loss, (metrics, _)), grads = jax.value_and_grad(utm.loss_fn, has_aux=True)(model, puzzles, 0)
    return loss, metrics, grads


def close(a, b, tolerance=1e-4):
    np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance * np.abs(b).max() + 1e-9)


def command(flags):
    return utm.run_command(flags.split())


def refusal(flags):
    """The one line with which the command line refuses these flags."""
    with pytest.raises(SystemExit) as stop:
        command(flags)
    assert stop.value.code.startswith("utm: ")
    assert "\n" not in stop.value.code
    return stop.value.code


def launch(flags, prelude="", script=HERE / "utm.py", **env):
    """`python utm.py FLAGS` in a process of its own, after some Python."""
    code = f"import os, runpy, signal, sys\n{prelude}\n"
    code += f"sys.argv[0] = {str(script)!r}\nrunpy.run_path(sys.argv[0], run_name='__main__')"
    return subprocess.Popen(
        [sys.executable, "-c", code, *flags.split()],
        env=os.environ | {"PYTHONPATH": str(HERE)} | env,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, status=0):
    """All that the process printed."""
    out, errors = process.communicate(timeout=150)
    assert process.returncode == status, errors
    return out + errors


def outcome(folder):
    """All that a run computed: its metrics, and the checksums of its last state."""
    notes = json.loads(Path(folder, "checkpoints/40/_CHECKPOINT_METADATA").read_text())
    return utm.Run(folder).history(), notes["custom_metadata"]["checksums"]


def unfinished(folder):
    """A copy of a run of 40 steps as it stood at step 30, in the folder `run`."""
    shutil.copytree(folder, "run", ignore=shutil.ignore_patterns("40", "result.json"))


@pytest.fixture(scope="session", autouse=True)
def caches(tmp_path_factory):
    """Compiled programs are shared by all the tests' processes."""
    folder = tmp_path_factory.getbasetemp()
    folder = (folder.parent if os.getenv("PYTEST_XDIST_WORKER") else folder) / "cache"
    os.environ |= {"UTM_CACHE": str(folder), "HF_HOME": str(folder)}
    options = {"compilation_cache_dir": str(folder), "persistent_cache_min_compile_time_secs": 0}
    for name, value in options.items():
        jax.config.update(f"jax_{name}", value)
        os.environ[f"JAX_{name.upper()}"] = str(value)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """The finished folder of the flags in RUN."""
    folder = tmp_path_factory.mktemp("run")
    utm.train(configure(f"{RUN} --run_dir {folder}"))
    return folder


# Parity with the paper

NAMES = {  # From the names in the reference files to ours
    **{name: f"layers.0.attention.{name}" for name in ("query", "key", "value")},
    **{name: f"layers.0.mlp.{name}" for name in ("gate", "up", "down")},
    **{f"{name}_gain": f"layers.0.attention.{name}_norm.scale" for name in ("query", "key")},
    **{f"{name}_embedding": f"embedding.{name}" for name in ("token", "type")},
    **{f"{name}_weight": f"{name}.kernel" for name in ("head", "router")},
    **{f"{name}_bias": f"{name}.bias" for name in ("head", "router")},
    **{f"{name}_derf_alpha": f"layers.0.{name}_norm.alpha" for name in ("attention", "mlp")},
    **{f"{name}_derf_shift": f"layers.0.{name}_norm.shift" for name in ("attention", "mlp")},
    **{f"{name}_rms_gain": f"layers.0.{name}_norm.scale" for name in ("attention", "mlp")},
    "attention_out": "layers.0.attention.out",
    "memory": "embedding.memory",
    "step_embedding": "step_embedding",
}
# The first holds what Grigory Sapunov's utm-jax (ae4aa0e) computes on two generated puzzles.
BATCHES = [HERE / ".ci/utm-jax-outputs.npz"]
if SHARED:
    BATCHES += [path for path in sorted(SHARED.glob("parity/*")) if "steps" not in path.name]


def arrays_of(case, prefix):
    return {NAMES[key.split("/")[1]]: case[key] for key in case if key.startswith(f"{prefix}/")}


def model_of(case):
    given = json.loads(str(case["config"]))
    flags = {name: value for name, value in given.items() if name in vars(utm.Config())}
    task = utm.Task(padded=not case["inputs"].all())
    return edit(small(task, **flags), arrays_of(case, "weight"))


def assert_weights(tree, expected):
    assert utm.named(tree).keys() == expected.keys()
    for name, x in utm.named(tree).items():
        close(x, expected[name])


@pytest.mark.parametrize("path", BATCHES, ids=lambda path: path.stem)
def test_a_batch_matches_the_authors_code(path):
    case = np.load(path)
    model = model_of(case)
    thought, _ = forward(model, case["inputs"])
    loss, metrics, grads = gradient(model, np.stack([case["inputs"], case["labels"]], axis=1))

    cells = case["inputs"] != utm.PAD
    tokens = np.pad(cells, [(0, 0), (model.config.memory_tokens, 0)], constant_values=True)
    close(thought.logits[cells], case["logits"][cells], 2e-5)
    np.testing.assert_array_equal(thought.steps[tokens], case["steps"][tokens])
    close(loss, case["loss"], 1e-5)
    close(metrics["loss"], case["cross_entropy"], 1e-5)
    if not model.task.padded:
        close(metrics["ponder_cost"], case["ponder_cost"], 1e-5)
    assert_weights(grads, arrays_of(case, "grad"))


@needs_shared
def test_twenty_steps_match_the_authors_code(monkeypatch):
    monkeypatch.setattr(utm, "EMA_WARMUP", 0)  # The plain rule
    case = np.load(SHARED / "parity/adamw_20_steps.npz")
    model = model_of(case)
    config = model.config
    moments = utm.make_optimizer(config, 20).init(model)
    state = utm.TrainState(jnp.int32(0), model, model, moments)
    step = jax.jit(lambda state, puzzles: utm.train_step(state, puzzles, 20))
    for i, puzzles in enumerate(np.stack([case["inputs"], case["labels"]], axis=2)):
        state, metrics = step(state, puzzles)
        weight = config.ponder_lambda * min(1, i / config.lambda_warmup_steps)
        close(metrics["loss"] + weight * metrics["ponder_cost"], case["loss"][i])
    assert_weights(state.model, arrays_of(case, "final"))
    assert_weights(state.ema, arrays_of(case, "ema"))


def equations(weights, puzzle, T=2, H=2, K=4):
    """The paper's model on one puzzle, in float64: logits, steps, and the loss at lambda 0.1."""
    w = {name: np.float64(weights[ours]) for name, ours in NAMES.items() if ours in weights}
    position = np.r_[:T, :81]
    erf = np.vectorize(math.erf)

    def heads(x, name):
        y = (x @ w[name]).reshape(T + 81, H, -1).swapaxes(0, 1)
        if name == "value":
            return y
        y = y / np.sqrt((y**2).mean(-1, keepdims=True) + 1e-6) * w[f"{name}_gain"]
        half = y.shape[-1] // 2
        turn = np.exp(1j * position[:, None] / 10_000 ** (np.arange(half) / half))
        z = (y[..., :half] + 1j * y[..., half:]) * turn
        return np.concatenate([z.real, z.imag], -1)

    def block(u):
        n = erf(w["attention_derf_alpha"] * u + w["attention_derf_shift"])
        q, k, v = (heads(n, name) for name in ("query", "key", "value"))
        a = np.exp(q @ k.mT / np.sqrt(q.shape[-1]))
        u = u + np.hstack(a / a.sum(-1, keepdims=True) @ v) @ w["attention_out"]
        n = erf(w["mlp_derf_alpha"] * u + w["mlp_derf_shift"])
        gate = n @ w["gate"]
        return u + (gate / (1 + np.exp(-gate)) * (n @ w["up"])) @ w["down"]

    h = np.r_[w["memory"], w["token_embedding"][puzzle[0]]]
    h = h + w["type_embedding"][[0] * T + [1] * 81]
    mass, steps, remainder = np.zeros((3, T + 81))
    running = np.ones(T + 81, bool)
    output = 0
    for t in range(K):
        u = block(h + w["step_embedding"][t])
        p = 1 / (1 + np.exp(-u @ w["router_weight"] - w["router_bias"]))[:, 0]
        halts = running & ((mass + p >= 0.95) | (t == K - 1))
        weight = np.where(halts, 1 - mass, p * running)
        output += weight[:, None] * u
        mass += weight
        steps += running
        remainder += weight * halts
        running &= ~halts
        h = np.where(running[:, None], u, h)
    logits = output[T:] @ w["head_weight"] + w["head_bias"]
    entropy = np.log(np.exp(logits).sum(1)) - logits[np.arange(81), puzzle[1]]
    return logits, steps, entropy.mean() + 0.1 * (steps + remainder).mean()


def test_parity_with_the_equations():
    model = small(ponder_lambda=0.1)
    weights = jax.device_get(utm.named(model))
    logits, steps, expected = equations(weights, PUZZLES[0])
    thought, _ = forward(model, PUZZLES[:1, 0])
    loss, _, grads = gradient(model, PUZZLES[:1])
    assert len(set(steps)) > 1
    np.testing.assert_array_equal(thought.steps[0], steps)
    close(thought.logits[0], logits)
    close(thought.mass, 1, 1e-6)
    close(loss, expected)

    random = np.random.default_rng(1)
    for name, grad in utm.named(grads).items():
        nudge = 1e-7 * random.normal(size=grad.shape)
        _, _, nudged = equations(weights | {name: weights[name] + nudge}, PUZZLES[0])
        close(1e7 * np.sum(grad * nudge), 1e7 * (nudged - expected), 5e-3)


# The model


def test_default_size_and_deep_start():
    model = jax.jit(lambda: utm.make_model(utm.Config(), utm.Task()))()
    hard = np.where(np.arange(81) % 4, utm.BLANK, PUZZLES[:1, 1])  # 21 clues
    assert type(model) is utm.Model  # Whether or not the extras are there
    assert optax.tree.size(model) == 3_177_612
    assert forward(model, hard)[0].steps.mean() > 17.5
    assert 1.9 < forward(edit(model, {"router.bias": [0]}), hard)[0].steps.mean() < 2.5


def test_the_ponder_gradient_comes_from_the_remainder_alone():
    def costs(bias):
        model = edit(small(ponder_lambda=1), {"router.bias": bias})
        loss, (metrics, _) = utm.loss_fn(model, PUZZLES[:2], 0)
        return metrics["mean_halt"], loss - metrics["loss"]

    small(ponder_lambda=1)
    of_steps, of_cost = jax.jit(jax.jacfwd(costs))(jnp.array([-1.0]))
    assert of_steps == 0
    assert of_cost < -0.01


def test_lambda_warms_up():
    model = small(ponder_lambda=0.5, lambda_warmup_steps=10)
    loss_fn = jax.jit(utm.loss_fn)
    for step, weight in ((0, 0), (5, 0.25), (99, 0.5)):
        loss, (metrics, _) = loss_fn(model, PUZZLES[:2], step)
        close(loss, metrics["loss"] + weight * metrics["ponder_cost"])


def test_skipping_changes_nothing_and_a_trace_shows_only_loops_that_ran():
    model = edit(small(), {"router.kernel": np.zeros((16, 1)), "router.bias": [0.5]})
    short, brief = model.ponder(PUZZLES[:2, 0], 4)
    full, trace = forward(model, PUZZLES[:2, 0])
    assert (brief["p"] > 0).tolist() == [True, True, False, False]
    assert "logits" not in brief
    close(short.logits, full.logits, 1e-6)
    close(trace["p"], np.full((4, 2, 83), jax.nn.sigmoid(0.5)))
    assert trace["logits"][2:].std(axis=-1).min() > 0.1
    close((trace["w"][:, :, 2:, None] * trace["logits"]).sum(axis=0), full.logits)


def test_only_a_cell_embedding_tells_equal_cells_apart():
    blank = np.full((1, 81), utm.BLANK)
    without, _ = forward(small(memory_tokens=0), blank)
    told, _ = forward(small(memory_tokens=0, cell_embedding=True), blank)
    memory, _ = forward(small(), blank)
    assert without.logits.std(axis=1).max() < 1e-4
    assert told.logits.std(axis=1).min() > 0.01
    assert memory.logits.std(axis=1).max() > 0.001  # And memory, by RoPE


def test_sizes_follow_their_flags():
    model = small(hidden_size=24, layers=3, mlp_ratio=2.0, max_ponder_steps=7, memory_tokens=5)
    assert [layer.mlp.up.shape for layer in model.layers] == [(24, 48)] * 3
    assert model.step_embedding.shape == (7, 24)
    assert model.embedding.memory.shape == (5, 24)


# What makes it fast


@pytest.mark.parametrize("backend", ["cpu", "tpu"])  # They rematerialise differently.
def test_bfloat16_is_close_to_float32(backend, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    _, _, exact = gradient(small(disable_act=True, dtype="float32", run_dir=backend), PUZZLES[:2])
    _, _, rough = gradient(small(disable_act=True, dtype="bfloat16", run_dir=backend), PUZZLES[:2])
    exact = exact.layers[0].mlp.up[...]
    rough = rough.layers[0].mlp.up[...]
    assert 1e-4 < np.abs(exact - rough).mean() / np.abs(exact).mean() < 0.05


def test_fused_attention_masks_its_own_padding(monkeypatch):
    attend = jax.nn.dot_product_attention

    def stand_in(q, k, v, implementation, **options):
        assert implementation == "cudnn"
        assert q.shape[1] == k.shape[1] == 8
        return attend(q, k, v, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    q, k, v = np.random.default_rng(0).normal(size=(3, 2, 2, 7, 4)).astype("float32")
    close(jax.jit(utm.fused_attention)(q, k, v), jax.nn.softmax(q @ k.mT / 2) @ v)


@pytest.mark.parametrize(
    "platform, version, capability, dtype",
    [
        ("tpu", "libtpu", None, "bfloat16"),
        ("gpu", "PJRT C API\ncuda 13000", "9.0", "bfloat16"),
        ("gpu", "PJRT C API\ncuda 12080", "7.5", "float32"),
        ("gpu", "rocm 6", "gfx942", "float32"),
    ],
)
def test_bfloat16_is_chosen_only_where_native(platform, version, capability, dtype, monkeypatch):
    client = argparse.Namespace(platform_version=version)
    device = argparse.Namespace(platform=platform, client=client, compute_capability=capability)
    monkeypatch.setattr(jax, "devices", lambda: [device])
    assert utm.native_dtype() == dtype


def trace_step(config, backend, dtype, monkeypatch):
    """The full-size step, as it would be for an accelerator."""
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91200)
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    monkeypatch.setattr(utm, "native_dtype", lambda: dtype)
    data = utm.Data(utm.Task(), PUZZLES, PUZZLES)
    state = jax.eval_shape(lambda: utm.initial_state(config, data, 9))
    batch = next(utm.batches(config, data, 0))
    return jax.jit(lambda state, batch: utm.train_step(state, batch, 9)).trace(state, batch)


@pytest.mark.parametrize(
    "backend, dtype", [("tpu", "bfloat16"), ("gpu", "bfloat16"), ("gpu", "float32")]
)
def test_the_full_size_step_lowers_for_accelerators(backend, dtype, monkeypatch):
    step = trace_step(utm.Config(), backend, dtype, monkeypatch)
    program = step.lower(lowering_platforms=("tpu" if backend == "tpu" else "cuda",)).as_text()
    fast = dtype == "bfloat16"
    assert ("bf16" in program) == fast
    assert ("x1408" in program) == fast
    assert ("18x24832x" in program) == fast  # Products kept for all loops would not fit a T4.
    assert ("97x97" not in program) == (fast and backend == "gpu")  # cuDNN stores no weights.


# Optimisers and the EMA


def test_muon_gets_the_matrices_of_the_block():
    model = small(optimizer="muon")
    state = jax.eval_shape(utm.make_optimizer(model.config, 9).init, model)
    names = {name.split(".")[-1] for name in utm.named(state.inner_states["muon"])}
    assert names - {"count", "ns_coeffs"} == {"query", "key", "value", "out", "gate", "up", "down"}


def test_muon_orthogonalises_at_the_scale_of_adamw():
    model = small(optimizer="muon", lr=1.0, warmup_steps=0, weight_decay=0.0)
    optimizer = utm.make_optimizer(model.config, 10)
    updates, _ = jax.jit(lambda m: optimizer.update(m, optimizer.init(m), m))(model)
    spectrum = np.linalg.svd(updates.layers[0].mlp.up[...], compute_uv=False) / (0.2 * 42**0.5)
    assert 0.6 < spectrum.min() < spectrum.max() < 1.25
    head = model.head.kernel[...]  # AdamW's first step is the gradient's sign, and its own decay.
    close(updates.head.kernel[...], -np.sign(head) - 0.01 * head, 1e-3)


def test_the_schedule_and_the_decay():
    optimizer = utm.make_optimizer(utm.Config(lr=0.1, warmup_steps=4, weight_decay=0.5), 12)
    weight = jnp.ones(())
    state = optimizer.init(weight)
    rates = []
    for _ in range(13):
        update, state = optimizer.update(0 * weight, state, weight)  # Only the decay moves it.
        rates.append(-update / 0.5)
    np.testing.assert_allclose(np.array(rates)[::4], [0, 0.1, 0.050005, 1e-5], rtol=1e-3)


def test_the_ema_warms_up_to_the_papers_decay():
    zeros = jax.tree.map(jnp.zeros_like, small())
    ones = jax.tree.map(jnp.ones_like, small())
    for step, share in ((1, 40 / 41), (360, 0.1), (40_000, 0.001), (60_000, 0.001)):
        close(utm.update_ema(zeros, ones, step).head.bias[0], share)


def test_a_short_run_scores_as_its_trained_weights_do():
    flags = "--data demo --hidden_size 32 --num_heads 2 --max_ponder_steps 4 --batch_size 8"
    config = configure(f"{flags} --steps 200 --test_puzzles 64 --eval_puzzles 0")
    result = utm.train(config)
    run = utm.Run(result["run_dir"])
    last, _ = run.restore({"model": run.load()})
    expected = utm.evaluate(last["model"], utm.load_data(config), 64)["cell_accuracy"]
    assert expected > 0.5
    assert result["cell_accuracy"] > expected - 0.02


# Data


def is_valid(answer):
    side = math.isqrt(len(answer))
    houses = [answer[kind == index] for kind in utm.houses(side) for index in range(side)]
    return all(sorted(house) == list(range(2, 2 + side)) for house in houses)


@pytest.mark.parametrize("side", [6, 9])
def test_generated_puzzles_have_one_solution(side):
    house = utm.houses(side)
    peers = (house[:, :, None] == house[:, None]).any(axis=0)
    for question, answer in utm.generate_sudoku(side, tries=20, held_out=5).test:
        grid = question.copy()
        assert is_valid(answer)
        assert (grid == utm.BLANK).mean() > 0.37
        for cell in list(range(side * side)) * 50:  # Fill in only what is forced.
            left = set(range(2, 2 + side)) - set(grid[peers[cell]])
            if grid[cell] == utm.BLANK and len(left) == 1:
                grid[cell] = left.pop()
        assert (grid == answer).all()


def test_no_answer_of_the_mini_test_set_is_trained_on():
    data = utm.load_data(utm.Config(preset="mini"))
    assert data.test.shape == (1024, 2, 36)
    assert not set(map(bytes, data.test[:, 1])) & set(map(bytes, data.train[:, 1]))


@pytest.mark.parametrize("side", [6, 9])
def test_augmentation_keeps_a_puzzle_valid_and_moves_cells_everywhere(side):
    [puzzle] = utm.generate_sudoku(side, tries=9, held_out=1).test
    augment_many = jax.jit(jax.vmap(utm.augment, in_axes=(0, None)))
    keys = jax.random.split(jax.random.key(0), 1000)
    for question, answer in np.array(augment_many(keys, puzzle))[:25]:
        assert is_valid(answer)
        assert (question == answer).sum() == (puzzle[0] != utm.BLANK).sum()

    two_in_a_row = np.full_like(puzzle, utm.BLANK)
    two_in_a_row[0, :2] = (2, utm.PAD)
    moved = np.array(augment_many(keys, two_in_a_row))[:, 0]
    clue = moved.argmax(axis=1)
    same_row = clue // side == moved.argmin(axis=1) // side
    assert set(clue) == set(range(side * side))
    assert set(moved.max(axis=1)) == set(range(2, 2 + side))
    assert set(same_row) == ({True, False} if side == 9 else {True})  # Only 9 x 9 can transpose.


@seeded
@given(st.integers(0, 99), st.integers(4, 30), st.integers(0, 40))
def test_batches_depend_on_seed_and_step_alone(seed, rows, first):
    config = utm.Config(seed=seed, batch_size=4)
    data = utm.Data(utm.Task(), np.arange(rows), PUZZLES)
    whole = list(itertools.islice(utm.batches(config, data, 0), 50))
    resumed = list(itertools.islice(utm.batches(config, data, first), 50 - first))
    np.testing.assert_array_equal(resumed, whole[first:])
    assert len(set(np.concatenate(whole[: rows // 4]))) == rows // 4 * 4


def test_the_seed_changes_weights_batches_and_augmentation():
    data = utm.Data(utm.Task(), PUZZLES, PUZZLES)
    configs = [utm.Config(**SMALL, augment=True, seed=seed) for seed in (0, 1)]
    heads = [utm.first_state(config, data, 9).model.head.kernel[...] for config in configs]
    batches = [next(utm.batches(config, data, 0)) for config in configs]
    augmented = [utm.augment_batch(config, PUZZLES[:1], 0) for config in configs]
    for first, second in (heads, batches, augmented):
        assert (first != second).mean() > 0.5


def test_the_download_reads_answers_as_text(tmp_path, monkeypatch):
    import datasets

    for name, puzzles in (("train", PUZZLES[10:]), ("test", PUZZLES[:10])):
        rows = [f"x,{text(q)},{text(a)},{i}" for i, (q, a) in enumerate(puzzles)]
        Path(f"{name}.csv").write_text("\n".join(["source,question,answer,rating", *rows]))
    load = datasets.load_dataset
    monkeypatch.setenv("UTM_CACHE", "cache")
    monkeypatch.setattr(datasets, "load_dataset", lambda _, **kw: load(str(tmp_path), **kw))
    data = utm.load_data(utm.Config())
    assert data.train.dtype == np.uint8
    np.testing.assert_array_equal(data.train, PUZZLES[10:])
    np.testing.assert_array_equal(data.test, PUZZLES[:10])
    assert data.notes["rating"].tolist() == list(range(10))


# Evaluation


def test_eval_scores_what_the_model_predicts_and_exact_match_is_not_cell_accuracy():
    model = small(disable_act=True, test_loops=6, batch_size=3)
    guesses = np.array(forward(model, PUZZLES[:4, 0])[0].logits.argmax(-1), "uint8")
    guesses[0, 0] = guesses[0, 0] % 10 + 1
    test = np.stack([PUZZLES[:4, 0], guesses], axis=1)
    result = utm.evaluate(model, utm.Data(utm.Task(), test, test))
    assert (result["puzzles"], result["exact_match"], result["max_loops"]) == (4, 0.75, 6)
    assert result["cell_accuracy"] == pytest.approx(1 - 1 / np.count_nonzero(guesses))


# Settings


def test_a_preset_fills_in_and_a_flag_overrides():
    config = configure("--hidden_size 32 --preset mini --epochs 2")
    assert (config.hidden_size, config.memory_tokens, config.steps) == (32, 8, 0)
    assert config.ema_decay == utm.Config.ema_decay == 0.999
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.seed = 1


def test_paths_and_numpy_numbers_become_plain_values():
    config = utm.Config(run_dir=Path("a"), seed=np.int64(3), lr=np.float32(0.5), ponder_lambda=1)
    assert json.loads(json.dumps(vars(config))) == vars(config)
    assert config == utm.Config(run_dir="a", seed=3, lr=0.5, ponder_lambda=1.0)
    with pytest.raises(ValueError, match="--seed must be int"):
        utm.Config(seed=1.5)


def test_help_lists_every_flag_with_the_papers_first(capsys):
    with pytest.raises(SystemExit) as stop:
        command("--help")
    shown = capsys.readouterr().out
    assert stop.value.code == 0
    assert all(f"--{name}" in shown for name in vars(utm.Config()))
    order = ["the paper's model:", "--memory_tokens", "training:", "--lr", "running:", "--run_dir"]
    assert sorted(order, key=shown.index) == order


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--memory_token 4", "--memory_token"),
        ("--num_heads 7", "--num_heads 7 must divide"),
        ("--lr nan", "--lr must be"),
        ("--lr fast", "--lr"),
        ("--optimizer sgd", "--optimizer must be one of"),
        ("--memory_tokens -1", "--memory_tokens must be"),
        ("--data demo --batch_size 9999", "fewer than --batch_size 9999"),
        ("--data demo --disable_act --router_init_bias 0", "--router_init_bias does nothing"),
        ("--data demo --disable_act --ponder_lambda 0.1", "--ponder_lambda does nothing"),
        ("--data demo --lambda_warmup_steps 5", "--lambda_warmup_steps does nothing"),
        ("--data demo --epochs 2 --steps 5", "--epochs does nothing"),
        (f"{RUN} --run_dir /dev/null/run", "/dev/null/run"),
        ("", "download failed"),
        ("eval nowhere", "holds no run"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(flags, cause):
    assert cause in refusal(flags)
    assert not os.listdir()


def test_a_batch_must_divide_over_the_devices(monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 3)
    assert "256 does not divide over 3 devices" in refusal("")


def test_a_missing_gpu_gets_one_line():
    printed = finish(launch("--preset mini", JAX_PLATFORMS="no_such_device"), status=1)
    assert printed.startswith("utm: JAX cannot start")
    assert printed.count("\n") == 1


# Runs


def test_a_run_folder(trained):
    result = utm.Run(trained).read("result.json")
    history = utm.Run(trained).history()
    assert (result["puzzles"], result["steps"], result["device"]) == (6, 40, "1 x cpu")
    assert all(result[f"{name}_seconds"] > 0 for name in ("compile", "train", "eval"))
    assert [line["step"] for line in history] == [1, *range(4, 41, 4)]
    assert [line["step"] for line in history if line.get("eval_puzzles") == 6] == [20, 40]
    assert sorted(os.listdir(trained / "checkpoints")) == ["30", "40"]
    scored = command(f"eval {trained}")
    assert (scored["step"], scored["loss"]) == (40, result["loss"])


def test_a_run_in_a_thread_compiles_once_and_reports_each_record(caplog, capsys):
    flags = f"{TINY} --data demo --memory_tokens 0 --batch_size 512 --epochs 2"
    config = configure(f"{flags} --eval_puzzles 6 --eval_interval 3")
    records = []
    results = []

    def work():
        with jax.log_compiles():
            results.append(utm.train(config, on_record=records.append))

    with caplog.at_level(logging.WARNING):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    [result] = results
    assert caplog.text.count("Compiling jit(train_step)") == 1
    assert caplog.text.count("Compiling jit(test_step)") == 1
    assert result["steps"] == 2 * (2053 // 512)
    assert Path(result["run_dir"]).parent == Path("runs").resolve()
    assert records == utm.Run(result["run_dir"]).history()
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Step")]
    assert len(lines) == 2
    assert all(len(line) <= 80 and "mean halt" in line for line in lines)


def test_a_finished_run_is_left_alone_and_another_is_refused(trained, monkeypatch):
    before = outcome(trained)
    monkeypatch.setattr(utm, "fit", None)
    assert utm.train(configure(f"{RUN} --run_dir {trained}"))["steps"] == 40
    assert "--seed 0, not 3" in refusal(f"{RUN} --run_dir {trained} --seed 3")
    assert "--data of" in refusal(f"{RUN} --run_dir {trained} --data mini")
    assert outcome(trained) == before


def test_a_test_setting_tests_the_same_weights_again(trained):
    settings = utm.Run(trained).settings()
    named = utm.find_run(settings._replace(config=configure(RUN))).folder
    shutil.copytree(trained, named)
    result = utm.train(configure(f"{RUN} --test_puzzles 9 --test_loops 3"))
    assert (result["run_dir"], result["puzzles"], result["max_loops"]) == (str(named), 9, 3)
    assert outcome(named) == outcome(trained)
    assert utm.Run(named).read("earlier_result.json")["puzzles"] == 6


def test_steps_that_have_lost_their_checkpoint_are_trained_again(trained):
    shutil.copytree(trained, "run", ignore=shutil.ignore_patterns("40"))
    assert command("eval run")["step"] == 30
    command(f"{RUN} --run_dir run")
    assert outcome("run") == outcome(trained)


@pytest.mark.parametrize("kind", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_and_the_run_resumes_bit_for_bit(trained, kind, monkeypatch):
    unfinished(trained)
    before = signal.signal(kind, signal.default_int_handler)

    class Gone:
        """A terminal after its connection has dropped."""

        def write(self, _=""):
            raise OSError(5, "Input/output error")

        flush = write

    def interrupt(record):
        signal.raise_signal(kind)
        if kind == signal.SIGHUP:
            patch.setattr(sys, "stdout", Gone())

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        utm.train(configure(f"{RUN} --run_dir run"), interrupt)
    assert signal.signal(kind, before) == signal.default_int_handler
    assert utm.Run("run").latest_step() == 33
    utm.train(configure(f"{RUN} --run_dir run"))
    assert outcome("run") == outcome(trained)


def test_killed_within_a_save_it_resumes_bit_for_bit(trained):
    die_at_the_last_moment = (
        "sys.addaudithook(lambda event, args: event == 'os.rename'"
        " and str(args[1]).endswith('checkpoints/20') and os.kill(os.getpid(), signal.SIGKILL))"
    )
    finish(launch(f"{RUN} --run_dir run", die_at_the_last_moment), -signal.SIGKILL)
    assert utm.Run("run").history()[-1]["step"] >= 20
    assert utm.Run("run").latest_step() == 10
    utm.train(configure(f"{RUN} --run_dir run"))
    assert outcome("run") == outcome(trained)
    assert sorted(os.listdir("run/checkpoints")) == ["30", "40"]


def test_a_second_trainer_is_refused():
    with utm.lock(utm.Run("run")):
        assert "another command is training in" in refusal(f"{RUN} --run_dir ./run/")


def test_nan_keeps_the_last_good_checkpoint(trained):
    unfinished(trained)
    compile_step = utm.compile_step

    def poisoned(*arguments):
        shapes, step = compile_step(*arguments)

        def spoilt(state, puzzles):
            model = jax.tree.map(lambda x: x * np.nan, state.model)
            return step(state._replace(model=model), puzzles)

        return shapes, spoilt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(utm, "compile_step", poisoned)
        assert "NaN by step 32" in refusal(f"{RUN} --run_dir run")
        assert os.listdir("run/checkpoints") == ["30"]
        assert "NaN by step 1" in refusal(f"{RUN} --run_dir new --weight_decay 9")
    utm.train(configure(f"{RUN} --run_dir new"))  # With nothing saved, the folder is free.
    assert outcome("new") == outcome(trained)


def test_a_failed_save_gets_one_line(trained):
    unfinished(trained)
    small_files = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))"
    no_caches = {"JAX_ENABLE_COMPILATION_CACHE": "0", "PYTHONDONTWRITEBYTECODE": "1"}
    process = launch(f"{RUN} --run_dir run", small_files, **no_caches)
    _, errors = process.communicate(timeout=150)
    assert errors.startswith("utm: saving in")
    assert errors.count("\n") == 1
    assert utm.Run("run").latest_step() == 30


@pytest.mark.parametrize("damage", ["truncated", "other weights"])
def test_a_damaged_checkpoint_is_named(trained, damage):
    last = Path(shutil.copytree(trained, "run")) / "checkpoints/40"
    if damage == "truncated":
        for path in last.glob("**/d/*"):
            path.write_bytes(path.read_bytes()[:20])
    else:
        shutil.rmtree(last / "default")
        shutil.copytree("run/checkpoints/30/default", last / "default")
    assert "checkpoints/40 is damaged" in refusal("eval run")


def test_reformatted_and_torn_files(trained):
    run = utm.Run(shutil.copytree(trained, "run"))
    saved = run.read("config.json")
    metrics = Path("run/metrics.jsonl").read_text()
    Path("run/config.json").write_text(json.dumps(saved, indent=2), encoding="utf-8-sig")
    assert run.settings().config.steps == 40
    for cut in range(2, len(metrics.splitlines()[-1])):
        Path("run/metrics.jsonl").write_text(metrics[:-cut])
        assert run.history()[-1]["step"] == 36
    Path("run/metrics.jsonl").write_text(metrics.strip())
    assert run.history()[-1]["step"] == 40

    Path("run/metrics.jsonl").write_text(metrics[20:])
    with pytest.raises(ValueError, match="metrics.jsonl cannot be read"):
        run.history()
    saved["config"]["dropout"] = 0.1
    run.write("config.json", saved)
    assert "--dropout" in refusal("eval run")
    Path("run/config.json").write_text("{")
    assert "config.json cannot be read" in refusal("eval run")


def test_a_folder_of_another_program_is_left_alone():
    Path("config.json").write_text('{"theirs": 1}')
    assert "holds no run" in refusal(f"{RUN} --run_dir .")
    assert Path("config.json").read_text() == '{"theirs": 1}'


def test_an_edited_model_is_refused_and_a_comment_is_not(trained):
    shutil.copytree(trained, "run")
    source = (HERE / "utm.py").read_text()
    Path("commented.py").write_text(source.replace("class Derf", "# A comment\nclass Derf"))
    Path("edited.py").write_text(source.replace("jax.lax.erf(", "jnp.tanh("))
    printed = finish(launch(f"{RUN} --run_dir run", ALONE, script="commented.py"))
    assert "already finished" in printed
    for flags in (f"{RUN} --run_dir run", "eval run"):
        printed = finish(launch(flags, script="edited.py"), status=1)
        assert "the model code has been edited" in printed
        assert "new --run_dir" in printed


@pytest.mark.parametrize(
    "name, value", [("EMA_WARMUP", 2), ("augment", lambda key, puzzle: puzzle)]
)
def test_an_edited_recipe_stops_training_but_not_eval(trained, name, value, monkeypatch):
    unfinished(trained)
    monkeypatch.setattr(utm, name, value)
    assert "the training code has been edited" in refusal(f"{RUN} --run_dir run")
    assert command("eval run")["step"] == 30


def assert_same_numbers(folder, reference):
    ours = utm.Run(folder)
    theirs = utm.Run(reference)
    for name in ("step", "loss", "grad_norm", "weight_norm"):
        close([r[name] for r in ours.history()], [r[name] for r in theirs.history()], 1e-3)
    close(ours.read("result.json")["loss"], theirs.read("result.json")["loss"], 1e-3)


def test_four_devices_resume_the_run_of_one_and_give_its_numbers(trained):
    unfinished(trained)
    printed = finish(launch(f"{RUN} --run_dir run", JAX_NUM_CPU_DEVICES="4"))
    assert "4 x cpu (no TPU or GPU was found)" in printed
    assert_same_numbers("run", trained)
    assert command("eval run")["step"] == 40  # And one device reads what four wrote.


# Run folders of earlier releases. Each archive has samples.json, with what that release computed.


def sample(archive, name):
    shutil.unpack_archive(HERE / f".ci/{archive}.zip")
    return json.loads(Path("samples.json").read_text())[name]


@pytest.mark.parametrize("archive", ["run-format-1", "run-format-2"])
def test_utm_py_alone_evaluates_and_resumes_an_earlier_run(archive):
    finished = sample(archive, "paper")
    scored = json.loads(finish(launch(f"eval {finished['folder']}", ALONE)))
    close(scored["loss"], finished["test_loss"])

    halfway = sample(archive, "unfinished")
    assert "at step 2 of 4" in finish(
        launch(f"{halfway['flags']} --run_dir {halfway['folder']}", ALONE)
    )
    close([line["loss"] for line in utm.Run(halfway["folder"]).history()], halfway["training_loss"])


# The ways in


def test_mini_learns_sudoku_and_shows_a_solved_puzzle():
    printed = finish(
        launch("--preset mini --run_dir run", ALONE, JAX_DISABLE_MOST_OPTIMIZATIONS="0")
    )
    assert utm.Run("run").read("result.json")["exact_match"] > 0.8
    rows = printed.split("A test puzzle, solved")[1].splitlines()[1:7]
    numbers = np.array([row.replace("[", " ").replace("]", " ").split() for row in rows], int)
    assert is_valid(numbers[:, :6].ravel() + 1)
    assert 1 <= numbers[:, 6:].min() <= numbers[:, 6:].max() <= 8


@pytest.mark.parametrize("flags", ["--preset demo", "--segments 4", "--data mine", "solve run 1"])
def test_utm_py_alone_says_what_to_install(flags):
    printed = finish(launch(flags, ALONE), status=1)
    assert printed.count("\n") == 1
    assert "pip install" in printed


def documented_code(page, marker):
    blocks = (HERE / page).read_text().split("```python\n")[1:]
    [code] = [block.split("```")[0] for block in blocks if marker in block.split("```")[0]]
    return code


def pasted(flags):
    return (HERE / "utm.py").read_text().replace('ARGS = "--preset mini"', f'ARGS = "{flags}"')


def notebook(*cells):
    """The outputs of each cell, in a real kernel."""
    import nbclient
    import nbformat

    book = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code) for code in cells])
    nbclient.NotebookClient(book, timeout=150, allow_errors=True).execute()
    return [json.dumps(cell.outputs) for cell in book.cells]


def test_pasted_alone_into_a_notebook():
    cell = pasted(f"{TINY} --data mini --steps 4")
    _, first, second, pictures, edited, mistake, handlers = notebook(
        f"import sys\n{ALONE}\n%matplotlib inline",
        cell,
        cell,
        documented_code("README.md", "imshow"),
        cell.replace("jax.lax.erf(", "jnp.tanh("),
        pasted("--num_heads 7"),
        "print(signal.getsignal(signal.SIGTERM) == signal.SIG_DFL, result['steps'])",
    )
    assert "exact match" in first
    assert "already finished" in second
    assert "image/png" in pictures
    assert '"error"' not in first + second + pictures
    assert "has been edited" in edited
    assert "must divide" in mistake
    assert len(mistake) < 2000  # No crash of IPython's own
    assert "True 4" in handlers


def test_import_does_no_work_and_a_broken_flax_is_explained():
    code = "import utm, jax._src.xla_bridge as b; assert not b.backends_are_initialized()\n"
    code += "import importlib, sys; sys.modules['flax'] = None; importlib.reload(utm)"
    done = subprocess.run([sys.executable, "-c", code], cwd=HERE, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.count("\n") == 1
    assert 'pip install "flax' in done.stderr
