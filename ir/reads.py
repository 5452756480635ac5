"""The files that are being read, so that the writer can leave them alone.

A module keeps the entries of its own files alive. A command keeps those of everything that it reads.
"""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakSet

MODEL = "the model"
Stamp = tuple[int, ...]


def stamp(status: os.stat_result) -> Stamp:
    """The same for one file under any name, until it changes."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


@dataclass(frozen=True, eq=False)
class Read:
    path: Path
    stamp: Stamp
    what: str


@dataclass
class Command:
    reads: list[Read] = field(default_factory=list)
    outputs: dict[Path, bool] = field(default_factory=dict)  # whether each may take the model's place


_READS: WeakSet[Read] = WeakSet()
_COMMAND: ContextVar[Command | None] = ContextVar("command", default=None)


def note_read(path: Path, what: str) -> Read:
    try:
        read = Read(path, stamp(path.stat()), what)
    except (OSError, ValueError):  # whoever opens it reports that
        return Read(path, (), what)
    _READS.add(read)
    if command := current_command():
        command.reads.append(read)
    return read


def reads_of(status: os.stat_result) -> list[Read]:
    if any(each.stamp == stamp(status) for each in _READS.copy()) and not _is_read_by_the_command(status):
        gc.collect()  # a module that is garbage in a cycle reads nothing
    return [each for each in _READS.copy() if each.stamp == stamp(status)]


def _is_read_by_the_command(status: os.stat_result) -> bool:
    command = current_command()
    return command is not None and any(each.stamp == stamp(status) for each in command.reads)


def current_command() -> Command | None:
    return _COMMAND.get()


@contextmanager
def one_command() -> Iterator[None]:
    """A job inside another is part of it."""
    token = _COMMAND.set(current_command() or Command())
    try:
        yield
    finally:
        _COMMAND.reset(token)
