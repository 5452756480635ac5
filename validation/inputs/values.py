"""Seeded values for one input, in one of several styles."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxlower.backend import ExecutionError
from onnxlower.ir import BOOL, STRING, Array, ContainerType, DType, TensorType, Type

from .shapes import Sizes

Bounds = tuple[float, float]
# The mean and deviation of normal floats, for the styles that need no more.
_NORMAL = {
    "wide": (0, 3),
    "large": (0, 100),
    "huge": (0, 1e4),
    "tiny": (0, 1e-4),
    "minute": (0, 1e-9),
    "offset": (3e3, 1),
}
EVERY_STYLE = (
    *("plain", "wide", "edges", "extremes", "large", "huge", "tiny", "minute", "offset"),
    *("spread", "positive", "negative", "ties", "filled", "constants", "padded", "positions"),
)
# Of all the inputs of one feed. Drawing and comparing take some 60 bytes for each.
_MAX_ELEMENTS = 1 << 25
_FIRST_INEXACT = (2049, 2**24 + 1, -(2**24) - 1)  # the integers that float16 and float32 first lose
_SPREAD_DECADES = (-6, 4)  # from float16's subnormals to near its largest value
_UNBOUNDED_WIDTH, _NORMAL_WIDTH = 1e30, 8  # of a range: as good as none, and what a unit normal fills
_OFFSET_SHARE = 1e-3  # of a range, within which the style "offset" huddles
_LAST_POSITION = 5000  # beyond what float16 counts


@dataclass
class Drawer:
    rng: np.random.Generator
    style: str
    sizes: Sizes
    finite: bool
    numbers: Sequence[float]  # numbers that the graphs name
    drawn: int = 0

    def value(self, type_: Type | None, bounds: Bounds | None) -> Any:
        if isinstance(type_, TensorType):
            shape = [
                dim if isinstance(dim, int) else self.sizes[dim]
                for dim in ((3,) if type_.shape is None else type_.shape)
            ]
            self.drawn += math.prod(filter(None, shape))
            if self.drawn > _MAX_ELEMENTS:
                message = f"the inputs have more than {_MAX_ELEMENTS:,} elements, which is too many to draw; give --inputs"
                raise ExecutionError(message, unsupported=True)
            return self._tensor(type_.dtype, shape, bounds)
        if isinstance(type_, ContainerType) and type_.kind == "sequence":
            return [self.value(type_.element, bounds) for _ in range(2)]
        if isinstance(type_, ContainerType) and type_.kind == "optional":
            return self.value(type_.element, bounds)
        if isinstance(type_, ContainerType) and type_.kind == "map":
            return {str(i) if type_.key is STRING else i: float(self.rng.normal()) for i in range(3)}
        raise ExecutionError(f"no input of type {type_ or 'unknown'} can be drawn", unsupported=True)

    def _tensor(self, dtype: DType, shape: list[int], bounds: Bounds | None) -> Array:
        if dtype is STRING:
            return np.array(self.rng.choice(["0", "1", "2", "7"], shape), object)
        if dtype is BOOL or dtype.is_integer:
            return np.array(self._integers(dtype, shape, bounds)).astype(dtype.numpy)
        with np.errstate(all="ignore"):
            drawn = np.array(self._floats(dtype, shape, bounds)).astype(dtype.numpy)
        if bounds is not None:  # rounding to the dtype must not leave the range
            exact = drawn.astype(np.float64)
            inside = (exact >= bounds[0]) & (exact <= bounds[1])
            drawn = np.where(inside, drawn, drawn[inside][0] if inside.any() else drawn)
        return drawn

    def _among(self, items: Any, shape: list[int]) -> Any:
        """With few kinds in a tensor, each is likely to meet every value of the other inputs."""
        kinds = self.rng.permutation(items)[: 1 if self.style == "filled" else None]
        return (
            np.resize(kinds, shape)
            if self.style == "constants" and np.prod(shape) < 4 * len(kinds)
            else self.rng.choice(kinds, shape)
        )

    def _integers(self, dtype: DType, shape: list[int], bounds: Bounds | None) -> Any:
        low, high = map(int, bounds or dtype.bounds)
        style, wide = self.style, np.int64 if low < 0 else np.uint64

        def among(*items: int) -> Any:
            return self._among(
                np.array([each for each in dict.fromkeys(items) if low <= each <= high] or [low], wide), shape
            )

        if style == "extremes" or (bounds and style == "edges"):
            return among(low, high, low + 1, high - 1, 0, 1, -1, *_FIRST_INEXACT)
        if style in ("constants", "filled"):
            return among(0, 1, *(int(number) + step for number in self.numbers for step in (0, -1, 1)))
        if style == "padded" and shape and (bounds is None or (low, high) == (0, 1)):
            kept = np.arange(shape[-1]) < self.rng.integers(
                1, max(1, shape[-1] - 1), (*shape[:-1], 1), endpoint=True
            )
            return kept[..., :: self.rng.choice([1, -1])]
        # Without a range, an integer is likely to be an index or a mask.
        reach = {
            "wide": (0, 9),
            "edges": (-2, 2),
            "negative": (-9, 0),
            "large": (-200, 200),
            "positions": (0, _LAST_POSITION),
        }
        least, most = (low, high) if bounds else reach.get(style, (0, 1))
        return self.rng.integers(max(low, least), min(high, most), shape, wide, endpoint=True)

    def _floats(self, dtype: DType, shape: list[int], bounds: Bounds | None) -> Any:
        least, most = dtype.bounds
        low, high = (max(bounds[0], least), min(bounds[1], most)) if bounds else (least, most)
        style, rng, ends = (
            self.style,
            self.rng,
            [low, high] if bounds and high - low < _UNBOUNDED_WIDTH else [],
        )
        drawn = self._ordinary(shape, low, high, bounded=bool(ends))
        if style == "spread":
            drawn *= 10 ** rng.uniform(*_SPREAD_DECADES, shape)
        elif style in ("positive", "negative"):
            drawn = np.copysign(drawn, 1 if style == "positive" else -1)
        elif style == "ties":
            drawn = np.round(drawn) * rng.choice([1, 0.5, 0.3])
        elif style in ("constants", "filled"):
            drawn = self._among(self._around_constants(dtype), shape)
        elif style in ("edges", "extremes"):
            numbers = [
                number for number in (0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 2.0, *ends) if low <= number <= high
            ] or [low]
            if style == "extremes" and not bounds and not self.finite:
                numbers += [np.inf, -np.inf, np.nan]
            return np.where(rng.random(shape) < 0.5, rng.choice(numbers, shape), np.clip(drawn, low, high))
        return np.clip(drawn, low, high)

    def _ordinary(self, shape: list[int], low: float, high: float, bounded: bool) -> Any:
        """Normal, unless little of that would lie within the bounds."""
        style = self.style
        if bounded and style == "offset":  # huddled at the upper end, where a variance loses its digits
            width = (high - low) * _OFFSET_SHARE
            return self.rng.normal(high - width, width / 3, shape)
        narrow = high - low < _NORMAL_WIDTH or low > -1 or high < 1
        if bounded and (
            style == "wide" or (narrow and style in ("plain", "edges", "extremes", "padded", "positions"))
        ):
            return self.rng.uniform(low, high, shape)
        return self.rng.normal(*_NORMAL.get(style, (0, 1)), shape)

    def _around_constants(self, dtype: DType) -> Array:
        """Each number itself, its neighbours, and values well to either side."""
        numbers = np.array([0, 1, *self.numbers], np.float64).astype(dtype.numpy).astype(np.float64)
        factors = [1, 1, 1 + dtype.epsilon, 1 - dtype.epsilon, 1.01, 0.99, 2, -1]
        return np.concatenate([numbers[:1], np.outer(numbers[1:], factors).ravel()])
