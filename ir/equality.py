"""Structural equality of graphs."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Hashable

from .graph import Attributes, Graph, Value
from .tensor import Tensor


def same_graphs(first: Graph, second: Graph) -> bool:
    numbers = _Numbering()
    public = [([v.name for v in g.inputs], [port.name for port in g.ports]) for g in (first, second)]
    return public[0] == public[1] and numbers.graph(first, 0) == numbers.graph(second, 0)


def _digest(tensor: Tensor) -> Hashable:
    digest = hashlib.sha256()
    for piece in [tensor.to_bytes()] if tensor.dtype.name == "STRING" else tensor.pieces():
        digest.update(piece)
    return tensor.dtype, tensor.shape, digest.digest()


class _Numbering:
    """Gives the same number to values that are computed in the same way."""

    def __init__(self) -> None:
        self.numbers: dict[Hashable, int] = {}
        self.values: dict[Value, int] = {}

    def number(self, key: Hashable) -> int:
        return self.numbers.setdefault(key, len(self.numbers))

    def value(self, value: Value | None) -> int:
        if value is not None and value.tensor is not None and value not in self.values:
            self.values[value] = self.number(_digest(value.tensor))
        return -1 if value is None else self.values[value]

    def graph(self, graph: Graph, depth: int) -> int:
        for slot, value in enumerate(graph.inputs):
            default = graph.defaults.get(value)
            self.values[value] = self.number((depth, slot, str(value.type), default and _digest(default)))
        ops: Counter[int] = Counter()
        for op in graph.ops:
            bodies = tuple(self.graph(nested, depth + 1) for nested in op.attrs.graphs)
            plain = (
                Attributes({n: a for n, a in op.attrs.items() if not Attributes({n: a}).graphs})
                if bodies
                else op.attrs
            )
            made = self.number((op.code, op.kind.overload, plain.key, bodies, *map(self.value, op.inputs)))
            ops[made] += 1
            self.values.update((v, self.number((made, slot))) for slot, v in enumerate(op.outputs) if v)
        inputs, outputs = (tuple(map(self.value, side)) for side in (graph.inputs, graph.outputs))
        return self.number((inputs, outputs, frozenset(ops.items())))
