"""Normalisations and softmaxes, from reductions."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from onnxlower.backend import Cause
from onnxlower.ir import FLOAT, Declined, Op, Value, axis_of, product, softmax_axes, static

from ..rewriting import Builder, rule


def _widened(b: Builder, x: Value) -> Value:
    """Statistics are taken in float32, as the standard has it, where the target can."""
    mixed = b.handler is None or b.handler.mixed_precision
    return b.cast(x, FLOAT) if x.dtype.bits < 32 and b.real is FLOAT and mixed else x


def _inverse_root_mean_square(b: Builder, x: Value, axes: Sequence[int], epsilon: float) -> Value:
    mean_square = b.reduce("ReduceMean", b.mul(x, x), axes)
    tiniest = 2.0**-24 if x.dtype.bits < 32 and epsilon else 0.0
    return b.op("Reciprocal", b.op("Sqrt", b.add(mean_square, max(epsilon, tiniest))))


def _standardised(b: Builder, x: Value, axes: Sequence[int], epsilon: float) -> tuple[Value, Value, Value]:
    """The result, the mean and the inverse deviation."""
    wide = _widened(b, x)
    mean = b.reduce("ReduceMean", wide, axes)
    centred = b.sub(wide, mean)
    inverse = _inverse_root_mean_square(b, centred, axes, epsilon)
    return b.cast(b.mul(centred, inverse), x.dtype), mean, inverse


def _per_channel(b: Builder, value: Value, like: Value) -> Value:
    return b.cast(b.reshape(value, (product(value.shape), *(1,) * (like.rank - 2))), like.dtype)


@rule("LayerNormalization", rounds=True)
def layer_norm_spelled_out(op: Op, b: Builder) -> list[Value | None]:
    """(x - mean) / sqrt(variance + epsilon) scale + bias."""
    y, *statistics = _standardised(b, op.input, range(axis_of(op), op.input.rank), op.attr("epsilon"))
    y = b.mul(y, op.operands[1])
    y = b.add(y, bias) if (bias := op.optional(2)) else y
    return [
        y,
        *(old and b.cast(new, old.dtype) for old, new in zip(op.outputs[1:], statistics, strict=False)),
    ]


@rule("RMSNormalization", "ai.onnx.SimplifiedLayerNormalization", rounds=True, mends=Cause)
def rms_norm_spelled_out(op: Op, b: Builder) -> Value:
    """x / sqrt(mean(x^2) + epsilon) scale."""
    x, scale = op.operands
    wide, axes = _widened(b, x), range(op.attr("axis", -1) % x.rank, x.rank)
    normal = b.mul(wide, _inverse_root_mean_square(b, wide, axes, op.attr("epsilon", 1e-5)))
    return b.mul(b.cast(normal, scale.dtype), scale)


@rule("InstanceNormalization", rounds=True)
def instance_norm_spelled_out(op: Op, b: Builder) -> Value:
    """Each plane is standardised, then scaled and shifted by its channel's values."""
    x, scale, bias = op.operands
    y, _, _ = _standardised(b, x, range(2, x.rank), op.attr("epsilon"))
    return b.add(b.mul(y, _per_channel(b, scale, x)), _per_channel(b, bias, x))


@rule("GroupNormalization", rounds=True, mends=Cause)
def group_norm_as_instance_norm(op: Op, b: Builder) -> Value:
    """A group of channels is one instance. Before opset 21, scale and bias were per group."""
    x, scale, bias = op.operands
    groups = op.attr("num_groups")
    (channels,) = static(x.shape[1:2])
    grouped = b.reshape(x, (x.shape[0], groups, channels // groups, product(x.shape[2:])))
    if op.kind.version < 21 and scale.shape == (groups,):
        return b.reshape(
            b.op("InstanceNormalization", grouped, scale, bias, epsilon=op.attr("epsilon")), x.shape
        )
    y = b.op("InstanceNormalization", grouped, np.ones(groups), np.zeros(groups), epsilon=op.attr("epsilon"))
    return b.add(b.mul(b.reshape(y, x.shape), _per_channel(b, scale, x)), _per_channel(b, bias, x))


@rule("BatchNormalization", rounds=True, mends=Cause)
def batch_norm_as_affine(op: Op, b: Builder) -> Value | None:
    """At inference, a scale and a shift for each channel."""
    if len(op.results) > 1 or op.attr("training_mode") or not op.attr("spatial", 1):
        return None
    scale, bias, mean, variance = (_per_channel(b, each, op.input) for each in op.operands[1:])
    factor = b.div(scale, b.op("Sqrt", b.add(variance, op.attr("epsilon"))))
    return b.add(b.mul(op.input, factor), b.sub(bias, b.mul(mean, factor)))


@rule("MeanVarianceNormalization", rounds=True, mends=Cause)
def mean_variance_spelled_out(op: Op, b: Builder) -> Value:
    """(x - mean) / (deviation + epsilon)."""
    x, axes = _widened(b, op.input), op.attr("axes") or range(op.input.rank)
    centred = b.sub(x, b.reduce("ReduceMean", x, axes))
    deviation = b.op("Sqrt", b.reduce("ReduceMean", b.mul(centred, centred), axes))
    return b.cast(b.div(centred, b.add(deviation, op.attr("epsilon", 1e-9))), op.input.dtype)


@rule("LpNormalization", rounds=True)
def lp_norm_spelled_out(op: Op, b: Builder) -> Value:
    """x / norm, and zero where the norm is."""
    norm = b.reduce("ReduceL1" if op.attr("p") == 1 else "ReduceL2", op.input, [axis_of(op)])
    return b.div(op.input, b.add(norm, b.cast(b.op("Equal", norm, 0), norm.dtype)))


@rule("LRN", rounds=True)
def local_response_spelled_out(op: Op, b: Builder) -> Value:
    """x / (bias + alpha mean(x^2 over neighbouring channels))^beta."""
    x, size = op.input, op.attr("size")
    squares = b.reshape(b.mul(x, x), (x.shape[0], 1, x.shape[1], product(x.shape[2:])))
    pads = [(size - 1) // 2, 0, math.ceil((size - 1) / 2), 0]
    mean = b.op("AveragePool", squares, kernel_shape=[size, 1], pads=pads, count_include_pad=1)
    base = b.add(b.mul(b.reshape(mean, x.shape), op.attr("alpha")), op.attr("bias"))
    return b.div(x, b.op("Pow", base, op.attr("beta")))


@rule("Softmax", "LogSoftmax", rounds=True)
def softmax_spelled_out(op: Op, b: Builder) -> Value:
    """exp(x - max) / sum, or its logarithm."""
    axes = softmax_axes(op)
    shifted = b.sub(op.input, b.reduce("ReduceMax", op.input, axes))
    powers = b.op("Exp", shifted)
    total = b.reduce("ReduceSum", powers, axes)
    return b.div(powers, total) if op.code == "Softmax" else b.sub(shifted, b.op("Log", total))


@rule("Hardmax", mends=Cause)
def hardmax_as_comparison(op: Op, b: Builder) -> Value:
    """1 at the position that ArgMax finds."""
    x, axes = op.input, softmax_axes(op)
    if 0 in x.shape:
        raise Declined("the tensor is empty")
    (length,) = static([product(x.shape[axis] for axis in axes)])
    rows = b.reshape(x, (product(x.shape[: axes[0]]), length, product(x.shape[axes[-1] + 1 :])))
    hit = b.op("Equal", b.op("ArgMax", rows, axis=1), np.arange(length).reshape(1, -1, 1))
    return b.reshape(b.cast(hit, x.dtype), x.shape)
