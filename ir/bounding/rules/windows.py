"""Convolutions and pools. What a true window reads beyond the true edge is what the op itself would pad with."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from ...dims import static
from ...dtypes import INT64
from ...errors import require
from ...graph import Op, Value
from ...ops.windows import as_written, transposed_window
from ...shapes.sizes import Size
from ..padder import Padder
from ..uncoupled import along_other_axes
from ..values import Fill, Padded, pads


class _Axis(NamedTuple):
    size: Size
    before: Size
    after: Size
    windows: Size
    overhang: Size  # of the last one, beyond the true end


def _axis(op: Op, p: Padder, size: Size, number: int) -> _Axis:
    s, written, mode = p.solver, as_written(op), op.attr("auto_pad")
    reach, stride = written.reach[number], written.strides[number]
    before: Size = written.before[number]
    after: Size = written.after[number]
    if mode.startswith("SAME"):
        require(
            reach == written.kernel[number] or "Conv" in op.code, "runtimes disagree on its automatic padding"
        )
        count = s.quotient_up(size, stride)
        total = (count - 1) * stride + reach - size
        require(
            s.low(total) >= (-1 if mode == "SAME_UPPER" else -2), "runtimes disagree on its automatic padding"
        )
        total = s.greatest(total, 0)
        before = s.quotient(total + (mode != "SAME_UPPER"), 2)
        after = total - before
    elif op.attr("ceil_mode"):
        count = s.quotient_up(size + before + after - reach, stride) + 1
        count = s.least(count, s.quotient_up(size + before, stride))
    else:
        count = s.quotient(room := size + before + after - reach, stride) + 1
        if "Pool" in op.code:  # onnxruntime rounds toward zero, so a window that nearly fits is one
            count = s.greatest(count, s.less(-stride, room)) if s.low(room) < 0 and stride > 1 else count
    s.assume(count, 1 if "Conv" in op.code else 0)
    return _Axis(size, before, after, s.greatest(count, 0), (count - 1) * stride + reach - before - size)


def _framed(op: Op, p: Padder, x: Padded, fill: Fill) -> tuple[Padded, dict[str, Any], list[_Axis]]:
    """The operand and the settings with which the static op gives all the true windows."""
    s, written = p.solver, as_written(op)
    axes = [_axis(op, p, size, number) for number, size in enumerate(x.sizes[2:])]
    befores, afters = [], []
    for number, each in enumerate(axes):
        before, after = s.simplest(each.before), max(int(s.high(each.after)), 0)
        if not isinstance(before, int):
            x, before = p.windowed(x, 2 + number, -before, each.size + before, fill), 0
        needed = (
            max(p.capacity(each.windows) - 1, 0) * written.strides[number]
            + written.reach[number]
            - before
            - after
        )
        x = p.with_capacity(x, 2 + number, max(needed, x.capacities[2 + number]))
        befores.append(before)
        afters.append(after)
    x = p.masked(x, [2 + number for number, each in enumerate(axes) if s.high(each.overhang) > 0], fill)
    settings = {"pads": befores + afters, "auto_pad": None} | (
        {"ceil_mode": None} if "ceil_mode" in op.attrs else {}
    )
    return x, settings, axes


def _is_spatial(x: Padded) -> bool:
    return any(axis >= 2 for axis in x.padded_axes)


@pads("Conv ConvInteger QLinearConv", padded=1)
def convolution(op: Op, p: Padder, x: Padded, *others: Padded | None) -> Padded | list[Padded]:
    weights, zero = (
        op.operands[3 if op.code == "QLinearConv" else 1],
        None if op.code == "Conv" else op.optional(2),
    )
    x = p.fixed(x, 1, static(weights.shape)[1] * op.attr("group"))
    if not _is_spatial(x):
        return along_other_axes(op.rewired([x.value, *op.inputs[1:]]), p, x, *others)
    x, settings, axes = _framed(op, p, x, p.reshape(zero, []) if zero else 0)
    (value,) = p.like(op, x.value, *op.inputs[1:], **settings)
    return Padded(value, (x.sizes[0], static(value.shape)[1], *(each.windows for each in axes)))


@pads("ConvTranspose", padded=1)
def transposed_convolution(op: Op, p: Padder, x: Padded, *others: Padded | None) -> Padded:
    require(not op.attr("output_shape") or not _is_spatial(x), "its output_shape fixes one size")
    x = p.fixed(x, 1, static(op.operands[1].shape)[0])
    op = op.rewired([p.masked(x, range(2, x.rank)).value, *op.inputs[1:]])
    found, (value,) = transposed_window(op), p.like(op, *op.inputs)
    sizes = []
    for size, stride, reach, before, after in zip(
        x.sizes[2:], found.strides, found.reach, found.before, found.after, strict=True
    ):
        p.solver.assume(spread := (size - 1) * stride + reach - before - after, 1)
        sizes.append(spread)
    return Padded(value, (x.sizes[0], static(value.shape)[1], *sizes))


@pads("LpPool MaxPool")
def pool(op: Op, p: Padder, x: Padded) -> list[Padded]:
    if not _is_spatial(x) and (len(op.outputs) == 1 or 1 not in x.padded_axes):
        return along_other_axes(op, p, x)
    fill = p.losing(x, True) if op.code == "MaxPool" else 0
    framed, settings, axes = _framed(op, p, x, fill)
    values, *places = p.like(op, framed.value, **settings)
    pooled = Padded(values, (*x.sizes[:2], *(each.windows for each in axes)))
    if places:
        require(framed.sizes == x.sizes and not op.attr("storage_order"), "its positions cannot be followed")
    calm = p.calmed(pooled, fill) if framed.value is not x.value else pooled
    return [calm, *(pooled.holding(_true_positions(p, framed, each)) for each in places)]


def _true_positions(p: Padder, x: Padded, places: Value) -> Value:
    places = found = p.clip(places, 0, math.prod(x.capacities) - 1)
    stride: Size = 1
    for axis in reversed(range(1, x.rank)):
        if axis in x.padded_axes:
            rows = p.div(places, math.prod(x.capacities[axis:]))
            found = p.sub(found, p.scaled(rows, (x.capacities[axis] - x.sizes[axis]) * stride))
        stride = stride * x.sizes[axis]
    return found


@pads("AveragePool")
def average_pool(op: Op, p: Padder, x: Padded) -> Padded | list[Padded]:
    """Each window is averaged whole, and then scaled by the share of its taps that count."""
    if not _is_spatial(x):
        return along_other_axes(op, p, x)
    (x, settings, axes), written, s = _framed(op, p, x, 0), as_written(op), p.solver
    (value,) = p.like(op, x.value, **settings, count_include_pad=1)
    for number, each in enumerate(axes):
        low, high = (
            (0, each.before + each.size + each.after)
            if op.attr("count_include_pad")
            else (each.before, each.before + each.size)
        )
        if low != 0 or not s.at_most(each.overhang + each.before + each.size, high):
            count, kernel = static(value.shape)[2 + number], written.kernel[number]
            offsets = p.constant(np.arange(kernel) * written.dilations[number], INT64)
            taps = p.add(p.scaled(p.iota(count, 1), written.strides[number]), offsets)
            counted = p.count(
                p.op("And", p.op("LessOrEqual", p.tensor(low), taps), p.op("Less", taps, p.tensor(high))), [1]
            )
            share = p.div(float(kernel), p.cast(p.op("Max", counted, 1), x.dtype))
            value = p.mul(value, p.reshape(share, [count, *[1] * (len(axes) - 1 - number)]))
    return Padded(value, (*x.sizes[:2], *(each.windows for each in axes)))


@pads("DeformConv CausalConvWithState", padded=0)
def only_whole(op: Op, p: Padder, *operands: Padded | None) -> list[Padded]:
    """Their other operands have a batch too, so they are taken apart."""
    return list(map(Padded.whole, p.like(op, *op.inputs)))
