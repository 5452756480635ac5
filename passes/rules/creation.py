"""Operators that make a tensor from sizes, from constants."""

from __future__ import annotations

import numpy as np

from onnxlower.backend import Cause
from onnxlower.ir import BOOL, Declined, Op, Value, ops, parameter_operand, require, static

from ..engine import Builder, rule
from . import bounded
from .tables import MAX_TABLE, index_table


@rule("EyeLike", mends=Cause)
def eye_as_constant(op: Op, b: Builder) -> Value:
    """The shape is known."""
    rows, columns = static(op.input.shape)
    if rows * columns > MAX_TABLE:
        raise Declined("the constant would be too large")
    return b.constant(np.eye(rows, columns, op.attr("k")), op.output.dtype)


@rule("ConstantOfShape")
def fill_as_expand(op: Op, b: Builder) -> Value:
    """Expand a scalar."""
    return b.op("Expand", b.constant(ops.creation.fill_of(op)), op.input)


@rule("Range", mends=Cause, within=2, ignores="stash_type")
def range_as_table(op: Op, b: Builder) -> Value:
    """With a known length, start + step times the positions."""
    (length,) = static(op.output.shape)
    start, _, step = op.operands
    dtype = start.dtype
    if dtype.is_float:
        b.rounds()
    return b.add(b.mul(b.cast(index_table(b, bounded.arange(length)), dtype), step), start)


@rule("Dropout(x, ...)", mends=Cause, ignores="ratio seed")
def dropout_keeps_all(op: Op, x: Value, b: Builder) -> list[Value] | None:
    """Outside training, its mask is true everywhere."""
    training = parameter_operand(op, "training_mode")
    if len(op.results) < 2 or not (training is None or training.scalar is False):
        return None
    require(op.kind.version >= 12, "before opset 12, runtimes disagree on its mask")
    return [x, b.expand(b.constant(True, BOOL), x.shape)]
