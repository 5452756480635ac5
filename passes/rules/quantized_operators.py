"""A float op between quantizers as the one integer op that it stands for, for a target that has only that."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxlower.backend import Cause
from onnxlower.ir import FLOAT, INT8, INT32, UINT8, Op, Value, quantized_axis, require, static

from ..engine import Builder, rule
from . import bounded
from .integer_products import is_refused
from .simplify.identities import uniform


def _scaling(b: Builder, quantizer: Op, axis: int | None = None) -> list[Value]:
    """Its scale and zero point. Only weights may have one for each slice along an axis."""
    steps = quantizer.output if quantizer.code == "QuantizeLinear" else quantizer.input
    require(
        steps.dtype in (INT8, UINT8) and quantizer.operands[1].dtype is FLOAT,
        "it is not on bytes and float32",
    )
    require(
        quantized_axis(quantizer) in (None, axis), "its scale varies along another axis than the integer op's"
    )
    scale = quantizer.operands[1]
    return [scale, quantizer.optional(2) or b.constant(bounded.zeros(static(scale.shape)), steps.dtype)]


def _integer_bias(b: Builder, bias: Value | None, scales: Sequence[Value]) -> list[Value]:
    if bias is None:
        return []
    source, wanted = b.producer(bias, "DequantizeLinear"), b.mul(*scales).tensor
    given = source.operands[1].tensor if source and source.input.dtype is INT32 else None
    plain = source is not None and (source.optional(2) is None or uniform(source.optional(2)) == 0)
    same = given and wanted and np.allclose(given.array(), wanted.array(), rtol=2 * FLOAT.epsilon, atol=0)
    require(plain and same, "its bias is not made of int32 in the product of the two scales")
    assert source is not None
    return [source.input]


def _if_taken(b: Builder, made: Value) -> Value | None:
    return made if b.accepts(made, Cause.OP, Cause.DTYPE, Cause.FORM) else None


@rule(
    "QuantizeLinear(inner := (Conv | MatMul)(first := DequantizeLinear(...), second := DequantizeLinear(...), ...), ...)",
    rounds=True, within=4, ignores="saturate",
)  # fmt: skip
def group_as_quantized_product(op: Op, inner: Op, first: Op, second: Op, b: Builder) -> Value | None:
    """QLinearConv or QLinearMatMul."""
    if not is_refused(b, inner):
        return None
    axis = 0 if inner.code == "Conv" else 1 if second.input.rank == 2 else None
    x, weights = [first.input, *_scaling(b, first)], [second.input, *_scaling(b, second, axis)]
    bias = _integer_bias(b, inner.optional(2), (x[1], weights[1]))
    return _if_taken(b, b.op(f"QLinear{inner.code}", *x, *weights, *_scaling(b, op), *bias, **inner.attrs))


@rule(
    "QuantizeLinear(inner := (Add | Mul)(first := DequantizeLinear(...), second := DequantizeLinear(...)), ...)",
    "QuantizeLinear(inner := (Sigmoid | LeakyRelu | GlobalAveragePool)(first := DequantizeLinear(...)), ...)",
    rounds=True, within=4, ignores="saturate",
)  # fmt: skip
def group_as_quantized_operator(op: Op, inner: Op, first: Op, second: Op | None, b: Builder) -> Value | None:
    """QLinearAdd and its kin, of the domain com.microsoft."""
    sources = [first, second] if second else [first]
    if not is_refused(b, inner) or any(each.input.dtype is not op.output.dtype for each in sources):
        return None
    operands = [value for each in sources for value in (each.input, *_scaling(b, each))]
    return _if_taken(
        b, b.op(f"com.microsoft.QLinear{inner.code}", *operands, *_scaling(b, op), **inner.attrs)
    )


@rule(
    "QuantizeLinear(inner := (MaxPool | Reshape | Flatten | Transpose)(first := DequantizeLinear(...), ...), ...)",
    ignores="saturate",
)
def group_on_integers(op: Op, inner: Op, first: Op, b: Builder) -> Value | None:
    """An op that only selects, between two quantizers with the same steps, can select the integers."""
    if not is_refused(b, inner):
        return None
    before, after = ([value.scalar for value in _scaling(b, each)] for each in (first, op))
    if before != after or None in before or not before[0] > 0 or first.input.dtype is not op.output.dtype:
        return None
    return _if_taken(b, b.like(inner, first.input, *inner.inputs[1:])[0])
