"""If, Loop and Scan. Everything runs, and what the original would have run is selected."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ...dims import static
from ...dtypes import BOOL, INT64
from ...errors import Declined, require
from ...graph import Graph, Op, Value
from ...ops.control import branches
from ...parameters import normal_axis
from ...shapes.sizes import Polynomial, Size, variables_of
from ..padder import Padder
from ..values import Held, Listed, Padded, pads
from ..walk import TRIPS, Missing
from .movement import cut, joined
from .views import squeezed, unsqueezed

MAX_TRIPS, MAX_UNROLLED_OPS = 4096, 100_000
_MAX_VARIABLES, _MAX_DEPTH = 3, 4  # beyond which a size gets a variable of its own


def _depth(size: Size) -> int:
    atoms = size.atoms if isinstance(size, Polynomial) else []
    return len(atoms) - 1 + max((1 + _depth(each) for atom in atoms for each in atom.arguments), default=1)


def shortened(p: Padder, size: Size) -> Size:
    """So that formulas do not grow with each trip."""
    size = p.solver.simplest(size)
    if len(variables_of(size)) <= _MAX_VARIABLES and _depth(size) <= _MAX_DEPTH:
        return size
    return p.variable(p.tensor(size), "", *p.solver.bounds(size))


def chosen(p: Padder, truth: Size, a: Held, b: Held) -> Held:
    if isinstance(truth := p.solver.simplest(truth), int) or a is b:
        return a if truth else b
    if isinstance(a, Padded) and isinstance(b, Padded):
        return _chosen_tensor(p, truth, a, b)
    # an optional may be unwrapped
    first, second = (x if isinstance(x, Listed) else Listed((x,), 1) for x in (a, b))
    pairs = itertools.zip_longest(first.items, second.items)
    items = tuple(chosen(p, truth, one or other, other or one) for one, other in pairs)
    return Listed(items, _chosen_sizes(p, truth, [first.length], [second.length])[0])


def _chosen_sizes(p: Padder, truth: Size, a: Iterable[Size], b: Iterable[Size]) -> list[Size]:
    return [shortened(p, p.solver.select(truth, *pair)) for pair in zip(a, b, strict=True)]


def _chosen_tensor(p: Padder, truth: Size, a: Padded, b: Padded) -> Padded:
    require(a.rank == b.rank, "the rank of a result depends on the data")
    mine, theirs = p.known(a), p.known(b)
    if a.sizes == b.sizes and not a.dtype.is_float and mine is not None and theirs is not None:
        entries = _chosen_sizes(p, truth, mine.flat, theirs.flat)
        return p.of_entries(np.array(entries, object).reshape(mine.shape), a.value)
    sizes = _chosen_sizes(p, truth, a.sizes, b.sizes)
    a, b = p.fitted(a, sizes), p.fitted(b, sizes)
    fills = {axis: fill for axis, fill in a.fills.items() if b.fills.get(axis) == fill}
    value = a.value if a.value is b.value else p.where(p.reshape(p.truth(truth), []), a.value, b.value)
    return Padded(value, tuple(sizes), fills)


def _truth(p: Padder, x: Held) -> Size:
    assert isinstance(x, Padded)
    return shortened(p, p.listed(p.fitted(x, [1] * x.rank))[0])


@pads("If")
def branch(op: Op, p: Padder, condition: Padded) -> list[Held]:
    truth, sides = _truth(p, condition), []
    if isinstance(truth, int):
        return p.body(branches(op)[not truth], [])
    for graph, taken in zip(branches(op), (truth, 1 - truth), strict=True):
        with p.only_if(taken):
            sides.append(p.body(graph, [], idles=True))
    return [chosen(p, truth, *pair) for pair in zip(*sides, strict=True)]


class _Trip(NamedTuple):
    again: Size
    state: list[Held]
    rows: list[Held]


def stacked(p: Padder, rows: Sequence[Held], count: Size, axis: int = 0) -> Padded:
    """The first `count`, which all have the sizes of the very first."""
    tensors = [x for x in rows if isinstance(x, Padded)]
    axis = normal_axis(axis, tensors[0].rank + 1)
    parts = [unsqueezed(p, p.fitted(x.holding(x.value), tensors[0].sizes), [axis]) for x in tensors]
    return p.fitted(joined(p, parts, axis).along(axis, count))


def _repeated(
    op: Op, p: Padder, step: Callable[[int, list[Held]], _Trip], first: _Trip, limit: Size | None
) -> tuple[list[Held], list[list[Held]], Size]:
    """The last state, the rows of each trip, and how many trips run. The state goes on unselected, so its sizes stay simple."""
    s, granted, work = p.solver, p.grant(op, TRIPS), p.work
    going, state, final, rows, count = first.again, first.state, first.state, list[list[Held]](), list[Size]()
    for number in itertools.count():
        runs = shortened(p, going if limit is None else s.least(going, s.less(number, limit)))
        if runs == 0 or number == granted:
            break
        certain = min(limit, granted or limit) if isinstance(limit, int) and going == 1 else number
        if number >= MAX_TRIPS or (p.work - work) * certain > MAX_UNROLLED_OPS * number:
            raise Missing((op.results[0], TRIPS), limit)
        with p.only_if(runs):
            trip = step(number, [p.idle(x) for x in state])
        if granted is None and _is_endless(op, p, limit, state, trip):
            raise Missing((op.results[0], TRIPS), limit)
        going, state = shortened(p, s.least(going, trip.again)), trip.state
        final = [chosen(p, runs, *pair) for pair in zip(state, final, strict=True)]
        rows.append(trip.rows)
        count.append(runs)
    if runs != 0:
        p.exceeded_if(p.truth(runs))
    if not rows and len(op.outputs) > len(state):
        with p.only_if(0):
            rows.append(step(0, state).rows)
    by_limit = going == 1 and limit is not None
    return final, rows, s.clamped(limit or 0, 0, len(count)) if by_limit else shortened(p, sum(count))


def _is_endless(op: Op, p: Padder, limit: Size | None, state: Sequence[Held], trip: _Trip) -> bool:
    """Whether nothing counts the trips, so that no further one can be proved the last."""
    if op.code != "Loop" or trip.again == 0 or (limit is not None and p.solver.high(limit) <= MAX_TRIPS):
        return False
    body: Graph = op.attr("body")
    pairs = zip(state, trip.state, strict=True)
    counts = any(
        isinstance(new, Listed)
        or isinstance(old, Listed)
        or new.sizes != old.sizes
        or (p.known(new) is not None and new.value is not old.value)
        for old, new in pairs
    )
    return not counts and not body.uses(body.inputs[0])


def _formal(p: Padder, formal: Value, number: int, is_flag: bool = False) -> Padded:
    return Padded.whole(p.full(static(formal.known_shape or ()), number, BOOL if is_flag else INT64))


@pads("Loop")
def loop(
    op: Op, p: Padder, trips: Padded | None, condition: Padded | None = None, *state: Held
) -> list[Held]:
    body: Graph = op.attr("body")

    def step(number: int, carried: list[Held]) -> _Trip:
        again, *results = p.body(
            body, [_formal(p, body.inputs[0], number), _formal(p, body.inputs[1], 1, True), *carried]
        )
        return _Trip(_truth(p, again), results[: len(state)], results[len(state) :])

    first = _Trip(_truth(p, condition) if condition else 1, list(state), [])
    final, rows, count = _repeated(op, p, step, first, p.listed(trips)[0] if trips else None)
    return [*final, *(stacked(p, column, count) for column in zip(*rows, strict=True))]


def _reversed(p: Padder, x: Padded, axis: int) -> Padded:
    return cut(p, x, axis, x.sizes[axis] - 1, x.sizes[axis], -1)


@pads("Scan")
def scan(op: Op, p: Padder, *operands: Padded) -> list[Held]:
    if op.kind.version < 9:
        raise Declined("it has a batch axis")
    count = op.attr("num_scan_inputs")
    state, scanned = list[Held](operands[:-count]), operands[-count:]
    axes = [
        normal_axis(axis, x.rank)
        for axis, x in zip(op.attr("scan_input_axes") or [0] * count, scanned, strict=True)
    ]
    length = p.agreed(*(x.sizes[axis] for x, axis in zip(scanned, axes, strict=True)))
    columns = [
        _reversed(p, p.fitted_along(x, axis, length), axis) if backward else p.fitted_along(x, axis, length)
        for x, axis, backward in zip(
            scanned, axes, op.attr("scan_input_directions") or [0] * count, strict=True
        )
    ]

    def step(number: int, carried: list[Held]) -> _Trip:
        slices = [
            squeezed(p, cut(p, x, axis, number, 1), [axis]) for x, axis in zip(columns, axes, strict=True)
        ]
        results = p.body(op.attr("body"), [*carried, *slices])
        return _Trip(1, results[: len(state)], results[len(state) :])

    final, rows, _ = _repeated(op, p, step, _Trip(1, state, []), length)
    results, outputs = list(final), len(op.outputs) - len(state)
    settings = (op.attr(name) or [0] * outputs for name in ("scan_output_axes", "scan_output_directions"))
    for column, axis, backward in zip(zip(*rows, strict=True), *settings, strict=False):
        x = stacked(p, column, length, axis)
        results.append(_reversed(p, x, axis % x.rank) if backward else x)
    return results
