"""Moves that compute: elementwise ops, Casts, masks and reductions."""

from __future__ import annotations

import math

import numpy as np

from ...ir import BOOL, FLOAT, INT32, INT64, Declined, Value
from .draft import EVERYTHING, FLOATS, INTEGERS, NUMBERS, Draft, move

_CURVES = """Relu Sigmoid Tanh Erf Exp Sin Cos Atan Softplus Softsign Elu Selu Celu HardSigmoid HardSwish LeakyRelu
    Mish Gelu ThresholdedRelu Shrink Floor Ceil Round Asinh Sinh Cosh Tan Reciprocal""".split()
_COMPARISONS = ("Greater", "Less", "Equal", "GreaterOrEqual", "LessOrEqual")


@move(5)
def curve(g: Draft) -> Value:
    return g.b.op(g.one_of(*_CURVES), g.pick(FLOATS))


@move()
def curve_with_domain(g: Draft) -> Value:
    x, code = g.pick(FLOATS), g.one_of("Sqrt", "Log", "Acosh", "Asin", "Acos", "Atanh")
    if code in ("Asin", "Acos", "Atanh"):
        return g.b.op(code, g.b.op("Clip", x, min=-0.9, max=0.9))
    return g.b.op(code, g.b.add(g.b.op("Abs", x), 1.5) if g.chance(0.8) else x)


@move(2)
def repeated_unary(g: Draft) -> Value:
    x, code = g.pick(NUMBERS), g.one_of("Neg", "Abs", "Sign", "Relu", "Identity", "Dropout")
    for _ in range(g.between(1, 2)):
        x = g.b.op(code, x)
    return x


@move(7)
def binary(g: Draft) -> Value:
    x, code = g.pick(NUMBERS), g.one_of("Add", "Sub", "Mul", "Add", "Sub", "Mul", "Min", "Max", "Sum", "Mean")
    operands = [x, g.partner(x)][:: g.one_of(1, -1)]
    return g.b.op(code, *operands, *([x] if code in ("Min", "Max", "Sum", "Mean") and g.chance(0.3) else []))


@move(3)
def division(g: Draft) -> Value:
    x, code = g.pick(NUMBERS), g.one_of("Div", "Div", "Mod")
    divisor = (
        g.partner(x)
        if x.dtype.is_float and g.chance(0.5)
        else g.b.constant(g.one_of(2, 3, 7, 1, -3), x.dtype)
    )
    return g.b.op(code, x, divisor, **({"fmod": x.dtype.is_float or g.chance(0.5)} if code == "Mod" else {}))


@move()
def power_or_slope(g: Draft) -> Value:
    x = g.pick(FLOATS)
    if g.chance(0.4):
        return g.b.op("PRelu", x, g.constant(x.dtype, [g.one_of(dim, 1) for dim in x.shape]))
    return g.b.op(
        "Pow", x, g.b.constant(g.one_of(2, 1, 3, 0.5, -1), x.dtype) if g.chance(0.8) else np.int64(2)
    )


@move()
def clip(g: Draft) -> Value:
    x = g.pick(NUMBERS if g.b.opset >= 12 else FLOATS)
    for _ in range(g.between(1, 2)):
        x = g.b.op("Clip", x, min=g.one_of(0, None, -1, 3), max=g.one_of(6, None, 1, 2))
    return x


@move(4)
def casts(g: Draft) -> Value:
    x = g.pick()
    for _ in range(g.between(1, 3)):
        x = g.cast(x, g.one_of(*EVERYTHING))
        x = g.b.op(g.one_of("Transpose", "Flatten"), x) if x.rank > 1 and g.chance(0.2) else x
    return g.b.op("CastLike", x, g.constant(FLOAT, ())) if g.chance(0.1) else x


@move(3)
def integer_region(g: Draft) -> Value:
    x = g.cast(g.pick((*INTEGERS, BOOL)), g.one_of(INT64, INT32))
    for _ in range(g.between(1, 3)):
        code = g.one_of("Add", "Mul", "Sub", "Neg", "Abs", "Div", "Max")
        x = g.b.op(
            code,
            x,
            *([] if code in ("Neg", "Abs") else [g.one_of(3, 2, -2)] if code == "Div" else [g.partner(x)]),
        )
    x = g.cast(x, FLOAT)
    return g.b.op("Reciprocal", x) if g.chance(0.2) else x


def _mask(g: Draft, like: Value) -> Value:
    if g.chance(0.4) or like.dtype is BOOL:
        return g.partner(like, BOOL)
    if like.dtype.is_float and g.chance(0.2):
        return g.b.op(g.one_of("IsNaN", "IsInf"), like)
    return g.b.op(g.one_of(*_COMPARISONS), like, g.partner(like))


@move(4)
def logic(g: Draft) -> Value:
    mask = _mask(g, x := g.pick())
    for _ in range(g.between(0, 2)):
        code = g.one_of("Not", "And", "Or", "Xor")
        mask = g.b.op(code, mask, *([_mask(g, mask)] if code != "Not" else []))
    return g.cast(mask, x.dtype) if g.chance(0.5) else mask


@move(5)
def where(g: Draft) -> Value:
    x = g.pick(NUMBERS)
    mask = _mask(g, x)
    fills = (0, -math.inf, x.dtype.bounds[0], -0.0, -1e4) if x.dtype.is_float else (0, 7)
    other = g.b.constant(g.one_of(*fills), x.dtype) if g.chance(0.6) else g.partner(x)
    chosen = g.b.op("Where", g.b.op("Not", mask) if g.chance(0.2) else mask, *[x, other][:: g.one_of(1, -1)])
    return (
        g.b.op("Softmax", chosen, axis=chosen.rank - 1)
        if x.dtype.is_float and chosen.rank and g.chance(0.3)
        else chosen
    )


@move(4)
def reduction(g: Draft) -> Value:
    code = "Reduce" + g.one_of(
        "Sum", "Mean", "Max", "Min", "Sum", "Mean", "Prod", "L1", "L2", "SumSquare", "LogSumExp"
    )
    x = g.pick(NUMBERS if code in ("ReduceSum", "ReduceMax", "ReduceMin") else FLOATS, range(1, 7))
    if 0 in x.shape:
        raise Declined("runtimes disagree on reducing nothing")
    axes = [axis - x.rank * (g.b.opset >= 11 and g.chance(0.3)) for axis in g.some(range(x.rank))]
    return g.b.op(code, x, axes=axes if g.chance(0.9) else None, keepdims=g.between(0, 1))
