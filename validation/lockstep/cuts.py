"""The values that correspond in two models, and how to get from one to the other."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxlower.backend import adapt, corner
from onnxlower.ir import (
    Array,
    DType,
    Op,
    Trait,
    Transposes,
    Value,
    element_dtype,
    has_static_shape,
    is_bridge,
    plain_cast,
    static,
)

from .layouts import best_layout, in_original_order, in_result_order


@dataclass(eq=False)
class Cut:
    """A value of the original, and one of the result that holds the same numbers in some type and layout."""

    original: Value
    result: Value
    name: str
    is_output: bool = False  # a difference that reaches it is a fault
    is_public: bool = False  # so it has to have the same type and shape too
    adapter: Mapping[str, Any] | None = None  # the steps that `--adapt-io` left to the caller
    transposes: Transposes = ()
    is_padded: bool = False  # so the original's value may be only a corner of the result's

    def _is_corner(self, want: Any, got: Any) -> bool:
        arrays = self.is_padded and isinstance(want, np.ndarray) and isinstance(got, np.ndarray)
        return (
            arrays
            and want.ndim == got.ndim
            and want.size < got.size
            and all(np.less_equal(want.shape, got.shape))
        )

    def find_layout(self, want: Any, got: Any) -> None:
        if not self.is_public and _have_one_size(want, got):
            self.transposes = best_layout(want, got, self.transposes)

    def aligned(self, want: Any, got: Any) -> Any:
        """What the result gave, in the original's form. It stays as it is where it cannot be the same value."""
        if self.adapter:
            got = adapt([self.adapter], {self.adapter["from"]: got})[self.adapter["name"]]
        if self._is_corner(want, got):
            got = got[corner(want.shape)]
        if self.is_public or not _have_one_size(want, got):
            return got
        ordered = in_original_order(got, self.transposes, want.shape)
        if got.dtype == want.dtype or "O" in (got.dtype.kind, want.dtype.kind):
            return ordered
        converted = plain_cast(ordered, DType.of(want.dtype))
        exact = DType.of(want.dtype).is_float or np.array_equal(converted, ordered)
        return converted if exact else ordered

    def fed(self, want: Any, got: Any) -> Any:
        """The original's value in the form of the result's. What that type cannot hold stays as the result has it."""
        if self._is_corner(want, got):
            whole = got.copy()
            whole[corner(want.shape)] = want
            return whole
        if not _have_one_size(want, got):
            return want if isinstance(want, list) and isinstance(got, list) and _are_alike(want, got) else got
        if (want.shape, want.dtype, self.transposes) == (got.shape, got.dtype, ()):
            return want
        ordered = in_result_order(want, self.transposes, got.shape)
        if got.dtype == want.dtype:
            return ordered
        if "O" in (got.dtype.kind, want.dtype.kind):
            return got
        converted = plain_cast(ordered, DType.of(got.dtype))
        return _where_held(converted, got) if DType.of(got.dtype).is_float else converted

    def as_declared(self, want: Any) -> Any:
        """The original's value in the type that the result declares, where the result has not made it."""
        dtype = element_dtype(self.result.type)
        if not isinstance(want, np.ndarray) or dtype is None:
            return want
        shape = static(self.result.shape) if has_static_shape(self.result) else want.shape
        return self.fed(want, np.zeros(shape, dtype.numpy))


def _have_one_size(want: Any, got: Any) -> bool:
    return isinstance(want, np.ndarray) and isinstance(got, np.ndarray) and want.size == got.size


def _are_alike(want: list[Any], got: list[Any]) -> bool:
    forms = ([(np.shape(each), np.asarray(each).dtype) for each in side] for side in (want, got))
    return next(forms) == next(forms)


def _where_held(converted: Array, got: Array) -> Array:
    held = np.isfinite(converted)
    return converted if held.all() else np.where(held, converted, got)


def corresponding(original: Sequence[Op], result: Sequence[Op]) -> Iterator[tuple[Value, Value]]:
    """Pairs that may be cuts. Whether they are shows when both have run."""
    makers = {value: op for op in result for value in op.results}
    readers = Counter(value for op in result for value in op.reads)
    made = {value for op in original for value in op.results}
    for mine, theirs in (*_namesakes(original, result), *_around_foreign_ops(original, result)):
        if mine not in made or theirs not in makers or not _may_correspond(mine, theirs):
            continue
        yield mine, theirs
        # Others may read the same numbers before they are reshaped.
        while (
            is_bridge(bridge := makers[theirs]) and not bridge.has(Trait.CONVERTS) and bridge.input in makers
        ):
            theirs = bridge.input
            if readers[theirs] > 1:
                yield mine, theirs


def _namesakes(original: Sequence[Op], result: Sequence[Op]) -> Iterator[tuple[Value, Value]]:
    """Lowering leaves a value's name on whatever holds its numbers, and so do most other tools."""
    named: dict[str, list[Value]] = defaultdict(list)
    for value in (value for op in original for value in op.results if value.name):
        named[value.name].append(value)
    for value in (value for op in result for value in op.results):
        if len(namesakes := named.get(value.name, [])) == 1:
            yield namesakes[0], value


def _around_foreign_ops(original: Sequence[Op], result: Sequence[Op]) -> Iterator[tuple[Value, Value]]:
    """Nothing may be able to run such an op, so it gets a segment of its own."""
    groups: dict[tuple[str, str], tuple[list[Op], list[Op]]] = defaultdict(lambda: ([], []))
    for op in (op for op in original if not op.kind.standard):
        groups[op.code, op.attrs.key][0].append(op)
    for op in (op for op in result if not op.kind.standard):
        groups[op.code, op.attrs.key][1].append(op)
    for mine, theirs in groups.values():
        labelled = {op.label: op for op in theirs}
        if len(labelled) == len(theirs) and labelled.keys() == {op.label for op in mine}:
            theirs = [labelled[op.label] for op in mine]
        if len(mine) != len(theirs):
            continue
        for one, other in zip(mine, theirs, strict=True):
            ends = (
                *zip(one.inputs, other.inputs, strict=False),
                *zip(one.outputs, other.outputs, strict=False),
            )
            yield from ((left, right) for left, right in ends if left and right)


def _may_correspond(mine: Value, theirs: Value) -> bool:
    if has_static_shape(mine) and has_static_shape(theirs):
        return math.prod(static(mine.shape)) == math.prod(static(theirs.shape))
    return mine.type is None or theirs.type is None or type(mine.type) is type(theirs.type)
