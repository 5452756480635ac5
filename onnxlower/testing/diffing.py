"""Compares two models, and finds the first value at which they part."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..backend import (
    STYLES,
    Difference,
    ExecutionError,
    Executor,
    Feed,
    Outcome,
    Tolerance,
    Validation,
    adapt,
    compare,
    exported_names,
    get_executor,
    inner_values,
    io_recipe,
    tolerance_for,
    validate,
)
from ..ir import Module, Op, Value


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
    where = f" at {list(found.index)}" * bool(found.absolute and not found.fault)
    return (
        f"  largest error {found.absolute:.3g}, {found.relative:.3g} of the peak{where}"
        + f"; {found.fault}" * bool(found.fault)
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
) -> Diff:
    """Run both models on the same inputs, edge values among them. `baseline` runs the first."""
    allowed = (
        tolerance_for(first, second)
        if tolerance is None
        else Tolerance(tolerance, signed_zeros=not tolerance)
    )
    found = validate(
        first,
        second,
        inputs=inputs,
        seed=seed,
        baseline=baseline,
        executor=executor,
        tolerance=allowed,
        styles=STYLES,
    )
    if found.outcome is not Outcome.MISMATCH or found.feed is None:
        return Diff(found)
    return located(first, second, found, allowed, [baseline, executor])


def located(
    first: Module,
    second: Module,
    found: Validation,
    tolerance: Tolerance,
    executors: Sequence[str | Executor | None] = (None, None),
) -> Diff:
    assert found.feed is not None
    exact, likely = _pairs(first, second)
    recipe = io_recipe(second) if io_recipe(first) is None else None
    try:
        mine = _probe(first, [*exact, *likely], found.feed, executors[0])
        others = [*exact.values(), *(value for values in likely.values() for value in values)]
        theirs = _probe(
            second, others, adapt(recipe["inputs"], found.feed) if recipe else found.feed, executors[1]
        )
    except ExecutionError:
        return Diff(found)
    names, graph = exported_names(first.graph), first.graph
    failing = {each.name for each in found.outputs if each.fault}
    suspects = {value for port, value in zip(graph.ports, graph.outputs, strict=True) if port.name in failing}
    result = Diff(found)
    # Going backwards, a value that agrees clears all that lies behind it, whatever its name pairs with.
    for op in reversed(graph.ops):
        for value in (value for value in op.results if value in suspects):
            partners = [exact[value]] if value in exact else likely.get(value, [])
            verdicts = [
                (_compare(names[value], mine[value], theirs[p], tolerance, value in exact), p)
                for p in partners
            ]
            verdicts = [(each, partner) for each, partner in verdicts if each is not None]
            if all(each and each.fault for each, _ in verdicts):
                suspects.update(op.reads)
                if verdicts:
                    result = Diff(found, verdicts[-1][0], op, second.graph.producer(verdicts[-1][1]))
    return result


def _probe(
    module: Module, values: list[Value], feed: Feed, executor: str | Executor | None
) -> dict[Value, Any]:
    try:
        return inner_values(module, values, feed, get_executor(executor or "onnxruntime"))
    except ExecutionError:
        if executor:
            raise
        return inner_values(module, values, feed, get_executor("reference"))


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


def _compare(name: str, want: Any, got: Any, tolerance: Tolerance, same_name: bool) -> Difference | None:
    """Through changes of rank and dtype. None if the two cannot be the same value."""
    if not (isinstance(want, np.ndarray) and isinstance(got, np.ndarray)) or object in (
        want.dtype,
        got.dtype,
    ):
        return compare(name, want, got, tolerance) if same_name else None
    if want.size != got.size:
        return compare(name, want, got, tolerance) if same_name else None
    if want.dtype != got.dtype:
        want, got = want.astype(np.float64), got.astype(np.float64)
    found = compare(name, want, got.reshape(want.shape), tolerance)
    if (
        found.fault
        and not same_name
        and not compare(name, np.sort(want, None), np.sort(got, None), tolerance).fault
    ):
        return replace(found, fault="")  # the same elements in another layout
    return found
