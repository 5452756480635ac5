"""Rewrites the ops that a target refuses, keeping a result only if it becomes legal in turn."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass

from onnxlower.backend import BackendHandler, Cause, Refusal, edge_adapters
from onnxlower.ir import Declined, Graph, Module, NeedsOpset, Op, Value, live

from .builder import Builder
from .rules import Rewrite, Rule, RuleSet, attempt, splice
from .run import Decline, Run
from .sweep import Fallback, rewrite

MAX_DEPTH = 16
MAX_OPS_PER_OP = 200_000
MAX_FAILURES_PER_OP = 200


@dataclass(frozen=True)
class Legality:
    """A target's objections of some kinds. Staging them keeps layout out of the way until last."""

    handler: BackendHandler
    run: Run
    causes: frozenset[Cause] = frozenset(Cause)

    def refusals(self, op: Op) -> list[Refusal]:
        return [each for each in self.handler.refusals(op, self.run) if each.cause in self.causes]

    def is_legal(self, op: Op) -> bool:
        return not self.refusals(op) or self._enters(op)

    def _enters(self, op: Op) -> bool:
        source: Op | None = op
        while source is not None and source.code in self.handler.adapters:
            value, source = source.input, self.run.producer(source.input)
            if source is None:
                return value.tensor is None
        return False

    def allows(self, op: Op, replacements: list[Op]) -> bool:
        """Clean-up may not put an illegal op in the place of a legal one."""
        return self.takes_all(op, replacements) or bool(self.refusals(op))

    def takes_all(self, op: Op, replacements: list[Op]) -> bool:
        return all(map(self.is_legal, replacements))


def legalise(
    module: Module,
    legality: Legality,
    rules: RuleSet,
    cleanup: RuleSet,
    bridges: Collection[str] = (),
    wanted: Callable[[Op], bool] = bool,
) -> Module:
    """Apply `rules` to the ops that are refused and `wanted`.

    A rule may leave illegal ops of the types in `bridges`: `cleanup` cancels those that meet.
    """
    run = legality.run

    def fallback(graph: Graph) -> Fallback:
        exempt = {op.output for chain in edge_adapters(graph, legality.handler.adapters) for op in chain}
        search = _Search(legality, rules, bridges)

        def mend(op: Op) -> Rewrite | None:
            adapts = op.outputs[0] in exempt and op.code in legality.handler.adapters
            return None if adapts or not wanted(op) else search.top(op)

        return mend

    if all(legality.is_legal(op) for op in module.graph.walk() if wanted(op)):
        return module
    return rewrite(module, run, cleanup, lowering=True, guard=legality.allows, fallback=fallback)


class _Search:
    def __init__(self, legality: Legality, rules: RuleSet, bridges: Collection[str]) -> None:
        self.legality, self.rules, self.bridges = legality, rules, bridges
        self.run, self.handler = legality.run, legality.handler
        self.builder = Builder(self.run.dialect, self.run)
        self.failures = 0

    def top(self, op: Op) -> Rewrite | None:
        refusals = list(self.handler.refusals(op, self.run))
        causes = {each.cause for each in refusals}
        if Cause.DYNAMIC in causes or not (causes := causes & self.legality.causes):
            return None
        if self.handler.static_shapes and any(value.content is not None for value in op.results):
            return None  # it computes with a dynamic shape, so it belongs with the ops that have one
        if Cause.OP in causes:  # no other layout would help, and what replaces it gets its own
            causes.discard(Cause.LAYOUT)
        self.failures = 0
        declines: list[Decline] = []
        found = self._best(op, causes, (), declines)
        if found is None and declines and op.results:
            known = self.run.journal.declines.setdefault(op.results[0], [])
            known += [each for each in declines if each.rule not in {other.rule for other in known}]
        return found

    def _best(
        self, op: Op, causes: set[Cause], path: tuple[object, ...], declines: list[Decline]
    ) -> Rewrite | None:
        """The cheapest rewrite that is legal all the way down."""
        found: list[Rewrite] = []
        signature = (op.code, op.attrs.key, *(value and value.type for value in (*op.inputs, *op.outputs)))
        if signature in path or len(path) >= MAX_DEPTH:
            return None
        # A bridge is mended later, outside this search, so its history has to stop a circle.
        history = op.origin.rules if op.origin and op.code == "Cast" else ()
        candidates = [
            r for r in self.rules[op.code] if not causes.isdisjoint(r.mends) and history.count(r.name) < 2
        ]
        for each in sorted(candidates, key=lambda each: each.last_resort):
            if (found and each.last_resort) or self.failures > MAX_FAILURES_PER_OP:
                break
            try:
                if (made := self._legalised(each, op, (*path, signature))) is not None:
                    found.append(made)
            except Declined as declined:
                self.failures += bool(declined.__cause__)
                self.run.needs_opset |= isinstance(declined, NeedsOpset)
                declines.append(Decline(each.name, declined.reason, declined.hint))
        if len(found) < 2:
            return found[0] if found else None
        return min(found, key=lambda made: sum(map(self.handler.cost, made.ops)))

    def _legalised(self, each: Rule, op: Op, path: tuple[object, ...]) -> Rewrite | None:
        made = attempt(each, op, self.builder, lowering=True)
        if made is None:
            return None
        ops: list[Op] = []
        aliases: dict[Value, Value] = {}
        for new in made.ops:
            if aliases and (changed := new.substituted(aliases)) is not new:
                self.run.producers.update(dict.fromkeys(changed.results, changed))
                new = changed
            refusals = [] if new.code in self.bridges else self.legality.refusals(new)
            if not refusals:
                ops.append(new)
                continue
            declines: list[Decline] = []
            inner = self._best(new, {refusal.cause for refusal in refusals}, path, declines)
            if inner is None:
                why = next((d for d in declines if d.hint), None) or Decline("", refusals[0].message)
                reason = (
                    why.reason
                    if why.reason.startswith("its ")
                    else f"its {new.code} is not legal: {why.reason}"
                )
                raise Declined(reason, why.hint) from Declined(refusals[0].message)
            made.absorb(inner)
            spliced, replaced = splice(inner, new, self.run)
            ops += spliced
            aliases |= replaced
            if len(ops) > MAX_OPS_PER_OP:
                raise Declined(f"it would take more than {MAX_OPS_PER_OP:,} ops")
        made.results = [value and aliases.get(value, value) for value in made.results]
        made.ops = live(ops, filter(None, made.results)) if made.inner_rules else ops
        return made
