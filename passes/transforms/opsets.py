"""Moves a module to another opset. That is legalisation, for a target that takes every op of that opset."""

from __future__ import annotations

import math
from dataclasses import replace

from onnxlower.ir import OLDEST_REWRITTEN_OPSET, Declined, Dialect, FrozenMap, Module, Op, only_gains_dtypes

from ..engine import Legality, RuleSet, Run, legalise, rewrite
from ..rules.catalogue import DECOMPOSITIONS, RESTATING
from .calls import moved_functions


def with_opset(module: Module, run: Run, opset: int) -> Module:
    """The module in another opset. Declines, naming the op, if one cannot be said there."""
    if opset == module.opset or run.stopped:
        return module
    if 0 < module.opset < OLDEST_REWRITTEN_OPSET:
        raise Declined(
            f"the model cannot move from opset {module.opset}, which is older than {OLDEST_REWRITTEN_OPSET}"
        )
    kept = [each for each in moved_functions(module, run, opset, with_opset).values() if each]
    legality, fuel = Legality(None, calls=frozenset(each.key for each in kept)), run.fuel
    run.dialect, run.fuel = run.dialect.with_opsets({"": opset}), math.inf  # a half-moved model is invalid
    for function in kept:
        run.dialect = run.dialect.with_function(function)
    try:
        start = _relabelled(replace(module, dialect=run.dialect), run)
        moved = legalise(
            start,
            run,
            legality,
            DECOMPOSITIONS,
            RuleSet(),
            preferred=RESTATING,
            borrow=True,
            fold_and_cse=False,
        )
    finally:
        run.fuel = fuel
    if stuck := next((op for op in moved.graph.walk() if legality.all_refusals(op, run)), None):
        declines = [each for value in stuck.results for each in run.journal.declines.pop(value, ())]
        run.adopt(module)
        reason = f"{stuck.code} {stuck.label!r} cannot move to opset {opset}"
        why = next((each for each in declines if each.hint), declines[0] if declines else None)
        raise Declined(f"{reason}: {why.reason}", why.hint) if why else Declined(reason)
    # 0 lets the exporter pick the IR version that the new opset needs.
    ir_version = 0 if module.ir_version >= 4 or opset > 8 else module.ir_version
    return replace(without_unused_functions(moved, run), ir_version=ir_version)


def keeps_calls(module: Module, run: Run, opset: int) -> bool:
    """Whether every call that the target takes would still be one in that opset."""
    return all(moved_functions(module, run, opset, with_opset).values())


def _relabelled(module: Module, run: Run) -> Module:
    """Most new versions only take more dtypes, which needs no rule."""
    run.focus(module)
    for node in run.editor.nodes():
        op = node.op
        kind = run.dialect.kind(op.kind.type, op.kind.domain, op.kind.overload)
        if op.kind.function is not kind.function or (op.kind.standard and only_gains_dtypes(op.kind, kind)):
            run.editor.relabel(node, Op(kind, op.inputs, op.outputs, op.attrs, op.name, op.origin, op.notes))
    return rewrite(module, run, RuleSet(), fold_and_cse=False)


def without_unused_functions(module: Module, run: Run) -> Module:
    functions = module.dialect.functions
    if not functions:
        return module
    kinds = {op.kind for op in module.graph.walk()}
    called = {kind.function.key for kind in kinds if kind.function}
    pending = list(called)
    while pending:
        fresh = (functions[pending.pop()].calls & functions.keys()) - called
        called |= fresh
        pending += fresh
    if len(called) == len(functions):
        return module
    gone = {key[0] for key in functions} - {key[0] for key in called} - {kind.domain for kind in kinds} - {""}
    opsets = FrozenMap({domain: v for domain, v in module.dialect.opsets.items() if domain not in gone})
    run.dialect = Dialect(opsets, FrozenMap({key: each for key, each in functions.items() if key in called}))
    return replace(module, dialect=run.dialect)
