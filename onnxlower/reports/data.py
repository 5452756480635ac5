"""A report as plain data."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

ON_THE_HOST = "run it on the host (--allow-illegal), or write a rule for it (docs/writing-a-pass.md)"


@dataclass(frozen=True)
class Summary:
    """Counts over the ops of a module and their results."""

    ops: dict[str, int]
    ranks: dict[str, int]
    dtypes: dict[str, int]
    weight_bytes: int
    opset: int
    # None in a report from a release that did not count them.
    multiplications: int | None = None
    moved_bytes: int | None = None
    peak_bytes: int | None = None


@dataclass(frozen=True)
class Leftover:
    """An op that the target refuses. `declines` has a `rule`, `reason` and `hint` for each rule tried."""

    op: str
    node: str
    source: str  # the node of the imported model that it came from
    cause: str
    reasons: list[str]
    declines: list[dict[str, str]]
    next_step: str
    # The values that it reads and makes, each with its `name`, `type` and the `ops` at its other end.
    operands: list[dict[str, Any]]
    results: list[dict[str, Any]]


@dataclass(frozen=True)
class ReportData:
    before: Summary
    after: Summary
    pipeline: str = ""
    target: str | None = None
    target_checked: bool = False
    illegal: list[Leftover] = field(default_factory=list)
    pieces: list[dict[str, Any]] = field(default_factory=list)
    dynamic: list[str] = field(default_factory=list)
    assumptions: dict[str, list[str]] = field(default_factory=dict)
    rounding: list[str] = field(default_factory=list)
    notes: list[dict[str, str]] = field(default_factory=list)
    passes: list[dict[str, Any]] = field(default_factory=list)
    provenance: list[dict[str, Any]] = field(default_factory=list)
    io: dict[str, Any] | None = None
    validation: dict[str, Any] | None = None
    denied: list[dict[str, str]] = field(default_factory=list)  # the forms that a repair had to avoid
    repaired_target: str = ""  # a target file that denies those
    # the `runtime`, and whether it was asked `to` run or compile
    asked: dict[str, str] = field(default_factory=dict)
    runtime: str = ""  # the extra with which the target's own could be asked
    model: str = ""  # its file, or else its graph's name
    command: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    sizes: list[dict[str, Any]] = field(default_factory=list)  # the bounded ones
    failure: str = ""  # why the result was not written
    remedies: list[str] = field(default_factory=list)  # the flags with which a refused model was legal
    quantization: dict[str, Any] | None = None
    # the nodes that no quantizer may touch, and `why`
    spared: list[dict[str, str]] = field(default_factory=list)
    layers: list[dict[str, Any]] = field(default_factory=list)  # each source node's cost, in running order
    expansions: list[dict[str, Any]] = field(default_factory=list)  # what a few of them became
    rules: dict[str, str] = field(default_factory=dict)  # what each rule does that the report names
    grown: list[dict[str, Any]] = field(default_factory=list)  # the source nodes whose cost rose most

    @property
    def legal(self) -> bool:
        return not self.illegal
