"""Moves whole groups of values to another type, so that Casts stand only at their edges."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from onnxlower.backend import Cause
from onnxlower.ir import BOOL, FLOAT, PLAIN, Declined, DType, Module, Op, Value, element_dtype

from ..analysis.type_groups import Group, bound_values, type_groups
from ..engine import Builder, Legality, RuleSet, Run, rewrite, rule
from ..rules.casts import destinations, retypable_variables, takes
from ..rules.retyping import carrier_of, prove_retyping, retyped
from ..rules.simplify import BRIDGES

Member = tuple[Op, str]


class Moves:
    """The ops that are to change type, and the new type of each of their variables."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.dtypes: dict[Value, dict[str, DType]] = {}  # by an op's first result
        self.inside: set[Value] = set()

    def add(self, members: Sequence[Member], dtype: DType, may_round: bool) -> None:
        """Plan to move all the members. Declines, and plans nothing, unless each is proved."""
        b = Builder(self.run.dialect, self.run)
        for op, variable in members:
            b.start(op, "", lowering=True)
            try:
                prove_retyping(op, variable, dtype, b, rounds_back=False)
                if b.rounded and not may_round:
                    raise Declined(f"it would round otherwise in {dtype}")
            except Declined as declined:
                raise Declined(f"{op.code} {op.label!r}: {declined.reason}", declined.hint) from None
        for op, variable in members:
            self.dtypes.setdefault(op.results[0], {})[variable] = dtype
            self.inside.update(bound_values(op)[variable][1])

    def apply(self, module: Module) -> Module:
        @rule()
        def move_group(op: Op, b: Builder) -> Sequence[Value | None] | None:
            """Do an op in the type that its group moves to."""
            if op.code == "Cast" and op.input in self.inside and op.input.dtype.is_float:
                bridge = b.producer(op.input, "Cast")
                exits = bridge and op.output not in self.inside and op.output.dtype in PLAIN
                return [b.cast(bridge.input, op.output.dtype)] if bridge and exits else None
            if not op.results or (dtypes := self.dtypes.pop(op.results[0], None)) is None:
                return None
            for variable, dtype in dtypes.items():  # again, so that what it rests on is reported
                prove_retyping(op, variable, dtype, b, rounds_back=False)
            return retyped(op, b, dtypes, lambda value, dtype: carrier_of(b, value, dtype, self.inside))

        if not self.dtypes:
            return module
        module = rewrite(module, self.run, RuleSet(move_group), fold_and_cse=False, lowering=True, once=True)
        return rewrite(module, self.run, BRIDGES, lowering=True)


def promote_casts(module: Module, run: Run, to: DType = FLOAT) -> Module:
    """Move each group that starts at Casts to float32, where its results stay the same."""
    run.focus(module)
    moves = Moves(run)
    for group in type_groups(module.graph, lambda dtype: dtype in PLAIN and dtype not in (to, BOOL)):
        if group.entries and (group.members or group.pins):
            try:
                if group.pins:
                    raise Declined(group.pins[0])
                moves.add(group.members, to, may_round=False)
            except Declined as declined:
                advice = f"; {declined.hint}" if declined.hint else ""
                run.note("stayed", f"{_describe(group)} stays {group.dtype}: {declined.reason}{advice}")
    return moves.apply(module)


def without_refused_casts(module: Module, run: Run) -> Module:
    """Integers that a target computes with, but cannot make of a float, stay in that float."""
    real, moves = run.target.real, Moves(run)
    entries = {
        op
        for op in Legality(run.handler).refused(module, run)
        if op.code == "Cast" and element_dtype(op.input.type) is real and op.output.dtype.is_integer
    }
    if not (dtypes := {op.output.dtype for op in entries}):
        return module
    for group in type_groups(module.graph, dtypes.__contains__):
        if not group.pins and entries.issuperset(group.entries) and group.entries:
            with suppress(Declined):
                moves.add(group.members, real, may_round=False)
    return moves.apply(module)


def _describe(group: Group) -> str:
    others = len(group.values) - 1
    return f"{group.entries[0].output.name!r}" + (f" with {others} more" if others else "")


def retype_regions(module: Module, run: Run) -> Module:
    """Move the refused ops of a group, with all that lie between them, to one legal type."""
    handler = run.handler
    assert handler is not None
    refused = set(Legality(handler, frozenset({Cause.DTYPE})).refused(module, run))
    dtypes = {dtype for op in refused for dtype in retypable_variables(op).values()} - {run.target.real}
    moves = Moves(run)
    if not dtypes:
        return module
    for group in type_groups(module.graph, dtypes.__contains__):
        seeds = {op for op, v in group.members if op in refused and not takes(handler, op, v, group.dtype)}
        members = _between(group.members, seeds)
        if len(members) < 2:
            continue
        for dtype in destinations(run.target, group.dtype):
            if all(takes(handler, *member, dtype) for member in members):
                with suppress(Declined):
                    moves.add(members, dtype, may_round=True)
                    break
    return moves.apply(module)


def _between(members: list[Member], seeds: set[Op]) -> list[Member]:
    after: set[Value] = set()
    before: set[Value] = set()
    for op, _ in members:
        if op in seeds or not after.isdisjoint(op.operands):
            after.update(op.results)
    for op, _ in reversed(members):
        if op in seeds or not before.isdisjoint(op.results):
            before.update(op.operands)
    return [
        (op, v) for op, v in members if op in seeds or (op.results[0] in after and op.results[0] in before)
    ]
