"""Makes the plan of a module."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import onnx

from onnxlower.ir import (
    DOUBLE,
    FrozenMap,
    Graph,
    InputError,
    Module,
    Op,
    Tensor,
    TensorType,
    Trait,
    Value,
    Verbatim,
    element_dtype,
    ordered,
    protos,
    shape_constants,
    shape_deciding_inputs,
    shape_operands,
)

from ..export.naming import exported_names
from ..handler import BackendHandler
from ..routing import Traits
from .arena import arena_of, last_uses
from .data import Attribute, Dims, Node, NodeResult, Operand, Plan, Source, Subgraph

_TYPE_NAMES = {int: "int", float: "float", str: "string", Tensor: "tensor"}


def make_plan(module: Module, handler: BackendHandler, refused: Collection[Op]) -> Plan:
    graph = module.graph
    graph = replace(graph, ops=ordered(graph.ops, handler.priority(graph)))
    planner = _Planner(module.with_graph(graph), handler, refused)
    nodes = planner.nodes(graph, set())
    ops = list(graph.walk())
    values = [*graph.inputs, *graph.outputs, *(value for op in ops for value in (*op.operands, *op.results))]
    computed = [v for op in ops for v in shape_operands(op) if v not in planner.positions]
    traits = Traits(
        ops=frozenset(op.code for op in ops),
        classes=frozenset(map(handler.compile_class, ops)),
        has_control_flow=any(op.has(Trait.CONTROL_FLOW) for op in ops),
        has_compile_barrier=any(map(handler.is_compile_barrier, ops)),
        has_float64=any(element_dtype(value.type) is DOUBLE for value in values),
        has_data_dependent_shapes=not planner.shape_constants.issuperset(computed),
    )
    return Plan(
        target=handler.name,
        opsets=module.dialect.opsets,
        inputs=tuple(planner.operand(value, set()) for value in graph.inputs),
        outputs=tuple(planner.operand(v, {r for op in graph.ops for r in op.results}) for v in graph.outputs),
        output_names=tuple(port.name for port in graph.ports),
        nodes=nodes,
        initializers=FrozenMap({planner.names[v]: v.tensor.detached() for v in graph.captures if v.tensor}),
        defaults=FrozenMap({value.name: tensor.detached() for value, tensor in graph.defaults.items()}),
        shape_inputs=tuple(planner.positions[value] for value in shape_deciding_inputs(graph)),
        has_control_flow=traits.has_control_flow,
        has_compile_barrier=traits.has_compile_barrier,
        has_float64=traits.has_float64,
        requires_cpu_stream=handler.requires_cpu_stream(traits),
        routes=FrozenMap(handler.routes(traits)),
        peak_bytes=planner.arena.peak if planner.arena else None,
        arena_bytes=planner.arena.size if planner.arena else None,
    )


def _tensor_type(value: Value) -> dict[str, Any]:
    if not isinstance(value.type, TensorType):
        return {}
    shape = value.type.shape
    dims: Dims = tuple(d if isinstance(d, int) else protos.public_name(d) for d in shape or ())
    return {"dtype": value.dtype, "shape": None if shape is None else dims}


class _Planner:
    def __init__(self, module: Module, handler: BackendHandler, refused: Collection[Op]) -> None:
        self.graph, self.handler, self.refused = module.graph, handler, refused
        self.names = exported_names(module.graph)
        self.positions = {value: position for position, value in enumerate(module.graph.inputs)}
        self.shape_constants = shape_constants(module)
        self.arena = arena_of(module.graph)
        self.offsets = self.arena.offsets if self.arena else {}

    def operand(self, value: Value | None, visible: Collection[Value]) -> Operand:
        if value is None:
            return Operand("", Source.ABSENT)
        if value.tensor is not None:
            source = Source.INITIALIZER
        elif value in self.positions:
            source = Source.INPUT
        elif value in visible:
            source = Source.INTERMEDIATE
        else:
            raise InputError(f"operand {value.name!r} is not an input, an initializer or an earlier result")
        fixed = value in self.shape_constants
        return Operand(
            self.names[value],
            source,
            self.positions.get(value),
            fixed,
            **_tensor_type(value),
            offset=self.offsets.get(value),
        )

    def nodes(self, graph: Graph, outer: set[Value]) -> tuple[Node, ...]:
        visible, last = outer | set(graph.inputs), last_uses(graph)
        positions = {value: i for i, value in reversed(list(enumerate(graph.outputs)))}
        releases: list[list[str]] = [[] for _ in graph.ops]
        for value, index in last.items():
            releases[index].append(self.names[value])

        def result(value: Value | None) -> NodeResult:
            if value is None:
                return NodeResult("")
            position = positions.get(value)
            leaves = position is not None and graph is self.graph
            return NodeResult(
                self.names[value],
                **_tensor_type(value),
                external=leaves,
                position=position,
                last_use=last.get(value),
                offset=self.offsets.get(value),
            )

        nodes = []
        for op, released in zip(graph.ops, releases, strict=True):
            kind = op.kind
            node = Node(
                op=kind.type,
                domain=kind.domain,
                version=kind.version,
                name=self.names.get(op, ""),
                attributes=FrozenMap(_attributes(op)),
                inputs=tuple(self.operand(value, visible) for value in op.inputs),
                outputs=tuple(map(result, op.outputs)),
                subgraphs=tuple(self.subgraphs(op, visible)),
                compile_class=self.handler.compile_class(op),
                legal=op not in self.refused,
                releases=tuple(released),
                overload=kind.overload,
            )
            nodes.append(node)
            visible.update(op.results)
        return tuple(nodes)

    def subgraphs(self, op: Op, visible: set[Value]) -> Iterator[Subgraph]:
        for name, item in sorted(op.attrs.items()):
            for graph in (each for each in _items(item) if isinstance(each, Graph)):
                inside = visible | set(graph.inputs) | {value for each in graph.ops for value in each.results}
                inputs, outputs = (
                    tuple(self.operand(v, inside) for v in side) for side in (graph.inputs, graph.outputs)
                )
                yield Subgraph(name, inputs, outputs, self.nodes(graph, visible))


def _items(item: Any) -> Sequence[Any]:
    return item if isinstance(item, tuple) else (item,)


def _attributes(op: Op) -> Iterator[tuple[str, Attribute]]:
    for name, item in sorted({**op.kind.defaults, **op.attrs}.items()):
        if isinstance(item, Verbatim):
            proto = onnx.AttributeProto.FromString(item.proto)
            kind = onnx.AttributeProto.AttributeType.Name(proto.type).lower()
            yield name, Attribute(kind, () if onnx.helper.get_attribute_value(proto) == [] else item.proto)
        elif item != () and (kind := _TYPE_NAMES.get(type(_items(item)[0]), "")):
            items = tuple(each.detached() if isinstance(each, Tensor) else each for each in _items(item))
            yield name, Attribute(f"{kind}s", items) if isinstance(item, tuple) else Attribute(kind, items[0])
