"""The verdicts so far, one line each, so that learning can go on where it was stopped."""

from __future__ import annotations

import json
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..backend import require_writable
from ..ir import InputError

FORMAT_VERSION = 1


def _header(line: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(found := json.loads(line), dict) and {"format", "executor"} <= found.keys():
            return found
    return {}


class ProbeLog:
    def __init__(self, path: Path, executor: str, fingerprint: str = "", disposable: bool = False) -> None:
        """`remark` says what became of the verdicts in the file. Those of another executor go only if it is `disposable`."""
        self.path, self._lock, self.remark = path, threading.Lock(), ""
        self._known: dict[str, Sequence[str]] = {}
        require_writable(path)
        header = {"format": FORMAT_VERSION, "executor": executor} | (
            {"fingerprint": fingerprint} if fingerprint else {}
        )
        try:
            lines = path.read_text(encoding="utf-8", errors="replace").splitlines() if path.exists() else []
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        found = _header(lines[0]) if lines else header
        if not found or header | found != header:
            if not (disposable and found.get("format") == FORMAT_VERSION):
                raise InputError(
                    f"{path} is not a journal of {executor} as it is now; remove it to start afresh"
                )
            path.unlink()
            lines, self.remark = (
                [],
                f"{path} is the journal of another executor, or of this one before a change: starting afresh",
            )
        for line in lines[1:]:
            with suppress(ValueError, TypeError):  # the last line may be cut short
                key, result, message = json.loads(line)
                self._known[key] = (result, message)
        if self._known:
            self.remark = f"going on from the {len(self._known)} verdicts in {path}"
        self._write("\n" if lines else f"{json.dumps(header)}\n")

    def get(self, key: str) -> Sequence[str] | None:
        return self._known.get(key)

    def add(self, key: str, verdict: Sequence[str]) -> None:
        self._known[key] = verdict
        self._write(f"{json.dumps([key, *verdict])}\n")

    def _write(self, text: str) -> None:
        try:
            with self._lock, self.path.open("a", encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            raise InputError(f"cannot write {self.path}: {error.strerror}") from None
