"""`report` and run_sweep.sh."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest

import utm
from test_utm import HERE, RUN, TINY, command, configure, source, unfinished
from utm_extras.commands.findings import deduction_rounds
from utm_extras.settings import Settings, changed_flags, check_use


def copy(source, name, config=None, saved=None, **result):
    """A copy of a run, as if it had had other settings or another result."""
    run = utm.Run(shutil.copytree(source, name))
    record = run.read("config.json") | (saved or {})
    record["config"] |= config or {}
    run.write("config.json", record)
    run.write("result.json", run.read("result.json") | result)
    return name


def table(capsys, monkeypatch, *folders):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    utm.report(folders)
    lines = capsys.readouterr().out.splitlines()
    return [line[2:-2].split(" | ") for line in lines if line.startswith("|")][2:]


def test_only_seeds_of_one_experiment_are_averaged(trained, capsys, monkeypatch):
    code = utm.Run(trained).read("config.json")["code"]
    folders = [
        copy(trained, "r", exact_match=0),
        "./r",
        copy("r", "copied"),
        copy(trained, "seed", {"seed": 1}, exact_match=1),
        copy(trained, "data", {"seed": 2}, {"data": "of other rows"}),
        copy(trained, "puzzles", {"seed": 3}, puzzles=1),
        copy(trained, "edited", {"seed": 4}, {"code": {utm.VERSIONS: [0, 0]}}),
        copy(trained, "release", {"seed": 5}, {"code": {"utm 1.0.0": []} | code}),
        copy(trained, "twin", exact_match=0.25),
    ]
    seeds, data, puzzles, edited, release, twin = table(capsys, monkeypatch, *folders)
    assert seeds[1:5] == ["2", "2", "6", "50.0 ± 70.7"]
    assert "of other rows" in data[0]
    assert puzzles[2:4] == ["1", "1"]
    assert "the code of edited" in edited[0]
    assert "the code of release" in release[0]
    assert twin[2:5] == ["1", "6", "25.0"]


def test_the_paper_is_quoted_only_for_its_settings_and_a_test_as_large(
    trained, capsys, monkeypatch
):
    def row(name, puzzles, **flags):
        folder = copy(trained, name, vars(utm.Config(**flags)), puzzles=puzzles)
        return table(capsys, monkeypatch, folder)[0]

    assert row("a", 12_800, memory_tokens=8, seed=42)[-1] == "57.4"
    assert row("b", 12_800, norm="rms", router_init_bias=0)[-1] == "0.0"
    assert row("c", 12_800, ponder_lambda=0.001, lambda_warmup_steps=20_000)[-1] == "57.0"
    assert row("d", 1)[-1] == ""
    other = row("e", 12_800, data="a|b")
    assert (other[0], other[-1]) == (r"paper --data 'a\|b'", "")


def test_the_figures_show_the_runs_numbers(trained, capsys):
    unfinished(trained)
    plt.close("all")
    utm.report([trained, "run"])
    assert "UNFINISHED at step" in capsys.readouterr().out
    runs, model = map(plt.figure, plt.get_fignums())
    curves = {axes.get_ylabel(): axes.lines for axes in runs.axes}
    losses = [record["loss"] for record in utm.Run(trained).history()]
    assert list(curves["training loss"][0].get_ydata()) == losses
    assert [line.get_linestyle() for line in curves["test cell accuracy"]] == ["-", "--"]

    panels = {axes.get_title(): axes for axes in model.axes}
    assert {text.get_text() for text in panels["halting map"].texts} <= {"1", "2"}
    assert len(panels["halting map"].texts) == 36
    assert [label.get_text() for label in panels["head 1"].get_xticklabels()] == ["memory", "cells"]
    np.testing.assert_allclose((panels["head 1"].images[0].get_array() ** 2).sum(axis=1), 1, 1e-4)
    assert sorted(os.listdir("figures")) == ["model.png", "runs.png"]


def test_report_does_what_it_can_once_the_data_has_moved(carried, capsys):
    utm.report(copy(carried[1], "run", {"data": "/no/longer/here"}))
    assert "has moved" in capsys.readouterr().err
    assert os.listdir("figures") == ["runs.png"]


def start_sweep(words, **env):
    env = os.environ | {"PYTHON": sys.executable, "SEEDS": "0"} | env
    script = "./run_sweep.sh" if Path("run_sweep.sh").exists() else HERE / "run_sweep.sh"
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return subprocess.Popen([script, *words.split()], env=env, **pipes)


def sweep(words, status=0, **env):
    process = start_sweep(words, **env)
    printed, _ = process.communicate(timeout=600)
    assert process.returncode == status, printed
    return printed


def test_a_sweep_outlives_a_failed_run_and_skips_a_finished_one(trained):
    config = configure(RUN)
    run, _ = utm.find_run(config, utm.describe(config, utm.load_data(config)))
    shutil.copytree(trained, run.folder)
    shutil.copytree(HERE / "utm_extras", "utm_extras")
    Path("utm.py").write_text(source())
    shutil.copy(HERE / "run_sweep.sh", ".")
    printed = sweep(RUN, status=1, MEMORY_TOKENS="9999 2")
    assert "Failed: --memory_tokens 9999" in printed
    assert "at step 0" not in printed
    assert "| 2 | 1 | 6 |" in printed
    assert Path("figures/memory/model.png").exists()


def test_killing_a_sweep_saves_its_jobs_and_does_not_wait_for_the_end():
    process = start_sweep(f"controls {TINY} --data demo --steps 99999")
    deadline = time.monotonic() + 300
    while not any(path.stat().st_size for path in Path().glob("runs/*/metrics.jsonl")):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    process.send_signal(signal.SIGTERM)
    printed, _ = process.communicate(timeout=120)
    assert process.returncode == 130
    assert "Saved step" in printed
    assert list(Path().glob("runs/*/checkpoints/*"))


def stand_in(trained):
    """An interpreter that notes each job, and gives it a finished run's result."""
    Path("stand-in").write_text(f"""#!/usr/bin/env bash
if [[ $1 != -u ]]; then exec {sys.executable} "$@"; fi
echo "${{*:3}}" >> jobs
if [[ ${{*: -2:1}} == --run_dir ]]; then cp -r {trained} "${{*: -1}}"; fi
""")
    Path("stand-in").chmod(0o755)
    return "./stand-in"


@pytest.mark.parametrize(
    "name, count",
    [
        ("findings", 40),
        ("controls", 20),
        ("memory", 15),
        ("trap", 9),
        ("ponder", 24),
        ("depth", 12),
        ("ablation", 7),
    ],
)
def test_each_sweep_asks_for_distinct_valid_runs(name, count, trained):
    sweep(f"{name} --steps 7", PYTHON=stand_in(trained), SEEDS="")
    configs = [configure(line) for line in Path("jobs").read_text().splitlines()]
    assert len(set(configs)) == len(configs) == count
    for config in configs:
        check_use(Settings(**vars(config)), changed_flags(config))
        assert config.steps == 7


def test_the_speed_sweep_tabulates_each_case(trained):
    printed = sweep("speed --batch_size 8", PYTHON=stand_in(trained))
    step_ms = utm.Run(trained).read("result.json")["step_ms"]
    assert printed.count(f" | {step_ms:.1f} | ") >= 8
    configs = [
        configure(job.split("--run_dir")[0]) for job in Path("jobs").read_text().splitlines()
    ]
    assert {config.batch_size for config in configs} == {2, 8, 32}
    assert {config.max_ponder_steps for config in configs} == {18, 36}


def test_the_findings_figure_puts_each_run_in_its_panel(trained, capsys):
    variants = {
        "base": {},
        "none": {"memory_tokens": 0},
        "zero": {"router_init_bias": 0},
        "cost": {"ponder_lambda": 0.1},
    }
    for index, (name, flags) in enumerate(variants.items()):
        copy(trained, name, flags, exact_match=index / 10)
    plt.close("all")
    command(f"report {' '.join(variants)} --findings")
    panels = {axes.get_title(): axes for axes in plt.gcf().axes}
    ours = {line.get_label(): line for axes in panels.values() for line in axes.lines}
    assert list(ours["λ = 0.1"].get_ydata()) == [30]
    for title, scores in {
        "1. Is memory needed?": [10, 0],
        "2. A shallow start is a trap": [0, 20],
    }.items():
        assert [
            line.get_ydata()[0] for line in panels[title].lines if line.get_label() == "ours"
        ] == scores
    assert "Seed 0, by loop" in capsys.readouterr().out


def test_a_cells_round_is_when_it_can_first_be_deduced():
    puzzles = utm.generate_sudoku().test
    one_blank = puzzles[:1, 1].copy()
    one_blank[0, 7] = utm.BLANK
    assert deduction_rounds(one_blank)[0].tolist() == [cell == 7 for cell in range(36)]
    rounds = deduction_rounds(puzzles[:, 0])
    np.testing.assert_array_equal(rounds == 0, puzzles[:, 0] != utm.BLANK)
    assert set(rounds.flat) == set(range(utm.ROUNDS + 1))


def test_an_edited_model_is_not_drawn_as_the_run(trained, monkeypatch, capsys):
    monkeypatch.setattr(utm, "EPSILON", 0.5)
    utm.report(trained)
    assert "model.png: the code has been edited" in capsys.readouterr().err
