"""Looks inside a run, to tell a fault of a rewrite from a property of the original."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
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
    Trait,
    Value,
    draws_random,
)

from ..export.naming import UniqueNames
from ..export.regions import region
from ..runtime.executors import execute
from ..runtime.interface import Executor, Feed

Seen = Mapping[Value, Any]
_ITERATIONS_PROBED = 8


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
    for name, array in feed.items() if FINITE in module.grants.assumptions else ():
        if isinstance(array, np.ndarray) and array.dtype.kind == "f" and not np.isfinite(array).all():
            return f"input {name!r} is not finite, against --assume {FINITE}"
    return None


def observed(module: Module, feed: Feed, executor: Executor) -> dict[Value, Any]:
    """Every tensor of the main graph, for one feed."""
    graph = module.graph
    seen = {value: tensor.array() for value, tensor in graph.defaults.items()}
    seen |= {value: feed[value.name] for value in graph.inputs if value.name in feed and _is_tensor(value)}
    made = (value for op in graph.ops for value in op.results if _is_tensor(value))
    return seen | inner_values(module, made, feed, executor)


def _is_tensor(value: Value) -> bool:
    return isinstance(value.type, TensorType)


def _array(value: Value, seen: Seen) -> Any:
    return value.tensor.array() if value.tensor else seen.get(value)


def executed(module: Module, ops: Iterable[Op], seen: Seen, executor: Executor) -> Iterator[tuple[Op, Seen]]:
    """Each op with the values of its graph. A body is run by itself, for each of its first iterations."""
    for op in ops:
        yield op, seen
        given: list[Any] = [value and _array(value, seen) for value in op.inputs]
        if op.code == "If":
            body, rounds, state = op.attrs["then_branch" if np.all(given[0]) else "else_branch"], 1, []
        elif op.code == "Loop" and given[0] is not None:
            body, rounds, state = op.attrs["body"], int(np.ravel(given[0])[0]), given[2:]
        elif op.code == "Scan" and op.kind.version >= 9 and not any(op.attr("scan_input_axes", ())):
            count = op.attr("num_scan_inputs")
            body, rounds, state = op.attrs["body"], len(given[-1]), given[:-count]
            backwards = op.attr("scan_input_directions") or [0] * count
            scanned = [
                each[:: -1 if back else 1] for each, back in zip(given[-count:], backwards, strict=True)
            ]
        else:
            continue
        formals = (*body.inputs, *(value for value in body.captures if value.tensor is None))
        if not all(map(_is_tensor, formals)):
            continue
        named = {f"input{i}": value for i, value in enumerate(formals)}
        for step in range(min(rounds, _ITERATIONS_PROBED)):
            header = [np.array(step), np.array(True)] * (op.code == "Loop")
            rows = [np.asarray(each[step]) for each in scanned] if op.code == "Scan" else []
            known = {**seen, **dict(zip(body.inputs, [*header, *state, *rows], strict=True))}
            made = {
                f"made{i}": v
                for i, v in enumerate(v for each in body.ops for v in each.results if _is_tensor(v))
            }
            if made:
                feed = {name: known[value] for name, value in named.items()}
                known |= zip(
                    made.values(), execute(region(module, body.ops, named, made), feed, executor), strict=True
                )
            yield from executed(module, body.ops, known, executor)
            state = [_array(value, known) for value in body.outputs[len(header) // 2 :][: len(state)]]


def _floats(values: Iterable[Value], seen: Seen) -> dict[Value, Any]:
    return {value: seen[value] for value in values if value in seen and value.dtype.is_float}


def broken_fact(op: Op, seen: Seen, assumed: Collection[str], half: bool) -> str | None:
    """How an op of the original breaks what was granted, if it does."""
    operands, results = _floats(op.operands, seen), _floats(op.results, seen)
    infinite = next((value for value, array in results.items() if np.isinf(array).any()), None)
    if FINITE in assumed:
        if with_nan := next((v for v, array in (operands | results).items() if np.isnan(array).any()), None):
            return f"{with_nan.name!r} has a NaN, against --assume {FINITE}"
        constants = [v.tensor for v in op.reads if v.tensor] + [
            t for t in op.attrs.values() if isinstance(t, Tensor)
        ]
        flows_in = any(np.isinf(array).any() for array in _floats(op.reads, seen).values())
        if infinite and not (flows_in or op.attrs.graphs or any(map(_has_infinity, constants))):
            return f"{infinite.name!r} is infinite, against --assume {FINITE}"
    if NO_SIGNED_ZEROS in assumed and infinite and op.code in ("Div", "Reciprocal", "Pow"):
        if np.any(_array(op.input if op.code == "Pow" else op.operands[-1], seen) == 0):
            return f"{infinite.name!r} divides by zero, against --assume {NO_SIGNED_ZEROS}"
    if half and op.has(Trait.SOFTMAX) and op.input in seen and seen[op.input].size:
        if (seen[op.input].max(op.attr("axis")) < FLOAT16.bounds[0]).any():
            return f"a row of {op.input.name!r} is wholly masked, which float16 cannot keep"
    return None


def undefined_result(op: Op, seen: Seen) -> str | None:
    """Why the standard leaves an op's result open, for the values that it got."""
    about = f"{op.code} {op.label!r}"
    if op.has(Trait.REDUCES) and not op.has(Trait.SELECTS) and op.input in seen and op.input.dtype.is_integer:
        if np.abs(seen[op.input].astype(np.float64)).sum() > min(op.input.dtype.bounds[1], 2**53):
            return f"{about} may overflow, and runtimes then wrap, saturate or round"
    for value, given in _floats(op.operands, seen).items():
        array = given.astype(np.float64)
        if op.code == "Cast" and op.output.dtype.is_integer:
            low, high = op.output.dtype.bounds
            if not ((array > low - 1) & (array < high + 1)).all():
                return f"{about} gets a value outside {op.output.dtype}, so its result is undefined"
        elif (op.has(Trait.OPEN_ON_NAN) or op.has(Trait.OPEN_ON_INFINITY)) and np.isnan(array).any():
            return f"{about} gets a NaN, for which runtimes differ"
        elif op.has(Trait.OPEN_ON_INFINITY) and array.size:
            # Of a softmax only the largest in a row counts, since masks are common and well defined.
            sizes = np.abs(array.max(op.attr("axis")) if op.has(Trait.SOFTMAX) else array)
            if sizes.max() > value.dtype.bounds[1] / 16:
                return f"{about} gets a value at the end of its type, for which runtimes differ"
    return None


def _has_infinity(tensor: Tensor) -> bool:
    return tensor.dtype.is_float and any(np.isinf(block).any() for block in tensor.blocks())
