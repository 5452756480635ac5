"""Ops on tensors without elements, which a backend with static shapes seldom takes."""

from __future__ import annotations

import math

from onnxlower.backend import Cause
from onnxlower.ir import Op, Value, axis_of, static

from ..engine import Builder, rule
from . import bounded

_OF_NOTHING = {
    **dict.fromkeys(("ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare"), 0.0),
    **dict.fromkeys(("ReduceMax", "ReduceLogSum", "ReduceLogSumExp"), -math.inf),
    "ReduceMin": math.inf,
    "ReduceProd": 1.0,
}


def _is_empty(value: Value) -> bool:
    return 0 in (value.known_shape or ())


@rule(mends=Cause)
def empty_results(op: Op, b: Builder) -> list[Value | None] | None:
    """A tensor without elements is a constant."""
    if not op.results or not all(map(_is_empty, op.results)):
        return None
    b.like(op, *op.inputs)  # no setting can matter
    return [each and b.constant(bounded.zeros(static(each.shape)), each.dtype) for each in op.outputs]


@rule(*_OF_NOTHING, mends=Cause, ignores="axes noop_with_empty_axes")
def reduction_of_nothing(op: Op, b: Builder) -> Value | None:
    """The value that the standard gives to an empty reduction."""
    if not _is_empty(op.input):
        return None
    number, dtype = _OF_NOTHING[op.code], op.output.dtype
    if math.isinf(number) and not dtype.is_float:
        number = dtype.bounds[number > 0]
    return b.expand(b.constant(number, dtype), op.output.shape)


@rule("MatMul(x, _)", mends=Cause)
def product_over_nothing(op: Op, x: Value, b: Builder) -> Value | None:
    """A sum of no terms is 0."""
    return b.expand(b.constant(0, x.dtype), op.output.shape) if x.shape[-1:] == (0,) else None


@rule("Concat", mends=Cause)
def without_empty_parts(op: Op, b: Builder) -> Value | None:
    """An operand without elements adds none."""
    parts = [each for each in op.operands if each.shape[axis_of(op)] != 0]
    return b.concat(parts, axis_of(op)) if 0 < len(parts) < len(op.operands) else None
