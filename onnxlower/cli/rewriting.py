"""`compile` and `opt`."""

from __future__ import annotations

import difflib
import sys
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from ..api import Result, passes_for, run
from ..backend import BackendHandler, Feed, claim, drafted, get_executor, get_target
from ..ir import InputError, Module, printable, verify
from ..passes import OpsetUnreachable, Pipeline, configured, pipeline, rules_from
from ..reports.text import timings
from ..validation import Outcome, Shortcuts, Validation, checker_fault, prefetch, validate_in_time
from .loading import given_feeds, listed, open_model, refutes_a_grant, tell_why_not_validated


class _Broken(Exception):
    """A check between passes failed."""


def compile_model(arguments: Namespace) -> int:
    handler = get_target(arguments.target)
    if arguments.repair and (not arguments.executor or arguments.no_validate):
        raise InputError("--repair runs the result, so it needs --executor and cannot go with --no-validate")
    passes = pipeline(passes_for(handler, arguments.fp16, arguments.adapt_io))
    return _rewrite(arguments, passes, handler, arguments.allow_illegal)


def optimise(arguments: Namespace) -> int:
    handler = get_target(arguments.target) if arguments.target else None
    passes = pipeline(arguments.passes)
    if arguments.layout and "simplify" in map(
        str, passes
    ):  # so that its Transposes meet those that they cancel
        passes >>= pipeline("choose-layouts,simplify")
    return _rewrite(arguments, passes, handler, allow_illegal=True)


def _rewrite(
    arguments: Namespace, passes: Pipeline, handler: BackendHandler | None, allow_illegal: bool
) -> int:
    # Before the model is read, so that the operators which these files define are typed.
    rules_from([*arguments.rules, *(handler.rules if handler else ())])
    passes = configured(passes, arguments.rules, listed(arguments.disable), arguments.opset)
    module = open_model(arguments, arguments.model)
    feeds = given_feeds(arguments, module) or []
    if refutes_a_grant(module, feeds):
        return 1
    executor = arguments.executor and get_executor(arguments.executor)
    claim(arguments.output, replaces_model=True)
    claim(arguments.report)
    # The file itself is the original, so that the importer is held to account too.
    file = arguments.model if arguments.model.suffix.lower() == ".onnx" and module.source else None

    validation, repairs = None, getattr(arguments, "repair", False)
    validates = not arguments.no_validate and not repairs

    def compared(result: Module, shortcuts: Shortcuts) -> Validation:
        return validate_in_time(module, result, feeds, shortcuts, arguments.seed, arguments.timeout, executor)

    with ExitStack() as stack:
        early = (
            stack.enter_context(prefetch(module, file, feeds, arguments.seed))
            if validates and not executor
            else None
        )
        progress = stack.enter_context(
            tqdm(total=len(passes) + 1, disable=None, leave=False, delay=0.5, unit="pass")
        )

        def after_each(name: str, before: Module, after: Module) -> None:
            progress.update()
            _print_after(arguments.print_after, name, before, after)
            if (
                arguments.check_each == "validate"
                and (found := compared(after, Shortcuts(file))).outcome is Outcome.MISMATCH
            ):
                raise _Broken(f"after {name}: {found}")
            if arguments.check_each or ":" in name:  # an outside pass is always verified
                try:
                    verify(after)
                except InputError as error:
                    raise _Broken(f"after {name}: {error}") from None

        def lowered(target: BackendHandler | None) -> Result:
            progress.reset()
            return run(
                module, passes, target=target, after_each=after_each, before_each=progress.set_description
            )

        try:
            if handler and repairs:
                from ..learning.repairing import repaired

                folder = f"{arguments.output}.denied"
                result = repaired(
                    module,
                    handler,
                    arguments.executor,
                    lowered,
                    feeds or None,
                    arguments.seed,
                    folder,
                    arguments.timeout,
                )
            else:
                result = lowered(handler)
        except (_Broken, OpsetUnreachable) as broken:
            print(printable(str(broken)), file=sys.stderr)
            return 1
        report = replace(result.report, command=arguments.line)
        if (report.legal or allow_illegal) and (fault := checker_fault(file or module, result.module)):
            print(printable(f"the result fails the ONNX checker: {fault}"), file=sys.stderr)
            print(f"{arguments.output} was not written")
            return 1
        succeeded = report.legal or allow_illegal
        if repairs:
            succeeded = report.validation is not None and report.validation["outcome"] == Outcome.MATCH
        if succeeded:
            draft = stack.enter_context(drafted(result.module, arguments.output, arguments.external_data))
        if succeeded and validates:
            progress.set_description("validate")
            validation = compared(result.module, Shortcuts(file, None if executor else draft.file, early))
            report, succeeded = report.with_validation(validation), validation.allows_writing(bool(executor))
        if arguments.report:
            report.save(arguments.report)
        if succeeded:
            draft.put()
    print(*[timings(report)] * arguments.timings, report.to_text(arguments.verbose), sep="\n")
    tell_why_not_validated(validation, "result", executor)
    if validation is not None and validation.feed is not None and not executor:
        _locate(module, passes, handler, validation.feed, arguments)
    advice = "" if report.legal or allow_illegal or repairs else " (--allow-illegal writes it anyway)"
    print(f"wrote {arguments.output}" if succeeded else f"{arguments.output} was not written{advice}")
    return 0 if succeeded else 1


def _print_after(mode: str | None, name: str, before: Module, after: Module) -> None:
    if mode == "ir":
        print(f"# after {name}\n{after}")
    elif mode == "diff":
        old, new = (str(each).splitlines() for each in (before, after))
        print(f"# after {name}", *list(difflib.unified_diff(old, new, lineterm="", n=1))[2:], sep="\n")


def _locate(
    module: Module, passes: Pipeline, handler: BackendHandler | None, feed: Feed, arguments: Namespace
) -> None:
    from ..testing.bisection import bisect

    culprit = bisect(module, passes, target=handler, inputs=feed)
    if culprit is not None:
        folder = Path(f"{arguments.output}.reproducer")
        culprit.save(folder, ["--passes", str(passes)] + ["--target", arguments.target] * bool(handler))
        print(printable(f"{culprit}\nthe reproducer is in {folder}"))
