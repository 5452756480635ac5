"""Qualcomm's compiler and simulator, if `onnxruntime-qnn` is installed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from onnxlower.ir import InputError

from .executor import ExecutionError, Feed, Runner
from .importing import onnxruntime
from .process import Died, isolated
from .vendors import qnn_session

T = TypeVar("T")


@dataclass(frozen=True)
class Simulator:
    """Computes what the NPU would, at about float16 precision. The CPU runs what the compiler declines."""

    name: str = "qnn"
    half_precision = True

    def open(self, model: Path | bytes) -> Runner:
        _in_child(_left_to_the_host, model)
        return lambda feed: _in_child(_simulate, model, dict(feed))


def _in_child(function: Callable[..., T], *arguments: Any) -> T:
    """The compiler can end the process that it runs in."""
    if find_spec("onnxruntime_qnn") is None:
        raise InputError('Qualcomm\'s compiler is not installed: pip install ".[qnn]"')
    try:
        return isolated(function, *arguments)
    except (Died, RuntimeError) as error:
        raise ExecutionError(str(error), unsupported=True) from None


@lru_cache(maxsize=1)
def _session(model: Path | bytes) -> tuple[Any, list[str]]:
    onnxruntime()
    try:
        return qnn_session(str(model) if isinstance(model, Path) else model)
    except Exception as error:  # the runtime's own classes do not pickle
        raise RuntimeError(str(error)) from None


def _left_to_the_host(model: Path | bytes) -> list[str]:
    return _session(model)[1]


def _simulate(model: Path | bytes, feed: Feed) -> list[Any]:
    try:
        return list(_session(model)[0].run(None, feed))
    except Exception as error:
        raise RuntimeError(str(error)) from None


def left_to_the_host(model: Path | bytes) -> list[str]:
    """The types of the ops that the compiler declines."""
    return _in_child(_left_to_the_host, model)
