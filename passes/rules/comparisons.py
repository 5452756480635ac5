"""Comparisons, from one another and from arithmetic."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce

from onnxlower.backend import Cause
from onnxlower.ir import BOOL, FINITE, PLAIN, Op, Trait, Value

from ..engine import Builder, rule
from .facts import UNSUPPORTED
from .logic import bit
from .retyping import carrier_of, prove_retyping

_MIRRORED = {
    "Less": "Greater",
    "Greater": "Less",
    "LessOrEqual": "GreaterOrEqual",
    "GreaterOrEqual": "LessOrEqual",
}


@rule(Trait.COMPARES, "IsNaN", "IsInf", ignores="detect_positive detect_negative")
def decided_test(op: Op, b: Builder) -> Value | None:
    """A test whose answer the ranges give."""
    found = b.range(op.output)
    if found.low != found.high:
        return None
    if not op.has(Trait.COMPARES) and f"--assume {FINITE}" in found.assumptions_used:
        b.note("nan-guard", f"{op.code} {op.label!r} was removed by --assume {FINITE}")
    return b.expand(b.constant(bool(found.low), BOOL), op.output.shape)


@rule("IsNaN(x)")
def nan_is_unequal(x: Value, b: Builder) -> Value:
    """Only NaN differs from itself."""
    return b.op("Not", b.op("Equal", x, x))


@rule("IsInf")
def infinity_is_beyond_the_largest(op: Op, b: Builder) -> Value:
    """Only an infinity is beyond the largest finite value."""
    x, most = op.input, op.input.dtype.bounds[1]
    above, below = op.attr("detect_positive"), op.attr("detect_negative")
    if b.precision(x) is not x.dtype and (above or below):
        # the largest finite value is itself infinite there
        return b.op("Equal", b.op("Abs", x) if above and below else x if above else b.op("Neg", x), math.inf)
    if above and below:
        return b.op("Greater", b.op("Abs", x), most)
    return b.op("Less", x, -most) if below else b.op("Greater", x, most if above else math.inf)


@rule("GreaterOrEqual", "LessOrEqual")
def weak_comparison(op: Op, b: Builder) -> Value:
    """a >= b is not a < b, unless one may be NaN."""
    strict = op.code.removesuffix("OrEqual")
    if any(b.range(each).may_be_nan for each in op.operands):
        return b.op("Or", b.op(strict, *op.operands), b.op("Equal", *op.operands))
    return b.op("Not", b.op(strict, *op.operands[::-1]))


@rule(Trait.COMPARES)
def comparison_as_arithmetic(op: Op, b: Builder) -> Value:
    """The sign of a - b decides. Integers differ by at least 1, so they need only a Clip."""
    whole = not op.input.dtype.is_float
    if whole:
        prove_retyping(op, op.kind.operand(0).variable, b.real, b, rounds_back=True)
    left, right = (carrier_of(b, each, b.real) if whole else each for each in op.operands)
    b.require_finite(
        left, right, infinite_ok=not all(b.range(each).may_be_infinite for each in (left, right))
    )
    flipped = op.code in ("Less", "GreaterOrEqual")
    gap = b.sub(right, left) if flipped else b.sub(left, right)
    gap = b.op("Abs", gap) if op.code == "Equal" else gap
    differs = b.op("Clip", gap if whole else b.op("Sign", gap), min=0, max=1)
    return b.carries(differs if op.code in ("Greater", "Less") else b.sub(1, differs), op.output)


@rule("Cast", mends=Cause.DTYPE)
def truth_as_comparison(op: Op, b: Builder) -> Value | None:
    """Anything but zero is true. As 0 or 1, the Cast is only a bridge."""
    x = op.input
    if op.output.dtype is not BOOL or x.dtype not in PLAIN or b.fits(x, BOOL):
        return None
    return b.cast(b.sub(1, bit(b, b.op("Equal", x, 0))), BOOL)


@rule(*_MIRRORED)
def mirrored_comparison(op: Op, b: Builder) -> Value:
    """a < b is b > a."""
    return b.op(_MIRRORED[op.code], *op.operands[::-1])


def _where_ordered(
    b: Builder, truth: Value, operands: Sequence[Value], test: Callable[[Value], Value]
) -> Value:
    unordered = [each for each in dict.fromkeys(operands) if b.range(each).may_be_nan]
    return reduce(lambda x, y: b.op("And", x, y), map(test, unordered), truth)


@rule("Less(x, y)", mends=UNSUPPORTED, last_resort=True)
def strict_comparison(x: Value, y: Value, b: Builder) -> Value:
    """x < y is not y <= x, unless one is NaN."""
    above = b.op("Not", b.op("LessOrEqual", y, x))
    return _where_ordered(b, above, (x, y), lambda each: b.op("LessOrEqual", each, each))


@rule("Less(x, y)", mends=UNSUPPORTED, last_resort=True)
def order_from_equality(x: Value, y: Value, b: Builder) -> Value:
    """x < y if x is not their maximum."""
    beaten = b.op("Not", b.op("Equal", b.op("Max", x, y), x))
    return _where_ordered(b, beaten, (x, y), lambda each: b.op("Equal", each, each))


@rule("Equal(x, y)", mends=UNSUPPORTED)
def equality_from_order(x: Value, y: Value, b: Builder) -> Value | None:
    """Neither is less. A NaN is neither below 1 nor above 0."""
    if x.dtype not in PLAIN - {BOOL}:
        return None
    tied = b.op("Not", b.op("Or", b.op("Less", x, y), b.op("Less", y, x)))
    return _where_ordered(b, tied, (x, y), lambda v: b.op("Or", b.op("Less", v, 1), b.op("Less", 0, v)))


@rule("Equal(x, y)", mends=UNSUPPORTED)
def equality_from_weak_order(x: Value, y: Value, b: Builder) -> Value | None:
    """Each is at most the other."""
    if x.dtype not in PLAIN - {BOOL}:
        return None
    return b.op("And", b.op("LessOrEqual", x, y), b.op("LessOrEqual", y, x))
