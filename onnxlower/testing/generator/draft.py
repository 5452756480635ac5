"""A model as it is being drawn."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from random import Random
from typing import Any, TypeVar

import numpy as np

from ...ir import (
    ASSUMPTIONS,
    BOOL,
    DOUBLE,
    FLOAT,
    FLOAT16,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    Choices,
    Declined,
    Dim,
    DType,
    FrozenMap,
    GraphBuilder,
    Module,
    Tensor,
    Value,
    is_static,
    live,
    symbol,
)

T = TypeVar("T")
Move = Callable[["Draft"], Value | Sequence[Value]]
MOVES: list[Move] = []
FLOATS = (FLOAT, FLOAT, FLOAT, FLOAT, FLOAT, FLOAT, FLOAT16, DOUBLE)
INTEGERS = (INT64, INT64, INT32, INT32, INT8, UINT8, INT16)
NUMBERS = FLOATS + INTEGERS[:5]
EVERYTHING = (*FLOATS, *INTEGERS, BOOL, BOOL)
_MAX_ELEMENTS = 4096


def move(weight: int = 1) -> Callable[[Move], Move]:
    """Register a way to extend a model. It may decline, and is then undone."""

    def register(function: Move) -> Move:
        MOVES.extend([function] * weight)
        return function

    return register


class Draft(Choices):
    def __init__(self, rng: Random) -> None:
        super().__init__(rng)
        self.b = GraphBuilder(rng.choice((18, 21, 13, 17, 11, 20, 14, 9, 23, 18, 21, 12)))
        self.pool: list[Value] = []
        self.defaults: dict[Value, Tensor] = {}
        self.ranges: dict[str, tuple[float, float]] = {}
        self.assumptions = [fact for fact in ASSUMPTIONS if self.chance(0.35)]
        self.symbolic, self.depth, self.inputs = self.chance(0.15), 0, 0

    def chance(self, probability: float = 0.5) -> bool:
        """In a form that hypothesis shrinks to False, and so to a plainer model."""
        return self.rng.randrange(100) >= 100 * (1 - probability)

    def some(self, options: Sequence[T], least: int = 1) -> list[T]:
        left = list(options)
        return [left.pop(self.rng.randrange(len(left))) for _ in range(self.between(least, len(left)))]

    def axis(self, rank: int) -> int:
        return self.between(-rank if self.b.opset >= 11 else 0, rank - 1)

    def shape(self, rank: int | None = None) -> list[Dim]:
        rank = self.one_of(2, 1, 3, 4, 4, 5, 5, 6, 3, 0) if rank is None else rank
        dims: list[Dim] = [
            self.one_of(*(2, 1, 3, 4, 2, 3, 6, 5)[: 8 if rank < 5 else 6]) for _ in range(rank)
        ]
        if dims and self.chance(0.02):
            dims[self.rng.randrange(rank)] = 0
        if dims and self.symbolic:
            dims[0] = symbol("N")
        if rank > 2 and self.symbolic and self.chance(0.2):
            dims[1] = symbol("S")
        return dims

    def input(self, dtype: DType, shape: Sequence[Dim], bounds: tuple[float, float] | None = None) -> Value:
        self.inputs += 1
        value = self.b.input(f"x{self.inputs}", dtype, shape)
        if bounds is None and dtype is not BOOL and self.chance(0.5):
            bounds = self.one_of((-4, 4), (0, 1), (1, 9), (-100, 100), (0, 2**24), (0, 3000))
            bounds = (-4, 4) if dtype.is_float and bounds[1] > 100 else bounds
        if bounds is not None:
            self.ranges[value.name] = bounds
        elif is_static(shape) and self.chance(0.1):
            self.defaults[value] = Tensor.of(self.data(dtype, shape), dtype)
        return value

    def data(self, dtype: DType, shape: Sequence[Dim]) -> Any:
        """Often one number throughout, since rules look for those."""
        sizes = [dim if isinstance(dim, int) else 1 for dim in shape]
        if not self.chance(0.25):
            return self.values(sizes, dtype)
        numbers = (0, 1, 2, -0.0, 0.5, -1) if dtype.is_float else (0, 1, 2)
        return np.full(sizes, self.one_of(*numbers)).astype(dtype.numpy)

    def constant(self, dtype: DType, shape: Sequence[Dim]) -> Value:
        return self.b.constant(self.data(dtype, shape), dtype)

    def pick(self, dtypes: Sequence[DType] = EVERYTHING, ranks: Sequence[int] = range(7)) -> Value:
        """A recent value of the model, converted if need be, or else a new input."""
        fitting = [value for value in self.pool if value.rank in ranks]
        if fitting and not self.chance(0.08):
            value = self.rng.choice(fitting) if self.chance(0.25) else fitting[-1]
            return value if value.dtype in dtypes else self.cast(value, self.rng.choice(dtypes))
        shape = self.shape(None if len(ranks) == 7 else self.rng.choice(ranks))
        dtype = self.rng.choice(dtypes)
        return self.constant(dtype, shape) if self.chance(0.1) else self.input(dtype, shape)

    def partner(self, value: Value, dtype: DType | None = None) -> Value:
        """A value that broadcasts with `value`."""
        dtype = dtype or value.dtype
        alike = [each for each in self.pool if each.shape == value.shape and each.dtype is dtype]
        if alike and self.chance(0.3):
            return self.rng.choice(alike)
        dims = [self.one_of(dim, 1) if dim != 1 else self.one_of(1, 1, 2) for dim in value.shape]
        dims = dims[self.one_of(0, 0, self.between(0, len(dims))) :]
        return (
            self.constant(dtype, dims)
            if self.chance(0.55) or not self._is_drawable(dims)
            else self.input(dtype, dims)
        )

    @staticmethod
    def _is_drawable(dims: Sequence[Dim]) -> bool:
        return all(isinstance(dim, int) or dim in (symbol("N"), symbol("S")) for dim in dims)

    def cast(self, value: Value, dtype: DType) -> Value:
        if value.dtype.is_float and dtype.is_integer:  # out of range, the result is undefined
            value = self.b.op("Clip", value, min=max(dtype.bounds[0], -100), max=100)
        return self.b.op("Cast", value, to=dtype)

    def grow(self, steps: int) -> list[Value]:
        made: list[Value] = []
        for _ in range(steps):
            count, function = len(self.b.ops), self.rng.choice(MOVES)
            try:
                found = function(self)
                results = [found] if isinstance(found, Value) else list(found)
                for value in (
                    value for op in self.b.ops[count:] for value in op.results if value.known_shape
                ):
                    if (
                        value.rank > 7
                        or math.prod(d if isinstance(d, int) else 3 for d in value.shape) > _MAX_ELEMENTS
                    ):
                        raise Declined("too large")
                made += [value for value in results if value.shape is not None]
                self.pool += results
            except Declined:
                del self.b.ops[count:]
        return made

    def finished(self) -> Module | None:
        """The model whose outputs are all that nothing reads, and a few that something does."""
        read = {value for op in self.b.ops for value in op.reads}
        inner = [value for op in self.b.ops for value in op.results if value.known_shape is not None]
        outputs = [value for value in self.pool if value not in read] + [
            v for v in inner if v in read and self.chance(0.06)
        ]
        if not inner or not outputs:
            return None
        module = self.b.module({f"y{i}": value for i, value in enumerate(outputs)})
        graph = replace(module.graph, ops=tuple(live(module.graph.ops, outputs)))
        inputs = tuple(value for value in graph.inputs if graph.uses(value))
        self.ranges = {value.name: self.ranges[value.name] for value in inputs if value.name in self.ranges}
        defaults = FrozenMap({value: self.defaults[value] for value in inputs if value in self.defaults})
        return module.with_graph(replace(graph, inputs=inputs, defaults=defaults))
