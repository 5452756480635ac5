"""Rules that say an op in the opset that the model has, or is moving to."""

from __future__ import annotations

from collections.abc import Sequence

from onnxlower.backend import Cause
from onnxlower.ir import FLOAT, INT32, INT64, Op, Trait, Value, product, restated, softmax_axes

from ..engine import Builder, is_stale, rule

Results = Sequence[Value | None]


def in_this_opset(op: Op, b: Builder) -> Results:
    statement = restated(op, b.opset, b.range)
    with b.without_borrowing():
        return b.multi(statement.code, statement.results, *statement.operands, **statement.settings)


@rule(mends=Cause.OPSET)
def change_opset(op: Op, b: Builder) -> Results | None:
    """Take an op through the steps between its versions."""
    b.faithful = True
    return in_this_opset(op, b) if is_stale(op, b.dialect) else None


@rule(mends=Cause.OPSET, within=1)
def half_precision_in_float32(op: Op, b: Builder) -> Results | None:
    """For an op that gained half precision only in a later version."""
    halves = {
        value: b.cast(value, FLOAT)
        for value in op.operands
        if value.known_shape is not None and value.dtype.is_float and value.dtype.bits < 32
    }
    if (
        not halves
        or op.attrs.graphs
        or op.has(Trait.COUPLES_TYPES)
        or op.has(Trait.RANDOM)
        or not is_stale(op, b.dialect)
    ):
        return None
    if not op.has(Trait.EXACT):
        b.rounds()
    wide = b.like(op, *(value and halves.get(value, value) for value in op.inputs))
    return [old and b.cast(new, old.dtype) for old, new in zip(op.outputs, wide, strict=True)]


@rule("GatherND", "ScatterND", mends=Cause.OPSET)
def index_tuples_in_int64(op: Op, b: Builder) -> Value | None:
    """Before opset 29 they take no int32."""
    data, indices, *updates = op.operands
    return b.like(op, data, b.cast(indices, INT64), *updates)[0] if indices.dtype is INT32 else None


@rule(Trait.SOFTMAX, mends=(Cause.OPSET, Cause.FORM))
def softmax_on_the_last_axis(op: Op, b: Builder) -> Value | None:
    """Only there does its axis mean the same in every opset."""
    x, axes = op.input, softmax_axes(op)
    if axes[0] == x.rank - 1:
        return None
    if axes[-1] == x.rank - 1:
        rows = b.reshape(x, (*x.shape[: axes[0]], product(x.shape[axes[0] :])))
        return b.reshape(b.op(op.code, rows, axis=axes[0]), x.shape)
    swap = list(range(x.rank))
    swap[axes[0]], swap[-1] = swap[-1], swap[axes[0]]
    return b.transpose(b.op(op.code, b.transpose(x, swap), axis=x.rank - 1), swap)


@rule("BitShift", mends=Cause.OPSET)
def shift_within_the_word(op: Op, b: Builder) -> Value | None:
    """Before opset 28, a shift by the whole word is undefined instead of 0."""
    x, amount = op.operands
    if x.dtype.bounds[0] < 0 or b.range(amount).high < x.dtype.bits:
        return None
    shifted = b.like(op, x, b.op("Min", amount, x.dtype.bits - 1))[0]
    return b.mul(shifted, b.cast(b.op("Less", amount, x.dtype.bits), x.dtype))


@rule("Min", "Max", "Sum", "Mean", mends=Cause.OPSET)
def broadcast_beforehand(op: Op, b: Builder) -> Value | None:
    """Before opset 8 these do not broadcast."""
    if b.opset >= 8 or all(each.shape == op.output.shape for each in op.operands):
        return None
    return b.like(op, *(b.expand(each, op.output.shape) for each in op.operands))[0]
