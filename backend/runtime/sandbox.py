"""Runs calls in a child process, so that a crash or a hang in native code costs only that call."""

from __future__ import annotations

import ctypes
import gc
import os
import pickle
import select
import signal
import subprocess
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, BinaryIO, TypeVar, cast

from .children import Child
from .deadline import TICK_SECONDS, Stopwatch

T = TypeVar("T")
_local = threading.local()
_END_WITH_THE_PARENT = 1  # PR_SET_PDEATHSIG


class Died(Exception):
    def __init__(self, timed_out: bool, status: int) -> None:
        super().__init__(
            "it did not finish in time" if timed_out else f"the process ended with status {status}"
        )
        self.timed_out = timed_out


class _Child(Child):
    def __init__(self) -> None:
        # Not multiprocessing: a daemonic worker of a cluster may not have such children.
        start = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
        pipe = subprocess.PIPE
        super().__init__(
            [sys.executable, "-c", start, *sys.path], stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL
        )
        self.call(os.getpid, (), None)  # so that starting up counts against no time limit

    def call(
        self,
        function: Callable[..., T],
        arguments: tuple[Any, ...],
        seconds: float | None,
        on_tick: Callable[[float], object] = float,
    ) -> T:
        process, request = self.process, pickle.dumps((os.getcwd(), pickle.dumps((function, arguments))))
        assert process.stdin and process.stdout
        try:
            with self.within(seconds, on_tick) as expired:
                process.stdin.write(request)
                process.stdin.flush()
                failed, answer = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise Died(expired.is_set(), process.wait()) from None
        if failed:
            raise answer
        result: T = answer
        return result


def isolated(
    function: Callable[..., T],
    *arguments: Any,
    seconds: float | None = None,
    on_tick: Callable[[float], object] = float,
) -> T:
    """Call a picklable function in this thread's child process. Raises Died if that ends."""
    child: _Child | None = getattr(_local, "child", None)
    if child is None or child.process.poll() is not None:
        child = _local.child = _Child()
    return child.call(function, arguments, seconds, on_tick)


def can_fork() -> bool:
    """Another thread may hold a lock that the copy needs. That of a progress bar holds none of ours."""
    others = [each for each in threading.enumerate() if each is not threading.main_thread()]
    return sys.platform == "linux" and all(type(each).__module__.startswith("tqdm") for each in others)


class Copy:
    """A copy of this process, which costs no start-up and shares the weights. It writes to `pipe`."""

    def __init__(self, work: Callable[[BinaryIO], object]) -> None:
        reader, writer = os.pipe()
        with warnings.catch_warnings(action="ignore"):  # of the threads of native libraries, which are idle
            self.process = os.fork()
        if not self.process:
            try:
                gc.freeze()  # a collection would touch, and so copy, every page of the parent
                ctypes.CDLL(None).prctl(_END_WITH_THE_PARENT, signal.SIGKILL)
                signal.set_wakeup_fd(-1)
                with open(writer, "wb") as pipe:
                    work(pipe)
            finally:
                os._exit(0)
        os.close(writer)
        self.pipe = open(reader, "rb")  # noqa: SIM115

    def kill(self) -> None:
        os.kill(self.process, signal.SIGKILL)

    def end(self) -> int:
        """Its exit status."""
        self.pipe.close()
        self.kill()
        return os.waitstatus_to_exitcode(os.waitpid(self.process, 0)[1])


def forked(function: Callable[[], T], seconds: float, on_tick: Callable[[float], object] = float) -> T:
    """Call a function in a copy of this process. Raises Died."""
    copy = Copy(lambda pipe: pipe.write(_answer(function)))
    try:
        watch, stopwatch, expired = select.poll(), Stopwatch(copy.process), False
        watch.register(copy.pipe)
        while not expired and not watch.poll(min(TICK_SECONDS, seconds) * 1000):
            on_tick(elapsed := stopwatch.read())
            expired = elapsed >= seconds
        answer = b"" if expired else copy.pipe.read()
    finally:
        status = copy.end()
    if not answer:
        raise Died(expired, status)
    failed, result = pickle.loads(answer)
    if failed:
        raise result
    return cast(T, result)


def _answer(function: Callable[[], Any]) -> bytes:
    try:
        return pickle.dumps((False, function()))
    except Exception as error:  # it is raised again in the parent
        error.add_note("".join(traceback.format_tb(error.__traceback__)))
        return pickle.dumps((True, error))


def _requested(request: tuple[str, bytes]) -> Any:
    os.chdir(request[0])  # the parent may have moved since this process started
    function, arguments = pickle.loads(request[1])
    return function(*arguments)


def is_isolated() -> bool:
    return getattr(_local, "serves", False)


def serve() -> None:
    _local.serves = True
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a pass prints must not end up among the answers
    requests = open(0, "rb")  # noqa: SIM115
    while requests.peek(1):
        answers.write(_answer(partial(_requested, pickle.load(requests))))
        answers.flush()
