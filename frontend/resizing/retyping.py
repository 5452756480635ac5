"""Types a graph again, op by op, for inputs of other shapes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx

from onnxlower.ir import (
    INT64,
    Declined,
    Dialect,
    Dim,
    FrozenMap,
    Graph,
    GraphBuilder,
    InputError,
    Op,
    Port,
    Shape,
    Tensor,
    TensorType,
    Value,
    infer,
    without_shape,
)


class Retyper:
    """A subclass may put other ops in the place of one whose operands have changed."""

    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self.new: dict[Value, Value] = {}  # for each value that has changed

    def with_inputs(self, graph: Graph, shapes: Mapping[str, Shape]) -> Graph:
        for value in graph.inputs:
            if shapes.get(value.name, value.known_shape) != value.known_shape:
                type_ = TensorType(value.dtype, shapes[value.name])
                self.new[value] = replace(value, type=type_, notes=undeclared(value.notes))
        return self.graph(graph) if self.new else graph

    def graph(self, graph: Graph) -> Graph:
        ops = self.ops(graph.ops)
        ports = (
            Port(port.name, undeclared(port.declared)) if value in self.new else port
            for port, value in zip(graph.ports, graph.outputs, strict=True)
        )
        return replace(
            graph,
            inputs=tuple(self.new.get(value, value) for value in graph.inputs),
            ops=tuple(ops),
            outputs=tuple(self.new.get(value, value) for value in graph.outputs),
            ports=tuple(ports),
            defaults=FrozenMap(graph.defaults),
        )

    def ops(self, ops: Sequence[Op]) -> list[Op]:
        return [made for op in ops for made in self.op(op)]

    def op(self, old: Op) -> list[Op]:
        if not any(value in self.new for value in old.reads):
            return [old]
        try:
            if old.kind.function is not None:
                return self._inlined(old)
            if old.attrs.graphs and old.code != "If":
                raise Declined("sizes cannot be followed through its body")
            op = old.rewired(
                [v and self.new.get(v, v) for v in old.inputs], None, old.attrs.with_graphs(self.graph)
            )
            made = self.changed(old, op)
        except Declined as declined:
            raise self.refusal(old, declined.reason) from None
        for before, after in zip(old.outputs, made[-1].outputs, strict=True):
            if before is not None and after is not None and after is not before:
                self.new[before] = after
        return made

    def changed(self, old: Op, op: Op) -> list[Op]:
        """What stands for `old`. `op` is the same on the new operands, with the old results. The last op has the new."""
        return [self.typed(op)]

    def refusal(self, old: Op, reason: str) -> InputError:
        return InputError(f"the shape cannot change: {old.code} {old.label!r}: {reason}")

    def typed(self, op: Op) -> Op:
        inferred, fault = infer(op.kind, op.inputs, op.attrs, len(op.outputs), self.dialect)
        if fault:
            raise Declined(f"it does not fit {', '.join(str(value.type) for value in op.operands)}: {fault}")
        results = []
        for value, (type_, content) in zip(op.outputs, inferred, strict=True):
            if value and (type_, content) != (value.type, value.content):
                value = replace(value, type=type_ or without_shape(value.type), content=content)
            results.append(value)
        return op.rewired(op.inputs, results)

    def sizes(self, entries: Sequence[Dim], name: str) -> Value:
        return Value.constant(Tensor.of(list(entries), INT64), name)

    def reshaped(self, op: Op, shape: Shape) -> Op:
        """A Reshape to this shape in the place of an op that keeps the elements in order."""
        given = op.input.shape
        symbols = [dim for dim in shape if not self.is_known(dim)]
        copied = [dim for dim, source in zip(shape, given, strict=False) if dim == source and dim in symbols]
        if len(symbols) - len(copied) > 1 or 0 in shape:
            raise Declined(f"no constant says the shape {list(shape)}; pin the other dimensions too")
        entries = [
            dim if self.is_known(dim) else 0 if given[axis : axis + 1] == (dim,) else -1
            for axis, dim in enumerate(shape)
        ]
        b = GraphBuilder(self.dialect)
        b.op("Reshape", op.input, self.sizes(entries, f"{op.label}/shape"))
        result = replace(op.output, type=TensorType(op.input.dtype, shape), content=b.ops[0].output.content)
        return replace(b.ops[0], outputs=(result,), name=op.name, notes=op.notes)

    def is_known(self, dim: Dim) -> bool:
        return isinstance(dim, int)

    def _inlined(self, call: Op) -> list[Op]:
        """A body may have sizes baked in too."""
        assert call.kind.function is not None
        body, results = call.kind.function.expanded(call, self.dialect)
        made = self.ops(body)
        for old, new in zip(call.outputs, results, strict=False):
            if old and new:
                self.new[old] = self.new.get(new, new)
        return made


def undeclared(serialised: bytes) -> bytes:
    """An input's or output's declaration, less its shape."""
    info = onnx.ValueInfoProto.FromString(serialised)
    if info.type.HasField("tensor_type"):
        info.type.tensor_type.ClearField("shape")
    return bytes(info.SerializeToString())
