"""Local functions, and control flow that is decided."""

from __future__ import annotations

from collections.abc import Sequence

from onnxlower.ir import Op, Value, ops

from ...engine import CALL, Builder, rule
from ..functions import inlined


@rule(CALL)
def inline_function(op: Op, b: Builder) -> Sequence[Value | None] | None:
    """Replace a call by its body, unless the target takes the call as an op of its own."""
    handler = b.handler
    if handler and handler.supported_dtypes(op.code, op.kind.operand(0).role) and b.accepts(op.output):
        return None
    return inlined(op, b)


@rule("If")
def decided_if(op: Op, b: Builder) -> Sequence[Value] | None:
    """A constant condition picks a branch."""
    if op.input.scalar is None:
        return None
    branch = ops.control.branches(op)[not op.input.scalar]
    for each in branch.ops:
        b.include(each)
    return branch.outputs
