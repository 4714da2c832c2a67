"""Several hosts that run the same command, with --multihost.

The step needs nothing more: its mesh holds every host's devices. What is left is that only the
first host writes, that all see one folder, and that all stop at the same step.
"""

import contextlib
import itertools
import secrets
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

import utm
from utm import Record, TrainState, require
from utm_extras.runs import folders

STEPS_BETWEEN_VOTES = 20  # On stopping. Each vote makes the hosts wait for one another.


def join() -> None:
    """This must come before anything asks for a device."""
    if not jax.distributed.is_initialized():
        jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
        with utm.explained("--multihost cannot join the other hosts"):
            jax.distributed.initialize()


def is_first() -> bool:
    return not jax.distributed.is_initialized() or jax.process_index() == 0


def wait_for_all() -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("every host is here")


class Run(folders.Run):
    def write(self, name: str, *records: Record) -> None:
        if is_first():
            super().write(name, *records)

    def save(self, state: TrainState, seconds: float) -> None:
        if is_first():
            super().save(state, seconds)

    def load(self, **changes: Any) -> utm.Model:
        wait_for_all()  # The first host may still be saving.
        return super().load(**changes)

    def sign(self) -> None:
        """Leave a random number in the folder, which every host must find there."""
        self.write("trainer.json", {"number": secrets.randbits(31)})
        wait_for_all()
        numbers = multihost_utils.process_allgather(self.read("trainer.json").get("number", -1))
        require(np.ptp(numbers) == 0, f"not all hosts see {self.folder}: use a bucket")

    def lock(self) -> contextlib.AbstractContextManager:
        held = super().lock() if is_first() else contextlib.nullcontext()
        if jax.process_count() > 1:
            self.sign()
        return held

    @contextlib.contextmanager
    def stop_requests(self) -> Iterator[Callable[[], bool]]:
        """A signal to any host stops them all."""
        steps = itertools.count(1)
        with super().stop_requests() as signalled:

            def any_signalled() -> bool:
                votes = next(steps) % STEPS_BETWEEN_VOTES == 0
                return votes and multihost_utils.process_allgather(signalled()).any()

            yield any_signalled if jax.process_count() > 1 else signalled
