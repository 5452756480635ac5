"""Rewrites the ops that a target refuses, keeping a result only if it becomes legal in turn.

The rules form a graph with cycles, such as Max from Min and Min from Max. The search is depth first, cuts
a cycle where an op turns up under itself, and remembers what it has found for each form of op.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby, takewhile
from operator import attrgetter

from onnxlower.backend import Cause, Costs, Refusal, form_of
from onnxlower.ir import (
    BOOL,
    INT32,
    INT64,
    Declined,
    InputError,
    Misspelt,
    Module,
    NeedsOpset,
    Op,
    OpKind,
    Symbolic,
    Trait,
    Value,
    element_dtype,
    live,
)

from ..analysis.decisions import leading_to
from .attempts import Rewrite, attempt, merge_equal_ops, reading, splice
from .builder import Builder
from .cache import LoweringCache
from .context import Run
from .derivations import Ancestor, Derivation, Failure, SearchState, Solution, blocked
from .driver import rewrite
from .graph_editor import Site
from .importing import rules_from
from .journal import Decline
from .legality import Legality, is_stale
from .rewriter import MAX_OPS_PER_OP
from .rule_sets import RuleSet
from .rules import Rule

# Limits on the search for one op. The longest derivation among the built-in rules is about half as deep.
MAX_DEPTH = 24
# With these, giving up on one op takes about a second.
MAX_SEARCHES_PER_OP, MAX_WASTED_OPS = 2_000, 20_000
# Decomposing an op keeps its type. So after this many ops in a type that the target lacks, a Cast has to come.
_MAX_NON_NATIVE_DEPTH = 3
# An op that the target lacks becomes at least one costlier op. This is a low guess, so that no rival is skipped wrongly.
_UNSUPPORTED_SURCHARGE = 0.5
_ELEMENTS_PER_OP = 2_000  # of a table, which take as long to make as an op
_MANY_PIECES = 32  # fewer are not worth a second search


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
    borrow: bool = False,
    fold_and_cse: bool = True,
) -> Module:
    """Apply `rules`, and the user's own, to the ops that are refused and `wanted`.

    A rule may leave illegal ops of the types in `bridges`: `cleanup` cancels those that meet. A `preferred`
    rule is taken whatever it costs. With `borrow`, a rule may make an op of a later opset, to be lowered in turn.
    """
    if not any(map(wanted, legality.refused(module, run))):
        return module
    offered = RuleSet(*run.own_rules, rules_from(run.handler.rules if run.handler else ()), rules)
    search = Search(run, legality, preferred or RuleSet(), offered, bridges, wanted, borrow)
    return rewrite(
        module, run, cleanup, fold_and_cse=fold_and_cse, lowering=True, guard=legality.allows, fallback=search
    )


@dataclass
class Search:
    run: Run
    legality: Legality
    preferred: RuleSet
    offered: RuleSet
    bridges: Collection[str]
    wanted: Callable[[Op], bool]
    borrow: bool

    def __post_init__(self) -> None:
        self.costs = self.legality.handler or Costs()
        self.native = self.run.target.native if self.legality.handler else frozenset()
        self.cache, self.state = LoweringCache(), SearchState()
        self.unsupported: dict[OpKind, bool] = {}
        self.rules = self.preferred + self.offered
        self.own = self.rules.where(lambda each: not each.is_built_in)
        self.looking_back = self.rules.where(lambda each: bool(each.feeders))

    def takes_up(self, node: Site) -> bool:
        return self.wanted(node.op) and self.legality.refuses(node, self.run)

    def legalise(self, op: Op, b: Builder) -> Rewrite | None:
        if not (refusals := self._to_legalise(op, b)):
            return None
        self.b = b
        found = self.answered(op, refusals)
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

    def answered(self, op: Op, refusals: list[Refusal]) -> Solution | Failure:
        """Search, unless that has failed for many ops in this situation."""
        b, form = self.b, self._form(op, refusals)
        if not self.own.matching(op) and (failure := self.cache.certain_failure(op, form, b.transaction)):
            return failure
        self.state, b.borrows = SearchState(), self.borrow
        try:
            found = self._solved(op, refusals, form)
        finally:
            b.borrows, b.asked = False, None
        if isinstance(found, Failure):
            self.cache.add_failure(op, form, b.transaction, found)
        return found

    def _to_legalise(self, op: Op, b: Builder) -> list[Refusal]:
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
        if handler and handler.static_shapes and any(map(_holds_open_sizes, op.results)):
            return []  # it computes with a dynamic shape, so it belongs with the ops that have one
        if any(each.cause is Cause.OP for each in refusals):  # what replaces it gets a layout of its own
            return [each for each in refusals if each.cause is not Cause.LAYOUT]
        return refusals

    # Remembering

    def _form(self, op: Op, refusals: list[Refusal]) -> Hashable:
        """All that decides which rules match and what they cost."""
        transaction = self.b.transaction
        feeders: Iterable[str | None] = ()
        if self.looking_back[op.kind.code]:
            feeders = [getattr(transaction.producer(value), "code", None) for value in op.operands]
        return form_of(op, self._is_constant), *refusals, *map(transaction.is_decisive, op.results), *feeders

    def _solved(self, op: Op, refusals: list[Refusal], form: Hashable) -> Solution | Failure:
        """The answer from memory if that still works, else from a search."""
        state, transaction = self.state, self.b.transaction
        key = self.cache.key(op, form, transaction)
        known = self.cache.derivation(key) or state.derivations.get(key)
        if known and (made := self._followed(known, op, refusals)):
            return Solution(made, known)
        if key in state.failures:
            state.cycles_cut += key in state.provisional_failures
            return state.failures[key]
        facts, cut_before, provisional = (
            transaction.facts_asked,
            state.cycles_cut,
            len(state.provisional_failures),
        )
        found = self._searched(op, refusals)
        if transaction.facts_asked > facts:
            self.cache.depends_on_facts(form)
            key = self.cache.key(op, form, transaction)
        if isinstance(found, Failure):
            state.failures[key] = found
            if state.cycles_cut > cut_before:
                # It failed only because an ancestor was still open, so it is forgotten if that one succeeds.
                state.provisional_failures.append(key)
            return found
        if state.ancestors:  # what stands above it may have cut off a cheaper derivation
            state.derivations[key] = found.derivation
        else:
            self.cache.add(key, found.derivation)
        while len(state.provisional_failures) > provisional:
            state.failures.pop(state.provisional_failures.pop(), None)
        return found

    def _has_a_new_rival(self, known: Derivation, op: Op, refusals: list[Refusal]) -> bool:
        """A user's rule may look at anything, such as a node's name. So whether it applies is never remembered."""
        applying = set()
        for each in self._rules(op, refusals, self.own):
            with suppress(Declined):
                if self._attempt(each, op, refusals):
                    applying.add(each)
        return not applying <= {known.rule}

    def _is_constant(self, value: Value) -> bool:
        handler = self.legality.handler
        return handler is not None and handler.is_constant(value, self.b.transaction)

    def _followed(self, derivation: Derivation, op: Op, refusals: list[Refusal]) -> Rewrite | None:
        if self.own.matching(op) and self._has_a_new_rival(derivation, op, refusals):
            return None
        inner, refusals = (
            iter(derivation.inner),
            [Refusal(Cause.OP)] if derivation.as_if_unsupported else refusals,
        )

        def next_step(new: Op, its_refusals: list[Refusal]) -> Rewrite:
            step = next(inner, None)
            if step is None or (made := self._followed(step, new, its_refusals)) is None:
                raise Declined("this op needs another derivation")
            return made

        try:
            offered = derivation.rule in self.rules.matching(op) and self._mending(
                op, refusals, [derivation.rule]
            )
            made = self._attempt(derivation.rule, op, refusals) if offered else None
            return made and self._completed(made, next_step)
        except Declined:
            return None

    # Searching

    def _searched(self, op: Op, refusals: list[Refusal]) -> Solution | Failure:
        state = self.state
        signature = (op.kind, op.attrs.key, *(value and value.type for value in (*op.inputs, *op.outputs)))
        unsupported = any(each.cause is Cause.OP for each in refusals)
        here = Ancestor(signature, op.code, unsupported, self._is_non_native(op))
        if (
            state.closes_a_cycle(here)
            or len(state.ancestors) >= MAX_DEPTH
            or state.searches >= MAX_SEARCHES_PER_OP
            or state.wasted >= MAX_WASTED_OPS
        ):
            state.cycles_cut += 1
            return Failure([])
        state.searches += 1
        state.ancestors.append(here)
        declines: list[tuple[Rule, Declined]] = []
        try:
            for tier in self._tiers(op, refusals):
                rules = list(filter(self._is_promising, tier))
                if best := self._cheapest(op, refusals, rules, declines):
                    best = self._without_detour(op, refusals, best)
                    return best if unsupported else self._without_sprawl(op, refusals, best)
            if not unsupported and (best := self._as_if_unsupported(op, refusals)):
                return best
        finally:
            state.ancestors.pop()
        return Failure(declines)

    def _without_detour(self, op: Op, refusals: list[Refusal], found: Solution) -> Solution:
        """A derivation that ends in a last resort all the same has to beat that last resort on the op itself."""
        if found.derivation.rule.last_resort or not found.rewrite.inner_rules:
            return found
        used = set(found.rewrite.inner_rules)
        resorts = [
            each for tier in self._tiers(op, refusals) for each in tier if each.last_resort and each.codes
        ]
        if used.isdisjoint(each.name for each in resorts):
            return found
        direct = self._cheapest(op, refusals, resorts, [])
        return direct if direct and self.cost(direct.rewrite) < self.cost(found.rewrite) else found

    def _without_sprawl(self, op: Op, refusals: list[Refusal], found: Solution) -> Solution:
        """An elementwise op that is kept only in many pieces has to beat being made from other ops."""
        if len(found.rewrite.ops) <= _MANY_PIECES or not op.has(Trait.ELEMENTWISE):
            return found
        other = self._as_if_unsupported(op, refusals)
        return other if other and self.cost(other.rewrite) < self.cost(found.rewrite) else found

    def _as_if_unsupported(self, op: Op, refusals: list[Refusal]) -> Solution | None:
        """Where no rule mends the refusals, the op may still be made from others."""
        if (
            self.legality.handler is None
            or op.has(Trait.RESHAPES)
            or op.has(Trait.CONVERTS)
            or op.attrs.graphs
        ):
            return None
        lack, tried = [Refusal(Cause.OP)], self._rules(op, refusals, self.rules)
        self.state.ancestors[-1] = self.state.ancestors[-1]._replace(unsupported=True)
        for tier in self._tiers(op, lack):
            rules = [each for each in tier if each.codes and each not in tried]
            if best := self._cheapest(op, lack, list(filter(self._is_promising, rules)), []):
                return best._replace(derivation=best.derivation._replace(as_if_unsupported=True))
        return None

    def _is_non_native(self, op: Op) -> bool:
        dtypes = {element_dtype(value.type) for value in (*op.operands[:1], *op.results[:1])} - {None, BOOL}
        return bool(dtypes) and bool(self.native) and dtypes.isdisjoint(self.native)

    def _is_promising(self, each: Rule) -> bool:
        """Taking an op apart leaves its type as it is. So in a type that the target lacks, the search stays short."""
        trailing = {one.code for one in takewhile(lambda one: one.non_native, reversed(self.state.ancestors))}
        return not each.codes or len(trailing) <= (1 if each.last_resort else _MAX_NON_NATIVE_DEPTH)

    def _tiers(self, op: Op, refusals: list[Refusal]) -> list[list[Rule]]:
        """The preferred rules, the ordinary ones, and then each degree of last resort."""
        degree = attrgetter("last_resort")
        offered = groupby(sorted(self._rules(op, refusals, self.offered), key=degree), degree)
        return [self._rules(op, refusals, self.preferred), *(list(tier) for _, tier in offered)]

    def _rules(self, op: Op, refusals: list[Refusal], among: RuleSet) -> list[Rule]:
        return self._mending(op, refusals, among.matching(op))

    def _mending(self, op: Op, refusals: list[Refusal], rules: Iterable[Rule]) -> list[Rule]:
        causes = {each.cause for each in refusals}
        # A bridge is legalised later, outside this search, so its own history has to stop a cycle.
        history = op.origin.rules if op.origin and op.has(Trait.CONVERTS) else ()
        return [
            each
            for each in rules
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
                self.state.wasted += _work(made)
                continue
            if (cost := self.cost(found.rewrite) if len(started) > 1 else 0.0) < least:
                best, least = found, cost
        return best

    def cost(self, made: Rewrite) -> float:
        return sum(map(self.costs.cost, made.ops))

    def _estimate(self, made: Rewrite) -> float:
        """What a rewrite will cost once it is legal. An op that the target lacks becomes at least one costlier op."""
        unsupported = [op for op in made.ops if self._lacks(op)]
        return self.cost(made) + _UNSUPPORTED_SURCHARGE * sum(map(self.costs.cost, unsupported))

    def _lacks(self, op: Op) -> bool:
        if op.kind not in self.unsupported:
            self.unsupported[op.kind] = any(
                e.cause is Cause.OP for e in self.legality.refusals(op, self.b.transaction)
            )
        return self.unsupported[op.kind] and op.kind.code not in self.bridges

    def _attempt(self, each: Rule, op: Op, refusals: list[Refusal]) -> Rewrite | None:
        b = self.b
        b.asked = (op, refusals)
        if made := attempt(each, op, b, lowering=True):
            if len(set(op.operands)) < len(op.operands):
                merge_equal_ops(made, b.transaction)
            # What the rule proved rests on the ops that it made being exact, so their lowerings have to be.
            ends = filter(None, made.results) if b.decides else ()
            b.transaction.decisive |= leading_to(made.ops, ends, decisions=not made.rounded)
        return made

    def _declined(self, each: Rule, declined: Declined, declines: list[tuple[Rule, Declined]]) -> None:
        if isinstance(declined, Misspelt) and not each.is_built_in:
            raise InputError(f"rule {each.name}: {declined.reason}")
        self.run.needs_opset |= isinstance(declined, NeedsOpset)
        # Its traceback would keep every frame of the search, with the tables made there, in a cycle.
        declines.append((each, declined.with_traceback(None)))

    def _legalised(self, each: Rule, made: Rewrite) -> Solution:
        derivations: list[Derivation] = []
        if cyclic := next(
            (op for op in made.ops if self._lacks(op) and self.state.comes_back(op.code, True)), None
        ):
            self.state.cycles_cut += 1  # found before any work is spent on its other ops
            raise blocked(cyclic, [Refusal(Cause.OP)], Failure([]))

        def next_step(new: Op, its_refusals: list[Refusal]) -> Rewrite:
            found = self._solved(new, its_refusals, self._form(new, its_refusals))
            if isinstance(found, Failure):
                raise blocked(new, its_refusals, found)
            derivations.append(found.derivation)
            return found.rewrite

        return Solution(self._completed(made, next_step), Derivation(each, tuple(derivations)))

    def _completed(self, made: Rewrite, next_step: Callable[[Op, list[Refusal]], Rewrite]) -> Rewrite:
        """The rewrite, with each of its refused ops replaced by what `next_step` makes of it."""
        transaction = self.b.transaction
        ops: list[Op] = []
        aliases: dict[Value, Value] = {}
        for new in reading(aliases, made.ops, transaction):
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


def _work(made: Rewrite) -> int:
    """What it took to make, in ops. Its tables of indices count too, but no weights, which were there."""
    constants = {value.tensor for op in made.history for value in op.operands if value.tensor is not None}
    tables = (each for each in constants if each.dtype in (INT32, INT64))
    return len(made.history) + sum(each.size for each in tables) // _ELEMENTS_PER_OP


def _holds_open_sizes(value: Value) -> bool:
    return any(isinstance(entry, Symbolic) for entry in value.content or ())
