"""Validation in lockstep, over all feeds."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from onnxlower.backend import Executor, Feed
from onnxlower.ir import Module, live

from ..bounds.instrument import without_calls
from ..compare import Difference, distance, worst
from ..effort import is_heavy
from ..options import Options
from ..timeout import Timeout
from ..trace import BrokenGrant
from ..trial import Mismatch, Trial
from ..verdict import Outcome, Validation
from .cuts import Cut
from .edges import EdgeValues
from .end_to_end import end_to_end
from .findings import Findings, Stopped
from .judge import Judge
from .plan import Plan
from .walk import Effort, Walk

_ROUNDS = 6  # each finds false cuts that those of the last round hid
# In bytes moved. Masks and indices are read in the first layer, so further styles of feed go only so far.
_WORK_ON_STYLES = 5e7
_SEGMENTS_NAMED = 3


class Lockstep(Trial):
    segmented = True

    def __init__(
        self, original: Module, result: Module, options: Options, clock: Timeout, in_half: bool = False
    ) -> None:
        super().__init__(original, result, options, clock)
        original, result = without_calls(original), without_calls(result)
        self.plan, self.judge = Plan(original, result), Judge(original, result, options, clock, in_half)
        self.heavy = is_heavy(original) or is_heavy(result)
        draws = self.heavy and not (options.feeds or options.styles or in_half)
        self._edges = EdgeValues(original, result, options.seed, options.half_backend) if draws else None
        self._sizes: set[Hashable] = set()
        self.found = Findings()

    @property
    def baseline(self) -> Executor:
        return self.judge.baseline

    @property
    def executors(self) -> str:
        return " and ".join(self.judge.used)

    def run(self, feed: Feed) -> Findings | BrokenGrant:
        sizes = tuple(np.shape(each) for each in feed.values() if isinstance(each, np.ndarray))
        fresh = sizes not in self._sizes or bool(self.options.feeds) or not self.heavy
        work = math.inf if fresh or self._open() or self._never_taken() else _WORK_ON_STYLES
        with ThreadPoolExecutor(2) as pool:
            for _ in range(_ROUNDS):
                try:
                    found = self._walked(feed, Effort(pool, work, self._edges), pool)
                except BrokenGrant as broken:
                    return broken
                if not self.plan.drop(found.taints.false_cuts):
                    break
        self._sizes.add(sizes)
        return found

    def _walked(self, feed: Feed, effort: Effort, pool: ThreadPoolExecutor) -> Findings:
        walk = Walk(self.plan, self.judge, feed, effort)
        found, accumulates = walk.found, not self.feeds or bool(self.options.feeds)
        with end_to_end(self.plan, self.judge, feed, pool) if accumulates else nullcontext() as own:
            try:
                walk.through(self.plan.pairs)
            except Stopped as stopped:
                found.taints.fault = stopped.place
                found.taints.explained |= stopped.taint.path if stopped.taint else set()
            if own is not None and not found.taints.fault:
                for cut, got in own.result().items():
                    found.outputs[cut] = distance(
                        cut.name, want := found.expected[cut], cut.aligned(want, got)
                    )
        return found

    def check(self, feed: Feed, ran: Findings | BrokenGrant) -> Sequence[Any] | None:
        if isinstance(ran, BrokenGrant):
            raise ran
        if place := ran.taints.fault:
            outputs = [ran.outputs[cut] for cut in self.plan.outputs if cut in ran.outputs]
            raise Mismatch(f"{place.difference.name!r}: {place.difference.fault}", outputs, place)
        found = self.found
        ran.unproven |= dict.fromkeys(ran.taints.sources, "it differs, but no output was seen to")
        for mine, theirs in ((found.own, ran.own), (found.outputs, ran.outputs)):
            mine |= {cut: worst([each, mine.get(cut, each)]) for cut, each in theirs.items()}
        found.unproven, found.skipped = ran.unproven | found.unproven, ran.skipped | found.skipped
        found.compared |= ran.compared
        found.branches |= ran.branches
        return [ran.expected[cut] for cut in self.plan.outputs] if ran.complete else None

    def _open(self) -> dict[Cut, str]:
        return {cut: why for cut, why in self.found.unproven.items() if cut not in self.found.own}

    def _never_taken(self) -> list[str]:
        taken = self.found.branches
        return sorted(
            f"the {name} of If {op.label!r}: no feed took it"
            for op in {op for op, _ in taken}
            for name in ("then_branch", "else_branch")
            if (op, op.attrs[name]) not in taken
        )

    def conclusion(self) -> Validation:
        found, graph = self.found, self.plan.original.graph
        nodes = live(graph.ops, graph.outputs)
        unproven = [f"the segment that ends in {cut.name!r}: {why}" for cut, why in self._open().items()]
        skipped = [f"{op.code} {op.label!r}, which is unchanged: {why}" for op, why in found.skipped.items()]
        verdict = Validation(
            Outcome.MATCH,
            tuple(found.outputs.get(cut, Difference(cut.name)) for cut in self.plan.outputs),
            set_aside=(*unproven, *skipped, *self._never_taken()),
            segments=tuple(found.own.values()),
            compared=len(found.compared.intersection(nodes)),
            nodes=len(nodes),
        )
        if not unproven:
            return verdict
        more = f"; and {left} more" if (left := len(unproven) - _SEGMENTS_NAMED) > 0 else ""
        return replace(
            verdict, outcome=Outcome.NOT_PROVEN, cause="; ".join(unproven[:_SEGMENTS_NAMED]) + more
        )
