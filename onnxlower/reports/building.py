"""Gathers a report from a module and the journal of its passes."""

from __future__ import annotations

import platform
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib import metadata
from typing import Any, NamedTuple

import numpy as np
import onnx

from .._version import __version__
from ..backend import (
    BackendHandler,
    Cause,
    Padding,
    exported_names,
    io_recipe,
    peak_bytes,
    stages,
    stored_bytes,
    workload,
)
from ..ir import (
    MODEL,
    Declined,
    Graph,
    Module,
    Op,
    Trait,
    Unbounded,
    Value,
    element_dtype,
    flag,
    shape_operands,
)
from ..passes import ALL_RULES, Illegal, Run, dynamic_sources, illegal_ops, integer_carriers, padded, pitfalls
from . import growth
from .data import ON_THE_HOST, Leftover, Summary
from .report import Report

_NEIGHBOURS = 4


class _Cure(NamedTuple):
    step: str = ""
    first: bool = False  # until it is taken, most other refusals are only its consequences


def summarise(module: Module) -> Summary:
    graph = module.graph
    results = [value for op in graph.walk() for value in op.results]
    ranks = Counter("?" if v.known_shape is None else str(v.rank) for v in results)
    dtypes = Counter(str(element_dtype(value.type) or "?") for value in results)
    weights, work = stored_bytes(module), workload(graph.walk())
    return Summary(
        dict(module.op_counts().most_common()),
        dict(sorted(ranks.items())),
        dict(dtypes.most_common()),
        weights,
        module.opset,
        work.multiplications,
        work.moved_bytes,
        peak_bytes(graph),
    )


def make_report(original: Module, module: Module, run: Run, passes: str) -> Report:
    handler, journal, graph = run.handler, run.journal, module.graph
    illegal = illegal_ops(module, handler, run) if handler else []
    names = exported_names(graph)
    surroundings = _Surroundings(graph, names)
    refused = {each.op for each in illegal}
    dynamic, cure = _dynamic_places(graph, illegal, surroundings), _cure(original, graph, illegal)
    beside = {value for op in refused if not _adapts(op) for value in (*op.operands, *op.results)}
    layers = growth.layers(original.graph, graph) if module is not original else []
    return Report(
        before=summarise(original),
        after=summarise(module),
        pipeline=passes,
        target=handler.name if handler else None,
        runtime=handler.runtime if handler else "",
        target_checked=bool(handler and handler.checked),
        illegal=[
            surroundings.leftover(each, _next_step(each, cure, bool(passes), beside)) for each in illegal
        ],
        pieces=_pieces(graph, handler, refused, surroundings),
        dynamic=dynamic,
        assumptions={assumption: sorted(rules) for assumption, rules in sorted(journal.assumptions.items())},
        rounding=sorted(journal.rounding),
        notes=_notes(module, run),
        passes=[record._asdict() for record in journal.passes],
        provenance=_provenance(graph, surroundings),
        io=io_recipe(module),
        model=next((each.path.name for each in original.files if each.what == MODEL), original.graph.name),
        versions=dict(_versions()),
        sizes=list(map(dict, padding.sizes)) if (padding := Padding.of(module.metadata)) else [],
        grown=growth.grown(layers),
        layers=layers,
        expansions=growth.expansions(original.graph, graph, layers, names),
        rules=_rules(run, graph, illegal),
    )


def _pieces(
    graph: Graph, handler: BackendHandler | None, refused: set[Op], surroundings: _Surroundings
) -> list[dict[str, Any]]:
    runs = stages(graph, handler, refused) if handler and handler.has_fallback else []
    return [
        {
            "on_target": side,
            "nodes": len(ops),
            "cut_by": [surroundings.label(op) for op in ops if op in refused],
        }
        for side, ops in runs
    ]


def _dynamic_places(graph: Graph, illegal: Sequence[Illegal], surroundings: _Surroundings) -> list[str]:
    """Where shapes stop being static, if an op is refused for that."""
    if not any(each.refusals[0].cause is Cause.DYNAMIC for each in illegal):
        return []
    inputs, ops = dynamic_sources(graph)
    places = [f"input {value.name!r} is {value.type}" for value in inputs]
    return places + [f"{op.code} {surroundings.label(op)!r}{_misfit(op)}" for op in ops]


def _cure(original: Module, graph: Graph, illegal: Sequence[Illegal]) -> _Cure:
    """The flags that make the shapes static. Padding is tried, so that it is suggested only where it works."""
    refused = any(
        each.refusals[0].cause is Cause.DYNAMIC or each.op.has(Trait.CONTROL_FLOW) for each in illegal
    )
    if not refused or Padding.of(original.metadata):
        return _Cure()
    inputs, sources = dynamic_sources(graph)
    if not inputs and (unknown := next((op for op in sources if op.is_unknown), None)):
        return _Cure(f"start with the unknown operator {unknown.code}, on which its shape depends")
    try:
        padded(original, {})
        step = "give --pad, which makes every shape static"
    except Declined as declined:
        step = (
            f"{declined.hint}, for one static model that serves every size up to N"
            if isinstance(declined, Unbounded)
            else ""
        )
    if inputs:
        pin = f"pin the input with {flag('--shape', inputs[0].name + '=D0,D1,...')}, or its dimensions with --dim"
        return _Cure(
            "; or ".join(filter(None, (pin, step))),
            first=any(each.refusals[0].cause is Cause.DYNAMIC for each in illegal),
        )
    return _Cure(step)


def _notes(module: Module, run: Run) -> list[dict[str, str]]:
    notes = [note._asdict() for note in run.journal.notes]
    if run.handler:
        notes += [{"topic": "pitfall", "text": text} for text in pitfalls(module, run)]
    if carriers := integer_carriers(run.original.graph, module.graph):
        text = f"{len(carriers)} nodes carry integers in floats, which no quantizer may round; see docs/quantization.md"
        notes.append({"topic": "carriers", "text": text})
    return notes


def _rules(run: Run, graph: Graph, illegal: Sequence[Illegal]) -> dict[str, str]:
    named = {name for op in graph.walk() if op.origin for name in op.origin.rules}
    named |= {each.rule for left in illegal for each in left.declines}
    named = named.union(run.journal.rounding, *run.journal.assumptions.values())
    known = {
        each.name: each.summary for each in (*ALL_RULES.imported(), *run.own_rules) if each.name in named
    }
    return known | {name: text for name, text in run.journal.summaries.items() if name in named}


def _provenance(graph: Graph, surroundings: _Surroundings) -> list[dict[str, Any]]:
    return [
        {
            "node": surroundings.label(op),
            "op": op.code,
            "source": op.origin.node,
            "rules": list(op.origin.rules),
        }
        for op in graph.walk()
        if op.origin
    ]


@cache
def _versions() -> dict[str, str]:
    """onnxruntime is asked by its metadata, since importing it is slow. Its GPU builds have other names."""
    found = {"onnxlower": __version__, "onnx": onnx.__version__, "numpy": np.__version__}
    for name in ("onnxruntime", "onnxruntime-gpu"):
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found | {"python": platform.python_version()}


def _misfit(op: Op) -> str:
    """For an op that has no shape though its operands have, those shapes."""
    if op.is_unknown:
        return ", an unknown operator"
    if not op.kind.standard or op.attrs.graphs or any(v.tensor is None for v in shape_operands(op)):
        return ""
    return f", whose operands may not fit each other: {', '.join(str(value.type) for value in op.operands)}"


def _adapts(op: Op) -> bool:
    return bool(op.origin) and op.code in ("Cast", "Reshape")


def _next_step(illegal: Illegal, cure: _Cure, lowered: bool, beside_illegal: set[Value]) -> str:
    op = illegal.op
    if op.kind.domain == "com.microsoft.nchwc":
        return "onnxruntime wrote it for one CPU: use the model from before, or save that at the level ORT_ENABLE_BASIC"
    if op.is_unknown:
        return "define it with --rules (docs/writing-a-pass.md), or run it on the host (--allow-illegal)"
    if cure.first or (cure.step and illegal.refusals[0].cause is Cause.DYNAMIC):
        return cure.step
    if illegal.refusals[0].cause is Cause.DYNAMIC:
        return "see where shapes stop being static: check the pinned sizes, or run this part on the host"
    if not lowered:
        return "run `onnxlower compile`, which may legalise it"
    if hint := next((each.hint for each in illegal.declines if each.hint), ""):
        return hint
    if cure.step and op.has(Trait.CONTROL_FLOW):
        return cure.step
    if _adapts(op) and not beside_illegal.isdisjoint((*op.operands, *op.results)):
        return "it only adapts a neighbour that is not legal: start with that one"
    return ON_THE_HOST


class _Surroundings:
    def __init__(self, graph: Graph, names: dict[object, str]) -> None:
        self.graph, self.names = graph, names
        self._homes: dict[Op, Graph] = {}

    def label(self, op: Op) -> str:
        return self.names.get(op) or next((self.names[value] for value in op.results), "")

    def _value(self, value: Value, ops: list[Op | None], otherwise: str) -> dict[str, Any]:
        named = [f"{op.code} {self.label(op)}" if op else otherwise for op in ops[:_NEIGHBOURS]]
        return {"name": self.names[value], "type": str(value.type or "?"), "ops": named}

    def leftover(self, illegal: Illegal, next_step: str) -> Leftover:
        op = illegal.op
        self._homes = self._homes or {each: graph for graph in self.graph.graphs() for each in graph.ops}
        graph = self._homes[op]
        return Leftover(
            op=op.code,
            node=self.label(op),
            source=op.origin.node if op.origin else op.label,
            cause=illegal.refusals[0].cause,
            reasons=[each.message for each in illegal.refusals],
            declines=[each._asdict() for each in illegal.declines],
            next_step=next_step,
            operands=[
                self._value(v, [graph.producer(v)], "constant" if v.tensor else "input") for v in op.operands
            ],
            results=[
                self._value(v, [use.op for use in graph.uses(v)[:_NEIGHBOURS]], "output") for v in op.results
            ],
        )
