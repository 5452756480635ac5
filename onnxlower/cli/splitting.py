"""`extract` and `split`."""

from __future__ import annotations

import sys
from argparse import Namespace
from dataclasses import replace

from .. import backend, splitting
from ..backend import claim, exported_names, get_target, is_part_of_a_split, save
from ..compiling import Settings, advised
from ..ir import Declined, InputError, Module, printable
from ..passes import OpsetUnreachable, rules_from
from ..reports.text import table
from ..validation import checker_fault
from .loading import (
    changed_source,
    given_feeds,
    listed,
    model_options,
    open_model,
    padding_options,
    refutes_a_grant,
    tell_why_not_validated,
)


def extract(arguments: Namespace) -> int:
    module = open_model(arguments, arguments.model)
    claim(arguments.output, replaces_model=True)
    part = backend.extract(module, _names(arguments.sources, module), _names(arguments.to, module))
    if _fails_the_checker(module, part):
        return 1
    save(part, arguments.output, external_data=arguments.external_data)
    lines = [f"input {value.name!r}: {value.type}" for value in part.graph.inputs]
    lines += [
        f"output {p.name!r}: {v.type}" for p, v in zip(part.graph.ports, part.graph.outputs, strict=True)
    ]
    print(printable("\n".join([*lines, f"wrote {arguments.output}: {len(part.graph.ops)} nodes"])))
    return 0


def _fails_the_checker(original: Module, part: Module) -> bool:
    """A part's edges need types, even where the checker has something else against the original."""
    untyped = next((v for v in (*part.graph.inputs, *part.graph.outputs) if v.type is None), None)
    new = untyped and untyped not in (*original.graph.inputs, *original.graph.outputs)
    fault = f"the type of {untyped.name!r} is not known" if untyped and new else checker_fault(original, part)
    if fault:
        print(printable(f"the result fails the ONNX checker, and was not written: {fault}"), file=sys.stderr)
    return bool(fault)


def _names(words: list[str], module: Module) -> list[str] | None:
    """A name may have a comma in it."""
    known = set(exported_names(module.graph).values())
    return [name for word in words for name in ([word] if word in known else listed([word]))] or None


def split(arguments: Namespace) -> int:
    handler = get_target(arguments.target)
    rules_from([*arguments.rules, *handler.rules])
    module = open_model(arguments, arguments.model)
    feeds = given_feeds(arguments, module)
    if arguments.report and is_part_of_a_split(arguments.report, arguments.output):
        raise InputError(f"cannot write {arguments.report}: two outputs cannot share a file")
    claim(arguments.report)
    if refutes_a_grant(module, feeds):
        return 1
    choices = {"rules": arguments.rules, "disable": listed(arguments.disable), "opset": arguments.opset}
    choices |= padding_options(arguments)
    try:
        made = splitting.split(module, handler, host=listed(arguments.host), fp16=arguments.fp16, **choices)
    except OpsetUnreachable as unreachable:
        print(printable(str(unreachable)), file=sys.stderr)
        return 1
    except Declined as declined:
        print(printable("; ".join(filter(None, (declined.reason, declined.hint)))), file=sys.stderr)
        return 1
    if any(_fails_the_checker(module, each.module) for each in made.parts):
        return 1
    choices |= {"fp16": arguments.fp16, **model_options(arguments)}
    lowered = advised(made.lowered, Settings(arguments.model, **choices), handler, some_may_stay=True)
    report, validation = replace(lowered.report, command=arguments.line), None
    if not arguments.no_validate:
        validation = replace(made, _source=changed_source(arguments, arguments.model, module)).validate(
            inputs=feeds, seed=arguments.seed, executor=arguments.executor, timeout=arguments.timeout
        )
        report = report.with_validation(validation)
    if succeeded := validation is None or validation:
        made.save(arguments.output, external_data=arguments.external_data)
    if arguments.report:
        report.save(arguments.report)
    rows = [
        (f"part_{number}.onnx", handler.name if each.on_target else "host", str(len(each.module.graph.ops)))
        for number, each in enumerate(made.parts)
    ]
    print(report.to_text(arguments.verbose), *table([("part", "runs on", "nodes"), *rows]), sep="\n")
    tell_why_not_validated(validation, "chain", arguments.executor)
    print(
        f"wrote {arguments.output / 'manifest.json'}" if succeeded else f"{arguments.output} was not written"
    )
    return 0 if succeeded else 1
