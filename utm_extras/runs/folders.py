"""The run folder of the extras: it can start from another run's weights."""

import zlib

import jax
import jax.numpy as jnp
import numpy as np

import utm
from utm import Record, TrainState, require
from utm_extras.runs.earlier import plainest
from utm_extras.settings import completed


def weights_checksum(source: str) -> str:
    weights = jax.tree.leaves(utm.Run(source).load())
    return f"{zlib.crc32(b''.join(np.array(array).tobytes() for array in weights)):08x}"


def borrowed(source: str, ours: utm.Model) -> utm.Model:
    """Our model with another run's weights, if they are the same arrays for the same tokens."""
    theirs = utm.Run(source).load()
    tokens = {(model.task.vocab, model.task.alphabet) for model in (ours, theirs)}
    require(len(tokens) == 1, f"{ours.config.data} has other tokens than {source} learned")
    for name in sorted(utm.named(theirs).keys() - utm.named(ours).keys()):
        raise utm.Refusal(f"{source} holds another model: its weights differ at {name}")
    restored, _ = utm.Run(source).restore(ours.config, {"ema": ours})
    return restored["ema"]


class Run(utm.Run):
    def record(self) -> Record:
        saved = super().record()
        return saved | {"config": completed(saved["config"])}

    def write(self, name: str, *records: Record) -> None:
        """A run of the paper's model stays one that utm.py alone can open."""
        if name == "config.json":
            records = tuple(map(plainest, records))
        super().write(name, *records)

    def resume(self, state: TrainState) -> tuple[TrainState, float]:
        """With --init_from, the weights are that run's EMA. The optimiser starts anew."""
        source = vars(state.model.config)["init_from"]
        if source and not self.checkpoints():
            model = borrowed(source, state.model)
            state = state.replace(model=model, ema=jax.tree.map(jnp.copy, model))
        return super().resume(state)
