"""Stops the runs of this thread after a time, where they cannot be had in a process of their own."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from .importing import onnxruntime

# What each run of onnxruntime gets. It looks at their flag between two nodes.
RUN_OPTIONS: ContextVar[Any] = ContextVar("run options", default=None)


class OutOfTime(BaseException):
    """Not an Exception, so that nothing takes it for the failure of one run."""


@contextmanager
def stopped_after(seconds: float) -> Iterator[None]:
    options, thread = onnxruntime().RunOptions(), ctypes.c_ulong(threading.get_ident())

    def stop() -> None:
        # The exception stops Python code, such as onnx.reference, and is raised as soon as native code returns.
        ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(OutOfTime))
        options.terminate = True

    timer, token = threading.Timer(min(seconds, threading.TIMEOUT_MAX), stop), RUN_OPTIONS.set(options)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        RUN_OPTIONS.reset(token)
