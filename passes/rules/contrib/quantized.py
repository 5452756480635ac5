"""The QLinear operators as float ops between quantizers, and dynamic quantization."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from onnxlower.backend import Cause
from onnxlower.ir import FLOAT, Op, Value, axis_of, ops, product, quantized_axis, require

from ...engine import Builder, rule
from ..integer_products import SHRINKAGE, dequantized_bias, quantizer, shrunk_product
from ..layout.placement import around
from ..tables import moved
from .fused import window_settings


def _floats(b: Builder, op: Op, slot: int) -> Value:
    """The operand in this slot, by the scale and zero point after it."""
    x, scale = (ops.contrib.declaring.operand(op, each) for each in (slot, slot + 1))
    return quantizer(b, "DequantizeLinear", x, scale, op.optional(slot + 2))


def _steps(b: Builder, op: Op, result: Value, slot: int) -> Value:
    zero = op.optional(slot + 1) or b.constant(0, op.output.dtype)
    return quantizer(b, "QuantizeLinear", result, ops.contrib.declaring.operand(op, slot), zero)


_GROUP: dict[str, Any] = {"mends": Cause, "rounds": True, "within": 4}


@rule("com.microsoft.QuantizeLinear", "com.microsoft.DequantizeLinear")
def quantizer_as_standard(op: Op, b: Builder) -> Value:
    """The standard's has the same meaning, and from opset 21 the same types."""
    axis = quantized_axis(op)
    return b.op(op.kind.type, *op.operands, axis=axis)


@rule("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul", **_GROUP)
def quantized_pair_as_group(op: Op, b: Builder) -> Value:
    """Add or Mul between quantizers."""
    return _steps(b, op, b.op(op.kind.type.removeprefix("QLinear"), _floats(b, op, 0), _floats(b, op, 3)), 6)


@rule("com.microsoft.QLinearSigmoid", "com.microsoft.QLinearLeakyRelu", **_GROUP)
def quantized_activation_as_group(op: Op, b: Builder) -> Value:
    """Sigmoid or LeakyRelu between quantizers."""
    return _steps(b, op, b.op(op.kind.type.removeprefix("QLinear"), _floats(b, op, 0), **op.attrs), 3)


@rule("com.microsoft.QLinearSoftmax(x, ...)", **_GROUP)
def quantized_softmax_as_group(op: Op, x: Value, b: Builder) -> Value:
    """Softmax between quantizers, with its axis as the opset that it names has it."""
    axis, scale = axis_of(op), op.operands[1]
    steps = ops.contrib.declaring.operand(op, 3).scalar
    require(
        steps and abs(1 / steps - round(1 / steps)) < 1e-4 and scale.tensor,
        "onnxruntime cuts off the reciprocal of its scale",
    )
    last = axis if op.attr("opset", 13) >= 13 else x.rank - 1
    rows = b.transpose(b.reshape(_floats(b, op, 0), around(x.shape, axis, last)), (0, 2, 1))
    return _steps(b, op, b.reshape(b.transpose(b.op("Softmax", rows, axis=2), (0, 2, 1)), x.shape), 3)


def _in_its_layout(b: Builder, op: Op, x: Value, compute: Callable[[Value], Value]) -> Value:
    last = ops.contrib.quantized.has_channels_last(op)
    return moved(b, compute(moved(b, x, -1, 1)), 1, -1) if last else compute(x)


@rule("com.microsoft.QLinearAveragePool", "com.microsoft.QLinearGlobalAveragePool", **_GROUP)
def quantized_pool_as_group(op: Op, b: Builder) -> Value:
    """An average between quantizers."""
    settings = window_settings(op) | {"count_include_pad": op.attr("count_include_pad") or None}
    require(
        not (op.attr("ceil_mode") and op.attr("count_include_pad")), "onnxruntime counts what overhangs here"
    )
    require(
        op.output.known_shape is not None or op.input.known_shape is None,
        "its window is larger than the image",
    )
    pool = partial(b.op, op.kind.type.removeprefix("QLinear"), **settings)
    return _steps(b, op, _in_its_layout(b, op, _floats(b, op, 0), pool), 3)


@rule("com.microsoft.NhwcMaxPool(x)", mends=Cause)
def channels_last_pool_as_standard(op: Op, x: Value, b: Builder) -> Value:
    """MaxPool between Transposes."""
    return _in_its_layout(b, op, x, partial(b.op, "MaxPool", **window_settings(op)))


@rule("com.microsoft.QLinearConv(x, ...)", mends=Cause)
def channels_last_conv_as_standard(op: Op, x: Value, b: Builder) -> Value:
    """The standard's QLinearConv, between Transposes."""
    settings = window_settings(op) | {"group": op.attr("group")}
    return _in_its_layout(b, op, x, lambda image: b.op("QLinearConv", image, *op.operands[1:], **settings))


@rule("com.microsoft.QLinearConcat", **_GROUP)
def quantized_concat_as_group(op: Op, b: Builder) -> Value:
    """Concat between quantizers."""
    return _steps(
        b, op, b.concat([_floats(b, op, slot) for slot in range(2, len(op.inputs), 3)], op.attr("axis")), 0
    )


@rule("com.microsoft.QLinearWhere", **_GROUP)
def quantized_choice_as_group(op: Op, b: Builder) -> Value:
    """Where between quantizers."""
    return _steps(b, op, b.op("Where", op.input, _floats(b, op, 1), _floats(b, op, 4)), 7)


@rule("com.microsoft.QGemm", **_GROUP)
def quantized_gemm_as_group(op: Op, b: Builder) -> Value:
    """Gemm between quantizers. Its bias is in the product of the two scales, and alpha applies to it too."""
    _, x_scale, _, weights, scale, zero = op.operands[:6]
    alpha, flipped, bias = op.attr("alpha"), op.attr("transB"), op.optional(6)
    if bias is not None:
        unit = b.mul(x_scale, scale)
        bias = (
            dequantized_bias(b, bias, unit)
            if bias.shape == op.output.shape[1:]
            else b.mul(b.cast(bias, FLOAT), unit)
        )
    right = quantizer(b, "DequantizeLinear", weights, scale, zero, 1 - flipped)
    made = b.op(
        "Gemm",
        _floats(b, op, 0),
        right,
        bias,
        alpha=alpha,
        beta=alpha,
        transA=op.attr("transA"),
        transB=flipped,
    )
    return _steps(b, op, made, 7) if op.optional(7) else made


@rule(
    "com.microsoft.MatMulIntegerToFloat(x, weights, x_scale, scale, optional(x_zero), optional(zero), optional(bias))",
    **_GROUP,
)
def integer_matmul_to_float_spelled_out(
    x: Value,
    weights: Value,
    x_scale: Value,
    scale: Value,
    x_zero: Value | None,
    zero: Value | None,
    bias: Value | None,
    b: Builder,
) -> Value:
    """A MatMulInteger if the target has that, and else a product of the dequantized operands."""
    require(product(x_scale.shape) == 1, "its first operand has more than one scale")
    if b.handler and b.handler.is_dtype_supported("MatMulInteger", "A", x.dtype):
        total = b.cast(b.op("MatMulInteger", x, weights, x_zero, zero), FLOAT)
    else:
        total, scale = (
            shrunk_product(b, "MatMul", (x, weights), (x_zero, zero)),
            b.mul(b.cast(scale, FLOAT), SHRINKAGE),
        )
    made = b.cast(
        b.mul(total, b.mul(b.reshape(b.cast(x_scale, FLOAT), ()), b.cast(scale, FLOAT))), x_scale.dtype
    )
    return b.add(made, bias) if bias else made


@rule("com.microsoft.DynamicQuantizeMatMul(x, weights, scale, optional(zero), optional(bias))", **_GROUP)
def dynamic_matmul_in_two_steps(
    x: Value, weights: Value, scale: Value, zero: Value | None, bias: Value | None, b: Builder
) -> Value:
    """Quantize by the operand's own range, and multiply."""
    steps, x_scale, x_zero = b.multi("DynamicQuantizeLinear", 3, x)
    return b.op("com.microsoft.MatMulIntegerToFloat", steps, weights, x_scale, scale, x_zero, zero, bias)
