"""Gives each tensor an offset in one block of memory, such that those which live at the same time do not overlap."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate
from random import Random
from typing import NamedTuple

import numpy as np

from onnxlower.ir import STRING, Graph, Op, Value, is_static, product

ALIGNMENT = 16
_TRIES, _NEAR_ENOUGH = 3, 1.02
_SHUFFLES, _SHUFFLED_BLOCKS = 16, 100_000


class Arena(NamedTuple):
    size: int
    peak: int  # of the bytes that live at one time, which no arena can be smaller than
    offsets: dict[Value, int]


class _Block(NamedTuple):
    owner: Hashable
    size: int
    first: int
    last: int  # an operand lives through its last reader, so no op has to work in place


_ORDERS: list[Callable[[_Block], int]] = [
    lambda each: -each.size,
    lambda each: each.first - each.last,
    lambda each: (each.first - each.last - 1) * each.size,
    lambda each: -each.last,
    lambda each: each.first,
]


def last_uses(graph: Graph) -> dict[Value, int]:
    """For each result but the outputs, the position of the last op that needs it."""
    last = {value: index for index, op in enumerate(graph.ops) for value in op.results}
    for index, op in enumerate(graph.ops):
        last.update((value, index) for value in op.reads if value in last)
    outputs = set(graph.outputs)
    return {value: index for value, index in last.items() if value not in outputs}


def arena_of(graph: Graph) -> Arena | None:
    """For the results of ops at any depth. None unless all their sizes are known."""
    last, blocks = last_uses(graph), []
    inner: dict[Op, list[Arena]] = {}
    changes = [0] * (len(graph.ops) + 2)
    for index, op in enumerate(graph.ops):
        for value in op.results:
            if value.known_shape is None or not is_static(value.shape) or value.dtype is STRING:
                return None
            count = product(value.shape)
            assert isinstance(count, int)
            blocks.append(
                _Block(value, (count * value.dtype.bits + 7) // 8, index, last.get(value, len(graph.ops)))
            )
            changes[index] += blocks[-1].size
            changes[blocks[-1].last + 1] -= blocks[-1].size
        if op.attrs.graphs:  # they run one at a time, so they share a block
            inner[op] = list(filter(None, map(arena_of, op.attrs.graphs)))
            if len(inner[op]) < len(op.attrs.graphs):
                return None
            blocks.append(_Block(op, max(each.size for each in inner[op]), index, index))
            changes[index] += (inside := max(each.peak for each in inner[op]))
            changes[index + 1] -= inside
    peak = max(accumulate(changes))
    size, starts = _packed(blocks, peak)
    offsets = {owner: start for owner, start in starts.items() if isinstance(owner, Value)}
    for op, arenas in inner.items():
        offsets |= {value: starts[op] + offset for each in arenas for value, offset in each.offsets.items()}
    return Arena(size, peak, offsets)


def _packed(blocks: list[_Block], peak: int) -> tuple[int, dict[Hashable, int]]:
    """The best of a few orders. Each further try starts with the blocks that ended above the peak."""
    best: tuple[int, dict[Hashable, int]] | None = None
    rng = Random(0)
    shuffles = [lambda each: -each.size * 4 ** rng.random()] * min(
        _SHUFFLES, _SHUFFLED_BLOCKS // (len(blocks) + 1)
    )
    for key in (*_ORDERS, *shuffles):
        order = sorted(blocks, key=key)
        for _ in range(_TRIES):
            size, starts = found = _placed(order)
            if best is None or size < best[0]:
                best = found
            if size <= peak * _NEAR_ENOUGH + ALIGNMENT:
                return best
            order.sort(key=lambda each: starts[each.owner] + each.size <= (size + peak) // 2)
    assert best is not None
    return best


def _placed(blocks: Sequence[_Block]) -> tuple[int, dict[Hashable, int]]:
    """Each at the lowest offset that is free for as long as it lives."""
    huge = sum(each.size + ALIGNMENT for each in blocks) >= 2**63
    starts, ends = np.zeros((2, len(blocks)), object if huge else np.int64)
    firsts, lasts = np.array([(each.first, each.last) for each in blocks]).reshape(-1, 2).T
    for at, block in enumerate(blocks):
        size = -(-block.size // ALIGNMENT) * ALIGNMENT
        beside = np.flatnonzero((firsts[:at] <= block.last) & (lasts[:at] >= block.first))
        beside = beside[np.argsort(starts[beside], kind="stable")]
        floors = np.maximum.accumulate(np.concatenate([[0], ends[beside]]))
        gaps = np.flatnonzero(starts[beside] - floors[:-1] >= size)
        starts[at] = floors[gaps[0] if len(gaps) else -1]
        ends[at] = starts[at] + size
    offsets = {each.owner: int(start) for each, start in zip(blocks, starts, strict=True)}
    return max((offsets[each.owner] + each.size for each in blocks), default=0), offsets
