"""Helpers for rules that have to mind the ends of a float type."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from onnxlower.ir import DOUBLE, FLOAT, Dim, DType, Op, Value, require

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


def is_half(b: Builder, value: Value) -> bool:
    return value.dtype.is_float and b.precision(value).bits < 32


def require_full(b: Builder, x: Value) -> None:
    """For a lowering that counts on the digits and exponents of its type, so that its ops must not be narrowed."""
    require(x.dtype.is_float and not is_half(b, x), "it needs the digits and exponents of float32")
    if x.dtype is DOUBLE and b.handler:
        kept = all(b.handler.is_dtype_supported(code, "A", DOUBLE) for code in ("Add", "Mul"))
        require(kept, "it needs the digits and exponents of float64, which the target would narrow")


def largest(b: Builder, x: Value) -> float:
    return b.precision(x).bounds[1]


def widened(b: Builder, x: Value) -> Value:
    """Half precision as float32, in which runtimes take statistics, where the target can."""
    return b.cast(x, FLOAT) if is_half(b, x) and b.can_widen else x


def may_overflow(b: Builder, x: Value, count: Dim, power: float = 1) -> bool:
    """Whether half precision may not hold a sum of `count` powers of x."""
    if not is_half(b, x):
        return False
    return not (
        isinstance(count, int) and b.range(x).magnitude <= (largest(b, x) / max(count, 1)) ** (1 / power)
    )


def note_narrowing(op: Op, b: Builder) -> None:
    if op.input.dtype is DOUBLE:
        b.note("narrowed", f"{op.code} {op.label!r} is approximated to float32 precision")
