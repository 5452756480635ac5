"""What the passes of one pipeline share, and what they record."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from onnxlower.backend import BackendHandler
from onnxlower.ir import Dialect, Graph, Module, Op, Symbolic, Value

from ..analysis.ranges import Ranges

MIN_FOLDING_BUDGET = 64_000
FOLDING_SHARE = 0.1


class Note(NamedTuple):
    """Something that the user should know: `nan-guard`, `saturated`, `overflow`, `stayed`, ..."""

    topic: str
    text: str


class Decline(NamedTuple):
    rule: str
    reason: str
    hint: str = ""


class Application(NamedTuple):
    """One firing of a rule."""

    pass_name: str
    rule: str
    op: Op | None  # None for a pass that is not made of rules


class PassRecord(NamedTuple):
    name: str
    seconds: float
    ops_before: int
    ops_after: int
    fired: dict[str, int]


@dataclass
class Journal:
    fired: Counter[str] = field(default_factory=Counter)
    rounding: Counter[str] = field(default_factory=Counter)  # firings that may change rounding
    assumptions: dict[str, Counter[str]] = field(default_factory=dict)  # the rules that used each
    notes: dict[Note, None] = field(default_factory=dict)
    declines: dict[Value, list[Decline]] = field(default_factory=dict)  # by an op's first result
    passes: list[PassRecord] = field(default_factory=list)


class Run:
    """The working state of a pipeline. It also serves a handler as the op's surroundings."""

    def __init__(self, module: Module, handler: BackendHandler | None = None) -> None:
        self.handler = handler
        self.journal = Journal()
        self.pass_name = ""
        self.on_start: Callable[[str], object] = len
        self.observers: list[Callable[[str, Module, Module], None]] = []
        # Bisection stops rewriting after `fuel` applications, and asks which was the last.
        self.fuel: float = math.inf
        self.applications = 0
        self.last: Application | None = None
        stored = sum(value.tensor.nbytes for value in module.graph.captures if value.tensor)
        self.budget = max(MIN_FOLDING_BUDGET, int(FOLDING_SHARE * stored))
        self.needs_opset = False
        self.adopt(module)

    def adopt(self, module: Module) -> None:
        """Start afresh on a module whose values may no longer mean what they did."""
        self.grants = module.grants
        self.dialect: Dialect = module.dialect
        self.producers: dict[Value, Op] = {v: op for op in module.graph.walk() for v in op.outputs if v}
        self.ranges = Ranges(module, self.producers)
        self.uses: dict[Value, int] = {}
        self.swept: Graph | None = None
        self.dim_sources: dict[Symbolic, tuple[Value, int]] = {}
        self.folded: dict[Hashable, list[Value]] = {}
        self._constants: dict[Hashable, list[Value]] = {}
        self._canonical: dict[Value, Value] = {}
        self.settled: dict[Hashable, object] = {}  # the graph that each rule set last left unchanged

    def producer(self, value: Value) -> Op | None:
        return self.producers.get(value)

    def bounds(self, value: Value) -> tuple[float, float]:
        found = self.ranges[value]
        return found.low, found.high

    def canonical(self, constant: Value) -> Value:
        """The first constant seen with the same bits."""
        found = self._canonical.get(constant)
        if found is None:
            tensor = constant.tensor
            assert tensor is not None
            alike = self._constants.setdefault(tensor.fingerprint(), [])
            # Weights that start alike but differ are rare; many of them must not cost n squared.
            found = next((v for v in alike[:4] if v.tensor and v.tensor.same_bits(tensor)), constant)
            if found is constant:
                alike.append(constant)
            self._canonical[constant] = found
        return found

    @property
    def stopped(self) -> bool:
        return self.applications >= self.fuel

    def record(self, rule: str, op: Op | None) -> None:
        self.applications += 1
        self.last = Application(self.pass_name, rule, op)
        self.journal.fired[rule] += 1

    def note(self, topic: str, text: str) -> None:
        self.journal.notes[Note(topic, text)] = None
