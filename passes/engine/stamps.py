"""Decides the layout of repeated ops once.

Most layout rules leave the op as it is, between Reshapes. That identity rests on types and parameters alone, so
it holds for every op of the same form, and is stamped out without the rule.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from onnxlower.ir import Op, Origin, Shape, Trait, Value, is_static

from .attempts import Rewrite
from .builder import Builder


class Stamp(NamedTuple):
    rule: str
    model: Op  # the op in its new shapes
    shapes: tuple[Shape | None, ...]  # of each operand, or None where the model's own parameter is kept
    backs: tuple[Op | None, ...]  # for each result, the Reshape to its old shape


def _is_parameter(op: Op, slot: int) -> bool:
    return op.kind.operand(slot).role in op.kind.parameter_roles


def stamp_key(op: Op, b: Builder) -> Hashable:
    """The form of the op, and the shapes that its operands had before any Reshape, which a rule prefers."""
    key: list[Hashable] = [op.kind, op.attrs.key, len(op.outputs)]
    parameters = op.kind.parameter_roles
    for slot, value in enumerate(op.inputs):
        if value is None:
            key.append(None)
        elif value.tensor is None:
            key += (value.type, value.content, b.unreshaped(value).type)
        else:
            key += (value.type, value.tensor.to_bytes() if parameters and _is_parameter(op, slot) else True)
    return tuple(key)


def stamp_of(op: Op, made: Rewrite, b: Builder) -> Stamp | None:
    """What the rewrite did, if it only reshaped. The caller vouches that its rule moves no element of a constant."""
    cores = [each for each in made.ops if not each.has(Trait.RESHAPES)]
    if made.inner_rules or made.assumptions_used or made.rounded or made.notes or len(cores) != 1:
        return None
    (core,) = cores
    if core.kind is not op.kind or len(core.inputs) != len(op.inputs) or op.has(Trait.CONVERTS):
        return None
    values = [*op.inputs, *op.outputs, *core.inputs, *core.outputs]
    if not all(v and v.known_shape is not None and is_static(v.shape) for v in values):
        return None
    shapes: list[Shape | None] = []
    for slot, (old, new) in enumerate(zip(op.operands, core.operands, strict=True)):
        if old.tensor and new.tensor and _is_parameter(op, slot):
            shapes.append(None)
        elif _same_elements(old, new, b):
            shapes.append(new.shape)
        else:
            return None
    backs = []
    for own, result in zip(core.results, made.results, strict=True):
        back = None if result is own else b.producer(result)
        if result is not own and (back is None or back.input is not own or not back.has(Trait.RESHAPES)):
            return None
        backs.append(back)
    if any(value.content for value in (*op.results, *core.results)):
        return None
    return Stamp(made.rule, core, tuple(shapes), tuple(backs))


def _same_elements(old: Value, new: Value, b: Builder) -> bool:
    if old.tensor and new.tensor:
        return old.tensor.size == new.tensor.size and old.tensor.reshaped(new.tensor.shape).same_bits(
            new.tensor
        )
    return b.unreshaped(old) is b.unreshaped(new)


def stamped(stamp: Stamp, op: Op, b: Builder) -> tuple[Op, Rewrite]:
    """The op in its new shapes, and the rewrite, whose ops define the old results themselves."""
    b.start(op, stamp.rule, lowering=True)
    model, olds = stamp.model, op.results
    inputs = [
        kept if shape is None else b.reshape(value, shape)
        for value, shape, kept in zip(op.operands, stamp.shapes, model.inputs, strict=True)
    ]
    node, rules = op.origin or (op.label, ())
    origin = Origin(node, (*rules, stamp.rule))
    results: Sequence[Value] = [
        Value(old.name, own.type, derived=True) if back else old
        for old, own, back in zip(olds, model.results, stamp.backs, strict=True)
    ]
    core = Op(op.kind, tuple(inputs), tuple(results), model.attrs, op.name, origin, op.notes)
    ops = [*b.ops, core]
    for old, own, back in zip(olds, results, stamp.backs, strict=True):
        if back:
            ops.append(
                Op(back.kind, (own, *back.inputs[1:]), (old,), back.attrs, f"{node}/{back.kind.type}", origin)
            )
    return core, Rewrite(stamp.rule, ops, list(olds), [], {}, set(), [], b.growth, [])
