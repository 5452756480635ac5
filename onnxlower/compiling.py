"""The whole job: load, lower, check, validate and write."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from . import api
from .api import Observer, Result, passes_for, run
from .backend import (
    VENDORS,
    BackendHandler,
    BoundExceeded,
    ExecutionError,
    Executor,
    External,
    Feed,
    OnnxRuntime,
    Padding,
    Target,
    atomic_file,
    capabilities,
    claim,
    drafted,
    get_executor,
    get_target,
    installed_runtime,
    serialised,
)
from .frontend import ModelSource, load
from .ir import Declined, InputError, Module, one_command, verify
from .passes import OpsetUnreachable, PassLike, Pipeline, RuleSource, configured, pipeline, rules_from
from .reports import summarise
from .validation import (
    Options,
    Outcome,
    Source,
    Validation,
    after_padding,
    checker_fault,
    compare_models,
    conformed,
    outside_ranges,
    read_inputs,
)

FilePath = str | os.PathLike[str]
Inputs = Feed | FilePath | Sequence[Feed | FilePath]


class CompileError(Exception):
    """The result is not fit to use, so it was not written. `result` and `validation` are there if it got that far."""

    def __init__(
        self, message: str, result: Result | None = None, validation: Validation | None = None
    ) -> None:
        super().__init__(message)
        self.result, self.validation = result, validation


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
    allow_illegal: bool = False,
    validate: bool = True,
    inputs: Inputs = (),
    seed: int = 0,
    executor: str | Executor | None = None,
    timeout: float | None = None,
    repair: bool = False,
    check_each: Literal["verify", "validate"] | None = None,
    external_data: bool = False,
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
    handler = None if target is None else get_target(target)
    backend, by_default = _backend(handler if passes is None and validate else None, executor, repair)
    if repair and not (handler and backend and validate):
        raise InputError("--repair runs the result, so it needs --executor and cannot go with --no-validate")
    converter = _converter(backend, keep_converted)
    # Before the model is read, so that the operators which these files define are typed.
    rules_from(handler.rules if handler else ())
    steps = configured(_steps(handler, passes, fp16, adapt_io, bool(layouts)), rules, disable, opset)
    with ExitStack() as stack:
        module = _opened(model, shapes, dims, fix, layouts, freeze_weights)
        module = module.granting(_without(ranges, fix), assume, exact)
        feeds = _feeds(module, inputs, fix or {})
        require_true_grants(module, feeds)
        claim(Path(output), replaces_model=True)
        claim(None if report is None else Path(report))
        options = Options(
            feeds,
            seed,
            executor=None if by_default else backend,
            timeout=timeout,
            original_file=_file_of(model, module),
        ).for_target(handler)
        options = replace(
            options, real_feeds=True, source=source_of(model, module, shapes, dims, fix, layouts)
        )
        job = _Job(module, steps, options, check_each, before_each, after_each)
        if pad or bounds:
            job.pad(bounds or {})
        result = job.lowered(handler)
        if handler and backend and _is_worth_asking(result, repair, by_default, allow_illegal):
            plainer = [
                configured(pipeline(each), rules, disable, opset)
                for each in _plainer(fp16, adapt_io, bool(layouts))
            ]
            result = job.asked(
                result, handler, backend, plainer, by_default and not repair, f"{output}.denied", progress
            )
        result = result.with_report(replace(result.report, command=command, before=summarise(module)))
        try:
            job.require_fit(result, allow_illegal and not repair)
            draft = stack.enter_context(drafted(result.module, Path(output), external_data))
            result = job.validated(result, draft.file) if validate else result
            converted = _converted(converter, result, draft.file)
        except CompileError as error:
            _save_report(error.result, report)
            raise
        _save_report(result, report)
        _keep(converted, keep_converted, Path(output).stem)
        draft.put()
    return result


def _backend(
    handler: BackendHandler | None, executor: str | Executor | None, repair: bool
) -> tuple[Executor | None, bool]:
    """What runs the result in the place of onnxruntime, and whether that is so only because it is installed."""
    if executor is None:
        runtime = installed_runtime(handler.runtime) if handler else None
        return runtime, runtime is not None
    return (None if executor == OnnxRuntime.name and not repair else get_executor(executor)), False


def _is_worth_asking(result: Result, repair: bool, by_default: bool, allow_illegal: bool) -> bool:
    return repair or (by_default and (result.report.legal or not allow_illegal))


def _plainer(fp16: bool, adapt_io: bool, has_layouts: bool) -> list[str]:
    """The passes that change a model less than lowering does, and still do what the flags ask."""
    asked = [name for name, wanted in (("to-fp16", fp16), ("adapt-io", adapt_io)) if wanted]
    simplest = ["simplify", "choose-layouts", "simplify"] if has_layouts else ["simplify"]
    return [",".join([*simplest, *asked]), ",".join(asked)]


def _converter(backend: Executor | None, folder: FilePath | None) -> External | None:
    if folder is None:
        return None
    if not (isinstance(backend, External) and backend.vendor and backend.vendor.files):
        having = ", ".join(name for name, vendor in VENDORS.items() if vendor.files)
        raise InputError(f"--keep-converted needs an executor that has a converter: {having}")
    if Path(folder).exists() and not Path(folder).is_dir():
        raise InputError(f"--keep-converted needs a folder, which {folder} is not")
    return backend


def _converted(converter: External | None, result: Result, file: Path | None) -> dict[str, bytes]:
    if converter is None:
        return {}
    try:
        with nullcontext(file) if file else serialised(result.module) as model:
            return converter.convert(model)
    except ExecutionError as error:
        raise CompileError(f"the converter of {converter.name} fails: {error}") from None


def _keep(files: Mapping[str, bytes], folder: FilePath | None, stem: str) -> None:
    for suffix, content in files.items():
        assert folder is not None
        Path(folder).mkdir(parents=True, exist_ok=True)
        with atomic_file(Path(folder, stem + suffix)) as file:
            file.write(content)


def _save_report(result: Result | None, path: FilePath | None) -> None:
    if result is not None and path is not None:
        result.report.save(Path(path))


def require_true_grants(module: Module, feeds: Iterable[Feed]) -> None:
    """Raise CompileError if the user's own inputs break what they promised."""
    for feed in feeds:
        if reason := outside_ranges(module, feed):
            raise CompileError(f"the given inputs show that a grant is false: {reason}")


def _steps(
    handler: BackendHandler | None,
    passes: str | PassLike | None,
    fp16: bool,
    adapt_io: bool,
    has_layouts: bool,
) -> Pipeline:
    if passes is None:
        if handler is None:
            raise InputError("give a target to lower for, or passes to run")
        return passes_for(handler, fp16, adapt_io)
    if fp16 or adapt_io:
        raise InputError("with passes of your own, name to-fp16 and adapt-io among them")
    steps = pipeline(passes)
    if has_layouts and "simplify" in map(str, steps):  # so that their Transposes meet those that they cancel
        steps >>= pipeline("choose-layouts,simplify")
    return steps


def _opened(
    model: Module | ModelSource,
    shapes: Mapping[str, Sequence[int]] | None,
    dims: Mapping[str, int] | None,
    fix: Mapping[str, Any] | None,
    layouts: Mapping[str, Any] | None,
    freeze_weights: bool,
) -> Module:
    if not isinstance(model, Module):
        return load(model, shapes, dims, fix=fix, layouts=layouts, freeze_weights=freeze_weights)
    if shapes or dims or fix or layouts or freeze_weights:
        raise InputError(
            "shapes, dims, fix, layouts and freeze_weights apply as a model is read: give them to load"
        )
    return model


def _without(by_input: Mapping[str, Any] | None, fixed: Mapping[str, Any] | None) -> dict[str, Any]:
    """An input that is fixed is no input any more."""
    return {name: item for name, item in (by_input or {}).items() if name not in (fixed or {})}


def _feeds(module: Module, inputs: Inputs, fixed: Mapping[str, Any]) -> list[Feed]:
    given = [inputs] if isinstance(inputs, Mapping | str | os.PathLike) else list(inputs)
    files = [each for each in given if not isinstance(each, Mapping)]
    arrays = [_without(each, fixed) for each in given if isinstance(each, Mapping)]
    return [*read_inputs(module, *files, fixed=fixed), *(conformed(module, each) for each in arrays)]


def _file_of(model: Module | ModelSource, module: Module) -> Path | None:
    """Where it can be, the file itself is the original, so that the importer is held to account too."""
    if isinstance(model, str | os.PathLike) and module.source and Path(model).suffix.lower() == ".onnx":
        return Path(model)
    return None


def source_of(
    model: Module | ModelSource,
    module: Module,
    shapes: Mapping[str, Sequence[int]] | None,
    dims: Mapping[str, int] | None,
    fix: Mapping[str, Any] | None,
    layouts: Mapping[str, Any] | None,
) -> Source | None:
    """For a module that was changed as it was read from a file."""
    if not isinstance(model, str | os.PathLike) or module.source:
        return None
    return Source(Path(model), shapes or {}, dims or {}, fix or {}, layouts or {})


class _Job:
    def __init__(
        self,
        module: Module,
        steps: Pipeline,
        options: Options,
        check_each: str | None,
        before_each: Callable[[str], object] | None,
        after_each: Observer | None,
    ) -> None:
        self.module, self.steps, self.options = module, steps, options
        self.check_each, self.before_each, self.after_each = check_each, before_each, after_each
        self.unpadded: tuple[Module, Options] | None = None

    def pad(self, bounds: Mapping[str, int]) -> None:
        """From here on, the padded module is the one to lower, and to hold the result to."""
        try:
            static = api.pad(self.module, bounds)
            record = Padding.of(static.metadata)
            feeds = [record.pad(each) for each in self.options.feeds if record]
        except Declined as declined:
            raise CompileError("; ".join(filter(None, (declined.reason, declined.hint)))) from None
        except BoundExceeded as error:
            raise CompileError(f"the given inputs show that a bound is false: {error}") from None
        self.unpadded, self.module = (self.module, self.options), static
        self.options = replace(self.options, feeds=feeds, source=None, original_file=None)

    def _padding_validated(self, result: Result) -> Validation | None:
        if self.unpadded is None:
            return None
        original, options = self.unpadded
        options = replace(options, executor=None, other_kernels=False, half_backend=False)
        found = compare_models(original, self.module, options)
        if not found:
            raise CompileError(
                str(found),
                result.with_report(result.report.with_validation(found)),
                replace(found, feed=None),
            )
        return found

    def lowered(self, handler: BackendHandler | None, steps: Pipeline | None = None) -> Result:
        try:
            return run(
                self.module,
                self.steps if steps is None else steps,
                target=handler,
                after_each=self._check,
                before_each=self.before_each,
            )
        except OpsetUnreachable as error:
            raise CompileError(str(error)) from None

    def asked(
        self,
        lowered: Result,
        handler: BackendHandler,
        runtime: Executor,
        plainer: Sequence[Pipeline],
        may_only_compile: bool,
        folder: str,
        progress: Callable[[str], object],
    ) -> Result:
        from .asking import Asker

        vendor = runtime.vendor if isinstance(runtime, External) else None
        compiles_only = may_only_compile and vendor is not None and vendor.simulated
        asker = Asker(self.module, handler, runtime, self.options, compiles_only, progress)
        return asker.best(
            lowered, self.lowered, [partial(self.lowered, handler, each) for each in plainer], folder
        )

    def _check(self, name: str, before: Module, after: Module) -> None:
        if self.after_each:
            self.after_each(name, before, after)
        if self.check_each == "validate":
            found = compare_models(self.module, after, replace(self.options, half_backend=False))
            if found.outcome is Outcome.MISMATCH:
                raise CompileError(f"after {name}: {found}")
        if self.check_each or ":" in name:  # an outside pass is always verified
            try:
                verify(after)
            except InputError as error:
                raise CompileError(f"after {name}: {error}") from None

    def require_fit(self, result: Result, allow_illegal: bool) -> None:
        """All that rules a result out before it is validated."""
        report = result.report
        if not report.legal and not allow_illegal:
            raise CompileError(f"{report.target} refuses {len(report.illegal)} of the result's ops", result)
        original, options = self.unpadded or (self.module, self.options)
        if fault := checker_fault(options.original_file or original, result.module):
            raise CompileError(f"the result fails the ONNX checker: {fault}")
        if report.validation and report.validation["outcome"] != Outcome.MATCH:
            raise CompileError("no form was found that the executor gets right", result)

    def validated(self, result: Result, file: Path | None) -> Result:
        if self.before_each:
            self.before_each("validate")
        padding = self._padding_validated(result)
        if result.report.validation is not None:  # the runtime was asked
            return result
        on_a_backend = self.options.executor is not None
        found = compare_models(
            self.module, result.module, replace(self.options, result_file=None if on_a_backend else file)
        )
        report = result.report.with_validation(after_padding(padding, found) if padding else found)
        if self.options.executor is not None and capabilities(get_executor(self.options.executor)).contained:
            from .asking import what_was_asked

            report = replace(report, asked=what_was_asked(get_executor(self.options.executor)))
        result = result.with_report(report)
        if not found:
            raise CompileError(str(found), result, found)
        return result
