"""How far each element may be from the original's. It is measured on the original alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from onnxlower.backend import ExecutionError, Executor, Feed, Runner, capabilities, opened
from onnxlower.ir import HALF, Declined, Module, is_seeded

from ..compare import Comparison, Difference, Tolerance
from ..effort import is_heavy
from .instrument import NOISE, NOISE_LENGTH, half_results
from .rounding import ULPS, Results, long_axes, with_rounding_error
from .unspecified import with_unspecified_results

# An element may be off by this many times the most that it moved in a perturbed model.
MARGIN = 4
# A near-tie flips in about every other run. So runs go on until so many have tolerated nothing more.
_STALL_LIMIT, _STALL_LIMIT_IF_HEAVY = 32, 6
_FEW = 16  # so few elements may all be near-ties, however long a run takes
_MAX_RUNS = 256  # ends a search that keeps finding a little
_PROGRESS = 0.99  # a run has stalled unless it leaves less than this share of the faults
_FAILED_STARTS = 4  # a perturbed model that has never run is given up after so many tries
# Where the error cannot be measured: some 30 ULPs of float16, of the tensor's peak.
_UNMEASURED_HALF = Tolerance(3e-2, coarse=True)


class _Sampler:
    """Runs a perturbed model, with other noise each time."""

    def __init__(
        self, make: Callable[[int], Module | None], executor: Executor, stack: ExitStack, reusable: bool
    ) -> None:
        self.make, self.executor, self.stack, self.reusable = make, executor, stack, reusable
        self.runner: Runner | None = None
        self.rng = np.random.default_rng(0)
        self.needless = self.takes_noise = False

    def __call__(self, feed: Feed) -> list[Any] | None:
        """None if the model has nothing to perturb."""
        with ExitStack() as stack:
            runner = self.runner or self._opened(self.stack if self.reusable else stack)
            self.runner = runner if self.reusable else None
            noise = {NOISE: self.rng.random(NOISE_LENGTH, np.float32)} if self.takes_noise else {}
            return runner({**feed, **noise}) if runner else None

    def _opened(self, stack: ExitStack) -> Runner | None:
        try:
            perturbed = None if self.needless else self.make(int(self.rng.integers(1 << 30)))
        except Declined as declined:
            raise ExecutionError(declined.reason) from None
        self.needless = perturbed is None
        self.takes_noise = perturbed is not None and any(
            value.name == NOISE for value in perturbed.graph.inputs
        )
        return opened(perturbed, self.executor, stack) if perturbed else None


class ErrorBound:
    """With a `tolerance`, that takes the place of the measured rounding error. A `slack` is allowed beside it.

    A `second` runtime may overrule the executor on what the original gives, since each has faults of its own.
    With a `file`, the expected results are those of the file from which the module was imported.
    """

    def __init__(
        self,
        module: Module,
        executor: Executor,
        stack: ExitStack,
        tolerance: Tolerance | None,
        second: Executor | None = None,
        ulps: float = ULPS,
        slack: Tolerance | None = None,
        file: Path | None = None,
        counting: Results | None = None,
    ) -> None:
        self.slack = slack
        self.sizes: dict[tuple[str, ...], int] = {}
        self.tolerance, precision = tolerance, module.grants.precision
        self.saturates = HALF in precision
        self.heavy = is_heavy(module)
        reusable = not any(map(is_seeded, module.graph.ops))  # the model's own draws have to start afresh
        reusable &= module.opset >= 14 or capabilities(executor).is_onnxruntime  # see `Instrumenter.uniform`
        self.rounded = _Sampler(
            lambda seed: with_rounding_error(module, precision, ulps, seed, counting, self.sizes),
            executor,
            stack,
            reusable,
        )
        self.unspecified = _Sampler(
            lambda seed: with_unspecified_results(module, precision, seed), executor, stack, reusable
        )
        # A perturbed model's distance from the file would tolerate the importer's own faults.
        self.plain = _Sampler(lambda _: module, executor, stack, reusable) if file else None
        self.second = None if self.heavy or tolerance else second
        self.module, self.file = module, file
        # For when the perturbed model cannot be run.
        self.unmeasured = _UNMEASURED_HALF if half_results(module) or self.saturates else Tolerance()

    def differences(
        self,
        feed: Feed,
        names: Sequence[str],
        expected: Sequence[Any],
        actual: Sequence[Any],
        skipped: Sequence[bool] = (),
    ) -> list[Difference]:
        """Of the outputs that are `skipped`, only the types count."""

        def compared(tolerance: Tolerance | None) -> list[Comparison]:
            made = [
                Comparison(*row, tolerance, self.saturates)
                for row in zip(names, expected, actual, strict=True)
            ]
            for comparison in compress(made, skipped):
                comparison.waive()
            return made

        if (sizes := long_axes(self.module, feed)) != self.sizes:  # a longer sum is off by more
            self.sizes, self.rounded.runner = sizes, None
        each_output = compared(self.tolerance or self.slack)
        if not self.tolerance and not self.module.grants.exact:
            for comparison in each_output:
                comparison.allow_last_digit()
        centre = self.plain or (lambda _: expected)
        if not self.tolerance and not _widen(each_output, self.rounded, feed, centre, self._stall_limit):
            each_output = compared(self.unmeasured)
        _widen(each_output, self.unspecified, feed, None, self._stall_limit)
        if self.second is not None and any(each.faults for each in each_output):
            with suppress(ExecutionError), ExitStack() as stack:
                results = opened(self.module, self.second, stack, self.file)(feed)
                for comparison, result in zip(each_output, results, strict=True):
                    comparison.confirm(result)
        return [each.difference() for each in each_output]

    def _stall_limit(self, faults: int) -> int:
        return _STALL_LIMIT_IF_HEAVY if self.heavy and faults > _FEW else _STALL_LIMIT


def _widen(
    each_output: list[Comparison],
    perturbed: _Sampler,
    feed: Feed,
    centre: Callable[[Feed], Sequence[Any] | None] | None,
    stall_limit: Callable[[int], int],
) -> bool:
    """Run a perturbed model for as long as that tolerates elements. False if it failed each time.

    `centre` gives the results without noise. Without it, whatever varies between runs is tolerated by any amount.
    """
    margin, unmoved = MARGIN if centre else float("inf"), None
    left, idle, failed, ran = sum(each.faults for each in each_output), 0, False, False
    for _ in range(_MAX_RUNS):
        if not left or idle >= stall_limit(left):
            break
        try:
            if (results := perturbed(feed)) is None:
                break
            unmoved = unmoved or (centre and centre(feed)) or results
            ran = True
            for comparison, *pair in zip(each_output, unmoved, results, strict=True):
                comparison.allow(*pair, margin=margin)
        except ExecutionError:  # noise can move an index out of bounds
            failed = True
            idle += 0 if ran else _STALL_LIMIT // _FAILED_STARTS
        before, left = left, sum(each.faults for each in each_output)
        idle = 0 if left < before * _PROGRESS else idle + 1
    return ran or not failed
