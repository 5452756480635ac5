"""Chooses the feeds of one validation: many for a small model, and the most telling for a large one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxlower.backend import ExecutionError, Executor, Feed
from onnxlower.ir import HALF, UNQUANTIZED, Module, element_dtype

from ..effort import has_open_loop, is_heavy
from ..trace import leaves_half
from .boundaries import boundary_inputs
from .feeds import FeedSource, model_constants
from .shapes import Sizes
from .values import EVERY_STYLE

# Float16, or leaving out quantizers that clip, was chosen for data of an ordinary size, or within the ranges that were given.
_ORDINARY = ("plain", "wide", "edges", "padded", "positions", "ties", "positive", "negative")
# In float16 these count too, where it holds every value of the original: a lowering may not overflow sooner.
_DARING = ("large", "offset", "constants", "filled")
# In a small tensor one draw of these meets only a few of the cases.
_REPEATS = {
    "constants": 8,
    "filled": 6,
    "edges": 3,
    "extremes": 3,
    "ties": 3,
    "padded": 2,
    "plain": 2,
    "large": 2,
}
_PLANS_IF_HEAVY = 2  # two sets of sizes show a size that was baked in


class Sample(NamedTuple):
    feed: Feed
    ran: Any  # what running the original on it gave


def attempted(feeds: Iterable[Feed], run: Callable[[Feed], Any]) -> Sample | ExecutionError:
    """The first feed that the original takes."""
    errors = []
    try:
        for feed in feeds:
            try:
                return Sample(feed, run(feed))
            except ExecutionError as error:
                errors.append(error)
    except ExecutionError as error:  # it cannot be drawn
        return error
    if not errors:
        return ExecutionError("no feed of that kind suits the model")
    return ExecutionError(f"the original does not run: {errors[0]} (try --inputs, --shape or --range)")


def _styles(module: Module, heavy: bool, segmented: bool) -> list[str]:
    dtypes = [dtype for value in module.graph.inputs if (dtype := element_dtype(value.type))]
    half = not module.grants.precision.isdisjoint((HALF, UNQUANTIZED))
    if has_open_loop(module):  # odd values could keep it going for ever
        return ["wide", "edges"]
    if heavy:
        floats = [dtype for dtype in dtypes if dtype.is_float]
        if segmented and floats == dtypes and not any(op.attrs.graphs for op in module.graph.ops):
            return []  # each segment gets floats of its own
        if segmented:
            return ["edges", "padded", "positions"]
        return [
            "edges",
            *(["wide" if half else "large"] if floats else []),
            *(["padded"] if floats != dtypes else []),
        ]
    styles = (
        _ORDINARY if UNQUANTIZED in module.grants.precision else _ORDINARY + _DARING if half else EVERY_STYLE
    )
    return [style for style in styles for _ in range(_REPEATS.get(style, 1))]


def scheduled_feeds(
    original: Module,
    result: Module,
    run: Callable[[Feed], Any],
    executor: Executor,
    seed: int,
    styles: Sequence[str] | None,
    segmented: bool = False,
) -> Iterator[Sample | ExecutionError]:
    """Plain values in each size that runs, then each style, and then feeds at the graph's own thresholds."""
    heavy = is_heavy(original)
    source = FeedSource(original, model_constants(original, result) if styles or not heavy else ())
    first, *others = styles or ["plain", *_styles(original, heavy, segmented)]
    plans: list[Sizes] = []
    failures: list[ExecutionError] = []
    for sizes in source.plans:
        if len(plans) >= _plans_wanted(source, styles, heavy):
            break
        if isinstance(sample := attempted(source.feeds(first, [seed], sizes), run), Sample):
            plans.append(sizes)
            yield sample
        else:
            failures.append(sample)
    if not plans:
        others = others or ([] if styles else ["positive", "wide"])
        yield failures[0]
        plans = source.plans[:1]  # other values may be valid
    taken: list[Feed] = []
    for number, style in enumerate(others if original.graph.inputs else ()):
        # Most styles get the first sizes, so that there are feeds of one shape to bisect between.
        sizes = plans[number // 3 % len(plans) if number % 3 == 2 else 0]
        feeds = source.feeds(style, [seed, number + 1], sizes)
        if not styles and _may_leave_half(original, style):
            feeds = (feed for feed in feeds if not leaves_half(original, feed, executor))
        if isinstance(sample := attempted(feeds, run), Sample):
            taken.append(sample.feed)
            yield sample
    if not styles and not heavy:
        yield from _at_boundaries(original, taken, run, executor)


def _may_leave_half(module: Module, style: str) -> bool:
    return style in _DARING and HALF in module.grants.precision


def _plans_wanted(source: FeedSource, styles: Sequence[str] | None, heavy: bool) -> int:
    return 1 if styles else _PLANS_IF_HEAVY if heavy else len(source.plans)


def _at_boundaries(
    original: Module, taken: list[Feed], run: Callable[[Feed], Any], executor: Executor
) -> Iterator[Sample]:
    with np.errstate(all="ignore"):
        feeds = [] if has_open_loop(original) else list(boundary_inputs(original, taken, executor))
    return (sample for feed in feeds if isinstance(sample := attempted([feed], run), Sample))
