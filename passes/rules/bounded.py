"""numpy's ways to make an array from sizes, for rules. A size from a model may be anything, so these decline first."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxlower.ir import Array, require

MAX_ELEMENTS = 1 << 25


def _require(count: float) -> None:
    require(count <= MAX_ELEMENTS, f"it needs a table of more than {MAX_ELEMENTS:,} elements")


def arange(*bounds: int, dtype: Any = None) -> Array:
    span = range(*bounds)
    _require((span.stop - span.start) / span.step)
    return np.arange(*bounds, dtype=dtype)


def full(shape: int | Sequence[int], item: Any, dtype: Any = None) -> Array:
    _require(math.prod(max(1, int(size)) for size in (shape if isinstance(shape, Sequence) else [shape])))
    return np.full(shape, item, dtype)


def zeros(shape: int | Sequence[int], dtype: Any = float) -> Array:
    return full(shape, 0, dtype)


def ones(shape: int | Sequence[int], dtype: Any = float) -> Array:
    return full(shape, 1, dtype)
