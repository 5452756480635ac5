"""Which floats stand for integers, such as positions and time stamps. Half precision must not round those."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from .definition import Trait
from .dtypes import BOOL
from .errors import Declined
from .graph import Op, Value
from .module import Module
from .types import element_dtype


class Counting:
    """Found by data flow alone, so that no range has to be known.

    A flag is 0 or 1, in any type. A count is a float made from other integers and constants. What is made from
    a count and from data matters only on its way to an op that magnifies an error, such as Cos or ArgMax.
    """

    def __init__(self, module: Module) -> None:
        ops, ranges = list(module.graph.walk()), module.grants.ranges
        self.flags = {
            value
            for value in module.graph.inputs
            if value.name in ranges
            and not _is_float(value)
            and 0 <= ranges[value.name][0] <= ranges[value.name][1] <= 1
        }
        self._masks: set[Value] = set()  # made from flags and constants, element by element
        self._counts: set[Value] = set()
        self._mixed: set[Value] = set()
        self.ops: set[Op] = set()  # those that compute on counts
        for op in ops:
            self._follow(op)
        delicate: set[Value] = set()
        for op in reversed(ops):
            if _magnifies(op) or not delicate.isdisjoint(op.results):
                if sources := [v for v in op.operands if v in self._mixed or v in self._counts]:
                    self.ops.add(op)
                    delicate.update(sources)

    def is_mask(self, value: Value) -> bool:
        return value in self._masks or value in self.flags or element_dtype(value.type) is BOOL

    def _follow(self, op: Op) -> None:
        results = [value for value in op.results if _is_float(value)]
        if op.attrs.graphs:
            made = {value for graph in op.attrs.graphs for value in graph.outputs}
            self._counts.update(() if made.isdisjoint(self._counts) else results)
        elif op.has(Trait.CONVERTS) and not _is_float(op.input):
            if self.is_mask(op.input):
                self.flags.update(op.results)
            elif results:
                self._count(op, results)
        elif op.has(Trait.REARRANGES) and op.input in self.flags:
            self.flags.update(op.results)
        elif not op.has(Trait.QUANTIZES) and not op.has(Trait.READS_ONLY_SHAPE):
            self._follow_floats(op, results)

    def _follow_floats(self, op: Op, results: list[Value]) -> None:
        floats = [value for value in op.operands if _is_float(value)]
        varying = [value for value in floats if value.tensor is None]
        counted = not self._counts.isdisjoint(varying)
        weighs = op.has(Trait.CONTRACTS) and _sums(op) and not _are_whole(v for v in floats if v.tensor)
        if op.has(Trait.COUNTS):
            self._count(op, results)
        elif not varying:
            if floats and op.has(Trait.MOVES_DATA) and _are_whole(floats, beyond=1):
                self._count(op, results)  # integers pick from a table of positions
            elif floats and op.has(Trait.MOVES_DATA):
                self._mixed.update(results)
        elif all(v in self._counts or self.is_mask(v) for v in varying) and not weighs:
            if counted or _sums(op):
                self._count(op, [] if op.has(Trait.PERIODIC) else results)
            else:
                self._masks.update(results)
        elif counted or (not self._mixed.isdisjoint(varying) and not _sums(op)):
            self._mixed.update(() if op.has(Trait.PERIODIC) else results)

    def _count(self, op: Op, results: list[Value]) -> None:
        self.ops.add(op)
        self._counts.update(results)


def _is_float(value: Value) -> bool:
    dtype = element_dtype(value.type)
    return dtype is not None and dtype.is_float


def _sums(op: Op) -> bool:
    try:
        return op.definition.terms is not None and op.definition.terms(op) != 1
    except (Declined, IndexError):
        return True


def _magnifies(op: Op) -> bool:
    to_integer = op.has(Trait.CONVERTS) and not _is_float(op.output)
    return to_integer or op.has(Trait.PERIODIC) or (op.has(Trait.DECIDES) and not op.has(Trait.QUANTIZES))


def _are_whole(constants: Iterable[Value], beyond: float = -1) -> bool:
    """Whether they hold only whole numbers, and some finite one larger than `beyond`."""
    large = beyond < 0
    for block in (block for value in constants if value.tensor for block in value.tensor.blocks()):
        if (np.floor(block) != block).any():
            return False
        large = large or bool(((block > beyond) & np.isfinite(block)).any())
    return large
