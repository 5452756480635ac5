"""Seeded, valid instances of an operator. Each definition's `draw` is written with these helpers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, TypeVar

import numpy as np

from .dtypes import BFLOAT16, BOOL, FLOAT, INT64, PLAIN, STRING, DType
from .errors import Declined
from .graph import Graph, Value
from .payloads import Array
from .schemas import Formal, OpKind, type_string

T = TypeVar("T")
Sizes = tuple[int, ...]
# numpy has no bfloat16 of its own, and onnxruntime hardly a kernel for it.
_DRAWN_DTYPES = sorted(PLAIN - {BFLOAT16})
_TIES = (0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 2.0)
_SPECIAL = (np.inf, -np.inf, np.nan, 1e-30, -1e-7, 300.0, -3e4)


@dataclass(frozen=True, slots=True)
class Made:
    """An operand that is not a tensor, and so is made by another op."""

    code: str
    operands: tuple[Any, ...]


@dataclass(frozen=True, slots=True)
class Fixed:
    """An operand that is valid only with these values, such as indices."""

    array: Array
    constant: bool = False  # whether it may not come at run time


@dataclass(frozen=True, slots=True)
class Body:
    """A nested graph. `build` gets a builder and a value for each input, and returns the outputs."""

    inputs: Sequence[tuple[DType, Sizes]]
    build: Callable[..., Sequence[Value]]


@dataclass(frozen=True, slots=True)
class Instance:
    """One op with values for its operands. Parameters are among the settings, as in the builder."""

    operands: tuple[Array | Fixed | Made | None, ...]
    settings: dict[str, Any | Body | Graph]
    results: int


class Choices:
    """Seeded choices of numbers and tensors."""

    def __init__(self, rng: Random, special: bool = False) -> None:
        self.rng, self.numpy = rng, np.random.default_rng(rng.getrandbits(32))
        self.special = special  # whether floats may be infinite, NaN, huge or tiny

    def one_of(self, *options: T) -> T:
        return self.rng.choice(options)

    def chance(self, probability: float = 0.5) -> bool:
        return self.rng.random() < probability

    def between(self, low: int, high: int) -> int:
        if high < low:
            raise Declined("no such number")
        return self.rng.randint(low, high)

    def several(self, count: int, low: int, high: int) -> Sizes:
        return tuple(self.between(low, high) for _ in range(count))

    def maybe(self, item: T) -> T | None:
        return item if self.chance() else None

    def flag(self) -> int | None:
        return self.one_of(None, 0, 1, 1)

    def values(self, shape: Sequence[int], dtype: DType) -> Array:
        rng = self.numpy
        if dtype is STRING:
            return np.array(rng.choice(["a", "b b", "The", "7"], shape), object)
        if dtype is BOOL:
            return np.asarray(rng.random(shape) < 0.5)
        if dtype.is_integer:
            low, high = map(int, dtype.bounds)
            reach = 128 if dtype.bits == 8 and self.special else 6
            drawn = rng.integers(max(low, -reach), min(high, 2 * reach), shape, endpoint=True)
            return np.asarray(drawn).astype(dtype.numpy)
        marked = rng.random(shape) < self.one_of(0, 0.2, 0.6)
        drawn = np.where(marked, rng.choice(_TIES, shape), rng.normal(0, 2, shape))
        if self.special:
            drawn = np.where(rng.random(shape) < self.one_of(0.03, 0.3), rng.choice(_SPECIAL, shape), drawn)
        return np.asarray(drawn).astype(dtype.numpy)


class Draw(Choices):
    """The random choices for one instance of one version of an operator."""

    def __init__(self, rng: Random, kind: OpKind, special: bool = False) -> None:
        super().__init__(rng, special)
        self.kind = kind
        self.dtypes: dict[str, DType] = {}  # by type variable; a caller may fix some beforehand
        self.roomy = False  # whether sizes and windows may be as large as in real models
        self.hint: Sizes | None = None  # a shape to draw first, so that the op fits another

    # Attributes

    def has(self, name: str) -> bool:
        """Whether this version has an attribute, parameter or operand."""
        kind = self.kind
        return (
            name in kind.attribute_types or name in kind.slots or any(f.role == name for f in kind.operands)
        )

    def option(self, name: str, *items: T) -> T | None:
        """One of the values that this version has for an attribute, or None to leave it out."""
        allowed = [item for item in items if (name, item) not in self.kind.lacked_values]
        return self.one_of(None, *allowed, *allowed) if self.has(name) else None

    # Shapes

    def size(self, least: int = 0) -> int:
        if self.roomy:
            return max(least, self.one_of(1, 2, 3, 4, 5, 7, 8, 19))
        return 0 if not least and self.chance(0.04) else max(least, self.one_of(1, 1, 2, 2, 3, 3, 4, 5))

    def shape(self, min_rank: int = 0, max_rank: int = 5, least: int = 0) -> Sizes:
        hint, self.hint = self.hint, None
        if hint is not None and min_rank <= len(hint) <= max_rank and min(hint, default=least) >= least:
            return hint
        return tuple(self.size(least) for _ in range(self.between(min_rank, max_rank)))

    def broadcastable(self, shape: Sizes) -> Sizes:
        """A shape that broadcasts to the given one."""
        if self.chance(0.4):
            return shape
        return tuple(self.one_of(size, size, 1) for size in shape[self.between(0, len(shape)) :])

    def spelt(self, axis: int, rank: int) -> int:
        """An axis, counted from either end if this version allows that."""
        return axis - rank if self.kind.version >= 11 and self.chance(0.3) else axis

    def axis(self, rank: int) -> int:
        return self.spelt(self.rng.randrange(rank), rank)

    def axes(self, rank: int) -> list[int]:
        """Some distinct axes, at least one, in any order."""
        return [self.spelt(axis, rank) for axis in self.rng.sample(range(rank), self.between(1, rank))]

    # Values

    def _chosen(self, formal: Formal) -> DType:
        if formal.variable not in self.dtypes:
            allowed = [each for each in _DRAWN_DTYPES if type_string(each) in formal.allowed]
            usual = FLOAT in allowed and self.chance(0.45)
            self.dtypes[formal.variable] = FLOAT if usual else self.one_of(*allowed or [STRING])
        return self.dtypes[formal.variable]

    def dtype(self, slot: int = 0) -> DType:
        """The element type of an operand. Those that the schema ties together get the same."""
        return self._chosen(self.kind.operand(slot))

    def result_dtype(self) -> DType:
        return self._chosen(self.kind.result(0))

    def data(self, shape: Sequence[int], slot: int = 0) -> Array:
        """Any values for an operand, with ties among them."""
        return self.values(shape, self.dtype(slot))

    def within(self, shape: Sequence[int], low: float, high: float, slot: int = 0) -> Fixed:
        """Values for an operand that has to stay between two bounds, both included."""
        dtype = self.dtype(slot)
        if dtype.is_float:
            return Fixed(np.asarray(self.numpy.uniform(low, high, shape)).astype(dtype.numpy))
        drawn = self.numpy.integers(int(max(low, dtype.bounds[0])), int(high), shape, endpoint=True)
        return Fixed(np.asarray(drawn).astype(dtype.numpy))

    def fixed(self, items: Any, slot: int) -> Fixed:
        return Fixed(np.asarray(items).astype(self.dtype(slot).numpy))

    def indices(self, shape: Sequence[int], size: int, slot: int = 1) -> Fixed:
        """Positions along an axis, some of them counted from its end."""
        low = -size if self.kind.version >= 11 and self.chance() else 0
        return self.within(shape, low, size - 1, slot)

    def sizes(self, items: Any) -> Fixed:
        return Fixed(np.asarray(items, INT64.numpy))

    def instance(self, *operands: Array | Fixed | Made | None, **settings: Any) -> Instance:
        """Operands, `results` (their count) and settings that this version lacks are left out."""
        results = settings.pop("results", 1)
        kept = {name: item for name, item in settings.items() if item is not None and self.has(name)}
        most_operands, most_results = self.kind.operand_counts[-1], self.kind.result_counts[-1]
        return Instance(operands[:most_operands], kept, min(results, most_results))
