"""What one feed showed on its way through the segments."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from onnxlower.ir import Graph, Op

from ..compare import Difference
from ..verdict import Place
from .cuts import Cut
from .segments import SegmentPair
from .taint import Taint, Taints


@dataclass
class Findings:
    expected: dict[Cut, Any] = field(default_factory=dict)  # the original's outputs
    outputs: dict[Cut, Difference] = field(default_factory=dict)  # from end to end
    own: dict[Cut, Difference] = field(default_factory=dict)  # of each cut that was proven
    unproven: dict[Cut, str] = field(default_factory=dict)
    compared: set[Op] = field(default_factory=set)
    skipped: dict[Op, str] = field(default_factory=dict)  # the same in both models, and not run
    branches: set[tuple[Op, Graph]] = field(default_factory=set)
    taints: Taints = field(default_factory=Taints)
    complete: bool = True

    def count(self, pair: SegmentPair, differences: Sequence[Difference]) -> None:
        for cut, difference in zip(pair.cuts, differences, strict=True):
            if difference.proves_nothing:
                self.unproven.setdefault(cut, "rounding can change it by as much as its size")
            elif not difference.fault:
                self.own[cut] = difference
        self.count_ops(pair)

    def count_ops(self, pair: SegmentPair) -> None:
        if all(cut in self.own for cut in pair.cuts):
            self.compared.update(pair.original.ops)


class Stopped(Exception):
    """The walk cannot go on from a difference. With a `taint`, that may be due to a false cut."""

    def __init__(self, place: Place, taint: Taint | None = None) -> None:
        self.place, self.taint = place, taint
