"""Which ops of a module a target refuses, and why."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from onnxlower.backend import (
    BackendHandler,
    Cause,
    Refusal,
    Remembering,
    stored_facts,
    with_facts,
)
from onnxlower.ir import Graph, Module, Op, Range, Value, has_static_shape

from ..engine import Decline, Legality, Run


@dataclass(frozen=True, slots=True)
class Illegal:
    """An op that is left, with the target's refusals and the rules that declined."""

    op: Op
    refusals: tuple[Refusal, ...]
    declines: tuple[Decline, ...] = ()


def _ranked(op: Op, refusals: Sequence[Refusal]) -> tuple[Refusal, ...]:
    """A dynamic shape is reported first, since nothing is tried while it stands. An unknown operator has no shape."""
    if op.is_unknown and any(each.cause is Cause.OP for each in refusals):
        return (Refusal(Cause.OP, "it is an unknown operator"),)
    return tuple(
        sorted(refusals, key=lambda each: (each.cause is not Cause.DYNAMIC, each.cause is Cause.LAYOUT))
    )


def illegal_ops(module: Module, handler: BackendHandler, run: Run | None = None) -> list[Illegal]:
    run = run or Run(module, handler)
    run.focus(module)
    if not run.journal.passes:  # so the module is as it was read, and no rule will see these
        stored = stored_facts(module)
        for value, (low, high) in stored.bounds.items():
            run.ranges.narrow(value, Range(low, high))
        if stored.grants:
            run.note("relied", " ".join(stored.grants))
    entering, leaving = handler.edges(module.graph)
    found = []
    for op in module.graph.walk():
        if op not in entering and op not in leaving and (refusals := tuple(handler.refusals(op, run))):
            declines = run.journal.declines.get(op.results[0], ()) if op.results else ()
            found.append(Illegal(op, _ranked(op, refusals), tuple(declines)))
    return found


@dataclass
class _Asking(Remembering):
    """Surroundings that note which bounds a target asks for."""

    run: Run

    def __post_init__(self) -> None:
        self.dialect, self.producer, self.is_read = self.run.dialect, self.run.producer, self.run.is_read
        self.asked: dict[Value, tuple[float, float]] = {}

    @property
    def memo(self) -> dict[Hashable, Any]:
        return self.run.memo

    @property
    def activation_bits(self) -> frozenset[int]:
        return self.run.activation_bits

    def bounds(self, value: Value) -> tuple[float, float]:
        self.asked[value] = self.run.bounds(value)
        return self.asked[value]


def with_its_facts(module: Module, handler: BackendHandler, run: Run) -> Module:
    """The module with the bounds on which its legality rests, so that it can be checked once it is read again."""
    run.focus(module)
    around = _Asking(run)
    list(Legality(handler).refused(module, run))  # nearly all are known by now
    if run.bounds_asked:
        for op in module.graph.walk():
            list(handler.refusals(op, around))
    return with_facts(module, {value: ends for value, ends in around.asked.items() if value.tensor is None})


def dynamic_sources(graph: Graph) -> tuple[list[Value], list[Op]]:
    """Where shapes stop being static: the inputs, and the ops whose operands all still are."""
    tainted = {value for value in graph.inputs if not has_static_shape(value)}
    inputs, ops = [value for value in graph.inputs if value in tainted], []
    for op in graph.ops:
        if not tainted.isdisjoint(op.reads):
            if op.kind.shaping_slots == (0,) and op.definition.shaped_by:
                # its data decides, whatever is pinned
                ops.append(op)
            tainted.update(op.results)
        elif not all(map(has_static_shape, op.results)):
            ops.append(op)
            tainted.update(op.results)
    return inputs, ops
