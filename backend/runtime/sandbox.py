"""Runs calls in a child process, so that a crash or a hang in native code costs only that call."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
_local = threading.local()


class Died(Exception):
    def __init__(self, timed_out: bool, status: int) -> None:
        super().__init__(
            "it did not finish in time" if timed_out else f"the process ended with status {status}"
        )
        self.timed_out = timed_out


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.communicate()


class _Child:
    def __init__(self) -> None:
        # Not multiprocessing: a daemonic worker of a cluster may not have such children.
        start = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
        self.process = subprocess.Popen(
            [sys.executable, "-c", start, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self.stop = weakref.finalize(self, _stop, self.process)
        self.call(os.getpid, (), None)  # so that starting up counts against no time limit

    def call(self, function: Callable[..., T], arguments: tuple[Any, ...], seconds: float | None) -> T:
        process, expired = self.process, threading.Event()
        assert process.stdin and process.stdout
        request = pickle.dumps(pickle.dumps((function, arguments)))

        def expire() -> None:
            expired.set()
            process.kill()

        timer = threading.Timer(seconds or threading.TIMEOUT_MAX, expire)
        timer.start()
        try:
            process.stdin.write(request)
            process.stdin.flush()
            failed, answer = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise Died(expired.is_set(), process.wait()) from None
        finally:
            timer.cancel()
        if failed:
            raise answer
        result: T = answer
        return result


def isolated(function: Callable[..., T], *arguments: Any, seconds: float | None = None) -> T:
    """Call a picklable function in this thread's child process. Raises Died if that ends."""
    child: _Child | None = getattr(_local, "child", None)
    if child is None or child.process.poll() is not None:
        child = _local.child = _Child()
    return child.call(function, arguments, seconds)


def serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a pass prints must not end up among the answers
    requests = open(0, "rb")  # noqa: SIM115
    while requests.peek(1):
        request = pickle.load(requests)
        try:
            function, arguments = pickle.loads(request)
            answer = (False, function(*arguments))
        except Exception as error:  # it is raised again in the parent
            answer = (True, error)
        answers.write(pickle.dumps(answer))
        answers.flush()
