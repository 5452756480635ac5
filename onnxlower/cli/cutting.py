"""`extract` and `split`."""

from __future__ import annotations

import sys
from argparse import Namespace
from dataclasses import replace

from .. import backend, splitting
from ..backend import Outcome, claim, exported_names, get_target, save
from ..ir import Module, printable
from ..passes import OpsetUnreachable, rules_from
from ..reports.text import table
from .loading import given_feeds, listed, open_model


def extract(arguments: Namespace) -> int:
    module = open_model(arguments, arguments.model)
    claim(arguments.output, replaces_model=True)
    part = backend.extract(module, _names(arguments.sources, module), _names(arguments.to, module))
    save(part, arguments.output, external_data=arguments.external_data)
    lines = [f"input {value.name!r}: {value.type}" for value in part.graph.inputs]
    lines += [
        f"output {p.name!r}: {v.type}" for p, v in zip(part.graph.ports, part.graph.outputs, strict=True)
    ]
    print(printable("\n".join([*lines, f"wrote {arguments.output}: {len(part.graph.ops)} nodes"])))
    return 0


def _names(words: list[str], module: Module) -> list[str] | None:
    """A name may have a comma in it."""
    known = set(exported_names(module.graph).values())
    return [name for word in words for name in ([word] if word in known else listed([word]))] or None


def split(arguments: Namespace) -> int:
    handler = get_target(arguments.target)
    rules_from([*arguments.rules, *handler.rules])
    module = open_model(arguments, arguments.model)
    feeds = given_feeds(arguments, module)
    claim(arguments.report)
    choices = {"rules": arguments.rules, "disable": listed(arguments.disable), "opset": arguments.opset}
    try:
        made = splitting.split(module, handler, fp16=arguments.fp16, **choices)
    except OpsetUnreachable as unreachable:
        print(printable(str(unreachable)), file=sys.stderr)
        return 1
    report, validation = replace(made.lowered.report, command=arguments.line), None
    if not arguments.no_validate:
        validation = made.validate(
            inputs=feeds, seed=arguments.seed, executor=arguments.executor, timeout=arguments.timeout
        )
        report = report.with_validation(validation)
    if succeeded := validation is None or validation.outcome is not Outcome.MISMATCH:
        made.save(arguments.output, external_data=arguments.external_data)
    if arguments.report:
        report.save(arguments.report)
    rows = [
        (f"part_{number}.onnx", handler.name if each.on_target else "host", str(len(each.module.graph.ops)))
        for number, each in enumerate(made.parts)
    ]
    print(report.to_text(arguments.verbose), *table([("part", "runs on", "nodes"), *rows]), sep="\n")
    if validation is not None and validation.outcome is Outcome.COULD_NOT_RUN:
        print(
            printable(f"onnxlower: warning: the chain is not validated: {validation.cause}"), file=sys.stderr
        )
    print(
        f"wrote {arguments.output / 'manifest.json'}" if succeeded else f"{arguments.output} was not written"
    )
    return 0 if succeeded else 1
