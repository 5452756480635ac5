"""Ops that do nothing, or undo each other."""

from __future__ import annotations

import numpy as np

from onnxlower.ir import (
    NO_SIGNED_ZEROS,
    DType,
    Op,
    Trait,
    Value,
    broadcast,
    having,
    integers,
    is_static,
    ops,
    padding,
    parameter_operand,
    reduced_axes,
)

from ...engine import Builder, rule

_SCANNED_ELEMENTS = 1 << 20


def uniform(value: Value | None) -> float | None:
    """The one number that fills a constant, sign of zero included."""
    tensor = value and value.tensor
    if not tensor or not 0 < tensor.size <= _SCANNED_ELEMENTS or tensor.dtype.numpy.kind not in "biuf":
        return None
    flat = tensor.payload.flat()
    number: float = flat.item(0)
    if flat.size == 1:
        return number
    if number != flat.item(-1):
        return None
    bits = flat.view(f"u{flat.itemsize}")
    return number if (bits == bits[0]).all() else None


@rule("Identity(x)")
def identity(x: Value, b: Builder) -> Value:
    """Identity(x) = x."""
    return x


@rule("Dropout", ignores="ratio seed")
def dropout_at_inference(op: Op, b: Builder) -> Value | None:
    """Outside training, Dropout keeps everything."""
    training = parameter_operand(op, "training_mode")
    return op.input if training is None or training.scalar is False else None


@rule("Cast")
def cast_chain(op: Op, b: Builder) -> Value | None:
    """A Cast to the same type does nothing, and one that lost nothing can be skipped."""
    return op.input if op.input.dtype is op.output.dtype else b.recast(op.input, op.output.dtype)


@rule("CastLike")
def cast_like_as_cast(op: Op, b: Builder) -> Value:
    """The type is known, so its example is not needed."""
    dtype = op.operands[1].dtype
    # onnxruntime refuses a Cast with a setting that its type has no use for.
    useful = {"saturate": dtype.is_float and dtype.bits <= 8, "round_mode": dtype is DType.FLOAT8E8M0}
    return b.op(
        "Cast",
        op.input,
        to=dtype,
        **{name: item for name, item in op.attrs.items() if useful.get(name, True)},
    )


@rule("(Add | Sub | Or | Xor)(x, const(zero))")
def neutral_zero(op: Op, x: Value, zero: Value, b: Builder) -> Value | None:
    """x + 0 and its kin. Adding +0.0 turns -0.0 into +0.0, so it needs a grant."""
    if x.shape != op.output.shape or (number := uniform(zero)) != 0:
        return None
    changes_sign = x.dtype.is_float and np.signbit(number) == (op.code == "Sub")
    return x if not changes_sign or b.assumes(NO_SIGNED_ZEROS) else None


@rule("(Mul | Div | Pow | And)(x, const(one))")
def neutral_one(op: Op, x: Value, one: Value, b: Builder) -> Value | None:
    """x 1 and its kin."""
    return x if x.shape == op.output.shape and uniform(one) == 1 else None


@rule("Mul(x, const(zero))")
def zero_product(op: Op, x: Value, zero: Value, b: Builder) -> Value | None:
    """x 0 = 0 for a finite x, such as noise that is scaled by 0. The sign of that zero needs a grant."""
    if not x.dtype.is_float or zero.scalar != 0 or not is_static(op.output.shape):
        return None
    if not b.assumes(NO_SIGNED_ZEROS) or not b.range(x).finite:
        return None
    return b.expand(zero, op.output.shape)


@rule("Not(Not(x)) | Neg(Neg(x)) | BitwiseNot(BitwiseNot(x))")
def double_negation(x: Value, b: Builder) -> Value:
    """Negating twice changes nothing."""
    return x


@rule(*(f"{code}(inner := {code}(_))" for code in ("Relu", "Abs", "Floor", "Ceil", "Round", "Sign")))
def idempotent(inner: Op, b: Builder) -> Value:
    """The second application changes nothing."""
    return inner.output


@rule("Where")
def decided_where(op: Op, b: Builder) -> Value | None:
    """A condition that is the same everywhere picks a branch."""
    condition, chosen, other = op.operands
    if (truth := True if chosen is other else uniform(condition)) is None:
        return None
    return b.expand(chosen if truth else other, op.output.shape)


@rule("Where(Not(condition), chosen, other)")
def where_not(condition: Value, chosen: Value, other: Value, b: Builder) -> Value:
    """Swap the branches instead."""
    return b.op("Where", condition, other, chosen)


@rule("Concat", "Sum", "Mean", "Min", "Max", "Split", ignores="axis")
def single_part(op: Op, b: Builder) -> Value | None:
    """One operand joined, or one part split off, is the whole."""
    return op.input if len(op.outputs if op.code == "Split" else op.inputs) == 1 else None


@rule("Expand", "Tile", "Pad", ignores="mode value constant_value")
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


@rule(*sorted(having(Trait.BROADCASTS) - {"PRelu"}), fed_by="Expand ConstantOfShape")
def broadcast_does_the_expand(op: Op, b: Builder) -> Value | None:
    """An operand need not be expanded if the op would broadcast it anyway."""
    for slot, operand in enumerate(op.operands):
        source = b.producer(operand, "Expand", "ConstantOfShape")
        if source is None:
            continue
        small = source.input if source.code == "Expand" else b.constant(ops.creation.fill_of(source))
        operands = [small if i == slot else each for i, each in enumerate(op.operands)]
        if broadcast(*(each.shape for each in operands)) == op.output.shape:
            return b.like(op, *operands)[0]
    return None


@rule(Trait.REDUCES, ignores="keepdims")
def empty_axes_left_out(op: Op, b: Builder) -> Value | None:
    """An empty list of axes means all of them, as no list does. Backends know only the latter."""
    axes = op.optional(1)
    if axes is None or axes.known_shape != (0,) or op.attr("noop_with_empty_axes"):
        return None
    return b.like(op, op.input)[0]


@rule("Clip(x, const(low), const(high))")
def clip_with_crossed_bounds(x: Value, low: Value, high: Value, b: Builder) -> Value | None:
    """The upper bound wins, which few runtimes know."""
    crossed = low.scalar is not None and high.scalar is not None and low.scalar > high.scalar
    return b.op("Clip", x, high, high) if crossed else None
