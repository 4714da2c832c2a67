"""The one seam: the extras' parts, put together for `utm.train` and `utm.Run.load`."""

import os
import warnings

import jax
from flax import nnx

import utm
from utm_extras.data.sources import cache_folder
from utm_extras.data.task import Task
from utm_extras.models import candidates, carried, variants
from utm_extras.runs import buckets, pods, starting
from utm_extras.scoring import scores
from utm_extras.settings import Settings
from utm_extras.training import arc, step


class Config(Settings):
    def recipe(self) -> utm.Recipe:
        if self.multihost:
            pods.join()
        keep_programs()
        return utm.Recipe(
            Task=Task,
            Run=buckets.open_run,
            prepare=starting.prepare,
            batches=arc.batches,
            make_model=make_model,
            initial_state=lambda config, data: step.initial_state(make_model, config, data),
            train_step=step.train_step,
            evaluate=scores.evaluate,
        )


def make_model(config: Settings, task: Task) -> utm.Model:
    """The plainest class that serves these settings."""
    rngs = nnx.Rngs(config.seed)
    if config.candidates:
        return candidates.Model(config, task, rngs)
    if config.segments > 1:
        return carried.Model(config, task, rngs)
    if config.is_variant() or not task.sudoku:
        return variants.Model(config, task, rngs)
    return utm.make_model(config, task)


def keep_programs() -> None:
    """Keep compiled programs for the next start, unless JAX has been told where to already.
    Not on a pod: hosts can hang when only some of them find a program in their cache."""
    if not jax.distributed.is_initialized() and not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", os.path.join(cache_folder(), "jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        # A cache that fails costs only time.
        warnings.filterwarnings("ignore", "Error (reading|writing) persistent")
