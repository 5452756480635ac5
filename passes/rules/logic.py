"""Logic and Where, from one another and as arithmetic on 0 and 1."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from onnxlower.backend import Cause
from onnxlower.ir import BOOL, INT32, NO_SIGNED_ZEROS, PLAIN, Declined, DType, Op, Trait, Value, product

from ..analysis.type_groups import why_fixed
from ..engine import Builder, rule
from .facts import UNSUPPORTED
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


@rule("Where")
def decided_choice(op: Op, b: Builder) -> Value | None:
    """A condition that the ranges decide."""
    found = b.range(op.input)
    return b.expand(op.operands[1 if found.low else 2], op.output.shape) if found.low == found.high else None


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


@rule("(And | Or)(x, y)", mends=Cause.OP)
def de_morgan(op: Op, x: Value, y: Value, b: Builder) -> Value:
    """x and y = not (not x or not y), and the other way round."""
    return b.op("Not", b.op("Or" if op.code == "And" else "And", b.op("Not", x), b.op("Not", y)))


@rule("Not(x)", mends=Cause.OP)
def not_as_xor(x: Value, b: Builder) -> Value:
    """x xor true."""
    return b.op("Xor", x, True)


@rule("Xor(x, y)", mends=Cause.OP)
def xor_as_logic(x: Value, y: Value, b: Builder) -> Value:
    """Either, but not both."""
    return b.op("And", b.op("Or", x, y), b.op("Not", b.op("And", x, y)))


@rule("Where(condition, chosen, other)", mends=UNSUPPORTED, last_resort=True)
def where_as_blend(condition: Value, chosen: Value, other: Value, b: Builder) -> Value | None:
    """c x + (1 - c) y, for finite branches. The one not taken is made -0.0, which changes no sum."""
    dtype = chosen.dtype
    if dtype not in PLAIN - {BOOL}:
        return None
    b.require_finite(chosen, other)
    signed = any(b.range(each).may_be_negative_zero for each in (chosen, other))
    terms = []
    for branch, when in ((chosen, True), (other, False)):
        gate = _gate(b, condition, dtype, when)
        terms.append(b.mul(branch, gate))
        if signed and not b.assumes(NO_SIGNED_ZEROS):
            sign = b.sub(b.add(gate, gate), 1)
            terms[-1] = b.mul(b.sub(terms[-1], b.mul(sign, 0)), sign)
    return b.add(*terms)
