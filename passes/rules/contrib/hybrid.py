"""The layers of hybrid decoders, as plain ops."""

from __future__ import annotations

import math

from onnxlower.backend import Cause
from onnxlower.ir import FLOAT, Op, Value, ops, product, require, static

from ...analysis.unrolling import MAX_ITERATIONS
from ...engine import Builder, rule
from .. import bounded
from ..normalisation import rms_norm
from ..precision import widened
from ..tables import with_axis
from .heads import by_heads, heads_joined, rotated


def _activated(b: Builder, x: Value, name: str) -> Value:
    require(name in ("none", "sigmoid", "silu", "swish"), f"its activation, {name!r}, is unknown")
    return x if name == "none" else b.op("Sigmoid", x) if name == "sigmoid" else b.mul(x, b.op("Sigmoid", x))


@rule(
    "com.microsoft.CausalConvWithState(x, weights, optional(bias), optional(past), dilation=step, activation=activation)",
    mends=Cause,
    rounds=True,
    within=4,
)
def causal_conv_spelled_out(
    op: Op,
    x: Value,
    weights: Value,
    bias: Value | None,
    past: Value | None,
    step: int,
    activation: str,
    b: Builder,
) -> list[Value]:
    """Join the state and the new positions, convolve each channel, and keep the last positions."""
    (channels, _, taps), last = static(weights.shape), op.attr("channels_last")
    kept = (taps - 1) * step

    def channels_first(each: Value) -> Value:
        return b.transpose(b.reshape(each, (*each.shape[:2], channels)), (0, 2, 1)) if last else each

    def as_given(each: Value) -> Value:
        return (
            b.reshape(b.transpose(each, (0, 2, 1)), (x.shape[0], each.shape[2], *x.shape[2:]))
            if last
            else each
        )

    new = channels_first(x)
    joined = (
        b.concat([channels_first(past), new], 2) if past else b.op("Pad", new, pads=[0, 0, kept, 0, 0, 0])
    )
    mixed = b.op("Conv", joined, weights, bias, group=channels, dilations=[step])
    require(kept, "it has no state")
    state = b.op("Slice", joined, starts=[-kept], ends=[2**31 - 1], axes=[2])
    return [as_given(_activated(b, mixed, activation)), as_given(state)]


def _steps(b: Builder, x: Value, heads: int, wanted: int) -> list[Value]:
    """For each token (batch, heads, 1, width), with each head repeated until there are as many as `wanted`."""
    split = by_heads(b, widened(b, x), heads)
    batch, _, length, width = static(split.shape)
    require(heads and not wanted % heads, "its numbers of heads do not divide each other")
    if 1 < heads < wanted:
        repeated = b.expand(
            b.reshape(split, (batch, heads, 1, length * width)), (batch, heads, wanted // heads, 1)
        )
        split = b.reshape(repeated, (batch, wanted, length, width))
    return b.split(split, 2, [1] * length)


@rule(
    "com.microsoft.LinearAttention(queries, keys, values, optional(past), ...)",
    mends=Cause,
    rounds=True,
    within=8,
    ignores="input4 input5",
)
def linear_attention_unrolled(
    op: Op, queries: Value, keys: Value, values: Value, past: Value | None, b: Builder
) -> list[Value]:
    """For each token, let the state decay, correct what it has for the key, and read it with the query."""
    shape = batch, heads, width, value_width = static(ops.contrib.hybrid.state_shape(op))
    (length, packed), update, asking = static(keys.shape[1:]), op.attr("update_rule"), op.attr("q_num_heads")
    require(update in ("linear", "gated", "delta", "gated_delta"), f"its update rule, {update!r}, is unknown")
    require(
        0 < length <= MAX_ITERATIONS, f"it has {length} tokens, and only 1 to {MAX_ITERATIONS} are unrolled"
    )
    operand, most = ops.contrib.declaring.operand, max(asking, heads)
    asked, keyed, given = (
        _steps(b, queries, asking, most),
        _steps(b, keys, packed // width, heads),
        _steps(b, values, heads, heads),
    )
    decays = _steps(b, b.op("Exp", widened(b, operand(op, 4))), heads, heads) if "gated" in update else []
    rates = _steps(b, operand(op, 5), static(operand(op, 5).shape[2:])[0], heads) if "delta" in update else []
    state, read = widened(b, past) if past else b.expand(b.constant(0, given[0].dtype), shape), []
    for turn in range(length):
        state = b.mul(state, b.transpose(decays[turn], (0, 1, 3, 2))) if decays else state
        news = (
            b.mul(b.sub(given[turn], b.op("MatMul", keyed[turn], state)), rates[turn])
            if rates
            else given[turn]
        )
        state = b.add(state, b.mul(b.transpose(keyed[turn], (0, 1, 3, 2)), news))
        rows = b.reshape(b.expand(asked[turn], (batch, most, 1, width)), (batch, heads, most // heads, width))
        read.append(b.reshape(b.op("MatMul", rows, state), (batch, 1, most * value_width)))
    mixed = b.mul(b.concat(read, 1), op.attr("scale") or 1 / math.sqrt(width))
    return [b.cast(mixed, queries.dtype), b.cast(state, queries.dtype)]


@rule(
    "com.microsoft.LinearAttentionGate(x, shift, rate, optional(other))", mends=Cause, rounds=True, within=4
)
def attention_gate_spelled_out(
    x: Value, shift: Value, rate: Value, other: Value | None, b: Builder
) -> list[Value | None]:
    """rate softplus(x + shift), and the sigmoid of the other."""
    decay = b.mul(b.op("Softplus", b.add(b.cast(x, FLOAT), shift)), rate)
    return [b.cast(decay, x.dtype), other and b.op("Sigmoid", other)]


@rule(
    "com.microsoft.GatedRMSNorm(x, scale, gate, epsilon=epsilon, activation=activation)",
    mends=Cause,
    rounds=True,
    within=4,
)
def gated_norm_spelled_out(
    x: Value, scale: Value, gate: Value, epsilon: float, activation: str, b: Builder
) -> Value:
    """An RMS norm of each head, times the activated gate."""
    (packed,), (width,) = static(x.shape[-1:]), static(scale.shape)
    heads = b.reshape(widened(b, x), (product(x.shape[:-1]) * (packed // width), width))
    normed = rms_norm(b, heads, widened(b, scale), -1, epsilon)
    return b.cast(b.mul(b.reshape(normed, x.shape), _activated(b, widened(b, gate), activation)), x.dtype)


@rule("com.microsoft.GatedAdd(x, other, gate)", mends=Cause, rounds=True, within=2)
def gated_add_spelled_out(x: Value, other: Value, gate: Value, b: Builder) -> Value:
    """x + other gate."""
    return b.add(x, b.mul(other, gate))


@rule(
    "com.microsoft.MRotaryEmbedding(x, places, cosines, sines, interleaved=interleaved, mrope_section=sections)",
    mends=Cause,
    rounds=True,
    within=4,
    ignores="is_packed_batching",
)
def rotation_by_streams(
    op: Op,
    x: Value,
    places: Value,
    cosines: Value,
    sines: Value,
    interleaved: int,
    sections: tuple[int, ...],
    b: Builder,
) -> Value:
    """Each pair of a head takes its angle from one of three positions."""
    (half,), turning = static(cosines.shape[1:]), op.attr("rotary_embedding_dim")
    require(
        len(sections) == 3 and sum(sections) == half and turning in (0, 2 * half),
        "its sections do not fit its tables",
    )
    columns = bounded.arange(half)
    streams = (columns >= sections[0]) * 1 + (columns >= sections[0] + sections[1])
    if op.attr("mrope_layout"):
        streams = (columns % 3) * (columns < 3 * bounded.full(3, sections)[columns % 3])
    split = by_heads(b, x, op.attr("num_heads") or static(x.shape[-1:])[0] // (2 * half))
    chosen = (streams == bounded.arange(3)[:, None]).reshape(3, 1, 1, half)
    angles = [
        with_axis(b, b.reduce("ReduceSum", b.mul(b.op("Gather", table, places), chosen), [0], keep=False), 1)
        for table in (cosines, sines)
    ]
    turned = rotated(b, split, angles[0], angles[1], interleaved)
    return turned if x.rank == 4 else heads_joined(b, turned)
