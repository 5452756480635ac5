"""Operators that cut, join, repeat and pad, from one another."""

from __future__ import annotations

import math
from itertools import accumulate, pairwise

import numpy as np

from onnxlower.backend import Cause
from onnxlower.ir import (
    BOOL,
    PLAIN,
    Declined,
    Op,
    Value,
    axis_of,
    integers,
    padded,
    padding,
    parameter,
    parameter_operand,
    picked,
    slices,
    static,
)

from ..engine import Builder, rule
from .layout.placement import around
from .tables import MAX_TABLE, index_table


@rule("Trilu")
def triangle_as_mask(op: Op, b: Builder) -> Value:
    """Where, with a constant mask."""
    rows, columns = static(op.input.shape[-2:])
    if rows * columns > 1 << 26:
        raise Declined("its mask would be too large")
    mask = (np.triu if op.attr("upper") else np.tril)(np.ones((rows, columns), bool), parameter(op, "k", 0))
    return b.op("Where", b.constant(mask), op.input, 0)


@rule("Expand")
def expand_as_product(op: Op, b: Builder) -> Value | None:
    """Multiply by ones, which broadcasts."""
    x, full = op.input, static(op.output.shape)
    ones = [
        whole if size != whole else 1 for size, whole in zip(padded(x.shape, len(full)), full, strict=True)
    ]
    if x.dtype not in PLAIN or math.prod(ones) > MAX_TABLE:
        return None
    return b.op("And" if x.dtype is BOOL else "Mul", x, np.ones(ones))


@rule("Tile", mends=Cause)
def tile_as_expand(op: Op, b: Builder) -> Value:
    """Each axis gets a new one before it, which is expanded."""
    pairs = list(zip(integers(op, "repeats"), op.input.shape, strict=True))
    spaced = b.reshape(
        op.input, [each for count, size in pairs for each in ((1, size) if count != 1 else (size,))]
    )
    wanted = [each for count, size in pairs for each in ((count, size) if count != 1 else (size,))]
    return b.reshape(b.expand(spaced, wanted), op.output.shape)


@rule("Split")
def split_as_slices(op: Op, b: Builder) -> list[Value] | None:
    """One Slice for each part."""
    axis = axis_of(op)
    if None in op.outputs:
        return None
    ends = [0, *accumulate(static(part.shape[axis] for part in op.results))]
    return [b.slice(op.input, axis, start, end) for start, end in pairwise(ends)]


@rule("Slice", mends=Cause.FORM)
def strided_slice_as_reshape(op: Op, b: Builder) -> Value | None:
    """Every n-th element is the first column of rows of n."""
    x, bounds = op.input, slices(op)
    if not any(step > 1 for _, _, step in bounds.values()):
        return None
    for axis, (start, end, step) in bounds.items():
        before, size, after = static(around(x.shape, axis))
        taken = picked(size, start, end, step)
        # Rows that start earlier reach the same elements in a later column.
        column = max(0, taken.start + len(taken) * step - size)
        if step < 0 or not taken or column > taken.start:
            return None
        first = taken.start - column
        rows = b.reshape(
            b.slice(x, axis, first, first + len(taken) * step), (before * len(taken), step, after)
        )
        x = b.reshape(
            b.slice(rows, 1, column, column + 1), (*x.shape[:axis], len(taken), *x.shape[axis + 1 :])
        )
    return x


@rule("Slice", last_resort=True)
def slice_as_gather(op: Op, b: Builder) -> Value:
    """List the positions."""
    x = op.input
    for axis, bounds in slices(op).items():
        x = b.op(
            "Gather", x, index_table(b, np.array(picked(static([x.shape[axis]])[0], *bounds), int)), axis=axis
        )
    return x


@rule("Pad")
def pad_as_concat(op: Op, b: Builder) -> Value:
    """Join blocks of the fill, or gather the positions that the mode repeats."""
    x, mode = op.input, op.attr("mode")
    fill = parameter_operand(op, "value") or b.constant(op.attr("value", 0), x.dtype)
    for axis, (before, after) in enumerate(padding(op)):
        if min(before, after) < 0:
            (size,) = static([x.shape[axis]])
            if size + min(before, 0) + min(after, 0) < 0:
                raise Declined("it crops more than there is")
            x, before, after = (
                b.slice(x, axis, max(-before, 0), size + min(after, 0)),
                max(before, 0),
                max(after, 0),
            )
        if before == after == 0:
            continue
        if mode == "constant":
            ends = [
                b.expand(b.reshape(fill, ()), (*x.shape[:axis], n, *x.shape[axis + 1 :])) if n else None
                for n in (before, after)
            ]
            x = b.concat([part for part in (ends[0], x, ends[1]) if part], axis)
        else:
            positions = np.pad(np.arange(static([x.shape[axis]])[0]), (before, after), mode)
            x = b.op("Gather", x, index_table(b, positions), axis=axis)
    return x
