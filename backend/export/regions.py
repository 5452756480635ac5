"""A part of a module as a module of its own."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from onnxlower.ir import FrozenMap, Graph, InputError, Module, Op, Port, Value, live, unknown_name

from . import adapters
from .naming import exported_names


def extract(
    module: Module, inputs: Iterable[str] | None = None, outputs: Iterable[str] | None = None
) -> Module:
    """The region that computes the values named `outputs` from those named `inputs`.

    By default these are the model's outputs, and those of its inputs that are needed.
    """
    graph, names = module.graph, exported_names(module.graph)
    values = {
        names[v]: v for v in (*graph.captures, *graph.inputs, *(v for op in graph.ops for v in op.results))
    }
    ports = {port.name: value for port, value in zip(graph.ports, graph.outputs, strict=True)}
    values |= ports

    def find(wanted: Iterable[str]) -> dict[str, Value]:
        for name in (name for name in wanted if name not in values):
            raise unknown_name("value", name, values)
        return {name: values[name] for name in wanted}

    made = ports if outputs is None else find([outputs] if isinstance(outputs, str) else list(outputs))
    if inputs is None:
        read = {*made.values(), *(value for op in live(graph.ops, made.values()) for value in op.reads)}
        inputs = [value.name for value in graph.inputs if value in read]
    return region(module, graph.ops, find([inputs] if isinstance(inputs, str) else list(inputs)), made)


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
    metadata = FrozenMap({key: text for key, text in module.metadata.items() if key != adapters.METADATA_KEY})
    return replace(
        module,
        graph=result,
        metadata=metadata,
        grants=replace(module.grants, ranges=FrozenMap(ranges)),
        source=None,
    )
