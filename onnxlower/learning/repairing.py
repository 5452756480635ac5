"""Lowers a model again and again, each time without a form that the backend got wrong."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from .. import api
from ..backend import BackendHandler, Denying, ExecutionError, Executor, Feed, Target, get_target
from ..ir import HALF, PLAIN, Module, giving_up
from ..testing.cases import Case
from ..validation import (
    STYLES,
    Options,
    Validation,
    as_feeds,
    compare_models,
    conformed,
    draw_feeds,
)
from .diagnosis import Diagnosis, diagnose
from .operator_search import OperatorSearch
from .prober import Prober, expected, with_timeout
from .probes import Probe, ProbeSpace
from .writing import deny_lines

MAX_ROUNDS = 40  # each denies one form; a backend with more faults than that needs `learn`
_SHRINKING_SECONDS = 600  # for one reproducer, since each step of the reduction runs the backend
_RUNS_IN_A_VALIDATION = 30  # about; `timeout` is for one


def repair(
    module: Module,
    target: Target,
    executor: str | Executor,
    *,
    inputs: Feed | Sequence[Feed] | None = None,
    seed: int = 0,
    folder: str | os.PathLike[str] | None = None,
    **options: Any,
) -> api.Result:
    """Lower a module until the backend runs it right. `options` are those of `lower`.

    The report has the last validation, which is a match if it succeeded, and in `denied` each form that it
    had to avoid. Their reproducers are saved in `folder`.
    """
    return repaired(
        module,
        get_target(target),
        executor,
        lambda handler: api.lower(module, handler, **options),
        inputs,
        seed,
        folder,
    )


def repaired(
    module: Module,
    target: BackendHandler,
    executor: str | Executor,
    lower: Callable[[BackendHandler], api.Result],
    inputs: Feed | Sequence[Feed] | None,
    seed: int,
    folder: str | os.PathLike[str] | None,
    timeout: float | None = None,
) -> api.Result:
    prober, findings = Prober(with_timeout(executor, timeout), seconds=timeout), list[Diagnosis]()
    prober.half |= target.half_precision
    original = giving_up(module, [HALF]) if prober.half else module
    seconds = timeout and _RUNS_IN_A_VALIDATION * timeout
    options = Options(as_feeds(inputs), seed, executor=prober.executor, timeout=seconds, locates=False)
    while True:
        handler = Denying(target, [(each.code, each.denial) for each in findings])
        result, validation = lower(handler), None
        if not result.report.legal:
            break
        validation = compare_models(original, result.module, options)
        if (
            validation
            or len(findings) == MAX_ROUNDS
            or (feed := _telling_feed(result.module, validation, inputs, seed)) is None
        ):
            break
        found = diagnose(
            Case(result.module, (feed,)),
            prober,
            handler,
            _searches(prober, handler, result.module),
            _SHRINKING_SECONDS,
        )
        prober.confirm()
        if found is None or (found.code, found.denial) in handler.denied:
            break
        findings.append(found)
    denied = [_record(each, number, folder, prober.executor.name) for number, each in enumerate(findings, 1)]
    report = replace(result.report, denied=denied)
    return result.with_report(report if validation is None else report.with_validation(validation))


def _telling_feed(
    result: Module, validation: Validation, inputs: Feed | Sequence[Feed] | None, seed: int
) -> Feed | None:
    """The one that differs, or any on which the model runs, if the backend refuses it whole."""
    if validation.feed is not None:
        return validation.feed
    given = as_feeds(inputs)
    feeds = [conformed(result, each) for each in given] if given else draw_feeds(result, STYLES[0], seed)
    try:
        return next((each for each in feeds if expected(result, each) is not None), None)
    except ExecutionError:
        return None


def _searches(prober: Prober, handler: BackendHandler, module: Module) -> Callable[[str], OperatorSearch]:
    """Only forms that the target still allows are worth a probe."""

    def admits(probe: Probe) -> bool:
        return not any(handler.refusals(probe.op, probe))

    bounds = ProbeSpace((module.opset, module.opset), handler.layout, PLAIN)
    return lambda code: OperatorSearch(code, prober, bounds, admits)


def _record(
    finding: Diagnosis, number: int, folder: str | os.PathLike[str] | None, executor: str
) -> dict[str, str]:
    place = None if folder is None else Path(folder, f"{number}-{finding.code}")
    if place:
        kind = "wrong" if finding.verdict.result == "wrong results" else "crash"
        finding.case.save(place, ["--executor", executor], kind=kind, message=finding.verdict.message)
    return {
        "op": finding.code,
        "when": str(finding.denial),
        "result": str(finding.verdict.result),
        "message": finding.verdict.message,
        "model": str(finding.case.module),
        "reproducer": str(place or ""),
        "lines": deny_lines(finding.code, finding.denial),
    }
