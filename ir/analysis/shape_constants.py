"""Values that depend only on shapes and constants, and the inputs whose values decide shapes."""

from __future__ import annotations

from ..definition import Trait
from ..graph import Graph, Op, Value
from ..module import Module
from ..ops.creation import draws_random


def shape_constants(module: Module) -> frozenset[Value]:
    """The values, at any depth, that are fixed once the shapes of the inputs are.

    These are the constants, the results of Shape and Size, and the results of ops that read only
    such values and are neither random nor hold nested graphs.
    """
    found = {value for value in module.graph.captures if value.tensor}
    for op in module.graph.walk():
        pure = not op.attrs.graphs and not draws_random(op)
        if op.has(Trait.READS_ONLY_SHAPE) or (pure and found.issuperset(op.operands)):
            found.update(op.results)
    return frozenset(found)


def shape_operands(op: Op) -> list[Value]:
    """The operands whose values, not only their shapes, decide the shape of a result."""
    return [value for slot in op.kind.shaping_slots if (value := op.optional(slot))]


def shape_deciding_inputs(graph: Graph) -> list[Value]:
    deciding = shape_deciding_values(graph)
    return [value for value in graph.inputs if value in deciding]


def shape_deciding_values(graph: Graph) -> set[Value]:
    ops = list(graph.walk())
    deciding = {value for op in ops for value in shape_operands(op)}
    sources = {
        value: op.reads + [v for g in op.attrs.graphs for v in g.outputs]
        for op in ops
        for value in op.results
    }
    sources |= {v: op.operands + list(g.outputs) for op in ops for g in op.attrs.graphs for v in g.inputs}
    sources |= {op.output: [] for op in ops if op.has(Trait.READS_ONLY_SHAPE)}
    pending = list(deciding)
    while pending:
        fresh = set(sources.get(pending.pop(), ())) - deciding
        deciding |= fresh
        pending += fresh
    return deciding
