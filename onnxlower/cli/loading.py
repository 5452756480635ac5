"""Opens the model that the flags describe."""

from __future__ import annotations

import os
from argparse import Namespace
from pathlib import Path

from ..frontend import load
from ..ir import InputError, Module


def open_model(arguments: Namespace, path: Path) -> Module:
    output = getattr(arguments, "output", None)
    # Windows cannot replace a file that is mapped.
    mapped = not (os.name == "nt" and output and output.resolve() == path.resolve())
    for flag in ("shape", "dim", "range"):
        given = getattr(arguments, flag)
        if twice := next((name for name, item in given if dict(given)[name] != item), None):
            raise InputError(f"--{flag} is given twice for {twice!r}")
    module = load(path, dict(arguments.shape), dict(arguments.dim), mapped=mapped)
    facts = [fact.strip() for each in arguments.assume for fact in each.split(",")]
    return module.granting(dict(arguments.range), facts, getattr(arguments, "exact", False))


def require_writable(path: Path | None, *sources: Path) -> None:
    """Fail before the work rather than after it."""
    if path is not None and not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    if path is not None and path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    if path is not None and any(path.resolve() == source.resolve() for source in sources):
        raise InputError(f"cannot write {path}: that would overwrite the model")
