"""Fused attention, as matrix products and a softmax."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxlower.backend import Cause
from onnxlower.ir import INT32, Dim, Op, Value, is_static, ops, product, require, static

from ...engine import Builder, rule
from .. import bounded
from ..facts import choice, counted
from ..precision import largest
from ..tables import require_table, with_axis
from .heads import angles, attention_scores, by_heads, counting_from, heads_joined, rotated, weighed_values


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
    split = by_heads(b, x, heads or static(x.shape[-1:])[0] // (2 * columns))
    require(turning or split.shape[3] == 2 * columns, "its tables do not fit its heads")
    if places.rank < 2:  # one number is the position of the first token
        places = counting_from(
            b, counted(b, b.cast(places, INT32), 0, rows - 1), static(split.shape[2:3])[0], rows - 1
        )
    turned = rotated(b, split, *angles(b, (cosines, sines), places), interleaved)  # type: ignore[call-arg, arg-type]
    return turned if x.rank == 4 else heads_joined(b, turned)


def _positions(b: Builder, count: Dim) -> Value:
    if isinstance(count, int):
        return b.constant(bounded.arange(count), INT32)
    return b.cast(b.op("Range", 0, b.reshape(b.shape_operand([count]), ()), 1), INT32)


def _padding(b: Builder, op: Op, mask: Value, scores: Value) -> Value:
    """What a mask adds to the scores: lengths; ends and then starts; or ones and zeros."""
    batch, total = scores.shape[0], scores.shape[3]
    if mask.rank == 1:
        require(mask.shape[0] in (batch, 2 * batch), "its mask has neither one nor two numbers for each item")
        halves = [mask] if mask.shape[0] == batch else b.split(mask, 0, static([batch, batch]))
        (ends, *starts), places = (b.reshape(each, (batch, 1, 1, 1)) for each in halves), _positions(b, total)
        kept = b.op("Less", places, ends)
        kept = b.op("And", kept, b.op("Not", b.op("Less", places, *starts))) if starts else kept
    else:
        fits = mask.shape[-1] == total or not is_static([mask.shape[-1], total])
        require(mask.rank < 4 and fits, "its mask does not have one entry for each key")
        kept = b.op("Less", 0, b.reshape(mask, (mask.shape[0], 1, product(mask.shape[1:-1]), mask.shape[-1])))
    return choice(b, kept, 0, op.attr("mask_filter_value"), scores.dtype)


def _causal(b: Builder, length: Dim, total: Dim) -> Value:
    """Whether each query sees each key, of which the last is the last query's own."""
    if isinstance(length, int) and isinstance(total, int):
        require_table(length * total)
        return b.constant(np.tri(length, total, total - length, dtype=bool))
    earlier = b.cast(b.sub(b.shape_operand([total]), b.shape_operand([length])), INT32)
    return b.op(
        "Not", b.op("Less", with_axis(b, b.add(_positions(b, length), earlier), 1), _positions(b, total))
    )


def _attended(b: Builder, op: Op, parts: Sequence[Value], mask: Value | None, bias: Value | None) -> Value:
    queries, keys, values = parts
    scores, _ = attention_scores(b, op, queries, keys), op.attr("mask_filter_value")
    length, total = scores.shape[2:]
    added = _padding(b, op, mask, scores) if mask else None
    if op.attr("unidirectional") and length != 1:
        added = b.op(
            "Where", _causal(b, length, total), added or b.constant(0, scores.dtype), -largest(b, scores)
        )
    for each in filter(None, (bias, added)):
        scores = b.add(scores, each)
    return weighed_values(b, b.op("Softmax", scores, axis=3), values)


def _projected_attention(
    b: Builder, op: Op, projected: Value, mask: Value | None, past: Value | None, bias: Value | None
) -> list[Value]:
    widths = static(ops.contrib.attention.projected_widths(op))
    queries, *new = (by_heads(b, each, op.attr("num_heads")) for each in b.split(projected, 2, widths))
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
    ignores="rotary_embedding_dim",  # it rotates only with do_rotary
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
        queries.shape[1] == keys.shape[-2] or not op.attr("unidirectional"),
        "runtimes disagree on causal cross-attention",
    )
    for x in (queries, keys, values):
        width = static([x.shape[2] if x.rank == 3 else x.shape[1] * x.shape[3]])[0]
        x = b.add(x, b.slice(shift, 0, start, start + width)) if shift and x.rank == 3 else x
        parts.append(by_heads(b, x, op.attr("num_heads")))
        start += width
    for slot, part in ((6, 1), (7, 2)):
        if past := op.optional(slot):
            parts[part] = b.concat([past, parts[part]], 2)
    return [_attended(b, op, parts, mask, bias), *parts[1:]]
