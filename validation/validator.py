"""Decides whether a rewritten module computes what the original does."""

from __future__ import annotations

import math
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from onnxlower.backend import (
    EXECUTORS,
    Chain,
    Died,
    ExecutionError,
    Executor,
    Feed,
    OutOfTime,
    can_fork,
    forked,
    get_executor,
    has_own_ops,
    is_isolated,
    isolated,
    onnxruntime,
    stopped_after,
)
from onnxlower.ir import HALF, HALF_THROUGHOUT, NO_SIGNED_ZEROS, Declined, Module, giving_up, live

from . import trace as probes
from .bounds.estimate import ErrorBound
from .bounds.rounding import STEPS
from .compare import Difference, Tolerance, worst
from .inputs.files import conformed
from .inputs.schedule import Sample, attempted, scheduled_feeds
from .session import Incompatible, Refused, Session, Shortcuts
from .timeout import Doing, Timeout, default_seconds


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
    objection: str = ""  # why the result is not to be used, though no mismatch is shown

    def allows_writing(self, on_a_backend: bool = False) -> bool:
        """A backend that the user named has to have run the result, and got it right."""
        return not self.objection and (bool(self) if on_a_backend else self.outcome is not Outcome.MISMATCH)

    def __bool__(self) -> bool:
        return self.outcome is Outcome.MATCH

    def __str__(self) -> str:
        if not self:
            return f"{self.outcome}: {self.cause}"
        error = max((each.relative for each in self.outputs), default=0.0)
        feeds = f"{self.feeds} feed{'s' * (self.feeds != 1)}"
        return f"match on {feeds} in {self.executor}, largest error {error:.2g} of the peak"


def as_granted(original: Module, result: Module, executor: str | Executor | None = None) -> Module:
    """The original with what the user granted to either model, and with the precision of the executor."""
    names = {value.name for value in original.graph.inputs}
    ranges = {name: bounds for name, bounds in result.grants.ranges.items() if name in names}
    half = executor is not None and getattr(get_executor(executor), "half_precision", False)
    return giving_up(
        original.granting(ranges, result.grants.assumptions, result.grants.exact),
        [*result.grants.precision, *[HALF, HALF_THROUGHOUT] * half],
    )


def slack_of(executor: str | Executor | None) -> Tolerance | None:
    """A vendor's kernels trade more digits for speed than any rewrite may."""
    return Tolerance() if executor and getattr(get_executor(executor), "approximates", False) else None


def validate(
    original: Module,
    result: Module,
    *,
    inputs: Feed | Sequence[Feed] | None = None,
    seed: int = 0,
    executor: str | Executor | None = None,
    baseline: str | Executor | None = None,
    tolerance: Tolerance | None = None,
    styles: Sequence[str] | None = None,
    original_file: Path | None = None,
    timeout: float | None = None,
) -> Validation:
    """Run both on `inputs`, or on drawn ones, and hold each element to the original's own rounding error.

    `baseline` runs the original and `executor` the result. By default both are onnxruntime with
    its optimiser off, or `onnx.reference` where that cannot load the original.
    It gives up after `timeout` seconds, which by default grow with the size of the model.
    """
    given = [inputs] if inputs is not None and not isinstance(inputs, Sequence) else inputs
    shortcuts = Shortcuts(original_file)
    return validate_in_time(
        original, result, given or (), shortcuts, seed, timeout, executor, baseline, tolerance, styles
    )


def validate_in_time(
    original: Module,
    result: Module,
    given: Sequence[Feed],
    shortcuts: Shortcuts,
    seed: int,
    timeout: float | None,
    executor: str | Executor | None,
    baseline: str | Executor | None = None,
    tolerance: Tolerance | None = None,
    styles: Sequence[str] | None = None,
) -> Validation:
    on_the_cpu = all(
        _is_usual(each) or (isinstance(each, str) and each in EXECUTORS) for each in (baseline, executor)
    )
    seconds = timeout or default_seconds(original, not on_the_cpu) * max(len(given), 1)
    spawns = (
        on_the_cpu
        and sys.platform != "linux"
        and not is_isolated()
        and not any(map(has_own_ops, (original, result)))
    )
    with ExitStack() as stack:
        folder = tempfile.mkdtemp()
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        clock = Timeout(seconds, Path(folder, "state") if spawns else None)
        stack.callback(clock.close)
        choices = (baseline, executor, tolerance, seed, styles, shortcuts, clock)
        work = partial(validate_within, original, result, given, STEPS, *choices)
        try:
            # Only a process can be stopped inside a kernel, and survive a runtime's crash.
            if spawns:
                return isolated(_within, folder, work, seconds=seconds, on_tick=clock.tick)
            if on_the_cpu and can_fork():
                onnxruntime()  # imported once for all copies
                return forked(partial(_within, folder, work), seconds, clock.tick)
            with stopped_after(seconds, clock.tick):
                return work()
        except (Died, OutOfTime, MemoryError) as ending:
            return _cut_short(ending, clock)


def _is_usual(executor: str | Executor | None) -> bool:
    return executor is None or (isinstance(executor, Chain) and not any(each for _, each in executor.parts))


def _within(folder: str, work: Callable[[], Validation]) -> Validation:
    """So that its temporary files go even if it is killed."""
    usual, tempfile.tempdir = tempfile.tempdir, folder
    try:
        return work()
    finally:
        tempfile.tempdir = usual


def _cut_short(ending: BaseException, clock: Timeout) -> Validation:
    crashed = isinstance(ending, Died) and not ending.timed_out
    if crashed:
        cause = (
            f"the runtime crashed on the {'result' if clock.last is Doing.RESULT else 'original'}: {ending}"
        )
    elif isinstance(ending, MemoryError):
        cause = "it gave up, for want of memory"
    else:
        cause = f"it gave up after {clock.seconds:g} s (see --timeout)"
    if clock.last is Doing.BOUNDING:
        cause = f"the results are not equal, and before it had measured their rounding, {cause}"
        return Validation(Outcome.COULD_NOT_RUN, cause=cause, objection=cause)
    if crashed and clock.last is Doing.RESULT:
        return Validation(Outcome.MISMATCH, cause=cause)
    return Validation(Outcome.COULD_NOT_RUN, cause=cause)


def validate_within(
    original: Module,
    result: Module,
    given: Sequence[Feed],
    steps: float,
    baseline: str | Executor | None = None,
    executor: str | Executor | None = None,
    tolerance: Tolerance | None = None,
    seed: int = 0,
    styles: Sequence[str] | None = None,
    shortcuts: Shortcuts | None = None,
    clock: Timeout | None = None,
) -> Validation:
    """Like `validate`, where each op of the original is taken to be off by so many rounding `steps`."""
    original, clock = as_granted(original, result, executor), clock or Timeout()
    shortcuts = shortcuts or Shortcuts()
    feeds = [conformed(original, feed) for feed in given]
    if tolerance and NO_SIGNED_ZEROS in original.grants.assumptions:
        tolerance = replace(tolerance, signed_zeros=False)
    with ExitStack() as stack:
        try:
            pair = Session(original, result, stack, shortcuts, baseline, executor, clock)
        except Incompatible as fault:
            return Validation(Outcome.MISMATCH, cause=str(fault))
        except ExecutionError as error:
            return Validation(Outcome.COULD_NOT_RUN, cause=str(error))
        second = EXECUTORS["reference"] if baseline is None and _is_usual(executor) else None
        slack, file = slack_of(executor), shortcuts.original_file
        trial = _Trial(
            pair,
            ErrorBound(original, pair.baseline, stack, tolerance, second, steps, slack, pair.tail, file),
        )
        if feeds:
            return trial.judge((attempted([feed], pair.run_original) for feed in feeds), every=True)
        return trial.judge(scheduled_feeds(original, result, pair.run_original, pair.baseline, seed, styles))


class BrokenGrant(ExecutionError):
    """A feed is outside what the user granted. A drawn one proves nothing then, but their own refutes the grant."""


class _Trial:
    def __init__(self, pair: Session, bound: ErrorBound) -> None:
        self.pair, self.bound, self.original = pair, bound, pair.original
        random = probes.unrepeatable_values(self.original.graph)
        self.random = [value in random for value in self.original.graph.outputs]

    def judge(self, samples: Iterable[Sample | ExecutionError], every: bool = False) -> Validation:
        matched: list[list[Difference]] = []
        aside: list[str] = []
        objection = ""
        for number, sample in enumerate(samples, 1):
            try:
                if isinstance(sample, ExecutionError):
                    raise sample
                found = self._judged(*sample)
            except Refused as refusal:
                return Validation(Outcome.COULD_NOT_RUN, cause=str(refusal), set_aside=tuple(aside))
            except ExecutionError as error:
                aside.append(f"feed {number}: {error}")
                if every and isinstance(error, BrokenGrant):
                    objection = f"the given inputs show that a grant is false: {error}"
                continue
            if fault := next((each for each in found if each.fault), None):
                cause = f"{fault.name!r}: {fault.fault}"
                return Validation(
                    Outcome.MISMATCH,
                    tuple(found),
                    cause,
                    tuple(aside),
                    number,
                    self.pair.executors,
                    sample.feed,
                )
            matched.append(found)
            if self.pair.clock.is_short and not every:
                aside.append(
                    f"any further feed: it gave up after {number}, to keep to {self.pair.clock.seconds:g} s"
                )
                break
        if matched and self.random and all(self.random):
            return Validation(
                Outcome.COULD_NOT_RUN, cause="the original is random, so no output can be compared"
            )
        if not matched or any(self.pair.unreliable in each for each in aside if self.pair.unreliable):
            aside.sort(key=lambda each: self.pair.unreliable not in each)
            return Validation(
                Outcome.COULD_NOT_RUN, cause=aside[0], set_aside=tuple(aside), objection=objection
            )
        outputs = tuple(worst(list(column)) for column in zip(*matched, strict=True))
        aside += [f"output {name!r}: it is random" for name in compress(self.pair.names, self.random)]
        return Validation(
            Outcome.MATCH, outputs, "", tuple(aside), len(matched), self.pair.executors, objection=objection
        )

    def _judged(self, feed: Feed, expected: list[Any]) -> list[Difference]:
        """Raises ExecutionError if the feed proves nothing."""
        if reason := probes.outside_ranges(self.original, feed):
            raise BrokenGrant(reason)
        names = self.pair.names
        try:
            results = self.pair.run_result(feed)
            with self.pair.clock.doing(Doing.BOUNDING):
                runs = [self.bound.differences(feed, names, expected, each, self.random) for each in results]
            found = [worst(list(column)) for column in zip(*runs, strict=True)]
        except Incompatible as fault:
            found = [Difference(names[0], math.inf, math.inf, (), str(fault))]
        if failing := [each.name for each in found if each.fault]:
            if self.pair.unreliable:
                raise ExecutionError(f"they differ, but {self.pair.unreliable}")
            if reason := self._unfit(feed, failing):
                raise (BrokenGrant if "--assume" in reason else ExecutionError)(f"in the original, {reason}")
        return found

    def _unfit(self, feed: Feed, failing: list[str]) -> str | None:
        """How the feed makes the original break a granted fact, or do undefined arithmetic on integers."""
        original, baseline, grants = self.original, self.pair.baseline, self.original.grants
        by_name = dict(zip(self.pair.names, original.graph.outputs, strict=True))
        behind = live(original.graph.ops, [by_name[name] for name in failing])
        with suppress(ExecutionError, Declined), np.errstate(all="ignore"):
            for op, seen in probes.executed(
                original, behind, probes.observed(original, feed, baseline), baseline
            ):
                broken = probes.broken_fact(op, seen, grants.assumptions, HALF in grants.precision)
                if reason := broken or probes.undefined_integers(op, seen):
                    return reason
        return None
