"""Makes typed ops, in the form that the opset wants."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import AttributeProto

from .dims import Dim, Symbolic, unknown
from .dtypes import FLOAT, DType
from .errors import Declined, InputError, Misspelt, NeedsOpset, unknown_name
from .frozen import FrozenMap
from .graph import NO_ATTRIBUTES, Attributes, Graph, Op, Origin, Port, Value, Verbatim
from .infer import infer
from .module import Module
from .parameters import attribute_names, operand_slots
from .reader import dim_named
from .schemas import Dialect, OpKind, standard_op_types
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

    def constant(self, data: Any, dtype: DType | None = None) -> Value:
        tensor = data if isinstance(data, Tensor) else Tensor.of(data, dtype)
        return Value.constant(tensor, self._name("const"))

    def op(self, code: str, /, *operands: Operand, **parameters: Any) -> Value:
        """Add a standard op with one result."""
        return self.multi(code, 1, *operands, **parameters)[0]

    def multi(self, code: str, count: int, /, *operands: Operand, **parameters: Any) -> list[Value]:
        """Add a standard op with `count` results."""
        kind = self.dialect.kind(code)
        if not kind.standard and not onnx.defs.has(code):
            raise Misspelt(str(unknown_name("op", code, standard_op_types())))
        if not kind.standard:
            raise NeedsOpset(f"opset {self.opset} has no {code}")
        slots = list(operands)
        for name, slot in operand_slots(kind).items():
            if (given := parameters.pop(name, None)) is not None:
                slots += [None] * (slot.position + 1 - len(slots))
                if not isinstance(given, Value):
                    first = operands[0]
                    dtype = slot.dtype or (first.dtype if isinstance(first, Value) else FLOAT)
                    given = self.constant(given if slot.scalar else np.ravel(given), dtype)
                slots[slot.position] = given
        while slots and slots[-1] is None:
            slots.pop()
        return self.emit(kind, self._values(kind, slots), _attributes(kind, parameters), count)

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
            inferred = infer(kind, inputs, attrs, count, self.dialect)
        except InputError as error:
            raise NeedsOpset(f"{kind.type} in opset {self.opset}: {error}") from None
        name = self._name(kind.type)
        outputs = tuple([Value(name, type_, None, content) for type_, content in inferred])
        return Op(kind, inputs, outputs, attrs, name, self._origin)

    def _name(self, what: str) -> str:
        return what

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


def _literal_dtype(kind: OpKind, slots: Sequence[Operand], position: int) -> DType | None:
    formal = kind.operand(position)
    for other, given in enumerate(slots):
        if isinstance(given, Value) and kind.operand(other).variable == formal.variable:
            return given.dtype
    if len(formal.allowed) == 1:
        return DType.parse(next(iter(formal.allowed)))
    first = slots[0]
    return first.dtype if kind.type == "Pow" and isinstance(first, Value) else None


def _attributes(kind: OpKind, parameters: Mapping[str, Any]) -> Attributes:
    items: dict[str, Any] = {}
    for name, given in parameters.items():
        if given is None:
            continue
        wanted = kind.attribute_types.get(name)
        if wanted is None and kind.standard:
            if name not in (known := attribute_names(kind.type)):
                raise Misspelt(str(unknown_name(f"attribute of {kind.type}", name, known)))
            raise NeedsOpset(f"version {kind.version} of {kind.type} has no {name}")
        if isinstance(given, Value):
            if given.tensor is None:
                raise Declined(f"version {kind.version} of {kind.type} needs a constant {name}")
            given = given.tensor.array().tolist()
        if isinstance(given, Verbatim):
            items[name] = given
        elif wanted == AttributeProto.INT:
            items[name] = int(given if isinstance(given, int) else np.ravel(given)[0])
        elif wanted == AttributeProto.FLOAT:
            items[name] = float(np.float32(np.ravel(given)[0]))
        elif wanted in (AttributeProto.INTS, AttributeProto.FLOATS):
            if len(given):
                items[name] = tuple(map(int if wanted == AttributeProto.INTS else float, given))
        else:
            items[name] = tuple(given) if isinstance(given, list) else given
    return Attributes(items) if items else NO_ATTRIBUTES
