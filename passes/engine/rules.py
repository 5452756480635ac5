"""A rule is a function that is rooted at one op, looks backwards, and returns the replacement."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from onnxlower.backend import Cause
from onnxlower.ir import Declined, InputError, Op, Trait, Value, having, unknown_name

from .builder import Builder
from .patterns import MATCHED, Context, Parser, Tree, chain, checked_codes, is_constant
from .reading import Watched, settings_in_use

# None means that the op is not the rule's pattern. To give a reason, raise Declined.
Replacement: TypeAlias = Value | Sequence[Value | None] | None
# As a pattern, it matches a call of any of the model's own functions.
CALL = "local function.call"
_BUILT_IN = __name__.removesuffix("engine.rules")


@dataclass(frozen=True, eq=False)
class Rule:
    """What `@rule` makes of a function."""

    name: str
    function: Callable[..., Replacement]
    trees: tuple[Tree, ...]  # none: any op
    arguments: tuple[str, ...]  # the bindings that the function takes before the builder
    rounds: bool = False
    mends: frozenset[Cause] = frozenset(Cause)
    last_resort: int = False
    within: float | None = None
    floor: float = 0
    ignores: frozenset[str] = frozenset()
    fed_by: frozenset[str] = frozenset()

    @cached_property
    def codes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(code for tree in self.trees for code in tree.codes))

    @property
    def summary(self) -> str:
        return (self.function.__doc__ or "").strip().partition("\n")[0]

    @property
    def is_built_in(self) -> bool:
        return str(self.function.__module__).startswith(_BUILT_IN)

    @cached_property
    def feeders(self) -> frozenset[str]:
        """Codes of which one has to make an operand of the root. Empty if the rule asks for none."""
        inner = [[each for each in tree.operands if isinstance(each, Tree)] for tree in self.trees]
        return frozenset(code for trees in inner for code in trees[0].codes) if all(inner) else self.fed_by

    @cached_property
    def needs_constant(self) -> bool:
        """Whether the pattern asks for a constant among the root's operands."""
        return bool(self.trees) and all(any(map(is_constant, tree.operands)) for tree in self.trees)

    @cached_property
    def _takes_the_root_alone(self) -> bool:
        return (
            all(tree.open_ended and not tree.operands and not tree.settings for tree in self.trees)
            and len(self.arguments) == 1
        )

    def __call__(self, op: Op, b: Builder) -> Replacement:
        if self._takes_the_root_alone:
            seen = self._watched(op)
            found = self.function(seen, b)
            return found if seen is op else self._checked(found, [seen])
        for tree in self.trees:
            if op.kind.code in tree.codes and (found := self._first_match(tree, op, b)) is not None:
                return found
        return None

    def _first_match(self, tree: Tree, op: Op, b: Builder) -> Replacement:
        matched: dict[Op, Op] = {}

        def watched(each: Op) -> Op:
            if each not in matched:
                matched[each] = self._watched(each)
            return matched[each]

        for bound in tree.matches_op(op, {}, Context(b.producer, watched)):
            found = self.function(*map(bound.get, self.arguments), b)
            if found is not None:
                return self._checked(found, bound[MATCHED])
        return None

    def _watched(self, op: Op) -> Op:
        plain = not op.attrs and len(op.inputs) <= op.kind.operand_counts.start
        unread = None if plain else settings_in_use(op) - self.ignores
        return Watched(op, unread) if unread else op

    def _checked(self, found: Replacement, matched: Iterable[Op]) -> Replacement:
        if found is None:
            return None
        for op in matched:
            if isinstance(op, Watched) and op.unread:
                raise Declined(f"it does not account for the {min(op.unread)} of {op.code}")
        return found

    def __reduce__(self) -> Any:
        return _imported, (self.function.__module__, self.function.__qualname__)


def _imported(module: str, name: str) -> Any:
    return getattr(__import__(module, fromlist=[name]), name)


def rule(
    *patterns: str,
    rounds: bool = False,
    mends: Cause | Iterable[Cause] = (Cause.OP, Cause.DTYPE, Cause.FORM, Cause.OPSET),
    last_resort: int = False,
    within: float | None = None,
    floor: float = 0,
    ignores: Iterable[str] = (),
    fed_by: Iterable[str] = (),
) -> Callable[[Callable[..., Replacement]], Rule]:
    """Make a rule of a function, for the ops that match `patterns`. Its last parameter is the builder.

    For op types, or a chain such as `"Conv|Gemm -> Relu"`, the function gets each op. For a tree such as
    `"Mul(x, Sigmoid(x))"` it gets, by name, whatever it asks for; the root is `op`.
    `rounds` declares that floats may be reassociated or narrowed, by at most `within` ULPs of the
    result, or of `floor` where the result is smaller.
    For the legaliser, `mends` names the refusals that the rule can remove, and a `last_resort` is tried
    only if all else fails (of those, a greater number later).
    `ignores` names the attributes and optional operands that need not be read.
    `fed_by` names op types of which one has to make an operand, where the pattern does not say so.
    """
    if any(not isinstance(pattern, str) for pattern in patterns):
        raise InputError('@rule needs the op types that it matches, as in @rule("Relu")')
    causes = frozenset([mends] if isinstance(mends, Cause) else mends)
    ignored, feeders = (
        frozenset(each.split() if isinstance(each, str) else each) for each in (ignores, fed_by)
    )
    is_tree = any("(" in pattern for pattern in patterns)

    def decorate(function: Callable[..., Replacement]) -> Rule:
        parameters = tuple(inspect.signature(function).parameters)
        trees, arguments = (_as_trees if is_tree else _as_chain)(patterns, function.__name__, parameters)
        return Rule(
            function.__name__,
            function,
            trees,
            arguments,
            rounds,
            causes,
            last_resort,
            within,
            floor,
            ignored,
            frozenset(checked_codes(sorted(feeders))),
        )

    return decorate


def _as_trees(
    patterns: Sequence[str], name: str, parameters: Sequence[str]
) -> tuple[tuple[Tree, ...], tuple[str, ...]]:
    parsers = [Parser(pattern) for pattern in patterns]
    trees = tuple(tree for parser in parsers for tree in parser.trees())
    names = set().union(*(parser.names for parser in parsers))
    if not parameters or parameters[-1] in names:
        raise InputError(
            f"rule {name} needs a last parameter for the builder, with a name that is not in its pattern"
        )
    if wrong := [each for each in parameters[:-1] if each not in names]:
        raise unknown_name(f"parameter of rule {name}", wrong[0], names)
    return trees, tuple(parameters[:-1])


def _as_chain(
    patterns: Sequence[str], name: str, parameters: Sequence[str]
) -> tuple[tuple[Tree, ...], tuple[str, ...]]:
    spelt = ["|".join(sorted(having(each))) if isinstance(each, Trait) else each for each in patterns]
    links = [[code.strip() for code in link.split("|")] for link in "|".join(spelt).split("->")]
    trees = (chain(links),) if patterns else ()
    if len(parameters) != len(links) + 1:
        raise InputError(
            f"rule {name} needs {len(links) + 1} parameters: each op of its pattern, then the builder"
        )
    return trees, tuple(map(str, range(len(links))))
