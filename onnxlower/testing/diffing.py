"""Compares two models, and finds the first value at which they part."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxlower.validation import slack_of

from ..backend import ExecutionError, Executor, Feed, adapt, exported_names, get_executor, io_recipe
from ..ir import HALF, Module, Op, Value, giving_up
from ..validation import (
    Difference,
    ErrorBound,
    Outcome,
    Tolerance,
    Validation,
    as_granted,
    inner_values,
    validate,
    with_outputs,
)


@dataclass(frozen=True)
class Diff:
    """What `diff` found: true if the models agree, else `op` made the first value that differs."""

    validation: Validation
    first: Difference | None = None
    op: Op | None = None
    other_op: Op | None = None  # what makes the same value in the second model

    def __bool__(self) -> bool:
        return bool(self.validation)

    def __str__(self) -> str:
        lines = []
        if self.first and self.op:
            other = (
                f" ({self.other_op.code} in the second model)"
                if self.other_op and self.other_op.code != self.op.code
                else ""
            )
            lines += [
                f"first difference: {self.first.name!r}, made by {self.op.code} {self.op.label!r}{other}",
                _errors(self.first),
            ]
        for each in self.validation.outputs:
            lines += [f"output {each.name!r} {'differs' if each.fault else 'agrees'}", _errors(each)]
        lines += [f"set aside {each}" for each in self.validation.set_aside]
        return "\n".join([*lines, str(self.validation)])


def _errors(found: Difference) -> str:
    where = f" at {list(found.index)}" if found.absolute and not found.fault else ""
    return f"  largest error {found.absolute:.3g}, {found.relative:.3g} of the peak{where}" + (
        f"; {found.fault}" if found.fault else ""
    )


def diff(
    first: Module,
    second: Module,
    *,
    inputs: Feed | Sequence[Feed] | None = None,
    seed: int = 0,
    baseline: str | Executor | None = None,
    executor: str | Executor | None = None,
    tolerance: float | None = None,
    fp16: bool = False,
    timeout: float | None = None,
) -> Diff:
    """Run both models on the same inputs. `baseline` runs the first. `fp16` lets the second compute in float16."""
    allowed = None if tolerance is None else Tolerance(tolerance, signed_zeros=not tolerance)
    if fp16:
        first = giving_up(first, [HALF])
    found = validate(
        first,
        second,
        inputs=inputs,
        seed=seed,
        baseline=baseline,
        executor=executor,
        tolerance=allowed,
        timeout=timeout,
    )
    if found.outcome is not Outcome.MISMATCH or found.feed is None:
        return Diff(found)
    return located(first, second, found, allowed, [baseline, executor])


def located(
    first: Module,
    second: Module,
    found: Validation,
    tolerance: Tolerance | None = None,
    executors: Sequence[str | Executor | None] = (None, None),
) -> Diff:
    assert found.feed is not None
    exact, likely = _pairs(first, second)
    partners = likely | {value: [partner] for value, partner in exact.items()}
    try:
        verdicts = _verdicts(
            as_granted(first, second, executors[1]), second, partners, exact, found.feed, tolerance, executors
        )
    except ExecutionError:
        return Diff(found)
    graph, failing = first.graph, {each.name for each in found.outputs if each.fault}
    suspects = {value for port, value in zip(graph.ports, graph.outputs, strict=True) if port.name in failing}
    result = Diff(found)
    # Going backwards, a value that agrees clears all that lies behind it, whatever its name pairs with.
    for op in reversed(graph.ops):
        for value in (value for value in op.results if value in suspects):
            if all(each.fault for each, _ in verdicts[value]):
                suspects.update(op.reads)
                for difference, partner in verdicts[value]:
                    result = Diff(found, difference, op, second.graph.producer(partner))
    return result


def _verdicts(
    first: Module,
    second: Module,
    partners: dict[Value, list[Value]],
    same_name: Container[Value],
    feed: Feed,
    tolerance: Tolerance | None,
    executors: Sequence[str | Executor | None],
) -> dict[Value, list[tuple[Difference, Value]]]:
    """Each value of the first model against each value of the second that may stand for it."""
    recipe = io_recipe(second) if io_recipe(first) is None else None
    baseline, mine = _probe(first, list(partners), feed, executors[0])
    others = [value for values in partners.values() for value in values]
    _, theirs = _probe(second, others, adapt(recipe["inputs"], feed) if recipe else feed, executors[1])
    rows = [
        (value, partner, aligned)
        for value, candidates in partners.items()
        for partner in candidates
        for aligned in _alignments(mine[value], theirs[partner], value in same_name)
    ]
    verdicts: dict[Value, list[tuple[Difference, Value]]] = defaultdict(list)
    if rows:
        values, names = [value for value, _, _ in rows], exported_names(first.graph)
        with ExitStack() as stack:
            bound = ErrorBound(
                with_outputs(first, values), baseline, stack, tolerance, slack=slack_of(executors[1])
            )
            found = bound.differences(
                feed, [names[v] for v in values], [mine[v] for v in values], [row[2] for row in rows]
            )
        for difference, (value, partner, _) in zip(found, rows, strict=True):
            verdicts[value].append((difference, partner))
    return verdicts


def _probe(
    module: Module, values: list[Value], feed: Feed, executor: str | Executor | None
) -> tuple[Executor, dict[Value, Any]]:
    try:
        return (chosen := get_executor(executor or "onnxruntime")), inner_values(module, values, feed, chosen)
    except ExecutionError:
        if executor:
            raise
        return _probe(module, values, feed, "reference")


def _pairs(first: Module, second: Module) -> tuple[dict[Value, Value], dict[Value, list[Value]]]:
    """Values with the same name, and for the rest the values that their nodes were lowered to."""
    mine, theirs = exported_names(first.graph), exported_names(second.graph)
    by_name = {theirs[value]: value for op in second.graph.ops for value in op.results if value.type}
    by_name |= {
        port.name: value for port, value in zip(second.graph.ports, second.graph.outputs, strict=True)
    }
    by_source: dict[str, list[Value]] = {}
    for op in second.graph.ops:  # in a file, a new node's name starts with that of its source
        for value in (value for value in op.results if value.type):
            by_source.setdefault(op.origin.node if op.origin else value.name.rpartition("/")[0], []).append(
                value
            )
    exact, likely = {}, {}
    for op in first.graph.ops:
        for value in (value for value in op.results if value.type):
            if mine[value] in by_name:
                exact[value] = by_name[mine[value]]
            elif op.label in by_source:
                likely[value] = by_source[op.label][-4:]
    return exact, likely


def _alignments(want: Any, got: Any, same_name: bool) -> list[Any]:
    """What was got, through changes of rank, dtype and layout. Nothing if the two cannot be the same value."""
    arrays = all(isinstance(each, np.ndarray) and each.dtype != object for each in (want, got))
    if not arrays or want.size != got.size:
        return [got] if same_name else []
    in_place = same_name and got.shape == want.shape  # a name also survives in another layout
    with np.errstate(all="ignore"):
        got = got.astype(want.dtype).reshape(want.shape)
    if in_place:
        return [got]
    reordered = np.empty_like(got)
    reordered.flat[np.argsort(want, None)] = np.sort(got, None)
    return [reordered, got]
