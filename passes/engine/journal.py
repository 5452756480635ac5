"""What the passes of a pipeline did, declined to do and relied on."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from onnxlower.ir import Op, Value


class Note(NamedTuple):
    """Something that the user should know: `nan-guard`, `saturated`, `overflow`, `stayed`, ..."""

    topic: str
    text: str


class Decline(NamedTuple):
    rule: str
    reason: str
    hint: str = ""


class Application(NamedTuple):
    """One firing of a rule."""

    pass_name: str
    rule: str
    op: Op | None  # None for a pass that is not made of rules


class PassRecord(NamedTuple):
    name: str
    seconds: float
    ops_before: int
    ops_after: int
    fired: dict[str, int]


@dataclass
class Journal:
    fired: Counter[str] = field(default_factory=Counter)
    rounding: Counter[str] = field(default_factory=Counter)  # firings that may change rounding
    assumptions: dict[str, Counter[str]] = field(default_factory=dict)  # the rules that used each
    notes: dict[Note, None] = field(default_factory=dict)
    declines: dict[Value, list[Decline]] = field(default_factory=dict)  # by an op's first result
    summaries: dict[str, str] = field(default_factory=dict)  # what the rules do that a pass makes for itself
    passes: list[PassRecord] = field(default_factory=list)
