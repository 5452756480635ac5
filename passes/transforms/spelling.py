"""Writes each op as the fewest runtimes misread it: with the defaults that they take otherwise, and no idle operand."""

from __future__ import annotations

from dataclasses import replace

from onnxlower.backend import BackendHandler
from onnxlower.ir import (
    Attributes,
    Dialect,
    FrozenMap,
    Graph,
    GraphBuilder,
    Module,
    Op,
    Sparse,
    Trait,
    Value,
    has_static_shape,
    parameter_operand,
)

from ..engine import Run

# OpenCV splits along another axis if none is given, and MNN drops the axes that it reduces.
_WRITTEN_OUT = ("axis", "keepdims")
_BY_BATCH = (0, 2, 1, 3)


def plainly_spelt(module: Module, handler: BackendHandler, run: Run) -> Module:
    """An op stays as it is where the target refuses the other spelling."""
    run.focus(module)
    graph = _respelt(module.graph, handler, run) if handler.misreads_defaults else module.graph
    if handler.merges_directions:
        ops = (each for op in graph.ops for each in _with_merged_directions(op, module.dialect))
        graph = replace(graph, ops=tuple(ops))
    return _standard_first(module).with_graph(graph if handler.sparse_initializers else _dense(graph))


def _standard_first(module: Module) -> Module:
    """Converters take the first opset that a model imports for the standard's."""
    dialect = module.dialect
    if not module.opset or next(iter(dialect.opsets)) == "":
        return module
    return replace(
        module, dialect=Dialect(FrozenMap({"": module.opset, **dialect.opsets}), dialect.functions)
    )


def _respelt(graph: Graph, handler: BackendHandler, run: Run) -> Graph:
    def plainest(op: Op) -> Op:
        if op.attrs.graphs:
            return op.rewired(
                op.inputs, None, op.attrs.with_graphs(lambda each: _respelt(each, handler, run))
            )
        plain = _without_idle_fill(_with_defaults(op)) if op.kind.standard else op
        return op if plain is op or any(handler.refusals(plain, run)) else plain

    ops = tuple(map(plainest, graph.ops))
    return graph if ops == graph.ops else replace(graph, ops=ops)


def _with_defaults(op: Op) -> Op:
    defaults = op.kind.defaults
    missing = {name: defaults[name] for name in _WRITTEN_OUT if name in defaults and name not in op.attrs}
    if not missing or op.code.endswith("izeLinear"):  # their axis means nothing beside a single scale
        return op
    return op.rewired(op.inputs, None, Attributes({**op.attrs, **missing}))


def _without_idle_fill(op: Op) -> Op:
    """tract fills with the constant if one is given, whatever the mode."""
    if op.code != "Pad" or op.attr("mode") == "constant" or parameter_operand(op, "value") is None:
        return op
    inputs = [*op.inputs[:2], None, *op.inputs[3:]]
    return op.rewired(inputs if any(inputs[3:]) else inputs[:2])


def _with_merged_directions(op: Op, dialect: Dialect) -> list[Op]:
    """Y goes by way of (time, batch, directions * hidden). This comes last, or clean-up would take the detour out."""
    y = op.outputs[0] if op.has(Trait.RECURRENT) else None
    if y is None or op.attr("layout") or not has_static_shape(y):
        return [op]
    b, made = GraphBuilder(dialect), replace(y, name=f"{y.name}/directions")
    time, directions, batch, hidden = y.shape
    if directions == 1:
        b.op("Reshape", b.op("Squeeze", made, axes=[1]), shape=y.shape)
    else:
        merged = b.op("Reshape", b.op("Transpose", made, perm=_BY_BATCH), shape=[0, 0, -1])
        b.op("Transpose", b.op("Reshape", merged, shape=[time, batch, directions, hidden]), perm=_BY_BATCH)
    *between, last = b.ops
    return [op.rewired(op.inputs, (made, *op.outputs[1:])), *between, last.rewired(last.inputs, (y,))]


def _dense(graph: Graph) -> Graph:
    sparse = {v: v.tensor for v in graph.captures if v.tensor and isinstance(v.tensor.payload, Sparse)}
    dense = {value: Value.constant(tensor.cast(tensor.dtype), value.name) for value, tensor in sparse.items()}
    return graph.substituted(dense) if dense else graph
