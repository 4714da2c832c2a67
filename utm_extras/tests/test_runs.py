"""Run folders: those of earlier releases, --init_from, and the ways in."""

import json
import os
import re
import shutil
import tomllib
from pathlib import Path

import nbformat
import numpy as np
import pytest
from conftest import documented_code, sample, write_csv

import utm
from test_utm import (
    HERE,
    RUN,
    close,
    command,
    configure,
    finish,
    launch,
    notebook,
    pasted,
    refusal,
    source,
    text,
)
from test_utm import PUZZLES as SIXES
from utm_extras.runs.starting import inherit, prepare

CHANGELOG = (HERE / "docs/changelog.md").read_text()
EARLIER = [("run-format-1", name) for name in ("paper", "fast", "urm", "ut", "lm")]
EARLIER += [("run-format-1", "arc")]
UPGRADES = {  # What the changelog says to add to the earlier command
    "urm": "--qk_norm --no-halting_head",
    "arc": "--qk_norm --no-halting_head --plain_rows",
    "ut": "--positions sinusoid --position_offsets 0",
    "lm": "--kv_heads 0 --no-tie_embeddings",
    "fast": re.findall(r"`(--no-candidates .*?)`", CHANGELOG)[0],
}
EARLIER += [("run-format-2", name) for name in ("unfinished", "laptop", "arc")]
# If these fail after a change, raise utm.__version__.
EARLIER += [("run-format-3", name) for name in ("unfinished", "laptop")]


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
    flags = f"--run_dir {folder}" if name == "laptop" else f"{upgrade} {saved['flags']}"
    assert command(flags)["run_dir"] == str(folder.resolve())
    close([line["loss"] for line in utm.Run(folder).history()], saved["training_loss"])


def test_a_run_is_not_carried_on_with_what_its_preset_has_gained_since():
    saved = sample("run-format-3", "laptop")
    result = command(f"{saved['flags']} --run_dir {saved['folder']}")
    assert result["run_dir"].endswith("-edit1")


def test_the_package_has_the_version_that_runs_record():
    project = tomllib.loads((HERE / "pyproject.toml").read_text())["project"]
    assert project["version"] == utm.__version__


def test_a_demo_run_of_format_1_opens_whole():
    shutil.unpack_archive(HERE / ".ci/run-format-1.zip")
    result = utm.Run("run").read("result.json")
    close(command("eval run")["loss"], result["loss"])
    os.remove("run/result.json")
    close(command("--run_dir run")["loss"], result["loss"])  # With its pool restored


def test_checkpoints_that_orbax_left_unreadable_under_brackets_are_recovered():
    saved = sample("run-format-2", "paper")
    folder = Path(shutil.copytree(saved["folder"], "[v2]/a\\b"))
    os.remove(folder / "checkpoints/4/default/manifest.ocdbt")
    shutil.rmtree(folder / "checkpoints/4/default/d")
    close(command(f"eval {folder}")["loss"], saved["test_loss"])
    for path in folder.glob("checkpoints/4/**/d/*"):
        os.truncate(path, 20)
    assert "checkpoints/4 is damaged" in refusal(f"eval {folder}")


@pytest.mark.parametrize("flags", ["--steps 80", f"{RUN} --seed 3", "--preset demo"])
def test_a_folder_that_other_flags_began_is_refused_before_any_download(trained, flags):
    line = refusal(f"{flags} --run_dir {trained}")
    assert "was made with" in line
    assert "--init_from" in line


def test_the_papers_commands_never_import_the_extras_and_a_students_edits_are_reached():
    own_branch = '    if config.data == "own":\n        return generate_sudoku()\n'
    edits = {
        "    # Training\n": '    inject_input: bool = flag(True, "mine")\n',
        "def load_data(config: Config) -> Data:\n": f"def load_data(config):\n{own_branch}",
        "with run.lock():": "with exit(print(config.inject_input, 'utm_extras' in sys.modules)):",
    }
    assert "True False" in finish(launch(RUN, edits=edits))
    assert "Data: own" in finish(launch(f"{RUN} --data own", edits=edits))


def test_init_from_starts_from_the_ema_with_that_runs_settings(trained, tmp_path):
    data = write_csv(tmp_path, [f"{text(q)},{text(a)}" for q, a in SIXES[:9]])
    result = command(f"--init_from {trained} --data {data} --steps 1 --lr 0")
    before = utm.named(utm.Run(trained).load())
    after = utm.named(utm.Run(result["run_dir"]).load())
    for name in before:
        np.testing.assert_allclose(after[name], before[name], atol=1e-6)
    source = shutil.copytree(trained, "source")
    config = utm.Config(**inherit({"init_from": source, "steps": 1}))
    before = utm.describe(*prepare(config))["flags"]
    os.remove("source/checkpoints/40.npz")  # Other weights in the same place make another run.
    assert utm.describe(*prepare(config))["flags"] != before
    assert "another model" in refusal(f"--init_from {trained} --memory_tokens 3")
    assert "other tokens" in refusal(f"--init_from {trained} --data demo")


def test_init_from_takes_a_run_whose_preset_has_changed_since():
    config, _ = prepare(
        utm.Config(**inherit({"init_from": sample("run-format-1", "fast")["folder"]}))
    )
    assert (config.candidates, config.positions) == (False, "grid")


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
    printed = finish(launch("--help", edits={"\nPAD = 0\n": "\nPAD = 0\nprint('loaded')\n"}))
    assert printed.count("loaded") == 1
    assert printed.index("--memory_tokens") < printed.index("--candidates")


def test_the_tensorboard_recipe(trained):
    code = documented_code("docs/usage.md", "SummaryWriter")
    shutil.copytree(trained, "run", ignore=shutil.ignore_patterns("40.npz"))
    names = {"utm": utm, "config": configure(f"{RUN} --run_dir run")}
    exec(code, names)
    [events] = Path().glob("**/events.out.tfevents.*")
    assert events.read_bytes().count(b"eval_exact_match") == 1
    assert events.read_bytes().count(b"router_grad_norm") == 3


def test_pasted_with_the_extras_a_second_paste_is_the_one_in_force(trained):
    shutil.copytree(trained, "run")
    _, first, figures, edited = notebook(
        f"import sys\nsys.path.append({str(HERE)!r})\n%matplotlib inline",
        pasted("--run_dir run"),
        "import utm\nutm.report('run')",
        pasted("eval run --breakdown", {"jax.lax.erf(": "jnp.tanh("}),
    )
    assert "exact match" in first
    assert figures.count("image/png") == 2
    assert "EDITED" in edited


def test_the_lesson_runs_on_the_lone_file():
    small = "hidden_size=16, max_ponder_steps=2, steps=4, eval_interval=2, eval_puzzles=16"
    lesson = nbformat.read(HERE / "docs/lesson.ipynb", as_version=4)
    cells = [cell.source for cell in lesson.cells if cell.cell_type == "code"]
    Path("utm.py").write_text(source())
    outputs = notebook(
        "import sys\nsys.modules['utm_extras'] = None\n%matplotlib inline",
        *(cell.replace('preset="mini"', f'preset="mini", {small}') for cell in cells),
    )
    assert '"error"' not in "".join(outputs)
    assert "-edit1" in "".join(outputs)
    assert "".join(outputs).count("image/png") == json.dumps(lesson).count("image/png") > 4
