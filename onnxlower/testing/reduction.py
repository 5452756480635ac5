"""Shrinks a failing case to a few ops."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..backend import ExecutionError, exported_names, get_executor
from ..ir import (
    BOOL,
    INT64,
    DType,
    Graph,
    GraphBuilder,
    InputError,
    Module,
    Op,
    Port,
    TensorType,
    Value,
    contradict,
    live,
    region,
)
from ..validation import inner_values
from .cases import Case

Fails = Callable[[Case], bool]


def reduce(case: Case, fails: Fails, *, seconds: float = 300, near: Collection[Op] = ()) -> Case:
    """The smallest case found for which `fails` still holds.

    An op that is removed leaves an input in its place, fed with what it computed. The ops in
    `near`, with those just before them, are tried first.
    """
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        smaller = next((each for each in _candidates(case, near, deadline) if fails(each)), None)
        if smaller is None:
            break
        case, near = smaller, ()
    return case


def _candidates(case: Case, near: Collection[Op], deadline: float) -> Iterator[Case]:
    for each in _smaller(case, near):
        if time.monotonic() > deadline:
            return
        if each is not None:
            yield each


def _recorded(case: Case) -> dict[Value, Any]:
    graph, feed = case.module.graph, case.feeds[0]
    tensors = [value for op in graph.ops for value in op.results if isinstance(value.type, TensorType)]
    seen = {value: feed[value.name] for value in graph.inputs if value.name in feed}
    for name in ("onnxruntime", "reference"):
        try:
            return seen | inner_values(case.module, tensors, feed, get_executor(name))
        except ExecutionError:
            continue
    return seen


def _smaller(case: Case, near: Collection[Op]) -> Iterator[Case | None]:
    graph, seen = case.module.graph, _recorded(case)
    ops, around = graph.ops, set(near)
    for _ in range(4 if near else 0):
        if len(around) < len(ops):
            yield _carved(case, [op for op in ops if op in around], seen)
        around |= {each for op in around for value in op.reads if (each := graph.producer(value))}
    width = len(ops) // 2
    while width:
        for start in reversed(range(0, len(ops), width)):
            yield _carved(case, [*ops[:start], *ops[start + width :]], seen)
        width //= 2
    for op in ops:
        yield from (_hoisted(case, op, body) for body in op.attrs.graphs if op.code in ("If", "Loop", "Scan"))
    yield from _bypassed(case)
    if len(set(graph.outputs)) > 1:
        for dropped in graph.outputs:
            yield _carved(case, list(ops), seen, [value for value in graph.outputs if value is not dropped])
    if any(not graph.uses(value) for value in graph.inputs):
        yield _carved(case, list(ops), seen, list(graph.outputs))


def _bypassed(case: Case) -> Iterator[Case]:
    """With an op taken out of the middle of a chain."""
    graph = case.module.graph
    for op in graph.ops:
        if len(op.results) == 1 and op.output not in graph.outputs:
            rest = replace(graph, ops=tuple(each for each in graph.ops if each is not op))
            for operand in op.operands:
                if operand.type == op.output.type:
                    yield Case(case.module.with_graph(rest.substituted({op.output: operand})), case.feeds)


def _ends(graph: Graph, ops: list[Op]) -> list[Value]:
    """What these ops make for the model's outputs, or for other ops only."""
    made, read = [value for op in ops for value in op.results], {value for op in ops for value in op.reads}
    return [
        *filter(set(made).__contains__, graph.outputs),
        *(v for v in made if v not in read and graph.uses(v)),
    ]


def _carved(
    case: Case, ops: list[Op], seen: dict[Value, Any], outputs: list[Value] | None = None
) -> Case | None:
    graph, names = case.module.graph, exported_names(case.module.graph)
    made = {value for op in ops for value in op.results}
    if outputs is None:
        outputs = _ends(graph, ops)
    needed = dict.fromkeys([*(value for op in ops for value in op.reads), *outputs])
    cut = [value for value in needed if value.tensor is None and value not in made]
    if not outputs or any(value not in seen and value not in graph.defaults for value in cut):
        return None
    try:
        module = region(case.module, ops, {names[v]: v for v in cut}, {names[v]: v for v in outputs})
    except InputError:
        return None
    feed = {names[value]: seen[value] for value in cut if value in seen}
    return Case(_with_ranks(module, feed), (feed,))


def _with_ranks(module: Module, feed: dict[str, Any]) -> Module:
    """An input needs a rank, which a value in the middle of a model may lack."""
    ranked = {
        value: Value(value.name, TensorType(DType.of(array.dtype), array.shape))
        for value in module.graph.inputs
        if value.known_shape is None and isinstance(array := feed.get(value.name), np.ndarray)
    }
    inner = module.graph.substituted(ranked)
    return module.with_graph(replace(inner, inputs=tuple(ranked.get(v, v) for v in inner.inputs)))


def _hoisted(case: Case, op: Op, body: Graph) -> Case | None:
    """The model up to a control flow op, then that op's body once."""
    graph, b = case.module.graph, GraphBuilder(case.module.dialect)
    arguments = op.operands if body.inputs else []
    if op.code == "Loop":
        arguments = [b.constant(0, INT64), b.constant(True, BOOL), *filter(None, op.inputs[2:])]
    elif op.code == "Scan":
        scanned = op.attr("num_scan_inputs")
        arguments[-scanned:] = [b.op("Gather", each, np.int64(0)) for each in arguments[-scanned:]]
    if any(contradict(formal.type, given.type) for formal, given in zip(body.inputs, arguments, strict=True)):
        return None
    inner = body.substituted(dict(zip(body.inputs, arguments, strict=True)))
    outputs = tuple(
        dict.fromkeys(v for v in inner.outputs if inner.producer(v) and v.known_shape is not None)
    )
    ops = live([*graph.ops[: graph.ops.index(op)], *b.ops, *inner.ops], outputs)
    ports = tuple(Port(f"hoisted{i}") for i in range(len(outputs)))
    return (
        Case(case.module.with_graph(replace(graph, ops=tuple(ops), outputs=outputs, ports=ports)), case.feeds)
        if outputs
        else None
    )
