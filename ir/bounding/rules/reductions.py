"""Ops that combine the elements along axes. Each first selects its identity into the padding."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...dtypes import BOOL, FLOAT
from ...errors import require
from ...graph import Op, Value
from ...ops.normalisation import is_training, softmax_axes
from ...ops.reductions import reduced_axes
from ...parameters import axis_of
from ...shapes.sizes import volume
from ..padder import Padder
from ..values import FINITE_FILL, Padded, pads


def _reduced(op: Op, x: Padded, axes: Sequence[int], value: Value) -> Padded:
    kept = (
        1 if axis in axes else size
        for axis, size in enumerate(x.sizes)
        if op.attr("keepdims") or axis not in axes
    )
    return Padded(value, tuple(kept))


@pads("ReduceSum ReduceL1 ReduceL2 ReduceSumSquare ReduceProd")
def total(op: Op, p: Padder, x: Padded, *_: Padded | None) -> Padded:
    axes = reduced_axes(op)
    filled = p.masked(x, axes, 1 if op.code == "ReduceProd" else 0)
    return _reduced(op, x, axes, p.like(op, filled.value, *op.inputs[1:])[0])


def _summed(op: Op, p: Padder, x: Padded) -> Padded:
    axes = reduced_axes(op)
    return p.apply("ReduceSum", x, axes=axes, keepdims=op.attr("keepdims")) if axes else x


@pads("ReduceLogSum")
def logarithm_of_total(op: Op, p: Padder, x: Padded, *_: Padded | None) -> Padded:
    return p.apply("Log", _summed(op, p, x))


@pads("ReduceMean")
def mean(op: Op, p: Padder, x: Padded, *others: Padded | None) -> Padded:
    """The mean of the whole is scaled up, since a sum could overflow where the mean does not."""
    axes = reduced_axes(op)
    if not (padded := [axis for axis in axes if axis in x.padded_axes]):
        return total(op, p, x, *others)
    if not x.dtype.is_float:
        summed, count = _summed(op, p, x), p.divisor(volume(x.sizes[axis] for axis in axes))
        return summed.holding(p.div(summed.value, p.reshape(p.cast(count, x.dtype), [])))
    wide = x.dtype if x.dtype.bits >= 32 else FLOAT
    shares = [p.div(float(x.capacities[axis]), p.cast(p.divisor(x.sizes[axis]), wide)) for axis in padded]
    diluted = total(op, p, x, *others)
    value = diluted.value
    for share in shares:
        value = p.mul(value, p.reshape(p.cast(share, x.dtype), []))
    return diluted.holding(value)


def with_losers(p: Padder, x: Padded, axes: Sequence[int], largest: bool, fill: float | None = None) -> Value:
    """Padding that never wins. Where the original has an element, the first one stays, so the winner is finite."""
    if not set(axes).intersection(x.padded_axes):
        return x.value
    may_be_empty = p.solver.low(volume(x.sizes[axis] for axis in axes)) < 1
    if may_be_empty and not (p.assumes_finite and x.dtype.is_float):
        ends = (-math.inf, math.inf) if x.dtype.is_float else x.dtype.bounds
        return p.masked(x, axes, ends[not largest]).value
    fill = p.losing(x, largest) if fill is None else fill
    if all(x.fills.get(axis) == fill for axis in axes if axis in x.padded_axes):
        return x.value
    return p.where(p.inside(x, axes, at_least=1), x.value, bool(fill) if x.dtype is BOOL else fill)


@pads("ReduceMax ReduceMin ReduceLogSumExp")
def extreme(op: Op, p: Padder, x: Padded, *_: Padded | None) -> Padded:
    axes, fill = reduced_axes(op), -math.inf if op.code == "ReduceLogSumExp" else None
    filled = with_losers(p, x, axes, op.code != "ReduceMin", fill)
    return _reduced(op, x, axes, p.like(op, filled, *op.inputs[1:])[0])


@pads("ArgMax ArgMin")
def position(op: Op, p: Padder, x: Padded) -> Padded:
    axis = axis_of(op)
    if op.attr("select_last_index") and axis in x.padded_axes:
        # the copies of the last element then stand for it
        (found,) = p.like(op, p.repeating_the_edge(x, axis, x.sizes[axis]).value)
        last = p.reshape(p.sub(p.divisor(x.sizes[axis]), 1), [])
        return _reduced(op, x, [axis], p.op("Min", found, last))
    filled = p.masked(x, [axis], p.losing(x, op.code == "ArgMax"))
    return _reduced(op, x, [axis], p.like(op, filled.value)[0])


@pads("TopK")
def top(op: Op, p: Padder, x: Padded, k: Padded) -> list[Padded]:
    axis, s, fill = axis_of(op), p.solver, p.losing(x, bool(op.attr("largest")))
    (count,) = p.listed(k)
    s.assume(x.sizes[axis] - count, 0)
    count = s.clamped(count, 0, x.sizes[axis])
    filled = p.masked(p.with_capacity(x, axis, max(x.capacities[axis], p.capacity(count))), [axis], fill)
    # Unsorted, the true ones need not come first.
    found = p.like(
        op,
        filled.value,
        p.tensor(p.capacity(count)),
        sorted=op.attr("sorted") if isinstance(count, int) else 1,
    )
    values, places = (Padded(value, x.along(axis, count).sizes) for value in found)
    return [p.calmed(values, fill) if axis in x.padded_axes else values, places]


@pads("CumSum CumProd LogCumSumExp", padded=1)
def running(op: Op, p: Padder, x: Padded, *_: Padded) -> Padded:
    axis, identity = axis_of(op), {"CumSum": 0, "CumProd": 1, "LogCumSumExp": -math.inf}[op.code]
    if not op.attr("reverse") and op.code != "CumProd":
        return x.holding(p.like(op, *op.inputs)[0])
    return p.calmed(x.holding(p.like(op, p.masked(x, [axis], identity).value, *op.inputs[1:])[0]), identity)


@pads("Softmax LogSoftmax Hardmax")
def softmax(op: Op, p: Padder, x: Padded) -> Padded:
    """A row of the padding may hold nothing but a mask's -inf, so it is replaced as well."""
    axes = [axis for axis in softmax_axes(op) if axis in x.padded_axes]
    has_masks = p.assumes_finite and p.ranges[x.value].may_be_infinite
    if not axes:
        return x.holding(p.like(op, p.masked(x).value if has_masks else x.value)[0])
    floor = p.where(p.inside(x, axes, at_least=1), p.constant(0, x.dtype), -math.inf)
    (value,) = p.like(op, p.where(p.inside(x, range(x.rank) if has_masks else axes), x.value, floor))
    if op.code == "LogSoftmax":
        return p.masked(x.holding(value), axes)
    never_empty = p.solver.low(volume(x.sizes[axis] for axis in axes)) > 0
    return Padded(
        value, x.sizes, dict.fromkeys(axes, 0 if never_empty and p.ranges[x.value].finite else FINITE_FILL)
    )


@pads("LpNormalization LRN")
def normalised_by_a_sum(op: Op, p: Padder, x: Padded) -> Padded:
    assert op.definition.coupled_axes is not None
    return x.holding(p.like(op, p.masked(x, op.definition.coupled_axes(op)).value)[0])


@pads("GlobalAveragePool GlobalMaxPool GlobalLpPool")
def global_pool(op: Op, p: Padder, x: Padded) -> Padded:
    axes = range(2, x.rank)
    if op.code == "GlobalLpPool" or not set(axes).intersection(x.padded_axes):
        return Padded(p.like(op, p.masked(x, axes).value)[0], (*x.sizes[:2], *[1] * len(axes)))
    return p.apply(
        "ReduceMax" if op.code == "GlobalMaxPool" else "ReduceMean", x, axes=list(axes), keepdims=1
    )


@pads("BatchNormalization", padded=1)
def batch_norm(op: Op, p: Padder, x: Padded, *weights: Padded) -> Padded:
    require(not is_training(op), "it takes its statistics from the batch")
    x = p.fixed(x, 1, weights[0].capacities[0]) if x.rank > 1 else x
    return x.holding(p.like(op, x.value, *op.inputs[1:])[0])
