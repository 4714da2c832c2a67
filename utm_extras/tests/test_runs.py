"""Run folders: those of earlier releases, --init_from, and the ways in."""

import argparse
import os
import re
import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest
from conftest import ROWS, write_csv

import utm
from test_utm import (
    HERE,
    RUN,
    close,
    command,
    documented_code,
    finish,
    launch,
    notebook,
    pasted,
    refusal,
    sample,
)

EARLIER = [("run-format-1", name) for name in ("paper", "unfinished", "fast", "urm", "ut", "lm")]
EARLIER += [("run-format-1", "arc")]
UPGRADES = {  # What the changelog says to add to the earlier command
    "urm": "--qk_norm --no-halting_head",
    "arc": "--qk_norm --no-halting_head --plain_rows",
    "ut": "--positions sinusoid --position_offsets 0",
    "lm": "--kv_heads 0 --no-tie_embeddings",
    "fast": re.findall(r"`(--no-candidates .*?)`", (HERE / "docs/changelog.md").read_text())[0],
}
EARLIER += [("run-format-2", name) for name in ("paper", "laptop", "arc")]


@pytest.mark.parametrize("archive, name", EARLIER)
def test_an_earlier_run_evaluates_to_its_figures_and_is_carried_on(archive, name):
    saved = sample(archive, name)
    folder = Path(saved["folder"])
    record = utm.Run(folder).read("config.json")
    if os.path.isabs(record["config"]["data"]):  # The archive holds its data too.
        record["config"]["data"] = os.path.abspath(os.path.basename(record["config"]["data"]))
        utm.Run(folder).write("config.json", record)

    scored = command(f"eval {folder}")
    close(scored["loss"], saved["test_loss"])
    close(scored["cell_accuracy"], saved["cell_accuracy"])
    upgrade = UPGRADES.get(name, "") if archive == "run-format-1" else ""
    assert command(f"{upgrade} {saved['flags']}")["run_dir"] == str(folder.resolve())
    assert command(f"--run_dir {folder}")["steps"] == 4
    close([line["loss"] for line in utm.Run(folder).history()], saved["training_loss"])


def test_a_demo_run_of_format_1_opens_whole():
    shutil.unpack_archive(HERE / ".ci/run-format-1.zip")
    result = utm.Run("run").read("result.json")
    close(command("eval run")["loss"], result["loss"])
    assert command("--run_dir run --test_puzzles 2")["puzzles"] == 2  # With its pool restored


def test_init_from_starts_from_the_ema_with_that_runs_settings(trained, tmp_path):
    data = write_csv(tmp_path, ROWS)
    result = command(f"--init_from {trained} --data {data} --steps 1 --lr 0")
    before = utm.named(utm.Run(trained).load())
    after = utm.named(utm.Run(result["run_dir"]).load())
    for name in before:
        np.testing.assert_allclose(after[name], before[name], atol=1e-6)
    assert "another model" in refusal(f"--init_from {trained} --memory_tokens 3")
    assert "other tokens" in refusal(f"--init_from {trained} --data mini")


@pytest.mark.parametrize(
    "theirs, ours",
    [
        ("--num_memory_tokens 16", "--memory_tokens"),
        ("--global_batch_size=256", "--batch_size"),
        ("--data_paths a b", "--data"),
        ("--checkpoint_dir a", "--run_dir"),
        ("evall run", "eval"),
    ],
)
def test_an_unknown_flag_names_the_nearest(theirs, ours):
    assert f"did you mean {ours}?" in refusal(theirs)


def test_the_script_is_not_imported_a_second_time():
    loud = (HERE / "utm.py").read_text().replace("\nPAD = 0\n", "\nPAD = 0\nprint('loaded')\n")
    Path("utm.py").write_text(loud)
    assert finish(launch("--help", script="utm.py")).count("loaded") == 1


def test_the_tensorboard_recipe(trained):
    code = documented_code("docs/usage.md", "SummaryWriter")
    shutil.copytree(trained, "run", ignore=shutil.ignore_patterns("40"))
    names = {"utm": utm, "config": utm.Run("run").settings().config}
    exec(code, names)
    [events] = Path().glob("**/events.out.tfevents.*")
    assert events.read_bytes().count(b"eval_exact_match") == 1
    assert events.read_bytes().count(b"router_grad_norm") == 3


def test_pasted_with_the_extras_a_second_paste_is_the_one_in_force(trained):
    shutil.copytree(trained, "run")
    cell = pasted(f"{RUN} --run_dir run")
    _, first, figures, edited = notebook(
        f"import sys\nsys.path.append({str(HERE)!r})\n%matplotlib inline",
        cell,
        "report('run')",
        cell.replace("jax.lax.erf(", "jnp.tanh("),
    )
    assert "already finished" in first
    assert figures.count("image/png") == 2
    assert "has been edited" in edited


def test_a_step_that_cannot_fit_is_refused(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: argparse.Namespace(total=1000))
    assert "GiB on a device with 0.0: lower --batch_size" in refusal(RUN)


def test_the_log_has_each_heads_attention_to_memory(trained):
    last = utm.Run(trained).history()[-1]
    close(np.add(last["cell_to_memory"], last["cell_to_cell"]), [1, 1])
    assert max(last["cell_to_memory"]) < 0.5  # Two of the 83 tokens are memory.
