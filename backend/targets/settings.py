"""An op's attributes and parameters, as a target's limits see them."""

from __future__ import annotations

from typing import Any

from onnxlower.ir import Op, Trait, normal_axis, parameter, reduced_axes


def setting(op: Op, name: str) -> tuple[Any, ...]:
    """Its items, with defaults filled in and axes counted from the front."""
    found = reduced_axes(op) if name == "axes" and op.has(Trait.REDUCES) else parameter(op, name)
    if found is None and name == "kernel_shape" and len(op.operands) > 1:
        found = op.operands[1].shape[2:]
    if found is None and name == "perm":
        found = tuple(range(op.input.rank))[::-1]
    items = () if found is None else found if isinstance(found, tuple) else (found,)
    if name in ("axis", "axes") and not op.has(Trait.ADDS_AXES):
        return tuple(normal_axis(axis, op.input.rank) for axis in items)
    return items
