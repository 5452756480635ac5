"""Looks inside a run, to tell a fault of a rewrite from a property of the original."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from onnxlower.ir import (
    FINITE,
    FLOAT16,
    NO_SIGNED_ZEROS,
    Graph,
    Module,
    Op,
    Port,
    Tensor,
    TensorType,
    Value,
    families,
    live,
)

from ..naming import UniqueNames
from .executors import Executor, Feed, execute


def inner_values(module: Module, values: Iterable[Value], feed: Feed, executor: Executor) -> dict[Value, Any]:
    """What these values of the main graph are, for one feed."""
    graph = module.graph
    wanted = tuple(dict.fromkeys(values))
    if not wanted:
        return {}
    names = UniqueNames(value.name for value in graph.inputs)
    ports = tuple(Port(names.claim(f"probe{i}")) for i in range(len(wanted)))
    results = execute(module.with_graph(replace(graph, outputs=wanted, ports=ports)), feed, executor)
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
        if (
            isinstance(array, np.ndarray)
            and array.size
            and not low <= array.min().item() <= array.max().item() <= high
        ):
            return f"input {name!r} is outside its range {low}:{high}"
    return None


def floats_of(module: Module, feed: Feed, executor: Executor) -> dict[Value, Any]:
    """Every float tensor of the main graph, for one feed."""
    graph = module.graph
    seen = {v: feed[v.name] for v in graph.inputs if v.name in feed and _is_float(v)}
    return seen | inner_values(
        module, filter(_is_float, (v for op in graph.ops for v in op.results)), feed, executor
    )


def _is_float(value: Value) -> bool:
    return isinstance(value.type, TensorType) and value.dtype.is_float


def broken_fact(module: Module, seen: Mapping[Value, Any], half: bool) -> str | None:
    """How the original breaks what was granted on this feed, if it does."""
    graph, assumed = module.graph, module.grants.assumptions
    infinite = (
        [v for v in graph.captures if v.tensor and _has_infinity(v.tensor)] if FINITE in assumed else []
    )
    for op in graph.ops:
        if op.code == "ConstantOfShape" and "value" in op.attrs and _has_infinity(op.attrs["value"]):
            infinite.append(op.output)
    may_be_infinite = downstream(graph, infinite)
    for value, array in seen.items() if FINITE in assumed else ():
        if np.isnan(array).any():
            return f"{value.name!r} has a NaN, against --assume {FINITE}"
        if value not in may_be_infinite and np.isinf(array).any():
            return f"{value.name!r} is infinite, against --assume {FINITE}"
    for op in graph.ops:
        if NO_SIGNED_ZEROS in assumed and op.code in ("Div", "Reciprocal", "Pow") and op.output in seen:
            divisor = op.input if op.code == "Pow" else op.operands[-1]
            zeros = seen.get(divisor, divisor.tensor and divisor.tensor.array()) == 0
            if np.any(zeros) and np.isinf(seen[op.output]).any():
                return f"{op.output.name!r} divides by zero, against --assume {NO_SIGNED_ZEROS}"
        if half and op.code in families.SOFTMAXES and op.input in seen and seen[op.input].size:
            if (seen[op.input].max(op.attr("axis")) < FLOAT16.bounds[0]).any():
                return f"a row of {op.input.name!r} is wholly masked, which float16 cannot keep"
    return None


def undefined_result(graph: Graph, seen: Mapping[Value, Any], outputs: Collection[Value]) -> str | None:
    """An op behind these outputs whose result the standard leaves open, for the values that it got."""
    for op in live(graph.ops, outputs):
        for value in (value for value in op.reads if value in seen):
            array = seen[value].astype(np.float64)
            if op.code == "Cast" and op.output.dtype.is_integer:
                low, high = op.output.dtype.bounds
                if not ((array > low - 1) & (array < high + 1)).all():
                    return f"Cast {op.label!r} gets a value outside {op.output.dtype}, so its result is undefined"
            elif (op.code in families.OPEN_ON_NAN or op.attrs.graphs) and np.isnan(array).any():
                return f"{op.code} {op.label!r} gets a NaN, for which runtimes differ"
            elif (
                op.code in families.OPEN_ON_INFINITY
                and not (np.abs(array) < value.dtype.bounds[1] / 2**12).all()
            ):
                if not (
                    op.code in families.SOFTMAXES
                    and (array.max(op.attr("axis")) < np.inf).all()
                    and np.isfinite(seen[op.output]).any()
                ):
                    return f"{op.code} {op.label!r} gets a value at the end of its type, for which runtimes differ"
    return None


def _has_infinity(tensor: Tensor) -> bool:
    return tensor.dtype.is_float and any(np.isinf(block).any() for block in tensor.blocks())
