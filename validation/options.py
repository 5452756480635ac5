"""How one validation is to be done."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from onnxlower.backend import (
    BackendHandler,
    Capabilities,
    Executor,
    Feed,
    OnnxRuntime,
    capabilities,
    get_executor,
)
from onnxlower.ir import Value

from .bounds.rounding import ULPS
from .compare import Tolerance
from .source import Source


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
    other_kernels: bool = False  # the result is for a backend that may have kernels which onnxruntime lacks
    half_backend: bool = False  # which computes every float in float16
    rounds_each_op: bool = False  # as that backend does, where onnxruntime keeps float32 between float16 ops
    # results of the ops that it refuses, which a host computes in float32
    hosted: frozenset[Value] = frozenset()
    source: Source | None = None  # of an original that was changed as it was read
    real_feeds: bool = False  # so one that breaks a grant refutes it, and is not only set aside
    locates: bool = True  # whether a mismatch of a whole model is traced to its segment
    # What a caller has at hand already.
    original_file: Path | None = None
    result_file: Path | None = None

    def for_target(self, target: BackendHandler | None) -> Options:
        if target is None:
            return self
        half = target.half_precision
        return replace(
            self, other_kernels=target.name != OnnxRuntime.name, half_backend=half, rounds_each_op=half
        )


def capabilities_of(executor: str | Executor | None) -> Capabilities:
    return capabilities(get_executor(executor or "onnxruntime"))


def takes_segments(executor: str | Executor | None) -> bool:
    """Any other executor may fuse ops, which a cut would keep it from."""
    return executor is None or any(
        get_executor(executor) is get_executor(name) for name in ("onnxruntime", "reference")
    )


def slack_of(executor: str | Executor | None, exact: bool = False) -> Tolerance | None:
    """A vendor's kernels trade more digits for speed than any rewrite may."""
    return Tolerance() if capabilities_of(executor).approximates and not exact else None
