"""Helpers for rules that have to mind the ends of a float type."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from onnxlower.ir import DOUBLE, FLOAT, Declined, Dim, DType, Op, Value

from ..engine import Builder


def smallest_normal(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype.numpy).smallest_normal)


def rounded_down(number: float, dtype: DType) -> float:
    """The largest value of the type that is not above the number. Being above either is the same."""
    with np.errstate(over="ignore"):
        nearest = dtype.numpy.type(number)
    return float(nearest if float(nearest) <= number else np.nextafter(nearest, dtype.numpy.type(-np.inf)))


def rounds_floats(op: Op, b: Builder) -> None:
    if op.input.dtype.is_float:
        b.rounds()


def is_half(value: Value) -> bool:
    return value.dtype.is_float and value.dtype.bits < 32


def widened(b: Builder, x: Value) -> Value:
    """Half precision as float32, in which runtimes take statistics, where the target can."""
    mixed = b.handler is None or b.handler.mixed_precision
    return b.cast(x, FLOAT) if is_half(x) and b.real is FLOAT and mixed else x


def wide_enough(b: Builder, x: Value, power: float, count: Dim) -> Value:
    """`x` in a type that holds a sum of `count` of its powers."""
    wide = widened(b, x)
    if is_half(wide) and not (
        isinstance(count, int) and b.range(x).magnitude <= (x.dtype.bounds[1] / max(count, 1)) ** (1 / power)
    ):
        raise Declined(f"a sum over {x.name!r} may overflow {x.dtype}", b.range_hint(x))
    return wide


def note_narrowing(op: Op, b: Builder) -> None:
    if op.input.dtype is DOUBLE:
        b.note("narrowed", f"{op.code} {op.label!r} is approximated to float32 precision")
