"""Div, Reciprocal, Pow, Sqrt, Exp and Log, from one another, or else from sums and products alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from onnxlower.backend import Cause
from onnxlower.ir import (
    DOUBLE,
    FLOAT,
    INT32,
    NO_SIGNED_ZEROS,
    Declined,
    DType,
    Op,
    Trait,
    Value,
    is_quantizer,
    require,
)

from ..engine import Builder, rule
from .facts import UNSUPPORTED, choice
from .precision import require_full, smallest_normal

_MAX_SQUARED_EXPONENT = 16


def polynomial(b: Builder, x: Value, coefficients: Sequence[Any]) -> Value:
    """By Horner's scheme, with the constant term first."""
    total = b.mul(x, coefficients[-1])
    for coefficient in coefficients[-2:0:-1]:
        total = b.mul(b.add(total, coefficient), x)
    return b.add(total, coefficients[0])


def odd_polynomial(b: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    """x P(x^2)."""
    return b.mul(polynomial(b, b.mul(x, x), coefficients), x)


def series(term: Callable[[int], float], reach: float, dtype: DType) -> list[float]:
    """The coefficients of a power series that matter in this type, for arguments up to `reach`."""
    count = next(n for n in range(2, 64) if abs(term(n)) * reach**n < dtype.epsilon / 8)
    return [term(n) for n in range(count)]


@rule("Reciprocal(x)")
def reciprocal_as_division(x: Value, b: Builder) -> Value:
    """1 / x."""
    return b.div(1, x)


def _wider(b: Builder, x: Value) -> DType | None:
    """A type with twice the digits, if the target really computes in one."""
    wide = FLOAT if x.dtype.bits < 32 else DOUBLE
    usable = x.dtype is not DOUBLE and b.precision(wide) is wide
    return wide if usable and (b.handler is None or b.handler.is_dtype_supported("Mul", "A", wide)) else None


@rule("Div", "Reciprocal", "Sqrt", "Pow", "ReduceSum", mends=Cause.OP, last_resort=True, within=1)
def decisive_in_wider_type(op: Op, b: Builder) -> Value | None:
    """Before a decision, an approximation with twice the digits rounds back to the exact result."""
    if not b.decides:
        return None
    wide = _wider(b, op.output)
    require(wide is not None, "the target has no wider type")
    assert wide is not None
    if not op.has(Trait.CORRECTLY_ROUNDED):
        b.rounds()
    operands = (b.cast(each, wide) if each and each.dtype.is_float else each for each in op.inputs)
    return b.cast(b.like(op, *operands)[0], op.output.dtype)


@rule("Div(x, y)", rounds=True, within=4, mends=Cause.OP)
def division_as_product(x: Value, y: Value, b: Builder) -> Value:
    """x / y = x (1 / y). A y so small that its reciprocal would overflow is scaled up first."""
    # A quantizer's step is worth a wider type, where the target has one.
    if b.subject and is_quantizer(b.subject) and (wide := _wider(b, x)):
        return b.cast(b.mul(b.cast(x, wide), b.op("Reciprocal", b.cast(y, wide))), x.dtype)
    return _near_quotient(b, x, y)


def _near_quotient(b: Builder, x: Value, y: Value) -> Value:
    require(x.dtype.is_float, "an integer has no reciprocal")
    real, found = b.precision(x), b.range(y)
    tiny = smallest_normal(real)
    if found.integral or found.low >= tiny or found.high <= -tiny:
        return b.mul(x, b.op("Reciprocal", y))
    scale = b.op("Clip", b.op("Abs", b.mul(b.op("Reciprocal", y), tiny)), min=1, max=1 / real.epsilon)
    return b.mul(b.mul(x, b.op("Reciprocal", b.mul(y, scale))), scale)


@rule("Div(x, scalar(y))", mends=Cause.OP)
def division_by_power_of_two(op: Op, x: Value, y: Value, b: Builder) -> Value | None:
    """Its reciprocal is exact."""
    if not x.dtype.is_float or abs(math.frexp(y.scalar)[0]) != 0.5:
        return None
    tiny = smallest_normal(b.precision(x))
    require(tiny <= abs(y.scalar) <= 1 / tiny, "its reciprocal is out of range")
    return b.reshape(b.mul(x, 1 / y.scalar), op.output.shape)


@rule("Pow(x, 0.5)")
def power_as_root(x: Value, b: Builder) -> Value:
    """The square root, but for the two values at which it differs: -0.0 and minus infinity."""
    require(b.range(x).low > -math.inf, f"{x.name!r} may be minus infinity")
    return b.op("Sqrt", b.without_negative_zero(x))


@rule("Pow(x, exponent)", mends=UNSUPPORTED, within=48)
def exponent_as_float(x: Value, exponent: Value, b: Builder) -> Value | None:
    """Runtimes take the power in floating point, whatever the exponent's type.

    A rounded exponent moves the result by half its logarithm, in ULPs. So the base is widened where it can be.
    """
    if exponent.dtype is x.dtype or not x.dtype.is_float:
        return None
    converted = b.cast(exponent, x.dtype)
    same_number = exponent.scalar is not None and converted.scalar == exponent.scalar
    if not same_number and not b.fits(exponent, x.dtype):
        if exponent.dtype.is_float and exponent.dtype.holds(x.dtype):
            if b.accepts(wide := b.op("Pow", b.cast(x, exponent.dtype), exponent)):
                b.rounds()
                return b.cast(wide, x.dtype)
        base = b.range(x)
        if base.low < 0 or base.may_be_negative_zero:
            raise Declined(
                f"{x.dtype} could round {exponent.name!r} from odd to even", b.range_hint(exponent)
            )
        b.rounds()
    return b.op("Pow", x, converted)


@rule("Exp(x)", rounds=True, within=2)
def exp_as_power(x: Value, b: Builder) -> Value:
    """e^x."""
    return b.op("Pow", b.constant(math.e, x.dtype), x)


def _halves(b: Builder, x: Value) -> tuple[Value, Value]:
    """Veltkamp's split, into two numbers whose products with such others are exact."""
    spread = b.mul(x, 2 ** math.ceil((1 - math.log2(x.dtype.epsilon)) / 2) + 1)
    high = b.sub(spread, b.sub(spread, x))
    return high, b.sub(x, high)


@rule("Div(x, y)", within=1, mends=Cause.OP, last_resort=True)
def whole_division_as_product(x: Value, y: Value, b: Builder) -> Value | None:
    """x (1 / y), corrected by its exact remainder. So a quotient that the type holds comes out exactly."""
    if not x.dtype.is_float or not b.decides:
        return None
    require_full(b, x)
    b.narrows()
    near = _near_quotient(b, x, y)
    (high, low), (first, second) = _halves(b, near), _halves(b, y)
    terms = b.mul(high, first), b.mul(high, second), b.mul(low, first), b.mul(low, second)
    step = b.mul(reduce(b.sub, terms, x), b.op("Reciprocal", y))
    return b.op("Where", b.op("Less", b.op("Abs", step), b.op("Abs", near)), b.add(near, step), near)


@rule("Reciprocal(x)", mends=UNSUPPORTED, rounds=True, within=1)
def reciprocal_as_power(x: Value, b: Builder) -> Value:
    """x^-1."""
    return b.op("Pow", x, -1)


@rule("Sqrt(x)", rounds=True, within=1)
def root_as_power(x: Value, b: Builder) -> Value:
    """x^0.5, which is infinite at minus infinity where the root is NaN."""
    root = b.op("Pow", x, 0.5)
    return b.add(root, b.mul(b.op("Min", x, 0), 0)) if b.range(x).low == -math.inf else root


@rule("Sqrt(x)", mends=UNSUPPORTED, rounds=True, within=32, last_resort=True)
def root_from_logarithm(x: Value, b: Builder) -> Value:
    """exp(log(x) / 2)."""
    require_full(b, x)
    return b.op("Exp", b.mul(b.op("Log", x), 0.5))


def _by_squaring(b: Builder, x: Value, count: int) -> Value:
    if count == 1:
        return x
    half = _by_squaring(b, x, count // 2)
    square = b.mul(half, half)
    return b.mul(square, x) if count % 2 else square


@rule("Pow(x, scalar(exponent))", within=4)
def power_as_products(op: Op, x: Value, exponent: Value, b: Builder) -> Value | None:
    """A small whole exponent, by squaring."""
    count = exponent.scalar
    if count not in range(-_MAX_SQUARED_EXPONENT * x.dtype.is_float, _MAX_SQUARED_EXPONENT + 1):
        return None
    if x.dtype.is_float and count not in (0, 1, 2):
        b.rounds()
    base = b.op("Reciprocal", x) if count < 0 else x
    return b.expand(
        _by_squaring(b, base, abs(int(count))) if count else b.constant(1, x.dtype), op.output.shape
    )


@rule("Pow(x, exponent)", mends=UNSUPPORTED)
def integer_power_by_squaring(op: Op, x: Value, exponent: Value, b: Builder) -> Value | None:
    """One factor for each bit of the exponent."""
    found = b.range(exponent)
    if x.dtype.is_float or (exponent.scalar is not None and exponent.scalar <= _MAX_SQUARED_EXPONENT):
        return None
    if not (found.fits(INT32) and found.low >= 0):
        raise Declined(f"{exponent.name!r} is not proved to be a natural number", b.range_hint(exponent))
    rest, result = b.cast(exponent, INT32), b.constant(1, x.dtype)
    for _ in range(int(found.high).bit_length()):
        half = b.div(rest, 2)
        result = b.mul(result, b.op("Where", b.op("Equal", rest, b.add(half, half)), 1, x))
        rest, x = half, b.mul(x, x)
    return b.expand(result, op.output.shape)


def _has_sign_bit(b: Builder, x: Value) -> Value:
    signed = b.range(x).may_be_negative_zero and not b.assumes(NO_SIGNED_ZEROS)
    return b.op("Less", b.add(x, b.op("Reciprocal", x)) if signed else x, 0)


# The error of the logarithm is magnified by its size, which is up to 88 in float32.
@rule("Pow(x, y)", mends=UNSUPPORTED, rounds=True, within=128, last_resort=True)
def power_from_logarithm(x: Value, y: Value, b: Builder) -> Value | None:
    """exp(y log |x|), with the sign and the special cases that C gives it."""
    if not x.dtype.is_float or y.dtype is not x.dtype:
        return None
    require_full(b, x)
    b.require_undecided()
    base, exponent = b.range(x), b.range(y)
    # With a fraction in the exponent, the logarithm itself makes NaN of a negative base.
    fractional = isinstance(y.scalar, float) and y.scalar % 1 > 0 and base.low > -math.inf
    signed = (base.low < 0 or base.may_be_negative_zero) and not fractional
    size = b.op("Abs", x) if signed else x
    logarithm = b.mul(y, b.op("Log", size))
    if exponent.has_zero:
        logarithm = b.op("Where", b.op("Equal", y, 0), 0, logarithm)
    if not exponent.finite:
        logarithm = b.op("Where", b.op("Equal", size, 1), 0, logarithm)
    power = b.op("Exp", logarithm)
    if not signed:
        return power
    half = b.mul(y, 0.5)
    odd = b.op("Equal", b.sub(half, b.op("Floor", half)), 0.5)
    if b.range(odd).high:
        power = b.op("Where", b.op("And", odd, _has_sign_bit(b, x)), b.op("Neg", power), power)
    if (exponent.integral and not exponent.may_be_nan) or base.low >= 0:
        return power
    negative = b.op("And", b.op("Less", x, 0), b.op("Less", -math.inf, x))
    whole = b.op("Equal", b.op("Floor", y), y)
    return b.op("Where", negative, b.op("Where", whole, power, math.nan), power)


def _rungs(b: Builder, x: Value) -> list[int]:
    """Powers of two, from half of the type's greatest exponent down. Their sum passes its least exponent too."""
    require_full(b, x)
    top = round(math.log2(x.dtype.bounds[1])) // 2
    return [top, *(top >> step for step in range(top.bit_length()))]


@rule("Exp(x)", mends=Cause.OP, rounds=True, within=8, last_resort=True)
def exp_as_series(x: Value, b: Builder) -> Value:
    """Take 64, 32, 16 and so on off |x| as constant factors, and sum the series for what is left."""
    rungs = _rungs(b, x)[1:]
    negative, rest = b.op("Less", x, 0), b.op("Min", b.op("Abs", x), sum(rungs))
    factors = []
    for rung in rungs:
        below = b.op("Less", rest, rung)
        factors.append(b.op("Where", below, 1, choice(b, negative, math.exp(-rung), math.exp(rung), x.dtype)))
        rest = b.op("Where", below, rest, b.sub(rest, rung))
    terms = series(lambda n: 1 / math.factorial(n), 1, x.dtype)
    return reduce(
        b.mul, factors[::-1], polynomial(b, b.op("Where", negative, b.op("Neg", rest), rest), terms)
    )


def normalised(b: Builder, size: Value) -> tuple[Value, list[Value], Value]:
    """For a positive finite number: its mantissa in [1/2, 2), the factors that gave that, and their exponent."""
    factors, exponent = [], b.constant(0, size.dtype)
    for rung in _rungs(b, size):
        small, moderate = b.op("Less", size, 2.0**-rung), b.op("Less", size, 2.0**rung)
        factors.append(b.op("Where", small, 2.0**rung, choice(b, moderate, 1, 2.0**-rung, size.dtype)))
        exponent = b.add(exponent, b.op("Where", small, -rung, choice(b, moderate, 0, rung, size.dtype)))
        size = b.mul(size, factors[-1])
    return size, factors, exponent


@rule("Log(x)", mends=Cause.OP, rounds=True, within=4, last_resort=True)
def log_as_series(x: Value, b: Builder) -> Value:
    """The exponent by comparisons, and 2 atanh((m - 1) / (m + 1)) for the mantissa."""
    mantissa, _, exponent = normalised(b, x)
    ratio = b.div(b.sub(mantissa, 1), b.add(mantissa, 1))
    near = odd_polynomial(b, ratio, series(lambda n: 2 / (2 * n + 1), 1 / 9, x.dtype))
    found = b.op("Where", b.op("Less", x, math.inf), b.add(near, b.mul(exponent, math.log(2))), x)
    return b.op(
        "Where", b.op("Less", 0, x), found, choice(b, b.op("Equal", x, 0), -math.inf, math.nan, x.dtype)
    )


def _with_sign_of(b: Builder, x: Value, size: Value) -> Value:
    found = b.range(x)
    if found.may_be_negative_zero and not b.assumes(NO_SIGNED_ZEROS):
        raise Declined("only a division tells -0.0 from 0.0", f"try --assume {NO_SIGNED_ZEROS}")
    return b.op("Where", b.op("Less", x, 0), b.op("Neg", size), size) if found.low < 0 else size


@rule("Reciprocal(x)", mends=Cause.OP, rounds=True, within=64, last_resort=True)
def reciprocal_from_logarithm(x: Value, b: Builder) -> Value:
    """exp(-log |x|), with the sign of x."""
    require_full(b, x)
    return _with_sign_of(b, x, b.op("Exp", b.op("Neg", b.op("Log", b.op("Abs", x)))))


@rule("Reciprocal(x)", mends=Cause.OP, rounds=True, within=2, last_resort=True)
def reciprocal_by_iteration(x: Value, b: Builder) -> Value:
    """Newton's r (2 - m r) on the mantissa. Each step squares an error that starts at a third."""
    size = b.op("Abs", x)
    mantissa, factors, _ = normalised(b, size)
    guess = b.sub(1.9, b.mul(mantissa, 0.76))
    for _step in range(math.ceil(math.log2(math.log(x.dtype.epsilon / 8, 1 / 3)))):
        guess = b.mul(guess, b.sub(2, b.mul(mantissa, guess)))
    found = reduce(b.mul, factors[::-1], guess)  # which overflows for 0, as it should
    return _with_sign_of(b, x, b.op("Where", b.op("Equal", size, math.inf), 0, found))


@rule("Reciprocal(Sqrt(x))", mends=UNSUPPORTED, rounds=True, within=2)
def inverse_root_as_power(x: Value, b: Builder) -> Value:
    """x to the power of -1/2. At -0.0 and -inf the two differ, so x has to be known not to be negative."""
    found = b.range(x)
    require(found.low >= 0 and not found.may_be_negative_zero, "its operand may be negative")
    return b.op("Pow", x, b.constant(-0.5, x.dtype))
