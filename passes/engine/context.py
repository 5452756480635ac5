"""What the passes of one pipeline share."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any

from onnxlower.backend import BackendHandler, Feed, Remembering, activation_bits
from onnxlower.ir import Dialect, Module, Op, Precision, Ranges, Value, may_use_double

from ..analysis.decisions import decisive_values
from ..analysis.unrolling import unrolled_sizes
from .constants import Constants
from .graph_editor import GraphEditor
from .journal import Application, Journal, Note
from .target_info import TargetInfo

# Folding may grow a model by a tenth of its weights, or by what no one would notice.
MIN_FOLDING_BUDGET = 64_000
FOLDING_SHARE = 0.1
# Ops that all rules together may make. The limit is far above any real lowering, and ends rules that never stop.
MIN_OPS_BUDGET, OPS_PER_OP = 1_000_000, 2_000


class Run(Remembering):
    """The working state of a pipeline. It also serves a handler as an op's surroundings."""

    def __init__(self, module: Module, handler: BackendHandler | None = None) -> None:
        self.target = TargetInfo(handler)
        self.precision = Precision.of(handler)
        self.range_hints: dict[Value, str] = {}
        self.journal = Journal()
        self.pass_name = ""
        self.on_start: Callable[[str], object] = len
        self.observers: list[Callable[[str, Module, Module], None]] = []
        # The user's choices.
        self.own_rules: tuple[Any, ...] = ()  # rules, which know of runs
        self.disabled: frozenset[str] = frozenset()
        self.feeds: Sequence[Feed] = ()  # real inputs, for the passes that calibrate
        self.fixed_opset: int | None = None
        # Bisection stops rewriting after `fuel` applications, and asks which was the last.
        self.fuel: float = math.inf
        self.applications = 0
        self.last: Application | None = None
        stored = sum(value.tensor.nbytes for value in module.graph.captures if value.tensor)
        self.budget = max(MIN_FOLDING_BUDGET, int(FOLDING_SHARE * stored))
        self.needs_opset = False  # whether a rule has declined for want of a later opset
        self.bounds_asked = False  # whether the target has asked for any
        self.original = module
        # Whatever the rules are, this ends them. Ops that were made for a derivation which then failed count too.
        self.ops_left = MIN_OPS_BUDGET + OPS_PER_OP * len(module.graph.ops)
        self.adopt(module)

    @property
    def handler(self) -> BackendHandler | None:
        return self.target.handler

    @property
    def memo(self) -> dict[Hashable, Any]:
        return self.target.verdicts

    @cached_property
    def unrolled_sizes(self) -> list[int]:
        """Of each loop and recurrence of the original, in ops."""
        return unrolled_sizes(self.original.graph, self.bounds)

    @cached_property
    def labels_without_double(self) -> frozenset[str]:
        """Of the original's ops that have nothing to do with float64."""
        ops = list(self.original.graph.walk())
        return frozenset(op.label for op in ops) - {op.label for op in ops if may_use_double(op)}

    def adopt(self, module: Module) -> None:
        """Start afresh on a module whose values may no longer mean what they did."""
        self.grants = module.grants
        self.dialect: Dialect = module.dialect
        self.constants = Constants()
        self.ranges = Ranges(module, precision=self.precision)
        self._decisive: set[Value] | None = None
        self._activation_bits: frozenset[int] | None = None
        self.editor = GraphEditor(module.graph)
        self._conditions: Hashable = None  # under which the editor's ops were judged

    def compute_in(self, precision: Precision, module: Module) -> None:
        """What was proved for another precision no longer holds."""
        if precision != self.precision:
            self.precision = precision
            self.adopt(module)

    def trial(self, module: Module) -> Run:
        """A run with the same choices, whose work does not count."""
        other = Run(module, self.handler)
        other.own_rules, other.disabled, other.target = self.own_rules, self.disabled, self.target
        other.compute_in(self.precision, module)
        return other

    def focus(self, module: Module) -> None:
        """Go on with a module that was made from this run's values, but perhaps not by the driver."""
        self._decisive = None
        if module.graph is not self.editor.main.graph:
            self.editor = GraphEditor(module.graph)
            for op in module.graph.walk():
                self.ranges.remember(op)
        if self._activation_bits is not None:
            self._activation_bits = activation_bits(module.graph)
        # A rule that failed may succeed for another target, in another opset, or once it is enabled.
        conditions = (self.target, self.dialect.opset, self.disabled, self._activation_bits)
        if conditions != self._conditions:
            self._conditions = conditions
            for node in self.editor.nodes():
                node.tried, node.refusals = (), None

    @property
    def activation_bits(self) -> frozenset[int]:
        """Of the module as the pass found it. Once a target has asked, they are kept up to date between passes."""
        if self._activation_bits is None:
            self._activation_bits = activation_bits(self.editor.main.graph)
        return self._activation_bits

    def producer(self, value: Value) -> Op | None:
        node = self.editor.definers.get(value)
        return node.op if node else None

    def is_read(self, value: Value) -> bool:
        return self.editor.use_count(value) > 0

    @property
    def decisive(self) -> set[Value]:
        """The values that no rewrite may round otherwise. A replacement keeps an op's results, so this lasts a pass."""
        if self._decisive is None:
            ops = [node.op for node in self.editor.nodes()]
            self._decisive = decisive_values(ops, lambda value: self.ranges[value].integral)
        return self._decisive

    def bounds(self, value: Value) -> tuple[float, float]:
        self.bounds_asked = True
        found = self.ranges[value]
        return found.low, found.high

    @property
    def stopped(self) -> bool:
        return self.applications >= self.fuel

    def record(self, rule: str, op: Op | None) -> None:
        self.applications += 1
        self.last = Application(self.pass_name, rule, op)
        self.journal.fired[rule] += 1

    def note(self, topic: str, text: str) -> None:
        self.journal.notes[Note(topic, text)] = None
