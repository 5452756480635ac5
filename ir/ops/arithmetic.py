"""Sums, products, quotients, powers, extremes and roundings, element by element."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import intervals
from ..definition import Param, Statement, Trait, VersionStep
from ..dims import Shape, agreed, derived, plus, quotient
from ..drawing import Draw, Instance
from ..errors import NeedsOpset, expect
from ..graph import Op
from ..intervals import ANYTHING, Lookup, Range, absolute, add, exactly, loosened, multiply, negate, whole
from ..parameters import parameter, parameter_operand
from ..payloads import Array
from ..shapes import contents
from .elementwise import binary, broadcast_pair, broadcast_shape, unary

_RING = (Trait.MODULAR, Trait.WHOLE, Trait.CORRECTLY_ROUNDED)


def _sum_range(op: Op, of: Lookup) -> Range:
    first, *rest = map(of, op.operands)
    if not rest:
        return first
    for each in rest[:-1]:
        first = intervals.in_dtype(add(first, each), op.output.dtype)
    total = add(first, rest[-1])
    # The order of a longer sum is open, so its rounding is too.
    return total if len(rest) == 1 or total.fits(op.output.dtype) else ANYTHING


def _product_range(op: Op, of: Lookup) -> Range:
    left, right = op.operands
    return intervals.square(of(left)) if left is right else multiply(of(left), of(right))


binary(
    "Add", np.add, Trait.COMMUTATIVE, *_RING, ranges=_sum_range, contents=contents.binary(operator.add, plus)
)
binary(
    "Sub",
    np.subtract,
    *_RING,
    ranges=lambda op, of: add(of(op.input), negate(of(op.operands[1]))),
    contents=contents.binary(operator.sub, lambda a, b: a if b == 0 else 0 if a == b else None),
)
binary(
    "Mul",
    np.multiply,
    Trait.COMMUTATIVE,
    *_RING,
    ranges=_product_range,
    contents=contents.binary(operator.mul, operator.mul),
)
unary(
    "Neg",
    np.negative,
    Trait.EXACT,
    *_RING,
    ranges=lambda op, of: negate(of(op.input)),
    contents=contents.pointwise(lambda entry: -entry if isinstance(entry, int) else None),
)
unary("Abs", np.abs, Trait.EXACT, Trait.WHOLE, ranges=lambda op, of: absolute(of(op.input)))


def _divided(op: Op, a: Array, b: Array) -> Any:
    return a / b if op.input.dtype.is_float else (a - np.fmod(a, b)) // b


def _undefined_quotients(op: Op, a: Array, b: Array) -> Any:
    dtype = op.input.dtype
    return dtype.is_integer and (b == 0) | ((a == dtype.bounds[0]) & (b == -1))


def _quotient_range(op: Op, of: Lookup) -> Range:
    a, b = map(of, op.operands)
    if op.output.dtype.is_float:
        return loosened(intervals.divide(a, b), 2 * op.output.dtype.epsilon)
    size = int(a.magnitude) // max(1, int(absolute(b).low))
    same_sign = (a.low >= 0 and b.low >= 0) or (a.high <= 0 and b.high <= 0)
    return whole(0 if same_sign else -size, size)


def _truncated(left: int, right: int) -> int | None:
    return (abs(left) // abs(right)) * (1 if (left < 0) == (right < 0) else -1) if right else None


def _division(d: Draw, **settings: Any) -> Instance:
    first, second = broadcast_pair(d)
    divisor = d.data(second, 1)
    if d.dtype().is_float:
        return d.instance(d.data(first), divisor, **settings)
    return d.instance(
        d.data(first), d.fixed(np.where((divisor == 0) | (divisor == -1), 3, divisor), 1), **settings
    )


binary(
    "Div",
    None,
    Trait.WHOLE,
    Trait.CORRECTLY_ROUNDED,
    Trait.CAN_FAIL,
    fold=_divided,
    undefined=_undefined_quotients,
    ranges=_quotient_range,
    contents=contents.binary(_truncated, lambda a, b: quotient(a, b) or derived("//", a, b)),
    draw=_division,
)
unary(
    "Reciprocal",
    np.reciprocal,
    Trait.CORRECTLY_ROUNDED,
    ranges=lambda op, of: loosened(intervals.divide(exactly(1), of(op.input)), 2 * op.output.dtype.epsilon),
)


def _remainder_range(op: Op, of: Lookup) -> Range:
    a, b = map(of, op.operands)
    integral, real = a.integral and b.integral, op.output.dtype.is_float
    size = max(b.magnitude - (integral and not real), 0)
    signs = a if op.attr("fmod") else b
    if op.attr("fmod"):
        size = min(size, a.magnitude)
    nan = real and not (a.finite and not b.may_be_nan and not b.has_zero)
    negative_zero = signs.low < 0 or signs.may_be_negative_zero
    return Range(-size if signs.low < 0 else 0, size if signs.high > 0 else 0, integral, nan, negative_zero)


def _floored_only_on_integers(s: Statement) -> None:
    if s.op.input.dtype.is_float and not s.settings["fmod"]:
        raise NeedsOpset("before opset 28, Mod of floats needs fmod")


_floored = contents.binary(lambda a, b: a % b if b else None)
binary(
    "Mod",
    None,
    Trait.WHOLE,
    Trait.CORRECTLY_ROUNDED,
    Trait.DECIDES,
    Trait.CAN_FAIL,
    steps=[VersionStep(28, down=_floored_only_on_integers)],
    fold=lambda op, a, b: np.fmod(a, b) if op.attr("fmod") else np.mod(a, b),
    undefined=_undefined_quotients,
    ranges=_remainder_range,
    contents=lambda op, shape: None if op.attr("fmod") else _floored(op, shape),
    draw=lambda d: _division(d, fmod=1 if d.dtype().is_float and d.kind.version < 28 else d.flag()),
)


def _power(op: Op, a: Array, b: Array) -> Any:
    # For a single exponent of 0.5 numpy takes the root, which differs at -0.0 and at minus infinity.
    found = np.power(a.astype(np.float64), b.astype(np.float64))
    return np.where((b == 0.5) & ((a == 0) | np.isinf(a)), np.abs(a), found)


def _undefined_powers(op: Op, a: Array, b: Array) -> Any:
    """Runtimes take a power of integers in floats, and then differ in how they make it whole."""
    if op.input.dtype.is_float:
        return False
    result = _power(op, a, b)
    return ~((result == np.floor(result)) & (abs(result) <= min(op.input.dtype.bounds[1], 2**53)))


def _power_range(op: Op, of: Lookup) -> Range:
    if op.operands[1].scalar != 2:
        return ANYTHING if op.output.dtype.is_float else _whole_power_range(of(op.input), of(op.operands[1]))
    squared = intervals.square(of(op.input))
    if not op.output.dtype.is_float:  # runtimes go through double
        return squared if squared.high <= 2**53 else ANYTHING
    return loosened(squared, 8 * op.output.dtype.epsilon)._replace(integral=False)


def _whole_power_range(base: Range, exponent: Range) -> Range:
    if base.low < 0 or exponent.low < 0 or exponent.may_be_nan:
        return ANYTHING
    fits = exponent.high * math.log2(max(base.high, 2)) <= 53  # runtimes go through double
    return intervals.whole(0, math.ceil(max(base.high, 1) ** exponent.high)) if fits else ANYTHING


def _powers(d: Draw) -> Instance:
    first, second = broadcast_pair(d)
    if not d.dtype().is_float:
        return d.instance(d.data(first), d.fixed(d.numpy.integers(0, 4, second), 1))
    if d.chance():
        usual = (2, 1, 3, 4, 0, 5, -1, -2, -3, 0.5, -0.5, 1.5) if d.dtype(1).is_float else (2, 1, 3, 4, 0, 7)
        return d.instance(d.data(first), d.fixed(d.one_of(*usual), 1))
    return d.instance(d.data(first), d.data(second, 1))


binary("Pow", None, fold=_power, undefined=_undefined_powers, ranges=_power_range, draw=_powers)


def _variadic_shape(op: Op) -> Shape:
    if op.kind.version >= 8:
        return broadcast_shape(op)
    shapes = [value.shape for value in op.operands]
    expect(len(set(map(len, shapes))) == 1, f"before opset 8, {op.code} does not broadcast")
    return tuple(agreed(*column) for column in zip(*shapes, strict=True))


def _several_operands(d: Draw) -> Instance:
    full = d.shape()
    shapes = [
        full if d.kind.version < 8 else d.broadcastable(full) for _ in range(d.one_of(1, 2, 2, 2, 3, 4))
    ]
    return d.instance(*map(d.data, shapes))


_VARIADIC: dict[str, Any] = {"infer": _variadic_shape, "draw": _several_operands}
binary("Sum", np.add, Trait.COMMUTATIVE, Trait.WHOLE, Trait.OPEN_ON_INFINITY, ranges=_sum_range, **_VARIADIC)
binary(
    "Mean",
    None,
    Trait.OPEN_ON_INFINITY,
    Trait.COMMUTATIVE,
    fold=lambda op, *arrays: sum(arrays[1:], arrays[0]) / len(arrays),
    **_VARIADIC,
)
binary(
    "Max",
    np.maximum,
    Trait.COMMUTATIVE,
    Trait.SELECTS,
    Trait.OPEN_ON_NAN,
    ranges=lambda op, of: intervals.extreme(list(map(of, op.operands)), max),
    contents=contents.binary(max, lambda a, b: a if b in (a, 0) else None),
    **_VARIADIC,
)
binary(
    "Min",
    np.minimum,
    Trait.COMMUTATIVE,
    Trait.SELECTS,
    Trait.OPEN_ON_NAN,
    ranges=lambda op, of: intervals.extreme(list(map(of, op.operands)), min),
    contents=contents.binary(min, lambda a, b: a if a == b else None),
    **_VARIADIC,
)


def _clipped(op: Op, x: Array, *_: Any) -> Any:
    """A bound that is left out is the end of the type, so no infinity passes it."""
    least, most = op.input.dtype.bounds
    low, high = (np.asarray(parameter(op, *each)).astype(x.dtype) for each in (("min", least), ("max", most)))
    x = np.where(x < low, low, x)
    return np.where(x > high, high, x)


def _clip_range(op: Op, of: Lookup) -> Range:
    if op.kind.version < 11:
        return intervals.clipped(of(op.input), exactly(op.attr("min")), exactly(op.attr("max")))
    bounds = (parameter_operand(op, name) for name in ("min", "max"))
    # Some runtimes let an infinity pass a bound that is left out, so that bound proves nothing.
    low, high = (of(bound) if bound else None for bound in bounds)
    found, (least, most) = intervals.clipped(of(op.input), low, high), op.input.dtype.bounds
    return found._replace(
        low=found.low if high else min(found.low, most), high=found.high if low else max(found.high, least)
    )


def _clip_shape(op: Op) -> Shape:
    for bound in op.operands[1:]:
        expect(
            all(size == 1 for size in bound.known_shape or () if isinstance(size, int)),
            "a bound is not one number",
        )
    return op.input.shape


def _clips(d: Draw) -> Instance:
    low = d.one_of(0, 1, 3, -1 if d.dtype().bounds[0] else 2)
    return d.instance(d.data(d.shape()), min=d.one_of(None, low, low), max=d.one_of(None, 6, 1, 2))


def _bounds_as_operands(s: Statement) -> None:
    for name in ("min", "max"):
        if name not in s.op.attrs and s.op.input.dtype.bits <= 32:
            del s.settings[name]  # the default is the end of float32


def _bounds_as_attributes(s: Statement) -> None:
    if s.op.input.dtype.bits > 32:
        raise NeedsOpset("before opset 11, the bounds of Clip are float32")


unary(
    "Clip",
    None,
    Trait.SELECTS,
    Trait.OPEN_ON_NAN,
    parameters=[Param("min", scalar=True, is_data=True), Param("max", scalar=True, is_data=True)],
    steps=[VersionStep(11, _bounds_as_operands, _bounds_as_attributes)],
    infer=_clip_shape,
    fold=_clipped,
    ranges=_clip_range,
    draw=_clips,
)


def _rounded_range(down: Callable[[float], int], up: Callable[[float], int]) -> Callable[[Op, Lookup], Range]:
    def transfer(op: Op, of: Lookup) -> Range:
        a = of(op.input)
        low, high = (end if math.isinf(end) else to(end) for end, to in ((a.low, down), (a.high, up)))
        return Range(low, high, True, a.may_be_nan, a.may_be_negative_zero or (up is math.ceil and a.low < 0))

    return transfer


def _sign_range(op: Op, of: Lookup) -> Range:
    a = of(op.input)
    signs = a._replace(low=(a.low > 0) - (a.low < 0), high=(a.high > 0) - (a.high < 0), integral=True)
    return intervals.union([signs, exactly(0)]) if a.may_be_nan else signs


unary("Floor", np.floor, Trait.EXACT, Trait.DECIDES, ranges=_rounded_range(math.floor, math.floor))
unary("Ceil", np.ceil, Trait.EXACT, Trait.DECIDES, ranges=_rounded_range(math.ceil, math.ceil))
unary("Round", np.rint, Trait.EXACT, Trait.DECIDES, ranges=_rounded_range(math.floor, math.ceil))
unary("Sign", np.sign, Trait.EXACT, Trait.WHOLE, Trait.DECIDES, Trait.OPEN_ON_NAN, ranges=_sign_range)
