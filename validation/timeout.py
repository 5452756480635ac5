"""The time limit of one validation, and what it was doing when that passed or a runtime crashed."""

from __future__ import annotations

import mmap
import secrets
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

from onnxlower.backend import stored_bytes
from onnxlower.ir import Module

# It grows with the file, not with the work that the file asks for, which a small one can make endless.
_BASE_SECONDS, _SECONDS_PER_MEGABYTE, _SECONDS_PER_OP = 20, 1, 0.02
_SLOWNESS_OF_BACKENDS = 30  # they compile first, and some only simulate
# No further feed is begun after this share of the time.
_SHARE_FOR_FEEDS = 0.6
_STATE = struct.Struct("=Bd")


class Doing(IntEnum):
    ORIGINAL = 0
    RESULT = 1


def default_seconds(module: Module, on_a_backend: bool) -> float:
    megabytes = stored_bytes(module) / 1e6
    seconds = (
        _BASE_SECONDS
        + _SECONDS_PER_MEGABYTE * megabytes
        + _SECONDS_PER_OP * sum(1 for _ in module.graph.walk())
    )
    return round(seconds * (_SLOWNESS_OF_BACKENDS if on_a_backend else 1))


class Timeout:
    """The time used and what is being done stand in shared memory, since another process may do the work."""

    def __init__(self, seconds: float = float("inf"), name: str | None = None) -> None:
        self.seconds, self._name = seconds, name or f"onnxlower-{secrets.token_hex(8)}"
        # A fork inherits the memory. On Windows a child finds it by its name.
        named: dict[str, Any] = {"tagname": self._name} if sys.platform == "win32" else {}
        self._shared = mmap.mmap(-1, _STATE.size, **named)

    def __reduce__(self) -> tuple[Any, ...]:
        return Timeout, (self.seconds, self._name)

    def tick(self, elapsed: float) -> None:
        self._shared[1:] = _STATE.pack(0, elapsed)[1:]

    @property
    def is_short(self) -> bool:
        return bool(_STATE.unpack(self._shared)[1] > _SHARE_FOR_FEEDS * self.seconds)

    @property
    def last(self) -> Doing:
        return Doing(self._shared[0])

    @contextmanager
    def doing(self, what: Doing) -> Iterator[None]:
        self._shared[0] = what
        try:
            yield
        except MemoryError:
            raise
        except Exception:  # but for being stopped, which has to leave the trace
            self._shared[0] = Doing.ORIGINAL
            raise
        self._shared[0] = Doing.ORIGINAL
