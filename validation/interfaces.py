"""How the result is fed and read in the place of the original: around edge adapters, and with padding."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxlower.backend import BoundExceeded, Feed, Padding, adapt, corner, io_recipe
from onnxlower.ir import FLOAT16, HALF, Array, Module

_LARGE_INTEGER = 10**9


class Incompatible(Exception):
    """The result cannot stand in for the original: it has another interface, or fails where that runs."""


class Interface:
    def __init__(self, original: Module, result: Module) -> None:
        self.original, self.result = original, result
        self.recipe = io_recipe(result) if io_recipe(original) != io_recipe(result) else None
        self.padding = None if Padding.of(original.metadata) else Padding.of(result.metadata)

    def fed(self, feed: Feed) -> Feed:
        feed = self.padding.pad(feed, self._junk) if self.padding else feed
        return adapt(self.recipe["inputs"], feed) if self.recipe else feed

    def _junk(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """As large as the caller may make it."""
        shares = np.random.default_rng(shape).uniform(-1, 1, shape)
        if dtype.kind == "b":
            return shares > 0
        if dtype.kind in "iu":
            return np.asarray(
                (np.abs(shares) if dtype.kind == "u" else shares) * min(np.iinfo(dtype).max, _LARGE_INTEGER),
                dtype,
            )
        wide = dtype.kind == "f" and HALF not in self.result.grants.precision
        return np.asarray(shares * float(np.finfo(dtype).max if wide else FLOAT16.bounds[1]), dtype)

    def named(self, results: list[Any]) -> Mapping[str, Any]:
        """Still padded."""
        named = dict(zip((port.name for port in self.result.graph.ports), results, strict=True))
        return adapt(self.recipe["outputs"], named) if self.recipe else named

    def read(self, results: list[Any]) -> list[Any]:
        """As the original lists them."""
        named = self.named(results)
        if self.padding:
            try:
                whole, named = named, self.padding.crop(named)
            except BoundExceeded:
                raise Incompatible("it says that a bound is exceeded, and none is") from None
            if leaky := next((name for name in named if _has_junk(whole[name], named[name])), None):
                raise Incompatible(f"the padding of {leaky!r} is not zero")
        return [named[port.name] for port in self.original.graph.ports]

    def require_same_names(self) -> None:
        """Inputs are fed by name, but outputs come back as a list."""
        if self.recipe:
            return
        old, new = ([value.name for value in each.graph.inputs] for each in (self.original, self.result))
        old += [f"{dim}.size" for dim in self.padding.bounds] if self.padding else []
        if set(old) != set(new):
            raise Incompatible(f"the inputs are {new}, expected {old}")
        old, new = ([port.name for port in each.graph.ports] for each in (self.original, self.result))
        if old != (new[: len(old)] if self.padding else new):
            raise Incompatible(f"the outputs are {new}, expected {old}")


def _has_junk(whole: Array, true: Array) -> bool:
    beyond = np.ones(np.shape(whole), bool)
    beyond[corner(np.shape(true))] = False
    return bool(np.asarray(whole)[beyond].astype(bool).any())
