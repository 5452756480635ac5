"""The only thing that passes know of a backend."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from onnxlower.ir import Module, Op

from .costs import Costs
from .legality import Limits, Surroundings
from .routing import Routing


class BackendHandler(Limits, Costs, Routing):
    """Says what a backend accepts. Everything is denied until a subclass allows it.

    The least that a subclass overrides is `is_dtype_supported`. Limits that span operands go in
    `refusals`.
    """

    name = "unnamed"
    description = ""
    checked = False  # against the real backend, rather than derived from documents
    provenance = ""
    runtime = ""  # the built-in executor that `compile` asks, if it is installed
    # Python files, or rules, that join the built-in ones whenever a model is lowered for this backend.
    rules: Sequence[Any] = ()

    def ask_backend(self, module: Module) -> list[str] | None:
        """The refusals of the real compiler, or None if there is none to ask."""
        return None

    def pitfalls(self, op: Op, around: Surroundings) -> Iterable[str]:
        """What may go wrong with an op that the backend takes."""
        return ()

    def describe(self) -> Iterator[str]:
        """Lines that list what the backend accepts."""
        yield "(the limits are code: see the handler's class)"
