"""Values, ops and graphs. All are immutable and compare by identity."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from .definition import DEFINITIONS, OPAQUE, OpDef, Trait, definition_of
from .dims import Dim, Shape
from .dtypes import BOOL, INT32, INT64, DType
from .errors import Declined
from .frozen import FrozenMap, made_often
from .schemas import OpKind
from .tensor import Tensor
from .types import TensorType, Type

# The elements of a small integer tensor, as far as they are known. None is an unknown element.
Content: TypeAlias = tuple[Dim | None, ...]
# For each step, the shape in which the elements are read and the permutation of its axes.
Transposes: TypeAlias = tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]
CONTENT_DTYPES = (INT64, INT32, BOOL)
CONTENT_LIMIT = 64


@made_often
@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Value:
    """A graph input, a constant or a result of an op. Its name is only a hint for the exporter."""

    name: str
    type: Type | None
    tensor: Tensor | None = None
    content: Content | None = None
    notes: bytes = b""  # serialised fields that no pass reads: doc string, metadata, denotations
    derived: bool = False  # a rule made it and the model did not, so no grant speaks of it
    transposes: Transposes = ()  # they put its elements in the order of the model's value of the same name

    @staticmethod
    def constant(tensor: Tensor, name: str = "", notes: bytes = b"", *, derived: bool = False) -> Value:
        content = None
        if tensor.dtype in CONTENT_DTYPES and tensor.size <= CONTENT_LIMIT:
            content = tuple(tensor.payload.flat().tolist())
        return Value(name, TensorType(tensor.dtype, tensor.shape), tensor, content, notes, derived)

    @property
    def dtype(self) -> DType:
        """The element type. Declines if this is not known to be a tensor."""
        if type(self.type) is not TensorType:
            raise Declined(f"{self.name!r} is not known to be a tensor")
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        """The dimensions. Declines if the rank is unknown."""
        if type(self.type) is not TensorType or self.type.shape is None:
            raise Declined(f"the rank of {self.name!r} is unknown", "pin the inputs with --shape")
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def known_shape(self) -> Shape | None:
        return self.type.shape if type(self.type) is TensorType else None

    @property
    def scalar(self) -> Any:
        """The number in a constant of one element, else None."""
        if self.tensor is None or self.tensor.size != 1:
            return None
        return self.tensor.payload.flat().item()

    def __repr__(self) -> str:
        return f"%{self.name}: {self.tensor or self.type or '?'}"


@dataclass(frozen=True, slots=True)
class Verbatim:
    """A serialised AttributeProto whose type no Python value would tell, such as an empty list."""

    proto: bytes


class Attributes(FrozenMap[str, Any]):
    """Attribute values by name: numbers, strings, tensors, graphs, types, or tuples of these."""

    __slots__ = ("graphs", "key")

    def __init__(self, items: Mapping[str, Any] | None = None) -> None:
        super().__init__(items or {})
        ordered = sorted(self.items())
        nested = [item if type(item) is tuple else (item,) for _, item in ordered]
        self.graphs: tuple[Graph, ...] = tuple(
            [each for some in nested for each in some if type(each) is Graph]
        )
        # Text, because 0.0 == -0.0 and 1 == 1.0 in Python.
        self.key = ";".join([f"{name}={_spell(item)}" for name, item in ordered])

    def with_graphs(self, change: Callable[[Graph], Graph]) -> Attributes:
        """The attributes with `change` applied to each nested graph."""
        changed = {graph: change(graph) for graph in self.graphs}
        if all(new is old for old, new in changed.items()):
            return self

        def swap(item: Any) -> Any:
            if type(item) is tuple:
                return tuple(map(swap, item))
            return changed[item] if type(item) is Graph else item

        return Attributes({name: swap(item) for name, item in self.items()})


def _spell(item: Any) -> str:
    if type(item) is Tensor:
        return f"{item.dtype}{item.shape}{hashlib.sha256(item.to_bytes()).hexdigest()}"
    if type(item) is Graph:
        return f"graph at {id(item)}"
    if type(item) is tuple and item and type(item[0]) in (Tensor, Graph):
        return ",".join(map(_spell, item))
    return repr(item)


class Origin(NamedTuple):
    """The node of the imported model that an op came from, and the rules on the way."""

    node: str
    rules: tuple[str, ...]


@made_often
@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Op:
    """One operation. An omitted optional operand or result is None in its slot."""

    kind: OpKind
    inputs: tuple[Value | None, ...]
    outputs: tuple[Value | None, ...]
    attrs: Attributes
    name: str = ""
    origin: Origin | None = None
    notes: bytes = b""

    @property
    def code(self) -> str:
        """The op type, prefixed with its domain unless it is a standard op."""
        return self.kind.code

    @property
    def definition(self) -> OpDef:
        """What is known of the operator."""
        return DEFINITIONS.get(self.kind.code) or definition_of(self.kind.code)

    @property
    def is_unknown(self) -> bool:
        """Neither the standard, a function nor `define_op` says what it is."""
        return self.definition is OPAQUE and not self.kind.standard and self.kind.function is None

    def has(self, trait: Trait) -> bool:
        return trait in self.kind.traits

    @property
    def label(self) -> str:
        """What to call the op in a message."""
        return self.name or next((value.name for value in self.results), "")

    @property
    def input(self) -> Value:
        """The first operand."""
        if self.inputs and (first := self.inputs[0]) is not None:
            return first
        raise Declined(f"{self.code} has no first operand")

    @property
    def output(self) -> Value:
        """The first result."""
        if not self.outputs or self.outputs[0] is None:
            raise Declined(f"{self.code} has no first result")
        return self.outputs[0]

    @property
    def operands(self) -> list[Value]:
        """The operands that are present."""
        return [*filter(None, self.inputs)]

    @property
    def results(self) -> list[Value]:
        """The results that are present."""
        return [*filter(None, self.outputs)]

    @property
    def reads(self) -> list[Value]:
        """Operands, and the values that nested graphs capture."""
        values = [*filter(None, self.inputs)]
        for graph in self.attrs.graphs:
            values += graph.captures
        return values

    def walk(self) -> Iterator[Op]:
        """The ops that it holds, at any depth, and then itself."""
        for graph in self.attrs.graphs:
            yield from graph.walk()
        yield self

    def optional(self, slot: int) -> Value | None:
        return self.inputs[slot] if slot < len(self.inputs) else None

    def attr(self, name: str, default: Any = None) -> Any:
        """An attribute, else the schema's default, else `default`."""
        found = self.attrs.get(name)
        if found is None:
            return self.kind.defaults.get(name, default)
        return () if type(found) is Verbatim else found

    def rewired(
        self,
        inputs: Sequence[Value | None],
        outputs: Sequence[Value | None] | None = None,
        attrs: Attributes | None = None,
    ) -> Op:
        """The same op between other values."""
        results = self.outputs if outputs is None else tuple(outputs)
        attrs = self.attrs if attrs is None else attrs
        return Op(self.kind, tuple(inputs), results, attrs, self.name, self.origin, self.notes)

    def substituted(self, changes: Mapping[Value, Value]) -> Op:
        if changes.keys().isdisjoint(self.reads):
            return self
        attrs = self.attrs.with_graphs(lambda graph: graph.substituted(changes))
        return self.rewired([value and changes.get(value, value) for value in self.inputs], None, attrs)

    def __repr__(self) -> str:
        operands = ", ".join(f"%{value.name}" if value else "_" for value in self.inputs)
        return f"{', '.join(map(repr, self.results))} = {self.code}({operands})"


class Port(NamedTuple):
    """An output's public name, and its declaration as a serialised ValueInfoProto."""

    name: str
    declared: bytes = b""


class Use(NamedTuple):
    """A read of a value: an operand, a capture (`slot` is None) or a graph output (`op` is None)."""

    op: Op | None
    slot: int | None


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """Ops in an order in which they can run. Constants belong to no graph: ops just read them."""

    inputs: tuple[Value, ...]
    ops: tuple[Op, ...]
    outputs: tuple[Value, ...]
    ports: tuple[Port, ...]
    name: str = "graph"
    defaults: FrozenMap[Value, Tensor] = field(default_factory=FrozenMap)
    retained: tuple[Value, ...] = ()  # constants that only annotations in `notes` refer to
    notes: bytes = b""

    def producer(self, value: Value) -> Op | None:
        """The op of this graph that makes `value`."""
        return self._producers.get(value)

    def uses(self, value: Value) -> tuple[Use, ...]:
        return self._uses.get(value, ())

    def walk(self) -> Iterator[Op]:
        """Every op at any depth. Nested ops come before the op that holds them."""
        for op in self.ops:
            for graph in op.attrs.graphs:
                yield from graph.walk()
            yield op

    def graphs(self) -> Iterator[Graph]:
        """This graph and all that are nested in it."""
        yield self
        for op in self.ops:
            for graph in op.attrs.graphs:
                yield from graph.graphs()

    def substituted(self, changes: Mapping[Value, Value]) -> Graph:
        """The graph with other values of the same types read in place of some, at any depth."""
        ops = tuple(op.substituted(changes) for op in self.ops)
        return replace(self, ops=ops, outputs=tuple(changes.get(v, v) for v in self.outputs))

    @cached_property
    def captures(self) -> tuple[Value, ...]:
        """What the graph reads but does not define: constants and values of enclosing graphs."""
        read = dict.fromkeys([*(value for op in self.ops for value in op.reads), *self.outputs])
        formal = set(self.inputs)
        return tuple(v for v in read if v not in self._producers and v not in formal)

    @cached_property
    def _producers(self) -> dict[Value, Op]:
        return {value: op for op in self.ops for value in op.outputs if value is not None}

    @cached_property
    def _uses(self) -> dict[Value, tuple[Use, ...]]:
        found: dict[Value, list[Use]] = {}
        for op in self.ops:
            for slot, operand in enumerate(op.inputs):
                if operand is not None:
                    found.setdefault(operand, []).append(Use(op, slot))
            for value in dict.fromkeys(v for graph in op.attrs.graphs for v in graph.captures):
                found.setdefault(value, []).append(Use(op, None))
        for slot, value in enumerate(self.outputs):
            found.setdefault(value, []).append(Use(None, slot))
        return {value: tuple(uses) for value, uses in found.items()}

    def __repr__(self) -> str:
        return f"<graph {self.name!r} of {len(self.ops)} ops>"


NO_ATTRIBUTES = Attributes()
