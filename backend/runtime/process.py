"""Child processes that end with this one, and calls in them, so that a crash or a hang costs only that call."""

from __future__ import annotations

import ctypes
import gc
import os
import pickle
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, BinaryIO, TypeVar, cast

from .deadline import ON_EXPIRY, TICK_SECONDS, OutOfTime, Stopwatch, stopped_after, watchdog
from .importing import NO_TELEMETRY, onnxruntime, share_one_arena

_LIVE: weakref.WeakSet[Child] = weakref.WeakSet()
_ending = threading.Event()


def _in_group(leader: int) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        return {"process_group": leader}
    return {"preexec_fn": lambda: os.setpgid(0, leader)}


class Child:
    """It runs in the process group of a guard, which ends the group once this process closes its input or dies."""

    def __init__(self, command: Sequence[Any], **options: Any) -> None:
        if _ending.is_set():
            raise KeyboardInterrupt
        guard, options["env"] = None, NO_TELEMETRY | options.get("env", dict(os.environ))
        if os.name == "posix":
            silent: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            guard = subprocess.Popen(
                ["/bin/sh", "-c", "read _; kill -KILL 0"], stdin=subprocess.PIPE, **_in_group(0), **silent
            )
            options |= _in_group(guard.pid)
        self._processes = [guard] if guard else []
        self.stop = weakref.finalize(self, _stop, self._processes, os.getpid())
        self.process: subprocess.Popen[Any] = subprocess.Popen(command, **options)
        self._processes.append(self.process)
        _LIVE.add(self)

    def kill(self) -> None:
        if self.stop.alive:
            _kill(self._processes)

    @contextmanager
    def within(
        self, seconds: float | None, on_tick: Callable[[float], object] = float
    ) -> Iterator[threading.Event]:
        """Ends the child once it has had so much time, and then sets the event."""
        expired, outer = threading.Event(), ON_EXPIRY.get([])

        def expire() -> None:
            expired.set()
            self.kill()

        outer.append(expire)
        try:
            with watchdog(self.process.pid, seconds, expire, on_tick):
                yield expired
        except BaseException:  # an interrupt leaves it out of step
            self.stop()
            raise
        finally:
            outer.remove(expire)


def _kill(processes: Sequence[subprocess.Popen[Any]]) -> None:
    with suppress(OSError):
        if os.name == "posix":
            os.killpg(processes[0].pid, signal.SIGKILL)
        else:
            _kill_descendants(processes)
        for each in processes:
            each.kill()


def _kill_descendants(processes: Sequence[subprocess.Popen[Any]]) -> None:
    import psutil

    for process in (each for each in processes if each.poll() is None):
        with suppress(psutil.Error):
            for each in psutil.Process(process.pid).children(recursive=True):
                each.kill()


def _stop(processes: Sequence[subprocess.Popen[Any]], owner: int) -> None:
    if os.getpid() == owner:
        _kill(processes)
        for each in processes:
            for stream in filter(None, (each.stdin, each.stdout)):
                with suppress(OSError):
                    stream.close()
            each.wait()


def end_children() -> None:
    """For a process that is on its way out, whose threads may be waiting for children."""
    _ending.set()
    for child in _LIVE.copy():
        child.kill()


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
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of the threads of native libraries, which are idle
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


def _forked(function: Callable[[], T], seconds: float, on_tick: Callable[[float], object] = float) -> T:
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
        vars(error).setdefault("__notes__", []).append("".join(traceback.format_tb(error.__traceback__)))
        return pickle.dumps((True, error))


def _requested(request: tuple[str, bytes]) -> Any:
    os.chdir(request[0])  # the parent may have moved since this process started
    function, arguments = pickle.loads(request[1])
    return function(*arguments)


def serve() -> None:
    _local.serves = True
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a pass prints must not end up among the answers
    requests = open(0, "rb")  # noqa: SIM115
    while requests.peek(1):
        answers.write(_answer(partial(_requested, pickle.load(requests))))
        answers.flush()


def contained(
    work: Callable[[], T], seconds: float, on_tick: Callable[[float], object], movable: bool, picklable: bool
) -> T:
    """Calls `work` such that a hang ends it, and if it is `movable` to another process, a crash too. Raises Died.

    A fork costs no start-up and shares the weights. Where there is none, the work is sent to a child.
    """
    if movable and can_fork():
        onnxruntime()  # imported once for all copies
        with _temporary_folder() as folder:
            return _forked(partial(_in_a_copy, folder, work), seconds, on_tick)
    if movable and picklable and sys.platform != "linux" and not getattr(_local, "serves", False):
        with _temporary_folder() as folder:
            return isolated(_within, folder, work, seconds=seconds, on_tick=on_tick)
    try:
        with stopped_after(seconds, on_tick):
            return work()
    except OutOfTime:
        raise Died(timed_out=True, status=0) from None


@contextmanager
def _temporary_folder() -> Iterator[str]:
    """Windows refuses to remove a file that is still open, which `TemporaryDirectory` cannot be made to ignore."""
    folder = tempfile.mkdtemp()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _in_a_copy(folder: str, work: Callable[[], T]) -> T:
    share_one_arena()
    return _within(folder, work)


def _within(folder: str, work: Callable[[], T]) -> T:
    """So that its temporary files go even if it is killed."""
    usual, tempfile.tempdir = tempfile.tempdir, folder
    try:
        return work()
    finally:
        tempfile.tempdir = usual
