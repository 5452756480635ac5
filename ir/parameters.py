"""Reads an op's settings by name, whether its version has them as attributes or as operands."""

from __future__ import annotations

from functools import cache
from typing import Any

from .definition import definition_of
from .errors import Declined, IllTyped
from .graph import Op, Value
from .schemas import every_version


@cache
def attribute_names(code: str) -> set[str]:
    """Every attribute and parameter that a standard op has in some opset."""
    parameters = {each.name for each in definition_of(code).parameters}
    return {name for kind in every_version(code) for name in kind.attribute_types} | parameters


def parameter_operand(op: Op, name: str) -> Value | None:
    """The operand that holds a parameter, if this version takes it so and it is present."""
    slot = op.kind.slots.get(name)
    return slot and op.optional(slot.position)


def parameter(op: Op, name: str, default: Any = None) -> Any:
    """A parameter as a number or tuple. Declines if it is known only at run time."""
    slot = op.kind.slots.get(name)
    if slot is None:
        return op.attr(name, default)
    value = op.optional(slot.position)
    if value is None:
        return default
    items: tuple[Any, ...]
    if value.content is not None and all(isinstance(item, int) for item in value.content):
        items = value.content
    elif value.tensor is not None:
        items = tuple(value.tensor.array().reshape(-1).tolist())
    else:
        raise Declined(f"its {name} ({value.name!r}) is not a constant")
    if slot.scalar and len(items) != 1:
        raise Declined(f"its {name} is not one number")
    return items[0] if slot.scalar else items


def integers(op: Op, name: str) -> tuple[int, ...]:
    """A list parameter. It is empty when omitted."""
    found = parameter(op, name, ())
    return found if isinstance(found, tuple) else (found,)


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise IllTyped(f"axis {axis} is outside rank {rank}")
    return axis % rank


def axis_of(op: Op) -> int:
    """The `axis` parameter, counted from the front of the first operand."""
    return normal_axis(parameter(op, "axis"), op.input.rank)


def own_axis(op: Op) -> tuple[int]:
    """The coupled axes of an op that works along its `axis`."""
    return (axis_of(op),)


def is_default(op: Op, name: str) -> bool:
    """Whether an attribute that is present says only what leaving it out would."""
    item = op.attr(name)
    neutral = op.definition.neutral.get(name)
    if neutral is not None and isinstance(item, tuple):
        return all(each == neutral for each in item)
    return bool(item == op.kind.defaults.get(name, ()))


_OF_ONE_MODE = {"nearest_mode": "nearest", "cubic_coeff_a": "cubic"}  # PyTorch writes them for every mode


def is_idle(op: Op, name: str) -> bool:
    """Whether the op means the same without the attribute."""
    if op.code == "Resize" and name in _OF_ONE_MODE:
        return bool(op.attr("mode") != _OF_ONE_MODE[name]) or is_default(op, name)
    if op.attrs[name] == "pytorch_half_pixel":
        # it differs from the default only where an axis shrinks to one element
        sizes = zip(op.input.shape, op.output.shape, strict=True)
        return all(before == 1 or (isinstance(after, int) and after > 1) for before, after in sizes)
    return name not in op.kind.required_attributes and is_default(op, name)
