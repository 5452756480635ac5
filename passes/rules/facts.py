"""What a rule knows of the values that it makes, beyond what intervals can show."""

from __future__ import annotations

import math
from typing import Any

from onnxlower.backend import Cause
from onnxlower.ir import INT32, INT64, DType, Operand, Range, Value, intervals, require

from ..engine import Builder

# For the rules that connect the core: an op is made from its kin only where the target lacks it.
UNSUPPORTED = (Cause.OP, Cause.DTYPE)
# For a rule that takes an op apart, unless reshaping it is enough.
BUT_LAYOUT = (Cause.OP, Cause.DTYPE, Cause.FORM, Cause.OPSET)


def counted(b: Builder, value: Value, low: float, high: float) -> Value:
    """The rule vouches that these are whole numbers from `low` to `high`. Declines if their type rounds those."""
    found, real = intervals.whole(low, high), b.precision(value)
    require(not real.is_float or found.fits(real), f"{real} does not hold every whole number in {found}")
    return b.vouch(value, found)


def counter(b: Builder, largest: int) -> DType:
    """A type that holds the whole numbers up to `largest`."""
    return (
        b.real
        if largest <= b.precision(b.real).exact_bounds[1]
        else INT32
        if largest <= INT32.bounds[1]
        else INT64
    )


def without_nan(b: Builder, x: Value, instead: float) -> Value:
    found = b.range(x)
    if not found.may_be_nan:
        return x
    hull = intervals.union([found._replace(may_be_nan=False), intervals.exactly(instead)])
    return b.vouch(b.op("Where", b.op("Equal", x, x), x, instead), hull)


def as_position(b: Builder, whole: Value, low: int, high: int) -> Value:
    """Whole floats as integers within bounds. Even a NaN gives one, since it is to be an index."""
    inside = without_nan(b, b.op("Clip", whole, min=low, max=high), low)
    return b.cast(b.vouch(inside, intervals.whole(low, high)), INT32)


def flag(b: Builder, code: str, x: Operand, y: Operand, dtype: DType) -> Value:
    """A comparison as 0 or 1."""
    return b.cast(b.op(code, x, y), dtype)


def choice(b: Builder, condition: Value, chosen: Any, other: Any, dtype: DType) -> Value:
    """A Where between two constants."""
    return b.op("Where", condition, b.constant(chosen, dtype), b.constant(other, dtype))


def refuses_for(b: Builder, *attributes: str) -> bool:
    """Whether the target may have refused the op for one of these. A handler need not say for which."""
    vague = [each for each in b.refusals if each.cause is Cause.FORM and not each.attribute and not each.role]
    return not b.refusals or bool(vague) or any(each.attribute in attributes for each in b.refusals)


def not_negative(b: Builder, value: Value) -> Value:
    """The rule vouches that no element is below 0."""
    return b.vouch(value, Range(0, math.inf))


def refuses_operand(b: Builder, role: str) -> bool:
    """Whether the target refused the op for what this operand is or comes from."""
    return any(each.cause is Cause.FORM and each.role == role for each in b.refusals)
