"""What a model spells out for float32, in forms that are also right where it is computed in float16."""

from __future__ import annotations

import math

import numpy as np

from onnxlower.backend import BackendHandler
from onnxlower.ir import (
    BOOL,
    FLOAT,
    FLOAT16,
    INT32,
    Op,
    Range,
    Trait,
    Value,
    intervals,
    is_square,
    parameter,
    product,
    reduced_axes,
    static,
)

from ..engine import Builder, rule
from . import bounded
from .normalisation import over_root_mean_square, rms_norm
from .precision import largest, may_overflow, smallest_normal
from .retyping import selects
from .scaling import in_steps, norm, times

_LEAST = smallest_normal(FLOAT16) * FLOAT16.epsilon
_SQUARES = "Pow(same, 2) | Mul(same, same)"
_MEAN_SQUARE = f"Add(mean := ReduceMean({_SQUARES}, keepdims=1), scalar(epsilon))"


def _is_halved(b: Builder, x: Value) -> bool:
    return b.precision(x) is not x.dtype


@rule(
    f"Div(x, Sqrt({_MEAN_SQUARE}))",
    f"Mul(x, Reciprocal(Sqrt({_MEAN_SQUARE})) | Div(1, Sqrt({_MEAN_SQUARE})) | Pow({_MEAN_SQUARE}, -0.5))",
    rounds=True,
    within=4,
)
def rms_norm_in_range(op: Op, x: Value, same: Value, mean: Op, epsilon: Value, b: Builder) -> Value | None:
    """x / sqrt(mean(x^2) + epsilon) as one op, or else scaled. Its squares overflow from 256 on."""
    axes = reduced_axes(mean)
    if same is not x or not _is_halved(b, x) or x.type != op.output.type or not axes or epsilon.scalar < 0:
        return None
    sizes = x.shape[axes[0] :]
    if len(sizes) == len(axes) and x.dtype is FLOAT and all(isinstance(size, int) for size in sizes):
        return rms_norm(b, x, b.constant(bounded.ones(static(sizes)), FLOAT), -len(axes), epsilon.scalar)
    return over_root_mean_square(b, x, axes, epsilon.scalar)


@rule("Sqrt", rounds=True, within=4)
def root_of_squares_in_range(op: Op, b: Builder) -> Value | None:
    """The root of a sum or mean of squares, perhaps with an epsilon. It fits where they do not."""
    under, added = op.input, 0.0
    if (add := b.producer(under, "Add")) and (number := next((v for v in add.operands if v.scalar), None)):
        under, added = add.operands[add.input is number], number.scalar
    total = b.producer(under, "ReduceSum", "ReduceMean", "ReduceSumSquare")
    x = total and (total.input if total.code == "ReduceSumSquare" else _squared(b, total.input))
    if not total or not x or not _is_halved(b, x) or not (axes := reduced_axes(total)) or added < 0:
        return None
    if not may_overflow(b, x, count := product(x.shape[axis] for axis in axes), 2):
        return None
    (terms,) = static([count])
    root = norm(b, times(b, x, terms**-0.5) if total.code == "ReduceMean" and terms else x, axes, 2)
    if added:
        pair = b.concat([root, b.expand(b.constant(math.sqrt(added), root.dtype), root.shape)], axes[0])
        root = norm(b, pair, axes[:1], 2)
    return b.reshape(root, op.output.shape)


def _squared(b: Builder, square: Value) -> Value | None:
    op = b.producer(square, "Pow", "Mul")
    return op.input if op and op.input.shape == square.shape and is_square(op) else None


@rule("Mul(x, scalar(factor))", "Div(x, scalar(factor))")
def factor_in_steps(op: Op, x: Value, factor: Value, b: Builder) -> Value | None:
    """A factor that float16 does not hold, by powers of two that it does. Zero times infinity would be NaN."""
    number, least = factor.scalar, smallest_normal(FLOAT16)
    if not _is_halved(b, x) or not 0 < abs(number) < math.inf or least <= abs(number) <= largest(b, x):
        return None
    if number < -largest(b, x) and not (b.handler and b.handler.half_precision):
        return None  # a mask's fill, which saturates when the model is narrowed
    steps, number = in_steps(b, x, number)
    # In this order nothing rounds twice, which it would among the subnormal numbers.
    shrinks = (abs(factor.scalar) < 1) == (op.code == "Mul")
    for each in [number, *steps] if shrinks else [*steps, number]:
        x = b.op(op.code, x, each)
    return b.reshape(x, op.output.shape)


@rule("Div", "Reciprocal", "Log")
def epsilon_stays_positive(op: Op, b: Builder) -> Value | None:
    """Where an epsilon has vanished and left 0, the least positive float16 stands in. In float32 it never does."""
    guarded = op.operands[-1]
    source = b.producer(
        root.input if (root := b.producer(guarded, "Sqrt")) else guarded, "Add", "Max", "Clip"
    )
    if source is None or not _is_halved(b, guarded) or not (b.handler and b.handler.half_precision):
        return None
    floors = (
        [parameter(source, "min")] if source.code == "Clip" else [each.scalar for each in source.operands]
    )
    if not any(each is not None and 0 < np.ravel(each)[0] < _LEAST for each in floors):
        return None
    if b.range(source.output).low < 0:
        return None
    lifted = b.add(guarded, b.mul(b.sub(1, b.op("Sign", guarded)), math.sqrt(_LEAST) if root else _LEAST))
    return b.like(op, *op.operands[:-1], b.vouch(lifted, Range(0, math.inf)))[0]


def _as_integer(b: Builder, x: Value) -> Value | None:
    cast = b.producer(x, "Cast")
    source = x if x.tensor else cast.input if cast and not cast.input.dtype.is_float else None
    found = source and (intervals.of_tensor(source.tensor) if source.tensor else b.range(source))
    return b.cast(source, INT32) if source and found and found.fits(FLOAT) else None


@rule(Trait.WHOLE, Trait.SELECTS, Trait.COMPARES)
def count_in_integers(op: Op, b: Builder) -> list[Value] | None:
    """Floats that were cast from integers are counted in int32, where float16 would round them."""
    floats = [
        each for each in op.operands if each.type and each.known_shape is not None and each.dtype is FLOAT
    ]
    if not floats or not _has_integer_form(op, b.handler):
        return None
    integers = {each: _as_integer(b, each) for each in floats}
    if None in integers.values() or not any(b.producer(each, "Cast") for each in floats):
        return None
    made = b.like(op, *(each and integers.get(each, each) for each in op.inputs))
    counts = [new for old, new in zip(op.results, made, strict=True) if old.dtype is FLOAT]
    if not _needs_int32([*integers.values(), *counts], b):
        return None
    return [b.cast(new, old.dtype) for old, new in zip(op.results, made, strict=True)]


def _needs_int32(values: list[Value | None], b: Builder) -> bool:
    """Whether float32 holds them all, so that the original is exact, and float16 does not."""
    found = [b.range(each) for each in values if each and each.dtype is not BOOL]
    return all(each.fits(FLOAT) for each in found) and not all(each.fits(FLOAT16) for each in found)


def _has_integer_form(op: Op, handler: BackendHandler | None) -> bool:
    if not (handler and handler.half_precision and handler.is_dtype_supported("Add", "A", INT32)):
        return False
    whole = op.has(Trait.WHOLE) or op.has(Trait.COMPARES) or selects(op)
    return whole and op.code not in ("Div", "Mod", "Range", "MatMul")
