"""Patterns: trees such as `Mul(x, Sigmoid(x))`, and chains such as `Conv|Gemm -> Relu`.

A tree is written as a Python expression, so `ast` parses it. Matching yields every way in which the
names can be bound, since a commutative op can be read in either order.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import onnx

from onnxlower.ir import (
    NEWEST_OPSET,
    OPAQUE,
    InputError,
    Op,
    Trait,
    Value,
    attribute_names,
    definition_of,
    parameter,
    standard_kind,
    standard_op_types,
    unknown_name,
)

Bindings: TypeAlias = dict[str, Any]
ROOT = "op"
MATCHED = ""  # the key under which all the ops of a match are listed


class Context(NamedTuple):
    producer: Callable[[Value], Op | None]
    watched: Callable[[Op], Op]  # gives the op through which a rule's reads are seen


class Pattern(Protocol):
    def matches(self, value: Value | None, bound: Bindings, context: Context) -> Iterator[Bindings]: ...


def _bind(name: str, item: Any, bound: Bindings) -> Iterator[Bindings]:
    """A name that stands twice has to mean the same thing both times."""
    if name in ("", "_"):
        yield bound
    elif name not in bound:
        yield {**bound, name: item}
    elif bound[name] == item:
        yield bound


@dataclass(frozen=True)
class Leaf:
    name: str
    accepts: Callable[[Value | None], bool]

    def matches(self, value: Value | None, bound: Bindings, context: Context) -> Iterator[Bindings]:
        return _bind(self.name, value, bound) if self.accepts(value) else iter(())


_LEAVES: dict[str, Callable[[Value | None], bool]] = {
    "const": lambda value: value is not None and value.tensor is not None,
    "scalar": lambda value: value is not None and value.scalar is not None,
    "optional": lambda value: True,
}


@dataclass(frozen=True)
class Number:
    """A constant of one element, which is this number as its dtype rounds it. 0 is not -0.0."""

    number: float

    def matches(self, value: Value | None, bound: Bindings, context: Context) -> Iterator[Bindings]:
        if value is not None and isinstance(found := value.scalar, int | float):
            with np.errstate(over="ignore"):
                wanted = value.dtype.numpy.type(self.number) if value.dtype.is_float else self.number
            if found == wanted and np.signbit(found) == np.signbit(self.number):
                yield bound


@dataclass(frozen=True)
class Either:
    options: tuple[Pattern, ...]

    def matches(self, value: Value | None, bound: Bindings, context: Context) -> Iterator[Bindings]:
        for option in self.options:
            yield from option.matches(value, bound, context)


@dataclass(frozen=True)
class Tree:
    """An op whose first result is the value. Its parameters are no operands here, in any opset."""

    codes: tuple[str, ...]
    operands: tuple[Pattern, ...] = ()
    open_ended: bool = False  # it may have more operands than these
    settings: tuple[tuple[str, Any], ...] = ()  # each a value to equal, or an ast.Name to bind
    name: str = ""

    def matches(self, value: Value | None, bound: Bindings, context: Context) -> Iterator[Bindings]:
        op = value and context.producer(value)
        if op and op.kind.code in self.codes and op.outputs[0] is value:
            yield from self.matches_op(op, bound, context)

    def matches_op(self, op: Op, bound: Bindings, context: Context) -> Iterator[Bindings]:
        seen = context.watched(op)
        for order in self._orders(op):
            operands = [seen.optional(slot) for slot in order]
            for found in _all_match(self.operands, operands, bound, context):
                for matched in self._settings_match(seen, self.settings, found):
                    yield from _bind(self.name, seen, {**matched, MATCHED: (*matched.get(MATCHED, ()), seen)})

    def _orders(self, op: Op) -> list[Sequence[int]]:
        """The slots that the patterns of the operands may stand for."""
        count = len(self.operands)
        if op.has(Trait.COMMUTATIVE) and len(op.inputs) == 2 and count in (1, 2):
            fits = (count == 2 or self.open_ended) and not self._widened_by_a_number(op)
            return [(0, 1)[:count], (1, 0)[:count]] if fits else []
        if self.open_ended:
            return [range(count)]
        parameters = {slot.position for slot in op.kind.slots.values()}
        extra = any(op.inputs[slot] and slot not in parameters for slot in range(count, len(op.inputs)))
        return [] if extra or self._widened_by_a_number(op) else [range(count)]

    def _widened_by_a_number(self, op: Op) -> bool:
        """A number stands for no value in the rule, so it must not be what gives the result its rank."""
        if not op.has(Trait.BROADCASTS) or not any(isinstance(each, Number) for each in self.operands):
            return False
        ranks = [len(value.known_shape or ()) for value in op.operands if value.scalar is None]
        return len(op.output.known_shape or ()) > max(ranks, default=0)

    def _settings_match(
        self, op: Op, settings: Sequence[tuple[str, Any]], bound: Bindings
    ) -> Iterator[Bindings]:
        if not settings:
            yield bound
            return
        (name, wanted), *rest = settings
        found = parameter(op, name)
        if isinstance(wanted, ast.Name):
            for more in _bind(wanted.id, found, bound):
                yield from self._settings_match(op, rest, more)
        elif found == (float(np.float32(wanted)) if isinstance(found, float) else wanted):
            yield from self._settings_match(op, rest, bound)


def _all_match(
    patterns: Sequence[Pattern], values: Sequence[Value | None], bound: Bindings, context: Context
) -> Iterator[Bindings]:
    if not patterns:
        yield bound
        return
    for found in patterns[0].matches(values[0], bound, context):
        yield from _all_match(patterns[1:], values[1:], found, context)


def checked_codes(codes: Sequence[str]) -> tuple[str, ...]:
    for code in codes:
        if "." not in code and definition_of(code) is OPAQUE and not onnx.defs.has(code):
            raise unknown_name("op", code, standard_op_types())
    return tuple(codes)


def chain(links: Sequence[Sequence[str]]) -> Tree:
    """Each link is an operand of the next. Its op is bound to its position."""
    operands = (chain(links[:-1]),) if len(links) > 1 else ()
    return Tree(checked_codes(links[-1]), operands, open_ended=True, name=str(len(links) - 1))


class Parser:
    def __init__(self, text: str) -> None:
        self.text = text
        self.names = {ROOT}

    def trees(self) -> list[Tree]:
        """The alternatives at the root, each with the root bound."""
        try:
            pattern = self._pattern(ast.parse(f"({self.text})", mode="eval").body)
        except SyntaxError as error:
            raise InputError(f"the pattern {self.text!r} cannot be read: {error.msg}") from None
        options = pattern.options if isinstance(pattern, Either) else (pattern,)
        trees = [each for each in options if isinstance(each, Tree) and not each.name]
        if len(trees) < len(options):
            raise InputError(
                f"the pattern {self.text!r} needs an op at its root, which is always named `{ROOT}`"
            )
        return [Tree(each.codes, each.operands, each.open_ended, each.settings, ROOT) for each in trees]

    def _pattern(self, node: ast.expr) -> Pattern:
        match node:
            case ast.Name(name):
                return Leaf(self._named(name), lambda value: value is not None)
            case ast.Call(ast.Name(kind), [ast.Name(name)], []) if kind in _LEAVES:
                return Leaf(self._named(name), _LEAVES[kind])
            case ast.Constant(int() | float()) | ast.UnaryOp(ast.USub(), ast.Constant(int() | float())):
                return Number(ast.literal_eval(node))
            case ast.BinOp(left, ast.BitOr(), right):
                sides = (self._pattern(left), self._pattern(right))
                return Either(
                    tuple(
                        o for each in sides for o in (each.options if isinstance(each, Either) else (each,))
                    )
                )
            case ast.NamedExpr(ast.Name(name), ast.Call() as call):
                return self._tree(call, self._named(name))
            case ast.Call():
                return self._tree(node, "")
        raise InputError(f"the pattern {self.text!r} cannot have {ast.unparse(node)!r}")

    def _named(self, name: str) -> str:
        if name == ROOT:
            raise InputError(f"in the pattern {self.text!r}, `{ROOT}` is the name of the root")
        self.names.add(name)
        return name

    def _tree(self, call: ast.Call, name: str) -> Tree:
        codes = checked_codes([code.strip() for code in ast.unparse(call.func).split("|")])
        open_ended = bool(call.args) and ast.unparse(call.args[-1]) == "..."
        operands = tuple(map(self._pattern, call.args[: len(call.args) - open_ended]))
        return Tree(
            codes, operands, open_ended, tuple(self._setting(codes, each) for each in call.keywords), name
        )

    def _setting(self, codes: Sequence[str], keyword: ast.keyword) -> tuple[str, Any]:
        # An older onnx may lack the op. The newest versions go first, since to read them all slows start-up.
        newest = [standard_kind(code, NEWEST_OPSET) if "." not in code else None for code in codes]
        if all(kind and keyword.arg not in (*kind.attribute_types, *kind.slots) for kind in newest):
            if keyword.arg not in (known := set().union(*map(attribute_names, codes))):
                raise unknown_name(f"attribute of {codes[0]}", keyword.arg or "**", known)
        if isinstance(keyword.value, ast.Name):
            self._named(keyword.value.id)
            return keyword.arg or "", keyword.value
        try:
            item = ast.literal_eval(keyword.value)
        except ValueError:
            raise InputError(f"the pattern {self.text!r} cannot have {ast.unparse(keyword)!r}") from None
        return keyword.arg or "", tuple(item) if isinstance(item, list) else item


def is_constant(pattern: Pattern) -> bool:
    return isinstance(pattern, Number) or (
        isinstance(pattern, Leaf) and pattern.accepts in (_LEAVES["const"], _LEAVES["scalar"])
    )
