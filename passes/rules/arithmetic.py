"""Sums, differences and products, from one another."""

from __future__ import annotations

from functools import reduce

from onnxlower.backend import Cause
from onnxlower.ir import Op, Trait, Value

from ..engine import Builder, rule
from .facts import UNSUPPORTED
from .precision import is_half


@rule("(Add | Mul)(const(c), x)", mends=Cause.FORM)
def constant_last(op: Op, c: Value, x: Value, b: Builder) -> Value | None:
    """c x = x c."""
    return b.op(op.code, x, c) if op.input is c else None


@rule("Neg(x)")
def negation_as_product(x: Value, b: Builder) -> Value:
    """-1 x."""
    return b.mul(x, -1)


@rule("Sub(x, y)", mends=Cause.OP)
def subtraction_as_sum(x: Value, y: Value, b: Builder) -> Value:
    """x - y = x + (-y)."""
    return b.add(x, b.op("Neg", y) if y.dtype.bounds[0] else b.mul(y, y.dtype.bounds[1]))


@rule("Sum", within=2)
def sum_as_chain(op: Op, b: Builder) -> Value:
    """Two operands at a time."""
    if len(op.operands) > 2:
        b.rounds()
    return reduce(b.add, op.operands)


@rule("Mean", rounds=True, within=4)
def mean_as_chain(op: Op, b: Builder) -> Value:
    """The sum over the count. In half precision the division comes first, so that the sum fits."""
    count = len(op.operands)
    if is_half(b, op.input):
        return reduce(b.add, (b.div(each, count) for each in op.operands))
    return b.div(reduce(b.add, op.operands), count)


@rule("Neg(x)", mends=UNSUPPORTED)
def negation_as_difference(x: Value, b: Builder) -> Value:
    """-0.0 - x, which also turns the sign of a zero."""
    return b.sub(-0.0, x)


@rule("Add(x, y)", mends=Cause.OP)
def sum_as_difference(x: Value, y: Value, b: Builder) -> Value:
    """x + y = x - (-y)."""
    x, y = (y, x) if x.tensor else (x, y)
    return b.sub(x, b.op("Neg", y) if y.dtype.bounds[0] else b.sub(0, y))


@rule("Add(x, y)", mends=Cause.OP)
def addition_as_sum(x: Value, y: Value, b: Builder) -> Value:
    """A Sum of two."""
    return b.op("Sum", x, y)


@rule(Trait.BROADCASTS, mends=Cause.FORM, last_resort=True)
def operands_in_full(op: Op, b: Builder) -> Value | None:
    """For a target that does not broadcast, or not in every way."""
    shape = op.output.shape
    # Where its type is at fault, an expanded constant would only hide that.
    if all(each.shape == shape for each in op.operands) or any(e.cause is Cause.DTYPE for e in b.refusals):
        return None
    return b.like(op, *(b.expand(each, shape) for each in op.operands))[0]
