"""Fused attention, and the rotation of queries and keys."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...builder import GraphBuilder, Operand
from ...definition import Trait
from ...dims import Dim, Shape, derived, divided, plus
from ...drawing import Draw, Fixed, Instance
from ...dtypes import FLOAT, INT64
from ...graph import Op, Value
from ...shapes import contents
from ...types import TensorType
from ..attention import by_heads
from ..elementwise import same_shape
from .declaring import contrib, in_float32, operand

_ATTENDS = (Trait.CONTRACTS, Trait.TAKES_MASKS)
_HEADS = {"num_heads": int, "scale": 0.0}
_MASKED = {**_HEADS, "unidirectional": 0, "mask_filter_value": -10000.0}


def _terms(op: Op) -> Dim:
    return 4 * op.input.shape[-1]


def _rotations(d: Draw) -> Instance:
    in_float32(d)
    (batch, heads, length), half, packed = d.several(3, 1, 3), d.between(1, 3), d.chance()
    rotated = d.one_of(half, d.between(1, half))
    x = d.data((batch, length, heads * 2 * half) if packed else (batch, heads, length, 2 * half))
    places = d.one_of(d.within((batch, length), 0, 5, 1), d.within([1], 0, 6 - length, 1))
    partial = rotated < half
    return d.instance(
        x,
        places,
        d.within((6, rotated), -1, 1),
        d.within((6, rotated), -1, 1),
        interleaved=d.flag(),
        scale=d.maybe(1.0),
        num_heads=heads if partial else d.one_of(None, heads),
        rotary_embedding_dim=2 * rotated * partial,
        is_packed_batching=d.maybe(0),
    )


contrib(
    "RotaryEmbedding",
    "T int64 T T -> T",
    Trait.OPEN_ON_INFINITY,
    Trait.CAN_FAIL,
    infer=same_shape,
    terms=lambda op: 2,
    draw=_rotations,
    attributes={
        "interleaved": 0,
        "num_heads": 0,
        "rotary_embedding_dim": 0,
        "scale": 1.0,
        "is_packed_batching": 0,
    },
    lookups=lambda op: {1: operand(op, 2).shape[0]},
)


def head_width(op: Op) -> Dim:
    """Of a GroupQueryAttention, whose first operand may hold the keys and values too."""
    return divided(
        op.input.shape[2], op.attr("num_heads") + 2 * op.attr("kv_num_heads") * (op.optional(1) is None)
    )


def shares_a_cache(op: Op) -> bool:
    """Keys of length 0 say that the cache is another layer's, and complete."""
    keys = op.optional(1)
    return keys is not None and keys.shape[1] == 0 and op.input.shape[1] != 0


def _grouped_types(op: Op) -> list[Shape | TensorType]:
    (batch, length, _), width, past = op.input.shape, head_width(op), op.optional(3)
    (total,), room = contents.sizes_in(operand(op, 6)), past.shape[2] if past else 0
    if isinstance(total, int) and isinstance(room, int) and not op.attr("sliding_window_cache"):
        room = max(total, room)
    elif not op.attr("sliding_window_cache"):
        room = total if room in (0, total) else derived("max", total, room)
    stored = derived("half", width) if op.attr("kv_cache_bit_width") == 4 else width
    stored = past.shape[3] if past and isinstance(past.shape[3], int) else stored
    cache = TensorType((past or op.input).dtype, (batch, op.attr("kv_num_heads"), room, stored))
    return [(batch, length, op.attr("num_heads") * width), cache, cache]


def resident_rows(b: GraphBuilder, totals: Value, rows: Operand, window: int) -> Value:
    """How many rows of a windowed cache are in use after so many tokens. It drops all that it can spare at once."""
    spare = rows - window + 1 if isinstance(rows, int) else b.sub(rows, window - 1)
    if isinstance(spare, int) and spare == 1:
        return b.op("Min", totals, rows)
    drops = b.div(b.sub(b.add(b.op("Max", b.sub(totals, rows), 0), spare), 1), spare)
    return b.sub(totals, b.mul(drops, spare))


def _rows_in_use(op: Op, b: GraphBuilder, slot: int) -> Value | None:
    if not slot or not op.attr("sliding_window_cache"):
        return None
    rows = b.op("Gather", b.op("Shape", operand(op, 3)), b.constant(2, INT64))
    totals = b.add(b.op("Cast", operand(op, 5), to=INT64), 1)
    used = b.op("Reshape", resident_rows(b, totals, rows, op.attr("local_window_size")), shape=[-1, 1, 1, 1])
    return b.op("Less", b.op("Reshape", b.op("Range", 0, rows, 1), shape=[-1, 1]), used)


def _rare_operands(
    d: Draw, scores: tuple[int, int, int, int], may_have_positions: bool
) -> list[Fixed | None]:
    batch, heads, length, total = scores
    return [
        d.within((batch, length), 0, 8, 9) if may_have_positions and d.chance(0.3) else None,
        d.within((d.one_of(1, batch), d.one_of(1, heads), length, total), -2, 2) if d.chance(0.2) else None,
        d.within([heads], -1, 1) if d.chance(0.15) else None,
    ]


def _grouped_attentions(d: Draw) -> Instance:
    in_float32(d)
    d.dtypes["C"] = FLOAT
    shared, rotary, width, step = d.between(1, 2), d.chance(), 16, d.one_of("prompt", "token", "more")
    heads, batch = shared * d.between(1, 2), 1 if step == "more" else d.between(1, 2)
    length = 1 if step == "token" else d.between(2, 4)
    total = length + d.between(1, 3) * (step != "prompt")
    room = d.one_of(total - length, total + 1)  # a cache that grows, or a buffer that is shared
    least = 0 if step != "more" else length - 1
    window, kind = d.one_of(None, -1, 2, 3), d.one_of("own", "own", "window", "shared", "both ways")
    if kind == "window":
        window, room = d.between(2, 3), d.between(3, 4)
    room, packed = total if kind == "shared" else room, kind != "shared" and d.chance()
    counts = (heads + 2 * shared,) if packed else (heads, shared, shared)
    parts = [*(d.within((batch, length, count * width), -1, 1) for count in counts), None, None][:3]
    if kind == "shared":
        parts[1:] = [d.fixed(np.zeros((batch, 0, shared * width)), 1)] * 2
    caches = [d.within((batch, shared, room, width), -1, 1) for _ in "kv"]
    tables = [d.within((9, width // 2), -1, 1) if rotary else None for _ in "cs"]
    extras = _rare_operands(d, (batch, heads, length, total), rotary and step != "prompt")
    return d.instance(
        *parts,
        *caches,
        d.within([batch], least, total - 1, 5),
        d.fixed(total, 6),
        *tables,
        *extras,
        results=3,
        num_heads=heads,
        kv_num_heads=shared,
        scale=d.maybe(0.3),
        softcap=d.one_of(None, None, 1.5),
        do_rotary=int(rotary),
        rotary_interleaved=d.flag(),
        local_window_size=None if kind == "both ways" else window,
        sliding_window_cache=1 if kind == "window" else None,
        smooth_softmax=d.one_of(None, None, None, 1),
        causal=0 if kind == "both ways" else d.maybe(1),
    )


contrib(
    "GroupQueryAttention",
    "T T? T? C? C? int32 int32 T? T? int64? T? T? float32? float32? T? T? int32? -> T C? C? T?",
    *_ATTENDS,
    variables={"C": "float32 float16 int8 uint8 float8e4m3fn"},
    attributes={
        **_HEADS,
        "kv_num_heads": int,
        "softcap": 0.0,
        "do_rotary": 0,
        "rotary_interleaved": 0,
        "local_window_size": -1,
        "smooth_softmax": -1,
        "causal": 1,
        **dict.fromkeys(("sliding_window_cache", "qk_output", "kv_cache_bit_width"), 0),
        **dict.fromkeys(("k_quant_type", "v_quant_type"), "NONE"),
        "qk_norm_epsilon": 1e-6,
        "q_norm_epsilon": float,
        "k_norm_epsilon": float,
    },
    infer=_grouped_types,
    specified=_rows_in_use,
    terms=_terms,
    draw=_grouped_attentions,
    shaped_by=("input6",),
    counting_slots=(5,),
    cache_slots=(3, 4),
    lookups=lambda op: {9: table.shape[0]} if (table := op.optional(7)) else {},
)


def projected_widths(op: Op) -> tuple[Dim, ...]:
    """Of the queries, keys and values that an Attention makes with its weights."""
    return op.attr("qkv_hidden_sizes") or (divided(operand(op, 1).shape[1], 3),) * 3


def _attention_shapes(op: Op) -> list[Shape]:
    (batch, length, _), (_, keys, values), heads = op.input.shape, projected_widths(op), op.attr("num_heads")
    past = op.optional(op.definition.cache_slots[0])
    is_buffer = op.attr("past_present_share_buffer")
    return [
        (batch, length, values),
        (
            2,
            batch,
            heads,
            length if past is None else past.shape[3] if is_buffer else plus(past.shape[3], length),
            divided(keys, heads),
        ),
    ]


def _masks(d: Draw, batch: int, length: int, total: int, slot: int) -> Fixed | None:
    """Lengths; ends and then starts; or ones and zeros for each key, or for each query and key."""
    ends = d.within([batch], 1, total, slot).array
    both = d.fixed([*ends, *d.within([batch], 0, ends.min() - 1, slot).array], slot)
    raw = [d.within(shape, 0, 1, slot) for shape in ((batch, total), (batch, length, total))]
    return d.one_of(None, d.fixed(ends, slot), *([both] if slot != 4 else []), *raw)


def _attentions(d: Draw) -> Instance:
    in_float32(d)
    (batch, length, heads, width, features), past = d.several(5, 1, 3), d.one_of(0, 0, 2)
    hidden, quantized = heads * width, d.kind.type == "QAttention"
    values = hidden if past or quantized else heads * d.between(1, 3)
    x, weights, bias = (
        d.within(shape, -1, 1, slot)
        for slot, shape in enumerate(
            ((batch, length, features), (features, 2 * hidden + values), [2 * hidden + values])
        )
    )
    mask = _masks(d, batch, length, past + length, 5 if quantized else 3)
    cache = d.within((2, batch, heads, past, width), -1, 1, 2) if past else None
    settings = {
        "num_heads": heads,
        "unidirectional": d.flag(),
        "scale": d.maybe(0.3),
        "mask_filter_value": d.maybe(-50.0),
        "results": 1 + bool(past),
        "do_rotary": d.maybe(0),  # the CPU provider has neither
        "past_present_share_buffer": d.maybe(0),
    }
    if quantized:
        zeros = d.maybe(d.fixed(1, 6)), d.maybe(d.fixed(1, 7))
        return d.instance(
            x, weights, bias, d.fixed(0.5, 3), d.fixed(0.25, 4), mask, *zeros, cache, **settings
        )
    extra = (
        d.within((d.one_of(1, batch), heads, length, length), -2, 2) if not past and d.chance(0.3) else None
    )
    sizes = (hidden, hidden, values) if values != hidden else None
    return d.instance(x, weights, bias, mask, cache, extra, qkv_hidden_sizes=sizes, **settings)


_PROJECTS: dict[str, Any] = {"infer": _attention_shapes, "terms": _terms, "draw": _attentions}
contrib(
    "Attention",
    "T T T? int32? T? T? int32? -> T T?",
    *_ATTENDS,
    cache_slots=(4,),
    counting_slots=(3,),
    attributes={
        **_MASKED,
        "qkv_hidden_sizes": list[int],
        "do_rotary": 0,
        "rotary_embedding_dim": 0,
        "past_present_share_buffer": 0,
    },
    **_PROJECTS,
)
contrib(
    "QAttention",
    "Q W T T T int32? Q? W? T? -> T T?",
    *_ATTENDS,
    cache_slots=(8,),
    counting_slots=(5,),
    variables={"Q": "uint8"},
    attributes={**_MASKED, "do_rotary": 0, "past_present_share_buffer": 0},
    **_PROJECTS,
)


def _multi_head_shapes(op: Op) -> list[Shape]:
    heads, past = op.attr("num_heads"), op.optional(6)
    (batch, _, keys, width), (*_, values) = (by_heads(operand(op, slot), heads) for slot in (1, 2))
    # A cache that is a buffer keeps its size.
    total = keys if past is None else past.shape[2] if op.optional(8) else plus(past.shape[2], keys)
    return [
        (batch, op.input.shape[1], heads * values),
        (batch, heads, total, width),
        (batch, heads, total, values),
    ]


def _multi_head_attentions(d: Draw) -> Instance:
    in_float32(d)
    (batch, length, heads, width), past, causal = d.several(4, 1, 3), d.one_of(0, 0, 2), d.flag()
    keys, values = (length, width) if past or causal else d.several(2, 1, 3)
    split = not past and d.chance(0.3)
    shapes = [
        (batch, heads, keys, size) if split else (batch, keys, heads * size) for size in (width, values)
    ]
    bias = None if split else d.maybe(d.within([heads * (2 * width + values)], -1, 1))
    extra = d.within((d.one_of(1, batch), heads, length, past + keys), -2, 2) if d.chance(0.3) else None
    return d.instance(
        *(d.within(shape, -1, 1) for shape in ((batch, length, heads * width), *shapes)),
        bias,
        _masks(d, batch, length, past + keys, 4),
        extra,
        *(d.within((batch, heads, past, width), -1, 1) if past else None for _ in "kv"),
        results=3 if past else 1,
        num_heads=heads,
        unidirectional=causal,
        scale=d.maybe(0.3),
        mask_filter_value=d.maybe(-50.0),
    )


contrib(
    "MultiHeadAttention",
    "T T? T? T? int32? T? T? T? int32? int32? -> T T? T? T?",
    *_ATTENDS,
    attributes=_MASKED,
    infer=_multi_head_shapes,
    terms=_terms,
    draw=_multi_head_attentions,
    cache_slots=(6, 7),
    counting_slots=(4,),
)
