"""House heads: each attends within rows, within columns or within boxes, and needs no positions.

The model is told which cells share a house, but not the rule that their digits must differ.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

import utm
from utm import Context
from utm_extras.data.grids import box_shape

# Seen as (band, row in it, stack, column in it), the cells of a house differ along two axes.
ROW = (2, 3)
COLUMN = (0, 1)
BOX = (1, 3)


def grid_shape(side: int) -> tuple[int, int, int, int]:
    height, width = box_shape(side)
    return side // height, height, side // width, width


def house_order(kind: tuple[int, int]) -> tuple[int, ...]:
    """The order of the grid's axes that puts the cells of each house side by side."""
    return (*(axis for axis in range(4) if axis not in kind), *kind)


def by_house(x: Array, side: int, kind: tuple[int, int]) -> Array:
    """Reorder the cells of x, (B, H, L, D/H), house after house. This is cheaper than a gather."""
    grid = x.reshape(-1, *grid_shape(side), x.shape[-1])
    order = [1 + axis for axis in house_order(kind)]
    return grid.transpose(0, *order, 5).reshape(x.shape)


def by_cell(x: Array, side: int, kind: tuple[int, int]) -> Array:
    """Undo `by_house`."""
    order = house_order(kind)
    grid = x.reshape(-1, *(grid_shape(side)[axis] for axis in order), x.shape[-1])
    return grid.transpose(0, *(1 + np.argsort(order)), 5).reshape(x.shape)


class WithinHouse(Context):
    """A house's cells have no order, and none reads itself."""

    def __init__(self, side: int) -> None:
        self.mask = ~jnp.eye(side, dtype=bool)

    def rotate(self, x: Array) -> Array:
        return x


class HouseAttention(utm.Attention):
    """A third of the heads for each kind of house."""

    def attend(self, q: Array, k: Array, v: Array, context: Context) -> tuple[Array, Array]:
        thirds = (jnp.split(x, 3, axis=1) for x in (q, k, v))
        ys, weights = zip(*map(self.within, (ROW, COLUMN, BOX), *thirds))
        return jnp.concatenate(ys, axis=1), jnp.concatenate(weights)

    def within(self, kind: tuple[int, int], q: Array, k: Array, v: Array) -> tuple[Array, Array]:
        """Each cell reads the others of its house: nine groups of nine, not one of 81."""
        B, H, L, width = q.shape
        side = math.isqrt(L)
        q, k, v = (by_house(x, side, kind).reshape(B, H, side, side, width) for x in (q, k, v))
        y, weights = super().attend(q, k, v, WithinHouse(side))

        cells = np.arange(L).reshape(grid_shape(side)).transpose(house_order(kind))
        members = cells.reshape(side, side)
        spread = jnp.zeros((H, L, L)).at[:, members[:, :, None], members[:, None, :]].set(weights)
        return by_cell(y.reshape(B, H, L, width), side, kind), spread
