"""Which floats stand for integers, such as positions and time stamps. Half precision must not round those."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ..definition import Trait
from ..dtypes import BOOL, FLOAT16
from ..graph import Graph, Op, Value
from ..module import Module
from ..payloads import Array
from ..predicates import is_float, term_count
from ..types import element_dtype


class Counting:
    """Found by data flow alone, so that no range has to be known.

    A flag is 0 or 1, in any type. A count is a float made from other integers and constants. What is made from
    a count and from data matters only on its way to an op that magnifies an error, such as Cos or ArgMax.
    """

    def __init__(self, module: Module, earlier: Counting | None = None) -> None:
        """What `earlier` found still holds, though the Casts that told it may have cancelled since."""
        self._told = _names(earlier._counts if earlier else ())
        ranges = module.grants.ranges
        self.flags = {
            value
            for value in module.graph.inputs
            if value.name in ranges
            and not is_float(value)
            and 0 <= ranges[value.name][0] <= ranges[value.name][1] <= 1
        }
        self._masks: set[Value] = set()  # made from flags and constants, element by element
        self._counts: set[Value] = set()
        self._mixed: set[Value] = set()
        self.ops: set[Op] = set()  # those that compute on counts
        for op in module.graph.ops:
            self._follow(op)
        self._mark(module.graph, set())
        if earlier:  # the counts that an op read may have been folded into a constant
            made = _names(value for op in earlier.ops for value in op.results)
            self.ops.update(op for op in module.graph.walk() if made & _names(op.results))

    def _mark(self, graph: Graph, sensitive: set[Value]) -> None:
        """Backwards from each op that magnifies an error."""
        for op in reversed(graph.ops):
            for body in op.attrs.graphs:
                sensitive.update(inner for inner, outer in _yielded(op, body) if outer in sensitive)
                self._mark(body, sensitive)
                sensitive.update(outer for outer, inner in _passed(op, body) if inner in sensitive)
            if _magnifies(op) or not sensitive.isdisjoint(op.results):
                if sources := [v for v in op.operands if v in self._mixed or v in self._counts]:
                    self.ops.add(op)
                    sensitive.update(sources)

    def is_mask(self, value: Value) -> bool:
        return value in self._masks or value in self.flags or element_dtype(value.type) is BOOL

    def _follow(self, op: Op) -> None:
        results = [value for value in op.results if is_float(value)]
        if op.attrs.graphs:
            for body in op.attrs.graphs:
                self._follow_body(op, body)
        elif self._told & _names(op.results):
            self._count(op, results)
        elif op.has(Trait.CONVERTS) and not is_float(op.input):
            if self.is_mask(op.input):
                self.flags.update(op.results)
            elif results:
                self._count(op, results)
        elif op.has(Trait.REARRANGES) and op.input in self.flags:
            self.flags.update(op.results)
        elif not op.has(Trait.QUANTIZES) and not op.has(Trait.READS_ONLY_SHAPE):
            self._follow_floats(op, results)

    def _follow_body(self, op: Op, body: Graph) -> None:
        self._pass_on(_passed(op, body))
        while True:
            for each in body.ops:
                self._follow(each)
            starts = {inner: outer for outer, inner in _passed(op, body)}
            carried = [(made, taken) for made, taken in _carried(op, body) if is_float(taken)]
            counters = {
                taken
                for made, taken in carried
                if taken not in self._counts and starts[taken].tensor and _are_whole([starts[taken]])
                if self._stays_whole(body, taken, made)
            }
            self._counts |= counters
            if not self._pass_on(carried) and not counters:
                break
        self._pass_on(_yielded(op, body))

    def _pass_on(self, pairs: Iterable[tuple[Value, Value]]) -> bool:
        """Whether that told anything new."""
        kinds = (self._counts, self._mixed)
        news = [(kind, to) for source, to in pairs for kind in kinds if source in kind and to not in kind]
        for kind, value in news:
            kind.add(value)
        return bool(news)

    def _stays_whole(self, body: Graph, taken: Value, made: Value) -> bool:
        whole = {taken}
        for op in body.ops:
            floats = [value for value in op.operands if is_float(value)]
            varying = all(v.tensor or v in whole or v in self._counts or self.is_mask(v) for v in floats)
            if varying and (op.has(Trait.WHOLE) or op.has(Trait.EXACT)) and _are_whole(floats):
                whole.update(op.results)
        return made in whole

    def _follow_floats(self, op: Op, results: list[Value]) -> None:
        floats = [value for value in op.operands if is_float(value)]
        varying = [value for value in floats if value.tensor is None]
        counted = not self._counts.isdisjoint(varying)
        if op.has(Trait.COUNTS):
            self._count(op, results)
        elif not varying:
            self._follow_table(op, floats, results)
        elif all(v in self._counts or self.is_mask(v) for v in varying) and not _weighs(op, floats):
            if counted or _sums(op) or _names_integers(floats):
                self._count(op, [] if op.has(Trait.PERIODIC) else results)
            else:
                self._masks.update(results)
        elif counted or (not self._mixed.isdisjoint(varying) and not _sums(op)):
            self._mixed.update(() if op.has(Trait.PERIODIC) else results)

    def _follow_table(self, op: Op, tables: list[Value], results: list[Value]) -> None:
        if not tables or not op.has(Trait.MOVES_DATA):
            return
        if _names_integers(tables):
            self._count(op, results)  # integers pick from a table of positions
        elif any(value.tensor is None for value in op.operands):
            # An op of constants alone would fold, and be a constant like any other.
            self._mixed.update(results)

    def _count(self, op: Op, results: list[Value]) -> None:
        self.ops.add(op)
        self._counts.update(results)


def _names(values: Iterable[Value]) -> set[str]:
    """A value whose shape becomes known is a new one, under the same name."""
    return {value.name for value in values if value.name}


def _sums(op: Op) -> bool:
    return op.definition.terms is not None and term_count(op) != 1


def _magnifies(op: Op) -> bool:
    to_integer = op.has(Trait.CONVERTS) and not is_float(op.output)
    return to_integer or op.has(Trait.PERIODIC) or (op.has(Trait.DECIDES) and not op.has(Trait.QUANTIZES))


def _blocks(constants: Iterable[Value]) -> Iterator[Array]:
    return (block for value in constants if value.tensor for block in value.tensor.blocks())


def _are_whole(constants: Iterable[Value]) -> bool:
    return all(value.tensor.is_whole() for value in constants if value.tensor)


def _names_integers(constants: Sequence[Value]) -> bool:
    """Whether they are whole, and more than flags and the fills of masks, which float16 holds or saturates."""

    def telling(block: Array) -> bool:
        held = block[np.abs(block) <= FLOAT16.bounds[1]]
        return bool(((block > 1) & np.isfinite(block)).any() or (held.astype(np.float16) != held).any())

    return _are_whole(constants) and any(map(telling, _blocks(constants)))


def _passed(op: Op, body: Graph) -> list[tuple[Value, Value]]:
    """Each operand, with the input of the body that it becomes."""
    return [(outer, inner) for outer, inner in zip(op.inputs[::-1], body.inputs[::-1], strict=False) if outer]


def _yielded(op: Op, body: Graph) -> list[tuple[Value, Value]]:
    """Each output of the body, with the result that it becomes. A Loop's first is its condition."""
    pairs = zip(body.outputs[op.code == "Loop" :], op.outputs, strict=False)
    return [(inner, outer) for inner, outer in pairs if outer]


def _carried(op: Op, body: Graph) -> list[tuple[Value, Value]]:
    """Each output of the body, with the input that it is in the next turn."""
    states = (
        body.inputs[: len(body.inputs) - op.attr("num_scan_inputs", 0)] if op.code in ("Loop", "Scan") else ()
    )
    skipped = op.code == "Loop"
    return list(zip(body.outputs[skipped:], states[2 * skipped :], strict=False))


def _weighs(op: Op, floats: list[Value]) -> bool:
    return op.has(Trait.CONTRACTS) and _sums(op) and not _are_whole(value for value in floats if value.tensor)
