"""Runs a case on the backend, and says whether it came out right."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..backend import (
    CompilerOf,
    Crashed,
    Died,
    ExecutionError,
    Executor,
    External,
    Feed,
    capabilities,
    execute,
    get_executor,
    isolated,
    misevaluated,
    to_proto,
)
from ..ir import FLOAT16, HALF, HALF_THROUGHOUT, Array, InputError, Module, StrEnum, giving_up
from ..testing.cases import Case
from ..validation import ErrorBound, Tolerance, slack_of
from .journal import ProbeLog

# After so many failures in a row, a model that ran before is run again, in case the device is lost.
_FAILURES_BETWEEN_CHECKS = 6
# Of the peak. A misread attribute or a wrong layout is off by far more. Kernels in float16 approximate more coarsely.
_IMPRECISION, _IMPRECISION_IN_HALF = 2e-3, 2e-2


class Behaviour(StrEnum):
    RIGHT = "right"
    REFUSED = "refused"
    WRONG = "wrong results"
    IMPRECISE = "imprecise"
    CRASHED = "crashed"
    HUNG = "hung"
    UNKNOWN = "unknown"  # nothing here can tell what is right


class Verdict(NamedTuple):
    result: Behaviour
    message: str = ""

    @property
    def right(self) -> bool:
        return self.result is Behaviour.RIGHT

    @property
    def failed(self) -> bool:
        return self.result not in (Behaviour.RIGHT, Behaviour.UNKNOWN)

    @property
    def is_wrong(self) -> bool:
        """Whether it failed without a word."""
        return self.result in (Behaviour.WRONG, Behaviour.IMPRECISE)

    @property
    def at_real_size(self) -> Verdict:
        """More elements show more of a kernel's error, as of Winograd's. That is no limit of the backend."""
        return Verdict(Behaviour.RIGHT) if self.result is Behaviour.IMPRECISE else self

    @property
    def why(self) -> str:
        """For a denial. A refusal needs no remark."""
        return "" if self.result is Behaviour.REFUSED else str(self.result)


def with_timeout(executor: str | Executor, seconds: float | None) -> Executor:
    found = get_executor(executor)
    return replace(found, seconds=seconds) if seconds and isinstance(found, External) else found


def expected(module: Module, feed: Feed) -> list[Any] | None:
    return _baseline_run(module, feed)[1]


def _baseline_run(module: Module, feed: Feed) -> tuple[str, list[Any] | None]:
    """The first runtime that can be believed on the model, and its results."""
    for name in ("onnxruntime", "reference"):
        try:
            return name, None if name == "reference" and misevaluated(module) else execute(module, feed, name)
        except ExecutionError as error:
            if not error.unsupported:
                break
    return "", None


class Prober:
    def __init__(
        self, executor: Executor, journal: ProbeLog | None = None, seconds: float | None = None
    ) -> None:
        self.executor, self.journal, self.seconds = executor, journal, seconds
        self.half = capabilities(executor).half_precision
        self.runs = 0
        self.stopped, self._lock = threading.Event(), threading.Lock()
        self._canary: Case | None = None  # the first that came out right
        self._unconfirmed: list[tuple[str, Verdict]] = []

    def __call__(self, case: Case, exact: bool = False) -> Verdict:
        if self.stopped.is_set():
            raise KeyboardInterrupt
        self.runs += 1
        key = self._key(case, exact) if self.journal else ""
        if self.journal and (known := self.journal.get(key)):
            verdict = Verdict(Behaviour(known[0]), known[1])
        else:
            verdict = self._judged(case, exact)
            with self._lock:
                self._unconfirmed.append((key, verdict))
            if verdict.right:
                self._record()
            elif sum(each.failed for _, each in self._unconfirmed) >= _FAILURES_BETWEEN_CHECKS:
                self.confirm()
        if verdict.right and self._canary is None:
            self._canary = case
        return verdict

    def confirm(self) -> None:
        """A failure says something of its op only if what ran before still does. Raises InputError otherwise."""
        if self._canary is None:
            return
        if (
            any(each.failed for _, each in self._unconfirmed)
            and not (verdict := self._judged(self._canary, False)).right
        ):
            raise InputError(
                f"the executor no longer runs a model that it ran before, as if its device were lost: {verdict.message}"
            )
        self._record()

    def _record(self) -> None:
        with self._lock:
            verdicts, self._unconfirmed = self._unconfirmed, []
        if self.journal:
            for key, verdict in verdicts:
                self.journal.add(key, verdict)

    def _key(self, case: Case, exact: bool) -> str:
        digest = hashlib.sha256(to_proto(case.module).SerializeToString() + bytes([self.half, exact]))
        for array in case.feeds[0].values():
            digest.update(array.tobytes())
        return digest.hexdigest()[:20]

    def _judged(self, case: Case, exact: bool) -> Verdict:
        module, feed = case.module, case.feeds[0]
        baseline, want = _baseline_run(module, feed)
        if want is None or not all(isinstance(each, np.ndarray) and _tells(each) for each in want):
            return Verdict(Behaviour.UNKNOWN)
        try:
            if capabilities(self.executor).contained:
                got = execute(module, feed, self.executor)
            else:
                got = isolated(execute, module, feed, self.executor, seconds=self.seconds)
        except (Crashed, Died) as death:
            if death.timed_out and self._is_only_slow(module):
                return Verdict(Behaviour.UNKNOWN)
            return Verdict(Behaviour.HUNG if death.timed_out else Behaviour.CRASHED, str(death))
        except ExecutionError as error:
            return Verdict(Behaviour.REFUSED, str(error))
        actual = [self._where_defined(*pair) for pair in zip(want, map(np.asarray, got), strict=True)]
        if not (fault := self._fault(module, feed, baseline, want, actual, exact)):
            return Verdict(Behaviour.RIGHT)
        share = _IMPRECISION_IN_HALF if self.half else _IMPRECISION
        is_near = not exact and all(_is_near(*pair, share) for pair in zip(want, actual, strict=True))
        return Verdict(Behaviour.IMPRECISE if is_near else Behaviour.WRONG, fault)

    def _is_only_slow(self, module: Module) -> bool:
        """A simulator's pace is no limit of the chip, so its compiler decides."""
        if isinstance(self.executor, External) and capabilities(self.executor).simulated:
            with suppress(ExecutionError):
                CompilerOf(self.executor).compile(module)
                return True
        return False

    def _fault(
        self,
        module: Module,
        feed: Feed,
        baseline: str,
        want: Sequence[Any],
        actual: Sequence[Any],
        exact: bool,
    ) -> str:
        """By the error bound that `validate` would apply, so that the two agree on what is wrong."""
        if self.half:
            module = giving_up(module, [HALF, HALF_THROUGHOUT])
        names = [port.name for port in module.graph.ports]
        with ExitStack() as stack:
            bound = ErrorBound(
                module,
                get_executor(baseline),
                stack,
                tolerance=Tolerance(0) if exact else None,
                second=None if misevaluated(module) else get_executor("reference"),
                slack=slack_of(self.executor),
            )
            return next(
                (each.fault for each in bound.differences(feed, names, want, actual) if each.fault), ""
            )

    def _where_defined(self, want: Array, got: Array) -> Array:
        """Where an op gives NaN or overflows, backends differ, and the standard mostly lets them."""
        if want.shape != got.shape or want.dtype.kind != "f" or got.dtype != want.dtype:
            return got
        largest = FLOAT16.bounds[1] if self.half else np.inf
        return np.where(np.abs(want) < largest, got, want)


def _is_near(want: Array, got: Array, share: float) -> bool:
    if want.shape != got.shape or want.dtype != got.dtype or want.dtype.kind != "f":
        return want.dtype == got.dtype and np.array_equal(want, got)
    peak = np.abs(want[np.isfinite(want)]).max(initial=0)
    return np.allclose(got, want, rtol=0, atol=share * float(peak), equal_nan=True)


def _tells(result: Any) -> bool:
    return bool(
        result.dtype.kind in "iub"
        or (result.dtype.kind == "f" and np.isfinite(result).any() >= bool(result.size))
    )
