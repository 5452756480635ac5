"""The layers of hybrid decoders: convolutions and linear attention with a state, their gates, and positions in three streams."""

from __future__ import annotations

from ...definition import Trait
from ...dims import Dim, Shape, divided, static
from ...drawing import Draw, Instance
from ...dtypes import FLOAT
from ...errors import require
from ...graph import Op
from ..elementwise import same_shape
from .declaring import contrib, in_float32, operand

_CURVES = (Trait.CANCELS, Trait.OPEN_ON_INFINITY)


def _causal_shapes(op: Op) -> list[Shape]:
    plain = op.attr("ndim") == 1 and not any(map(op.attr, ("state_window", "state_length", "input_channels")))
    require(plain and op.attr("state_channels_last") == -1, "its state has a form of its own")
    shape, kept = op.input.shape, (static(operand(op, 1).shape[2:])[0] - 1) * op.attr("dilation")
    return [shape, (shape[0], kept, *shape[2:]) if op.attr("channels_last") else (*shape[:2], kept)]


def _causal_convolutions(d: Draw) -> Instance:
    in_float32(d)
    (batch, channels, length), taps, dilation, last = (
        d.several(3, 1, 3),
        d.between(2, 4),
        d.between(1, 2),
        d.flag(),
    )

    def laid_out(size: int) -> tuple[int, ...]:
        return (batch, size, channels) if last else (batch, channels, size)

    return d.instance(
        d.data(laid_out(length)),
        d.data((channels, 1, taps)),
        d.maybe(d.data([channels])),
        d.maybe(d.data(laid_out((taps - 1) * dilation))),
        results=2,
        dilation=dilation,
        channels_last=last,
        ndim=d.maybe(1),
        activation=d.one_of(None, "none", "silu", "swish"),
    )


contrib(
    "CausalConvWithState",
    "T T T? T? -> T T T?",
    Trait.CONTRACTS,
    Trait.CANCELS,
    attributes={
        **dict.fromkeys(("state_update_capacity", "state_window", "state_length"), 0),
        **dict.fromkeys(("input_channel_offset", "input_channels", "channels_last"), 0),
        "dilation": 1,
        "ndim": 1,
        "activation": "none",
        "state_channels_last": -1,
    },
    infer=_causal_shapes,
    terms=lambda op: operand(op, 1).shape[2],
    draw=_causal_convolutions,
)


def state_shape(op: Op) -> tuple[Dim, int, Dim, Dim]:
    """Of a LinearAttention: a matrix for each item and head, from keys to values."""
    heads = op.attr("kv_num_heads")
    keys, values = divided(op.input.shape[2], op.attr("q_num_heads")), divided(operand(op, 2).shape[2], heads)
    return op.input.shape[0], heads, keys, values


def _linear_shapes(op: Op) -> list[Shape]:
    require(not op.attr("state_window"), "it keeps several states")
    state = state_shape(op)
    return [(*op.input.shape[:2], max(op.attr("q_num_heads"), state[1]) * state[3]), state]


def _linear_attentions(d: Draw) -> Instance:
    in_float32(d)
    (batch, length, width, value_width), few = d.several(4, 1, 3), d.between(1, 2)
    queries, keys, heads = d.one_of(
        (few, few, few), (2 * few, few, few), (few, few, 2 * few), (few, 2 * few, 2 * few)
    )
    update = d.one_of("linear", "gated", "delta", "gated_delta")
    return d.instance(
        d.within((batch, length, queries * width), -1, 1),
        d.within((batch, length, keys * width), -1, 1),
        d.within((batch, length, heads * value_width), -1, 1),
        d.maybe(d.within((batch, heads, width, value_width), -1, 1)),
        d.within((batch, length, heads * d.one_of(1, width)), -1, 0) if "gated" in update else None,
        d.within((batch, length, d.one_of(1, heads)), 0, 1) if "delta" in update else None,
        results=2,
        q_num_heads=queries,
        kv_num_heads=heads,
        update_rule=update,
        scale=d.maybe(0.5),
        chunk_size=d.maybe(2),
    )


contrib(
    "LinearAttention",
    "T T T T? T? T? -> T T",
    Trait.CONTRACTS,
    attributes={
        "q_num_heads": int,
        "kv_num_heads": int,
        "chunk_size": 64,
        "state_window": 0,
        "scale": 0.0,
        "update_rule": "gated_delta",
    },
    infer=_linear_shapes,
    terms=lambda op: op.input.shape[1] * op.input.shape[2],
    draw=_linear_attentions,
    told_by_types=("chunk_size",),
)


def _gates(d: Draw) -> Instance:
    in_float32(d)
    shape, both = d.several(3, 1, 3), d.chance()
    vectors = (d.values(shape[2:], FLOAT) for _ in "ab")
    return d.instance(d.data(shape), *vectors, d.data(shape) if both else None, results=1 + both)


contrib(
    "LinearAttentionGate", "T float32 float32 T? -> T T?", *_CURVES, infer=same_shape, draw=_gates, gain=2
)


def _gated_norms(d: Draw) -> Instance:
    in_float32(d)
    shape = (*d.several(2, 1, 2), d.between(1, 2) * (width := d.between(2, 4)))
    return d.instance(
        d.data(shape),
        d.data([width]),
        d.data(shape),
        epsilon=d.maybe(1e-3),
        activation=d.one_of(None, "swish", "sigmoid"),
    )


contrib(
    "GatedRMSNorm",
    "T T T -> T",
    *_CURVES,
    attributes={"activation": "silu", "epsilon": 1e-5},
    infer=same_shape,
    terms=lambda op: operand(op, 1).shape[0],
    draw=_gated_norms,
)


def _gated_sums(d: Draw) -> Instance:
    in_float32(d)
    shape = d.shape(1, 3, least=1)
    return d.instance(d.data(shape), d.data(shape), d.data((*shape[:-1], 1)))


contrib(
    "GatedAdd",
    "T T T T? -> T",
    Trait.OPEN_ON_INFINITY,
    infer=same_shape,
    terms=lambda op: 2,
    draw=_gated_sums,
)


def _rotations(d: Draw) -> Instance:
    in_float32(d)
    (batch, heads, length), sections, spare = (
        d.several(3, 1, 2),
        d.one_of((2, 1, 1), (3, 3, 2), (4, 0, 0)),
        d.one_of(0, 2),
    )
    half, packed = sum(sections), d.chance()
    width = 2 * half + spare
    return d.instance(
        d.data((batch, length, heads * width) if packed else (batch, heads, length, width)),
        d.within((3, batch, length), 0, 5, 1),
        d.within((6, half), -1, 1),
        d.within((6, half), -1, 1),
        mrope_section=sections,
        mrope_layout=d.flag(),
        interleaved=d.flag(),
        num_heads=heads,
        rotary_embedding_dim=2 * half if spare else d.one_of(None, 2 * half),
    )


contrib(
    "MRotaryEmbedding",
    "T int64 T T -> T",
    Trait.OPEN_ON_INFINITY,
    Trait.CAN_FAIL,
    attributes={
        **dict.fromkeys(
            ("interleaved", "num_heads", "rotary_embedding_dim", "is_packed_batching", "mrope_layout"), 0
        ),
        "mrope_section": list[int],
        "scale": 1.0,
    },
    infer=same_shape,
    terms=lambda op: 2,
    draw=_rotations,
    lookups=lambda op: {1: operand(op, 2).shape[0]},
)
