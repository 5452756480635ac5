"""Makes Ctrl-C, SIGTERM and SIGHUP end the command within seconds, whatever it is doing, and leave no file behind."""

from __future__ import annotations

import os
import select
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

_GRACE_SECONDS = 3
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextmanager
def end_on_signals(output_folders: Sequence[Path]) -> Iterator[None]:
    """All temporary files of the command and of its children go into one folder, which does not outlast it."""
    for number in _SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _interrupt)
    scratch, command = None, os.getpid()

    def clean_up() -> None:
        if scratch:
            shutil.rmtree(scratch, ignore_errors=True)
        for folder in output_folders:
            with suppress(OSError, ValueError):
                for each in folder.glob(f".{command}-*.partial"):
                    each.unlink()

    try:
        with suppress(OSError):  # a command that needs none works without one
            scratch = os.environ["TMPDIR"] = tempfile.tempdir = tempfile.mkdtemp(prefix="onnxlower-")
        if hasattr(os, "fork"):
            _watch_from_outside(clean_up)
        yield
    finally:
        _end_children()
        clean_up()


def _end_children() -> None:
    if end_children := getattr(sys.modules.get("onnxlower.backend"), "end_children", None):
        end_children()


def _interrupt(*_: object) -> None:
    """As an exception, so that each writer puts its files in order."""
    _end_children()
    raise KeyboardInterrupt


def _watch_from_outside(clean_up: Callable[[], None]) -> None:
    """Python handles no signal while native code runs, but it does report each one to a pipe at once."""
    reader, writer = os.pipe()
    command = os.getpid()
    if os.fork():
        os.close(reader)
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer)
        return
    try:
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        os.closerange(0, reader)
        os.close(writer)
        if os.read(reader, 1):
            hang_up = select.poll()
            hang_up.register(reader, 0)
            if not hang_up.poll(_GRACE_SECONDS * 1000) and os.getppid() == command:
                clean_up()
                os.kill(command, signal.SIGKILL)
    finally:
        os._exit(0)
