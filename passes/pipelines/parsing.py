"""Pipelines as text: `simplify,lower-rank{max=3},repeat(a,b),when{has=Where}(c),module:function`."""

from __future__ import annotations

import re
from collections.abc import Callable
from importlib.metadata import entry_points

from onnxlower.ir import InputError, Module, unknown_name

from ..engine import RuleSet, imported
from ..rules.catalogue import ALL_RULES
from .built_in import PASSES
from .composition import MAX_ROUNDS, Pass, PassLike, Pipeline, Repeat, Step, When, as_pass
from .stages import lowering_pipeline

ENTRY_POINT_GROUP = "onnxlower.passes"
_HEAD = re.compile(r"\s*([^,(){}]+?)\s*(?:\{([^{}]*)\})?\s*(?=[,()]|$)")
_MAX_NESTING = 32


def pipeline(*parts: str | PassLike) -> Pipeline:
    """Passes in sequence, from text, passes, rules, or functions from Module to Module."""
    steps: list[Pass] = []
    for part in parts:
        found = _Parser(part).whole() if isinstance(part, str) else as_pass(part)
        steps += found if isinstance(found, Pipeline) else [found]
    return Pipeline(tuple(steps))


def repeat(*parts: str | PassLike, limit: int = MAX_ROUNDS) -> Pass:
    """Run the passes again and again, until they change nothing."""
    return Repeat(pipeline(*parts), limit)


def when(condition: str | Callable[[Module], bool], *parts: str | PassLike) -> Pass:
    """Run the passes if the model has one of some ops (`"Where|Not"`), or passes a test."""
    return When(condition, pipeline(*parts))


def outside_pass_names() -> list[str]:
    return sorted(entry_points(group=ENTRY_POINT_GROUP).names)


class _Parser:
    def __init__(self, text: str) -> None:
        self.text, self.position = text.strip(), 0

    def whole(self) -> Pipeline:
        found = self.sequence(0)
        if self.position < len(self.text):
            raise self.error("a comma")
        return found

    def error(self, wanted: str) -> InputError:
        return InputError(f"the pipeline {self.text!r} needs {wanted} at character {self.position + 1}")

    def take(self, mark: str) -> bool:
        rest = self.text[self.position :].lstrip()
        if rest.startswith(mark):
            self.position = len(self.text) - len(rest) + 1
        return rest.startswith(mark)

    def sequence(self, depth: int) -> Pipeline:
        if depth > _MAX_NESTING:
            raise self.error("less nesting")
        steps: list[Pass] = []
        while self.text[self.position :].lstrip()[:1] not in ("", ")"):
            steps.append(self.step(depth))
            if not self.take(","):
                break
        return pipeline(*steps)

    def step(self, depth: int) -> Pass:
        match = _HEAD.match(self.text, self.position)
        if match is None:
            raise self.error("the name of a pass, or a closing brace")
        self.position, name = match.end(), match[1]
        pairs = [pair.partition("=") for pair in (match[2] or "").split(",") if pair.strip()]
        options = {key.strip(): item.strip() if equals else "true" for key, equals, item in pairs}
        if name not in ("repeat", "when"):
            return _named(name, options)
        if not self.take("("):
            raise self.error(f"the passes of {name} in parentheses")
        body = self.sequence(depth + 1)
        if not self.take(")"):
            raise self.error("a closing parenthesis")
        if name == "repeat" and options.keys() <= {"max"} and options.get("max", "1").isdecimal():
            return Repeat(body, int(options.get("max", MAX_ROUNDS)))
        if name == "when" and options.keys() in ({"has"}, {"test"}):
            return When(options["has"] if "has" in options else imported(options["test"]), body)
        raise InputError(
            "write repeat(...), repeat{max=N}(...), when{has=Op}(...) or when{test=module:function}(...)"
        )


def _named(name: str, options: dict[str, str]) -> Pass:
    if name == "lower" and options.keys() <= {"fp16"}:
        return lowering_pipeline(fp16=options.get("fp16", "false").lower() in ("true", "1"))
    found = PASSES[name] if name in PASSES else _rules_or_outside_pass(name)
    if options and not isinstance(found, Step):
        raise InputError(f"{name} takes no options")
    return found.with_options(**options) if isinstance(found, Step) else found


def _rules_or_outside_pass(name: str) -> Pass:
    rules, parts = {each.name: each for each in ALL_RULES}, name.split("+")
    if all(":" in each or each in rules for each in parts) and (name in rules or "+" in name):
        return as_pass(RuleSet(*(rules.get(each) or imported(each) for each in parts)), name)
    if ":" in name:
        return as_pass(imported(name), name)
    if entries := entry_points(group=ENTRY_POINT_GROUP, name=name):
        return as_pass(entries[name].load(), name)
    if name.endswith(".py"):
        raise InputError(f"name the pass or rule in that file too, as in {name}:my_rule")
    raise unknown_name("pass", name, [*PASSES, "lower", *outside_pass_names(), *rules])
