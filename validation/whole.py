"""Compares whole models: a small one, which is a single segment, and any on an executor that may fuse ops."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from onnxlower.backend import Chain, ExecutionError, Executor, Feed, get_executor
from onnxlower.ir import FLOAT, FLOAT16, HALF, Module, Trait, giving_up, live

from .bounds.estimate import MARGIN, ErrorBound
from .bounds.instrument import half_results
from .compare import Comparison, Difference, Tolerance, distance, worst
from .interfaces import Incompatible
from .lockstep.replay import Replay, replayed
from .lockstep.trial import Lockstep
from .options import Options, slack_of, takes_segments
from .session import NoKernel, Refused, Session
from .timeout import Timeout
from .trace import require_fit, unrepeatable_values
from .trial import Mismatch, Trial
from .verdict import Outcome, Place, Validation

# Of the peak. A larger error, though within the bound, may hide a fault, so the segments are compared too.
_TIGHT, _TIGHT_IN_HALF = 1e-5, 4 * FLOAT16.epsilon
# What a large model may be off by on a backend, before its segments are replayed.
_ON_A_BACKEND, _COARSE_ON_A_BACKEND = Tolerance(1e-3), Tolerance(3e-2, coarse=True)
_MOST_BY_FLIPS = 0.1  # of the peak; a model that is moved further by its own rounding proves nothing


class Whole(Trial):
    """Raises ExecutionError if a model does not load, and Incompatible if that is the result's fault."""

    def __init__(
        self, original: Module, result: Module, options: Options, clock: Timeout, stack: ExitStack
    ) -> None:
        super().__init__(original, result, options, clock)
        self.session, self.stack = Session(original, result, stack, options, clock), stack
        self.slack = slack_of(options.executor, original.grants.exact)
        random = unrepeatable_values(original.graph)
        self.random = [value in random for value in original.graph.outputs]
        self.lacked_a_kernel = False  # some show that only when they run
        self.matched: list[list[Difference]] = []
        self.unproven = set(range(len(self.random))) - set(compress(range(len(self.random)), self.random))
        self.is_half = HALF in original.grants.precision or half_results(original) > 0

    @property
    def baseline(self) -> Executor:
        return self.session.baseline

    @property
    def executors(self) -> str:
        return self.session.executors

    def run(self, feed: Feed) -> list[Any]:
        try:
            return self.session.run_original(feed)
        except ExecutionError as error:
            self.lacked_a_kernel |= error.unsupported
            raise

    def check(self, feed: Feed, ran: list[Any]) -> Sequence[Any]:
        names = self.session.names
        try:
            runs = [self.differences(feed, ran, each) for each in self.session.run_result(feed)]
            found = [worst(list(column)) for column in zip(*runs, strict=True)]
        except NoKernel:
            self.lacked_a_kernel = True
            raise
        except Incompatible as error:
            found = [Difference(names[0], math.inf, math.inf, (), str(error))]
        if fault := next((each for each in found if each.fault), None):
            failing = compress(self.original.graph.outputs, (each.fault for each in found))
            require_fit(self.original, feed, failing, self.baseline)
            self.object(feed, Mismatch(f"{fault.name!r}: {fault.fault}", found))
            found = [replace(each, fault="") for each in found]
        else:
            self.look_closer(feed, found)
        self.matched.append(found)
        return ran

    def differences(self, feed: Feed, expected: list[Any], actual: list[Any]) -> list[Difference]:
        raise NotImplementedError

    def object(self, feed: Feed, mismatch: Mismatch) -> None:
        """Raise the mismatch with its place, unless the segments clear the result."""
        raise mismatch

    def look_closer(self, feed: Feed, found: list[Difference]) -> None:
        self.unproven -= {place for place, each in enumerate(found) if not each.proves_nothing}

    def replay(self, feed: Feed) -> Replay:
        assert self.options.executor is not None
        fed, result = self.session.interface.fed(feed), giving_up(self.result, self.original.grants.precision)
        return replayed(
            result, fed, get_executor(self.options.executor), self.slack, self.options, self.clock
        )

    def conclusion(self) -> Validation:
        names, graph = self.session.names, self.original.graph
        outputs = tuple(worst(list(column)) for column in zip(*self.matched, strict=True))
        random = tuple(
            f"output {name!r}: it is random on the executor" for name in compress(names, self.random)
        )
        nodes = len(live(graph.ops, graph.outputs))
        compared = len(
            live(graph.ops, [v for v, waived in zip(graph.outputs, self.random, strict=True) if not waived])
        )
        verdict = Validation(Outcome.MATCH, outputs, "", random, compared=compared, nodes=nodes)
        if all(self.random):
            return replace(
                verdict, outcome=Outcome.NOT_PROVEN, cause="every output is random on the executor"
            )
        if self.unproven:
            cause = f"rounding can change {names[min(self.unproven)]!r} by as much as its size"
            return replace(verdict, outcome=Outcome.NOT_PROVEN, cause=cause)
        return verdict


class Small(Whole):
    """It is held to the rounding of the whole model on many feeds, and cut only where that tells too little."""

    _looked_closer = False

    @cached_property
    def bound(self) -> ErrorBound:
        options = self.options
        # Where both run in onnxruntime only because the user named nothing, onnx.reference may overrule it.
        unnamed = options.baseline is None and (options.executor is None or is_plain_chain(options.executor))
        second = get_executor("reference") if unnamed else None
        return ErrorBound(
            self.original,
            self.baseline,
            self.stack,
            options.tolerance,
            second,
            options.ulps,
            self.slack,
            options.original_file,
        )

    @cached_property
    def lockstep(self) -> Lockstep:
        return Lockstep(self.original, self.result, in_onnxruntime(self.options), self.clock)

    def differences(self, feed: Feed, expected: list[Any], actual: list[Any]) -> list[Difference]:
        return self.bound.differences(feed, self.session.names, expected, actual, self.random)

    def _in_lockstep(self, feed: Feed) -> Validation | None:
        """Of this feed and the earlier ones that were taken through the segments."""
        try:
            self.lockstep.check(feed, self.lockstep.run(feed))
        except Mismatch as mismatch:
            return mismatch.verdict
        except (ExecutionError, Incompatible):
            return None
        return self.lockstep.conclusion()

    def _on_the_executor(self, feed: Feed) -> Replay | None:
        with suppress(ExecutionError):
            return None if takes_segments(self.options.executor) else self.replay(feed)
        return None

    def object(self, feed: Feed, mismatch: Mismatch) -> None:
        unreliable = self.session.unreliable
        found = self._in_lockstep(feed) if unreliable or self.options.locates else None
        if unreliable and not (found is not None and found.outcome is Outcome.MISMATCH):
            if not (found and takes_segments(self.options.executor)):
                raise Refused(f"they differ, but {unreliable}")
            self.unproven.clear()
            return
        place: Place | None = None if found is None else found.place
        if place is None and self.options.locates and (replay := self._on_the_executor(feed)):
            place = replay.place
        mismatch.verdict = replace(mismatch.verdict, place=place)
        raise mismatch

    def look_closer(self, feed: Feed, found: list[Difference]) -> None:
        super().look_closer(feed, found)
        tight = _TIGHT_IN_HALF if self.is_half else _TIGHT
        loose = any(each.open or each.relative > tight for each in found)
        if self.options.tolerance or not (loose and (self.unproven or not self.matched)):
            return
        verdict = self._in_lockstep(feed)
        if verdict is not None and verdict.outcome is Outcome.MISMATCH:
            raise Mismatch(verdict.cause, found, verdict.place)
        self._looked_closer = True
        if verdict and self.unproven:
            replay = self._on_the_executor(feed)
            if takes_segments(self.options.executor) or (replay and not replay.place and not replay.unproven):
                self.unproven.clear()

    def conclusion(self) -> Validation:
        verdict = super().conclusion()
        return (
            replace(verdict, segments=tuple(self.lockstep.found.own.values()))
            if self._looked_closer
            else verdict
        )


class Large(Whole):
    """On an executor. Beyond a fixed tolerance, the segments tell a near-tie from a wrong result."""

    place: Place | None = None  # of the last difference

    @cached_property
    def is_coarse(self) -> bool:
        return self.is_half or any(
            op.has(Trait.QUANTIZES) or op.has(Trait.UNPACKS) for op in self.original.graph.walk()
        )

    def _tolerance(self, want: Any) -> Tolerance | None:
        if self.options.tolerance or self.original.grants.exact:
            return self.options.tolerance
        floats = not isinstance(want, np.ndarray) or want.dtype.kind == "f" or want.itemsize == 1
        return _COARSE_ON_A_BACKEND if self.is_coarse and floats else _ON_A_BACKEND

    def _compared(self, expected: list[Any], actual: list[Any]) -> list[Difference]:
        saturates = HALF in self.original.grants.precision
        rows = zip(self.session.names, expected, actual, strict=True)
        made = [Comparison(name, want, got, self._tolerance(want), saturates) for name, want, got in rows]
        for comparison in compress(made, self.random):
            comparison.waive()
        return [each.difference() for each in made]

    def differences(self, feed: Feed, expected: list[Any], actual: list[Any]) -> list[Difference]:
        found, self.place = self._compared(expected, actual), None
        if not any(each.fault for each in found):
            return found
        try:
            replay = self.replay(feed)
        except ExecutionError:
            return self._by_its_flips(feed, found, expected, actual)
        self.place = replay.place
        if replay.place or self.options.tolerance:
            return found
        # Each segment was right. But a cut may have undone a fusion that is at fault, and then this run is nearer.
        rows = zip(found, expected, actual, self.session.interface.read(replay.outputs), strict=True)
        return [_excused(*row, open_=bool(replay.unproven)) for row in rows]

    def _by_its_flips(
        self, feed: Feed, found: list[Difference], expected: list[Any], actual: list[Any]
    ) -> list[Difference]:
        """Where the executor shows no inner values: how far one rounding of the inputs moves a quantized model."""
        strict = self.options.tolerance or self.original.grants.exact
        if strict or not any(op.has(Trait.QUANTIZES) for op in self.original.graph.walk()):
            return found
        factor = 1 + (FLOAT16.epsilon if self.is_half else FLOAT.epsilon)
        floats = {name: x for name, x in feed.items() if isinstance(x, np.ndarray) and x.dtype.kind == "f"}
        nudged = self.run({**feed, **{name: np.asarray(x * factor, x.dtype) for name, x in floats.items()}})
        return [
            _excused(each, want, got, moved, open_=distance("", want, got).relative > _MOST_BY_FLIPS)
            for each, want, got, moved in zip(found, expected, actual, nudged, strict=True)
        ]

    def object(self, feed: Feed, mismatch: Mismatch) -> None:
        mismatch.verdict = replace(mismatch.verdict, place=self.place)
        raise mismatch


def _excused(found: Difference, want: Any, whole: Any, in_segments: Any, open_: bool) -> Difference:
    mine, theirs = (distance("", want, each).relative for each in (whole, in_segments))
    return replace(found, fault="", open=float(open_)) if found.fault and mine <= MARGIN * theirs else found


def is_plain_chain(executor: str | Executor) -> bool:
    return isinstance(executor, Chain) and not any(each for _, each in executor.parts)


def in_onnxruntime(options: Options) -> Options:
    """The options without the executors that take no segments."""
    baseline, executor = (
        each if takes_segments(each) else None for each in (options.baseline, options.executor)
    )
    lacks = executor is not options.executor and not is_plain_chain(options.executor or "")
    return replace(
        options, baseline=baseline, executor=executor, other_kernels=options.other_kernels or lacks
    )
