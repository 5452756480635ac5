"""How much running a model takes, which decides how often it is run."""

from __future__ import annotations

from weakref import WeakKeyDictionary

from onnxlower.backend import Costs
from onnxlower.ir import Graph, Module, Op

# In bytes moved: some milliseconds.
_HEAVY = 2e7
_ENDLESS_TRIPS = 1 << 16  # exporters give a huge trip count to a loop that its condition ends
_COSTS: WeakKeyDictionary[Graph, list[float]] = WeakKeyDictionary()


def has_open_loop(module: Module) -> bool:
    """Whether values decide how often a body runs."""
    loops = (op for op in module.graph.walk() if op.code == "Loop")
    return any(
        not (count := op.optional(0)) or count.tensor is None or count.scalar > _ENDLESS_TRIPS for op in loops
    )


def costs_of(graph: Graph) -> list[float]:
    """Of each op, with all that it holds."""
    if graph not in _COSTS:
        _COSTS[graph] = [sum(map(Costs().cost, op.walk())) for op in graph.ops]
    return _COSTS[graph]


def is_heavy(module: Module) -> bool:
    return sum(costs_of(module.graph)) > _HEAVY


def work_of(op: Op) -> float:
    """Without reading the weights, of which a lookup touches few."""
    weights = sum(value.tensor.nbytes for value in op.operands if value.tensor)
    return max(0.0, sum(map(Costs().cost, op.walk())) - weights)
