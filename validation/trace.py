"""Looks inside a run, to tell a fault of a rewrite from a property of the original."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxlower.backend import Executor, Feed, UniqueNames, execute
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
    region,
    undefined_elements,
)

Seen = Mapping[Value, Any]
_ITERATIONS_PROBED = 8
_SQUARING = ("ReduceL2", "ReduceSumSquare")


def inner_values(module: Module, values: Iterable[Value], feed: Feed, executor: Executor) -> dict[Value, Any]:
    """What these values of the main graph are, for one feed."""
    wanted = tuple(dict.fromkeys(values))
    return (
        dict(zip(wanted, execute(with_outputs(module, wanted), feed, executor), strict=True))
        if wanted
        else {}
    )


def with_outputs(module: Module, values: Sequence[Value]) -> Module:
    graph = module.graph
    names = UniqueNames(value.name for value in graph.inputs)
    ports = tuple(Port(names.claim(f"probe{i}")) for i in range(len(values)))
    return module.with_graph(replace(graph, outputs=tuple(values), ports=ports))


def unrepeatable_values(graph: Graph) -> set[Value]:
    """The values that depend on a random draw without a seed."""
    found: set[Value] = set()
    for op in graph.ops:
        unseeded = any(
            draws_random(each) and not each.attrs.graphs and "seed" not in each.attrs for each in op.walk()
        )
        if unseeded or not found.isdisjoint(op.reads):
            found.update(op.results)
    return found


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


def undefined_integers(op: Op, seen: Seen) -> str | None:
    """Why the standard leaves an op's integer result open, for the values that it got."""
    arrays: list[Any] = [value and _array(value, seen) for value in op.inputs]
    if not arrays or arrays[0] is None or not _is_tensor(op.input):
        return None
    if (
        op.input.dtype.is_float
        and (op.code == "Hardmax" or op.has(Trait.QUANTIZES))
        and np.isnan(arrays[0]).any()
    ):
        return f"{op.code} {op.label!r} gets a NaN, for which the standard names no result"
    if not op.input.dtype.is_integer:
        return None
    if op.has(Trait.REDUCES) and not op.has(Trait.SELECTS):
        sizes = np.abs(arrays[0].astype(np.float64))
        most = (
            np.maximum(sizes, 1).prod()
            if op.code == "ReduceProd"
            else (sizes**2).sum()
            if op.code in _SQUARING
            else sizes.sum()
        )
        if most > min(op.input.dtype.bounds[1], 2**53):
            return f"{op.code} {op.label!r} may overflow, and runtimes then wrap, saturate or round"
    elif (
        op.definition.undefined
        and all(each is not None for each in arrays)
        and undefined_elements(op, arrays).any()
    ):
        return f"{op.code} {op.label!r} gets integers for which its result is undefined"
    return None


def _has_infinity(tensor: Tensor) -> bool:
    return tensor.dtype.is_float and any(np.isinf(block).any() for block in tensor.blocks())
