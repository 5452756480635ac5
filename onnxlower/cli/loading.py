"""Opens the model that the flags describe."""

from __future__ import annotations

import json
import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from onnxlower.backend import read_arrays, read_inputs

from ..frontend import load
from ..ir import InputError, Module


def open_model(arguments: Namespace, path: Path) -> Module:
    output = getattr(arguments, "output", None)
    # Windows cannot replace a file that is mapped.
    mapped = not (os.name == "nt" and output and output.resolve() == path.resolve())
    for flag in ("shape", "dim", "range", "fix", "layout"):
        given = getattr(arguments, flag)
        if twice := next((name for name, item in given if dict(given)[name] != item), None):
            raise InputError(f"--{flag} is given twice for {twice!r}")
    fixed = {name: _value(name, text) for name, text in arguments.fix}
    module = load(
        path,
        dict(arguments.shape),
        dict(arguments.dim),
        mapped=mapped,
        fix=fixed,
        layouts=dict(arguments.layout),
    )
    ranges = {name: bounds for name, bounds in arguments.range if name not in fixed}
    return module.granting(ranges, listed(arguments.assume), getattr(arguments, "exact", False))


def listed(words: list[str]) -> list[str]:
    return [name.strip() for each in words for name in each.split(",")]


def _value(name: str, text: str) -> Any:
    if text.lower().endswith(".npy"):
        return read_arrays(text)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"--fix {name}: {text!r} is neither JSON nor FILE.npy: {error}") from None


def given_feeds(arguments: Namespace, module: Module) -> list[dict[str, Any]] | None:
    return read_inputs(module, *arguments.inputs, fixed=dict(arguments.fix)) or None
