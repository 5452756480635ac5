"""Floor, Ceil, Round and Mod, from one another."""

from __future__ import annotations

import math

import numpy as np

from onnxlower.backend import Cause
from onnxlower.ir import DOUBLE, INT32, INT64, NO_SIGNED_ZEROS, Declined, Op, Range, Value, require

from ..engine import Builder, rule
from .facts import UNSUPPORTED, counted, flag
from .precision import require_full, smallest_normal
from .retyping import carrier_of, truncated


def _signed_like(b: Builder, whole: Value, finite: Value) -> Value:
    """`whole`, with each zero given the sign of the finite value that was rounded to it."""
    found = b.range(finite)
    if (found.low >= 0 and not found.may_be_negative_zero) or b.assumes(NO_SIGNED_ZEROS):
        return whole
    return b.sub(b.mul(finite, 0), b.sub(0, whole))


@rule("Ceil(x)")
def ceil_from_floor(x: Value, b: Builder) -> Value:
    """-floor(-x)."""
    return b.op("Neg", b.op("Floor", b.op("Neg", x)))


@rule("Floor(x)")
def floor_through_integers(x: Value, b: Builder) -> Value:
    """Truncate by a Cast, and step down where that went up. A float too large for the Cast is whole already."""
    integer = INT64 if x.dtype is DOUBLE else INT32
    require(not b.handler or b.handler.is_dtype_supported("Add", "A", integer), "the target has no integers")
    found, limit = b.range(x), x.dtype.exact_bounds[1]
    inside = (
        None
        if not found.may_be_nan and found.within(*integer.bounds)
        else b.op("Less", b.op("Abs", x), limit)
    )
    small = b.vouch(b.op("Where", inside, x, 0), Range(-limit, limit, may_be_nan=False)) if inside else x
    whole = b.op("Cast", b.op("Cast", small, to=integer), to=x.dtype)
    below = _signed_like(b, b.sub(whole, flag(b, "Greater", whole, small, x.dtype)), small)
    return b.op("Where", inside, below, x) if inside else below


@rule("Round(x)")
def round_from_floor(x: Value, b: Builder) -> Value:
    """Step up from the floor above its midpoint, and at the midpoint if the floor is odd."""
    # Beyond this every float is whole, and the midpoint could not be told from its neighbours.
    limit = x.dtype.exact_bounds[1] / 2 - 0.5
    near = b.op("Clip", x, min=-limit - 0.5, max=limit)
    below = b.op("Floor", near)
    half, midpoint = b.mul(below, 0.5), b.add(below, 0.5)
    odd = b.cast(b.op("Greater", half, b.op("Floor", half)), x.dtype)
    tie, up = (
        b.cast(b.op(code, x if code == "Equal" else near, midpoint), x.dtype) for code in ("Equal", "Greater")
    )
    return _signed_like(b, b.add(b.op("Floor", x), b.add(up, b.mul(tie, odd))), near)


@rule("Mod")
def integer_modulo_in_float(op: Op, b: Builder) -> Value:
    """a - b floor(a / b), where the values are small enough for the quotient to be exact."""
    dtype = op.input.dtype if op.input.dtype.is_float else b.real
    limit = b.precision(dtype).exact_bounds[1] // 2
    for each in op.operands:
        if not (b.range(each).fits(dtype) and b.range(each).magnitude <= limit):
            raise Declined(
                f"{each.name!r} is not proved to be a whole number up to {limit}", b.range_hint(each)
            )
    x, y = (carrier_of(b, each, dtype) for each in op.operands)
    quotient = b.div(x, y)
    whole = truncated(b, quotient) if op.attr("fmod") else b.op("Floor", quotient)
    rest = b.sub(x, b.mul(whole, y))
    return (
        _signed_like(b, rest, x if op.attr("fmod") else y)
        if op.input.dtype.is_float
        else b.carries(rest, op.output)
    )


@rule("Mod(x, y, fmod=0)")
def floored_modulo(x: Value, y: Value, b: Builder) -> Value | None:
    """On floats: the C remainder, plus the divisor where their signs differ."""
    if not x.dtype.is_float:
        return None
    rest = b.op("Mod", x, y, fmod=1)
    opposed = b.op("Less", b.mul(b.op("Sign", rest), b.op("Sign", y)), 0)
    signed = b.op("Where", b.op("Equal", rest, 0), b.mul(b.op("Sign", y), 0), rest)
    return b.op("Where", opposed, b.add(rest, y), signed)


@rule("Floor(x)", mends=UNSUPPORTED)
def floor_from_ceil(x: Value, b: Builder) -> Value:
    """-ceil(-x)."""
    return b.op("Neg", b.op("Ceil", b.op("Neg", x)))


@rule("Floor(x)", mends=UNSUPPORTED)
def floor_from_round(x: Value, b: Builder) -> Value:
    """Step down where rounding went up."""
    nearest = b.op("Round", x)
    return b.sub(nearest, flag(b, "Less", x, nearest, x.dtype))


@rule("Round(x)", mends=Cause.OP, last_resort=True)
def round_by_addition(x: Value, b: Builder) -> Value:
    """Beside 2^23, float32 has no room for a fraction. So adding that and taking it off again rounds."""
    # Runtimes keep float32 between ops in half precision, so there the sum would not round.
    require_full(b, x)
    limit = x.dtype.exact_bounds[1] / 2
    small = b.op("Clip", x, min=-limit, max=limit)
    shift = b.mul(b.op("Clip", b.mul(small, 4), min=-1, max=1), limit)  # the limit, with the sign of x
    whole = b.sub(b.add(small, shift), shift)
    if b.range(x).magnitude > limit:
        whole = b.op("Where", b.op("Less", b.op("Abs", x), limit), whole, x)
    return _signed_like(b, whole, small)


@rule("Mod(x, y, fmod=truncates)", mends=UNSUPPORTED)
def integer_modulo_by_division(x: Value, y: Value, truncates: int, b: Builder) -> Value | None:
    """x - y (x / y), plus y where the remainder has to have its sign."""
    if x.dtype.is_float:
        return None
    dtype = x.dtype
    x, y = (b.cast(each, INT32 if INT32.holds(dtype) else dtype) for each in (x, y))
    dividend, divisor = b.range(x), b.range(y)
    reach = max(min(divisor.magnitude - 1, dividend.magnitude), 0)
    rest = counted(b, b.sub(x, b.mul(b.div(x, y), y)), -reach * (dividend.low < 0), reach)
    if not truncates and min(dividend.low, divisor.low) < 0:
        opposed = flag(b, "Less", rest, 0, x.dtype)
        if divisor.low < 0:
            opposed = b.op("Where", b.op("Less", y, 0), flag(b, "Less", 0, rest, x.dtype), opposed)
        rest = counted(b, b.add(rest, b.mul(opposed, y)), min(divisor.low + 1, 0), max(divisor.high - 1, 0))
    return b.cast(rest, dtype)


@rule("Mod(x, y, fmod=1)", mends=UNSUPPORTED, last_resort=True)
def modulo_by_long_division(x: Value, y: Value, b: Builder) -> Value | None:
    """Take off each doubling of |y| that fits, the largest first. Every such difference is exact."""
    if not x.dtype.is_float:
        return None
    if x.dtype is DOUBLE and b.handler and DOUBLE not in b.target.native:
        raise Declined("it has to be narrowed first: float64 takes eight times the steps")
    dividend, divisor = b.range(x), b.range(size := b.op("Abs", y))
    least = max(_least_above_zero(y), divisor.low, smallest_normal(x.dtype) * x.dtype.epsilon)
    most = min(dividend.magnitude, x.dtype.bounds[1])
    doublings = [size]
    for _ in range(int(math.log2(most) - math.log2(least)) + 1 if most >= least and x is not y else 0):
        doublings.append(b.add(doublings[-1], doublings[-1]))
    rest = b.op("Abs", x)
    for each in reversed(doublings):
        less = b.sub(rest, each)
        rest = b.op("Where", b.op("Less", less, 0), rest, less)
    zero = b.mul(x, 0)  # it has the sign of x, or is NaN if x is not finite
    rest = b.op("Where", b.op("Less", x, 0), b.op("Neg", rest), b.op("Where", b.op("Less", 0, x), rest, x))
    if divisor.has_zero or divisor.may_be_nan:
        rest = b.op("Where", b.op("Less", 0, size), rest, math.nan)
    return b.add(rest, zero)


def _least_above_zero(divisor: Value) -> float:
    """Of a constant's magnitudes. A zero gives NaN, however many steps there are."""
    sizes = [np.abs(block[np.abs(block) > 0]) for block in divisor.tensor.blocks()] if divisor.tensor else []
    return min((float(each.min()) for each in sizes if each.size), default=0.0)
