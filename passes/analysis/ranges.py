"""Range analysis: bounds, integrality, NaN and infinity for any value, worked out on demand."""

from __future__ import annotations

import math
from collections.abc import Mapping

from onnxlower.ir import DOUBLE, FINITE, PLAIN, Module, Op, Value, element_dtype, is_static

from . import interval
from .interval import INF, Range
from .transfer import ideal_range

_NEEDS_NO_OPERANDS = frozenset({"Shape", "Size", "ArgMax", "ArgMin", "NonZero"})


class Ranges:
    """`ranges[value]` is the Range of a value of the module, at any depth.

    It starts from dtypes, constants and the module's grants. An input's default gives no facts.
    """

    def __init__(self, module: Module, producers: Mapping[Value, Op] | None = None) -> None:
        if producers is None:
            producers = {value: op for op in module.graph.walk() for value in op.results}
        self._producers = producers
        self._first_producers: dict[Value, Op] = {}
        self._finite = FINITE in module.grants.assumptions
        self._known: dict[Value, Range] = {}
        self._scanned: dict[object, Range] = {}
        for value in module.graph.inputs:
            default = module.graph.defaults.get(value)
            infinite = self._finite and default is not None and interval.of_tensor(default).may_be_infinite
            self._known[value] = self._of_input(value, module.grants.ranges.get(value.name), infinite)

    def _of_input(self, value: Value, bounds: tuple[float, float] | None, infinite: bool) -> Range:
        dtype = element_dtype(value.type)
        found = interval.of_dtype(dtype)
        if bounds is not None:
            found = interval.in_dtype(Range(*bounds, may_be_nan=False), dtype) if dtype in PLAIN else found
            found = found._replace(grounds=frozenset({f"--range {value.name}={bounds[0]}:{bounds[1]}"}))
        return self._assumed(value, found, infinite)

    def __getitem__(self, value: Value) -> Range:
        known = self._known
        pending = [value]
        while pending:
            current = pending[-1]
            if current in known:
                pending.pop()
                continue
            op = self._first_producers.get(current) or self._producers.get(current)
            if current.content and is_static(current.content):
                entries = [int(entry) for entry in current.content if isinstance(entry, int)]
                known[current] = interval.integers(min(entries), max(entries))
            elif current.tensor is not None:
                known[current] = self._of_constant(current)
            elif op is None:  # an input of a body, into which anything may flow
                known[current] = self._assumed(current, interval.of_dtype(element_dtype(current.type)), True)
            elif missing := [v for v in _sources(op) if v not in known and v.tensor is None]:
                pending += missing
            else:
                known[current] = self._of_result(op, current)
        return known[value]

    def _of_constant(self, value: Value) -> Range:
        assert value.tensor is not None
        payload = value.tensor.payload
        while hasattr(payload, "perm"):  # the order of the elements does not matter
            payload = payload.source  # type: ignore[attr-defined]
        if payload not in self._scanned:
            tensor = type(value.tensor)(value.dtype, value.tensor.shape, payload)
            self._scanned[payload] = interval.of_tensor(tensor)
        return self._scanned[payload]

    def ideal(self, op: Op, slot: int = 0) -> Range:
        """The range of a result in exact arithmetic, before it wraps or rounds."""
        grounds: set[str] = set()

        def of(value: Value) -> Range:
            found = self[value]
            grounds.update(found.grounds)
            return found

        return ideal_range(op, slot, of)._replace(grounds=frozenset(grounds))

    def _of_result(self, op: Op, value: Value) -> Range:
        dtype = element_dtype(value.type)
        ideal = self.ideal(op, op.outputs.index(value))
        found = interval.in_dtype(ideal, dtype)
        if found != interval.of_dtype(dtype):
            found = found._replace(grounds=ideal.grounds)
        if not self._finite or found.finite:
            return found
        holds_constants = op.kind.function is not None or op.code == "ConstantOfShape"
        infinite = found.may_be_infinite and (
            holds_constants or any(self[source].may_be_infinite for source in _sources(op))
        )
        return self._assumed(value, found, infinite)

    def _assumed(self, value: Value, found: Range, infinity_flows_in: bool) -> Range:
        if not self._finite or found.finite:
            return found
        dtype = element_dtype(value.type)
        least, most = (dtype if dtype and dtype.is_float else DOUBLE).bounds
        if infinity_flows_in:
            least, most = -INF, INF
        low, high = (min(max(end, least), most) for end in (found.low, found.high))
        return found._replace(
            low=low, high=high, may_be_nan=False, grounds=found.grounds | {f"--assume {FINITE}"}
        )

    def remember(self, op: Op) -> None:
        """Keep judging these results by `op`: what a lowering replaces it with is harder to bound."""
        for value in op.results:
            self._first_producers.setdefault(value, op)

    def equate(self, carrier: Value, original: Value) -> None:
        """Record that `carrier` holds the same numbers as `original`, up to the sign of zeros."""
        if carrier.tensor is None:
            own, other = self[carrier], self[original]
            low, high = max(own.low, other.low), min(own.high, other.high)
            if low <= high and not math.isnan(low):
                integral, nan = own.integral or other.integral, own.may_be_nan and other.may_be_nan
                negative_zero = own.may_be_negative_zero and low <= 0 <= high
                self._known[carrier] = Range(
                    low, high, integral, nan, negative_zero, own.grounds | other.grounds
                )


def _sources(op: Op) -> list[Value]:
    if op.code in _NEEDS_NO_OPERANDS:
        return []
    return op.operands + [value for graph in op.attrs.graphs for value in graph.outputs]
