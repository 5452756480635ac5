"""Decides whether a rewritten module computes what the original does."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from onnxlower.backend import (
    Chain,
    Died,
    ExecutionError,
    Executor,
    Feed,
    contained,
    get_executor,
    has_own_ops,
)
from onnxlower.ir import HALF, HALF_THROUGHOUT, NO_SIGNED_ZEROS, Declined, Module, giving_up, live

from . import trace as probes
from .bounds.estimate import ErrorBound
from .compare import Difference, Tolerance, worst
from .inputs.files import conformed
from .inputs.schedule import Sample, attempted, scheduled_feeds
from .options import Options, capabilities_of
from .session import Incompatible, Refused, Session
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
    veto: str = ""  # why the result is not to be used, though no mismatch is shown

    def allows_writing(self, on_a_backend: bool = False) -> bool:
        """A backend that the user named has to have run the result, and got it right."""
        return not self.veto and (bool(self) if on_a_backend else self.outcome is not Outcome.MISMATCH)

    def __bool__(self) -> bool:
        return self.outcome is Outcome.MATCH

    def __str__(self) -> str:
        if not self:
            return f"{self.outcome}: {self.cause}"
        error = max((each.relative for each in self.outputs), default=0.0)
        feeds = "1 feed" if self.feeds == 1 else f"{self.feeds} feeds"
        return f"match on {feeds} in {self.executor}, largest error {error:.2g} of the peak"


def as_granted(original: Module, result: Module, executor: str | Executor | None = None) -> Module:
    """The original with what the user granted to either model, and with the precision of the executor."""
    names = {value.name for value in original.graph.inputs}
    ranges = {name: bounds for name, bounds in result.grants.ranges.items() if name in names}
    granted = original.granting(ranges, result.grants.assumptions, result.grants.exact)
    of_the_executor = (HALF, HALF_THROUGHOUT) if capabilities_of(executor).half_precision else ()
    return giving_up(granted, [*result.grants.precision, *of_the_executor])


def slack_of(executor: str | Executor | None) -> Tolerance | None:
    """A vendor's kernels trade more digits for speed than any rewrite may."""
    return Tolerance() if capabilities_of(executor).approximates else None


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
    options = Options(
        given or (), seed, styles, baseline, executor, tolerance, timeout=timeout, original_file=original_file
    )
    return compare_models(original, result, options)


def compare_models(original: Module, result: Module, options: Options) -> Validation:
    on_the_cpu = all(capabilities_of(each).on_the_cpu for each in (options.baseline, options.executor))
    clock = Timeout(options.timeout or default_seconds(original, not on_the_cpu) * max(len(options.feeds), 1))
    work = partial(_compared, original, result, options, clock)
    if clock.seconds == math.inf:
        return work()
    picklable = not any(map(has_own_ops, (original, result)))  # their definitions stay in this process
    try:
        return contained(work, clock.seconds, clock.tick, movable=on_the_cpu, picklable=picklable)
    except (Died, MemoryError) as ending:
        return _cut_short(ending, clock)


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
        return Validation(Outcome.COULD_NOT_RUN, cause=cause, veto=cause)
    if crashed and clock.last is Doing.RESULT:
        return Validation(Outcome.MISMATCH, cause=cause)
    return Validation(Outcome.COULD_NOT_RUN, cause=cause)


def _compared(original: Module, result: Module, options: Options, clock: Timeout) -> Validation:
    original, tolerance = as_granted(original, result, options.executor), options.tolerance
    feeds = [conformed(original, feed) for feed in options.feeds]
    if tolerance and NO_SIGNED_ZEROS in original.grants.assumptions:
        tolerance = replace(tolerance, signed_zeros=False)
    with ExitStack() as stack:
        try:
            session = Session(original, result, stack, options, clock)
        except Incompatible as fault:
            return Validation(Outcome.MISMATCH, cause=str(fault))
        except ExecutionError as error:
            return Validation(Outcome.COULD_NOT_RUN, cause=str(error))
        # Where both run in onnxruntime only because the user named nothing, onnx.reference may overrule it.
        unnamed = options.baseline is None and (options.executor is None or _is_plain_chain(options.executor))
        bound = ErrorBound(
            original,
            session.baseline,
            stack,
            tolerance,
            second=get_executor("reference") if unnamed else None,
            ulps=options.ulps,
            slack=slack_of(options.executor),
            tail=session.tail,
            file=options.original_file,
        )
        trial = _Trial(session, bound)
        if feeds:
            return trial.judge((attempted([feed], session.run_original) for feed in feeds), every=True)
        drawn = scheduled_feeds(
            original, result, session.run_original, session.baseline, options.seed, options.styles
        )
        return trial.judge(drawn)


def _is_plain_chain(executor: str | Executor) -> bool:
    return isinstance(executor, Chain) and not any(each for _, each in executor.parts)


class BrokenGrant(ExecutionError):
    """A feed is outside what the user granted. A drawn one proves nothing then, but their own refutes the grant."""


class _Trial:
    def __init__(self, session: Session, bound: ErrorBound) -> None:
        self.session, self.bound, self.original = session, bound, session.original
        random = probes.unrepeatable_values(self.original.graph)
        self.random = [value in random for value in self.original.graph.outputs]

    def judge(self, samples: Iterable[Sample | ExecutionError], every: bool = False) -> Validation:
        matched: list[list[Difference]] = []
        aside: list[str] = []
        veto = ""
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
                    veto = f"the given inputs show that a grant is false: {error}"
                continue
            if fault := next((each for each in found if each.fault), None):
                cause = f"{fault.name!r}: {fault.fault}"
                return Validation(
                    Outcome.MISMATCH,
                    tuple(found),
                    cause,
                    tuple(aside),
                    number,
                    self.session.executors,
                    sample.feed,
                )
            matched.append(found)
            if self.session.clock.is_short and not every:
                aside.append(
                    f"any further feed: it gave up after {number}, to keep to {self.session.clock.seconds:g} s"
                )
                break
        return self._without_mismatch(matched, aside, veto)

    def _without_mismatch(self, matched: list[list[Difference]], aside: list[str], veto: str) -> Validation:
        if matched and self.random and all(self.random):
            return Validation(
                Outcome.COULD_NOT_RUN, cause="the original is random, so no output can be compared"
            )
        if not matched or any(self.session.unreliable in each for each in aside if self.session.unreliable):
            aside.sort(key=lambda each: self.session.unreliable not in each)
            return Validation(Outcome.COULD_NOT_RUN, cause=aside[0], set_aside=tuple(aside), veto=veto)
        outputs = tuple(worst(list(column)) for column in zip(*matched, strict=True))
        aside += [f"output {name!r}: it is random" for name in compress(self.session.names, self.random)]
        return Validation(
            Outcome.MATCH,
            outputs,
            "",
            tuple(aside),
            len(matched),
            self.session.executors,
            veto=veto,
        )

    def _judged(self, feed: Feed, expected: list[Any]) -> list[Difference]:
        """Raises ExecutionError if the feed proves nothing."""
        if reason := probes.outside_ranges(self.original, feed):
            raise BrokenGrant(reason)
        names = self.session.names
        try:
            results = self.session.run_result(feed)
            with self.session.clock.doing(Doing.BOUNDING):
                runs = [self.bound.differences(feed, names, expected, each, self.random) for each in results]
            found = [worst(list(column)) for column in zip(*runs, strict=True)]
        except Incompatible as fault:
            found = [Difference(names[0], math.inf, math.inf, (), str(fault))]
        if failing := [each.name for each in found if each.fault]:
            if self.session.unreliable:
                raise ExecutionError(f"they differ, but {self.session.unreliable}")
            if reason := self._unfit(feed, failing):
                raise (BrokenGrant if "--assume" in reason else ExecutionError)(f"in the original, {reason}")
        return found

    def _unfit(self, feed: Feed, failing: list[str]) -> str | None:
        """How the feed makes the original break a granted fact, or do undefined arithmetic on integers."""
        original, baseline, grants = self.original, self.session.baseline, self.original.grants
        by_name = dict(zip(self.session.names, original.graph.outputs, strict=True))
        behind = live(original.graph.ops, [by_name[name] for name in failing])
        with suppress(ExecutionError, Declined), np.errstate(all="ignore"):
            for op, seen in probes.executed(
                original, behind, probes.observed(original, feed, baseline), baseline
            ):
                broken = probes.broken_fact(op, seen, grants.assumptions, HALF in grants.precision)
                if reason := broken or probes.undefined_integers(op, seen):
                    return reason
        return None
