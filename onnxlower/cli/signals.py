"""Makes Ctrl-C and SIGTERM end the command within seconds, whatever it is doing."""

from __future__ import annotations

import os
import select
import signal
import sys

_GRACE_SECONDS = 3


def end_on_signals() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _interrupt)
    if hasattr(os, "fork"):
        _watch_from_outside()


def _interrupt(*_: object) -> None:
    """As an exception, so that partial files are removed."""
    if end_children := getattr(sys.modules.get("onnxlower.backend"), "end_children", None):
        end_children()
    raise KeyboardInterrupt


def _watch_from_outside() -> None:
    """Python handles no signal while native code runs, but it does report each one to a pipe at once."""
    reader, writer = os.pipe()
    command = os.getpid()
    if os.fork():
        os.close(reader)
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer)
        return
    try:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        os.closerange(0, reader)
        os.close(writer)
        if os.read(reader, 1):
            hang_up = select.poll()
            hang_up.register(reader, 0)
            if not hang_up.poll(_GRACE_SECONDS * 1000) and os.getppid() == command:
                os.kill(command, signal.SIGKILL)
    finally:
        os._exit(0)
