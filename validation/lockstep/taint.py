"""Tells a fault from a name that means something else in the result, by following the difference downstream.

A fault reaches an output. The other dies out, or a later segment is right only on the result's own values.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from onnxlower.ir import Value

from ..compare import distance, within
from ..verdict import Place
from .cuts import Cut

_NO_EFFECT = 2e-6  # of the peak: some ULPs of float32
_ROUNDING = 4e-3  # some ULPs of float16
_NEARER = 16  # times, for the result's own values to explain a difference


class Taint(NamedTuple):
    place: Place  # where it began
    order: int
    path: frozenset[Cut]


@dataclass
class Taints:
    of: dict[Value, Taint] = field(default_factory=dict)  # by the result's value
    sources: list[Cut] = field(default_factory=list)
    explained: set[Cut] = field(default_factory=set)
    fault: Place | None = None

    def among(self, values: Iterable[Value]) -> Taint | None:
        if not self.of or not (found := [self.of[value] for value in values if value in self.of]):
            return None
        first = min(found, key=lambda each: each.order)
        return first._replace(path=first.path.union(*(each.path for each in found)))

    def begin(self, cut: Cut, place: Place) -> None:
        self.sources.append(cut)
        self._mark(cut, Taint(place, len(self.sources), frozenset()))

    def follow(self, cut: Cut, taint: Taint, want: Any, in_step: Any, own: Any, differs: bool) -> None:
        """The result gave `in_step` for the original's operands, which `differs` or not, and `own` for its own."""
        if differs:
            if distance("", want, own).relative * _NEARER < distance("", want, in_step).relative:
                self.explained |= taint.path
                return
        elif distance("", in_step, own).relative <= _NO_EFFECT:
            return
        self._mark(cut, taint)

    def _mark(self, cut: Cut, taint: Taint) -> None:
        self.of[cut.result] = taint._replace(path=taint.path | {cut})
        if cut.is_output:
            self.fault = self.fault or taint.place

    @property
    def false_cuts(self) -> set[Cut]:
        return self.explained | (set() if self.fault else set(self.sources))


def only_the_fault(right: Any, got: Any) -> Any:
    """Where some elements are infinite, the others' rounding is not followed, since that would never die out."""
    if not isinstance(got, np.ndarray) or got.dtype.kind != "f" or np.shape(right) != got.shape:
        return got
    overflowed = np.isinf(got) & (got != right)
    rest = within("", np.where(overflowed, 0, right), np.where(overflowed, 0, got), _ROUNDING, sums=True)
    return np.where(overflowed, got, right) if overflowed.any() and rest else got
