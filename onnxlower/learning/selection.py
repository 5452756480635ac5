"""Chooses the next probe of an operator.

Drawing is cheap and running is not. So a pool is drawn, and each next probe is the one that can teach most: it has
clauses, or pairs of them, that no success had yet; or it could refute a denial that rests on few failures.
"""

from __future__ import annotations

from collections import Counter
from functools import reduce
from operator import and_, or_

from ..backend import roles
from ..ir import Trait, is_default
from .explaining import bits
from .observations import Observations
from .probes import Probe

SUPPORT = 4  # failures after which a denial is no longer challenged
_MAX_BLIND = 3  # successes in which an attribute had no effect, after which it is taken to have none
_MOSTLY_DENIED = 2 / 3  # of the pool; a denial that wide is more likely a guess than a fact
# The search stalls after 2 right probes in a row and one for every so many clauses. Faults come in groups, so a
# refusal doubles that, and a wrong result, which no error message would ever show, adds a dozen.
_MIN_STALL, _CLAUSES_PER_PROBE, _STALL_IF_WRONG = 2, 8, 12
_TELLING_ELEMENTS, _FEW_ELEMENTS = 64, 8  # a few SIMD vectors' worth, and less than one


def challenger(seen: Observations, denial: int) -> Probe | None:
    """An instance that is denied for this reason alone, and shares least with the failures behind it."""
    behind = [seen.masks[p] for p, v in seen.relevant().items() if v.failed and seen.covers(denial, p)]
    if not behind or len(behind) >= SUPPORT + (not denial):
        return None
    rivals = reduce(and_, behind) & ~denial
    others = [each for each in seen.found if each != denial]
    options = [
        probe
        for probe in seen.untried()
        if seen.covers(denial, probe) and not any(seen.covers(each, probe) for each in others)
    ]
    best = min(options, key=lambda p: ((seen.masks[p] & rivals).bit_count(), oddness(p)), default=None)
    return best if best and (rivals & ~seen.masks[best] & seen.telling or len(behind) < 2) else None


def best_retry(seen: Observations) -> Probe | None:
    """While most instances are denied: the one with the fewest clauses that only failures have had."""
    denied = [probe for probe in seen.untried() if seen.is_denied(probe)]
    if len(denied) < _MOSTLY_DENIED * len(seen.pool) or not denied:
        return None
    cleared = reduce(or_, (seen.masks[probe] for probe in seen.successes))
    failures = (seen.masks[probe] for probe, verdict in seen.relevant().items() if verdict.failed)
    blame = Counter(each for mask in failures for each in bits(mask & ~cleared))
    failures_near = {
        p: sum((blame[each] / seen.prices[each]) ** 2 for each in bits(seen.masks[p] & ~cleared))
        for p in denied
    }
    return min(denied, key=lambda probe: (failures_near[probe], oddness(probe)))


def nearest(seen: Observations, failure: Probe) -> Probe | None:
    options = [probe for probe in seen.untried() if not seen.is_denied(probe)]
    return min(options, key=lambda p: (seen.masks[p] ^ seen.masks[failure]).bit_count(), default=None)


def most_novel(seen: Observations, stalled: int) -> Probe | None:
    """New clauses are always worth a probe. New pairs are, until enough probes in a row have passed."""
    partners, unseen, blind = [0] * len(seen.clauses), seen.common, Counter[int]()
    for probe in seen.successes:
        blind.update(bits(seen.blind[probe] & seen.masks[probe]))
        unseen &= ~(shown := seen.masks[probe] & ~seen.blind[probe])
        for each in bits(shown & seen.common):
            partners[each] |= shown
    unseen &= ~sum(1 << each for each, count in blind.items() if count >= _MAX_BLIND)
    options = [probe for probe in seen.untried() if not seen.is_denied(probe)]
    best = max(
        options, key=lambda p: ((seen.masks[p] & unseen).bit_count(), telling_elements(p)), default=None
    )
    if best is None or seen.masks[best] & unseen:
        return best

    def new_pairs(probe: Probe) -> int:
        mask = seen.masks[probe] & seen.common
        return sum((mask & ~partners[each]).bit_count() for each in bits(mask))

    faults = seen.faults()
    stall_limit = _MIN_STALL + seen.common.bit_count() * (2 if faults else 1) // _CLAUSES_PER_PROBE
    if silent := any(each.is_wrong for each in seen.verdicts.values()):
        stall_limit += _STALL_IF_WRONG
    best = max(options, key=lambda p: (new_pairs(p), telling_elements(p)))
    return best if stalled < stall_limit and (new_pairs(best) or silent or stalled <= _MIN_STALL) else None


def telling_elements(probe: Probe) -> int:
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
        + 2 * (telling_elements(probe) < _FEW_ELEMENTS)
    )
