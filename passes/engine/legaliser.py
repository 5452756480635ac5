"""Rewrites the ops that a target refuses, keeping a result only if it becomes legal in turn.

The rules form a graph with circles, such as Max from Min and Min from Max. The search is depth first, cuts
a circle where an op turns up under itself, and remembers what it has found for each form of op.
"""

from __future__ import annotations

import math
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby, takewhile
from typing import Any, NamedTuple

from onnxlower.backend import Cause, Costs, Refusal, form_of
from onnxlower.ir import (
    BOOL,
    Declined,
    DType,
    InputError,
    Misspelt,
    Module,
    NeedsOpset,
    Op,
    OpKind,
    Trait,
    Value,
    element_dtype,
    live,
)

from .attempts import Rewrite, attempt, splice
from .builder import Builder
from .driver import rewrite
from .importing import rules_from
from .journal import Decline
from .legality import Legality, is_stale
from .rules import Rule, RuleSet
from .run import Run
from .scratch import MAX_OPS_PER_OP, arithmetic_dtypes
from .stamps import Stamp, stamp_key, stamp_of, stamped
from .workspace import Node

# Limits on the search for one op. The longest way among the built-in rules is about half as deep.
MAX_DEPTH = 24
MAX_SEARCHES_PER_OP = 2_000
MAX_WASTED_OPS = 20_000
_MAX_ALIEN_DEPTH = 3
_FAILURES_BELIEVED = 16  # of ops in one situation, after which the next is not searched
_LACKED_SURCHARGE = 0.5
# Rules care about a bound only by which of the types can hold it.
_TELLING_BOUNDS = (0, 1, 2**7, 2**8, 2**11, 2**15, 2**16, 2**23, 2**24, 2**31, 2**53, 2**63, 1e38)


def legalise(
    module: Module,
    run: Run,
    legality: Legality,
    rules: RuleSet,
    cleanup: RuleSet,
    *,
    bridges: Collection[str] = (),
    wanted: Callable[[Op], bool] = bool,
    preferred: RuleSet | None = None,
    repeatable: RuleSet | None = None,
    borrow: bool = False,
    tidy: bool = True,
) -> Module:
    """Apply `rules`, and the user's own, to the ops that are refused and `wanted`.

    A rule may leave illegal ops of the types in `bridges`: `cleanup` cancels those that meet. A `preferred`
    rule is taken whatever it costs. With `borrow`, a rule may make an op of a later opset, to be lowered in turn.
    What a `repeatable` rule makes of one op is stamped out for the others of its form.
    """
    if not any(map(wanted, legality.refused(module, run))):
        return module
    offered = RuleSet(*run.own_rules, rules_from(run.handler.rules if run.handler else ()), rules)
    resorts = sorted({each.last_resort for each in offered})
    tiers = [preferred or RuleSet(), *(RuleSet(*(r for r in offered if r.last_resort == n)) for n in resorts)]
    search = _Search(run, legality, tiers, bridges, wanted, borrow, repeatable or RuleSet())
    return rewrite(module, run, cleanup, tidy=tidy, lowering=True, guard=legality.allows, fallback=search)


class Way(NamedTuple):
    """How an op became legal: by a rule, and by these ways for each refused op that the rule made."""

    rule: Rule
    inner: tuple[Way, ...]
    as_if_lacked: bool = False


class Solution(NamedTuple):
    rewrite: Rewrite
    way: Way


class DeadEnd(NamedTuple):
    """Why each rule that was tried gave no legal result."""

    declines: list[tuple[Rule, Declined]]


class Blocked(Declined):
    """A rule applied, but an op that it made has no legal form."""


class Ancestor(NamedTuple):
    signature: Hashable
    code: str
    lacked: bool  # whether the target has no form of that op at all
    alien: bool  # whether it computes in a type in which the target does not


@dataclass
class _Turn:
    """What holds only while one op of the graph is searched, since it depends on what stands above."""

    ancestors: list[Ancestor] = field(default_factory=list)
    ways: dict[Hashable, Way] = field(default_factory=dict)
    dead_ends: dict[Hashable, DeadEnd] = field(default_factory=dict)
    provisional: list[Hashable] = field(default_factory=list)  # dead ends that a cut circle had a part in
    cuts: int = 0
    searches: int = 0
    wasted: int = 0  # ops that were made for ways which then failed


@dataclass
class _Search:
    run: Run
    legality: Legality
    tiers: Sequence[RuleSet]
    bridges: Collection[str]
    wanted: Callable[[Op], bool]
    borrow: bool
    repeatable: RuleSet

    def __post_init__(self) -> None:
        self.costs = self.legality.handler or Costs()
        self.ways: dict[Hashable, Way] = {}
        self.asking_facts: set[Hashable] = set()  # forms whose answer depends on the operands' ranges
        self.failures: dict[Hashable, list[DeadEnd]] = {}
        self.failed_forms: Counter[Hashable] = Counter()
        self.stamps: dict[Hashable, Stamp | None] = {}
        self.lacked: dict[OpKind, bool] = {}
        self.turn = _Turn()

    @cached_property
    def native(self) -> set[DType]:
        handler = self.legality.handler
        if (key := ("native", id(handler))) not in self.run.memo:
            self.run.memo[key] = arithmetic_dtypes(handler) if handler else set()
        return set(self.run.memo[key])

    def takes_up(self, node: Node) -> bool:
        return self.wanted(node.op) and self.legality.refuses(node, self.run)

    def mend(self, op: Op, b: Builder) -> Rewrite | None:
        if not (refusals := self._to_mend(op, b)):
            return None
        self.b = b
        repeats = "Reshape" in self.bridges and self.repeatable[op.kind.code]
        key = (stamp_key(op, b), *refusals) if repeats else None
        if stamp := self.stamps.get(key):
            core, made = stamped(stamp, op, b)
            for each in made.ops:
                b.space.add(each)
            if not self.legality.refusals(core, b.space):
                return made
            b.space.made.clear()
        found = self._answered(op, refusals)
        if key and isinstance(found, Solution) and found.way.rule in self.repeatable.rules:
            self.stamps[key] = stamp_of(op, found.rewrite, b)
        if isinstance(found, Solution):
            return found.rewrite
        if found.declines and op.results:
            known = self.run.journal.declines.setdefault(op.results[0], [])
            named = {each.rule for each in known}
            known += [
                Decline(each.name, why.reason, why.hint)
                for each, why in found.declines
                if each.name not in named
            ]
        return None

    def _answered(self, op: Op, refusals: list[Refusal]) -> Solution | DeadEnd:
        """Search, unless that has failed for many ops in this situation."""
        b, form = self.b, (form_of(op, self._is_constant), *refusals) if self.failed_forms else None
        # Working out a situation reads the weights before it, so that waits until a form keeps failing.
        situation = self._situation(op, refusals) if self.failed_forms[form] >= _FAILURES_BELIEVED else None
        if len(alike := self.failures.get(situation, [])) >= _FAILURES_BELIEVED:
            return alike[0]
        self.turn, b.borrows = _Turn(), self.borrow
        try:
            found = self._solved(op, refusals, self.ways)
        finally:
            b.borrows, b.objections = False, None
        if isinstance(found, DeadEnd):
            self.failed_forms[form or (form_of(op, self._is_constant), *refusals)] += 1
        if isinstance(found, DeadEnd) and situation:
            same = [
                (each, Declined(f"as at {op.label!r}: {why.reason}", why.hint))
                for each, why in found.declines
            ]
            self.failures.setdefault(situation, []).append(DeadEnd(same))
        return found

    def _to_mend(self, op: Op, b: Builder) -> list[Refusal]:
        legality, handler = self.legality, self.legality.handler
        assert b.space.node is not None
        everything = legality.of_node(b.space.node, self.run)
        refusals = [each for each in everything if each.cause in legality.causes]
        if not refusals or legality.enters(op, b.space) or legality.leaves(op, b.space):
            return []
        # Nothing helps while a shape is open, unless that is only because the op is unknown or not unrolled yet.
        told = op.kind.standard and not op.has(Trait.CONTROL_FLOW)
        if told and any(each.cause is Cause.DYNAMIC for each in everything):
            return []
        if handler and handler.static_shapes and any(value.content is not None for value in op.results):
            return []  # it computes with a dynamic shape, so it belongs with the ops that have one
        if any(each.cause is Cause.OP for each in refusals):  # what replaces it gets a layout of its own
            return [each for each in refusals if each.cause is not Cause.LAYOUT]
        return refusals

    # Remembering

    def _solved(self, op: Op, refusals: list[Refusal], ways: dict[Hashable, Way]) -> Solution | DeadEnd:
        """The answer from memory if that still works, else from a search. A way found goes into `ways`."""
        turn, space = self.turn, self.b.space
        form = self._form(op, refusals)
        key = self._key(op, form)
        if (way := self.ways.get(key) or turn.ways.get(key)) and (made := self._followed(way, op, refusals)):
            return Solution(made, way)
        if key in turn.dead_ends:
            turn.cuts += key in turn.provisional
            return turn.dead_ends[key]
        facts, cuts, provisional = space.facts_asked, turn.cuts, len(turn.provisional)
        found = self._searched(op, refusals)
        if space.facts_asked > facts:
            self.asking_facts.add(form)
            key = self._key(op, form)
        if isinstance(found, Solution):
            ways[key] = found.way
            while len(turn.provisional) > provisional:  # they took it that this op has no way
                turn.dead_ends.pop(turn.provisional.pop(), None)
        else:
            turn.dead_ends[key] = found
            turn.provisional += [key] * (turn.cuts > cuts)
        return found

    def _form(self, op: Op, refusals: list[Refusal]) -> Hashable:
        """How an elementwise op is made from others depends neither on its shape nor on just any constant."""
        if not op.has(Trait.ELEMENTWISE) or any(
            each.cause not in (Cause.OP, Cause.DTYPE) for each in refusals
        ):
            return form_of(op, self._is_constant)
        operands = [v and (element_dtype(v.type), v.tensor is None, _telling(v.scalar)) for v in op.inputs]
        ranks = [len(value.known_shape or ()) for value in op.operands]
        return op.kind, op.attrs.key, *operands, *ranks

    def _situation(self, op: Op, refusals: list[Refusal]) -> Hashable:
        """All that a rule is likely to ask of an op and its operands."""
        space = self.b.space
        around = [
            (space.range(v)[:5], getattr(space.producer(v), "code", None))
            for v in op.operands
            if not v.tensor
        ]
        return form_of(op, self._is_constant), *refusals, *around

    def _is_constant(self, value: Value) -> bool:
        handler = self.legality.handler
        return handler is not None and handler.is_constant(value, self.b.space)

    def _key(self, op: Op, form: Hashable) -> Hashable:
        """Memory only saves work: every rule checks its own facts again. So a rough key will do."""
        if form not in self.asking_facts:
            return form
        ranges = [self.b.space.range(value) for value in op.operands if value.tensor is None]
        rough = [
            (
                bisect(_TELLING_BOUNDS, -each.low),
                bisect(_TELLING_BOUNDS, each.high),
                each.may_be_infinite,
                *each[2:5],
            )
            for each in ranges
        ]
        return form, tuple(rough)

    def _followed(self, way: Way, op: Op, refusals: list[Refusal]) -> Rewrite | None:
        inner, refusals = iter(way.inner), [Refusal(Cause.OP)] if way.as_if_lacked else refusals

        def next_step(new: Op, objections: list[Refusal]) -> Rewrite:
            step = next(inner, None)
            if step is None or (made := self._followed(step, new, objections)) is None:
                raise Declined("this op needs another way")
            return made

        try:
            made = (
                self._attempt(way.rule, op, refusals)
                if way.rule in self._rules(op, refusals, self.tiers)
                else None
            )
            return made and self._completed(made, next_step)
        except Declined:
            return None

    # Searching

    def _searched(self, op: Op, refusals: list[Refusal]) -> Solution | DeadEnd:
        turn = self.turn
        signature = (op.kind, op.attrs.key, *(value and value.type for value in (*op.inputs, *op.outputs)))
        lacked = any(each.cause is Cause.OP for each in refusals)
        here = Ancestor(signature, op.code, lacked, self._is_alien(op))
        if (
            self._closes_a_circle(here)
            or len(turn.ancestors) >= MAX_DEPTH
            or turn.searches >= MAX_SEARCHES_PER_OP
            or turn.wasted >= MAX_WASTED_OPS
        ):
            turn.cuts += 1
            return DeadEnd([])
        turn.searches += 1
        turn.ancestors.append(here)
        declines: list[tuple[Rule, Declined]] = []
        try:
            for tier in self.tiers:
                rules = [each for each in self._rules(op, refusals, [tier]) if self._is_promising(each)]
                if best := self._cheapest(op, refusals, rules, declines):
                    return best
            if not lacked and (best := self._as_if_lacked(op, refusals)):
                return best
        finally:
            turn.ancestors.pop()
        return DeadEnd(declines)

    def _as_if_lacked(self, op: Op, refusals: list[Refusal]) -> Solution | None:
        """Where no rule mends the objections, the op may still be made from others."""
        if (
            self.legality.handler is None
            or op.has(Trait.RESHAPES)
            or op.has(Trait.CONVERTS)
            or op.attrs.graphs
        ):
            return None
        lack, tried = [Refusal(Cause.OP)], self._rules(op, refusals, self.tiers)
        self.turn.ancestors[-1] = self.turn.ancestors[-1]._replace(lacked=True)
        for tier in self.tiers:
            rules = [each for each in self._rules(op, lack, [tier]) if each.codes and each not in tried]
            if best := self._cheapest(op, lack, list(filter(self._is_promising, rules)), []):
                return best._replace(way=best.way._replace(as_if_lacked=True))
        return None

    def _closes_a_circle(self, here: Ancestor) -> bool:
        repeated = any(each.signature == here.signature for each in self.turn.ancestors)
        return repeated or self._comes_back(here.code, here.lacked)

    def _comes_back(self, code: str, lacked: bool) -> bool:
        """An op may come back by way of others once, but one that the target lacks not by way of another such."""
        missing = [each.code for each in self.turn.ancestors if each.lacked]
        visits = [each for each, _ in groupby([*(each.code for each in self.turn.ancestors), code])].count(
            code
        )
        return visits > 2 or (lacked and code in missing and missing[-1] != code)

    def _is_alien(self, op: Op) -> bool:
        dtypes = {element_dtype(value.type) for value in (*op.operands[:1], *op.results[:1])} - {None, BOOL}
        return bool(dtypes) and bool(self.native) and dtypes.isdisjoint(self.native)

    def _is_promising(self, each: Rule) -> bool:
        """Taking an op apart leaves its type as it is. So in a type that the target lacks, the search stays short."""
        trailing = {one.code for one in takewhile(lambda one: one.alien, reversed(self.turn.ancestors))}
        return not each.codes or len(trailing) <= (1 if each.last_resort else _MAX_ALIEN_DEPTH)

    def _rules(self, op: Op, refusals: list[Refusal], tiers: Sequence[RuleSet]) -> list[Rule]:
        causes = {each.cause for each in refusals}
        # A bridge is mended later, outside this search, so its own history has to stop a circle.
        history = op.origin.rules if op.origin and op.has(Trait.CONVERTS) else ()
        return [
            each
            for tier in tiers
            for each in tier.matching(op)
            if not causes.isdisjoint(each.mends)
            and each.name not in self.run.disabled
            and history.count(each.name) < 2
        ]

    def _cheapest(
        self, op: Op, refusals: list[Refusal], rules: list[Rule], declines: list[tuple[Rule, Declined]]
    ) -> Solution | None:
        started: list[tuple[Rule, Rewrite]] = []
        for each in rules:
            try:
                if (made := self._attempt(each, op, refusals)) is not None:
                    started.append((each, made))
            except Declined as declined:
                self._declined(each, declined, declines)
        estimates = {each: self._estimate(made) if len(started) > 1 else 0.0 for each, made in started}
        best, least = None, float("inf")
        for each, made in sorted(started, key=lambda pair: estimates[pair[0]]):
            if estimates[each] >= least:  # lowering an op further hardly ever makes it cheaper
                break
            try:
                found = self._legalised(each, made)
            except Declined as declined:
                self._declined(each, declined, declines)
                self.turn.wasted += len(made.history)
                continue
            if (cost := self._cost(found.rewrite) if len(started) > 1 else 0.0) < least:
                best, least = found, cost
        return best

    def _cost(self, made: Rewrite) -> float:
        return sum(map(self.costs.cost, made.ops))

    def _estimate(self, made: Rewrite) -> float:
        """What a rewrite will cost once it is legal. An op that the target lacks becomes at least one dearer op."""
        lacked = [op for op in made.ops if self._lacks(op)]
        return self._cost(made) + _LACKED_SURCHARGE * sum(map(self.costs.cost, lacked))

    def _lacks(self, op: Op) -> bool:
        if op.kind not in self.lacked:
            self.lacked[op.kind] = any(e.cause is Cause.OP for e in self.legality.refusals(op, self.b.space))
        return self.lacked[op.kind] and op.kind.code not in self.bridges

    def _attempt(self, each: Rule, op: Op, refusals: list[Refusal]) -> Rewrite | None:
        self.b.objections = (op, refusals)
        return attempt(each, op, self.b, lowering=True)

    def _declined(self, each: Rule, declined: Declined, declines: list[tuple[Rule, Declined]]) -> None:
        if isinstance(declined, Misspelt) and not each.is_built_in:
            raise InputError(f"rule {each.name}: {declined.reason}")
        self.run.needs_opset |= isinstance(declined, NeedsOpset)
        declines.append((each, declined))

    def _legalised(self, each: Rule, made: Rewrite) -> Solution:
        ways: list[Way] = []
        if circling := next(
            (op for op in made.ops if self._lacks(op) and self._comes_back(op.code, True)), None
        ):
            self.turn.cuts += 1  # found before any work is spent on its other ops
            raise _blocked(circling, [Refusal(Cause.OP)], DeadEnd([]))

        def next_step(new: Op, objections: list[Refusal]) -> Rewrite:
            found = self._solved(new, objections, self.turn.ways)
            if isinstance(found, DeadEnd):
                raise _blocked(new, objections, found)
            ways.append(found.way)
            return found.rewrite

        return Solution(self._completed(made, next_step), Way(each, tuple(ways)))

    def _completed(self, made: Rewrite, next_step: Callable[[Op, list[Refusal]], Rewrite]) -> Rewrite:
        """The rewrite, with each of its refused ops replaced by what `next_step` makes of it."""
        space = self.b.space
        ops: list[Op] = []
        aliases: dict[Value, Value] = {}
        for new in made.ops:
            if aliases and (changed := new.substituted(aliases)) is not new:
                space.add(new := changed)
            waits = new.kind.code in self.bridges and not is_stale(new, space.dialect)
            refusals = [] if waits else self.legality.refusals(new, space)
            if not refusals:
                ops.append(new)
                continue
            inner = next_step(new, refusals)
            made.absorb(inner)
            spliced = splice(inner, new)
            for each in spliced.ops:
                space.add(each)
            made.history += spliced.ops if spliced.aliases else ()  # a better typed result is a new value
            ops += spliced.ops
            aliases |= spliced.aliases
            if len(ops) > MAX_OPS_PER_OP:
                raise Declined(f"it would take more than {MAX_OPS_PER_OP:,} ops")
        made.results = [value and aliases.get(value, value) for value in made.results]
        made.ops = live(ops, filter(None, made.results)) if made.inner_rules else ops
        return made


def _telling(number: Any) -> Hashable:
    """Rules single out the small whole numbers and halves. Of any other, only its size matters."""
    if not isinstance(number, int | float):
        return None
    special = not math.isfinite(number) or (abs(number) <= 16 and 2 * number % 1 == 0)
    return repr(number) if special else (number > 0, number % 1 == 0, bisect(_TELLING_BOUNDS, abs(number)))


def _blocked(op: Op, refusals: list[Refusal], dead_end: DeadEnd) -> Blocked:
    """The reason that the user can act on, however deep it lies, or else the target's own."""
    why = next(
        (declined for _, declined in dead_end.declines if declined.hint), Declined(refusals[0].message)
    )
    return why if isinstance(why, Blocked) else Blocked(f"its {op.code} is not legal: {why.reason}", why.hint)
