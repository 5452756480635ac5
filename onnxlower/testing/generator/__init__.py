"""Valid, typed models with inputs, biased towards the chains that optimisers rewrite."""

from __future__ import annotations

from random import Random
from typing import TYPE_CHECKING

from ...backend import ExecutionError, get_executor, to_proto
from ...frontend import load
from ...validation import STYLES, draw_feeds
from ..cases import Case
from . import arithmetic, layers, movement, operators, structure  # noqa: F401  (they register their moves)
from .draft import Draft

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy


def _attempt(rng: Random, max_steps: int) -> Case | None:
    """None if onnxruntime cannot run the model, mostly for want of a kernel."""
    draft = Draft(rng)
    draft.grow(rng.randint(1, max_steps))
    if (made := draft.finished()) is None:
        return None
    proto = to_proto(made)
    del proto.graph.value_info[: len(proto.graph.value_info) * rng.randrange(2)]
    module = load(proto).granting(draft.ranges, draft.assumptions)
    seed = rng.randrange(1 << 16)
    try:
        runner = get_executor("onnxruntime").open(proto.SerializeToString())
        feeds = tuple(next(draw_feeds(module, style, seed)) for style in STYLES)
        runner(feeds[0])
    except ExecutionError:
        return None
    return Case(module, feeds)


def generate(seed: int | str, max_steps: int = 6) -> Case:
    """The case for a seed. Each step adds one op or a chain of them."""
    rng = Random(seed)
    while (case := _attempt(rng, max_steps)) is None:
        pass
    return case


def models(max_steps: int = 6) -> SearchStrategy[Case]:
    """A hypothesis strategy for cases."""
    from hypothesis import strategies

    attempts = strategies.randoms(use_true_random=False).map(lambda rng: _attempt(rng, max_steps))
    return attempts.filter(lambda case: case is not None)  # type: ignore[return-value]
