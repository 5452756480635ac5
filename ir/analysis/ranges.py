"""Range analysis: bounds, integrality, NaN and infinity for any value, worked out on demand."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from .. import intervals
from ..definition import Trait
from ..dims import is_static
from ..dtypes import DOUBLE, PLAIN, DType
from ..errors import Declined
from ..graph import Op, Value
from ..intervals import Range
from ..module import FINITE, Module
from ..payloads import Transposed
from ..predicates import is_float
from ..quoting import flag
from ..tensor import Tensor
from ..types import element_dtype
from .precision import Precision
from .tables import proved_table_sizes

_INF = math.inf
_LARGE = 1 << 18
_SMALL = 64  # elements, which are quicker to scan than to remember


class Ranges:
    """`ranges[value]` is the Range of a value of the module, at any depth.

    It starts from dtypes, constants, the module's grants and the tables that its indices have to fit.
    An input's default gives no facts.
    """

    def __init__(
        self, module: Module, producers: Mapping[Value, Op] | None = None, precision: Precision | None = None
    ) -> None:
        self._precision = precision or Precision()
        if producers is None:
            producers = {value: op for op in module.graph.walk() for value in op.results}
        self._producers = dict(producers)
        self._finite = FINITE in module.grants.assumptions
        self._known: dict[Value, Range] = {}
        self._narrowed: dict[Value, Range] = {}
        self._scanned: dict[object, Range] = {}  # by payload, since a weight is read under many shapes
        self._beneath: Ranges | None = None
        self._tables = proved_table_sizes(module.graph)
        for value in module.graph.inputs:
            default = module.graph.defaults.get(value)
            infinite = self._finite and default is not None and intervals.of_tensor(default).may_be_infinite
            self._known[value] = self._of_input(value, module.grants.ranges.get(value.name), infinite)

    def _of_input(self, value: Value, bounds: tuple[float, float] | None, infinite: bool) -> Range:
        dtype = element_dtype(value.type)
        found = intervals.of_dtype(dtype)
        if bounds is not None:
            found = self._computed(Range(*bounds, may_be_nan=False), dtype) if dtype in PLAIN else found
            found = found._replace(
                assumptions_used=frozenset({flag("--range", f"{value.name}={bounds[0]}:{bounds[1]}")})
            )
        return self._assumed(value, self._inside_tables(value, found), infinite)

    def _inside_tables(self, value: Value, found: Range) -> Range:
        if not (size := self._tables.get(value)):
            return found
        low, high = max(found.low, -size), min(found.high, size - 1)
        return found._replace(low=low, high=high) if low <= high else found

    def _computed(self, ideal: Range, dtype: DType | None) -> Range:
        return intervals.in_dtype(ideal, dtype and self._precision(dtype))

    def __getitem__(self, value: Value) -> Range:
        known = self._known
        pending = [value]
        while pending:
            current = pending[-1]
            if current in known:
                pending.pop()
                continue
            op = self._producers.get(current)
            if op is None and current.tensor is None and self._beneath is not None:
                known[current] = self._beneath[current]
            elif current.content and is_static(current.content):
                entries = [int(entry) for entry in current.content if isinstance(entry, int)]
                known[current] = intervals.whole(min(entries), max(entries))
            elif current.tensor is not None:
                found = self._of_constant(current)
                halved = current.dtype in self._precision.halved
                known[current] = self._computed(found, current.dtype) if halved else found
            elif op is None:  # an input of a body, into which anything may flow
                known[current] = self._assumed(current, intervals.of_dtype(element_dtype(current.type)), True)
            elif missing := [v for v in _sources(op) if v not in known and v.tensor is None]:
                pending += missing
            else:
                known[current] = self._of_result(op, current)
        return known[value]

    def _of_constant(self, value: Value) -> Range:
        assert value.tensor is not None
        payload = value.tensor.payload
        if value.tensor.size <= _SMALL:
            return intervals.of_tensor(value.tensor)
        if value.tensor.size > _LARGE and value.dtype.is_integer and value.dtype.bits <= 8:
            # quantized weights fill their type, so a scan tells nothing
            return intervals.of_dtype(value.dtype)
        while isinstance(payload, Transposed):  # the order of the elements does not matter
            payload = payload.source
        if payload not in self._scanned:
            self._scanned[payload] = intervals.of_tensor(Tensor(value.dtype, value.tensor.shape, payload))
        return self._scanned[payload]

    def ideal(self, op: Op, slot: int = 0) -> Range:
        """The range of a result in exact arithmetic, before it wraps or rounds."""
        assumptions_used: set[str] = set()

        def of(value: Value) -> Range:
            found = self[value]
            assumptions_used.update(found.assumptions_used)
            return found

        try:
            given = op.definition.ranges(op, of) if op.definition.ranges else []
        except (Declined, OverflowError, IndexError):
            given = []
        each_result = given if isinstance(given, list) else [given]
        known = slot < len(each_result) and each_result[slot].low <= each_result[slot].high
        return (each_result[slot] if known else intervals.ANYTHING)._replace(
            assumptions_used=frozenset(assumptions_used)
        )

    def _of_result(self, op: Op, value: Value) -> Range:
        dtype = element_dtype(value.type)
        ideal = self.ideal(op, op.outputs.index(value))
        found = self._computed(ideal, dtype)
        if dtype in self._precision.halved and found.may_be_infinite and not self._grows(op, ideal):
            found = intervals.in_dtype(ideal, dtype)
        if found != intervals.of_dtype(dtype):
            found = found._replace(assumptions_used=ideal.assumptions_used)
        if not self._finite or found.finite:
            return self._inside_tables(value, found)
        holds_constants = op.kind.function is not None or any(
            isinstance(each, Tensor) for each in op.attrs.values()
        )
        infinite = found.may_be_infinite and (
            holds_constants or any(self[source].may_be_infinite for source in _sources(op))
        )
        return self._assumed(value, found, infinite)

    def _grows(self, op: Op, ideal: Range) -> bool:
        """What is no larger than a finite operand is finite too, in whichever precision."""
        return all(ideal.magnitude > self[value].magnitude for value in filter(is_float, _sources(op)))

    def _assumed(self, value: Value, found: Range, infinity_flows_in: bool) -> Range:
        if not self._finite or found.finite or value.derived:
            return found
        dtype = element_dtype(value.type)
        least, most = (dtype if dtype and dtype.is_float else DOUBLE).bounds
        if infinity_flows_in:
            least, most = -_INF, _INF
        low, high = (min(max(end, least), most) for end in (found.low, found.high))
        return found._replace(
            low=low,
            high=high,
            may_be_nan=False,
            assumptions_used=found.assumptions_used | {f"--assume {FINITE}"},
        )

    def remember(self, op: Op) -> None:
        """Keep judging these results by `op`: what a lowering replaces it with is harder to bound."""
        for value in op.outputs:
            earlier = self._producers.get(value) if value else None
            if value is not None and (earlier is None or earlier.definition.ranges is None):
                self._producers[value] = op

    def first_producer(self, value: Value) -> Op | None:
        """The op by which a value is judged. It may since have been lowered."""
        return self._producers.get(value) or (self._beneath.first_producer(value) if self._beneath else None)

    def narrow(self, carrier: Value, other: Range) -> None:
        """Record that the elements of `carrier` are also in `other`, up to the sign of zeros."""
        if carrier.tensor is None:
            own = self[carrier]
            low, high = max(own.low, other.low), min(own.high, other.high)
            if low <= high and not math.isnan(low):
                integral, nan = own.integral or other.integral, own.may_be_nan and other.may_be_nan
                negative_zero = own.may_be_negative_zero and low <= 0 <= high
                self._known[carrier] = self._narrowed[carrier] = Range(
                    low, high, integral, nan, negative_zero, own.assumptions_used | other.assumptions_used
                )

    def beside(self, module: Module) -> Ranges:
        """Those of another module, for which the weights that both have are scanned once."""
        other = Ranges(module, precision=self._precision)
        other._scanned = self._scanned
        return other

    def layer(self) -> Ranges:
        """Ranges for values that may be thrown away. What is learnt of them leaves no trace here."""
        above = object.__new__(Ranges)
        above._finite, above._scanned, above._beneath = self._finite, self._scanned, self
        above._precision, above._tables = self._precision, self._tables
        above._producers, above._known, above._narrowed = {}, {}, {}
        return above

    def adopt(self, layer: Ranges | None, ops: Iterable[Op]) -> None:
        """Take over what a layer knows of the results of these ops."""
        for op in ops:
            for each in op.walk() if op.attrs.graphs else (op,):
                self.remember(each)
            if layer is not None and layer._narrowed:
                self._known.update((v, layer._narrowed[v]) for v in op.results if v in layer._narrowed)


def _sources(op: Op) -> list[Value]:
    if op.has(Trait.READS_ONLY_SHAPE):
        return []
    return op.operands + [value for graph in op.attrs.graphs for value in graph.outputs]
