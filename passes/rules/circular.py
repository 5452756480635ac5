"""The circular functions and their inverses."""

from __future__ import annotations

import math

from onnxlower.backend import Cause
from onnxlower.ir import Op, Value

from ..engine import Builder, rule
from .facts import UNSUPPORTED
from .powers import odd_polynomial, series
from .precision import is_half, note_narrowing, require_full

_PI_IN_PARTS = (3.140625, 0.0009675025939941406, 1.509957990978376e-07)
_STEEP = 1e7  # beyond it, atan hardly changes
# atan(x) = x P(x^2) to within 2e-7 on [-1, 1].
_ATAN_COEFFICIENTS = (
    0.999999415, -0.333302194, 0.19951074, -0.139330271, 0.0970878901, -0.0568726209, 0.0225606759, -0.00425559349,
)  # fmt: skip


@rule("Atan(x)", rounds=True, within=8, last_resort=True)
def arctangent_as_polynomial(op: Op, x: Value, b: Builder) -> Value:
    """A fit that is as good as float32, after halving the angle has brought x into [-1, 1]."""
    note_narrowing(op, b)
    if is_half(b, x):  # x^2 would overflow, so the triangle is shrunk until no side is above 1
        rise, run = b.op("Clip", x, min=-1, max=1), b.op("Reciprocal", b.op("Max", b.op("Abs", x), 1))
        half = b.div(rise, b.add(b.op("Sqrt", b.add(b.mul(rise, rise), b.mul(run, run))), run))
    else:
        x = b.op("Clip", x, min=-_STEEP, max=_STEEP)
        half = b.div(x, b.add(b.op("Sqrt", b.add(b.mul(x, x), 1)), 1))
    return odd_polynomial(b, half, [2 * each for each in _ATAN_COEFFICIENTS])


@rule("Asin(x)", rounds=True, within=4)
def arcsine_as_arctangent(x: Value, b: Builder) -> Value:
    """2 atan(x / (1 + sqrt(1 - x^2)))."""
    cosine = b.op("Sqrt", b.mul(b.sub(1, x), b.add(x, 1)))
    return b.mul(b.op("Atan", b.div(x, b.add(cosine, 1))), 2)


@rule("Acos(x)", rounds=True, within=4)
def arccosine_as_arctangent(x: Value, b: Builder) -> Value:
    """2 atan(sqrt((1 - x) / (1 + x)))."""
    return b.mul(b.op("Atan", b.op("Sqrt", b.div(b.sub(1, x), b.add(x, 1)))), 2)


@rule("Tan(x)", rounds=True, within=4)
def tangent_as_quotient(x: Value, b: Builder) -> Value:
    """sin x / cos x."""
    return b.div(b.op("Sin", x), b.op("Cos", x))


@rule("Cos(x)", mends=UNSUPPORTED, rounds=True, within=4)
def cosine_from_sine(x: Value, b: Builder) -> Value:
    """1 - 2 sin(x / 2)^2. Halving is exact, where adding a quarter turn would round a large angle."""
    sine = b.op("Sin", b.mul(x, 0.5))
    return b.sub(1, b.mul(b.mul(sine, sine), 2))


def _sine_series(b: Builder, x: Value, reach: float) -> Value:
    return odd_polynomial(b, x, series(lambda n: (-1) ** n / math.factorial(2 * n + 1), reach**2, x.dtype))


@rule("Sin(x)", mends=UNSUPPORTED, rounds=True, within=4)
def sine_from_cosine(x: Value, b: Builder) -> Value:
    """sin x sin s = cos(x - s) - cos x cos s. A step s of 1 toward zero is exact. Up to 1, the series is used."""
    step = b.op("Clip", x, min=-1, max=1)
    gap = b.sub(b.op("Cos", b.sub(x, step)), b.mul(b.op("Cos", x), math.cos(1)))
    far = b.op("Clip", b.mul(b.mul(gap, step), 1 / math.sin(1)), min=-1, max=1)
    return b.op("Where", b.op("Less", b.op("Abs", x), 1), _sine_series(b, step, 1), far)


@rule("Sin(x)", mends=Cause.OP, rounds=True, within=4, last_resort=True)
def sine_as_series(x: Value, b: Builder) -> Value:
    """Take off whole half turns, with pi in short parts whose multiples are exact, and sum the series."""
    require_full(b, x)
    turns = b.op("Floor", b.add(b.mul(x, 1 / math.pi), 0.5))
    for part in _PI_IN_PARTS:
        x = b.sub(x, b.mul(turns, part))
    half = b.mul(turns, 0.5)
    sign = b.sub(1, b.mul(b.sub(half, b.op("Floor", half)), 4))
    return b.mul(_sine_series(b, b.op("Clip", x, min=-2, max=2), 2), sign)
