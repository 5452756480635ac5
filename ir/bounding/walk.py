"""Takes each op of the original to its static form, and applies the grants where their sizes appear."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..definition import Trait
from ..errors import NONSENSE, Declined, IllTyped, InputError, require
from ..graph import Graph, Op, Origin, Value
from ..intervals import Range
from ..module import Module
from ..ordering import live
from ..payloads import Array
from ..predicates import has_static_shape
from ..shapes.sizes import Polynomial, Size, lone
from .ceilings import conversions_below
from .entries import followed, is_followed
from .padder import Padder
from .uncoupled import along_other_axes
from .values import Held, Listed, Padded

TRIPS = "trips"
MAX_ELEMENTS = 1 << 28  # of one tensor
Place = tuple[Value, int | str]  # an axis of a value, or the trips of the Loop that makes it


class NoRule(Declined):
    """It is not known what the op would make of padding."""

    def __init__(self, op: Op, why: str) -> None:
        super().__init__(f"{op.code} {op.label!r} cannot be padded: {why}")
        self.op = op


class Missing(Exception):
    """The walk cannot go on without a grant. `limit` is the size that it would bound, if there is one."""

    def __init__(self, place: Place, limit: Size | None) -> None:
        self.place, self.limit = place, limit


class Restart(Exception):
    """A grant was found to bound something that came earlier."""


class Appearance(NamedTuple):
    place: Place
    live: Value | None


@dataclass
class Ledger:
    """The sizes that a walk met, each with the place where it first did."""

    grants: dict[Place, int]
    ceilings: dict[Value, int]  # for the results of Casts from floats
    first: dict[Size, Appearance] = field(default_factory=dict)
    missing: dict[Place, float] = field(default_factory=dict)  # with the bound that was proved
    granted: set[Size] = field(default_factory=set)


class Walk(Padder):
    def __init__(self, start: Module, original: Graph, ledger: Ledger) -> None:
        super().__init__(start)
        self.original, self.ledger = original, ledger
        self.held: ChainMap[Value, Held] = ChainMap()
        self.namesakes: dict[Value, tuple[Op, Value]] = {}

    def grant(self, op: Op, what: int | str) -> int | None:
        given = [self.ledger.grants[v, what] for v in op.results if (v, what) in self.ledger.grants]
        return min(given, default=None)

    def get(self, value: Value) -> Held:
        found = Padded.whole(value) if value.tensor is not None else self.held[value]
        return self._fitted(found)

    def _fitted(self, x: Held) -> Held:
        return self.fitted(x) if isinstance(x, Padded) and x.padded_axes else x

    def body(self, graph: Graph, arguments: Sequence[Held], idles: bool = False) -> list[Held]:
        outer, label = self.held, self.label
        own = dict(zip(graph.inputs, arguments, strict=True))
        own |= {
            value: self.idle(self.get(value)) for value in graph.captures if idles and value.tensor is None
        }
        self.held = outer.new_child(own)
        try:
            return self.through(graph.ops, graph.outputs)
        finally:
            self.held, self.label = outer, label

    def through(self, ops: Sequence[Op], outputs: Sequence[Value]) -> list[Held]:
        for op in live(ops, [*outputs, *(value for value, _ in self.ledger.grants)]):
            self.visits += 1
            self.label, self._origin = op.label, Origin(op.label, ("pad",))
            try:
                self._step(op)
            except NoRule:
                raise
            except Declined as declined:
                raise NoRule(op, declined.reason) from None
            except (LookupError, ValueError) as error:
                if isinstance(error, InputError):
                    raise
                # No schema says all that makes an op valid. The tests, whose ops are, count this as a crash.
                raise NoRule(op, NONSENSE) from error
        return [self.get(value) for value in outputs]

    def _step(self, op: Op) -> None:
        made, unbounded = len(self.ops), len(self.unbounded)
        results = self.results(op, self._operands(op))
        if self._applies_grants(op, results):
            del self.unbounded[unbounded:]
            results = self.results(op, self._operands(op))
        fresh = (
            {value for each in self.ops[made:] for value in each.results}
            if len(self.held.maps) == 1
            else set()
        )
        for value, result in zip(op.outputs, results, strict=False):
            if value is not None:
                self.held[value] = result
                if isinstance(result, Padded):
                    self._note(value, result)
                    if result.value in fresh:
                        self.namesakes.setdefault(result.value, (op, value))
        for size in self.unbounded[unbounded:]:
            place = self.ledger.first[size].place if size in self.ledger.first else (op.results[0], 0)
            self.ledger.missing.setdefault(place, self.solver.high(size))
        del self.unbounded[unbounded:]

    def _operands(self, op: Op) -> list[Held | None]:
        operands = [self.get(value) if value else None for value in op.inputs]
        if op.code == "Cast" and op.output in self.ledger.ceilings and isinstance(x := operands[0], Padded):
            return [x.holding(self.op("Min", x.value, self.ledger.ceilings[op.output]))]
        return operands

    def _note(self, value: Value, x: Padded) -> None:
        for axis in x.padded_axes:
            self.ledger.first.setdefault(x.sizes[axis], Appearance((value, axis), self.live))
        if x.padded_axes and math.prod(x.capacities) > MAX_ELEMENTS:
            self.unbounded.append(max((x.sizes[axis] for axis in x.padded_axes), key=self.solver.high))

    def results(self, op: Op, operands: Sequence[Held | None]) -> list[Held]:
        if op.kind.function is not None:
            return self._called(op, operands)
        inputs = [
            x.value if isinstance(x, Padded) else value for x, value in zip(operands, op.inputs, strict=True)
        ]
        op = op.rewired(inputs)
        tensors = tuple(x for x in operands if x is None or (isinstance(x, Padded) and not x.padded_axes))
        plain = (
            len(tensors) == len(operands) and not op.has(Trait.CONTROL_FLOW) and not op.definition.shaped_by
        )
        if plain and (unchanged := self._unpadded(op, tensors)) is not None:
            return unchanged
        require(not op.attrs.graphs or op.has(Trait.CONTROL_FLOW), "it holds a graph")
        rule: Callable[..., Held | Sequence[Held]] = op.definition.padding or along_other_axes
        found = rule(op, self, *operands)
        return [
            self.fitted(x) if isinstance(x, Padded) else x
            for x in (found if isinstance(found, Sequence) else [found])
        ]

    def _called(self, op: Op, operands: Sequence[Held | None]) -> list[Held]:
        assert op.kind.function is not None
        ops, results = op.kind.function.expanded(op, self.dialect)
        given = {value: x for value, x in zip(op.inputs, operands, strict=True) if value and x}
        outputs = tuple(value or op.input for value in results)
        return self.body(Graph(tuple(given), tuple(ops), outputs, ()), list(given.values()))

    def _unpadded(self, op: Op, operands: tuple[Padded | None, ...]) -> list[Held] | None:
        """An op of whole tensors stays, if its results are static and it cannot fail where the original does not run it."""
        try:
            typed = _with_declared_types(self.typed(op), op)
        except IllTyped:
            if self.live is None or not op.definition.padding:
                raise
            return None  # the original fails on this path, so any result will do
        if not all(map(has_static_shape, typed.results)) or op.has(Trait.READS_ONLY_SHAPE):
            return None
        if (found := self._followed(typed, operands)) is not None:
            return self._with_entries(typed, operands, found)
        if not self._is_safe(op):
            return [self._with_source(self._by_rule(op, operands), typed, operands)]
        values = self.include(typed)
        typed = typed.rewired(typed.inputs, values)
        return [self._with_source(Padded.whole(value), typed, operands) for value in values]

    def _followed(self, op: Op, operands: Sequence[Padded | None]) -> list[Array] | None:
        """The entries of its results, if they follow from sizes and constants."""
        given = [x for x in operands if x]
        if all(x.entries is None for x in given) or any(self.known(x) is None for x in given):
            return None
        return (
            followed(op, [self.known(x) if x else None for x in operands], self.solver)
            if is_followed(op, True)
            else None
        )

    def _with_entries(self, op: Op, operands: Sequence[Padded | None], entries: list[Array]) -> list[Held]:
        """Integers are computed anew from their simplest formulas."""
        if not op.output.dtype.is_float:
            return [self.of_entries(*pair) for pair in zip(entries, op.results, strict=True)]
        values = self.include(op) if self._is_safe(op) else [self._by_rule(op, operands).value]
        return [Padded(value, each.shape, entries=each) for value, each in zip(values, entries, strict=True)]

    def _is_safe(self, op: Op) -> bool:
        """Where the original would not run it, or a grant is exceeded, its operands may be anything."""
        risky = op.has(Trait.CAN_FAIL) or op.has(Trait.ELEMENTWISE) or op.code == "RoiAlign"
        doubtful = self.live is not None or bool(self.excesses)
        return not (risky and doubtful and op.definition.padding and len(op.outputs) == 1)

    def _by_rule(self, op: Op, operands: Sequence[Padded | None]) -> Padded:
        assert op.definition.padding is not None
        return self.fitted(op.definition.padding(op, self, *operands))

    def _with_source(self, x: Padded, op: Op, operands: tuple[Padded | None, ...]) -> Padded:
        if x.value.tensor is not None or not is_followed(op, False) or x.dtype.is_float:
            return x
        return replace(x, source=(op if len(op.outputs) > 1 else op.rewired(op.inputs, [x.value]), operands))

    # Grants

    def _applies_grants(self, op: Op, results: Sequence[Held]) -> bool:
        applied = False
        for (value, axis), bound in list(self.ledger.grants.items()):
            if value in op.outputs and isinstance(axis, int):
                x = results[op.outputs.index(value)]
                if isinstance(x, Listed) or not -x.rank <= axis < x.rank:
                    raise InputError(f"--bound: {value.name!r} has no axis {axis}")
                applied |= self._bounded(self.solver.settled(x.sizes[axis]), bound)
        return applied

    def _bounded(self, size: Size, bound: int) -> bool:
        low, high = self.solver.bounds(size)
        if high <= bound:
            return False
        if not isinstance(size, Polynomial) or low > bound:
            self.exceeded_if(self.truth(1))
            return False
        for candidate, most in (_solved(size, bound), (size, bound)):
            earlier = self.ledger.first.get(candidate)
            if (
                earlier
                and earlier.live is self.live
                and most < self.ledger.grants.get(earlier.place, math.inf)
            ):
                self.ledger.grants[earlier.place] = most
                raise Restart
        just_above = self._just_above(_inner(size), int(max(low, 0)), bound)
        self.exceeded_if(self.op("Less", bound, just_above))
        clamped = self.variable(self.op("Min", just_above, bound), "", max(low, 0), bound)
        self.solver.alias(size, clamped)
        self.ledger.granted.add(clamped)
        return True

    def _just_above(self, size: Size, low: int, bound: int) -> Value:
        """A backend without integers needs a range for each, so the float that one comes from is clamped."""
        value = self.tensor(size)
        source = self.ranges.first_producer(value)
        source = self.ranges.first_producer(source.input) if source and source.code == "Reshape" else source
        if self.live is None and source is not None:
            self._lower_ceilings(source.output, bound + 1)
        if source and source.code == "Cast" and source.input.dtype.is_float:
            value = self.reshape(self.cast(self.clip(source.input, low, bound + 1), value.dtype), [1])
        return self.clip(value, low, bound + 1)

    def _lower_ceilings(self, made: Value, ceiling: int) -> None:
        def ranges(value: Value) -> Range:
            x = self.get(value)
            assert isinstance(x, Padded)
            return self.ranges[x.value]

        sources = [value for value, x in self.held.items() if isinstance(x, Padded) and x.value is made]
        casts = (op for value in sources for op in conversions_below(value, self.original.producer, ranges))
        if fresh := [
            op.output
            for op in casts
            if op.output not in self.ledger.ceilings and ranges(op.input).high > ceiling
        ]:
            self.ledger.ceilings.update(dict.fromkeys(fresh, ceiling))
            raise Restart


def _inner(size: Polynomial) -> Size:
    """Without the maximum with 0 that makes a size of a number."""
    atom = size.atom
    return atom.arguments[0] if atom and atom.name == "max" and atom.arguments[1:] == (0,) else size


def _solved(size: Polynomial, bound: int) -> tuple[Size, int]:
    """A bound on a multiple of an atom, as one on that atom."""
    (monomial, factor), *others = (size - size.offset).terms.items()  # type: ignore[union-attr]
    if others or len(monomial) != 1 or factor < 0:
        return size, bound
    return lone(monomial[0]), (bound - size.offset) // factor


def _with_declared_types(typed: Op, op: Op) -> Op:
    """Of an op without a definition, only the file tells the shapes."""
    pairs = list(zip(typed.results, op.outputs, strict=True))
    if op.kind.standard or op.definition.infer or not all(old and has_static_shape(old) for _, old in pairs):
        return typed
    return typed.rewired(typed.inputs, [replace(new, type=old.type) for new, old in pairs if old])
