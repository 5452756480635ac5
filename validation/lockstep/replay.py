"""Lockstep with an executor that takes only whole models: each segment is replayed on the values that it had there."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from onnxlower.backend import Executor, Feed, UniqueNames, execute, exported_names
from onnxlower.ir import PLAIN, Module, Op, Port, Trait, Value, element_dtype, has_static_shape, static

from ..compare import Tolerance
from ..options import Options
from ..timeout import Timeout
from ..trace import unrepeatable_values
from ..verdict import Place
from .cuts import Cut
from .judge import Judge
from .segments import Side, segment_pairs
from .slices import inputs_of

_MAX_ELEMENTS = 1 << 26  # of all cuts together, since the executor gives them at once
_MAX_CUTS = 256  # some compilers take long over each output


class Replay(NamedTuple):
    outputs: list[Any]  # as the executor gave them in this run
    place: Place | None  # of the first segment that it got wrong
    unproven: list[str]


def replayed(
    module: Module, feed: Feed, executor: Executor, slack: Tolerance | None, options: Options, clock: Timeout
) -> Replay:
    """Raises ExecutionError if the executor does not run the module with more outputs."""
    graph, names = module.graph, exported_names(module.graph)
    inner, taken = _cut_values(module), UniqueNames(names.values())
    ports = (*graph.ports, *(Port(taken.claim(f"cut{number}")) for number in range(len(inner))))
    exposed = replace(graph, outputs=(*graph.outputs, *inner), ports=ports)
    results = execute(module.with_graph(exposed), feed, executor)
    seen = inputs_of(module, feed) | dict(zip(exposed.outputs, results, strict=True))
    side, random = Side(module, graph.ops), unrepeatable_values(graph)
    given = [Cut(value, value, value.name) for value in graph.inputs]
    cuts = [
        Cut(value, value, names[value]) for value in dict.fromkeys(exposed.outputs) if graph.producer(value)
    ]
    judge = Judge(module, module, Options(tolerance=options.tolerance, ulps=options.ulps), clock)
    outputs, unproven = list(results[: len(graph.outputs)]), list[str]()
    for pair in segment_pairs(side, side, given, cuts):
        ran = judge.run_original(pair.original, [seen[value] for value in pair.original.reads])
        seen = dict(zip(pair.original.makes, ran.results, strict=True)) | seen
        if any(op.has(Trait.RANDOM) and not random.isdisjoint(op.results) for op in pair.original.ops):
            continue
        found = judge.differences(ran, pair.names, [seen[cut.result] for cut in pair.cuts], slack)
        for cut, difference in zip(pair.cuts, found, strict=True):
            if difference.fault:
                place = pair.place(cut, difference, names, ran.operands)
                return Replay(outputs, _at_the_source(place, graph.producer(cut.result)), unproven)
            unproven += [cut.name] if difference.proves_nothing else []
    return Replay(outputs, None, unproven)


def _at_the_source(place: Place, op: Op | None) -> Place:
    return replace(place, node=op.origin.node if op and op.origin else place.node, operands={})


def _cut_values(module: Module) -> list[Value]:
    """Spread evenly, but the operands and results of a decision come first. A quantized group stays whole."""
    graph = module.graph

    def can_cut(value: Value, op: Op) -> bool:
        readers = (use.op.code for use in graph.uses(value) if use.op)
        grouped = op.code == "DequantizeLinear" or "QuantizeLinear" in readers
        plain = element_dtype(value.type) in PLAIN and bool(graph.uses(value))
        return plain and not grouped and value not in graph.outputs

    values = [value for op in graph.ops for value in op.results if can_cut(value, op)]
    deciding = {
        v
        for op in graph.ops
        if op.has(Trait.DECIDES) and not op.has(Trait.QUANTIZES)
        for v in (*op.operands, *op.results)
    }
    step = math.ceil(max(_elements(values) / _MAX_ELEMENTS, len(values) / _MAX_CUTS, 1))
    first = set([value for value in values if value in deciding][:_MAX_CUTS])
    return [value for number, value in enumerate(values) if value in first or not number % step]


def _elements(values: Sequence[Value]) -> int:
    return sum(math.prod(static(value.shape)) for value in values if has_static_shape(value))
