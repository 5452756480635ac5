"""Seeded inputs that respect a module's shapes and grants, and that reach what its graph names."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxlower.backend import Feed, Padding
from onnxlower.ir import (
    FINITE,
    PLAIN,
    DType,
    Module,
    Op,
    TensorType,
    Trait,
    Value,
    element_dtype,
    is_static,
    shape_deciding_inputs,
    static,
    table_sizes,
    unknown_name,
)

from .shapes import Sizes, size_plans
from .values import EVERY_STYLE, Bounds, Drawer

STYLES = EVERY_STYLE[:4]
_MAX_CONSTANTS = 48  # with more, a small input would seldom hold each
_SMALL_CONSTANT = 16  # elements; a larger one is weights, and no threshold
_NEAR_ONE = (0.75, 1.25)
_LARGEST_CONSTANT = 1e20  # what is larger is a mask, or means "to the end"


def draw_feeds(module: Module, style: str, seed: int) -> Iterator[dict[str, Any]]:
    """Feeds that differ in their open dimensions and integers, to be tried until the model takes one."""
    source = FeedSource(module)
    return (feed for sizes in source.plans for feed in source.feeds(style, [seed], sizes))


class FeedSource:
    def __init__(self, module: Module, numbers: Sequence[float] = ()) -> None:
        self.module, self.numbers = module, numbers
        graph = module.graph
        self.plans = size_plans(module, graph.inputs)
        self.sizing = shape_deciding_inputs(graph) if _has_open_shapes(module) else []
        # A speed or scale near zero could make a result too large for memory.
        self.ranges: dict[str, Bounds] = {v.name: _NEAR_ONE for v in self.sizing if _is_few_floats(v)}
        self.ranges |= module.grants.ranges
        # In a padded model, the first feed fills every tensor.
        padding = Padding.of(module.metadata)
        sizes = {f"{dim}.size": most for dim, most in padding.bounds.items()} if padding else {}
        self.ranges |= {name: (0, most) for name, most in sizes.items()}
        self.full = {name: (most, most) for name, most in sizes.items()}
        self.tables = _table_sizes(module)
        self.masks = {v.name for v in _counted_masks(module) if self.ranges.get(v.name, (0, 1)) == (0, 1)}
        self.divides = any(
            op.has(Trait.CAN_FAIL) and op.has(Trait.BROADCASTS) and _is_integer(op.input)
            for op in graph.walk()
        )

    def feeds(self, style: str, seed: Sequence[int], sizes: Sizes) -> Iterator[dict[str, Any]]:
        """A feed, and then the same with integers of 0 and 1, since larger ones may not be valid."""
        if style not in EVERY_STYLE:
            raise unknown_name("style", style, EVERY_STYLE)
        graph, finite = self.module.graph, FINITE in self.module.grants.assumptions
        # Every other style leaves defaults in place, since a drawn shape or axis is rarely valid.
        inputs = [
            v
            for v in graph.inputs
            if v not in graph.defaults or (style == "wide" and graph.defaults[v].dtype.is_float)
        ]
        unbounded = [value for value in inputs if _is_integer(value) and value.name not in self.ranges]
        for tame in (False, True)[: 1 + bool(unbounded)]:
            drawer = Drawer(
                np.random.default_rng([*seed, EVERY_STYLE.index(style)]), style, sizes, finite, self.numbers
            )
            modest = replace(drawer, style=style if style in STYLES[:3] else "wide")
            feed = {
                value.name: (modest if value in self.sizing and value in unbounded else drawer).value(
                    value.type, (0, 1) if tame and value in unbounded else self._bounds(value, style)
                )
                for value in inputs
            }
            yield _with_whole_sequences(feed, self.masks, drawer.rng)

    def _bounds(self, value: Value, style: str) -> Bounds | None:
        dtype = element_dtype(value.type)
        if style == "plain" and value.name in self.full:
            return self.full[value.name]
        if value.name in self.ranges or dtype is None or not dtype.is_integer:
            return self.ranges.get(value.name)
        low, high = dtype.bounds
        if (size := self.tables.get(value)) and value not in self.sizing:
            return max(low, -size * (style in ("edges", "negative"))), min(high, size - 1)
        # The least integer divided by -1 stops the process.
        return (
            (low + 1, high)
            if self.divides and low < 0 and style == "extremes" and value not in self.sizing
            else None
        )


def _is_integer(value: Value) -> bool:
    dtype = element_dtype(value.type)
    return dtype is not None and dtype.is_integer


def _has_open_shapes(module: Module) -> bool:
    return not all(
        v.known_shape is not None and is_static(v.shape) for op in module.graph.walk() for v in op.results
    )


def _is_few_floats(value: Value) -> bool:
    shape = value.known_shape
    return shape is not None and value.dtype.is_float and is_static(shape) and math.prod(static(shape)) <= 4


def _table_sizes(module: Module) -> dict[Value, int]:
    """More than are proved: a feed that is not inside these is of little use."""
    return table_sizes(
        list(module.graph.walk()), bool, lambda op: op.has(Trait.REARRANGES) or op.has(Trait.CONVERTS)
    )


def _counted_masks(module: Module) -> set[Value]:
    """The inputs whose ones an op takes for the length of a sequence."""
    counted: set[Value | None] = set()
    for op in reversed(list(module.graph.walk())):
        counted.update(map(op.optional, op.definition.counting_slots))
        if not counted.isdisjoint(op.results) and op.inputs and not op.has(Trait.READS_ONLY_SHAPE):
            counted.update(op.operands[:1] * op.kind.standard)
    return {
        v for v in module.graph.inputs if v in counted and _is_integer(v) and len(v.known_shape or ()) == 2
    }


def _with_whole_sequences(
    feed: dict[str, Any], masks: Collection[str], rng: np.random.Generator
) -> dict[str, Any]:
    """Each mask has ones for the tokens so far, which are at least the new ones, and then padding."""
    tokens = [
        a.shape[1]
        for a in feed.values()
        if isinstance(a, np.ndarray) and a.ndim == 2 and a.dtype.kind in "iu"
    ]
    for name in sorted(feed.keys() & masks):
        batch, total = feed[name].shape
        least = min(tokens) if min(tokens) < total else min(1, total)
        feed[name] = (np.arange(total) < rng.integers(least, total, (batch, 1), endpoint=True)).astype(
            feed[name].dtype
        )
    return feed


def model_constants(*modules: Module) -> list[float]:
    """The numbers that the graphs name. Those that something is compared with come first."""
    ops = [op for module in modules for op in module.graph.walk()]
    ops.sort(
        key=lambda op: not (op.has(Trait.DECIDES) or (op.has(Trait.SELECTS) and op.has(Trait.ELEMENTWISE)))
    )
    numbers = dict.fromkeys(
        number for op in ops for number in _numbers(op) if 0 < abs(number) < _LARGEST_CONSTANT
    )
    return list(numbers)[:_MAX_CONSTANTS]


def _numbers(op: Op) -> Iterator[float]:
    for item in (*op.kind.defaults.values(), *op.attrs.values()):
        if isinstance(item, float) or (isinstance(item, tuple) and "." in op.code):
            yield from (
                each
                for each in (item if isinstance(item, tuple) else [item])[:_MAX_CONSTANTS]
                if isinstance(each, int | float)
            )
    for slot, value in enumerate(op.inputs):
        if value and value.tensor and value.dtype in PLAIN and value.tensor.size <= _SMALL_CONSTANT:
            if op.kind.operand(slot).role not in op.kind.parameter_roles:
                yield from value.tensor.array().ravel().tolist()


def restyled(feed: Feed, names: Collection[str], style: str, seed: int) -> Feed:
    """The feed with some of its floats drawn again."""
    drawer = Drawer(np.random.default_rng(seed), style, {}, False, ())
    floats = {name: feed[name] for name in names if feed[name].dtype.kind == "f"}
    return {
        **feed,
        **{name: drawer.value(TensorType(DType.of(a.dtype), a.shape), None) for name, a in floats.items()},
    }
