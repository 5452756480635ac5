"""Quantizes all of a lowered model that its target takes quantized, and that can bear it."""

from __future__ import annotations

import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..backend import BackendHandler, Feed, source_node, stored_facts, with_facts
from ..ir import Declined, Graph, Module, Op, is_quantizer, unknown_name
from ..passes import illegal_ops
from .inserting import Calibration, with_names, with_quantizers
from .noise import layer_noise, output_noise
from .schemes import Scheme, scheme_for
from .sparing import spared_nodes

_ROUNDS = 4  # each spares the ops that the target refused between quantizers


@dataclass(frozen=True)
class Quantized:
    module: Module
    record: dict[str, Any]  # for the report
    spared: list[dict[str, str]]


def records(spared: dict[Op, str]) -> list[dict[str, str]]:
    return [{"node": op.label, "why": why} for op, why in spared.items()]


def quantized(
    original: Module,
    lowered: Module,
    handler: BackendHandler,
    width: str,
    feeds: Sequence[Feed],
    keep_float: Iterable[str],
) -> Quantized:
    """Declines if the target takes no such integers."""
    scheme, exact = scheme_for(handler, width, lowered.opset), with_names(lowered)
    with tempfile.TemporaryDirectory() as folder:
        calibration = Calibration(exact, feeds, Path(folder))
    spared = spared_nodes(original.graph, exact.graph, calibration.extent)
    spared |= dict.fromkeys(_named(exact.graph, original.graph, keep_float), "--keep-float names it")
    module = _legal(exact, calibration, scheme, spared, handler)
    record = {
        "activations": str(scheme.activations),
        "weights": "int8",
        "per_channel": scheme.per_channel,
        "reduced_range": scheme.reduced_range,
        "feeds": len(feeds),
        "outputs": output_noise(exact, module, feeds),
        "layers": layer_noise(exact, module, feeds),
    }
    return Quantized(module, record, records(spared))


def for_another_quantizer(original: Module, module: Module, feeds: Sequence[Feed]) -> list[dict[str, str]]:
    """The nodes to leave alone. Without feeds, the ranges are not known."""
    exact = with_names(module)
    with tempfile.TemporaryDirectory() as folder:
        extent = Calibration(exact, feeds, Path(folder)).extent if feeds else lambda _: None
    return records(spared_nodes(original.graph, exact.graph, extent))


def _named(lowered: Graph, original: Graph, names: Iterable[str]) -> Iterator[Op]:
    """By a node's name before or after lowering, or by its type."""
    codes = {source_node(op): op.code for op in original.ops}
    known = {op: {op.label, op.code, source_node(op), codes.get(source_node(op), "")} for op in lowered.ops}
    for name in names:
        if not (found := [op for op, own in known.items() if name in own]):
            raise unknown_name("op or node", name, set[str]().union(*known.values()) - {""})
        yield from found


def _legal(
    exact: Module, calibration: Calibration, scheme: Scheme, spared: dict[Op, str], handler: BackendHandler
) -> Module:
    """It adds to `spared` what the target refuses."""
    twins = {op.name: op for op in exact.graph.ops}
    refused_anyway = {each.op.name for each in illegal_ops(exact, handler)}
    for _ in range(_ROUNDS):
        module = _like(with_quantizers(exact, calibration, scheme, spared), exact, twins)
        refused = [each for each in illegal_ops(module, handler) if each.op.name not in refused_anyway]
        if not refused:
            return module
        for each in refused:
            blamed = (twins[op.name] for op in _around(module.graph, each.op, twins))
            spared |= {
                op: f"{handler.name} refuses it quantized: {each.refusals[0].message}"
                for op in blamed
                if op not in spared
            }
    raise Declined(
        f"{handler.name} refuses {refused[0].op.code} {refused[0].op.label!r}: {refused[0].refusals[0].message}"
    )


def _around(graph: Graph, op: Op, own: Collection[str]) -> Iterator[Op]:
    """The model's own ops that a refused quantizer is there for."""
    if op.name in own:
        yield op
    elif is_quantizer(op):
        maker = graph.producer(op.input)
        yield from [maker] if maker and maker.name in own else []
        for reader in filter(None, (use.op for use in graph.uses(op.output))):
            yield from _around(graph, reader, own)


def _like(module: Module, exact: Module, twins: dict[str, Op]) -> Module:
    """With the grants, the facts and the metadata of the float model, and the origins of its ops."""
    ops = tuple(
        replace(op, origin=twins[op.name].origin) if op.name in twins else op for op in module.graph.ops
    )
    graph = replace(module.graph, ops=ops, ports=exact.graph.ports)
    bounds = {value.name: ends for value, ends in stored_facts(exact).bounds.items()}
    values = (*graph.inputs, *(value for op in graph.ops for value in op.results))
    return with_facts(replace(exact, graph=graph), {v: bounds[v.name] for v in values if v.name in bounds})
