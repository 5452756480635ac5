"""Chooses the order of the elements across products, convolutions and norms, for a target whose Transposes are dear.

Reshapes and Transposes are read as edges between the other ops. A move gives one op the order that its neighbour
across a costly edge has, and takes along every op that would otherwise need a new Transpose. It is kept if it pays.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from onnxlower.backend import BackendHandler
from onnxlower.ir import FLOAT, Declined, Module, Op, Trait, Value, is_static, product, static

from ..engine import Builder, RuleSet, Run, rewrite, rule
from ..engine.workspace import Node
from ..rules.layout.placement import free_axes
from ..rules.layout.reordering import RESULT, SPELLED_WITH, Reordering, at_port, reordered, unchanged, viewed
from ..rules.layout.transposes import first_step
from ..rules.layout.views import IN_ORDER, View, traced

_ROUNDS = 3
# Ops looked at in all moves. The dearest edges go first, so a huge graph loses only the least.
_VISITS_PER_OP, _MAX_VISITS = 24, 40_000


class _Edge(NamedTuple):
    source: Value
    view: View
    reader: Op | None  # None for an output, or for what a nested graph reads
    slot: int


class _Choice(NamedTuple):
    port: int
    wish: View
    way: Reordering


def choose_orders(
    module: Module, run: Run, handler: BackendHandler, dearness: float, may_spell: bool
) -> Module:
    """`dearness` is what a Transpose costs beside another op that moves as many bytes."""
    may_spell &= not run.grants.exact and all(_has(handler, run, code) for code in SPELLED_WITH)
    search = _Search(run, free_axes(handler.layout), dearness, may_spell)
    search.improve(module.graph.ops)
    chosen = {op.output: choice for op, choice in search.chosen.items() if choice.way.views}
    # Their readers are made again too, so that each edge has one view in place of a chain.
    readers = {
        edge.reader.output
        for op, choice in search.chosen.items()
        for port in choice.way.views
        if port <= RESULT
        for edge in search.edges(at_port(op, port))
        if edge.reader and reordered(edge.reader, edge.slot, IN_ORDER, False)
    }

    @rule(ignores="stash_type noop_with_empty_axes keepdims")
    def change_order(op: Op, b: Builder) -> list[Value | None] | None:
        """Do an op in the order that was chosen for it."""
        if not op.results or not ((choice := chosen.get(op.results[0])) or op.results[0] in readers):
            return None
        if (way := reordered(op, choice.port, choice.wish, may_spell) if choice else unchanged(op)) is None:
            return None
        if way.spelled:
            b.rounds()
        b.faithful = not way.spelled
        made = way.make(
            b, [viewed(b, v, way.views.get(slot, IN_ORDER)) for slot, v in enumerate(op.operands)]
        )
        backs = [way.views.get(RESULT - i, IN_ORDER).inverse for i in range(len(made))]
        return [
            b.reshape(viewed(b, new, back), old.shape)
            for new, back, old in zip(made, backs, op.results, strict=True)
        ]

    return (
        rewrite(module, run, RuleSet(change_order), tidy=False, lowering=True, once=True)
        if chosen
        else module
    )


def _has(handler: BackendHandler, run: Run, code: str) -> bool:
    return handler.is_dtype_supported(code, run.dialect.kind(code).operand(0).role, FLOAT)


@lru_cache(maxsize=4096)
def _transposes(view: View, free: int) -> int:
    if not view.moves:
        return 0
    rest = View.of(view.digits, first_step(view.perm, max(free, 3))).inverse.then(view)
    return 1 + _transposes(rest or IN_ORDER, free)


def _bytes(value: Value) -> float:
    shape = value.known_shape
    return static([product(shape)])[0] * value.dtype.bits / 8 if shape and is_static(shape) else 0


class _Search:
    def __init__(self, run: Run, free: int, dearness: float, may_spell: bool) -> None:
        self.workspace, self.builder = run.workspace, Builder(run.dialect, run)
        self.free, self.dearness, self.may_spell = free, dearness, may_spell
        self.chosen: dict[Op, _Choice] = {}
        self.rejected: set[tuple[Op, tuple[tuple[int, View], ...]]] = set()
        self._edges: dict[Value, list[_Edge]] = {}
        self._sources: dict[Value, tuple[Value, View]] = {}

    def improve(self, ops: tuple[Op, ...]) -> None:
        self.visits = min(_VISITS_PER_OP * len(ops), _MAX_VISITS)
        moved = sorted((op.input for op in ops if op.has(Trait.PERMUTES)), key=lambda value: -_bytes(value))
        for _ in range(_ROUNDS):
            improved = False
            for value in moved:
                if self.visits <= 0:
                    return
                for edge in self.edges(self._source(value)[0]) if _bytes(value) else ():
                    for end in self._ends(edge, {}) if not self._is_free(edge, {}) else ():
                        improved |= self._try(*end)
            if not improved:
                return

    # The graph

    def _source(self, value: Value) -> tuple[Value, View]:
        if value not in self._sources:
            self._sources[value] = traced(self.builder, value)[:2]
        return self._sources[value]

    def edges(self, source: Value) -> list[_Edge]:
        """The ways from a value, through views, to the ops that compute with it."""
        if source not in self._edges:
            found = self._edges[source] = []
            for value in (pending := [source]):
                view = self._source(value)[1] if value is not source else IN_ORDER
                for reader in self.workspace.readers.get(value, ()):
                    if not isinstance(reader, Node) or reader.block.holder is not None or reader.nested:
                        found.append(_Edge(source, view, None, 0))
                    elif (op := reader.op).outputs[0] and self._source(op.output)[0] is source:
                        pending.append(op.output)
                    else:
                        found += [
                            _Edge(source, view, op, i) for i, each in enumerate(op.inputs) if each is value
                        ]
        return self._edges[source]

    def _edges_at(self, op: Op, port: int) -> list[_Edge]:
        value = at_port(op, port)
        if port <= RESULT:
            return self.edges(value)
        return [] if value.tensor else [_Edge(*self._source(value), op, port)]

    def _maker(self, value: Value) -> tuple[Op | None, int]:
        node = self.workspace.definers.get(value)
        return (node.op, RESULT - node.op.outputs.index(value)) if node else (None, RESULT)

    # Orders, as they are or as a move would leave them

    def _order(self, op: Op | None, port: int, move: dict[Op, _Choice]) -> View:
        choice = op and (move.get(op) or self.chosen.get(op))
        return choice.way.views.get(port, IN_ORDER) if choice else IN_ORDER

    def _views(self, edge: _Edge, move: dict[Op, _Choice]) -> tuple[View, ...]:
        """What the edge has to do: one view, unless they do not compose."""
        made, read = self._order(*self._maker(edge.source), move), self._order(edge.reader, edge.slot, move)
        back = made.inverse.then(edge.view) if made.moves else edge.view
        whole = back and back.then(read)
        return (whole,) if whole else (made.inverse, edge.view, read)

    def _is_free(self, edge: _Edge, move: dict[Op, _Choice]) -> bool:
        return not any(view.moves for view in self._views(edge, move))

    def _ends(self, edge: _Edge, move: dict[Op, _Choice]) -> Iterator[tuple[Op, int, View]]:
        """Each end of the edge, with the order in which it would make the edge free."""
        maker, port = self._maker(edge.source)
        if maker and (wish := edge.view.then(self._order(edge.reader, edge.slot, move))):
            yield maker, port, wish
        if edge.reader and (wish := edge.view.inverse.then(self._order(maker, port, move))):
            yield edge.reader, edge.slot, wish

    def _cost(self, ops: dict[Op, _Choice], sources: set[Value], move: dict[Op, _Choice]) -> float:
        """In bytes read and written. Equal views of one value are made once."""
        total = 0.0
        for source in sources:
            views = {view for edge in self.edges(source) for view in self._views(edge, move)}
            total += 2 * self.dearness * _bytes(source) * sum(_transposes(each, self.free) for each in views)
        choices = ((op, move.get(op) or self.chosen.get(op)) for op in ops)
        return total + sum(choice.way.traffic * _bytes(op.input) for op, choice in choices if choice)

    def _try(self, first: Op, first_port: int, first_wish: View) -> bool:
        move: dict[Op, _Choice] = {}
        sources: set[Value] = set()
        for op, port, wish in (pending := [(first, first_port, first_wish)]):
            if op in move or self.visits <= 0:
                continue
            self.visits -= 1
            try:
                way = reordered(op, port, wish, self.may_spell)
            except Declined:
                continue
            before = self.chosen[op].way.views if op in self.chosen else {}
            if way is None or way.views == before:
                continue
            if op is first and (op, tuple(way.views.items())) in self.rejected:
                return False
            move[op] = _Choice(port, wish, way)
            for edge in (edge for each in before | way.views for edge in self._edges_at(op, each)):
                sources.add(edge.source)
                if self._is_free(edge, {}) and not self._is_free(edge, move):
                    pending += self._ends(edge, move)
        if self._cost(move, sources, move) < self._cost(move, sources, {}):
            self.chosen |= move
            return True
        self.rejected.update((op, tuple(choice.way.views.items())) for op, choice in move.items())
        return False
