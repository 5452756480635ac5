"""Finds a user's Python by its path or its name."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

from onnxlower.ir import InputError, note_read, unknown_name

from .rule_sets import RuleSet
from .rules import Rule

RuleSource: TypeAlias = Rule | RuleSet | ModuleType | str | os.PathLike[str]


def module_at(where: str) -> ModuleType:
    """`module` or `path/to/file.py`. Modules in the working directory are found too."""
    is_file = where.endswith(".py")
    if is_file and not Path(where).is_file():
        raise InputError(f"there is no file {where}")
    sys.path.insert(0, os.fspath(Path(where).resolve().parent if is_file else Path.cwd()))
    try:
        module = _from_file(Path(where).resolve()) if is_file else import_module(where)
        note_read(Path(getattr(module, "__file__", None) or ""), "code that is being run")
        return module
    except Exception as error:  # it is the user's code, which may raise anything
        cause = error if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        raise InputError(f"cannot import {where!r}: {cause}") from error
    finally:
        sys.path.pop(0)


def _from_file(path: Path) -> ModuleType:
    """By its plain name if that is free, so that its rules pickle. Two folders may both have a rules.py."""
    for name in (path.stem, f"{path.stem} at {path.parent}"):
        known = sys.modules.get(name)
        if known is None:
            break
        if Path(getattr(known, "__file__", None) or "").resolve() == path:
            return known
    spec = spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def imported(spec: str) -> Any:
    """`module:name` or `path/to/file.py:name`."""
    where, _, name = spec.strip().rpartition(":")
    loaded = module_at(where)
    if not hasattr(loaded, name):
        raise unknown_name(
            f"name in {where}", name, (each for each in vars(loaded) if not each.startswith("_"))
        )
    return getattr(loaded, name)


def rules_from(sources: Iterable[RuleSource]) -> RuleSet:
    """Rules, and those of files, of modules and of `module:name`."""
    return RuleSet(*map(_rules_of, sources))


def _rules_of(source: RuleSource) -> RuleSet:
    found: Any = source
    if isinstance(source, str | os.PathLike):
        text = os.fspath(source)
        found = imported(text) if ":" in text and not text.endswith(".py") else module_at(text)
    if isinstance(found, ModuleType):
        # a file may gather rules that it has imported, or only define operators
        return RuleSet(*(each for each in vars(found).values() if isinstance(each, Rule | RuleSet)))
    if not isinstance(found, Rule | RuleSet):
        raise InputError(f"{source!r} is not a rule or a file of rules; a function needs @rule(...)")
    return RuleSet(found)
