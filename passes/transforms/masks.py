"""Makes masks no larger than they have to be. Beside -3.4e38, a quantizer has no steps left for the scores."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from onnxlower.backend import ExecutionError, Feed, get_executor, opened
from onnxlower.ir import Array, Graph, Module, Op, Tensor, Trait, Value, is_float, with_outputs

from ..engine import Run
from .decomposing import decomposed

_MASK = 1e4  # the least magnitude of a constant that is taken for one
_SIZES = (16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048, 4096)
_WEIGHT_LOST = 1e-8  # by which a Softmax may change: below its rounding
_ARITHMETIC = ("Add", "Sub", "Mul", "Neg", "Sum", "Equal", "Not", "And", "Or", "Cast", "CastLike")
_FEEDS = 32  # more tell little more


def with_small_masks(module: Module, run: Run) -> Module:
    """Shrink each mask before a Softmax as far as the given inputs show to be safe, and then leave room for others."""
    module = _without_fused_attention(module, run)
    if not (fills := _fills(module.graph)):
        return module
    names = ", ".join(repr(each.name) for each in dict.fromkeys(value for _, value in fills))
    if not run.feeds:
        run.note("stayed", f"the masks {names}: how small they may be depends on the data; give --inputs")
        return module
    feeds = run.feeds[:: len(run.feeds) // _FEEDS + 1]
    try:
        place = bisect_left(
            _SIZES, True, key=lambda size: _changes_nothing(module, _shrunk(module, fills, size), feeds)
        )
    except ExecutionError as error:
        run.note("stayed", f"the masks {names}: the model does not run: {error}")
        return module
    if place + 1 >= len(_SIZES):
        run.note(
            "stayed",
            f"the masks {names}: a smaller one changes the weights, as in a row that is wholly masked",
        )
        return module
    run.note("masks", f"{names} shrank to {_SIZES[place + 1]}; the given inputs need {_SIZES[place]}")
    run.adopt(shrunk := _shrunk(module, fills, _SIZES[place + 1]))
    return shrunk


def _without_fused_attention(module: Module, run: Run) -> Module:
    """Its masks come to light only as it is taken apart."""
    return decomposed(module, run, lambda op: op.has(Trait.TAKES_MASKS) and op.has(Trait.CONTRACTS))


def _softmaxes(graph: Graph) -> list[Op]:
    return [op for op in graph.ops if op.code == "Softmax"]


def _fills(graph: Graph) -> dict[tuple[Op, Value], None]:
    """The huge constants on the way to a Softmax, each with its reader."""
    seen, pending, found = set[Op](), [op.input for op in _softmaxes(graph)], dict[tuple[Op, Value], None]()
    while pending:
        op = graph.producer(pending.pop())
        if (
            op
            and op not in seen
            and (op.has(Trait.SELECTS) or op.code in _ARITHMETIC)
            and not op.attrs.graphs
        ):
            seen.add(op)
            pending += op.operands
            found |= {(op, value): None for value in op.operands if _is_huge(value)}
    return found


def _is_huge(value: Value) -> bool:
    return (
        value.tensor is not None
        and is_float(value)
        and any((np.abs(each) >= _MASK).any() for each in value.tensor.blocks())
    )


def _shrunk(module: Module, fills: dict[tuple[Op, Value], None], size: int) -> Module:
    small = {}
    for value in {value for _, value in fills}:
        assert value.tensor is not None
        array = value.tensor.array()
        small[value] = Value.constant(
            Tensor.of(np.where(np.abs(array) >= _MASK, np.sign(array) * size, array), value.dtype), value.name
        )
    ops = (
        op.rewired([small[v] if v and (op, v) in fills else v for v in op.inputs]) for op in module.graph.ops
    )
    return module.with_graph(replace(module.graph, ops=tuple(ops)))


def _weights(module: Module, feeds: Sequence[Feed]) -> Iterator[list[Array]]:
    """Computed again for each comparison, since those of all feeds together can fill the memory."""
    watched = with_outputs(module, [op.output for op in _softmaxes(module.graph)])
    with ExitStack() as stack:
        yield from map(opened(watched, get_executor("onnxruntime"), stack), feeds)


def _changes_nothing(original: Module, shrunk: Module, feeds: Sequence[Feed]) -> bool:
    pairs = (
        pair
        for both in zip(_weights(original, feeds), _weights(shrunk, feeds), strict=True)
        for pair in zip(*both, strict=True)
    )
    return all(np.allclose(want, got, rtol=1e-4, atol=_WEIGHT_LOST) for want, got in pairs)
