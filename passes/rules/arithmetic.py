"""Sums, products, quotients, powers, extremes and roundings, from one another."""

from __future__ import annotations

import math
from functools import reduce

import numpy as np

from onnxlower.backend import Cause
from onnxlower.ir import INT32, NO_SIGNED_ZEROS, Declined, Op, Value, parameter_operand, require

from ..engine import Builder, rule
from .precision import smallest_normal
from .retyping import carrier_of, truncated


@rule("(Add | Mul)(const(c), x)", mends=Cause.FORM)
def constant_last(op: Op, c: Value, x: Value, b: Builder) -> Value | None:
    """c x = x c."""
    return b.op(op.code, x, c) if op.input is c else None


@rule("Neg(x)")
def negation_as_product(x: Value, b: Builder) -> Value:
    """-1 x."""
    return b.mul(x, -1)


@rule("Sub(x, y)", mends=Cause.OP)
def subtraction_as_sum(x: Value, y: Value, b: Builder) -> Value:
    """x - y = x + (-y)."""
    return b.add(x, b.op("Neg", y))


@rule("Abs(x)")
def absolute_as_maximum(x: Value, b: Builder) -> Value:
    """max(x, -x)."""
    if x.dtype.bounds[0] == 0:
        return x
    larger = b.op("Max", x, b.op("Neg", x))
    return b.add(larger, 0) if x.dtype.is_float else larger  # which makes 0.0 of -0.0


@rule("Min", mends=Cause.OP)
def minimum_through_negation(op: Op, b: Builder) -> Value:
    """min(x, y) = -max(-x, -y)."""
    require(op.input.dtype.is_float, "the least integer has no negation")
    return b.op("Neg", b.op("Max", *(b.op("Neg", each) for each in op.operands)))


@rule("Clip(x)")
def clip_as_extremes(op: Op, x: Value, b: Builder) -> Value:
    """min(max(x, low), high). A bound that is left out is the end of the type, which stops an infinity."""
    result = x
    for code, name, end in zip(("Max", "Min"), ("min", "max"), x.dtype.bounds, strict=True):
        if given := parameter_operand(op, name):
            result = b.op(code, result, b.reshape(given, ()))
        elif (number := op.attr(name)) is not None:
            with np.errstate(over="ignore"):
                result = b.op(code, result, number)
        elif math.copysign(math.inf, end) in b.range(x)[:2]:
            result = b.op(code, result, end)
    return result


@rule("Min", "Max")
def extremes_as_chain(op: Op, b: Builder) -> Value | None:
    """Two operands at a time."""
    return reduce(lambda x, y: b.op(op.code, x, y), op.operands) if len(op.operands) != 2 else None


@rule("Sum", within=2)
def sum_as_chain(op: Op, b: Builder) -> Value:
    """Two operands at a time."""
    if len(op.operands) > 2:
        b.rounds()
    return reduce(b.add, op.operands)


@rule("Mean", rounds=True, within=4)
def mean_as_chain(op: Op, b: Builder) -> Value:
    """The sum over the count. In half precision the division comes first, so that the sum fits."""
    count = len(op.operands)
    if op.input.dtype.bits < 32:
        return reduce(b.add, (b.div(each, count) for each in op.operands))
    return b.div(reduce(b.add, op.operands), count)


@rule("Reciprocal(x)")
def reciprocal_as_division(x: Value, b: Builder) -> Value:
    """1 / x."""
    return b.div(1, x)


@rule("Div(x, y)", rounds=True, within=4, mends=Cause.OP)
def division_as_product(x: Value, y: Value, b: Builder) -> Value:
    """x / y = x (1 / y). A y so small that its reciprocal would overflow is scaled up first."""
    require(
        not (b.range(x).integral and b.range(y).integral),
        "a whole quotient could come out just below itself, and then be truncated",
    )
    tiny, found = smallest_normal(x.dtype), b.range(y)
    if found.integral or found.low >= tiny or found.high <= -tiny:
        return b.mul(x, b.op("Reciprocal", y))
    scale = b.op("Clip", b.op("Abs", b.mul(b.op("Reciprocal", y), tiny)), min=1, max=1 / x.dtype.epsilon)
    return b.mul(b.mul(x, b.op("Reciprocal", b.mul(y, scale))), scale)


@rule("Pow(x, scalar(exponent))", within=4)
def power_as_products(op: Op, x: Value, exponent: Value, b: Builder) -> Value | None:
    """A small whole exponent."""
    count = exponent.scalar
    if count not in (1, 2, 3, 4, -1, -2):
        return None
    if x.dtype.is_float and count not in (1, 2):
        b.rounds()
    power = reduce(b.mul, [x] * abs(int(count)))
    return b.expand(power if count > 0 else b.op("Reciprocal", power), op.output.shape)


@rule("Pow(x, 0.5)")
def power_as_root(x: Value, b: Builder) -> Value:
    """The square root, but for the two values at which it differs: -0.0 and minus infinity."""
    require(b.range(x).low > -math.inf, f"{x.name!r} may be minus infinity")
    return b.op("Sqrt", b.without_negative_zero(x))


@rule("Pow(x, exponent)", mends=Cause.DTYPE, within=1)
def exponent_as_float(x: Value, exponent: Value, b: Builder) -> Value | None:
    """Runtimes take the power in floating point, whatever the exponent's type."""
    if exponent.dtype is x.dtype or not x.dtype.is_float:
        return None
    converted = b.cast(exponent, x.dtype)
    same_number = exponent.scalar is not None and converted.scalar == exponent.scalar
    if not same_number and not b.fits(exponent, x.dtype):
        base = b.range(x)
        if base.low < 0 or base.may_be_negative_zero:
            raise Declined(
                f"{x.dtype} could round {exponent.name!r} from odd to even", b.range_hint(exponent)
            )
        b.rounds()
    return b.op("Pow", x, converted)


@rule("Sign(x)")
def sign_as_comparisons(x: Value, b: Builder) -> Value:
    """(x > 0) - (x < 0). A NaN is passed on, as runtimes do."""
    sign = b.sub(*(b.cast(b.op(code, x, 0), x.dtype) for code in ("Greater", "Less")))
    return b.add(sign, b.mul(b.op("Clip", x, min=-1, max=1), 0)) if b.range(x).may_be_nan else sign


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
    """Truncate by a Cast, and step down where that went up."""
    require(not b.handler or b.handler.is_dtype_supported("Add", "A", INT32), "the target has no integers")
    if b.range(x).may_be_nan or not b.range(x).within(*INT32.bounds):
        raise Declined(f"{x.name!r} may not fit int32", b.range_hint(x))
    whole = b.op("Cast", b.op("Cast", x, to=INT32), to=x.dtype)
    return _signed_like(b, b.sub(whole, b.cast(b.op("Greater", whole, x), x.dtype)), x)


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
    limit = dtype.exact_bounds[1] // 2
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
