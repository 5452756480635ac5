"""Keeps the files that a vendor's converter makes of the result."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path

from ..backend import VENDORS, ExecutionError, Executor, External, atomic_file, serialised
from ..ir import InputError, Module
from .job import CompileError


class Conversion:
    """It does nothing without a `folder`."""

    def __init__(self, backend: Executor | None, folder: str | os.PathLike[str] | None) -> None:
        self.folder, self.converter = Path(folder or ""), None
        if folder is None:
            return
        if not (isinstance(backend, External) and backend.vendor and backend.vendor.files):
            having = ", ".join(name for name, vendor in VENDORS.items() if vendor.files)
            raise InputError(f"--keep-converted needs an executor that has a converter: {having}")
        if self.folder.exists() and not self.folder.is_dir():
            raise InputError(f"--keep-converted needs a folder, which {folder} is not")
        self.converter = backend

    def files(self, module: Module, file: Path | None) -> dict[str, bytes]:
        """By their suffixes."""
        if self.converter is None:
            return {}
        try:
            with nullcontext(file) if file else serialised(module) as model:
                return self.converter.convert(model)
        except ExecutionError as error:
            raise CompileError(f"the converter of {self.converter.name} fails: {error}") from None

    def keep(self, files: Mapping[str, bytes], stem: str) -> None:
        for suffix, content in files.items():
            self.folder.mkdir(parents=True, exist_ok=True)
            with atomic_file(self.folder / (stem + suffix)) as file:
                file.write(content)
