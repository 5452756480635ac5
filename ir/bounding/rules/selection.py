"""Ops whose count of results depends on the data. The chosen elements are moved to the front, in order."""

from __future__ import annotations

import math

from ...dims import static
from ...dtypes import BOOL, INT64, STRING
from ...errors import require
from ...graph import Op, Value
from ...parameters import axis_of
from ...shapes.sizes import Size, volume
from ..padder import Padder
from ..values import Padded, pads
from .views import reshaped, transposed

_COMPARED_AT_ONCE = 1 << 16
MAX_PAIRS = 1 << 24  # of elements that are all compared with each other


def counted(p: Padder, flags: Value, at_most: Size) -> Size:
    (length,) = static(flags.shape)
    count = p.variable(p.count(flags, [0]), "", 0, length)
    p.solver.assume(count, 0, p.solver.high(at_most))
    return p.solver.simplest(count)


def true_places(p: Padder, flags: Value, count: Size) -> Value:
    """Where the first true flags of a vector are: a search among its running totals, one digit at a time."""
    (length,), room = static(flags.shape), p.capacity(count)
    if length < 2 or not room:
        return p.full([room], 0, INT64)
    levels = max(math.ceil(math.log(length, max(4, _COMPARED_AT_ONCE // room))), 1)
    width = next(each for each in range(int(length ** (1 / levels)), length + 1) if each**levels >= length)
    ones = p.with_capacity(Padded.whole(p.cast(flags, INT64)), 0, width**levels).value
    totals, wanted = p.op("CumSum", ones, axis=0), p.iota(room, 1)
    places = None
    for level in range(levels):
        block = width ** (levels - 1 - level)
        ends = p.reshape(p.slice(totals, 0, block - 1, width**levels, block), [width**level, width])
        ends = p.slice(ends, 1, 0, width - 1)
        digit = p.count(p.op("LessOrEqual", p.op("Gather", ends, places) if places else ends, wanted), [1])
        places = p.add(p.mul(places, width), digit) if places else digit
    assert places is not None
    return p.clip(places, 0, length - 1)


def digits(p: Padder, places: Value, shape: tuple[int, ...]) -> list[Value]:
    """The coordinates of flat positions."""
    found = []
    for axis, size in reversed(list(enumerate(shape))):
        if size == 1:
            found.append(p.full(static(places.shape), 0, INT64))
        elif math.prod(shape[:axis]) == 1:
            found.append(places)
        else:
            found.append(p.op("Mod", places, size))
            places = p.div(places, size)
    return found[::-1]


@pads("NonZero")
def non_zero(op: Op, p: Padder, x: Padded) -> Padded:
    """Padding keeps the order of the true elements, row by row."""
    require(x.rank and x.dtype is not STRING, "runtimes disagree on it")
    truths = p.masked(x.holding(p.cast(x.value, BOOL)), None, False)
    flags = p.reshape(truths.value, [math.prod(x.capacities)])
    count = counted(p, flags, volume(x.sizes))
    rows = [
        p.reshape(each, [1, p.capacity(count)])
        for each in digits(p, true_places(p, flags, count), x.capacities)
    ]
    return Padded(p.op("Concat", *rows, axis=0) if len(rows) > 1 else rows[0], (x.rank, count))


def _along(op: Op, p: Padder, x: Padded) -> tuple[Padded, int]:
    return (reshaped(p, x, [volume(x.sizes)]), 0) if op.attr("axis") is None else (x, axis_of(op))


@pads("Compress")
def compress(op: Op, p: Padder, x: Padded, condition: Padded) -> Padded:
    x, axis = _along(op, p, x)
    length = p.solver.least(x.sizes[axis], condition.sizes[0])
    flags = p.masked(p.fitted(condition.along(0, length)), None, False).value
    count = counted(p, flags, length)
    return p.taken(x, axis, true_places(p, flags, count), count)


def _compared(p: Padder, x: Padded, axis: int) -> tuple[Value, Value]:
    """For each two slices i and j, whether they are equal, and whether j is before i in lexical order."""
    others = [each for each in range(x.rank) if each != axis]
    rows, length = transposed(p, p.masked(x, others), [axis, *others]), x.capacities[axis]
    width = math.prod(rows.capacities[1:])
    value = rows.value if rows.dtype.is_float else p.cast(rows.value, INT64)
    if width == 1:
        mine, theirs = p.reshape(value, [length, 1]), p.reshape(value, [1, length])
        return p.op("Equal", mine, theirs), p.op("Less", theirs, mine)
    mine, theirs = p.reshape(value, [length, 1, width]), p.reshape(value, [1, length, width])
    weights = p.sub(width, p.iota(width))  # the earlier the difference, the more it weighs
    below, above = (
        p.op("ReduceMax", p.mul(p.cast(p.op("Less", *pair), INT64), weights), axes=[2], keepdims=0)
        for pair in ((theirs, mine), (mine, theirs))
    )
    return p.op("Equal", below, above), p.op("Less", above, below)


@pads("Unique")
def unique(op: Op, p: Padder, x: Padded) -> list[Padded]:
    """By comparing all pairs."""
    require(x.dtype is not STRING, "it compares strings")
    x, axis = _along(op, p, x)
    length, size = x.capacities[axis], x.sizes[axis]
    require(length * math.prod(x.capacities) <= MAX_PAIRS, f"it would compare more than {MAX_PAIRS} pairs")
    true, places = p.op("Less", p.iota(length), p.tensor(size)), p.iota(length)
    equal, before = _compared(p, x, axis)
    equal = p.op("And", equal, true)
    earliest = p.op(
        "ArgMax",
        p.cast(equal, INT64 if length > 2048 else x.dtype if x.dtype.is_float else INT64),
        axis=1,
        keepdims=0,
    )
    firsts = p.op("And", true, p.op("Equal", earliest, places))
    if not op.attr("sorted"):
        before = p.op("Less", places, p.reshape(earliest, [length, 1]))
    ranks, count = p.count(p.op("And", before, firsts), [1]), counted(p, firsts, size)
    chosen = p.op("And", firsts, p.op("Equal", ranks, p.iota(p.capacity(count), 1)))
    sources = p.clip(
        p.op("ReduceMax", p.mul(p.cast(chosen, INT64), places), axes=[1], keepdims=0), 0, length - 1
    )
    counts = p.op("Gather", p.count(equal, [1]), sources)
    return [
        p.taken(x, axis, sources, count),
        Padded(sources, (count,)),
        Padded(ranks, (size,)),
        Padded(counts, (count,)),
    ]
