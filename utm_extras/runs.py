"""Conveniences for starting a run: its settings, its folder, its weights and its program."""

import contextlib
import os
import sys
import warnings
from collections.abc import Callable
from types import TracebackType

import jax
import jax.numpy as jnp
import psutil

import utm
from utm import Data, Record, Settings, TrainState, require
from utm import compile_step as compile_any_step
from utm import find_run as name_run
from utm import first_state as random_state
from utm import start_jax as find_devices
from utm_extras.config import Config
from utm_extras.data import cache_folder


def unless_from_a_failed_save(
    kind: type, error: BaseException, trace: TracebackType | None
) -> None:
    """Once a save has failed, which is reported, each of Orbax's other writes complains too."""
    if str(error) != "Event loop is closed":
        sys.__excepthook__(kind, error, trace)


def start_jax() -> None:
    """Keep compiled programs for the next start, unless JAX has been told where to already.
    Not on a pod: hosts can hang when only some of them find a program in their cache."""
    if not jax.distributed.is_initialized() and not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", os.path.join(cache_folder(), "jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        warnings.filterwarnings("ignore", "Error reading persistent")  # It is compiled again.
    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = unless_from_a_failed_save
    find_devices()


def compile_step(config: Config, data: Data, steps: int) -> tuple[TrainState, Callable]:
    """Refuse a step that cannot fit a device, before a CPU's host is driven out of memory."""
    shapes, step = compile_any_step(config, data, steps)
    usage = step.memory_analysis()  # type: ignore[attr-defined]
    needed = usage.argument_size_in_bytes + usage.temp_size_in_bytes if usage else 0
    device = jax.local_devices()[0].memory_stats() or {}
    limit = device.get("bytes_limit", psutil.virtual_memory().total)
    sizes = f"a step needs {needed / 2**30:.1f} GiB on a device with {limit / 2**30:.1f}"
    require(needed <= limit, f"{sizes}: lower --batch_size")
    return shapes, step


def find_run(settings: Settings) -> utm.Run:
    """A folder that another release named is known by the settings and the data in it."""
    run = name_run(settings)
    if settings.config.run_dir or run.read("config.json"):
        return run
    named_from_flags = f"{settings.config.preset}*-" + "[0-9a-f]" * 8
    for folder in sorted(run.folder.parent.glob(named_from_flags)):
        with contextlib.suppress(utm.Refusal):
            if not utm.Run(folder).settings().differences(settings):
                return utm.Run(folder)
    return run


def configure(flags: Record) -> utm.Config:
    """A run folder alone brings its own settings. So does --init_from, unless a preset is named."""
    alone = flags.get("run_dir") and set(flags) <= {*utm.RUNNING, *utm.TESTING}
    if alone and utm.Run(flags["run_dir"]).read("config.json"):
        saved = utm.Run(flags["run_dir"]).settings().config
        return utm.Config(**vars(saved) | {"multihost": False} | flags)
    if not flags.get("init_from"):
        return utm.Config(**flags)
    source = utm.Run(flags["init_from"])
    flags = flags | {"init_from": str(source.folder)}
    if "preset" in flags:
        return utm.Config(**flags)
    inherited = vars(source.settings().config) | {"run_dir": "", "multihost": False}
    if "epochs" in flags:
        inherited["steps"] = 0
    if "steps" in flags:
        inherited["epochs"] = Config.epochs
    return utm.Config(**inherited | flags)


def first_state(config: Config, data: Data, steps: int) -> TrainState:
    """With --init_from, the weights are that run's EMA. The optimiser and schedule start anew."""
    state = random_state(config, data, steps)
    if not config.init_from:
        return state
    source = utm.Run(config.init_from)
    saved, task, _ = source.settings()
    same_tokens = (task.vocab, task.alphabet) == (data.task.vocab, data.task.alphabet)
    require(same_tokens, f"{config.data} has other tokens than {source.folder} learned")

    def shapes(model: utm.Model) -> set[tuple[str, tuple[int, ...]]]:
        return {(name, array.shape) for name, array in utm.named(model).items()}

    theirs = jax.eval_shape(lambda: utm.make_model(saved, task))
    for name, _ in sorted(shapes(theirs) ^ shapes(state.model)):
        raise utm.Refusal(f"{source.folder} is another model: its weights differ at {name}")
    restored, _ = source.restore({"ema": state.model})
    return state._replace(model=restored["ema"], ema=jax.tree.map(jnp.copy, restored["ema"]))
