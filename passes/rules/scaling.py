"""Sums, norms and products in forms that half precision can hold. Each is scaled into range, and back."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce

from onnxlower.ir import Declined, Range, Value, product, require, static

from ..engine import Builder
from .precision import is_half, largest, smallest_normal, widened

# A factor this near to 1 costs half precision no range that matters.
MODEST = 32


def over_peak(
    b: Builder, x: Value, axes: Sequence[int], least: float = 0, keeps_infinity: bool = True
) -> tuple[Value, Value]:
    """x in units of its largest size along the axes, and that unit, which is at least `least` and never 0."""
    require(0 not in (x.shape[axis] for axis in axes), "it reduces an empty tensor")
    peak, least = b.reduce("ReduceMax", b.op("Abs", x), axes), max(least, smallest_normal(b.precision(x)))
    if (found := b.range(x)).may_be_infinite and keeps_infinity:
        unit = b.op("Clip", peak, min=least, max=largest(b, x))
        return b.div(x, unit), unit
    unit = b.op("Max", peak, least)
    return b.vouch(b.div(x, unit), Range(-1, 1, may_be_nan=not found.finite)), unit


def sum_of_fractions(b: Builder, terms: Value, axes: Sequence[int]) -> tuple[Value, int]:
    """The sum of terms in [-1, 1], in units of a power of two that lets it fit, and that unit."""
    unit = 1
    if is_half(b, terms):
        (count,) = static([product(terms.shape[axis] for axis in axes)])
        unit <<= max(math.ceil(math.log2(max(count, 1) / largest(b, terms))), 0)
    return b.reduce("ReduceSum", terms if unit == 1 else b.mul(terms, 1 / unit), axes), unit


def in_steps(b: Builder, x: Value, factor: float) -> tuple[list[float], float]:
    """A finite, nonzero factor as powers of two and a rest, all of which the precision of x holds."""
    least, steps = smallest_normal(b.precision(x)), []
    while not least <= abs(factor) <= largest(b, x):
        steps.append(least if abs(factor) < 1 else 2 / least)
        factor /= steps[-1]
    return steps, factor


def times(b: Builder, x: Value, factor: float) -> Value:
    """x times a number that its precision may not hold, by steps that it does."""
    if is_half(b, x) and math.isfinite(factor) and factor:
        steps, factor = in_steps(b, x, factor)
        x = reduce(b.mul, steps, x)
    return x if factor == 1 else b.mul(x, factor)


def mean_in_range(b: Builder, x: Value, axes: Sequence[int], count: int) -> Value:
    """For a mean whose sum may overflow. To divide each term by a large count first would lose the small ones."""
    if count <= MODEST:
        return b.reduce("ReduceSum", b.mul(x, 1 / count), axes)
    fractions, peak = over_peak(b, x, axes)
    total, unit = sum_of_fractions(b, fractions, axes)
    return b.mul(times(b, total, unit / count), peak)


def norm(b: Builder, x: Value, axes: Sequence[int], p: float) -> Value:
    """(sum |x|^p)^(1/p), with the axes kept. In half precision the powers themselves would overflow or vanish."""

    def power(each: Value) -> Value:
        return b.mul(each, each) if p == 2 else b.op("Pow", b.op("Abs", each), p)

    def root(total: Value) -> Value:
        return b.op("Sqrt", total) if p == 2 else b.op("Pow", total, 1 / p)

    wide = widened(b, x)
    if not is_half(b, wide):
        return b.cast(root(b.reduce("ReduceSum", power(wide), axes)), x.dtype)
    fractions, peak = over_peak(b, x, axes)
    total, unit = sum_of_fractions(b, power(fractions), axes)
    return b.mul(root(total), peak) if unit == 1 else b.mul(b.mul(root(total), peak), unit ** (1 / p))


def logarithm_of_fractions(b: Builder, terms: Value, axes: Sequence[int]) -> Value:
    """log(sum), for terms in [-1, 1]."""
    count = product(terms.shape[axis] for axis in axes)
    fits = isinstance(count, int) and count <= largest(b, terms)
    total, unit = sum_of_fractions(b, terms if fits else widened(b, terms), axes)
    logarithm = b.op("Log", total)
    return b.cast(logarithm if unit == 1 else b.add(logarithm, math.log(unit)), terms.dtype)


def scaled_product(
    b: Builder, multiply: Callable[[Value, Value], Value], left: Value, right: Value, alpha: float
) -> Value:
    """alpha left right. In half precision the product alone may overflow or vanish where this does not."""
    if alpha == 1:
        return multiply(left, right)
    if not left.dtype.is_float:
        raise Declined("it scales integers by a float")
    if not is_half(b, left) or not alpha or 0 in (*left.shape, *right.shape):
        return b.mul(multiply(left, right), alpha)
    if 1 / MODEST <= abs(alpha) <= MODEST:
        if abs(alpha) > 1:
            return b.mul(multiply(left, right), alpha)
        return multiply(left, b.mul(right, alpha)) if right.tensor else multiply(b.mul(left, alpha), right)
    if (wide := widened(b, left)) is not left:
        return b.cast(b.mul(multiply(wide, widened(b, right)), alpha), left.dtype)
    if right.tensor and 0 < (peak := b.range(right).magnitude) < math.inf:
        # The weights take what leaves them well in range.
        share = min(max(abs(alpha), 1 / MODEST / peak), largest(b, right) / 2 / peak)
        weights, rest = times(b, right, share), alpha / share
        return (
            multiply(times(b, left, rest), weights)
            if abs(rest) < 1
            else times(b, multiply(left, weights), rest)
        )
    return multiply(*_balanced(b, left, right, alpha))


def _balanced(b: Builder, left: Value, right: Value, alpha: float) -> tuple[Value, Value]:
    """Both operands, with alpha shared between them so that their largest elements come out alike."""
    exponent, least = round(math.log2(abs(alpha)) / 2), smallest_normal(b.precision(left))
    reach = 2.0 ** (-math.log2(least) - 1 - abs(exponent))
    require(reach >= 1, f"{b.precision(left)} cannot hold its factor")
    first, second = (
        b.op("Sqrt", b.op("Max", b.reduce("ReduceMax", b.op("Abs", x), range(x.rank), keep=False), least))
        for x in (left, right)
    )
    ratio = b.op("Clip", b.div(second, first), min=1 / reach, max=reach)
    return b.mul(left, b.mul(ratio, 2.0**exponent)), b.mul(right, b.div(alpha / 2.0**exponent, ratio))
