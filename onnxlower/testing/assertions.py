"""Tests a pass in one line."""

from __future__ import annotations

from ..api import run
from ..backend import to_proto
from ..frontend import ModelSource
from ..ir import Module
from ..passes import PassLike, Rule
from ..validation import STYLES, draw_feeds
from .cases import Case, module_of
from .generator import generate
from .reduction import reduce
from .subjects import Subject


def assert_preserves(
    passes: str | PassLike,
    model: Module | ModelSource | None = None,
    *,
    changes: bool | None = None,
    count: int = 100,
    seed: int = 0,
) -> None:
    """Assert that passes give a valid model with the same results.

    `model` is a Module, a ModelProto, a path or ONNX text; without one, `count` models are generated.
    `changes` also asserts that the passes do, or do not, change some model. A rule by itself has
    to, unless told otherwise: one that never fires is not tested.
    """
    __tracebackhide__ = True
    subject, declines = Subject(passes), dict[str, None]()
    changes = isinstance(passes, Rule) or None if changes is None else changes
    cases = (generate(f"{seed}.{i}") for i in range(count)) if model is None else [_case(model, seed)]
    changed = compared = False
    for case in cases:
        before = to_proto(case.module).SerializeToString()
        fault, fired = subject.judge(case)
        if fault is not None:
            start = Case(case.module, (fault.feed or case.feeds[0],))
            small = reduce(start, lambda each: subject.judge(each, explain=False)[0] is not None, seconds=20)
            raise AssertionError(
                f"{fault.kind}: {fault.message}\nit fails on\n{small.module}\nwith {small.feeds[0]}"
            )
        if to_proto(case.module).SerializeToString() != before:
            raise AssertionError("the passes changed the module that they were given")
        compared |= bool(fired.pop("(compared)", 0))
        if changes is not None:
            result = run(case.module, passes)
            changed |= not result.module.same_as(case.module)
            declines |= dict.fromkeys(note["text"] for note in result.report.notes)
    if not compared:
        raise AssertionError("no model could be run, so nothing was compared")
    if changes is not None and changed != changes:
        verdict = f"the passes {'changed a' if changed else 'changed no'} model"
        raise AssertionError("\n".join([verdict, *list(declines)[:5]]))


def _case(model: Module | ModelSource, seed: int) -> Case:
    module = module_of(model)
    return Case(
        module,
        tuple(next(draw_feeds(module, style, seed)) for style in STYLES),
    )
