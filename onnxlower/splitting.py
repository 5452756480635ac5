"""Cuts a model into the parts that a target runs and those that are left to its host."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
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
    get_executor,
    get_target,
    make_pieces,
    save_pieces,
)
from .ir import Module, Trait
from .passes import illegal_ops
from .validation import Options, Source, Validation, as_feeds, compare_models


@dataclass(frozen=True)
class Split:
    """A lowered model as `parts` in running order. Each that is `on_target` is legal as a model of its own."""

    parts: tuple[Piece, ...]
    original: Module
    lowered: api.Result
    _source: Source | None = None  # of an original that was changed as it was read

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
        chained = Chain.of([(each.module, backend if each.on_target else None) for each in self.parts])
        options = Options(
            as_feeds(inputs), seed, executor=chained, timeout=timeout, source=self._source, real_feeds=True
        )
        return compare_models(
            self.original, self.lowered.module, options.for_target(self.lowered._run.handler)
        )

    def save(self, folder: str | os.PathLike[str], *, external_data: bool = False) -> None:
        """Write `part_N.onnx` and `manifest.json`."""
        save_pieces(self.parts, Path(folder), external_data)


def split(module: Module, target: Target, **options: Any) -> Split:
    """Lower a module, with the `options` of `lower`, and cut it into as few parts as its dependencies allow."""
    handler = get_target(target)
    lowered = api.lower(module, handler, **options)
    return Split(_parts(lowered.module, handler), module, lowered)


def _parts(module: Module, handler: BackendHandler) -> tuple[Piece, ...]:
    """More goes to the host than is refused: an op that was legal only beside a neighbour from which a cut parts it,
    and a part between two of the host's that has no product to compute, which is not worth two transfers.
    """
    refused = {each.op for each in illegal_ops(module, handler)}
    makers, on_host = {value: op for op in module.graph.walk() for value in op.results}, set(refused)
    while True:
        pieces = make_pieces(module, handler, on_host)
        left = {
            piece: [each.op for each in illegal_ops(piece.module, handler)]
            for piece in pieces
            if piece.on_target
        }
        light = (
            op
            for piece in pieces[1:-1]
            if piece.on_target and _is_light(piece)
            for op in piece.module.graph.ops
        )
        more = {makers[v] for op in chain(*left.values(), light) for v in op.results if v in makers} - on_host
        if not more:
            return tuple(
                Piece(left.get(each) == [], each.module, tuple(op for op in each.cut_by if op in refused))
                for each in pieces
            )
        on_host |= more


def _is_light(piece: Piece) -> bool:
    return not any(op.has(Trait.CONTRACTS) or op.has(Trait.RECURRENT) for op in piece.module.graph.walk())
