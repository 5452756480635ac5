"""The two models under comparison, loaded and behind one interface."""

from __future__ import annotations

from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from onnxlower.backend import (
    ExecutionError,
    Executor,
    Feed,
    OnnxRuntime,
    Runner,
    adapt,
    capabilities,
    get_executor,
    io_recipe,
    misevaluated,
    newest_loaded_opset,
    opened,
)
from onnxlower.ir import DEFINITIONS, Module, is_seeded

from .bounds.instrument import half_results, rounding_each_op
from .bounds.tails import Tail, tail_of
from .options import Options
from .prefetch import is_mappable, opened_with_taps
from .timeout import Doing, Timeout


class Incompatible(Exception):
    """The result cannot stand in for the original: it has another interface, or fails where that runs."""


class Refused(ExecutionError):
    """The executor that was asked for does not run the result, on a feed on which the original runs."""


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
        if not self.names:
            raise ExecutionError("the original has no outputs")
        self.recipe = io_recipe(result) if io_recipe(original) != io_recipe(result) else None
        self.seeded = any(is_seeded(op) for each in (original, result) for op in each.graph.ops)
        if self.recipe is None:
            _require_same_interface(original, result)
        self.tail: Tail | None = None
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
        self.unreliable = _why_unreliable(original, self.baseline, options.baseline) or _why_unreliable(
            result, executor, options.executor
        )

    def _original_loaded(self) -> tuple[Executor, Runner]:
        original, options, runtime = self.original, self.options, OnnxRuntime()
        if not options.baseline and not self.seeded and is_mappable(original):
            self.tail = tail_of(original)
            load = partial(opened_with_taps, runtime, original, options.original_file, self.tail)
            if options.prefetched and options.prefetched.has_loaded():
                return runtime, options.prefetched.runner(load)
            with suppress(ExecutionError):
                return runtime, load()
            self.tail = None
        choices = [options.baseline] if options.baseline else ["onnxruntime", "reference"]
        return self._first_to_load(original, options.original_file, choices)

    def _result_loaded(self) -> tuple[Executor, list[Runner]]:
        """It may have onnx.reference only where the original needs it, or for an opset that is too new."""
        original, result, asked = self.original, self.result, self.options.executor
        choices, models = [asked or "onnxruntime"], [(result, self.options.result_file)]
        too_new = result.opset > original.opset and result.opset > newest_loaded_opset()
        if not asked and (too_new or capabilities(self.baseline).is_reference):
            choices.append("reference")
        if not asked and half_results(result) > half_results(original) and result.opset >= 11:
            models.append((rounding_each_op(result), None))
        try:
            with self.clock.doing(Doing.RESULT):
                loaded = [self._first_to_load(*each, choices) for each in models]
        except ExecutionError as error:
            raise self._failure("does not load", error) from None
        return loaded[0][0], [runner for _, runner in loaded]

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
        own = (op for op in self.result.graph.walk() if not op.kind.standard and op.code in DEFINITIONS)
        meaningless = any(op.definition.fold is None and op.kind.function is None for op in own)
        if self.may_lack_kernels and error.unsupported:
            return Refused(f"the result {what}: {error}")
        return (ExecutionError if error.unsupported and meaningless else Incompatible)(
            f"the result {what}: {error}"
        )

    def run_result(self, feed: Feed) -> list[list[Any]]:
        """Its outputs as the original lists them, for each way in which it is run."""
        runs = []
        for runner in self._runners:
            try:
                with self.clock.doing(Doing.RESULT):
                    results = runner(adapt(self.recipe["inputs"], feed) if self.recipe else feed)
            except ExecutionError as error:
                raise self._failure("fails", error) from None
            named = dict(zip((port.name for port in self.result.graph.ports), results, strict=True))
            named = adapt(self.recipe["outputs"], named) if self.recipe else named
            runs.append([named[name] for name in self.names])
        return runs


def _require_same_interface(original: Module, result: Module) -> None:
    """Inputs are fed by name, but outputs come back as a list."""
    old, new = ([value.name for value in each.graph.inputs] for each in (original, result))
    if set(old) != set(new):
        raise Incompatible(f"the inputs are {new}, expected {old}")
    old, new = ([port.name for port in each.graph.ports] for each in (original, result))
    if old != new:
        raise Incompatible(f"the outputs are {new}, expected {old}")


def _why_unreliable(model: Module, used: Executor, asked: object) -> str:
    """What makes a difference prove nothing, where the user did not ask for that executor."""
    code = misevaluated(model) if capabilities(used).is_reference and not asked else None
    return f"onnx.reference is not right for every {code}" if code else ""
