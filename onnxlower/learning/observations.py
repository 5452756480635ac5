"""The verdicts on one operator's probes, the clauses that hold of each, and the denials that explain the failures."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from ..backend import Clause, Denial, Measure
from ..ir import DType, every_version, is_default
from ..validation import Tolerance, compare
from .explaining import Evidence, bits, explain
from .prober import Behaviour, Verdict, expected
from .probes import Probe
from .vocabulary import values, vocabulary

_COMMON = 1.6  # the price up to which a clause is worth a probe of its own
_NO_EFFECT = Tolerance(5e-3, coarse=True)  # a backend in float16 could hide a change as small as this


class Observations:
    """A set of clauses is a bit mask over `clauses`."""

    def __init__(self, code: str) -> None:
        self.code, kind = code, every_version(code)[-1]
        # The operand whose type a target file lists. That of a Where is not its first.
        self.main = next((each for each in kind.operands if len(each.allowed) > 1), kind.operand(0))
        self.verdicts: dict[Probe, Verdict] = {}
        self.pool: list[Probe] = []
        self.exported: list[Probe] = []  # those that have been run
        self.clauses: list[Clause] = []
        self.masks: dict[Probe, int] = {}
        self.blind: dict[Probe, int] = {}
        self.found: list[int] = []
        self.by_size: list[Denial] = []

    @property
    def successes(self) -> list[Probe]:
        return [probe for probe, verdict in self.verdicts.items() if verdict.right]

    def denials(self) -> list[Denial]:
        return [*map(self.denial, self.found), *self.by_size]

    def denial_of(self, probe: Probe) -> Denial:
        return self.denial(next(each for each in self.found if self.covers(each, probe)))

    def denial(self, mask: int) -> Denial:
        results = {v.result for probe, v in self.verdicts.items() if v.failed and self.covers(mask, probe)}
        why = ", ".join(sorted(results - {Behaviour.REFUSED}))
        return Denial(tuple(self.clauses[each] for each in bits(mask)), why)

    def unexplained_failures(self) -> int:
        """How many of its faults have no simple cause, so that there are likely to be more of them."""
        return sum(
            len(each.clauses) - 1 for each in map(self.denial, self.found) if each.why and each.clauses
        )

    def faults(self) -> Counter[Behaviour]:
        return Counter(each.result for each in self.verdicts.values() if each.failed)

    def untried(self) -> list[Probe]:
        return [probe for probe in self.pool if probe not in self.verdicts]

    def dtype_of(self, probe: Probe) -> DType:
        op = probe.op
        slots = (
            value
            for slot, value in enumerate(op.inputs)
            if op.kind.operand(slot).variable == self.main.variable
        )
        return (next(filter(None, slots), None) or op.input).dtype

    def covers(self, denial: int, probe: Probe) -> bool:
        return self.masks[probe] & denial == denial

    def shows(self, denial: int, probe: Probe) -> bool:
        """Whether it covers the probe by attributes that make a difference to its result."""
        return self.covers(denial, probe) and not denial & self._blindness(probe)

    def is_denied(self, probe: Probe) -> bool:
        return any(self.covers(each, probe) for each in self.found)

    def evidence(self, probes: Iterable[Probe]) -> list[Evidence]:
        return [
            Evidence(self.masks[probe], verdict.failed, verdict.is_wrong, self.blind.get(probe, 0))
            for probe in probes
            if (verdict := self.verdicts[probe]).result is not Behaviour.UNKNOWN
        ]

    def relevant(self, also: Probe | None = None) -> dict[Probe, Verdict]:
        """A type in which nothing works is simply not listed, so its failures need no denial."""
        working = {
            self.dtype_of(probe) for probe in (*self.successes, *self.pool[-1:], *filter(None, [also]))
        }
        return {probe: verdict for probe, verdict in self.verdicts.items() if self.dtype_of(probe) in working}

    def prepare(self, pool: list[Probe], more: list[Probe]) -> None:
        """The clauses for these probes and for those that have been run."""
        self.pool = list(dict.fromkeys(pool))
        everything = [*self.pool, *more, *self.verdicts]
        # A size that only exporters' probes have would tell them from all draws, and so seem to explain any failure.
        small = [*self.pool, *more, *(p for p in self.verdicts if p not in self.exported)]
        priced = vocabulary(small or everything) if everything else {}
        self.clauses, self.prices = list(priced), list(priced.values())
        self.masks = {probe: self._mask(probe) for probe in everything}
        self.blind = {probe: self._blindness(probe) for probe in self.successes}
        counts = Counter(each for probe in self.pool for each in bits(self.masks[probe]))
        self.breadth = [counts[each] / max(len(self.pool), 1) for each in range(len(priced))]
        self.telling = sum(1 << each for each, share in enumerate(self.breadth) if 0 < share < 1)
        self.common = sum(1 << each for each in bits(self.telling) if self.prices[each] <= _COMMON)
        self.explain_failures()

    def record(self, probe: Probe, verdict: Verdict, explained: bool = True) -> None:
        self.verdicts[probe] = verdict
        if verdict.right:
            self.blind[probe] = self._blindness(probe)
        if explained and (verdict.failed or self.is_denied(probe)):
            self.explain_failures(probe)

    def explain_failures(self, also: Probe | None = None) -> None:
        self.found = explain(self.evidence(self.relevant(also)), self.prices, self.breadth)

    def _mask(self, probe: Probe) -> int:
        return sum(
            each.passes(values(probe, each.subject), probe.op) << n for n, each in enumerate(self.clauses)
        )

    def _blindness(self, probe: Probe) -> int:
        """The clauses about attributes without which the result would be the same."""
        if (key := Measure("", "blind")) not in probe.measured:
            probe.measured[key] = tuple(_attributes_without_effect(probe))
        return sum(
            1 << n
            for n, each in enumerate(self.clauses)
            if not each.subject.part and each.subject.name in probe.measured[key]
        )


def _attributes_without_effect(probe: Probe) -> Iterator[str]:
    names = [name for name in probe.op.attrs if not is_default(probe.op, name)]
    if not names or probe.op.attrs.graphs or not (want := expected(probe.case.module, probe.case.feeds[0])):
        return
    for name in names:
        without = probe.rebuilt(**{name: None})
        got = without and expected(without.case.module, without.case.feeds[0])
        if got and not compare("", want, got, _NO_EFFECT).fault:
            yield name
