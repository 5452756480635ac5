"""How far apart two results are."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxlower.ir import Array, DType

# Values beyond this are masks. They would hide every error if they set the scale.
_MASK = 1e30
_HALF_MAX = 65504.0


@dataclass(frozen=True, slots=True)
class Tolerance:
    """An element may be off by `relative` times the sum of its own size and the tensor's scale."""

    relative: float = 1e-3
    coarse: bool = False  # quantized or half precision: the scale is the peak, and ties may flip
    signed_zeros: bool = False  # whether 0.0 and -0.0 differ


@dataclass(frozen=True, slots=True)
class Difference:
    """The largest errors in one result. `fault` is empty if it is within the tolerance."""

    name: str
    absolute: float = 0.0
    relative: float = 0.0  # to the largest finite expected value
    index: tuple[int, ...] = ()
    fault: str = ""


def compare(name: str, expected: Any, actual: Any, tolerance: Tolerance) -> Difference:
    if isinstance(expected, dict) and isinstance(actual, dict) and expected.keys() == actual.keys():
        expected, actual = (np.array([each[key] for key in expected]) for each in (expected, actual))
    if isinstance(expected, list) and isinstance(actual, list):
        if len(expected) != len(actual):
            return _unlike(name, f"has {len(actual)} elements, expected {len(expected)}")
        parts = [compare(name, *pair, tolerance) for pair in zip(expected, actual, strict=True)]
        parts = [replace(part, index=(i, *part.index)) for i, part in enumerate(parts)]
        return worst(parts) if parts else Difference(name)
    if any(each is None or isinstance(each, list | dict) for each in (expected, actual)):
        same = expected is None and actual is None
        return Difference(name) if same else _unlike(name, "is another kind of value")
    want, got = np.asarray(expected), np.asarray(actual)
    dtype = DType.of(want.dtype)
    if (dtype, want.shape) != (DType.of(got.dtype), got.shape):
        return _unlike(name, f"is {DType.of(got.dtype)}{list(got.shape)}, expected {dtype}{list(want.shape)}")
    if not want.size:
        return Difference(name)
    with np.errstate(all="ignore"):
        if dtype.is_float:
            return _compare_floats(name, want.astype(np.float64), got.astype(np.float64), dtype, tolerance)
        return _compare_exactly(name, want, got, tolerance)


def worst(differences: list[Difference]) -> Difference:
    return max(differences, key=lambda each: (bool(each.fault), each.relative))


def _unlike(name: str, fault: str) -> Difference:
    return Difference(name, math.inf, math.inf, (), fault)


def _compare_exactly(name: str, want: Array, got: Array, tolerance: Tolerance) -> Difference:
    wrong = np.asarray(want != got)
    if not wrong.any():
        return Difference(name)
    if want.dtype.kind in "OSUc":
        return _measured(name, want, got, np.where(wrong, np.inf, 0), wrong, 1.0)
    error = np.maximum(np.abs(want.astype(np.float64) - got.astype(np.float64)), wrong)
    peak = float(np.abs(want.astype(np.float64)).max())
    one_step = want.dtype.itemsize <= 2 and want.dtype.kind != "b" and error.max() <= 1
    forgiven = tolerance.coarse and (one_step or wrong.mean() <= 0.05)
    return _measured(name, want, got, error, wrong & (not forgiven), peak)


def _compare_floats(name: str, want: Array, got: Array, dtype: DType, tolerance: Tolerance) -> Difference:
    same = (want == got) | (np.isnan(want) & np.isnan(got))
    if tolerance.coarse:  # a mask that was saturated is still a mask
        same |= (np.abs(want) > _MASK) & np.isfinite(want) & (got * np.sign(want) >= _HALF_MAX / 2)
    error = np.where(same, 0, np.nan_to_num(np.abs(want - got), nan=np.inf, posinf=np.inf))
    size = np.where(np.isfinite(want), np.abs(want), 0)
    ordinary = size[size < _MASK]
    peak = float(ordinary.max(initial=0))
    relative = max(tolerance.relative, 4 * dtype.epsilon) if tolerance.relative else 0.0
    if tolerance.coarse or dtype.epsilon > 1e-4:
        allowed = relative * np.maximum(size, peak)
    else:
        allowed = relative * (size + (ordinary.mean() if ordinary.size else 0))
    # Near zero, approximations of the same function differ by a few steps of 1.0.
    wrong = error > allowed + (min(relative, 4 * dtype.epsilon) if peak < 1e-2 else 0)
    if tolerance.signed_zeros and not wrong.any():
        wrong = (want == 0) & (got == 0) & (np.signbit(want) != np.signbit(got))
    return _measured(name, want, got, error, wrong, peak)


def _measured(name: str, want: Array, got: Array, error: Array, wrong: Array, peak: float) -> Difference:
    position = int(np.argmax(np.where(wrong, error, -1) if wrong.any() else error))
    index = tuple(map(int, np.unravel_index(position, want.shape)))
    largest, fault = float(error.max()), ""
    if wrong.any():
        fault = f"{int(wrong.sum())} of {wrong.size} differ; at {list(index)} it is {got[index]}, expected {want[index]}"
    return Difference(name, largest, largest / peak if peak else largest, index, fault)
