"""Decides whether a rewritten module computes what the original does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

from onnxlower.ir import (
    BFLOAT16,
    FLOAT16,
    NO_SIGNED_ZEROS,
    Declined,
    Module,
    Trait,
    element_dtype,
    having,
    live,
)

from ..export.adapters import adapt, io_recipe
from ..runtime.executors import EXECUTORS, execute, get_executor, opened
from ..runtime.interface import ExecutionError, Executor, Feed, Runner
from ..runtime.own_ops import has_own_ops
from . import perturbing, probes
from .compare import Difference, Tolerance, compare, worst
from .feeds import conformed, draw_feeds

COARSE = Tolerance(3e-2, coarse=True)


class Outcome(StrEnum):
    """What validation found."""

    MATCH = "match"
    MISMATCH = "mismatch"
    COULD_NOT_RUN = "could not be run"


@dataclass(frozen=True, slots=True)
class Validation:
    """The verdict of `validate`. It is true only for a match."""

    outcome: Outcome
    outputs: tuple[Difference, ...] = ()  # the largest error of each output, over all feeds
    cause: str = ""
    set_aside: tuple[str, ...] = ()  # feeds that prove nothing, and why
    feeds: int = 0
    executor: str = ""
    feed: Feed | None = None  # the one that shows a mismatch

    def __bool__(self) -> bool:
        return self.outcome is Outcome.MATCH

    def __str__(self) -> str:
        if not self:
            return f"{self.outcome}: {self.cause}"
        error = max((each.relative for each in self.outputs), default=0.0)
        feeds = f"{self.feeds} feed{'s' * (self.feeds != 1)}"
        return f"match on {feeds} in {self.executor}, largest error {error:.2g} of the peak"


def _halves(module: Module) -> int:
    results = (value for op in module.graph.walk() for value in op.results)
    return sum(element_dtype(value.type) in (FLOAT16, BFLOAT16) for value in results)


def tolerance_for(original: Module, result: Module) -> Tolerance:
    """1e-3, or 3e-2 of the peak where a model is quantized or computes in half precision."""
    quantized = any("Quantize" in code for code in original.op_counts())
    return COARSE if quantized or _halves(original) or _halves(result) else Tolerance()


def validate(
    original: Module,
    result: Module,
    *,
    inputs: Feed | Sequence[Feed] | None = None,
    seed: int = 0,
    executor: str | Executor | None = None,
    baseline: str | Executor | None = None,
    tolerance: Tolerance | None = None,
    styles: Sequence[str] = ("plain", "wide", "edges"),
    original_file: Path | None = None,
) -> Validation:
    """Run both on `inputs`, or on drawn ones.

    `baseline` runs the original and `executor` the result. By default both are onnxruntime with
    its optimiser off, or `onnx.reference` where that cannot load the model.
    """
    # Whichever of the two carries the grants, the feeds respect them.
    ranges = {n: r for n, r in result.grants.ranges.items() if n in {v.name for v in original.graph.inputs}}
    original = original.granting(ranges, result.grants.assumptions)
    given = [inputs] if inputs is not None and not isinstance(inputs, Sequence) else inputs
    feeds = [[conformed(original, feed)] for feed in given or ()]
    if executor is not None and getattr(get_executor(executor), "half_precision", False):
        tolerance = tolerance or COARSE
    with ExitStack() as stack:
        trial = _Trial(original, result, stack, tolerance or tolerance_for(original, result))
        try:
            if fault := trial.open(original_file, baseline, executor):
                return Validation(Outcome.MISMATCH, cause=fault)
            drawn = (draw_feeds(original, style, seed) for style in styles)
            return trial.judge(map(iter, feeds) if feeds else drawn)
        except ExecutionError as error:
            return Validation(Outcome.COULD_NOT_RUN, cause=str(error))


class _Trial:
    def __init__(self, original: Module, result: Module, stack: ExitStack, tolerance: Tolerance) -> None:
        self.original, self.result, self.stack, self.tolerance = original, result, stack, tolerance
        self.names = [port.name for port in original.graph.ports]
        self.recipe = io_recipe(result) if io_recipe(original) != io_recipe(result) else None
        self.narrowed = _halves(result) > _halves(original)
        if NO_SIGNED_ZEROS in original.grants.assumptions:
            self.tolerance = replace(tolerance, signed_zeros=False)

    def _open(
        self, model: Path | Module, chosen: str | Executor | None, lenient: bool
    ) -> tuple[Executor, Runner]:
        def load(executor: Executor) -> tuple[Executor, Runner]:
            return executor, executor.open(model) if isinstance(model, Path) else opened(
                model, executor, self.stack
            )

        try:
            return load(get_executor(chosen or "onnxruntime"))
        except ExecutionError as error:
            if chosen or not (lenient or error.unsupported):
                raise
            try:
                return load(EXECUTORS["reference"])
            except ExecutionError:
                raise error from None

    def open(
        self, file: Path | None, baseline: str | Executor | None, executor: str | Executor | None
    ) -> str:
        """Load both models. Returns the fault, if the result alone is at fault."""
        if self.recipe is None and (fault := _interface_fault(self.original, self.result)):
            return fault
        try:
            model = file if file and not has_own_ops(self.original) else self.original
            self.baseline, self.run_original = self._open(model, baseline, lenient=True)
        except ExecutionError as error:
            raise ExecutionError(f"the original does not load: {error}") from None
        models = [self.result]
        if self.narrowed and executor is None and self.result.opset >= 11:
            models.append(perturbing.rounding_each_op(self.result))
        lenient = baseline is None and self.baseline.name == "reference"
        try:
            loaded = [self._open(m, executor, lenient) for m in models]
        except ExecutionError as error:
            if error.unsupported or lenient:
                raise ExecutionError(f"the result does not load: {error}") from None
            return f"the result does not load: {error}"
        self.executors = " and ".join(dict.fromkeys([self.baseline.name, loaded[0][0].name]))
        self.result_runners = [runner for _, runner in loaded]
        return ""

    def judge(self, groups: Iterator[Iterator[Feed]]) -> Validation:
        matched: list[list[Difference]] = []
        aside: list[str] = []
        for number, group in enumerate(groups, 1):
            try:
                feed, expected = self._first_that_runs(group)
                if reason := probes.outside_ranges(self.original, feed):
                    raise ExecutionError(reason)
                found = self._differences(feed, expected)
                if faults := [each for each in found if each.fault]:
                    if reason := self._excuse(feed, expected, faults):
                        raise ExecutionError(reason)
                    cause = f"{faults[0].name!r}: {faults[0].fault}"
                    return Validation(
                        Outcome.MISMATCH, tuple(found), cause, tuple(aside), number, self.executors, feed
                    )
                matched.append(found)
            except ExecutionError as error:
                aside.append(f"feed {number}: {error}")
        if not matched:
            return Validation(Outcome.COULD_NOT_RUN, cause=aside[0], set_aside=tuple(aside))
        outputs = tuple(worst(list(column)) for column in zip(*matched, strict=True))
        return Validation(Outcome.MATCH, outputs, "", tuple(aside), len(matched), self.executors)

    def _first_that_runs(self, feeds: Iterator[Feed]) -> tuple[Feed, list[Any]]:
        errors = []
        for feed in feeds:
            try:
                return feed, self.run_original(feed)
            except ExecutionError as error:
                errors.append(error)
        raise ExecutionError(f"the original does not run: {errors[0]} (try --inputs, --shape or --range)")

    def _differences(self, feed: Feed, expected: list[Any]) -> list[Difference]:
        found = []
        for runner in self.result_runners:
            try:
                results = runner(adapt(self.recipe["inputs"], feed) if self.recipe else feed)
            except ExecutionError as error:
                if error.unsupported:
                    raise ExecutionError(f"the result cannot be run: {error}") from None
                return [
                    Difference(self.names[0], float("inf"), float("inf"), (), f"the result fails: {error}")
                ]
            named = dict(zip((port.name for port in self.result.graph.ports), results, strict=True))
            named = adapt(self.recipe["outputs"], named) if self.recipe else named
            found.append(self._compare(expected, [named[name] for name in self.names]))
        return [worst(list(column)) for column in zip(*found, strict=True)]

    def _compare(self, expected: list[Any], actual: list[Any]) -> list[Difference]:
        return [compare(*row, self.tolerance) for row in zip(self.names, expected, actual, strict=True)]

    def _excuse(self, feed: Feed, expected: list[Any], faults: list[Difference]) -> str | None:
        """Why the original, not the rewrite, accounts for every differing output."""
        graph = self.original.graph
        random = probes.random_values(graph)
        by_name = dict(zip(self.names, graph.outputs, strict=True))
        if not (left := [each for each in faults if by_name[each.name] not in random]):
            return f"the original is random, so {faults[0].name!r} cannot be compared"
        # Float16 is the user's choice, so its rounding excuses only a flipped decision.
        half = self.narrowed and not having(Trait.DECIDES).isdisjoint(self.original.op_counts())
        nudged = (self.run_original(perturbing.nudged(feed, seed, half)) for seed in range(self._tries(8)))
        swings = f"the original itself swings as much in {faults[0].name!r} when"
        try:
            if not (left := self._beyond(expected, left, nudged)):
                return f"{swings} its inputs move by one ulp"
            seen, assumed = (
                probes.observed(self.original, feed, self.baseline),
                self.original.grants.assumptions,
            )
            behind = live(graph.ops, [by_name[each.name] for each in left])
            for op, values in probes.executed(self.original, behind, seen, self.baseline):
                if reason := probes.broken_fact(
                    op, values, assumed, self.narrowed
                ) or probes.undefined_result(op, values):
                    return f"in the original, {reason}"
            variants = (perturbing.jittered(self.original, seen, seed) for seed in range(self._tries(12)))
            if not self._beyond(expected, left, (execute(each, feed, self.baseline) for each in variants)):
                return f"{swings} its ops round differently"
        except (ExecutionError, Declined):
            pass
        return None

    def _tries(self, wanted: int) -> int:
        """None if no error is allowed, and few for a large model."""
        if not self.tolerance.relative:
            return 0
        return wanted if len(self.original.graph.ops) < 100 else wanted // 4 + 1

    def _beyond(
        self, expected: list[Any], faults: list[Difference], runs: Iterator[list[Any]]
    ) -> list[Difference]:
        """The faults that are far larger than the differences between runs of the original."""
        for results in runs:
            swing = {each.name: each.absolute for each in self._compare(expected, results) if each.fault}
            if not (faults := [each for each in faults if 4 * swing.get(each.name, -1) < each.absolute]):
                break
        return faults


def _interface_fault(original: Module, result: Module) -> str:
    for what, before, after in (
        ("inputs", original.graph.inputs, result.graph.inputs),
        ("outputs", original.graph.ports, result.graph.ports),
    ):
        old, new = ([each.name for each in side] for side in (before, after))
        if set(old) != set(new):
            return f"the {what} are {new}, expected {old}"
    return ""
