"""The names of utm.py that the extras replace, once utm.py has defined them all.

A module here reaches utm.py's own version by `from utm import name`, which runs before the
replacement, and the version in force by `utm.name`.
"""

import utm
from utm import Task
from utm import make_model as paper_model
from utm_extras import (
    arc,
    buckets,
    candidates,
    carried,
    config,
    data,
    loss,
    pods,
    pool,
    presets,
    report,
    retest,
    runs,
    scores,
    solve,
    variants,
)


def make_model(settings: config.Config, task: Task) -> utm.Model:
    """The plainest class that serves these settings."""
    rngs = utm.nnx.Rngs(settings.seed)
    if settings.candidates:
        return candidates.Model(settings, task, rngs)
    if settings.segments > 1:
        return carried.Model(settings, task, rngs)
    if settings.is_variant() or task.padded or task.identifiers:
        return variants.Model(settings, task, rngs)
    return paper_model(settings, task)


OVERRIDES = {
    # Settings
    "Config": config.Config,
    "PRESETS": utm.PRESETS | presets.PRESETS,
    "TESTING": [*utm.TESTING, *config.TESTING],
    "RUNNING": [*utm.RUNNING, "multihost", "plain_rows"],  # The data's checksum covers the last.
    "LOADING": [*utm.LOADING, "multihost"],
    "HEADINGS": utm.HEADINGS | config.HEADINGS,
    "check_use": config.check_use,
    "shrink": config.shrink,
    "unknown": config.unknown,
    # Data
    "load_data": data.load_data,
    "prepare": data.prepare,
    "test_data": retest.test_data,
    "batches": arc.batches,
    # The model, its step and its test
    "make_model": make_model,
    "loss_fn": loss.loss_fn,
    "make_optimizer": arc.make_optimizer,
    "initial_state": pool.initial_state,
    "train_step": pool.train_step,
    "predict": scores.predict,
    "tally": scores.tally,
    "monitor": scores.monitor,
    # Runs
    "Run": buckets.Run,
    "fingerprint": arc.fingerprint,
    "start_jax": runs.start_jax,
    "find_run": runs.find_run,
    "configure": runs.configure,
    "first_state": runs.first_state,
    "compile_step": runs.compile_step,
    # Pods
    "train": pods.train,
    "say": pods.say,
    "progress": pods.progress,
    "noting_signals": pods.noting_signals,
    # Commands
    "solve": solve.solve,
    "draw": solve.draw,
    "report": report.report,
    "COMMANDS": utm.COMMANDS | {"solve": solve.command, "report": report.command},
}
