"""Takes one feed through the segments of both models."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from concurrent.futures import Executor, Future
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np

from onnxlower.backend import ExecutionError, Feed
from onnxlower.ir import (
    FINITE,
    Value,
)

from ..compare import Difference, distance
from ..interfaces import Incompatible
from ..session import may_lack_kernels
from ..trace import require_fit
from ..verdict import Place
from .branches import has_branches, with_branches_taken
from .cuts import Cut
from .edges import EdgeValues
from .findings import Findings, Stopped
from .judge import Judge, Ran
from .loops import with_iterations
from .plan import Plan
from .segments import SegmentPair
from .slices import Unloadable
from .stand_ins import drawn
from .taint import Taint, only_the_fault

_WORTH_A_THREAD = 1e6  # bytes moved


@dataclass
class Effort:
    pool: Executor | None = None  # runs the original one segment ahead
    work: float = math.inf  # after which the rest of the model is left out
    edges: EdgeValues | None = None


class Walk:
    """`want` has the original's values, `fed` the same in the result's form, and `own` those of the result that are tainted."""

    def __init__(self, plan: Plan, judge: Judge, feed: Feed, effort: Effort) -> None:
        self.plan, self.judge, self.feed, self.effort = plan, judge, feed, effort
        self.want, self.fed = plan.start(feed)
        self.own, self.found, self.left = dict[Value, Any](), Findings(), effort.work
        self._ahead: dict[SegmentPair, Future[Ran]] = {}
        self.reordered: dict[Value, Place] = {}  # values of the original's shape, in another order

    def through(self, pairs: Sequence[SegmentPair]) -> Findings:
        """Raises ExecutionError if the original does not take the feed."""
        for pair, following in zip_longest(pairs, pairs[1:]):
            taints = self.found.taints
            if self.left < 0 and not taints.sources:
                self.found.complete = False
                break
            if has_branches(pair.original):
                self._through_branches(pair)
            else:
                self.left -= pair.work
                self._step(pair, following)
            for value in pair.last_reads:
                self.want.pop(value, None)
            for value in pair.last_result_reads:
                self.fed.pop(value, None)
                self.own.pop(value, None)
        return self.found

    def _through_branches(self, pair: SegmentPair) -> None:
        judge, given = self.judge, list(filter(None, pair.sources))
        try:
            mine, taken = with_branches_taken(pair.original, self.want, judge.run_original)
            theirs, _ = with_branches_taken(pair.result, self.fed, judge.run_result)
        except ExecutionError:  # the whole segment will tell whose fault that is
            return self._step(pair)
        self.through(self.plan.between(mine, theirs, given, pair.cuts, kept=pair.cuts))
        self.found.branches.update(taken)
        self.found.count_ops(pair)
        for value in pair.original.makes[len(pair.cuts) :]:  # sizes that a later segment reads
            part = mine.leading_to(value)
            (self.want[value],) = judge.run_original(part, [self.want[each] for each in part.reads]).results

    def _step(self, pair: SegmentPair, following: SegmentPair | None = None) -> None:
        operands = [self.want[value] for value in pair.original.reads]
        fed = [self.fed[value] for value in pair.result.reads]
        unchanged = pair.is_unchanged and all(map(operator.is_, operands, fed))
        try:
            ran = (
                ahead.result()
                if (ahead := self._ahead.pop(pair, None))
                else self.judge.run_original(pair.original, operands)
            )
        except Unloadable as error:
            return self._go_around(pair, unchanged, f"the original does not load: {error}")
        self.want.update(zip(pair.original.makes, ran.results, strict=True))
        self._run_ahead(following)
        if unchanged and self.judge.runs_both_alike:
            same = ran.results[: len(pair.cuts)]
            return self._record(pair, ran, same, same, [Difference(name) for name in pair.names])
        try:
            theirs = self.judge.run_result(pair.result, fed)
        except ExecutionError as error:
            return self._result_fails(pair, ran, error)
        for cut, want, got in zip(pair.cuts, ran.results, theirs.results, strict=False):
            cut.find_layout(want, got)
        aligned = pair.aligned(ran.results, theirs.results)
        self._record(pair, ran, theirs.results, aligned, self._differences(pair, ran, theirs, aligned))
        self._try_edges(pair, ran, fed)

    def _run_ahead(self, pair: SegmentPair | None) -> None:
        if self.effort.pool and pair and pair.work > _WORTH_A_THREAD and not has_branches(pair.original):
            operands = [self.want[value] for value in pair.original.reads]
            run = partial(self.judge.run_original, pair.original, operands)
            self._ahead[pair] = self.effort.pool.submit(copy_context().run, run)

    def _differences(self, pair: SegmentPair, mine: Ran, theirs: Ran, aligned: list[Any]) -> list[Difference]:
        found = self.judge.differences(mine, pair.names, aligned, narrowed=pair.narrowed)
        if any(each.fault for each in found):
            if excuse := self.judge.excuse(mine, theirs):
                self.found.unproven |= dict.fromkeys(pair.cuts, excuse)
                return [replace(each, fault="", open=1.0) for each in found]
            if FINITE in self.plan.original.grants.assumptions and any(map(_may_hide_a_cause, mine.operands)):
                # Name the op in which the infinity or NaN arose.
                require_fit(self.plan.original, self.feed, pair.original.reads, mine.runtime)
        return found if self.found.taints.sources else with_iterations(pair, found, self.plan, self._aside)

    def _try_edges(self, pair: SegmentPair, real: Ran, fed: Sequence[Any]) -> None:
        edges, key = self.effort.edges, self.plan.with_edges.get(pair)
        if edges is None or key is None or key in edges.done or self.found.taints.sources:
            return
        edges.done.add(key)
        if fault := edges.fault(pair, real, fed, self.judge):
            cut, difference, operands = fault
            raise Stopped(pair.place(cut, difference, self.plan.names, operands))

    def _record(
        self,
        pair: SegmentPair,
        ran: Ran,
        gots: Sequence[Any],
        aligned: Sequence[Any],
        differences: Sequence[Difference],
    ) -> None:
        found, taint = self.found, self.found.taints.among(pair.result.reads)
        rows = zip(
            pair.cuts,
            ran.results,
            gots,
            aligned,
            self._own_results(pair, gots, taint),
            differences,
            strict=False,
        )
        for cut, want, got, in_order, own, difference in rows:
            if taint:
                found.taints.follow(
                    cut,
                    pair.result.ops,
                    taint,
                    want,
                    in_order,
                    cut.aligned(want, own),
                    bool(difference.fault),
                )
            elif difference.fault:
                blamed = next((self.reordered[v] for v in pair.result.reads if v in self.reordered), None)
                found.taints.begin(cut, blamed or pair.place(cut, difference, self.plan.names, ran.operands))
            elif cut.transposes and np.shape(want) == np.shape(got):
                reordered = replace(difference, fault="its elements are in another order")
                self.reordered[cut.result] = pair.place(cut, reordered, self.plan.names, ran.operands)
            if cut.is_output:
                found.expected[cut] = want
                if cut.result in found.taints.of:
                    found.outputs[cut] = self._reached(cut, want, own)
            if cut.result not in pair.result.reads:  # or an earlier cut has it
                fed = self.fed[cut.result] = cut.fed(want, got)
                if cut.result in found.taints.of:
                    self.own[cut.result] = own if taint else only_the_fault(fed, got)
        found.count(pair, differences)

    def _reached(self, cut: Cut, want: Any, own: Any) -> Difference:
        found = distance(cut.name, want, cut.aligned(want, own))
        return replace(found, fault="the difference reaches it")

    def _own_results(self, pair: SegmentPair, in_step: Sequence[Any], taint: Taint | None) -> Sequence[Any]:
        if taint is None:
            return in_step
        operands = [self.own.get(value, self.fed[value]) for value in pair.result.reads]
        try:
            return self.judge.run_result(pair.result, operands).results
        except ExecutionError:
            raise Stopped(taint.place) from None

    def _result_fails(self, pair: SegmentPair, ran: Ran, error: ExecutionError) -> None:
        if not isinstance(error, Unloadable):
            difference = Difference(pair.names[0], math.inf, math.inf, (), f"the result fails: {error}")
            taint = self.found.taints.among(pair.result.reads)
            place = (
                taint.place if taint else pair.place(pair.cuts[0], difference, self.plan.names, ran.operands)
            )
            raise Stopped(place, taint)
        if not (error.unsupported and may_lack_kernels(pair.result.ops, self.judge.options)):
            raise Incompatible(f"the result does not load: {error}")
        self.found.unproven |= dict.fromkeys(pair.cuts, f"the result does not load: {error}")
        self._stand_in(pair)

    def _go_around(self, pair: SegmentPair, unchanged: bool, why: str) -> None:
        """Both models go on with drawn values in the place of what cannot be computed."""
        if unchanged:
            self.found.skipped |= dict.fromkeys(pair.original.ops, why)
        else:
            self.found.unproven |= dict.fromkeys(pair.cuts, why)
        types = {cut.original: cut.result.type for cut in pair.cuts}
        operands = {value: self.want[value] for value in pair.original.reads}
        for number, value in enumerate(pair.original.makes):
            seed = (self.judge.options.seed, len(self.found.own), number)
            self.want[value] = drawn(value.type or types.get(value), operands, seed)
        self._stand_in(pair)

    def _stand_in(self, pair: SegmentPair) -> None:
        if taint := self.found.taints.among(pair.result.reads):  # nothing can show that it dies out
            raise Stopped(taint.place)
        for cut in pair.cuts:
            self.fed[cut.result] = cut.as_declared(self.want[cut.original])
            if cut.is_output:
                self.found.expected[cut] = self.want[cut.original]

    def _aside(self, pairs: Sequence[SegmentPair], given: dict[Cut, Any]) -> Findings:
        """A walk from the values here, which leaves them as they are."""
        walk = Walk(self.plan, self.judge, self.feed, Effort())
        walk.want = self.want | {cut.original: want for cut, want in given.items()}
        walk.fed = self.fed | {cut.result: cut.as_declared(want) for cut, want in given.items()}
        return walk.through(pairs)


def _may_hide_a_cause(array: Any) -> bool:
    """An infinity may be a mask's or an overflow's, and an integer may have been made of a NaN."""
    return isinstance(array, np.ndarray) and (array.dtype.kind != "f" or bool(np.isinf(array).any()))
