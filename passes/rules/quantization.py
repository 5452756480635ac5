"""Quantizers as arithmetic, and their removal on request."""

from __future__ import annotations

import numpy as np

from onnxlower.backend import Cause
from onnxlower.ir import INT16, UINT16, Op, Value, ops, quantized_axis, require

from ..engine import Builder, rule
from .precision import is_half

_ALL = (Cause.OP, Cause.DTYPE, Cause.OPSET)


def _per_element(op: Op, b: Builder, per_group: Value) -> Value:
    """A scale or zero point as a float that broadcasts to the first operand."""
    axis, scale = quantized_axis(op), op.operands[1].dtype
    require(scale.is_float and not op.attr("precision"), "it divides in a precision of its own")
    shape = [per_group.shape[0] if each == axis else 1 for each in range(op.input.rank)]
    return b.cast(b.reshape(per_group, shape), b.real if scale.bits <= 32 else scale)


@rule("QuantizeLinear(x, scale, optional(zero))", last_resort=True, mends=_ALL, ignores="saturate", within=1)
def quantize_as_arithmetic(op: Op, x: Value, scale: Value, zero: Value | None, b: Builder) -> Value:
    """clip(round(x / scale) + zero)."""
    steps, divisor = op.output.dtype, _per_element(op, b, scale)
    require(steps.is_integer and divisor.dtype.holds(steps), f"{divisor.dtype} does not hold {steps}")
    if is_half(divisor) or is_half(scale):
        b.rounds()
    level = b.op("Round", b.div(b.cast(x, divisor.dtype), divisor))
    level = b.add(level, _per_element(op, b, zero)) if zero else level
    return b.carries(b.op("Clip", level, min=steps.bounds[0], max=steps.bounds[1]), op.output)


@rule("DequantizeLinear(x, scale, optional(zero))", last_resort=True, mends=_ALL, within=1)
def dequantize_as_arithmetic(op: Op, x: Value, scale: Value, zero: Value | None, b: Builder) -> Value:
    """(x - zero) scale."""
    require(x.dtype.is_integer, "its operand is not made of integers")
    factor = _per_element(op, b, scale)
    if is_half(factor):
        b.require_fit(factor.dtype, x)
        b.rounds()
    steps = b.cast(x, factor.dtype)
    return b.cast(b.mul(b.sub(steps, _per_element(op, b, zero)) if zero else steps, factor), op.output.dtype)


@rule(
    "DequantizeLinear(quantize := QuantizeLinear(x, scale, zero), scale, zero)",
    rounds=True,
    within=1,
    ignores="saturate",
)
def strip_16_bit_pair(op: Op, quantize: Op, x: Value, b: Builder) -> Value | None:
    """Leave out a 16-bit pair. Values beyond its range are no longer clipped."""
    wide = quantize.output.dtype in (INT16, UINT16) and x.dtype is op.output.dtype
    return x if wide and quantized_axis(quantize) == quantized_axis(op) else None


@rule(
    "DequantizeLinear(const(steps), const(scale), const(zero))",
    "DequantizeLinear(const(steps), const(scale))",
)
def dequantize_weights(op: Op, steps: Value, scale: Value, zero: Value | None, b: Builder) -> Value:
    """Store a constant as floats instead of integers and scales."""
    assert steps.tensor and scale.tensor
    offset = (
        ops.quantization.spread(op, zero.tensor.array().astype(np.float64)) if zero and zero.tensor else 0
    )
    centred = (steps.tensor.array().astype(np.float64) - offset).astype(np.float32)
    with np.errstate(all="ignore"):
        return b.constant(
            centred * ops.quantization.spread(op, scale.tensor.array().astype(np.float32)), op.output.dtype
        )
