"""Models of one op, with inputs, from the `draw` in the operator's definition."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from random import Random
from typing import Any

import numpy as np

from ..ir import (
    FLOAT,
    KNOWN_OPSET,
    NEWEST_OPSET,
    OLDEST_REWRITTEN_OPSET,
    STRING,
    Array,
    Body,
    ContainerType,
    Dialect,
    Draw,
    DType,
    Fixed,
    FrozenMap,
    Graph,
    GraphBuilder,
    InputError,
    Instance,
    Made,
    Port,
    TensorType,
    Value,
    definition_of,
    definitions,
    standard_kind,
)
from .cases import Case

USUAL_OPSET = min(26, NEWEST_OPSET)  # of the standard domain, beside an op of another


@dataclass(frozen=True)
class Style:
    """How the values of an instance enter its model."""

    constants: float = 0.5  # the chance that an operand after the first is a constant
    all_constant: bool = False
    first_constant: float = 0  # the same chance for the first operand
    roomy: bool = False  # whether sizes may be larger
    symbolic: bool = False  # whether the inputs' sizes are named instead of fixed
    special: bool = False  # whether floats may be infinite, NaN, huge or tiny
    dtypes: Mapping[str, DType] = field(default_factory=dict)  # by type variable


@cache
def opsets_of(code: str) -> list[list[int]]:
    """For each version of an operator, the opsets of its domain that have it."""
    domain, _, op_type = code.rpartition(".")
    if definition_of(code).signature:
        return [[1]]
    span = (
        range(1, definition_of(code).version + 1)
        if domain
        else range(OLDEST_REWRITTEN_OPSET, min(KNOWN_OPSET, NEWEST_OPSET) + 1)
    )
    found: dict[int, list[int]] = {}
    for opset in span:
        if (kind := standard_kind(op_type, opset, domain)) and not kind.deprecated:
            found.setdefault(kind.version, []).append(opset)
    return [opsets[:1] if domain else opsets for opsets in found.values()]


@cache
def drawable() -> list[str]:
    return sorted(code for code, each in definitions().items() if each.draw and opsets_of(code))


def dialect_with(domain: str, opset: int) -> Dialect:
    """Ops that a runtime put into the standard's own domain need no import."""
    return Dialect(FrozenMap({"": USUAL_OPSET} | ({} if domain == "ai.onnx" else {domain: opset})))


def draw_case(code: str, rng: Random, style: Style | None = None, opset: int | None = None) -> Case:
    """A model of one op of this operator, in some version or in that of `opset`, with one feed."""
    style = style or Style()
    if not definition_of(code).draw or not opsets_of(code):
        raise InputError(f"no instance of {code} can be drawn")
    domain, opset = code.rpartition(".")[0], opset or rng.choice(rng.choice(opsets_of(code)))
    b = CaseBuilder(dialect_with(domain, opset), rng, style)
    return b.case(b.applied(code, b.instance_of(code)))


class CaseBuilder(GraphBuilder):
    """Builds a model together with the feed that makes it valid."""

    def __init__(self, dialect: Dialect, rng: Random, style: Style) -> None:
        super().__init__(dialect)
        self.rng, self.style = rng, style
        self.feed: dict[str, Any] = {}
        self.free: list[str] = []  # the inputs that may have any values

    def draw(self, code: str) -> Draw:
        d = Draw(self.rng, self._kind(code), self.style.special)
        d.dtypes |= self.style.dtypes
        d.roomy = self.style.roomy
        return d

    def instance_of(self, code: str) -> Instance:
        draw = definition_of(code).draw
        assert draw is not None
        return draw(self.draw(code))

    def applied(self, code: str, instance: Instance) -> list[Value]:
        shaping = self._kind(code).shaping_slots
        operands = [self._operand(each, slot, slot in shaping) for slot, each in enumerate(instance.operands)]
        settings = {
            name: self._graph(item) if isinstance(item, Body) else item
            for name, item in instance.settings.items()
        }
        return self.multi(code, instance.results, *operands, **settings)

    def captured(self, array: Array) -> Value:
        """A new input that is fed these values."""
        name = f"x{len(self.feed)}"
        self.feed[name] = array
        # Equal sizes have one name, which is true of this feed whatever the op.
        dims = [
            f"n{size}" if self.style.symbolic and self.rng.random() < 0.6 else size for size in array.shape
        ]
        return self.input(name, DType.of(array.dtype), dims)

    def case(self, results: list[Value]) -> Case:
        return Case(self.module({f"y{slot}": value for slot, value in enumerate(results)}), (self.feed,))

    def _operand(
        self, given: Array | Fixed | Made | Value | None, slot: int, shaping: bool = False
    ) -> Value | None:
        if given is None or isinstance(given, Value):
            return given
        if isinstance(given, Made):
            return self._made(given)
        array = given.array if isinstance(given, Fixed) else given
        chance = (
            0.9
            if shaping and isinstance(given, Fixed)
            else self.style.constants
            if slot
            else self.style.first_constant
        )
        if self.style.all_constant or self.rng.random() < chance or getattr(given, "constant", False):
            return self.constant(array)
        value = self.captured(array)
        if not isinstance(given, Fixed):
            self.free.append(value.name)
        return value

    def _made(self, made: Made) -> Value:
        if made.code != "map":
            return self.op(made.code, *(self._operand(each, 0) for each in made.operands))
        name, (key,) = f"x{len(self.feed)}", made.operands
        self.feed[name] = {str(each) if key is STRING else each: each + 0.5 for each in range(2)}
        self._inputs.append(Value(name, ContainerType("map", TensorType(FLOAT, ()), key)))
        return self._inputs[-1]

    def _graph(self, body: Body) -> Graph:
        inputs = tuple(Value(f"formal{slot}", TensorType(*each)) for slot, each in enumerate(body.inputs))
        with self.apart() as inner:
            outputs = tuple(body.build(self, *inputs))
        return Graph(
            inputs,
            tuple(inner),
            outputs,
            tuple(Port(f"result{slot}") for slot in range(len(outputs))),
            "body",
        )


def with_true_ranges(case: Case) -> Case:
    """The case with each input's range granted as its feed has it, which lets rules prove facts."""
    arrays = {
        name: item for name, item in case.feeds[0].items() if isinstance(item, np.ndarray) and item.size
    }
    numbers = {
        name: array
        for name, array in arrays.items()
        if array.dtype.kind in "iuf" and np.isfinite(array).all()
    }
    ranges = {name: (array.min().item(), array.max().item()) for name, array in numbers.items()}
    return Case(case.module.granting(ranges), case.feeds)
