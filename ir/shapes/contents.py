"""The elements of small integer tensors, so that shapes computed by the graph become known."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..dims import Dim, Symbolic, is_static, product, static, unknown
from ..errors import Declined, IllTyped
from ..graph import CONTENT_DTYPES, CONTENT_LIMIT, Content, Op, Value
from ..payloads import Array
from ..types import TensorType

Entry = Dim | None  # None is an unknown element. A Symbolic one is never negative.
Follower = Callable[[Op, tuple[int, ...]], Any]


def content_of(op: Op, result: TensorType) -> Content | None:
    """What is known of the elements of an op's only result."""
    follow = op.definition.contents
    if (
        not follow
        or result.dtype not in CONTENT_DTYPES
        or result.shape is None
        or not is_static(result.shape)
    ):
        return None
    shape = static(result.shape)
    if math.prod(shape) > CONTENT_LIMIT:
        return None
    try:
        found = follow(op, shape)
    except (Declined, IndexError, ValueError):  # an op that would fail at run time has no content
        return None
    entries = () if found is None else tuple(np.asarray(found, object).flat)
    if found is None or len(entries) != math.prod(shape):
        return None
    low, high = result.dtype.bounds
    kept = tuple(None if isinstance(e, int) and not low <= e <= high else e for e in entries)
    return kept if not kept or any(entry is not None for entry in kept) else None


def as_array(value: Value) -> Array:
    """The entries of a value, in its shape."""
    shape = static(value.shape)
    if math.prod(shape) > CONTENT_LIMIT:
        raise Declined("too large to follow")
    array = np.empty(math.prod(shape), object)
    if value.content is not None:
        array[:] = value.content
    return array.reshape(shape)


def shape_entries(value: Value) -> Sequence[Entry]:
    """The elements of a shape operand, as far as they are known."""
    if value.content is not None:
        return value.content
    length = product(value.shape)
    if not isinstance(length, int) or length > CONTENT_LIMIT:
        raise Declined("the rank is unknown")
    return [None] * length


def as_size(entry: Entry) -> Dim:
    if isinstance(entry, int) and entry < 0:
        raise IllTyped("a size is negative")
    return unknown() if entry is None else entry


def sizes_in(value: Value) -> tuple[Dim, ...]:
    return tuple(map(as_size, shape_entries(value)))


def are_sizes(*entries: Dim) -> bool:
    return all(isinstance(entry, Symbolic) or entry >= 0 for entry in entries)


def unchanged(op: Op, _: tuple[int, ...]) -> Content | None:
    return op.input.content


def pointwise(function: Callable[..., Entry]) -> Follower:
    def follow(op: Op, shape: tuple[int, ...]) -> list[Entry]:
        columns = [np.broadcast_to(as_array(value), shape).flat for value in op.operands]
        return [function(*row) for row in zip(*columns, strict=True)]

    return follow


def binary(
    on_integers: Callable[[int, int], Entry], on_sizes: Callable[[Dim, Dim], Entry] | None = None
) -> Follower:
    """Arithmetic on two entries. `on_sizes` gets those that are symbolic but not negative."""

    def apply(left: Entry, right: Entry) -> Entry:
        if left is None or right is None:
            return None
        if isinstance(left, int) and isinstance(right, int):
            return on_integers(left, right)
        return on_sizes(left, right) if on_sizes and are_sizes(left, right) else None

    follow = pointwise(apply)
    return lambda op, shape: follow(op, shape) if len(op.inputs) == 2 else None
