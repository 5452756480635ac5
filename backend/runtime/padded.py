"""Runs a model of bounded shapes as if it were the original."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack

from onnxlower.ir import InputError, Module

from ..export.adapters import adapt, io_recipe
from ..export.padding import Padding
from .execution import Outputs, get_executor, opened
from .executor import Executor, Feed


def execute_padded(
    module: Module, feed: Feed, executor: str | Executor | Callable[[Feed], list[object]] = "onnxruntime"
) -> Outputs:
    """Pad the feed, run the module, and crop its outputs. Raises BoundExceeded.

    `executor` may also be a function that runs the module on a feed, such as a session that is kept open.
    """
    if (padding := Padding.of(module.metadata)) is None:
        raise InputError("the model has no bounded shapes; see --pad")
    recipe, padded = io_recipe(module), padding.pad(feed)
    with ExitStack() as stack:
        run = executor if callable(executor) else opened(module, get_executor(executor), stack)
        results = run(adapt(recipe["inputs"], padded) if recipe else padded)
    named = dict(zip((port.name for port in module.graph.ports), results, strict=True))
    cropped = padding.crop(adapt(recipe["outputs"], named) if recipe else named)
    return Outputs(list(cropped), list(cropped.values()))
