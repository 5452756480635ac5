"""Rewrites the ops that a target refuses, keeping a result only if it becomes legal in turn.

The rules form a graph with circles, such as Max from Min and Min from Max. The search is depth first, cuts
a circle where an op turns up under itself, and remembers what it has found for each form of op.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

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

from ..analysis.decisions import leading_to
from .attempts import Rewrite, attempt, splice
from .builder import Builder
from .cache import rough_form, rough_ranges, surroundings
from .context import Run
from .derivations import Ancestor, DeadEnd, Solution, Turn, Way, blocked
from .driver import rewrite
from .graph_editor import Site
from .importing import rules_from
from .journal import Decline
from .legality import Legality, is_stale
from .rewriter import MAX_OPS_PER_OP, arithmetic_dtypes
from .rules import Rule, RuleSet
from .stamps import Stamp, stamp_key, stamp_of, stamped

# Limits on the search for one op. The longest way among the built-in rules is about half as deep.
MAX_DEPTH = 24
MAX_SEARCHES_PER_OP = 2_000
MAX_WASTED_OPS = 20_000
_MAX_ALIEN_DEPTH = 3
_FAILURES_BELIEVED = 16  # of ops in one situation, after which the next is not searched
_LACKED_SURCHARGE = 0.5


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
    fold_and_cse: bool = True,
) -> Module:
    """Apply `rules`, and the user's own, to the ops that are refused and `wanted`.

    A rule may leave illegal ops of the types in `bridges`: `cleanup` cancels those that meet. A `preferred`
    rule is taken whatever it costs. With `borrow`, a rule may make an op of a later opset, to be lowered in turn.
    What a `repeatable` rule makes of one op is stamped out for the others of its form, between bridges.
    """
    if not any(map(wanted, legality.refused(module, run))):
        return module
    offered = RuleSet(*run.own_rules, rules_from(run.handler.rules if run.handler else ()), rules)
    resorts = sorted({each.last_resort for each in offered})
    tiers = [preferred or RuleSet(), *(RuleSet(*(r for r in offered if r.last_resort == n)) for n in resorts)]
    search = _Search(run, legality, tiers, bridges, wanted, borrow, repeatable or RuleSet())
    return rewrite(
        module, run, cleanup, fold_and_cse=fold_and_cse, lowering=True, guard=legality.allows, fallback=search
    )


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
        self.turn = Turn()

    @cached_property
    def native(self) -> set[DType]:
        handler = self.legality.handler
        if (key := ("native", id(handler))) not in self.run.memo:
            self.run.memo[key] = arithmetic_dtypes(handler) if handler else set()
        return set(self.run.memo[key])

    def takes_up(self, node: Site) -> bool:
        return self.wanted(node.op) and self.legality.refuses(node, self.run)

    def mend(self, op: Op, b: Builder) -> Rewrite | None:
        if not (refusals := self._to_mend(op, b)):
            return None
        self.b = b
        repeats = self.repeatable[op.kind.code]
        key = (stamp_key(op, b), *refusals) if repeats else None
        if stamp := self.stamps.get(key):
            core, made = stamped(stamp, op, b)
            for each in made.ops:
                b.transaction.add(each)
            if not self.legality.refusals(core, b.transaction):
                return made
            b.transaction.made.clear()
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
        b, form = (
            self.b,
            (form_of(op, self._is_constant), *refusals, *map(self.b.transaction.is_decisive, op.results)),
        )
        # Working out a situation reads the weights before it, so that waits until a form keeps failing.
        situation = (
            (form, surroundings(op, b.transaction)) if self.failed_forms[form] >= _FAILURES_BELIEVED else None
        )
        if len(alike := self.failures.get(situation, [])) >= _FAILURES_BELIEVED:
            return alike[0]
        self.turn, b.borrows = Turn(), self.borrow
        try:
            found = self._solved(op, refusals, self.ways)
        finally:
            b.borrows, b.objections = False, None
        if isinstance(found, DeadEnd):
            self.failed_forms[form] += 1
        if isinstance(found, DeadEnd) and situation:
            same = [
                (each, Declined(f"as at {op.label!r}: {why.reason}", why.hint))
                for each, why in found.declines
            ]
            self.failures.setdefault(situation, []).append(DeadEnd(same))
        return found

    def _to_mend(self, op: Op, b: Builder) -> list[Refusal]:
        legality, handler = self.legality, self.legality.handler
        assert b.transaction.node is not None
        everything = legality.of_node(b.transaction.node, self.run)
        refusals = [each for each in everything if each.cause in legality.causes]
        if not refusals or legality.enters(op, b.transaction) or legality.leaves(op, b.transaction):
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
        turn, transaction = self.turn, self.b.transaction
        form = rough_form(op, refusals, self._is_constant), any(map(transaction.is_decisive, op.results))
        key = self._key(op, form)
        if (way := self.ways.get(key) or turn.ways.get(key)) and (made := self._followed(way, op, refusals)):
            return Solution(made, way)
        if key in turn.dead_ends:
            turn.cuts += key in turn.provisional
            return turn.dead_ends[key]
        facts, cuts, provisional = transaction.facts_asked, turn.cuts, len(turn.provisional)
        found = self._searched(op, refusals)
        if transaction.facts_asked > facts:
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

    def _is_constant(self, value: Value) -> bool:
        handler = self.legality.handler
        return handler is not None and handler.is_constant(value, self.b.transaction)

    def _key(self, op: Op, form: Hashable) -> Hashable:
        return (form, rough_ranges(op, self.b.transaction)) if form in self.asking_facts else form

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
            turn.closes_a_circle(here)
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
                    return self._without_detour(op, refusals, best)
            if not lacked and (best := self._as_if_lacked(op, refusals)):
                return best
        finally:
            turn.ancestors.pop()
        return DeadEnd(declines)

    def _without_detour(self, op: Op, refusals: list[Refusal], found: Solution) -> Solution:
        """A way that ends in a last resort all the same has to beat that last resort on the op itself."""
        if found.way.rule.last_resort or not found.rewrite.inner_rules:
            return found
        used = set(found.rewrite.inner_rules)
        resorts = [each for each in self._rules(op, refusals, self.tiers) if each.last_resort and each.codes]
        if used.isdisjoint(each.name for each in resorts):
            return found
        direct = self._cheapest(op, refusals, resorts, [])
        return direct if direct and self._cost(direct.rewrite) < self._cost(found.rewrite) else found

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
        """What a rewrite will cost once it is legal. An op that the target lacks becomes at least one costlier op."""
        lacked = [op for op in made.ops if self._lacks(op)]
        return self._cost(made) + _LACKED_SURCHARGE * sum(map(self.costs.cost, lacked))

    def _lacks(self, op: Op) -> bool:
        if op.kind not in self.lacked:
            self.lacked[op.kind] = any(
                e.cause is Cause.OP for e in self.legality.refusals(op, self.b.transaction)
            )
        return self.lacked[op.kind] and op.kind.code not in self.bridges

    def _attempt(self, each: Rule, op: Op, refusals: list[Refusal]) -> Rewrite | None:
        b = self.b
        b.objections = (op, refusals)
        if made := attempt(each, op, b, lowering=True):
            # What the rule proved rests on the ops that it made being exact, so their lowerings have to be.
            ends = filter(None, made.results) if b.decides else ()
            b.transaction.decisive |= leading_to(made.ops, ends, decisions=not made.rounded)
        return made

    def _declined(self, each: Rule, declined: Declined, declines: list[tuple[Rule, Declined]]) -> None:
        if isinstance(declined, Misspelt) and not each.is_built_in:
            raise InputError(f"rule {each.name}: {declined.reason}")
        self.run.needs_opset |= isinstance(declined, NeedsOpset)
        declines.append((each, declined))

    def _legalised(self, each: Rule, made: Rewrite) -> Solution:
        ways: list[Way] = []
        if circling := next(
            (op for op in made.ops if self._lacks(op) and self.turn.comes_back(op.code, True)), None
        ):
            self.turn.cuts += 1  # found before any work is spent on its other ops
            raise blocked(circling, [Refusal(Cause.OP)], DeadEnd([]))

        def next_step(new: Op, objections: list[Refusal]) -> Rewrite:
            found = self._solved(new, objections, self.turn.ways)
            if isinstance(found, DeadEnd):
                raise blocked(new, objections, found)
            ways.append(found.way)
            return found.rewrite

        return Solution(self._completed(made, next_step), Way(each, tuple(ways)))

    def _completed(self, made: Rewrite, next_step: Callable[[Op, list[Refusal]], Rewrite]) -> Rewrite:
        """The rewrite, with each of its refused ops replaced by what `next_step` makes of it."""
        transaction = self.b.transaction
        ops: list[Op] = []
        aliases: dict[Value, Value] = {}
        for new in made.ops:
            if aliases and (changed := new.substituted(aliases)) is not new:
                transaction.add(new := changed)
            waits = new.kind.code in self.bridges and not is_stale(new, transaction.dialect)
            refusals = [] if waits else self.legality.refusals(new, transaction)
            if not refusals:
                ops.append(new)
                continue
            inner = next_step(new, refusals)
            made.absorb(inner)
            spliced = splice(inner, new)
            for each in spliced.ops:
                transaction.add(each)
            made.history += spliced.ops if spliced.aliases else ()  # a better typed result is a new value
            ops += spliced.ops
            aliases |= spliced.aliases
            if len(ops) > MAX_OPS_PER_OP:
                raise Declined(f"it would take more than {MAX_OPS_PER_OP:,} ops")
        made.results = [value and aliases.get(value, value) for value in made.results]
        made.ops = live(ops, filter(None, made.results)) if made.inner_rules else ops
        return made
