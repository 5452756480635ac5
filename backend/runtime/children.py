"""Child processes that end with this one, together with whatever they have started."""

from __future__ import annotations

import os
import signal
import subprocess
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from .deadline import ON_EXPIRY, watchdog
from .importing import NO_TELEMETRY

_LIVE: weakref.WeakSet[Child] = weakref.WeakSet()
_ending = threading.Event()


class Child:
    """It runs in the process group of a guard, which ends the group once this process closes its input or dies."""

    def __init__(self, command: Sequence[Any], **options: Any) -> None:
        if _ending.is_set():
            raise KeyboardInterrupt
        guard, options["env"] = None, NO_TELEMETRY | options.get("env", dict(os.environ))
        if os.name == "posix":
            silent: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            guard = subprocess.Popen(
                ["/bin/sh", "-c", "read _; kill -KILL 0"], stdin=subprocess.PIPE, process_group=0, **silent
            )
            options["process_group"] = guard.pid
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
