"""Reads the bodies of functions: the model's own, and those by which the standard defines an op."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any

import onnx

from onnxlower.ir import Declined, Dialect, Function, InputError, Op, Trait, Value, having, protos, unknown

from .files import Weights
from .reader import Reader, Scope, nested_graphs

MAX_CALL_DEPTH = 32
# Calls may make a model larger by this factor, and a small one this large.
MAX_GROWTH, MAX_INLINED_NODES = 200, 20_000
Key = tuple[str, str, str]
Expansion = tuple[list[Op], list[Value | None]]


@dataclass(frozen=True, eq=False)
class LocalFunction(Function):
    def expanded(self, call: Op, dialect: Dialect) -> Expansion:
        return _read_body(self.proto(), call, dialect)


def local_function(proto: onnx.FunctionProto, random_callees: Iterable[Key] = ()) -> Function:
    calls = frozenset(map(_callee, all_nodes(proto.node)))
    random = not calls.isdisjoint(random_callees) or any(map(_may_draw, all_nodes(proto.node)))
    return LocalFunction(proto.domain, proto.name, proto.overload, proto.SerializeToString(), calls, random)


def _callee(node: onnx.NodeProto) -> Key:
    return node.domain, node.op_type, node.overload


def _may_draw(node: onnx.NodeProto) -> bool:
    at_inference = node.op_type == "Dropout" and len(node.input) < 3
    return node.op_type in having(Trait.RANDOM) and not at_inference


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in nested_graphs(node):
            yield from all_nodes(graph.node)


def read_functions(model: onnx.ModelProto, weights: Weights) -> dict[Key, Function]:
    by_key = {(each.domain, each.name, each.overload): each for each in model.functions}
    found: dict[Key, Function] = {}
    random: set[Key] = set()
    for key in (key for key in _callees_first(model) if key in by_key):
        for node in all_nodes(by_key[key].node):
            for attribute in node.attribute:
                for tensor in (attribute.t, *attribute.tensors, *attribute.g.initializer):
                    weights.embed(tensor)
        found[key] = local_function(by_key[key], random)
        if found[key].draws_random:
            random.add(key)
    return {key: found[key] for key in by_key}


def _callees_first(model: onnx.ModelProto) -> list[Key]:
    """Refuses functions that recurse, or whose expansion would not end in reasonable time."""
    if not model.functions:
        return []
    bodies = {(f.domain, f.name, f.overload): f.node for f in model.functions}
    bodies["", "the model", ""] = model.graph.node
    called = {key: list(map(_callee, all_nodes(nodes))) for key, nodes in bodies.items()}
    limit = MAX_INLINED_NODES + MAX_GROWTH * sum(map(len, called.values()))
    depths: dict[Key, int] = {}
    sizes: dict[Key, int] = {}
    try:
        order = [key for key in TopologicalSorter(called).static_order() if key in called]
    except CycleError as error:
        path = " -> ".join(key[1] for key in error.args[1])
        raise InputError(f"functions call each other in a cycle: {path}") from None
    for key in order:
        depths[key] = 1 + max((depths.get(each, 0) for each in called[key]), default=0)
        sizes[key] = sum(sizes.get(each, 1) for each in called[key])
        if depths[key] > MAX_CALL_DEPTH:
            raise InputError(f"calls are nested more than {MAX_CALL_DEPTH} deep in {key[1]}")
        if sizes[key] > limit:
            raise InputError(f"{key[1]} expands to more than {limit:,} nodes")
    return order


def expand(op: Op, dialect: Dialect) -> Expansion:
    """The body of a local or standard function, typed for this call, and its results.

    The ops are those of the function's own opsets, which may differ from the caller's.
    """
    if op.kind.function is not None:
        return op.kind.function.expanded(op, dialect)
    return _read_body(_standard_body(op, dialect.opset), op, dialect)


def _read_body(proto: onnx.FunctionProto, call: Op, dialect: Dialect) -> Expansion:
    arguments = {
        a.name: a.g if a.HasField("g") else protos.read_attribute(a, protos.read_tensor)
        for a in proto.attribute_proto
    }
    arguments |= {**call.kind.defaults, **call.attrs}
    opsets = {"" if o.domain == "ai.onnx" else o.domain: o.version for o in proto.opset_import}
    # A size that the body names may be another in each call.
    reader = Reader(dialect.with_opsets(opsets), named=lambda _: unknown(), arguments=arguments)
    scope: Scope = {name: call.optional(slot) for slot, name in enumerate(proto.input) if name}
    ops = reader.nodes(proto.node, scope, scope, {info.name: info for info in proto.value_info})
    return ops, [scope.get(name) for name in proto.output]


def _standard_body(op: Op, opset: int) -> onnx.FunctionProto:
    schema: Any = op.kind.schema
    fixed = schema.function_opset_versions if schema else []
    dependent = schema.context_dependent_function_opset_versions if schema else []
    if not (versions := sorted({*fixed, *dependent})):
        raise Declined("the standard defines no function body for it")
    version = max((v for v in versions if v <= opset), default=versions[0])
    try:
        if version in dependent:
            types = [
                protos.write_type(value.type if value else None).SerializeToString() for value in op.inputs
            ]
            node = protos.as_node(op).SerializeToString()
            body = schema.get_context_dependent_function_with_opset_version(version, node, types)
        else:
            body = schema.get_function_with_opset_version(version)
    except (
        RuntimeError,
        ValueError,
        onnx.checker.ValidationError,
        onnx.shape_inference.InferenceError,
    ) as error:
        raise Declined(f"its function body cannot be built: {error}") from None
    proto = onnx.FunctionProto.FromString(body)
    if not proto.node:
        raise Declined("its function body cannot be built for these operands")
    return proto
