"""Groups of values that the schemas force to have one element type."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache

from onnxlower.ir import DType, Graph, Op, OpKind, TensorType, Trait, Value, is_parameter

Slots = tuple[tuple[int, ...], tuple[int, ...]]
_CONTROL_ROLES = frozenset({"indices", "condition", "cond", "position", "sequence_lens"})


@dataclass
class Group:
    """Constants belong to no group: each reader can have a converted copy."""

    dtype: DType
    values: list[Value] = field(default_factory=list)
    members: list[tuple[Op, str]] = field(default_factory=list)  # each with its type variable
    entries: list[Op] = field(default_factory=list)  # the Casts whose results are in the group
    pins: list[str] = field(default_factory=list)  # why its type cannot change


@cache
def variable_slots(kind: OpKind, operands: int, results: int) -> dict[str, Slots]:
    """For each type variable of a schema, the operand and result slots that have it."""
    inputs = [kind.operand(slot).variable for slot in range(operands)]
    outputs = [kind.result(slot).variable for slot in range(results)]
    return {
        variable: (
            tuple(slot for slot, each in enumerate(inputs) if each == variable),
            tuple(slot for slot, each in enumerate(outputs) if each == variable),
        )
        for variable in dict.fromkeys([*inputs, *outputs])
    }


def bound_values(op: Op) -> dict[str, tuple[list[Value], list[Value]]]:
    """The operands and results that each type variable of an op stands for."""
    slots = variable_slots(op.kind, len(op.inputs), len(op.outputs))
    return {
        variable: ([v for s in ins if (v := op.inputs[s])], [v for s in outs if (v := op.outputs[s])])
        for variable, (ins, outs) in slots.items()
    }


def why_fixed(op: Op, variable: str) -> str | None:
    """Why casting the operands of a type variable would not simply retype the op."""
    kind = op.kind
    if not kind.standard or "." in kind.code:
        return "is opaque"
    if op.attrs.graphs:
        return "passes the type to a nested graph"
    if op.has(Trait.COUPLES_TYPES):
        return "couples the type to another"
    formals = [each for each in kind.operands if each.variable == variable]
    if not formals or not any(
        op.optional(s) for s in variable_slots(kind, len(op.inputs), 0).get(variable, ((),))[0]
    ):
        return "gives a result whose type is inferred independently"
    role = formals[0].role
    if len(formals[0].allowed) == 1 or role in _CONTROL_ROLES or is_parameter(op, role):
        return f"takes it as {role}"
    return None


def type_groups(graph: Graph, wanted: Callable[[DType], bool]) -> list[Group]:
    """The groups, at any depth, of the dtypes that are `wanted`. No payload is read."""

    def grouped(values: Iterable[Value]) -> list[Value]:
        return [v for v in values if v.tensor is None and type(v.type) is TensorType and wanted(v.dtype)]

    ties = [
        (op, variable, values)
        for op in graph.walk()
        for variable, (operands, results) in bound_values(op).items()
        if (values := grouped([*operands, *results]))
    ]
    if not ties:
        return []
    from networkx.utils import UnionFind

    sets: UnionFind[Value] = UnionFind()
    for op, _, values in ties:
        if op.kind.standard and not op.attrs.graphs:
            sets.union(*values)
    groups: dict[Value, Group] = {}
    for value in dict.fromkeys(value for _, _, values in ties for value in values):
        groups.setdefault(sets[value], Group(value.dtype)).values.append(value)
    for op, variable, values in ties:
        for group in {id(g): g for g in (groups[sets[value]] for value in values)}.values():
            _join(group, op, variable, values)
    for nested in list(graph.graphs())[1:]:
        for value in grouped([*nested.inputs, *nested.outputs]):
            if sets[value] in groups:
                groups[sets[value]].pins.append(f"graph {nested.name!r} needs {value.name!r} in this type")
    return list(groups.values())


def _join(group: Group, op: Op, variable: str, values: list[Value]) -> None:
    if op.has(Trait.CONVERTS):
        if op.output in values:
            group.entries.append(op)
    elif reason := why_fixed(op, variable):
        group.pins.append(f"{op.code} {op.label!r} {reason}")
    else:
        group.members.append((op, variable))
