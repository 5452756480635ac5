"""ArgMax, ArgMin and TopK, by comparisons. Of equal elements the first wins, as the standard has it."""

from __future__ import annotations

import math
from collections.abc import Callable

from onnxlower.backend import Cause
from onnxlower.ir import INT32, INT64, Op, Value, axis_of, product, require, static

from ..engine import Builder, rule
from . import bounded
from .extremes import in_reverse_order
from .facts import choice, counted, counter, flag, without_nan
from .sorting import Entries, first_in_order, iota
from .tables import moved, require_room, with_axis

# Up to this length, and so many elements for each that is picked, every pair is compared. Beyond, a network sorts.
MAX_COMPARED_IN_PAIRS, _PAIRS_PER_PICK = 512, 32
# From the keys and turns of rows, their length and a count, to the places of the first so many.
Ordering = Callable[[Builder, Value, Value, int, int], Value]


@rule("ArgMin(x)")
def least_as_greatest(op: Op, x: Value, b: Builder) -> Value:
    """Where the negation is greatest."""
    return b.op("ArgMax", in_reverse_order(b, x), **op.attrs)


@rule("ArgMax(x)", mends=Cause.OP)
def greatest_as_least(op: Op, x: Value, b: Builder) -> Value:
    """Where the negation is least."""
    return b.op("ArgMin", in_reverse_order(b, x), **op.attrs)


@rule("ArgMax", "ArgMin")
def position_by_comparing(op: Op, b: Builder) -> Value:
    """The extreme of the positions at which the extreme is reached."""
    x, axis, last = op.input, axis_of(op), op.attr("select_last_index")
    (length,) = static(x.shape[axis : axis + 1])
    hit = flag(b, "Equal", x, b.reduce(f"Reduce{op.code[3:]}", x, [axis]), counter(b, length))
    ranks = b.reshape(iota(b, length, hit.dtype), (length, *[1] * (x.rank - axis - 1)))
    ranks = ranks if last else b.sub(length - 1, ranks)
    best = b.reduce("ReduceMax", b.mul(hit, ranks), [axis], bool(op.attr("keepdims")))
    return b.carries(best if last else b.sub(length - 1, best), op.output)


@rule("TopK(x, largest=0)", mends=Cause.FORM)
def smallest_as_largest(op: Op, x: Value, b: Builder) -> list[Value]:
    """The largest of the negation. A NaN stays last."""
    keys = without_nan(b, x, math.inf)
    values, places = b.like(op, in_reverse_order(b, keys), *op.inputs[1:], largest=None)
    if keys is x:
        return [in_reverse_order(b, values), places]
    return [b.op("GatherElements", x, places, axis=axis_of(op)), places]


@rule("TopK(x)", ignores="sorted")
def top_one_as_position(op: Op, x: Value, b: Builder) -> list[Value] | None:
    """The best element is the one that ArgMax finds. A NaN counts as infinite."""
    axis, extreme = axis_of(op), "Max" if op.attr("largest", 1) else "Min"
    if op.output.shape[axis] != 1:
        return None
    keys = without_nan(b, x, math.inf)
    place = b.op(f"Arg{extreme}", keys, axis=axis)
    if keys is x and not b.range(x).may_be_negative_zero:
        return [b.reduce(f"Reduce{extreme}", x, [axis]), place]
    return [b.op("GatherElements", x, place, axis=axis), place]


def _ranks(b: Builder, keys: Value, turns: Value, length: int) -> Value:
    """For each element of each row, how many come before it in the order."""
    own, others = with_axis(b, keys, 2), with_axis(b, keys, 1)
    dtype = turns.dtype
    earlier = b.mul(
        flag(b, "Equal", own, others, dtype),
        flag(b, "Less", with_axis(b, turns, 1), with_axis(b, turns, 2), dtype),
    )
    ranks = b.reduce("ReduceSum", b.add(flag(b, "Less", own, others, dtype), earlier), [2], keep=False)
    return counted(b, ranks, 0, length - 1)


def _order_by_pairs(b: Builder, keys: Value, turns: Value, length: int, count: int) -> Value:
    dtype = turns.dtype
    require_room(keys.shape[0], length, length)
    hit = flag(
        b, "Equal", with_axis(b, _ranks(b, keys, turns, length), 1), bounded.arange(count)[:, None], dtype
    )
    return b.reduce("ReduceSum", b.mul(hit, bounded.arange(length)), [2], keep=False)


def _place(b: Builder, turns: Value, length: int) -> Value:
    """Each element has one of two turns, which are `length` apart."""
    return counted(
        b, b.sub(turns, b.mul(flag(b, "Less", length - 1, turns, turns.dtype), length)), 0, length - 1
    )


def _order_by_network(b: Builder, keys: Value, turns: Value, length: int, count: int) -> Value:
    return _place(b, first_in_order(b, Entries(keys, turns), count, 2 * length).turns, length)


def _greatest(b: Builder, rows: Value, count: int) -> Value:
    values, places = b.multi("TopK", 2, rows, k=count, axis=1)
    b.discard(places)
    return values


def _order_by_values(b: Builder, keys: Value, turns: Value, length: int, count: int) -> Value:
    """The last key that is picked decides who is in. Their claims are distinct, and tell their turns."""
    last, span, dtype = b.slice(_greatest(b, keys, count), 1, count - 1, count), 2 * length, turns.dtype
    above, tied = flag(b, "Less", last, keys, dtype), flag(b, "Equal", last, keys, dtype)
    claims = b.add(b.mul(b.add(above, tied), b.sub(span, turns)), b.mul(above, span))
    picked = counted(b, _greatest(b, counted(b, claims, 0, 2 * span), count), 1, 2 * span)
    theirs = b.sub(b.add(b.mul(flag(b, "Less", span, picked, dtype), span), span), picked)
    places = _place(b, theirs, length)
    among = _order_by_pairs(b, _picked(b, keys, places), theirs, count, count)
    return _picked(b, places, counted(b, among, 0, count - 1))


def _picked(b: Builder, rows: Value, places: Value) -> Value:
    return b.op("GatherElements", rows, b.cast(places, INT32), axis=1)


def _top(op: Op, b: Builder, ordering: Ordering, counts_to: int) -> list[Value]:
    """The ordering counts up to so many times the length."""
    x, axis = op.input, axis_of(op)
    rows, (length, count) = moved(b, x, axis, -1), _sizes(op)
    require(count, "it picks nothing")
    flat = b.reshape(rows, (product(rows.shape[:-1]), length))
    keys, largest = without_nan(b, flat, math.inf), op.attr("largest", 1)
    # Of equal keys, the lower turn wins.
    turns = with_axis(b, iota(b, length, counter(b, counts_to * length)), 0)
    if keys is not flat:  # a NaN counts as above infinity
        turns = b.add(
            turns, choice(b, b.op("Equal", flat, flat), length * largest, length * (1 - largest), turns.dtype)
        )
    keys = keys if largest else in_reverse_order(b, keys)
    order = counted(b, ordering(b, keys, turns, length, count), 0, length - 1)
    values, order = (
        moved(b, b.reshape(each, (*rows.shape[:-1], count)), -1, axis)
        for each in (_picked(b, flat, order), order)
    )
    return [values, b.cast(order, INT64)]


def _sizes(op: Op) -> tuple[int, ...]:
    return static(each.shape[axis_of(op)] for each in (op.input, op.output))


@rule("TopK", mends=Cause.FORM, ignores="sorted")
def top_with_ordered_ties(op: Op, b: Builder) -> list[Value] | None:
    """By the values of two TopKs, for a target whose positions of equal elements come in any order."""
    refused = not b.refusals or any(
        each.role == "Indices" and each.cause is Cause.FORM for each in b.refusals
    )
    return _top(op, b, _order_by_values, 4) if refused and b.is_read(op.results[-1]) else None


@rule("TopK", last_resort=True, ignores="sorted")
def top_by_sorting(op: Op, b: Builder) -> list[Value]:
    """Rank a short axis by comparing every pair, and sort a long one in a network of log^2 stages."""
    length, count = _sizes(op)
    is_short = length <= min(MAX_COMPARED_IN_PAIRS, _PAIRS_PER_PICK * count)
    return _top(op, b, _order_by_pairs if is_short else _order_by_network, 2)
