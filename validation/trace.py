"""Looks inside a run, to tell a fault of a rewrite from a property of the original."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from onnxlower.backend import ExecutionError, Executor, Feed, execute
from onnxlower.ir import (
    DOUBLE,
    FINITE,
    FLOAT,
    FLOAT16,
    HALF,
    NO_SIGNED_ZEROS,
    SINGLE,
    Declined,
    Graph,
    Module,
    Op,
    Segment,
    Tensor,
    Trait,
    Value,
    draws_random,
    element_dtype,
    is_quantizer,
    is_tensor,
    live,
    run_in_order,
    undefined_elements,
    with_outputs,
)

Seen = Mapping[Value, Any]
ITERATIONS_PROBED = 8  # of a body; each is a run of its own, and what breaks a grant mostly does so early
_SQUARING = ("ReduceL2", "ReduceSumSquare")


def inner_values(module: Module, values: Iterable[Value], feed: Feed, executor: Executor) -> dict[Value, Any]:
    """What these values of the main graph are, for one feed."""
    wanted = tuple(dict.fromkeys(values))
    return (
        dict(zip(wanted, execute(with_outputs(module, wanted), feed, executor), strict=True))
        if wanted
        else {}
    )


def unrepeatable_values(graph: Graph) -> set[Value]:
    """The values that depend on a random draw without a seed."""
    return drawn_values(graph, lambda op: "seed" not in op.attrs)


def drawn_values(graph: Graph, counts: Callable[[Op], bool]) -> set[Value]:
    """Those that depend on a random op which `counts`."""
    found: set[Value] = set()
    for op in graph.ops:
        draws = any(draws_random(each) and not each.attrs.graphs and counts(each) for each in op.walk())
        if draws or not found.isdisjoint(op.reads):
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
    if FINITE not in module.grants.assumptions:
        return None
    for name, array in feed.items():
        if isinstance(array, np.ndarray) and array.dtype.kind == "f" and not np.isfinite(array).all():
            return f"input {name!r} is not finite, against --assume {FINITE}"
    return None


def observed(module: Module, feed: Feed, executor: Executor, ops: Iterable[Op]) -> dict[Value, Any]:
    """The inputs, and each tensor that these ops of the main graph make, for one feed."""
    graph = module.graph
    seen = {value: tensor.array() for value, tensor in graph.defaults.items()}
    seen |= {value: feed[value.name] for value in graph.inputs if value.name in feed and is_tensor(value)}
    made = (value for op in ops for value in op.results if is_tensor(value))
    return seen | inner_values(module, made, feed, executor)


def _array(value: Value, seen: Seen) -> Any:
    return value.tensor.array() if value.tensor else seen.get(value)


def executed(module: Module, ops: Iterable[Op], seen: Seen, executor: Executor) -> Iterator[tuple[Op, Seen]]:
    """Each op with the values of its graph. A body is run by itself, for each of its first iterations."""
    for op in ops:
        yield op, seen
        if (iterations := iterations_of(op, [value and _array(value, seen) for value in op.inputs])) is None:
            continue
        body, state, others = iterations
        formals = (*body.inputs, *(value for value in body.captures if value.tensor is None))
        if not all(map(is_tensor, formals)):
            continue
        segment = Segment.cut(
            module, body.ops, formals, (v for each in body.ops for v in each.results if is_tensor(v))
        )
        for header, rows in islice(others, ITERATIONS_PROBED):
            known = {**seen, **dict(zip(body.inputs, [*header, *state, *rows], strict=True))}
            if segment.makes:
                run_in_order([(segment, partial(execute, segment.module, executor=executor))], known)
            yield from executed(module, body.ops, known, executor)
            state = [_array(value, known) for value in body.outputs[len(header) // 2 :][: len(state)]]


class _Iterations(NamedTuple):
    body: Graph
    state: list[Any]  # at the start
    # for each iteration, the inputs before the state and after it
    others: Iterable[tuple[list[Any], list[Any]]]


def iterations_of(op: Op, given: list[Any]) -> _Iterations | None:
    if op.code == "If":
        return _Iterations(op.attrs["then_branch" if np.all(given[0]) else "else_branch"], [], [([], [])])
    if op.code == "Loop" and given[0] is not None:
        steps = range(int(np.ravel(given[0])[0]))
        return _Iterations(
            op.attrs["body"], given[2:], (([np.array(step), np.array(True)], []) for step in steps)
        )
    if op.code != "Scan" or op.kind.version < 9 or any(op.attr("scan_input_axes", ())):
        return None
    count = op.attr("num_scan_inputs")
    backwards = op.attr("scan_input_directions") or [0] * count
    scanned = [each[:: -1 if back else 1] for each, back in zip(given[-count:], backwards, strict=True)]
    rows: Iterable[tuple[list[Any], list[Any]]] = (
        ([], list(map(np.asarray, row))) for row in zip(*scanned, strict=False)
    )
    return _Iterations(op.attrs["body"], given[:-count], rows)


def _floats(values: Iterable[Value], seen: Seen) -> dict[Value, Any]:
    return {value: seen[value] for value in values if value in seen and value.dtype.is_float}


def broken_fact(op: Op, seen: Seen, assumed: Collection[str], precision: Collection[str]) -> str | None:
    """How an op of the original breaks what was granted, if it does."""
    infinite = next((v for v, array in _floats(op.results, seen).items() if np.isinf(array).any()), None)
    if FINITE in assumed and (reason := _not_finite(op, seen, infinite)):
        return f"{reason}, against --assume {FINITE}"
    if NO_SIGNED_ZEROS in assumed and infinite and op.code in ("Div", "Reciprocal", "Pow"):
        if np.any(_array(op.input if op.code == "Pow" else op.operands[-1], seen) == 0):
            return f"{infinite.name!r} divides by zero, against --assume {NO_SIGNED_ZEROS}"
    if SINGLE in precision:
        for value, array in _floats(op.operands, seen).items():
            if value.dtype is DOUBLE and (np.isfinite(array) & (np.abs(array) > FLOAT.bounds[1])).any():
                return f"{value.name!r} has a number that float32 cannot hold"
    if HALF in precision and op.has(Trait.SOFTMAX) and op.input in seen and seen[op.input].size:
        if (seen[op.input].max(op.attr("axis")) < FLOAT16.bounds[0]).any():
            return f"a row of {op.input.name!r} is wholly masked, which float16 cannot keep"
    return None


def _not_finite(op: Op, seen: Seen, infinite: Value | None) -> str | None:
    for value, array in _floats((*op.operands, *op.results), seen).items():
        if np.isnan(array).any():
            return f"{value.name!r} has a NaN"
    constants = [
        each for each in (*(v.tensor for v in op.reads), *op.attrs.values()) if isinstance(each, Tensor)
    ]
    flows_in = any(np.isinf(array).any() for array in _floats(op.reads, seen).values())
    if infinite and not (flows_in or op.attrs.graphs or any(map(_has_infinity, constants))):
        return f"{infinite.name!r} is infinite"
    return None


def undefined_integers(op: Op, seen: Seen) -> str | None:
    """Why the standard leaves an op's integer result open, for the values that it got."""
    arrays: list[Any] = [value and _array(value, seen) for value in op.inputs]
    if not arrays or arrays[0] is None or not is_tensor(op.input):
        return None
    if (
        op.input.dtype.is_float
        and (op.code in ("Hardmax", "ArgMax", "ArgMin") or is_quantizer(op))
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


def _joins_misfits(op: Op, seen: Seen) -> str | None:
    """onnxruntime does not check an empty operand's sizes, and leaves its part of the result unwritten."""
    arrays = [_array(value, seen) for value in op.operands] if op.code == "Concat" else []
    others = {tuple(np.delete(each.shape, op.attr("axis"))) for each in arrays if np.ndim(each)}
    return f"Concat {op.label!r} joins shapes that do not fit" if len(others) > 1 else None


def _has_infinity(tensor: Tensor) -> bool:
    return tensor.dtype.is_float and any(np.isinf(block).any() for block in tensor.blocks())


class BrokenGrant(ExecutionError):
    """A feed is outside what the user granted. A drawn one proves nothing then, but their own refutes the grant."""


def require_fit(module: Module, feed: Feed, failing: Iterable[Value], executor: Executor) -> None:
    """Raise ExecutionError if, on the way to these values, the feed breaks a grant or makes integers undefined."""
    grants, reason = module.grants, None
    with suppress(ExecutionError, Declined), np.errstate(all="ignore"):
        ops = live(module.graph.ops, failing)
        runs = executed(module, ops, observed(module, feed, executor, ops), executor)
        reasons = (
            broken_fact(op, seen, grants.assumptions, grants.precision)
            or undefined_integers(op, seen)
            or _joins_misfits(op, seen)
            for op, seen in runs
        )
        reason = next(filter(None, reasons), None)
    if reason:
        raise (BrokenGrant if "--assume" in reason else ExecutionError)(f"in the original, {reason}")


def leaves_half(original: Module, feed: Feed, executor: Executor, counting: Collection[Op] = ()) -> bool:
    """Whether the original has a float that float16 cannot hold, other than between the `counting` ops."""
    counts = {value for op in counting for value in op.results}
    counts -= {value for op in original.graph.ops if op not in counting for value in op.reads}
    made = [
        v
        for op in original.graph.ops
        for v in op.results
        if v not in counts and element_dtype(v.type) is FLOAT
    ]
    seen = inner_values(original, made, feed, executor).values() if made else ()
    floats = (each for each in (*feed.values(), *seen) if getattr(each, "dtype", None) == np.float32)
    return any((np.isfinite(each) & (np.abs(each) > FLOAT16.bounds[1])).any() for each in floats)
