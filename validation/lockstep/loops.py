"""Errors accumulate in a Loop or Scan as in a model. So where they show, its body is compared by itself."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from onnxlower.backend import ExecutionError
from onnxlower.ir import Graph, Op, Value

from ..compare import Difference
from ..trace import ITERATIONS_PROBED, iterations_of
from .cuts import Cut
from .findings import Findings, Stopped
from .plan import Plan
from .segments import SegmentPair, Side

_LOOSE = 1e-4  # of the peak; a smaller error hides no fault
# A walk through some segments, from the values at the loop and these further ones.
Aside = Callable[[Sequence[SegmentPair], dict[Cut, Any]], Findings]


class _Repeated(NamedTuple):
    """A Loop or Scan in one slice."""

    op: Op
    before: Side  # the ops that make its operands
    inside: Side  # those, and the ops of its body

    @property
    def body(self) -> Graph:
        body: Graph = self.op.attrs["body"]
        return body


def _paired(pair: SegmentPair) -> tuple[_Repeated, _Repeated] | None:
    """If each slice has one, and their operands and results correspond by position."""
    found = []
    for part in (pair.original, pair.result):
        places = [place for place, op in enumerate(part.ops) if op.code in ("Loop", "Scan")]
        if len(places) != 1:
            return None
        op, before = part.ops[places[0]], part.ops[: places[0]]
        found.append(
            _Repeated(op, Side(part.module, before), Side(part.module, (*before, *op.attrs["body"].ops)))
        )
    forms = [(each.op.code, list(map(bool, each.op.inputs)), len(each.body.outputs)) for each in found]
    return (found[0], found[1]) if forms[0] == forms[1] else None


def with_iterations(pair: SegmentPair, whole: list[Difference], plan: Plan, aside: Aside) -> list[Difference]:
    """The differences of the `whole` segment, proven where the iterations prove them. Raises Stopped."""
    loose = any(each.fault or each.open or each.relative > _LOOSE for each in whole)
    if not loose or (loops := _paired(pair)) is None:
        return whole
    runs: list[Findings] = []
    with suppress(ExecutionError):
        for each in _walks(*loops, list(filter(None, pair.sources)), plan, aside):
            if fault := each.taints.fault:
                raise Stopped(replace(fault, operands={}))
            runs.append(each)
    proven = (
        len(runs) > 1 and pair.original.ops[-1] is loops[0].op and not any(each.unproven for each in runs)
    )
    return [replace(each, open=0.0) for each in whole] if proven else whole


def _walks(
    mine: _Repeated, theirs: _Repeated, outer: list[Cut], plan: Plan, aside: Aside
) -> Iterator[Findings]:
    """To the operands of the loop, and then through each of its first iterations."""
    operands, formals = _ends(mine.op.inputs, theirs.op.inputs), _ends(mine.body.inputs, theirs.body.inputs)
    results = _ends(mine.body.outputs, theirs.body.outputs)
    yield (start := aside(plan.between(mine.before, theirs.before, outer, operands), {}))
    given = {cut.original: want for cut, want in start.expected.items()}
    if (
        iterations := iterations_of(mine.op, [value and given.get(value) for value in mine.op.inputs])
    ) is None:
        return
    pairs, state = plan.between(mine.inside, theirs.inside, [*outer, *formals], results), iterations.state
    for header, rows in islice(iterations.others, ITERATIONS_PROBED):
        yield (found := aside(pairs, dict(zip(formals, [*header, *state, *rows], strict=True))))
        made = [found.expected[cut] for cut in results]
        if header and not np.all(made[0]):
            return
        state = made[len(header) // 2 :][: len(state)]


def _ends(mine: Iterable[Value | None], theirs: Iterable[Value | None]) -> list[Cut]:
    return [
        Cut(one, two, one.name, is_output=True) for one, two in zip(mine, theirs, strict=True) if one and two
    ]
