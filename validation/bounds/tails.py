"""The last ops of a large model. Their own rounding explains most differences, at a fraction of the cost."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

from onnxlower.backend import Feed, exported_names, has_own_ops
from onnxlower.ir import Module, Segment, TensorType, Value, draws_random

from ..effort import costs_of, is_heavy
from .instrument import NOISE

# Of the model's cost: a tail ends with the op that passes the first, and is no use beyond the second.
_SHARE, _MAX_SHARE = 0.03, 0.4


@dataclass(frozen=True)
class Tail:
    module: Module
    head: frozenset[Value]  # the results of the ops before it
    reads: tuple[Value, ...]  # those of them, and of the inputs, that it starts from
    places: tuple[int, ...]  # of the model's outputs that it makes

    @property
    def taps(self) -> list[Value]:
        """The inner values that a run of the original has to give, after its outputs."""
        return [
            value for value in self.reads if value in self.head and value not in self.module.graph.outputs
        ]

    @cached_property
    def segment(self) -> Segment:
        graph = self.module.graph
        return Segment.cut(self.module, graph.ops, self.reads, (graph.outputs[i] for i in self.places))

    def cut_from(self, whole: Module) -> Module:
        """The tail of the model, or of a perturbed form of it, whose noise is one more input."""
        graph = whole.graph
        noise = [value for value in graph.inputs if value.name == NOISE]
        tail = Segment.cut(
            whole, graph.ops, (*self.reads, *noise), (graph.outputs[i] for i in self.places)
        ).module
        if not noise:
            return tail
        *reads, unnamed = tail.graph.inputs
        return tail.with_graph(replace(tail.graph.substituted({unnamed: noise[0]}), inputs=(*reads, *noise)))

    def feed(self, whole: Feed, results: Sequence[Any]) -> Feed:
        graph = self.module.graph
        known = {value: tensor.array() for value, tensor in graph.defaults.items() if value in self.reads}
        known |= {value: whole[value.name] for value in graph.inputs if value.name in whole}
        known |= zip((*graph.outputs, *self.taps), results, strict=True)
        return self.segment.feed(known)


def tail_of(module: Module) -> Tail | None:
    graph = module.graph
    if not is_heavy(module) or has_own_ops(module) or any(map(draws_random, graph.ops)):
        return None
    costs = list(accumulate(reversed(costs_of(graph))))
    length = next(count for count, cost in enumerate(costs, 1) if cost >= _SHARE * costs[-1])
    if costs[length - 1] > _MAX_SHARE * costs[-1]:
        return None
    # What is made of constants alone is made again, since it may be as large as the weights.
    varying = set(graph.inputs)
    for op in graph.ops[:-length]:
        varying.update(() if varying.isdisjoint(op.reads) else op.results)
    last = graph.ops[-length:]
    made = {value for op in last for value in op.results}
    reads = tuple(dict.fromkeys(value for op in last for value in op.reads if value in varying))
    places = tuple(place for place, value in enumerate(graph.outputs) if value in made)
    tail, names = Tail(module, frozenset(varying - set(graph.inputs)), reads, places), exported_names(graph)
    tappable = all(isinstance(value.type, TensorType) and names[value] == value.name for value in tail.taps)
    return tail if places and tappable else None
