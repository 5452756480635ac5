"""Runs a model that has a user's own operators, by their meaning in numpy."""

from __future__ import annotations

from collections.abc import Callable
from itertools import groupby
from typing import Any

import numpy as np
import onnx

from onnxlower.ir import (
    Declined,
    GraphBuilder,
    Module,
    Op,
    Segment,
    Tensor,
    Value,
    computed,
    definitions,
    run_in_order,
)

from .executor import ExecutionError, Feed, Runner

Loader = Callable[[Module], Runner]


def _is_own(op: Op) -> bool:
    return not op.kind.standard and op.kind.function is None and op.definition.fold is not None


def _holds_own(op: Op) -> bool:
    return any(_is_own(inner) for graph in op.attrs.graphs for inner in graph.walk())


def has_own_ops(module: Module) -> bool:
    return any(map(_is_own, module.graph.walk()))


def _results(op: Op, arrays: list[Any]) -> list[Any]:
    try:
        return computed(op, arrays)
    except Declined as declined:
        raise ExecutionError(f"{op.code} {op.label!r}: {declined.reason}", unsupported=True) from None


def in_pieces(module: Module, load: Loader, load_in_python: Loader) -> Runner:
    """The runtime gets the stretches between those operators. A graph that holds one is interpreted."""
    graph = module.graph
    steps: list[tuple[Segment, Runner]] = []
    for (own, holds), group in groupby(graph.ops, lambda op: (op if _is_own(op) else None, _holds_own(op))):
        ops = list(group)
        made = dict.fromkeys(value for op in ops for value in op.results)
        read = dict.fromkeys(v for op in ops for v in op.reads if v.tensor is None and v not in made)
        segment = Segment.cut(module, ops, read, made)
        loader = _in_numpy if own else load_in_python if holds else load
        steps.append((segment, loader(segment.module)))

    def run(feed: Feed) -> list[Any]:
        known = {value: tensor.array() for value, tensor in graph.defaults.items()}
        known |= {value: feed[value.name] for value in graph.inputs if value.name in feed}
        run_in_order(steps, known)
        return [value.tensor.array() if value.tensor else known[value] for value in graph.outputs]

    return run


def _in_numpy(module: Module) -> Runner:
    (op,) = module.graph.ops
    return lambda feed: _results(
        op, [v and (v.tensor.array() if v.tensor else feed[v.name]) for v in op.inputs]
    )


def reference_ops(model: onnx.ModelProto) -> list[Any]:
    """The users' operators of the model's domains, as `onnx.reference` takes them."""
    from onnx.reference.op_run import OpRun

    def run(self: Any, *arrays: Any, **attributes: Any) -> tuple[Any, ...]:
        node, b = self.onnx_node, GraphBuilder()
        operands = [None if each is None else Value.constant(Tensor.of(each)) for each in arrays]
        settings = {name: np.asarray(item).tolist() for name, item in attributes.items()}
        b.multi(f"{node.domain}.{node.op_type}", len(node.output), *operands, **settings)
        return tuple(_results(b.ops[-1], list(arrays)))

    domains = {each.domain for each in model.opset_import if not each.domain.startswith("ai.onnx")} - {""}
    split = (code.rpartition(".") for code, definition in definitions().items() if definition.fold)
    return [
        type(name, (OpRun,), {"op_domain": domain, "_run": run})
        for domain, _, name in split
        if domain in domains
    ]
