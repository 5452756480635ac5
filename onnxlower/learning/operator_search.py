"""Finds the forms in which a backend takes one operator."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from ..backend import Denial
from ..ir import (
    BOOL,
    FLOAT,
    FLOAT16,
    INT8,
    INT32,
    INT64,
    UINT8,
    DType,
    Trait,
    attribute_names,
    definition_of,
    every_version,
    type_string,
)
from .explaining import bits
from .exported import exported_probes
from .observations import Observations
from .prober import Behaviour, Prober, Verdict
from .probes import Probe, ProbeSpace, drawn
from .selection import SUPPORT, best_retry, challenger, most_novel, nearest, oddness, telling_elements
from .sizes import magnitude_denials, shrunk, size_denials

# Instances to choose probes from. Drawing 300 costs about as much as one run on a slow backend.
_POOL, _FIRST_POOL, _POOL_OF_OTHER_TYPES = 300, 40, 10
# Probes after which an op counts as unsupported: these, and one for each attribute, which may be what it lacks.
_FIRST_SUCCESS_TRIES, _MAX_TRIES_FOR_ATTRIBUTES = 3, 6
_FIRST_TYPES, _TRIES_IN_LATER_TYPES = 3, 2  # a backend that has an op has it in one of the commonest types
_MAX_PROBES, _MAX_PROBES_IF_COSTLY = 60, 130  # for one op; more where decomposing it would slow a model down
_MAX_PROBES_OF_A_TYPE = 6  # when its results are mixed
_RETRIES = 5  # failures in a row among denied instances, after which the denials are believed
_SHARED_CLAUSE_ODDNESS = 0.25  # a clause that a failure had counts as a quarter of an unusual attribute
_USUAL = (FLOAT, FLOAT16, INT32, INT64, UINT8, INT8, BOOL)


class OperatorSearch(Observations):
    def __init__(
        self, code: str, prober: Prober, bounds: ProbeSpace, admits: Callable[[Probe], bool] = bool
    ) -> None:
        super().__init__(code)
        self.prober, self.bounds, self.admits = prober, bounds, admits
        self._draws: dict[DType, tuple[list[Probe], Iterator[Probe]]] = {}

    @property
    def is_costly(self) -> bool:
        """Whether a model would run much slower with the op made from others."""
        traits, named = (
            definition_of(self.code).traits,
            ("Conv", "ConvTranspose", "MatMul", "Gemm", "MaxPool", "AveragePool", "Resize", "Pad"),
        )
        return (
            self.code in named
            or Trait.MOVES_DATA in traits
            or (Trait.BROADCASTS in traits and Trait.MODULAR in traits)
        )

    def run(self, dtypes: Sequence[DType] | None = None) -> OperatorSearch:
        """The forms in the first of the types that works, and then the other types."""
        usable = [
            each for each in dtypes or dict.fromkeys([*_USUAL, *self.bounds.dtypes]) if self._may_have(each)
        ]
        firsts = [each for each in usable if each in _USUAL][:_FIRST_TYPES] or usable[:2]
        tries = _FIRST_SUCCESS_TRIES + min(len(attribute_names(self.code)), _MAX_TRIES_FOR_ATTRIBUTES)
        base = next(
            (
                each
                for n, each in enumerate(firsts)
                if self._has_a_success(each, _TRIES_IN_LATER_TYPES if n else tries)
            ),
            None,
        )
        self._try_exported(usable)
        if (base := base or next(map(self.dtype_of, self.successes), None)) is None:
            return self
        # A type that has failed so far is tried again, in the forms that work in another.
        others = {
            each: [*self._drawn(each, _POOL_OF_OTHER_TYPES), *self._drawn_all_in(each)]
            for each in usable
            if each is not base
        }
        self.prepare(self._drawn(base, _POOL), [probe for probes in others.values() for probe in probes])
        self.explore()
        for probes in others.values():
            self._try_dtype(probes)
        self._try_sizes()
        return self

    def start_from(self, failure: Probe, verdict: Verdict) -> Denial:
        """Take in a failure that was found elsewhere, and narrow down its cause."""
        self.prepare([*self.pool, *self._drawn(self.dtype_of(failure), _POOL // 2), failure], [])
        self.record(failure, verdict)
        for _ in range(3 * SUPPORT):
            mask = next(each for each in self.found if self.covers(each, failure))
            if (probe := challenger(self, mask) or nearest(self, failure)) is None:
                break
            self.try_(probe)
        return self.denial_of(failure)

    def take_as_exported(self, probes: Sequence[Probe]) -> None:
        self.exported += probes
        self.verdicts |= {probe: self.prober(probe.case).at_real_size for probe in probes}
        self.prepare(self.pool, [])

    def explore(self) -> None:
        stalled = 0  # probes in a row that were right, as foreseen
        failed_retries = 0
        limit = len(self.exported) + (_MAX_PROBES_IF_COSTLY if self.is_costly else _MAX_PROBES)
        while len(self.verdicts) < limit and self.successes:
            if failed_retries < _RETRIES and (probe := best_retry(self)):
                failed_retries = 0 if self.try_(probe).right else failed_retries + 1
            elif probe := next(filter(None, (challenger(self, each) for each in self.found)), None):
                stalled = 0 if self.try_(probe).right else stalled
            elif probe := most_novel(self, stalled):
                stalled = 0 if self.try_(probe).failed else stalled + 1
            else:
                break

    def _try_exported(self, dtypes: Sequence[DType]) -> None:
        """All of them, unless the first few are all that says whether the backend has the op."""
        probes = (each for each in exported_probes(self.code, self.bounds) if self.dtype_of(each) in dtypes)
        for probe in probes:
            if not self.successes and len(self.exported) >= _FIRST_SUCCESS_TRIES:
                return
            verdict = self.prober(probe.case).at_real_size
            found = shrunk(probe, verdict, self.prober) if verdict.failed and self.successes else probe
            if isinstance(found, Denial):
                self.by_size.append(found)
            else:
                self.exported.append(found)
                self.record(found, verdict, explained=False)

    def _has_a_success(self, dtype: DType, tries: float) -> bool:
        """Try the plainest instances, each unlike those that have failed."""
        pool = self._drawn(dtype, _FIRST_POOL)
        self.prepare(pool, [])
        shared: Counter[int] = Counter()
        while tries > 0 and pool:
            probe = min(
                pool,
                key=lambda p: (
                    oddness(p)
                    + _SHARED_CLAUSE_ODDNESS * sum(shared[n] for n in bits(self.masks[p] & self.telling))
                ),
            )
            pool.remove(probe)
            if (verdict := self.try_(probe, explained=False)).right:
                return True
            if verdict.failed:
                tries -= 0.5 if verdict.is_wrong else 1  # then it does have the op
                shared.update(bits(self.masks[probe]))
        return False

    def _try_sizes(self) -> None:
        if self.is_costly or not self.unexplained_failures():
            self.by_size += list(size_denials(self.successes, self.prober, self.bounds))
        # What has run right at a size shows that the size is not the cause.
        self.by_size = [
            each for each in self.by_size if not any(each.holds(p.op, p.scene) for p in self.successes)
        ]
        self.by_size += magnitude_denials(self.successes, self.prober)

    def _try_dtype(self, probes: list[Probe]) -> None:
        """One success will do for a float or a rare integer. Mixed results take a few more."""
        results: list[bool] = []
        while allowed := [each for each in probes if each not in self.verdicts and not self.is_denied(each)]:
            probe = min(allowed, key=oddness) if not any(results) else max(allowed, key=telling_elements)
            verdict = self.try_(probe, explained=False)
            if verdict.result is not Behaviour.UNKNOWN:
                results.append(verdict.right)
            often_used = self.dtype_of(probe) in (INT32, INT64, UINT8, BOOL)
            enough = 1 + (verdict.result is not Behaviour.REFUSED and (often_used or verdict.failed))
            if len(results) >= (enough if len(set(results)) == 1 else _MAX_PROBES_OF_A_TYPE):
                break
        if any(results):
            self._try_in_every_role(probes)
        self.explain_failures()

    def _try_in_every_role(self, probes: list[Probe]) -> None:
        """A model in one type has its masks and statistics in that type too, whatever else the schema allows."""
        for probe in sorted(probes, key=oddness):
            shown = {pair for each in self.successes for pair in self._roles_in_its_type(each)}
            if (
                probe not in self.verdicts
                and not self.is_denied(probe)
                and self._roles_in_its_type(probe) - shown
            ):
                self.try_(probe, explained=False)

    def _roles_in_its_type(self, probe: Probe) -> set[tuple[str, DType]]:
        op, dtype = probe.op, self.dtype_of(probe)
        operands = (slot for slot, value in enumerate(op.inputs) if value and value.dtype is dtype)
        found = {op.kind.operand(slot).variable for slot in operands if op.inputs[slot] in probe.data}
        # One scale and a scale for each channel go to different kernels.
        if op.code.endswith("izeLinear") and len(op.operands) > 1 and probe.array(op.operands[1]).size == 1:
            found.add("one scale")
        return {(each, dtype) for each in found}

    def _drawn(self, dtype: DType, count: int) -> list[Probe]:
        if dtype not in self._draws:
            probes = drawn(self.code, self.bounds, {self.main.variable: dtype})
            self._draws[dtype] = (
                [],
                (each for each in probes if self.dtype_of(each) is dtype and self.admits(each)),
            )
        kept, more = self._draws[dtype]
        kept += islice(more, max(0, count - len(kept)))
        return kept[:count]

    def _drawn_all_in(self, dtype: DType) -> list[Probe]:
        """With that float in each operand that may have it, where they need not agree."""
        operands = every_version(self.code)[-1].operands
        variables = {each.variable: dtype for each in operands if type_string(dtype) in each.allowed}
        if len(variables) < 2 or not dtype.is_float:
            return []
        probes = (each for each in drawn(self.code, self.bounds, variables) if self.dtype_of(each) is dtype)
        return list(islice(filter(self.admits, probes), _POOL_OF_OTHER_TYPES))

    def _may_have(self, dtype: DType) -> bool:
        return dtype in self.bounds.dtypes and type_string(dtype) in self.main.allowed

    def try_(self, probe: Probe, explained: bool = True) -> Verdict:
        self.record(probe, verdict := self.prober(probe.case), explained)
        return verdict
