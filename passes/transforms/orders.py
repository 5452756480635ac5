"""Chooses the order of the elements across products, convolutions and norms, for a target whose Transposes are costly.

Reshapes and Transposes are read as edges between the other ops. A move gives one op the order that its neighbour
across a costly edge has, and takes along every op that would otherwise need a new Transpose. It is kept if it pays.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from onnxlower.backend import BackendHandler, form_of
from onnxlower.ir import FLOAT, Declined, Module, Op, Trait, Value, having, is_static, static

from ..engine import Builder, RuleSet, Run, rewrite, rule
from ..engine.graph_editor import Site
from ..rules.layout.placement import free_axes
from ..rules.layout.reordering import RESULT, SPELLED_WITH, Reordering, at_port, reordered, unchanged, viewed
from ..rules.layout.transposes import first_step
from ..rules.layout.views import IN_ORDER, View, traced

_ROUNDS = 3
# Ops looked at in all moves. The costliest edges go first, so a huge graph loses only the least.
_VISITS_PER_OP, _MAX_VISITS = 24, 40_000


_Ways = dict[tuple[int, View], Reordering | None]


class _Edge(NamedTuple):
    source: Value
    view: View
    maker: Op | None
    port: int
    reader: Op | None  # None for an output, or for what a nested graph reads
    slot: int


class _Choice(NamedTuple):
    port: int
    wish: View
    way: Reordering


_Move = dict[Op | None, _Choice]
_NO_MOVE: _Move = {}
_AS_IT_IS = _Choice(RESULT, IN_ORDER, Reordering({}, lambda _, operands: operands))
_VIEWS = having(Trait.RESHAPES, Trait.PERMUTES)


def choose_orders(
    module: Module, run: Run, handler: BackendHandler, transpose_cost: float, may_spell: bool
) -> Module:
    """`transpose_cost` is what a Transpose costs beside another op that moves as many bytes."""
    may_spell &= not run.grants.exact and all(_has(handler, run, code) for code in SPELLED_WITH)
    search = _Search(run, free_axes(handler.layout), transpose_cost, may_spell)
    search.improve(module.graph.ops)
    moved = {op: choice for op, choice in search.chosen.items() if op and choice.way.views}
    chosen = {op.output: choice for op, choice in moved.items()}
    # Their readers are made again too, so that each edge has one view in place of a chain.
    readers = {
        edge.reader.output
        for op, choice in moved.items()
        for port in choice.way.views
        if port <= RESULT
        for edge in search.edges(at_port(op, port))
        if edge.reader and edge.reader not in moved and reordered(edge.reader, edge.slot, IN_ORDER, False)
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

    run.journal.summaries[change_order.name] = change_order.summary
    return (
        rewrite(module, run, RuleSet(change_order), fold_and_cse=False, lowering=True, once=True)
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


@lru_cache(maxsize=4096)
def _between(made: View, view: View, read: View) -> tuple[View, ...]:
    """What moves along an edge whose ends have these orders: one view at the most, unless they do not compose."""
    back = made.inverse.then(view)
    whole = back and back.then(read)
    return tuple(each for each in ((whole,) if whole else (made.inverse, view, read)) if each.moves)


def _bytes(value: Value) -> float:
    shape = value.known_shape
    return math.prod(static(shape)) * value.dtype.bits / 8 if shape and is_static(shape) else 0


class _Search:
    def __init__(self, run: Run, free: int, transpose_cost: float, may_spell: bool) -> None:
        self.editor, self.builder = run.editor, Builder(run.dialect, run)
        self.free, self.transpose_cost, self.may_spell = free, transpose_cost, may_spell
        self.chosen: _Move = {}
        self.rejected: set[tuple[Op | None, tuple[tuple[int, View], ...]]] = set()
        self._ways: dict[Hashable, _Ways] = {}
        self._forms: dict[Op, _Ways] = {}
        self._edges: dict[Value, list[_Edge]] = {}
        self._sources: dict[Value, tuple[Value, View]] = {}

    def improve(self, ops: tuple[Op, ...]) -> None:
        self.visits = min(_VISITS_PER_OP * len(ops), _MAX_VISITS)
        moved = sorted((op.input for op in ops if op.has(Trait.PERMUTES)), key=_bytes, reverse=True)
        for _ in range(_ROUNDS):
            improved = False
            for source in dict.fromkeys(self._source(value)[0] for value in moved if _bytes(value)):
                if self.visits <= 0:
                    return
                for edge in self.edges(source):
                    if self._moves(edge, _NO_MOVE):
                        for end in self._ends(edge, _NO_MOVE):
                            improved |= self._try(*end)
            if not improved:
                return
            self.rejected.clear()  # a move may pay once its neighbours have moved

    # The graph

    def _source(self, value: Value) -> tuple[Value, View]:
        if value not in self._sources:
            self._sources[value] = traced(self.builder, value)[:2]
        return self._sources[value]

    def _edge(self, source: Value, view: View, reader: Op | None, slot: int) -> _Edge:
        node = self.editor.definers.get(source)
        maker, port = (node.op, RESULT - node.op.outputs.index(source)) if node else (None, RESULT)
        return _Edge(source, view, maker, port, reader, slot)

    def edges(self, source: Value) -> list[_Edge]:
        """The ways from a value, through views, to the ops that compute with it."""
        if source not in self._edges:
            found = self._edges[source] = []
            for value in (pending := [source]):
                view = self._source(value)[1] if value is not source else IN_ORDER
                for reader in self.editor.readers.get(value, ()):
                    if not isinstance(reader, Site) or reader.block.holder is not None or reader.nested:
                        found.append(self._edge(source, view, None, 0))
                    elif (op := reader.op).code in _VIEWS and self._source(op.output)[0] is source:
                        pending.append(op.output)
                    else:
                        found += [
                            self._edge(source, view, op, i) for i, v in enumerate(op.inputs) if v is value
                        ]
        return self._edges[source]

    def _edges_at(self, op: Op, port: int) -> list[_Edge]:
        value = at_port(op, port)
        if port <= RESULT:
            return self.edges(value)
        return [] if value.tensor else [self._edge(*self._source(value), op, port)]

    # Orders, as they are or as a move would leave them

    def _orders(self, edge: _Edge, move: _Move) -> tuple[View, View]:
        """In which the edge's source is made, and in which it is read."""
        maker = move.get(edge.maker) or self.chosen.get(edge.maker)
        reader = move.get(edge.reader) or self.chosen.get(edge.reader)
        return (
            maker.way.views.get(edge.port, IN_ORDER) if maker else IN_ORDER,
            reader.way.views.get(edge.slot, IN_ORDER) if reader else IN_ORDER,
        )

    def _moves(self, edge: _Edge, move: _Move) -> tuple[View, ...]:
        made, read = self._orders(edge, move)
        return _between(made, edge.view, read)

    def _ends(self, edge: _Edge, move: _Move) -> Iterator[tuple[Op, int, View]]:
        """Each end of the edge that has not moved, with the order in which it would make the edge free."""
        made, read = self._orders(edge, move)
        if edge.maker and edge.maker not in move and (wish := edge.view.then(read)):
            yield edge.maker, edge.port, wish
        if edge.reader and edge.reader not in move and (wish := edge.view.inverse.then(made)):
            yield edge.reader, edge.slot, wish

    def _transposes_of(self, source: Value, move: _Move) -> int:
        """Equal views of one value are made once."""
        views = {view for edge in self.edges(source) for view in self._moves(edge, move)}
        return sum(_transposes(view, self.free) for view in views)

    def _reordered(self, op: Op, port: int, wish: View) -> Reordering | None:
        """Only its views and its traffic are used, which are the same for all ops of one form."""
        if op not in self._forms:
            self._forms[op] = self._ways.setdefault(form_of(op, lambda _: False), {})
        known = self._forms[op]
        if (port, wish) not in known:
            known[port, wish] = None
            with suppress(Declined):
                known[port, wish] = reordered(op, port, wish, self.may_spell)
        return known[port, wish]

    def _try(self, first: Op, first_port: int, first_wish: View) -> bool:
        move: _Move = {}
        sources: dict[Value, None] = {}
        added = 0.0  # bytes that are read and written
        for op, port, wish in (pending := [(first, first_port, first_wish)]):
            if op in move or self.visits <= 0:
                continue
            self.visits -= 1
            way, before = self._reordered(op, port, wish), self.chosen.get(op, _AS_IT_IS).way
            if way is None or way.views == before.views:
                continue
            if op is first and (op, tuple(way.views.items())) in self.rejected:
                return False
            move[op] = _Choice(port, wish, way)
            if way.traffic != before.traffic:
                added += (way.traffic - before.traffic) * _bytes(op.input)
            for edge in (edge for each in before.views | way.views for edge in self._edges_at(op, each)):
                sources[edge.source] = None
                if self._moves(edge, move) and not self._moves(edge, _NO_MOVE):
                    pending += self._ends(edge, move)
        for source in sources:
            if more := self._transposes_of(source, move) - self._transposes_of(source, _NO_MOVE):
                added += more * 2 * self.transpose_cost * _bytes(source)
        if added < 0:
            self.chosen |= move
        else:
            self.rejected.update((op, tuple(choice.way.views.items())) for op, choice in move.items())
        return added < 0
