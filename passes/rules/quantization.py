"""Quantizers as arithmetic, and their removal on request."""

from __future__ import annotations

import math

from onnxlower.backend import BackendHandler, Cause
from onnxlower.ir import (
    FLOAT,
    INT8,
    INT16,
    PLAIN,
    UINT8,
    UINT16,
    DType,
    Op,
    Tensor,
    Trait,
    Value,
    axis_of,
    dequantizer_of,
    ops,
    product,
    quantized_axis,
    require,
    static,
)

from ..engine import Builder, rule
from . import bounded
from .facts import counted, flag
from .precision import is_half
from .simplify.identities import uniform
from .tables import gathered

# A smaller constant is simply stored as floats.
WORTH_PACKING = 1 << 10
_ALL = (Cause.OP, Cause.DTYPE, Cause.OPSET, Cause.FORM)


def _per_element(op: Op, b: Builder, per_group: Value) -> Value:
    """A scale or zero point as a float that broadcasts to the first operand."""
    scale, rank = op.operands[1].dtype, op.input.rank
    require(scale.is_float and not op.attr("precision"), "it divides in a precision of its own")
    real = b.cast(per_group, b.real if scale.bits <= 32 else scale)
    if (blocks := op.attr("block_size")) and product(per_group.shape) != 1:
        return gathered(
            b, real, bounded.arange(static([op.input.shape[axis_of(op)]])[0]) // blocks, axis_of(op)
        )
    axis = quantized_axis(op)
    return b.reshape(real, [per_group.shape[0] if each == axis else 1 for each in range(rank)])


def as_steps(b: Builder, level: Value, like: Value) -> Value:
    """Whole floats, saturated to the integer type of `like`. What a NaN becomes is open."""
    low, high = like.dtype.bounds
    return b.cast(counted(b, b.op("Clip", level, min=low, max=high), low, high), like.dtype)


@rule(
    "(QuantizeLinear | com.microsoft.QuantizeLinear)(x, scale, optional(zero))",
    last_resort=True,
    mends=_ALL,
    ignores="saturate",
    within=1,
)
def quantize_as_arithmetic(op: Op, x: Value, scale: Value, zero: Value | None, b: Builder) -> Value:
    """clip(round(x / scale) + zero)."""
    steps, divisor = op.output.dtype, _per_element(op, b, scale)
    require(
        steps.is_integer and b.precision(divisor).holds(steps),
        f"{b.precision(divisor)} does not hold {steps}",
    )
    if min(divisor.dtype.bits, scale.dtype.bits) < 32:
        b.rounds()
    level = b.op("Round", b.div(b.cast(x, divisor.dtype), divisor))
    level = b.add(level, _per_element(op, b, zero)) if zero else level
    return as_steps(b, level, op.output)


@rule(
    "(DequantizeLinear | com.microsoft.DequantizeLinear)(x, scale, optional(zero))",
    last_resort=True,
    mends=_ALL,
    within=1,
)
def dequantize_as_arithmetic(op: Op, x: Value, scale: Value, zero: Value | None, b: Builder) -> Value:
    """(x - zero) scale."""
    require(x.dtype.is_integer, "its operand is not made of integers")
    factor = _per_element(op, b, scale)
    if is_half(b, factor) and (x.tensor is None or factor.dtype.bits < 32):
        # a constant is folded in its own type
        b.require_fit(factor.dtype, x)
    if factor.dtype.bits < 32:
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
    "DequantizeLinear(quantize := QuantizeLinear(x, const(scale), const(zero)), scale, zero)",
    ignores="saturate",
)
def requantized(op: Op, quantize: Op, x: Value, scale: Value, zero: Value, b: Builder) -> Value | None:
    """Leave out a pair whose operand is on its steps already, where the target gains nothing by it."""
    steps = zero.dtype
    # In float32, a whole number of up to 16 bits times the scale and over it again is still nearest to itself.
    exact = steps.is_integer and steps.bits <= 16 and scale.dtype is x.dtype is op.output.dtype is FLOAT
    if not exact or quantize.attr("precision") or not 1e-30 < (scale.scalar or 0) < 1e30:
        return None
    source = dequantizer_of(x, b.producer) if lacks_fast_quantizer(b, quantize) else None
    if source is None or source.input.dtype is not steps:
        return None
    return x if [each.scalar for each in source.operands[1:]] == [scale.scalar, zero.scalar] else None


_CONSTANT_STEPS = [
    f"(DequantizeLinear | com.microsoft.DequantizeLinear)(const(steps), const(scale){more})"
    for more in ("", ", const(zero)")
]


def note_widening(b: Builder, narrow: DType, wide: DType) -> None:
    b.note(
        "widened",
        f"{narrow} weights are written as {wide}, which takes {wide.bits // narrow.bits} times the bytes",
    )


def _as_floats(op: Op, steps: Value, scale: Value, zero: Value | None, b: Builder) -> Value:
    assert steps.tensor and scale.tensor
    require(steps.dtype.is_integer and scale.dtype.is_float, "its operand is not made of integers")
    shape, zeros, blocks = steps.tensor.shape, zero.tensor if zero else None, op.attr("block_size")
    require(zeros is None or zeros.size == scale.tensor.size, "it has not one zero point for each scale")
    if not blocks or scale.tensor.size == 1:
        axis = quantized_axis(op)
        run = math.prod(shape[0 if axis is None else axis + 1 :])
    elif axis_of(op) == len(shape) - 1 and shape[-1] % blocks == 0:
        run = blocks
    else:  # the scales do not follow each other in the order of the elements
        spread = [
            each and Tensor.of(ops.quantization.spread(op, each.array())) for each in (scale.tensor, zeros)
        ]
        return b.constant(steps.tensor.dequantized(op.output.dtype, *spread, 1))  # type: ignore[call-arg, arg-type]
    return b.constant(steps.tensor.dequantized(op.output.dtype, scale.tensor, zeros, max(run, 1)))


@rule(*_CONSTANT_STEPS)
def dequantize_weights(op: Op, steps: Value, scale: Value, zero: Value | None, b: Builder) -> Value:
    """Store a constant as floats instead of integers and scales."""
    return _as_floats(op, steps, scale, zero, b)


@rule(*_CONSTANT_STEPS, mends=_ALL, last_resort=True)
def weights_as_floats(op: Op, steps: Value, scale: Value, zero: Value | None, b: Builder) -> Value:
    """Where the target cannot read quantized weights at all, they are widened as they are written."""
    if steps.dtype.bits < op.output.dtype.bits and steps.tensor and steps.tensor.nbytes >= WORTH_PACKING:
        note_widening(b, steps.dtype, op.output.dtype)
    return _as_floats(op, steps, scale, zero, b)


@rule(mends=Cause.FORM, within=1)
def weights_outside_the_group(op: Op, b: Builder) -> list[Value] | None:
    """For a target that refuses the op with these quantized weights: large ones are scaled apart, small ones stored as floats."""
    if not any(each.attribute == "group" for each in b.refusals):
        return None

    def apart(weights: Value | None) -> Value | None:
        source = weights and b.producer(weights)
        if not (source and source.has(Trait.QUANTIZES) and all(each.tensor for each in source.operands)):
            return weights
        steps, scale, zero = source.input, source.operands[1], source.optional(2)
        if steps.tensor and (steps.tensor.nbytes < WORTH_PACKING or steps.dtype.bits > 16):
            return _as_floats(source, steps, scale, zero, b)
        level = b.op("DequantizeLinear", steps, b.constant(1, FLOAT), b.constant(0, steps.dtype))
        level = b.sub(level, _per_element(source, b, zero)) if zero and uniform(zero) != 0 else level
        return b.cast(b.mul(level, _per_element(source, b, scale)), source.output.dtype)

    inputs = [apart(each) for each in op.inputs]
    return None if inputs == list(op.inputs) else b.like(op, *inputs)


@rule(*_CONSTANT_STEPS, mends=(Cause.DTYPE, Cause.OPSET))
def packed_weights_as_bytes(
    op: Op, steps: Value, scale: Value, zero: Value | None, b: Builder
) -> Value | None:
    """Integers of 2 or 4 bits become bytes, which is still less than floats."""
    if steps.dtype.bits >= 8 or not steps.dtype.is_integer:
        return None
    byte = INT8 if steps.dtype.bounds[0] else UINT8
    note_widening(b, steps.dtype, byte)
    return b.like(op, b.cast(steps, byte), scale, *[b.cast(zero, byte)] if zero else [])[0]


@rule(
    "DequantizeLinear(const(steps), scale, optional(zero), block_size=size)", mends=(Cause.FORM, Cause.OPSET)
)
def blocks_as_rows(
    op: Op, steps: Value, scale: Value, zero: Value | None, size: int, b: Builder
) -> Value | None:
    """Each block along the last axis is a row with a scale of its own."""
    if not size or axis_of(op) != steps.rank - 1 or static(steps.shape)[-1] % size:
        return None
    rows = product(scale.shape)
    vectors = [b.reshape(each, [rows]) for each in (scale, zero) if each]
    return b.reshape(
        b.cast(b.op("DequantizeLinear", b.reshape(steps, (rows, size)), *vectors, axis=0), op.output.dtype),
        steps.shape,
    )


@rule("DynamicQuantizeLinear(x)", mends=Cause, rounds=True, within=1)
def dynamic_quantize_as_arithmetic(op: Op, x: Value, b: Builder) -> list[Value]:
    """The scale spreads the range of x, with 0, over 255 steps."""
    require(0 not in x.shape, "the tensor is empty")
    low, high = (b.op(code, b.reduce(f"Reduce{code}", x, range(x.rank)), 0) for code in ("Min", "Max"))
    scale = b.add(b.div(b.sub(high, low), 255), flag(b, "Equal", low, high, x.dtype))
    zero = b.op("Round", b.op("Clip", b.div(b.op("Neg", low), scale), min=0, max=255))
    steps = as_steps(b, b.add(b.op("Round", b.div(x, scale)), zero), op.output)
    return [steps, b.reshape(scale, ()), b.cast(counted(b, b.reshape(zero, ()), 0, 255), UINT8)]


def _one_and_zero(b: Builder, steps: DType) -> tuple[Value, Value]:
    require(steps in (INT8, UINT8, INT16, UINT16), "no quantizer has this type")
    return b.constant(1, FLOAT), b.constant(0, steps)


@rule("Cast(x)", mends=Cause.DTYPE)
def cast_as_dequantize(op: Op, x: Value, b: Builder) -> Value | None:
    """For a target that reads narrow integers only through DequantizeLinear: a scale of 1."""
    if not x.dtype.is_integer or x.dtype.bits > 16 or op.output.dtype not in PLAIN:
        return None
    real = counted(b, b.op("DequantizeLinear", x, *_one_and_zero(b, x.dtype)), *b.range(x)[:2])
    return b.cast(real, op.output.dtype)


@rule("Cast(x)", mends=Cause.DTYPE)
def cast_as_quantize(op: Op, x: Value, b: Builder) -> Value | None:
    """And the other way, for whole numbers that fit."""
    steps = op.output.dtype
    if not steps.is_integer or steps.bits > 16 or not b.fits(x, steps):
        return None
    if x.dtype is not FLOAT:
        return b.op("Cast", b.cast(x, FLOAT), to=steps) if x.dtype.is_integer and b.fits(x, FLOAT) else None
    return b.op("QuantizeLinear", x, *_one_and_zero(b, steps))


def lacks_fast_quantizer(b: Builder, quantize: Op) -> bool:
    """Then the target runs no op on integers in place of a group of DequantizeLinear, op and QuantizeLinear."""
    handler = b.handler
    return handler is not None and (
        not handler.is_dtype_supported(quantize.code, "y", quantize.output.dtype) or handler.is_dear(quantize)
    )


def reads_packed(handler: BackendHandler | None, dtype: DType = DType.UINT4) -> bool:
    return handler is None or handler.is_dtype_supported("DequantizeLinear", "x", dtype)
