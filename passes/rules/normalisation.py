"""Normalisations and softmaxes, from reductions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnxlower.backend import Cause
from onnxlower.ir import DOUBLE, Op, Value, axis_of, ops, product, require, softmax_axes, static

from ..engine import Builder, rule
from . import bounded
from .facts import not_negative
from .precision import is_half, largest, may_overflow, smallest_normal, widened
from .scaling import logarithm_of_fractions, norm, over_peak, sum_of_fractions, times


class _Spread(NamedTuple):
    """x and sqrt(mean(x^2) + epsilon), both in some unit. In half precision that keeps the squares in range."""

    x: Value
    root: Value
    unit: Value | None = None


def _spread(b: Builder, x: Value, axes: Sequence[int], epsilon: float) -> _Spread:
    if not is_half(b, x):
        return _Spread(x, b.op("Sqrt", b.add(b.reduce("ReduceMean", b.mul(x, x), axes), epsilon)))
    real = b.precision(x)
    least = max(math.sqrt(epsilon), smallest_normal(real))
    x, unit = over_peak(b, x, axes, least, keeps_infinity=False)
    mean = b.reduce("ReduceMean", b.mul(x, x), axes)
    if epsilon:
        share = max(math.sqrt(epsilon) / least, math.sqrt(smallest_normal(real) * real.epsilon))
        guard = times(b, b.div(b.constant(least, x.dtype), unit), share)
        mean = b.add(mean, b.mul(guard, guard))
    return _Spread(x, b.op("Sqrt", mean), unit)


class _Standardised(NamedTuple):
    result: Value
    mean: Value
    inverse_deviation: Value


def _centred(b: Builder, x: Value, mean: Value, axes: Sequence[int]) -> Value:
    """In half precision the mean's own rounding may be as large as the spread, and a second pass removes it."""
    centred = b.sub(x, mean)
    return b.sub(centred, b.reduce("ReduceMean", centred, axes)) if is_half(b, x) else centred


def _standardised(b: Builder, x: Value, axes: Sequence[int], epsilon: float) -> _Standardised:
    """The variance is that of the centred values. The mean square less the squared mean would cancel."""
    wide = widened(b, x)
    mean = b.reduce("ReduceMean", wide, axes)
    centred, root, unit = _spread(b, _centred(b, wide, mean, axes), axes, epsilon)
    inverse = b.op("Reciprocal", root)
    result = b.cast(b.mul(centred, inverse), x.dtype)
    return _Standardised(result, mean, b.div(inverse, unit) if unit else inverse)


def _per_channel(b: Builder, value: Value, like: Value) -> Value:
    return b.cast(b.reshape(value, (product(value.shape), *(1,) * (like.rank - 2))), like.dtype)


# A stash_type only asks for at least that precision.
@rule(
    "(LayerNormalization | ai.onnx.LayerNormalization)(x, scale, optional(bias))",
    rounds=True,
    within=4,
    mends=Cause,
    ignores="stash_type",
)
def layer_norm_spelled_out(
    op: Op, x: Value, scale: Value, bias: Value | None, b: Builder
) -> list[Value | None]:
    """(x - mean) / sqrt(variance + epsilon) scale + bias."""
    y, *statistics = _standardised(b, x, ops.normalisation.trailing_axes(op), op.attr("epsilon"))
    y = b.add(b.mul(y, scale), bias) if bias else b.mul(y, scale)
    return [
        y,
        *(old and b.cast(new, old.dtype) for old, new in zip(op.outputs[1:], statistics, strict=False)),
    ]


_RMS_NORM = "(RMSNormalization | ai.onnx.SimplifiedLayerNormalization)(x, scale)"


@rule(_RMS_NORM, rounds=True, within=4, mends=Cause, ignores="stash_type")
def rms_norm_spelled_out(op: Op, x: Value, scale: Value, b: Builder) -> Value:
    """x / sqrt(mean(x^2) + epsilon) scale."""
    y = over_root_mean_square(b, x, ops.normalisation.trailing_axes(op), op.attr("epsilon"))
    return b.mul(b.cast(y, scale.dtype), scale)


def rms_norm(b: Builder, x: Value, scale: Value, axis: int, epsilon: float) -> Value:
    """As one op where the opset has that."""
    if b.opset >= 23:
        return b.op("RMSNormalization", x, scale, axis=axis, epsilon=epsilon)
    axes = range(axis % x.rank, x.rank)
    y = _by_layer_norm(b, x, axes, epsilon) or over_root_mean_square(b, x, axes, epsilon)
    return b.mul(b.cast(y, scale.dtype), scale)


def over_root_mean_square(b: Builder, x: Value, axes: Sequence[int], epsilon: float) -> Value:
    wide, root, _ = _spread(b, widened(b, x), axes, epsilon)
    return b.mul(wide, b.op("Reciprocal", root))


def _by_layer_norm(b: Builder, x: Value, axes: Sequence[int], epsilon: float) -> Value | None:
    length, handler = product(x.shape[axes[0] :]), b.handler
    has_it = handler and handler.is_dtype_supported("LayerNormalization", "X", x.dtype) and b.opset >= 17
    if not has_it or not is_half(b, widened(b, x)) or not isinstance(length, int) or 0 in x.shape:
        return None
    rows = b.reshape(x, (*x.shape[: axes[0]], length))
    both = b.concat([rows, b.op("Neg", rows)], -1)
    made = b.op("LayerNormalization", both, bounded.full((2 * length,), 0.5), axis=-1, epsilon=epsilon)
    # the mean's rounding error cancels
    return b.reshape(b.sub(*b.split(made, -1, [length, length])), x.shape)


@rule(_RMS_NORM, rounds=True, within=4, mends=Cause, ignores="stash_type")
def rms_norm_as_layer_norm(op: Op, x: Value, scale: Value, b: Builder) -> Value | None:
    """Beside its negation, x has the mean 0. In half precision, the target's own norm keeps the squares in range."""
    y = _by_layer_norm(b, x, ops.normalisation.trailing_axes(op), op.attr("epsilon"))
    return y and b.mul(b.cast(y, scale.dtype), scale)


@rule("InstanceNormalization(x, scale, bias, epsilon=epsilon)", rounds=True, within=4)
def instance_norm_spelled_out(x: Value, scale: Value, bias: Value, epsilon: float, b: Builder) -> Value:
    """Each plane is standardised, then scaled and shifted by its channel's values."""
    y = _standardised(b, x, range(2, x.rank), epsilon).result
    return b.add(b.mul(y, _per_channel(b, scale, x)), _per_channel(b, bias, x))


@rule(
    "GroupNormalization(x, scale, bias, num_groups=groups)",
    rounds=True,
    within=4,
    mends=Cause,
    ignores="stash_type",
)
def group_norm_as_instance_norm(
    op: Op, x: Value, scale: Value, bias: Value, groups: int, b: Builder
) -> Value:
    """A group of channels is one instance. Before opset 21, scale and bias were per group."""
    (channels,), epsilon = static(x.shape[1:2]), op.attr("epsilon")
    grouped = b.reshape(x, (x.shape[0], groups, channels // groups, product(x.shape[2:])))
    if op.kind.version < 21 and scale.shape == (groups,):
        return b.reshape(b.op("InstanceNormalization", grouped, scale, bias, epsilon=epsilon), x.shape)
    y = b.op("InstanceNormalization", grouped, bounded.ones(groups), bounded.zeros(groups), epsilon=epsilon)
    return b.add(b.mul(b.reshape(y, x.shape), _per_channel(b, scale, x)), _per_channel(b, bias, x))


@rule("BatchNormalization(x, ...)", rounds=True, within=4, mends=Cause, ignores="momentum")
def batch_norm_as_affine(op: Op, x: Value, b: Builder) -> Value | None:
    """At inference, a scale and a shift for each channel. They are combined before they are narrowed."""
    if ops.normalisation.is_training(op):
        return None
    given = op.operands[1:]
    wide = (
        DOUBLE
        if all(each.tensor for each in given)
        else max(widened(b, x).dtype, *(v.dtype for v in given), key=lambda t: t.bits)
    )
    shape = (x.shape[1], *(1,) * (x.rank - 2)) if op.attr("spatial", 1) else x.shape[1:]
    scale, bias, mean, variance = (b.cast(b.reshape(each, shape), wide) for each in given)
    factor = b.div(scale, b.op("Sqrt", b.add(variance, op.attr("epsilon"))))
    if is_half(b, x):  # a shift that holds the scaled mean would lose the digits that are left after centring
        centred = b.sub(x, b.cast(mean, x.dtype))
        if factor.tensor and (peak := np.abs(factor.tensor.array()).max(initial=0)) > largest(b, x):
            step = 2.0 ** math.ceil(math.log2(min(peak, largest(b, x) ** 2) / largest(b, x)))
            centred, factor = times(b, centred, step), b.div(factor, step)
        return b.add(b.mul(centred, b.cast(factor, x.dtype)), b.cast(bias, x.dtype))
    return b.add(b.mul(x, b.cast(factor, x.dtype)), b.cast(b.sub(bias, b.mul(mean, factor)), x.dtype))


@rule("MeanVarianceNormalization(x)", rounds=True, within=4, mends=Cause)
def mean_variance_spelled_out(op: Op, x: Value, b: Builder) -> Value:
    """(x - mean) / (deviation + epsilon)."""
    wide, axes = widened(b, x), ops.normalisation.variance_axes(op)
    centred = _centred(b, wide, b.reduce("ReduceMean", wide, axes), axes)
    centred, root, unit = _spread(b, centred, axes, 0)
    epsilon, real = op.attr("epsilon", 1e-9), b.precision(wide)
    if unit is None:
        return b.cast(b.div(centred, b.add(root, epsilon)), x.dtype)
    tiny = smallest_normal(real)
    guard = times(b, b.div(b.constant(tiny, x.dtype), unit), max(epsilon / tiny, tiny * real.epsilon))
    return b.div(centred, b.add(root, guard))


@rule("LpNormalization(x, p=p)", rounds=True, within=4)
def lp_norm_spelled_out(op: Op, x: Value, p: int, b: Builder) -> Value:
    """x / norm, and zero where the norm is."""
    wide = widened(b, x)
    if may_overflow(b, wide, x.shape[axis_of(op)]):
        wide, _ = over_peak(b, x, [axis_of(op)])
        require(static([x.shape[axis_of(op)]])[0] <= largest(b, x) ** p, "its norm may overflow")
    size = b.reduce("ReduceL1" if p == 1 else "ReduceL2", wide, [axis_of(op)])
    return b.cast(b.div(wide, b.add(size, b.cast(b.op("Equal", size, 0), size.dtype))), x.dtype)


@rule("LRN(x, size=size)", rounds=True, within=4)
def local_response_spelled_out(op: Op, x: Value, size: int, b: Builder) -> Value:
    """x / (bias + alpha mean(x^2 over neighbouring channels))^beta."""
    wide = widened(b, x)
    if may_overflow(b, wide, size, 2):
        return _local_response_from_norms(b, op, x, size)
    squares = b.reshape(b.mul(wide, wide), (x.shape[0], 1, x.shape[1], product(x.shape[2:])))
    pads = [(size - 1) // 2, 0, size // 2, 0]
    mean = b.op("AveragePool", squares, kernel_shape=[size, 1], pads=pads, count_include_pad=1)
    base = b.add(b.mul(b.reshape(not_negative(b, mean), x.shape), op.attr("alpha")), op.attr("bias"))
    return b.cast(b.div(wide, b.op("Pow", base, op.attr("beta"))), x.dtype)


def _local_response_from_norms(b: Builder, op: Op, x: Value, size: int) -> Value:
    """The base is the square of a norm: that of the neighbours, with the root of the bias as one more."""
    alpha, bias, (channels,) = op.attr("alpha"), op.attr("bias"), static(x.shape[1:2])
    require(alpha >= 0 and bias >= 0, "its squares may overflow, and it has a negative factor")
    rows = b.reshape(times(b, x, math.sqrt(alpha / size)), (x.shape[0], 1, channels, product(x.shape[2:])))
    padded = b.op("Pad", rows, pads=[0, 0, (size - 1) // 2, 0, 0, 0, size // 2, 0])
    terms = [b.slice(padded, 2, start, start + channels) for start in range(size)]
    terms.append(b.expand(b.constant(math.sqrt(bias), x.dtype), rows.shape))
    root = b.op("Pow", b.reshape(norm(b, b.concat(terms, 1), [1], 2), x.shape), op.attr("beta"))
    return b.div(b.div(x, root), root)


def _shifted(op: Op, b: Builder) -> Value:
    return b.sub(op.input, b.reduce("ReduceMax", op.input, softmax_axes(op)))


@rule("Softmax", rounds=True, within=4)
def softmax_spelled_out(op: Op, b: Builder) -> Value:
    """exp(x - max) / sum."""
    powers = b.op("Exp", _shifted(op, b))
    count = product(powers.shape[axis] for axis in softmax_axes(op))
    wide = powers if isinstance(count, int) and count <= largest(b, powers) else widened(b, powers)
    total, unit = sum_of_fractions(b, wide, softmax_axes(op))
    return b.cast(times(b, b.div(wide, total), 1 / unit), powers.dtype)


@rule("LogSoftmax", rounds=True, within=4)
def log_softmax_spelled_out(op: Op, b: Builder) -> Value:
    """x - max - log(sum(exp(x - max)))."""
    shifted = _shifted(op, b)
    return b.sub(shifted, logarithm_of_fractions(b, b.op("Exp", shifted), softmax_axes(op)))


@rule("Hardmax(x)", mends=Cause)
def hardmax_as_comparison(op: Op, x: Value, b: Builder) -> Value:
    """1 at the position that ArgMax finds."""
    axes = softmax_axes(op)
    require(0 not in x.shape, "the tensor is empty")
    (length,) = static([product(x.shape[axis] for axis in axes)])
    rows = b.reshape(x, (product(x.shape[: axes[0]]), length, product(x.shape[axes[-1] + 1 :])))
    hit = b.op("Equal", b.op("ArgMax", rows, axis=1), bounded.arange(length).reshape(1, -1, 1))
    return b.reshape(b.cast(hit, x.dtype), x.shape)


@rule(
    "BatchNormalization(x, scale, bias, mean, variance, training_mode=1)", rounds=True, within=4, mends=Cause
)
def batch_norm_in_training(
    op: Op, x: Value, scale: Value, bias: Value, mean: Value, variance: Value, b: Builder
) -> list[Value]:
    """Standardise by the batch's own statistics, and move the running ones toward them."""
    require(len(op.outputs) == 3, "in training it has three results")
    axes, wide, momentum = [0, *range(2, x.rank)], widened(b, x), op.attr("momentum")
    y, centre, _ = _standardised(b, x, axes, op.attr("epsilon"))
    spread = b.reduce("ReduceMean", b.op("Pow", b.sub(wide, centre), 2), axes)
    running = [
        b.add(b.mul(old, momentum), b.mul(b.cast(b.reshape(new, old.shape), old.dtype), 1 - momentum))
        for old, new in ((mean, centre), (variance, spread))
    ]
    return [b.add(b.mul(y, _per_channel(b, scale, x)), _per_channel(b, bias, x)), *running]
