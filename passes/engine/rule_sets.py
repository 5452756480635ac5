"""Rules indexed by op code. A family of them is imported only when an op asks for it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from types import ModuleType

from onnxlower.ir import Op

from .rules import CALL, Rule


@dataclass(frozen=True)
class Family:
    """The rules of a module, all of which are for these op codes. A code may end in `*`."""

    module: str
    codes: tuple[str, ...]

    def is_for(self, code: str) -> bool:
        return code in self.codes or any(
            each[-1] == "*" and code.startswith(each[:-1]) for each in self.codes
        )

    @cached_property
    def rules(self) -> tuple[Rule, ...]:
        return _defined_in(import_module(self.module))


class RuleSet:
    """Rules indexed by op code. Sets compose with `+`, and earlier rules are tried first."""

    def __init__(self, *sources: Rule | RuleSet | ModuleType | Family) -> None:
        """A Python module contributes the rules that it defines."""
        self._sources: list[Rule | RuleSet | Family] = []
        for source in sources:
            self._sources += _defined_in(source) if isinstance(source, ModuleType) else [source]
        self._keeps: Callable[[Rule], bool] = bool
        self._by_code: dict[str, tuple[Rule, ...]] = {}

    def where(self, keeps: Callable[[Rule], bool]) -> RuleSet:
        chosen = RuleSet(self)
        chosen._keeps = keeps
        return chosen

    @cached_property
    def rules(self) -> tuple[Rule, ...]:
        return tuple(dict.fromkeys(self._gathered(lambda _: True)))

    def imported(self) -> Iterator[Rule]:
        """All that can have been tried so far."""
        return self._gathered(lambda family: family.module in sys.modules)

    def _gathered(self, wanted: Callable[[Family], bool]) -> Iterator[Rule]:
        for source in self._sources:
            if isinstance(source, RuleSet):
                yield from filter(self._keeps, source._gathered(wanted))
            elif isinstance(source, Rule):
                yield source
            elif wanted(source):
                yield from source.rules

    def __add__(self, other: Rule | RuleSet) -> RuleSet:
        return RuleSet(self, other)

    def __iter__(self) -> Iterator[Rule]:
        return iter(self.rules)

    def matching(self, op: Op) -> tuple[Rule, ...]:
        """The rules whose patterns may have this op at their root."""
        if (found := self._by_code.get(op.kind.code)) is None:
            found = self[op.kind.code]
        return tuple(dict.fromkeys(found + self[CALL])) if op.kind.function else found

    def __getitem__(self, code: str) -> tuple[Rule, ...]:
        if code not in self._by_code:
            found = (each for source in self._sources for each in _rules_for(source, code))
            self._by_code[code] = tuple(filter(self._keeps, dict.fromkeys(found)))
        return self._by_code[code]


def _defined_in(module: ModuleType) -> tuple[Rule, ...]:
    defined = (each for each in vars(module).values() if isinstance(each, Rule))
    return tuple(each for each in defined if each.function.__module__ == module.__name__)


def _rules_for(source: Rule | RuleSet | Family, code: str) -> tuple[Rule, ...]:
    if isinstance(source, RuleSet):
        return source[code]
    if isinstance(source, Family):
        return tuple(each for each in source.rules if code in each.codes) if source.is_for(code) else ()
    return (source,) if not source.codes or code in source.codes else ()
