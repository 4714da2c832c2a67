"""From flags to a run's settings, its data and its folder."""

import contextlib
import dataclasses
import os
import re
from typing import Any

import numpy as np

import utm
from utm import Data, Record, require
from utm_extras.data.sources import own_place, read_data
from utm_extras.data.task import Task, task_of
from utm_extras.runs.folders import weights_checksum
from utm_extras.settings import Settings, changed_flags, check_use

SUDOKU_ONLY = {"augment": False, "cell_embedding": False, "hints": False}
ADVICE = "Resume it with --run_dir alone, or train on from its weights with --init_from"


def inherit(flags: Record) -> Record:
    """A run folder alone brings its own settings. So does --init_from, unless a preset is named."""
    run = utm.Run(flags.get("run_dir", ""))
    if "run_dir" in flags and flags.keys() <= Settings.FREE and run.read("config.json"):
        return run.record()["config"] | flags
    if not flags.get("init_from"):
        return flags
    source = utm.Run(flags["init_from"])
    flags = flags | {"init_from": str(source.folder)}
    if "preset" in flags:
        return flags
    afresh: Record = {"run_dir": "", "init_weights": "", "first_rows": False}
    if "epochs" in flags:
        afresh["steps"] = 0
    if "steps" in flags:
        afresh["epochs"] = Settings.epochs
    if "data" in flags:
        afresh["as_is"] = afresh["plain_rows"] = False
    return source.record()["config"] | afresh | flags


def without_sudoku(config: Any) -> Any:
    """The settings for other data, on which a preset does without its lesser Sudoku parts."""
    plain: Record = dict(SUDOKU_ONLY)
    if vars(config).get("positions") in ("grid", "houses"):
        plain["positions"] = "rope"
    asked = changed_flags(config)
    needy = [name for name in asked if plain.get(name, asked[name]) != asked[name]]
    needy += ["candidates"] if vars(config).get("candidates") else []
    for name in needy:
        raise utm.Refusal(f"--{name} needs Sudoku, which {config.data} is not")
    return dataclasses.replace(config, **plain)


def differences(run: utm.Run, config: utm.Config) -> str:
    then, now = (vars(Settings(**flags)) for flags in (run.record()["config"], vars(config)))
    free = Settings.FREE | {"init_weights"}
    names = [name for name in then if then[name] != now[name] and name not in free]
    return "; ".join(f"--{name} {then[name]}, not {now[name]}" for name in names)


def check_folder(config: utm.Config) -> None:
    """Refuse a --run_dir that other flags began. If only the defaults differ, that is an edit."""
    run = utm.Run(config.run_dir)
    if config.run_dir and run.is_taken():
        saved = run.record()
        if not Task(**saved["task"]).sudoku and not vars(config).get("candidates"):
            config = without_sudoku(config)
        flags = [f"{k}-{x}" for k, x in changed_flags(config).items() if k not in Settings.FREE]
        same = saved["config"]["preset"] == config.preset and saved["flags"] == flags
        changes = "" if same else differences(run, config)
        require(not changes, f"{run.folder} was made with {changes}. {ADVICE}")


def earlier_folder(config: Settings, data: Data) -> str:
    """A folder that an earlier release named is known by the settings and the data in it."""
    runs = utm.Run(os.getenv("UTM_RUNS", "runs")).folder
    for folder in sorted(runs.iterdir()) if runs.exists() else []:
        run = utm.Run(folder)
        with contextlib.suppress(utm.Refusal):
            named = re.fullmatch(config.preset + r".*-[0-9a-f]{8}", folder.name)
            saved = run.record() if named else {"code": {}}
            is_earlier = {"utm 1.0.0", "utm 2.0.0"} & saved["code"].keys()
            if is_earlier and saved["data"] == utm.checksum(data) and not differences(run, config):
                return str(folder)
    return ""


def suited(config: Settings, data: Data) -> Settings:
    """The settings for this data, unless they ask for something that it lacks."""
    task = task_of(data)
    plain = config if task.sudoku else without_sudoku(config)
    if plain != config:
        utm.say(f"This is not Sudoku, so --preset {config.preset} does without its Sudoku parts")
    if plain.positions == "neighbours":
        is_square = np.sqrt(data.test.shape[2]).is_integer() and not task.padded
        cause = f"--positions neighbours needs square grids, which {config.data} are not"
        require(is_square, cause)
    return plain


def located_data(config: Settings, saved: Record) -> tuple[Settings, Data]:
    """The data, under a name that holds from any folder. A saved run's may have moved."""
    is_where_it_was = saved and saved["config"]["data"] == config.data
    config = dataclasses.replace(config, data=config.data if is_where_it_was else own_place(config))
    data = read_data(config) if config.causal else utm.load_data(config)
    if saved and saved["config"]["data"] != config.data:
        other = f"{config.run_dir} was made with --data {saved['data']}, not {utm.checksum(data)}"
        require(saved["data"] == utm.checksum(data), f"{other}. {ADVICE}")
    if seen := np.sum(data.notes.get("seen", 0)):
        utm.say(f"{seen:,} of the {len(data.test):,} test puzzles are also in the training set")
    return config, data._replace(task=task_of(data))


def check_new_flags(config: Settings) -> None:
    """Those that this command gave, and not those that came with --init_from."""
    inherited = utm.Run(config.init_from).record()["config"] if config.init_from else {}
    check_use(config, dict(changed_flags(config).items() - inherited.items()))


def prepare(config: Settings) -> tuple[utm.Config, Data]:
    """The data, and settings that suit it and hold from any folder, on any hosts."""
    check_folder(config)
    run = utm.Run(config.run_dir)
    saved = run.record() if config.run_dir and run.is_taken() else {}
    config, data = located_data(dataclasses.replace(config, multihost=False), saved)
    config = suited(config, data)

    run_dir = config.run_dir or earlier_folder(config, data)
    is_new = not run_dir or not utm.Run(run_dir).is_taken()
    if is_new:
        check_new_flags(config)
    weights = config.init_weights
    if config.init_from and not weights and (is_new or saved.get("config", {}).get("init_weights")):
        weights = weights_checksum(config.init_from)
    return dataclasses.replace(config, run_dir=run_dir, init_weights=weights), data
