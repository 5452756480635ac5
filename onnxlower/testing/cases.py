"""A model with inputs, and the folder in which a finding is kept."""

from __future__ import annotations

import io
import json
import os
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ..backend import Feed, atomic_file, require_ours, save
from ..frontend import ModelSource, load
from ..ir import InputError, Module, command_line
from ..validation import conformed, read_feed

FORMAT_VERSION = 1
_SIGNATURE = b"onnxlower"
_TEXT_LIMIT_BYTES = 1 << 20


@dataclass(frozen=True)
class Case:
    """A module and feeds for it. `module.grants` has the ranges and assumptions that they respect."""

    module: Module
    feeds: tuple[Feed, ...]

    @property
    def size(self) -> int:
        return self.module.op_counts().total()

    def __repr__(self) -> str:
        return f"Case(\n{self.module}\n{self.module.grants}\n{self.feeds[:1]})"

    def save(self, folder: str | os.PathLike[str], subject: Sequence[str] = (), **about: Any) -> None:
        """Write `model.onnx`, `model.onnxtxt`, `inputs.npz` and `finding.json`.

        `subject` is the flags that name what was tested, for the command that replays it.
        """
        path, grants = Path(folder), self.module.grants
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot make the folder {path}: {error.strerror}") from None
        record = {
            "format": FORMAT_VERSION,
            **about,
            "replay": command_line(["onnxlower", "replay", str(path), *subject]),
            "ranges": {name: [repr(end) for end in ends] for name, ends in grants.ranges.items()},
            "assume": sorted(grants.assumptions),
            "exact": grants.exact,
        }
        if not (path / "finding.json").exists():
            for name in ("model.onnx", "model.onnxtxt", "inputs.npz"):
                require_ours(path / name, False)
        with atomic_file(path / "finding.json") as file:  # first, since it says whose the other files are
            file.write(json.dumps(record, indent=1).encode())
        save(self.module, path / "model.onnx")
        if (path / "model.onnx").stat().st_size < _TEXT_LIMIT_BYTES:
            save(self.module, path / "model.onnxtxt")
        write_feed(self.feeds[0], path / "inputs.npz")

    @staticmethod
    def load(folder: str | os.PathLike[str]) -> Case:
        path = Path(folder)
        try:
            record = json.loads((path / "finding.json").read_text(encoding="utf-8-sig"))
            version = record["format"]
            if version == FORMAT_VERSION:
                ranges = {
                    name: (_number(low), _number(high)) for name, (low, high) in record["ranges"].items()
                }
                grants = (ranges, record["assume"], record["exact"])
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{path} is not a saved finding: {error}") from None
        if version != FORMAT_VERSION:
            raise InputError(f"{path} has format {version}, but this release reads {FORMAT_VERSION}")
        module = load(path / "model.onnx").granting(*grants)
        return Case(module, (conformed(module, read_feed(path / "inputs.npz")),))


def module_of(model: Module | ModelSource) -> Module:
    """A test's model, which may also be ONNX text, with or without its header."""
    if isinstance(model, str) and "=>" in model:
        header = "" if model.lstrip().startswith("<") else '<ir_version: 10, opset_import: ["" : 21]>\n'
        model = onnx.parser.parse_model(header + model)
    return model if isinstance(model, Module) else load(model)


def _number(text: str) -> float:
    return int(text) if text.lstrip("-").isdecimal() else float(text)


def is_own_feed(path: Path) -> bool:
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return archive.comment == _SIGNATURE
    return False


def write_feed(feed: Feed, path: Path) -> None:
    """An `.npz` file. `numpy.savez` could not take an input that is named `file`."""
    with atomic_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.comment = _SIGNATURE
        for name, item in feed.items():
            array, buffer = np.asarray(item), io.BytesIO()
            np.save(buffer, array.astype(str) if array.dtype == object else array, allow_pickle=False)
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), buffer.getvalue())
