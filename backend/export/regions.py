"""Cuts out the part between named values."""

from __future__ import annotations

from collections.abc import Iterable

from onnxlower.ir import Module, Value, live, region, unknown_name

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
        if unknown := [name for name in wanted if name not in values]:
            raise unknown_name("value", unknown[0], values)
        return {name: values[name] for name in wanted}

    made = ports if outputs is None else find([outputs] if isinstance(outputs, str) else list(outputs))
    if inputs is None:
        read = {*made.values(), *(value for op in live(graph.ops, made.values()) for value in op.reads)}
        inputs = [value.name for value in graph.inputs if value in read]
    return region(module, graph.ops, find([inputs] if isinstance(inputs, str) else list(inputs)), made)
