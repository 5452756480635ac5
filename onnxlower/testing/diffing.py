"""Compares two models, and finds the first value at which they part."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..backend import Executor, Feed
from ..ir import HALF, Module, Op, giving_up
from ..validation import (
    Difference,
    Options,
    Tolerance,
    Validation,
    as_feeds,
    compare_models,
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
    options = Options(as_feeds(inputs), seed, baseline=baseline, executor=executor, timeout=timeout)
    return diff_with(first, second, options, tolerance, fp16)


def diff_with(first: Module, second: Module, options: Options, tolerance: float | None, fp16: bool) -> Diff:
    allowed = None if tolerance is None else Tolerance(tolerance, signed_zeros=not tolerance)
    options = replace(options, tolerance=allowed, real_feeds=True)
    found = compare_models(giving_up(first, [HALF]) if fp16 else first, second, options)
    if (place := found.place) is None:
        return Diff(found)
    return Diff(found, place.difference, op_named(first, place.node), op_named(second, place.other_node))


def op_named(module: Module, label: str) -> Op | None:
    return next((op for op in module.graph.walk() if op.label == label), None)
