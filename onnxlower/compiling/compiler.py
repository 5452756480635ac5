"""`compile`, which is the command of that name, and `opt`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from ..api import Observer, Result
from ..backend import (
    BackendHandler,
    Executor,
    OnnxRuntime,
    Target,
    claim,
    drafted,
    get_executor,
    get_target,
    installed_runtime,
)
from ..frontend import ModelSource
from ..ir import InputError, Module, Op, one_command
from ..passes import PassLike, RuleSource, rules_from
from ..reports import summarise
from ..validation import Options
from .advice import advised
from .converting import Conversion
from .job import CompileError, Job, Watching
from .quantization import quantized_result, with_nodes_to_spare
from .settings import FilePath, Inputs, Settings


@one_command()
def compile(
    model: Module | ModelSource,
    output: FilePath,
    *,
    target: Target | None = None,
    passes: str | PassLike | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int] | None = None,
    fix: Mapping[str, Any] | None = None,
    layouts: Mapping[str, Any] | None = None,
    freeze_weights: bool = False,
    pad: bool = False,
    bounds: Mapping[str, int] | None = None,
    ranges: Mapping[str, tuple[float, float]] | None = None,
    assume: Iterable[str] = (),
    exact: bool = False,
    fp16: bool = False,
    adapt_io: bool = False,
    opset: int | None = None,
    rules: RuleSource | Iterable[RuleSource] = (),
    disable: Iterable[str] = (),
    quantize: Literal["int8", "int16"] | None = None,
    keep_float: Iterable[str] = (),
    allow_illegal: bool = False,
    validate: bool = True,
    inputs: Inputs = (),
    seed: int = 0,
    executor: str | Executor | None = None,
    timeout: float | None = None,
    repair: bool = False,
    check_each: Literal["verify", "validate"] | None = None,
    external_data: bool = False,
    share_weights: FilePath | None = None,
    keep_converted: FilePath | None = None,
    report: FilePath | None = None,
    command: str = "",
    before_each: Callable[[str], object] | None = None,
    after_each: Observer | None = None,
    progress: Callable[[str], object] = len,
) -> Result:
    """Lower a model for `target`, validate the result, and write it to `output`, as `onnxlower compile` does.

    The arguments stand for its flags. `passes` take the place of the lowering pipeline, as in `onnxlower opt`.
    `inputs` are feeds or files of them, `command` is recorded in the report, and `progress` hears of each step of a repair.
    It raises CompileError, and writes only the report, where the command exits with status 1.
    """
    settings = Settings(
        model, passes, dict(shapes or {}), dict(dims or {}), dict(fix or {}), dict(layouts or {}), freeze_weights,
        pad, dict(bounds or {}), dict(ranges or {}), _words(assume), exact, fp16, adapt_io,
        opset, rules, _words(disable), quantize, _words(keep_float),
    )  # fmt: skip
    handler = None if target is None else get_target(target)
    backend, by_default = _backend(handler if passes is None and validate else None, executor, repair)
    if repair and not (handler and backend and validate):
        raise InputError("--repair runs the result, so it needs --executor and cannot go with --no-validate")
    conversion = Conversion(backend, keep_converted)
    options = Options(seed=seed, executor=None if by_default else backend, timeout=timeout).for_target(
        handler
    )
    watching = Watching(check_each, before_each, after_each, progress)
    goal = _Goal(handler, backend, by_default, repair, allow_illegal and not repair, f"{output}.denied")
    with ExitStack() as stack:
        job, module = _begun(settings, handler, inputs, options, watching)
        claim(Path(output), replaces_model=True)
        claim(None if report is None else Path(report))
        result = goal.lowered(job)
        result = result.with_report(replace(result.report, command=command, before=summarise(module)))
        try:
            result = goal.finished(job, result, validate)
            draft = stack.enter_context(
                drafted(result.module, Path(output), external_data, shared=share_weights)
            )
            result = job.validated(result, draft.file) if validate else result
            converted = conversion.files(result.module, draft.file)
        except CompileError as error:
            failed = error.result or result
            _save_report(failed.with_report(replace(failed.report, failure=str(error))), report)
            raise
        _save_report(result, report)
        conversion.keep(converted, Path(output).stem)
        draft.put()
    return result


def _words(given: Iterable[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def _backend(
    handler: BackendHandler | None, executor: str | Executor | None, repair: bool
) -> tuple[Executor | None, bool]:
    """What runs the result in the place of onnxruntime, and whether that is so only because it is installed."""
    if executor is None:
        runtime = installed_runtime(handler.runtime) if handler else None
        return runtime, runtime is not None
    return (None if executor == OnnxRuntime.name and not repair else get_executor(executor)), False


def _begun(
    settings: Settings, handler: BackendHandler | None, inputs: Inputs, options: Options, watching: Watching
) -> tuple[Job, Module]:
    """With the module as it was read."""
    # Before the model is read, so that the operators which files of rules define are typed.
    rules_from(handler.rules if handler else ())
    settings.steps(handler)
    module = settings.opened()
    feeds = settings.feeds(module, inputs)
    if settings.quantize and not feeds:
        raise InputError("--quantize calibrates on real data: give --inputs")
    if settings.quantize and (found := next(filter(_rounds_activations, module.graph.walk()), None)):
        raise InputError(
            f"the model is quantized already, as by {found.code} {found.label!r}: drop --quantize"
        )
    if (pinned := settings.pinned(module, feeds, handler)) is not settings:
        shapes = (
            f"{name!r} to {list(shape)}"
            for name, shape in pinned.shapes.items()
            if name not in settings.shapes
        )
        watching.progress(f"the given inputs pin {', '.join(shapes)}")
        module = pinned.opened()
    return Job(pinned, module, replace(options, feeds=feeds), watching), module


def _rounds_activations(op: Op) -> bool:
    return op.code == "QuantizeLinear" and op.input.tensor is None


@dataclass(frozen=True)
class _Goal:
    """Who has to accept the result."""

    handler: BackendHandler | None
    runtime: Executor | None
    by_default: bool  # the runtime was not named, but is installed
    repair: bool
    allow_illegal: bool
    folder: str  # for what a repair finds

    def lowered(self, job: Job) -> Result:
        result = self._asked(job)
        if self.handler is None or job.settings.passes is not None:
            return result
        return advised(
            result, job.settings, self.handler, self.allow_illegal, lambda other: self._succeeds(job, other)
        )

    def _asked(self, job: Job) -> Result:
        result = job.lowered(self.handler)
        if (later := job.settings.with_quantizers_opset(result.module)) is not job.settings:
            job.settings = later
            result = job.lowered(self.handler)
        by_default = (
            self.by_default and not job.settings.quantize and (result.report.legal or not self.allow_illegal)
        )
        if self.handler and self.runtime and (self.repair or by_default):
            return job.asked(
                result, self.handler, self.runtime, self.by_default and not self.repair, self.folder
            )
        return result

    def _succeeds(self, job: Job, settings: Settings) -> bool:
        """For settings with which the table is content."""
        if not (self.runtime and (self.by_default or self.repair)):
            return True
        module = settings.opened()
        feeds = [
            {v.name: feed[v.name] for v in module.graph.inputs if v.name in feed} for feed in job.given.feeds
        ]
        try:
            trial = Job(settings, module, replace(job.given, feeds=feeds), Watching())
            with TemporaryDirectory() as folder:
                trial.require_fit(replace(self, folder=folder)._asked(trial), allow_illegal=False)
        except CompileError:
            return False
        return True

    def finished(self, job: Job, result: Result, validate: bool) -> Result:
        job.require_fit(result, self.allow_illegal)
        if self.handler and job.settings.quantize:
            return quantized_result(
                job, result, self.handler, self.runtime if validate else None, self.by_default, validate
            )
        return with_nodes_to_spare(job, result)


def _save_report(result: Result, path: FilePath | None) -> None:
    if path is not None:
        result.report.save(Path(path))
