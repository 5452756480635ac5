"""Which ops run, and in what order."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from .graph import Op, Value


class Cycle(Exception):
    def __init__(self, members: Sequence[int]) -> None:
        self.members = members


def stable_order(needs: Sequence[Iterable[int]], priority: Sequence[float] = ()) -> list[int]:
    """Positions in an order that puts each after those it needs.

    Of the ready ones, the highest priority goes first, and then the lowest position.
    """
    count = len(needs)
    rank = [(-level, i) for i, level in enumerate(priority or [0] * count)]
    order = sorted(range(count), key=rank.__getitem__)
    if all(rank[need] < rank[i] for i in range(count) for need in needs[i]):
        return order
    import networkx as nx

    graph: nx.DiGraph[int] = nx.DiGraph()
    graph.add_nodes_from(range(count))
    graph.add_edges_from((need, i) for i in range(count) for need in needs[i])
    try:
        return list(nx.lexicographical_topological_sort(graph, key=rank.__getitem__))
    except nx.NetworkXUnfeasible:
        raise Cycle([edge[0] for edge in nx.find_cycle(graph)]) from None


def ordered(ops: Sequence[Op], priority: Callable[[Op], float] | None = None) -> tuple[Op, ...]:
    """Ops in stable topological order. A capture counts as a dependency."""
    made_by = {value: i for i, op in enumerate(ops) for value in op.outputs}
    needs = [[made_by[value] for value in op.reads if value in made_by] for op in ops]
    levels = [priority(op) for op in ops] if priority else ()
    return tuple(ops[i] for i in stable_order(needs, levels))


def live(ops: Sequence[Op], outputs: Iterable[Value]) -> list[Op]:
    """The ops that the outputs depend on."""
    needed: set[Value | None] = set(outputs)
    kept = []
    for op in reversed(ops):
        if not needed.isdisjoint(op.results if None in op.outputs else op.outputs):
            kept.append(op)
            needed.update(op.reads if op.attrs.graphs else op.inputs)
    kept.reverse()
    return kept
