"""The values that are looked up in a table as they stand, with its number of entries."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress

from ..definition import Trait
from ..dims import Dim
from ..errors import Declined
from ..graph import Graph, Op, Value
from ..types import element_dtype


def table_sizes(
    ops: Sequence[Op], looks_up: Callable[[Op], bool], passes_on: Callable[[Op], bool]
) -> dict[Value, int]:
    sizes: dict[Value, int] = {}
    for op in reversed(ops):
        found: dict[Value | None, Dim] = {}
        if op.definition.lookups and looks_up(op):
            with suppress(Declined, IndexError):
                found = {op.optional(slot): size for slot, size in op.definition.lookups(op).items()}
        if sizes and op.outputs and op.outputs[0] in sizes and passes_on(op):
            found[op.input] = sizes[op.output]
        for index, size in found.items():
            if index is not None and isinstance(size, int):
                sizes[index] = min(size, sizes.get(index, size))
    return sizes


def proved_table_sizes(graph: Graph) -> dict[Value, int]:
    """The model has no result unless every element is inside the table. A body may never run, so it proves nothing."""
    return table_sizes(graph.ops, lambda op: op.code in _CHECKING, _keeps_every_element)


_CHECKING = ("Gather", "com.microsoft.EmbedLayerNormalization")


def _keeps_every_element(op: Op) -> bool:
    if op.code != "Cast":
        return op.has(Trait.RESHAPES) or op.code in ("Transpose", "Identity")
    source, result = (element_dtype(value.type) for value in (op.input, op.output))
    if not (source and result and source.is_integer):
        return False
    return result.bounds[0] <= source.bounds[0] and source.bounds[1] <= result.bounds[1]
