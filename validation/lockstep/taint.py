"""Tells a fault from a name that means something else in the result, by following the difference downstream.

The other is soon absorbed, as a shift is by a Softmax, or a later segment is right only on the result's own values.
A fault spreads, even where no output shows it on this feed.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from onnxlower.ir import Op, Trait, Value

from ..compare import Allowance, distance, within
from ..verdict import Place
from .cuts import Cut

_NO_EFFECT = 2e-6  # of the peak: some ULPs of float32
_MAX_DEPTH = 3  # segments; a mask is scaled and added before it is absorbed
_ROUNDING = Allowance(4e-3, sums=True)  # some ULPs of float16
_NEARER = 16  # times, for the result's own values to explain a difference


class Taint(NamedTuple):
    place: Place  # where it began
    order: int
    path: frozenset[Cut] = frozenset()
    depth: int = 0  # how many segments have computed on it


@dataclass
class Taints:
    of: dict[Value, Taint] = field(default_factory=dict)  # by the result's value
    sources: list[Cut] = field(default_factory=list)
    explained: set[Cut] = field(default_factory=set)
    absorbed: set[Cut] = field(default_factory=set)
    fault: Place | None = None

    def among(self, values: Iterable[Value]) -> Taint | None:
        if not self.of or not (found := [self.of[value] for value in values if value in self.of]):
            return None
        first = min(found, key=lambda each: each.order)
        return first._replace(
            path=first.path.union(*(e.path for e in found)), depth=max(e.depth for e in found)
        )

    def begin(self, cut: Cut, place: Place) -> None:
        self.sources.append(cut)
        self._mark(cut, Taint(place, len(self.sources)))

    def follow(
        self, cut: Cut, ops: Sequence[Op], taint: Taint, want: Any, in_step: Any, own: Any, differs: bool
    ) -> None:
        """These `ops` gave `in_step` for the original's operands, which `differs` or not, and `own` for the result's."""
        if differs and distance("", want, own).relative * _NEARER < distance("", want, in_step).relative:
            self.explained |= taint.path
        elif differs or distance("", in_step, own).relative > _NO_EFFECT:
            depth = taint.depth + any(not op.has(Trait.MOVES_DATA) for op in ops)
            self._mark(
                cut,
                taint._replace(depth=depth),
                depth > _MAX_DEPTH or any(op.has(Trait.CONTRACTS) for op in ops),
            )
        elif any(op.has(Trait.GATHERS) and op.operands[-1].tensor is None for op in ops):
            self.fault = self.fault or taint.place  # another feed would pick it
        else:
            self.absorbed |= taint.path

    def _mark(self, cut: Cut, taint: Taint, spreads: bool = False) -> None:
        self.of[cut.result] = taint._replace(path=taint.path | {cut})
        if cut.is_output or spreads:
            self.fault = self.fault or taint.place

    @property
    def false_cuts(self) -> set[Cut]:
        return self.explained | (set() if self.fault else {*self.sources, *self.absorbed})


def only_the_fault(right: Any, got: Any) -> Any:
    """Where some elements are infinite, the others' rounding is not followed, since that would never die out."""
    if not isinstance(got, np.ndarray) or got.dtype.kind != "f" or np.shape(right) != got.shape:
        return got
    overflowed = np.isinf(got) & (got != right)
    rest = within("", np.where(overflowed, 0, right), np.where(overflowed, 0, got), _ROUNDING)
    return np.where(overflowed, got, right) if overflowed.any() and rest else got
