"""Ops that do nothing, or undo each other."""

from __future__ import annotations

import numpy as np

from onnxlower.ir import NO_SIGNED_ZEROS, Op, Value, broadcast, families, integers, padding, reduced_axes

from ..rewriting import Builder, rule

_SCANNED_ELEMENTS = 1 << 20


def uniform(value: Value | None) -> float | None:
    """The one number that fills a constant, sign of zero included."""
    tensor = value and value.tensor
    if not tensor or not 0 < tensor.size <= _SCANNED_ELEMENTS or tensor.dtype.numpy.kind not in "biuf":
        return None
    flat = tensor.array().reshape(-1)
    if flat.size > 1 and (
        flat[0] != flat[-1] or (flat != flat[0]).any() or np.signbit(flat).any() != np.signbit(flat).all()
    ):
        return None
    number: float = flat[0].item()
    return number


@rule("Identity")
def identity(op: Op, b: Builder) -> Value:
    """Identity(x) = x."""
    return op.input


@rule("Dropout")
def dropout_at_inference(op: Op, b: Builder) -> Value | None:
    """Outside training, Dropout keeps everything."""
    training = op.optional(2)
    return op.input if training is None or training.scalar is False else None


@rule("Cast")
def cast_chain(op: Op, b: Builder) -> Value | None:
    """A Cast to the same type does nothing, and one that lost nothing can be skipped."""
    return op.input if op.input.dtype is op.output.dtype else b.recast(op.input, op.output.dtype)


@rule("CastLike")
def cast_like_as_cast(op: Op, b: Builder) -> Value:
    """The type is known, so its example is not needed."""
    return b.op("Cast", op.input, to=op.operands[1].dtype, **op.attrs)


@rule("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor")
def neutral_operand(op: Op, b: Builder) -> Value | None:
    """x + 0, x * 1 and their kin. Adding +0.0 turns -0.0 into +0.0, so it needs a grant."""
    first, second = op.operands
    for kept, other in ((first, second), (second, first))[: 1 + (op.code in families.COMMUTATIVE)]:
        number = uniform(other)
        if number != (op.code in ("Mul", "Div", "Pow", "And")) or kept.shape != op.output.shape:
            continue
        changes_sign = (
            op.code in ("Add", "Sub") and kept.dtype.is_float and np.signbit(number) == (op.code == "Sub")
        )
        if not changes_sign or b.assumes(NO_SIGNED_ZEROS):
            return kept
    return None


@rule("Not|Neg|BitwiseNot -> Not|Neg|BitwiseNot")
def double_negation(inner: Op, outer: Op, b: Builder) -> Value | None:
    """Negating twice changes nothing."""
    return inner.input if inner.code == outer.code else None


@rule("Relu|Abs|Floor|Ceil|Round|Sign -> Relu|Abs|Floor|Ceil|Round|Sign")
def idempotent(inner: Op, outer: Op, b: Builder) -> Value | None:
    """The second application changes nothing."""
    return inner.output if inner.code == outer.code else None


@rule("Where")
def decided_where(op: Op, b: Builder) -> Value | None:
    """A condition that is the same everywhere picks a branch."""
    condition, chosen, other = op.operands
    if (truth := True if chosen is other else uniform(condition)) is None:
        return None
    return b.expand(chosen if truth else other, op.output.shape)


@rule("Not -> Where")
def where_not(negation: Op, where: Op, b: Builder) -> Value:
    """Swap the branches instead."""
    return b.op("Where", negation.input, where.inputs[2], where.inputs[1])


@rule("Concat", "Sum", "Mean", "Min", "Max", "Split")
def single_part(op: Op, b: Builder) -> Value | None:
    """One operand joined, or one part split off, is the whole."""
    return op.input if len(op.outputs if op.code == "Split" else op.inputs) == 1 else None


@rule("Expand", "Tile", "Pad")
def adds_nothing(op: Op, b: Builder) -> Value | None:
    """No element is repeated or added."""
    if op.code == "Pad":
        return None if any(map(any, padding(op))) else op.input
    if op.code == "Tile":
        return op.input if set(integers(op, "repeats")) <= {1} else None
    before, after = ([size for size in value.shape if size != 1] for value in (op.input, op.output))
    return b.reshape(op.input, op.output.shape) if before == after else None


@rule("ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum", "ReduceMean")
def reduces_nothing(op: Op, b: Builder) -> Value | None:
    """Only axes of size 1 are reduced."""
    if any(op.input.shape[axis] != 1 for axis in reduced_axes(op)):
        return None
    if op.code in ("ReduceSum", "ReduceMean") and op.input.dtype.is_float and not b.assumes(NO_SIGNED_ZEROS):
        return None  # a sum may start from +0.0
    return b.reshape(op.input, op.output.shape)


@rule(*(families.BROADCASTING - {"PRelu"}))
def broadcast_does_the_expand(op: Op, b: Builder) -> Value | None:
    """An operand need not be expanded if the op would broadcast it anyway."""
    for slot, operand in enumerate(op.operands):
        source = b.producer(operand, "Expand", "ConstantOfShape")
        if source is None:
            continue
        small = source.input if source.code == "Expand" else fill_value(source, b)
        operands = [small if i == slot else each for i, each in enumerate(op.operands)]
        if broadcast(*(each.shape for each in operands)) == op.output.shape:
            return b.like(op, *operands)[0]
    return None


def fill_value(op: Op, b: Builder) -> Value:
    """The element of a ConstantOfShape, as a scalar."""
    return b.constant(op.attrs["value"].reshaped(()) if "value" in op.attrs else np.float32(0))
