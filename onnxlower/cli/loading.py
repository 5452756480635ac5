"""Opens the model that the flags describe."""

from __future__ import annotations

import json
import sys
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from onnxlower.validation import read_arrays, read_inputs

from ..backend import Feed
from ..compiling import CompileError, Settings, require_true_grants
from ..ir import InputError, Module, printable
from ..validation import Outcome, Source, Validation


def model_options(arguments: Namespace) -> dict[str, Any]:
    """The flags that say how to read a model and what is granted, as arguments of `compile`."""
    for flag in ("shape", "dim", "range", "fix", "layout"):
        _require_once(arguments, flag)
    fixed = {name: _value(name, text) for name, text in arguments.fix}
    return {
        "shapes": dict(arguments.shape),
        "dims": dict(arguments.dim),
        "fix": fixed,
        "layouts": dict(arguments.layout),
        "freeze_weights": arguments.freeze_weights,
        "ranges": {name: bounds for name, bounds in arguments.range if name not in fixed},
        "assume": listed(arguments.assume),
        "exact": getattr(arguments, "exact", False),
    }


def padding_options(arguments: Namespace) -> dict[str, Any]:
    _require_once(arguments, "bound")
    return {"pad": arguments.pad, "bounds": dict(arguments.bound)}


def _require_once(arguments: Namespace, flag: str) -> None:
    given = getattr(arguments, flag)
    if twice := next((name for name, item in given if dict(given)[name] != item), None):
        raise InputError(f"--{flag} is given twice for {twice!r}")


def open_model(arguments: Namespace, path: Path) -> Module:
    return Settings(path, **model_options(arguments)).opened()


def changed_source(arguments: Namespace, path: Path, module: Module) -> Source | None:
    return Settings(path, **model_options(arguments)).source(module)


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


def refutes_a_grant(module: Module, feeds: Iterable[Feed] | None) -> bool:
    """Whether the user's own inputs break what they promised. It says so."""
    try:
        require_true_grants(module, feeds or ())
    except CompileError as error:
        print(printable(f"onnxlower: {error}"), file=sys.stderr)
        return True
    return False


def tell_why_not_validated(validation: Validation | None, what: str, executor: object) -> None:
    if validation is None or validation:
        return
    if executor:
        message = f"the {what} is not right on the executor; `compile --repair` looks for a form that is"
    elif validation.outcome is Outcome.NOT_PROVEN:
        message = (
            f"the {what} is not proven right; give --inputs or --timeout, or do without by --no-validate"
        )
    else:
        return
    print(printable(f"onnxlower: {message}"), file=sys.stderr)
