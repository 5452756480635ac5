"""ArgMax, ArgMin and TopK, by comparisons. Of equal elements the first wins, as the standard has it."""

from __future__ import annotations

import math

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


def _order_by_network(b: Builder, keys: Value, turns: Value, length: int, count: int) -> Value:
    order = first_in_order(b, Entries(keys, turns), count, 2 * length).turns
    return b.sub(order, b.mul(flag(b, "Less", length - 1, order, order.dtype), length))


@rule("TopK(x)", last_resort=True, ignores="sorted")
def top_by_sorting(op: Op, x: Value, b: Builder) -> list[Value]:
    """Rank a short axis by comparing every pair, and sort a long one in a network of log^2 stages."""
    axis, rows = axis_of(op), moved(b, x, axis_of(op), -1)
    length, count = static([x.shape[axis], op.output.shape[axis]])
    require(count, "it picks nothing")
    flat = b.reshape(rows, (product(rows.shape[:-1]), length))
    keys, largest = without_nan(b, flat, math.inf), op.attr("largest", 1)
    turns = with_axis(b, iota(b, length, counter(b, 2 * length)), 0)  # of equal keys, the lower turn wins
    if keys is not flat:  # a NaN counts as above infinity
        turns = b.add(
            turns, choice(b, b.op("Equal", flat, flat), length * largest, length * (1 - largest), turns.dtype)
        )
    keys = keys if largest else in_reverse_order(b, keys)
    order = (
        _order_by_pairs
        if length <= min(MAX_COMPARED_IN_PAIRS, _PAIRS_PER_PICK * count)
        else _order_by_network
    )(b, keys, turns, length, count)
    order = counted(b, order, 0, length - 1)
    values = b.op("GatherElements", flat, b.cast(order, INT32), axis=1)
    values, order = (
        moved(b, b.reshape(each, (*rows.shape[:-1], count)), -1, axis) for each in (values, order)
    )
    return [values, b.cast(order, INT64)]
