"""The inputs and outputs of the static model, around the walk through the original's ops."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

from ..dims import Dim, Symbolic, static
from ..dtypes import BOOL, INT64, PLAIN
from ..errors import Declined, InputError, Unbounded, require
from ..frozen import FrozenMap
from ..graph import Graph, Op, Port, Value
from ..module import EXCEEDED, Module
from ..ordering import live
from ..predicates import has_static_shape
from ..shapes.sizes import Size, constants, variables_of
from ..types import TensorType
from .emitter import zero_of
from .values import Held, Padded
from .walk import TRIPS, Ledger, Missing, NoRule, Place, Restart, Walk


class SizeBound(NamedTuple):
    name: str  # of the input dimension, or of the place where it first appears
    bound: int
    basis: str  # given, granted or proved
    elements: int  # of the largest tensor that has it


@dataclass(frozen=True)
class Bounded:
    module: Module
    sizes: tuple[SizeBound, ...]
    open_outputs: tuple[str, ...]  # those that got a `.shape`


def open_dimensions(module: Module) -> dict[str, list[str | int]]:
    """The shape of each input, with the name by which `--bound` knows each open dimension."""

    def named(value: Value, axis: int, dim: Dim) -> str | int:
        if not isinstance(dim, Symbolic):
            return dim
        return f"{value.name}:{axis}" if dim.anonymous else str(dim)

    tensors = (value for value in module.graph.inputs if value.known_shape is not None)
    return {value.name: [named(value, *each) for each in enumerate(value.shape)] for value in tensors}


def with_padding(module: Module, bounds: Mapping[str, int], grants: Mapping[Place, int]) -> Bounded:
    """`bounds` are those of the open dimensions. Raises Unbounded, or NoRule for an op."""
    shapes, granted, ceilings = open_dimensions(module), dict(grants), dict[Value, int]()
    for value in module.graph.inputs:
        require(value.name in shapes, f"the input {value.name!r} is no tensor of a known rank")
        if value in module.graph.defaults and not has_static_shape(value):
            raise Declined(
                f"the input {value.name!r} has a default, and an open dimension", "try --freeze-weights"
            )
    names = dict.fromkeys(dim for shape in shapes.values() for dim in shape if isinstance(dim, str))
    if lacking := [name for name in names if name not in bounds]:
        raise Unbounded(dict.fromkeys(lacking, math.inf))
    while True:
        try:
            return _Attempt(
                module, {name: bounds[name] for name in names}, Ledger(granted, ceilings)
            ).bounded()
        except Restart:
            continue


def place_name(place: Place) -> str:
    return f"{place[0].name}:{place[1]}"


class _Attempt:
    def __init__(self, module: Module, bounds: Mapping[str, int], ledger: Ledger) -> None:
        self.module, self.bounds, self.shapes = module, bounds, open_dimensions(module)
        self.inputs = {value: self._static(value) for value in module.graph.inputs}
        self.size_inputs = {name: Value(f"{name}.size", TensorType(INT64, (1,))) for name in bounds}
        # A range speaks of the true elements only.
        ranges = {
            name: ends
            for name, ends in module.grants.ranges.items()
            if all(isinstance(dim, int) for dim in self.shapes[name])
        }
        ranges |= {f"{name}.size": (0, bound) for name, bound in bounds.items()}
        graph = replace(
            module.graph, inputs=(*self.inputs.values(), *self.size_inputs.values()), ops=(), retained=()
        )
        self.start = replace(
            module, graph=graph, grants=replace(module.grants, ranges=FrozenMap(ranges)), source=None
        )
        self.p = Walk(self.start, module.graph, ledger)
        self.sizes = {name: self.p.variable(value, name) for name, value in self.size_inputs.items()}

    def _static(self, value: Value) -> Value:
        shape = tuple(self.bounds[dim] if isinstance(dim, str) else dim for dim in self.shapes[value.name])
        return (
            value
            if shape == value.shape
            else replace(value, type=TensorType(value.dtype, shape), content=None)
        )

    def _entered(self, value: Value) -> Padded:
        """The caller's padding may be huge, or outside the input's range."""
        p, ends = self.p, self.module.grants.ranges.get(value.name)
        sizes = tuple(self.sizes[dim] if isinstance(dim, str) else dim for dim in self.shapes[value.name])
        x, p.label = Padded(self.inputs[value], sizes), value.name
        if not x.padded_axes or x.dtype is BOOL:
            return x
        if ends is not None and all(map(math.isfinite, ends)):
            return x.holding(p.clip(x.value, *ends))
        if x.dtype not in PLAIN or not x.dtype.is_float:
            return x
        mask = p.inside(x, x.padded_axes)
        assert mask is not None
        return Padded(p.mul(x.value, p.cast(mask, x.dtype)), sizes, dict.fromkeys(x.padded_axes, 0))

    def bounded(self) -> Bounded:
        p, graph = self.p, self.module.graph
        p.held.update({value: self._entered(value) for value in graph.inputs})
        try:
            results = p.through(graph.ops, graph.outputs)
        except NoRule:
            self._require_bounds()  # a provisional capacity may have been the cause
            raise
        except Missing as missing:
            p.ledger.missing.setdefault(
                missing.place, math.inf if missing.limit is None else p.solver.high(missing.limit)
            )
        self._require_bounds()
        outputs = self._outputs(results)
        taken = [
            *(value.name for value in self.start.graph.inputs),
            *(name for name, _ in outputs[len(results) :]),
        ]
        taken += [port.name for port in graph.ports if port.name not in self.shapes]
        if twice := next(
            (
                name
                for name in taken
                if name.endswith((".size", ".shape", EXCEEDED)) and taken.count(name) > 1
            ),
            None,
        ):
            raise InputError(f"the model has an input or output named {twice!r} already")
        values = [value for _, value in outputs]
        ops, renamed = _renamed(live(p.ops, values), p.namesakes)
        ports = tuple(Port(name) for name, _ in outputs)
        padded: Graph = replace(
            self.start.graph, ops=ops, outputs=tuple(renamed.get(v, v) for v in values), ports=ports
        )
        shaped = tuple(
            port.name for port in graph.ports if Port(f"{port.name}.shape") in ports[len(results) :]
        )
        return Bounded(replace(self.start, graph=padded), self._sizes(), shaped)

    def _require_bounds(self) -> None:
        if missing := self.p.ledger.missing:
            place, high = next(iter(missing.items()))  # the later ones may well follow from it
            given = next((name for name, size in self.sizes.items() if size == self._size_at(place)), None)
            raise Unbounded({given or place_name(place): high})

    def _size_at(self, place: Place) -> Size | None:
        return next((size for size, each in self.p.ledger.first.items() if each.place == place), None)

    def _outputs(self, results: Sequence[Held]) -> list[tuple[str, Value]]:
        p, outputs, shapes = self.p, [], []
        for port, x in zip(self.module.graph.ports, results, strict=True):
            require(isinstance(x, Padded), f"the output {port.name!r} is a sequence or an optional")
            assert isinstance(x, Padded)
            p.label = port.name
            outputs.append((port.name, p.masked(x, None, zero_of(x.dtype)).value))
            if constants(x.sizes) is None:
                shapes.append((f"{port.name}.shape", p.of_entries(x.sizes).value))
        if p.ledger.grants:
            p.label = EXCEEDED
            raised = (
                reduce(lambda a, b: p.op("Or", a, b), dict.fromkeys(p.excesses)) if p.excesses else p.truth(0)
            )
            shapes.append((EXCEEDED, p.cast(raised, INT64)))
        return [*outputs, *shapes]

    def _sizes(self) -> tuple[SizeBound, ...]:
        """Those that were given, and each other that brings a variable of its own."""
        p, seen = self.p, set(variables_of(*self.sizes.values()))
        named = {size: (name, "given") for name, size in self.sizes.items()}
        for size, appearance in p.ledger.first.items():
            if not seen.issuperset(variables_of(size)) and appearance.live is None:
                seen |= variables_of(size)
                named[size] = (
                    place_name(appearance.place),
                    "granted" if size in p.ledger.granted else "proved",
                )
        tensors = [x for x in p.held.values() if isinstance(x, Padded)]

        def largest(size: Size) -> int:
            having = (x for x in tensors if variables_of(size) & variables_of(*x.sizes))
            return max((math.prod(static(x.value.shape)) for x in having), default=0)

        found = [
            SizeBound(name, p.capacity(size), basis, largest(size)) for size, (name, basis) in named.items()
        ]
        trips = (
            SizeBound(place_name(each), n, "granted", 0)
            for each, n in p.ledger.grants.items()
            if each[1] == TRIPS
        )
        return (*found, *trips)


def _renamed(
    ops: Sequence[Op], namesakes: Mapping[Value, tuple[Op, Value]]
) -> tuple[tuple[Op, ...], dict[Value, Value]]:
    """What stands for a value of the original takes its name, which is how validation pairs them."""
    changes: dict[Value, Value] = {}
    made = []
    for op in ops:
        sources = [namesakes[value] for value in op.results if value in namesakes]
        changes |= {v: replace(v, name=namesakes[v][1].name) for v in op.results if v in namesakes}
        inputs, outputs = (
            [value and changes.get(value, value) for value in side] for side in (op.inputs, op.outputs)
        )
        op = op.rewired(inputs, outputs)
        if sources and (old := sources[0][0]).code == op.code:
            op = replace(op, name=old.name, origin=old.origin, notes=old.notes)
        made.append(op)
    return tuple(made), changes
