"""Other ways than plain RoPE to tell a token where it is."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from utm import FIRST_DIGIT, PAD
from utm_extras.data.grids import houses
from utm_extras.settings import Settings

REACH = 2  # With --positions places, how many places away a digit can read


def sinusoid(positions: Array, width: int) -> Array:
    """Dehghani et al. add these to the state, for its position and for the loop's number."""
    rates = 10_000.0 ** (-jnp.arange(0, width, 2) / width)
    angles = positions[..., None] * rates
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)


def places(questions: Array, alphabet: str) -> tuple[Array, Array]:
    """Each token's place within its number, and which number that is: (B, L) each. A sign such as
    + is the last place of the number before it, where a sum's last carry goes."""
    signs = [FIRST_DIGIT + i for i, character in enumerate(alphabet) if not character.isdigit()]
    is_sign = jnp.isin(questions, jnp.array(signs, int))
    begins = jnp.pad(is_sign[:, :-1], [(0, 0), (1, 0)])
    index = jnp.arange(questions.shape[1])
    return index - jax.lax.cummax(begins * index, axis=1), begins.cumsum(axis=1)


def nearby_places(questions: Array, alphabet: str, memory_tokens: int) -> Array:
    """(B, 1, N, N): who may attend to whom. A longer sum then shows a digit no distance that a
    short one did not, and the loops pass a carry along. Memory counts as the first place."""
    place, _ = places(questions, alphabet)
    place = jnp.pad(place, [(0, 0), (memory_tokens, 0)])
    return jnp.abs(place[:, None, :, None] - place[:, None, None, :]) <= REACH


def position_signal(config: Settings, alphabet: str, questions: Array, offsets: Array) -> Array:
    """(B, N, D) sinusoids of each token's position, counted from its row's offset, (B,).

    Random offsets in training (Dehghani et al.) show the model the positions of longer inputs,
    and leave it only their differences to rely on. Counting from both ends is not in that paper:
    it stands in for the decoder, which walks along the input and so needs no arithmetic. Nor is
    giving digits of one place value the same position (Cho et al., arXiv 2405.20671).
    """
    T = config.memory_tokens
    D = config.hidden_size
    index = jnp.concatenate([jnp.arange(T), jnp.arange(questions.shape[1])])
    first = offsets[:, None] + index
    if config.positions == "sinusoid":
        return sinusoid(first, D)
    if config.positions == "both_ends":
        last = (questions != PAD).sum(axis=1) - 1
        second = (offsets + last)[:, None] - index
    else:
        place, second = (jnp.pad(x, [(0, 0), (T, 0)]) for x in places(questions, alphabet))
        first = offsets[:, None] + place
    halves = [sinusoid(first, D // 2), sinusoid(second, D // 2)]
    return jnp.concatenate(halves, axis=-1)[..., :D]  # An odd half is rounded up.


def grid_angles(side: int, memory_tokens: int, pairs: int) -> Array:
    """After sotaku: RoPE's pairs take turns to follow the row, the column and the box. Each makes
    a whole number of turns across the grid, so "the same house" is one dot product away."""
    harmonic, kind = np.divmod(np.arange(pairs), 3)
    turns = houses(side)[kind].T * (1 + harmonic % (side // 2)) / side  # (L, pairs)
    return jnp.pad(2 * np.pi * turns, [(memory_tokens, 0), (0, 0)])
