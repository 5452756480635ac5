"""What each node of the original has become, and what that costs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..backend import Workload, by_source, ops_by_source, source_node
from ..ir import Graph, Op, Value

_NOTABLE, _SMALL, _SHARE = 4, 16, 0.01
_EXPANSIONS, _OPS_DRAWN = 6, 40


def layers(original: Graph, graph: Graph) -> list[dict[str, Any]]:
    after = by_source(graph)
    before, ops = _with_fused_nodes(original, after), {source_node(op): op for op in original.walk()}
    return [
        {
            "node": node,
            "op": op.code,
            "results": [value.name for value in op.results],
            "before": before[node]._asdict(),
            "after": after.get(node, Workload())._asdict(),
        }
        for node, op in ops.items()
    ]


def _with_fused_nodes(original: Graph, after: Mapping[str, Workload]) -> dict[str, Workload]:
    """A fused op stands for the last of its nodes, so one that is gone counts with its first reader."""
    costs = by_source(original)
    for op in (op for op in original.ops if op.results and source_node(op) not in after):
        reader = next((use.op for use in original.uses(op.results[0]) if use.op), op)
        if (node := source_node(reader)) != source_node(op):
            gone, own = costs[source_node(op)], costs[node]
            costs[source_node(op)] = Workload()
            costs[node] = own._replace(
                multiplications=own.multiplications + gone.multiplications,
                moved_bytes=own.moved_bytes + gone.moved_bytes,
            )
    return costs


def grown(rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """The source nodes that now cost several times as much, if that shows in the whole."""
    totals = {key: max(sum(row["after"][key] for row in rows), 1) for key in Workload._fields[:3]}

    def rise(row: dict[str, Any]) -> float:
        costs = ((row["before"][key], row["after"][key], total) for key, total in totals.items())
        return max(
            ((new - old) / total for old, new, total in costs if new >= _NOTABLE * max(old, _SMALL)),
            default=0,
        )

    risen = sorted((row for row in rows if rise(row) >= _SHARE), key=rise, reverse=True)
    return [{key: row[key] for key in ("node", "op", "before", "after")} for row in risen]


def expansions(
    original: Graph, graph: Graph, rows: Sequence[dict[str, Any]], names: dict[object, str]
) -> list[dict[str, Any]]:
    """Of the nodes that grew most, one of each type."""
    longest = sorted(
        (row for row in rows if row["after"]["ops"] > max(row["before"]["ops"], 1)),
        key=lambda row: -row["after"]["ops"],
    )
    chosen: dict[str, str] = {}
    for row in (*grown(rows), *longest):
        chosen.setdefault(row["op"], row["node"])
    sides = [ops_by_source(each) for each in (original, graph)]
    return [
        {
            "node": node,
            "op": code,
            "ops": len(sides[1][node]),
            "rules": list(
                dict.fromkeys(rule for op in sides[1][node] if op.origin for rule in op.origin.rules)
            ),
            "before": _drawing(original, sides[0][node][:_OPS_DRAWN], {}),
            "after": _drawing(graph, sides[1][node][:_OPS_DRAWN], names),
        }
        for code, node in list(chosen.items())[:_EXPANSIONS]
    ]


def _drawing(graph: Graph, ops: Sequence[Op], names: dict[object, str]) -> list[dict[str, Any]]:
    """Boxes, each with the places of those that it `reads`. The ops that are not `own` stand around them."""
    boxes: list[dict[str, Any]] = []
    places: dict[Value, int] = {}

    def add(text: str, value: Value, reads: list[int], own: bool) -> int:
        name = names.get(value, value.name)
        boxes.append({"op": text, "name": name, "type": str(value.type or "?"), "reads": reads, "own": own})
        return len(boxes) - 1

    for op in (op for op in ops if op.results):
        read = [value for value in dict.fromkeys(op.reads) if value.tensor is None]
        for value in (value for value in read if value not in places):
            maker = graph.producer(value)
            places[value] = add(maker.code if maker else "input", value, [], False)
        places |= dict.fromkeys(op.results, add(op.code, op.results[0], [places[v] for v in read], True))
    for value in (value for op in ops[-1:] for value in op.results):
        for use in graph.uses(value)[:2]:
            add(
                use.op.code if use.op else "output",
                use.op.results[0] if use.op and use.op.results else value,
                [places[value]],
                False,
            )
    return boxes
