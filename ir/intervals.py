"""What is known of the elements of a value, and arithmetic on that knowledge."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

import numpy as np

from .dims import Dim
from .dtypes import BOOL, DOUBLE, PLAIN, DType
from .graph import Value
from .tensor import Tensor

INF = math.inf


class Range(NamedTuple):
    """Every element that is not NaN lies in [low, high]. An infinite bound may be reached."""

    low: float
    high: float
    integral: bool = False  # of the finite elements
    may_be_nan: bool = True
    may_be_negative_zero: bool = True
    assumptions_used: frozenset[str] = frozenset()  # what the user granted that this rests on

    @property
    def may_be_infinite(self) -> bool:
        return self.low == -INF or self.high == INF

    @property
    def finite(self) -> bool:
        return not (self.may_be_nan or self.may_be_infinite)

    @property
    def has_zero(self) -> bool:
        return self.low <= 0 <= self.high

    @property
    def magnitude(self) -> float:
        return max(abs(self.low), abs(self.high))

    def within(self, low: float, high: float) -> bool:
        return low <= self.low and self.high <= high

    def fits(self, dtype: DType) -> bool:
        """Whether the elements are all integers that `dtype` holds exactly."""
        return self.integral and not self.may_be_nan and self.within(*dtype.exact_bounds)

    def __str__(self) -> str:
        ends = (f"{end:.6g}" if isinstance(end, float) else str(end) for end in (self.low, self.high))
        return (
            f"[{', '.join(ends)}]"
            + (" integral" if self.integral else "")
            + (" or NaN" if self.may_be_nan else "")
        )


ANYTHING = Range(-INF, INF)
MAX_SIZE = 2**63 - 1
Lookup = Callable[[Value], Range]


def whole(low: float, high: float) -> Range:
    return Range(low, high, True, False, False)


def exactly(number: float) -> Range:
    if math.isnan(number):
        return Range(0, 0)
    integral = math.isinf(number) or number == int(number)
    return Range(number, number, integral, False, number == 0 and math.copysign(1, number) < 0)


def positions(size: Dim) -> Range:
    """The positions along an axis."""
    return whole(0, max(size - 1, 0) if isinstance(size, int) else MAX_SIZE)


def truth(always: bool, never: bool) -> Range:
    return whole(int(always), int(not never))


@cache
def of_dtype(dtype: DType | None) -> Range:
    return whole(*dtype.bounds) if dtype is not None and (dtype is BOOL or dtype.is_integer) else ANYTHING


def of_tensor(tensor: Tensor) -> Range:
    """Scan a constant block by block, keeping only the result."""
    dtype = tensor.dtype
    if not (dtype is BOOL or dtype.is_integer or dtype.is_float):
        return ANYTHING
    low, high, integral, nan, negative_zero = INF, -INF, True, False, False
    for block in tensor.blocks():
        if dtype not in PLAIN or (dtype.is_float and dtype.bits < 32):
            block = block.astype(np.float32 if dtype.is_float else np.int8)
        least, most = block.min().item(), block.max().item()
        if math.isnan(least):
            nan, block = True, block[~np.isnan(block)]
            least, most = block.min(initial=INF).item(), block.max(initial=-INF).item()
        low, high = min(low, least), max(high, most)
        if dtype.is_float:
            integral = integral and bool((np.floor(block) == block).all())
            # Weights are not worth a further pass to learn the sign of their zeros.
            if least <= 0 <= most and not negative_zero:
                negative_zero = (not integral and block.size > 64) or bool(
                    np.signbit(block[block == 0]).any()
                )
    if low > high:
        low = high = 0
    return Range(low + 0, high + 0, integral, nan, negative_zero)


def union(ranges: Iterable[Range]) -> Range:
    lows, highs, integral, nan, negative_zero, _ = zip(*ranges, strict=True)
    return Range(min(lows), max(highs), all(integral), any(nan), any(negative_zero))


def add(a: Range, b: Range) -> Range:
    opposed = (a.high == INF and b.low == -INF) or (a.low == -INF and b.high == INF)
    low = -INF if -INF in (a.low, b.low) else a.low + b.low
    high = INF if INF in (a.high, b.high) else a.high + b.high
    nan = a.may_be_nan or b.may_be_nan or opposed
    return Range(low, high, a.integral and b.integral, nan, a.may_be_negative_zero and b.may_be_negative_zero)


def negate(a: Range) -> Range:
    return Range(-a.high, -a.low, a.integral, a.may_be_nan, a.has_zero)


def absolute(a: Range) -> Range:
    return Range(
        0 if a.has_zero else min(abs(a.low), abs(a.high)), a.magnitude, a.integral, a.may_be_nan, False
    )


def _has_sign_bit(*ranges: Range) -> bool:
    return any(each.low < 0 or each.may_be_negative_zero for each in ranges)


def multiply(a: Range, b: Range) -> Range:
    corners = [x * y if x and y else 0 for x in (a.low, a.high) for y in (b.low, b.high)]
    nan = (
        a.may_be_nan
        or b.may_be_nan
        or (a.has_zero and b.may_be_infinite)
        or (b.has_zero and a.may_be_infinite)
    )
    integral = a.integral and b.integral
    negative_zero = _has_sign_bit(a, b)
    if integral:  # no underflow, so a zero comes only from a zero
        negative_zero = any(x.may_be_negative_zero or (x.has_zero and y.low < 0) for x, y in ((a, b), (b, a)))
    return Range(min(corners), max(corners), integral, nan, negative_zero)


def square(a: Range) -> Range:
    size = absolute(a)
    return multiply(size, size)._replace(may_be_nan=a.may_be_nan)


def divide(a: Range, b: Range) -> Range:
    nan = (
        a.may_be_nan
        or b.may_be_nan
        or (a.has_zero and b.has_zero)
        or (a.may_be_infinite and b.may_be_infinite)
    )
    if b.has_zero or (a.may_be_infinite and b.may_be_infinite):
        signed = _has_sign_bit(a, b)
        return Range(-INF if signed else 0, INF, False, nan, signed)
    corners = [x / y for x in (a.low, a.high) for y in (b.low, b.high)]
    return Range(min(corners), max(corners), False, nan, _has_sign_bit(a, b))


def summed(a: Range, count: Dim, dtype: DType, partial: bool = False) -> Range:
    """A sum of `count` elements, or with `partial` of at most that many."""
    if a.low == a.high == 0 or count == 0:
        return a._replace(low=0, high=0)
    terms = whole(0 if partial else count, count) if isinstance(count, int) else whole(0, INF)
    total = multiply(a, terms)._replace(may_be_nan=a.may_be_nan, may_be_negative_zero=a.may_be_negative_zero)
    if dtype.is_float and not (total.integral and total.within(*dtype.exact_bounds)):
        total = loosened(
            total, math.expm1(min(terms.high * dtype.epsilon, 50) if isinstance(count, int) else 0)
        )
    low, high = dtype.bounds
    overflows_both_ways = dtype.is_float and total.low < low and total.high > high
    return total._replace(may_be_nan=total.may_be_nan or overflows_both_ways)


def loosened(a: Range, relative: float, absolute: float = 0.0) -> Range:
    """Room for an implementation that is not correctly rounded."""
    low = a.low if math.isinf(a.low) else a.low - abs(a.low) * relative - absolute
    high = a.high if math.isinf(a.high) else a.high + abs(a.high) * relative + absolute
    return a._replace(low=max(low, 0) if a.low > 0 and not absolute else low, high=high)


def approximate(a: Range, dtype: DType) -> Range:
    """Room for a runtime's approximation of a function."""
    slack = max(16 * dtype.epsilon, 1e-6)
    return loosened(a, slack, slack)


def extreme(ranges: list[Range], pick: Callable[..., float]) -> Range:
    """The elementwise `min` or `max`."""
    hull = union(ranges)
    if hull.may_be_nan:  # runtimes disagree on whether NaN or the other operand wins
        return hull
    return hull._replace(low=pick(each.low for each in ranges), high=pick(each.high for each in ranges))


def clipped(a: Range, low: Range | None, high: Range | None) -> Range:
    number = a._replace(may_be_nan=False)
    for bound, pick in ((low, max), (high, min)):
        number = extreme([number, bound], pick) if bound else number
    return number._replace(may_be_nan=a.may_be_nan or number.may_be_nan)


def in_dtype(ideal: Range, dtype: DType | None) -> Range:
    """What becomes of exact results in `dtype`: integers wrap, floats round or overflow."""
    if dtype is None or dtype not in PLAIN:
        return of_dtype(dtype)
    if not dtype.is_float:
        if not ideal.within(*dtype.bounds):
            return of_dtype(dtype)
        return whole(math.floor(ideal.low), math.ceil(ideal.high))
    low, high = -_round_up(-ideal.low, dtype), _round_up(ideal.high, dtype)
    negative_zero = ideal.may_be_negative_zero and low <= 0 <= high
    return Range(low + 0.0, high + 0.0, ideal.integral, ideal.may_be_nan, negative_zero)


def _round_up(bound: float, dtype: DType) -> float:
    least, most = dtype.bounds
    if bound > most or math.isinf(bound):
        return INF if bound > 0 else -INF
    if bound < least:
        return least
    nearest = dtype.numpy.type(float(bound))
    if float(nearest) < bound or (dtype is not DOUBLE and float(nearest) < float(bound)):
        nearest = np.nextafter(nearest, dtype.numpy.type(INF))
    return float(nearest)
