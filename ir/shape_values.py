"""The elements of small integer tensors, so that shapes computed by the graph become known."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .dims import Dim, Symbolic, derived, is_static, plus, product, quotient, static
from .dtypes import BOOL, INT64
from .errors import Declined
from .families import RESHAPES
from .graph import CONTENT_DTYPES, CONTENT_LIMIT, Content, Op, Value
from .parameters import axis_of, permutation, picked, slices
from .payloads import Array
from .types import TensorType

Entry = Dim | None  # a Symbolic entry is never negative


def content_of(op: Op, result: TensorType) -> Content | None:
    """What is known of the elements of an op's only result."""
    if result.dtype not in CONTENT_DTYPES or result.shape is None or not is_static(result.shape):
        return None
    shape = static(result.shape)
    if math.prod(shape) > CONTENT_LIMIT:
        return None
    try:
        entries = _entries(op, shape)
    except (Declined, IndexError, ValueError):  # an op that would fail at run time has no content
        return None
    if entries is None or len(entries) != math.prod(shape):
        return None
    low, high = result.dtype.bounds
    kept = tuple(None if isinstance(e, int) and not low <= e <= high else e for e in entries)
    return kept if not kept or any(entry is not None for entry in kept) else None


def _entries(op: Op, shape: tuple[int, ...]) -> Sequence[Entry] | None:
    code = op.code
    if code == "Shape":
        return op.input.shape[op.attr("start", 0) : op.attr("end")]
    if code == "Size":
        return [product(op.input.shape)]
    if all(value.content is None for value in op.operands):
        return None
    if code in RESHAPES or code == "Identity":
        return op.input.content
    if code == "Cast":
        if op.attr("to") == BOOL:
            return [int(e != 0) if isinstance(e, int) else None for e in op.input.content or ()]
        return op.input.content
    if code == "ConstantOfShape":
        return [op.attr("value").array().item()] * math.prod(shape)
    if code == "Range":
        start, _, step = (_array(value).item() for value in op.operands)
        known = isinstance(start, int) and isinstance(step, int)
        return [start + i * step for i in range(shape[0])] if known else None
    if code == "ReduceProd" and op.input.rank == 1 and math.prod(shape) == 1:
        factors = [each for each in _array(op.input).tolist() if each is not None]
        return [product(factors)] if len(factors) == op.input.shape[0] and _sizes(*factors) else None
    if code in _POINTWISE and not op.attr("fmod"):
        columns = [np.broadcast_to(_array(value), shape).flat for value in op.operands]
        return [_POINTWISE[code](*row) for row in zip(*columns, strict=True)]
    moved = _moved(op, shape)
    return None if moved is None else list(np.asarray(moved, object).flat)


def _moved(op: Op, shape: tuple[int, ...]) -> Any:
    match op.code:
        case "Gather":
            indices = _array(op.operands[1])
            if is_static(indices.flat):
                return np.take(_array(op.input), indices.astype(INT64.numpy), axis_of(op))
        case "Concat":
            return np.concatenate([_array(value) for value in op.operands], axis_of(op))
        case "Transpose":
            return _array(op.input).transpose(permutation(op))
        case "Expand":
            return np.broadcast_to(_array(op.input), shape)
        case "Slice":
            data = _array(op.input)
            for axis, bounds in slices(op).items():
                data = np.take(data, list(picked(data.shape[axis], *bounds)), axis)
            return data
    return None


def _array(value: Value) -> Array:
    shape = static(value.shape)
    if math.prod(shape) > CONTENT_LIMIT:
        raise Declined("too large to follow")
    array = np.empty(math.prod(shape), object)
    if value.content is not None:
        array[:] = value.content
    return array.reshape(shape)


def _sizes(*entries: Dim) -> bool:
    return all(isinstance(entry, Symbolic) or entry >= 0 for entry in entries)


def _arithmetic(
    on_integers: Callable[[int, int], Entry], on_sizes: Callable[[Dim, Dim], Entry] | None = None
) -> Callable[..., Entry]:
    def apply(*entries: Entry) -> Entry:
        left, right = entries
        if left is None or right is None:
            return None
        if isinstance(left, int) and isinstance(right, int):
            return on_integers(left, right)
        return on_sizes(left, right) if on_sizes and _sizes(left, right) else None

    return apply


def _truncated(left: int, right: int) -> Entry:
    return (abs(left) // abs(right)) * (1 if (left < 0) == (right < 0) else -1) if right else None


def _equal(left: Entry, right: Entry) -> Entry:
    if left is None or right is None:
        return None
    if left == right or (isinstance(left, int) and isinstance(right, int)):
        return left == right
    return None if _sizes(left, right) else False


def _where(condition: Entry, chosen: Entry, other: Entry) -> Entry:
    return None if condition is None else chosen if condition else other


_POINTWISE: dict[str, Callable[..., Entry]] = {
    "Add": _arithmetic(operator.add, plus),
    "Sub": _arithmetic(operator.sub, lambda a, b: a if b == 0 else 0 if a == b else None),
    "Mul": _arithmetic(operator.mul, operator.mul),
    "Div": _arithmetic(_truncated, lambda a, b: quotient(a, b) or derived("//", a, b)),
    "Mod": _arithmetic(lambda a, b: a % b if b else None),
    "Min": _arithmetic(min, lambda a, b: a if a == b else None),
    "Max": _arithmetic(max, lambda a, b: a if b in (a, 0) else None),
    "Neg": lambda entry: -entry if isinstance(entry, int) else None,
    "Equal": _equal,
    "Where": _where,
}
