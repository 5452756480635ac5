"""The passes that make a module legal for a target, and their order."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from onnxlower.backend import (
    BackendHandler,
    Cause,
    without_adapters,
)
from onnxlower.ir import Declined, InputError, Module, NeedsOpset, ordered

from .built_in import BEFORE_LAYOUT, PASSES, built_in
from .lowering import catalogue
from .lowering.opsets import LOWEST_DESTINATION, with_opset, without_unused_functions
from .pipelines import Pipeline
from .retyping import dtypes
from .rewriting import Builder, Legality, Rule, RuleSet, Run, legalise, rewrite
from .rewriting.rules import attempt
from .simplify import BRIDGES, FUSE, composites, identities

# It has every op that the rules use, and onnxruntime has a kernel for all of its ops.
_ROOMY_OPSET = 18


def _target(run: Run) -> BackendHandler:
    if run.handler is None:
        raise InputError(f"the pass {run.pass_name} needs a target; give --target")
    return run.handler


@built_in("move-opset")
def move_opset(module: Module, run: Run, to: int = 0) -> Module:
    """Move to opset `to`, or else to the nearest in which the target has every op."""
    if to:
        try:
            return with_opset(module, run, to)
        except Declined as declined:
            raise InputError(declined.reason) from None
    handler, opset = _target(run), module.opset
    low, high = handler.opsets

    def objections(candidate: Module, scratch: Run) -> int:
        return sum(
            bool(Legality(handler, scratch, frozenset({Cause.OPSET})).refusals(op))
            for op in candidate.graph.walk()
        )

    if "" not in module.dialect.opsets or (low <= opset <= high and not objections(module, run)):
        return module
    nearest = min(high, opset) if opset >= low else low
    ranked, failure = [(objections(module, run) + (not low <= opset <= high), 0, opset)], ""
    candidates = sorted(
        range(max(low, min(nearest, LOWEST_DESTINATION)), high + 1), key=lambda each: abs(each - nearest)
    )
    for candidate in (each for each in candidates if each != opset):
        scratch = Run(module, handler)
        try:
            ranked.append(
                (objections(with_opset(module, scratch, candidate), scratch), len(ranked), candidate)
            )
        except Declined as declined:
            failure = failure or declined.reason
        if ranked[-1][0] == 0:
            break
    if (best := min(ranked)[2]) == opset and failure:
        run.note("stayed", failure)
    return with_opset(module, run, best)


@built_in("fuse")
def fuse(module: Module, run: Run) -> Module:
    """Fuse spelled-out LayerNormalization and GELU. If a target has them, the opset moves as needed."""
    handler = run.handler
    if handler is None:
        return rewrite(module, run, FUSE)
    if not handler.fuses or run.grants.exact:
        return module
    wanted = [(20, "Gelu", composites.fuse_gelu), (17, "LayerNormalization", composites.fuse_layer_norm)]
    for since, code, each in wanted:
        if module.opset < since <= handler.opsets[1] and handler.supported_dtypes(code, "X"):
            with suppress(Declined):
                module = with_opset(module, run, since) if _lacks_opset(each, module, run) else module
    return rewrite(module, run, FUSE, guard=Legality(handler, run, BEFORE_LAYOUT).takes_all)


def _lacks_opset(each: Rule, module: Module, run: Run) -> bool:
    """Whether the rule matches somewhere, and only the opset stands in its way."""
    b = Builder(run.dialect, run)
    for op in (op for op in module.graph.walk() if op.code in each.codes):
        try:
            attempt(each, op, b, lowering=False)
        except Declined as declined:
            if isinstance(declined, NeedsOpset):
                return True
    return False


@built_in("retype-regions")
def retype_regions(module: Module, run: Run) -> Module:
    """Move each region of ops with a refused dtype to one legal dtype."""
    _target(run)
    return dtypes.retype_regions(module, run)


@built_in("legalise-ops")
def legalise_ops(module: Module, run: Run) -> Module:
    """Mend ops, dtypes and attributes that the target refuses, whatever their ranks."""
    handler = _target(run)
    legality = Legality(handler, run, BEFORE_LAYOUT)

    def mended(start: Module) -> Module:
        return legalise(
            start, legality, catalogue.MENDING, BRIDGES + RuleSet(identities.decided_where), {"Cast"}
        )

    def left(result: Module) -> int:
        return sum(op.code != "Cast" and bool(legality.refusals(op)) for op in result.graph.walk())

    run.needs_opset = False
    module = mended(module)
    if run.needs_opset and module.opset < _ROOMY_OPSET <= handler.opsets[1] and (before := left(module)):
        with suppress(Declined):
            if left(moved := mended(with_opset(module, run, _ROOMY_OPSET))) < before:
                return moved
            run.adopt(module)
    return module


@built_in("legalise-layout")
def legalise_layout(module: Module, run: Run) -> Module:
    """Mend ranks, batches and dimensions, and then the Casts that are left between regions."""
    legality = Legality(_target(run), run)
    module = legalise(
        module, legality, catalogue.MENDING, BRIDGES, {"Cast", "Reshape"}, lambda op: op.code != "Reshape"
    )
    rules = catalogue.LEFTOVER_CASTS + catalogue.MENDING
    return legalise(module, legality, rules, BRIDGES, {"Reshape"}, lambda op: op.code == "Cast")


@built_in("finish")
def finish(module: Module, run: Run) -> Module:
    """Give each output a value of its own, and order the ops as the target asks."""
    handler, graph = _target(run), module.graph
    b = Builder(run.dialect, run)
    inputs, outputs = {value: value.name for value in graph.inputs}, []
    for port, value in zip(graph.ports, graph.outputs, strict=True):
        aliased = value in outputs or inputs.get(value, port.name) != port.name
        # Otherwise the exporter would add an Identity, which the target may lack.
        if (
            aliased
            and value.known_shape is not None
            and not handler.is_dtype_supported("Identity", "input", value.dtype)
        ):
            value = replace(value) if value.tensor else b.op("Reshape", value, shape=[0] * value.rank)
        outputs.append(value)
    graph = replace(graph, ops=(*graph.ops, *b.ops), outputs=tuple(outputs))
    if priority := handler.priority(graph):
        graph = replace(graph, ops=ordered(graph.ops, priority))
    return without_unused_functions(module.with_graph(graph), run)


@built_in("adapt-io")
def adapt_io(module: Module, run: Run) -> Module:
    """Remove the Casts and Reshapes at the edges. The metadata then says how to feed and read the model."""
    adapted = without_adapters(module)
    run.adopt(adapted)
    return adapted


def lowering_pipeline(fp16: bool = False, half_first: bool = False) -> Pipeline:
    """The passes that `lower` runs. `half_first` is for a target that computes only in float16."""
    narrow = ["to-fp16"] * fp16
    names = [
        "simplify",
        "move-opset",
        "fuse",
        *narrow * half_first,
        "retype-regions",
        "legalise-ops",
        "simplify",
    ]
    names += [
        "choose-layouts",
        "simplify",
        *narrow * (not half_first),
        "legalise-layout",
        "clean-up",
        "regroup-qdq",
        "finish",
    ]
    return Pipeline(tuple(PASSES[name] for name in names))
