"""Dimensions: integers, or a coefficient times symbols.

An unknown dimension is a symbol without a public name. So two unknowns are never equal, and
`==` on shapes means "equal at run time".
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias, cast

from .errors import Declined, IllTyped, require_text

_ANONYMOUS = "\0"
_INTEGERS = frozenset({int, bool})
# What exporters write for "any size". Two of these are not the same size.
_PLACEHOLDER_NAMES = frozenset({"?", "None", "none", "-1", "*", "unk", "unknown", "dynamic"})


@dataclass(frozen=True, slots=True)
class Symbolic:
    """`coefficient` times the product of `symbols`, each of which stands for a size."""

    coefficient: int
    symbols: tuple[str, ...]

    def __mul__(self, other: Dim) -> Dim:
        if isinstance(other, Symbolic):
            symbols = tuple(sorted(self.symbols + other.symbols))
            return Symbolic(self.coefficient * other.coefficient, symbols)
        return Symbolic(self.coefficient * other, self.symbols) if other else 0

    __rmul__ = __mul__

    @property
    def anonymous(self) -> bool:
        return self.symbols[0].startswith(_ANONYMOUS)

    def __str__(self) -> str:
        if self.anonymous:
            return "?"
        factor = [str(self.coefficient)] if self.coefficient != 1 else []
        return "*".join([*factor, *self.symbols])

    __repr__ = __str__


Dim: TypeAlias = int | Symbolic
Shape: TypeAlias = tuple[Dim, ...]


class Unknowns:
    """Counts the unknowns made so far, which lets inference tell a result that may be reused."""

    made = 0
    epoch = time.time_ns()


def unknown() -> Symbolic:
    """A dimension that equals no other, even one in a module pickled by another process."""
    Unknowns.made += 1
    return Symbolic(1, (f"{_ANONYMOUS}{Unknowns.made:012}.{os.getpid()}.{Unknowns.epoch}",))


def symbol(name: str) -> Symbolic:
    return Symbolic(1, (name,))


def dim_named(name: str) -> Dim:
    require_text(name)
    return unknown() if name in _PLACEHOLDER_NAMES else symbol(name)


@lru_cache(maxsize=1 << 16)
def derived(*formula: object) -> Symbolic:
    """An unknown that is the same whenever it comes from the same formula."""
    return unknown()


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return total


def plus(left: Dim, right: Dim) -> Dim:
    """The sum of two sizes."""
    if isinstance(left, int) and isinstance(right, int):
        return left + right
    if left == 0 or right == 0:
        return right if left == 0 else left
    if isinstance(left, Symbolic) and isinstance(right, Symbolic) and left.symbols == right.symbols:
        return Symbolic(1, left.symbols) * (left.coefficient + right.coefficient)
    return derived("+", frozenset((left, right)))


def quotient(whole: Dim, part: Dim) -> Dim | None:
    """`whole / part`, if that is a whole number for every value of the symbols."""
    if part == 0:
        return None
    if isinstance(whole, int):
        return whole // part if isinstance(part, int) and whole % part == 0 else None
    divisor, removed = (part, ()) if isinstance(part, int) else (part.coefficient, part.symbols)
    left = list(whole.symbols)
    for name in removed:
        if name not in left:
            return None
        left.remove(name)
    if whole.coefficient % divisor:
        return None
    coefficient = whole.coefficient // divisor
    return Symbolic(coefficient, tuple(left)) if left else coefficient


def broadcast(*shapes: Sequence[Dim]) -> Shape:
    """The shape that the operands broadcast to, given that they do."""
    if len(set(map(tuple, shapes))) == 1:
        return tuple(shapes[0])
    rank = max(map(len, shapes))
    result: list[Dim] = []
    for column in zip(*(padded(shape, rank) for shape in shapes), strict=True):
        sizes = set(column) - {1}
        known = [size for size in sizes if isinstance(size, int)]
        if len(known) > 1:
            raise IllTyped(f"sizes {sorted(known)} do not broadcast")
        if known or len(sizes) < 2:
            result.append(known[0] if known else next(iter(sizes), 1))
        else:
            result.append(derived("broadcast", frozenset(sizes)))
    return tuple(result)


def padded(shape: Sequence[Dim], rank: int) -> Shape:
    """The shape with leading ones, up to `rank`."""
    return (1,) * (rank - len(shape)) + tuple(shape)


def is_static(shape: Iterable[object]) -> bool:
    return _INTEGERS.issuperset(map(type, shape))


def static(shape: Iterable[Dim]) -> tuple[int, ...]:
    """The dimensions as integers. Declines if one is not known."""
    dims = tuple(shape)
    if not is_static(dims):
        raise Declined(f"the shape {list(dims)} is not static", "pin it with --shape or --dim")
    return cast("tuple[int, ...]", dims)


def unknowns(rank: int) -> Shape:
    return tuple(unknown() for _ in range(rank))


def resized(shape: Sequence[Dim], axis: int, size: Dim) -> Shape:
    """The shape with another size on one axis."""
    dims = list(shape)
    dims[axis] = size
    return tuple(dims)


def divided(whole: Dim, part: Dim) -> Dim:
    """`whole / part`, given that this is a whole number."""
    if isinstance(whole, int) and isinstance(part, int) and (not part or whole % part):
        raise IllTyped(f"{whole} is not a multiple of {part}")
    found = quotient(whole, part)
    return derived("//", whole, part) if found is None else found


def agreed(*dims: Dim) -> Dim:
    """The most telling of some sizes that have to be equal."""
    if len(known := {dim for dim in dims if isinstance(dim, int)}) > 1:
        raise IllTyped(f"sizes {sorted(known)} have to be equal")
    return min(dims, key=lambda dim: 0 if isinstance(dim, int) else 1 + dim.anonymous)
