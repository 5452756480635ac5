"""Draws models that a rule's pattern is likely to match, from the definitions of the ops in it."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import replace
from random import Random
from typing import Any

import numpy as np

from ...ir import (
    PLAIN,
    Declined,
    DType,
    Fixed,
    InputError,
    Instance,
    TensorType,
    Trait,
    Value,
    definition_of,
    having,
    is_static,
    require,
    static,
    type_string,
)
from ...passes import Either, Leaf, Number, Pattern, Rule, Tree, is_constant
from ..cases import Case
from ..instances import CaseBuilder, Style, dialect_with, drawable, opsets_of

Like = tuple[DType, tuple[int, ...]]
# What a rule that looks backwards by itself tends to look for, beside an op of the root's own kind.
_FEEDERS = sorted(
    having(Trait.RESHAPES) | having(Trait.COMPARES) | {"Cast", "Transpose", "Expand", "Concat", "Not"}
)
_TELLING_NUMBERS = (0, -0.0, 1, -1, 2, 0.5, 3, -2, -np.inf)


class Match(CaseBuilder):
    """One model. Declines if the ops that were drawn do not fit together."""

    def __init__(self, rule: Rule, rng: Random, turn: int) -> None:
        codes = [code for code in rule.codes if code in drawable()] if rule.codes else drawable()
        if not codes:
            raise Declined("none of its ops can be drawn")
        code = codes[turn % len(codes)] if len(codes) < 16 else rng.choice(codes)
        opset, domain = rng.choice(rng.choice(opsets_of(code))), code.rpartition(".")[0]
        style = Style(rng.choice([0.2, 0.6, 1]), False, rng.random() < 0.15, rng.random() < 0.3)
        super().__init__(dialect_with(domain, opset), rng, style)
        self.surely_valid = True  # else an operand is not as its op drew it
        self.bound: dict[str, Value] = {}
        tree = rng.choice(
            [each for each in rule.trees if code in each.codes] or [Tree((code,), open_ended=True)]
        )
        if not tree.operands and rng.random() < 0.3:
            feeders = [code, code, rng.choice(_FEEDERS)]
            tree = replace(tree, operands=(Tree((rng.choice(feeders),), open_ended=True),))
        try:
            self.results = self._tree(replace(tree, codes=(code,)), None)
        except (InputError, ValueError, IndexError, OverflowError, KeyError) as error:
            raise Declined(str(error)) from None

    def made(self) -> Case:
        inner = [op.outputs[0] for op in self.ops[:-1] if op.outputs[0] and self.rng.random() < 0.1]
        return self.case([*self.results, *inner])  # an inner value may have another reader

    def _instance(self, code: str, like: Like | None, slot: int) -> Instance:
        d, draw = self.draw(code), definition_of(code).draw
        if draw is None:
            raise Declined(f"{code} cannot be drawn")
        if like is not None:
            d.hint, formal = like[1], d.kind.operand(slot)
            if type_string(like[0]) in formal.allowed:
                d.dtypes[formal.variable] = like[0]
        return draw(d)

    def _tree(self, tree: Tree, like: Like | None) -> list[Value]:
        code, rng = self.rng.choice(tree.codes), self.rng
        patterns = [self._chosen(each) for each in tree.operands]
        if len(patterns) == 2 and Trait.COMMUTATIVE in definition_of(code).traits and rng.random() < 0.3:
            patterns.reverse()
        # Either the inner ops are drawn to fit this one, or this one to fit them.
        given = self._inner_ops(patterns, like) if rng.random() < 0.6 else {}
        if given:
            like = _like(given[max(given)])
        known = {
            slot: self.bound[each.name]
            for slot, each in enumerate(patterns)
            if isinstance(each, Leaf) and each.name in self.bound
        }
        slot, anchor = next(iter((given | known).items()), (0, None))
        instance = self._instance(code, _like(anchor) if anchor else like, slot)
        operands: list[Any] = list(instance.operands)
        elementwise = Trait.ELEMENTWISE in definition_of(code).traits
        if not tree.open_ended and self._is_variadic(code):
            operands = (operands + operands[-1:] * len(patterns))[: len(patterns)]
        for slot, each in enumerate(patterns[: len(operands)]):
            fitted = given.get(slot) or self._fitted(each, operands[slot], slot)
            if not elementwise:
                self._check_fit(fitted, operands[slot], may_be_an_index=slot > 0 and isinstance(each, Tree))
            operands[slot] = fitted
        if elementwise and len(operands) > max(1, len(patterns)) and rng.random() < 0.4:
            slot = rng.randrange(len(patterns), len(operands))
            operands[slot] = self._telling(operands[slot])
        settings = instance.settings | _literal_settings(tree)
        return self.applied(code, Instance(tuple(operands), settings, instance.results))

    def _inner_ops(self, patterns: Sequence[object], like: Like | None) -> dict[int, Value]:
        given: dict[int, Value] = {}
        for slot, each in enumerate(patterns):
            if isinstance(each, Tree):
                given[slot] = self._tree(each, like)[0]
                like = _like(given[slot])
        return given

    def _check_fit(self, fitted: object, operand: object, may_be_an_index: bool) -> None:
        """Not every value will do for an index or a size."""
        drawn = operand.array if isinstance(operand, Fixed) else operand
        if isinstance(fitted, Value) and isinstance(drawn, np.ndarray):
            require(fitted.rank == drawn.ndim, "an operand has another rank")
            self.surely_valid &= fitted.shape == drawn.shape and not may_be_an_index

    def _is_variadic(self, code: str) -> bool:
        kind = self._kind(code)
        return kind.operand_counts[-1] > len(kind.operands)

    def _chosen(self, pattern: Pattern) -> Pattern:
        return self.rng.choice(pattern.options) if isinstance(pattern, Either) else pattern

    def _telling(self, drawn: Any) -> Any:
        """A constant of the kind that rules single out."""
        if not isinstance(drawn, np.ndarray) or drawn.dtype == object:
            return drawn
        number = self.rng.choice(_TELLING_NUMBERS)
        shape = self.rng.choice([(), (), drawn.shape])
        filled = np.full(shape, number if drawn.dtype.kind == "f" else max(number, -1))
        return self.constant(filled.astype(drawn.dtype))

    def _fitted(self, pattern: Pattern, drawn: Any, slot: int) -> Any:
        array = drawn.array if isinstance(drawn, Fixed) else drawn
        if not isinstance(array, np.ndarray):
            return drawn
        if isinstance(pattern, Tree):
            return self._tree(pattern, (DType.of(array.dtype), array.shape))[0]
        if isinstance(pattern, Number):
            return self.constant(np.asarray(pattern.number).astype(array.dtype))
        assert isinstance(pattern, Leaf)
        if pattern.name not in self.bound or pattern.name == "_":
            if is_constant(pattern):
                chosen = self._telling(array) if self.rng.random() < 0.3 else array
                value = chosen if isinstance(chosen, Value) else self.constant(chosen)
                value = value if pattern.accepts(value) else self.constant(array.flat[0])
            else:
                value = self._operand(drawn, slot) or self.captured(array)
            self.bound[pattern.name] = value
        return self.bound[pattern.name]


def _like(value: Value) -> Like | None:
    plain = isinstance(value.type, TensorType) and value.dtype in PLAIN
    return (
        (value.dtype, static(value.shape))
        if plain and value.known_shape is not None and is_static(value.shape)
        else None
    )


def _literal_settings(tree: Tree) -> dict[str, Any]:
    return {name: item for name, item in tree.settings if not isinstance(item, ast.Name)}
