"""Looks inside a run, to tell a fault of a rewrite from a property of the original."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from onnxlower.ir import (
    FINITE,
    FLOAT16,
    NO_SIGNED_ZEROS,
    Attributes,
    Graph,
    GraphBuilder,
    Module,
    Op,
    Port,
    Tensor,
    TensorType,
    Value,
    axis_of,
    element_dtype,
    families,
)

from ..naming import UniqueNames
from .executors import Executor, Feed, run


def inner_values(module: Module, values: Iterable[Value], feed: Feed, executor: Executor) -> dict[Value, Any]:
    """What these values of the main graph are, for one feed."""
    graph = module.graph
    wanted = tuple(dict.fromkeys(values))
    if not wanted:
        return {}
    names = UniqueNames(value.name for value in graph.inputs)
    ports = tuple(Port(names.claim(f"probe{i}")) for i in range(len(wanted)))
    results = run(module.with_graph(replace(graph, outputs=wanted, ports=ports)), feed, executor)
    return dict(zip(wanted, results, strict=True))


def downstream(graph: Graph, sources: Collection[Value]) -> set[Value]:
    reached = set(sources)
    for op in graph.ops:
        if not reached.isdisjoint(op.reads):
            reached.update(op.results)
    return reached


def draws_random(op: Op) -> bool:
    """Whether an op, or one nested in it, gives other results in each run."""
    if op.code == "Dropout":
        training = op.optional(2)
        return training is not None and training.scalar is not False
    if op.kind.function:
        return any(node.op_type in families.RANDOM for node in op.kind.function.proto().node)
    return op.code in families.RANDOM or any(draws_random(o) for g in op.attrs.graphs for o in g.ops)


def random_values(graph: Graph) -> set[Value]:
    return downstream(graph, [value for op in graph.ops if draws_random(op) for value in op.results])


def outside_ranges(module: Module, feed: Feed) -> str | None:
    for name, (low, high) in module.grants.ranges.items():
        array = feed.get(name)
        if isinstance(array, np.ndarray) and array.size and not low <= array.min().item() <= array.max().item() <= high:
            return f"input {name!r} is outside its range {low}:{high}"
    return None


def broken_fact(module: Module, feed: Feed, executor: Executor, half: bool) -> str | None:
    """How the original breaks what was granted on this feed, if it does."""
    graph, assumed = module.graph, module.grants.assumptions
    if not (assumed or half):
        return None
    floats = [v for op in graph.ops for v in op.results if isinstance(v.type, TensorType) and v.dtype.is_float]
    seen = inner_values(module, floats, feed, executor)
    seen = {v: feed[v.name] for v in graph.inputs if v.name in feed and element_dtype(v.type)} | seen
    infinite = [v for v in graph.captures if v.tensor and _has_infinity(v.tensor)]
    for op in graph.ops:
        if op.code == "ConstantOfShape" and "value" in op.attrs and _has_infinity(op.attrs["value"]):
            infinite.append(op.output)
    may_be_infinite = downstream(graph, infinite)
    for value, array in seen.items():
        if not (isinstance(value.type, TensorType) and value.dtype.is_float):
            continue
        if FINITE in assumed and np.isnan(array).any():
            return f"{value.name!r} has a NaN, against --assume {FINITE}"
        if FINITE in assumed and value not in may_be_infinite and np.isinf(array).any():
            return f"{value.name!r} is infinite, against --assume {FINITE}"
    for op in graph.ops:
        divisor = op.inputs[-1] if op.code in ("Div", "Reciprocal") else op.input if op.code == "Pow" else None
        if NO_SIGNED_ZEROS in assumed and divisor in seen and op.output in seen:
            if (seen[divisor] == 0).any() and np.isinf(seen[op.output]).any():
                return f"{op.output.name!r} divides by zero, against --assume {NO_SIGNED_ZEROS}"
        if half and op.code in families.SOFTMAXES and op.input in seen and seen[op.input].size:
            if (seen[op.input].max(axis_of(op)) < FLOAT16.bounds[0]).any():
                return f"a row of {op.input.name!r} is wholly masked, which float16 cannot keep"
    return None


def _has_infinity(tensor: Tensor) -> bool:
    return tensor.dtype.is_float and any(np.isinf(block).any() for block in tensor.blocks())


def nudged(feed: Feed, seed: int, half: bool) -> Feed:
    """The feed with each float moved by one step, up or down."""
    rng = np.random.default_rng(seed)
    moved = dict(feed)
    for name, array in feed.items():
        if isinstance(array, np.ndarray) and array.dtype in (np.float16, np.float32, np.float64):
            # Double may have been narrowed to float32, and float32 to float16.
            step = 2.0**-10 if half or array.dtype == np.float16 else 2.0**-23
            with np.errstate(all="ignore"):
                factor = 1 + step * rng.choice([-1.0, 1.0], array.shape)
                moved[name] = np.array(array * factor, array.dtype)
    return moved


def rounding_each_op(module: Module) -> Module:
    """The module with each half precision result rounded, as a device would round it.

    onnxruntime computes most float16 ops in float32, and keeps float32 between them.
    """
    builder = GraphBuilder(module.dialect)

    def rounded(op: Op) -> Iterator[Op]:
        attrs: Attributes = op.attrs.with_graphs(convert)
        halves = [v for v in op.results if isinstance(v.type, TensorType) and v.dtype is FLOAT16]
        inner = {value: Value(value.name, value.type) for value in halves}
        yield op.rewired(op.inputs, [v and inner.get(v, v) for v in op.outputs], attrs)
        for value, unrounded in inner.items():
            # The runtime drops Casts that meet, but not across a sequence.
            builder.ops = []
            held = builder.op("SequenceConstruct", unrounded)
            builder.op("SequenceAt", held, np.int64(0))
            yield from builder.ops[:-1]
            yield builder.ops[-1].rewired(builder.ops[-1].inputs, [value])

    def convert(graph: Graph) -> Graph:
        return replace(graph, ops=tuple(each for op in graph.ops for each in rounded(op)))

    return module.with_graph(convert(module.graph))
