"""Gives a target's runtime the last word: it finds the least change with which that runs a model right."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ..api import Result
from ..backend import BackendHandler, CompilerOf, ExecutionError, Executor, External
from ..ir import HALF, Module, giving_up
from ..learning.prober import with_timeout
from ..learning.repairing import RUNS_IN_A_VALIDATION, repaired
from ..validation import Options, Outcome, Validation, compare_models


@dataclass(frozen=True)
class Asker:
    """With `compiles_only`, a result that the table allows is only compiled, and runs in onnxruntime."""

    original: Module
    handler: BackendHandler
    runtime: Executor
    options: Options
    compiles_only: bool
    progress: Callable[[str], object]

    def best(
        self,
        lowered: Result,
        lower: Callable[[BackendHandler], Result],
        plainer: Sequence[Callable[[], Result]],
        folder: str,
    ) -> Result:
        """`plainer` make ever smaller changes. The report says whether the result is right, and what was asked."""
        simplest, first = None if self.compiles_only else plainer[0](), None
        # Where the table has nothing against the model, lowering only tidies it.
        if lowered.report.legal and (simplest is None or simplest.report.legal):
            if first := self._checked(lowered.module):
                return self._answered(lowered, first, self.compiles_only)
        tried = [lowered.module] if first is not None else []
        for result in _distinct([simplest or plainer[0]()], plainer[1:], tried):
            self.progress(
                f"asking {self.runtime.name} about the model with {result.report.pipeline or 'no change'}"
            )
            if found := self._run(result.module):
                return self._answered(_overruling_the_table(result), found, compiled=False)
        executor = (
            CompilerOf(self.runtime)
            if isinstance(self.runtime, External) and self.compiles_only
            else self.runtime
        )
        known = partial(_once, lowered, self.handler, lower)
        result, validation = repaired(
            self.handler,
            executor,
            known,
            lambda module: first if first is not None and module is lowered.module else self._checked(module),
            self.options,
            folder,
            self.progress,
        )
        return result if validation is None else self._answered(result, validation, self.compiles_only)

    def _checked(self, result: Module) -> Validation:
        if not (self.compiles_only and isinstance(self.runtime, External)):
            return self._run(result)
        try:
            CompilerOf(self.runtime).compile(result)
        except ExecutionError as error:
            return Validation(Outcome.NOT_PROVEN, cause=f"the compiler refuses the result: {error}")
        return compare_models(self.original, result, replace(self.options, executor=None))

    def _run(self, result: Module) -> Validation:
        seconds = self.options.timeout
        options = replace(
            self.options,
            executor=with_timeout(self.runtime, seconds),
            timeout=seconds and RUNS_IN_A_VALIDATION * seconds,
            styles=["plain"] if self.compiles_only else None,
            locates=False,
        )
        original = giving_up(self.original, [HALF]) if self.handler.half_precision else self.original
        return compare_models(original, result, options)

    def _answered(self, result: Result, validation: Validation, compiled: bool) -> Result:
        report = result.report.with_validation(validation)
        return result.with_report(replace(report, asked=what_was_asked(self.runtime, compiled)))


def what_was_asked(runtime: Executor, compiled: bool = False) -> dict[str, str]:
    return {
        "runtime": getattr(runtime, "version", "") or runtime.name,
        "to": "compile" if compiled else "run",
    }


def _distinct(
    made: list[Result], others: Sequence[Callable[[], Result]], tried: list[Module]
) -> Iterator[Result]:
    for result in (each for group in (made, (make() for make in others)) for each in group):
        if not any(map(result.module.same_as, tried)):
            tried.append(result.module)
            yield result


def _once(
    lowered: Result, base: BackendHandler, lower: Callable[[BackendHandler], Result], handler: BackendHandler
) -> Result:
    return lowered if handler is base else lower(handler)


def _overruling_the_table(result: Result) -> Result:
    report = result.report
    if report.legal:
        return result
    codes = ", ".join(dict.fromkeys(each.op for each in report.illegal))
    note = {
        "topic": "overruled",
        "text": f"it refuses {len(report.illegal)} of the nodes ({codes}), but the runtime runs them right",
    }
    return result.with_report(replace(report, illegal=[], pieces=[], dynamic=[], notes=[*report.notes, note]))
