"""Joins the tables that one input indexes, for a target that reads integers only as indices."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from onnxlower.ir import GraphBuilder, Module, Op, Value, axis_of, element_dtype, static

from ..engine import Run

_MAX_BYTES = 1 << 26  # of the tables, which are copied


def with_joined_lookups(module: Module, run: Run) -> Module:
    """One lookup then gives an embedding and its mask. A converter knows an input for indices by its only reader."""
    graph, replaced = module.graph, dict[Op, list[Op]]()
    for indices in (value for value in graph.inputs if _is_only_for_lookups(value, run)):
        lookups = [op for op in graph.ops if _is_lookup(op, indices)]
        if _are_worth_joining(lookups) and run.ranges[indices].low >= 0:
            replaced |= {op: [] for op in lookups} | {lookups[0]: _joined(module, lookups, indices)}
    ops = tuple(each for op in graph.ops for each in replaced.get(op, [op]))
    return module.with_graph(replace(graph, ops=ops)) if replaced else module


def _is_only_for_lookups(value: Value, run: Run) -> bool:
    dtype, handler = element_dtype(value.type), run.handler
    if handler is None or dtype is None or not dtype.is_integer:
        return False
    return not handler.is_cast_supported(dtype, run.target.real)


def _is_lookup(op: Op, indices: Value) -> bool:
    if op.code != "Gather" or op.operands[1] is not indices:
        return False
    return op.input.tensor is not None and op.input.rank == 2 and axis_of(op) == 0


def _are_worth_joining(lookups: list[Op]) -> bool:
    tables = [op.input.tensor for op in lookups if op.input.tensor]
    return (
        len(tables) > 1
        and len({each.dtype for each in tables}) == 1
        and sum(each.nbytes for each in tables) <= _MAX_BYTES
    )


def _joined(module: Module, lookups: list[Op], indices: Value) -> list[Op]:
    """A valid index is inside the shortest table."""
    b, rows = GraphBuilder(module.dialect), min(static(op.input.shape[0] for op in lookups))
    tables = [op.input.tensor.array()[:rows] for op in lookups if op.input.tensor]
    found = b.op("Gather", b.constant(np.concatenate(tables, 1)), indices)
    b.multi("Split", len(tables), found, axis=indices.rank, split=[each.shape[1] for each in tables])
    gather, split = (replace(op, origin=lookups[0].origin) for op in b.ops)
    return [gather, split.rewired(split.inputs, [op.output for op in lookups])]
