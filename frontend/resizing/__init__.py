"""Changes dimensions that a model fixes."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace

from onnxlower.ir import Dialect, Graph, InputError, Module, Notice, Shape

from .batches import rebatched
from .sizes import Resizer


def with_sizes(module: Module, shapes: Mapping[str, Shape]) -> Module:
    """The module for inputs of other shapes. Raises InputError, naming the node, where that cannot be proved."""
    graph = module.graph
    batches: dict[tuple[int, int], dict[str, int]] = {}
    for value in (value for value in graph.inputs if value.name in shapes):
        if value in graph.defaults:
            raise InputError(
                f"input {value.name!r} has a default of type {value.type}, so its shape cannot change"
            )
        for axis, (old, new) in enumerate(zip(value.shape, shapes[value.name], strict=True)):
            if (
                isinstance(old, int)
                and isinstance(new, int)
                and old != new
                and (old == 1 or (old and not axis))
            ):
                batches.setdefault((old, new), {})[value.name] = axis
                break
    as_a_batch = None
    for (old, new), axes in batches.items():
        # A larger first axis need not be a batch. If the model mixes along it, it is a size like any other.
        try:
            graph = rebatched(graph, module.dialect, axes, old, new)
        except InputError as error:
            if old == 1:
                raise
            as_a_batch = error
    try:
        resized = Resizer(module.dialect).with_inputs(graph, shapes)
    except InputError as error:
        raise as_a_batch or error from None
    _tell_of_mixing(graph, module.dialect, shapes)
    return replace(module, graph=resized, source=None)


def _tell_of_mixing(graph: Graph, dialect: Dialect, shapes: Mapping[str, Shape]) -> None:
    """Along such an axis nothing proves that a constant, such as the divisor of a mean, does not hold the old size."""
    changes: dict[tuple[int, int, int], dict[str, int]] = {}
    for value in (value for value in graph.inputs if value.name in shapes):
        for axis, (old, new) in enumerate(zip(value.shape, shapes[value.name], strict=True)):
            if isinstance(old, int) and isinstance(new, int) and old and old != new:
                changes.setdefault((axis, old, new), {})[value.name] = axis
    for (axis, old, new), axes in changes.items():
        try:
            rebatched(graph, dialect, axes, old, new)
        except InputError as error:
            where = str(error).partition(": ")[2]
            warnings.warn(
                f"the model mixes along axis {axis} of {next(iter(axes))!r} ({where}). "
                f"Each op keeps its constants: check that none of them depends on the old size, {old}",
                Notice,
                stacklevel=4,
            )
