"""Moves whole groups of values to another type, so that Casts stand only at their edges."""

from __future__ import annotations

from collections.abc import Sequence

from onnxlower.ir import BOOL, FLOAT, PLAIN, Declined, DType, Module, Op, Value

from ..analysis.type_groups import Group, bound_values, type_groups
from ..rewriting import Builder, RuleSet, Run, rewrite, rule
from ..simplify import BRIDGES
from .retype import carrier_of, prove_retyping, retyped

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
        module = rewrite(module, self.run, RuleSet(move_group), tidy=False, lowering=True, sweeps=1)
        return rewrite(module, self.run, BRIDGES, lowering=True)


def promote_casts(module: Module, run: Run, to: DType = FLOAT) -> Module:
    """Move each group that starts at Casts to float32, where its results stay the same."""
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


def _describe(group: Group) -> str:
    others = len(group.values) - 1
    return f"{group.entries[0].output.name!r}" + (f" with {others} more" if others else "")
