"""Finds the forms in which a backend takes one operator.

Drawing is cheap and running is not. So a pool is drawn, and each next probe is the one that can teach most: it has
clauses, or pairs of them, that no success had yet; or it could refute a denial that rests on few failures.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from itertools import islice
from operator import and_, or_

from onnxlower.ir import DEFINITIONS, attribute_names

from ..backend import Clause, Denial, Measure, roles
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
    every_version,
    is_default,
    type_string,
)
from ..validation import Tolerance, compare
from .explaining import Evidence, bits, explain
from .exported import exported_probes
from .prober import Behaviour, Prober, Verdict, expected
from .probes import Probe, ProbeSpace, drawn
from .sizes import magnitude_denials, shrunk, size_denials
from .vocabulary import values, vocabulary

# Instances to choose probes from. Drawing 300 costs about as much as one run on a slow backend.
_POOL, _FIRST_POOL, _POOL_OF_OTHER_TYPES = 300, 40, 10
# Probes after which an op counts as unsupported: these, and one for each attribute, which may be what it lacks.
_FIRST_SUCCESS_TRIES, _MAX_TRIES_FOR_ATTRIBUTES = 3, 6
_FIRST_TYPES, _TRIES_IN_LATER_TYPES = 3, 2  # a backend that has an op has it in one of the commonest types
_MAX_PROBES, _MAX_PROBES_IF_COSTLY = 60, 130  # for one op; more where decomposing it would slow a model down
_MAX_PROBES_OF_A_TYPE = 6  # when its results are mixed
_SUPPORT = 4  # failures after which a denial is no longer challenged
_COMMON = 1.6  # the price up to which a clause is worth a probe of its own
_MAX_BLIND = 3  # successes in which an attribute had no effect, after which it is taken to have none
_RETRIES = 5  # failures in a row among denied instances, after which the denials are believed
_MOSTLY_DENIED = 2 / 3  # of the pool; a denial that wide is more likely a guess than a fact
_SHARED_CLAUSE_ODDNESS = 0.25  # a clause that a failure had counts as a quarter of an unusual attribute
# The search stalls after 2 right probes in a row and one for every so many clauses. Faults come in groups, so a
# refusal doubles that, and a wrong result, which no error message would ever show, adds a dozen.
_MIN_STALL, _CLAUSES_PER_PROBE, _STALL_IF_WRONG = 2, 8, 12
_TELLING_ELEMENTS, _FEW_ELEMENTS = 64, 8  # a few SIMD vectors' worth, and less than one
_NO_EFFECT = Tolerance(5e-3, coarse=True)  # a backend in float16 could hide a change as small as this
_USUAL = (FLOAT, FLOAT16, INT32, INT64, UINT8, INT8, BOOL)


class OperatorSearch:
    def __init__(
        self, code: str, prober: Prober, bounds: ProbeSpace, admits: Callable[[Probe], bool] = bool
    ) -> None:
        self.code, self.prober, self.bounds, self.admits = code, prober, bounds, admits
        kinds = every_version(code)
        # The operand whose type a target file lists. That of a Where is not its first.
        self.main = next((f for f in kinds[-1].operands if len(f.allowed) > 1), kinds[-1].operand(0))
        self.verdicts: dict[Probe, Verdict] = {}
        self.pool: list[Probe] = []
        self.exported: list[Probe] = []  # those that have been run
        self.clauses: list[Clause] = []
        self.masks: dict[Probe, int] = {}
        self.blind: dict[Probe, int] = {}
        self.found: list[int] = []
        self._draws: dict[DType, tuple[list[Probe], Iterator[Probe]]] = {}
        self.by_size: list[Denial] = []

    # What has been learned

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

    @property
    def is_costly(self) -> bool:
        """Whether a model would run much slower with the op made from others."""
        traits, named = (
            DEFINITIONS[self.code].traits,
            ("Conv", "ConvTranspose", "MatMul", "Gemm", "MaxPool", "AveragePool", "Resize", "Pad"),
        )
        return (
            self.code in named
            or Trait.MOVES_DATA in traits
            or (Trait.BROADCASTS in traits and Trait.MODULAR in traits)
        )

    def unexplained_failures(self) -> int:
        """How many of its faults have no simple cause, so that there are likely to be more of them."""
        return sum(
            len(each.clauses) - 1 for each in map(self.denial, self.found) if each.why and each.clauses
        )

    def faults(self) -> Counter[Behaviour]:
        return Counter(each.result for each in self.verdicts.values() if each.failed)

    # The plan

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
        self._prepare(self._drawn(base, _POOL), [probe for probes in others.values() for probe in probes])
        self.explore()
        for probes in others.values():
            self._try_dtype(probes)
        self._try_sizes()
        return self

    def start_from(self, failure: Probe, verdict: Verdict) -> Denial:
        """Take in a failure that was found elsewhere, and narrow down its cause."""
        self._prepare([*self.pool, *self._drawn(self.dtype_of(failure), _POOL // 2), failure], [])
        self._record(failure, verdict)
        for _ in range(3 * _SUPPORT):
            mask = next(each for each in self.found if self.covers(each, failure))
            if (probe := self._challenger(mask) or self._nearest(failure)) is None:
                break
            self.try_(probe)
        return self.denial_of(failure)

    def take_as_exported(self, probes: Sequence[Probe]) -> None:
        self.exported += probes
        self.verdicts |= {probe: self.prober(probe.case).at_real_size for probe in probes}
        self._prepare(self.pool, [])

    def explore(self) -> None:
        stalled = 0  # probes in a row that were right, as foreseen
        failed_retries = 0
        limit = len(self.exported) + (_MAX_PROBES_IF_COSTLY if self.is_costly else _MAX_PROBES)
        while len(self.verdicts) < limit and self.successes:
            if failed_retries < _RETRIES and (probe := self._best_retry()):
                failed_retries = 0 if self.try_(probe).right else failed_retries + 1
            elif probe := next(filter(None, map(self._challenger, self.found)), None):
                stalled = 0 if self.try_(probe).right else stalled
            elif probe := self._most_novel(stalled):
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
                self._record(found, verdict, explained=False)

    def _has_a_success(self, dtype: DType, tries: float) -> bool:
        """Try the plainest instances, each unlike those that have failed."""
        pool = self._drawn(dtype, _FIRST_POOL)
        self._prepare(pool, [])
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
            probe = min(allowed, key=oddness) if not any(results) else max(allowed, key=_elements)
            verdict = self.try_(probe, explained=False)
            if verdict.result is not Behaviour.UNKNOWN:
                results.append(verdict.right)
            often_used = self.dtype_of(probe) in (INT32, INT64, UINT8, BOOL)
            enough = 1 + (verdict.result is not Behaviour.REFUSED and (often_used or verdict.failed))
            if len(results) >= (enough if len(set(results)) == 1 else _MAX_PROBES_OF_A_TYPE):
                break
        if any(results):
            self._try_in_every_role(probes)
        self._explain()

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
        return {(op.kind.operand(slot).variable, dtype) for slot in operands if op.inputs[slot] in probe.data}

    # Choosing probes

    def _challenger(self, denial: int) -> Probe | None:
        """An instance that is denied for this reason alone, and shares least with the failures behind it."""
        behind = [self.masks[p] for p, v in self._relevant().items() if v.failed and self.covers(denial, p)]
        if not behind or len(behind) >= _SUPPORT + (not denial):
            return None
        rivals = reduce(and_, behind) & ~denial
        others = [each for each in self.found if each != denial]
        options = [
            probe
            for probe in self.untried()
            if self.covers(denial, probe) and not any(self.covers(each, probe) for each in others)
        ]
        best = min(options, key=lambda p: ((self.masks[p] & rivals).bit_count(), oddness(p)), default=None)
        return best if best and (rivals & ~self.masks[best] & self.telling or len(behind) < 2) else None

    def _best_retry(self) -> Probe | None:
        """While most instances are denied: the one with the fewest clauses that only failures have had."""
        denied = [probe for probe in self.untried() if self.is_denied(probe)]
        if len(denied) < _MOSTLY_DENIED * len(self.pool) or not denied:
            return None
        cleared = reduce(or_, (self.masks[probe] for probe in self.successes))
        failures = (self.masks[probe] for probe, verdict in self._relevant().items() if verdict.failed)
        blame = Counter(each for mask in failures for each in bits(mask & ~cleared))
        failures_near = {
            p: sum((blame[each] / self.prices[each]) ** 2 for each in bits(self.masks[p] & ~cleared))
            for p in denied
        }
        return min(denied, key=lambda probe: (failures_near[probe], oddness(probe)))

    def _nearest(self, failure: Probe) -> Probe | None:
        options = [probe for probe in self.untried() if not self.is_denied(probe)]
        return min(options, key=lambda p: (self.masks[p] ^ self.masks[failure]).bit_count(), default=None)

    def _most_novel(self, stalled: int) -> Probe | None:
        """New clauses are always worth a probe. New pairs are, until enough probes in a row have passed."""
        partners, unseen, blind = [0] * len(self.clauses), self.common, Counter[int]()
        for probe in self.successes:
            blind.update(bits(self.blind[probe] & self.masks[probe]))
            unseen &= ~(shown := self.masks[probe] & ~self.blind[probe])
            for each in bits(shown & self.common):
                partners[each] |= shown
        unseen &= ~sum(1 << each for each, count in blind.items() if count >= _MAX_BLIND)
        options = [probe for probe in self.untried() if not self.is_denied(probe)]
        best = max(options, key=lambda p: ((self.masks[p] & unseen).bit_count(), _elements(p)), default=None)
        if best is None or self.masks[best] & unseen:
            return best

        def new_pairs(probe: Probe) -> int:
            mask = self.masks[probe] & self.common
            return sum((mask & ~partners[each]).bit_count() for each in bits(mask))

        faults = self.faults()
        stall_limit = _MIN_STALL + self.common.bit_count() * (2 if faults else 1) // _CLAUSES_PER_PROBE
        if silent := any(each.is_wrong for each in self.verdicts.values()):
            stall_limit += _STALL_IF_WRONG
        best = max(options, key=lambda p: (new_pairs(p), _elements(p)))
        return (
            best if stalled < stall_limit and (new_pairs(best) or silent or stalled <= _MIN_STALL) else None
        )

    def untried(self) -> list[Probe]:
        return [probe for probe in self.pool if probe not in self.verdicts]

    # Evidence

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

    def dtype_of(self, probe: Probe) -> DType:
        op = probe.op
        slots = (
            value
            for slot, value in enumerate(op.inputs)
            if op.kind.operand(slot).variable == self.main.variable
        )
        return (next(filter(None, slots), None) or op.input).dtype

    def _prepare(self, pool: list[Probe], more: list[Probe]) -> None:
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
        self._explain()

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

    def try_(self, probe: Probe, explained: bool = True) -> Verdict:
        self._record(probe, verdict := self.prober(probe.case), explained)
        return verdict

    def _record(self, probe: Probe, verdict: Verdict, explained: bool = True) -> None:
        self.verdicts[probe] = verdict
        if verdict.right:
            self.blind[probe] = self._blindness(probe)
        if explained and (verdict.failed or self.is_denied(probe)):
            self._explain(probe)

    def _relevant(self, also: Probe | None = None) -> dict[Probe, Verdict]:
        """A type in which nothing works is simply not listed, so its failures need no denial."""
        working = {
            self.dtype_of(probe) for probe in (*self.successes, *self.pool[-1:], *filter(None, [also]))
        }
        return {probe: verdict for probe, verdict in self.verdicts.items() if self.dtype_of(probe) in working}

    def evidence(self, probes: Iterable[Probe]) -> list[Evidence]:
        return [
            Evidence(self.masks[probe], verdict.failed, verdict.is_wrong, self.blind.get(probe, 0))
            for probe in probes
            if (verdict := self.verdicts[probe]).result is not Behaviour.UNKNOWN
        ]

    def _explain(self, also: Probe | None = None) -> None:
        self.found = explain(self.evidence(self._relevant(also)), self.prices, self.breadth)

    def covers(self, denial: int, probe: Probe) -> bool:
        return self.masks[probe] & denial == denial

    def is_denied(self, probe: Probe) -> bool:
        return any(self.covers(each, probe) for each in self.found)


def _attributes_without_effect(probe: Probe) -> Iterator[str]:
    names = [name for name in probe.op.attrs if not is_default(probe.op, name)]
    if not names or probe.op.attrs.graphs or not (want := expected(probe.case.module, probe.case.feeds[0])):
        return
    for name in names:
        without = probe.rebuilt(**{name: None})
        got = without and expected(without.case.module, without.case.feeds[0])
        if got and not compare("", want, got, _NO_EFFECT).fault:
            yield name


def _elements(probe: Probe) -> int:
    """Up to a few vectors' worth, more elements show more."""
    return min(sum(getattr(probe.array(value), "size", 0) for value in probe.op.operands), _TELLING_ELEMENTS)


def oddness(probe: Probe) -> float:
    """How unlike an instance is to what real models have, which every backend tries to take.

    The unit is one attribute that is not at its default. The weights only order the probes.
    """
    op = probe.op
    first = next((value for value in op.operands if value.tensor is None), op.input)
    weights = (
        op.has(Trait.CONTRACTS)
        or op.has(Trait.RECURRENT)
        or (not op.has(Trait.MOVES_DATA) and not op.has(Trait.BROADCASTS))
    )
    return (
        sum(not is_default(op, name) for name in op.attrs)
        + abs(first.rank - 4) / 2
        + (first.shape[:1] != (1,)) / 2
        + 2 * (op.input.tensor is not None)
        + sum(value.tensor is None for value in op.operands[1:]) * weights
        + sum(value.shape != op.output.shape for value in op.operands) * op.has(Trait.BROADCASTS) / 2
        + len(op.results)
        + 2 * any(role == "indices" and probe.bounds(value)[0] < 0 for role, value in roles(op))
        + (op.code == "Pow" and op.operands[1].scalar is None) * 2
        + 3 * (op.code in ("Resize", "Pad") and op.input.shape[:2] != op.output.shape[:2])
        + probe.dialect.opset / 20
        + 2 * (_elements(probe) < _FEW_ELEMENTS)
    )
