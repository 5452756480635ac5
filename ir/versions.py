"""Says an op again in another opset, by the steps in its definition."""

from __future__ import annotations

from functools import cache
from typing import Any

from .definition import Statement, Trait, definition_of
from .errors import Declined, NeedsOpset
from .graph import Op, Value, Verbatim
from .intervals import Lookup
from .parameters import integers, is_default
from .schemas import OpKind, standard_kind

_NEGATIVE_AXES_SINCE = 11


def restated(op: Op, opset: int, ranges: Lookup) -> Statement:
    """What to build in `opset` for the same results as a standard op of any version."""
    if "." in op.code:
        raise Declined(f"what changed in {op.kind.type} between its versions is not known")
    statement = _statement(op, ranges)
    upward = opset > op.kind.version
    low, high = sorted((op.kind.version, opset))
    # A step may turn the op into its successor, whose own later steps then apply.
    for version in range(low + 1, high + 1) if upward else range(high, low, -1):
        for step in definition_of(statement.code).steps:
            if step.version == version and (change := step.up if upward else step.down):
                change(statement)
    kind = standard_kind(statement.code, opset)
    if kind is None or kind.deprecated or "." in kind.code:
        raise NeedsOpset(f"opset {opset} has no {statement.code}")
    if opset < _NEGATIVE_AXES_SINCE:
        _count_axes_from_the_front(statement)
    statement.settings = {
        name: item for name, item in statement.settings.items() if _has_to_be_said(op, kind, name, item)
    }
    return statement


@cache
def only_gains_dtypes(old: OpKind, new: OpKind) -> bool:
    """Whether every op of the old version is, as it stands, the same op in the new one."""
    if not (new.standard and old.code == new.code and old.version < new.version) or "." in old.code:
        return False
    if new.deprecated or any(old.version < step.version <= new.version for step in old.definition.steps):
        return False

    def signature(kind: OpKind) -> tuple[object, ...]:
        formals = [
            [each._replace(allowed=frozenset()) for each in side] for side in (kind.operands, kind.results)
        ]
        counts = (kind.operand_counts, kind.result_counts)
        return formals, counts, kind.attribute_types, kind.defaults, kind.required_attributes

    pairs = zip((*old.operands, *old.results), (*new.operands, *new.results), strict=True)
    return signature(old) == signature(new) and all(a.allowed <= b.allowed for a, b in pairs)


def _statement(op: Op, ranges: Lookup) -> Statement:
    operands = list(op.inputs)
    settings = {**op.kind.defaults, **op.attrs}
    for name, slot in op.kind.slots.items():
        if slot.position < len(operands):
            settings[name], operands[slot.position] = operands[slot.position], None
    return Statement(op, op.code, operands, settings, len(op.outputs), ranges)


def _has_to_be_said(op: Op, kind: OpKind, name: str, item: Any) -> bool:
    if item is None or (isinstance(item, Verbatim) and name in kind.slots):
        return False
    if isinstance(item, Value):
        return True
    if name in kind.attribute_types or name in kind.slots:
        # onnx's checker fails on a function body that refers to a list which was left to its default.
        # What the model spelt out stays so, since runtimes differ on defaults.
        return isinstance(item, tuple) or bool(item != kind.defaults.get(name)) or name in op.attrs
    # The new version lacks the attribute, which is harmless only if it was not used.
    unchanged = item == op.attr(name)
    return not (unchanged and (name not in op.attrs or is_default(op, name)))


def _count_axes_from_the_front(statement: Statement) -> None:
    op = statement.op
    for name in statement.settings.keys() & {"axis", "axes"}:
        given = statement.settings[name]
        axes = integers(op, name) if isinstance(given, Value | Verbatim | None) else given
        listed = axes if isinstance(axes, tuple) else (axes,)
        if min(listed, default=0) < 0:
            rank = (op.output if op.has(Trait.ADDS_AXES) else op.input).rank
            listed = tuple(axis + rank * (axis < 0) for axis in listed)
            statement.settings[name] = listed if isinstance(axes, tuple) else listed[0]
        if statement.code == "Squeeze" and listed:  # onnx's inference of that version needs them in order
            statement.settings[name] = tuple(sorted(listed))
