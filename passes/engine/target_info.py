"""What passes ask of a target again and again. It lasts for one run, so a handler may change between two."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

from onnxlower.backend import BackendHandler
from onnxlower.ir import (
    BFLOAT16,
    BOOL,
    DOUBLE,
    FLOAT,
    FLOAT16,
    INT8,
    INT16,
    INT32,
    INT64,
    NEWEST_OPSET,
    PLAIN,
    UINT8,
    DType,
    Trait,
    having,
    standard_kind,
)

Route = tuple[DType, ...]
_PREFERRED = (INT32, FLOAT, INT64, INT16, FLOAT16, DOUBLE, UINT8, INT8, DType.UINT32, DType.UINT16, BFLOAT16)
_MAX_HOPS = 4  # the longest chain of Casts that a built-in target needs has three
_ENOUGH_ROUTES = 32  # the first harmless one is taken, so longer ones are hardly ever reached


class TargetInfo:
    def __init__(self, handler: BackendHandler | None) -> None:
        self.handler = handler
        self.verdicts: dict[Hashable, Any] = {}  # the handler's own memo
        self._routes: dict[tuple[DType, DType], list[Route]] = {}
        self._castable: dict[DType, frozenset[DType]] = {}
        self._destinations: dict[DType, list[DType]] = {}

    @cached_property
    def native(self) -> frozenset[DType]:
        """The types in which the target has some sum or product."""
        if (handler := self.handler) is None:
            return frozenset()
        arithmetic = having(Trait.CONTRACTS, deferred=False) | (
            having(Trait.BROADCASTS) & having(Trait.MODULAR)
        )
        kinds = filter(None, (standard_kind(code, NEWEST_OPSET) for code in sorted(arithmetic)))
        probes = [(kind.code, kind.operand(0).role) for kind in kinds]
        return frozenset(
            dtype for dtype in PLAIN if any(handler.is_dtype_supported(*each, dtype) for each in probes)
        )

    @cached_property
    def real(self) -> DType:
        """float32, unless the target does its sums and products only in float16."""
        return FLOAT16 if self.native & {FLOAT, FLOAT16} == {FLOAT16} else FLOAT

    def routes(self, source: DType, destination: DType) -> list[Route]:
        """The types that legal Casts can pass through on the way, shortest first."""
        if (source, destination) not in self._routes:
            self._routes[source, destination] = self._search(source, destination)
        return self._routes[source, destination]

    def _search(self, source: DType, destination: DType) -> list[Route]:
        found: list[Route] = []
        frontier: list[Route] = [(source,)]
        reachable = any(destination in self._casts(each) for each in (source, *_PREFERRED))
        for hops in range(1, _MAX_HOPS + 1 if reachable else 0):
            found += [path[1:] for path in frontier if destination in self._casts(path[-1])]
            if len(found) > _ENOUGH_ROUTES or hops == _MAX_HOPS:
                break
            frontier = [
                (*path, step)
                for path in frontier
                for step in _PREFERRED
                if step in self._casts(path[-1]) and step not in path and step is not destination
            ]
        return found

    def _casts(self, source: DType) -> frozenset[DType]:
        assert self.handler is not None
        if source not in self._castable:
            self._castable[source] = frozenset(
                each for each in DType if self.handler.is_cast_supported(source, each)
            )
        return self._castable[source]

    def destinations(self, source: DType, adds_in: Callable[[DType], bool]) -> list[DType]:
        """Types to move to, best first: those that the target adds in and can reach by few Casts."""

        def distance(dtype: DType) -> tuple[bool, bool, int]:
            both_ways = (self.routes(source, dtype), self.routes(dtype, source))
            hops = sum(len(routes[0]) if routes else _MAX_HOPS for routes in both_ways)
            return not adds_in(dtype), not (source is BOOL and dtype is self.real), hops

        if source not in self._destinations:
            others = (each for each in _PREFERRED if each is not source and each.is_float >= source.is_float)
            self._destinations[source] = sorted(others, key=distance)
        return self._destinations[source]


def real_dtype(handler: BackendHandler | None) -> DType:
    return TargetInfo(handler).real
