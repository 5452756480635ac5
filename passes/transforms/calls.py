"""Keeps the local functions that a target takes as ops of its own, while the model moves to another opset."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import onnx

from onnxlower.backend import to_proto
from onnxlower.frontend import local_function
from onnxlower.ir import (
    Declined,
    Dialect,
    Function,
    Graph,
    Module,
    Op,
    Port,
    TensorType,
    Value,
    only_gains_dtypes,
    require,
    unknown,
)

from ..engine import Run

Move = Callable[[Module, Run, int], Module]


def moved_functions(module: Module, run: Run, opset: int, move: Move) -> dict[Function, Function | None]:
    """Each function that the target lists, and the same in that opset. None where one body cannot say it there."""
    calls: dict[Function, list[Op]] = {}
    if run.handler and module.dialect.functions:
        for op in module.graph.walk():
            if op.kind.function and run.handler.supported_dtypes(op.code, op.kind.operand(0).role):
                calls.setdefault(op.kind.function, []).append(op)
    found: dict[Function, Function | None] = dict.fromkeys(calls)
    for function, ops in calls.items():
        with suppress(Declined):
            unchanged = _is_unchanged(function, module.dialect, opset)
            proto = function.proto() if unchanged else _restated(function, ops, module.dialect, opset, move)
            for each in (each for each in proto.opset_import if each.domain in ("", "ai.onnx")):
                each.version = opset
            found[function] = local_function(proto)
    return found


def _is_unchanged(function: Function, dialect: Dialect, opset: int) -> bool:
    moved = dialect.with_opsets({"": opset})
    kinds = (
        [each.kind(name, domain, overload) for each in (dialect, moved)]
        for domain, name, overload in function.calls
    )
    return all(
        not old.function and (not old.standard or old is new or only_gains_dtypes(old, new))
        for old, new in kinds
    )


def _restated(
    function: Function, calls: Sequence[Op], dialect: Dialect, opset: int, move: Move
) -> onnx.FunctionProto:
    """The body is moved as a model, for operands of the calls' dtypes and ranks, and of any size."""
    proto = function.proto()
    forms = {(op.attrs.key, *(value and (value.dtype, value.rank) for value in op.inputs)) for op in calls}
    require(len(forms) == 1 and len(calls[0].operands) == len(proto.input), "its calls differ")
    inputs = [
        Value(name, TensorType(value.dtype, tuple(unknown() for _ in value.shape)))
        for name, value in zip(proto.input, calls[0].operands, strict=True)
    ]
    ops, results = function.expanded(calls[0].rewired(inputs), dialect)
    graph = Graph(tuple(inputs), tuple(ops), tuple(filter(None, results)), tuple(map(Port, proto.output)))
    body = Module(graph, dialect)
    model = to_proto(replace(move(body, Run(body), opset), ir_version=0))
    del proto.node[:], proto.value_info[:], proto.opset_import[:]
    proto.node.extend(
        onnx.helper.make_node("Constant", [], [each.name], value=each) for each in model.graph.initializer
    )
    proto.node.extend(model.graph.node)
    proto.opset_import.extend(each for each in model.opset_import if each.domain != function.domain)
    return proto
