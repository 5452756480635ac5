"""What the user has chosen for a whole pipeline: rules of their own, rules to leave out, and an opset."""

from __future__ import annotations

import os
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from onnxlower.ir import InputError, Module, unknown_name

from ..engine import BUILT_IN_STEPS, Rule, RuleSet, RuleSource, Run, rules_from
from ..rules.catalogue import ALL_RULES
from .built_in import PASSES, built_in
from .composition import Pipeline, reference
from .stages import fix_opset


@built_in("configure")
def configure(module: Module, run: Run, rules: Any = "", disable: Any = "", opset: int = 0) -> Module:
    """For the passes that follow, add the `rules` of some files, `disable` rules (each as a|b), or fix the `opset`."""
    run.own_rules += rules_from(_parts(rules)).rules
    known = {
        each.name
        for each in (*ALL_RULES, *run.own_rules, *rules_from(run.handler.rules if run.handler else ()))
    }
    if unknown := set(_parts(disable)).difference(known, BUILT_IN_STEPS):
        raise unknown_name("rule", min(unknown), known)
    run.disabled |= frozenset(_parts(disable))
    if opset:
        fix_opset(run, opset)
    return module


class _Listed(tuple[Any, ...]):
    """An option of several items. It prints as pipelines spell it."""

    def __str__(self) -> str:
        return "|".join(reference(each.function) if isinstance(each, Rule) else str(each) for each in self)


def _parts(option: Any) -> tuple[Any, ...]:
    return (
        tuple(filter(None, map(str.strip, option.split("|")))) if isinstance(option, str) else tuple(option)
    )


def configured(
    passes: Pipeline,
    rules: RuleSource | Iterable[RuleSource] = (),
    disable: Iterable[str] = (),
    opset: int | None = None,
) -> Pipeline:
    """The passes with these choices made before them. They end in the opset, if one is given."""
    sources: Any = [rules] if isinstance(rules, str | os.PathLike | Rule | ModuleType) else rules
    listed = _Listed(
        each for one in sources for each in (RuleSet(one) if isinstance(one, ModuleType) else [one])
    )
    options = {
        "rules": listed,
        "disable": _Listed([disable] if isinstance(disable, str) else disable),
        "opset": opset,
    }
    if opset == 0:
        raise InputError("there is no opset 0")
    if not (chosen := {name: item for name, item in options.items() if item}):
        return passes
    moves = any(str(step) == "move-opset" for step in passes)
    return Pipeline(
        (
            PASSES["configure"].with_options(**chosen),
            *passes,
            *([PASSES["move-opset"]] if opset and not moves else []),
        )
    )
