"""Batched matrix products in the ranks that a target allows."""

from __future__ import annotations

from onnxlower.backend import Cause
from onnxlower.ir import Declined, Op, Value, broadcast, padded

from ...engine import Builder, rule
from .elementwise import with_fewer_patterns
from .placement import free_axes, layout_of
from .views import runs


@rule("MatMul", mends=Cause.LAYOUT)
def merge_matmul_batch(op: Op, b: Builder) -> Value:
    """Batch axes merge where they broadcast alike, and join the rows where the right side lacks them."""
    left, right = op.operands
    a = padded(left.shape, 2)
    c = right.shape if right.rank > 1 else (*right.shape, 1)
    batch = broadcast(a[:-2], c[:-2])
    shapes = [padded(each[:-2], len(batch)) for each in (a, c)]
    if any(size not in (1, whole) for shape in shapes for size, whole in zip(shape, batch, strict=True)):
        raise Declined("whether its operands broadcast is known only at run time", "pin the shapes")
    sizes, patterns = runs(batch, ((x != 1, y != 1) for x, y in zip(*shapes, strict=True)))
    layout, rows = layout_of(b), a[-2]
    room = free_axes(layout) - 2
    if len(sizes) > room and patterns[-1] == (True, False):
        rows, patterns = rows * sizes.pop(), patterns[:-1]
    if len(sizes) > room:
        matrices = [b.reshape(left, shapes[0] + a[-2:]), b.reshape(right, shapes[1] + c[-2:])]
        wider = with_fewer_patterns(b, matrices, shapes, batch, lambda each: each.shape[-2:])
        return b.reshape(b.op("MatMul", *wider), op.output.shape)
    rank = max(layout.min_rank, len(sizes) + 2 + (layout.leading != "free"))
    operands = [
        b.reshape(
            value,
            padded([*(size if p[side] else 1 for size, p in zip(sizes, patterns, strict=True)), *tail], rank),
        )
        for side, (value, tail) in enumerate(((left, (rows, a[-1])), (right, c[-2:])))
    ]
    return b.reshape(b.op("MatMul", *operands), op.output.shape)
