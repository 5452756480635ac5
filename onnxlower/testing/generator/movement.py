"""Moves that rearrange: views, slices, joins and gathers."""

from __future__ import annotations

import math
from itertools import pairwise

import numpy as np

from ...ir import FLOAT, INT32, INT64, Declined, Dim, DType, Tensor, Value, static
from .draft import NUMBERS, Draft, move

_SOME = range(1, 7)


def _reshaped(g: Draft, x: Value) -> Value:
    """Split and merge the static axes. A symbolic first axis is copied or inferred."""
    kept = int(bool(x.shape) and not isinstance(x.shape[0], int))
    left, dims = math.prod(static(x.shape[kept:])), []
    if not left:
        return g.b.op("Reshape", x, shape=[0, g.between(1, 3)], allowzero=1)
    for _ in range(g.between(0, 5 - kept)):
        dims.append(g.one_of(*(size for size in (2, 3, 1, 4, 6, 5) if left % size == 0)))
        left //= dims[-1]
    dims.insert(g.between(0, len(dims)), g.one_of(left, left if kept else -1))
    return g.b.op("Reshape", x, shape=[g.one_of(0, -1)] * kept + dims)


@move(9)
def views(g: Draft) -> Value:
    x = g.pick()
    for _ in range(g.between(1, 4)):
        code = g.one_of(
            "Reshape", "Transpose", "Reshape", "Transpose", "Unsqueeze", "Squeeze", "Flatten", "Neg"
        )
        if code == "Reshape":
            x = _reshaped(g, x)
        elif code == "Transpose" and x.rank:
            x = g.b.op(code, x, perm=g.some(range(x.rank), x.rank))
        elif code == "Unsqueeze":
            x = g.b.op(code, x, axes=[g.axis(x.rank + 1)])
        elif code == "Squeeze" and 1 in x.shape:
            x = g.b.op(code, x, axes=g.some([axis for axis, size in enumerate(x.shape) if size == 1]))
        elif code == "Flatten" and x.rank:
            x = g.b.op(code, x, axis=g.axis(x.rank))
        elif x.dtype.is_float:
            x = g.b.add(x, g.partner(x))
    return x


@move()
def there_and_back(g: Draft) -> Value:
    x = g.pick(NUMBERS, range(2, 7))
    perm = g.some(range(x.rank), x.rank)
    moved = g.b.op("Transpose", x, perm=perm)
    inner = g.b.mul(g.b.op("Abs", moved), g.constant(x.dtype, [g.one_of(1, size) for size in moved.shape]))
    return g.b.op("Transpose", inner, perm=np.argsort(perm))


@move(2)
def computed_shape(g: Draft) -> Value:
    x, b = g.pick(ranks=_SOME), g.b
    shape = b.op("Shape", x)
    sizes = [b.op("Unsqueeze", b.op("Gather", shape, np.int64(axis)), axes=[0]) for axis in range(x.rank)]
    match g.between(0, 3):
        case 0:
            merged = [b.mul(*sizes[:2]), *sizes[2:]] if x.rank > 1 else [*sizes, b.constant([1], INT64)]
            return b.op("Reshape", x, b.op("Concat", *merged, axis=0))
        case 1:
            return b.op("Reshape", x, b.op("Concat", sizes[-1], b.constant([-1], INT64), axis=0))
        case 2:
            return b.add(
                b.op("ConstantOfShape", shape, value=Tensor.of([g.one_of(0, 1.5)], FLOAT)), g.cast(x, FLOAT)
            )
    return b.op(
        "Range", g.one_of(0, 1), b.op("Size", x) if g.chance(0.3) else b.op("Gather", shape, np.int64(0)), 1
    )


@move(4)
def slices(g: Draft) -> Value:
    x = g.pick(ranks=_SOME)
    for _ in range(g.between(1, 2)):
        axes = g.some(range(x.rank))[:3]
        steps = [g.one_of(1, 1, 2, -1, -2, 3) if g.b.opset >= 10 else 1 for _ in axes]
        starts = [g.one_of(0, 1, 0, -2) if step > 0 else g.one_of(-1, 1, 9) for step in steps]
        ends = [g.one_of(2**63 - 1, 2, -1, 9) if step > 0 else g.one_of(-(2**63), 0, -9) for step in steps]
        x = g.b.op(
            "Slice", x, starts=starts, ends=ends, axes=axes, steps=steps if set(steps) != {1} else None
        )
    return x


@move(3)
def joins(g: Draft) -> Value | list[Value]:
    x, b = g.pick(ranks=_SOME), g.b
    axis = g.axis(x.rank)
    (size,) = static([x.shape[axis]])
    if g.chance(0.6):
        dims: list[Dim] = [g.between(0, 2) if a == axis % x.rank else d for a, d in enumerate(x.shape)]
        x = b.op("Concat", x, g.one_of(x, g.constant(x.dtype, static(dims))), axis=axis)
        if g.chance(0.5):
            return (
                b.op("Concat", x, x, axis=axis)
                if g.chance(0.6)
                else b.op("Slice", x, starts=[0], ends=[size], axes=[axis])
            )
    cuts = sorted({0, g.one_of(size, g.between(0, size)), *static([x.shape[axis]])})
    parts = b.multi(
        "Split",
        max(len(cuts) - 1, 1),
        x,
        axis=axis,
        split=[end - start for start, end in pairwise(cuts)] or [0],
    )
    return b.op("Concat", *parts[:: g.one_of(1, -1)], axis=axis) if g.chance(0.4) else parts


@move(3)
def repeats(g: Draft) -> Value:
    x = g.pick()
    if g.chance(0.4) and x.rank:
        return g.b.op("Tile", x, repeats=[g.one_of(1, 1, 2, 3) for _ in x.shape])
    shape = [g.one_of(1, 2)] * g.between(0, 1) + [g.one_of(3, 2, 1) if size == 1 else 1 for size in x.shape]
    expanded = g.b.op("Expand", x, shape=shape)
    return g.b.op("Max", expanded, g.partner(expanded)) if x.dtype.is_float and g.chance(0.3) else expanded


def _indices(g: Draft, size: int, shape: list[int], dtype: DType) -> Value:
    low = -size * (g.b.opset >= 11 and g.chance(0.5))
    if not size:
        raise Declined("there is nothing to index")
    if g.chance(0.5):
        return g.input(dtype, shape, (low, size - 1))
    return g.b.constant(g.numpy.integers(low, size, shape), dtype)


@move(5)
def gather(g: Draft) -> Value:
    x, code = g.pick(ranks=_SOME), g.one_of("Gather", "Gather", "GatherElements", "GatherND")
    axis = g.axis(x.rank)
    (size,) = static([x.shape[axis]])
    if code == "Gather":
        shape = [g.between(1, 3) for _ in range(g.between(0, 2))]
        return g.b.op(
            code,
            x,
            np.arange(size) if g.chance(0.1) else _indices(g, size, shape, g.one_of(INT64, INT32)),
            axis=axis,
        )
    dims = static(x.shape)
    if code == "GatherElements":
        shape = [g.one_of(each, g.between(1, each)) for each in dims]
        return g.b.op(code, x, _indices(g, size, shape, g.one_of(INT64, INT32)), axis=axis)
    batch = g.between(0, min(x.rank - 1, 2)) if g.b.opset >= 12 else 0
    length = g.between(1, x.rank - batch)
    indices = _indices(
        g, min(dims[batch : batch + length]), [*dims[:batch], *[2] * g.between(0, 2), length], INT64
    )
    return g.b.op(code, x, indices, batch_dims=batch or None)
