"""Values that depend only on shapes and constants, and the inputs whose values decide shapes."""

from __future__ import annotations

from onnxlower.ir import Graph, Module, Op, Value, families

from .handler import is_parameter

# Ops whose result shapes depend on the values of these operands, though they are no parameters.
_DATA_DECIDES = {
    "NonZero": (0,),
    "Unique": (0,),
    "Compress": (1,),
    "Range": (0, 1, 2),
    "NonMaxSuppression": (0, 1, 2, 3, 4),
    "Loop": (0, 1),
}
_VALUE_ONLY_ROLES = {"CumSum": "axis", "CumProd": "axis", "Trilu": "k"}


def shape_constants(module: Module) -> frozenset[Value]:
    """The values, at any depth, that are fixed once the shapes of the inputs are.

    These are the constants, the results of Shape and Size, and the results of ops that read only
    such values and are neither random nor hold nested graphs.
    """
    found = {value for value in module.graph.captures if value.tensor}
    for op in module.graph.walk():
        pure = op.code not in families.RANDOM and not op.attrs.graphs and not _calls_random(op)
        if op.code in ("Shape", "Size") or (pure and found.issuperset(op.operands)):
            found.update(op.results)
    return frozenset(found)


def _calls_random(op: Op) -> bool:
    function = op.kind.function
    return function is not None and any(name.encode() in function.serialised for name in families.RANDOM)


def shape_operands(op: Op) -> list[Value]:
    """The operands whose values, not only their shapes, decide the shape of a result."""
    return [
        value
        for slot, value in enumerate(op.inputs)
        if value is not None
        if slot in _DATA_DECIDES.get(op.code, ())
        or (is_parameter(op, role := op.kind.operand(slot).role) and _VALUE_ONLY_ROLES.get(op.code) != role)
    ]


def shape_deciding_inputs(graph: Graph) -> list[Value]:
    ops = list(graph.walk())
    deciding = {value for op in ops for value in shape_operands(op)}
    sources = {
        value: op.reads + [v for g in op.attrs.graphs for v in g.outputs]
        for op in ops
        for value in op.results
    }
    sources |= {v: op.operands + list(g.outputs) for op in ops for g in op.attrs.graphs for v in g.inputs}
    sources |= {op.output: [] for op in ops if op.code in ("Shape", "Size")}
    pending = list(deciding)
    while pending:
        fresh = set(sources.get(pending.pop(), ())) - deciding
        deciding |= fresh
        pending += fresh
    return [value for value in graph.inputs if value in deciding]
