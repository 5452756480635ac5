"""Makes the ops of the static model, each only once, and those that compute its sizes."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from ..analysis.ranges import Ranges
from ..builder import GraphBuilder
from ..dims import is_static, static
from ..dtypes import BOOL, INT32, INT64, STRING, DType
from ..folding import evaluate, is_foldable
from ..graph import Attributes, Op, Value
from ..module import FINITE, Module
from ..ops.creation import draws_random
from ..predicates import has_static_shape, is_quantizer
from ..schemas import OpKind
from ..shapes.sizes import Atom, Polynomial, Size, lone
from ..shapes.solver import Solver
from .entries import Call

_SMALL = 4096  # elements of a constant that is folded, or looked up by its contents
_OPS = {"min": "Min", "max": "Max", "less": "Less", "equal": "Equal"}


class Emitter(GraphBuilder):
    """A size is computed as an int64 vector of one element. That never relies on what the solver assumes."""

    def __init__(self, start: Module) -> None:
        super().__init__(start.dialect)
        self.ranges, self.solver = Ranges(start), Solver()
        self.assumes_finite = FINITE in start.grants.assumptions
        self.label = ""
        self.visits = 0  # of the original's ops, which may emit nothing
        self._made: dict[Hashable, list[Value]] = {}
        self._constants: dict[Hashable, Value] = {}
        self._tensors: dict[Polynomial, Value] = {}
        self._variables: dict[Value, Size] = {}

    @property
    def work(self) -> int:
        return max(len(self.ops), self.visits)

    def _name(self, what: str) -> str:
        return f"{self.label}/{what}_{len(self.ops)}"

    def constant(self, data: Any, dtype: DType | None = None) -> Value:
        return self._interned(super().constant(data, dtype))

    def _interned(self, value: Value) -> Value:
        tensor = value.tensor
        if tensor is None or tensor.size > _SMALL or tensor.dtype is STRING:
            return value
        return self._constants.setdefault((tensor.dtype, tensor.shape, tensor.to_bytes()), value)

    def emit(
        self, kind: OpKind, inputs: Sequence[Value | None], attrs: Attributes, count: int = 1
    ) -> list[Value]:
        operands = tuple(value and self._interned(value) for value in inputs)
        if (made := self._made.get((kind, operands, attrs.key, count))) is not None:
            return made
        return self.include(self._typed(kind, operands, attrs, count))

    def typed(self, op: Op) -> Op:
        """The op with the results that its operands give it. It is not added."""
        return self._typed(
            op.kind, tuple(v and self._interned(v) for v in op.inputs), op.attrs, len(op.outputs)
        )

    def include(self, op: Op) -> list[Value]:
        key = (op.kind, op.inputs, op.attrs.key, len(op.outputs))
        if key in self._made:
            return self._made[key]
        if _folds(op) and (tensors := evaluate(op)) is not None:
            self._made[key] = [self.constant(each) for each in tensors]
            return self._made[key]
        if not draws_random(op):
            self._made[key] = op.results
        elif "seed" in op.attrs:  # so that the copies of an unrolled op do not all draw the same
            op = op.rewired(
                op.inputs, None, Attributes(op.attrs | {"seed": op.attrs["seed"] + len(self.ops)})
            )
        self.ops.append(op)
        self.ranges.remember(op)
        return op.results

    def cast(self, value: Value, dtype: DType) -> Value:
        return value if value.dtype is dtype else self.op("Cast", value, to=dtype)

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        if value.shape == tuple(shape):
            return value
        if 0 in shape:
            return self.full(shape, 0, value.dtype)
        return self.op("Reshape", value, self.constant(list(shape), INT64))

    def full(self, shape: Sequence[int], fill: Any, dtype: DType) -> Value:
        if math.prod(shape) <= _SMALL:
            return self.constant(np.full(shape, fill, dtype.numpy), dtype)
        return self.op("Expand", self.constant(fill, dtype), shape=shape)

    def slice(self, value: Value, axis: int, start: int, end: int, step: int = 1) -> Value:
        if (start, end, step) == (0, value.shape[axis], 1):
            return value
        return self.op(
            "Slice", value, starts=[start], ends=[end], axes=[axis], steps=None if step == 1 else [step]
        )

    def iota(self, count: int, behind: int = 0) -> Value:
        """0 to count - 1, with so many axes of size 1 behind. A long one is kept out of the file."""
        shape = (count, *[1] * behind)
        if count <= _SMALL:
            return self.constant(np.arange(count).reshape(shape), INT64)
        width = math.isqrt(count)
        grid = self.add(self.mul(self.iota(rows := -(-count // width), 1), width), self.iota(width))
        return self.reshape(self.slice(self.reshape(grid, [rows * width]), 0, 0, count), shape)

    def clip(self, value: Value, low: float, high: float) -> Value:
        if self.ranges[value].within(low, high):
            return value
        # Runtimes lack a Clip of some narrow integers.
        wide = INT32 if value.dtype.is_integer and value.dtype.bits < 32 else value.dtype
        return self.cast(self.op("Clip", self.cast(value, wide), min=low, max=high), value.dtype)

    def count(self, flags: Value, axes: Sequence[int]) -> Value:
        return self.op("ReduceSum", self.cast(flags, INT64), axes=axes, keepdims=0)

    def all_of(self, *flags: Value | None) -> Value | None:
        given = list(filter(None, flags))
        return reduce(lambda a, b: self.op("And", a, b), given) if given else None

    def variable(self, value: Value, name: str = "", low: float = -math.inf, high: float = math.inf) -> Size:
        """The size that a tensor of one element holds. The bounds are those that its range does not show."""
        value = self.reshape(self.cast(value, INT64), [1])
        if value not in self._variables:
            found = self.ranges[value]
            low, high = max(low, found.low), min(high, found.high)
            size = self._variables[value] = (
                int(low) if low == high else lone(Atom(name or self.label, low, high))
            )
            if isinstance(size, Polynomial):
                self._tensors[size] = value
        return self._variables[value]

    def tensor(self, size: Size) -> Value:
        size = self.solver.settled(size)
        if not isinstance(size, Polynomial):
            return self.constant([size], INT64)
        if size not in self._tensors:
            self._tensors[size] = self._applied(size.atom) if size.atom else self._summed(size)
        return self._tensors[size]

    def truth(self, size: Size) -> Value:
        return self.cast(self.tensor(size), BOOL)

    def shifted(self, value: Value, offset: Size) -> Value:
        return value if offset == 0 else self.add(value, self.cast(self.tensor(offset), value.dtype))

    def scaled(self, value: Value, factor: Size) -> Value:
        return value if factor == 1 else self.mul(value, self.cast(self.tensor(factor), value.dtype))

    def divisor(self, size: Size) -> Value:
        """At least 1, whatever the caller feeds."""
        value = self.tensor(size)
        return value if self.ranges[value].low >= 1 else self.op("Max", value, 1)

    def _summed(self, size: Polynomial) -> Value:
        terms = [
            self.scaled(reduce(self.mul, (self.tensor(lone(atom)) for atom in monomial)), factor)
            for monomial, factor in size.terms.items()
            if monomial
        ]
        return self.shifted(reduce(self.add, terms), size.offset)

    def _applied(self, atom: Atom) -> Value:
        if isinstance(atom.function, Call):
            return self._computed(atom, atom.function)
        if atom.name == "quotient":
            whole, part = self.tensor(atom.arguments[0]), self.divisor(atom.arguments[1])
            return self.div(
                self.sub(whole, self.op("Mod", whole, part)) if self.ranges[whole].low < 0 else whole, part
            )
        if atom.name == "select":
            return self.op("Where", self.truth(atom.arguments[0]), *map(self.tensor, atom.arguments[1:]))
        return self.cast(self.op(_OPS[atom.name], *map(self.tensor, atom.arguments)), INT64)

    def _computed(self, atom: Atom, call: Call) -> Value:
        """From a table where that is small, since a backend's floats may be coarser than the model's."""
        domain, dtype = self.solver.domain(lone(atom)), call.op.output.dtype
        if not dtype.is_float and len(domain) == 1 and domain[0].high - domain[0].low < _SMALL:
            table = self.solver.table(lone(atom), domain)
            place = self.clip(self.tensor(lone(domain[0]) - int(domain[0].low)), 0, len(table) - 1)
            return self.op("Gather", self.constant(table, INT64), place)
        pairs = zip(atom.arguments, call.op.operands, strict=True)
        operands = [
            self.cast(self.tensor(each), like.dtype)
            if isinstance(each, Polynomial)
            else self.constant(each, like.dtype)
            for each, like in pairs
        ]
        return self.cast(self.like(call.op, *operands)[0], dtype if dtype.is_float else INT64)


def _folds(op: Op) -> bool:
    if not is_foldable(op) or is_quantizer(op) or any(value.tensor is None for value in op.operands):
        return False
    if not all(has_static_shape(value) and is_static(value.shape) for value in op.results):
        return False
    return all(math.prod(static(value.shape)) <= _SMALL for value in op.results)


def zero_of(dtype: DType) -> Any:
    return "" if dtype is STRING else 0
