"""Tries feed after feed, until one shows a mismatch or there is none left."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from onnxlower.backend import ExecutionError, Executor, Feed
from onnxlower.ir import Module

from .compare import Difference
from .inputs.schedule import Sample, attempted, scheduled_feeds
from .options import Options
from .session import Refused
from .timeout import Timeout
from .trace import BrokenGrant, outside_ranges
from .verdict import Outcome, Place, Validation


class Mismatch(Exception):
    def __init__(self, cause: str, outputs: Sequence[Difference] = (), place: Place | None = None) -> None:
        self.verdict = Validation(Outcome.MISMATCH, tuple(outputs), cause, place=place)


class Trial:
    """A subclass says how one feed is compared."""

    segmented = False

    def __init__(self, original: Module, result: Module, options: Options, clock: Timeout) -> None:
        self.original, self.result, self.options, self.clock = original, result, options, clock
        self.aside: list[str] = []
        self.feeds = 0

    @property
    def baseline(self) -> Executor:
        raise NotImplementedError

    @property
    def executors(self) -> str:
        raise NotImplementedError

    def run(self, feed: Feed) -> Any:
        """Raises ExecutionError if the original does not take the feed."""
        raise NotImplementedError

    def check(self, feed: Feed, ran: Any) -> Sequence[Any] | None:
        """The original's outputs, if all were made. Raises Mismatch, or ExecutionError if the feed proves nothing."""
        raise NotImplementedError

    def conclusion(self) -> Validation:
        """After some feed was compared and none differed."""
        raise NotImplementedError

    def verdict(self) -> Validation:
        options = self.options
        samples: Iterable[Sample | ExecutionError] = (
            (attempted([feed], self.run) for feed in options.feeds)
            if options.feeds
            else scheduled_feeds(
                self.original,
                self.result,
                self.run,
                self.baseline,
                options.seed,
                options.styles,
                self.segmented,
            )
        )
        found = self._first_objection(samples)
        if found is None:
            found = self.conclusion() if self.feeds else Validation(Outcome.NOT_PROVEN, cause=self.aside[0])
        return replace(
            found, set_aside=(*self.aside, *found.set_aside), feeds=self.feeds, executor=self.executors
        )

    def _first_objection(self, samples: Iterable[Sample | ExecutionError]) -> Validation | None:
        for number, sample in enumerate(samples, 1):
            try:
                if isinstance(sample, ExecutionError):
                    raise sample
                self._compare(*sample)
            except Mismatch as mismatch:
                self.feeds = number
                return replace(mismatch.verdict, feed=sample.feed if isinstance(sample, Sample) else None)
            except Refused as refusal:
                return Validation(Outcome.NOT_PROVEN, cause=str(refusal))
            except ExecutionError as error:
                self.aside.append(f"feed {number}: {error}")
                if self.options.feeds and self.options.real_feeds and isinstance(error, BrokenGrant):
                    cause = f"the given inputs show that a grant is false: {error}"
                    return Validation(Outcome.NOT_PROVEN, cause=cause)
            if self.feeds and self.clock.is_short and not self.options.feeds:
                self.aside.append(
                    f"any further feed: it gave up after {number}, to keep to {self.clock.seconds:g} s"
                )
                break
        return None

    def _compare(self, feed: Feed, ran: Any) -> None:
        if reason := outside_ranges(self.original, feed):
            raise BrokenGrant(reason)
        if (expected := self.check(feed, ran)) is None:
            return
        self.feeds += 1
        if self.options.source and (self.feeds == 1 or self.options.feeds):
            try:
                differences = self.options.source.differences(self.original, feed, expected)
            except ExecutionError as error:
                self.aside.append(f"the file itself, so its import is not checked: {error}")
                return
            if fault := next((each for each in differences if each.fault), None):
                cause = f"as it was read, the model differs from its file in {fault.name!r}: {fault.fault}"
                raise Mismatch(cause, differences)
