"""A rule is a function that is rooted at one op, looks backwards, and returns the replacement."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, TypeAlias

import onnx

from onnxlower.backend import Cause
from onnxlower.ir import (
    Function,
    InputError,
    Op,
    Value,
    contradict,
    families,
    live,
    refined,
    standard_op_types,
    unknown_name,
)

from .builder import Builder
from .run import Note, Run

# None means that the op is not the rule's pattern. To give a reason, raise Declined.
Replacement: TypeAlias = Value | Sequence[Value | None] | None


@dataclass(frozen=True, eq=False)
class Rule:
    name: str
    function: Callable[..., Replacement]
    codes: tuple[str, ...]  # empty: any op
    earlier: tuple[tuple[str, ...], ...] = ()  # the links of a chain before the root
    rounds: bool = False
    mends: frozenset[Cause] = frozenset(Cause)
    last_resort: bool = False

    @property
    def summary(self) -> str:
        return (self.function.__doc__ or "").strip().partition("\n")[0]

    def __call__(self, op: Op, b: Builder) -> Replacement:
        if not self.earlier:
            return self.function(op, b)
        for chain in _chains([op], self.earlier, b):
            if (found := self.function(*chain, b)) is not None:
                return found
        return None

    def __reduce__(self) -> Any:
        return _imported, (self.function.__module__, self.function.__qualname__)


def _imported(module: str, name: str) -> Any:
    return getattr(__import__(module, fromlist=[name]), name)


def _chains(chain: list[Op], links: Sequence[tuple[str, ...]], b: Builder) -> Iterator[list[Op]]:
    if not links:
        yield chain
        return
    head = chain[0]
    for operand in head.inputs if head.code in families.COMMUTATIVE else head.inputs[:1]:
        if (found := b.producer(operand, *links[-1])) and found.outputs[0] is operand:
            yield from _chains([found, *chain], links[:-1], b)


def rule(
    *patterns: str,
    rounds: bool = False,
    mends: Cause | Iterable[Cause] = (Cause.OP, Cause.DTYPE, Cause.FORM, Cause.OPSET),
    last_resort: bool = False,
) -> Callable[[Callable[..., Replacement]], Rule]:
    """Make a rule of a function `(op, b)`, for the op types in `patterns`.

    A pattern such as `"Conv|Gemm -> Relu"` is a chain, and the function gets each of its ops.
    `rounds` declares that floats may be reassociated or narrowed. For the legaliser, `mends` names
    the objections that the rule can remove, and a `last_resort` is tried only if all else fails.
    """
    if any(not isinstance(pattern, str) for pattern in patterns):
        raise InputError('@rule needs the op types that it matches, as in @rule("Relu")')
    links = [tuple(code.strip() for code in link.split("|")) for link in "|".join(patterns).split("->")]
    for code in (code for link in links for code in link if patterns):
        if "." not in code and not onnx.defs.has(code) and code not in families.RECENT:
            raise unknown_name("op", code, standard_op_types())
    causes = frozenset([mends] if isinstance(mends, Cause) else mends)

    def decorate(function: Callable[..., Replacement]) -> Rule:
        if len(inspect.signature(function).parameters) != len(links) + 1:
            raise InputError(
                f"rule {function.__name__} needs {len(links) + 1} parameters: each op of its pattern, then the builder"
            )
        roots = links[-1] if patterns else ()
        return Rule(function.__name__, function, roots, tuple(links[:-1]), rounds, causes, last_resort)

    return decorate


class RuleSet:
    """Rules indexed by op code. Sets compose with `+`, and earlier rules are tried first."""

    def __init__(self, *sources: Rule | RuleSet | ModuleType) -> None:
        """A Python module contributes the rules that it defines."""
        found: list[Rule] = []
        for source in sources:
            if isinstance(source, ModuleType):
                defined = (each for each in vars(source).values() if isinstance(each, Rule))
                found += [each for each in defined if each.function.__module__ == source.__name__]
            else:
                found += [source] if isinstance(source, Rule) else source.rules
        self.rules: tuple[Rule, ...] = tuple(dict.fromkeys(found))
        self._by_code: dict[str, tuple[Rule, ...]] = {}

    def __add__(self, other: Rule | RuleSet) -> RuleSet:
        return RuleSet(self, other)

    def __iter__(self) -> Iterator[Rule]:
        return iter(self.rules)

    def __getitem__(self, code: str) -> tuple[Rule, ...]:
        if code not in self._by_code:
            self._by_code[code] = tuple(each for each in self.rules if not each.codes or code in each.codes)
        return self._by_code[code]


@dataclass(slots=True)
class Rewrite:
    """A replacement that is still in scratch space."""

    rule: str
    ops: list[Op]
    results: list[Value | None]
    grounds: dict[str, set[str]]  # by rule
    rounded: set[str]
    notes: list[Note]
    growth: int
    functions: list[Function]
    inner_rules: list[str] = field(default_factory=list)

    def absorb(self, inner: Rewrite) -> None:
        """Take on what a rewrite of one of this one's ops relied on."""
        for name, grounds in inner.grounds.items():
            self.grounds.setdefault(name, set()).update(grounds)
        self.rounded |= inner.rounded
        self.notes += inner.notes
        self.growth += inner.growth
        self.functions += inner.functions
        self.inner_rules += [inner.rule, *inner.inner_rules]


def attempt(each: Rule, op: Op, b: Builder, lowering: bool) -> Rewrite | None:
    """Try a rule. It changes nothing, and may raise Declined."""
    b.start(op, each.name, lowering)
    found = each(op, b)
    if found is None:
        return None
    if each.rounds:
        b.rounds()
    results: list[Any] = list(found) if isinstance(found, list | tuple) else [found]
    if not all(value is None or isinstance(value, Value) for value in results):
        raise InputError(
            f"rule {each.name} returned {found!r}, but has to return a Value, a list of them, or None"
        )
    results += [None] * (len(op.outputs) - len(results))
    for old, new in zip(op.outputs, results, strict=False):
        if old is not None and new is None and b.run.uses.get(old, 1):
            return None
        if old is not None and new is not None and (new is old or contradict(old.type, new.type)):
            if new is old:
                return None
            raise InputError(
                f"rule {each.name} turned {op.code} {op.label!r} from {old.type} into {new.type}"
            )
    ops = live(b.ops, [new for old, new in zip(op.outputs, results, strict=False) if old and new])
    grounds = {each.name: set(b.grounds)} if b.grounds else {}
    rounded = {each.name} if b.rounded else set()
    return Rewrite(each.name, ops, results, grounds, rounded, list(b.notes), b.growth, list(b.functions))


def splice(rewrite: Rewrite, op: Op, run: Run) -> tuple[list[Op], dict[Value, Value]]:
    """The new ops, made to define the old op's own results so that its readers need not change.

    Also returns the results that became other values instead.
    """
    run.ranges.remember(op)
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
    ops = []
    for each in rewrite.ops:
        if len(renamed) > 1 or each is not rewrite.ops[-1]:
            each = each.substituted(renamed)
        if not renamed.keys().isdisjoint(each.outputs):
            outputs = tuple(value and renamed.get(value, value) for value in each.outputs)
            each = Op(each.kind, each.inputs, outputs, each.attrs, op.name, each.origin, op.notes)
        for value in each.outputs:
            if value is not None:
                run.producers[value] = each
        ops.append(each)
    return ops, aliases
