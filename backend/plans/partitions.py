"""Cuts a module into pieces that run one after the other, on the target or on its host."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from onnxlower.ir import Graph, Module, Op, Value, region

from ..export.facts import stored_facts, with_facts
from ..export.naming import exported_names
from ..handler import BackendHandler


@dataclass(frozen=True, slots=True)
class Piece:
    """A part of a partition, as a module. Its inputs and outputs have the names that they have in the whole."""

    on_target: bool
    module: Module
    cut_by: tuple[Op, ...] = ()  # for a piece on the host, the ops that the target refuses


def stages(graph: Graph, handler: BackendHandler, refused: Collection[Op]) -> list[tuple[bool, list[Op]]]:
    """Runs of ops that alternate between target and host, as few as the dependencies allow.

    Each op goes to the earliest stage of its side that follows its operands, so no stage can reach
    itself through another.
    """
    on_host = {
        op
        for op in graph.ops
        if op in refused or any(o in refused for g in op.attrs.graphs for o in g.walk())
    }
    entering, leaving = handler.edges(graph)
    # Adapters and the ops that prepare weights go wherever they are first needed.
    floating, prepared = set(entering), {value for value in graph.captures if value.tensor}
    for op in graph.ops:
        if op.code in handler.folded_ops and op not in on_host and prepared.issuperset(op.operands):
            floating.add(op)
            prepared.update(op.results)

    def schedule(host_parity: int) -> list[tuple[bool, list[Op]]]:
        stage: dict[Op, int] = {}
        for op in (op for op in graph.ops if op not in floating):
            after = max(
                (stage[each] for v in op.reads if (each := graph.producer(v)) in stage and each), default=0
            )
            stage[op] = after + (op not in leaving and (after % 2 == host_parity) != (op in on_host))
        first = min(stage.values(), default=1 - host_parity)
        for op in (op for op in reversed(graph.ops) if op in floating):
            stage[op] = min((stage[use.op] for use in graph.uses(op.output) if use.op), default=first)
        groups: dict[int, list[Op]] = {}
        for op in graph.ops:
            groups.setdefault(stage[op], []).append(op)
        return [(number % 2 != host_parity, groups[number]) for number in sorted(groups)]

    return min(map(schedule, (0, 1)), key=lambda runs: (sum(side for side, _ in runs), len(runs)))


def make_pieces(module: Module, handler: BackendHandler, refused: Collection[Op]) -> tuple[Piece, ...]:
    graph, names = module.graph, exported_names(module.graph)
    runs = stages(graph, handler, refused) or [(True, [])]
    public = {port.name: value for port, value in zip(graph.ports, graph.outputs, strict=True)}
    pieces, bounds = [], stored_facts(module).bounds
    for number, (on_target, ops) in enumerate(runs, 1):
        made = dict.fromkeys(value for op in ops for value in op.results)
        outputs = {names[value]: value for value in _read_outside(graph, ops)}
        # The last piece also hands on the outputs that no op makes.
        outputs |= {
            n: v for n, v in public.items() if v in made or (number == len(runs) and not graph.producer(v))
        }
        read = [*(value for op in ops for value in op.reads), *outputs.values()]
        inputs = {names[value]: value for value in read if value.tensor is None and value not in made}
        if outputs:
            part = _with_proved_bounds(region(module, ops, inputs, outputs), inputs, bounds)
            pieces.append(
                Piece(on_target, part, tuple(each for op in ops for each in op.walk() if each in refused))
            )
    return tuple(pieces)


def _read_outside(graph: Graph, ops: Sequence[Op]) -> list[Value]:
    inside = set(ops)
    return [
        v for op in ops for v in op.results if any(use.op and use.op not in inside for use in graph.uses(v))
    ]


def _with_proved_bounds(
    part: Module, inputs: Mapping[str, Value], bounds: Mapping[Value, tuple[float, float]]
) -> Module:
    """What was proved in the whole holds in the part, whose own ops no longer show it."""
    in_the_whole = {value: value for op in part.graph.walk() for value in op.results}
    in_the_whole |= {value: inputs[value.name] for value in part.graph.inputs}
    return with_facts(
        part, {value: bounds[whole] for value, whole in in_the_whole.items() if whole in bounds}
    )
