"""The transaction of one op's turn: a layer over the run, which is thrown away unless a rewrite is accepted."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

from onnxlower.backend import Remembering
from onnxlower.ir import Dialect, Op, Range, Ranges, Symbolic, Value, is_float

from .constants import Constants
from .context import Run
from .graph_editor import MAX_READERS, Block, Site


class Transaction(Remembering):
    """It also records what was looked at, so that the op gets another turn when that changes."""

    def __init__(self, run: Run, node: Site | None = None) -> None:
        self.run, self.node = run, node
        self.made: dict[Value, Op] = {}
        self.producers_asked: list[Value] = []
        self.readers_asked: list[Value] = []
        self.facts_asked = 0
        self.decisive: set[Value] = set()  # among the values made here
        self.discarded: set[Value] = set()  # likewise
        self._constants: Constants | None = None
        self._ranges: Ranges | None = None
        self._unseen: list[Op] = []  # ops that the ranges have not been told of yet

    # Most turns need neither of these, so they are made on demand.

    @property
    def constants(self) -> Constants:
        if self._constants is None:
            self._constants = Constants(self.run.constants)
        return self._constants

    @property
    def ranges(self) -> Ranges:
        if self._ranges is None:
            self._ranges = self.run.ranges.layer()
        for op in self._unseen:
            for each in op.walk() if op.attrs.graphs else (op,):
                self._ranges.remember(each)
        self._unseen.clear()
        return self._ranges

    @property
    def memo(self) -> dict[Hashable, Any]:
        return self.run.memo

    @property
    def dialect(self) -> Dialect:
        return self.run.dialect

    @property
    def activation_bits(self) -> frozenset[int]:
        return self.run.activation_bits

    def add(self, op: Op) -> None:
        for value in op.outputs:
            if value is not None:
                self.made[value] = op
        self._unseen.append(op)

    def producer(self, value: Value) -> Op | None:
        if (op := self.made.get(value)) is not None:
            return op
        node = self.run.editor.definers.get(value)
        if node is None:
            return None
        self.producers_asked.append(value)
        return node.op

    def range(self, value: Value) -> Range:
        self.facts_asked += 1
        return self.ranges[value]

    def bounds(self, value: Value) -> tuple[float, float]:
        found = self.range(value)
        return found.low, found.high

    def is_decisive(self, value: Value) -> bool:
        return is_float(value) and (value in self.decisive or value in self.run.decisive)

    def is_shared(self, value: Value) -> bool:
        if value in self.made:
            return False
        self.readers_asked.append(value)
        return self.run.editor.use_count(value) > 1

    def is_read(self, value: Value) -> bool:
        """A result of an op in a transaction is taken to be, unless its rule has discarded it."""
        self.readers_asked.append(value)
        return value not in self.discarded if value in self.made else self.run.is_read(value)

    def readers(self, value: Value) -> list[Site | Block]:
        self.readers_asked.append(value)
        return [
            each for each, _ in zip(self.run.editor.readers.get(value, ()), range(MAX_READERS), strict=False)
        ]

    def size_source(self, dim: Symbolic) -> tuple[Value, int] | None:
        """A value that has this size and can be read here, with the axis."""
        found = self.run.editor.size_source(dim, self.node) if self.node else None
        self.producers_asked += found[:1] if found else ()
        return found

    def keep(self, history: Iterable[Op], values: Iterable[Value | None]) -> None:
        """Hand the run what it has to know of an accepted rewrite: its ops' ranges, and its constants."""
        self.run.ranges.adopt(self._ranges, history)
        if self._constants is not None:
            self.run.constants.adopt(self._constants, {value for value in values if value and value.tensor})
