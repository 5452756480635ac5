"""Max, Min, Relu, Abs, Clip and Sign, each from any of the others."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from onnxlower.backend import Cause
from onnxlower.ir import BOOL, DOUBLE, Op, Range, Value, parameter_operand, product, require

from ..engine import Builder, rule
from .facts import UNSUPPORTED
from .precision import is_half, largest, require_full, smallest_normal

OPPOSITE = {"Max": "Min", "Min": "Max"}


def in_reverse_order(b: Builder, x: Value) -> Value:
    """Maps the greatest value of the type to the least. Twice is the identity."""
    if x.dtype is BOOL:
        return b.op("Not", x)
    return b.op("Neg", x) if x.dtype.is_float else b.sub(sum(x.dtype.bounds), x)


@rule("Relu(x)")
def relu_as_maximum(x: Value, b: Builder) -> Value:
    """max(x, 0)."""
    return b.op("Max", x, 0)


@rule("Abs(x)")
def absolute_as_maximum(x: Value, b: Builder) -> Value:
    """max(x, -x)."""
    if x.dtype.bounds[0] == 0:
        return x
    larger = b.op("Max", x, b.op("Neg", x))
    return b.add(larger, 0) if x.dtype.is_float else larger  # which makes 0.0 of -0.0


@rule("Min", "Max")
def extremes_as_chain(op: Op, b: Builder) -> Value | None:
    """Two operands at a time."""
    return reduce(lambda x, y: b.op(op.code, x, y), op.operands) if len(op.operands) != 2 else None


@rule("Sign(x)")
def sign_as_comparisons(x: Value, b: Builder) -> Value:
    """(x > 0) - (x < 0). A NaN is passed on, as runtimes do."""
    sign = b.sub(*(b.cast(b.op(code, x, 0), x.dtype) for code in ("Greater", "Less")))
    return b.add(sign, b.mul(b.op("Clip", x, min=-1, max=1), 0)) if b.range(x).may_be_nan else sign


@rule("Relu(x)", mends=UNSUPPORTED, rounds=True, within=1)
def relu_from_absolute(x: Value, b: Builder) -> Value:
    """x / 2 + |x / 2|."""
    require(x.dtype.is_float, "halving an integer loses its last bit")
    b.require_finite(x)
    half = b.mul(x, 0.5)
    return b.add(half, b.op("Abs", half))


@rule("Abs(x)", mends=UNSUPPORTED)
def absolute_from_ramps(x: Value, b: Builder) -> Value:
    """relu(x) + relu(-x)."""
    require(x.dtype.is_float, "the least integer has no negation")
    return b.without_negative_zero(b.add(b.op("Relu", x), b.op("Relu", b.op("Neg", x))))


def _as_opposite(op: Op, b: Builder) -> Value:
    return in_reverse_order(b, b.op(OPPOSITE[op.code], *(in_reverse_order(b, each) for each in op.operands)))


@rule("Min", mends=Cause.OP)
def minimum_through_negation(op: Op, b: Builder) -> Value:
    """min(x, y) = -max(-x, -y)."""
    return _as_opposite(op, b)


@rule("Max", mends=Cause.OP)
def maximum_through_negation(op: Op, b: Builder) -> Value:
    """max(x, y) = -min(-x, -y)."""
    return _as_opposite(op, b)


@rule("Max(x, scalar(zero))", mends=UNSUPPORTED)
def maximum_as_relu(op: Op, x: Value, zero: Value, b: Builder) -> Value | None:
    """max(x, 0)."""
    return b.reshape(b.op("Relu", x), op.output.shape) if zero.scalar == 0 else None


@rule("(Max | Min)(x, scalar(bound))", mends=UNSUPPORTED)
def extreme_as_clip(op: Op, x: Value, bound: Value, b: Builder) -> Value:
    """A Clip whose other bound stops nothing."""
    low, high = (-math.inf, math.inf) if x.dtype.is_float else x.dtype.bounds
    low, high = (bound.scalar, high) if op.code == "Max" else (low, bound.scalar)
    require(x.dtype is not DOUBLE or b.opset >= 11, "the bounds of Clip are float32 in this opset")
    return b.reshape(b.op("Clip", x, min=low, max=high), op.output.shape)


@rule("(Max | Min)(x, y)", mends=UNSUPPORTED)
def extreme_as_choice(op: Op, x: Value, y: Value, b: Builder) -> Value:
    """Compare and pick. Against a constant, a NaN is passed on."""
    x, y = (y, x) if x.tensor else (x, y)
    return b.op("Where", b.op("Less", *((x, y) if op.code == "Max" else (y, x))), y, x)


@rule("(Max | Min)(x, y)", mends=Cause.OP, last_resort=True)
def extreme_as_reduction(op: Op, x: Value, y: Value, b: Builder) -> Value:
    """Stack the two, and reduce."""
    shape = op.output.shape
    pair = b.concat([b.reshape(b.expand(each, shape), (1, product(shape))) for each in (x, y)], 0)
    return b.reshape(b.reduce(f"Reduce{op.code}", pair, [0]), shape)


@rule("Clip(x)")
def clip_as_extremes(op: Op, x: Value, b: Builder) -> Value:
    """min(max(x, low), high). A bound that is left out is the end of the type, which stops an infinity."""
    result = x
    for code, name, end in zip(("Max", "Min"), ("min", "max"), x.dtype.bounds, strict=True):
        if given := parameter_operand(op, name):
            bound = b.reshape(given, ())
        else:
            with np.errstate(over="ignore"):
                bound = b.constant(op.attr(name, end), x.dtype)
        found, limit = b.range(result), b.range(bound)
        idle = found.low >= limit.high if code == "Max" else found.high <= limit.low
        result = result if idle and not limit.may_be_nan else b.op(code, result, bound)
    return result


def _magnified(b: Builder, x: Value, between: Callable[[Value], Value]) -> Value:
    """So much larger that even the least positive float passes 1.

    In half precision, an op that keeps the sign stands between the factors, or a compiler would merge them.
    """
    require(x.dtype.is_float, "an integer would wrap around")
    require(x.dtype is not DOUBLE or not is_half(b, x), "it would take too many factors")
    exponent = -math.log2(smallest_normal(x.dtype) * x.dtype.epsilon)
    count = math.ceil(exponent / math.floor(math.log2(largest(b, x))))
    factor = 2.0 ** math.ceil(exponent / count)
    for _ in range(count - 1):
        x = between(b.mul(x, factor)) if is_half(b, x) else b.mul(x, factor)
    return b.mul(x, factor)


@rule("Sign(x)", mends=UNSUPPORTED)
def sign_by_saturating(x: Value, b: Builder) -> Value:
    """Magnify, and clip to [-1, 1]."""
    large = x if b.range(x).integral else _magnified(b, x, partial(b.op, "Clip", min=-1, max=1))
    return b.without_negative_zero(b.op("Clip", large, min=max(-1, x.dtype.bounds[0]), max=1))


@rule("Sign(x)", mends=Cause.OP, last_resort=True)
def sign_from_ramps(x: Value, b: Builder) -> Value:
    """relu(1 - relu(x)) is 0 for a large x, and 1 for one that is not positive."""
    ramp = partial(b.op, "Relu")
    if is_half(b, x):
        sides = [_magnified(b, each, ramp) for each in (b.op("Neg", x), x)]
    else:
        sides = [b.op("Neg", large := _magnified(b, x, ramp)), large]
    return b.sub(*(ramp(b.sub(1, ramp(each))) for each in sides))


@rule("Sign(x)", mends=Cause.OP, last_resort=True)
def sign_as_quotient(x: Value, b: Builder) -> Value:
    """x / (|x| + tiny), twice. The second time, tiny is lost in the sum."""
    require_full(b, x)
    b.require_finite(x)
    for _ in range(2):
        quotient = b.div(x, b.add(b.op("Abs", x), smallest_normal(x.dtype)))
        x = b.vouch(quotient, Range(-1, 1, may_be_nan=False))
    return b.without_negative_zero(x)
