"""Runs a model as its file has it, without importing it, and with few of its weights in memory at a time."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnxlower.frontend import open_model
from onnxlower.ir import FLOAT, DType, Tensor

from .executor import ExecutionError, Feed
from .mapping import LEAST_MAPPED_BYTES, embed
from .onnxruntime import OnnxRuntime

_BYTES_AT_ONCE = 1 << 24  # of weights
_NODES_AT_ONCE = 256


def run_file(path: Path, feed: Feed, dropped: str = "") -> list[Any]:
    """The outputs in onnxruntime, whatever sizes the file declares. No node keeps the attribute `dropped`."""
    model, weights = open_model(path, mapped=True)
    graph = model.graph
    stored = {each.name: weights(each) for each in graph.initializer}
    stretches = list(_stretches(graph.node, stored))
    last = {name: number for number, nodes in enumerate(stretches) for name in _read_by(nodes)}
    last |= {each.name: len(stretches) for each in graph.output}
    known = dict(feed)
    for number, nodes in enumerate(stretches):
        read = dict.fromkeys(_read_by(nodes))
        part = _part_of(model, nodes, read)
        _prepare(part.graph, weights, dropped)
        made = [name for node in nodes for name in node.output if name and last.get(name, 0) > number]
        results = _run(
            part, made, {n: known[n] for n in read if n in known}, {n: stored[n] for n in read if n in stored}
        )
        known = {name: each for name, each in known.items() if last.get(name, 0) > number} | results
    return _outputs(graph, known, stored)


def _outputs(graph: onnx.GraphProto, known: Mapping[str, Any], stored: Mapping[str, Tensor]) -> list[Any]:
    if missing := [each.name for each in graph.output if each.name not in known.keys() | stored.keys()]:
        raise ExecutionError(f"nothing makes {missing[0]!r}")
    return [known[each.name] if each.name in known else stored[each.name].array() for each in graph.output]


def _part_of(
    model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], read: Collection[str]
) -> onnx.ModelProto:
    part = onnx.ModelProto(ir_version=max(4, model.ir_version), opset_import=model.opset_import)
    part.functions.extend(model.functions)
    part.graph.name = model.graph.name or "graph"
    part.graph.node.extend(nodes)
    part.graph.sparse_initializer.extend(
        each for each in model.graph.sparse_initializer if each.values.name in read
    )
    return part


def _graphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [each.g for each in node.attribute if each.type == each.GRAPH]


def _read_by(nodes: Iterable[onnx.NodeProto]) -> Iterator[str]:
    for node in nodes:
        yield from node.input
        for graph in _graphs(node):
            yield from (*_read_by(graph.node), *(each.name for each in graph.output))


def _stretches(
    nodes: Sequence[onnx.NodeProto], stored: dict[str, Tensor]
) -> Iterator[Sequence[onnx.NodeProto]]:
    start, size = 0, 0
    for end, node in enumerate(nodes, 1):
        size += sum(stored[name].nbytes for name in node.input if name in stored)
        if size >= _BYTES_AT_ONCE or end - start >= _NODES_AT_ONCE or end == len(nodes):
            yield nodes[start:end]
            start, size = end, 0


def _prepare(graph: onnx.GraphProto, weights: Callable[[onnx.TensorProto], Tensor], dropped: str) -> None:
    tensors = list(graph.initializer)
    for node in graph.node:
        for attribute in list(node.attribute):
            if attribute.name == dropped:
                node.attribute.remove(attribute)
            elif attribute.type == attribute.TENSOR:
                tensors.append(attribute.t)
            elif attribute.type == attribute.GRAPH:
                _prepare(attribute.g, weights, dropped)
    for header in (each for each in tensors if each.external_data):
        embed(header, weights(header))


def _run(
    part: onnx.ModelProto, made: list[str], feed: dict[str, Any], stored: dict[str, Tensor]
) -> dict[str, Any]:
    if not made:
        return {}
    packed = {name for node in part.graph.node if node.domain for name in node.input}
    for name, tensor in stored.items():
        if name not in packed and tensor.dtype is FLOAT and tensor.nbytes >= LEAST_MAPPED_BYTES:
            feed.setdefault(name, tensor.array())
        elif name not in feed:
            embed(part.graph.initializer.add(name=name), tensor)
    part.graph.input.extend(
        onnx.ValueInfoProto(name=name, type=_type_of(each)) for name, each in feed.items()
    )
    part.graph.output.extend(onnx.ValueInfoProto(name=name) for name in made)
    try:
        results = OnnxRuntime(threads=1).open(part.SerializeToString())(feed)
    finally:
        for tensor in stored.values():
            tensor.payload.release()
    # A copy, since a result keeps its session's memory.
    return {
        name: each.copy() if isinstance(each, np.ndarray) else each
        for name, each in zip(made, results, strict=True)
    }


def _type_of(item: Any) -> onnx.TypeProto:
    if isinstance(item, list) and item:
        return onnx.helper.make_sequence_type_proto(_type_of(item[0]))
    if not isinstance(item, np.ndarray):
        raise ExecutionError(
            "a value that is no tensor passes between two stretches of the file", unsupported=True
        )
    return onnx.helper.make_tensor_type_proto(DType.of(item.dtype), None)
