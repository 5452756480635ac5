"""Products of quantized integers: between quantizers, or in exact arithmetic."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from onnxlower.backend import Cause
from onnxlower.ir import FLOAT, INT32, DType, NeedsOpset, Op, Value, product, quantized_axis, require, static

from ..engine import Builder, rule
from . import bounded
from .convolutions import patches_of, weighed
from .facts import counted
from .quantization import as_steps
from .simplify.identities import uniform
from .tables import MAX_BRANCHES

SHRINKAGE = 2.0**14


def lined_up(b: Builder, each: Value, like: Value, axis: int) -> Value:
    """A scale or zero point that broadcasts to `like`. A vector goes along `axis`."""
    if product(each.shape) == 1:
        return b.reshape(each, ())
    return (
        each if each.rank > 1 else b.reshape(each, (each.shape[0], *[1] * (like.rank - axis % like.rank - 1)))
    )


def _axes(op: Op) -> tuple[int, int, int]:
    """The axes along which the first operand, the second one and the result may have a scale for each slice."""
    return (1, 0, 1) if "Conv" in op.code else (-2, -1, -1)


def centred(b: Builder, op: Op, dtype: DType) -> list[Value]:
    """Both operands of a MatMulInteger or ConvInteger, less their zero points."""
    sides = []
    for side, axis in enumerate(_axes(op)[:2]):
        x, zero = b.cast(op.operands[side], dtype), op.optional(2 + side)
        sides.append(
            b.sub(x, lined_up(b, b.cast(zero, dtype), x, axis)) if zero and uniform(zero) != 0 else x
        )
    return sides


def _stays_exact(b: Builder, op: Op, sides: Sequence[Value]) -> bool:
    assert op.definition.terms is not None
    (terms,) = static([op.definition.terms(op)])
    return (
        terms * math.prod(b.range(each).magnitude for each in sides) <= b.precision(sides[0]).exact_bounds[1]
    )


@rule("MatMulInteger")
def integer_matmul_widened(op: Op, b: Builder) -> Value:
    """Subtract the zero points in int32, and multiply there."""
    return b.op("MatMul", *centred(b, op, INT32))


@rule("MatMulInteger", "ConvInteger", mends=Cause)
def integer_product_in_float(op: Op, b: Builder) -> Value:
    """In floats, where no sum can be too large for them to count."""
    sides = centred(b, op, b.real)
    require(_stays_exact(b, op, sides), f"its sums may be too large to be exact in {b.precision(b.real)}")
    total = b.op(op.code.removesuffix("Integer"), *sides, **op.attrs)
    return b.cast(counted(b, total, *b.precision(b.real).exact_bounds), INT32)


@rule("ConvInteger(x, ...)", mends=Cause, last_resort=True)
def integer_conv_as_matmul(op: Op, x: Value, b: Builder) -> Value:
    """Subtract the zero points in int32, and multiply the windows there."""
    image, weights = centred(b, op, INT32)
    return weighed(b, op, weights, patches_of(b, op, image), None)


@rule("MatMul(left, right)", mends=Cause.DTYPE)
def whole_product_in_halves(op: Op, left: Value, right: Value, b: Builder) -> Value | None:
    """Halve the depth of a product of small integers, until floats can count each part."""
    if (
        left.dtype.is_float
        or min(left.rank, right.rank) < 2
        or _stays_exact(b, op, [b.cast(left, b.real), right])
    ):
        return None
    (depth,), largest = static(left.shape[-1:]), math.prod(b.range(each).magnitude for each in (left, right))
    require(
        depth > 1 and depth * largest <= MAX_BRANCHES * b.precision(b.real).exact_bounds[1],
        "its integers are too large",
    )
    spans = ((0, depth // 2), (depth // 2, depth))
    return b.add(*(b.op("MatMul", b.slice(left, -1, *span), b.slice(right, -2, *span)) for span in spans))


def quantizer(b: Builder, code: str, x: Value, scale: Value, zero: Value | None, axis: int = 1) -> Value:
    """A QuantizeLinear or DequantizeLinear, with one scale or one for each slice along an axis."""
    require(scale.rank < 2, "it has a scale for each row of each matrix")
    if zero and product(scale.shape) == 1 and (number := uniform(zero)) is not None:
        zero = b.constant(number, zero.dtype)
    if product(scale.shape) == 1 and product(zero.shape if zero else ()) == 1:
        return b.op(code, x, b.reshape(scale, ()), zero and b.reshape(zero, ()))
    shape = [x.shape[axis]]
    return b.op(code, x, b.expand(scale, shape), zero and b.expand(zero, shape), axis=axis % x.rank)


def has_quantizers(b: Builder) -> bool:
    return b.handler is None or bool(b.handler.supported_dtypes("DequantizeLinear", "x"))


def dequantized_bias(b: Builder, bias: Value, scale: Value) -> Value:
    """It stays int32 if the target can read it so."""
    if b.handler and b.handler.is_dtype_supported("DequantizeLinear", "x", INT32):
        with suppress(NeedsOpset):
            return quantizer(b, "DequantizeLinear", bias, scale, None, 0)
    return b.mul(b.cast(bias, scale.dtype), scale)


@rule("QLinearConv", "QLinearMatMul", mends=Cause, rounds=True, within=4)
def quantized_product_as_group(op: Op, b: Builder) -> Value | None:
    """The float op between DequantizeLinear and QuantizeLinear, which a backend reads as the same integer op."""
    x, x_scale, x_zero, weights, scale, zero, y_scale, y_zero = op.operands[:8]
    if not has_quantizers(b):
        return None
    x_scale, scale, y_scale = (b.cast(each, FLOAT) for each in (x_scale, scale, y_scale))
    first, second, _ = _axes(op)
    sides = [
        quantizer(b, "DequantizeLinear", x, x_scale, x_zero, first),
        quantizer(b, "DequantizeLinear", weights, scale, zero, second),
    ]
    sides += [dequantized_bias(b, bias, b.mul(x_scale, scale))] if (bias := op.optional(8)) else []
    return quantizer(
        b, "QuantizeLinear", b.op(op.code.removeprefix("QLinear"), *sides, **op.attrs), y_scale, y_zero, first
    )


@rule("QLinearConv", "QLinearMatMul", mends=Cause, rounds=True, within=1, last_resort=True)
def quantized_product_as_integers(op: Op, b: Builder) -> Value:
    """Sum in integers, and round once to the result's steps."""
    x, x_scale, x_zero, weights, scale, zero, y_scale, y_zero = op.operands[:8]
    zero = zero if (number := uniform(zero)) is None else b.constant(number, zero.dtype)
    first, _, last = _axes(op)
    if op.code == "QLinearConv" and zero.rank:
        # runtimes take only one zero point for a ConvInteger's weights
        ones = b.constant(bounded.ones(static(weights.shape)), weights.dtype)
        total, sums = (b.op("ConvInteger", x, each, x_zero, **op.attrs) for each in (weights, ones))
        total = b.sub(total, b.mul(sums, lined_up(b, b.cast(zero, INT32), sums, last)))
    else:
        total = b.op(f"{op.code.removeprefix('QLinear')}Integer", x, weights, x_zero, zero, **op.attrs)
    total = b.add(total, lined_up(b, bias, total, last)) if (bias := op.optional(8)) else total
    x_scale, scale, y_scale, y_zero = (
        lined_up(b, b.cast(each, FLOAT), total, axis)
        for each, axis in ((x_scale, first), (scale, last), (y_scale, first), (y_zero, first))
    )
    require(b.range(total).magnitude <= b.precision(FLOAT).bounds[1], "its sums may overflow half precision")
    level = b.op("Round", b.mul(b.cast(total, FLOAT), b.div(b.mul(x_scale, scale), y_scale)))
    return as_steps(b, b.add(level, y_zero), op.output)


def in_floats(b: Builder, steps: Value, scale: Value, zero: Value | None, axis: int) -> Value:
    """(steps - zero) scale. Weights stay integers in the file, behind a DequantizeLinear."""
    if steps.tensor and scale.tensor and scale.rank < 2 and (zero is None or (zero.tensor and zero.rank < 2)):
        return b.cast(quantizer(b, "DequantizeLinear", steps, b.cast(scale, FLOAT), zero, axis), scale.dtype)
    x = b.cast(steps, scale.dtype)
    x = b.sub(x, lined_up(b, b.cast(zero, scale.dtype), x, axis)) if zero else x
    return x if uniform(scale) == 1 else b.mul(x, lined_up(b, scale, x, axis))


def is_refused(b: Builder, op: Op) -> bool:
    return b.handler is None or not b.accepts(op.output, Cause.OP, Cause.DTYPE, Cause.FORM)


def shrunk_product(
    b: Builder, code: str, sides: Sequence[Value], zeros: Sequence[Value | None], **settings: Any
) -> Value:
    """A MatMul or Conv of bytes, over `SHRINKAGE`. Powers of two keep it exact, and within half precision's range."""
    axes, step = (1, 0) if code == "Conv" else (-2, -1), b.constant(SHRINKAGE**-0.5, FLOAT)
    return b.op(
        code,
        *(in_floats(b, x, step, zero, axis) for x, zero, axis in zip(sides, zeros, axes, strict=True)),
        **settings,
    )


def _shrunk(b: Builder, inner: Op) -> Value:
    zeros = inner.optional(2), inner.optional(3)
    return shrunk_product(b, inner.code.removesuffix("Integer"), inner.operands[:2], zeros, **inner.attrs)


_INTEGER_PRODUCT = "Cast(inner := (MatMulInteger | ConvInteger)(...))"


@rule(f"Mul({_INTEGER_PRODUCT}, Mul(first, const(second)))", rounds=True, within=2)
def scaled_integer_product(op: Op, inner: Op, first: Value, second: Value, b: Builder) -> Value | None:
    """What the dynamic quantizer writes. The constant scale makes up for the shrinking, so that no value is large."""
    if op.output.dtype is not FLOAT or not is_refused(b, inner) or not b.range(second).magnitude < SHRINKAGE:
        return None
    return b.mul(_shrunk(b, inner), b.mul(first, b.mul(second, SHRINKAGE)))


@rule(_INTEGER_PRODUCT, rounds=True, within=4)
def integer_product_read_as_float(op: Op, inner: Op, b: Builder) -> Value | None:
    """A product of integers that is only read as a float can be summed in floats."""
    if op.output.dtype is not FLOAT or not is_refused(b, inner):
        return None
    return b.mul(_shrunk(b, inner), SHRINKAGE)


@rule("DequantizeLinear(gather := Gather(const(table), _), const(scale), optional(zero))")
def gather_from_dequantized(op: Op, gather: Op, table: Value, b: Builder) -> Value | None:
    """Where the target gathers no bytes, the table is dequantized instead of the rows, and stays bytes in the file."""
    if (
        quantized_axis(op) is not None
        or not is_refused(b, gather)
        or not all(each.tensor for each in op.operands[1:])
    ):
        return None
    return b.like(gather, b.like(op, table, *op.inputs[1:])[0], gather.operands[1])[0]
