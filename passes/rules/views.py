"""Operators that only rearrange, as Reshapes and Transposes."""

from __future__ import annotations

from onnxlower.backend import Cause
from onnxlower.ir import Op, Value, ops, permutation, require, static

from ..engine import Builder, rule


@rule("DepthToSpace(x)", mends=Cause)
def depth_to_space_as_transpose(op: Op, x: Value, b: Builder) -> Value:
    """Split the channels into a block, and move that beside the rows and columns."""
    digits, perm = ops.views.depth_to_space(op)
    return b.reshape(b.transpose(b.reshape(x, digits), perm), op.output.shape)


@rule("SpaceToDepth(x)", mends=Cause)
def space_to_depth_as_transpose(op: Op, x: Value, b: Builder) -> Value:
    """Split rows and columns into blocks, and move those beside the channels."""
    digits, perm = ops.views.space_to_depth(op)
    return b.reshape(b.transpose(b.reshape(x, digits), perm), op.output.shape)


# The orders in which PyTorch and TensorFlow spell a pixel shuffle, with the axis at which its block starts.
_SHUFFLES: dict[tuple[int, ...], tuple[str, int]] = {
    (0, 1, 4, 2, 5, 3): ("CRD", 2),
    (0, 3, 4, 1, 5, 2): ("DCR", 1),
}


@rule("Transpose(x)", mends=Cause.LAYOUT)
def transpose_as_depth_to_space(op: Op, x: Value, b: Builder) -> Value | None:
    """A pixel shuffle of rank 6 is one op of rank 4, where the target has that."""
    if (shuffle := _SHUFFLES.get(tuple(permutation(op)))) is None:
        return None
    (mode, first), sizes = shuffle, static(x.shape)
    require(sizes[first] == sizes[first + 1] > 0, "its block is not square")
    image = b.reshape(x, (sizes[0], sizes[1] * sizes[2] * sizes[3], *sizes[4:]))
    made = b.op("DepthToSpace", image, blocksize=sizes[first], mode=mode)
    require(b.accepts(made), "the target has no such DepthToSpace")
    return b.reshape(made, op.output.shape)


@rule("Squeeze", "Unsqueeze", "Flatten", mends=(Cause.OP, Cause.FORM, Cause.LAYOUT))
def as_reshape(op: Op, b: Builder) -> Value:
    """Each of these is a Reshape."""
    return b.reshape(op.input, op.output.shape)


@rule("Reshape(x, ...)", mends=Cause.LAYOUT, ignores="allowzero")
def scalar_by_squeezing(op: Op, x: Value, b: Builder) -> Value | None:
    """For a backend that has scalars, but takes an empty shape for none."""
    return b.op("Squeeze", x, axes=list(range(x.rank))) if x.rank and not op.output.rank else None


@rule("Reshape(x, ...)", mends=Cause.LAYOUT, ignores="allowzero")
def through_the_first_adapter(op: Op, x: Value, b: Builder) -> Value | None:
    """For a target on which an input has one free Reshape: its other views start from that one."""
    first = None if b.producer(x) else b.earliest_reader(x)
    if first is None or first.code != "Reshape":
        return None
    return b.op(
        "Reshape", first.output, shape=static(op.output.shape), allowzero=1 if 0 in op.output.shape else None
    )
