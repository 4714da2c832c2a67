"""Tests of utm.py by itself. Those that need reference files skip without them."""

import argparse
import dataclasses
import functools
import itertools
import json
import logging
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import zlib
from pathlib import Path

# Compiling is most of the cost here, and tiny models do not need fast code.
os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
os.environ |= {"MPLBACKEND": "agg", "HF_HUB_OFFLINE": "1", "JAX_NUM_CPU_DEVICES": "1"}

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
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
RUN = f"{TINY} --data hard-mini --steps 40 --warmup_steps 5 --lr 3e-3 --log_interval 4"
RUN += " --checkpoint_interval 10 --eval_interval 20 --eval_puzzles 6"
FEW_PUZZLES = {"tries: int = 32_000, held_out: int = 1024": "tries = 600, held_out = 64"}
utm.generate_sudoku.__defaults__ = (600, 64)
PUZZLES = utm.generate_sudoku().train
SIX = utm.Task(8, "123456")
ALONE = "sys.modules['utm_extras'] = None"  # As if only utm.py had been copied


# Helpers


def text(tokens):
    return "".join("..123456789"[token] for token in tokens)


def configure(flags):
    kind = type(utm.Config(augment=False)) if utm.find_spec("utm_extras") else utm.Config
    given, unknown = utm.parse(argparse.ArgumentParser(), flags.split(), kind, vars(kind()))
    assert not unknown
    return utm.Config(**given)


@functools.cache
def small(task=None, **changes):
    """A small model with every weight random, so that no term hides behind a 0 or a 1."""
    config = utm.Config(**SMALL | changes)
    random = np.random.default_rng(0)
    parts = utm.recipe(config)
    shapes = jax.eval_shape(lambda: parts.Model(config, task or parts.Task(), nnx.Rngs(0)))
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


def source(edits=None):
    """utm.py with these replacements, and with as few generated puzzles as here."""
    code = (HERE / "utm.py").read_text()
    for old, new in (FEW_PUZZLES | (edits or {})).items():
        assert old in code
        code = code.replace(old, new)
    return code


def launch(flags, prelude="", edits=None, **env):
    """`python utm.py FLAGS` in a process of its own, after some Python."""
    script = os.path.abspath(f"../utm-{zlib.crc32(source(edits).encode())}.py")
    if not os.path.exists(script):  # The hosts of a pod must run one and the same file.
        Path(script).write_text(source(edits))
    code = f"import os, runpy, signal, sys\n{prelude}\nrunpy.run_path({script!r}, None, '__main__')"
    return subprocess.Popen(
        [sys.executable, "-c", code, *flags.split()],
        env=os.environ | {"PYTHONPATH": str(HERE)} | env,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, status=0):
    """All that the process printed."""
    out, errors = process.communicate(timeout=100)
    assert process.returncode == status, errors
    return out + errors


def outcome(folder):
    """All that a run computed: its metrics, and its last state."""
    saved = np.load(Path(folder, "checkpoints/40.npz"))
    return utm.Run(folder).history(), {k: saved[k].tobytes() for k in saved if k != "seconds"}


def latest(folder):
    return max(utm.Run(folder).checkpoints())


def unfinished(folder):
    """A copy of a run of 40 steps as it stood at step 30, in the folder `run`."""
    shutil.copytree(folder, "run", ignore=shutil.ignore_patterns("40.npz", "result.json"))


@pytest.fixture(scope="session", autouse=True)
def caches(tmp_path_factory):
    """Compiled programs are shared by all the tests' processes."""
    folder = tmp_path_factory.getbasetemp()
    folder = (folder.parent if os.getenv("PYTEST_XDIST_WORKER") else folder) / "cache"
    folder.mkdir(exist_ok=True)
    os.environ |= {"UTM_CACHE": str(folder), "HF_HOME": str(folder)}
    options = {"compilation_cache_dir": str(folder), "persistent_cache_min_compile_time_secs": 0}
    for name, value in options.items():
        jax.config.update(f"jax_{name}", value)
        os.environ[f"JAX_{name.upper()}"] = str(value)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def kept_program(config, task, program=functools.cache(utm.program)):  # noqa: B008
    is_papers = config.preset == "paper"
    return program(dataclasses.replace(config, run_dir=""), task) if is_papers else 0


@pytest.fixture(autouse=True)
def traced_once(request, monkeypatch):
    """Tracing is the rest of the cost, and only a test that edits the code needs it again."""
    if "edit" in request.node.name:
        request.addfinalizer(jax.clear_caches)
    else:
        monkeypatch.setattr(utm, "program", kept_program)
        monkeypatch.setattr(jax, "clear_caches", lambda: None)


@pytest.fixture(autouse=True)
def alone(monkeypatch):
    monkeypatch.setitem(sys.modules, "utm_extras", None)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """The finished folder of the flags in RUN."""
    folder = tmp_path_factory.mktemp("run")
    command(f"{RUN} --run_dir {folder}")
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
BATCHES = list(HERE.glob(".ci/utm-jax-outputs.npz"))
OTHERS = ("adamw_20_steps", "padded")  # Padding needs the extras, and is tested with them.
if SHARED:
    BATCHES += [path for path in sorted(SHARED.glob("parity/*")) if path.stem not in OTHERS]


def arrays_of(case, prefix):
    return {NAMES[key.split("/")[1]]: case[key] for key in case if key.startswith(f"{prefix}/")}


def model_of(case, task=None, **changes):
    given = json.loads(str(case["config"]))
    flags = {name: value for name, value in given.items() if name in vars(utm.Config())}
    return edit(small(task, **flags | changes), arrays_of(case, "weight"))


def assert_weights(tree, expected):
    assert utm.named(tree).keys() == expected.keys()
    for name, x in utm.named(tree).items():
        close(x, expected[name])


def assert_parity(model, case):
    thought, _ = forward(model, case["inputs"])
    loss, metrics, grads = gradient(model, np.stack([case["inputs"], case["labels"]], axis=1))

    cells = case["inputs"] != utm.PAD
    tokens = np.pad(cells, [(0, 0), (model.config.memory_tokens, 0)], constant_values=True)
    close(thought.logits[cells], case["logits"][cells], 2e-5)
    np.testing.assert_array_equal(thought.steps[tokens], case["steps"][tokens])
    close(loss, case["loss"], 1e-5)
    close(metrics["loss"], case["cross_entropy"], 1e-5)
    if cells.all():
        close(metrics["ponder_cost"], case["ponder_cost"], 1e-5)
    assert_weights(grads, arrays_of(case, "grad"))


@pytest.mark.parametrize("path", BATCHES, ids=lambda path: path.stem)
def test_a_batch_matches_the_authors_code(path):
    assert_parity(model_of(np.load(path)), np.load(path))


@needs_shared
def test_twenty_steps_match_the_authors_code(monkeypatch):
    monkeypatch.setattr(utm, "EMA_WARMUP", 0)  # The plain rule
    case = np.load(SHARED / "parity/adamw_20_steps.npz")
    model = model_of(case)
    config = model.config
    rule = utm.make_optimizer(config, 20)
    state = utm.TrainState(jnp.int32(0), model, model, rule.init(model), rule)
    monkeypatch.setattr(utm, "slice_size", lambda config, B, L: 1)  # So that slices are checked too
    step = jax.jit(lambda state, puzzles: utm.train_step(state, puzzles))
    for i, puzzles in enumerate(np.stack([case["inputs"], case["labels"]], axis=2)):
        state, metrics = step(state, puzzles)
        weight = config.ponder_lambda * min(1, i / config.lambda_warmup_steps)
        close(metrics["loss"] + weight * metrics["ponder_cost"], case["loss"][i])
    assert_weights(state.model, arrays_of(case, "final"))
    assert_weights(state.ema, arrays_of(case, "ema"))


def equations(weights, puzzle, T=2, H=2, K=4):
    """The paper's model on one puzzle, in float64: logits, steps, and the loss at lambda 0.1."""
    w = {name: np.float64(weights[ours]) for name, ours in NAMES.items() if ours in weights}
    position = np.r_[:T, :36]
    erf = np.vectorize(math.erf)

    def heads(x, name):
        y = (x @ w[name]).reshape(T + 36, H, -1).swapaxes(0, 1)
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
    h = h + w["type_embedding"][[0] * T + [1] * 36]
    mass, steps, remainder = np.zeros((3, T + 36))
    running = np.ones(T + 36, bool)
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
    entropy = np.log(np.exp(logits).sum(1)) - logits[np.arange(36), puzzle[1]]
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
    model = jax.jit(lambda: utm.Model(utm.Config(), utm.Task(), nnx.Rngs(0)))()
    hard = np.where(np.arange(81) % 4, utm.BLANK, 2 + 7 * np.arange(81)[None] % 9)  # 21 clues
    settle = jax.jit(lambda model: model.settle(hard, 18).steps.mean())
    assert optax.tree.size(model) == 3_177_612
    assert settle(model) > 17.5
    assert 1.9 < settle(edit(model, {"router.bias": [0]})) < 2.5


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


def test_a_test_stops_at_the_last_halt_with_the_answer_of_the_whole_loop(monkeypatch):
    model = edit(small(), {"router.kernel": np.zeros((16, 1)), "router.bias": [0.5]})
    full, trace = forward(model, PUZZLES[:2, 0])
    loops_run = []
    halt = utm.halt

    def counted(*arguments, **options):
        jax.debug.callback(lambda: loops_run.append(1))
        return halt(*arguments, **options)

    monkeypatch.setattr(utm, "halt", counted)
    close(model.settle(PUZZLES[:2, 0], 1_000_000).logits, full.logits, 1e-6)
    assert len(loops_run) == 2
    close(trace["p"], np.full((4, 2, 38), jax.nn.sigmoid(0.5)))
    assert trace["logits"][2:].std(axis=-1).min() > 0.1
    close((trace["w"][:, :, 2:, None] * trace["logits"]).sum(axis=0), full.logits)


def test_a_loss_on_every_loop_logs_no_trace(monkeypatch):
    ponder = utm.Model.ponder
    monkeypatch.setattr(utm.Model, "ponder", lambda *arguments: ponder(*arguments, trace=True))
    _, (metrics, _) = jax.eval_shape(lambda: utm.loss_fn(small(), PUZZLES[:2], 0))
    assert max(x.size for x in metrics.values()) == 4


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


def test_bfloat16_is_close_to_float32():
    _, _, exact = gradient(small(disable_act=True, dtype="float32"), PUZZLES[:2])
    _, _, rough = gradient(small(disable_act=True, dtype="bfloat16"), PUZZLES[:2])
    exact = exact.layers[0].mlp.up[...]
    rough = rough.layers[0].mlp.up[...]
    assert 1e-4 < np.abs(exact - rough).mean() / np.abs(exact).mean() < 0.05


def test_float32_by_name_is_float32_on_any_device():
    for dtype, named in (("float32", True), ("auto", False)):
        program = utm.compiled(utm.Config(dtype=dtype), lambda x: x @ x, np.ones((9, 9), "float32"))
        assert ("operand_precision={highest" in program.as_text()) == named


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
    assert utm.product_dtype(utm.Config()) == dtype


def test_the_full_size_step_lowers_for_accelerators(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    data = utm.Data(utm.Task(), *np.ones((2, 256, 2, 81), "uint8"))
    state = jax.eval_shape(lambda: utm.initial_state(utm.Config(dtype="bfloat16"), data))
    traced = jax.jit(utm.train_step).trace(state, data.train)
    program = traced.lower(lowering_platforms=("tpu", "cuda")).as_text()
    assert f"{128 * 97}x1408xbf16" in program


@pytest.mark.parametrize(
    "gib, flags, L, size",
    [
        (105, {}, 81, 256),
        (15.75, {}, 81, 128),
        (15.75, {"memory_tokens": 64}, 81, 64),
        (11, {"dtype": "float32"}, 81, 32),
        (15.75, {}, 900, 4),
    ],
)
def test_slices_fit_the_device(gib, flags, L, size, monkeypatch):
    device = argparse.Namespace(memory_stats=lambda: {"bytes_limit": gib * 2**30})
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    assert utm.slice_size(utm.Config(**{"dtype": "bfloat16"} | flags), 256, L) == size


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
    rule = optax.identity()
    update = jax.jit(lambda state: state.update(zeros, {})[0].ema.head.bias[0])
    for step, share in ((1, 40 / 41), (360, 0.1), (40_000, 0.001), (60_000, 0.001)):
        close(update(utm.TrainState(jnp.int32(step - 1), ones, zeros, (), rule)), share)


# Data


def is_valid(answer):
    grid = np.reshape(answer, (6, 6))
    boxes = grid.reshape(3, 2, 2, 3).swapaxes(1, 2).reshape(6, 6)
    return (np.sort([*grid, *grid.T, *boxes]) == np.arange(2, 8)).all()


def count_solutions(grid):
    """By trying everything, which shares nothing with the generator."""

    def options(r, c):
        box = grid[r // 2 * 2 :, c // 3 * 3 :][:2, :3]
        return set(range(2, 8)) - {*grid[r], *grid[:, c], *box.flat}

    blanks = np.argwhere(grid == utm.BLANK)
    if not len(blanks):
        return 1
    r, c = min(blanks, key=lambda cell: len(options(*cell)))
    total = 0
    for digit in options(r, c):
        grid[r, c] = digit
        total += count_solutions(grid)
    grid[r, c] = utm.BLANK
    return total


def test_generated_puzzles_have_ten_clues_and_one_solution():
    assert 9.8 < (PUZZLES[:, 0] != utm.BLANK).sum(axis=1).mean() < 10.6
    for question, answer in PUZZLES[:20]:
        assert is_valid(answer)
        assert ((question == answer) | (question == utm.BLANK)).all()
        assert count_solutions(question.reshape(6, 6).copy()) == 1


def test_the_mini_puzzles_stay_the_same_and_no_test_answer_is_trained_on():
    data = utm.generate_sudoku(32_000, 1024)
    assert (
        utm.checksum(data) == "of 27040 + 1024 rows, CRC 36d8ef4a"
    )  # Saved runs are tested on them.
    assert not set(map(bytes, data.test[:, 1])) & set(map(bytes, data.train[:, 1]))


def test_tokenise_keeps_a_grids_size_and_refuses_what_is_none():
    np.testing.assert_array_equal(utm.tokenise([text(PUZZLES[0, 0])]), PUZZLES[:1, 0])
    assert utm.tokenise(["0.14"[::-1] * 4]).tolist() == [[5, 2, 1, 1] * 4]
    for grids in (["." * 35], ["." * 36, "." * 35], ["7" * 36], ["x" * 81]):
        with pytest.raises(ValueError, match="n x n cells"):
            utm.tokenise(grids)


@seeded
@given(st.integers(0, 99), st.integers(4, 30), st.integers(0, 40))
def test_batches_depend_on_seed_and_step_alone(seed, rows, first):
    config = utm.Config(seed=seed, batch_size=4)
    data = utm.Data(utm.Task(), np.arange(rows), PUZZLES)
    whole = list(itertools.islice(utm.batches(config, data, 0), 50))
    resumed = list(itertools.islice(utm.batches(config, data, first), 50 - first))
    np.testing.assert_array_equal(resumed, whole[first:])
    assert len(set(np.concatenate(whole[: rows // 4]))) == rows // 4 * 4


def test_the_seed_changes_weights_and_batches():
    data = utm.Data(SIX, PUZZLES, PUZZLES)
    configs = [utm.Config(**SMALL, seed=seed) for seed in (0, 1)]
    heads = [utm.initial_state(config, data).model.head.kernel[...] for config in configs]
    batches = [next(utm.batches(config, data, 0))[:, 1] for config in configs]
    for first, second in (heads, batches):
        assert (first != second).mean() > 0.5


def test_the_download_reads_answers_as_text(tmp_path, monkeypatch):
    import datasets

    for name, puzzles in (("train", PUZZLES[10:]), ("test", PUZZLES[:10])):
        rows = [f"x,{text(q)},{text(a)},{i}" for i, (q, a) in enumerate(puzzles)]
        Path(f"{name}.csv").write_text("\n".join(["source,question,answer,rating", *rows]))
    load = datasets.load_dataset
    monkeypatch.setattr(datasets, "load_dataset", lambda _, **kw: load(str(tmp_path), **kw))
    data = utm.load_data(utm.Config())
    assert data.train.dtype == np.uint8
    np.testing.assert_array_equal(data.train, PUZZLES[10:])
    np.testing.assert_array_equal(data.test, PUZZLES[:10])
    assert data.notes["rating"].tolist() == list(range(10))

    Path("train.csv").write_text('source,question,answer,rating\nx,"1')
    assert "EOF inside string" in refusal("")  # The cause, and not only that it failed


# Evaluation


def test_eval_scores_what_the_model_predicts_and_exact_match_is_not_cell_accuracy():
    model = small(disable_act=True, test_loops=6, batch_size=3)
    guesses = np.array(forward(model, PUZZLES[:4, 0])[0].logits.argmax(-1), "uint8")
    guesses[0, 0] = guesses[0, 0] % 10 + 1
    test = np.stack([PUZZLES[:4, 0], guesses], axis=1)
    result = utm.evaluate(model, utm.Data(utm.Task(), test, test))
    assert (result["puzzles"], result["exact_match"], result["max_loops"]) == (4, 0.75, 6)
    assert result["cell_accuracy"] == pytest.approx(1 - 1 / np.count_nonzero(guesses))


def test_a_sample_is_fair_to_a_sorted_file_and_always_the_same():
    data = utm.Data(SIX, PUZZLES, np.zeros(10_000))
    rows = utm.test_rows(utm.Config(seed=1), data, 400)
    assert len(set(rows)) == 400
    assert np.histogram(rows, 4, (0, 10_000))[0].min() > 75
    assert set(utm.test_rows(utm.Config(seed=2), data, 40)) < set(rows)
    assert utm.test_rows(utm.Config(first_rows=True), data, 3).tolist() == [0, 1, 2]
    assert len(utm.test_rows(utm.Config(), data, 0)) == 10_000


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


def test_help_lists_every_flag(capsys):
    with pytest.raises(SystemExit) as stop:
        command("--help")
    shown = capsys.readouterr().out
    assert stop.value.code == 0
    assert all(f"--{name}" in shown for name in vars(utm.Config()))


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--memory_token 4", "--memory_token"),
        ("--num_heads 7", "--num_heads 7 must divide"),
        ("--lr nan", "--lr must be"),
        ("--lr fast", "--lr"),
        ("--optimizer sgd", "--optimizer sgd"),
        ("--memory_tokens -1", "--memory_tokens must be"),
        ("--data hard-mini --batch_size 9999", "fewer than --batch_size"),
        *[(flags, "pip install") for flags in ("--preset demo", "--augment", "--data mine")],
        ("solve run 1", "pip install"),
        (f"{RUN} --run_dir /dev/null/run", "/dev/null/run"),
        ("", "Offline, try --preset mini"),
        ("eval nowhere", "holds no run"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(flags, cause):
    assert cause in refusal(flags)
    assert not os.listdir()


def test_a_batch_must_divide_over_the_devices(monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 3)
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    assert "256 does not divide over 3" in refusal("")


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
    assert sorted(os.listdir(trained / "checkpoints")) == ["30.npz", "40.npz"]
    close(np.add(history[-1]["cell_to_memory"], history[-1]["cell_to_cell"]), [1, 1])
    assert max(history[-1]["cell_to_memory"]) < 0.5  # Two of the 38 tokens are memory.
    scored = command(f"eval {trained}")
    assert "code" not in scored
    assert (scored["step"], scored["loss"]) == (40, result["loss"])


def test_a_run_in_a_thread_compiles_once_and_reports_each_record(caplog, capsys):
    flags = f"{TINY} --data hard-mini --memory_tokens 0 --batch_size 128 --epochs 2"
    config = configure(f"{flags} --eval_puzzles 6 --eval_interval 2")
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
    assert caplog.text.count("Compiling jit(test_step)") in (1, 2)  # Not for each of its tests
    assert result["steps"] == 2 * (len(PUZZLES) // 128)
    assert Path(result["run_dir"]).parent == Path("runs").resolve()
    assert records == utm.Run(result["run_dir"]).history()
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Step")]
    assert len(lines) == result["steps"] // 2
    assert all(len(line) <= 80 and "mean halt" in line for line in lines)


def test_a_finished_run_is_tested_again_and_not_trained_again(trained, monkeypatch):
    shutil.copytree(trained, "run")
    monkeypatch.setattr(utm, "fit", None)
    result = utm.train(configure(f"{RUN} --run_dir run --test_puzzles 9 --test_loops 3"))
    assert (result["steps"], result["puzzles"], result["max_loops"]) == (40, 9, 3)
    assert outcome("run") == outcome(trained)
    assert utm.Run("run").read("earlier_result.json")["puzzles"] == 6


def test_a_finished_run_outlives_its_checkpoints(trained):
    run = utm.Run(shutil.copytree(trained, "run", ignore=shutil.ignore_patterns("checkpoints")))
    result = run.read("result.json")
    assert command(f"{RUN} --run_dir run") == result | {"run_dir": str(run.folder)}
    assert (run.history(), run.read("result.json")) == (utm.Run(trained).history(), result)


def test_any_folder_name_will_do(trained):
    folder = "proj [v2]/a\\b *?"
    shutil.copytree(trained, folder, ignore=shutil.ignore_patterns("40.npz", "result.json"))
    utm.train(dataclasses.replace(configure(RUN), run_dir=folder))
    assert outcome(folder) == outcome(trained)


def test_steps_that_have_lost_their_checkpoint_are_trained_again(trained):
    shutil.copytree(trained, "run", ignore=shutil.ignore_patterns("40.npz"))
    assert command("eval run")["step"] == 30
    command(f"{RUN} --run_dir run")
    assert outcome("run") == outcome(trained)


@pytest.mark.parametrize("kind", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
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
    assert latest("run") == 33
    utm.train(configure(f"{RUN} --run_dir run"))
    assert outcome("run") == outcome(trained)


def test_killed_within_a_save_it_resumes_bit_for_bit(trained):
    die_at_the_last_moment = (
        "sys.addaudithook(lambda event, args: event == 'os.rename'"
        " and str(args[1]).endswith('checkpoints/20.npz') and os.kill(os.getpid(), signal.SIGKILL))"
    )
    finish(launch(f"{RUN} --run_dir run", die_at_the_last_moment), -signal.SIGKILL)
    assert utm.Run("run").history()[-1]["step"] >= 20
    assert latest("run") == 10
    utm.train(configure(f"{RUN} --run_dir run"))
    assert outcome("run") == outcome(trained)
    assert sorted(os.listdir("run/checkpoints")) == ["30.npz", "40.npz"]


def test_a_second_trainer_is_refused_whatever_its_temporary_folder(tmp_path):
    with utm.Run("run").lock():
        printed = finish(launch(f"{RUN} --run_dir ./run/", TMPDIR=str(tmp_path)), status=1)
    assert "another command is training in" in printed


def test_nan_keeps_the_last_good_checkpoint(trained):
    unfinished(trained)
    saved = dict(np.load("run/checkpoints/30.npz"))
    np.savez("run/checkpoints/30.npz", **saved | {"model.head.bias": np.full(8, np.nan, "float32")})
    assert "NaN by step 32" in refusal(f"{RUN} --run_dir run")
    assert os.listdir("run/checkpoints") == ["30.npz"]

    os.remove("run/checkpoints/30.npz")  # With nothing saved, the folder is free.
    utm.train(configure(f"{RUN} --run_dir run"))
    assert outcome("run") == outcome(trained)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
def test_a_full_disk_is_named_and_loses_nothing(trained):
    unfinished(trained)

    def fill_the_disk(record):
        if record["step"] == 40:
            os.symlink("/dev/full", "run/draft.tmp")

    with pytest.raises(ValueError, match="40.npz cannot be saved.*No space left"):
        utm.train(configure(f"{RUN} --run_dir run"), fill_the_disk)
    assert command("eval run")["step"] == 30


@pytest.mark.parametrize("damage", ["truncated", "one bit"])
def test_a_damaged_checkpoint_is_named(trained, damage):
    last = Path(shutil.copytree(trained, "run")) / "checkpoints/40.npz"
    content = bytearray(last.read_bytes())
    content[content.index(np.load(last)["ema.head.kernel"].tobytes())] ^= 1
    last.write_bytes(content[:999] if damage == "truncated" else content)
    assert "checkpoints/40.npz is damaged" in refusal("eval run")


def test_reformatted_and_torn_files(trained):
    run = utm.Run(shutil.copytree(trained, "run"))
    saved = run.read("config.json")
    metrics = Path("run/metrics.jsonl").read_text()
    Path("run/config.json").write_text(json.dumps(saved, indent=2), encoding="utf-8-sig")
    assert run.record()["config"]["steps"] == 40
    for cut in range(2, len(metrics.splitlines()[-1])):
        Path("run/metrics.jsonl").write_text(metrics[:-cut])
        assert run.history()[-1]["step"] == 36
    Path("run/metrics.jsonl").write_text(metrics.strip())
    assert run.history()[-1]["step"] == 40

    Path("run/metrics.jsonl").write_text(metrics[:20] + "\n{oops}\n")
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


# An edit takes effect


def reversed_batches(config, data, first_step, batches=utm.batches):
    return batches(config, data._replace(train=data.train[::-1]), first_step)


@pytest.mark.parametrize(
    "name, value", [("EPSILON", 0.999), ("EMA_WARMUP", 2), ("batches", reversed_batches)]
)
def test_an_edit_gets_its_own_run_and_keeps_the_earlier(trained, name, value, monkeypatch):
    shutil.copytree(trained, "run")
    before = utm.Run("run").read("result.json")
    with monkeypatch.context() as patch:
        patch.setattr(utm, name, value)
        edited = utm.train(configure(f"{RUN} --run_dir run"))
    assert Path(edited["run_dir"]).name == "run-edit1"
    assert edited["loss"] != before["loss"]
    assert (outcome("run"), utm.Run("run").read("result.json")) == (outcome(trained), before)


def test_an_edit_to_the_tally_is_not_answered_with_the_old_score(trained, monkeypatch):
    shutil.copytree(trained, "run")
    tally = utm.tally
    monkeypatch.setattr(utm, "tally", lambda *scores: tally(*scores) | {"exact_match": 7})
    assert utm.train(configure(f"{RUN} --run_dir run"))["exact_match"] == 7
    assert utm.Run("run").read("earlier_result.json") == utm.Run(trained).read("result.json")


def test_an_edited_default_takes_effect_and_a_comment_changes_nothing(trained):
    shutil.copytree(trained, "run")
    words = {"class Derf": "# A comment\nclass Derf", "wants_more": "goes_on"}
    for edits in (words, {'flag("derf", "the block\'s normalisation", "rms")': 'flag("rms", "")'}):
        finish(launch(f"{RUN} --run_dir run", ALONE, edits))
        assert os.path.exists("run-edit1") == (edits is not words)
    assert "ema.layers.0.mlp_norm.scale" in outcome("run-edit1")[1]


def test_an_edited_models_score_is_not_passed_off_as_the_runs(trained, monkeypatch):
    monkeypatch.setattr(utm.Context, "rotate", lambda self, x: x)
    scored = command(f"eval {trained}")
    own = utm.Run(trained).read("result.json")
    assert scored["loss"] != own["loss"]
    assert (scored["code"], scored["own_exact_match"]) == ("EDITED since training", 0)


def test_other_versions_carry_a_run_on_and_say_so(trained, monkeypatch, capsys):
    unfinished(trained)
    monkeypatch.setattr(utm, "VERSIONS", "utm 9")
    assert "other versions" in command("eval run")["code"]
    shutil.copytree("run", "run-edit1")
    utm.train(configure(f"{RUN} --run_dir run"))
    assert "Other versions began this run" in capsys.readouterr().out
    assert outcome("run") == outcome(trained)

    config = configure(RUN)
    data = utm.load_data(config)
    named = utm.find_run(config, utm.describe(config, data))[0].folder
    for folder in (named, f"{named}-edit1"):  # Which of them is the code now?
        shutil.copytree(trained, folder)
    assert "choose one with --run_dir" in refusal(RUN)


def test_another_random_generator_is_no_edit():
    config = configure(RUN)
    with jax.default_prng_impl("rbg"):
        under_rbg = utm.program(config, SIX)
    assert under_rbg == utm.program(dataclasses.replace(config, seed=1), SIX)


def assert_same_numbers(folder, reference):
    ours = utm.Run(folder)
    theirs = utm.Run(reference)
    for name in ("step", "loss", "grad_norm", "weight_norm"):
        close([r[name] for r in ours.history()], [r[name] for r in theirs.history()], 1e-3)
    close(ours.read("result.json")["loss"], theirs.read("result.json")["loss"], 1e-3)


def test_four_devices_resume_the_run_of_one_and_give_its_numbers(trained):
    unfinished(trained)
    printed = finish(launch(f"{RUN} --run_dir run", JAX_NUM_CPU_DEVICES="4"))
    assert "4 x cpu" in printed
    assert "began this run" not in printed
    assert_same_numbers("run", trained)
    assert command("eval run")["step"] == 40  # And one device reads what four wrote.


# The ways in


def test_mini_learns_and_shows_both_scores_and_a_solved_puzzle():
    """On easier puzzles than its own, which take a minute."""
    flags = "--preset mini --steps 300 --warmup_steps 50 --max_ponder_steps 2 --cell_embedding"
    easier = {"ROUNDS = 6": "ROUNDS = 1", "tries = 600": "tries = 4000"}
    fast = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}
    printed = finish(launch(f"{flags} --eval_puzzles 0", ALONE, easier, **fast))
    *_, at_two, at_three = (line for line in printed.splitlines() if "exact match" in line)
    assert at_two.startswith("On 64 test puzzles")
    assert at_three.startswith("With 3 loops")
    rows = printed.split(at_three)[1].splitlines()[2:8]
    assert is_valid(1 + np.array([re.findall(r"\d", row) for row in rows], int))


def pasted(flags, edits=None):
    return source({'ARGS = "--preset mini"': f'ARGS = "{flags}"'} | (edits or {}))


def notebook(*cells):
    """The outputs of each cell, in a real kernel."""
    import nbclient
    import nbformat

    book = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code) for code in cells])
    nbclient.NotebookClient(book, timeout=150, allow_errors=True).execute()
    return [json.dumps(cell.outputs) for cell in book.cells]


def test_pasted_alone_into_a_notebook():
    _, first, second, edited, mistake, handlers = notebook(
        f"import sys\n{ALONE}",
        pasted(RUN),
        pasted(RUN),
        f"EPSILON = 0.999\nprint(run_command('{RUN}'.split())['loss'] != result['loss'])",
        pasted("--num_heads 7"),
        "print(signal.getsignal(signal.SIGTERM) == signal.SIG_DFL, result['steps'], model.task)",
    )
    assert "at step 0" in first
    assert "at step 0" not in second
    assert '"error"' not in first + second + edited
    assert "-edit1" in edited
    assert "True" in edited
    assert "must divide" in mistake
    assert len(mistake) < 2000  # No crash of IPython's own
    assert "True 40 Task(vocab=8" in handlers


def test_import_does_no_work_and_a_broken_flax_is_explained():
    code = "import utm, jax._src.xla_bridge as b; assert not b.backends_are_initialized()\n"
    code += "import sys; assert 'utm_extras' not in sys.modules\n"
    code += "import importlib, sys; sys.modules['flax'] = None; importlib.reload(utm)"
    done = subprocess.run([sys.executable, "-c", code], cwd=HERE, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.count("\n") == 1
    assert 'pip install "flax' in done.stderr
