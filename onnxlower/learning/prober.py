"""Runs a case on the backend, and says whether it came out right."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Sequence
from dataclasses import replace
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from ..backend import (
    Crashed,
    Died,
    ExecutionError,
    Executor,
    External,
    Feed,
    execute,
    external_executor,
    get_executor,
    isolated,
    misevaluated,
    to_proto,
)
from ..ir import InputError, Module, Trait
from ..testing.cases import Case
from .journal import ProbeLog

# Of a result's peak. Vendors' kernels approximate, while a dropped attribute moves a result by far more.
TOLERANCE, HALF_TOLERANCE = 4e-4, 5e-3
_JITTER_MARGIN = 4
_FAILURES_BETWEEN_CHECKS = 6


class Behaviour(StrEnum):
    RIGHT = "right"
    REFUSED = "refused"
    WRONG = "wrong results"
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


def whole_model_executor(executor: str | Executor, seconds: float | None = None) -> Executor:
    """The executor in a form that refuses a model rather than share it with the CPU."""
    found = (isinstance(executor, str) and external_executor(executor)) or get_executor(executor)
    return replace(found, seconds=seconds) if seconds and isinstance(found, External) else found


def expected(module: Module, feed: Feed, second_opinion: bool = False) -> list[Any] | None:
    for name in ("onnxruntime", "reference")[second_opinion:]:
        try:
            return None if name == "reference" and misevaluated(module) else execute(module, feed, name)
        except ExecutionError as error:
            if not error.unsupported:
                break
    return None


class Prober:
    def __init__(
        self, executor: Executor, journal: ProbeLog | None = None, seconds: float | None = None
    ) -> None:
        self.executor, self.journal, self.seconds = executor, journal, seconds
        self.half = bool(getattr(executor, "half_precision", False))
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
        want = expected(module, feed)
        if want is None or not all(isinstance(each, np.ndarray) and _tells(each) for each in want):
            return Verdict(Behaviour.UNKNOWN)
        try:
            if isinstance(self.executor, External):
                got = execute(module, feed, self.executor)
            else:
                got = isolated(execute, module, feed, self.executor, seconds=self.seconds)
        except (Crashed, Died) as death:
            return Verdict(Behaviour.HUNG if death.timed_out else Behaviour.CRASHED, str(death))
        except ExecutionError as error:
            return Verdict(Behaviour.REFUSED, str(error))
        if not (fault := self.difference(module, want, got, exact)):
            return Verdict(Behaviour.RIGHT)
        if not exact:
            other = expected(module, feed, second_opinion=True)
            if other is not None and not self.difference(module, other, got):
                return Verdict(Behaviour.RIGHT)
            if not self.difference(module, want, got, jitter=self._jitter(case, want)):
                return Verdict(Behaviour.RIGHT)
        return Verdict(Behaviour.WRONG, fault)

    def difference(
        self,
        module: Module,
        want: Sequence[Any],
        got: Sequence[Any],
        exact: bool = False,
        jitter: Sequence[Any] = (),
    ) -> str:
        half = self.half or any(
            v.type and v.dtype.is_float and v.dtype.bits < 32 for v in module.graph.inputs
        )
        # In half precision, a quantizer's quotient falls on the other side of a tie now and then.
        steps = self.half and any(op.has(Trait.QUANTIZES) or "QLinear" in op.code for op in module.graph.ops)
        for slot, (one, other) in enumerate(zip(want, map(np.asarray, got), strict=True)):
            if one.shape != other.shape:
                return f"a result has shape {list(other.shape)}, not {list(one.shape)}"
            if other.dtype.kind not in "fiub":
                return f"a result is {other.dtype}, not {one.dtype}"
            with np.errstate(all="ignore"):
                if one.dtype.kind == "f":
                    # Where an op gives NaN or overflows, backends differ and the standard mostly lets them.
                    compared = np.isfinite(one) & (np.abs(one) < (65e3 if half else np.inf))
                    share = 0 if exact else HALF_TOLERANCE if half or one.itemsize < 4 else TOLERANCE
                    allowed = share * np.abs(one[compared].astype(float)).max(initial=0) + (share / 1000)
                    near = np.abs(one.astype(float) - other) <= allowed + (jitter[slot] if jitter else 0)
                    wrong = compared & ~near
                else:
                    wrong = (one != other) & ~(np.abs(one.astype(float) - other) <= (1 if steps else -1))
            if wrong.any():
                return f"{wrong.sum()} of {wrong.size} values differ: {other[wrong][0]} for {one[wrong][0]}"
        return ""

    def _jitter(self, case: Case, want: Sequence[Any]) -> list[Any]:
        """How far the results move when the inputs move by a rounding error, as they do near a pole."""
        module, rng, moved = case.module, np.random.default_rng(0), [np.zeros(each.shape) for each in want]
        if all(op.has(Trait.EXACT) or op.has(Trait.DECIDES) for op in module.graph.ops):
            return moved
        for _ in range(3):
            feed = {
                name: (array * (1 + self._step(array) * rng.choice([-1, 1], array.shape))).astype(array.dtype)
                if array.dtype.kind == "f"
                else array
                for name, array in case.feeds[0].items()
            }
            for slot, other in enumerate(
                expected(module, {name: np.asarray(each) for name, each in feed.items()}) or ()
            ):
                if other.shape == want[slot].shape and other.dtype.kind == "f":
                    with np.errstate(all="ignore"):
                        gap = np.nan_to_num(np.abs(other.astype(float) - want[slot]), nan=np.inf)
                    moved[slot] = np.maximum(moved[slot], _JITTER_MARGIN * gap)
        return moved

    def _step(self, array: Any) -> float:
        return 1e-3 if self.half or array.itemsize < 4 else 1e-6


def _tells(result: Any) -> bool:
    return bool(
        result.dtype.kind in "iub"
        or (result.dtype.kind == "f" and np.isfinite(result).any() >= bool(result.size))
    )
