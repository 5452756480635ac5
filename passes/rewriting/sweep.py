"""The rule driver. It alone replaces, merges, orders and deletes ops."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace

from onnxlower.ir import (
    OLDEST_REWRITTEN_OPSET,
    Declined,
    Graph,
    InputError,
    Module,
    Op,
    Symbolic,
    Type,
    Value,
    families,
    infer,
    is_static,
    live,
    refined,
)

from .builder import Builder
from .rules import Rewrite, RuleSet, attempt, splice
from .run import Decline, Run

MAX_SWEEPS = 12
# How often what one op became may be rewritten again. It stops rules that undo each other.
MAX_GENERATIONS = 64
MAX_REWRITES_PER_OP = 2_000_000

Guard = Callable[[Op, list[Op]], bool]
Fallback = Callable[[Op], Rewrite | None]
OnDecline = Callable[[str, Op, Declined], None]


def rewrite(
    module: Module,
    run: Run,
    rules: RuleSet,
    *,
    tidy: bool = True,
    lowering: bool = False,
    guard: Guard | None = None,
    fallback: Callable[[Graph], Fallback] | None = None,
    on_decline: OnDecline | None = None,
    sweeps: int = MAX_SWEEPS,
) -> Module:
    """Apply rules from inputs to outputs until none fires.

    `tidy` also folds constants and merges equal ops and constants. `guard` can veto the ops that
    a rule wants to put in an op's place, and `fallback` gets the ops that no rule took.
    """
    graph = module.graph
    if module.opset < OLDEST_REWRITTEN_OPSET and "" in module.dialect.opsets:
        rules, tidy = RuleSet(), False
    for _ in range(sweeps):
        before = run.applications
        sweep = _Sweep(run, rules, tidy, lowering, guard, fallback and fallback(graph))
        sweep.on_decline = on_decline
        graph = sweep.start(graph)
        if run.applications == before:
            break
    module = module.with_graph(graph)
    return module if run.dialect is module.dialect else replace(module, dialect=run.dialect)


class _Sweep:
    def __init__(
        self,
        run: Run,
        rules: RuleSet,
        tidy: bool,
        lowering: bool,
        guard: Guard | None,
        fallback: Fallback | None,
    ) -> None:
        self.run, self.rules, self.tidy, self.lowering = run, rules, tidy, lowering
        self.guard, self.fallback = guard, fallback
        self.on_decline: OnDecline | None = None
        self.builder = Builder(run.dialect, run)
        self.replaced: dict[Value, Value] = {}
        self.seen: dict[Hashable, Op] = {}
        self.noted: set[Type | None] = set()  # types that have no symbol to note
        self.unread: set[Op] = set()  # ops whose reads no longer count as uses

    def start(self, graph: Graph) -> Graph:
        read = [value for op in graph.walk() for value in op.inputs]
        read += [value for each in graph.graphs() for value in each.outputs]
        uses: dict[Value, int] = Counter(filter(None, read))
        self.run.uses = self.uses = uses
        self.run.dim_sources, self.run.swept = {}, graph
        if self.tidy and not self.run.stopped:
            for value in [value for value in uses if value.tensor is not None]:
                if (first := self.run.canonical(value)) is not value:
                    self._alias(value, first)
        return self.graph(graph)

    def graph(self, graph: Graph) -> Graph:
        for value in graph.inputs:
            self._note_dims(value)
        kept: list[Op] = []
        for op in graph.ops:
            self._visit(op, kept)
        outputs = tuple(map(self._current, graph.outputs))
        ops = tuple(live(kept, outputs))
        if ops == graph.ops and outputs == graph.outputs:
            return graph
        return replace(graph, ops=ops, outputs=outputs)

    def _nested(self, graph: Graph) -> Graph:
        """What a nested graph defines is invisible once the sweep has left it."""
        seen, sources = len(self.seen), len(self.run.dim_sources)
        result = self.graph(graph)
        for table, size in ((self.seen, seen), (self.run.dim_sources, sources)):
            while len(table) > size:
                table.popitem()
        return result

    def _note_dims(self, value: Value) -> None:
        if value.type in self.noted:
            return
        for axis, dim in enumerate(shape := value.known_shape or ()):
            if type(dim) is Symbolic:
                self.run.dim_sources.setdefault(dim, (value, axis))
        if is_static(shape):
            self.noted.add(value.type)

    def _current(self, value: Value) -> Value:
        while value in self.replaced:
            value = self.replaced[value]
        return value

    def _visit(self, root: Op, kept: list[Op]) -> None:
        pending = [(root, 0)]
        producers, replaced, rewrites = self.run.producers, self.replaced.keys(), 0
        while pending:
            op, generation = pending.pop()
            if op.attrs.graphs or not replaced.isdisjoint(op.inputs):
                op = self._updated(op)
            for value in op.outputs:
                if value is not None:
                    producers[value] = op
            key = None
            if not self.run.stopped and generation < MAX_GENERATIONS:
                if self.tidy and self._tidied(op, key := _identity(op)):
                    continue
                if (found := self._rewrite(op)) is not None:
                    rewrites += 1
                    if rewrites > MAX_REWRITES_PER_OP:
                        raise InputError(f"rule {found.rule} does not stop rewriting {root.label!r}")
                    pending += [(each, generation + 1) for each in reversed(self._commit(op, found))]
                    continue
            if key is not None:
                self.seen[key] = op
            kept.append(op)
            for value in op.outputs:
                if value is not None:
                    self._note_dims(value)

    def _updated(self, op: Op) -> Op:
        """The op on its operands' replacements, with any types that these have made known."""
        inputs = tuple([value and self._current(value) for value in op.inputs])
        attrs = op.attrs.with_graphs(self._nested) if op.attrs.graphs else op.attrs
        if inputs == op.inputs and attrs is op.attrs:
            return op
        outputs = op.outputs
        news = attrs is not op.attrs or any(
            old is not new
            and old
            and new
            and (old.type != new.type or old.content != new.content or bool(new.tensor) > bool(old.tensor))
            for old, new in zip(op.inputs, inputs, strict=True)
        )
        if news:
            inferred = infer(op.kind, inputs, attrs, len(outputs), self.run.dialect)
            operands = [value for value in inputs if value]
            outputs = tuple(
                old and refined(old, new, operands) for old, new in zip(outputs, inferred, strict=True)
            )
            for old, new in zip(op.outputs, outputs, strict=True):
                if old is not None and new is not None and new is not old:
                    self.replaced[old], self.uses[new] = new, self.uses.get(old, 0)
        return op.rewired(inputs, outputs, attrs)

    def _tidied(self, op: Op, key: Hashable | None) -> bool:
        """Replace the op by an equal one, or by constants."""
        if key is None:
            return False
        results: Iterable[Value | None]
        if twin := self.seen.get(key):
            results, name = twin.outputs, "common_subexpression"
        else:
            first, head = op.outputs[0], op.inputs[0] if op.inputs else None
            if (first is None or first.content is None) and (head is None or head.tensor is None):
                return False
            self.builder.start(op, "", self.lowering)
            if (constants := self.builder.fold(op)) is None:
                return False
            self.run.budget -= self.builder.growth
            results, name = constants, "fold_constants"
        self.run.record(name, op)
        for old, new in zip(op.outputs, results, strict=True):
            if old is not None and new is not None:
                self._alias(old, new)
        self._count(op, -1)
        return True

    def _rewrite(self, op: Op) -> Rewrite | None:
        producers = self.run.producers
        for each in self.rules[op.kind.code]:
            if each.earlier and not any(
                (made := producers.get(v)) and made.kind.code in each.earlier[-1] for v in op.operands
            ):
                continue
            try:
                found = attempt(each, op, self.builder, self.lowering)
            except Declined as declined:
                if self.on_decline:
                    self.on_decline(each.name, op, declined)
                if self.lowering and op.results:
                    self.run.journal.declines[op.results[0]] = [
                        Decline(each.name, declined.reason, declined.hint)
                    ]
                continue
            if found is not None and (self.guard is None or self.guard(op, found.ops)):
                return found
        return self.fallback(op) if self.fallback else None

    def _commit(self, op: Op, found: Rewrite) -> list[Op]:
        run, journal = self.run, self.run.journal
        run.record(found.rule, op)
        run.budget -= found.growth
        if found.inner_rules:
            journal.fired.update(found.inner_rules)
        if found.rounded:
            journal.rounding.update(found.rounded)
        journal.notes.update(dict.fromkeys(found.notes))
        for name, grounds in found.grounds.items():
            for ground in grounds:
                journal.assumptions.setdefault(ground, Counter())[name] += 1
        for function in found.functions:
            if function.key not in run.dialect.functions:
                run.dialect = run.dialect.with_function(function)
        ops, aliases = splice(found, op, run)
        for each in ops:
            for value in each.reads:
                self._use(value, 1)
        for old, new in aliases.items():
            self._alias(old, new)
        self._count(op, -1)
        return ops

    def _alias(self, old: Value, new: Value) -> None:
        self.replaced[old] = new
        self._use(self._current(new), self.uses.pop(old, 0))

    def _use(self, value: Value, change: int) -> None:
        self.uses[value] = self.uses.get(value, 0) + change
        if self.unread and (op := self.run.producers.get(value)) in self.unread and op:
            self.unread.remove(op)
            self._count(op, 1)

    def _count(self, op: Op, change: int) -> None:
        """Add or withdraw an op's reads, and in turn those of ops that this revives or strands."""
        uses, producers, pending = self.uses, self.run.producers, [op]
        while pending:
            for value in pending.pop().reads:
                uses[value] = count = uses.get(value, 0) + change
                if (count > 0) == (change > 0) and (source := producers.get(value)):
                    if change > 0 and source in self.unread:
                        self.unread.remove(source)
                        pending.append(source)
                    elif change < 0 and source not in self.unread and len(source.outputs) == 1:
                        self.unread.add(source)
                        pending.append(source)


def _identity(op: Op) -> Hashable | None:
    """Equal for ops that give equal results."""
    kind = op.kind
    if not kind.standard or op.attrs.graphs or kind.type in families.RANDOM or None in op.outputs:
        return None
    first = op.outputs[0]
    if first is not None and first.content is not None and None not in first.content and len(op.outputs) == 1:
        return first.type, first.content  # however a shape is computed
    operands = frozenset(op.inputs) if kind.code in families.COMMUTATIVE else op.inputs
    return kind, op.attrs.key, operands, len(op.outputs)
