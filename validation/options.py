"""How one validation is to be done."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from onnxlower.backend import Capabilities, Executor, Feed, capabilities, get_executor

from .bounds.rounding import ULPS
from .compare import Tolerance
from .prefetch import Prefetch


@dataclass(frozen=True)
class Options:
    feeds: Sequence[Feed] = ()  # the user's own; without any, they are drawn
    seed: int = 0
    styles: Sequence[str] | None = None  # of the drawn feeds
    baseline: str | Executor | None = None  # runs the original
    executor: str | Executor | None = None  # runs the result
    tolerance: Tolerance | None = None  # in place of the measured error bound
    ulps: float = ULPS  # by which each op of the original is taken to be off
    timeout: float | None = None  # infinite for work that is contained already
    # What a caller has at hand already.
    original_file: Path | None = None
    result_file: Path | None = None
    prefetched: Prefetch | None = None


def capabilities_of(executor: str | Executor | None) -> Capabilities:
    return capabilities(get_executor(executor or "onnxruntime"))
