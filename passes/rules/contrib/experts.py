"""Mixtures of experts with static shapes: every expert reads every token, and those not chosen get no weight."""

from __future__ import annotations

import math

import numpy as np

from onnxlower.backend import Cause
from onnxlower.ir import Op, Value, ops, product, require, static

from ...engine import Builder, rule
from ..facts import flag
from ..precision import widened
from ..tables import require_room
from .packed import dequantized, unpacked, zero_points

_SWIGLU_SETTINGS = "activation_alpha activation_beta swiglu_limit swiglu_fusion"


def _shares(op: Op, b: Builder, logits: Value, normalised: bool) -> Value:
    """(tokens, experts). An expert is chosen if fewer than k are ahead of it."""
    tokens, experts = logits.shape[0], static(logits.shape[1:])[0]
    require_room(experts, experts)
    mine, theirs = b.reshape(logits, (tokens, experts, 1)), b.reshape(logits, (tokens, 1, experts))
    greater, smaller = (flag(b, "Less", *pair, logits.dtype) for pair in ((mine, theirs), (theirs, mine)))
    earlier = np.tri(experts, k=-1)  # which win a tie
    ahead = b.add(b.mul(greater, 1 - earlier), b.mul(b.sub(1, smaller), earlier))
    chosen = flag(b, "Less", b.reduce("ReduceSum", ahead, [2], keep=False), op.attr("k"), logits.dtype)
    shares = b.mul(b.op("Softmax", logits, axis=1), chosen)
    return b.div(shares, b.reduce("ReduceSum", shares, [1])) if normalised else shares


def _hidden(op: Op, b: Builder, first: Value, shares: Value) -> Value:
    """(tokens, experts, inner). The share comes in before any product that an expert not chosen could overflow."""
    name, rows = op.attr("activation_type"), first.shape[2]
    if name != "swiglu":
        require(
            name in ("relu", "gelu", "silu", "identity"),
            f"its activation, {name!r}, is not one that the CPU has",
        )
        curves = {
            "relu": lambda: b.op("Relu", first),
            "gelu": lambda: b.op("com.microsoft.FastGelu", first),
            "silu": lambda: b.mul(first, b.op("Sigmoid", first)),
            "identity": lambda: first,
        }
        return b.mul(curves[name](), shares)
    require(op.attr("swiglu_fusion") == 1, "its gates and values do not alternate, which the CPU needs")
    (count,), limit = static([rows]), op.attr("swiglu_limit")
    gate, linear = (b.slice(first, 2, start, count, 2) for start in (0, 1))
    if limit < math.inf:
        gate, linear = b.op("Min", gate, limit), b.op("Clip", linear, min=-limit, max=limit)
    linear = b.add(linear, beta) if (beta := op.attr("activation_beta")) else linear
    return b.mul(
        b.mul(gate, b.op("Sigmoid", b.mul(gate, op.attr("activation_alpha")))), b.mul(linear, shares)
    )


def _mixed(op: Op, b: Builder, weights: list[Value], biases: list[Value | None], normalised: bool) -> Value:
    """Each of the two `weights` has the rows of all experts, one after the other."""
    x, logits = op.input, widened(b, ops.contrib.declaring.operand(op, 1))
    tokens, (width,), (experts,) = product(x.shape[:-1]), static(x.shape[-1:]), static(logits.shape[1:])
    shares = b.cast(_shares(op, b, logits, normalised), x.dtype)
    shift = biases[0] and b.reshape(biases[0], (product(biases[0].shape),))
    first = b.op("Gemm", b.reshape(x, (tokens, width)), weights[0], shift, transB=1)
    by_expert = b.reshape(first, (tokens, experts, static(first.shape[1:])[0] // experts))
    hidden = b.transpose(_hidden(op, b, by_expert, b.reshape(shares, (tokens, experts, 1))), (1, 2, 0))
    second = b.op("MatMul", b.reshape(weights[1], (experts, width, hidden.shape[1])), hidden)
    total = b.transpose(b.reduce("ReduceSum", second, [0], keep=False), (1, 0))
    return b.reshape(b.add(total, b.op("MatMul", shares, biases[1])) if biases[1] else total, x.shape)


@rule(
    "com.microsoft.MoE(_, _, up, optional(up_bias), down, optional(down_bias))",
    mends=Cause,
    rounds=True,
    within=8,
    ignores=_SWIGLU_SETTINGS,
)
def experts_as_dense(
    op: Op, up: Value, up_bias: Value | None, down: Value, down_bias: Value | None, b: Builder
) -> Value:
    """Run all experts, and weigh them by their shares."""
    weights = [b.reshape(each, (product(each.shape[:2]), each.shape[2])) for each in (up, down)]
    return _mixed(op, b, weights, [up_bias, down_bias], bool(op.attr("normalize_routing_weights")))


def _expert_weights(op: Op, b: Builder, number: int) -> Value:
    operand = ops.contrib.declaring.operand
    packed, scales, zeros = operand(op, 3 * number - 1), operand(op, 3 * number), op.optional(10 + number)
    bits, (experts, rows, length) = (
        op.attr(f"fc{number}_expert_weight_bits") or op.attr("expert_weight_bits"),
        static(packed.shape),
    )
    steps = unpacked(b, b.reshape(packed, (experts * rows, length)), bits)
    size = op.attr("block_size") if scales.rank == 3 else length * 8 // bits
    require(size and (zeros is None or scales.rank == 3), "its scales or zero points are not by blocks")
    points = zero_points(
        b, zeros, steps, (experts * rows, length * 8 // bits // size), bits, usual=1 << bits - 1
    )
    return b.cast(dequantized(b, steps, scales, points, size), op.input.dtype)


@rule(
    "com.microsoft.QMoE",
    mends=Cause,
    rounds=True,
    within=8,
    ignores=f"{_SWIGLU_SETTINGS} accuracy_level block_size expert_weight_bits",
)
def quantized_experts_as_dense(op: Op, b: Builder) -> Value:
    """The same, with the weights behind a DequantizeLinear."""
    require(op.attr("weights_prepacked") < 1, "its weights are laid out for another provider")
    require(
        op.attr("normalize_routing_weights"),
        "the CPU normalises the shares though it is told not to, and CUDA does not",
    )
    weights = [_expert_weights(op, b, number) for number in (1, 2)]
    return _mixed(
        op, b, weights, [op.optional(4), op.optional(7)], bool(op.attr("normalize_routing_weights"))
    )
