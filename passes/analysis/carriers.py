"""Which ops of a lowered model compute integers in floats. A quantizer that rounds those fetches the wrong rows."""

from __future__ import annotations

from onnxlower.backend import source_node
from onnxlower.ir import BOOL, Graph, Op, Trait, Value, element_dtype, is_float


def _is_wide_integer(value: Value) -> bool:
    dtype = element_dtype(value.type)
    return dtype is not None and dtype.is_integer and dtype.bits > 16


def integer_carriers(original: Graph, lowered: Graph) -> list[Op]:
    """Those that came from an op on integers, and those that lead to a position which a rule made."""
    counting = {source_node(op) for op in original.walk() if any(map(_is_wide_integer, op.results))}
    found = {
        op
        for op in lowered.ops
        if op.origin and op.origin.node in counting and any(map(is_float, op.results))
    }
    pending = [
        op for op in lowered.ops if op.origin and op.has(Trait.CONVERTS) and _is_wide_integer(op.output)
    ]
    for op in pending:
        for maker in filter(None, map(lowered.producer, filter(is_float, op.operands))):
            if maker not in found and source_node(maker) == source_node(op):
                found.add(maker)
                pending.append(maker)
    return [op for op in lowered.ops if op in found and element_dtype(op.results[0].type) is not BOOL]
