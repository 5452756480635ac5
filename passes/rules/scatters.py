"""Scatters, as gathers and reductions."""

from __future__ import annotations

import math

import numpy as np

from onnxlower.backend import Cause
from onnxlower.ir import (
    BOOL,
    FLOAT,
    INT32,
    INT64,
    Declined,
    DType,
    Op,
    Trait,
    Value,
    axis_of,
    ops,
    product,
    require,
    static,
)

from ..engine import Builder, rule
from . import bounded
from .facts import counted, counter
from .indexing import row_positions, valid_positions
from .reductions import exactly_reduced
from .sorting import Entries, first_in_order, iota
from .tables import along, index_table, moved, require_room, require_table, with_axis

# Comparing every place with every index takes few ops. Where that table would dwarf the data, the indices are sorted.
_PAIRS_PER_ELEMENT, _FEW_PAIRS = 16, 1 << 20
_REDUCED_BY = {
    "add": ("Add", "ReduceSum"),
    "mul": ("Mul", "ReduceProd"),
    "max": ("Max", "ReduceMax"),
    "min": ("Min", "ReduceMin"),
}


@rule(Trait.SCATTERS, mends=Cause)
def constant_scatter_as_gather(op: Op, b: Builder) -> Value | None:
    """With constant indices, each element of the result has a known source in data or updates."""
    data, indices, updates = op.operands
    if indices.tensor is None or op.attr("reduction", "none") != "none":
        return None
    where, shape = indices.tensor.array(), static(data.shape)
    if op.code == "ScatterND":
        index, shape = list(np.moveaxis(where, -1, 0)), shape[: where.shape[-1]]
    else:
        index = list(ops.indexing.element_index(op, where))
    count, written, row = (
        math.prod(shape),
        np.broadcast(*index).shape if index else (),
        product(data.shape[len(shape) :]),
    )
    require(index, "its index tuples are empty")
    require_table(count)
    sources = bounded.arange(count).reshape(shape)
    try:
        sources[tuple(index)] = count + bounded.arange(math.prod(written)).reshape(written)
    except IndexError:
        raise Declined("an index is out of range") from None
    both = b.concat([b.reshape(data, (count, row)), b.reshape(updates, (math.prod(written), row))], 0)
    return b.reshape(b.op("Gather", both, index_table(b, sources.reshape(-1))), data.shape)


@rule("(ScatterElements | ScatterND)(data, indices, updates, reduction='mean')", mends=Cause, within=4)
def scattered_mean_from_sums(op: Op, data: Value, indices: Value, updates: Value, b: Builder) -> Value:
    """The scattered sum, over a scattered count. An integer mean is rounded down."""
    dtype = data.dtype
    wide = INT64 if dtype.is_integer else dtype if dtype.bits > 16 else FLOAT
    if dtype.is_integer:
        limit = INT64.bounds[1] // (2 * math.prod(static(updates.shape)) + 2)
        require(all(b.range(each).within(-limit, limit) for each in (data, updates)), "its sums may overflow")
    else:
        b.rounds()

    def summed(start: Value, terms: Value) -> Value:
        return b.like(op, start, indices, terms, reduction="add")[0]

    total = summed(b.cast(data, wide), b.cast(updates, wide))
    count = summed(*(b.expand(b.constant(1, wide), each.shape) for each in (data, updates)))
    return b.cast(b.div(b.sub(total, b.op("Mod", total, count)) if dtype.is_integer else total, count), dtype)


def _neutral(reduction: str, dtype: DType) -> float:
    low, high = (-math.inf, math.inf) if dtype.is_float else dtype.bounds
    return {"add": 0, "mul": 1, "max": low, "min": high}[reduction]


def _hits(b: Builder, places: Value, size: int) -> Value:
    """(batch, size, updates): whether each update goes to each place."""
    require_table(size)
    require_room(*places.shape, size)
    return b.op("Equal", with_axis(b, places, 1), bounded.arange(size)[:, None])


def _rows_at(b: Builder, rows: Value, places: Value) -> Value:
    """Of rows (batch, count, ...), for places (batch, n) that count in any type."""
    places, shape = b.cast(places, INT32), (*places.shape, *rows.shape[2:])
    if rows.shape[0] == 1:
        return b.op("Gather", rows, b.reshape(places, places.shape[1:]), axis=1)
    spread = b.expand(b.reshape(places, (*places.shape, *[1] * (rows.rank - 2))), shape)
    return b.op("GatherElements", rows, spread, axis=1)


def _combined_runs(b: Builder, keys: Value, terms: Value, code: str) -> Value:
    """A segmented scan by doubling: the last term of each run of equal keys then holds them all."""
    (count,) = static(keys.shape[1:])
    for by in (1 << power for power in range((count - 1).bit_length())):
        same = b.op("Equal", b.slice(keys, 1, by, count), b.slice(keys, 1, 0, count - by))
        later = b.slice(terms, 1, by, count)
        joined = b.op(
            "Where", with_axis(b, same, 2), b.op(code, b.slice(terms, 1, 0, count - by), later), later
        )
        terms = b.concat([b.slice(terms, 1, 0, by), joined], 1)
    return terms


def _scattered_by_sorting(b: Builder, data: Value, places: Value, updates: Value, reduction: str) -> Value:
    """Sort the updates by place, and let each place find its last one by binary search."""
    (batch, size, _), (_, count) = static(data.shape), static(places.shape)
    dtype = counter(b, 2 * (size + count))
    own = with_axis(b, iota(b, size, dtype), 0)
    unsorted = Entries(b.sub(size, b.cast(places, dtype)), with_axis(b, iota(b, count, dtype), 0))
    keys, turns = first_in_order(b, unsorted, count, count)
    keys, turns = counted(b, b.sub(size, keys), 0, size - 1), counted(b, turns, 0, count - 1)
    last = b.expand(b.constant(0, dtype), (batch, size))
    for step in (1 << power for power in reversed(range((count - 1).bit_length()))):
        further = counted(b, b.op("Min", b.add(last, step), count - 1), 0, count - 1)
        last = counted(
            b, b.op("Where", b.op("Less", own, _rows_at(b, keys, further)), last, further), 0, count - 1
        )
    hit = b.op("Equal", _rows_at(b, keys, last), own)
    if reduction == "none":
        sources = b.op("Where", hit, b.add(_rows_at(b, turns, last), size), own)
        return _rows_at(b, b.concat([data, updates], 1), counted(b, sources, 0, size + count - 1))
    code = _REDUCED_BY[reduction][0]
    totals = _rows_at(b, _combined_runs(b, keys, _rows_at(b, updates, turns), code), last)
    return b.op("Where", with_axis(b, hit, 2), b.op(code, data, totals), data)


def scattered(b: Builder, data: Value, places: Value, updates: Value, reduction: str = "none") -> Value:
    """Of data (batch, size, width), places (batch, count) and updates (batch, count, width). The last update wins."""
    (batch, size, width), count = static(data.shape), static(places.shape)[1]
    require(
        reduction == "none" or (reduction in _REDUCED_BY and data.dtype is not BOOL),
        "its reduction is unknown, or is one of booleans",
    )
    if data.dtype.is_float and reduction in ("add", "mul"):
        b.rounds()
    pairs = size * count * (1 if reduction == "none" else width)
    if pairs > max(_PAIRS_PER_ELEMENT * (size + count) * width, _FEW_PAIRS // batch):
        return _scattered_by_sorting(b, data, places, updates, reduction)
    hits = _hits(b, places, size)
    if reduction == "none":
        dtype = counter(b, size + count)
        last = b.reduce("ReduceMax", b.mul(b.cast(hits, dtype), size + bounded.arange(count)), [2])
        sources = b.cast(b.op("Max", last, bounded.arange(size)[:, None]), INT32)
        both = b.concat([data, updates], 1)
        if batch == 1:
            return b.op("Gather", both, b.reshape(sources, (size,)), axis=1)
        return b.op("GatherElements", both, b.expand(sources, data.shape), axis=1)
    if reduction == "add" and data.dtype.is_float and b.range(updates).finite:
        return b.add(data, b.op("MatMul", b.cast(hits, data.dtype), updates))
    require_room(batch, size, count, width)
    terms = b.op("Where", with_axis(b, hits, 3), with_axis(b, updates, 1), _neutral(reduction, data.dtype))
    combine, reduce_all = _REDUCED_BY[reduction]
    return b.op(combine, data, exactly_reduced(b, reduce_all, terms, 2))


@rule("ScatterND(data, _, updates)", mends=Cause, last_resort=True, within=2)
def scatter_rows_by_comparing(op: Op, data: Value, updates: Value, b: Builder) -> Value:
    """Compare each row's number with every index, to find the updates that reach it."""
    require(0 not in (*data.shape, *updates.shape), "the tensor is empty")
    places, rows = row_positions(b, op)
    count, width = product(places.shape), product(updates.shape[places.rank :])
    operands = (
        b.reshape(data, (1, rows, width)),
        b.reshape(places, (1, count)),
        b.reshape(updates, (1, count, width)),
    )
    return b.reshape(scattered(b, *operands, op.attr("reduction", "none")), data.shape)


@rule("(ScatterElements | Scatter)(data, indices, updates)", mends=Cause, last_resort=True, within=2)
def scatter_elements_by_comparing(op: Op, data: Value, indices: Value, updates: Value, b: Builder) -> Value:
    """Along the axis, compare each position with every index. What the indices do not cover is joined on again."""
    require(0 not in (*data.shape, *updates.shape), "the tensor is empty")
    axis, rests = axis_of(op), []
    for other, (have, used) in enumerate(zip(static(data.shape), static(indices.shape), strict=True)):
        if other != axis and have != used:
            data, rest = b.split(data, other, [used, have - used])
            rests.append((other, rest))
    places = valid_positions(b, indices, static([data.shape[axis]])[0])
    data, places, updates = (moved(b, each, axis, -1) for each in (data, places, updates))
    batch = product(data.shape[:-1])
    made = scattered(
        b,
        b.reshape(data, (batch, data.shape[-1], 1)),
        b.reshape(places, (batch, places.shape[-1])),
        b.reshape(updates, (batch, places.shape[-1], 1)),
        op.attr("reduction", "none"),
    )
    result = moved(b, b.reshape(made, data.shape), -1, axis)
    for other, rest in reversed(rests):
        result = b.concat([result, rest], other)
    return result


def written_from(
    b: Builder, cache: Value, update: Value, starts: Value, axis: int, circular: bool = False
) -> Value:
    """The cache with the update written along an axis, from one start for each item of the batch."""
    size, count = static([cache.shape[axis], update.shape[axis]])
    starts = counted(b, b.cast(b.op("Clip", starts, min=0, max=size), INT32), 0, size)
    offsets = b.sub(
        along(bounded.arange(size), axis, cache.rank),
        b.reshape(starts, (product(starts.shape), *[1] * (cache.rank - 1))),
    )
    offsets = b.op("Mod", offsets, size) if circular else offsets
    places = b.op("Clip", offsets, min=0, max=count - 1)
    if count > 1 and product(starts.shape) == 1:
        update = b.op("Gather", update, b.reshape(places, (size,)), axis=axis)
    elif count > 1:
        update = b.op("GatherElements", update, b.expand(places, cache.shape), axis=axis)
    return b.op("Where", b.op("Equal", places, offsets), update, cache)


@rule("TensorScatter(cache, update, optional(starts), mode=mode)", mends=Cause)
def cache_update_as_choice(
    op: Op, cache: Value, update: Value, starts: Value | None, mode: str, b: Builder
) -> Value:
    """Each position of the cache takes the update's element if one lands there."""
    require(0 not in (*cache.shape, *update.shape), "the tensor is empty")
    starts, circular = starts or b.constant([0], INT64), mode == "circular"
    starts = b.op("Mod", starts, static([cache.shape[axis_of(op)]])[0]) if circular else starts
    return written_from(b, cache, update, starts, axis_of(op), circular)
