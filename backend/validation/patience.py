"""The time limit of one validation, and what it was doing when that passed or a runtime crashed."""

from __future__ import annotations

import mmap
import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from onnxlower.ir import Module

from ..runtime.executors import stored_bytes

# It grows with the file, not with the work that the file asks for, which a small one can make endless.
_BASE_SECONDS, _SECONDS_PER_MEGABYTE, _SECONDS_PER_OP = 20, 1, 0.02
_SLOWNESS_OF_BACKENDS = 30  # they compile first, and some only simulate
# No further feed is begun after this share of the time.
_SHARE_FOR_FEEDS = 0.6


class Doing(IntEnum):
    ORIGINAL = 0
    RESULT = 1
    EXCUSING = 2  # a difference has been seen, which rounding may yet explain


def default_seconds(module: Module, on_a_backend: bool) -> float:
    megabytes = stored_bytes(module) / 1e6
    seconds = (
        _BASE_SECONDS
        + _SECONDS_PER_MEGABYTE * megabytes
        + _SECONDS_PER_OP * sum(1 for _ in module.graph.walk())
    )
    return round(seconds * (_SLOWNESS_OF_BACKENDS if on_a_backend else 1))


class Patience:
    """What is being done stands in shared memory, where the parent of a fork can read it."""

    def __init__(self, seconds: float = float("inf")) -> None:
        self.seconds, self._start, self._doing = seconds, time.monotonic(), mmap.mmap(-1, 1)

    @property
    def is_short(self) -> bool:
        return time.monotonic() - self._start > _SHARE_FOR_FEEDS * self.seconds

    @property
    def last(self) -> Doing:
        return Doing(self._doing[0])

    @contextmanager
    def doing(self, what: Doing) -> Iterator[None]:
        self._doing[0] = what
        try:
            yield
        except MemoryError:
            raise
        except Exception:  # but for being stopped, which has to leave the trace
            self._doing[0] = Doing.ORIGINAL
            raise
        self._doing[0] = Doing.ORIGINAL
