"""Constant scales, biases and padding, absorbed by the Conv or Gemm next to them."""

from __future__ import annotations

import numpy as np

from onnxlower.ir import (
    DOUBLE,
    FLOAT,
    Array,
    Declined,
    Op,
    Value,
    is_static,
    ops,
    padded,
    padding,
    parameter,
    permutation,
    static,
)

from ...engine import Builder, rule
from .. import bounded
from ..layout.views import regrouped, traced
from ..precision import smallest_normal

# The rule that names these finds the op again, and passes all its settings on.
_TOLD_BY_TRACING = "B auto_pad dilations group output_padding output_shape pads perm strides"
# Smaller scales, or any above 1, could together take an operand out of range where each alone does not.
_LEAST_SCALE = 2**-4


def _array(value: Value | None) -> Array:
    if value is None or value.tensor is None:
        raise Declined("an operand is not a constant")
    return value.tensor.array().astype(np.float64)


def _keeps_in_range(b: Builder, weights: Value, factor: Array) -> bool:
    """Whether the largest weight, once it is scaled, is still a normal number."""
    peak, real = b.range(weights).magnitude * np.abs(factor).max(initial=0), b.precision(weights)
    return bool(smallest_normal(real) <= peak <= real.bounds[1])


def _rescaled(b: Builder, conv: Op, factor: Array | None, shift: Array) -> Value | None:
    """The convolution times `factor` plus `shift`, both per output channel."""
    weights, bias = conv.operands[1], conv.optional(2)
    # In half precision, the scaled weights could overflow or vanish.
    if (
        b.is_shared(conv.output)
        or weights.tensor is None
        or (factor is not None and weights.dtype not in (FLOAT, DOUBLE))
    ):
        return None
    total = (_array(bias) if bias else 0) * (1 if factor is None else factor) + shift
    if not (np.abs([total, total if factor is None else factor]) <= b.precision(weights).bounds[1]).all():
        return None
    if factor is not None:
        halved = b.precision(weights) is not weights.dtype
        if b.is_shared(weights) or (halved and not _keeps_in_range(b, weights, factor)):
            return None
        shape, groups = weights.tensor.shape, conv.attr("group")
        if conv.code == "Conv":
            scaled = weights.tensor.reshaped((len(factor), weights.tensor.size // len(factor))).scaled(
                factor[:, None]
            )
        else:
            by_group = weights.tensor.reshaped(
                (groups, shape[0] // groups, shape[1], int(np.prod(shape[2:])))
            )
            scaled = by_group.scaled(factor.reshape(groups, 1, -1, 1))
        weights = Value.constant(scaled.reshaped(shape), weights.name)
    has_bias = bias is not None or total.any()
    return b.like(conv, conv.input, weights, *([b.constant(total, weights.dtype)] if has_bias else []))[0]


@rule("Conv|ConvTranspose -> BatchNormalization", rounds=True, within=4, ignores="momentum")
def batch_norm_into_conv(conv: Op, norm: Op, b: Builder) -> Value | None:
    """At inference, the normalisation is a scale and a shift for each channel."""
    if ops.normalisation.is_training(norm) or not norm.attr("spatial", 1):
        return None
    scale, shift, mean, variance = map(_array, norm.inputs[1:])
    with np.errstate(all="ignore"):
        factor = scale / np.sqrt(variance + norm.attr("epsilon"))
        return _rescaled(b, conv, factor, shift - mean * factor)


@rule(
    "(Add | Mul)((Conv | ConvTranspose | Reshape | Transpose)(...), const(constant))",
    rounds=True,
    within=2,
    ignores=_TOLD_BY_TRACING,
)
def constant_into_conv(op: Op, constant: Value, b: Builder) -> Value | None:
    """A constant for each channel joins the bias or the weights, also through Reshapes and Transposes."""
    x = op.operands[op.input is constant]
    source, view, _ = traced(b, x, private=True)
    conv = b.producer(source, "Conv", "ConvTranspose")
    if conv is None or x.shape != op.output.shape or (op.code == "Mul" and source is not x):
        return None
    (channels,) = static(source.shape[1:2])
    values, full = _array(constant), x.shape
    if view.moves:
        if (shape := regrouped(constant.shape, full, view.shape)) is None or not is_static(shape):
            return None
        values, full = values.reshape(static(shape)).transpose(view.inverse.perm), view.digits
    shape = regrouped(values.shape, full, source.shape)
    if shape is None or any(size != 1 for axis, size in enumerate(shape) if axis != 1):
        return None
    values = np.broadcast_to(values.reshape(-1), channels)
    fused = _rescaled(b, conv, *((None, values) if op.code == "Add" else (values, bounded.zeros(channels))))
    if fused is None or source is x:
        return fused
    steps = []
    while x is not source and (step := b.producer(x)):
        steps.append(step)
        x = step.input
    for step in reversed(steps):
        fused = b.like(step, fused, *step.inputs[1:])[0]
    return fused


@rule(
    "Add(conv := Conv(x, weights), shift := DequantizeLinear(const(_), ...))",
    rounds=True,
    within=2,
)
def quantized_bias_into_conv(conv: Op, x: Value, weights: Value, shift: Op, b: Builder) -> Value | None:
    """Converters take a quantized bias only as an operand of its Conv."""
    made, bias = conv.output, shift.output
    by_channel = (1, made.shape[1], *[1] * (made.rank - 2))
    if b.is_shared(made) or shift.attr("block_size", 0) or bias.shape not in (by_channel, by_channel[1:]):
        return None
    steps = b.constant(_array(shift.input).reshape(-1), shift.input.dtype)
    return b.like(
        conv, x, weights, *b.like(shift, steps, *shift.inputs[1:], axis=0 if shift.operands[1].rank else None)
    )[0]


@rule("Pad -> Conv")
def pad_into_conv(pad: Op, conv: Op, b: Builder) -> Value | None:
    """Zeros around the image are the convolution's own padding."""
    pads = padding(pad)
    zeros = pad.attr("mode") == "constant" and parameter(pad, "value", 0) == 0
    if not zeros or conv.attr("auto_pad") != "NOTSET" or any(map(any, pads[:2])) or min(map(min, pads)) < 0:
        return None
    added = [pair[side] for side in (0, 1) for pair in pads[2:]]
    total = [a + c for a, c in zip(added, conv.attr("pads") or [0] * len(added), strict=True)]
    return b.like(conv, pad.input, *conv.inputs[1:], pads=total)[0]


@rule("Add(matmul := MatMul(x, weights), bias)", rounds=True, within=2)
def matmul_add_as_gemm(matmul: Op, x: Value, weights: Value, bias: Value, b: Builder) -> Value | None:
    """For matrices, if the bias does not widen the product."""
    product = matmul.output
    if b.is_shared(product) or product.dtype not in (FLOAT, DOUBLE) or (x.rank, weights.rank) != (2, 2):
        return None
    fits = bias.rank <= 2 and all(
        d in (1, full) for d, full in zip(padded(bias.shape, 2), product.shape, strict=True)
    )
    return b.op("Gemm", x, weights, bias) if fits else None


# Being unread, any scale or transposition of the Gemm keeps this from firing.
@rule("Reshape(gemm := Gemm(before := Reshape(x), weights, optional(bias)))", rounds=True, within=2)
def gemm_between_reshapes(
    op: Op, gemm: Op, before: Op, x: Value, weights: Value, bias: Value | None, b: Builder
) -> Value | None:
    """MatMul takes the leading axes as they are."""
    if b.is_shared(gemm.output) or b.is_shared(before.output) or x.rank < 3 or (bias and bias.rank > 1):
        return None
    if x.shape[-1] != before.output.shape[-1] or op.output.shape != (*x.shape[:-1], gemm.output.shape[-1]):
        return None
    product = b.op("MatMul", x, weights)
    return b.add(product, bias) if bias else product


@rule("Gemm")
def transpose_into_gemm(op: Op, b: Builder) -> Value | None:
    """Gemm transposes its operands itself."""
    for slot, flag in enumerate(("transA", "transB")):
        earlier = b.producer(op.inputs[slot], "Transpose")
        if earlier and earlier.input.rank == 2 and earlier.attr("perm", (1, 0)) == (1, 0):
            inputs = [earlier.input if i == slot else each for i, each in enumerate(op.inputs)]
            return b.like(op, *inputs, **{flag: int(not op.attr(flag))})[0]
    return None


@rule("MatMul(first := Mul(left, scalar(p)), second := Mul(right, scalar(q)))", rounds=True, within=4)
def one_scale_for_a_product(
    first: Op, left: Value, p: Value, second: Op, right: Value, q: Value, b: Builder
) -> Value | None:
    """(p x) (q z) = (p q x) z. Exporters split attention's scale in two, which only half precision needs."""
    if b.precision(left) not in (FLOAT, DOUBLE) or b.is_shared(first.output) or b.is_shared(second.output):
        return None
    if right.rank != second.output.rank or not all(_LEAST_SCALE <= abs(each.scalar) <= 1 for each in (p, q)):
        return None
    return b.op("MatMul", b.mul(left, b.mul(p, b.reshape(q, ()))), right)


@rule("MatMul(x, const(weights))", ignores="perm allowzero")
def product_before_repetition(op: Op, x: Value, weights: Value, b: Builder) -> Value | None:
    """Rows that are only repeated are multiplied once."""
    view = b.producer(x, "Transpose", "Reshape")
    repeated = b.producer(view.input if view else x, "Expand", "Tile")
    if repeated is None or weights.rank != 2 or b.is_shared(x) or b.is_shared(repeated.output):
        return None
    after = static(repeated.output.shape)
    before, order = (
        padded(repeated.input.shape, len(after)),
        permutation(view) if view and view.code == "Transpose" else (),
    )
    whole_rows = before[-1:] == after[-1:] == x.shape[-1:] and order[-1:] in ((), (len(after) - 1,))
    if not whole_rows or any(old not in (1, new) for old, new in zip(before, after, strict=True)):
        return None
    made = b.expand(b.op("MatMul", repeated.input, weights), (*after[:-1], weights.shape[1]))
    return b.transpose(made, order) if order else b.reshape(made, op.output.shape)
