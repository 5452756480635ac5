"""`compile` and `opt`."""

from __future__ import annotations

import difflib
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..api import Result
from ..backend import extract
from ..compiling import CompileError, compile
from ..ir import InputError, Module, printable
from ..reports.text import remedy_line, timings
from ..validation import Validation, is_heavy
from .loading import listed, model_options, padding_options, tell_why_not_validated

_SECONDS, _SECONDS_IF_LARGE = 60, 1  # to shrink a reproducer; a segment is small already


def compile_model(arguments: Namespace) -> int:
    own = {
        name: getattr(arguments, name)
        for name in (
            "fp16",
            "adapt_io",
            "repair",
            "allow_illegal",
            "keep_converted",
            "quantize",
            "share_weights",
        )
    }
    return _rewrite(arguments, own | {"keep_float": listed(arguments.keep_float)})


def optimise(arguments: Namespace) -> int:
    return _rewrite(arguments, {"passes": arguments.passes, "allow_illegal": True})


def _rewrite(arguments: Namespace, options: dict[str, Any]) -> int:
    try:
        result = _compiled(arguments, options)
    except CompileError as error:
        _explain(error, arguments, can_allow=not (options["allow_illegal"] or options.get("repair")))
        return 1
    _print_report(result, arguments, f"wrote {arguments.output}")
    return 0


def _compiled(arguments: Namespace, options: dict[str, Any]) -> Result:
    same = (
        "target",
        "opset",
        "rules",
        "inputs",
        "seed",
        "executor",
        "timeout",
        "check_each",
        "external_data",
        "report",
    )
    with tqdm(disable=None, leave=False, delay=0.5, unit=" passes") as progress:

        def after_each(name: str, before: Module, after: Module) -> None:
            progress.update()
            _print_after(arguments.print_after, name, before, after)

        return compile(
            arguments.model,
            arguments.output,
            **model_options(arguments),
            **padding_options(arguments),
            **{name: getattr(arguments, name) for name in same},
            **options,
            disable=listed(arguments.disable),
            validate=not arguments.no_validate,
            command=arguments.line,
            before_each=progress.set_description,
            after_each=after_each,
            progress=lambda text: progress.write(printable(text), sys.stderr),
        )


def _print_report(result: Result, arguments: Namespace, news: str = "") -> None:
    """The verdict on a target stays the last line."""
    if arguments.timings:
        print(timings(result.report))
    lines = result.report.to_text(arguments.verbose).split("\n")
    if news:
        lines.insert(len(lines) - bool(result.report.target), news)
    print(*lines, sep="\n")


def _explain(error: CompileError, arguments: Namespace, can_allow: bool) -> None:
    result, validation, advice = error.result, error.validation, ""
    if result is None:
        print(printable(f"onnxlower: {error}"), file=sys.stderr)
    else:
        _print_report(result, arguments)
        if result.report.quantization:
            print(printable(f"onnxlower: {error}"), file=sys.stderr)
        tell_why_not_validated(validation, "result", arguments.executor)
        if validation is not None and validation.feed is not None and not arguments.executor:
            _locate(result, validation, arguments)
        if can_allow and not result.report.legal:
            advice = " (--allow-illegal writes it anyway)"
    print(f"{arguments.output} was not written{advice}")
    if result is not None and result.report.remedies:
        print(printable(remedy_line(result.report)))


def _print_after(mode: str | None, name: str, before: Module, after: Module) -> None:
    if mode == "ir":
        print(f"# after {name}\n{after}")
    elif mode == "diff":
        old, new = (str(each).splitlines() for each in (before, after))
        print(f"# after {name}", *list(difflib.unified_diff(old, new, lineterm="", n=1))[2:], sep="\n")


def _locate(result: Result, validation: Validation, arguments: Namespace) -> None:
    """A large model is bisected on the segment that differs, which takes no longer than validating it did."""
    from ..testing.bisection import bisect

    module, feed, place = result._original, validation.feed, validation.place
    if large := is_heavy(module):
        if place is None or not place.operands:
            return
        try:
            module = extract(module, place.operands, [place.difference.name])
        except InputError:  # it lies in a body
            return
        feed = place.operands
    if (culprit := bisect(module, result._passes, target=arguments.target, inputs=feed)) is not None:
        folder, flags = Path(f"{arguments.output}.reproducer"), ["--passes", str(result._passes)]
        flags += ["--target", arguments.target] if arguments.target else []
        culprit.save(folder, flags, _SECONDS_IF_LARGE if large else _SECONDS)
        print(printable(f"{culprit}\nthe reproducer is in {folder}"))
