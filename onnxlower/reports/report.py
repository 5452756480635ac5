"""A report, and the forms in which it is shown and stored."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path

from ..backend import atomic_file, plain
from ..ir import InputError
from ..validation import Validation
from .data import Leftover, ReportData, Summary
from .text import as_text

FORMAT_VERSION = 1


@dataclass(frozen=True, repr=False)
class Report(ReportData):
    """What was done and what is left. Its fields are the keys of its JSON form."""

    def with_validation(self, validation: Validation) -> Report:
        place = validation.place and replace(validation.place, operands={})
        found = plain(replace(validation, feed=None, place=place))
        del found["feed"]
        if place:
            del found["place"]["operands"]
        return replace(self, validation=found | {"summary": str(validation)})

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT_VERSION, "legal": self.legal, **plain(self)}, indent=1)

    def to_html(self) -> str:
        from .page import as_page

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
