"""Runs many generated cases through a subject, and keeps what fails."""

from __future__ import annotations

import hashlib
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from ..backend import Died, isolated
from .cases import Case
from .generator import generate
from .reduction import reduce
from .subjects import CHANGED, COMPARED, CRASH, TIMEOUT, Fault, Subject

_Row = tuple[str, Case | None, Fault | None, Counter[str]]
_BATCH = 4
_IN_FLIGHT = 64
_SHRINKING_SECONDS = 120


@dataclass
class Finding:
    """One kind of fault that a campaign found, with a small case and the seeds that gave it."""

    fault: Fault
    case: Case
    seeds: list[str]
    folder: Path | None = None


@dataclass
class Campaign:
    """What `fuzz` found. It is true if that is nothing, though it had something to judge."""

    cases: int = 0
    compared: int = 0  # cases whose two models both ran and agreed
    findings: list[Finding] = field(default_factory=list)
    fired: Counter[str] = field(default_factory=Counter)
    changed: int | None = None  # cases that the passes changed; None if only a runtime is tested

    def __bool__(self) -> bool:
        return not self.findings and self.compared > 0 and self.changed != 0

    def __str__(self) -> str:
        lines = [
            f"{each.fault.kind} in {len(each.seeds)} of the cases, shrunk to {each.case.size} nodes: {each.fault.message}"
            + (f"\n  saved in {each.folder}" if each.folder else "")
            for each in self.findings
        ]
        kinds = Counter(each.fault.kind for each in self.findings)
        found = ", ".join(f"{count} {kind}" for kind, count in kinds.items()) or "none"
        if not self.findings and not self:
            lines.append(
                f"this shows nothing, since no case was {'changed' if self.compared else 'compared'}"
            )
        changed = "" if self.changed is None else f"{self.changed} changed, "
        return "\n".join(
            [
                *lines,
                f"{self.cases} cases, {changed}{self.compared} compared and equal; distinct faults: {found}",
            ]
        )


def judged(subject: Subject, case: Case, explain: bool = True) -> tuple[Fault | None, Counter[str]]:
    """The verdict, from a child process."""
    try:
        if subject.command:  # it has a time limit of its own, and is too slow to run again
            return isolated(subject.judge, case, explain, seconds=3 * subject.timeout)
        fault, fired = isolated(subject.judge, case, False, seconds=subject.timeout)
    except Died as died:
        return Fault(TIMEOUT if died.timed_out else CRASH, str(died), str(died)), Counter()
    if explain and fault and fault.feed is not None:
        with suppress(Died):  # bisection runs the passes many times over
            failing = replace(case, feeds=(fault.feed,))
            fault = isolated(subject.judge, failing, seconds=30 * subject.timeout)[0] or fault
    return fault, fired


def shrunk(subject: Subject, case: Case, fault: Fault, seconds: float = _SHRINKING_SECONDS) -> Case:
    def fails(smaller: Case) -> bool:
        found, _ = judged(subject, smaller, explain=False)
        return found is not None and found.kind == fault.kind and found.signature in ("", fault.signature)

    near = [op for op in case.module.graph.ops if op.label == fault.node]
    return reduce(replace(case, feeds=(fault.feed or case.feeds[0],)), fails, seconds=seconds, near=near)


def _run_batch(subject: Subject, seeds: list[str]) -> list[_Row]:
    rows: list[_Row] = []
    for seed in seeds:
        try:
            case = isolated(generate, seed, seconds=subject.timeout)
        except Died:  # the runtime itself crashed on the original, which is no fault of the subject
            rows.append((seed, None, None, Counter()))
            continue
        fault, fired = judged(subject, case)
        rows.append((seed, case if fault else None, fault, fired))
    return rows


def fuzz(
    subject: Subject,
    *,
    count: int = 200,
    seed: int = 0,
    folder: str | os.PathLike[str] | None = None,
    executor: Executor | None = None,
    jobs: int = 1,
    progress: Callable[[int], object] | None = None,
) -> Campaign:
    """Run `count` cases on `executor`, or on `jobs` local processes. Each finding is saved at once."""
    subject.check()
    campaign, known = Campaign(changed=0 if subject.rewrites else None), dict[tuple[str, str], Finding]()
    batches: Iterator[list[str]] = (
        [f"{seed}.{i}" for i in range(start, min(start + _BATCH, count))] for start in range(0, count, _BATCH)
    )
    running: set[Future[Any]] = set()
    shrinking: dict[Future[Case], Finding] = {}

    def keep(finding: Finding) -> None:
        fault = finding.fault
        if folder is not None:
            digest = hashlib.sha256(fault.signature.encode()).hexdigest()[:6]
            finding.folder = Path(
                folder,
                f"{fault.kind}-{re.sub(r'[^A-Za-z0-9]+', '_', fault.signature)[:40].strip('_')}-{digest}",
            )
            finding.case.save(
                finding.folder, subject.flags, kind=fault.kind, message=fault.message, seed=finding.seeds[0]
            )

    with ExitStack() as stack:
        pool = executor or stack.enter_context(ThreadPoolExecutor(jobs))
        stack.callback(lambda: [each.cancel() for each in running])
        room = _IN_FLIGHT if executor else jobs + 1
        while running := running | {
            pool.submit(_run_batch, subject, each) for each in islice(batches, max(0, room - len(running)))
        }:
            done, running = wait(running, return_when=FIRST_COMPLETED)
            for future in done:
                if finding := shrinking.pop(future, None):
                    finding.case = future.result()
                    keep(finding)
                    continue
                for name, case, fault, fired in future.result():
                    campaign.cases += 1
                    campaign.compared += fired.pop(COMPARED, 0)
                    if fired.pop(CHANGED, 0) and campaign.changed is not None:
                        campaign.changed += 1
                    campaign.fired.update(fired)
                    if fault and (finding := known.get((fault.kind, fault.signature))):
                        finding.seeds.append(name)
                    elif fault:
                        finding = Finding(fault, replace(case, feeds=(fault.feed or case.feeds[0],)), [name])
                        campaign.findings.append(known.setdefault((fault.kind, fault.signature), finding))
                        keep(finding)
                        running.add(task := pool.submit(shrunk, subject, case, fault))
                        shrinking[task] = finding
                    if progress:
                        progress(1)
    return campaign
