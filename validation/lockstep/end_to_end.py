"""The result on its own values, beside the walk. It shows how the errors of the segments accumulate."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from contextvars import copy_context
from threading import Event
from typing import Any

from onnxlower.backend import ExecutionError, Feed
from onnxlower.ir import Value

from .branches import has_branches, with_branches_taken
from .cuts import Cut
from .judge import Judge
from .plan import Plan
from .segments import SegmentPair


@contextmanager
def end_to_end(plan: Plan, judge: Judge, feed: Feed, pool: Executor) -> Iterator[Future[dict[Cut, Any]]]:
    """The result's outputs, as far as it runs. It stops when the block is left."""
    pairs, over = plan.pairs, Event()

    def run() -> dict[Cut, Any]:
        known, outputs = plan.start(feed)[1], dict[Cut, Any]()
        try:
            for pair in (each for each in pairs if not over.is_set()):
                _through(pair, known, judge)
                outputs |= {cut: known[cut.result] for cut in pair.cuts if cut.is_output}
                _forget(known, pair.last_result_reads)
        except ExecutionError:  # the walk says why
            pass
        return outputs

    try:
        yield pool.submit(copy_context().run, run)
    finally:
        over.set()


def _through(pair: SegmentPair, known: dict[Value, Any], judge: Judge) -> None:
    parts = [(pair.result, list[Value]())]
    if has_branches(pair.result):  # a branch may be most of the model
        parts = with_branches_taken(pair.result, known, judge.run_aside)[0].stretches(pair.result.makes)
    for part, last_reads in parts:
        known |= zip(part.makes, judge.run_aside(part, [known[v] for v in part.reads]).results, strict=True)
        _forget(known, last_reads)


def _forget(known: dict[Value, Any], values: Iterable[Value]) -> None:
    for value in values:
        known.pop(value, None)
