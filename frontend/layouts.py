"""Makes inputs and outputs channels-last, with a Transpose at the model's edge."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from onnxlower.ir import FrozenMap, GraphBuilder, InputError, Module, Port, TensorType, Value, unknown_name

from .resizing.retyping import undeclared

_RANKS = {"NWC": 3, "NLC": 3, "NHWC": 4, "NDHWC": 5}


def channels_last(module: Module, layouts: Mapping[str, str]) -> Module:
    """The model's own layout is taken to be channels-first."""
    graph = module.graph
    outputs = dict(zip((port.name for port in graph.ports), graph.outputs, strict=True))
    inputs = {value.name: value for value in graph.inputs}
    for name, layout in layouts.items():
        if (value := (outputs | inputs).get(name)) is None:
            raise unknown_name("input or output", name, [*inputs, *outputs])
        if layout.upper() not in _RANKS:
            raise InputError(f"the layout of {name!r} has to be one of {', '.join(_RANKS)}, not {layout!r}")
        if len(value.known_shape or ()) != _RANKS[layout.upper()]:
            raise InputError(
                f"{name!r} is {value.type or 'of no known type'}, but {layout} has rank {_RANKS[layout.upper()]}"
            )
    before, after, defaults, inside = (
        GraphBuilder(module.dialect),
        GraphBuilder(module.dialect),
        dict(graph.defaults),
        {},
    )
    for name, value in [each for each in inputs.items() if each[0] in layouts]:
        type_ = TensorType(value.dtype, tuple(value.shape[axis] for axis in _to_last(value)))
        inputs[name] = replace(value, type=type_, notes=undeclared(value.notes))
        if value in defaults:
            defaults[inputs[name]] = defaults.pop(value).transposed(_to_last(value))
        inside[value] = _transposed(
            before, inputs[name], (0, value.rank - 1, *range(1, value.rank - 1)), name
        )
    graph = graph.substituted(inside)
    ports, results = list(graph.ports), list(graph.outputs)
    for slot, (name, declared) in enumerate(graph.ports):
        if name in layouts:
            ports[slot] = Port(name, undeclared(declared))
            results[slot] = inputs.get(name) or _transposed(
                after, results[slot], _to_last(results[slot]), name
            )
    graph = replace(
        graph,
        inputs=tuple(inputs.values()),
        ops=(*before.ops, *graph.ops, *after.ops),
        outputs=tuple(results),
        ports=tuple(ports),
        defaults=FrozenMap(defaults),
    )
    return replace(module, graph=graph, source=None)


def _to_last(value: Value) -> tuple[int, ...]:
    return (0, *range(2, value.rank), 1)


def _transposed(b: GraphBuilder, value: Value, perm: tuple[int, ...], name: str) -> Value:
    result = replace(b.op("Transpose", value, perm=perm), name=f"{name}/layout")
    b.ops[-1] = replace(b.ops[-1], outputs=(result,), name=result.name)
    return result
