"""What the padding rules build with: masks, changes of capacity, and gathers at true positions."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from ..builder import GraphBuilder
from ..dims import static
from ..dtypes import BOOL, DOUBLE, FLOAT, FLOAT16, INT8, INT32, INT64, STRING, UINT8
from ..errors import require
from ..graph import Graph, Op, Value
from ..module import Module
from ..parameters import parameter_operand
from ..payloads import Array
from ..shapes.sizes import Size
from .emitter import Emitter, zero_of
from .entries import followed, is_small, of_constant
from .values import Fill, Finite, Held, Listed, Padded

MAX_CAPACITY = 1 << 24
_PROVISIONAL = 2  # the capacity of a size that has no bound, until it is known whether a grant gives it one
_FOLLOWED_BACK = 32  # ops
_SELECTABLE = (FLOAT, FLOAT16, DOUBLE, INT32, INT64, UINT8, STRING)  # runtimes lack Where for the others
_PADDABLE = (FLOAT, FLOAT16, DOUBLE, INT32, INT64, UINT8, INT8)
_MODERATE = 1e4  # a fill that later arithmetic on the padding survives


class Padder(Emitter):
    """`live` is false in a branch that is not taken, and in the trips after the last."""

    def __init__(self, start: Module) -> None:
        super().__init__(start)
        self.live: Value | None = None
        self.excesses: list[Value] = []
        self.unbounded: list[Size] = []

    def results(self, op: Op, operands: Sequence[Held | None]) -> list[Held]:
        raise NotImplementedError

    def body(self, graph: Graph, arguments: Sequence[Held], idles: bool = False) -> list[Held]:
        """Its results. With `idles`, what it captures is zero while it is not live."""
        raise NotImplementedError

    def grant(self, op: Op, what: int | str) -> int | None:
        """On an axis of the op's result, or on its trips."""
        raise NotImplementedError

    def apply(self, code: str, *operands: Padded, **parameters: Any) -> Padded:
        """Another op, by its own rule."""
        plain = GraphBuilder(self.dialect)
        plain.op(code, *(each.value for each in operands), **parameters)
        added = [Padded.whole(value) if value else None for value in plain.ops[-1].inputs[len(operands) :]]
        (result,) = self.results(plain.ops[-1], [*operands, *added])
        assert isinstance(result, Padded)
        return result

    @contextmanager
    def only_if(self, truth: Size) -> Iterator[None]:
        outer = self.live
        self.live = outer if truth == 1 else self.all_of(outer, self.truth(truth))
        try:
            with self.solver.scope():
                self.solver.assume(truth, 1)
                yield
        finally:
            self.live = outer

    def exceeded_if(self, flag: Value) -> None:
        self.excesses.append(self.all_of(self.live, flag) or flag)

    # Sizes

    def capacity(self, size: Size) -> int:
        high = self.solver.high(size)
        if high > MAX_CAPACITY and not isinstance(size, int):
            self.unbounded.append(self.solver.settled(size))
            return _PROVISIONAL
        return max(int(high), 0)

    def agreed(self, *sizes: Size) -> Size:
        """One of some sizes that are equal wherever the original runs."""
        best = min(sizes, key=lambda size: (not isinstance(size, int), self.solver.high(size)))
        for size in sizes:
            self.solver.assume(size - best, 0, 0)
        return self.solver.simplest(best)

    def known(self, x: Padded) -> Array | None:
        return of_constant(x.value) if x.value.tensor and is_small(x.value) else x.entries

    def entries(self, x: Padded, depth: int = _FOLLOWED_BACK) -> Array:
        """The elements of a small tensor of integers. Those that depend on data become variables."""
        require(not x.padded_axes and is_small(x.value), "the rank of a result depends on a size")
        if (known := self.known(x)) is not None:
            return known
        if x.source and depth:
            op, operands = x.source
            results = followed(
                op, [self.entries(each, depth - 1) if each else None for each in operands], self.solver
            )
            if results is not None:
                return results[op.results.index(x.value)]
        flat = self.reshape(x.value, [count := math.prod(x.capacities)])
        variables = [self.variable(self.slice(flat, 0, i, i + 1)) for i in range(count)]
        return np.array(variables, object).reshape(x.capacities)

    def listed(self, x: Padded) -> list[Size]:
        return [self.solver.simplest(each) for each in self.entries(x).flat]

    def parameter(self, op: Op, operands: Sequence[Padded | None], name: str) -> list[Size]:
        """Empty if it is left out."""
        if parameter_operand(op, name) is None:
            return np.ravel(op.attr(name, ())).astype(int).tolist()  # type: ignore[no-any-return]
        given = operands[op.kind.slots[name].position]
        assert given is not None
        return self.listed(given)

    def of_entries(self, entries: Any, like: Value | None = None) -> Padded:
        """The tensor of these sizes, as int64 or in the type of another."""
        array, dtype = np.asarray(entries, object), like.dtype if like else INT64
        array = np.array([self.solver.simplest(each) for each in array.flat], object).reshape(array.shape)
        if all(isinstance(each, int) for each in array.flat):
            return Padded.whole(self.constant(array.astype(dtype.numpy), dtype))
        parts = [self.tensor(each) for each in array.flat]
        flat = self.op("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]
        return Padded(self.cast(self.reshape(flat, array.shape), dtype), array.shape, entries=array)

    # Capacities

    def fitted(self, x: Padded, sizes: Sequence[Size] | None = None) -> Padded:
        """With just the room that its sizes need, or others that are known to be the same."""
        sizes = tuple(map(self.solver.simplest, x.sizes if sizes is None else sizes))
        for axis, size in enumerate(sizes):
            x = self.with_capacity(x, axis, self.capacity(size))
        return x if sizes == x.sizes else replace(x, sizes=sizes)

    def fitted_along(self, x: Padded, axis: int, size: Size) -> Padded:
        return self.fitted(x, x.along(axis, size).sizes)

    def fixed(self, x: Padded, axis: int, size: int) -> Padded:
        """For an axis that has this size wherever the original runs."""
        return self.fitted_along(x, axis, self.agreed(x.sizes[axis], size))

    def with_capacity(self, x: Padded, axis: int, capacity: int) -> Padded:
        if (extra := capacity - x.capacities[axis]) <= 0:
            return Padded(self.slice(x.value, axis, 0, capacity), x.sizes, x.fills) if extra else x
        if 0 in x.capacities:
            shape = [capacity if i == axis else each for i, each in enumerate(x.capacities)]
            return x.holding(self.full(shape, zero_of(x.dtype), x.dtype))
        if x.dtype not in _PADDABLE:
            last = np.minimum(np.arange(capacity), x.capacities[axis] - 1)
            return x.along(
                axis, x.sizes[axis], self.op("Gather", x.value, self.constant(last, INT64), axis=axis)
            )
        pads = [0] * 2 * x.rank
        pads[x.rank + axis] = extra
        fills = {each: 0 for each, fill in {axis: 0, **x.fills}.items() if fill == 0}
        if axis in x.padded_axes and x.fills.get(axis) != 0:
            fills.pop(axis, None)
        return Padded(self.op("Pad", x.value, pads=pads), x.sizes, fills)

    # Masks

    def inside(self, x: Padded, axes: Iterable[int], at_least: int = 0) -> Value | None:
        """True in the true corner, along these axes. With `at_least`, so many positions count as true."""
        masks = []
        for axis in sorted(set(axes).intersection(x.padded_axes)):
            size = self.divisor(x.sizes[axis]) if at_least else self.tensor(x.sizes[axis])
            masks.append(self.op("Less", self.iota(x.capacities[axis], x.rank - 1 - axis), size))
        return self.all_of(*masks)

    def where(self, mask: Value | None, kept: Value, other: Any) -> Value:
        if mask is None:
            return kept
        other = other if isinstance(other, Value) else self.constant(other, kept.dtype)
        if kept.dtype is BOOL:
            chosen = self.op("And", mask, kept)
            if other.scalar is False:
                return chosen
            return self.op("Or", chosen, self.op("And", self.op("Not", mask), other))
        wide = kept.dtype if kept.dtype in _SELECTABLE else FLOAT if kept.dtype.is_float else INT64
        return self.cast(self.op("Where", mask, self.cast(kept, wide), self.cast(other, wide)), kept.dtype)

    def masked(self, x: Padded, axes: Iterable[int] | None = None, fill: Fill = 0) -> Padded:
        """With `fill` beyond the true size of these axes, or of all."""
        assert not isinstance(fill, Finite)
        wanted = set(x.padded_axes).intersection(range(x.rank) if axes is None else axes)
        if not (needed := [axis for axis in wanted if x.fills.get(axis) != fill]):
            return x
        fills = {axis: fill for axis in range(x.rank) if axis in needed or x.fills.get(axis) == fill}
        return Padded(self.where(self.inside(x, needed), x.value, fill), x.sizes, fills)

    def harmless(self, x: Padded, fill: float, of: Sequence[Size] = ()) -> Value:
        """With `fill` wherever the original computes nothing. `of` are the sizes that it is broadcast to."""
        spread = [size for size in of if size not in x.sizes and self.solver.low(size) < 1]
        filled = [self.op("Less", 0, self.tensor(size)) for size in spread]
        if self.live is None and not filled and all(x.fills.get(axis) == fill for axis in x.padded_axes):
            return x.value
        mask = self.all_of(self.inside(x, range(x.rank)), self.live, *filled)
        assert mask is not None
        # onnxruntime keeps the sign of a zero only in the last operand of a Where, and a divisor's sign counts.
        return self.reshape(
            self.where(self.op("Not", mask), self.constant(fill, x.dtype), x.value), x.capacities
        )

    def idle(self, x: Held) -> Held:
        """Zero unless it is live, so that what is not meant to run cannot overflow."""
        if isinstance(x, Listed) or self.live is None or not x.dtype.is_float or self.known(x) is not None:
            return x
        zeros = {axis: 0 for axis, fill in x.fills.items() if fill == 0}
        return Padded(self.reshape(self.where(self.live, x.value, 0), x.capacities), x.sizes, zeros)

    def losing(self, x: Padded, largest: bool) -> float:
        """A fill that beats no true element as the largest, or as the smallest."""
        found = self.ranges[x.value]
        end = found.low if largest else found.high
        return end if x.dtype.is_float else int(end)

    def calmed(self, x: Padded, fill: float) -> Padded:
        """For a result into whose padding that fill may have come."""
        return x if abs(fill) <= _MODERATE or not x.dtype.is_float else x.holding(self.harmless(x, 0))

    # Gathers

    def taken(self, x: Padded, axis: int, places: Value, size: Size) -> Padded:
        """The elements at a vector of places. Those that lie in the padding may be anything."""
        x = self.with_capacity(x, axis, max(x.capacities[axis], 1))
        places = self.clip(places, 0, x.capacities[axis] - 1)
        return x.along(axis, size, self.op("Gather", x.value, places, axis=axis))

    def repeating_the_edge(self, x: Padded, axis: int, size: Size, capacity: int | None = None) -> Padded:
        places = self.iota(self.capacity(size) if capacity is None else capacity)
        return self.taken(x, axis, self.op("Min", places, self.tensor(x.sizes[axis] - 1)), size)

    def windowed(self, x: Padded, axis: int, start: Size, size: Size, fill: Fill) -> Padded:
        """`size` elements from `start` on, with `fill` on both sides of the true ones."""
        places = self.shifted(self.iota(self.capacity(size)), start)
        inside = self.op(
            "And", self.op("Less", -1, places), self.op("Less", places, self.tensor(x.sizes[axis]))
        )
        moved = self.taken(x, axis, places, size)
        return moved.holding(
            self.where(
                self.reshape(inside, [*static(inside.shape), *[1] * (x.rank - 1 - axis)]), moved.value, fill
            )
        )

    def from_the_front(self, indices: Value, size: Size, capacity: int) -> Value:
        """Indices into an axis of that size, none of which is negative or outside its capacity."""
        last = max(capacity - 1, 0)
        if self.ranges[indices].low < 0:
            indices = self.clip(indices, -capacity, last)
            shift = self.reshape(self.cast(self.tensor(size), indices.dtype), [])
            indices = self.op("Where", self.op("Less", indices, 0), self.add(indices, shift), indices)
        return self.clip(indices, 0, last)

    def readable(self, indices: Value, x: Padded, axis: int) -> Value:
        """The same, but along a whole axis they may go on counting from the end."""
        capacity = x.capacities[axis]
        if axis in x.padded_axes or self.ranges[indices].low >= 0:
            return self.from_the_front(indices, x.sizes[axis], capacity)
        return self.clip(indices, -capacity, capacity - 1)

    # Broadcasting

    def broadcast_size(self, a: Size, b: Size) -> Size:
        s = self.solver
        if a == 1 or b == 1 or s.same(a, b):
            return b if a == 1 else a
        ones = s.equal(a, 1), s.equal(b, 1)
        if ones == (0, 0):
            return self.agreed(a, b)
        s.assume(s.greatest(s.greatest(*ones), s.equal(a, b)), 1)
        return a if ones[0] == 0 else b if ones[1] == 0 else s.select(ones[0], b, a)

    def spread(self, x: Padded, axis: int, size: Size) -> Padded:
        """Ready to be broadcast to that size."""
        own, s = x.sizes[axis], self.solver
        if own == 1:
            return x
        if own != size and s.high(s.equal(own, 1) * (size - 1)) > 0:
            return self.repeating_the_edge(x, axis, size)
        if own != size and not s.same(own, size):
            x = x.along(axis, own)
        return self.fitted_along(x, axis, size)

    def broadcast(self, operands: Sequence[Padded], behind: int = 0) -> tuple[list[Padded], tuple[Size, ...]]:
        """The operands with capacities that broadcast, and the sizes of the result. The last `behind` axes stay out."""
        operands, sizes = list(operands), list[Size]()
        for place in range(-max(x.rank for x in operands), -behind):
            size: Size = 1
            for x in (x for x in operands if x.rank >= -place):
                size = self.broadcast_size(size, x.sizes[place])
            sizes.append(size)
            operands = [self.spread(x, x.rank + place, size) if x.rank >= -place else x for x in operands]
        return operands, tuple(sizes)
