"""Finds targets: built in, registered by another package, or described in a file."""

from __future__ import annotations

import os
from collections.abc import Callable
from copy import copy
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from typing import TypeAlias

from onnxlower.ir import InputError, unknown_name

from ..handler import BackendHandler
from .target_file import BUILT_IN_FOLDER, built_in_files, read_target

Target: TypeAlias = str | os.PathLike[str] | BackendHandler
ENTRY_POINT_GROUP = "onnxlower.targets"
# Targets that ask a real backend, and so are imported only when they are used.
_CODED = {"onnxruntime": (".onnxruntime", "RuntimeHandler"), "qnn": (".qnn", "QnnHandler")}


def target_names() -> list[str]:
    return sorted({*built_in_files(), *_CODED, *entry_points(group=ENTRY_POINT_GROUP).names})


def get_target(target: Target) -> BackendHandler:
    """The handler for a target's name, or for the path of a target file."""
    if isinstance(target, BackendHandler):
        return target
    name = os.fspath(target)
    if name in _CODED or name in built_in_files():
        return copy(_built_in(name))  # so that a caller who changes it changes nobody else's
    if name.lower().endswith(".toml") or Path(name).is_file():
        return read_target(Path(name))
    for entry in entry_points(group=ENTRY_POINT_GROUP, name=name):
        made = entry.load()
        made = made() if callable(made) else made
        if not isinstance(made, BackendHandler | os.PathLike):
            raise InputError(f"the entry point {entry.value} gives no BackendHandler or target file")
        return get_target(made)
    raise unknown_name("target", name, target_names())


@cache
def _built_in(name: str) -> BackendHandler:
    if name not in _CODED:
        return read_target(BUILT_IN_FOLDER / f"{name}.toml")
    module, attribute = _CODED[name]
    make: Callable[[], BackendHandler] = getattr(import_module(module, __package__), attribute)
    return make()
