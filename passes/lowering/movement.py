"""Ops that only move or make elements, from others."""

from __future__ import annotations

import math
from itertools import accumulate, pairwise

import numpy as np

from onnxlower.backend import Cause
from onnxlower.ir import (
    BOOL,
    INT32,
    INT64,
    PLAIN,
    Array,
    Declined,
    Op,
    Value,
    axis_of,
    integers,
    normal_axis,
    padded,
    padding,
    parameter,
    picked,
    product,
    slices,
    static,
)

from ..layout.placement import around
from ..rewriting import Builder, rule
from ..simplify.identities import fill_value

MAX_PARTS = 256
MAX_TABLE = 1 << 22


def index_table(b: Builder, positions: Array) -> Value:
    if positions.size > MAX_TABLE:
        raise Declined(f"it needs a table of more than {MAX_TABLE:,} positions")
    return b.constant(positions, INT32 if positions.max(initial=0) <= INT32.bounds[1] else INT64)


@rule("DepthToSpace", mends=Cause)
def depth_to_space_as_transpose(op: Op, b: Builder) -> Value:
    """Split the channels into a block, and move that beside the rows and columns."""
    (batch, _, height, width), block, channels = op.input.shape, op.attr("blocksize"), op.output.shape[1]
    if op.attr("mode", "DCR") == "DCR":
        split, perm = (batch, block, block, channels, height, width), (0, 3, 4, 1, 5, 2)
    else:
        split, perm = (batch, channels, block, block, height, width), (0, 1, 4, 2, 5, 3)
    return b.reshape(b.transpose(b.reshape(op.input, split), perm), op.output.shape)


@rule("SpaceToDepth", mends=Cause)
def space_to_depth_as_transpose(op: Op, b: Builder) -> Value:
    """Split rows and columns into blocks, and move those beside the channels."""
    (batch, channels), (height, width), block = op.input.shape[:2], op.output.shape[2:], op.attr("blocksize")
    perm = (0, 3, 5, 1, 2, 4) if op.attr("mode", "DCR") == "DCR" else (0, 1, 3, 5, 2, 4)
    return b.reshape(
        b.transpose(b.reshape(op.input, (batch, channels, height, block, width, block)), perm),
        op.output.shape,
    )


@rule("Trilu")
def triangle_as_mask(op: Op, b: Builder) -> Value:
    """Where, with a constant mask."""
    rows, columns = static(op.input.shape[-2:])
    if rows * columns > 1 << 26:
        raise Declined("its mask would be too large")
    mask = (np.triu if op.attr("upper") else np.tril)(np.ones((rows, columns), bool), parameter(op, "k", 0))
    return b.op("Where", b.constant(mask), op.input, 0)


@rule("EyeLike", mends=Cause)
def eye_as_constant(op: Op, b: Builder) -> Value:
    """The shape is known."""
    rows, columns = static(op.input.shape)
    if rows * columns > MAX_TABLE:
        raise Declined("the constant would be too large")
    return b.constant(np.eye(rows, columns, op.attr("k")), op.output.dtype)


@rule("OneHot", mends=Cause)
def one_hot_as_comparison(op: Op, b: Builder) -> Value:
    """Compare each index with every position. A negative one counts from the end."""
    indices, depth, values = op.operands
    if depth.scalar is None or int(depth.scalar) > MAX_TABLE:
        raise Declined("its depth is not a constant of moderate size")
    count, axis = int(depth.scalar), normal_axis(op.attr("axis"), indices.rank + 1)
    whole = b.cast(b.reshape(indices, (*indices.shape[:axis], 1, *indices.shape[axis:])), INT64)
    positions = np.arange(count).reshape(-1, *[1] * (indices.rank - axis))
    hit = b.op("Equal", whole, positions)
    if op.kind.version >= 11 and b.range(indices).low < 0:
        hit = b.op("Or", hit, b.op("Equal", whole, positions - count))
    if values.tensor is not None and values.tensor.array().tolist() == [0, 1]:
        return b.cast(hit, values.dtype)
    return b.op("Where", hit, b.slice(values, 0, 1, 2), b.slice(values, 0, 0, 1))


@rule("ConstantOfShape")
def fill_as_expand(op: Op, b: Builder) -> Value:
    """Expand a scalar."""
    return b.op("Expand", fill_value(op, b), op.input)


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
    fill = op.optional(2) or b.constant(op.attr("value", 0), x.dtype)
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


@rule("Gather", mends=(Cause.OP, Cause.DTYPE))
def constant_gather_as_slices(op: Op, b: Builder) -> Value | None:
    """Each run of consecutive indices is a Slice."""
    (data, indices), axis = op.operands, axis_of(op)
    if indices.tensor is None or not indices.tensor.size:
        return None
    positions = indices.tensor.array().reshape(-1) % static([data.shape[axis]])[0]
    runs = np.split(positions, np.flatnonzero(np.diff(positions) != 1) + 1)
    if len(runs) > MAX_PARTS:
        raise Declined(f"it would take more than {MAX_PARTS} Slices")
    parts = [b.slice(data, axis, int(run[0]), int(run[-1]) + 1) for run in runs]
    return b.reshape(b.concat(parts, axis), op.output.shape)


@rule("ScatterND", "ScatterElements", mends=Cause)
def constant_scatter_as_gather(op: Op, b: Builder) -> Value | None:
    """With constant indices, each element of the result has a known source in data or updates."""
    data, indices, updates = op.operands
    if indices.tensor is None or op.attr("reduction", "none") != "none":
        return None
    where, shape = indices.tensor.array(), static(data.shape)
    if op.code == "ScatterND":
        index, shape = list(np.moveaxis(where, -1, 0)), shape[: where.shape[-1]]
    else:
        index = [*np.indices(where.shape, sparse=True)]
        index[axis_of(op)] = where
    count, written, row = (
        math.prod(shape),
        np.broadcast(*index).shape if index else (),
        product(data.shape[len(shape) :]),
    )
    if count > MAX_TABLE or not index:
        raise Declined(f"it needs a table of more than {MAX_TABLE:,} positions")
    sources = np.arange(count).reshape(shape)
    try:
        sources[tuple(index)] = count + np.arange(math.prod(written)).reshape(written)
    except IndexError:
        raise Declined("an index is out of range") from None
    both = b.concat([b.reshape(data, (count, row)), b.reshape(updates, (math.prod(written), row))], 0)
    return b.reshape(b.op("Gather", both, index_table(b, sources.reshape(-1))), data.shape)


@rule("Range", mends=Cause)
def range_as_table(op: Op, b: Builder) -> Value:
    """With a known length, start + step times the positions."""
    (length,) = static(op.output.shape)
    start, _, step = op.operands
    dtype = start.dtype
    if dtype.is_float:
        b.rounds()
    return b.add(b.mul(b.cast(index_table(b, np.arange(length)), dtype), step), start)
