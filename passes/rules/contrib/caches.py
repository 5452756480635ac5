"""GroupQueryAttention, which keeps a cache of its own: one that grows, a buffer, a window, or another layer's."""

from __future__ import annotations

from typing import NamedTuple

from onnxlower.backend import Cause
from onnxlower.ir import FLOAT, INT32, Declined, Op, Value, ops, require, static

from ...engine import Builder, rule
from .. import bounded
from ..facts import choice, counted
from ..precision import largest
from ..tables import with_axis
from .heads import angles, attention_scores, by_heads, counting_from, rotated, weighed_values

operand, resident_rows = ops.contrib.declaring.operand, ops.contrib.attention.resident_rows


def _room(b: Builder, op: Op) -> tuple[int, int]:
    """The length of the cache that comes in, and of the one that goes out."""
    past, total = op.optional(3), b.range(operand(op, 6))
    old = static(past.shape[2:3])[0] if past else 0
    if total.low != total.high and total.high > old:
        raise Declined(
            "its total length, and so the size of its cache, is not known",
            "pin the shape of the mask, or --fix the length",
        )
    return old, max(old, int(total.high))


def _appended(b: Builder, past: Value | None, new: Value | None, starts: Value, room: int) -> Value:
    """The first `starts` entries of the cache, then the new ones, then zeros."""
    given = [each for each in (past, new) if each and each.shape[2] != 0]
    old, length = (static(each.shape[2:3])[0] if each else 0 for each in (past, new))
    batch, heads, _, width = static(given[0].shape)
    if new and room == length and b.range(starts).high == 0:
        return new
    if past and not new and b.range(starts).low == room:
        return past
    places, starts = bounded.arange(room), b.reshape(starts, (batch, 1))
    written = b.add(b.op("Min", b.sub(places, starts), length), old)
    sources = counted(
        b, b.op("Where", b.op("Less", places, starts), b.constant(places, INT32), written), 0, old + length
    )
    blank = b.expand(b.constant(0, given[0].dtype), (batch, heads, 1, width))
    rows = b.concat([*given, blank], 2)
    if batch == 1:
        found = b.op("Gather", rows, b.reshape(sources, (room,)), axis=2)
    else:
        found = _rows_of_each_sample(b, rows, sources)
    lacks_it = any(each.cause is not Cause.LAYOUT for each in b.refusals_of(found))
    if not (lacks_it and past and new and length == 1 and old == room):
        return found
    # A step of decoding needs no lookup.
    steps, start = places.reshape(1, 1, room, 1), b.reshape(starts, (batch, 1, 1, 1))
    rest = b.op("Where", b.op("Equal", steps, start), new, b.constant(0, new.dtype))
    return b.op("Where", b.op("Less", steps, start), past, rest)


def _rows_of_each_sample(b: Builder, cache: Value, sources: Value) -> Value:
    """`sources` has a list of rows for each sample, which all its heads share."""
    batch, heads, rows, width = static(cache.shape)
    flat = b.add(with_axis(b, sources, 1), bounded.arange(batch * heads).reshape(batch, heads, 1) * rows)
    return b.op("Gather", b.reshape(cache, (batch * heads * rows, width)), flat)


def _slides_over_padding(op: Op) -> bool:
    """In onnxruntime's fast kernel, the window of a padded query moves on, and may be empty. In the other it stops."""
    plain = not op.attr("softcap") and op.attr("smooth_softmax") != 1 and op.optional(11) is None
    return plain and op.input.dtype is FLOAT and op.attr("local_window_size") > 0 and op.input.shape[1] != 1


def _visible(b: Builder, op: Op, steps: Value, lasts: Value, room: int) -> Value:
    """(batch, 1, length, room). A query sees the keys up to its own, and no padding; with a window, only the last few."""
    own, places = with_axis(b, with_axis(b, steps, 1), 3), bounded.arange(room)
    last = b.reshape(lasts, (lasts.shape[0], 1, 1, 1))
    real = b.op("Min", own, last) if op.attr("causal") else last
    hidden = b.op("Less", real, places)
    if (window := op.attr("local_window_size")) > 0:
        hidden = b.op(
            "Or", hidden, b.op("Less", places + window - 1, own if _slides_over_padding(op) else real)
        )
    require(window, "runtimes disagree on a window of 0")
    return b.op("Not", hidden)


def _with_sink(b: Builder, op: Op, scores: Value) -> Value:
    """The softmax, with one more logit for each head that takes weight but has no value."""
    sink, (batch, heads, length, room) = op.optional(11), static(scores.shape)
    if op.attr("smooth_softmax") != 1 and sink is None:
        return b.op("Softmax", scores, axis=3)
    logits = b.reshape(sink, (1, heads, 1, 1)) if sink else b.constant(0, scores.dtype)
    return b.slice(
        b.op("Softmax", b.concat([scores, b.expand(logits, (batch, heads, length, 1))], 3), axis=3),
        3,
        0,
        room,
    )


class _Places(NamedTuple):
    """For each item of the batch, in the rows that the queries attend to."""

    room: int
    starts: Value  # of the new keys
    steps: Value  # (batch, length): of the queries
    lasts: Value
    positions: Value  # of the queries in the whole sequence
    dropped: Value | None = None  # how many rows a window then gives up


def _in_a_whole_cache(b: Builder, op: Op, batch: int, length: int, shares: bool) -> _Places:
    old, room = _room(b, op)
    require(room >= length and (not shares or room == old), "its cache is too short")
    lasts = b.reshape(b.op("Clip", operand(op, 5), min=0, max=room - 1), (batch,))
    most = min(old, room - length)
    starts = (
        b.op("Clip", b.sub(lasts, length - 1), min=0, max=most) if most else b.constant([0] * batch, INT32)
    )
    steps = counting_from(b, starts, length, most + length - 1)
    return _Places(room, b.add(lasts, 1) if shares else starts, steps, lasts, steps)


def _in_a_window(b: Builder, op: Op, batch: int, length: int) -> _Places:
    """The new keys follow the rows that are there, and only then are the oldest dropped."""
    (rows,), window, longest = (
        static(operand(op, 3).shape[2:3]),
        op.attr("local_window_size"),
        b.range(operand(op, 6)).high,
    )
    require(
        0 < window <= rows and op.optional(10) is None, "its window does not fit its cache, or it has a bias"
    )
    totals = b.add(
        b.reshape(b.op("Clip", operand(op, 5), min=0, max=min(longest, INT32.bounds[1]) - 1), (batch,)), 1
    )
    before = b.op("Max", b.sub(totals, length), 0)
    starts, kept = (counted(b, resident_rows(b, each, rows, window), 0, rows) for each in (before, totals))
    filled = counted(b, b.add(starts, b.op("Min", totals, length)), 1, rows + length)
    steps, positions = (
        counting_from(b, starts, length, rows + length - 1),
        counting_from(b, before, length, int(longest) + length),
    )
    return _Places(
        rows + length,
        starts,
        steps,
        b.sub(filled, 1),
        positions,
        counted(b, b.sub(filled, kept), 0, rows + length),
    )


def _window_kept(b: Builder, x: Value, dropped: Value, rows: int) -> Value:
    (room,) = static(x.shape[2:3])
    return _rows_of_each_sample(b, x, b.op("Min", counting_from(b, dropped, rows, room + rows), room - 1))


def _parts(b: Builder, op: Op, shares: bool) -> list[Value]:
    """The queries, and the new keys and values if there are any."""
    counts, (width,) = (
        [op.attr("num_heads"), *[op.attr("kv_num_heads")] * 2],
        static([ops.contrib.attention.head_width(op)]),
    )
    if op.optional(1) is None:
        packed = b.split(op.input, 2, [count * width for count in counts])
    else:
        packed = [op.input] if shares else [op.input, operand(op, 1), operand(op, 2)]
    return [by_heads(b, *pair) for pair in zip(packed, counts, strict=False)]


def _weights(b: Builder, op: Op, scores: Value, places: _Places) -> Value:
    if cap := op.attr("softcap"):
        scores = b.mul(b.op("Tanh", b.div(scores, cap)), cap)
    if bias := op.optional(10):
        scores = b.add(scores, b.op("Pad", bias, pads=[0] * 7 + [places.room - static(bias.shape)[3]]))
    visible = _visible(b, op, places.steps, places.lasts, places.room)
    weights = _with_sink(b, op, b.add(scores, choice(b, visible, 0, -largest(b, scores), scores.dtype)))
    return b.mul(weights, b.cast(visible, scores.dtype)) if _slides_over_padding(op) else weights


@rule(
    "com.microsoft.GroupQueryAttention(x, ...)",
    mends=Cause,
    rounds=True,
    within=8,
    ignores="rotary_interleaved input2 input7 input8 input9",
)
def grouped_attention_spelled_out(op: Op, x: Value, b: Builder) -> list[Value]:
    """Rotate, write into the cache after the tokens that each item has so far, and attend to what is then there."""
    (batch, length), shares = static(x.shape[:2]), ops.contrib.attention.shares_a_cache(op)
    require(all(each.dtype is x.dtype for each in op.results), "its cache is quantized")
    require(not shares or not op.attr("sliding_window_cache"), "it reads the window of another layer")
    places = (
        _in_a_window(b, op, batch, length)
        if op.attr("sliding_window_cache")
        else _in_a_whole_cache(b, op, batch, length, shares)
    )
    parts = _parts(b, op, shares)
    if op.attr("do_rotary"):
        known = not op.optional(9) or b.range(operand(op, 6)).low > length or length == 1
        require(known, "runtimes disagree on the positions of a prompt")
        cosines, sines = angles(b, (operand(op, 7), operand(op, 8)), op.optional(9) or places.positions)
        parts[:2] = [rotated(b, each, cosines, sines, op.attr("rotary_interleaved")) for each in parts[:2]]
    news = [None, None] if shares else parts[1:]
    caches = [
        _appended(b, op.optional(slot), new, places.starts, places.room) for slot, new in enumerate(news, 3)
    ]
    mixed = weighed_values(
        b, _weights(b, op, attention_scores(b, op, parts[0], caches[0]), places), caches[1]
    )
    if places.dropped is not None:
        caches = [_window_kept(b, each, places.dropped, places.room - length) for each in caches]
    return [mixed, *caches]
