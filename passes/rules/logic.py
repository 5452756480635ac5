"""Booleans as arithmetic on 0 and 1."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from onnxlower.backend import Cause
from onnxlower.ir import (
    BOOL,
    FINITE,
    INT32,
    NO_SIGNED_ZEROS,
    PLAIN,
    Declined,
    DType,
    Op,
    Trait,
    Value,
    product,
)

from ..analysis.type_groups import why_fixed
from ..engine import Builder, rule
from .retyping import carrier_of, prove_retyping, retyped, selects
from .simplify.identities import uniform


def bit(b: Builder, truth: Value, dtype: DType | None = None) -> Value:
    return b.cast(truth, dtype or b.real)


@rule("Not(x)")
def not_as_subtraction(x: Value, b: Builder) -> Value:
    """not x = 1 - x."""
    return b.cast(b.sub(1, bit(b, x)), BOOL)


@rule("And(x, y)")
def and_as_product(x: Value, y: Value, b: Builder) -> Value:
    """x and y = x y."""
    return b.cast(b.mul(bit(b, x), bit(b, y)), BOOL)


@rule("Or(x, y)")
def or_as_maximum(x: Value, y: Value, b: Builder) -> Value:
    """x or y = max(x, y)."""
    return b.cast(b.op("Max", bit(b, x), bit(b, y)), BOOL)


@rule("Or")
def or_as_sum(op: Op, b: Builder) -> Value:
    """x or y = x + y - x y."""
    x, y = (bit(b, each) for each in op.operands)
    return b.carries(b.sub(b.add(x, y), b.mul(x, y)), op.output)


@rule("Xor(x, y)")
def xor_as_distance(x: Value, y: Value, b: Builder) -> Value:
    """x xor y = |x - y|."""
    return b.cast(b.op("Abs", b.sub(bit(b, x), bit(b, y))), BOOL)


@rule(Trait.COMPARES, "IsNaN", "IsInf", ignores="detect_positive detect_negative")
def decided_test(op: Op, b: Builder) -> Value | None:
    """A test whose answer the ranges give."""
    found = b.range(op.output)
    if found.low != found.high:
        return None
    if not op.has(Trait.COMPARES) and f"--assume {FINITE}" in found.grounds:
        b.note("nan-guard", f"{op.code} {op.label!r} was removed by --assume {FINITE}")
    return b.expand(b.constant(bool(found.low), BOOL), op.output.shape)


@rule("Where")
def decided_choice(op: Op, b: Builder) -> Value | None:
    """A condition that the ranges decide."""
    found = b.range(op.input)
    return b.expand(op.operands[1 if found.low else 2], op.output.shape) if found.low == found.high else None


@rule("IsNaN(x)")
def nan_is_unequal(x: Value, b: Builder) -> Value:
    """Only NaN differs from itself."""
    return b.op("Not", b.op("Equal", x, x))


@rule("IsInf")
def infinity_is_beyond_the_largest(op: Op, b: Builder) -> Value:
    """Only an infinity is beyond the largest finite value."""
    x, most = op.input, op.input.dtype.bounds[1]
    above, below = op.attr("detect_positive"), op.attr("detect_negative")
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
    b.require_finite(left, right)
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


@rule("Cast", mends=Cause.DTYPE)
def cast_of_mask(op: Op, b: Builder) -> Value | None:
    """A target without Casts of bool makes one by comparing, and reads one by selecting."""
    x, dtype = op.input, op.output.dtype
    if dtype is BOOL and x.dtype is not BOOL and b.fits(x, BOOL):
        return b.op("Greater", b.cast(x, b.real), 0)
    if x.dtype is BOOL and dtype in PLAIN and dtype is not BOOL:
        return b.cast(b.op("Where", x, b.constant(1, b.real), b.constant(0, b.real)), dtype)
    return None


@rule("Where(condition, chosen, other)")
def where_on_booleans(condition: Value, chosen: Value, other: Value, b: Builder) -> Value | None:
    """(c and a) or (not c and b)."""
    if chosen.dtype is not BOOL:
        return None
    return b.op("Or", b.op("And", condition, chosen), b.op("And", b.op("Not", condition), other))


def _gate(b: Builder, condition: Value, dtype: DType, when: bool) -> Value:
    """1 where the condition is `when`, else 0. A constant one is shared by all its readers."""
    if not when and condition.tensor is not None:
        return bit(b, b.op("Not", condition), dtype)
    return bit(b, condition, dtype) if when else b.sub(1, bit(b, condition, dtype))


@rule("Where")
def where_as_product(op: Op, b: Builder) -> Value | None:
    """Where(c, x, 0) = c x, for finite x. A negative x leaves -0.0 behind."""
    condition, *branches = op.operands
    dtype = op.output.dtype
    for when, (kept, zero) in ((True, branches), (False, branches[::-1])):
        if dtype.is_float and (number := uniform(zero)) == 0:
            b.require_finite(kept)
            signed = b.range(kept).low < 0 or b.range(kept).may_be_negative_zero or np.signbit(number)
            if signed and not b.assumes(NO_SIGNED_ZEROS):
                raise Declined("it could turn 0.0 into -0.0", f"try --assume {NO_SIGNED_ZEROS}")
            return b.expand(b.mul(kept, _gate(b, condition, dtype, when)), op.output.shape)
    return None


@rule("Where")
def where_on_integers(op: Op, b: Builder) -> Value | None:
    """c a + (1 - c) b, in a float that holds both."""
    condition, *branches = op.operands
    if not op.output.dtype.is_integer:
        return None
    b.require_fit(b.real, *branches)
    terms = [
        b.mul(carrier_of(b, v, b.real), _gate(b, condition, b.real, w))
        for v, w in zip(branches, (True, False), strict=True)
    ]
    return b.carries(b.add(*terms), op.output)


@rule("Where")
def where_as_extremes(op: Op, b: Builder) -> Value | None:
    """Min against a gate that is beyond every value passes a branch or hides it. Only NaN leaks."""
    condition, chosen, other = op.operands
    dtype = op.output.dtype
    if not dtype.is_float or dtype not in PLAIN:
        return None
    b.require_finite(chosen, other, infinite_ok=True)
    beyond = math.inf if any(b.range(each).may_be_infinite for each in (chosen, other)) else dtype.bounds[1]

    def gate(when: bool) -> Value:
        sign = b.sub(bit(b, condition, dtype), 0.5)
        return b.mul(sign if math.isinf(beyond) else b.mul(sign, 2), beyond if when else -beyond)

    for when, kept, fill in ((True, chosen, other), (False, other, chosen)):
        number = uniform(fill)
        if number is not None and (number <= b.range(kept).low if number else b.range(kept).low > 0):
            # A mask: only one op has to touch the large operand.
            return b.op("Min", kept, b.op("Max", gate(when), fill))
    return b.op("Max", b.op("Min", chosen, gate(True)), b.op("Min", other, gate(False)))


@rule("Where", last_resort=True)
def where_as_gather(op: Op, b: Builder) -> Value:
    """Pick from both branches side by side. It is slow, but right for NaN too."""
    shape = op.output.shape
    condition, chosen, other = (b.reshape(b.expand(each, shape), (1, product(shape))) for each in op.operands)
    index = b.cast(bit(b, condition), INT32)
    return b.reshape(b.op("GatherElements", b.concat([other, chosen], 0), index, axis=0), shape)


@rule()
def carry_in_float(op: Op, b: Builder) -> Sequence[Value | None] | None:
    """Booleans pass through layout ops, gathers and reductions as floats. Integers are compared as floats."""
    if (
        not selects(op)
        or op.has(Trait.READS_ONLY_SHAPE)
        or op.code in ("Identity", "Where")
        or op.input.dtype.is_float
    ):
        return None
    variable = op.kind.operand(0).variable
    if why_fixed(op, variable) or not (op.input.dtype is BOOL or op.has(Trait.COMPARES)):
        return None
    if op.has(Trait.REDUCES) and not all(isinstance(size, int) and size for size in op.input.shape):
        return [b.cast(b.op("Clip", b.like(op, bit(b, op.input), *op.inputs[1:])[0], min=0, max=1), BOOL)]
    prove_retyping(op, variable, b.real, b, rounds_back=True)
    return retyped(op, b, {variable: b.real})
