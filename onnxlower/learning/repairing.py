"""Lowers a model again and again, each time without a form that the backend got wrong."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomlkit

from .. import api
from ..backend import (
    BUILT_IN_FOLDER,
    BackendHandler,
    Denying,
    ExecutionError,
    Executor,
    Feed,
    TableHandler,
    Target,
    adapt,
    atomic_file,
    get_target,
    io_recipe,
)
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
from .diagnosis import Diagnosis, diagnose, narrowed
from .operator_search import OperatorSearch
from .prober import Prober, expected, with_timeout
from .probes import Probe, ProbeSpace
from .writing import deny_lines

MAX_ROUNDS = 40  # each denies one form; a backend with more faults than that needs `learn`
_SHRINKING_SECONDS = 600  # for one reproducer, since each step of the reduction runs the backend
RUNS_IN_A_VALIDATION = 30  # about; `timeout` is for one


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
    handler, runtime = get_target(target), with_timeout(executor, None)
    original = giving_up(module, [HALF]) if handler.half_precision else module
    checking = Options(as_feeds(inputs), seed, executor=runtime, locates=False)
    result, validation = repaired(
        handler,
        runtime,
        lambda denying: api.lower(module, denying, **options),
        lambda lowered: compare_models(original, lowered, checking),
        checking,
        folder,
    )
    return result if validation is None else result.with_report(result.report.with_validation(validation))


def repaired(
    target: BackendHandler,
    executor: Executor,
    lower: Callable[[BackendHandler], api.Result],
    validate: Callable[[Module], Validation],
    options: Options,
    folder: str | os.PathLike[str] | None,
    progress: Callable[[str], object] = len,
) -> tuple[api.Result, Validation | None]:
    """The last result, and its validation if it is legal."""
    prober, findings = (
        Prober(with_timeout(executor, options.timeout), seconds=options.timeout),
        list[Diagnosis](),
    )
    prober.half |= target.half_precision
    while True:
        denied = [(each.code, each.denial) for each in findings]
        handler = Denying(target, denied) if denied else target
        result = lower(handler)
        validation = validate(result.module) if result.report.legal else None
        if validation is None or validation or len(findings) == MAX_ROUNDS:
            break
        if (feed := _telling_feed(result.module, validation, options)) is None:
            break
        progress(f"repair {len(findings) + 1}: looking for the cause of this: {validation.cause}")
        case, searches = Case(result.module, (feed,)), _searches(prober, handler, result.module)
        found = diagnose(case, prober, handler, searches, _SHRINKING_SECONDS)
        prober.confirm()
        if found is None or ((found := narrowed(found)).code, found.denial) in denied:
            break
        progress(f"repair {len(findings) + 1}: lowering again without {found.code} when {found.denial}")
        findings.append(found)
    records = [_record(each, number, folder, prober.executor.name) for number, each in enumerate(findings, 1)]
    report = replace(result.report, denied=records, repaired_target=_kept(target, findings, folder))
    return result.with_report(report), validation


def _kept(
    target: BackendHandler, findings: Sequence[Diagnosis], folder: str | os.PathLike[str] | None
) -> str:
    """Write a target file with the findings, for the next model."""
    if not findings or folder is None or not isinstance(target, TableHandler) or target.file is None:
        return ""
    base = target.name if target.file.parent == BUILT_IN_FOLDER.resolve() else str(target.file)
    header = {"format": 1, "name": target.name, "extends": base} | (
        {"runtime": target.runtime} if target.runtime else {}
    )
    denials = [deny_lines(each.code, each.denial) for each in findings]
    path = Path(folder, "target.toml")
    if target.file == path.resolve():  # it is the file of an earlier repair
        parts = [path.read_text(encoding="utf-8"), *denials]
        path = path.with_name(f"target-{hashlib.sha256(''.join(parts).encode()).hexdigest()[:6]}.toml")
    else:
        parts = [tomlkit.dumps(header), *denials]
    with atomic_file(path) as file:
        file.write("\n".join(parts).encode())
    return str(path)


def _telling_feed(result: Module, validation: Validation, options: Options) -> Feed | None:
    """The one that differs, or any on which the model runs, if the backend refuses it whole."""
    given, recipe = [validation.feed] if validation.feed is not None else options.feeds, io_recipe(result)
    feeds: Iterable[Feed] = draw_feeds(result, STYLES[0], options.seed)
    if given:
        feeds = [conformed(result, adapt(recipe["inputs"], each) if recipe else each) for each in given]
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
