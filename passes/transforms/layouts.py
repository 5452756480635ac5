"""Chooses one order of elements for each region of elementwise ops, so that Transposes cancel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from onnxlower.backend import Costs
from onnxlower.ir import (
    Declined,
    Graph,
    Module,
    Op,
    Shape,
    Trait,
    Value,
    data_operands,
    is_static,
    permutation,
    product,
    quantized_axis,
)

from ..engine import Builder, RuleSet, Run, rewrite, rule
from ..rules.layout.elementwise import POINTWISE, applied
from ..rules.layout.views import IN_ORDER, View, axis_in, broadcast_in, inverted, regrouped, traced
from .orders import choose_orders

_OUTVOTES = 8


def choose_layouts(module: Module, run: Run, spell_norms: bool = True) -> Module:
    """Give ops the order of elements that needs the fewest Transposes. Where those are costly, norms may be decomposed."""
    run.focus(module)
    graph, b = module.graph, Builder(run.dialect, run)
    if (transpose := next((op for op in graph.ops if op.code == "Transpose"), None)) is None:
        return module
    transpose_cost = run.handler.cost(transpose) / Costs().cost(transpose) if run.handler else 1
    # The wider search knows nothing of quantized groups.
    if run.handler and transpose_cost > 1 and not any(op.code == "QuantizeLinear" for op in graph.ops):
        return choose_orders(
            module, run, run.handler, transpose_cost, spell_norms and not run.precision.halved
        )
    chosen: dict[Value, View] = {}
    for region in _regions(graph):
        if view := _best_view(graph, region, b):
            chosen |= {op.output: view for op in region if op.code in POINTWISE}
    if not chosen:
        return module

    @rule(*POINTWISE)
    def change_layout(op: Op, b: Builder) -> Value | None:
        """Do an elementwise op in the order that was chosen for its region."""
        view = chosen.pop(op.output, None)
        if view is None or (split := _split(op, view)) is None:
            return None
        b.faithful = True
        (digits, perm), full = split, op.output.shape
        operands = [broadcast_in(b, each, full, digits, perm) for each in data_operands(op)]
        axis = _scale_digit(op, digits)
        made = applied(b, op, [each for each in operands if each], None if axis is None else perm.index(axis))
        return b.reshape(b.transpose(made, inverted(perm)), full)

    return rewrite(module, run, RuleSet(change_layout), fold_and_cse=False, lowering=True, once=True)


def _full_operands(op: Op) -> list[Value]:
    size = product(op.output.shape)
    return [each for each in data_operands(op) if each.tensor is None and product(each.shape) == size]


def _regions(graph: Graph) -> Iterator[list[Op]]:
    """Elementwise ops and Reshapes of static shape, joined by their full-size values."""
    from networkx.utils import UnionFind

    members = [
        op
        for op in graph.ops
        if (op.code in POINTWISE or op.has(Trait.RESHAPES))
        and all(v.known_shape is not None and is_static(v.shape) for v in (*op.operands, op.output))
    ]
    sets: UnionFind[Value] = UnionFind()
    for op in members:
        sets.union(op.output, *_full_operands(op))
    regions: dict[Value, list[Op]] = {}
    for op in members:
        regions.setdefault(sets[op.output], []).append(op)
    return (region for region in regions.values() if any(op.code in POINTWISE for op in region))


def _best_view(graph: Graph, region: list[Op], b: Builder) -> View | None:
    """Each edge of the region votes for the order in which it would need no Transpose."""
    inside, made = set(region), {op.output for op in region}
    votes: Counter[View] = Counter()
    for value in dict.fromkeys(each for op in region for each in _full_operands(op) if each not in made):
        source, view, _ = traced(b, value)
        if source in made or graph.producer(b.unreshaped(source)) in inside:
            continue  # a Transpose from the region into itself stays in any order
        if not view.moves or any(use.op not in inside for use in graph.uses(value)):
            votes[IN_ORDER] += 1
        else:
            votes[view.inverse] += _OUTVOTES if _parts_a_quantized_group(graph, value) else 1
    votes.update(_exit_views(graph, inside, made, b))
    for view in sorted(votes, key=lambda view: (-votes[view], view)):
        if votes[view] <= votes[IN_ORDER] or votes[view] < 2:
            break
        if all(_split(op, view) for op in region if op.code in POINTWISE):
            return view
    return None


def _exit_views(graph: Graph, inside: set[Op], made: set[Value], b: Builder) -> list[View]:
    leaving: set[tuple[Value, View]] = set()
    exits = [(each, use.op) for each in made for use in graph.uses(each) if use.op not in inside]
    for value, reader in exits:
        if reader is None or reader.code != "Transpose":
            leaving.add((b.unreshaped(value), IN_ORDER))
        elif not any(use.op in inside for use in graph.uses(reader.output)):
            view = View.of(value.shape, permutation(reader))
            leaving.add((b.unreshaped(value), view if view.moves else IN_ORDER))
    return [view for _, view in leaving]


def _parts_a_quantized_group(graph: Graph, value: Value) -> bool:
    """Whether lowering has put this view between an op and its QuantizeLinear."""
    maker = graph.producer(value)
    while len(uses := graph.uses(value)) == 1 and (reader := uses[0].op) and reader.has(Trait.RESHAPES):
        value = reader.output
    return bool(maker and maker.origin) and all(use.op and use.op.code == "QuantizeLinear" for use in uses)


def _split(op: Op, view: View) -> tuple[Shape, tuple[int, ...]] | None:
    """The view on digits fine enough for the op's broadcasts."""
    full = op.output.shape
    for digits, perm in filter(None, [view, view.split_by(full)]):
        with suppress(Declined):
            _scale_digit(op, digits)
            if all(regrouped(each.shape, full, digits) is not None for each in data_operands(op)):
                return digits, perm
    return None


def _scale_digit(op: Op, digits: Shape) -> int | None:
    axis = quantized_axis(op)
    return None if axis is None else axis_in(op.output.shape, axis, digits)
