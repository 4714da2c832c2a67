"""Tests of utm.py. Those that need reference files look in $UTM_SHARED, and skip without it."""

import argparse
import dataclasses
import functools
import json
import logging
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

# Compiling is most of the cost here, and tiny models do not need fast code.
os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "MPLBACKEND": "agg"}
os.environ["HF_HUB_OFFLINE"] = "1"

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from etils import epath
from flax import nnx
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
CARRIED = f"--preset fast {TINY} --layers 1 --pool 3 --segments 3 --test_loops 6 --state_noise 0.1"
CARRIED += " --steps 40 --log_interval 4 --checkpoint_interval 10 --eval_interval 20"
CARRIED += " --eval_puzzles 6 --warmup_steps 5"
PUZZLES = utm.generate_sudoku(80)


# Helpers


def text(tokens):
    return "".join("..123456789"[token] for token in tokens)


ROWS = [f"{text(question)},{text(answer)}" for question, answer in PUZZLES]


def write_csv(folder, train, test=None, header="question,answer", **encoding):
    folder.mkdir(exist_ok=True)
    for name, rows in (("train", train), ("test", test or train)):
        (folder / f"{name}.csv").write_text("\n".join([header, *rows]) + "\n", **encoding)
    return str(folder)


def configure(flags):
    return utm.Config(**vars(utm.add_flags(argparse.ArgumentParser()).parse_args(flags.split())))


@functools.cache
def small(task=None, **changes):
    """A small model with every weight random, so that no term hides behind a 0 or a 1."""
    config, rng = utm.Config(**SMALL | changes), np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: utm.Model(config, task or utm.Task(), nnx.Rngs(0)))
    return jax.tree.map(lambda x: jnp.array(rng.normal(0, 0.4, x.shape), "float32"), shapes)


def edit(model, changes):
    weights = utm.named(model) | {name: jnp.array(x, "float32") for name, x in changes.items()}
    return jax.tree.structure(model).unflatten(weights.values())


@functools.partial(jax.jit, static_argnames=("loops", "skip"))
def forward(model, questions, state=0, loops=0, skip=True):
    return model(questions, state, loops, skip)


def gradient(model, puzzles, step=0):
    """((loss, (metrics, h, solved)), gradients)"""
    return jax.jit(jax.value_and_grad(utm.loss_fn, has_aux=True))(model, puzzles, step, 0)


def close(a, b, tolerance=1e-4):
    np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance * np.abs(b).max() + 1e-9)


def refusal(flags):
    """The one line with which the command line refuses these flags."""
    with pytest.raises(SystemExit) as stop:
        utm.main(flags.split())
    assert stop.value.code.startswith("utm: ") and "\n" not in stop.value.code
    return stop.value.code


def launch(flags, prelude="", **env):
    """The command line in a process of its own, after some Python."""
    code = f"import os, signal, utm\n{prelude}\nutm.main()"
    env = os.environ | {"PYTHONPATH": str(HERE)} | env
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    return subprocess.Popen([sys.executable, "-c", code, *flags.split()], env=env, **pipes)


def finish(process, status=0):
    out, errors = process.communicate(timeout=240)
    assert process.returncode == status, errors
    return out


def outcome(folder):
    """All that a run computed: its metrics, and the checksums of its last state."""
    notes = utm.Run(folder).checkpoints().metadata(40).custom_metadata
    return (Path(folder) / "metrics.jsonl").read_text(), notes["checksums"]


@pytest.fixture(scope="session", autouse=True)
def caches(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    os.environ |= {"UTM_CACHE": str(folder), "HF_HOME": str(folder)}
    options = {"compilation_cache_dir": str(folder), "persistent_cache_min_compile_time_secs": 0}
    for name, value in options.items():
        jax.config.update(f"jax_{name}", value)
        os.environ[f"JAX_{name.upper()}"] = str(value)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def sudoku(tmp_path_factory):
    rows = [f"{row},{rating}" for rating, row in enumerate(ROWS)]
    folder = tmp_path_factory.mktemp("sudoku")
    return write_csv(folder, rows[10:], rows[:10], "question,answer,rating")


@pytest.fixture(scope="session")
def carried(sudoku, tmp_path_factory):
    """The flags of a run with every part of the fast preset, and that run's finished folder."""
    flags, folder = f"{CARRIED} --data {sudoku}", tmp_path_factory.mktemp("run")
    utm.main(f"{flags} --run_dir {folder}".split())
    return flags, folder


# Parity with the paper

NAMES = {  # From the names in the reference files to ours.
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
CASES = sorted(SHARED.glob("parity/*.npz")) if SHARED else []


def group(case, prefix):
    return {NAMES[key.split("/")[1]]: case[key] for key in case if key.startswith(f"{prefix}/")}


def assert_weights(tree, expected, tolerance=1e-4):
    assert utm.named(tree).keys() == expected.keys()
    for name, x in utm.named(tree).items():
        close(x, expected[name], tolerance)


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_parity_with_the_authors_code(path):
    case = np.load(path)
    given = json.loads(str(case["config"]))
    flags = {name: value for name, value in given.items() if name in vars(utm.Config())}
    task = utm.Task(padded=not case["inputs"].all())
    model = edit(small(task, **flags), group(case, "weight"))
    puzzles = np.stack([case["inputs"], case["labels"]], axis=-2)
    if "total_steps" in given:
        steps, (_, B, _, L) = given["total_steps"], puzzles.shape
        optimizer = utm.make_optimizer(model.config, steps).init(model)
        state = utm.TrainState(jnp.int32(0), model, model, optimizer, None)
        step = jax.jit(utm.train_step, static_argnums=3)
        for i in range(steps):
            state, metrics = step(state, np.arange(B) + i * B, puzzles.reshape(-1, 2 * L), steps)
            weight = given["ponder_lambda"] * min(1, i / given["lambda_warmup_steps"])
            close(metrics["loss"] + weight * metrics["ponder_cost"], case["loss"][i])
        assert_weights(state.model, group(case, "final"))
        assert_weights(state.ema, group(case, "ema"))
        return
    thought, _ = forward(model, case["inputs"])
    (loss, (metrics, *_)), grads = gradient(model, puzzles)
    cells = case["inputs"] != utm.PAD
    tokens = np.pad(cells, [(0, 0), (given["memory_tokens"], 0)], constant_values=True)
    close(thought.logits[cells], case["logits"][cells], 2e-5)
    np.testing.assert_array_equal(thought.steps[tokens], case["steps"][tokens])
    close([loss, metrics["loss"]], [case["loss"], case["cross_entropy"]], 1e-5)
    if not task.padded:
        close(metrics["ponder_cost"], case["ponder_cost"], 1e-5)
    assert_weights(grads, group(case, "grad"))


def equations(weights, puzzle, T=2, H=2, K=4):
    """The paper's model on one puzzle, in float64: logits, steps, and the loss at lambda 0.1."""
    w = {name: np.float64(weights[ours]) for name, ours in NAMES.items() if ours in weights}
    position, erf = np.r_[:T, :81], np.vectorize(math.erf)

    def heads(x, name):
        y = (x @ w[name]).reshape(T + 81, H, -1).swapaxes(0, 1)
        if name == "value":
            return y
        y = y / np.sqrt((y**2).mean(-1, keepdims=True) + 1e-6) * w[f"{name}_gain"]
        half = y.shape[-1] // 2
        turn = np.exp(1j * position[:, None] / 10_000 ** (np.arange(half) / half))
        z = (y[..., :half] + 1j * y[..., half:]) * turn
        return np.concatenate([z.real, z.imag], -1)

    h = np.r_[w["memory"], w["token_embedding"][puzzle[0]]]
    h = h + w["type_embedding"][[0] * T + [1] * 81]
    mass, steps, remainder = np.zeros((3, T + 81))
    output, running = 0, np.ones(T + 81, bool)
    for t in range(K):
        u = h + w["step_embedding"][t]
        n = erf(w["attention_derf_alpha"] * u + w["attention_derf_shift"])
        q, k, v = (heads(n, name) for name in ("query", "key", "value"))
        a = np.exp(q @ k.mT / np.sqrt(q.shape[-1]))
        u = u + np.hstack(a / a.sum(-1, keepdims=True) @ v) @ w["attention_out"]
        n = erf(w["mlp_derf_alpha"] * u + w["mlp_derf_shift"])
        u = u + (n @ w["gate"] / (1 + np.exp(-n @ w["gate"])) * (n @ w["up"])) @ w["down"]
        p = 1 / (1 + np.exp(-u @ w["router_weight"] - w["router_bias"]))[:, 0]
        halts = running & ((mass + p >= 0.95) | (t == K - 1))
        weight = np.where(halts, 1 - mass, p * running)
        output, mass = output + weight[:, None] * u, mass + weight
        steps, remainder, running = steps + running, remainder + weight * halts, running & ~halts
        h = np.where(running[:, None], u, h)
    logits = output[T:] @ w["head_weight"] + w["head_bias"]
    entropy = np.log(np.exp(logits).sum(1)) - logits[np.arange(81), puzzle[1]]
    return logits, steps, entropy.mean() + 0.1 * (steps + remainder).mean()


@pytest.mark.parametrize("backend", ["cpu", "tpu"])  # They rematerialise differently.
def test_parity_with_the_equations(backend, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    model = small(ponder_lambda=0.1, run_dir=backend)
    weights, rng = jax.device_get(utm.named(model)), np.random.default_rng(1)
    logits, steps, expected = equations(weights, PUZZLES[0])
    thought, _ = forward(model, PUZZLES[:1, 0])
    (loss, _), grads = gradient(model, PUZZLES[:1])
    assert len(set(steps)) > 1
    np.testing.assert_array_equal(thought.steps[0], steps)
    close(thought.logits[0], logits)
    close(thought.mass, 1, 1e-6)
    close(loss, expected)
    for name, grad in utm.named(grads).items():
        nudge = 1e-7 * rng.normal(size=grad.shape)
        slope = equations(weights | {name: weights[name] + nudge}, PUZZLES[0])[2] - expected
        close(1e7 * np.sum(grad * nudge), 1e7 * slope, 5e-3)


# The model


def test_default_size_and_deep_start():
    model = jax.jit(lambda: utm.Model(utm.Config(), utm.Task(), nnx.Rngs(0)))()
    hard = np.where(np.arange(81) % 4, utm.BLANK, PUZZLES[:1, 1])  # 21 clues
    assert optax.tree.size(model) == 3_177_612
    assert forward(model, hard)[0].steps.mean() > 17.5
    assert 1.9 < forward(edit(model, {"router.bias": [0]}), hard)[0].steps.mean() < 2.5


def test_the_ponder_gradient_comes_from_the_remainder_alone():
    model = small()

    def costs(bias):
        thought, _ = edit(model, {"router.bias": bias})(PUZZLES[:2, 0])
        return thought.steps.mean(), (thought.steps + thought.remainder).mean()

    of_steps, of_cost = jax.jit(jax.jacfwd(costs))(jnp.array([-1.0]))
    assert of_steps == 0 and of_cost < -0.01


def test_lambda_warms_up():
    loss_fn = jax.jit(utm.loss_fn)
    for step, weight in ((0, 0), (5, 0.25), (99, 0.5)):
        model = small(ponder_lambda=0.5, lambda_warmup_steps=10)
        loss, (metrics, *_) = loss_fn(model, PUZZLES[:2], step, 0)
        close(loss, metrics["loss"] + weight * metrics["ponder_cost"])


def test_loops_after_the_last_halt_are_skipped_and_change_nothing():
    model = edit(small(), {"router.kernel": np.zeros((16, 1)), "router.bias": [0.5]})
    (short, trace), (full, whole) = (forward(model, PUZZLES[:2, 0], skip=s) for s in (True, False))
    assert (trace["p"] > 0).tolist() == [True, True, False, False] and whole["p"].all()
    close(short.logits, full.logits, 1e-6)


@pytest.mark.parametrize(
    "change, weights",  # And the weights that it adds or takes away
    [
        (dict(disable_act=True), []),
        (dict(post_norm=True), []),
        (dict(inject_input=True), []),
        (dict(num_heads=4), []),
        (dict(positions="sinusoid"), []),
        (dict(positions="grid"), ["cell"]),
        (dict(step_signal="none"), ["step_embedding"]),
        (dict(memory_tokens=0), ["memory"]),
        (dict(mlp="relu"), ["gate"]),
        (dict(mlp="convswiglu"), ["conv"]),
        (dict(norm="layer"), ["alpha", "bias", "scale", "shift"]),
    ],
    ids=str,
)
def test_a_model_flag_changes_the_function(change, weights):
    base, model = utm.named(small()), small(**change)
    ours = utm.named(model)
    assert sorted({name.split(".")[-1] for name in base.keys() ^ ours.keys()}) == weights
    model = edit(model, {k: x for k, x in base.items() if k in ours and ours[k].shape == x.shape})
    before, after = (forward(m, PUZZLES[:2, 0])[0].logits for m in (small(), model))
    assert np.abs(before - after).max() > 0.01


@pytest.mark.parametrize("flag", ["step_signal=none/sinusoid", "mlp=relu/leaky_relu2"])
def test_choices_with_the_same_weights_differ(flag):
    name, values = flag.split("=")
    a, b = (forward(small(**{name: v}), PUZZLES[:2, 0])[0].logits for v in values.split("/"))
    assert np.abs(a - b).max() > 0.01


def test_sizes_follow_their_flags():
    model = small(hidden_size=24, layers=3, mlp_ratio=2.0, max_ponder_steps=7, memory_tokens=5)
    assert [layer.mlp.up.shape for layer in model.layers] == [(24, 48)] * 3
    assert (model.step_embedding.shape, model.embedding.memory.shape) == ((7, 24), (5, 24))


def test_forward_only_loops_get_no_gradient():
    _, grads = gradient(small(forward_only_loops=2, disable_act=True), PUZZLES[:2])
    assert np.any(grads.step_embedding[...], axis=1).tolist() == [False, False, True, True]


def test_no_position_sees_the_future():
    model = small(utm.Task(257, False, True), preset="lm", mlp="convswiglu", disable_act=False)
    tokens = np.random.default_rng(0).integers(1, 257, (1, 12)).repeat(12, 0)
    tokens[np.arange(1, 12), np.arange(1, 12)] = 7  # Row i differs from row 0 at position i.
    logits = np.array(forward(model, tokens)[0].logits)
    changed = np.abs(logits - logits[0]).max(-1) > 1e-5
    assert not np.tril(changed, -1).any() and changed[1:, -1].all()


def test_padding_changes_nothing():
    model, tokens = small(utm.Task(padded=True)), PUZZLES[:2, 0, :9]
    padded = forward(model, np.pad(tokens, [(0, 0), (0, 5)]))[0]
    close(padded.logits[:, :9], forward(model, tokens)[0].logits)


def test_bfloat16_is_close_to_float32():
    exact, rough = (small(disable_act=True, dtype=dtype) for dtype in ("float32", "bfloat16"))
    exact, rough = (forward(model, PUZZLES[:2, 0])[0].logits for model in (exact, rough))
    assert 1e-4 < np.abs(exact - rough).mean() / np.abs(exact).mean() < 0.03


def test_fused_attention_masks_its_own_padding(monkeypatch):
    attend = jax.nn.dot_product_attention

    def stand_in(q, k, v, implementation, **options):
        assert implementation == "cudnn" and q.shape[1] == k.shape[1] == 8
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


@pytest.mark.parametrize("backend, preset", [("tpu", "paper"), ("tpu", "fast"), ("gpu", "paper")])
def test_the_full_size_step_traces_for_accelerators(backend, preset, monkeypatch):
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91200)
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    monkeypatch.setattr(utm, "native_dtype", lambda: "bfloat16")
    config, data = utm.Config(preset=preset), utm.Data(utm.Task(), PUZZLES, PUZZLES)
    state = jax.eval_shape(lambda: utm.initial_state(config, data, 9))
    inputs = (jax.tree.leaves(state), np.zeros(256, "int32"), PUZZLES.reshape(-1, 162))

    @jax.jit
    def step(leaves, rows, table):
        whole = jax.tree.structure(state).unflatten(leaves)
        return jax.tree.leaves(utm.train_step(whole, rows, table, 9))

    if backend == "tpu":
        assert "bf16" in jax.export.export(step, platforms=["tpu"])(*inputs).mlir_module()
    else:
        program = step.trace(*inputs).lower(lowering_platforms=("cuda",)).as_text()
        assert "dot_product_attention_bwd" in str(step.trace(*inputs).jaxpr)
        assert "1408" in program and "97x97" not in program  # No N x N weights are computed.


# Optimisers and the pool


def test_muon_gets_the_matrices_of_the_block():
    model = small(mlp="convswiglu", optimizer="muon")
    state = jax.eval_shape(utm.make_optimizer(model.config, 9).init, model)
    names = {name.split(".")[-1] for name in utm.named(state.inner_states["muon"])} - {"count"}
    names -= {"ns_coeffs"}
    assert names == {"query", "key", "value", "out", "gate", "up", "down"}


def test_muon_orthogonalises_at_the_scale_of_adamw():
    model = small(optimizer="muon", lr=1.0, warmup_steps=0, weight_decay=0.0)
    optimizer = utm.make_optimizer(model.config, 10)
    updates, _ = jax.jit(lambda m: optimizer.update(m, optimizer.init(m), m))(model)
    spectrum = np.linalg.svd(updates.layers[0].mlp.up[...], compute_uv=False) / (0.2 * 42**0.5)
    assert spectrum.min() > 0.6 and spectrum.max() < 1.25
    head = model.head.kernel[...]  # AdamW's first step is the gradient's sign, and its own decay.
    close(updates.head.kernel[...], -np.sign(head) - 0.01 * head, 1e-3)


def test_the_schedule_and_the_decay():
    optimizer = utm.make_optimizer(utm.Config(lr=0.1, warmup_steps=4, weight_decay=0.5), 12)
    weight, rates = jnp.ones(()), []
    state = optimizer.init(weight)
    for _ in range(13):
        update, state = optimizer.update(0 * weight, state, weight)  # Only the decay moves it.
        rates.append(-update / 0.5)
    np.testing.assert_allclose(np.array(rates)[::4], [0, 0.1, 0.050005, 1e-5], rtol=1e-3)


def test_the_pool_is_visited_in_turn_and_refilled(carried):
    config = configure(carried[0])
    state, step = utm.compile_training(config, data := utm.load_data(config), 40)
    states = [jax.tree.map(np.array, state)]
    for rows, _ in zip(utm.batches(config, len(data.train), 0), range(12)):
        state, _ = step(state, rows)
        states.append(jax.tree.map(np.array, state))
    for i, (old, new) in enumerate(zip(states, states[1:])):
        assert (old.pool.h != new.pool.h).any((1, 2, 3)).tolist() == [j == i % 3 for j in range(3)]
        same = (old.pool.puzzles == new.pool.puzzles).all((2, 3))
        np.testing.assert_array_equal(same[i % 3], old.pool.stays[i % 3])
        assert not any((data.train == p).all((1, 2)).any() for p in new.pool.puzzles[i % 3])
    assert 0.4 < np.mean([state.pool.stays for state in states[3:]]) < 0.9
    ema, weights = old.ema.head.bias[...], new.model.head.bias[...]
    close(new.ema.head.bias[...], config.ema_decay * ema + (1 - config.ema_decay) * weights)
    puzzles, stays = new.pool.puzzles[2], old.pool.stays[2]
    quiet = forward(old.model, puzzles[:, 0], old.pool.h[2] * stays[:, None, None])[0].h
    noise = np.abs(quiet - new.pool.h[2]).max((1, 2)) > 1e-3
    assert stays.any() and noise.tolist() == stays.tolist()  # Only carried states get noise.


# Data


@seeded
@given(st.integers(0, 2**31 - 1))
def test_augmentation_keeps_a_puzzle_valid(seed):
    question, answer = np.array(jax.jit(utm.augment)(jax.random.key(seed), PUZZLES[0]))
    assert not utm.breaks_rules(answer[None]) and (answer != PUZZLES[0, 1]).any()
    assert (question == answer).sum() == (question > 1).sum() == (PUZZLES[0, 0] > 1).sum()


@seeded
@given(st.integers(0, 99), st.integers(4, 30), st.integers(0, 40))
def test_batches_depend_on_seed_and_step_alone(seed, rows, first):
    config = utm.Config(seed=seed, batch_size=4)
    batches = [batch for batch, _ in zip(utm.batches(config, rows, 0), range(50))]
    assert (next(utm.batches(config, rows, first)) == batches[first]).all()
    assert len(set(np.concatenate(batches[: rows // 4]))) == rows // 4 * 4


def test_the_seed_changes_weights_and_batches():
    configs = [utm.Config(**SMALL, seed=seed, router_init_bias=seed) for seed in (0, 1)]
    a, b = (utm.Model(config, utm.Task(), nnx.Rngs(config.seed)) for config in configs)
    assert (a.head.kernel[...] != b.head.kernel[...]).all() and b.router.bias[0] == 1
    assert len({next(utm.batches(config, 999, 0)).tobytes() for config in configs}) == 2


def test_generated_puzzles_have_one_solution():
    peers = (utm.HOUSES[:, :, None] == utm.HOUSES[:, None]).any(0)
    for question, answer in PUZZLES[:10]:
        grid = question.copy()
        assert (grid == utm.BLANK).sum() > 30
        for cell in list(range(81)) * 50:  # Fill in only what is forced.
            if grid[cell] == 1 and len(left := set(range(2, 11)) - set(grid[peers[cell]])) == 1:
                grid[cell] = left.pop()
        assert (grid == answer).all()


@pytest.mark.parametrize(
    "header, form, encoding",
    [
        ("question,answer", "{},{}", "utf-8"),
        ("Source;Question;Answer", "x;{};{}\r", "utf-8-sig"),
        ("My puzzles, 2026\n\nquizzes\tsolutions", "{}\t{}\n\t\n  ", "utf-16"),
        ('"answer", "question", café', '"{1}", \'{0} ,é', "cp1252"),
    ],
)
def test_a_csv_as_people_save_it(tmp_path, header, form, encoding):
    rows = [form.format(*row.replace(".", "0").split(",")) for row in ROWS]
    data = utm.load_data(
        utm.Config(data=write_csv(tmp_path, rows, None, header, encoding=encoding))
    )
    assert data.task == utm.Task() and (data.train == PUZZLES).all()


def test_the_hub_code_reads_local_files_and_caches_them(sudoku, monkeypatch):
    import datasets

    load = datasets.load_dataset
    monkeypatch.setattr(datasets, "load_dataset", lambda _, **options: load(sudoku, **options))
    first = utm.load_data(utm.Config(data="someone/sudoku"))
    monkeypatch.setitem(sys.modules, "datasets", None)
    for data in (first, utm.load_data(utm.Config(data="someone/sudoku"))):
        assert (data.train == PUZZLES[10:]).all() and (data.test == PUZZLES[:10]).all()
        assert data.ratings.tolist() == list(range(10))


def test_an_edited_csv_is_read_again_without_datasets(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    for start in (0, 1):
        data = utm.load_data(utm.Config(data=write_csv(tmp_path, ROWS[start : start + 3])))
        assert (data.train == PUZZLES[start : start + 3]).all()


def test_strings_are_padded_without_telling_the_answers_length(tmp_path):
    rows = ["é b,b", '"a,",bbb', "aa,a"]
    data = utm.load_data(utm.Config(data=write_csv(tmp_path, rows, encoding="utf-8")))
    assert data.task == utm.Task(7, False, True, " ,abé")
    assert data.train[:, 0].tolist() == [[6, 2, 5, 1], [4, 3, 1, 0], [4, 4, 1, 0]]
    assert data.train[:, 1].tolist() == [[5, 1, 1, 1], [5, 5, 5, 0], [4, 1, 1, 0]]


def test_a_long_csv_keeps_its_rows_and_line_numbers(tmp_path):
    data = utm.load_data(utm.Config(data=write_csv(tmp_path, ROWS * 99, ROWS)))
    assert (data.train == np.tile(PUZZLES, (99, 1, 1))).all() and (data.test == PUZZLES).all()
    folder = write_csv(tmp_path, [*ROWS * 99, "1,2"], ROWS)
    assert f"train.csv line {len(ROWS) * 99 + 2}:" in refusal(f"--data {folder}")


def test_spaces_after_commas_follow_the_header(tmp_path):
    for header, alphabet in (("question, answer", "ab"), ("question,answer", " ab")):
        folder = write_csv(tmp_path, ["ab, ba"], header=header)
        assert utm.load_data(utm.Config(data=folder)).task.alphabet == alphabet


def test_a_maze_keeps_its_spaces(tmp_path):
    maze = " #SG" * 224 + "    "
    data = utm.load_data(utm.Config(data=write_csv(tmp_path, [f"{maze},{maze[:-1]}o"])))
    assert data.task == utm.Task(7, False, False, " #GSo") and data.train.shape == (1, 2, 900)


def test_text_is_shifted_by_one_and_its_tail_held_out():
    Path("a.txt").write_bytes(bytes(range(156, 256)))
    data = utm.load_data(utm.Config(preset="lm", data="a.txt", context=8))
    assert data.train.shape == (12, 2, 8)
    for split, first, last in ((data.train, 157, 246), (data.test, 247, 256)):
        assert [t for t in split[:, 0].flat if t] == list(range(first, last))
        assert [t for t in split[:, 1].flat if t] == list(range(first + 1, last + 1))


def test_npy_folders(tmp_path):
    for split in (tmp_path / "train", tmp_path / "test"):
        split.mkdir()
        np.save(split / "all__inputs.npy", PUZZLES[:, 0].astype(int))
        np.save(split / "all__labels.npy", PUZZLES[:, 1])
        (split / "dataset.json").write_text('{"vocab_size": 11}')
    data = utm.load_data(utm.Config(data=str(tmp_path)))
    assert data.task == utm.Task() and (data.test == PUZZLES).all()
    np.save(split / "all__labels.npy", PUZZLES[:, 1] + 1)
    assert "a token is not < 11" in refusal(f"--data {tmp_path}")


@needs_shared
def test_real_data():
    maze = utm.load_data(utm.Config(data=str(SHARED / "data/maze-hard")))
    assert maze.train.shape == (1000, 2, 900) and (maze.task.vocab, maze.task.sudoku) == (6, False)
    data = utm.load_data(utm.Config(data=str(SHARED / "data/sudoku-extreme-1k")))
    assert (len(data.train), len(data.test), data.task) == (1000, 10_000, utm.Task())


# Evaluation and solve


def test_each_puzzle_is_scored_once_and_stops_on_its_own_signal():
    flags = dict(preset="fast", layers=1, max_ponder_steps=2, batch_size=4, test_loops=9)
    model, h, steps = small(**flags), 0, []
    for _ in range(4):
        thought, _ = forward(model, PUZZLES[:11, 0], h)
        h, confidence = thought.h, jax.nn.softmax(thought.logits).max(-1).min(1)
        steps.append((confidence, thought.logits.argmax(-1)))
    confidence, guesses = map(np.array, zip(*steps))
    threshold = float(np.sort(confidence[:2].max(0))[4:6].mean())
    stop = np.r_[confidence[:3] >= threshold, np.ones((1, 11), bool)].argmax(0)
    assert len(set(stop)) > 1
    for answers in (PUZZLES[:11, 1], guesses[stop, np.arange(11)].astype("uint8")):
        puzzles = np.stack([PUZZLES[:11, 0], answers], axis=1)
        scores, _ = utm.predict(small(**flags, stop_confidence=threshold), puzzles)
        assert scores["loops"].tolist() == (2 * stop + 2).tolist()
        assert (scores["guess"] == guesses[stop, np.arange(11)]).all()
    assert utm.summarise(scores)["exact_match"] == 1


def test_exact_match_is_not_cell_accuracy_and_test_loops_go_past_k():
    model = small(disable_act=True, test_loops=6)
    guesses = np.array(forward(model, PUZZLES[:4, 0], loops=6)[0].logits.argmax(-1), "uint8")
    guesses[0, 0] = guesses[0, 0] % 10 + 1
    test = np.stack([PUZZLES[:4, 0], guesses], axis=1)
    result = utm.evaluate(model, utm.Data(utm.Task(), test, test, np.array([0, 0, 500, -1])))
    assert (result["exact_match"], result["max_loops"]) == (0.75, 6)
    assert result["cell_accuracy"] == pytest.approx(1 - 1 / np.count_nonzero(guesses))
    assert result["by_rating"] == {"0-0": 0.5, "100-inf": 1}


LAYOUTS = [
    lambda p: p,
    lambda p: p.replace(".", "0") + "  11.9 1.2",
    lambda p: f'17;{"123456789" * 9};"{p}";hard',
    lambda p: ",".join(p.replace(".", "0")),
    lambda p: "Grid 01\n" + ("{}" * 9 + "\n").__mul__(9).format(*p),
    lambda p: "# 12\n" + (".---+---.\n" + ("| {} {} {} " * 3 + "|\n") * 3).__mul__(3).format(*p),
]


@seeded
@given(st.lists(st.sampled_from(LAYOUTS), min_size=1), st.sampled_from(["\n", "\r\n", "\n\n"]))
def test_puzzles_in_any_mix_of_layouts(layouts, newline):
    forms = [layout(text(question)) for layout, question in zip(layouts, PUZZLES[:, 0])]
    found = utm.read_puzzles("\n".join(forms).replace("\n", newline))
    np.testing.assert_array_equal(found, PUZZLES[: len(forms), 0])


@pytest.mark.parametrize(
    "bad, cause",
    [
        ("." * 80, "line 2: a Sudoku must have 81 cells"),
        ("55" + "." * 79, "line 2: a digit is repeated"),
        ("." * 40 + "O" + "." * 40, "line 2: a Sudoku must have 81 cells"),
        (".........\n........", "line 3: the grid from line 2 needs nine rows"),
        (".........\n" * 8, "the grid from line 2 needs nine rows"),
        ("x,4.705E+79", "line 2: a spreadsheet rounded"),
    ],
)
def test_a_bad_puzzle_is_refused_by_line(bad, cause):
    with pytest.raises(ValueError, match=cause):
        utm.read_puzzles(f"{text(PUZZLES[0, 0])}\n{bad}")


@needs_shared
def test_users_files():
    folder = SHARED / "data/user-files"
    clean = utm.read_puzzles((folder / "clean.txt").read_text())
    assert len(clean) == 6
    for path in folder.iterdir():
        content = utm.decode(path).read()
        if path.name.startswith("refuse"):
            with pytest.raises(ValueError, match="line 2: a spreadsheet|line 3: .* 81 cells"):
                utm.read_puzzles(content)
            continue
        np.testing.assert_array_equal(utm.read_puzzles(content), clean)
        if path.suffix == ".csv":
            np.testing.assert_array_equal(
                utm.sudoku_tokens(dict(utm.read_csv(path)), 2)[:, 0], clean
            )


def test_solve_marks_a_wrong_grid(carried, capsys, monkeypatch):
    question, answer = map(text, PUZZLES[0])
    Path("two.txt").write_text(f"{question}\n{answer}\n", encoding="utf-16")
    utm.main(["solve", str(carried[1]), "two.txt"])
    wrong, right = (line.split() for line in capsys.readouterr().out.splitlines())
    assert wrong[1:] == ["WRONG", "6"] and right[:2] == [answer, "solved"]
    assert all(clue in (".", digit) for clue, digit in zip(question, wrong[0], strict=True))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    with open("two.txt") as file:
        monkeypatch.setattr(sys, "stdin", file)
        utm.main(["solve", str(carried[1]), "-"])
    first, _ = capsys.readouterr().out.split("\n\n")[:2]
    assert "WRONG" in first and "Solved" not in first
    assert first.count("[") == 81 - question.count(".") + 1


# Runs


def test_a_preset_fills_in_and_a_flag_overrides():
    config = configure("--hidden_size 32 --preset demo --no-augment --epochs 2")
    assert (config.hidden_size, config.augment, config.steps, config.post_norm) == (32, 0, 0, 1)
    assert configure(f"--preset {utm.describe(config)}") == config
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.seed = 1


def test_a_run_folder(carried, capsys):
    run = utm.Run(carried[1])
    [result], history = run.read("result.json"), run.read("metrics.jsonl")
    assert (result["puzzles"], result["steps"], result["device"]) == (6, 40, "1 x cpu")
    assert all(result[f"{name}_seconds"] > 0 for name in ("compile", "train", "eval"))
    assert [line["step"] for line in history] == [1, *range(4, 41, 4)]
    assert [line["step"] for line in history if line.get("eval_puzzles") == 6] == [20, 40]
    close(np.add(history[-1]["cell_to_memory"], history[-1]["cell_to_cell"]), [1, 1])
    assert sorted(os.listdir(carried[1] / "checkpoints")) == ["30", "40"]
    utm.main(["eval", str(carried[1])])
    assert json.loads(capsys.readouterr().out)["loss"] == result["loss"]


def test_no_memory_and_fewer_steps_than_warmup_compile_once(sudoku, caplog):
    flags = f"{TINY} --data {sudoku} --memory_tokens 0 --epochs 2 --eval_puzzles 5"
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        result = utm.train(configure(f"{flags} --eval_interval 3"))
    for name in ("train_step", "test_step"):
        assert caplog.text.count(f"Compiling jit({name})") == 1
    assert result["steps"] == 2 * ((len(ROWS) - 10) // 4)
    assert Path(result["run_dir"]).parent == Path("runs").resolve()
    assert utm.Run(result["run_dir"]).load().embedding.memory is None


def test_a_finished_run_is_left_alone_and_another_is_refused(carried, tmp_path, monkeypatch):
    flags, before = f"{carried[0]} --run_dir {carried[1]}", outcome(carried[1])
    monkeypatch.setattr(utm, "compile_training", None)
    assert utm.train(configure(flags))["steps"] == 40
    assert "--seed 0, not 3" in refusal(f"{flags} --seed 3")
    assert "--data of" in refusal(f"{flags} --data {write_csv(tmp_path, ROWS[::-1], ROWS[:10])}")
    assert outcome(carried[1]) == before


@pytest.mark.parametrize("kind", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_the_run_resumes_bit_for_bit(carried, kind, monkeypatch):
    batches, handler = utm.batches, signal.getsignal(kind)

    def interrupted(*arguments):
        for step, rows in enumerate(batches(*arguments), 1):
            if step == 13:
                signal.raise_signal(kind)
            yield rows

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(utm, "batches", interrupted)
        utm.main(f"{carried[0]} --run_dir run".split())
    assert utm.Run("run").checkpoints().latest_step() == 13 and signal.getsignal(kind) == handler
    utm.main(f"{carried[0]} --run_dir run".split())
    assert outcome("run") == outcome(carried[1])


def test_killed_within_a_save_it_resumes_bit_for_bit(carried):
    die_at_the_last_moment = (
        "import sys\n"
        "sys.addaudithook(lambda event, args: event == 'os.rename'"
        " and str(args[1]).endswith('checkpoints/20') and os.kill(os.getpid(), signal.SIGKILL))"
    )
    finish(launch(f"{carried[0]} --run_dir run", die_at_the_last_moment), -signal.SIGKILL)
    assert utm.Run("run").read("metrics.jsonl")[-1]["step"] == 20
    assert utm.Run("run").checkpoints().latest_step() == 10
    utm.main(f"{carried[0]} --run_dir run".split())
    assert outcome("run") == outcome(carried[1])
    assert sorted(os.listdir("run/checkpoints")) == ["30", "40"]


def test_nan_stops_the_run_and_keeps_the_last_good_checkpoint(carried, monkeypatch):
    compile_training = utm.compile_training

    def poisoned(*arguments):
        state, step = compile_training(*arguments)
        spoil = lambda s: s._replace(model=jax.tree.map(lambda x: x * np.nan, s.model))  # noqa: E731
        return state, lambda s, rows: step(spoil(s) if s.step == 19 else s, rows)

    monkeypatch.setattr(utm, "compile_training", poisoned)
    assert "NaN by step 20" in refusal(f"{carried[0]} --run_dir run")
    assert os.listdir("run/checkpoints") == ["10"]


@pytest.mark.parametrize("damage", ["truncated", "other weights"])
def test_a_damaged_checkpoint_is_named(carried, damage):
    last = Path(shutil.copytree(carried[1], "run")) / "checkpoints/40"
    if damage == "truncated":
        for path in last.glob("**/d/*"):
            path.write_bytes(path.read_bytes()[:20])
    else:
        shutil.rmtree(last / "default")
        shutil.copytree("run/checkpoints/30/default", last / "default")
    assert "checkpoints/40 is damaged" in refusal("eval run")


def assert_same_numbers(folder, reference):
    ours, theirs = (utm.Run(path).read("metrics.jsonl") for path in (folder, reference))
    for name in ("step", "loss", "grad_norm", "weight_norm"):
        close([line[name] for line in ours], [line[name] for line in theirs], 1e-3)
    close(*(utm.Run(path).read("result.json")[0]["loss"] for path in (folder, reference)), 1e-3)


def test_four_devices_resume_the_run_of_one_and_give_its_numbers(carried):
    shutil.copytree(carried[1], "run", ignore=shutil.ignore_patterns("40", "result.json"))
    out = finish(launch(f"{carried[0]} --run_dir run", JAX_NUM_CPU_DEVICES="4"))
    assert "4 x cpu (no TPU or GPU was found)" in out and "This CPU may need" in out
    assert_same_numbers("run", carried[1])
    assert utm.solve("run", text(PUZZLES[0, 1]))[0].solved  # And one device reads what four wrote.


def test_two_processes_give_the_numbers_of_one(carried):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    join = "import functools, jax\njax.distributed.initialize = functools.partial("
    join += (
        f"jax.distributed.initialize, {address!r}, 2, RANK, coordinator_bind_address={address!r})"
    )
    flags = f"{carried[0]} --run_dir run --multihost"
    hosts = [launch(flags, join.replace("RANK", rank)) for rank in "01"]
    try:
        first, second = map(finish, hosts)
    finally:
        for host in hosts:
            host.kill()
    assert "2 x cpu" in first and "Exact match" not in second
    assert_same_numbers("run", carried[1])


def test_a_run_folder_of_format_1_opens_whole():
    shutil.unpack_archive(HERE / ".ci/run-format-1.zip")
    run = utm.Run("run")
    config, [result] = run.settings()[0], run.read("result.json")
    data = utm.load_data(config)
    state, _ = run.restore(utm.compile_training(config, data, config.steps)[0])
    assert state.step == config.steps and state.pool.stays.any()
    close(utm.evaluate(run.load(), data, config.test_puzzles)["loss"], result["loss"])


def test_a_bucket_path_is_kept_as_it_is():
    assert str(utm.Run("gs://bucket/run").folder / "config.json") == "gs://bucket/run/config.json"
    assert isinstance(utm.Run("run").folder, epath.Path) and utm.Run("run").folder.is_absolute()


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--memory_token 4", "unrecognized arguments: --memory_token"),
        ("--num_heads 7", "--num_heads 7 must divide"),
        ("--lr nan", "--lr must be"),
        ("--memory_tokens -1", "--memory_tokens must be"),
        ("--data good", "fewer than --batch_size 256"),
        ("--data good --steps 1 --run_dir good/train.csv/run", "train.csv/run"),
        ("--data nobody/nothing", "Offline, give --data a folder"),
        ("--data /no/such/folder", "no folder"),
        ("--data .", "train.csv"),
        ("--data good/train.csv", "give its folder"),
        ("--preset lm", "a text file"),
        ("--data columns", "train.csv has no rows under question and answer"),
        ("--data short", "train.csv line 4: a Sudoku must have 81 cells"),
        ("--data letter", "train.csv line 4: a cell must be a digit"),
        ("--data extra", "train.csv line 4: more fields"),
        ("--data contradicts", "train.csv line 4: the answer contradicts its clues"),
        ("--data rounded", "train.csv line 2: a spreadsheet rounded"),
        ("--data long", "train.csv line 3: not 1 to 2048"),
        ("--data words --augment --steps 1", "this is not Sudoku"),
        ("eval good", "holds no run"),
        ("solve good missing.txt", "no such file"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(flags, cause, tmp_path):
    third = {"good": ROWS[2], "short": ROWS[2][1:], "letter": "x" + ROWS[2][1:]}
    third |= {"extra": ROWS[2] + ",1", "contradicts": ROWS[2][:82] + ROWS[3][82:]}
    for name, row in third.items():
        write_csv(tmp_path / name, [*ROWS[:2], row])
    write_csv(tmp_path / "columns", ROWS, header="question,label")
    write_csv(tmp_path / "rounded", ["4.7E+79,2.47659E+80"])
    write_csv(tmp_path / "long", ["a,a", "a" * 2049 + ",a"])
    write_csv(tmp_path / "words", ["ab,ba"])
    assert cause in refusal(flags)
    assert not Path("runs").exists()


def test_a_batch_must_divide_over_the_devices(monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 3)
    assert "256 does not divide over 3 devices" in refusal("")


# Learning, and the ways in


@pytest.mark.parametrize("preset", list(utm.PRESETS))
def test_every_preset_learns(preset, tmp_path):
    """To copy strings that it has not seen, or to continue a repeating text."""
    words = ["".join(w) for w in np.random.default_rng(0).choice(list("abcd"), (300, 7))]
    rows = [f"{word},{word}" for word in dict.fromkeys(w[: 5 + i % 3] for i, w in enumerate(words))]
    Path("a.txt").write_text("the quick brown fox " * 100)
    flags = f"--preset {preset} {TINY} --batch_size 16 --test_puzzles 0 --test_loops 2 --steps 80"
    flags += " --lr 2e-2 --warmup_steps 5 --ema_decay 0.5 --layers 1 --context 8"
    flags += f" --data {'a.txt' if preset == 'lm' else write_csv(tmp_path, rows[40:], rows[:40])}"
    flags += " --forward_only_loops 1" if preset == "urm" else ""
    result = utm.train(configure(flags))
    if preset == "lm":
        assert result["bits_per_byte"] == pytest.approx(result["loss"] / math.log(2))
    assert result["bits_per_byte"] < 1 if preset == "lm" else result["exact_match"] > 0.9


def test_pasted_into_a_notebook_and_run_twice(carried):
    import nbclient
    import nbformat

    source = (HERE / "utm.py").read_text()
    cell = source.replace('ARGS = "--preset demo"', f'ARGS = "{carried[0]} --run_dir run"')
    after = "assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL\n%matplotlib inline\n"
    cells = [nbformat.v4.new_code_cell(code) for code in (cell, cell, after + "report(['run'])")]
    book = nbclient.NotebookClient(nbformat.v4.new_notebook(cells=cells), timeout=240).execute()
    first, second, figures = (json.dumps(cell.outputs) for cell in book.cells)
    assert "Exact match" in first and "already finished" in second
    assert figures.count("image/png") == 2 and Path("figures/model.png").exists()
    assert outcome("run") == outcome(carried[1])


def test_import_does_no_work_and_a_broken_flax_is_explained():
    code = "import utm, jax._src.xla_bridge as b; assert not b.backends_are_initialized()\n"
    code += "import importlib, sys; sys.modules['flax'] = None; importlib.reload(utm)"
    done = subprocess.run([sys.executable, "-c", code], cwd=HERE, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "pip install" in done.stderr


def test_the_table_averages_seeds_and_quotes_the_paper_only_for_its_settings():
    results = [dict(exact_match=x, mean_halt=9, train_seconds=60) for x in (0, 1)]
    configs = [utm.Config(memory_tokens=8, seed=42), utm.Config(data="a|b")]
    paper, other = (utm.table_row(results, *utm.experiment(config)) for config in configs)
    assert paper == "| paper | 8 | 2 | 50.0 ± 70.7 | 9.0 ± 0.0 | 1.0 ± 0.0 | 57.4 |"
    assert r"a\|b" in other and other.endswith("|  |")
    assert utm.experiment(configure("--router_init_bias 0"))[2] == 34.7
    assert utm.experiment(utm.Config(router_init_bias=0))[2] == 34.7


def sweep(*words, **env):
    env = os.environ | {"PYTHON": sys.executable, "SEEDS": "0"} | env
    return subprocess.run([HERE / "run_sweep.sh", *words], env=env, capture_output=True, text=True)


def test_a_sweep_outlives_a_failed_run_and_skips_a_finished_one(carried):
    utm.main(carried[0].split())
    done = sweep(*carried[0].split(), MEMORY_TOKENS="9999 2")
    assert done.returncode == 1 and "Failed: --memory_tokens 9999" in done.stderr
    assert "already finished" in done.stdout and "| 2 | 1 |" in done.stdout


@pytest.mark.parametrize(
    "name, count", [("memory", 15), ("trap", 9), ("ponder", 24), ("depth", 12), ("ablation", 11)]
)
def test_each_sweep_asks_for_distinct_valid_runs(name, count):
    """A recorder stands in for the interpreter, so that the whole grid can be checked."""
    script = 'case $1 in -u) echo "${*:3}" >> jobs; echo "Run: x";; -c) echo 3;; esac'
    Path("recorder").write_text(f"#!/usr/bin/env bash\n{script}\n")
    Path("recorder").chmod(0o755)
    assert sweep(name, "--steps", "7", PYTHON="./recorder", SEEDS="").returncode == 0
    configs = {configure(line) for line in Path("jobs").read_text().splitlines()}
    assert len(configs) == count and {config.steps for config in configs} == {7}
