"""Proves that a module is its file, node for node, so that the file need not be run."""

from __future__ import annotations

from collections.abc import Hashable
from pathlib import Path

import onnx

from onnxlower.frontend import open_model
from onnxlower.ir import InFile, Module, Op, Tensor, protos


def is_its_file(module: Module, file: Path) -> bool:
    """False also where the importer has put something in another form, or there are nested graphs or functions."""
    (proto, weights), graph = open_model(file, mapped=True), module.graph
    if proto.functions or any(op.attrs.graphs for op in graph.ops):
        return False
    stored, nodes = _constants_and_nodes(proto.graph)
    constants = {value.name: value.tensor for value in graph.captures if value.tensor}
    opsets = {each.domain.removesuffix("ai.onnx"): each.version for each in proto.opset_import}
    return (
        opsets.items() <= module.dialect.opsets.items()
        and [each.name for each in proto.graph.output] == [value.name for value in graph.outputs]
        and list(map(_node, nodes)) == list(map(_op, graph.ops))
        and len(constants) == len(graph.captures)
        and all(name in stored and _are_same(weights(stored[name]), each) for name, each in constants.items())
    )


def _constants_and_nodes(graph: onnx.GraphProto) -> tuple[dict[str, onnx.TensorProto], list[onnx.NodeProto]]:
    stored = {each.name: each for each in graph.initializer}
    for node in (node for node in graph.node if node.op_type == "Constant"):
        is_tensor = [each.name for each in node.attribute] == ["value"]
        stored[node.output[0]] = node.attribute[0].t if is_tensor else _listed(node.attribute[0])
    return stored, [node for node in graph.node if node.op_type != "Constant"]


def _listed(attribute: onnx.AttributeProto) -> onnx.TensorProto:
    """A Constant that gives numbers. Any other becomes an empty tensor, and so proves nothing."""
    numbers = onnx.helper.get_attribute_value(attribute)
    dtype = {"int": onnx.TensorProto.INT64, "flo": onnx.TensorProto.FLOAT}.get(
        attribute.name[len("value_") :][:3]
    )
    if dtype is None:
        return onnx.helper.make_tensor("", onnx.TensorProto.BOOL, [0], [])
    many = isinstance(numbers, list)
    return onnx.helper.make_tensor("", dtype, [len(numbers)] if many else [], numbers if many else [numbers])


def _node(node: onnx.NodeProto) -> Hashable:
    attributes = sorted(each.SerializeToString() for each in node.attribute)
    return node.domain, node.op_type, tuple(node.input), tuple(node.output), tuple(attributes)


def _op(op: Op) -> Hashable:
    attributes = []
    for name, item in op.attrs.items():
        protos.write_attribute(name, item, attribute := onnx.AttributeProto(), lambda *_: None)
        attributes.append(attribute.SerializeToString())
    inputs, outputs = (
        tuple(value.name if value else "" for value in side) for side in (op.inputs, op.outputs)
    )
    return op.kind.domain, op.kind.type, inputs, outputs, tuple(sorted(attributes))


def _are_same(stored: Tensor, held: Tensor) -> bool:
    one, other = stored.payload, held.payload
    if (
        isinstance(one, InFile)
        and isinstance(other, InFile)
        and (stored.dtype, stored.shape) == (held.dtype, held.shape)
    ):
        if (one.file.path.resolve(), one.offset) == (other.file.path.resolve(), other.offset):
            return True
    return stored.same_bits(held)
