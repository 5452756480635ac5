"""One try of one rule, and how its result takes an op's place."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from onnxlower.ir import (
    NONSENSE,
    Declined,
    Function,
    InputError,
    Op,
    Trait,
    Value,
    contradict,
    has_static_shape,
    is_bridge,
    live,
    permutation,
    refined,
    static,
)

from .builder import Builder
from .journal import Note
from .rules import Rule
from .transaction import Transaction

TRIPPED = "tripped"


@dataclass(slots=True)
class Rewrite:
    """A replacement that is still in a transaction, with all that it relied on."""

    rule: str
    ops: list[Op]
    results: list[Value | None]
    history: list[Op]  # every op on the way here, first versions first: ranges are judged by those
    assumptions_used: dict[str, set[str]]  # by rule
    rounded: set[str]
    notes: list[Note]
    growth: int  # in bytes of folded constants
    functions: list[Function]
    inner_rules: list[str] = field(default_factory=list)

    def absorb(self, inner: Rewrite) -> None:
        """Take on what a rewrite of one of this one's ops relied on."""
        for name, assumptions_used in inner.assumptions_used.items():
            self.assumptions_used.setdefault(name, set()).update(assumptions_used)
        self.history += inner.history
        self.rounded |= inner.rounded
        self.notes += inner.notes
        self.growth += inner.growth
        self.functions += inner.functions
        self.inner_rules += [inner.rule, *inner.inner_rules]


def attempt(each: Rule, op: Op, b: Builder, lowering: bool) -> Rewrite | None:
    """Try a rule. It changes nothing outside the builder, and may raise Declined."""
    b.start(op, each.name, lowering)
    try:
        found = each(op, b)
    except (ArithmeticError, LookupError, ValueError, TypeError, MemoryError) as error:
        if isinstance(error, Declined | InputError) or not each.is_built_in:
            raise
        # No schema says all that makes an op valid. The fuzzer, whose ops are, counts this note as a crash.
        b.run.note(TRIPPED, f"{each.name}, on {op.code} {op.label!r}: {error}")
        raise Declined(NONSENSE) from None
    if found is None:
        return None
    if each.rounds:
        b.rounds()
    results = _as_results(each, op, found)
    pairs = [(old, new) for old, new in zip(op.outputs, results, strict=False) if old is not None]
    for old, new in pairs:
        if new is old or (new is None and b.transaction.is_read(old)):
            return None
        if new is not None and contradict(old.type, new.type):
            raise InputError(
                f"rule {each.name} turned {op.code} {op.label!r} from {old.type} into {new.type}"
            )
    ops = live(b.ops, [new for _, new in pairs if new])
    assumptions_used = {each.name: set(b.assumptions_used)} if b.assumptions_used else {}
    rounded = {each.name} if b.rounded else set()
    return Rewrite(
        each.name,
        ops,
        results,
        list(b.ops),
        assumptions_used,
        rounded,
        list(b.notes),
        b.growth,
        list(b.functions),
    )


def _as_results(each: Rule, op: Op, found: object) -> list[Value | None]:
    if type(found) is Value:
        return [found, *[None] * (len(op.outputs) - 1)]
    results: list[Any] = list(found) if isinstance(found, list | tuple) else [found]
    if not all(value is None or isinstance(value, Value) for value in results):
        raise InputError(
            f"rule {each.name} returned {found!r}, but has to return a Value, a list of them, or None"
        )
    return results + [None] * (len(op.outputs) - len(results))


@dataclass(slots=True)
class Splice:
    ops: list[Op]
    aliases: dict[Value, Value]  # the old results that became other values


def splice(rewrite: Rewrite, op: Op) -> Splice:
    """The new ops, made to define the old op's own results, so that its readers need not change."""
    if tuple(rewrite.results) == op.outputs:
        return Splice(rewrite.ops, {})
    made = {value for each in rewrite.ops for value in each.outputs}
    renamed: dict[Value, Value] = {}
    aliases: dict[Value, Value] = {}
    for old, new in zip(op.outputs, rewrite.results, strict=False):
        if old is None or new is None:
            continue
        if new in made and new not in renamed:
            renamed[new] = refined(old, (new.type, new.content), ())
        if (final := renamed.get(new, new)) is not old:
            aliases[old] = final
    heirs = {_heir(op, new, rewrite.ops, old) for new, old in renamed.items()}
    ops: list[Op] = []
    for each in rewrite.ops:
        if each in heirs or not renamed.keys().isdisjoint(each.outputs):
            named = op if each in heirs and not _has_own_name(each) else each
            outputs = tuple([value and renamed.get(value, value) for value in each.outputs])
            each = Op(each.kind, each.inputs, outputs, each.attrs, named.name, each.origin, named.notes)
        ops.append(each.substituted(renamed) if len(renamed) > 1 or len(ops) < len(rewrite.ops) - 1 else each)
    return Splice(ops, aliases)


def _has_own_name(op: Op) -> bool:
    return op.origin is not None and not op.name.startswith(f"{op.origin.node}/")


def _heir(old: Op, result: Value, ops: list[Op], named: Value) -> Op:
    """The new op that does the old one's work: it makes the result, but for the bridges that follow it.

    Bridges often cancel, so its own result is given the name too. The exporter tells the two apart if both stay.
    """
    last = heir = next(each for each in reversed(ops) if result in each.outputs)
    if last.kind is old.kind:
        return last
    value, converted, transposes = result, False, named.transposes
    for each in reversed(ops):
        if value in each.outputs:
            heir = each
            if each.code == old.code or not is_bridge(each):
                break
            value, converted = each.input, converted or each.has(Trait.CONVERTS)
            if each.has(Trait.PERMUTES) and has_static_shape(value):
                transposes = ((static(value.shape), tuple(permutation(each))), *transposes)
    if heir is last or value not in heir.outputs or (converted and heir.code != old.code):
        return last
    # Only this rewrite has seen the value. A copy would lose what is known of its range.
    object.__setattr__(value, "name", named.name)
    object.__setattr__(value, "transposes", transposes)
    return heir


def identity_of(op: Op) -> Hashable | None:
    """Equal for ops that give equal results."""
    kind = op.kind
    if (
        not kind.standard
        or op.attrs.graphs
        or op.has(Trait.RANDOM)
        or None in op.outputs
        or "foreign." in kind.code
    ):
        return None
    first = op.outputs[0]
    if first is not None and first.content is not None and None not in first.content and len(op.outputs) == 1:
        return first.type, first.content  # however a shape is computed
    either_order = len(op.inputs) == 2 and op.has(Trait.COMMUTATIVE)
    return kind, op.attrs.key, frozenset(op.inputs) if either_order else op.inputs, len(op.outputs)


def merge_equal_ops(made: Rewrite, transaction: Transaction) -> None:
    """Two copies of one operand would pass for two values, until CSE merged them and the op was refused again."""
    first: dict[Hashable, Op] = {}
    aliases: dict[Value, Value] = {}
    ops = []
    for op in reading(aliases, made.ops, transaction):
        key = identity_of(op)
        if key is None or (equal := first.setdefault(key, op)) is op:
            ops.append(op)
        else:
            aliases.update(zip(op.results, equal.results, strict=True))
    made.ops, made.results = ops, [value and aliases.get(value, value) for value in made.results]


def reading(aliases: dict[Value, Value], ops: list[Op], transaction: Transaction) -> Iterator[Op]:
    """Each op on the aliases that have been found by its turn."""
    for op in ops:
        if aliases and (changed := op.substituted(aliases)) is not op:
            transaction.add(op := changed)
        yield op
