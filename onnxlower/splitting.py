"""Cuts a model into the parts that a target runs and those that are left to its host."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from . import api
from .backend import (
    BackendHandler,
    Chain,
    Executor,
    Feed,
    Hosting,
    Piece,
    Target,
    get_executor,
    get_target,
    make_pieces,
    save_pieces,
    source_node,
)
from .ir import Module, Trait, is_bridge, unknown_name
from .passes import illegal_ops
from .validation import Options, Source, Validation, as_feeds, compare_models

_ROUNDS = 4  # each moves to the host what the last one's new edges cut off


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


def split(module: Module, target: Target, *, host: Iterable[str] = (), **options: Any) -> Split:
    """Lower a module, with the `options` of `lower`, and cut it into as few parts as its dependencies allow.

    `host` names op types or nodes that stay on the host. The host's parts hold the module's own nodes, not their lowerings.
    """
    handler, hosted = get_target(target), _named(module, [host] if isinstance(host, str) else host)
    original, bounds = module, options.pop("bounds", None)
    if options.pop("pad", False) or bounds:
        granted = module.granting(
            options.pop("ranges", None), options.get("assume", ()), options.get("exact", False)
        )
        module = api.pad(granted, bounds)
    first = lowered = api.lower(module, Hosting(handler, hosted) if hosted else handler, **options)
    for _ in range(_ROUNDS):
        parts = _parts(lowered.module, handler, hosted)
        on_host = [
            op for each in parts if not each.on_target for op in each.module.graph.walk() if not is_bridge(op)
        ]
        if all(op.origin is None or op.origin.node in hosted for op in on_host):
            break
        hosted = hosted | set(map(source_node, on_host))
        lowered = api.lower(module, Hosting(handler, hosted), **options)
    else:
        parts = _parts(lowered.module, handler, hosted)
    # Only the first lowering tried to make those nodes legal, and knows why it could not.
    why = {name: getattr(first.report, name) for name in ("illegal", "dynamic")}
    return Split(parts, original, lowered.with_report(replace(lowered.report, **why)))


def _named(module: Module, names: Iterable[str]) -> set[str]:
    ops, labels = module.graph.ops, set()
    for name in names:
        if not (found := [op for op in ops if name in (op.code, op.kind.type, op.label)]):
            raise unknown_name("op or node", name, {each for op in ops for each in (op.code, op.label)})
        labels |= {each.label for op in found for each in op.walk()}
    return labels


def _parts(module: Module, handler: BackendHandler, hosted: Collection[str]) -> tuple[Piece, ...]:
    """More goes to the host than is refused: an op that was legal only beside a neighbour from which a cut parts it,
    and a part between two of the host's that has no product to compute, which is not worth two transfers.
    """
    refused = {each.op for each in illegal_ops(module, handler)}
    refused |= {op for op in module.graph.walk() if source_node(op) in hosted}
    makers, on_host = {value: op for op in module.graph.walk() for value in op.results}, set(refused)
    while True:
        pieces = make_pieces(module, handler, on_host)
        left = {
            piece: [each.op for each in illegal_ops(piece.module, handler)]
            for piece in pieces
            if piece.on_target
        }
        light = (op for piece in filter(_is_light, pieces[1:-1]) for op in piece.module.graph.ops)
        more = {makers[v] for op in chain(*left.values(), light) for v in op.results if v in makers} - on_host
        if not more:
            return tuple(
                Piece(left.get(each) == [], each.module, tuple(op for op in each.cut_by if op in refused))
                for each in pieces
            )
        on_host |= more


def _is_light(piece: Piece) -> bool:
    return piece.on_target and not any(
        op.has(Trait.CONTRACTS) or op.has(Trait.RECURRENT) for op in piece.module.graph.walk()
    )
