"""Seeded inputs that respect a module's shapes and ranges."""

from __future__ import annotations

import math
import os
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from onnxlower.ir import (
    BOOL,
    FINITE,
    STRING,
    Array,
    ContainerType,
    DType,
    InputError,
    Module,
    Symbolic,
    TensorType,
    Type,
    Value,
    element_dtype,
    is_static,
    static,
    unknown_name,
)

from ..plans.shape_constants import shape_deciding_inputs
from ..runtime.interface import ExecutionError, Feed

Bounds = tuple[float, float]
STYLES = ("plain", "wide", "edges", "extremes")
# Sizes to try for open dimensions: (the first axis, the others). Models constrain them silently.
_SIZES = ((2, 3), (1, 32), (1, 1), (2, 2), (1, 224))
_MAX_ELEMENTS = 1 << 28


def draw_feeds(module: Module, style: str, seed: int) -> Iterator[dict[str, Any]]:
    """Feeds that differ in their open dimensions and integers, to be tried until the model takes one."""
    graph = module.graph
    # Every other style leaves defaults in place, since a drawn shape or axis is rarely valid.
    inputs = [
        value
        for value in graph.inputs
        if value not in graph.defaults or (style == "wide" and graph.defaults[value].dtype.is_float)
    ]
    fixed = all(value.known_shape is not None and is_static(value.shape) for value in inputs)
    # A speed or scale near zero could make a result too large for memory.
    scales = (
        [v for v in shape_deciding_inputs(graph) if _is_few_floats(v)] if _has_open_shapes(module) else []
    )
    ranges: dict[str, Bounds] = {value.name: (0.75, 1.25) for value in scales} | module.grants.ranges
    # An integer without a range is often an index, so larger ones may not be valid.
    tame: dict[str, Bounds] = {
        v.name: (0, 1) for v in inputs if (dtype := element_dtype(v.type)) and dtype.is_integer
    } | ranges
    for sizes in _SIZES[:1] if fixed else _SIZES:
        for bounds in [ranges] if style == "plain" or tame == ranges else [ranges, tame]:
            drawer = _Drawer(np.random.default_rng([seed, STYLES.index(style)]), style, sizes)
            drawer.finite = FINITE in module.grants.assumptions
            yield {v.name: drawer.value(v.type, bounds.get(v.name)) for v in inputs}


def _has_open_shapes(module: Module) -> bool:
    return not all(
        v.known_shape is not None and is_static(v.shape) for op in module.graph.ops for v in op.results
    )


def _is_few_floats(value: Value) -> bool:
    shape = value.known_shape
    return shape is not None and value.dtype.is_float and is_static(shape) and math.prod(static(shape)) <= 4


class _Drawer:
    def __init__(self, rng: np.random.Generator, style: str, sizes: tuple[int, int]) -> None:
        self.rng, self.style, self.sizes, self.finite = rng, style, sizes, False
        self.chosen: dict[Symbolic, int] = {}

    def value(self, type_: Type | None, bounds: Bounds | None) -> Any:
        if isinstance(type_, TensorType):
            dims = (3,) if type_.shape is None else type_.shape
            shape = [
                dim if isinstance(dim, int) else self.chosen.setdefault(dim, self.sizes[axis > 0])
                for axis, dim in enumerate(dims)
            ]
            if np.prod(shape, dtype=float) > _MAX_ELEMENTS:
                raise ExecutionError(f"an input of shape {shape} is too large to draw", unsupported=True)
            return self.tensor(type_.dtype, shape, bounds)
        if isinstance(type_, ContainerType) and type_.kind == "sequence":
            return [self.value(type_.element, bounds) for _ in range(2)]
        if isinstance(type_, ContainerType) and type_.kind == "optional":
            return self.value(type_.element, bounds)
        if isinstance(type_, ContainerType) and type_.kind == "map":
            return {str(i) if type_.key is STRING else i: float(self.rng.normal()) for i in range(3)}
        raise ExecutionError(f"no input of type {type_ or 'unknown'} can be drawn", unsupported=True)

    def tensor(self, dtype: DType, shape: list[int], bounds: Bounds | None) -> Array:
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

    def _integers(self, dtype: DType, shape: list[int], bounds: Bounds | None) -> Any:
        low, high = map(int, bounds or dtype.bounds)
        wide = np.int64 if low < 0 else np.uint64
        if self.style == "extremes" or (bounds and self.style == "edges"):
            marks = [low, high, low + 1, high - 1, 0, 1, -1, 2049, 2**24 + 1, -(2**24) - 1]
            return self.rng.choice(np.array([m for m in marks if low <= m <= high], wide), shape)
        if bounds is None:  # likely an index or a mask
            low, high = {"plain": (0, 1), "wide": (0, min(high, 9)), "edges": (max(low, -2), min(high, 2))}[
                self.style
            ]
        return self.rng.integers(low, high, shape, wide, endpoint=True)

    def _floats(self, dtype: DType, shape: list[int], bounds: Bounds | None) -> Any:
        least, most = dtype.bounds
        low, high = (max(bounds[0], least), min(bounds[1], most)) if bounds else (least, most)
        if bounds and (high - low < 8 or low > -1 or high < 1 or self.style == "wide") and high - low < 1e30:
            drawn = self.rng.uniform(low, high, shape)
        else:
            drawn = np.clip(self.rng.normal(0, 3 if self.style == "wide" else 1, shape), low, high)
        if self.style in ("plain", "wide"):
            return drawn
        marks = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 2.0, *([low, high] if bounds and high - low < 1e30 else [])]
        marks = [mark for mark in marks if low <= mark <= high] or [low]
        if self.style == "extremes" and not bounds and not self.finite:
            marks += [np.inf, -np.inf, np.nan]
        return np.where(self.rng.random(shape) < 0.5, self.rng.choice(marks, shape), drawn)


def read_feed(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            raise InputError(f"{path} holds one array without a name; save the inputs with numpy.savez")
        with loaded:
            return dict(loaded)
    except InputError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot read the inputs in {path}: {error}") from None


def conformed(module: Module, feed: Feed) -> dict[str, Any]:
    """A user's feed in the model's dtypes. Raises InputError if it does not fit the inputs."""
    inputs = {value.name: value for value in module.graph.inputs}
    for name in feed.keys() - inputs.keys():
        raise unknown_name("input", name, inputs)
    result = dict(feed)
    for name, value in inputs.items():
        if name not in feed and value not in module.graph.defaults:
            raise InputError(f"the given inputs lack {name!r}")
        if name in feed and isinstance(value.type, TensorType):
            array, shape = np.asarray(feed[name]), value.known_shape
            if array.dtype.kind == "V" and array.itemsize == value.dtype.numpy.itemsize:
                array = array.view(value.dtype.numpy)  # how .npz keeps the types that numpy lacks
            fits = shape is None or (
                len(shape) == array.ndim
                and all(not isinstance(d, int) or d == n for d, n in zip(shape, array.shape, strict=True))
            )
            text = array.dtype.kind in "OSU"
            if fits and text == (value.dtype is STRING):
                result[name] = array.astype(value.dtype.numpy)
                fits = value.dtype.is_float or text or np.array_equal(result[name], array)
            if not fits or text != (value.dtype is STRING):
                raise InputError(
                    f"input {name!r} is {value.type}, but was given {array.dtype}{list(array.shape)}"
                )
    return result
