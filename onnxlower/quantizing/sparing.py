"""The nodes that a quantizer has to leave alone, each with the reason."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from ..backend import source_node
from ..ir import FLOAT16, Graph, Op, Trait, Value, is_bridge, is_float
from ..passes import integer_carriers

Extent = Callable[[Value], tuple[float, float] | None]  # of a value, on the calibration set
_APART = 8  # times; a part that is so much smaller than the whole would lose three bits


def spared_nodes(original: Graph, lowered: Graph, extent: Extent) -> dict[Op, str]:
    reasons = {
        "it joins ranges that cannot share a scale": _joins(lowered, extent),
        "its values are too large for any scale": _extremes(lowered, extent),
        "it is a step inside one of the model's ops": _inner_steps(original, lowered),
        "it reads weights that are quantized already": _after_dequantizers(lowered),
        "it computes on integers or flags": _exact(lowered),
        "it carries integers in floats": iter(integer_carriers(original, lowered)),
    }
    found = {op: reason for reason, ops in reasons.items() for op in ops}
    return {
        op: found[op] for op in lowered.ops if op in found and any(map(is_float, (*op.operands, *op.results)))
    }


def _after_dequantizers(graph: Graph) -> Iterator[Op]:
    """But for products. onnxruntime would wait for ever for a scale that such an op's result can share."""
    for op in graph.ops:
        source = graph.producer(op.input) if op.operands else None
        if source and source.code == "DequantizeLinear" and not op.has(Trait.CONTRACTS):
            yield op


def _exact(graph: Graph) -> Iterator[Op]:
    """What follows from integers and constants alone, up to where a table turns it into data."""
    exact = {value for value in graph.inputs if not is_float(value)}
    for op in graph.ops:
        read = [value for value in op.operands if value.tensor is None]
        tables = (value.tensor for value in op.operands if value.tensor)
        looks_up = (op.has(Trait.GATHERS) or op.has(Trait.CONTRACTS)) and not all(
            each.is_whole() for each in tables
        )
        if read and exact.issuperset(read) and not looks_up and not op.has(Trait.QUANTIZES):
            exact.update(op.results)
            yield op
        exact.update(value for value in op.results if not is_float(value))


def _inner_steps(original: Graph, lowered: Graph) -> Iterator[Op]:
    """The squares in a norm, say, were chosen for floats. Such an op is quantized only at its edges."""
    plain = {
        source_node(op)
        for op in original.ops
        if (not op.has(Trait.CONTRACTS) and not op.has(Trait.MOVES_DATA)) or op.code == "Where"
    }
    steps: dict[str, list[Op]] = {}
    for op in (op for op in lowered.ops if op.origin and op.origin.node in plain and not is_bridge(op)):
        steps.setdefault(source_node(op), []).append(op)
    return (op for ops in steps.values() if len(ops) > 1 for op in ops)


def _peak(value: Value, extent: Extent) -> float:
    if value.tensor is not None and is_float(value):
        return max((float(np.abs(each).max()) for each in value.tensor.blocks()), default=0.0)
    return max(map(abs, extent(value) or (0,)))


def _extremes(graph: Graph, extent: Extent) -> Iterator[Op]:
    """As a mask is that could not be made smaller."""
    limit = FLOAT16.bounds[1] / _APART
    for op in (op for op in graph.ops if not op.has(Trait.CONTRACTS)):
        peaks = [_peak(value, extent) for value in (*op.operands, *op.results)]
        if any(math.isnan(each) or each > limit for each in peaks):
            yield op


def _joins(graph: Graph, extent: Extent) -> Iterator[Op]:
    """With what only moves the joined tensor on. Where an op computes with it, it needs one scale anyway."""
    for op in (op for op in graph.ops if op.code == "Concat" and is_float(op.output)):
        peaks = [peak for value in op.operands if (peak := _peak(value, extent))]
        if peaks and max(peaks) > _APART * min(peaks):
            yield from _movers(graph, op, {})


def _movers(graph: Graph, op: Op, seen: dict[Op, None]) -> Mapping[Op, None]:
    seen[op] = None
    if op.code not in ("Split", "Slice") and not op.has(Trait.GATHERS):
        for use in (use for value in op.results for use in graph.uses(value)):
            if use.op and use.op not in seen and use.op.has(Trait.MOVES_DATA):
                _movers(graph, use.op, seen)
    return seen
