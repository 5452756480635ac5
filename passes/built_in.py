"""The built-in passes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace

from onnxlower.backend import (
    BackendHandler,
    Cause,
    Layout,
    Refusal,
    Surroundings,
    is_parameter,
    roles,
    without_adapters,
)
from onnxlower.ir import Declined, DType, InputError, Module, NeedsOpset, Op, ordered

from .layout import regions
from .lowering import catalogue, gathers
from .lowering.opsets import LOWEST_DESTINATION, with_opset, without_unused_functions
from .pipelines import Pipeline, Step
from .retyping import booleans, dtypes, groups, half, quantization
from .rewriting import Builder, Legality, Rule, RuleSet, Run, legalise, rewrite
from .rewriting.rules import attempt
from .simplify import BRIDGES, FUSE, SIMPLIFY, composites, identities, reshapes

PASSES: dict[str, Step] = {}
ALL_RULES = SIMPLIFY + FUSE + catalogue.MENDING + catalogue.LEFTOVER_CASTS + RuleSet(booleans, quantization)
_BEFORE_LAYOUT = frozenset(Cause) - {Cause.LAYOUT, Cause.DYNAMIC}
# It has every op that the rules use, and onnxruntime has a kernel for all of its ops.
_ROOMY_OPSET = 18


def built_in(name: str) -> Callable[[Callable[..., Module]], Callable[..., Module]]:
    def register(function: Callable[..., Module]) -> Callable[..., Module]:
        PASSES[name] = Step(name, function)
        return function

    return register


def _target(run: Run) -> BackendHandler:
    if run.handler is None:
        raise InputError(f"the pass {run.pass_name} needs a target; give --target")
    return run.handler


def _simplified(module: Module, run: Run, causes: frozenset[Cause]) -> Module:
    guard = Legality(run.handler, run, causes).allows if run.handler else None
    if run.settled.get(causes) is not module.graph:
        module = without_unused_functions(rewrite(module, run, SIMPLIFY, guard=guard), run)
        run.settled[causes] = module.graph
    return module


@built_in("simplify")
def simplify(module: Module, run: Run) -> Module:
    """Remove, merge, fold and fuse. With a target, no legal op becomes an illegal one."""
    return _simplified(module, run, _BEFORE_LAYOUT)


@built_in("clean-up")
def clean_up(module: Module, run: Run) -> Module:
    """Like simplify, but it also keeps to the target's layout."""
    return _simplified(module, run, frozenset(Cause))


class _ShapeLimits(BackendHandler):
    """Takes any op whose tensors fit a layout."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def is_dtype_supported(self, op: str, role: str, dtype: DType) -> bool:
        return "." not in op

    def refusals(self, op: Op, around: Surroundings) -> Iterable[Refusal]:
        for role, value in roles(op):
            if not is_parameter(op, role):
                yield from self.shape_refusals(role, value, value.tensor is not None)


@built_in("lower-rank")
def lower_rank(module: Module, run: Run, max: int = 4, max_dim: int = 0) -> Module:
    """Leave no inner tensor above rank `max`, nor, if it is given, with a dimension above `max-dim`."""
    if max < 3 or max_dim < 0:
        raise InputError("lower-rank needs a max of at least 3, for (before, axis, after)")
    target = run.handler
    limit = max_dim or (target.layout.max_dim if target else None)
    run.handler = _ShapeLimits(Layout(max_rank=max, max_dim=limit))
    legality = Legality(run.handler, run)
    try:
        module = legalise(module, legality, catalogue.MENDING, BRIDGES, bridges={"Reshape"})
        module = rewrite(module, run, BRIDGES + RuleSet(reshapes), lowering=True, guard=legality.allows)
        for op in module.graph.walk():
            if op.code != "Reshape" and op.results and (refusals := legality.refusals(op)):
                reasons = "".join(
                    f"; {d.rule} declined: {d.reason}" for d in run.journal.declines.get(op.results[0], ())
                )
                run.note("stayed", f"{op.code} {op.label!r}: {refusals[0].message}{reasons}")
        return module
    finally:
        run.handler = target


built_in("promote-casts")(groups.promote_casts)
built_in("to-fp16")(half.to_fp16)
built_in("choose-layouts")(regions.choose_layouts)
built_in("regroup-qdq")(quantization.regroup_quantized)

_BOOLEANS = RuleSet(
    identities.cast_chain, booleans.decided_test, booleans.decided_choice, identities.decided_where,
    booleans.not_as_subtraction, booleans.and_as_product, booleans.or_as_maximum, booleans.or_as_sum, booleans.xor_as_distance,
    booleans.comparison_as_arithmetic, booleans.weak_comparison, booleans.where_on_booleans,
    booleans.where_as_product, booleans.where_on_integers, booleans.where_as_extremes, booleans.carry_in_float,
)  # fmt: skip


@built_in("lower-booleans")
def lower_booleans(module: Module, run: Run) -> Module:
    """Turn logic, comparisons and Where into float arithmetic on 0 and 1, where that is proved."""
    module = rewrite(module, run, _BOOLEANS + BRIDGES, lowering=True)
    _note_declines(module, run, "Where")
    return module


@built_in("lower-gather")
def lower_gather(module: Module, run: Run) -> Module:
    """Turn each Gather, GatherElements and GatherND into one gather from a flat buffer."""
    module = rewrite(module, run, RuleSet(gathers.flat_gather) + BRIDGES, lowering=True)
    _note_declines(module, run, "Gather", "GatherElements", "GatherND")
    return module


def _note_declines(module: Module, run: Run, *codes: str) -> None:
    for op in module.graph.walk():
        for each in run.journal.declines.get(op.output, ()) if op.code in codes else ():
            run.note(
                "stayed", f"{op.code} {op.label!r}: {each.reason}" + (f"; {each.hint}" if each.hint else "")
            )


@built_in("strip-qdq16")
def strip_qdq16(module: Module, run: Run) -> Module:
    """Remove QuantizeLinear and DequantizeLinear pairs of 16 bits. Results change by their rounding."""
    return rewrite(module, run, RuleSet(quantization.strip_16_bit_pair), lowering=True)


@built_in("fold-dequantize")
def fold_dequantize(module: Module, run: Run) -> Module:
    """Store quantized weights as floats. The file grows."""
    return rewrite(module, run, RuleSet(quantization.dequantize_weights), lowering=True)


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
    return rewrite(module, run, FUSE, guard=Legality(handler, run, _BEFORE_LAYOUT).takes_all)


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
    legality = Legality(handler, run, _BEFORE_LAYOUT)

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
