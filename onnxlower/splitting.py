"""Cuts a model into the parts that a target runs and those that are left to its host."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from . import api
from .backend import (
    BackendHandler,
    Chain,
    Executor,
    Feed,
    Piece,
    Target,
    Validation,
    get_executor,
    get_target,
    make_pieces,
    save_pieces,
    validate,
)
from .ir import Module
from .passes import illegal_ops


@dataclass(frozen=True)
class Split:
    """A lowered model as `parts` in running order. Each that is `on_target` is legal as a model of its own."""

    parts: tuple[Piece, ...]
    original: Module
    lowered: api.Result

    def validate(
        self,
        *,
        inputs: Feed | Sequence[Feed] | None = None,
        seed: int = 0,
        executor: str | Executor | None = None,
        timeout: float | None = None,
    ) -> Validation:
        """Run the parts one after the other, against the original. `executor` runs the legal ones."""
        backend = get_executor(executor) if executor else None
        chain = Chain.of([(each.module, backend if each.on_target else None) for each in self.parts])
        return validate(
            self.original, self.lowered.module, inputs=inputs, seed=seed, executor=chain, timeout=timeout
        )

    def save(self, folder: str | os.PathLike[str], *, external_data: bool = False) -> None:
        """Write `part_N.onnx` and `manifest.json`."""
        save_pieces(self.parts, Path(folder), external_data)


def split(module: Module, target: Target, **options: Any) -> Split:
    """Lower a module, with the `options` of `lower`, and cut it into as few parts as its dependencies allow."""
    handler = get_target(target)
    lowered = api.lower(module, handler, **options)
    return Split(_legal_alone(lowered.module, handler), module, lowered)


def _legal_alone(module: Module, handler: BackendHandler) -> tuple[Piece, ...]:
    """An op may be legal only beside a neighbour. If a cut parts the two, it goes to the host as well."""
    refused = {each.op for each in illegal_ops(module, handler)}
    makers = {value: op for op in module.graph.walk() for value in op.results}
    while True:
        pieces = make_pieces(module, handler, refused)
        left = (each.op for piece in pieces if piece.on_target for each in illegal_ops(piece.module, handler))
        if not (more := {makers[value] for op in left for value in op.results if value in makers} - refused):
            return tuple(
                replace(each, on_target=each.on_target and not illegal_ops(each.module, handler))
                for each in pieces
            )
        refused |= more
