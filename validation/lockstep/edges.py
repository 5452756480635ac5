"""Gives a segment the edge values, ties and thresholds that a whole model never carries to it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from onnxlower.backend import Costs, ExecutionError, Executor
from onnxlower.ir import (
    FINITE,
    FLOAT16,
    HALF,
    UNQUANTIZED,
    Array,
    DType,
    Module,
    Op,
    Range,
    Ranges,
    TensorType,
    Trait,
    Value,
    dequantizer_of,
    is_bridge,
    shape_deciding_values,
)

from ..compare import Difference
from ..inputs.boundaries import boundary_inputs
from ..inputs.feeds import model_constants
from ..inputs.values import EVERY_STYLE, Drawer
from .cuts import Cut
from .judge import Judge, Ran
from .segments import SegmentPair

_STYLES = tuple(style for style in EVERY_STYLE if style not in ("plain", "padded", "positions"))
_SMALL = 1 << 12  # elements; up to here each style has a feed, and beyond it a stretch of one feed
_POOL = 4093  # elements that are drawn for a stretch; a prime, so that no two rows are alike
_LARGEST_END = 1e4  # a proved bound beyond this is none that values come near
_DECIMALS = 2  # that margin is smaller
_SCALAR = 16  # elements; a larger constant is weights, and no threshold


def behaviour(pair: SegmentPair) -> Hashable:
    """Equal for segments that treat edge values alike, and None where both slices do.

    Ordinary values test a linear op in full, and show any wrong weight or wiring. So those are left out.
    """
    mine, theirs = (_nonlinear(part.ops) for part in (pair.original, pair.result))
    return None if mine == theirs else (mine, theirs)


def _nonlinear(ops: Iterable[Op]) -> frozenset[tuple[Hashable, int]]:
    found = Counter[Hashable]()
    for op in (each for outer in ops for each in outer.walk()):
        if not _is_linear(op):
            settings = [
                (n, item)
                for n, item in op.attrs.items()
                if n != "axis" and isinstance(item, float | int | str)
            ]
            numbers = [
                v.tensor.to_bytes() if v.tensor and v.dtype.is_float and v.tensor.size <= _SCALAR else None
                for v in op.operands
            ]
            found[(op.code, *sorted(settings), *numbers)] += 1
    return frozenset(found.items())


def _is_linear(op: Op) -> bool:
    if op.code in ("Add", "Sub", "Mul"):
        return any(value.tensor for value in op.operands)
    moves = op.has(Trait.MOVES_DATA) and not op.has(Trait.BROADCASTS)
    product = op.has(Trait.CONTRACTS) and len(op.results) == 1 and any(value.tensor for value in op.operands)
    return moves or product or is_bridge(op) or op.has(Trait.READS_ONLY_SHAPE)


def cheapest_of_each(pairs: Iterable[SegmentPair]) -> dict[SegmentPair, Hashable]:
    """One segment for each behaviour."""
    chosen: dict[Hashable, tuple[float, SegmentPair]] = {}
    for pair in (each for each in pairs if not each.is_unchanged):
        if (key := behaviour(pair)) is not None:
            cost = sum(map(Costs().cost, pair.original.ops))
            if key not in chosen or cost < chosen[key][0]:
                chosen[key] = cost, pair
    return {pair: key for key, (_, pair) in chosen.items()}


class EdgeValues:
    """They keep within what range analysis proves in either model, since a rewrite may rely on that."""

    def __init__(self, original: Module, result: Module, seed: int, half_backend: bool) -> None:
        self.done: set[Hashable] = set()  # the behaviours that have had them
        self.original, self.result, self.rng = original, result, np.random.default_rng(seed)
        self.ordinary = half_backend or not original.grants.precision.isdisjoint((HALF, UNQUANTIZED))

    @cached_property
    def _ranges(self) -> tuple[Ranges, Ranges]:
        grants = self.original.grants
        names = {value.name for value in self.result.graph.inputs}
        ranges = {name: bounds for name, bounds in grants.ranges.items() if name in names}
        mine = Ranges(self.original)
        return mine, mine.beside(self.result.granting(ranges, grants.assumptions))

    @cached_property
    def _fixed(self) -> set[Value]:
        """Sizes, and what is made of weights alone."""
        graph, varying = self.original.graph, set(self.original.graph.inputs)
        for op in graph.walk():
            if not op.operands or op.attrs.graphs or not varying.isdisjoint(op.operands):
                varying.update(op.results)
        return shape_deciding_values(graph) | ({v for op in graph.ops for v in op.results} - varying)

    def fault(
        self, pair: SegmentPair, real: Ran, fed: Sequence[Any], judge: Judge
    ) -> tuple[Cut, Difference, Sequence[Any]] | None:
        """The first difference, with the original's operands that show it. The result was `fed` the `real` ones."""
        for number, operands in enumerate(self._operands(pair, real.operands, real.runtime)):
            want = dict(zip(pair.original.reads, operands, strict=True))
            given = [
                cut.fed(want[cut.original], like) if cut else like
                for cut, like in zip(pair.sources, fed, strict=True)
            ]
            with suppress(ExecutionError):
                mine, theirs = (
                    judge.run_original(pair.original, operands),
                    judge.run_result(pair.result, given),
                )
                aligned = pair.aligned(mine.results, theirs.results)
                differences = judge.differences(mine, pair.names, aligned, narrowed=pair.narrowed)
                for cut, each in zip(pair.cuts, differences, strict=True):
                    if each.fault and not judge.excuse(mine, theirs):
                        # A difference on the first shows only that a layout was guessed from values that were all alike.
                        return (
                            (cut, replace(each, fault=f"on edge values, {each.fault}"), operands)
                            if number
                            else None
                        )
        return None

    def _operands(self, pair: SegmentPair, real: Sequence[Any], executor: Executor) -> Iterator[list[Any]]:
        """For the original's slice. The first are ordinary, and so differ from the `real` ones only in order."""
        numbers = model_constants(*(part.segment.module for part in (pair.original, pair.result)))
        # A form that saturates where float16 ends was made for a backend that computes in it.
        free = self._free(pair, real, self.ordinary or FLOAT16.bounds[1] in map(abs, numbers))
        if not free:
            return
        with np.errstate(all="ignore"):
            yield [self._like(array) if place in free else array for place, array in enumerate(real)]
            drawn = []
            small = all(real[place].size <= _SMALL for place in free)
            for styles in [[each] for each in _STYLES] if small else [_STYLES]:
                drawn.append(list(real))
                for place, bounds in free.items():
                    drawn[-1][place] = self._drawn(real[place], bounds, styles, numbers)
                yield drawn[-1]
            if small:
                part = pair.original
                for feed in list(boundary_inputs(part.segment.module, list(map(part.feed, drawn)), executor)):
                    yield list(feed.values())

    def _free(self, pair: SegmentPair, real: Sequence[Any], ordinary: bool) -> dict[int, Range]:
        """The operands that may hold other values, by place. Integers may be indices, which have to fit together."""
        cuts = {cut.original: cut for cut in pair.sources if cut}
        floats = {
            value: place
            for place, (value, array) in enumerate(zip(pair.original.reads, real, strict=True))
            if isinstance(array, np.ndarray) and array.dtype.kind == "f" and array.size
        }
        if not floats.keys() <= cuts.keys() or not cuts.keys() <= set(pair.original.reads):
            return {}  # one slice computes what the other reads
        free, quantizes = {}, any(op.has(Trait.QUANTIZES) for op in pair.original.ops)
        for value, place in floats.items():
            # A quantizer may have been left out because its operand has no values between the steps.
            if quantizes and dequantizer_of(value, self.original.graph.producer):
                continue
            if value not in self._fixed and real[place].min() < real[place].max():
                mine, theirs = _proved(self._ranges[0], value), _proved(self._ranges[1], cuts[value].result)
                if not (mine.integral or theirs.integral):
                    free[place] = self._reachable(mine, theirs, real[place], ordinary)
        return free

    def _reachable(self, mine: Range, theirs: Range, real: Array, ordinary: bool) -> Range:
        """Less precision was chosen for the magnitudes that really occur."""
        low, high = max(mine.low, theirs.low), min(mine.high, theirs.high)
        if ordinary or real.dtype == np.float16:
            peak = min(float(np.abs(real).max()), FLOAT16.bounds[1])
            return Range(max(low, -peak), min(high, peak), may_be_nan=False, may_be_negative_zero=False)
        nan = mine.may_be_nan and theirs.may_be_nan and FINITE not in self.original.grants.assumptions
        return Range(low, high, False, nan, mine.may_be_negative_zero and theirs.may_be_negative_zero)

    def _like(self, real: Array) -> Array:
        pool = self.rng.choice(real.reshape(-1), min(real.size, _POOL))
        return np.resize(pool, real.shape)

    def _drawn(self, real: Array, bounds: Range, styles: Sequence[str], numbers: Sequence[float]) -> Array:
        """Each style fills a stretch of whole rows, where there are enough of them."""
        row = real.shape[-1] if real.ndim and real.size >= len(styles) * real.shape[-1] else 1
        drawn, dtype = np.empty((real.size // row, row), real.dtype), DType.of(real.dtype)
        # In one feed with the others, a NaN would spread and hide them.
        special = (
            len(styles) == 1 and bounds.may_be_nan and (bounds.low, bounds.high) == (-math.inf, math.inf)
        )
        ends = (bounds.low, bounds.high) if bounds.magnitude <= _LARGEST_END else None
        for style, stretch in zip(styles, np.array_split(drawn, len(styles)), strict=True):
            drawer = Drawer(self.rng, style, {}, not special, numbers)
            pool = drawer.value(TensorType(dtype, (min(stretch.size, _POOL),)), ends)
            pool = np.clip(pool, *_inside(bounds, real.dtype))
            stretch[...] = np.resize(pool if bounds.may_be_negative_zero else pool + 0, stretch.shape)
        return drawn.reshape(real.shape)


def _proved(ranges: Ranges, value: Value) -> Range:
    """Without the margin for a kernel's rounding. Another tool may well take a Sigmoid to end at 1."""
    found = ranges[value]
    low, high = (end if math.isinf(end) else round(end, _DECIMALS) for end in (found.low, found.high))
    low, high = max(low, found.low), min(high, found.high)
    return found._replace(low=low, high=high) if low < high else found


def _inside(bounds: Range, dtype: np.dtype[Any]) -> tuple[Any, Any]:
    low, high = dtype.type(bounds.low), dtype.type(bounds.high)
    return (
        np.nextafter(low, high) if float(low) < bounds.low else low,
        np.nextafter(high, low) if float(high) > bounds.high else high,
    )
