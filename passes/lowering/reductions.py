"""Reductions, scans and pools, from others."""

from __future__ import annotations

import math

import numpy as np

from onnxlower.backend import Cause
from onnxlower.ir import Declined, Op, Value, axis_of, product, reduced_axes, static

from ..layout.placement import around
from ..rewriting import Builder, rule

MAX_TRIANGLE = 1024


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


def _rounds_floats(op: Op, b: Builder) -> None:
    if op.input.dtype.is_float:
        b.rounds()


@rule("ReduceMean", rounds=True)
def mean_as_global_pool(op: Op, b: Builder) -> Value | None:
    """Trailing axes are the plane of a pooling."""
    x, axes = op.input, reduced_axes(op)
    if not x.dtype.is_float or not axes or product(x.shape[axes[0] :]) != _count(op):
        return None
    planes = (
        x if axes == (2, 3) and x.rank == 4 else b.reshape(x, (1, product(x.shape[: axes[0]]), _count(op), 1))
    )
    return b.reshape(b.op("GlobalAveragePool", planes), op.output.shape)


@rule("ReduceMean")
def mean_as_sum(op: Op, b: Builder) -> Value:
    """The sum divided by the count. In half precision the division comes first, so that the sum fits."""
    _rounds_floats(op, b)
    x, count = op.input, _count(op)
    if x.dtype.is_float and (x.dtype.bits < 32 or count > x.dtype.bounds[1]):
        return _like(b, op, "ReduceSum", b.mul(x, 1 / count))
    if count > x.dtype.bounds[1]:
        raise Declined(f"its count does not fit {x.dtype}")
    if not x.dtype.is_float and not b.range(x).magnitude * count <= x.dtype.bounds[1]:
        raise Declined(f"its sum may wrap around in {x.dtype}", b.range_hint(x))
    return b.div(_like(b, op, "ReduceSum", x), count)


@rule("ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum")
def norm_as_sum(op: Op, b: Builder) -> Value:
    """A sum between two elementwise functions."""
    _rounds_floats(op, b)
    x = op.input
    terms = b.op("Abs", x) if op.code == "ReduceL1" else x if op.code == "ReduceLogSum" else b.mul(x, x)
    total = _like(b, op, "ReduceSum", terms)
    return (
        b.op({"ReduceL2": "Sqrt", "ReduceLogSum": "Log"}[op.code], total)
        if op.code in ("ReduceL2", "ReduceLogSum")
        else total
    )


@rule("ReduceLogSumExp", rounds=True)
def log_sum_exp_shifted(op: Op, b: Builder) -> Value:
    """max + log(sum(exp(x - max))), with a finite max."""
    x, (low, high) = op.input, op.input.dtype.bounds
    _count(op)
    peak = b.op("Clip", b.reduce("ReduceMax", x, reduced_axes(op)), min=low, max=high)
    total = _like(b, op, "ReduceSum", b.op("Exp", b.sub(x, peak)))
    return b.add(b.op("Log", total), b.reshape(peak, op.output.shape))


@rule("ReduceMin", "ArgMin")
def minimum_as_maximum(op: Op, b: Builder) -> Value | None:
    """The maximum of the negation."""
    x = op.input
    if not x.dtype.is_float:
        return None
    if op.code == "ArgMin":
        return b.op("ArgMax", b.op("Neg", x), **op.attrs)
    return b.op("Neg", _like(b, op, "ReduceMax", b.op("Neg", x)))


@rule("ReduceSum", rounds=True)
def sum_as_product_with_ones(op: Op, b: Builder) -> Value | None:
    """A matrix product with a column of ones."""
    if not op.input.dtype.is_float:
        return None
    return b.reshape(b.op("MatMul", _last(b, op), np.ones((_count(op), 1))), op.output.shape)


@rule("ReduceProd", "ReduceMax", "ReduceMin", "ReduceSum", last_resort=True)
def reduce_by_halves(op: Op, b: Builder) -> Value:
    """Combine one half with the other until one element is left."""
    code = {"ReduceProd": "Mul", "ReduceSum": "Add"}.get(op.code, op.code.removeprefix("Reduce"))
    if code in ("Mul", "Add"):
        _rounds_floats(op, b)
    rows, count = _last(b, op), _count(op)
    odd: list[Value] = []
    while count > 1:
        half = count // 2
        odd += [b.slice(rows, 1, count - 1, count)] * (count % 2)
        rows, count = b.op(code, b.slice(rows, 1, 0, half), b.slice(rows, 1, half, 2 * half)), half
    for each in odd:
        rows = b.op(code, rows, each)
    return b.reshape(rows, op.output.shape)


@rule("ArgMax", "ArgMin")
def position_by_comparing(op: Op, b: Builder) -> Value:
    """The extreme of the positions at which the extreme is reached."""
    x, axis, last = op.input, axis_of(op), op.attr("select_last_index")
    b.require_finite(x, infinite_ok=True)
    (length,) = static(x.shape[axis : axis + 1])
    if length > b.real.exact_bounds[1]:
        raise Declined(f"its positions do not fit {b.real}")
    hit = b.cast(b.op("Equal", x, b.reduce(f"Reduce{op.code[3:]}", x, [axis])), b.real)
    ranks = np.arange(length) if last else np.arange(length)[::-1]
    best = b.reduce(
        "ReduceMax",
        b.mul(hit, ranks.reshape(-1, *[1] * (x.rank - axis - 1))),
        [axis],
        bool(op.attr("keepdims")),
    )
    return b.carries(best if last else b.sub(length - 1, best), op.output)


@rule("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool", mends=(Cause.OP, Cause.DTYPE, Cause.OPSET))
def global_pool_as_reduction(op: Op, b: Builder) -> Value:
    """A reduction over the spatial axes."""
    x, axes = op.input, range(2, op.input.rank)
    if op.code == "GlobalMaxPool":
        return b.reduce("ReduceMax", x, axes)
    b.rounds()
    if op.code == "GlobalAveragePool":
        return b.reduce("ReduceMean", x, axes)
    return b.op(
        "Pow", b.reduce("ReduceSum", b.op("Pow", b.op("Abs", x), op.attr("p")), axes), 1 / op.attr("p")
    )


@rule("LpPool", rounds=True)
def lp_pool_as_average(op: Op, b: Builder) -> Value | None:
    """The p-th root of the window's size times its mean of |x|^p."""
    if op.attr("ceil_mode"):
        return None
    p, window = op.attr("p"), {name: item for name, item in op.attrs.items() if name != "p"}
    if set(window.get("dilations", ())) <= {1}:
        window.pop("dilations", None)
    mean = b.op("AveragePool", b.op("Pow", b.op("Abs", op.input), p), count_include_pad=1, **window)
    return b.op("Pow", b.mul(mean, math.prod(op.attr("kernel_shape"))), 1 / p)


@rule("CumSum")
def cumulative_sum_as_product(op: Op, b: Builder) -> Value | None:
    """A product with a triangle of ones. Zero times infinity would be NaN."""
    x, axis = op.input, axis_of(op)
    before, length, after = around(x.shape, axis)
    if not x.dtype.is_float or not isinstance(length, int) or not 0 < length <= MAX_TRIANGLE:
        return None
    b.require_finite(x)
    if not b.range(op.output).fits(x.dtype):
        b.rounds()
    triangle = np.triu(np.ones((length, length)), op.attr("exclusive"))
    rows = b.transpose(b.reshape(x, (before, length, after)), (0, 2, 1))
    sums = b.op("MatMul", rows, triangle.T if op.attr("reverse") else triangle)
    return b.reshape(b.transpose(sums, (0, 2, 1)), x.shape)


@rule("CumSum", "CumProd", mends=Cause, last_resort=True)
def scan_by_doubling(op: Op, b: Builder) -> Value:
    """Combine with itself shifted by 1, 2, 4 and so on."""
    _rounds_floats(op, b)
    before, length, after = static(around(op.input.shape, axis_of(op)))
    code, neutral = ("Add", 0) if op.code == "CumSum" else ("Mul", 1)

    def shifted(rows: Value, by: int) -> Value:
        if by >= length:
            return b.expand(b.constant(neutral, rows.dtype), rows.shape)
        start, pads = (by, [0, 0, 0, 0, by, 0]) if op.attr("reverse") else (0, [0, by, 0, 0, 0, 0])
        return b.op("Pad", b.slice(rows, 1, start, start + length - by), pads=pads, value=neutral)

    rows = b.reshape(op.input, (before, length, after))
    for power in range(max(length - 1, 0).bit_length()):
        rows = b.op(code, rows, shifted(rows, 1 << power))
    return b.reshape(shifted(rows, 1) if op.attr("exclusive") else rows, op.input.shape)
