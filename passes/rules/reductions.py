"""Reductions and running totals, from one another."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from onnxlower.backend import Cause
from onnxlower.ir import (
    DOUBLE,
    Declined,
    Dim,
    Op,
    Trait,
    Value,
    axis_of,
    product,
    reduced_axes,
    require,
    static,
)

from ..engine import Builder, rule
from . import bounded
from .extremes import OPPOSITE, in_reverse_order
from .facts import UNSUPPORTED, refuses_for
from .layout.placement import around
from .precision import is_half, largest, may_overflow, rounds_floats, widened
from .scaling import logarithm_of_fractions, mean_in_range, norm, over_peak

MAX_TRIANGLE = 1024
_COMBINED_BY = {"ReduceProd": "Mul", "ReduceSum": "Add", "ReduceMax": "Max", "ReduceMin": "Min"}


def _like(b: Builder, op: Op, code: str, x: Value) -> Value:
    return b.reduce(code, x, reduced_axes(op), bool(op.attr("keepdims")))


def _count(op: Op) -> int:
    (count,) = static([product(op.input.shape[axis] for axis in reduced_axes(op))])
    if not count:
        raise Declined("it reduces an empty tensor")
    return count


def _last(b: Builder, op: Op) -> Value:
    """The operand as a matrix whose rows are to be reduced."""
    x, axes = op.input, reduced_axes(op)
    kept = [axis for axis in range(x.rank) if axis not in axes]
    return b.reshape(b.transpose(x, [*kept, *axes]), (product(x.shape[axis] for axis in kept), _count(op)))


@rule("ReduceMean", rounds=True, within=2)
def mean_as_global_pool(op: Op, b: Builder) -> Value | None:
    """Trailing axes are the plane of a pooling."""
    x, axes = op.input, reduced_axes(op)
    if not x.dtype.is_float or not axes or product(x.shape[axes[0] :]) != _count(op):
        return None
    as_it_is, rows = axes == (2, 3) and x.rank == 4, product(x.shape[: axes[0]])
    require(0 not in x.shape, "a pooling takes no empty axis but its batch")
    flat = (1, rows, _count(op), 1) if isinstance(rows, int) else (rows, 1, _count(op), 1)
    planes = x if as_it_is else b.reshape(x, flat)
    return b.reshape(b.op("GlobalAveragePool", planes), op.output.shape)


@rule("ReduceMean", within=2)
def mean_as_sum(op: Op, b: Builder) -> Value:
    """The sum divided by the count. In half precision it is widened or scaled, so that the sum fits."""
    rounds_floats(op, b)
    x, count = op.input, _count(op)
    if may_overflow(b, x, count) or (is_half(b, x) and count > largest(b, x)):
        if is_half(b, x := widened(b, x)):
            return b.reshape(mean_in_range(b, x, reduced_axes(op), count), op.output.shape)
    if count > x.dtype.bounds[1]:
        raise Declined(f"its count does not fit {x.dtype}")
    if not x.dtype.is_float and not b.range(x).magnitude * count <= x.dtype.bounds[1]:
        raise Declined(f"its sum may wrap around in {x.dtype}", b.range_hint(x))
    return b.cast(b.div(_like(b, op, "ReduceSum", x), count), op.output.dtype)


@rule("ReduceL1(x)", within=2)
def l1_norm_as_sum(op: Op, x: Value, b: Builder) -> Value:
    """sum |x|."""
    rounds_floats(op, b)
    return _like(b, op, "ReduceSum", b.op("Abs", x))


@rule("ReduceSumSquare(x)", within=2)
def sum_of_squares(op: Op, x: Value, b: Builder) -> Value:
    """sum x^2."""
    rounds_floats(op, b)
    return _like(b, op, "ReduceSum", b.mul(x, x))


@rule("ReduceL2(x)", rounds=True, within=4)
def l2_norm_as_sum(op: Op, x: Value, b: Builder) -> Value:
    """sqrt(sum x^2). In half precision x is scaled first, or its squares would overflow or vanish."""
    return b.reshape(norm(b, x, reduced_axes(op), 2), op.output.shape)


@rule("ReduceLogSum(x)", rounds=True, within=2)
def logarithm_of_sum(op: Op, x: Value, b: Builder) -> Value:
    """log(sum x)."""
    wide, axes = widened(b, x), reduced_axes(op)
    if not may_overflow(b, wide, product(x.shape[axis] for axis in axes)):
        return b.cast(b.op("Log", _like(b, op, "ReduceSum", wide)), x.dtype)
    fractions, peak = over_peak(b, x, axes, least=1)
    return b.reshape(b.add(logarithm_of_fractions(b, fractions, axes), b.op("Log", peak)), op.output.shape)


@rule("ReduceLogSumExp", rounds=True, within=4)
def log_sum_exp_shifted(op: Op, b: Builder) -> Value:
    """max + log(sum(exp(x - max))), with a finite max."""
    x, (low, high) = op.input, op.input.dtype.bounds
    _count(op)
    peak = b.op("Clip", b.reduce("ReduceMax", x, reduced_axes(op)), min=low, max=high)
    logarithm = logarithm_of_fractions(b, b.op("Exp", b.sub(x, peak)), reduced_axes(op))
    return b.reshape(b.add(logarithm, peak), op.output.shape)


def _as_opposite(op: Op, b: Builder) -> Value:
    _count(op)
    code = "Reduce" + OPPOSITE[op.code.removeprefix("Reduce")]
    return in_reverse_order(b, _like(b, op, code, in_reverse_order(b, op.input)))


@rule("ReduceMin")
def minimum_as_maximum(op: Op, b: Builder) -> Value:
    """The maximum of the negation, negated."""
    return _as_opposite(op, b)


@rule("ReduceMax", mends=UNSUPPORTED)
def maximum_as_minimum(op: Op, b: Builder) -> Value:
    """The minimum of the negation, negated."""
    return _as_opposite(op, b)


@rule("ReduceMax", mends=Cause.OP)
def maximum_as_global_pool(op: Op, b: Builder) -> Value:
    """Each row is the plane of a pooling."""
    require(op.input.dtype.is_float and 0 not in op.input.shape, "a pooling takes floats, and no empty axis")
    require(op.input.dtype is not DOUBLE, "runtimes have no such pooling in float64")
    rows = _last(b, op)
    if b.range(rows).low == -math.inf:
        b.require_finite(rows)  # of nothing but minus infinity, a pooling may give the lowest finite value
    return b.reshape(b.op("GlobalMaxPool", b.reshape(rows, (1, *rows.shape, 1))), op.output.shape)


@rule("ReduceSum", mends=Cause.OP, rounds=True, within=2)
def sum_as_mean(op: Op, b: Builder) -> Value:
    """The mean times the count."""
    require(
        op.input.dtype.is_float and not b.range(op.input).integral, "a sum of whole numbers has to stay whole"
    )
    require(_count(op) <= largest(b, op.input), f"its count does not fit {b.precision(op.input)}")
    b.require_undecided()
    return b.mul(_like(b, op, "ReduceMean", op.input), _count(op))


@rule("ReduceSum", rounds=True, within=2)
def sum_as_product_with_ones(op: Op, b: Builder) -> Value | None:
    """A matrix product with a column of ones."""
    if not op.input.dtype.is_float:
        return None
    return b.reshape(b.op("MatMul", _last(b, op), bounded.ones((_count(op), 1))), op.output.shape)


def _by_halves(b: Builder, code: str, x: Value, axis: int) -> Value:
    (count,) = static([x.shape[axis]])
    odd: list[Value] = []
    while count > 1:
        half = count // 2
        odd += [b.slice(x, axis, count - 1, count)] * (count % 2)
        x, count = b.op(code, b.slice(x, axis, 0, half), b.slice(x, axis, half, 2 * half)), half
    return reduce(partial(b.op, code), odd, x)


def exactly_reduced(b: Builder, code: str, x: Value, axis: int) -> Value:
    """Without the axis. Runtimes reduce integers in float64 and saturate, where Add and Mul wrap around."""
    made = b.reduce(code, x, [axis], keep=False)
    if x.dtype.is_float or code in ("ReduceMax", "ReduceMin") or not x.shape[axis]:
        return made
    found = b.range(made)
    if found[:2] != x.dtype.bounds and found.fits(DOUBLE):
        return made
    return b.reshape(_by_halves(b, _COMBINED_BY[code], x, axis % x.rank), made.shape)


@rule("ReduceProd", "ReduceMax", "ReduceMin", "ReduceSum", last_resort=True, within=2)
def reduce_by_halves(op: Op, b: Builder) -> Value:
    """Combine one half with the other until one element is left."""
    code = _COMBINED_BY[op.code]
    if code in ("Mul", "Add"):
        rounds_floats(op, b)
    rows = _last(b, op)
    if code == "Mul":
        _require_partial_products_fit(b, op.input, rows.shape[1])
    return b.reshape(_by_halves(b, code, rows, 1), op.output.shape)


def _require_partial_products_fit(b: Builder, x: Value, count: Dim | None) -> None:
    """A kernel multiplies in a wider type. In float16, a part of a product may overflow where the whole does not."""
    if is_half(b, x) and isinstance(count, int) and count > 2:
        if b.range(x).magnitude > b.precision(x).bounds[1] ** (1 / (count - 1)):
            raise Declined("a partial product may overflow half precision", b.range_hint(x))


@rule("CumSum", within=2)
def cumulative_sum_as_product(op: Op, b: Builder) -> Value | None:
    """A product with a triangle of ones. Zero times infinity would be NaN."""
    x, axis = op.input, axis_of(op)
    before, length, after = around(x.shape, axis)
    if not x.dtype.is_float or not isinstance(length, int) or not 0 < length <= MAX_TRIANGLE:
        return None
    b.require_finite(x)
    if not b.range(op.output).fits(b.precision(x)):
        b.rounds()
    triangle = np.triu(bounded.ones((length, length)), op.attr("exclusive"))
    rows = b.transpose(b.reshape(x, (before, length, after)), (0, 2, 1))
    sums = b.op("MatMul", rows, triangle.T if op.attr("reverse") else triangle)
    return b.reshape(b.transpose(sums, (0, 2, 1)), x.shape)


@rule("CumSum", "CumProd", "LogCumSumExp", mends=Cause, last_resort=True, within=2)
def scan_by_doubling(op: Op, b: Builder) -> Value:
    """Combine with itself shifted by 1, 2, 4 and so on."""
    rounds_floats(op, b)
    before, length, after = static(around(op.input.shape, axis_of(op)))
    if op.code == "CumProd":
        _require_partial_products_fit(b, op.input, length)
    steps: dict[str, tuple[Callable[[Value, Value], Value], float]] = {
        "CumSum": (b.add, 0.0),
        "CumProd": (b.mul, 1.0),
        "LogCumSumExp": (partial(_log_add_exp, b), -math.inf),
    }
    combine, neutral = steps[op.code]
    backwards = op.attr("reverse")

    def shifted(rows: Value, by: int) -> Value:
        if by >= length:
            return b.expand(b.constant(neutral, rows.dtype), rows.shape)
        start, pads = (by, [0, 0, 0, 0, by, 0]) if backwards else (0, [0, by, 0, 0, 0, 0])
        return b.op("Pad", b.slice(rows, 1, start, start + length - by), pads=pads, value=neutral)

    rows = b.reshape(op.input, (before, length, after))
    for power in range(max(length - 1, 0).bit_length()):
        rows = combine(rows, shifted(rows, 1 << power))
    return b.reshape(shifted(rows, 1) if op.attr("exclusive") else rows, op.input.shape)


@rule(Trait.REDUCES, "ArgMax", "ArgMin", mends=Cause.FORM)
def other_keepdims(op: Op, b: Builder) -> Value | None:
    """Keep the axes or drop them, and reshape."""
    if not refuses_for(b, "keepdims"):
        return None
    return b.reshape(b.like(op, *op.inputs, keepdims=1 - op.attr("keepdims"))[0], op.output.shape)


@rule(Trait.REDUCES, mends=(Cause.FORM, Cause.LAYOUT), last_resort=True, within=2)
def reduce_rows(op: Op, b: Builder) -> Value | None:
    """Transpose the reduced axes to the end, where they merge into one."""
    if reduced_axes(op) == (op.input.rank - 1,):
        return None
    if not op.has(Trait.SELECTS):
        rounds_floats(op, b)
    return b.reshape(b.reduce(op.code, _last(b, op), [1], bool(op.attr("keepdims"))), op.output.shape)


@rule(
    "ReduceSum",
    "ReduceProd",
    "ReduceMax",
    "ReduceMin",
    mends=(Cause.FORM, Cause.LAYOUT),
    last_resort=True,
    within=2,
)
def reduce_in_parts(op: Op, b: Builder) -> Value | None:
    """Halve a reduced axis that is longer than the target allows."""
    axis = next((each.axis for each in b.refusals if each.axis in reduced_axes(op)), None)
    if axis is None or (length := static([op.input.shape[axis]])[0]) < 2:
        return None
    if not op.has(Trait.SELECTS):
        rounds_floats(op, b)
    halves = b.split(op.input, axis, [length // 2, length - length // 2])
    return b.op(_COMBINED_BY[op.code], *(_like(b, op, op.code, each) for each in halves))


def _log_add_exp(b: Builder, x: Value, y: Value) -> Value:
    if b.precision(x) is not x.dtype:  # the ends of the type are infinite there, and would stop nothing
        b.require_finite(x, y)
    peak = b.op("Clip", b.op("Max", x, y), min=x.dtype.bounds[0], max=x.dtype.bounds[1])
    return b.add(b.op("Log", b.add(*(b.op("Exp", b.sub(each, peak)) for each in (x, y)))), peak)
