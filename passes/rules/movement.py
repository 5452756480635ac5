"""Operators that cut, join, repeat and pad, from one another."""

from __future__ import annotations

import math
from functools import reduce
from itertools import accumulate, pairwise

import numpy as np

from onnxlower.backend import Cause
from onnxlower.ir import (
    BOOL,
    INT32,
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
    permutation,
    picked,
    require,
    slices,
    static,
)

from ..engine import Builder, rule
from . import bounded
from .facts import UNSUPPORTED, counted, refuses_for
from .layout.placement import around
from .layout.views import View, refine
from .tables import MAX_TABLE, along, gathered, index_table, require_table


@rule("Trilu")
def triangle_as_mask(op: Op, b: Builder) -> Value:
    """Where, with a constant mask."""
    rows, columns = static(op.input.shape[-2:])
    if rows * columns > 1 << 26:
        raise Declined("its mask would be too large")
    mask = (np.triu if op.attr("upper") else np.tril)(
        bounded.ones((rows, columns), bool), parameter(op, "k", 0)
    )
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
    return b.op("And" if x.dtype is BOOL else "Mul", x, bounded.ones(ones))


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
            if size + min(before, 0) + min(after, 0) <= 0 and mode == "constant":
                return b.expand(b.reshape(fill, ()), op.output.shape)
            require(size + min(before, 0) + min(after, 0) >= 0, "it crops more than there is")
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
            positions = np.pad(bounded.arange(static([x.shape[axis]])[0]), (before, after), mode)
            x = gathered(b, x, positions, axis)
    return x


def _grown_axes(op: Op) -> list[tuple[int, int]]:
    """The axes that an Expand repeats along, with their new sizes."""
    full, given = static(op.output.shape), static(op.input.shape)
    return [(axis, size) for axis, size in enumerate(full) if padded(given, len(full))[axis] != size]


@rule("Expand", mends=UNSUPPORTED)
def expand_as_tile(op: Op, b: Builder) -> Value:
    """Repeat along each axis of size 1 that grows."""
    rank, grown = op.output.rank, dict(_grown_axes(op))
    x = b.reshape(op.input, padded(op.input.shape, rank))
    return b.op("Tile", x, repeats=[grown.get(axis, 1) for axis in range(rank)]) if grown else x


def _repeated(b: Builder, x: Value, axis: int, count: int) -> Value:
    if count == 1:
        return x
    half = _repeated(b, x, axis, count // 2)
    return b.concat([half, half, *[x] * (count % 2)], axis)


@rule("Expand", last_resort=True)
def expand_by_doubling(op: Op, b: Builder) -> Value:
    """Join the tensor to itself, again and again."""
    require(0 not in op.output.shape, "the tensor is empty")
    x = b.reshape(op.input, padded(op.input.shape, op.output.rank))
    for axis, size in _grown_axes(op):
        x = _repeated(b, x, axis, size)
    return x


@rule("Expand", last_resort=True)
def expand_as_gather(op: Op, b: Builder) -> Value:
    """Gather the one position of each axis that grows, again and again."""
    x = b.reshape(op.input, padded(op.input.shape, op.output.rank))
    for axis, size in _grown_axes(op):
        require_table(size)
        x = gathered(b, x, bounded.zeros(size, int), axis)
    return x


@rule("Concat", mends=Cause.FORM)
def concat_in_halves(op: Op, b: Builder) -> Value | None:
    """For a target that takes only so many operands."""
    parts, axis = op.operands, axis_of(op)
    if len(parts) < 3 or not refuses_for(b, "operands"):
        return None
    most = max(2, next((int(max(e.limit)) for e in b.refusals if e.attribute == "operands" and e.limit), 2))
    size = most ** (math.ceil(math.log(len(parts), most) - 1e-9) - 1) if most < len(parts) else len(parts) - 1
    return b.concat(
        [b.concat(parts[start : start + size], axis) for start in range(0, len(parts), size)], axis
    )


def _spans(op: Op) -> list[tuple[Value, int, int]]:
    """Each operand of a Concat that has elements, with its start and end along the axis."""
    ends = [0, *accumulate(static(part.shape[axis_of(op)] for part in op.operands))]
    require(ends[-1], "the tensor is empty")
    return [
        (part, *span) for part, span in zip(op.operands, pairwise(ends), strict=True) if span[0] < span[1]
    ]


@rule("Concat", mends=Cause.OP, last_resort=True)
def concat_as_sum_of_pads(op: Op, b: Builder) -> Value:
    """Pad each part to the whole with -0.0, which changes no sum."""
    axis, rank, spans = axis_of(op), op.input.rank, _spans(op)
    terms = []
    for part, start, end in spans:
        pads = [0] * 2 * rank
        pads[axis], pads[rank + axis] = start, spans[-1][2] - end
        terms.append(b.op("Pad", part, pads=pads, value=-0.0) if any(pads) else part)
    return reduce(b.add, terms)


@rule("Concat", mends=Cause.OP, last_resort=True)
def concat_as_choices(op: Op, b: Builder) -> Value:
    """Gather each part to the whole length, and choose by position."""
    axis, spans = axis_of(op), _spans(op)
    require_table(spans[-1][2])
    places, result = bounded.arange(spans[-1][2]), None
    for part, start, end in spans:
        wide = gathered(b, part, np.clip(places - start, 0, end - start - 1), axis)
        result = b.op("Where", along(places < start, axis, part.rank), result, wide) if result else wide
    assert result is not None
    return result


@rule("Slice", mends=Cause.OP)
def slice_as_split(op: Op, b: Builder) -> Value | None:
    """The middle one of up to three parts."""
    x = op.input
    for axis, bounds in slices(op).items():
        taken = picked(size := static([x.shape[axis]])[0], *bounds)
        if not taken or (taken.step != 1 and len(taken) > 1):
            return None
        sizes = [each for each in (taken.start, len(taken), size - taken.start - len(taken)) if each]
        x = b.split(x, axis, sizes)[taken.start > 0]
    return x


@rule("Slice", mends=Cause.FORM)
def slice_axis_by_axis(op: Op, b: Builder) -> Value | None:
    """One Slice for each axis, with bounds that count from the front."""
    x, bounds = op.input, slices(op)
    plain = min(integers(op, "starts") + integers(op, "ends"), default=0) >= 0
    if len(bounds) < 2 and plain:
        return None
    for axis, each in bounds.items():
        taken = picked(static([x.shape[axis]])[0], *each)
        x = b.slice(x, axis, *((taken[0], taken[-1] + 1, taken.step) if taken and taken.step > 0 else each))
    return x


def _reversed_rows(b: Builder, x: Value) -> Value:
    """(before, length, after), backwards along its middle axis."""
    before, length, after = static(x.shape)
    if length == 1:
        return x
    if length % 2:
        return b.concat(
            [b.slice(x, 1, length - 1, length), _reversed_rows(b, b.slice(x, 1, 0, length - 1))], 1
        )
    halves = b.reshape(_reversed_rows(b, b.reshape(x, (2 * before, length // 2, after))), x.shape)
    return b.concat([b.slice(halves, 1, length // 2, length), b.slice(halves, 1, 0, length // 2)], 1)


@rule("Slice", mends=(Cause.OP, Cause.FORM), last_resort=True)
def reversal_by_halves(op: Op, b: Builder) -> Value | None:
    """Slice forwards. Then reverse both halves at once, and swap them."""
    x, bounds = op.input, slices(op)
    if all(step > 0 for _, _, step in bounds.values()) or 0 in op.output.shape:
        return None
    for axis, each in bounds.items():
        taken = picked(static([x.shape[axis]])[0], *each)
        x = b.slice(x, axis, min(taken), max(taken) + 1, abs(taken.step))
        if taken.step < 0:
            x = b.reshape(_reversed_rows(b, b.reshape(x, around(x.shape, axis))), x.shape)
    return x


@rule("Pad", mends=Cause.FORM)
def crop_before_padding(op: Op, b: Builder) -> Value | None:
    """Negative pads are a Slice."""
    pairs, shape = padding(op), op.input.shape
    kept = {
        axis: (max(-before, 0), static([shape[axis]])[0] + min(after, 0), 1)
        for axis, (before, after) in enumerate(pairs)
        if min(before, after) < 0
    }
    if not kept or any(start >= end for start, end, _ in kept.values()):
        return None
    fill = parameter_operand(op, "value") or op.attr("value")
    pads = [max(pair[side], 0) for side in (0, 1) for pair in pairs]
    x = b.slices(op.input, kept)
    return b.op("Pad", x, pads=pads, value=fill, mode=op.attr("mode")) if any(pads) else x


@rule("Transpose", mends=(Cause.OP, Cause.FORM), last_resort=True)
def shuffle_as_gather(op: Op, b: Builder) -> Value | None:
    """What moves only within one axis of a reshaped tensor, as channels do in a shuffle, is a short Gather."""
    source = b.unreshaped(op.input)
    view = View.of(static(op.input.shape), permutation(op))
    if not view.moves or source.known_shape is None or (split := view.split_by(source.shape)) is None:
        return None
    digits, perm = static(split[0]), split[1]
    axes = [axis for _, _, axis in refine(digits, source.shape) or ()]
    moved = {axes[digit] for digit, old in enumerate(perm) if digit != old}
    if len(moved) != 1:
        return None
    axis = min(moved)
    first, count = axes.index(axis), axes.count(axis)
    require_table(size := math.prod(sizes := digits[first : first + count]))
    table = bounded.arange(size).reshape(sizes).transpose([a - first for a in perm[first : first + count]])
    return b.reshape(gathered(b, source, table.reshape(-1), axis), op.output.shape)


@rule("Transpose", mends=(Cause.OP, Cause.FORM), last_resort=True)
def transpose_as_gather(op: Op, b: Builder) -> Value:
    """List the positions of the axes that move. Those at either end that stay need none."""
    perm, shape = permutation(op), static(op.input.shape)
    moving = [axis for axis, source in enumerate(perm) if axis != source]
    if not moving:
        return op.input
    first, last = moving[0], moving[-1]
    require_table(count := math.prod(shape[first : last + 1]))
    table = (
        bounded.arange(count)
        .reshape(shape[first : last + 1])
        .transpose([a - first for a in perm[first : last + 1]])
    )
    rows = b.reshape(op.input, around(shape, first, last))
    return b.reshape(gathered(b, rows, table.reshape(-1), 1), op.output.shape)


@rule("ReverseSequence(x, lengths, time_axis=time, batch_axis=batch)", mends=Cause)
def reversal_as_gather(x: Value, lengths: Value, time: int, batch: int, b: Builder) -> Value:
    """Within its length, step t reads step length - 1 - t."""
    (count,) = static([x.shape[time]])
    require(count and time + batch == 1, "it has no steps, or its axes are not the first two")
    steps = along(bounded.arange(count), time, x.rank)
    ends = b.reshape(lengths, [x.shape[batch] if axis == batch else 1 for axis in range(x.rank)])
    ends = counted(b, b.cast(b.op("Clip", ends, min=0, max=count), INT32), 0, count)
    sources = b.op("Where", b.op("Less", steps, ends), b.sub(ends, steps + 1), b.constant(steps, INT32))
    return b.op("GatherElements", x, b.expand(counted(b, sources, 0, count - 1), x.shape), axis=time)
