"""Operators that only rearrange, as Reshapes and Transposes."""

from __future__ import annotations

from onnxlower.backend import Cause
from onnxlower.ir import Op, Value, ops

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


@rule("Squeeze", "Unsqueeze", "Flatten", mends=(Cause.OP, Cause.FORM, Cause.LAYOUT))
def as_reshape(op: Op, b: Builder) -> Value:
    """Each of these is a Reshape."""
    return b.reshape(op.input, op.output.shape)
