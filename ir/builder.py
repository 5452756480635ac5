"""Makes typed ops, in the form that the opset wants."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import AttributeProto

from .definition import OPAQUE, Trait, definition_of
from .dims import Dim, Symbolic, dim_named, is_static, unknown
from .dtypes import FLOAT, DType
from .errors import Declined, IllTyped, InputError, Misspelt, NeedsOpset, unknown_name
from .frozen import FrozenMap
from .graph import NO_ATTRIBUTES, Attributes, Graph, Op, Origin, Port, Value, Verbatim
from .infer import infer
from .module import Module
from .parameters import attribute_names
from .schemas import NEWEST_OPSET, Dialect, OpKind, standard_kind, standard_op_types, type_string
from .tensor import Tensor
from .types import TensorType

# A plain number or list becomes a constant of the type that its place in the op needs.
Operand: TypeAlias = Value | Tensor | float | Sequence[float] | np.ndarray[Any, Any] | np.generic | None


class GraphBuilder:
    """Collects ops in order. Parameters such as `axes` go by name in every opset."""

    def __init__(self, opset: int | Dialect = 21) -> None:
        self.dialect = opset if isinstance(opset, Dialect) else Dialect(FrozenMap({"": opset}))
        self.ops: list[Op] = []
        self._inputs: list[Value] = []
        self._origin: Origin | None = None

    @property
    def opset(self) -> int:
        return self.dialect.opset

    def input(self, name: str, dtype: DType, shape: Sequence[Dim | str | None]) -> Value:
        """Declare an input. A string names a dimension, and None leaves it unknown."""
        dims = (
            dim_named(d)
            if isinstance(d, str)
            else unknown()
            if d is None
            else d
            if isinstance(d, Symbolic)
            else int(d)
            for d in shape
        )
        self._inputs.append(Value(name, TensorType(dtype, tuple(dims))))
        return self._inputs[-1]

    def graph(self, outputs: Mapping[str, Value], name: str = "graph") -> Graph:
        ports = tuple(map(Port, outputs))
        return Graph(tuple(self._inputs), tuple(self.ops), tuple(outputs.values()), ports, name)

    def module(self, outputs: Mapping[str, Value], name: str = "graph") -> Module:
        """The model made so far, with these outputs by name."""
        return Module(self.graph(outputs, name), self.dialect)

    @contextmanager
    def apart(self) -> Iterator[list[Op]]:
        """The ops that are made meanwhile go into this list instead: for a nested graph, or only to look at them."""
        outer, self.ops = self.ops, []
        try:
            yield self.ops
        finally:
            self.ops = outer

    def constant(self, data: Any, dtype: DType | None = None) -> Value:
        tensor = data if isinstance(data, Tensor) else Tensor.of(data, dtype)
        return Value.constant(tensor, self._name("const"))

    def op(self, code: str, /, *operands: Operand, **parameters: Any) -> Value:
        """Add an op with one result. One of another domain is `domain.Op`."""
        return self.multi(code, 1, *operands, **parameters)[0]

    def multi(self, code: str, count: int, /, *operands: Operand, **parameters: Any) -> list[Value]:
        """Add an op with `count` results."""
        return self._make(self._kind(code), count, operands, parameters)

    def _kind(self, code: str) -> OpKind:
        domain, _, op_type = code.rpartition(".")
        kind = self.dialect.kind(op_type, domain)
        # In old opsets, onnxruntime has ops of its own under names that the standard took later.
        is_namesake = not domain and kind.code != code and onnx.defs.has(code)
        if kind.function or ((kind.standard or kind.definition is not OPAQUE) and not is_namesake):
            return kind
        if domain:
            raise Misspelt(f"the op {code} is not known; see onnxlower.define_op")
        if definition_of(code) is OPAQUE and not onnx.defs.has(code):
            raise Misspelt(str(unknown_name("op", code, standard_op_types())))
        raise NeedsOpset(f"opset {self.opset} has no {code}")

    def _make(
        self, kind: OpKind, count: int, operands: Sequence[Operand], parameters: Mapping[str, Any]
    ) -> list[Value]:
        slots, attributes = list(operands), dict(parameters)
        if parameters:
            for name, slot in kind.slots.items():
                if (given := attributes.pop(name, None)) is not None:
                    slots += [None] * (slot.position + 1 - len(slots))
                    if not isinstance(given, Value):
                        first = slots[0]
                        dtype = slot.dtype or (first.dtype if isinstance(first, Value) else FLOAT)
                        listed = slot.scalar or (type(given) in (list, tuple) and is_static(given))
                        given = self.constant(given if listed else np.ravel(given), dtype)
                    slots[slot.position] = given
        while slots and slots[-1] is None:
            slots.pop()
        return self.emit(kind, self._values(kind, slots), _attributes(kind, attributes), count)

    def emit(
        self, kind: OpKind, inputs: Sequence[Value | None], attrs: Attributes, count: int = 1
    ) -> list[Value]:
        """Add an op exactly as given."""
        op = self._typed(kind, tuple(inputs), attrs, count)
        self.ops.append(op)
        return op.results

    def like(self, op: Op, *inputs: Value | None, **changes: Any) -> list[Value]:
        """Add an op like `op` on other operands. A change to None removes that attribute."""
        attrs = op.attrs
        if changes:
            kept = {name: item for name, item in attrs.items() if name not in changes}
            attrs = Attributes(kept | _attributes(op.kind, changes))
        return self.emit(op.kind, inputs, attrs, len(op.outputs))

    def _typed(self, kind: OpKind, inputs: tuple[Value | None, ...], attrs: Attributes, count: int) -> Op:
        try:
            inferred, fault = infer(kind, inputs, attrs, count, self.dialect)
        except InputError as error:
            inferred, fault = (), str(error)
        if fault:
            if _fits_a_later_version(kind, inputs, attrs, count, self.dialect):
                raise NeedsOpset(f"{kind.type} in opset {self.opset}: {fault}")
            given = ", ".join(str(value.type) for value in inputs if value)
            raise IllTyped(f"{kind.type} of {given} is ill-typed: {fault}")
        if kind.standard and kind.definition.dtype:  # here an attribute may name any type
            spelt = type_string(inferred[0].type)
            if spelt and spelt not in kind.result(0).allowed:
                raise NeedsOpset(f"{kind.type} cannot give {inferred[0].type} in opset {self.opset}")
        name, derived = self._name(kind.type), self._is_derived()
        outputs = tuple([Value(name, type_, None, content, b"", derived) for type_, content in inferred])
        return Op(kind, inputs, outputs, attrs, name, self._origin)

    def _name(self, what: str) -> str:
        return what

    def _is_derived(self) -> bool:
        return False

    def _values(self, kind: OpKind, slots: Sequence[Operand]) -> list[Value | None]:
        values: list[Value | None] = []
        for position, given in enumerate(slots):
            if given is None or isinstance(given, Value):
                values.append(given)
            else:
                values.append(self.constant(given, _literal_dtype(kind, slots, position)))
        return values

    def add(self, left: Operand, right: Operand) -> Value:
        return self.op("Add", left, right)

    def sub(self, left: Operand, right: Operand) -> Value:
        return self.op("Sub", left, right)

    def mul(self, left: Operand, right: Operand) -> Value:
        return self.op("Mul", left, right)

    def div(self, left: Operand, right: Operand) -> Value:
        return self.op("Div", left, right)


def _fits_a_later_version(
    kind: OpKind, inputs: tuple[Value | None, ...], attrs: Attributes, count: int, dialect: Dialect
) -> bool:
    newest = standard_kind(kind.type, NEWEST_OPSET, kind.domain)
    if newest is None or newest is kind:
        return False
    try:
        return not infer(newest, inputs, attrs, count, dialect).fault
    except InputError:
        return newest.slots.keys() != kind.slots.keys()  # then the two cannot be compared as they stand


def _literal_dtype(kind: OpKind, slots: Sequence[Operand], position: int) -> DType | None:
    formal = kind.operand(position)
    for other, given in enumerate(slots):
        if isinstance(given, Value) and kind.operand(other).variable == formal.variable:
            return given.dtype
    first = slots[0]
    follows_first = isinstance(first, Value) and (
        Trait.BROADCASTS in kind.definition.traits or not kind.standard
    )
    return formal.only_dtype or (first.dtype if follows_first and isinstance(first, Value) else None)


def _attributes(kind: OpKind, parameters: Mapping[str, Any]) -> Attributes:
    if not parameters:
        return NO_ATTRIBUTES
    items: dict[str, Any] = {}
    for name, given in parameters.items():
        if given is None:
            continue
        wanted = kind.attribute_types.get(name)
        if wanted is None and kind.standard:
            raise _no_such_attribute(kind, name)
        if isinstance(given, Value):
            if given.tensor is None:
                raise Declined(f"version {kind.version} of {kind.type} needs a constant {name}")
            given = given.tensor.array().tolist()
        if isinstance(given, Verbatim):
            items[name] = given
        elif isinstance(given, str) and (name, given) in kind.lacked_values:
            raise NeedsOpset(f"version {kind.version} of {kind.type} has no {name} {given!r}")
        elif wanted == AttributeProto.INT:
            items[name] = int(given if isinstance(given, int) else np.ravel(given)[0])
        elif wanted == AttributeProto.FLOAT:
            items[name] = _float32(kind, name, float(np.ravel(given)[0]))
        elif wanted in (AttributeProto.INTS, AttributeProto.FLOATS):
            if len(given):
                items[name] = tuple(map(int if wanted == AttributeProto.INTS else float, given))
        else:
            items[name] = tuple(given) if isinstance(given, list) else given
    return Attributes(items) if items else NO_ATTRIBUTES


def _no_such_attribute(kind: OpKind, name: str) -> Exception:
    if name not in (known := attribute_names(kind.code)):
        return Misspelt(str(unknown_name(f"attribute of {kind.type}", name, known)))
    return NeedsOpset(f"version {kind.version} of {kind.type} has no {name}")


def _float32(kind: OpKind, name: str, number: float) -> float:
    if FLOAT.bounds[1] < abs(number) < np.inf:
        raise NeedsOpset(f"the {name} of {kind.type} is a float32, which cannot be {number:g}")
    return float(np.float32(number))
