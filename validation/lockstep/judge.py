"""Runs the two slices of a segment, and holds the result's values to the original's own rounding there."""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnxlower.backend import ExecutionError, exported_names, get_executor
from onnxlower.frontend import open_model
from onnxlower.ir import (
    FLOAT16,
    HALF,
    HALF_THROUGHOUT,
    DType,
    InFile,
    Module,
    Tensor,
    Trait,
    Value,
    is_float,
    plain_cast,
)

from ..bounds.estimate import ErrorBound
from ..bounds.instrument import half_results, rounding_each_op
from ..bounds.rounding import Results, counting_ops, least_error
from ..compare import Allowance, Difference, Tolerance, within
from ..halving import halved
from ..options import Options
from ..session import is_narrowed, is_too_new, may_lack_kernels, why_unreliable
from ..timeout import Doing, Timeout
from ..trace import BrokenGrant, require_fit
from .slices import Sessions, Slice, Unloadable

_LARGE_COUNT = 32  # from here on float16 is off by 1/64, which a cosine shows


class Ran(NamedTuple):
    """One run of a slice."""

    part: Slice
    operands: Sequence[Any]
    results: list[Any]
    runtime: Sessions


class Judge:
    """With `in_half`, the result runs as on a backend that computes every float in float16."""

    def __init__(
        self, original: Module, result: Module, options: Options, clock: Timeout, in_half: bool = False
    ) -> None:
        self.original, self.result, self.options, self.clock = original, result, options, clock
        self.in_half = in_half
        self._narrowed = options.executor is None and is_narrowed(original, result, options)
        stored = _as_written(result, options.result_file) if options.result_file else {}
        self._runtimes = {name: Sessions(get_executor(name), stored) for name in ("onnxruntime", "reference")}
        self._result_may_need_reference = is_too_new(original, result)
        self._as_computed: dict[Slice, Slice] = {}
        self.used: dict[str, None] = {}

    @property
    def baseline(self) -> Sessions:
        return self._runtimes[get_executor(self.options.baseline or "onnxruntime").name]

    @property
    def runs_both_alike(self) -> bool:
        return not self.in_half and self.options.executor == self.options.baseline

    def run_original(self, part: Slice, operands: Sequence[Any]) -> Ran:
        ran = self._first_to_run(part, operands, self.options.baseline, True)
        self._result_may_need_reference |= ran.runtime.capabilities.is_reference
        return ran

    def run_result(self, part: Slice, operands: Sequence[Any]) -> Ran:
        with self.clock.doing(Doing.RESULT):
            return self.run_aside(part, operands)

    def run_aside(self, part: Slice, operands: Sequence[Any]) -> Ran:
        """A slice of the result, without telling the clock."""
        try:
            return self._first_to_run(self._computed(part), operands, self.options.executor, False)
        except Unloadable:
            if not (self._result_may_need_reference or may_lack_kernels(part.ops, self.options)):
                raise
        return self._first_to_run(part, operands, self.options.executor, True)

    def _first_to_run(self, part: Slice, operands: Sequence[Any], asked: Any, falls_back: bool) -> Ran:
        names = [get_executor(asked).name] if asked else ["onnxruntime", "reference"][: 1 + falls_back]
        errors = []
        for runtime in (self._runtimes[name] for name in names):
            try:
                ran = Ran(part, operands, runtime.run(part, operands), runtime)
            except Unloadable as error:
                errors.append(error)
            else:
                self.used[runtime.name] = None
                return ran
        raise errors[0]

    def _computed(self, part: Slice) -> Slice:
        """As the target computes it. onnxruntime keeps float32 between float16 ops."""
        if not (self.in_half or (self._narrowed and len(part.ops) > 1)) or not part.ops:
            return part
        if part not in self._as_computed:
            module = part.segment.module
            if self.in_half:
                hosted = any(not self.options.hosted.isdisjoint(op.results) for op in part.ops)
                self._as_computed[part] = (
                    part if _is_quantized_group(part) or hosted else Slice.of(halved(module))
                )
            else:
                self._as_computed[part] = Slice.of(rounding_each_op(module)) if half_results(module) else part
        return self._as_computed[part]

    @cached_property
    def _counting(self) -> Results:
        return counting_ops(self.original, self.original.grants.precision)

    def _counts(self, ran: Ran) -> bool:
        """Whether it computes on positions or the like, at a size at which float16 would spoil them."""
        if not any(op.outputs in self._counting for op in ran.part.ops):
            return False
        arrays = (each for each in (*ran.operands, *ran.results) if isinstance(each, np.ndarray))
        return any(
            each.dtype.kind in "fiu" and np.abs(each).max(initial=0) >= _LARGE_COUNT for each in arrays
        )

    def differences(
        self,
        ran: Ran,
        names: Sequence[str],
        actual: Sequence[Any],
        slack: Tolerance | None = None,
        narrowed: Collection[Value] = (),
    ) -> list[Difference]:
        """Of the first of the original's results, for each of the `names`. The result read the `narrowed` in float16."""
        found = self._plainly_rounding(ran, names, actual)
        if found is None and (rounded := self._on_rounded_operands(ran, narrowed)):
            ran, found = rounded, self._plainly_rounding(rounded, names, actual)
        return found or self._within_noise(ran, names, actual, slack)

    def _on_rounded_operands(self, ran: Ran, narrowed: Collection[Value]) -> Ran | None:
        """So that a TopK sees the same ties in both. That rounding was judged where the operands were made."""
        operands = [
            _rounded_to_half(array) if self.in_half or value in narrowed else array
            for value, array in zip(ran.part.reads, ran.operands, strict=True)
        ]
        with suppress(ExecutionError):
            if not all(map(operator.is_, operands, ran.operands)):
                return Ran(ran.part, operands, ran.runtime.run(ran.part, operands), ran.runtime)
        return None

    def _within_noise(
        self, ran: Ran, names: Sequence[str], actual: Sequence[Any], slack: Tolerance | None
    ) -> list[Difference]:
        options, more = self.options, ran.results[len(names) :]
        unnamed = options.baseline is None and options.executor is None
        with ExitStack() as stack:
            bound = ErrorBound(
                ran.part.segment.module,
                ran.runtime,
                stack,
                options.tolerance,
                second=self._runtimes["reference"] if unnamed else None,
                ulps=options.ulps,
                slack=slack,
                counting=self._counting if self._counts(ran) else set(),
            )
            feed, padded = ran.part.feed(ran.operands), [*names, *[""] * len(more)]
            return bound.differences(feed, padded, ran.results, [*actual, *more])[: len(names)]

    def _plainly_rounding(
        self, ran: Ran, names: Sequence[str], actual: Sequence[Any]
    ) -> list[Difference] | None:
        found = []
        for name, want, got in zip(names, ran.results, actual, strict=False):
            if (difference := within(name, want, got, self._least_error(ran, want))) is None:
                return None
            found.append(difference)
        return found

    def _least_error(self, ran: Ran, want: Any) -> Allowance:
        if self.options.tolerance or not isinstance(want, np.ndarray) or want.dtype.kind != "f":
            return Allowance()
        precision, dtype = self.original.grants.precision, DType.of(want.dtype)
        half = HALF in precision and (dtype.bits <= 32 or HALF_THROUGHOUT in precision)
        half &= not self._counts(ran)
        return least_error(ran.part.ops, half, self.options.ulps, dtype)

    def excuse(self, mine: Ran, theirs: Ran) -> str:
        """Why a difference between these runs proves nothing. Raises BrokenGrant if that holds of the whole feed."""
        for each, asked in ((mine, self.options.baseline), (theirs, self.options.executor)):
            if unreliable := why_unreliable(each.part.segment.module, each.runtime, asked):
                return f"they differ, but {unreliable}"
        module = mine.part.segment.module
        try:
            require_fit(module, mine.part.feed(mine.operands), module.graph.outputs, mine.runtime)
        except BrokenGrant:
            raise
        except ExecutionError as error:
            return str(error)
        return ""


def _is_quantized_group(part: Slice) -> bool:
    """A backend computes it in integers."""
    ends = (*part.reads, *part.makes)
    return any(op.has(Trait.QUANTIZES) for op in part.ops) and not any(map(is_float, ends))


def _rounded_to_half(array: Any) -> Any:
    """What float16 cannot hold stays as it is."""
    if not isinstance(array, np.ndarray) or array.dtype.kind != "f" or array.itemsize <= 2:
        return array
    rounded = plain_cast(array, FLOAT16).astype(array.dtype)
    return rounded if np.isfinite(rounded).all() else np.where(np.isinf(rounded), array, rounded)


def _as_written(result: Module, file: Path) -> Mapping[Value, Tensor]:
    """The weights that were computed as the file was written."""
    computed = [v for v in result.graph.captures if v.tensor and hasattr(v.tensor.payload, "source")]
    if not computed:
        return {}
    (proto, weights), names = open_model(file, mapped=True), exported_names(result.graph)
    written = {each.name: each for each in proto.graph.initializer}
    tensors = {value: weights(written[names[value]]) for value in computed if names[value] in written}
    return {value: tensor for value, tensor in tensors.items() if isinstance(tensor.payload, InFile)}
