"""NonMaxSuppression. A suppressed box suppresses nothing, so no single pass will do."""

from __future__ import annotations

import math
from typing import NamedTuple

from ...dims import static
from ...dtypes import FLOAT, INT64
from ...graph import Op, Value
from ...shapes.sizes import Size
from ..padder import Padder
from ..values import Padded, pads
from .selection import counted, digits, true_places

_MAX_PAIRED = 512  # boxes, up to which the overlaps of all pairs are computed
MAX_PICKS = 1000  # for each class
_OPS_PER_SWEEP, _OPS_PER_PICK = 3, 16


class _Boxes(NamedTuple):
    """With the two coordinates along the last axis but one, and the boxes along the last."""

    low: Value
    high: Value
    area: Value


class _Picks(NamedTuple):
    """(batch, classes, picks), best first."""

    places: Value
    found: Value


def _boxes(op: Op, p: Padder, boxes: Padded) -> _Boxes:
    """(batch, 1, 2, boxes)"""
    batch, count, _ = boxes.capacities
    rows = p.reshape(p.op("Transpose", boxes.value, perm=[0, 2, 1]), [batch, 1, 4, count])
    first, second = p.slice(rows, 2, 0, 2), p.slice(rows, 2, 2, 4)
    if op.attr("center_point_box"):
        low, high = p.sub(first, half := p.mul(second, 0.5)), p.add(first, half)
    else:
        low, high = p.op("Min", first, second), p.op("Max", first, second)
    area = _area(p, p.sub(high, low))
    # A box without an area overlaps none, whatever is put in its place, and this keeps 0 / 0 away.
    return _Boxes(low, high, p.where(p.op("Less", 0, area), area, 1))


def _area(p: Padder, sides: Value) -> Value:
    return p.mul(*p.multi("Split", 2, sides, axis=2, split=[1, 1]))


def _overlap(p: Padder, a: _Boxes, b: _Boxes, threshold: Value) -> Value:
    shared = _area(p, p.op("Relu", p.sub(p.op("Min", a.high, b.high), p.op("Max", a.low, b.low))))
    return p.op("Less", threshold, p.div(shared, p.sub(p.add(a.area, b.area), shared)))


def _by_sweeps(p: Padder, boxes: _Boxes, scores: Value, valid: Value, threshold: Value, picks: int) -> _Picks:
    """`keep = relu(valid - keep @ beats)` has settled the best k boxes after k sweeps."""
    batch, classes, count = static(scores.shape)
    others = _Boxes(*(p.op("Transpose", each, perm=[0, 3, 2, 1]) for each in boxes))
    overlaps = p.reshape(_overlap(p, others, boxes, threshold), [batch, 1, count, count])
    mine, theirs = (
        p.reshape(scores, [batch, classes, count, 1]),
        p.reshape(scores, [batch, classes, 1, count]),
    )
    ties = p.op("And", p.op("Equal", mine, theirs), p.op("Less", p.iota(count, 1), p.iota(count)))
    precedes = p.op("Or", p.op("Less", theirs, mine), ties)
    beats = p.cast(p.op("And", precedes, overlaps), FLOAT)
    keep = wanted = p.reshape(p.cast(valid, FLOAT), [batch, classes, 1, count])
    for _ in range(count - 1):
        keep = p.op("Relu", p.sub(wanted, p.op("MatMul", keep, beats)))
    ranks = p.cast(p.op("MatMul", keep, p.cast(precedes, FLOAT)), INT64)
    chosen = p.mul(p.cast(p.op("Equal", ranks, p.iota(picks, 1)), FLOAT), keep)
    places = p.op("ReduceMax", p.mul(chosen, p.cast(p.iota(count), FLOAT)), axes=[3], keepdims=0)
    return _Picks(p.cast(places, INT64), p.op("Less", 0, p.op("ReduceMax", chosen, axes=[3], keepdims=0)))


def _by_picks(
    p: Padder, boxes: _Boxes, scores: Value, valid: Value, threshold: Value, picks: int, out: Value
) -> _Picks:
    """Take the best box, put it out with all that it overlaps, and repeat."""
    batch, classes, count = static(scores.shape)
    table = p.op("Transpose", p.op("Concat", *boxes, axis=2), perm=[0, 3, 2, 1])
    table, offsets = p.reshape(table, [batch * count, 5, 1]), p.scaled(p.iota(batch, 1), count)
    left, places, bests = p.reshape(p.op("Where", valid, scores, out), [batch, classes, 1, count]), [], []
    for _ in range(picks):
        places.append(best := p.op("ArgMax", left, axis=3, keepdims=1))
        bests.append(p.op("ReduceMax", left, axes=[3], keepdims=1))
        row = p.reshape(best, [batch, classes])
        picked = p.op("Gather", table, p.add(row, offsets) if batch > 1 else row)
        overlaps = _overlap(
            p, _Boxes(*p.multi("Split", 3, picked, axis=2, split=[2, 2, 1])), boxes, threshold
        )
        left = p.op("Where", p.op("Or", overlaps, p.op("Equal", best, p.iota(count))), out, left)
    joined = [p.reshape(p.op("Concat", *each, axis=3), [batch, classes, picks]) for each in (places, bests)]
    return _Picks(joined[0], p.op("Less", out, joined[1]))


def _picks(op: Op, p: Padder, most: Size, capacity: int) -> int:
    """One more than a grant allows shows whether it is exceeded."""
    granted = p.grant(op, 0)
    picks = int(min(p.solver.high(most), capacity, math.inf if granted is None else granted + 1))
    if picks > MAX_PICKS and capacity > _MAX_PAIRED:
        p.unbounded.append(picks)
        return 1
    return picks


@pads("NonMaxSuppression", padded=2)
def suppress(
    op: Op,
    p: Padder,
    boxes: Padded,
    scores: Padded,
    most: Padded | None = None,
    overlap: Padded | None = None,
    least: Padded | None = None,
) -> Padded:
    batch, count = p.agreed(boxes.sizes[0], scores.sizes[0]), p.agreed(boxes.sizes[1], scores.sizes[2])
    boxes, scores = p.fitted(boxes, [batch, count, 4]), p.fitted(scores, [batch, scores.sizes[1], count])
    limit = p.solver.clamped(p.listed(most)[0] if most else 0, 0, scores.capacities[2])
    if not (picks := _picks(op, p, limit, scores.capacities[2])) or 0 in scores.capacities:
        return Padded.whole(p.full([0, 3], 0, INT64))
    threshold = p.reshape(overlap.value, []) if overlap else p.constant(0, FLOAT)
    out = p.reshape(least.value, []) if least else p.constant(-math.inf, FLOAT)
    keys = scores.value if least else p.clip(scores.value, *FLOAT.bounds)
    above = p.op("Less", out, keys) if least else p.full(scores.capacities, True, p.truth(1).dtype)
    valid = p.masked(scores.holding(above), None, False).value
    corners, capacity = _boxes(op, p, boxes), scores.capacities[2]
    if capacity <= _MAX_PAIRED and _OPS_PER_SWEEP * capacity <= _OPS_PER_PICK * picks:
        places, found = _by_sweeps(p, corners, keys, valid, threshold, picks)
    else:
        places, found = _by_picks(p, corners, keys, valid, threshold, picks, out)
    found = (
        found if isinstance(limit, int) else p.op("And", found, p.op("Less", p.iota(picks), p.tensor(limit)))
    )
    shape = static(found.shape)
    flags, flat = p.reshape(found, [math.prod(shape)]), p.reshape(places, [math.prod(shape)])
    total = counted(p, flags, batch * scores.sizes[1] * p.solver.least(limit, count))
    room = p.capacity(total)
    chosen = p.iota(room) if math.prod(shape[:2]) == 1 else true_places(p, flags, total)
    columns = [*digits(p, chosen, shape)[:2], p.clip(p.op("Gather", flat, chosen), 0, capacity - 1)]
    return Padded(p.op("Concat", *(p.reshape(each, [room, 1]) for each in columns), axis=1), (total, 3))
