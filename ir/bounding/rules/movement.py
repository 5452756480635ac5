"""Ops that cut, join, repeat and pad. Each part begins at its true offset."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from ...errors import require
from ...graph import Op, Value
from ...ops.movement import crop_or_pad_axes
from ...parameters import axis_of, integers, normal_axis, parameter_operand
from ...shapes.sizes import Size, constants
from ..emitter import zero_of
from ..padder import Padder
from ..values import Fill, Padded, pads


def joined(p: Padder, parts: Sequence[Padded], axis: int) -> Padded:
    """The parts are alike on every other axis."""
    total, parts = sum(x.sizes[axis] for x in parts), [x for x in parts if x.capacities[axis]] or parts[:1]
    value = p.op("Concat", *(x.value for x in parts), axis=axis) if len(parts) > 1 else parts[0].value
    shared = {
        other: fill
        for other, fill in parts[0].fills.items()
        if all(x.fills.get(other) == fill for x in parts)
    }
    whole = Padded(value, parts[0].sizes, shared).along(axis, total)
    if not any(axis in x.padded_axes for x in parts[:-1]):
        last = {axis: parts[-1].fills[axis]} if axis in parts[-1].fills else {}
        return Padded(value, whole.sizes, {**whole.fills, **last})
    places = wanted = p.iota(p.capacity(total))
    for x, end in zip(parts[:-1], accumulate(x.sizes[axis] for x in parts), strict=False):
        if axis in x.padded_axes:
            beyond = p.cast(p.op("LessOrEqual", p.tensor(end), wanted), wanted.dtype)
            places = p.add(places, p.scaled(beyond, x.capacities[axis] - x.sizes[axis]))
    return p.taken(whole, axis, places, total)


@pads("Concat")
def concat(op: Op, p: Padder, *parts: Padded) -> Padded:
    axis, s = axis_of(op), p.solver
    filled = [x for x in parts if x.sizes[axis] != 0] or parts[:1]
    # onnxruntime does not compare the other sizes of an empty part, so only a part that is never empty tells them.
    sure = [x for x in filled if s.low(x.sizes[axis]) > 0] or filled
    common = [
        x_sizes[0] if i == axis else p.agreed(*x_sizes)
        for i, x_sizes in enumerate(zip(*(x.sizes for x in sure), strict=True))
    ]
    return joined(
        p, [p.fitted(x, [*common[:axis], x.sizes[axis], *common[axis + 1 :]]) for x in filled], axis
    )


def cut(p: Padder, x: Padded, axis: int, start: Size, count: Size, step: int = 1) -> Padded:
    """`count` elements from `start` on, all of which are true ones."""
    start, capacity = p.solver.simplest(start), p.capacity(count)
    if not isinstance(start, int) or step < 0:
        return p.taken(x, axis, p.shifted(p.scaled(p.iota(capacity), step), start), count)
    start = min(start, x.capacities[axis])
    value = p.slice(x.value, axis, start, min(start + capacity * step, x.capacities[axis]), step)
    if axis in x.fills and step == 1 and p.solver.same(start + count, x.sizes[axis]):
        return Padded(value, x.along(axis, count).sizes, x.fills)
    return x.along(axis, count, value)


@pads("Slice")
def slice_(op: Op, p: Padder, *operands: Padded | None) -> Padded:
    x, s = operands[0], p.solver
    assert x is not None
    starts, ends = (p.parameter(op, operands, name) for name in ("starts", "ends"))
    axes, steps = integers(op, "axes") or range(len(starts)), integers(op, "steps") or [1] * len(starts)
    for given_axis, first, last, step in zip(axes, starts, ends, steps, strict=True):
        size = x.sizes[axis := normal_axis(given_axis, x.rank)]
        require(step > 0 or last not in (2**31 - 1, 2**63 - 1), "runtimes disagree on where it ends")
        start, end = (s.select(s.less(each, 0), each + size, each) for each in (first, last))
        if step > 0:
            start = s.greatest(start, 0)
            span = s.least(end, size) - start
        else:
            start = s.clamped(start, 0, size - 1)
            span = start - s.greatest(end, -1)
        x = cut(p, x, axis, start, s.quotient_up(s.clamped(span, 0, size), abs(step)), step)
    return x


@pads("Split")
def split(op: Op, p: Padder, x: Padded, *others: Padded | None) -> list[Padded]:
    axis, count, s = axis_of(op), len(op.outputs), p.solver
    whole = x.sizes[axis]
    if not (sizes := p.parameter(op, (x, *others), "split")):
        part = s.quotient_up(whole, count)
        sizes = [*[part] * (count - 1), whole - (count - 1) * part if "num_outputs" in op.attrs else part]
    sizes = [s.clamped(each, 0, whole) for each in sizes]
    s.assume(sum(sizes) - whole, 0, 0)
    if (lengths := constants(sizes)) and sum(lengths) == x.capacities[axis] and all(lengths):
        parts = p.multi("Split", count, x.value, axis=axis, split=lengths)
        return [x.along(axis, *pair) for pair in zip(sizes, parts, strict=True)]
    return [cut(p, x, axis, *pair) for pair in zip(accumulate(sizes, initial=0), sizes, strict=False)]


def _mirrored(p: Padder, places: Value, size: Size) -> Value:
    last = p.tensor(size - 1)
    return p.sub(last, p.op("Abs", p.sub(last, p.op("Abs", places))))


def _extended(p: Padder, x: Padded, axis: int, before: Size, after: Size, mode: str, fill: Fill) -> Padded:
    s, size = p.solver, x.sizes[axis]
    s.assume(size + before + after, 0)
    total = s.greatest(size + before + after, 0)
    if s.high(before) <= 0 and s.high(after) <= 0:
        return cut(p, x, axis, -before, total)
    if mode == "constant" and not (isinstance(before, int) and before >= 0):
        return p.windowed(x, axis, -before, total, fill)
    if mode == "constant" and isinstance(before, int):
        x = p.masked(x, [axis], fill) if s.high(after) > 0 else x
        amounts = [0] * 2 * x.rank
        amounts[axis], amounts[x.rank + axis] = (
            before,
            max(p.capacity(total) - before - x.capacities[axis], 0),
        )
        same = {
            other: each
            for other, each in x.fills.items()
            if each == fill and (other != axis or s.low(after) >= 0)
        }
        value = p.op("Pad", x.value, pads=amounts, value=None if fill == 0 else fill)
        return Padded(value, x.along(axis, total).sizes, same)
    require(s.low(before) >= 0 and s.low(after) >= 0, "runtimes disagree on negative pads in this mode")
    places = p.shifted(p.iota(p.capacity(total)), -before)
    if mode == "edge":
        return p.taken(x, axis, p.op("Min", places, p.tensor(size - 1)), total)
    if mode == "wrap":
        return p.taken(x, axis, p.op("Mod", places, p.divisor(size)), total)
    if not (s.at_most(before, size - 1) and s.at_most(after, size - 1)):
        places = p.op("Mod", places, p.divisor(2 * size - 2))
    return p.taken(x, axis, _mirrored(p, places, size), total)


@pads("Pad", padded=1)
def pad(op: Op, p: Padder, x: Padded, *others: Padded | None) -> Padded:
    amounts, given = p.parameter(op, (x, *others), "pads"), parameter_operand(op, "value")
    axes = [normal_axis(axis, x.rank) for axis in integers(op, "axes")] or range(x.rank)
    fill = (
        zero_of(x.dtype) if given is None else p.reshape(given, []) if given.scalar is None else given.scalar
    )
    for axis, before, after in zip(axes, amounts, amounts[len(axes) :], strict=False):
        x = p.fitted(_extended(p, x, axis, before, after, op.attr("mode"), fill))
    return x


@pads("CenterCropPad")
def centre_crop_or_pad(op: Op, p: Padder, x: Padded, shape: Padded) -> Padded:
    s = p.solver
    for axis, size in zip(crop_or_pad_axes(op), p.listed(shape), strict=True):
        less, more = (
            s.quotient(s.greatest(each, 0), 2) for each in (x.sizes[axis] - size, size - x.sizes[axis])
        )
        x = p.windowed(x, axis, less - more, s.greatest(size, 0), zero_of(x.dtype))
    return x


@pads("Expand")
def expand(op: Op, p: Padder, x: Padded, shape: Padded) -> Padded:
    wanted = [p.solver.greatest(each, 0) for each in p.listed(shape)]
    rank = max(x.rank, len(wanted))
    sizes = [*[1] * (rank - len(wanted)), *wanted]
    for axis in range(x.rank):
        place = axis + rank - x.rank
        sizes[place] = p.broadcast_size(x.sizes[axis], sizes[place])
        x = p.spread(x, axis, sizes[place])
    x = p.fitted(x)
    fills = {axis + rank - x.rank: fill for axis, fill in x.fills.items()}
    capacities = list(map(p.capacity, sizes))
    if 0 in capacities:
        return Padded(p.full(capacities, zero_of(x.dtype), x.dtype), tuple(sizes))
    value = x.value if tuple(capacities) == x.capacities else p.op("Expand", x.value, shape=capacities)
    return Padded(value, tuple(sizes), fills)


@pads("Tile")
def tile(op: Op, p: Padder, x: Padded, repeats: Padded) -> Padded:
    counts, whole = [p.solver.greatest(each, 0) for each in p.listed(repeats)], [1] * x.rank
    sizes = tuple(size * count for size, count in zip(x.sizes, counts, strict=True))
    for axis, count in enumerate(counts):
        if axis not in x.padded_axes:
            whole[axis] = p.capacity(count)
        elif count != 1:
            x = p.taken(
                x, axis, p.op("Mod", p.iota(p.capacity(sizes[axis])), p.divisor(x.sizes[axis])), sizes[axis]
            )
    return Padded(x.value if set(whole) <= {1} else p.op("Tile", x.value, repeats=whole), sizes)


@pads("ReverseSequence")
def reverse_sequence(op: Op, p: Padder, x: Padded, lengths: Padded) -> Padded:
    batch, time = op.attr("batch_axis"), op.attr("time_axis")
    size = p.agreed(x.sizes[batch], lengths.sizes[0])
    x, lengths = p.fitted_along(x, batch, size), p.fitted(lengths, [size])
    return x.holding(p.like(op, x.value, p.clip(p.harmless(lengths, 1), 0, x.capacities[time]))[0])
