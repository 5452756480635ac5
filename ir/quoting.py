"""Commands and flags as the user's shell reads them. A name from a model may have any sign in it."""

from __future__ import annotations

import sys
from collections.abc import Iterable

if sys.platform == "win32":
    from mslex import quote
else:
    from shlex import quote


def command_line(words: Iterable[str]) -> str:
    return " ".join(map(quote, words))


def flag(name: str, value: str) -> str:
    """A value that starts with a dash would be taken for the next flag."""
    return f"{name}{'=' if value.startswith('-') else ' '}{quote(value)}"
