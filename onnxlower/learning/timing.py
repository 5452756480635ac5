"""Measures what each op costs on the backend, as a factor on the estimate that every target starts from."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice

from .. import api
from ..backend import BackendHandler, Costs, ExecutionError, External, serialised
from ..ir import FLOAT, Trait, static
from ..testing.cases import Case
from .operator_search import OperatorSearch
from .probes import Probe
from .selection import oddness

_ELEMENTS = 1 << 17  # enough that the kernel takes longer than the call, and few enough for a cache
_LEAST_ELEMENTS = _ELEMENTS // 4
_PROBES, _TRIES = 3, 6  # that are timed for each op, and of which one has to stretch
_NOISE = 2.0  # a factor nearer to 1 than this is not recorded
_GAIN = 1.5  # that another form has to show


class Timer:
    def __init__(self, executor: External, least: Case) -> None:
        """`least` is so small that its time is that of a call."""
        self.executor = executor
        self.probes: dict[str, list[Probe]] = {}
        self.call = self.seconds(least) or 0.0

    def seconds(self, case: Case) -> float | None:
        """None unless the executor tells how long it ran."""
        with suppress(ExecutionError), serialised(case.module) as model:
            return self.executor.seconds_to_run(
                model, case.feeds[0], [p.name for p in case.module.graph.ports]
            )
        return None

    def rate(self, search: OperatorSearch) -> float | None:
        """Seconds for each unit of the estimate."""
        self.probes[search.code] = probes = list(_large_probes(search))
        times = {each: found - self.call for each in probes if (found := self.seconds(each.case))}
        rates = [each / Costs().cost(probe.op) for probe, each in times.items() if each > self.call / 2]
        return statistics.median(rates) if rates else None

    def gains(self, code: str, handler: BackendHandler) -> bool:
        """Whether what these costs make of the op is no slower than the op, which a backend's fusions can upset."""
        for probe in self.probes[code]:
            chosen = api.run(probe.case.module, "choose-forms", target=handler).module
            if not chosen.same_as(probe.case.module):
                before, after = self.seconds(probe.case), self.seconds(Case(chosen, probe.case.feeds))
                if not (before and after and after * _GAIN < before):
                    return False
        return True


def factors(rates: dict[str, float]) -> dict[str, float]:
    """Beside the median op, to two digits."""
    usual = statistics.median(rates.values()) if rates else 1
    return _telling({code: float(f"{rate / usual:.2g}") for code, rate in sorted(rates.items())})


def _telling(costs: dict[str, float]) -> dict[str, float]:
    return {code: factor for code, factor in costs.items() if not 1 / _NOISE < factor < _NOISE}


def confirmed(
    timer: Timer, costs: dict[str, float], handler_with: Callable[[dict[str, float]], BackendHandler]
) -> dict[str, float]:
    """Each factor is halved for as long as it leads to a form that is not faster."""
    costs, handler = dict(costs), handler_with(costs)
    for code in sorted(costs, key=costs.__getitem__):
        while costs[code] > 1 and not timer.gains(code, handler):
            costs[code] = float(f"{costs[code] / 2:.2g}")
            handler = handler_with(costs)
    return _telling(costs)


def _large_probes(search: OperatorSearch) -> Iterator[Probe]:
    """The largest exported ones. An elementwise op, or one that has none, gets its plainest draw with one axis stretched."""
    floats = (p for p in search.successes if search.dtype_of(p) is FLOAT)
    right = [p for p in floats if not p.op.has(Trait.RESHAPES) and not p.op.has(Trait.READS_ONLY_SHAPE)]
    usual = (p for p in right if p in search.exported and not p.op.has(Trait.ELEMENTWISE))
    exported = sorted((p for p in usual if _elements(p) >= _LEAST_ELEMENTS), key=_elements, reverse=True)
    plainest = sorted(right, key=lambda p: (p not in search.exported, oddness(p)))
    stretched = (_stretched(probe) for probe in plainest[:_TRIES])
    return islice(exported, _PROBES) if exported else islice(filter(None, stretched), 1)


def _stretched(probe: Probe) -> Probe | None:
    sizes = static(probe.op.input.shape)
    if (size := max(sizes, default=1)) == 1 or probe.op.attrs.graphs:  # a body has sizes of its own
        return None
    growth = (_ELEMENTS / _elements(probe)) ** (1 / sizes.count(size))
    larger = probe.rebuilt({size: size * math.ceil(growth)})
    return larger if larger and _elements(larger) >= _LEAST_ELEMENTS else None


def _elements(probe: Probe) -> int:
    return max(
        math.prod(static(value.shape))
        for value in (*probe.op.operands, *probe.op.results)
        if value.tensor is None
    )
