"""Child processes that end with this one, together with whatever they have started."""

from __future__ import annotations

import os
import signal
import subprocess
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

_LIVE: weakref.WeakSet[Child] = weakref.WeakSet()
_ending = threading.Event()


class Child:
    """It runs in the process group of a guard, which ends the group once this process closes its input or dies."""

    def __init__(self, command: Sequence[Any], **options: Any) -> None:
        if _ending.is_set():
            raise KeyboardInterrupt
        guard = None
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
    def within(self, seconds: float | None) -> Iterator[threading.Event]:
        """Ends the child after so long, and then sets the event."""
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            self.kill()

        timer = threading.Timer(min(seconds or threading.TIMEOUT_MAX, threading.TIMEOUT_MAX), expire)
        timer.start()
        try:
            yield expired
        except BaseException:  # an interrupt leaves it out of step
            self.stop()
            raise
        finally:
            timer.cancel()
            timer.join()


def _kill(processes: Sequence[subprocess.Popen[Any]]) -> None:
    with suppress(OSError):
        if os.name == "posix":
            os.killpg(processes[0].pid, signal.SIGKILL)
        for each in processes:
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
