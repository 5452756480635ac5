"""The steps from a module to a result that is fit to use."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from .. import api
from ..api import Observer, Result
from ..backend import (
    BackendHandler,
    BoundExceeded,
    Executor,
    Feed,
    Padding,
    capabilities,
    get_executor,
)
from ..ir import Declined, InputError, Module, verify
from ..passes import OpsetUnreachable, Pipeline, decomposed, illegal_ops, rules_from
from ..validation import (
    Options,
    Outcome,
    Validation,
    after_padding,
    checker_fault,
    compare_models,
    outside_ranges,
)
from .settings import Settings


class CompileError(Exception):
    """The result is not fit to use, so it was not written. `result` and `validation` are there if it got that far."""

    def __init__(
        self, message: str, result: Result | None = None, validation: Validation | None = None
    ) -> None:
        super().__init__(message)
        self.result, self.validation = result, validation


def require_true_grants(module: Module, feeds: Iterable[Feed]) -> None:
    """Raise CompileError if the user's own inputs break what they promised."""
    for feed in feeds:
        if reason := outside_ranges(module, feed):
            raise CompileError(f"the given inputs show that a grant is false: {reason}")


@dataclass(frozen=True)
class Watching:
    check_each: str | None = None
    before_each: Callable[[str], object] | None = None
    after_each: Observer | None = None
    progress: Callable[[str], object] = len


class Job:
    """`options` say how to validate, and have the user's feeds."""

    def __init__(self, settings: Settings, module: Module, options: Options, watching: Watching) -> None:
        require_true_grants(module, options.feeds)
        self.settings, self.module, self.given, self.watching = settings, module, options, watching
        self.options = replace(
            options,
            original_file=settings.original_file(module),
            real_feeds=True,
            source=settings.source(module),
        )
        self.unpadded: tuple[Module, Options] | None = None
        if settings.padded:
            self._pad()

    def _pad(self) -> None:
        """From here on, the padded module is the one to lower, and to hold the result to."""
        try:
            static = api.pad(self.module, self.settings.bounds)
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
            return api.run(
                self.module,
                self.settings.steps(handler) if steps is None else steps,
                target=handler,
                after_each=self._check,
                before_each=self.watching.before_each,
                inputs=self.options.feeds,
            )
        except OpsetUnreachable as error:
            raise CompileError(str(error)) from None

    def asked(
        self, lowered: Result, handler: BackendHandler, runtime: Executor, may_only_compile: bool, folder: str
    ) -> Result:
        from .asking import Asker

        compiles_only = may_only_compile and capabilities(runtime).simulated
        asker = Asker(self.module, handler, runtime, self.options, compiles_only, self.watching.progress)
        plainer = [partial(self.lowered, handler, each) for each in self.settings.plainer()]
        return asker.best(lowered, self.lowered, plainer, folder)

    def _check(self, name: str, before: Module, after: Module) -> None:
        if self.watching.after_each:
            self.watching.after_each(name, before, after)
        if self.watching.check_each == "validate":
            found = compare_models(self.module, after, replace(self.options, half_backend=False))
            if found.outcome is Outcome.MISMATCH:
                raise CompileError(f"after {name}: {found}")
        if self.watching.check_each or ":" in name:  # an outside pass is always verified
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

    def _by_the_users_rules(self, result: Result, options: Options) -> Validation | None:
        """An operator that nothing can run has no other definition than the rule which lowers it."""
        unknown = {op.code for op in self.module.graph.walk() if op.is_unknown} - set(
            result.module.op_counts()
        )
        if not unknown:
            return None
        run = result._run.trial(self.module)
        run.own_rules = (*run.own_rules, *rules_from(run.handler.rules if run.handler else ()))
        defined = decomposed(self.module, run, lambda op: op.code in unknown)
        found = compare_models(defined, result.module, replace(options, original_file=None, source=None))
        note = f"{', '.join(sorted(unknown))}: nothing can run it, so your rule is taken for its definition"
        return replace(found, set_aside=(*found.set_aside, note))

    def validated(self, result: Result, file: Path | None) -> Result:
        if self.watching.before_each:
            self.watching.before_each("validate")
        padding = self._padding_validated(result) if result.report.quantization is None else None
        if result.report.validation is not None:  # the runtime was asked, or the float model validated
            return result
        options = replace(self.options, result_file=None if self.options.executor is not None else file)
        if options.half_backend and not result.report.legal and (handler := result._run.handler):
            hosted = (value for each in illegal_ops(result.module, handler) for value in each.op.results)
            options = replace(options, hosted=frozenset(hosted))
        found = compare_models(self.module, result.module, options)
        if found.outcome is Outcome.NOT_PROVEN:
            again = self._by_the_users_rules(result, options)
            found = found if again is None else again
        report = result.report.with_validation(after_padding(padding, found) if padding else found)
        if self.options.executor is not None and capabilities(get_executor(self.options.executor)).contained:
            from .asking import what_was_asked

            report = replace(report, asked=what_was_asked(get_executor(self.options.executor)))
        result = result.with_report(report)
        if not found:
            raise CompileError(str(found), result, found)
        return result
