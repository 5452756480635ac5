"""The two models under comparison, loaded and behind one interface."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from onnxlower.backend import (
    ExecutionError,
    Executor,
    Feed,
    Runner,
    capabilities,
    get_executor,
    misevaluated,
    newest_loaded_opset,
    opened,
)
from onnxlower.ir import OPAQUE, Module, Op, is_seeded

from .bounds.instrument import half_results, rounding_each_op
from .interfaces import Incompatible, Interface
from .options import Options
from .timeout import Doing, Timeout


class Refused(ExecutionError):
    """A feed on which the original runs cannot be judged, so no other feed makes up for it."""


class NoKernel(ExecutionError):
    """onnxruntime cannot run the result, which need not be the result's fault."""


class Session:
    """Raises ExecutionError if nothing can be learnt, as when the original does not load."""

    def __init__(
        self, original: Module, result: Module, stack: ExitStack, options: Options, clock: Timeout
    ) -> None:
        self.original, self.result, self.stack, self.options, self.clock = (
            original,
            result,
            stack,
            options,
            clock,
        )
        self.names = [port.name for port in original.graph.ports]
        self.interface = Interface(original, result)
        self.seeded = any(is_seeded(op) for each in (original, result) for op in each.graph.ops)
        try:
            self.baseline, self.run_original = self._original_loaded()
        except ExecutionError as error:
            raise ExecutionError(f"the original does not load: {error}") from None
        # Another executor may simply lack what the baseline has.
        self.may_lack_kernels = (
            options.executor is not None and get_executor(options.executor).name != self.baseline.name
        )
        executor, self._runners = self._result_loaded()
        self.executors = " and ".join(dict.fromkeys([self.baseline.name, executor.name]))
        self.unreliable = why_unreliable(original, self.baseline, options.baseline) or why_unreliable(
            result, executor, options.executor
        )

    def _original_loaded(self) -> tuple[Executor, Runner]:
        choices = [self.options.baseline] if self.options.baseline else ["onnxruntime", "reference"]
        return self._first_to_load(self.original, self.options.original_file, choices)

    def _result_loaded(self) -> tuple[Executor, list[Runner]]:
        """It may have onnx.reference only where the original needs it, or for an opset that is too new."""
        original, result, asked = self.original, self.result, self.options.executor
        choices, models = [asked or "onnxruntime"], [(result, self.options.result_file)]
        if not asked and (is_too_new(original, result) or capabilities(self.baseline).is_reference):
            choices.append("reference")
        if rounded := not asked and is_narrowed(original, result, self.options):
            models.append((rounding_each_op(result), None))
        try:
            with self.clock.doing(Doing.RESULT):
                loaded = [self._first_to_load(*each, choices) for each in models]
        except ExecutionError as error:
            raise self._failure("does not load", error) from None
        return loaded[0][0], [runner for _, runner in loaded[rounded and self.options.rounds_each_op :]]

    def _first_to_load(self, model: Module, file: Path | None, choices: list[Any]) -> tuple[Executor, Runner]:
        errors = []
        for executor in map(get_executor, choices):
            try:
                return executor, self._loaded(model, file, executor)
            except ExecutionError as error:
                errors.append(error)
        raise errors[0]

    def _loaded(self, model: Module, file: Path | None, executor: Executor) -> Runner:
        def load(stack: ExitStack) -> Runner:
            return opened(model, executor, stack, file)

        def afresh(feed: Feed) -> list[Any]:
            with ExitStack() as stack:
                return load(stack)(feed)

        runner = load(self.stack)
        return afresh if self.seeded else runner  # a session's seeded draws go on from run to run

    def _failure(self, what: str, error: ExecutionError) -> Exception:
        if self.may_lack_kernels and error.unsupported:
            return Refused(f"the result {what}: {error}")
        excused = error.unsupported and may_lack_kernels(self.result.graph.ops, self.options)
        return (NoKernel if excused else Incompatible)(f"the result {what}: {error}")

    def run_result(self, feed: Feed) -> list[list[Any]]:
        """Its outputs as the original lists them, for each way in which it is run."""
        runs = []
        for runner in self._runners:
            try:
                with self.clock.doing(Doing.RESULT):
                    results = runner(self.interface.fed(feed))
            except ExecutionError as error:
                raise self._failure("fails", error) from None
            runs.append(self.interface.read(results))
        return runs


def is_too_new(original: Module, result: Module) -> bool:
    return result.opset > original.opset and result.opset > newest_loaded_opset()


def is_narrowed(original: Module, result: Module, options: Options) -> bool:
    """Whether the result has to run with each float16 op rounded too."""
    return (
        half_results(result) > (0 if options.rounds_each_op else half_results(original))
        and result.opset >= 11
    )


def may_lack_kernels(ops: Iterable[Op], options: Options) -> bool:
    """Whether the ops are for a backend of their own, or some has a definition and no meaning."""
    if options.other_kernels:
        return True
    own = (
        each for op in ops for each in op.walk() if not each.kind.standard and each.definition is not OPAQUE
    )
    return any(op.definition.fold is None and op.kind.function is None for op in own)


def why_unreliable(model: Module, used: Executor, asked: object) -> str:
    """What makes a difference prove nothing, where the user did not ask for that executor."""
    code = misevaluated(model) if capabilities(used).is_reference and not asked else None
    return f"onnx.reference is not right for every {code}" if code else ""
