"""Keeps an op for the forms that exporters write, where odd forms have cost it the rest of its trust."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import reduce
from operator import or_
from typing import NamedTuple

from ..backend import Denial, Died, isolated
from ..ir import is_idle, static
from .explaining import bits, explain
from .operator_search import OperatorSearch
from .prober import expected
from .probes import Probe
from .vocabulary import values

# Up to this price a clause names a feature: an operand, a mode, a rank. One that never ran right is denied.
_FEATURE = 1.26
_COMMONEST = 1.0  # an operand that is variable or given, or an attribute that is not at its default
_OTHER_EPSILON = 1e-2  # large enough to show if it is dropped
_CONFIRMATIONS = 10  # drawn probes inside a form


class UsualForm(NamedTuple):
    probes: list[Probe]  # the exported ones, all of which ran right
    unless: list[int]

    def denials(self, search: OperatorSearch) -> list[Denial]:
        return [*map(search.denial, self.unless), *search.by_size]


def usual_forms(search: OperatorSearch, trusted: bool) -> Iterator[UsualForm]:
    """For the exported probes that are right, though the op's own entry denies them or it has none."""
    by_modes: dict[tuple[str, ...], list[Probe]] = {}
    for probe in search.exported:
        if search.verdicts[probe].right and (not trusted or search.is_denied(probe)):
            settings = {**probe.op.kind.defaults, **probe.op.attrs}
            modes = tuple(
                sorted(f"{name} {item}" for name, item in settings.items() if isinstance(item, str))
            )
            by_modes.setdefault(modes, []).append(probe)
    return (UsualForm(probes, _limits(search, probes)) for probes in by_modes.values())


def untried_features(search: OperatorSearch) -> list[Denial]:
    """What never ran right, since each probe that had it was denied for something else.

    An op that has gone wrong without a word gets no benefit of the doubt for its rarer features either.
    """
    drawn = reduce(or_, (search.masks[probe] for probe in search.pool), 0)
    shown = reduce(or_, (search.masks[probe] for probe in search.successes), 0)
    silent = any(search.verdicts[p].is_wrong for p in search.pool if p in search.verdicts)
    doubted = _features(search, drawn & ~shown, _FEATURE if silent else _COMMONEST)
    features = [n for n in doubted if 1 << n not in search.found]
    having = {n: [probe for probe in search.pool if search.masks[probe] >> n & 1] for n in features}
    # Nothing is added where one other denial has all of them.
    own = [
        n
        for n in features
        if not any(all(search.covers(each, p) for p in having[n]) for each in search.found)
    ]
    return [Denial((search.clauses[n],)) for n in _broadest(search, own)]


def _features(search: OperatorSearch, clauses: int, price: float) -> list[int]:
    return [
        n for n in bits(clauses) if search.prices[n] <= price and search.clauses[n].subject.part != "dtype"
    ]


def confirm(search: OperatorSearch, trusted: bool) -> None:
    """Run the neighbours of such a form, which widen it, and then drawn probes that it admits, which narrow it."""
    if forms := list(usual_forms(search, trusted)):
        near = [each for form in forms for probe in _least_of_each_rank(form) for each in _neighbours(probe)]
        near += [each for form in forms for each in _in_odd_sizes(search, form)]
        search.take_as_exported(
            [each for each in near if each and each.fits(search.bounds, at_any_size=True) and _is_valid(each)]
        )
    for _ in range(_CONFIRMATIONS):
        forms = list(usual_forms(search, trusted))
        inside = (
            probe
            for probe in search.untried()
            if any(not any(search.covers(each, probe) for each in form.unless) for form in forms)
        )
        if (probe := next(inside, None)) is None:
            return
        search.try_(probe)


def _least_of_each_rank(form: UsualForm) -> list[Probe]:
    return list({each.op.input.rank: each for each in sorted(form.probes, key=_size, reverse=True)}.values())


def _in_odd_sizes(search: OperatorSearch, form: UsualForm) -> Iterator[Probe | None]:
    """For each denial whose attributes have no effect in the form, as ceil_mode has none where the windows just fit."""
    for denial in search.found:
        idle = [p for p in form.probes if search.covers(denial, p) and not search.shows(denial, p)]
        for probe in sorted(idle, key=_size)[:1]:
            yield probe.rebuilt({size: size + 1 for size in static(probe.op.input.shape[2:])})


def _size(probe: Probe) -> int:
    return sum(probe.array(value).size for value in probe.op.operands)


def _is_valid(probe: Probe) -> bool:
    """No schema says which operands go together, and onnxruntime may crash without one."""
    with suppress(Died):
        return isolated(expected, probe.case.module, probe.case.feeds[0]) is not None
    return False


def _neighbours(probe: Probe) -> Iterator[Probe | None]:
    """What other models have in its place: a state that is fed, no bias, no idle attribute, another epsilon, one direction."""
    op = probe.op
    for slot, value in enumerate(op.inputs):
        if slot and value in probe.data:
            yield probe.rebuilt(toggled=value)
            yield probe.rebuilt(dropped=value) if slot >= op.kind.operand_counts.start else None
    for name in (name for name in op.attrs if name not in op.kind.required_attributes):
        if is_idle(op, name) or name == "kernel_shape":
            yield probe.rebuilt(**{name: None})
    if "epsilon" in op.kind.defaults:
        yield probe.rebuilt(epsilon=_OTHER_EPSILON)
    if op.attr("direction", "") == "bidirectional":
        yield probe.rebuilt({2: 1}, direction=None)


def _limits(search: OperatorSearch, probes: Sequence[Probe]) -> list[int]:
    """The features that nothing vouches for, and then what sets the remaining failures apart."""
    usual = reduce(or_, (search.masks[probe] for probe in probes))
    shown = reduce(or_, (search.masks[probe] & ~search.blind[probe] for probe in search.successes), usual)
    features = _features(search, reduce(or_, search.masks.values()) & ~shown, _FEATURE)
    denied = sum(1 << n for n in _broadest(search, [*features, *_other_modes(search, probes)]))
    dtypes = set(map(search.dtype_of, probes))
    inside = [p for p in search.verdicts if search.dtype_of(p) in dtypes and not search.masks[p] & denied]
    # A failure is told from the exported probes alone, so that no denial can take them along.
    evidence = [each._replace(silent=False) for each in search.evidence(inside) if each.failed]
    rest = explain(
        [*evidence, *search.evidence([*probes] * (1 + len(evidence)))], search.prices, search.breadth
    )
    limits = [*(1 << n for n in bits(denied)), *rest]
    return [*limits, *_inherited(search, probes, limits)]


def _inherited(search: OperatorSearch, probes: Sequence[Probe], limits: Sequence[int]) -> Iterator[int]:
    """The op's own denials that spare the form and add to its limits. They rest on all the evidence."""
    admitted = [p for p in search.pool if not any(search.covers(each, p) for each in limits)]
    failed = [p for p in search.exported if search.verdicts[p].failed]
    for each in search.found:
        spares = not any(search.covers(each, p) for p in probes)
        # The form may have an attribute only at sizes where it has no effect, and fail at others.
        hidden = not any(search.shows(each, p) for p in probes) and any(search.shows(each, p) for p in failed)
        if any(search.covers(each, p) for p in admitted) if spares else hidden:
            yield each


def _other_modes(search: OperatorSearch, probes: Sequence[Probe]) -> Iterator[int]:
    """A mode that ran right beside other settings says little of this form."""
    idle = reduce(or_, (search.blind[probe] for probe in probes))
    for n, clause in enumerate(search.clauses):
        is_a_mode = clause.test == "!=" and isinstance(clause.item, str) and not idle >> n & 1
        if is_a_mode and {item for probe in probes for item in values(probe, clause.subject)} == {
            clause.item
        }:
            yield n


def _broadest(search: OperatorSearch, features: Sequence[int]) -> list[int]:
    """Without those that another on the same subject implies, as `P is given` does `P is constant`."""
    holds = {n: {probe for probe, mask in search.masks.items() if mask >> n & 1} for n in features}
    kept: list[int] = []
    for n in sorted(
        dict.fromkeys(features), key=lambda n: (-len(holds[n]), search.clauses[n].item != "given")
    ):
        name = search.clauses[n].subject.name
        if not any(search.clauses[m].subject.name == name and holds[n] <= holds[m] for m in kept):
            kept.append(n)
    return kept
