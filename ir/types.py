"""The types of values."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from .dims import Dim, Shape, unknown
from .dtypes import DType
from .errors import InputError

# numpy's own limit, less the axes that a lowering adds.
MAX_RANK = (32 if np.__version__.startswith("1.") else 64) - 8


class TensorType(NamedTuple):
    """A dense tensor. `shape` is None when even the rank is unknown."""

    dtype: DType
    shape: Shape | None

    def __str__(self) -> str:
        dims = "..." if self.shape is None else ",".join(map(str, self.shape))
        return f"{self.dtype}[{dims}]"


@dataclass(frozen=True, slots=True)
class ContainerType:
    """A sequence, optional, map or sparse tensor. Only a map has a `key`."""

    kind: str
    element: Type | None
    key: DType | None = None

    def __str__(self) -> str:
        return f"{self.kind}({f'{self.key}, ' if self.key else ''}{self.element or '?'})"


@dataclass(frozen=True, slots=True)
class OpaqueType:
    domain: str
    name: str

    def __str__(self) -> str:
        return f"opaque({self.domain}.{self.name})"


Type: TypeAlias = TensorType | ContainerType | OpaqueType


def element_dtype(type_: Type | None) -> DType | None:
    """The dtype of a tensor, or of the tensors inside a container."""
    while isinstance(type_, ContainerType):
        type_ = type_.element
    return type_.dtype if isinstance(type_, TensorType) else None


def map_dims(type_: Type | None, change: Callable[[Dim], Dim]) -> Type | None:
    if isinstance(type_, ContainerType):
        return replace(type_, element=map_dims(type_.element, change))
    if isinstance(type_, TensorType) and type_.shape is not None:
        return TensorType(type_.dtype, tuple(map(change, type_.shape)))
    return type_


def either(left: Type | None, right: Type | None) -> Type | None:
    """A type that covers values of both."""
    if isinstance(left, TensorType) and isinstance(right, TensorType):
        if left.shape is None or right.shape is None or len(left.shape) != len(right.shape):
            return TensorType(left.dtype, None)
        pairs = zip(left.shape, right.shape, strict=True)
        return TensorType(left.dtype, tuple(a if a == b else unknown() for a, b in pairs))
    return left if left == right else without_shape(left or right)


def without_shape(type_: Type | None) -> Type | None:
    if isinstance(type_, ContainerType):
        return replace(type_, element=without_shape(type_.element))
    return TensorType(type_.dtype, None) if isinstance(type_, TensorType) else type_


def contradict(left: Type | None, right: Type | None) -> bool:
    """Whether no value can have both types."""
    if left is None or right is None or left == right:
        return False
    if isinstance(left, ContainerType) and isinstance(right, ContainerType):
        return left.kind != right.kind or contradict(left.element, right.element)
    if not (isinstance(left, TensorType) and isinstance(right, TensorType)):
        return True
    if left.dtype is not right.dtype:
        return True
    if left.shape is None or right.shape is None:
        return False
    return len(left.shape) != len(right.shape) or any(
        isinstance(a, int) and isinstance(b, int) and a != b
        for a, b in zip(left.shape, right.shape, strict=True)
    )


def require_possible(shape: Sequence[object]) -> None:
    if math.prod([size for size in shape if isinstance(size, int)]) >> 62:
        raise InputError(f"a tensor of shape {list(shape)} has more elements than can be counted")
    if len(shape) > MAX_RANK:
        raise InputError(f"a tensor has rank {len(shape)}, and the limit is {MAX_RANK}")
