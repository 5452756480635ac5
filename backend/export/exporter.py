"""IR to ONNX messages. The same module always gives the same bytes."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

import onnx

from onnxlower.frontend import wire
from onnxlower.ir import (
    STRING,
    DType,
    Graph,
    HasModule,
    Module,
    Op,
    OpKind,
    Port,
    Sparse,
    Tensor,
    TensorType,
    Trait,
    Type,
    Value,
    collector_paused,
    contradict,
    element_dtype,
    having,
    is_disputed,
    map_dims,
    module_of,
    ordered,
    protos,
    unknown,
    without_shape,
)

from .naming import Names

Priority: TypeAlias = Callable[[Op], float]
# The first IR version that has each of the later element types.
_IR_VERSIONS = [(DType.FLOAT6E2M3, 14), (DType.UINT2, 13), (DType.FLOAT8E8M0, 12)]
_IR_VERSIONS += [(DType.FLOAT4E2M1, 11), (DType.UINT4, 10), (DType.FLOAT8E4M3FN, 9)]


def to_proto(module: Module | HasModule, *, priority: Priority | None = None) -> onnx.ModelProto:
    """The module as one message, weights included. Of ready ops, higher priority goes first."""
    with collector_paused():
        return Exporter(module_of(module), priority, defer=False).model()


def _type_in_a_value_info(type_: Type | None) -> bytes:
    return (
        onnx.ValueInfoProto(type=protos.write_type(type_)).SerializeToString()
        if element_dtype(type_)
        else b""
    )


class Exporter:
    """With `defer`, large initializers are left out of the message and listed in `deferred`."""

    def __init__(self, module: Module, priority: Priority | None, defer: bool) -> None:
        self.module, self.priority, self.defer = module, priority, defer
        self.deferred: list[tuple[onnx.TensorProto, Tensor]] = []
        self._homes: dict[Value, tuple[Graph, ...]] = {}
        self._ops: list[Op] = []
        self._survey((module.graph,))
        self.names = Names(module.graph, self._homes, self._ops)
        self._constants: dict[Graph, list[Value]] = {}
        for value, path in self._homes.items():
            self._constants.setdefault(path[-1], []).append(value)
        self._disputed = self._after_disputes()
        self._type = cache(protos.write_type)
        self._info = cache(_type_in_a_value_info)
        self._rests: dict[tuple[OpKind, str], bytes] = {}
        self._spelt = {thing: wire.delimited(name) for thing, name in self.names.of.items()}

    def _survey(self, path: tuple[Graph, ...]) -> None:
        """List the ops, and find the innermost graph from which each constant is visible to all."""
        graph, homes = path[-1], self._homes
        self._ops += graph.ops
        read = [v for op in graph.ops for v in op.inputs if v is not None and v.tensor is not None]
        read += [value for value in (*graph.outputs, *graph.retained) if value.tensor]
        for value in read:
            home = homes.setdefault(value, path)
            if len(path) > 1 or len(home) > 1:
                assert value.tensor is not None
                # Only the main graph's initializers can be streamed, or listed as inputs.
                top = value.tensor.nbytes >= wire.LARGE_BYTES or 0 < self.module.ir_version < 4
                shared = tuple(a for a, b in zip(home, path, strict=False) if a is b)
                homes[value] = path[:1] if top else shared
        for op in graph.ops:
            for nested in op.attrs.graphs:
                self._survey((*path, nested))

    def _after_disputes(self) -> set[Value]:
        """The values whose shapes onnx infers wrongly. Declaring the true ones would fail its checker."""
        dialect, disputed = self.module.dialect, set[Value]()
        suspects = having(Trait.MISINFERRED)
        if not any(is_disputed(op, dialect) for op in self._ops if op.kind.code in suspects):
            return disputed
        for op in self.module.graph.walk():
            inner = [value for graph in op.attrs.graphs for value in graph.outputs]
            if is_disputed(op, dialect) or not disputed.isdisjoint([*op.reads, *inner]):
                disputed.update(op.results)
        return disputed

    def model(self) -> onnx.ModelProto:
        module = self.module
        proto = onnx.ModelProto.FromString(module.notes)
        self._graph(module.graph, proto.graph)
        opsets = dict(module.dialect.opsets)
        for kind in dict.fromkeys(op.kind for op in self._ops):
            opsets.setdefault(kind.domain, kind.version)
        for domain, version in opsets.items():
            proto.opset_import.add(domain=domain, version=version)
        for function in module.dialect.functions.values():
            proto.functions.add().MergeFromString(function.serialised)
        for key, text in module.metadata.items():
            proto.metadata_props.add(key=key, value=text)
        proto.ir_version = self._ir_version(proto)
        return proto

    def _ir_version(self, proto: onnx.ModelProto) -> int:
        version = self.module.ir_version
        if not version:
            needed = onnx.helper.find_min_ir_version_for(proto.opset_import, ignore_unknown=True)
            newest = max((v.dtype for v in self._homes), default=0)
            version = max(4, needed, *(ir for dtype, ir in _IR_VERSIONS if newest >= dtype))
        return max(version, 8) if proto.functions and version >= 4 else version

    def _graph(self, graph: Graph, into: onnx.GraphProto) -> None:
        names, top = self.names.of, graph is self.module.graph
        into.MergeFromString(graph.notes)
        into.name = graph.name
        for value in graph.inputs:
            self._declare(into.input.add(), names[value], value.notes, value.type, top)
            if value in graph.defaults:
                self._initializer(into, names[value], graph.defaults[value], b"", top)
        for value in self._constants.get(graph, ()):
            assert value.tensor is not None
            self._initializer(into, names[value], value.tensor, value.notes, top)
            if 0 < self.module.ir_version < 4:
                into.input.add(name=names[value], type=self._type(value.type))
        ops = ordered(graph.ops, self.priority) if self.priority else graph.ops
        outputs = set(graph.outputs)
        spelt, spell = self._spelt, self._spelt.__getitem__
        nodes = (
            (map(spell, op.inputs), map(spell, op.outputs), spelt.get(op, b""), self._rest_of(op))
            for op in ops
        )
        into.MergeFromString(wire.nodes(nodes))
        inner = [v for op in ops for v in op.outputs if v is not None and v not in outputs]
        infos = map(self._info, [without_shape(v.type) if v in self._disputed else v.type for v in inner])
        typed = zip(inner, infos, strict=True)
        into.MergeFromString(wire.value_infos((spelt[v], info + v.notes) for v, info in typed if info))
        written: set[str] = set()
        for port, value in zip(graph.ports, graph.outputs, strict=True):
            name = self._output(graph, port, value, written, into)
            type_ = value.type
            if value in self._disputed:  # an output needs a rank
                type_ = map_dims(type_, lambda _: unknown())
            self._declare(into.output.add(), name, port.declared, type_, top)
            written.add(name)

    def _output(
        self, graph: Graph, port: Port, value: Value, written: set[str], into: onnx.GraphProto
    ) -> str:
        """The name of an output, after adding an Identity if the value cannot have it."""
        name = self.names.of[value]
        if graph is self.module.graph:
            if port.name == name or port.name in written:
                return port.name
            alias = port.name
        elif name not in written and graph.producer(value):
            return name
        else:
            alias = self.names.values.claim(port.name)
        into.node.add(op_type="Identity", input=[name], output=[alias])
        return alias

    def _declare(
        self, info: onnx.ValueInfoProto, name: str, declared: bytes, type_: Type | None, top: bool
    ) -> None:
        """Write an input or output as it was declared, corrected by what is known."""
        info.MergeFromString(declared)
        info.name = name
        written = protos.read_type(info.type, lambda _: unknown())
        if type_ is None:
            return
        if not (isinstance(type_, TensorType) and isinstance(written, TensorType)):
            if written is None or contradict(written, type_):
                info.type.CopyFrom(self._type(type_))
        elif top and type_.shape is None:
            info.type.tensor_type.elem_type = type_.dtype
        elif not top or written.shape is None or len(written.shape) != len(type_.shape or ()):
            info.type.CopyFrom(self._type(type_))
        else:
            info.type.tensor_type.elem_type = type_.dtype
            for dim, size in zip(info.type.tensor_type.shape.dim, type_.shape or (), strict=True):
                if isinstance(size, int):
                    dim.dim_value = size
                elif not size.anonymous and not dim.dim_param:
                    dim.dim_param = str(size)
                elif dim.dim_value < 0:
                    dim.ClearField("dim_value")

    def _rest_of(self, op: Op) -> bytes:
        """Its node without the names."""
        kind, attrs = op.kind, op.attrs
        if (rest := self._rests.get((kind, attrs.key))) is None:
            node = onnx.NodeProto(
                op_type=kind.type, domain=kind.domain or None, overload=kind.overload or None
            )
            for name, item in attrs.items() if attrs.graphs else sorted(attrs.items()):
                protos.write_attribute(name, item, node.attribute.add(), self._graph)
            rest = self._rests[kind, attrs.key] = node.SerializeToString()
        return rest + op.notes

    def _initializer(self, into: onnx.GraphProto, name: str, tensor: Tensor, notes: bytes, top: bool) -> None:
        if isinstance(tensor.payload, Sparse):
            sparse = into.sparse_initializer.add()
            sparse.MergeFromString(tensor.payload.proto)
            sparse.values.name = name
            return
        large = tensor.dtype is not STRING and tensor.nbytes >= wire.LARGE_BYTES
        later = self.defer and top and large
        proto: Any = onnx.TensorProto(name=name) if later else into.initializer.add(name=name)
        protos.write_tensor(tensor, proto, with_data=not later)
        if notes:
            proto.MergeFromString(notes)
        if later:
            self.deferred.append((proto, tensor))
