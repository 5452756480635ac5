"""How far each element may be from the original's. It is measured on the original alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from onnxlower.ir import HALF, Declined, Module, is_seeded

from ..runtime.executors import OnnxRuntime, execute, opened
from ..runtime.interface import ExecutionError, Executor, Feed, Runner
from ..runtime.own_ops import has_own_ops
from .compare import Comparison, Difference, Tolerance
from .doubts import with_open_results
from .effort import is_heavy
from .rounding import with_rounding_error

# An element may be off by this many times the most that it moved in a twin.
MARGIN = 4
# A near-tie flips in about every other run. So runs go on until so many have excused nothing more.
_PATIENCE, _PATIENCE_IF_HEAVY = 32, 6
_MAX_RUNS_PER_PATIENCE = 8


class _Sampler:
    """Runs a twin, with other noise each time."""

    def __init__(
        self, make: Callable[[int], Module | None], executor: Executor, stack: ExitStack, reusable: bool
    ) -> None:
        self.make, self.executor, self.stack, self.reusable = make, executor, stack, reusable
        self.runner: Runner | None = None
        self.runs, self.needless = 0, False

    def __call__(self, feed: Feed) -> list[Any] | None:
        self.runs += 1
        if self.runner is not None:
            return self.runner(feed)
        try:
            twin = None if self.needless else self.make(self.runs)
        except Declined as declined:
            raise ExecutionError(declined.reason) from None
        if twin is None:
            self.needless = True
            return None
        if self.reusable:
            self.runner = opened(twin, self.executor, self.stack)
            return self.runner(feed)
        with ExitStack() as stack:
            return opened(twin, self.executor, stack)(feed)


class Yardstick:
    """With a `tolerance`, that takes the place of the measured rounding error.

    A `second` runtime may overrule the executor on what the original gives, since each has faults of its own.
    """

    def __init__(
        self,
        module: Module,
        executor: Executor,
        stack: ExitStack,
        tolerance: Tolerance | None,
        second: Executor | None = None,
    ) -> None:
        self.tolerance, precision = tolerance, module.grants.precision
        self.saturates = HALF in precision
        self.patience = _PATIENCE_IF_HEAVY if is_heavy(module) else _PATIENCE
        # The model's own seeded draws have to start afresh, and other executors repeat the twin's.
        reusable = isinstance(executor, OnnxRuntime) and not any(map(is_seeded, module.graph.ops))
        reusable &= not (has_own_ops(module) and any(op.attrs.graphs for op in module.graph.ops))
        self.rounded = _Sampler(
            lambda seed: with_rounding_error(module, precision, seed), executor, stack, reusable
        )
        self.doubted = _Sampler(
            lambda seed: with_open_results(module, precision, seed), executor, stack, reusable
        )
        self.second = None if is_heavy(module) or tolerance else second
        self.module = module
        self.failure = ""  # why the last judgement lacked the rounding error, if it did

    def differences(
        self,
        feed: Feed,
        names: Sequence[str],
        expected: Sequence[Any],
        actual: Sequence[Any],
        skipped: Sequence[bool] = (),
    ) -> list[Difference]:
        """Of the outputs that are `skipped`, only the types count."""
        each_output = [
            Comparison(*row, self.tolerance, self.saturates)
            for row in zip(names, expected, actual, strict=True)
        ]
        for comparison, skip in zip(each_output, skipped, strict=False):
            if skip:
                comparison.waive()
        self.failure = "" if self.tolerance else self._widen(each_output, self.rounded, feed, expected)
        self._widen(each_output, self.doubted, feed, None)
        if self.second is not None and any(each.faults for each in each_output):
            with suppress(ExecutionError):
                for comparison, result in zip(
                    each_output, execute(self.module, feed, self.second), strict=True
                ):
                    comparison.confirm(result)
        return [each.difference() for each in each_output]

    def _widen(
        self, each_output: list[Comparison], twin: _Sampler, feed: Feed, expected: Sequence[Any] | None
    ) -> str:
        """Run a twin for as long as that excuses elements. Returns the error, if it never ran.

        Without `expected`, whatever varies between its runs is excused by any amount.
        """
        margin = MARGIN if expected else float("inf")
        left, idle, failure, ran = sum(each.faults for each in each_output), 0, "", False
        for _ in range(self.patience * _MAX_RUNS_PER_PATIENCE):
            if not left or idle >= self.patience:
                break
            try:
                if (results := twin(feed)) is None:
                    break
                ran, expected = True, expected or results
                for comparison, *pair in zip(each_output, expected, results, strict=True):
                    comparison.allow(*pair, margin=margin)
            except ExecutionError as error:  # noise can move an index out of bounds
                failure = str(error)
                idle += 0 if ran else self.patience // 4
            before, left = left, sum(each.faults for each in each_output)
            idle = 0 if left < before * 0.99 else idle + 1
        return "" if ran else failure
