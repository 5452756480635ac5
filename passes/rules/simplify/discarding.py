"""Constants with undefined elements, such as a Cast of log(0), are not folded. A reader may discard just those."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from onnxlower.ir import (
    Array,
    Declined,
    Op,
    Trait,
    Value,
    computed,
    is_static,
    may_round,
    static,
    undefined_elements,
)

from ...engine import Builder, rule
from .. import bounded

_MAX_DEPTH = 16
_MAX_ELEMENTS = 1 << 22


class _Partial(NamedTuple):
    array: Array
    undefined: Array


@rule("Where", "Slice", Trait.GATHERS, within=1)
def fold_past_undefined(op: Op, b: Builder) -> Value | None:
    """A selection from constants is a constant, even if elements that it leaves out are undefined."""
    cone: dict[Op, None] = {}
    if all(each.tensor for each in op.operands) or not _is_constant(op.output, b, cone, _MAX_DEPTH):
        return None
    known: dict[Value, _Partial] = {}
    try:
        for each in cone:
            known[each.output] = _evaluated(each, known)
    except (ValueError, IndexError, OverflowError):  # it would fail at run time too
        return None
    if known[op.output].undefined.any() or not any(each.undefined.any() for each in known.values()):
        return None
    if any(map(may_round, cone)):
        b.rounds()
    _ = op.attrs, list(op.inputs)  # the fold has read them all
    return b.constant(known[op.output].array, op.output.dtype)


def _is_constant(value: Value, b: Builder, cone: dict[Op, None], depth: int) -> bool:
    """Adds the ops that make the value to `cone`, in running order."""
    if value.tensor is not None:
        return value.tensor.size <= _MAX_ELEMENTS
    op = b.producer(value) if depth else None
    if op is None or op.definition.fold is None or len(op.outputs) != 1:
        return False
    if op not in cone:
        if not all(_is_constant(each, b, cone, depth - 1) for each in op.operands):
            return False
        cone[op] = None
    return is_static(value.shape) and math.prod(static(value.shape)) <= _MAX_ELEMENTS


def _evaluated(op: Op, known: dict[Value, _Partial]) -> _Partial:
    arrays: list[Any] = [
        None if v is None else v.tensor.array() if v.tensor else known[v].array for v in op.inputs
    ]
    masks = [known[v].undefined if v in known else bounded.zeros(static(v.shape), bool) for v in op.operands]
    if op.code == "Where":
        undefined = masks[0] | np.where(arrays[0], masks[1], masks[2])
    elif op.has(Trait.ELEMENTWISE):
        undefined = np.logical_or.reduce(np.broadcast_arrays(*masks))
    elif op.has(Trait.REARRANGES) and op.code != "Pad" and not any(mask.any() for mask in masks[1:]):
        undefined = computed(op, [masks[0], *arrays[1:]])[0].astype(bool)
    elif op.code == "Concat":
        undefined = computed(op, masks)[0].astype(bool)
    elif any(mask.any() for mask in masks):
        raise Declined(f"{op.code} reads an undefined element")
    else:
        undefined = bounded.zeros((), bool)
    (array,) = computed(op, arrays)
    return _Partial(array, np.broadcast_to(undefined | undefined_elements(op, arrays), array.shape))
