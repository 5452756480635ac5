"""How much work and memory a graph takes, whatever runs it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

from onnxlower.ir import Graph, Op, Trait, Value, term_count


class Workload(NamedTuple):
    """Open dimensions count as 1, and a body counts once."""

    ops: int = 0
    multiplications: int = 0
    moved_bytes: int = 0  # read and written, constants included. A Reshape moves nothing.
    largest_bytes: int = 0  # of one result


def _elements(value: Value) -> int:
    shape = value.known_shape
    return (
        0 if shape is None else math.prod(dim if isinstance(dim, int) else dim.coefficient for dim in shape)
    )


def _bytes(value: Value) -> int:
    count = _elements(value)
    return count and (count * value.dtype.bits + 7) // 8


def _multiplications(op: Op) -> int:
    if op.code in ("Mul", "Div"):
        return _elements(op.output)
    if op.results and (op.has(Trait.CONTRACTS) or op.has(Trait.RECURRENT)) and (terms := term_count(op)):
        return _elements(op.results[0]) * (terms if isinstance(terms, int) else terms.coefficient)
    return 0


def workload(ops: Iterable[Op]) -> Workload:
    count = products = moved = largest = 0
    for op in ops:
        count += 1
        if op.has(Trait.RESHAPES) or op.has(Trait.READS_ONLY_SHAPE) or op.attrs.graphs:
            continue
        made, read = [*map(_bytes, op.results)], [*map(_bytes, op.operands)]
        if op.has(Trait.GATHERS) or op.code == "Slice":  # only what is picked is read
            read[0] = min(read[0], sum(made))
        products, moved, largest = (
            products + _multiplications(op),
            moved + sum(made + read),
            max(largest, 0, *made),
        )
    return Workload(count, products, moved, largest)


def source_node(op: Op) -> str:
    """The label of the model's own node that the op is, or came from."""
    return op.origin.node if op.origin else op.label


def ops_by_source(graph: Graph) -> dict[str, list[Op]]:
    groups = defaultdict(list)
    for op in graph.walk():
        groups[source_node(op)].append(op)
    return groups


def by_source(graph: Graph) -> dict[str, Workload]:
    """For each node of the imported model, that of the ops which stand for it."""
    return {label: workload(ops) for label, ops in ops_by_source(graph).items()}


def peak_bytes(graph: Graph) -> int:
    """The most that the results of its ops take at one time, in their present order."""
    last = {value: place for place, op in enumerate(graph.ops) for value in (*op.results, *op.reads)}
    last |= dict.fromkeys(graph.outputs, len(graph.ops))
    changes = [0] * (len(graph.ops) + 2)
    for place, op in enumerate(graph.ops):
        inside = max(map(peak_bytes, op.attrs.graphs), default=0)
        changes[place] += inside
        changes[place + 1] -= inside
        for value in op.results:
            size = _bytes(value)
            changes[place] += size
            changes[last[value] + 1] -= size
    return max(accumulate(changes))
