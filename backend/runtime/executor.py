"""What an executor is."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Capabilities:
    """All that the rest of the product may ask about an executor."""

    half_precision: bool = False  # it computes every float in float16
    approximates: bool = False  # its kernels trade more digits for speed than any rewrite may
    contained: bool = False  # it runs in a process of its own, which may crash or hang
    simulated: bool = False  # a run of a real model takes minutes, but it can be asked just to compile one
    on_the_cpu: bool = False  # it is onnxruntime's CPU provider or onnx.reference: quick, and safe in a fork
    is_onnxruntime: bool = False  # it can read weights in place, and draws other noise in each run
    is_reference: bool = False  # it is wrong for some ops


def capabilities(executor: Executor | None) -> Capabilities:
    """An executor of the user's says at most how precise it is."""
    declared: Capabilities | None = getattr(executor, "capabilities", None)
    return declared or Capabilities(
        *(bool(getattr(executor, name, False)) for name in ("half_precision", "approximates"))
    )
