"""The operators on bits, as arithmetic on whole numbers. It is done in int64, which runtimes have all kernels for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from onnxlower.ir import DOUBLE, FLOAT, FLOAT16, INT32, INT64, PLAIN, DType, Op, Value, require

from ..engine import Builder, rule
from .extremes import in_reverse_order
from .facts import counted, flag
from .powers import normalised
from .precision import smallest_normal
from .tables import with_axis

# onnxruntime sums integers in float64.
_SUMMED_BITS = 52


def _width(b: Builder, *values: Value) -> int:
    """How many bits the values have beside their sign."""
    return max(int(max(found.high, -1 - found.low)).bit_length() for found in map(b.range, values))


def _is_negative(b: Builder, x: Value) -> Value:
    return flag(b, "Less", x, 0, x.dtype) if b.range(x).low < 0 else b.constant(0, x.dtype)


def _digits(b: Builder, natural: Value, width: int) -> Value:
    """Along a new last axis, the least significant first."""
    shifted = b.div(with_axis(b, natural, -1), [1 << place for place in range(width)])
    return counted(b, b.sub(shifted, b.mul(b.div(shifted, 2), 2)), 0, 1)


def _common_bits(b: Builder, x: Value, y: Value) -> Value:
    """x and y, in two's complement."""
    width = max(_width(b, x, y), 1)
    signs = [_is_negative(b, each) for each in (x, y)]
    naturals = [
        counted(b, b.sub(each, b.mul(sign, -(1 << width))), 0, (1 << width) - 1)
        for each, sign in zip((x, y), signs, strict=True)
    ]
    terms = b.mul(b.mul(*(_digits(b, each, width) for each in naturals)), [1 << n for n in range(width)])
    sums = [
        b.reduce("ReduceSum", b.slice(terms, -1, start, min(start + _SUMMED_BITS, width)), [-1], keep=False)
        for start in range(0, width, _SUMMED_BITS)
    ]
    total = counted(b, reduce(b.add, sums), 0, (1 << width) - 1)
    return b.add(total, b.mul(b.mul(*signs), -(1 << width)))


@rule("BitwiseNot(x)")
def complement_as_difference(x: Value, b: Builder) -> Value:
    """All ones, less x."""
    return in_reverse_order(b, x)


@rule("BitwiseAnd(x, scalar(mask))")
def low_bits_as_remainder(op: Op, x: Value, mask: Value, b: Builder) -> Value | None:
    """A mask of the lowest bits takes the remainder by a power of two."""
    modulus = mask.scalar + 1
    if modulus.bit_count() != 1 or not 0 < modulus <= INT32.bounds[1] or _width(b, x) > _SUMMED_BITS:
        return None
    return b.reshape(b.carries(b.op("Mod", b.cast(x, INT64), modulus), op.output), op.output.shape)


@rule("(BitwiseAnd | BitwiseOr | BitwiseXor)(x, y)")
def bits_as_digits(op: Op, x: Value, y: Value, b: Builder) -> Value:
    """Multiply the digits for `and`. Then `or` is the sum less that, and `xor` the sum less twice that."""
    x, y = b.cast(x, INT64), b.cast(y, INT64)
    result = common = _common_bits(b, x, y)
    if op.code != "BitwiseAnd":
        result = b.add(b.sub(x, common), y if op.code == "BitwiseOr" else b.sub(y, common))
    return b.carries(result, op.output) if b.fits(op.output, INT64) else b.cast(result, op.output.dtype)


def _looked_up(b: Builder, amount: Value, table: Sequence[int], beyond: int, dtype: DType) -> Value:
    """The entry for each amount of a shift. `beyond` is for one that is negative or too large."""
    found, count, places = b.range(amount), len(table), b.cast(amount, INT64)
    if not found.within(0, count - 1):
        inside = b.op("Where", b.op("Less", places, count), places, count)
        places = counted(b, b.op("Where", b.op("Less", places, 0), count, inside), 0, count)
    entries = np.array([*table, beyond][: int(b.range(places).high) + 1], object) % (1 << 64)
    return b.op("Gather", b.constant(entries.astype(np.uint64).astype(dtype.numpy)), b.cast(places, INT32))


@rule("BitShift(x, amount, direction=direction)")
def shift_as_product(op: Op, x: Value, amount: Value, direction: str, b: Builder) -> Value:
    """Multiply by a power of two, or divide by one and round down."""
    dtype, bits = INT64 if direction == "LEFT" or b.fits(x, INT64) else x.dtype, x.dtype.bits
    wide = b.cast(x, dtype)
    if direction == "LEFT":
        return b.cast(b.mul(wide, _looked_up(b, amount, [1 << n for n in range(bits)], 0, dtype)), x.dtype)
    # Beyond the width of x only its sign is left.
    width, sign = _width(b, x), _is_negative(b, wide)
    quotient = b.div(b.add(wide, sign), _looked_up(b, amount, [1 << n for n in range(width)], 1, dtype))
    kept = b.mul(quotient, _looked_up(b, amount, [1] * width, 0, dtype))
    return b.carries(b.sub(kept, sign), op.output)


@rule("BitCast(x)")
def bit_cast_of_integers(op: Op, x: Value, b: Builder) -> Value | None:
    """Between integers of one width, a Cast wraps around in just that way."""
    dtype = op.output.dtype
    alike = x.dtype is dtype or (
        x.dtype.is_integer and dtype.is_integer and PLAIN.issuperset((x.dtype, dtype))
    )
    return b.cast(x, dtype) if alike else None


def _fields(dtype: DType) -> tuple[int, int]:
    """The worth of a unit of the exponent field, and that field's bias."""
    unit = round(1 / dtype.epsilon)
    return unit, (1 << dtype.bits - 2) // unit - 1


@rule("BitCast(x)")
def float_from_fields(op: Op, x: Value, b: Builder) -> Value | None:
    """Sign times mantissa times a power of two from a table."""
    dtype = op.output.dtype
    if not x.dtype.is_integer or dtype not in (FLOAT16, FLOAT, DOUBLE):
        return None
    require(b.precision(dtype) is dtype, f"the target does not compute in {dtype}")
    (unit, bias), word = _fields(dtype), b.cast(b.cast(x, DType.parse(f"int{dtype.bits}")), INT64)
    negative = _is_negative(b, word)
    size = b.sub(word, b.mul(negative, -(1 << dtype.bits - 1)))
    field = counted(b, b.div(size, unit), 0, 2 * bias + 1)
    fraction = b.sub(size, b.mul(field, unit))
    digits = b.cast(b.add(fraction, b.mul(flag(b, "Less", 0, field, INT64), unit)), dtype)
    powers = [2.0 ** (max(each, 1) - bias) for each in range(2 * bias + 1)]
    found = b.mul(b.mul(digits, dtype.epsilon), b.op("Gather", b.constant([*powers, math.inf], dtype), field))
    found = b.op("Where", b.op("Less", (2 * bias + 1) * unit, size), math.nan, found)
    return b.mul(found, b.sub(1, b.mul(b.cast(negative, dtype), 2)))


@rule("BitCast(x)")
def fields_of_float(op: Op, x: Value, b: Builder) -> Value | None:
    """Find the exponent by comparisons. The bits of a NaN cannot be read by arithmetic."""
    if x.dtype not in (FLOAT, DOUBLE) or not op.output.dtype.is_integer:
        return None
    b.require_finite(x)
    (unit, bias), size, tiny = _fields(x.dtype), b.op("Abs", x), smallest_normal(x.dtype)
    mantissa, _, exponent = normalised(b, b.op("Max", size, tiny))
    low = flag(b, "Less", mantissa, 1, x.dtype)
    field = b.cast(b.add(b.sub(exponent, low), bias - 1), INT64)
    digits = b.op("Where", b.op("Less", size, tiny), b.div(size, tiny), b.mul(mantissa, b.add(low, 1)))
    word = b.add(b.mul(field, unit), b.cast(b.mul(digits, unit), INT64))
    negative = flag(b, "Less", b.add(x, b.op("Reciprocal", x)), 0, INT64)
    return b.cast(b.add(word, b.mul(negative, -(1 << x.dtype.bits - 1))), op.output.dtype)
