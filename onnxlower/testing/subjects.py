"""What is being tested, and the verdict on one case."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import tempfile
import traceback
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

from onnxlower.backend import Child, Crashed, ExecutionError, execute, get_executor

from ..api import check, passes_for, run
from ..backend import BackendHandler, Feed, OnnxRuntime, get_target, save
from ..frontend import load
from ..ir import Counting, InputError, Module, Op, verify
from ..passes import BUILT_IN_STEPS, Builder, PassLike, pipeline, rule
from ..validation import (
    HalfBackend,
    Options,
    Outcome,
    Validation,
    checker_fault,
    compare_models,
    leaves_half,
    validate,
)
from .bisection import bisect
from .cases import Case
from .diffing import op_named

WRONG, CRASH, TIMEOUT, INVALID = "wrong", "crash", "timeout", "invalid"
# Counted beside the rules that fired.
COMPARED, CHANGED = "(compared)", "(changed)"


@dataclass(frozen=True)
class Fault:
    """`kind` is wrong, crash, timeout or invalid. Faults with one kind and `signature` are duplicates."""

    kind: str
    signature: str
    message: str
    feed: Feed | None = field(default=None, repr=False, compare=False)
    node: str = field(default="", compare=False)  # where the results part, if that is known


class _Failed(Exception):
    def __init__(self, kind: str, message: str, signature: str | None = None) -> None:
        # Names and numbers differ between cases that have one cause.
        general = re.sub(r"\[[^\]]*\]|'[^']*'|\"[^\"]*\"|\([^()]*\)|\S*\d\S*", "_", message)[:120]
        self.fault = Fault(kind, signature or general, message[:600])


@dataclass(frozen=True)
class Subject:
    """Passes, a target's lowering, or a program that turns `{input}` into `{output}`.

    With an `executor`, that runs the result, or the model itself if there is nothing else to test.
    """

    passes: str | PassLike | None = None
    target: str | BackendHandler | None = None
    command: str | None = None
    timeout: float = 60
    executor: str | None = None
    fp16: bool = False

    def check(self) -> None:
        """Raise InputError now for what would fail on every case."""
        if self.executor is not None:
            getattr(get_executor(self.executor), "version", "")  # which starts it
        if self.command is None:
            self._pipeline()
            return
        words = self._words()
        if not all(any(mark in word for word in words) for mark in ("{input}", "{output}")):
            raise InputError("the command needs both {input} and {output}")
        if shutil.which(words[0]) is None:
            raise InputError(f"there is no program {words[0]!r}")

    @property
    def rewrites(self) -> bool:
        """Whether there is something to test that should change a model, and not only a runtime."""
        return bool(self.command or self.target or self.passes)

    @property
    def flags(self) -> list[str]:
        given = {
            "--command": self.command,
            "--passes": None if self.passes is None else str(pipeline(self.passes)),
            "--target": self.target and getattr(self.target, "name", str(self.target)),
            "--executor": self.executor,
        }
        words = [word for flag, item in given.items() if item is not None for word in (flag, str(item))]
        return [*words, "--fp16"] if self.fp16 else words

    def _words(self) -> list[str]:
        try:
            return [word.strip('"') for word in shlex.split(self.command or "", posix=os.name != "nt")]
        except ValueError as error:
            raise InputError(f"the command cannot be read: {error}") from None

    def _pipeline(self) -> PassLike:
        if self.passes is None and self.target is None and self.executor is None:
            raise InputError("give --passes, --target, --command or --executor")
        handler = None if self.target is None else get_target(self.target)
        if handler and self.passes is None:
            return passes_for(handler, self.fp16)
        return pipeline(self.passes or "") >> pipeline("to-fp16" if self.fp16 else "")

    def judge(self, case: Case, explain: bool = True) -> tuple[Fault | None, Counter[str]]:
        """The fault, if any, and the rules that fired. `explain` also finds what a wrong result is due to."""
        fired: Counter[str] = Counter()
        try:
            result = (
                self._through_command(case.module)
                if self.command
                else self._through_passes(case.module, fired)
            )
        except _Failed as failure:
            return failure.fault, fired
        fired[CHANGED] += _is_changed(case.module, result, fired)
        options = Options(case.feeds).for_target(None if self.target is None else get_target(self.target))
        found = compare_models(case.module, result, replace(options, half_backend=False))
        if found.outcome is not Outcome.MISMATCH:
            if found and self.executor:
                return self._on_the_executor(Case(result, case.feeds), fired), fired
            if found and self._is_halved() and (fault := _fault_in_half(case, result)):
                return fault, fired
            fired[COMPARED] += bool(found)
            return None, fired
        if found.feed is None:
            return _Failed(INVALID, found.cause).fault, fired
        if _runtime_is_at_fault(case.module, result, found.feed) or (
            self.fp16 and leaves_half(case.module, found.feed, OnnxRuntime(), Counting(case.module).ops)
        ):
            return None, fired
        fault = Fault(WRONG, "", found.cause, found.feed)
        return self._explained(fault, case.module, found) if explain else fault, fired

    def _is_halved(self) -> bool:
        return self.target is not None and get_target(self.target).half_precision

    def _on_the_executor(self, case: Case, fired: Counter[str]) -> Fault | None:
        """To refuse is no fault, unless the target said that the model is legal."""
        assert self.executor is not None
        module, executor = case.module, get_executor(self.executor)
        try:
            execute(module, case.feeds[0], executor)
        except Crashed as crash:
            return Fault(TIMEOUT if crash.timed_out else CRASH, str(crash), str(crash))
        except ExecutionError as error:
            promised = self.target is not None and check(module, self.target).legal
            return _Failed(INVALID, f"it is legal, but refused: {error}").fault if promised else None
        found = validate(module, module, inputs=case.feeds, executor=executor)
        if found.outcome is not Outcome.MISMATCH or validate(
            module, module, inputs=found.feed or case.feeds, baseline="reference", executor=executor
        ):
            fired[COMPARED] += bool(found)
            return None
        return _wrong_at(module, found)

    def _explained(self, fault: Fault, module: Module, found: Validation) -> Fault:
        if self.command is None:
            if culprit := bisect(module, self._pipeline(), target=self.target, inputs=found.feed):
                node = culprit.op.label if culprit.op else ""
                return replace(
                    fault, signature=culprit.rule, message=f"{culprit}; {fault.message}", node=node
                )
        return _wrong_at(module, found)

    def _through_passes(self, module: Module, fired: Counter[str]) -> Module:
        try:
            result = run(module, self._pipeline(), target=self.target)
        except Exception as error:  # whatever a pass raises is the finding
            frame = traceback.extract_tb(error.__traceback__)[-1]
            where = f"{type(error).__name__} in {Path(frame.filename).name}:{frame.name}"
            raise _Failed(CRASH, f"{where}: {error}", where) from None
        if tripped := next(
            (each.text for each in result._run.journal.notes if each.topic == "tripped"), None
        ):
            raise _Failed(CRASH, tripped, tripped.partition(",")[0])
        for record in result._run.journal.passes:
            fired.update(record.fired)
        try:
            verify(result.module)
        except InputError as error:
            raise _Failed(INVALID, str(error)) from None
        _require_valid(module, result.module)
        return result.module

    def _through_command(self, module: Module) -> Module:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            source, output = Path(folder, "input.onnx"), Path(folder, "output.onnx")
            save(module, source)
            words = [
                word.replace("{input}", str(source)).replace("{output}", str(output))
                for word in self._words()
            ]
            with Path(folder, "log").open("w+", errors="replace") as log:
                try:
                    tool = Child(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
                except OSError as error:
                    raise InputError(f"cannot run {words[0]!r}: {error.strerror}") from None
                with tool.within(self.timeout) as expired:
                    status = tool.process.wait()
                tool.stop()
                log.seek(0)
                last_words = (log.read().strip().splitlines() or [""])[-1]
            if expired.is_set():
                raise _Failed(TIMEOUT, f"no result in {self.timeout:g} s")
            if status:
                raise _Failed(CRASH, f"exit status {status}: {last_words}")
            try:
                result = load(output, mapped=False)
            except InputError as error:
                raise _Failed(INVALID, str(error).replace(str(output), "its output")) from None
            _require_valid(module, output)
            return result


@rule("Identity")
def _no_rule(op: Op, b: Builder) -> None:
    """Under it, the driver does only what it does under any rule."""


def _is_changed(original: Module, result: Module, fired: Counter[str]) -> bool:
    """The driver folds, merges and drops dead code under any rule, which shows nothing of the rule."""
    if set(+fired).difference(BUILT_IN_STEPS):
        return True
    return not result.same_as(original) and not result.same_as(run(original, _no_rule).module)


def _fault_in_half(case: Case, result: Module) -> Fault | None:
    """As the target computes. A feed counts only if the original is right there too, or could not run there."""
    half = HalfBackend()
    if validate(case.module, result, inputs=case.feeds, executor=half):
        return None
    for feed in case.feeds:
        found = validate(case.module, result, inputs=feed, executor=half)
        if found.outcome is not Outcome.MISMATCH or found.feed is None:
            continue
        if leaves_half(case.module, feed, OnnxRuntime()):
            continue  # the original overflows there itself, and is right only by luck
        if validate(case.module, result, inputs=feed, baseline="reference", executor=half):
            continue  # the runtimes disagree on the original
        if validate(case.module, case.module, inputs=feed, executor=half).outcome is not Outcome.MISMATCH:
            fault = _wrong_at(case.module, found)
            return replace(
                fault,
                signature=f"{fault.signature} in float16",
                message=f"in float16, {fault.message}",
                feed=feed,
            )
    return None


def _wrong_at(module: Module, found: Validation) -> Fault:
    if found.place is None or (op := op_named(module, found.place.node)) is None:
        return Fault(WRONG, "unlocated", found.cause, found.feed)
    return Fault(
        WRONG,
        op.code,
        f"the first difference is at {op.code} {op.label!r}; {found.cause}",
        found.feed,
        op.label,
    )


def _require_valid(original: Module, result: Module | Path) -> None:
    if message := checker_fault(original, result):
        raise _Failed(INVALID, message)


def _runtime_is_at_fault(original: Module, result: Module, feed: Feed) -> bool:
    """onnxruntime has faults of its own. It is not believed where `onnx.reference` clears the result."""
    import onnx.reference.ops  # noqa: F401  (once here, and not in each validation's own process)

    return any(
        compare_models(
            original, result, Options([feed], baseline="reference", executor=executor, locates=False)
        )
        for executor in ("onnxruntime", "reference")
    )
