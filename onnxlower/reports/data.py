"""A report as plain data, and its JSON form."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..backend import atomic_file, plain
from ..ir import InputError
from ..validation import Validation
from .page import as_page
from .text import as_text

FORMAT_VERSION = 1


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
class Report:
    """What was done and what is left. Its fields are the keys of its JSON form."""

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
    model: str = ""  # its file, or else its graph's name
    command: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    grown: list[dict[str, Any]] = field(default_factory=list)  # the source nodes whose cost rose most

    @property
    def legal(self) -> bool:
        return not self.illegal

    def with_validation(self, validation: Validation) -> Report:
        found = plain(replace(validation, feed=None))
        del found["feed"]
        return replace(self, validation=found | {"summary": str(validation)})

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT_VERSION, "legal": self.legal, **plain(self)}, indent=1)

    def to_html(self) -> str:
        return as_page(self)

    def to_text(self, verbose: bool = False) -> str:
        """For the terminal. Unless `verbose`, a refusal has only the declines that the user can act on."""
        return as_text(self, verbose)

    def __str__(self) -> str:
        return self.to_text()

    def __repr__(self) -> str:
        return f"<report: {sum(self.after.ops.values())} ops, {len(self.illegal)} illegal>"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a page if the name ends in `.html`, else JSON."""
        text = self.to_html() if Path(path).suffix.lower() in (".html", ".htm") else self.to_json()
        with atomic_file(Path(path)) as file:
            file.write(text.encode(errors="backslashreplace"))

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Report:
        """Open a report that was saved as JSON."""
        try:
            found = json.loads(Path(path).read_text(encoding="utf-8-sig"))
            version, _ = found.pop("format"), found.pop("legal")
            if version == FORMAT_VERSION:
                found |= {side: Summary(**found[side]) for side in ("before", "after")}
                return Report(**found | {"illegal": [Leftover(**each) for each in found["illegal"]]})
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{path} is not a report: {error}") from None
        raise InputError(f"{path} has format {version}, but this release reads {FORMAT_VERSION}")
