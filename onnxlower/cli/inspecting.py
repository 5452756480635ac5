"""The commands that only look: `check`, `plan`, `show`, `targets` and `passes`."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace

from .. import api
from ..backend import Layout, Node, claim, data_file, get_target, target_names
from ..ir import InputError, format_graph, printable
from ..passes import ALL_RULES, PASSES, Ranges, lowering_pipeline, outside_pass_names
from ..reports.text import table
from .loading import open_model


def check(arguments: Namespace) -> int:
    handler = get_target(arguments.target)
    module = open_model(arguments, arguments.model)
    claim(arguments.report)
    report = api.check(module, handler)
    accepted = report.legal
    if arguments.ask_backend:
        refusals = handler.ask_backend(module)
        if refusals is None:
            raise InputError(f"the target {handler.name} has no real backend to ask")
        answers = refusals or ["it takes the whole model"]
        report = replace(
            report, notes=[*report.notes, *({"topic": "The backend itself says", "text": t} for t in answers)]
        )
        accepted = not refusals
    report = replace(report, command=arguments.line)
    if arguments.report:
        report.save(arguments.report)
    print(report.to_json() if arguments.json else report.to_text(arguments.verbose))
    return 0 if accepted else 1


def plan(arguments: Namespace) -> int:
    handler, module = get_target(arguments.target), open_model(arguments, arguments.model)
    claim(arguments.output)
    if arguments.output:
        data_file(arguments.output)
    made = api.plan(module, handler)
    data = made.save(arguments.output) if arguments.output else None
    if arguments.json:
        print(made.to_json())
        return 0
    memory = (
        "unknown"
        if made.peak_bytes is None
        else f"{made.peak_bytes} bytes, in an arena of {made.arena_bytes}"
    )
    lines = (
        [f"wrote {arguments.output} and {data}"] if arguments.output else list(_plan_lines(made.nodes, ""))
    )
    lines.append(f"peak memory: {memory}")
    lines += [f"route {name}: {'open' if is_open else 'closed'}" for name, is_open in made.routes.items()]
    if made.requires_cpu_stream:
        lines.append("needs the CPU stream")
    print(printable("\n".join(lines)))
    return 0


def _plan_lines(nodes: Sequence[Node], indent: str) -> Iterator[str]:
    for node in nodes:
        operands = ", ".join(f"{each.source}:{each.name}".rstrip(":") for each in node.inputs)
        results = ", ".join(each.name or "_" for each in node.outputs)
        yield f"{indent}{results} = {node.op}({operands})  # {node.compile_class}{'' if node.legal else ', not legal'}"
        for graph in node.subgraphs:
            yield f"{indent}  {graph.attribute}({', '.join(each.name for each in graph.inputs)}):"
            yield from _plan_lines(graph.nodes, indent + "    ")


def show(arguments: Namespace) -> int:
    module = open_model(arguments, arguments.model)
    ranges = Ranges(module)
    print(
        format_graph(module.graph, lambda value: str(ranges[value]))
        if arguments.ranges
        else printable(str(module))
    )
    return 0


def targets(arguments: Namespace) -> int:
    basis = {True: "checked against the real backend", False: "derived from documents"}
    if arguments.name is None:
        handlers = {name: get_target(name) for name in target_names()}
        print(
            *table([(name, basis[each.checked], each.description) for name, each in handlers.items()]),
            sep="\n",
        )
        return 0
    handler = get_target(arguments.name)
    limits = [
        f"{f.name} {v}"
        for f in fields(Layout)
        if (v := getattr(handler.layout, f.name)) != f.default and f.name != "vector_dtypes"
    ]
    if handler.static_shapes:
        limits.append("static shapes")
    if handler.has_fallback:
        limits.append("host fallback")
    lines = [
        f"{handler.name}: {handler.description}",
        f"{basis[handler.checked]}: {handler.provenance}" if handler.provenance else "no provenance is given",
    ]
    lines += [
        ", ".join([f"opsets {handler.opsets[0]} to {handler.opsets[1]}", *limits]),
        "",
        *handler.describe(),
    ]
    print(printable("\n".join(lines)))
    return 0


def passes(arguments: Namespace) -> int:
    if arguments.rules:
        rows = [(each.name, "rounds" if each.rounds else "", each.summary) for each in ALL_RULES]
    else:
        rows = [(str(step.with_options(**step.defaults)), "", step.summary) for step in PASSES.values()]
        rows += [("lower", "", f"What `compile` runs: {lowering_pipeline()}")]
        rows += [(name, "", "From another package.") for name in outside_pass_names()]
    print(*table(rows), sep="\n")
    return 0
