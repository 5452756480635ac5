"""Constant tables, how large they may be, and how they line up with a tensor."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from onnxlower.ir import INT32, INT64, Array, Dim, Op, Value, require, static

from ..analysis.unrolling import MAX_UNROLLED, unrolled_size
from ..engine import Builder
from . import bounded

MAX_TABLE = 1 << 22
MAX_PAIRS = 1 << 27
MAX_BRANCHES = 64
_SHARES = 16  # such a model stays illegal anyway, so little time is spent on it


def index_table(b: Builder, positions: Array) -> Value:
    require_table(positions.size)
    return b.constant(positions, INT32 if positions.max(initial=0) <= INT32.bounds[1] else INT64)


def gathered(b: Builder, x: Value, positions: Array, axis: int) -> Value:
    """The elements at constant positions along an axis."""
    axis, flat = axis % x.rank, positions.reshape(-1)
    if isinstance(size := x.shape[axis], int) and np.array_equal(flat, bounded.arange(size)):
        return b.reshape(x, (*x.shape[:axis], *positions.shape, *x.shape[axis + 1 :]))
    return b.op("Gather", x, index_table(b, positions), axis=axis)


def along(items: Any, axis: int, rank: int) -> Array:
    """An array in the shape that lines its first axis up with one axis of a tensor."""
    array = np.asarray(items)
    return array.reshape(*array.shape, *[1] * (rank - axis % rank - 1))


def require_table(count: int, what: str = "a table") -> None:
    require(count <= MAX_TABLE, f"it needs {what} of more than {MAX_TABLE:,} elements")


def require_room(*sizes: Dim) -> None:
    """For a lowering that spells out every pair of two things."""
    count = math.prod(static(sizes))
    require(count <= MAX_PAIRS, f"it needs a tensor of {count:,} elements, and {MAX_PAIRS:,} is the limit")


def with_axis(b: Builder, x: Value, axis: int) -> Value:
    """With one more axis, of size 1, at this place of the result."""
    axis %= x.rank + 1
    return b.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def moved(b: Builder, x: Value, source: int, destination: int) -> Value:
    """With one axis in another place."""
    perm = [axis for axis in range(x.rank) if axis != source % x.rank]
    perm.insert(destination % x.rank, source % x.rank)
    return b.transpose(x, perm)


def require_unrollable(op: Op, b: Builder) -> None:
    """If the model's loops and recurrences are too many ops together, each may take only its share."""
    size, sizes = unrolled_size(op, lambda value: b.bounds(value)[:2]), b.unrolled_sizes
    limit = MAX_UNROLLED if sum(sizes) <= MAX_UNROLLED else MAX_UNROLLED // _SHARES // max(1, len(sizes))
    require(size <= limit, f"unrolled, the model's loops would take more than {MAX_UNROLLED:,} ops")
