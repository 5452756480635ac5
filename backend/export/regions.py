"""A part of a module as a module of its own."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from onnxlower.ir import FrozenMap, Graph, InputError, Module, Op, Port, Value, live, unknown_name

from .naming import exported_names


def extract(module: Module, inputs: Iterable[str], outputs: Iterable[str]) -> Module:
    """The region that computes the values named `outputs` from those named `inputs`."""
    graph, names = module.graph, exported_names(module.graph)
    values = {names[value]: value for value in (*graph.inputs, *(v for op in graph.ops for v in op.results))}
    values |= {port.name: value for port, value in zip(graph.ports, graph.outputs, strict=True)}

    def find(wanted: Iterable[str]) -> dict[str, Value]:
        for name in (name for name in wanted if name not in values):
            raise unknown_name("value", name, values)
        return {name: values[name] for name in wanted}

    return region(module, graph.ops, find(list(inputs)), find(list(outputs)))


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
    return replace(module, graph=result, grants=replace(module.grants, ranges=FrozenMap(ranges)), source=None)
