"""From a model that the backend fails on, to the form of one op that is to blame."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from operator import itemgetter

from .. import api
from ..backend import BackendHandler, Clause, Denial, Denying, Measure, roles
from ..ir import Module, Op, Trait, definition_of, is_parameter
from ..testing.cases import Case
from ..testing.instances import with_true_ranges
from ..testing.reduction import reduce
from .operator_search import OperatorSearch
from .prober import Prober, Verdict
from .probes import Probe
from .sizes import shrunk, special_value_denial

# A clause sees two ops. Where three make a fault, the denial of one pair also hits the probes of that pair alone.
# A pair that is in more of them is so common that going round it would slow most models down.
_MAX_TAKEN_ALONG = 8


@dataclass(frozen=True)
class Diagnosis:
    code: str
    denial: Denial
    case: Case  # a small model that shows it
    verdict: Verdict
    searched: bool = False  # whether the operator's search has the denial
    by_shapes: bool = False  # whether it names just the shapes of that model


def diagnose(
    case: Case,
    prober: Prober,
    handler: BackendHandler,
    search_of: Callable[[str], OperatorSearch],
    seconds: float,
    right: Sequence[Module] = (),
) -> Diagnosis | None:
    """Halve the model for as long as it fails. None if no denial would get round what is left, and spare what ran `right`."""

    def fails(part: Case) -> bool:
        # A part has other inputs and outputs, whose types alone could make it fail.
        return api.check(with_true_ranges(part).module, handler).legal and prober(part).failed

    small = reduce(case, fails, seconds=seconds)
    if not (verdict := prober(small)).failed:
        return None
    ops = small.module.graph.ops
    if (
        len(ops) == 1
        and small.module.graph.inputs
        and definition_of(code := ops[0].code).draw
        and code != "Cast"
    ):
        found = special_value_denial(Probe(small), verdict, prober) or shrunk(Probe(small), verdict, prober)
        if isinstance(found, Denial):
            return Diagnosis(code, found, small, verdict)
        return Diagnosis(code, search_of(code).start_from(found, verdict), found.case, verdict, searched=True)
    for candidates, by_shapes in ((_meetings(small), False), (_shapes(small), True)):
        options = [
            Diagnosis(op.code, Denial(clauses, verdict.why), small, verdict, by_shapes=by_shapes)
            for op, clauses in candidates
        ]
        harm = [_taken_along(each, handler, right) for each in options]
        for taken, option in sorted(zip(harm, options, strict=True), key=itemgetter(0)):
            if taken <= _MAX_TAKEN_ALONG and _gets_round(option, prober, handler):
                return option
    return None


def _suspects(case: Case) -> list[Op]:
    return sorted(case.module.graph.ops, key=lambda op: not op.has(Trait.RESHAPES))[::-1]


def _meetings(case: Case) -> Iterator[tuple[Op, tuple[Clause, ...]]]:
    """For a fault that takes several ops: one of them behind another."""
    graph = case.module.graph
    for op in _suspects(case):
        for role, value in roles(op):
            if (source := graph.producer(value)) and source is not op:
                behind = (
                    Clause(Measure(role, "source"), "==", source.code),
                    Clause(Measure(role, "rank"), "==", value.rank),
                )
                if op.has(Trait.BROADCASTS) and any(each.shape != op.output.shape for each in op.operands):
                    yield op, (*behind, Clause(Measure("no_broadcasting", "condition"), "==", False))
                yield op, behind


def _shapes(case: Case) -> Iterator[tuple[Op, tuple[Clause, ...]]]:
    """The last resort, which says nothing of other models."""
    return ((op, _in_its_shapes(op)) for op in _suspects(case))


def _in_its_shapes(op: Op) -> tuple[Clause, ...]:
    data = dict(
        each for each in roles(op) if not is_parameter(op, each[0]) and each[1].known_shape is not None
    )
    clauses = [Clause(Measure(role, "dtype"), "==", value.dtype) for role, value in list(data.items())[-2:]]
    for role, value in list(data.items())[:1]:
        clauses += [Clause(Measure(role, "rank"), "==", value.rank)]
        clauses += [
            Clause(Measure(role, "shape", axis), "==", size)
            for axis, size in enumerate(value.shape)
            if isinstance(size, int)
        ]
    return tuple(clauses)


def narrowed(finding: Diagnosis) -> Diagnosis:
    """One node is no ground to deny a whole op, which the rest of a model may need."""
    op = next((each for each in finding.case.module.graph.ops if each.code == finding.code), None)
    if finding.denial.clauses or op is None:
        return finding
    return replace(finding, denial=Denial(_in_its_shapes(op), finding.denial.why))


def _taken_along(finding: Diagnosis, handler: BackendHandler, right: Sequence[Module]) -> float:
    """How many of the models that ran right it denies too. It must leave them another form."""
    denying = Denying(handler, [(finding.code, finding.denial)])
    denied = (
        each
        for each in right
        if finding.code in each.op_counts()
        and not api.check(each, denying).legal
        and api.check(each, handler).legal
    )
    taken = list(islice(denied, _MAX_TAKEN_ALONG + 1))
    return len(taken) if all(api.lower(each, denying).report.legal for each in taken) else math.inf


def _gets_round(finding: Diagnosis, prober: Prober, handler: BackendHandler) -> bool:
    case = with_true_ranges(finding.case)
    result = api.lower(case.module, Denying(handler, [(finding.code, finding.denial)]), assume=["finite"])
    return result.report.legal and prober(Case(result.module, case.feeds)).right
