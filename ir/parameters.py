"""Parameters that are attributes in some opsets and operands in others.

Rules read them by name with `parameter` and `integers`, and pass them by name to the builder, so
that each rule is written once.
"""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

from .dtypes import FLOAT, INT64, DType
from .errors import Declined
from .families import REDUCTIONS
from .graph import Op
from .schemas import NEWEST_OPSET, OpKind, standard_kind


class Slot(NamedTuple):
    since: int  # the first schema version in which the parameter is an operand
    position: int
    dtype: DType | None = INT64  # None: that of the first operand
    scalar: bool = False


SLOTS: dict[str, dict[str, Slot]] = {
    **{code: {"axes": Slot(18, 1)} for code in REDUCTIONS},
    **{code: {"axes": Slot(13, 1)} for code in ("ReduceSum", "Squeeze", "Unsqueeze")},
    "Split": {"split": Slot(13, 1)},
    "Clip": {"min": Slot(11, 1, None, True), "max": Slot(11, 2, None, True)},
    "Pad": {"pads": Slot(11, 1), "value": Slot(11, 2, None, True), "axes": Slot(18, 3)},
    "Slice": {name: Slot(10, i + 1) for i, name in enumerate(("starts", "ends", "axes", "steps"))},
    "TopK": {"k": Slot(10, 1)},
    "Dropout": {"ratio": Slot(12, 1, FLOAT, True)},
    "DFT": {"axis": Slot(20, 2, INT64, True)},
    "Reshape": {"shape": Slot(5, 1)},
    "Expand": {"shape": Slot(8, 1)},
    "Tile": {"repeats": Slot(6, 1)},
    "CumSum": {"axis": Slot(11, 1, INT64, True)},
    "CumProd": {"axis": Slot(26, 1, INT64, True)},
    "Trilu": {"k": Slot(14, 1, INT64, True)},
}


@cache
def operand_slots(kind: OpKind) -> dict[str, Slot]:
    """The parameters that this schema version takes as operands."""
    slots = SLOTS.get(kind.code, {})
    return {name: slot for name, slot in slots.items() if slot.since <= kind.version}


@cache
def attribute_names(code: str) -> set[str]:
    """Every attribute and parameter that a standard op has in some opset."""
    kinds = filter(None, (standard_kind(code, opset) for opset in range(1, NEWEST_OPSET + 1)))
    return {name for kind in kinds for name in kind.attribute_types} | set(SLOTS.get(code, ()))


def parameter(op: Op, name: str, default: Any = None) -> Any:
    """A parameter as a number or tuple. Declines if it is known only at run time."""
    slot = SLOTS.get(op.code, {}).get(name)
    if slot is None or op.kind.version < slot.since:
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
        raise Declined(f"axis {axis} is outside rank {rank}")
    return axis % rank


def axis_of(op: Op) -> int:
    """The `axis` parameter, counted from the front of the first operand."""
    return normal_axis(parameter(op, "axis"), op.input.rank)


def permutation(op: Op) -> tuple[int, ...]:
    return op.attr("perm") or tuple(reversed(range(op.input.rank)))


def reduced_axes(op: Op) -> tuple[int, ...]:
    """The axes that a reduction removes, in order."""
    rank = op.input.rank
    if axes := integers(op, "axes"):
        return tuple(sorted({normal_axis(axis, rank) for axis in axes}))
    return () if op.attr("noop_with_empty_axes") else tuple(range(rank))


def softmax_axes(op: Op) -> range:
    """The axes that are normalised together: before opset 13, all from `axis` on."""
    axis = axis_of(op)
    return range(axis, axis + 1 if op.kind.version >= 13 else op.input.rank)


def slices(op: Op) -> dict[int, tuple[int, int, int]]:
    """The start, end and step of a Slice on each axis, as written."""
    starts, ends = integers(op, "starts"), integers(op, "ends")
    axes = integers(op, "axes") or range(len(starts))
    steps = integers(op, "steps") or (1,) * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        raise Declined("its parameters are inconsistent")
    bounds = zip(starts, ends, steps, strict=True)
    return {normal_axis(a, op.input.rank): each for a, each in zip(axes, bounds, strict=True)}


def picked(size: int, start: int, end: int, step: int) -> range:
    """The positions that a Slice takes from an axis. Unlike Python, ONNX clamps a low start."""
    if step < 0 and end in (2**31 - 1, 2**63 - 1):
        raise Declined("runtimes disagree on a backward Slice that ends at the largest integer")
    start, end = (start + size if start < 0 else start), (end + size if end < 0 else end)
    if step > 0:
        return range(min(max(start, 0), size), min(max(end, 0), size), step)
    return range(min(max(start, 0), size - 1), min(max(end, -1), size - 1), step)


def padding(op: Op) -> list[tuple[int, int]]:
    """What a Pad adds before and after each axis."""
    pads, rank = integers(op, "pads"), op.input.rank
    axes = [normal_axis(axis, rank) for axis in integers(op, "axes")] or range(rank)
    if len(pads) != 2 * len(axes):
        raise Declined("its pads do not match its axes")
    given = {axis: (pads[i], pads[i + len(axes)]) for i, axis in enumerate(axes)}
    return [given.get(axis, (0, 0)) for axis in range(rank)]
