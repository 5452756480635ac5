"""What a validation found."""

from __future__ import annotations

from dataclasses import dataclass, field

from onnxlower.backend import Feed
from onnxlower.ir import StrEnum

from .compare import Difference

_RULES_NAMED = 6  # a long derivation is mostly casts and reshapes, which come last


class Outcome(StrEnum):
    """What validation found."""

    MATCH = "match"
    MISMATCH = "mismatch"
    NOT_PROVEN = "not proven"
    COULD_NOT_RUN = NOT_PROVEN


@dataclass(frozen=True, slots=True)
class Place:
    """The first segment that differs."""

    difference: Difference  # of the value with which it ends
    node: str  # that makes this value in the original
    code: str
    other_node: str = ""  # that makes it in the result
    rules: tuple[str, ...] = ()  # that made the result's ops there
    operands: Feed = field(default_factory=dict, repr=False)  # the original's values that show it, by name

    def __str__(self) -> str:
        rules = f", through {', '.join(self.rules[:_RULES_NAMED])}" if self.rules else ""
        return f"{self.difference.name!r}, made by {self.code} {self.node!r}{rules}"


@dataclass(frozen=True, slots=True)
class Validation:
    """The verdict of `validate`. It is true only for a match."""

    outcome: Outcome
    outputs: tuple[Difference, ...] = ()  # the largest error of each output, from end to end
    cause: str = ""
    set_aside: tuple[str, ...] = ()  # feeds and nodes that prove nothing, and why
    feeds: int = 0
    executor: str = ""
    feed: Feed | None = None  # the one on which a mismatch was found
    place: Place | None = None  # where a mismatch begins
    segments: tuple[Difference, ...] = ()  # the largest error of each segment by itself, in running order
    compared: int = 0  # of the original's `nodes`
    nodes: int = 0

    def __bool__(self) -> bool:
        return self.outcome is Outcome.MATCH

    def __str__(self) -> str:
        if not self:
            where = f"; the first difference is in {self.place}" if self.place else ""
            return f"{self.outcome}: {self.cause}{where}"
        feeds = "1 feed" if self.feeds == 1 else f"{self.feeds} feeds"
        own = f", {_largest(self.segments)} within a segment" if self.segments else ""
        return (
            f"match on {feeds} in {self.executor}, {self.compared} of {self.nodes} nodes compared, "
            f"largest error {_largest(self.outputs)} of the peak{own}"
        )


def _largest(differences: tuple[Difference, ...]) -> str:
    return f"{max((each.relative for each in differences), default=0.0):.2g}"
