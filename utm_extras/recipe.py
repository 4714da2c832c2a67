"""The one seam: the extras' parts, which `utm.train` and `utm.Run.load` put together."""

import os
import warnings
from types import SimpleNamespace

import jax
from flax import nnx

import utm
from utm_extras.data.sources import cache_folder
from utm_extras.data.task import Task, task_of
from utm_extras.models import candidates, carried, variants
from utm_extras.runs import buckets, pods, starting
from utm_extras.scoring import scores
from utm_extras.settings import Settings
from utm_extras.training import arc, step


class Config(Settings):
    @property
    def recipe(self) -> SimpleNamespace:
        """Each part has the name and the arguments of the one in utm.py that it builds on."""
        return SimpleNamespace(
            start=lambda: start(self),
            prepare=starting.prepare,
            Task=Task,
            batches=arc.batches,
            Model=make_model,
            initial_state=initial_state,
            train_step=step.train_step,
            evaluate=scores.evaluate,
            Run=buckets.open_run,
        )


def start(config: Settings) -> None:
    if config.multihost:
        pods.join()
    keep_programs()
    utm.start()


def make_model(config: Settings, task: Task, rngs: nnx.Rngs) -> utm.Model:
    """The plainest class that serves these settings."""
    if config.candidates:
        return candidates.Model(config, task, rngs)
    if config.segments > 1:
        return carried.Model(config, task, rngs)
    if config.is_variant() or not task.sudoku:
        return variants.Model(config, task, rngs)
    return utm.Model(config, task, rngs)


def initial_state(config: Settings, data: utm.Data) -> utm.TrainState:
    model = make_model(config, task_of(data), nnx.Rngs(config.seed))
    return step.initial_state(model, config, data)


def keep_programs() -> None:
    """Keep compiled programs for the next start, unless JAX has been told where to already.
    Not on a pod: hosts can hang when only some of them find a program in their cache."""
    if not jax.distributed.is_initialized() and not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", os.path.join(cache_folder(), "jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        # A cache that fails costs only time.
        warnings.filterwarnings("ignore", "Error (reading|writing) persistent")
