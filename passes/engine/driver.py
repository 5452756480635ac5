"""The rule driver. It alone replaces, merges and deletes ops."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from onnxlower.ir import (
    OLDEST_REWRITTEN_OPSET,
    Declined,
    InputError,
    Module,
    Op,
    Value,
    infer,
    is_static,
    refined,
)

from .attempts import Rewrite, attempt, identity_of, splice
from .builder import Builder
from .context import Run
from .graph_editor import Site
from .journal import Decline
from .rule_sets import RuleSet
from .rules import Rule
from .transaction import Transaction

# How often what one op became may be rewritten again. It stops rules that undo each other.
MAX_GENERATIONS = 64
# It stops a rule that makes several ops which it matches again.
MAX_REWRITES_PER_OP = 2_000_000
# What the driver does by itself. These can be disabled like rules.
MERGE, FOLD = BUILT_IN_STEPS = "common_subexpression", "fold_constants"

Guard = Callable[[Op, Rewrite, Transaction], bool]
OnDecline = Callable[[str, Op, Declined], None]


class Fallback(Protocol):
    def takes_up(self, node: Site) -> bool: ...

    def legalise(self, op: Op, b: Builder) -> Rewrite | None: ...


def rewrite(
    module: Module,
    run: Run,
    rules: RuleSet,
    *,
    fold_and_cse: bool = True,
    lowering: bool = False,
    guard: Guard | None = None,
    fallback: Fallback | None = None,
    on_decline: OnDecline | None = None,
    once: bool = False,
) -> Module:
    """Apply rules, earliest op first, until none fires.

    `fold_and_cse` also folds constants and merges equal ops and constants. `guard` can veto the ops that a rule
    wants to put in an op's place, and `fallback` gets the ops that no rule took. With `once`, what a rule
    has made is left alone.
    """
    if module.opset < OLDEST_REWRITTEN_OPSET and "" in module.dialect.opsets:
        rules, fold_and_cse, fallback = RuleSet(), False, None
    run.focus(module)
    generations = 1 if once else MAX_GENERATIONS
    _Driver(run, rules, fold_and_cse, lowering, guard, fallback, on_decline, generations).work()
    module = module.with_graph(run.editor.frozen(run.editor.main))
    return module if run.dialect is module.dialect else replace(module, dialect=run.dialect)


@dataclass
class _Driver:
    run: Run
    rules: RuleSet
    fold_and_cse: bool
    lowering: bool
    guard: Guard | None
    fallback: Fallback | None
    on_decline: OnDecline | None
    generations: int

    def __post_init__(self) -> None:
        self.editor = self.run.editor
        self.builder = Builder(self.run.dialect, self.run)
        self.screened: dict[Hashable, list[Rule]] = {}
        self.rewrites: Counter[int] = Counter()  # by the op of the main graph that they began at

    def work(self) -> None:
        editor, rules, fallback = self.editor, self.rules, self.fallback
        editor.prune()
        if self.fold_and_cse:
            self._fold_shapes()
        for node in editor.nodes():
            node.generation = 0
            untried = rules not in node.tried and rules.matching(node.op)
            if (
                untried
                or (self.fold_and_cse and FOLD not in node.tried)
                or (fallback and fallback.takes_up(node))
            ):
                editor.enqueue(node)
        # Pruning a nested graph outdates the op that holds it, so that gets another turn.
        while (waiting := editor.next() or editor.next_after_pruning()) is not None:
            self._visit(waiting)

    def _visit(self, node: Site) -> None:
        active = not self.run.stopped and node.generation < self.generations
        unfolded = active and self.fold_and_cse and FOLD not in node.tried
        if unfolded:
            self._merge_constants(node.op)
        if node.outdated or (not node.op.kind.standard and self._lacks_types(node.op)):
            self._bring_up_to_date(node)
        if unfolded and (self._merged(node) or self._folded(node)):
            return
        if unfolded:
            node.tried += (FOLD,)
        if active and (self.fallback or self.rules not in node.tried):
            self._rewrite(node)

    # Keeping ops in step with their operands

    def _lacks_types(self, op: Op) -> bool:
        """A user's operator may have been defined after the model was read."""
        return op.definition.infer is not None and any(v.type is None for v in op.results)

    def _bring_up_to_date(self, node: Site) -> None:
        op, editor = node.op, self.editor
        inputs = tuple([value and editor.current(value) for value in op.inputs])
        attrs = op.attrs
        if node.nested:
            graphs = dict(zip(attrs.graphs, map(editor.frozen, node.nested), strict=True))
            attrs = attrs.with_graphs(graphs.__getitem__)
        outputs = op.outputs
        if attrs is not op.attrs or not op.kind.standard or any(map(_tells_more, inputs, op.inputs)):
            inferred = infer(op.kind, inputs, attrs, len(outputs), self.run.dialect).results
            operands = [value for value in inputs if value]
            outputs = tuple(
                old and refined(old, new, operands) for old, new in zip(outputs, inferred, strict=True)
            )
        if inputs == op.inputs and outputs == op.outputs and attrs is op.attrs:
            node.outdated = False
            return
        editor.update(node, op.rewired(inputs, outputs, attrs))
        self.run.ranges.remember(node.op)

    # Folding and CSE

    def _fold_shapes(self) -> None:
        """Last first: once the end of a computation with shapes is a constant, the rest is dead."""
        known = [
            node
            for node in self.editor.nodes()
            if FOLD not in node.tried
            and node.op.outputs
            and (first := node.op.outputs[0])
            and first.content
            and is_static(first.content)
        ]
        for node in reversed(known):
            if node.alive and not self.run.stopped:
                self._folded(node)

    def _merge_constants(self, op: Op) -> None:
        for value in op.inputs:
            if value is not None and value.tensor is not None:
                if (
                    first := self.run.constants.canonical(value)
                ) is not value and value in self.editor.readers:
                    self.editor.replace(value, first)

    def _merged(self, node: Site) -> bool:
        key, equal_ops = identity_of(node.op), self.editor.equal_ops
        if key is None or MERGE in self.run.disabled:
            return False
        equal = equal_ops.setdefault(key, node)
        if equal is node:
            return False
        if equal.alive and not equal.outdated and identity_of(equal.op) == key:
            if equal.precedes(node):
                return self._aliased(node, equal.op.outputs, MERGE)
            if node.precedes(equal):
                self.editor.invalidate(equal)
        equal_ops[key] = node
        return False

    def _folded(self, node: Site) -> bool:
        op, b = node.op, self.builder
        if not _may_fold(op) or FOLD in self.run.disabled:
            return False
        transaction = b.transaction = Transaction(self.run, node)
        b.start(op, "", self.lowering)
        if (constants := b.fold(op)) is None:
            # it may pay once an operand is no longer shared
            self.editor.watch(node, (), transaction.readers_asked)
            return False
        self.run.budget -= b.growth
        transaction.keep((), constants)
        return self._aliased(node, constants, FOLD)

    def _aliased(self, node: Site, results: Sequence[Value | None], name: str) -> bool:
        aliases = {old: new for old, new in zip(node.op.outputs, results, strict=True) if old and new}
        if not self._can_alias(aliases):
            return False
        self.run.record(name, node.op)
        self.editor.put(node, [], aliases)
        return True

    def _can_alias(self, aliases: dict[Value, Value]) -> bool:
        """An output that becomes another value may need a second name for it."""
        return all(self.builder.can_rename(old) or not self.editor.is_output(old) for old in aliases)

    # Rewriting

    def _rewrite(self, node: Site) -> None:
        op = node.op
        candidates = () if self.rules in node.tried else self._candidates(op)
        fallback = self.fallback if self.fallback and self.fallback.takes_up(node) else None
        if not candidates and not fallback:
            if self.rules not in node.tried:
                node.tried += (self.rules,)
            return
        transaction = self.builder.transaction = Transaction(self.run, node)
        vetoed = False
        for each in candidates:
            if (found := self._attempt(each, op)) is not None:
                if (self.guard is None or self.guard(op, found, transaction)) and self._commit(node, found):
                    return
                vetoed = True  # another stage's guard may think otherwise
        if not vetoed and self.rules not in node.tried:
            node.tried += (self.rules,)
        if fallback and (found := fallback.legalise(op, self.builder)) and self._commit(node, found):
            return
        self.editor.watch(node, transaction.producers_asked, transaction.readers_asked)

    def _candidates(self, op: Op) -> list[Rule]:
        """The rules for the op, less those whose patterns need an operand that it does not have."""
        if not (rules := self.rules.matching(op)):
            return []
        definers = self.editor.definers
        operands = [
            True if value and value.tensor else (node := value and definers.get(value)) and node.op.kind.code
            for value in op.inputs
        ]
        key = (rules, *operands)
        if (found := self.screened.get(key)) is None:
            found = self.screened[key] = [
                each
                for each in rules
                if not (each.feeders and each.feeders.isdisjoint(operands))
                if (True in operands or not each.needs_constant) and each.name not in self.run.disabled
            ]
        return found

    def _attempt(self, each: Rule, op: Op) -> Rewrite | None:
        try:
            return attempt(each, op, self.builder, self.lowering)
        except Declined as declined:
            if self.on_decline:
                self.on_decline(each.name, op, declined)
            if self.lowering and op.results:
                self.run.journal.declines[op.results[0]] = [
                    Decline(each.name, declined.reason, declined.hint)
                ]
            return None

    def _commit(self, node: Site, found: Rewrite) -> bool:
        run, spliced = self.run, splice(found, node.op)
        if not self._can_alias(spliced.aliases):
            return False
        self.rewrites[node.position[0]] += 1
        if self.rewrites[node.position[0]] > MAX_REWRITES_PER_OP:
            raise InputError(f"rule {found.rule} does not stop rewriting {node.op.label!r}")
        run.record(found.rule, node.op)
        self._account(found)
        read = [value for op in spliced.ops for value in op.inputs]
        self.builder.transaction.keep([*found.history, *spliced.ops], [*read, *found.results])
        self.editor.put(node, spliced.ops, spliced.aliases)
        return True

    def _account(self, found: Rewrite) -> None:
        run, journal = self.run, self.run.journal
        run.budget -= found.growth
        for name in found.inner_rules:
            journal.fired[name] += 1
        for name in found.rounded:
            journal.rounding[name] += 1
        journal.notes.update(dict.fromkeys(found.notes))
        for name, assumptions_used in found.assumptions_used.items():
            for assumption in assumptions_used:
                journal.assumptions.setdefault(assumption, Counter())[name] += 1
        for function in found.functions:
            if function.key not in run.dialect.functions:
                run.dialect = run.dialect.with_function(function)


def _may_fold(op: Op) -> bool:
    if op.outputs and (first := op.outputs[0]) and first.content is not None:
        return True
    head = op.inputs[0] if op.inputs else None
    return head is not None and head.tensor is not None and all(value.tensor for value in op.operands)


def _tells_more(new: Value | None, old: Value | None) -> bool:
    """Whether inference could get further with the new operand than with the old one."""
    if new is old or new is None or old is None:
        return False
    return (
        new.type != old.type or new.content != old.content or (new.tensor is not None and old.tensor is None)
    )
