"""Finds the one rule application that makes a pipeline's result wrong."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass

from ..backend import BackendHandler, Feed, Target, get_target
from ..ir import Module, Op, collector_paused
from ..passes import Pass, PassLike, Run, pipeline
from ..validation import Options, Outcome, compare_models, validate
from .cases import Case
from .reduction import reduce


@dataclass(frozen=True)
class Culprit:
    """The rule application that bisection blames."""

    pass_name: str
    rule: str
    op: Op | None  # None for a pass that is not made of rules
    before: Case  # the module just before the rule fired, with inputs that show the fault
    original: Case
    passes: Pass
    target: BackendHandler | None

    def __str__(self) -> str:
        if self.op is None:
            return f"the fault is in the pass {self.pass_name}"
        return f"the fault is in the pass {self.pass_name}: the rule {self.rule}, applied to {self.op.code} {self.op.label!r}"

    def reproducer(self, seconds: float = 60) -> Case:
        """A small case on which the pipeline still goes wrong."""

        def fails(case: Case) -> bool:
            return _is_wrong(case, _limited(case.module, self.passes, self.target)[0])

        if not fails(self.before):
            return reduce(self.original, fails, seconds=seconds)
        results = set(self.op.results if self.op else ())
        near = [op for op in self.before.module.graph.ops if results & set(op.results)]
        return reduce(self.before, fails, seconds=seconds, near=near)

    def save(self, folder: str | os.PathLike[str], subject: Sequence[str] = (), seconds: float = 60) -> None:
        self.reproducer(seconds).save(folder, subject, kind="wrong", message=str(self))


def _limited(
    module: Module, passes: Pass, target: BackendHandler | None, fuel: float = float("inf")
) -> tuple[Module, Run]:
    with collector_paused():
        run = Run(module, target)
        run.fuel = fuel
        return passes.apply(module, run), run


def _is_wrong(case: Case, result: Module) -> bool:
    return compare_models(case.module, result, Options(case.feeds, locates=False)).outcome is Outcome.MISMATCH


def bisect(
    module: Module, passes: str | PassLike, *, target: Target | None = None, inputs: Feed | None = None
) -> Culprit | None:
    """Run the pipeline with ever fewer rewrites allowed. None if its result is not wrong."""
    steps, handler = pipeline(passes), None if target is None else get_target(target)
    result, run = _limited(module, steps, handler)
    feed = validate(module, result, inputs=inputs).feed
    if feed is None:
        return None
    case, good, bad, before = Case(module, (feed,)), 0, run.applications, module
    while bad - good > 1:
        middle = (good + bad) // 2
        partial, partial_run = _limited(module, steps, handler, middle)
        if _is_wrong(case, partial):
            bad, run = middle, partial_run
        else:
            good, before = middle, partial
    if run.last is None:
        return None
    same_inputs = [value.name for value in before.graph.inputs] == [
        value.name for value in module.graph.inputs
    ]
    start = Case(before if same_inputs and before.metadata == module.metadata else module, (feed,))
    return Culprit(*run.last, start, case, steps, handler)
