"""The Casts and Reshapes that keep a model's interface, and how to do their work outside it."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxlower.ir import (
    IO_METADATA,
    DType,
    FrozenMap,
    Graph,
    InputError,
    Module,
    Op,
    Port,
    Value,
    element_dtype,
    is_static,
)

from .naming import UniqueNames

FORMAT_VERSION = 1


def edge_adapters(graph: Graph, adapts: Callable[[Op], bool], shared: bool = True) -> tuple[set[Op], set[Op]]:
    """The chains of such ops that start at an input, a `shared` one too, and those that feed only outputs."""
    entering: set[Op] = set()
    leaving: set[Op] = set()
    outside = set(graph.inputs)
    for op in graph.ops:
        if adapts(op) and op.input in outside and (shared or len(graph.uses(op.input)) == 1):
            entering.add(op)
            outside.add(op.output)
    needed: set[Value | None] = set()
    for op in reversed(graph.ops):
        if not adapts(op) or op.output in needed or op.input.tensor:
            needed.update(op.reads if op.attrs.graphs else op.inputs)
        elif op not in entering:
            leaving.add(op)
    return entering, leaving


def without_adapters(module: Module) -> Module:
    """The model without its edge Casts and Reshapes. Its metadata lists the steps left to do."""
    graph = module.graph
    entering, leaving = edge_adapters(graph, lambda op: op.kind.code in ("Cast", "Reshape"))
    removable = _removable(graph, entering, leaving)
    entering, leaving = entering & removable, leaving & removable
    kept = tuple(op for op in graph.ops if op not in removable)
    results = [_traced(graph, value, leaving) for value in graph.outputs]
    read = dict.fromkeys([*(v for op in kept for v in op.reads), *(value for value, _ in results)])
    fed = [v for v in read if graph.producer(v) in removable or v in graph.inputs]
    fed.sort(key=lambda value: graph.inputs.index(_traced(graph, value, entering)[0]))
    names, renamed, inputs = UniqueNames(), {}, []
    for value in fed:
        source, steps = _traced(graph, value, entering)
        name = names.claim(source.name)
        renamed[value] = Value(name, value.type) if steps or name != value.name else value
        inputs.append({"name": name, "from": source.name, "steps": steps})
    ports = [Port(names.claim(port.name)) for port in graph.ports]
    outputs = [
        {"name": old.name, "from": new.name, "steps": steps}
        for old, new, (_, steps) in zip(graph.ports, ports, results, strict=True)
    ]
    bare = replace(graph, ops=kept, outputs=tuple(value for value, _ in results), ports=tuple(ports))
    defaults = FrozenMap({renamed[v]: t for v, t in graph.defaults.items() if v in renamed})
    bare = replace(bare.substituted(renamed), inputs=tuple(renamed.values()), defaults=defaults)
    recipe = _recipe(io_recipe(module), inputs, outputs)
    metadata = FrozenMap(module.metadata | {IO_METADATA: recipe})
    grants = replace(module.grants, ranges=_ranges_kept(module.grants.ranges, inputs))
    return replace(module, graph=bare, metadata=metadata, grants=grants)


def _ranges_kept(
    granted: Mapping[str, tuple[float, float]], inputs: list[dict[str, Any]]
) -> FrozenMap[str, tuple[float, float]]:
    """Those of the inputs that are fed in their own type."""
    uncast = (each for each in inputs if not any("cast" in step for step in each["steps"]))
    return FrozenMap({each["name"]: granted[each["from"]] for each in uncast if each["from"] in granted})


def _removable(graph: Graph, entering: set[Op], leaving: set[Op]) -> set[Op]:
    removable = {op for op in entering | leaving if _is_plain(op)}
    # A step can go only if all between it and the edge goes too.
    for op in graph.ops:
        before = graph.producer(op.input) if op in entering else None
        if op in entering and (op.input in graph.defaults or (before and before not in removable)):
            removable.discard(op)
    for op in reversed(graph.ops):
        if op in leaving and any(u.op and u.op not in removable for u in graph.uses(op.output)):
            removable.discard(op)
    return removable


def _traced(graph: Graph, value: Value, among: set[Op]) -> tuple[Value, list[dict[str, Any]]]:
    steps: list[dict[str, Any]] = []
    while (op := graph.producer(value)) is not None and op in among:
        step = str(value.dtype) if op.code == "Cast" else list(value.shape)
        steps.insert(0, {op.code.lower(): step})
        value = op.input
    return value, steps


def _recipe(
    earlier: Mapping[str, Any] | None, inputs: list[dict[str, Any]], outputs: list[dict[str, Any]]
) -> str:
    if earlier:  # its steps stay to be done, further out
        fed_by, read_as = ({each["name"]: each for each in side} for side in (earlier["inputs"], outputs))
        inputs = [_chained(fed_by[each["from"]], each) for each in inputs]
        outputs = [_chained(read_as[each["from"]], each) for each in earlier["outputs"]]
    return json.dumps({"format": FORMAT_VERSION, "inputs": inputs, "outputs": outputs})


def _chained(first: Mapping[str, Any], then: Mapping[str, Any]) -> dict[str, Any]:
    return {"name": then["name"], "from": first["from"], "steps": [*first["steps"], *then["steps"]]}


def _is_plain(op: Op) -> bool:
    """Whether numpy does the same as the op, from a description that fits in metadata."""
    if op.code == "Reshape":
        return op.output.known_shape is not None and is_static(op.output.shape)
    return op.input.type is not None and all(v.dtype.numpy.kind in "biuf" for v in (op.input, op.output))


def io_recipe(module: Module) -> dict[str, Any] | None:
    """How to feed a model whose adapters were removed, and how to read it back."""
    if IO_METADATA not in module.metadata:
        return None
    try:
        recipe: dict[str, Any] = json.loads(module.metadata[IO_METADATA])
        version = recipe["format"]
        fits = version == FORMAT_VERSION and _fits(recipe, module.graph)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"the metadata entry {IO_METADATA!r} is damaged") from None
    if version != FORMAT_VERSION:
        raise InputError(f"the metadata entry {IO_METADATA!r} has format {version}; upgrade onnxlower")
    if not fits:
        raise InputError(
            f"the metadata entry {IO_METADATA!r} does not fit the model's inputs and outputs; remove it"
        )
    return recipe


def _fits(recipe: Mapping[str, Any], graph: Graph) -> bool:
    """Whether the steps are well formed, and end in what the graph takes."""
    inputs = {value.name: value for value in graph.inputs}
    entries = [*recipe["inputs"], *recipe["outputs"]]
    named = all(isinstance(entry[key], str) for entry in entries for key in ("name", "from"))
    if not named or not all(
        step.keys() in ({"cast"}, {"reshape"}) for entry in entries for step in entry["steps"]
    ):
        return False
    for entry in recipe["inputs"]:
        last = {name: item for step in entry["steps"] for name, item in step.items()}
        if (value := inputs.pop(entry["name"], None)) is None:
            return False
        found = {"cast": str(element_dtype(value.type)), "reshape": list(value.known_shape or ())}
        if any(found[name] != item for name, item in last.items()):
            return False
    return not inputs and {each["from"] for each in recipe["outputs"]} <= {port.name for port in graph.ports}


def adapt(entries: Sequence[Mapping[str, Any]], arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Apply the `inputs` or the `outputs` of a recipe to arrays by name."""
    adapted = {}
    for entry in entries:
        if entry["from"] in arrays:
            array = arrays[entry["from"]]
            for step in entry["steps"]:
                if "cast" in step:
                    with np.errstate(all="ignore"):
                        array = array.astype(DType.parse(step["cast"]).numpy)
                else:
                    array = array.reshape(step["reshape"])
            adapted[entry["name"]] = array
    return adapted
