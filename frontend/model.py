"""Imports a model."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import TypeAlias

import onnx

from onnxlower.ir import (
    Dialect,
    FrozenMap,
    Function,
    InputError,
    Module,
    Reader,
    Value,
    collector_paused,
    dim_named,
    nested_graphs,
    require_text,
)

from .files import Weights, open_model
from .pins import pinned_inputs

ModelSource: TypeAlias = str | os.PathLike[str] | onnx.ModelProto

MAX_CALL_DEPTH = 32
MAX_INLINED_NODES = 2_000_000
_HELD_BY_THE_IR = {"graph", "functions", "opset_import", "ir_version", "metadata_props"}


def load(
    source: ModelSource,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int] | None = None,
    *,
    mapped: bool = True,
) -> Module:
    """Import a `.onnx` file, an `.onnxtxt` file or a ModelProto.

    `shapes` pins inputs and `dims` pins named dimensions. Weights stay in the file unless
    `mapped` is false, so it may be replaced or deleted, but not overwritten in place.
    """
    with collector_paused():
        if isinstance(source, onnx.ModelProto):
            return _import(source, Weights(None, None, mapped), shapes or {}, dims or {})
        path = Path(source)
        proto, weights = open_model(path, mapped)
        if not proto.HasField("graph"):
            raise InputError(f"{path} is truncated or not an ONNX model: it has no graph")
        return replace(_import(proto, weights, shapes or {}, dims or {}), source=path.resolve())


def _import(
    proto: onnx.ModelProto,
    weights: Weights,
    shapes: Mapping[str, Sequence[int]],
    dims: Mapping[str, int],
) -> Module:
    opsets = {"" if o.domain == "ai.onnx" else o.domain: o.version for o in proto.opset_import}
    if not opsets and proto.ir_version >= 3:
        raise InputError("the model is truncated or not a valid ONNX model: it names no opset")
    require_text(*opsets)
    _check_calls(proto)
    for each in (each for function in proto.functions for each in function.opset_import):
        opsets.setdefault("" if each.domain == "ai.onnx" else each.domain, each.version)  # for inlining
    functions = [_function(function, weights) for function in proto.functions]
    dialect = Dialect(FrozenMap(opsets or {"": 1}), FrozenMap({f.key: f for f in functions}))
    for sparse in proto.graph.sparse_initializer:
        weights.embed(sparse.values)
        weights.embed(sparse.indices)
    # Before IR version 4 every initializer had to be listed as an input, and was still a constant.
    listed = {weight.name for weight in proto.graph.initializer} if proto.ir_version < 4 else ()
    inputs = [info for info in proto.graph.input if info.name not in listed]
    types, sizes = pinned_inputs(inputs, shapes, dims)
    reader = Reader(dialect, weights, lambda name: sizes[name] if name in sizes else dim_named(name))
    graph = reader.graph(proto.graph, types)
    if proto.training_info:  # training graphs refer to the initializers by name
        kept = {value.name for value in (*graph.captures, *graph.inputs)}
        unread = [w for w in proto.graph.initializer if w.name not in kept]
        retained = [Value.constant(weights(w), w.name) for w in unread]
        graph = replace(graph, retained=(*graph.retained, *retained))
    rest = {f.name: item for f, item in proto.ListFields() if f.name not in _HELD_BY_THE_IR}
    metadata = FrozenMap({entry.key: entry.value for entry in proto.metadata_props})
    notes = onnx.ModelProto(**rest).SerializeToString()
    return Module(graph, dialect, proto.ir_version, metadata, notes=notes)


def _function(proto: onnx.FunctionProto, weights: Weights) -> Function:
    for node in _all_nodes(proto.node):
        for attribute in node.attribute:
            for tensor in (attribute.t, *attribute.tensors, *attribute.g.initializer):
                weights.embed(tensor)
    return Function.of(proto)


def _all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in nested_graphs(node):
            yield from _all_nodes(graph.node)


def _check_calls(proto: onnx.ModelProto) -> None:
    """Refuse functions that recurse, or whose expansion would not end in reasonable time."""
    if not proto.functions:
        return
    bodies = {(f.domain, f.name, f.overload): f.node for f in proto.functions}
    bodies["", "the model", ""] = proto.graph.node
    called = {
        key: [(node.domain, node.op_type, node.overload) for node in _all_nodes(nodes)]
        for key, nodes in bodies.items()
    }
    depths: dict[tuple[str, str, str], int] = {}
    sizes: dict[tuple[str, str, str], int] = {}
    try:
        for key in TopologicalSorter(called).static_order():
            if key in called:
                depths[key] = 1 + max((depths.get(each, 0) for each in called[key]), default=0)
                sizes[key] = sum(sizes.get(each, 1) for each in called[key])
                if depths[key] > MAX_CALL_DEPTH:
                    raise InputError(f"calls are nested more than {MAX_CALL_DEPTH} deep in {key[1]}")
                if sizes[key] > max(MAX_INLINED_NODES, len(called[key])):
                    raise InputError(f"{key[1]} expands to more than {MAX_INLINED_NODES:,} nodes")
    except CycleError as error:
        path = " -> ".join(key[1] for key in error.args[1])
        raise InputError(f"functions call each other in a cycle: {path}") from None
