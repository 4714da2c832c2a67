"""Several hosts that run the same command, with --multihost.

The step needs nothing more: its mesh holds every host's devices. What is left is that only the
first host writes and prints, that all see one folder, and that all stop at the same step.
"""

import contextlib
import itertools
import secrets
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from tqdm import tqdm

import utm
from utm import Record, Settings, TrainState, require
from utm import Run as OneHostRun
from utm import noting_signals as noting_own_signals
from utm import progress as show_progress
from utm import say as say_anywhere
from utm import train as train_here
from utm_extras.config import Config

STEPS_BETWEEN_VOTES = 20  # On stopping. Each vote makes the hosts wait for one another.


def join() -> None:
    """This must come before anything asks for a device."""
    if not jax.distributed.is_initialized():
        jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
        with utm.explained("--multihost cannot join the other hosts"):
            jax.distributed.initialize()


def is_first() -> bool:
    return not jax.distributed.is_initialized() or jax.process_index() == 0


def say(message: str) -> None:
    if is_first():
        say_anywhere(message)


def progress(items: range, **options: Any) -> tqdm:
    return show_progress(items, **options) if is_first() else tqdm(items, disable=True)


@contextlib.contextmanager
def noting_signals() -> Iterator[Callable[[], bool]]:
    """A signal to any host stops them all."""
    steps = itertools.count(1)
    with noting_own_signals() as signalled:

        def any_signalled() -> bool:
            votes = next(steps) % STEPS_BETWEEN_VOTES == 0
            return votes and multihost_utils.process_allgather(signalled()).any()

        yield any_signalled if jax.process_count() > 1 else signalled


def train(config: Config, on_record: Callable[[Record], object] = lambda record: None) -> Record:
    """As utm.py's train. Only the first host's `on_record` is called."""
    if config.multihost:
        join()
    return train_here(config, lambda record: is_first() and on_record(record))


class Run(OneHostRun):
    def write(self, name: str, *records: Record) -> None:
        if is_first():
            super().write(name, *records)

    def log(self, record: Record) -> None:
        if is_first():
            super().log(record)

    def sign(self) -> None:
        """Leave a random number in the folder, which every host must find there."""
        self.write("trainer.json", {"number": secrets.randbits(31)})
        multihost_utils.sync_global_devices("the first host has written")
        numbers = multihost_utils.process_allgather(self.read("trainer.json").get("number", -1))
        require(np.ptp(numbers) == 0, f"not all hosts see {self.folder}: use a bucket")

    def is_shared(self) -> bool:
        return jax.process_count() > 1

    def claim(self, new: Settings, steps: int) -> None:
        super().claim(new, steps)
        if self.is_shared():
            self.sign()

    @contextlib.contextmanager
    def saving(self, first_step: int) -> Iterator[Callable]:
        """A pool is spread over the hosts, so it is gathered first."""
        with super().saving(first_step) as save:

            def gather_and_save(state: TrainState, seconds: float) -> None:
                pool = multihost_utils.process_allgather(state.pool, tiled=True)
                save(state._replace(pool=pool), seconds)

            yield gather_and_save

    def load(self, **changes: Any) -> utm.Model:
        if changes.get("multihost"):
            join()
        return super().load(**changes)
