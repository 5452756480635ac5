"""The built-in passes that need no target."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from onnxlower.backend import (
    BackendHandler,
    Cause,
    Layout,
    Refusal,
    Surroundings,
    is_parameter,
    roles,
)
from onnxlower.ir import DType, InputError, Module, Op

from .layout import regions
from .lowering import catalogue, gathers
from .lowering.opsets import without_unused_functions
from .pipelines import Step
from .retyping import booleans, groups, half, quantization
from .rewriting import Legality, RuleSet, Run, legalise, rewrite
from .simplify import BRIDGES, FUSE, SIMPLIFY, identities, reshapes

PASSES: dict[str, Step] = {}
ALL_RULES = SIMPLIFY + FUSE + catalogue.MENDING + catalogue.LEFTOVER_CASTS + RuleSet(booleans, quantization)
BEFORE_LAYOUT = frozenset(Cause) - {Cause.LAYOUT, Cause.DYNAMIC}


def built_in(name: str) -> Callable[[Callable[..., Module]], Callable[..., Module]]:
    def register(function: Callable[..., Module]) -> Callable[..., Module]:
        PASSES[name] = Step(name, function)
        return function

    return register


def _simplified(module: Module, run: Run, causes: frozenset[Cause]) -> Module:
    guard = Legality(run.handler, run, causes).allows if run.handler else None
    if run.settled.get(causes) is not module.graph:
        module = without_unused_functions(rewrite(module, run, SIMPLIFY, guard=guard), run)
        run.settled[causes] = module.graph
    return module


@built_in("simplify")
def simplify(module: Module, run: Run) -> Module:
    """Remove, merge, fold and fuse. With a target, no legal op becomes an illegal one."""
    return _simplified(module, run, BEFORE_LAYOUT)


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
