"""How many ops it takes to spell out loops and recurrences, which a small file can make any number."""

from __future__ import annotations

from collections.abc import Callable

from onnxlower.ir import Graph, Op, Trait, Value

BoundsOf = Callable[[Value], tuple[float, float]]
MAX_ITERATIONS, MAX_STEPS, MAX_UNROLLED = 1024, 4096, 120_000
_OPS_PER_CELL = 12


def unrolled_size(op: Op, bounds: BoundsOf) -> int:
    """What is never unrolled counts once."""
    inner = sum(unrolled_size(each, bounds) for graph in op.attrs.graphs for each in graph.ops)
    if op.has(Trait.RECURRENT):
        steps = _size(op.input, op.attr("layout", 0), MAX_STEPS)
        return steps * _OPS_PER_CELL * (2 if op.attr("direction") == "bidirectional" else 1)
    if op.code == "Loop":
        most = bounds(trips)[1] if (trips := op.optional(0)) else 1
        return (1 + inner) * (int(max(most, 1)) if most <= MAX_ITERATIONS else 1)
    if op.code == "Scan" and op.kind.version < 9:  # each item of the batch is scanned by itself
        batch, length = (_size(op.operands[-1], axis, MAX_ITERATIONS) for axis in (0, 1))
        return (1 + inner) * (batch * length if batch * length <= MAX_ITERATIONS else 1)
    if op.code == "Scan":
        axis = (op.attr("scan_input_axes") or (0,))[-1]
        return (1 + inner) * _size(op.operands[-1], axis, MAX_ITERATIONS)
    return 1 + inner


def _size(value: Value, axis: int, limit: int) -> int:
    shape = value.known_shape or ()
    size = shape[axis] if -len(shape) <= axis < len(shape) else 1
    return size if isinstance(size, int) and size <= limit else 1


def unrolled_sizes(graph: Graph, bounds: BoundsOf) -> list[int]:
    return [unrolled_size(op, bounds) for op in graph.ops if op.attrs.graphs or op.has(Trait.RECURRENT)]
