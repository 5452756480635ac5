"""Learns a target: a survey, a search of each operator, the errata, checks of what lowering makes, and the times of the ops."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

from onnxlower.backend import require_writable

from .. import api
from ..backend import (
    BackendHandler,
    Denial,
    Executor,
    External,
    Layout,
    TableHandler,
    atomic_file,
    target_from,
)
from ..ir import (
    BOOL,
    FLOAT,
    INT32,
    INT64,
    NEWEST_OPSET,
    DType,
    Module,
    Notice,
    Trait,
    definition_of,
    element_dtype,
    every_version,
    tomllib,
)
from ..testing.cases import Case
from ..testing.instances import drawable, with_true_ranges
from .diagnosis import Diagnosis, diagnose
from .errata import errata
from .exported import exported_cases, exported_count
from .journal import ProbeLog
from .operator_search import OperatorSearch
from .prober import Behaviour, Prober, Verdict, with_timeout
from .probes import drawn, versions
from .survey import Survey
from .timing import Timer, confirmed, factors
from .usual_forms import confirm
from .writing import supported_opsets, target_text

Progress = Callable[[str, int, int], object]
_LOWERING_CHECKS = 3  # instances of each unsupported op that are lowered and run
_DRAWS_PER_CHECK = 8  # many instances do not become legal
_RETRIES = 4  # each denies one more form that the lowering ran into
_SHRINKING_SECONDS = 60  # for one failure, since each step runs the backend


def learn(
    executor: str | Executor,
    output: str | os.PathLike[str],
    *,
    model: Module | None = None,
    jobs: int = 1,
    timeout: float = 30,
    journal: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
) -> BackendHandler:
    """Probe a backend by running it, write its target file, and return that target.

    With `model`, only what its lowering can need is probed. Verdicts go to `journal` as they come, so a run
    that was stopped goes on from there. By default that is OUTPUT.probes, which is removed at the end.
    `progress(step, done, total)` is told of each step.
    """
    path, backend = Path(output), with_timeout(executor, timeout)
    name, version = backend.name.partition("@")[0], getattr(backend, "version", "")
    require_writable(path)
    log = ProbeLog(
        Path(journal or f"{path}.probes"),
        version or name,
        getattr(backend, "fingerprint", ""),
        disposable=not journal,
    )
    if log.remark:
        warnings.warn(log.remark, Notice, stacklevel=2)
    learner = _Learner(Prober(backend, log, timeout), jobs, progress or (lambda *_: None), path)
    learner.run(model)
    learner.prober.confirm()
    scope = " for one model" if model is not None else ""
    provenance = f"Learned{scope} by running {version or Path(name).name}, with static shapes."
    with atomic_file(path) as file:
        file.write(learner.text(checked=True, provenance=provenance).encode())
    if journal is None:
        log.path.unlink()
    return learner.handler(checked=True, provenance=provenance)


@dataclass
class _Learner:
    prober: Prober
    jobs: int
    progress: Progress
    path: Path
    searches: dict[str, OperatorSearch] = field(default_factory=dict)
    distrusted: set[str] = field(default_factory=set)
    patterns: list[tuple[str, Denial]] = field(default_factory=list)
    costs: dict[str, float] = field(default_factory=dict)
    right: list[Module] = field(default_factory=list)  # lowerings that ran right

    def text(self, **header: object) -> str:
        return target_text(self.survey, self.searches, self.distrusted, self.patterns, self.costs, header)

    def handler(self, **header: object) -> TableHandler:
        return target_from(tomllib.loads(self.text(**header)), self.path)

    def run(self, model: Module | None) -> None:
        self.progress("opsets, ranks and types", 0, 1)
        self.survey = Survey(self.prober).run()
        self.patterns += self.survey.denials
        codes = [
            code for code in drawable() if _can_be_probed(code) and versions(code, self.survey.bounds.opsets)
        ]
        if model is None:
            self._search(codes, None)
            self._leave_out_late_opsets()
            self._leave_out_the_erratic()
            self._try_errata()
            self._check(self._exported(), self._unsupported([code for code in codes if "." not in code]))
        else:
            self._search_what_is_needed(model, codes)
            self._try_errata()
        self._measure_costs()

    def _search(self, codes: Collection[str], dtypes: list[DType] | None) -> None:
        def search(code: str) -> OperatorSearch:
            return OperatorSearch(code, self.prober, self.survey.bounds).run(dtypes)

        with ThreadPoolExecutor(self.jobs) as pool:
            try:
                for done, each in enumerate(
                    pool.map(search, codes) if self.jobs > 1 else map(search, codes), 1
                ):
                    self.searches[each.code] = each
                    self.progress(each.code, done, len(codes))
            except BaseException:
                self.prober.stopped.set()
                raise

    def _search_what_is_needed(self, model: Module, codes: Collection[str]) -> None:
        """Lower it as if all that is not yet searched were legal, and search what comes out, until that is nothing."""
        used = {
            element_dtype(value.type) for op in model.graph.walk() for value in (*op.operands, *op.results)
        }
        dtypes = list(dict.fromkeys([FLOAT, INT32, INT64, BOOL, *sorted(filter(None, used))]))
        while True:
            handler, open_ = self.handler(), [code for code in codes if code not in self.searches]
            assumed = target_from(
                {"format": 1, "ops": [{"names": open_ or "Identity", "dtypes": list(map(str, dtypes))}]},
                self.path,
            )
            result = api.lower(model, replace(handler, forms={**assumed.forms, **handler.forms}))
            if not (needed := sorted({op.code for op in result.module.graph.walk()}.intersection(open_))):
                return
            self._search(needed, dtypes)

    def _leave_out_late_opsets(self) -> None:
        """A failure in an opset that the backend has not caught up with was blamed on the op's form, so search again."""
        span = supported_opsets(self.survey.bounds.opsets, self.searches.values())
        self.survey.bounds = replace(self.survey.bounds, opsets=span)
        misled = [
            code
            for code, search in self.searches.items()
            if search.successes
            and versions(code, span)
            and any(each.failed and probe.dialect.opset > span[1] for probe, each in search.verdicts.items())
        ]
        self._search(misled, None)

    def _leave_out_the_erratic(self) -> None:
        """An op that is wrong in no simple way cannot be trusted in the forms that were not tried."""
        erratic = [
            each for each in self.searches.values() if each.unexplained_failures() and not each.is_costly
        ]
        for search in sorted(erratic, key=lambda each: -each.unexplained_failures()):
            self.distrusted.add(search.code)
            handler, cases = (
                self.handler(),
                (with_true_ranges(each.case) for each in search.successes[:_LOWERING_CHECKS]),
            )
            if not all(api.lower(each.module, handler).report.legal for each in cases):
                self.distrusted.remove(search.code)
        for code, search in self.searches.items():
            confirm(search, trusted=code not in self.distrusted)

    def _try_errata(self) -> None:
        handler = self.handler()
        listed = [each for each in errata() if each.code in handler.forms]
        for done, erratum in enumerate(listed, 1):
            self.progress("the faults of other backends", done, len(listed))
            found = erratum.denials(self.prober, self.survey.bounds, handler)
            self.patterns += [(erratum.code, each) for each in found]

    def _check(self, exported: Iterable[Case], small: Iterable[Case]) -> None:
        """All are lowered and run before any is blamed, so that no denial takes along what is right."""
        handler = self.handler()
        failed = [case for case in exported if self._lowered(case, handler).at_real_size.failed]
        failed += [case for case in small if self._lowered(case, handler).failed]
        by_shapes = []
        for done, case in enumerate(failed, 1):
            self.progress("the faults where ops meet", done, len(failed))
            for _ in range(_RETRIES):
                if not (found := self._diagnosed(case, handler)):
                    break
                self.patterns += [] if found.searched else [(found.code, found.denial)]
                by_shapes += [(found.code, found.denial)] if found.by_shapes else []
                handler = self.handler()
        # A denial by shapes serves to reach the fault behind it. In a target it would only hit models of those sizes.
        self.patterns = [each for each in self.patterns if each not in by_shapes]

    def _lowered(self, case: Case, handler: TableHandler) -> Verdict:
        """How its lowering runs. One that runs right is kept in `right`."""
        result = api.lower(case.module, handler)
        if not result.report.legal:
            return Verdict(Behaviour.UNKNOWN)
        if (verdict := self.prober(Case(result.module, case.feeds))).right:
            self.right.append(result.module)
        return verdict

    def _exported(self) -> Iterator[Case]:
        """Converters fuse, so many faults show only where ops meet."""
        for done, case in enumerate(exported_cases(), 1):
            self.progress("what exporters write", done, exported_count())
            yield with_true_ranges(case)

    def _unsupported(self, codes: list[str]) -> Iterator[Case]:
        """Their lowerings make forms, and meetings of ops, that no draw does."""
        handler, bounds = self.handler(), self.survey.bounds
        free = replace(bounds, layout=Layout(), opsets=(bounds.opsets[0], NEWEST_OPSET))
        for done, code in enumerate(codes, 1):
            self.progress(f"lowerings of {code}", done, len(codes))
            main = self.searches[code].main
            usual = {main.variable: FLOAT} if "tensor(float)" in main.allowed else {}
            probes = islice(drawn(code, free, usual, "lowering check"), _DRAWS_PER_CHECK * _LOWERING_CHECKS)
            cases = (with_true_ranges(probe.case) for probe in probes)
            yield from islice(
                (each for each in cases if not api.check(each.module, handler).legal), _LOWERING_CHECKS
            )

    def _diagnosed(self, case: Case, handler: TableHandler) -> Diagnosis | None:
        result = api.lower(case.module, handler)
        lowered = Case(result.module, case.feeds)
        if not result.report.legal or not self.prober(lowered).failed:
            return None
        return diagnose(
            lowered, self.prober, handler, self.searches.__getitem__, _SHRINKING_SECONDS, self.right
        )

    def _measure_costs(self) -> None:
        """One at a time, and never from the journal, since times hold only beside each other."""
        if not isinstance(executor := self.prober.executor, External):
            return
        timer, rates, handler = Timer(executor, self.survey.least_case()), dict[str, float](), self.handler()
        listed = [search for code, search in self.searches.items() if code in handler.forms]
        for done, search in enumerate(listed, 1):
            self.progress(f"the time of {search.code}", done, len(listed))
            if rate := timer.rate(search):
                rates[search.code] = rate
        self.costs = confirmed(timer, factors(rates), lambda costs: replace(handler, costs=costs))


def _can_be_probed(code: str) -> bool:
    """Casts have a table of their own, and random results cannot be compared."""
    return (
        code != "Cast"
        and Trait.RANDOM not in definition_of(code).traits
        and bool(every_version(code)[-1].operands)
    )
