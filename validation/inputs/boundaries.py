"""Finds feeds that put an inner value just to either side of what the graph compares it with."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np

from onnxlower.backend import ExecutionError, Executor, Feed, opened
from onnxlower.ir import BOOL, PLAIN, Array, Module, Trait, Value, element_dtype, with_outputs

_MAX_GATES = 6  # each costs a bisection, and a model's layers repeat their thresholds
_HALVINGS = 32  # enough to reach neighbouring float32 values
# After so many halvings both ends are kept. The last may be a near-tie, so earlier ones are needed too.
_KEPT = (6, 11, 16, 21, _HALVINGS)


def _gates(module: Module) -> list[tuple[Value, Value]]:
    """Pairs of values whose order changes what the model does. Those that steer an If come first."""
    graph, found = module.graph, []
    visible = {*graph.inputs, *(value for op in graph.ops for value in op.results)}
    conditions = {op.input for op in graph.walk() if op.has(Trait.CONTROL_FLOW) and op.optional(0)}
    for op in sorted(graph.walk(), key=lambda op: conditions.isdisjoint(op.results)):
        if op.has(Trait.COMPARES) or (
            op.has(Trait.SELECTS) and op.has(Trait.OPEN_ON_NAN) and op.has(Trait.ELEMENTWISE)
        ):
            found += [(op.input, other) for other in op.operands[1:]]
    return [
        pair
        for pair in found
        if all(
            element_dtype(each.type) in PLAIN - {BOOL} and (each.tensor or each in visible) for each in pair
        )
        and not all(each.tensor for each in pair)
    ][:_MAX_GATES]


def boundary_inputs(module: Module, feeds: Sequence[Feed], executor: Executor) -> Iterator[Feed]:
    """For each gate that `feeds` pass on both sides, feeds from a bisection between two of them."""
    if not (gates := _gates(module)):
        return
    with ExitStack() as stack, suppress(ExecutionError):
        run = opened(with_outputs(module, [value for gate in gates for value in gate]), executor, stack)

        def sides(feed: Feed) -> list[Array]:
            arrays = run(feed)
            return [
                np.ravel((left > right).astype(int) - (left < right))
                for left, right in zip(arrays[::2], arrays[1::2], strict=True)
            ]

        seen = [(feed, sides(feed)) for feed in feeds if all(map(_is_finite, feed.values()))]
        for gate in range(len(gates)):
            if straddle := _straddling([(feed, found[gate]) for feed, found in seen]):
                with suppress(ExecutionError, IndexError):
                    yield from _bisected(*straddle, lambda feed, gate=gate: sides(feed)[gate])  # type: ignore[misc]


def _is_finite(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.dtype.kind in "biuf" and bool(np.isfinite(item).all())


def _straddling(seen: Sequence[tuple[Feed, Array]]) -> tuple[Feed, Feed, int] | None:
    """Two feeds of one shape, and an element that is below the gate in the first and above it in the second."""
    for below, low in (each for each in seen if (each[1] < 0).any()):
        for above, high in seen:
            alike = low.shape == high.shape and all(
                below[name].shape == above.get(name, below[name]).shape for name in below
            )
            if (
                alike
                and below.keys() == above.keys()
                and (crossing := np.flatnonzero((low < 0) & (high > 0))).size
            ):
                return below, above, int(crossing[0])
    return None


def _bisected(below: Feed, above: Feed, element: int, sides: Callable[[Feed], Array]) -> Iterator[Feed]:
    for step in range(1, _HALVINGS + 1):
        middle = {name: _halfway(below[name], above[name]) for name in below}
        if not (side := sides(middle)[element]):
            yield middle
        below, above = (middle, above) if side <= 0 else (below, middle)
        if step in _KEPT:
            yield from (below, above)


def _halfway(one: Array, other: Array) -> Array:
    if one.dtype.kind == "b":
        return one
    middle = one / 2 + other / 2 if one.dtype.kind == "f" else one // 2 + other // 2 + (one & other & 1)
    return np.asarray(np.clip(middle, np.minimum(one, other), np.maximum(one, other)), one.dtype)
