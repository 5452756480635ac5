"""Quantizes a job's result, and holds that to account."""

from __future__ import annotations

from copy import copy
from dataclasses import replace
from typing import Any

from ..api import Result, check
from ..backend import BackendHandler, CompilerOf, ExecutionError, Executor, External, capabilities
from ..ir import Declined, Module
from ..validation import Options, compare_models
from .job import CompileError, Job

_FEEDS_VALIDATED = 8  # of a calibration set, which may have thousands
_LEAST_DECIBELS = 6  # below which the noise is over half the signal
_LEAST_SAME = 0.5  # of the integers in an output


def quantized_result(
    job: Job,
    lowered: Result,
    handler: BackendHandler,
    runtime: Executor | None,
    by_default: bool,
    validate: bool,
) -> Result:
    """The float model is validated as any other. What the quantizers then cost is measured."""
    from ..quantizing import quantized

    assert job.settings.quantize
    if validate:
        lowered = _on_few_feeds(job).validated(lowered, None)
    try:
        made = quantized(
            job.module,
            lowered.module,
            handler,
            job.settings.quantize,
            job.options.feeds,
            job.settings.keep_float,
        )
    except Declined as declined:
        raise CompileError(declined.reason) from None
    except ExecutionError as error:
        raise CompileError(f"it cannot be calibrated: {error}") from None
    checked = check(made.module, handler)
    new = {name: getattr(checked, name) for name in ("after", "illegal", "pieces")}
    report = replace(lowered.report, **new, quantization=made.record, spared=made.spared)
    result = replace(lowered, module=made.module).with_report(report)
    job.require_fit(result, allow_illegal=not lowered.report.legal)
    if validate and (lost := next(filter(_is_drowned, made.record["outputs"]), None)):
        advice = "spare the worst layers with --keep-float, or take int16"
        raise CompileError(f"output {lost['name']!r} is mostly noise once it is quantized; {advice}", result)
    return _asked(result, runtime, by_default, _on_few_feeds(job).options) if runtime else result


def _on_few_feeds(job: Job) -> Job:
    def thinned(options: Options) -> Options:
        return replace(
            options, executor=None, feeds=options.feeds[:: (len(options.feeds) - 1) // _FEEDS_VALIDATED + 1]
        )

    other = copy(job)
    other.options, other.unpadded = (
        thinned(job.options),
        job.unpadded and (job.unpadded[0], thinned(job.unpadded[1])),
    )
    return other


def _is_drowned(output: dict[str, Any]) -> bool:
    return bool(
        output.get("decibels", _LEAST_DECIBELS) < _LEAST_DECIBELS or output.get("same", 1) < _LEAST_SAME
    )


def _asked(result: Result, runtime: Executor, by_default: bool, options: Options) -> Result:
    """The runtime has to give what the quantized model gives in onnxruntime."""
    from .asking import what_was_asked

    compiles_only = by_default and capabilities(runtime).simulated
    if fault := _objection(result.module, runtime, compiles_only, options):
        raise CompileError(f"the quantized model is not right on {runtime.name}: {fault}")
    return result.with_report(replace(result.report, asked=what_was_asked(runtime, compiles_only)))


def _objection(module: Module, runtime: Executor, compiles_only: bool, options: Options) -> str:
    if not (compiles_only and isinstance(runtime, External)):
        found = compare_models(
            module, module, replace(options, executor=runtime, source=None, original_file=None)
        )
        return "" if found else str(found)
    try:
        CompilerOf(runtime).compile(module)
    except ExecutionError as error:
        return str(error)
    return ""


def with_nodes_to_spare(job: Job, result: Result) -> Result:
    """For a result that is prepared for someone else's quantizer."""
    if "prepare-quantization" not in map(str, result._passes):
        return result
    from ..quantizing import for_another_quantizer

    try:
        spared = for_another_quantizer(job.module, result.module, job.options.feeds)
    except ExecutionError as error:
        raise CompileError(f"it cannot be calibrated: {error}") from None
    return result.with_report(replace(result.report, spared=spared))
