"""A part of a module as a module of its own, and parts that run one after the other."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any

from .errors import InputError
from .frozen import FrozenMap
from .graph import Graph, Op, Port, Value
from .module import IO_METADATA, PADDING_METADATA, Module
from .ordering import live


def region(
    module: Module, ops: Sequence[Op], inputs: Mapping[str, Value], outputs: Mapping[str, Value]
) -> Module:
    """Those of `ops` that compute `outputs` from `inputs`, as a module."""
    graph, cut = module.graph, set(inputs.values())
    formals = {
        v: v if v.name == name and v in graph.inputs else Value(name, v.type) for name, v in inputs.items()
    }
    # An op may have one result outside the cut and one in it.
    body = [
        op.rewired(op.inputs, [v and replace(v) if v in cut else v for v in op.outputs])
        if cut & set(op.outputs)
        else op
        for op in ops
    ]
    inner = Graph(
        (),
        tuple(live(body, outputs.values())),
        tuple(outputs.values()),
        tuple(map(Port, outputs)),
        graph.name,
    )
    defaults = FrozenMap({formals[v]: tensor for v, tensor in graph.defaults.items() if v in formals})
    result = replace(inner.substituted(formals), inputs=tuple(formals.values()), defaults=defaults)
    if missing := [value.name for value in result.captures if value.tensor is None]:
        raise InputError(f"the region also needs {', '.join(map(repr, missing[:8]))} among its inputs")
    ranges = {
        name: bounds for name, bounds in module.grants.ranges.items() if inputs.get(name) in graph.inputs
    }
    metadata = FrozenMap(
        {key: text for key, text in module.metadata.items() if key not in (IO_METADATA, PADDING_METADATA)}
    )
    return replace(
        module,
        graph=result,
        metadata=metadata,
        grants=replace(module.grants, ranges=FrozenMap(ranges)),
        source=None,
    )


def with_outputs(module: Module, values: Sequence[Value]) -> Module:
    """The module that gives these values of its main graph, in place of its own outputs."""
    graph = module.graph
    taken = {value.name for value in graph.inputs}
    names = (name for number in count() if (name := f"probe{number}") not in taken)
    ports = tuple(map(Port, islice(names, len(values))))
    return module.with_graph(
        replace(graph, ops=tuple(live(graph.ops, values)), outputs=tuple(values), ports=ports)
    )


@dataclass(frozen=True)
class Segment:
    """A module, with the keys under which its inputs are found and its outputs are kept."""

    module: Module
    reads: tuple[Hashable, ...]
    makes: tuple[Hashable, ...]

    @staticmethod
    def cut(module: Module, ops: Sequence[Op], reads: Iterable[Value], makes: Iterable[Value]) -> Segment:
        """Those of `ops` that lie between these values, which are its keys."""
        reads, makes = tuple(reads), tuple(makes)
        inputs, outputs = (
            {f"{word} {i}": v for i, v in enumerate(side)}
            for word, side in (("read", reads), ("made", makes))
        )
        return Segment(region(module, ops, inputs, outputs), reads, makes)

    @staticmethod
    def by_names(module: Module) -> Segment:
        graph = module.graph
        return Segment(
            module, tuple(value.name for value in graph.inputs), tuple(port.name for port in graph.ports)
        )

    def feed(self, known: Mapping[Any, Any]) -> dict[str, Any]:
        """An input with a default may be missing."""
        pairs = zip(self.module.graph.inputs, self.reads, strict=True)
        return {value.name: known[key] for value, key in pairs if key in known}


def run_in_order(
    steps: Iterable[tuple[Segment, Callable[[Any], Sequence[Any]]]], known: dict[Any, Any]
) -> dict[Any, Any]:
    """Adds to `known` what each segment makes. Each comes with the function that runs it."""
    for segment, run in steps:
        known.update(zip(segment.makes, run(segment.feed(known)), strict=True))
    return known
