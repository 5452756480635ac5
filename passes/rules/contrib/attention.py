"""Fused attention, as matrix products and a softmax. Heads are on the second of four axes throughout."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from onnxlower.backend import Cause
from onnxlower.ir import FLOAT, INT32, Declined, Op, Value, ops, product, require, static

from ...engine import Builder, rule
from .. import bounded
from ..facts import choice, counted
from ..precision import largest
from ..tables import require_table, with_axis


def _by_heads(b: Builder, x: Value, heads: int) -> Value:
    if x.rank == 4:
        return x
    batch, length, packed = x.shape
    return b.transpose(b.reshape(x, (batch, length, heads, static([packed])[0] // heads)), (0, 2, 1, 3))


def _heads_joined(b: Builder, x: Value) -> Value:
    batch, heads, length, width = x.shape
    return b.reshape(b.transpose(x, (0, 2, 1, 3)), (batch, length, heads * width))


def _rotated(b: Builder, x: Value, cosines: Value, sines: Value, interleaved: int) -> Value:
    """x cos + partner sin. The tables broadcast to x, but have one column for each pair."""
    width, half = static([x.shape[3], cosines.shape[3]])
    require(0 < 2 * half <= width, "its tables do not fit its heads")
    turning, outer = b.slice(x, 3, 0, 2 * half), x.shape[:3]
    if interleaved:
        pairs = b.reshape(turning, (*outer, half, 2))
        partners = b.reshape(b.concat(b.split(pairs, 4, [1, 1])[::-1], 4), turning.shape)
        tables = [
            b.concat([with_axis(b, each, 4) for each in pair], 4)
            for pair in ((cosines, cosines), (b.op("Neg", sines), sines))
        ]
        cosines, sines = (b.reshape(each, (*each.shape[:3], 2 * half)) for each in tables)
    else:
        partners = b.concat(b.split(turning, 3, [half, half])[::-1], 3)
        cosines, sines = b.concat([cosines, cosines], 3), b.concat([b.op("Neg", sines), sines], 3)
    turned = b.add(b.mul(turning, cosines), b.mul(partners, sines))
    return turned if 2 * half == width else b.concat([turned, b.slice(x, 3, 2 * half, width)], 3)


def _angles(b: Builder, tables: Sequence[Value], places: Value) -> list[Value]:
    """The rows of the cosines and sines for (batch, length) positions."""
    return [with_axis(b, b.op("Gather", table, places), 1) for table in tables]


def _counting_from(b: Builder, starts: Value, length: int, most: int) -> Value:
    """(batch, length): each start, and the positions after it."""
    return counted(b, b.add(b.reshape(starts, (product(starts.shape), 1)), bounded.arange(length)), 0, most)


@rule(
    "com.microsoft.RotaryEmbedding(x, places, cosines, sines, interleaved=interleaved)",
    mends=Cause,
    rounds=True,
    within=4,
    ignores="is_packed_batching",
)
def rotary_embedding_spelled_out(
    op: Op, x: Value, places: Value, cosines: Value, sines: Value, interleaved: int, b: Builder
) -> Value:
    """Look up the angles, and turn each pair of a head by its own."""
    (rows, columns), heads, turning = (
        static(cosines.shape),
        op.attr("num_heads"),
        op.attr("rotary_embedding_dim"),
    )
    require(turning in (0, 2 * columns), "its tables do not fit the width that it turns")
    split = _by_heads(b, x, heads or static(x.shape[-1:])[0] // (2 * columns))
    require(turning or split.shape[3] == 2 * columns, "its tables do not fit its heads")
    if places.rank < 2:  # one number is the position of the first token
        places = _counting_from(
            b, counted(b, b.cast(places, INT32), 0, rows - 1), static(split.shape[2:3])[0], rows - 1
        )
    turned = _rotated(b, split, *_angles(b, (cosines, sines), places), interleaved)  # type: ignore[call-arg, arg-type]
    return turned if x.rank == 4 else _heads_joined(b, turned)


def _scores(b: Builder, op: Op, queries: Value, keys: Value) -> Value:
    """Heads that share their keys become rows of one product, so that no key is repeated."""
    batch, heads, length, width = queries.shape
    shared = static(keys.shape[1:2])[0]
    scaled = b.mul(queries, op.attr("scale") or 1 / math.sqrt(static([width])[0]))
    rows = b.reshape(scaled, (batch, shared, static([heads])[0] // shared * length, width))
    return b.reshape(
        b.op("MatMul", rows, b.transpose(keys, (0, 1, 3, 2))), (batch, heads, length, keys.shape[2])
    )


def _mixed(b: Builder, weights: Value, values: Value) -> Value:
    (batch, heads, length, total), shared = weights.shape, static(values.shape[1:2])[0]
    rows = b.reshape(weights, (batch, shared, static([heads])[0] // shared * length, total))
    return _heads_joined(b, b.reshape(b.op("MatMul", rows, values), (batch, heads, length, values.shape[3])))


def _softmax(b: Builder, scores: Value) -> Value:
    return b.op("Softmax", scores, axis=3)


def _padding(b: Builder, op: Op, mask: Value, scores: Value) -> Value:
    """What a mask adds to the scores: lengths; ends and then starts; or ones and zeros."""
    batch, total = static([scores.shape[0], scores.shape[3]])
    if mask.rank == 1:
        require(mask.shape[0] in (batch, 2 * batch), "its mask has neither one nor two numbers for each item")
        ends, *starts = (
            b.reshape(b.slice(mask, 0, n, n + batch), (batch, 1, 1, 1))
            for n in range(0, static(mask.shape)[0], batch)
        )
        kept = b.op("Less", bounded.arange(total), ends)
        kept = (
            b.op("And", kept, b.op("Not", b.op("Less", bounded.arange(total), *starts))) if starts else kept
        )
    else:
        require(mask.rank < 4 and mask.shape[-1] == total, "its mask does not have one entry for each key")
        kept = b.op("Less", 0, b.reshape(mask, (mask.shape[0], 1, product(mask.shape[1:-1]), total)))
    return choice(b, kept, 0, op.attr("mask_filter_value"), scores.dtype)


def _attended(b: Builder, op: Op, parts: Sequence[Value], mask: Value | None, bias: Value | None) -> Value:
    queries, keys, values = parts
    scores, _ = _scores(b, op, queries, keys), op.attr("mask_filter_value")
    length, total = static(scores.shape[2:])
    added = _padding(b, op, mask, scores) if mask else None
    if op.attr("unidirectional") and length > 1:
        require_table(length * total)
        seen, lowest = np.tri(length, total, total - length, dtype=bool), -largest(b, scores)
        added = (
            b.op("Where", seen, added, lowest)
            if added
            else b.constant(np.where(seen, 0, lowest), scores.dtype)
        )
    for each in filter(None, (bias, added)):
        scores = b.add(scores, each)
    return _mixed(b, _softmax(b, scores), values)


def _projected_attention(
    b: Builder, op: Op, projected: Value, mask: Value | None, past: Value | None, bias: Value | None
) -> list[Value]:
    widths = static(ops.contrib.attention.projected_widths(op))
    queries, *new = (_by_heads(b, each, op.attr("num_heads")) for each in b.split(projected, 2, widths))
    if past is not None:
        old = [b.reshape(each, past.shape[1:]) for each in b.split(past, 0, [1, 1])]
        new = [b.concat(pair, 2) for pair in zip(old, new, strict=True)]
    present = [b.concat([with_axis(b, each, 0) for each in new], 0)] if len(op.results) > 1 else []
    return [_attended(b, op, (queries, *new), mask, bias), *present]


@rule(
    "com.microsoft.Attention(x, weights, optional(shift), optional(mask), optional(past), optional(bias))",
    mends=Cause,
    rounds=True,
    within=8,
)
def attention_spelled_out(
    op: Op,
    x: Value,
    weights: Value,
    shift: Value | None,
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
    b: Builder,
) -> list[Value]:
    """Project to queries, keys and values, and attend."""
    projected = b.op("MatMul", x, weights)
    return _projected_attention(b, op, b.add(projected, shift) if shift else projected, mask, past, bias)


@rule("com.microsoft.QAttention", mends=Cause, rounds=True, within=8)
def quantized_attention_spelled_out(op: Op, b: Builder) -> list[Value]:
    """The same, with a projection of integers."""
    x, weights, shift, x_scale, scale = op.operands[:5]
    projected = b.op(
        "com.microsoft.MatMulIntegerToFloat",
        x,
        weights,
        x_scale,
        scale,
        op.optional(6),
        op.optional(7),
        shift,
    )
    return _projected_attention(b, op, projected, op.optional(5), op.optional(8), None)


@rule(
    "com.microsoft.MultiHeadAttention(queries, keys, values, optional(shift), optional(mask), optional(bias), ...)",
    mends=Cause,
    rounds=True,
    within=8,
)
def multi_head_attention_spelled_out(
    op: Op,
    queries: Value,
    keys: Value,
    values: Value,
    shift: Value | None,
    mask: Value | None,
    bias: Value | None,
    b: Builder,
) -> list[Value]:
    """Add the biases, join the cache, and attend. Keys that come by heads are a cache already, and get no bias."""
    parts, start = [], 0
    require(queries.rank == 3, "its queries, keys and values are packed")
    require(
        queries.shape[1] == keys.shape[1] or not op.attr("unidirectional"),
        "runtimes disagree on causal cross-attention",
    )
    for x in (queries, keys, values):
        width = static([x.shape[2] if x.rank == 3 else x.shape[1] * x.shape[3]])[0]
        x = b.add(x, b.slice(shift, 0, start, start + width)) if shift and x.rank == 3 else x
        parts.append(_by_heads(b, x, op.attr("num_heads")))
        start += width
    for slot, part in ((6, 1), (7, 2)):
        if past := op.optional(slot):
            parts[part] = b.concat([past, parts[part]], 2)
    return [_attended(b, op, parts, mask, bias), *parts[1:]]


def _room(b: Builder, op: Op) -> tuple[int, int]:
    """The length of the cache that comes in, and of the one that goes out."""
    past, total = op.optional(3), b.range(ops.contrib.declaring.operand(op, 6))
    old = static(past.shape[2:3])[0] if past else 0
    if total.low != total.high and total.high > old:
        raise Declined(
            "its total length, and so the size of its cache, is not known",
            "pin the shape of the mask, or --fix the length",
        )
    return old, max(old, int(total.high))


def _appended(b: Builder, past: Value | None, new: Value, starts: Value, room: int) -> Value:
    """The first `starts` entries of the cache, then the new ones, then zeros."""
    (batch, heads, length, width), old = static(new.shape), static(past.shape[2:3])[0] if past else 0
    if room == length and b.range(starts).high == 0:
        return new
    places, starts = bounded.arange(room), b.reshape(starts, (batch, 1))
    written = b.add(b.op("Min", b.sub(places, starts), length), old)
    sources = counted(
        b, b.op("Where", b.op("Less", places, starts), b.constant(places, INT32), written), 0, old + length
    )
    blank = b.expand(b.constant(0, new.dtype), (batch, heads, 1, width))
    rows = b.concat([past, new, blank] if past and old else [new, blank], 2)
    if batch == 1:
        return b.op("Gather", rows, b.reshape(sources, (room,)), axis=2)
    flat = b.add(
        with_axis(b, sources, 1), bounded.arange(batch * heads).reshape(batch, heads, 1) * (old + length + 1)
    )
    return b.op("Gather", b.reshape(rows, (batch * heads * (old + length + 1), width)), flat)


def _slides_over_padding(op: Op) -> bool:
    """In onnxruntime's fast kernel, the window of a padded query moves on, and may be empty. In the other it stops."""
    plain = not op.attr("softcap") and op.attr("smooth_softmax") != 1 and op.optional(11) is None
    return plain and op.input.dtype is FLOAT and op.attr("local_window_size") > 0 and op.input.shape[1] != 1


def _visible(b: Builder, op: Op, steps: Value, lasts: Value, room: int) -> Value:
    """(batch, 1, length, room). A query sees the keys up to its own, and no padding; with a window, only the last few."""
    own, places = with_axis(b, with_axis(b, steps, 1), 3), bounded.arange(room)
    real = b.op("Min", own, b.reshape(lasts, (lasts.shape[0], 1, 1, 1)))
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
        return _softmax(b, scores)
    logits = b.reshape(sink, (1, heads, 1, 1)) if sink else b.constant(0, scores.dtype)
    return b.slice(
        _softmax(b, b.concat([scores, b.expand(logits, (batch, heads, length, 1))], 3)), 3, 0, room
    )


@rule(
    "com.microsoft.GroupQueryAttention(x, ...)",
    mends=Cause,
    rounds=True,
    within=8,
    ignores="rotary_interleaved input7 input8 input9",
)
def grouped_attention_spelled_out(op: Op, x: Value, b: Builder) -> list[Value]:
    """Rotate, write into the cache after the tokens that each item has so far, and attend to what is then there."""
    heads, shared, operand = (
        op.attr("num_heads"),
        op.attr("kv_num_heads"),
        partial(ops.contrib.declaring.operand, op),
    )
    batch, length, width = static([*x.shape[:2], ops.contrib.attention.head_width(op)])
    packed = (
        b.split(x, 2, [count * width for count in (heads, shared, shared)])
        if op.optional(1) is None
        else [x, operand(1), operand(2)]
    )
    queries, keys, values = (
        _by_heads(b, *pair) for pair in zip(packed, (heads, shared, shared), strict=True)
    )
    old, room = _room(b, op)
    require(
        all(each.dtype is x.dtype for each in op.results) and room >= length,
        "its cache is quantized, or too short",
    )
    lasts = b.reshape(b.op("Clip", operand(5), min=0, max=room - 1), (batch,))
    most = min(old, room - length)
    starts = (
        b.op("Clip", b.sub(lasts, length - 1), min=0, max=most) if most else b.constant([0] * batch, INT32)
    )
    steps = _counting_from(b, starts, length, most + length - 1)
    if op.attr("do_rotary"):
        require(
            not op.optional(9) or b.range(operand(6)).low > length or length == 1,
            "runtimes disagree on the positions of a prompt",
        )
        cosines, sines = _angles(b, (operand(7), operand(8)), op.optional(9) or steps)
        queries, keys = (
            _rotated(b, each, cosines, sines, op.attr("rotary_interleaved")) for each in (queries, keys)
        )
    keys, values = (
        _appended(b, op.optional(slot), new, starts, room) for slot, new in ((3, keys), (4, values))
    )
    scores = _scores(b, op, queries, keys)
    if cap := op.attr("softcap"):
        scores = b.mul(b.op("Tanh", b.div(scores, cap)), cap)
    if bias := op.optional(10):
        scores = b.add(scores, b.op("Pad", bias, pads=[0] * 7 + [room - static(bias.shape)[3]]))
    visible = _visible(b, op, steps, lasts, room)
    weights = _with_sink(b, op, b.add(scores, choice(b, visible, 0, -largest(b, x), x.dtype)))
    weights = b.mul(weights, b.cast(visible, x.dtype)) if _slides_over_padding(op) else weights
    return [_mixed(b, weights, values), keys, values]
