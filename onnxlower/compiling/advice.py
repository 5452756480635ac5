"""Tries the flags that a refusal suggests, so that only those which help are passed on."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from .. import api
from ..backend import BackendHandler, edge_adapters
from ..ir import ASSUMPTIONS, Declined, InputError, Module, flag
from ..passes import OpsetUnreachable
from ..reports import ON_THE_HOST, Leftover, Report
from .settings import Settings

_ROUNDS = 4  # one flag may bring the need for another to light
_NARROW = (1, 15)  # stands for bounds that only the user knows
_LEANER = 0.9  # times the ops, at which frozen weights are worth a note


@dataclass(frozen=True)
class _Remedy:
    words: str  # as a hint spells it
    apply: Callable[[Settings], Settings]
    is_whole: bool = True  # or the user has to fill something in


def _remedies(module: Module) -> Iterator[_Remedy]:
    """Those that are the least welcome come first."""
    for name in (value.name for value in module.graph.inputs):
        yield _bounding(name)
    yield from map(_assuming, ASSUMPTIONS)
    yield _Remedy("--fp16", lambda each: replace(each, fp16=True))
    yield _Remedy("drop --exact", lambda each: replace(each, exact=False))
    yield _Remedy("--pad", lambda each: replace(each, pad=True))
    yield _Remedy("--adapt-io", lambda each: replace(each, adapt_io=True))
    yield _FREEZING


def _bounding(name: str) -> _Remedy:
    words = flag("--range", f"{name}=LO:HI")
    return _Remedy(words, lambda each: replace(each, ranges={**each.ranges, name: _NARROW}), is_whole=False)


def _assuming(fact: str) -> _Remedy:
    return _Remedy(f"--assume {fact}", lambda each: replace(each, assume=(*each.assume, fact)))


_FREEZING = _Remedy("--freeze-weights", lambda each: replace(each, freeze_weights=True))


class _Trials:
    def __init__(self, settings: Settings, handler: BackendHandler) -> None:
        self.settings, self.handler = settings, handler

    def settings_with(self, remedies: Sequence[_Remedy]) -> Settings:
        settings = self.settings
        for each in remedies:
            settings = each.apply(settings)
        return settings

    def __call__(self, remedies: Sequence[_Remedy]) -> api.Result | None:
        try:
            settings = self.settings_with(remedies)
            module = settings.opened()
            module = api.pad(module, settings.bounds) if settings.padded else module
            return api.run(module, settings.steps(self.handler), target=self.handler)
        except (Declined, InputError, OpsetUnreachable):
            return None


def _suggestions(result: api.Result) -> str:
    hints = [each["hint"] for left in result.report.illegal for each in left.declines]
    hints += [left.next_step for left in result.report.illegal]
    entering, leaving = edge_adapters(result.module.graph, lambda op: op.code in ("Cast", "Reshape"))
    if {op.code for op in entering | leaving} & {left.op for left in result.report.illegal}:
        hints.append("--adapt-io")
    if result.module.graph.defaults:
        hints.append(_FREEZING.words)
    return "\n".join(hints)


def advised(
    result: api.Result,
    settings: Settings,
    handler: BackendHandler,
    some_may_stay: bool,
    succeeds: Callable[[Settings], bool] = bool,
) -> api.Result:
    """A hint stays if it leads to a legal model that `succeeds`. If `some_may_stay`, it need only mend its own node."""
    trials, known = _Trials(settings, handler), list(_remedies(result._original))
    if result.report.legal:
        return _with_frozen_weights_tried(result, trials)
    chosen, best = list[_Remedy](), result
    for _ in range(_ROUNDS):
        suggested = _suggestions(best)
        more = [each for each in known if each in chosen or each.words in suggested]
        if best.report.legal or more == chosen or not (tried := trials(more)):
            break
        chosen, best = more, tried
    needed = _needed(chosen, trials) if best.report.legal and not some_may_stay else []
    if needed and all(each.is_whole for each in needed) and not succeeds(trials.settings_with(needed)):
        needed = []
    staying = {left.source for left in best.report.illegal}
    illegal = [
        _with_hints(left, known, chosen if some_may_stay and left.source not in staying else needed)
        for left in result.report.illegal
    ]
    return result.with_report(
        replace(result.report, illegal=illegal, remedies=[each.words for each in needed])
    )


def _needed(chosen: list[_Remedy], trials: _Trials) -> list[_Remedy]:
    for each in tuple(chosen):
        rest = [other for other in chosen if other is not each]
        if rest and (tried := trials(rest)) and tried.report.legal:
            chosen = rest
    return chosen


def _with_hints(left: Leftover, known: Sequence[_Remedy], helpful: Sequence[_Remedy]) -> Leftover:
    def kept(hint: str) -> str:
        named = [each for each in known if each.words in hint]
        return hint if not named or "--shape" in hint or any(each in helpful for each in named) else ""

    step = kept(left.next_step) if left.next_step != ON_THE_HOST else ""
    if not step and helpful:
        step = f"try {' '.join(each.words for each in helpful)}".replace("try drop", "drop")
    declines = [each | {"hint": kept(each["hint"])} for each in left.declines]
    return replace(left, declines=declines, next_step=step or ON_THE_HOST)


def _with_frozen_weights_tried(result: api.Result, trials: _Trials) -> api.Result:
    frozen = trials([_FREEZING]) if (count := len(result.module.graph.defaults)) else None
    if not (frozen and frozen.report.legal):
        return result
    now, then = (_op_count(each.report) for each in (result, frozen))
    if then > _LEANER * now:
        return result
    text = f"{count} inputs have defaults, so they are no constants; {_FREEZING.words} leaves {then} ops, not {now}"
    return result.with_report(
        replace(result.report, notes=[*result.report.notes, {"topic": "advice", "text": text}])
    )


def _op_count(report: Report) -> int:
    return sum(report.after.ops.values())
