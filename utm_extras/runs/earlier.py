"""Opening the run folders of earlier releases as they were trained. Nothing here writes to one."""

import io
import json
import logging
import sys
import tempfile
from importlib import import_module

import numpy as np
from etils import epath

import utm
from utm import Record, require
from utm_extras.data.task import Task
from utm_extras.settings import completed, extras_in_use

TASK_FIELDS = ["vocab", "sudoku", "padded", "alphabet", "blanks", "identifiers"]


def plainest(record: Record) -> Record:
    """A config.json that names nothing of the extras, if none of it is in use."""
    task = Task(**record["task"])
    if extras_in_use(record["config"]) or task != Task(task.vocab, task.alphabet):
        return record
    config = {name: x for name, x in record["config"].items() if hasattr(utm.Config, name)}
    return record | {"config": config, "task": {"vocab": task.vocab, "alphabet": task.alphabet}}


def upgrade(saved: Record) -> Record:
    """A config.json of format 1 or 2, as one of format 3."""
    task = Task(**dict(zip(TASK_FIELDS, saved["task"])))
    config = completed(saved["config"])
    config |= {"multihost": False, "first_rows": True, "as_is": not task.sudoku}
    if saved["format"] == 1 and task.padded and task.alphabet == Task.alphabet:
        config["plain_rows"] = True  # It read every padded .npy folder so, ARC's too.
    fingerprints: list[float] = sum(saved.get("code", {}).values(), [])
    code = {f"utm {saved['format']}.0.0": fingerprints}
    return plainest(saved | {"config": config, "task": vars(task), "flags": None, "code": code})


def copy_tree(source: epath.Path, target: epath.Path) -> None:
    target.mkdir(exist_ok=True)
    for path in source.iterdir():
        if path.is_dir():
            copy_tree(path, target / path.name)
        else:
            (target / path.name).write_bytes(path.read_bytes())


def quieten_orbax() -> None:
    """Keep a damaged checkpoint to one line. Orbax logs each error as well as raising it, and each
    of its reads that was still under way would then print a traceback of its own."""

    def unless_late_read(failure: "sys.UnraisableHookArgs") -> None:
        if str(failure.exc_value) != "Event loop is closed":
            sys.__unraisablehook__(failure)

    logging.getLogger("absl").setLevel(logging.CRITICAL)
    if sys.unraisablehook is sys.__unraisablehook__:
        sys.unraisablehook = unless_late_read


def as_npz(checkpoint: epath.Path) -> bytes:
    """An Orbax checkpoint, as one of format 3. Orbax reads a copy, since it fails on paths with
    brackets or a backslash. Under those it saved every array, but not the index of them."""
    ocp = import_module("orbax.checkpoint")  # Slow to import, so only when needed
    quieten_orbax()
    damaged = f"{checkpoint} is damaged: move it away to go back to the one before"
    with tempfile.TemporaryDirectory() as scratch, utm.explained(damaged):
        copy = epath.Path(scratch)
        copy_tree(checkpoint / "default", copy)
        if not (copy / "manifest.ocdbt").exists():
            copy_tree(copy / "ocdbt.process_0", copy)
        notes = json.loads((checkpoint / "_CHECKPOINT_METADATA").read_bytes())["custom_metadata"]
        sums = notes["checksums"]
        to_host = dict.fromkeys(sums, ocp.RestoreArgs(restore_type=np.ndarray))
        arrays = ocp.PyTreeCheckpointer().restore(copy, restore_args=to_host)
        for name, array in arrays.items():
            require(array.view(f"u{array.itemsize}").sum(dtype="u4") == sums[name], "bad checksum")
    file = io.BytesIO()
    np.savez(file, seconds=notes["seconds"], **arrays)
    return file.getvalue()
