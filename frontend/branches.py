"""A branch that cannot run at the pinned sizes, such as the first step of a merged decoder beside a cache.

Left as it is, it would keep a runtime from loading the model. What takes its place fails only when it is taken.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from onnxlower.ir import (
    INT64,
    Dialect,
    Graph,
    GraphBuilder,
    InputError,
    Op,
    TensorType,
    Value,
    is_static,
    live,
)

_BRANCHES = ("else_branch", "then_branch")


def with_failing_branch(
    items: dict[str, Any], condition: Value, faults: Mapping[Op, str], dialect: Dialect
) -> dict[str, Any]:
    """The attributes of an If. `faults` says why ops are ill-typed."""
    if not all(isinstance(items.get(name), Graph) for name in _BRANCHES):
        return items
    first = [
        next((op for op in live(g.ops, g.outputs) if op in faults), None)
        for g in map(items.get, _BRANCHES)
        if g
    ]
    if first.count(None) != 1:
        return items
    side = int(first[1] is not None)
    stuck, other = first[side], items[_BRANCHES[1 - side]]
    assert stuck is not None
    why = f"at these sizes, {stuck.code} {stuck.label!r} cannot run: {faults[stuck]}"
    if condition.scalar is not None and bool(condition.scalar) == side:
        raise InputError(f"the branch that {condition.name!r} selects fails {why}")
    if not all(isinstance(value.type, TensorType) for value in other.outputs):
        return items
    return items | {_BRANCHES[side]: _failing(other, condition, why, dialect)}


def _failing(like: Graph, condition: Value, why: str, dialect: Dialect) -> Graph:
    """An index out of range, in a node whose name is the reason."""
    b = GraphBuilder(dialect)
    beyond = b.add(b.op("Cast", b.op("Reshape", condition, shape=[1]), to=INT64), 1)
    missing = b.op("Gather", b.constant([0], INT64), beyond)
    b.ops[-1] = replace(b.ops[-1], name=why)
    outputs = {}
    for slot, value in enumerate(like.outputs):
        shape = value.known_shape
        sizes = [size if is_static([size]) else 1 for size in shape or ()]
        outputs[f"failed{slot}"] = b.op(
            "Expand",
            b.op("Reshape", b.op("Cast", missing, to=value.dtype), b.constant([], INT64)),
            b.constant(sizes, INT64),
        )
    return b.graph(outputs, "cannot_run")
