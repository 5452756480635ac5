"""Time limits that a busy machine does not use up."""

from __future__ import annotations

import ctypes
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from .importing import onnxruntime

# What each run of onnxruntime gets. It looks at their flag between two nodes.
RUN_OPTIONS: ContextVar[Any] = ContextVar("run options", default=None)
# What else has to be ended for this thread to notice that its time is up, such as a child that it waits for.
ON_EXPIRY: ContextVar[list[Callable[[], None]]] = ContextVar("on expiry")
TICK_SECONDS = 0.25
_LEAST_SHARE = 1 / 50  # of a core, that work is taken to get


class OutOfTime(BaseException):
    """Not an Exception, so that nothing takes it for the failure of one run."""


class Stopwatch:
    """Counts the time for which a process and its descendants run or sleep, but not that in which they wait for a core."""

    def __init__(self, process: int) -> None:
        self.process, self._elapsed, self._last = process, 0.0, time.monotonic()
        self._spent: dict[int, float] = {}

    def read(self) -> float:
        """It samples their state, so it has to be read every tick."""
        import psutil

        passed, self._last = time.monotonic() - self._last, time.monotonic()
        spent, wants_a_core = 0.0, False
        with suppress(psutil.Error):
            root = psutil.Process(self.process)
            for each in (root, *root.children(recursive=True)):
                with suppress(psutil.Error):
                    total = sum(each.cpu_times()[:2])
                    spent += total - self._spent.get(each.pid, 0)
                    self._spent[each.pid] = total
                    wants_a_core |= each.status() == psutil.STATUS_RUNNING
        if os.name == "nt":  # where a process that sleeps is running too
            wants_a_core = psutil.cpu_percent() > 90
        self._elapsed += min(max(spent, passed * _LEAST_SHARE), passed) if wants_a_core else passed
        return self._elapsed


@contextmanager
def watchdog(
    process: int,
    seconds: float | None,
    expire: Callable[[], None],
    on_tick: Callable[[float], object] = float,
) -> Iterator[None]:
    """Calls `expire` from another thread once the process has had so much time."""
    over, stopwatch = threading.Event(), Stopwatch(process)

    def watch(limit: float) -> None:
        while not over.wait(min(TICK_SECONDS, limit)):
            on_tick(elapsed := stopwatch.read())
            if elapsed >= limit:
                return expire()

    thread = threading.Thread(target=watch, args=[seconds or float("inf")], daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


@contextmanager
def stopped_after(seconds: float, on_tick: Callable[[float], object] = float) -> Iterator[None]:
    """Stops the runs of this thread after a time, where they cannot be had in a process of their own."""
    options, thread = onnxruntime().RunOptions(), ctypes.c_ulong(threading.get_ident())
    others: list[Callable[[], None]] = []

    def stop() -> None:
        # The exception stops Python code, such as onnx.reference, and is raised as soon as native code returns.
        ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(OutOfTime))
        options.terminate = True
        for each in others.copy():
            each()

    tokens = RUN_OPTIONS.set(options), ON_EXPIRY.set(others)
    try:
        with watchdog(os.getpid(), seconds, stop, on_tick):
            yield
    finally:
        RUN_OPTIONS.reset(tokens[0])
        ON_EXPIRY.reset(tokens[1])
