"""Attention, and the positions that it is given."""

from __future__ import annotations

from typing import Any

from ..definition import Trait, define
from ..dims import Shape, divided, plus
from ..drawing import Draw, Instance
from ..dtypes import BOOL
from ..errors import expect
from ..graph import Op, Value
from ..types import TensorType
from .elementwise import same_shape


def by_heads(value: Value, heads: int | None) -> Shape:
    """(batch, heads, length, width), also of an operand whose heads are packed into its last axis."""
    if value.rank == 4:
        return value.shape
    expect(value.rank == 3 and heads, "an operand of rank 3 needs its number of heads")
    batch, length, packed = value.shape
    return batch, heads or 1, length, divided(packed, heads or 1)


def _attention_shapes(op: Op) -> list[Shape]:
    batch, heads, queries, _ = by_heads(op.input, op.attr("q_num_heads"))
    (_, shared, keys, width), (*_, value_width) = (
        by_heads(v, op.attr("kv_num_heads")) for v in op.operands[1:3]
    )
    total = plus(past.shape[2], keys) if (past := op.optional(4)) else keys
    result = (
        (batch, heads, queries, value_width) if op.input.rank == 4 else (batch, queries, heads * value_width)
    )
    return [
        result,
        (batch, shared, total, width),
        (batch, shared, total, value_width),
        (batch, heads, queries, total),
    ]


def _attentions(d: Draw) -> Instance:
    batch, shared, queries, keys, width, value_width = d.several(6, 1, 3)
    heads, packed, past = shared * d.between(1, 2), d.chance(0.3), d.one_of(0, 0, 2)
    d.dtypes |= {"T2": d.dtype(), "U": d.one_of(BOOL, d.dtype())}

    def operand(count: int, length: int, size: int) -> Any:
        return d.within((batch, length, count * size) if packed else (batch, count, length, size), -2, 2)

    mask = d.data((*d.one_of((), (batch, 1), (batch, heads)), queries, past + keys), 3)
    caches = [d.within((batch, shared, past, size), -2, 2) if past else None for size in (width, value_width)]
    results = d.one_of(3, 4) if past else 1
    return d.instance(
        operand(heads, queries, width),
        operand(shared, keys, width),
        operand(shared, keys, value_width),
        d.maybe(mask),
        *caches,
        d.within([batch], 1, keys, 6) if d.has("nonpad_kv_seqlen") and not past and d.chance(0.2) else None,
        results=results,
        q_num_heads=heads if packed else None,
        kv_num_heads=shared if packed else None,
        is_causal=d.flag(),
        scale=d.maybe(0.3),
        softcap=d.one_of(None, None, 1.5),
        softmax_precision=d.one_of(None, None, 1),
        qk_matmul_output_mode=d.between(0, 3) if results == 4 else None,
        left_window_size=d.one_of(None, None, 1),
        right_window_size=d.one_of(None, None, 0),
    )


define(
    "Attention",
    Trait.TAKES_MASKS,
    Trait.SOUND_BODY,
    Trait.CONTRACTS,
    infer=_attention_shapes,
    terms=lambda op: op.input.shape[-1] * op.operands[1].shape[-2],
    cache_slots=(4, 5),
    draw=_attentions,
)


def _rotations(d: Draw) -> Instance:
    (batch, heads, length), half, packed = d.several(3, 1, 3), d.between(1, 3), d.chance(0.3)
    rotated = d.between(1, half)
    positions = d.maybe(d.within((batch, length), 0, 4, 3))
    table = (batch, length, rotated) if positions is None else (5, rotated)
    return d.instance(
        d.data((batch, length, heads * 2 * half) if packed else (batch, heads, length, 2 * half)),
        d.within(table, -1, 1),
        d.within(table, -1, 1),
        positions,
        interleaved=d.flag(),
        num_heads=heads if packed else None,
        rotary_embedding_dim=2 * rotated if rotated < half else None,
    )


define(
    "RotaryEmbedding",
    Trait.SOUND_BODY,
    Trait.OPEN_ON_INFINITY,
    infer=same_shape,
    terms=lambda op: 2,
    lookups=lambda op: {3: op.operands[1].shape[0]},
    draw=_rotations,
)


def _linear_types(op: Op) -> list[Any]:
    value_heads = op.attr("v_num_heads") or op.attr("kv_num_heads")
    batch, heads, length, width = by_heads(op.input, op.attr("q_num_heads"))
    *_, value_width = by_heads(op.operands[2], value_heads)
    state = (value_heads, width, value_width)
    dtype = (op.optional(3) or op.input).dtype
    result = (batch, length, (op.attr("v_num_heads") or heads) * value_width)
    return [result, TensorType(dtype, (batch, *state)), TensorType(dtype, (batch, length, *state))]


def _linear_attentions(d: Draw) -> Instance:
    batch, length, shared, width, value_width = d.several(5, 1, 2)
    value_heads = d.option("v_num_heads", 2 * shared)
    heads, states = shared if value_heads else shared * d.between(1, 2), value_heads or shared
    update = d.one_of("linear", "gated", "delta", "gated_delta")
    d.dtypes["S"] = d.dtype()
    return d.instance(
        d.within((batch, length, heads * width), -1, 1),
        d.within((batch, length, shared * width), -1, 1),
        d.within((batch, length, states * value_width), -1, 1),
        d.maybe(d.within((batch, states, width, value_width), -1, 1)),
        d.within((batch, length, states * d.one_of(1, width)), -1, 0) if "gated" in update else None,
        d.within((batch, length, states), 0, 1) if "delta" in update else None,
        results=d.between(2, 3),
        q_num_heads=heads,
        kv_num_heads=shared,
        v_num_heads=value_heads,
        update_rule=update,
        scale=d.maybe(0.5),
        chunk_size=d.maybe(2),
    )


define(
    "LinearAttention",
    Trait.SOUND_BODY,
    Trait.CONTRACTS,
    infer=_linear_types,
    terms=lambda op: op.input.shape[-1],
    draw=_linear_attentions,
    told_by_types=("chunk_size",),
)


def _flexible_attentions(d: Draw) -> Instance:
    batch, heads, queries, keys, width = d.several(5, 1, 3)
    shapes = [(batch, heads, length, width) for length in (queries, keys, keys)]
    return d.instance(
        *(d.within(shape, -2, 2) for shape in shapes), scale=d.maybe(0.3), softmax_precision=d.maybe(1)
    )


define(
    "ai.onnx.preview.FlexAttention",
    Trait.SOUND_BODY,
    Trait.CONTRACTS,
    infer=lambda op: (*op.input.shape[:-1], op.operands[2].shape[-1]),
    terms=lambda op: op.input.shape[-1] * op.operands[1].shape[-2],
    draw=_flexible_attentions,
    version=1,
)
