"""What an executor is."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeAlias

Feed: TypeAlias = Mapping[str, Any]


Runner: TypeAlias = Callable[[Feed], list[Any]]


class ExecutionError(Exception):
    """A model could not be loaded or run. If `unsupported`, that is the executor's lack."""

    def __init__(self, message: str, unsupported: bool = False) -> None:
        super().__init__(" ".join(message.split())[:400])
        self.unsupported = unsupported


class Crashed(ExecutionError):
    """The executor's process ended, or had to be ended."""

    def __init__(self, message: str, timed_out: bool = False) -> None:
        super().__init__(message)
        self.timed_out = timed_out


class Executor(Protocol):
    """Something that runs models. Wherever one is taken, so is its name."""

    @property
    def name(self) -> str: ...

    def open(self, model: Path | bytes) -> Runner:
        """Load a model. This and the function that it returns raise ExecutionError."""
