"""Runs a large original on another core while it is being lowered. It only saves time: each feed is checked to be the one meant."""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from onnxlower.backend import (
    Copy,
    ExecutionError,
    Feed,
    OnnxRuntime,
    Runner,
    can_fork,
    has_own_ops,
    onnxruntime,
)
from onnxlower.ir import Module, is_seeded

from .bounds.tails import Tail, tail_of
from .effort import has_open_loop, is_heavy
from .inputs.files import conformed
from .inputs.schedule import attempted, scheduled_feeds

# Their results wait in memory.
_MAX_FEEDS = 8


def is_mappable(original: Module) -> bool:
    """Whether it is large, and one session of onnxruntime can serve all its feeds."""
    return is_heavy(original) and not has_own_ops(original) and not any(map(is_seeded, original.graph.ops))


def opened_with_taps(runtime: OnnxRuntime, original: Module, file: Path | None, tail: Tail | None) -> Runner:
    """The original with its weights in place. It gives the tail's taps after its outputs."""
    runner = runtime.open_mapped(file or original, [value.name for value in tail.taps] if tail else ())
    if runner is None:
        raise ExecutionError("its weights cannot be mapped")
    return runner


class Prefetch:
    """The runs that a copy of this process makes, in order."""

    def __init__(self, copy: Copy) -> None:
        self._copy = copy

    def has_loaded(self) -> bool:
        return self._next() is True

    def runner(self, load: Callable[[], Runner]) -> Runner:
        """From the first feed that was not foreseen, the original is run here."""
        own: Runner | None = None

        def run(feed: Feed) -> list[Any]:
            nonlocal own
            if own is None and (record := self._next()) and _are_equal(record[0], feed):
                if isinstance(record[1], ExecutionError):
                    raise record[1]
                return list(record[1])
            if own is None:
                self._copy.kill()
                own = load()
            return own(feed)

        return run

    def _next(self) -> Any:
        try:
            return pickle.load(self._copy.pipe)
        except (EOFError, pickle.UnpicklingError):  # whatever ended it will happen here too, and be reported
            return None


def _are_equal(one: Feed, other: Feed) -> bool:
    def same(left: Any, right: Any) -> bool:
        arrays = isinstance(left, np.ndarray) and isinstance(right, np.ndarray)
        return (
            arrays
            and (left.dtype, left.shape) == (right.dtype, right.shape)
            and left.tobytes() == right.tobytes()
        )

    return one.keys() == other.keys() and all(same(one[name], other[name]) for name in one)


@contextmanager
def prefetch(
    original: Module, file: Path | None, given: Sequence[Feed], seed: int
) -> Iterator[Prefetch | None]:
    cores = len(os.sched_getaffinity(0)) if can_fork() else 1
    if cores < 2 or has_open_loop(original) or not is_mappable(original):
        yield None
        return

    def work(pipe: BinaryIO) -> None:
        runtime = OnnxRuntime(threads=cores - 1)
        loaded = opened_with_taps(runtime, original, file, tail_of(original))
        with ThreadPoolExecutor(1) as sender:  # the pipe is full long before anything reads it
            sender.submit(pickle.dump, True, pipe)
            sender.submit(pipe.flush)

            def run(feed: Feed) -> list[Any]:
                found: list[Any] | ExecutionError
                try:
                    found = loaded(feed)
                except ExecutionError as error:
                    found = error
                sender.submit(pickle.dump, (feed, found), pipe, pickle.HIGHEST_PROTOCOL)
                sender.submit(pipe.flush)
                if isinstance(found, ExecutionError):
                    raise found
                return found

            for feed in given[:_MAX_FEEDS]:
                attempted([conformed(original, feed)], run)
            if not given:
                for _ in scheduled_feeds(original, original, run, runtime, seed, None):
                    pass

    onnxruntime()  # imported once for all copies
    copy = Copy(work)
    try:
        yield Prefetch(copy)
    finally:
        copy.end()
