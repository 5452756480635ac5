"""The built-in passes that need no target."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from onnxlower.backend import BackendHandler, Cause, Layout, Refusal, Surroundings, roles
from onnxlower.ir import DType, InputError, Module, Op, is_parameter

from ..engine import Legality, RuleSet, Run, TargetInfo, legalise, rewrite
from ..rules import catalogue, comparisons, indexing, logic, quantization
from ..rules.simplify import BRIDGES, SIMPLIFY, identities, reshapes
from ..transforms import half, layouts, masks, promotion, quantized_groups
from ..transforms.opsets import without_unused_functions
from .composition import Step

PASSES: dict[str, Step] = {}
BEFORE_LAYOUT = frozenset(Cause) - {Cause.LAYOUT, Cause.DYNAMIC}


def built_in(name: str) -> Callable[[Callable[..., Module]], Callable[..., Module]]:
    def register(function: Callable[..., Module]) -> Callable[..., Module]:
        PASSES[name] = Step(name, function)
        return function

    return register


def _simplified(module: Module, run: Run, causes: frozenset[Cause]) -> Module:
    guard = Legality(run.handler, causes).allows if run.handler else None
    return without_unused_functions(rewrite(module, run, SIMPLIFY, guard=guard), run)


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
    target = run.target
    limit = max_dim or (run.handler.layout.max_dim if run.handler else None)
    run.target = TargetInfo(_ShapeLimits(Layout(max_rank=max, max_dim=limit)))
    legality = Legality(run.handler)
    try:
        module = legalise(module, run, legality, catalogue.LEGALISING, BRIDGES, bridges={"Reshape"})
        module = rewrite(module, run, BRIDGES + RuleSet(reshapes), lowering=True, guard=legality.allows)
        for op in module.graph.walk():
            if op.code != "Reshape" and op.results and (refusals := legality.refusals(op, run)):
                reasons = "".join(
                    f"; {d.rule} declined: {d.reason}" for d in run.journal.declines.get(op.results[0], ())
                )
                run.note("stayed", f"{op.code} {op.label!r}: {refusals[0].message}{reasons}")
        return module
    finally:
        run.target = target


built_in("promote-casts")(promotion.promote_casts)
built_in("prepare-quantization")(masks.with_small_masks)
built_in("to-fp16")(half.to_fp16)
built_in("choose-layouts")(layouts.choose_layouts)
built_in("regroup-qdq")(quantized_groups.regroup_quantized)

_BOOLEANS = RuleSet(
    identities.cast_chain, comparisons.decided_test, logic.decided_choice, identities.decided_where,
    logic.not_as_subtraction, logic.and_as_product, logic.or_as_maximum, logic.or_as_sum, logic.xor_as_distance,
    comparisons.comparison_as_arithmetic, comparisons.weak_comparison, logic.where_on_booleans,
    logic.where_as_product, logic.where_on_integers, logic.where_as_extremes, logic.carry_in_float,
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
    module = rewrite(module, run, RuleSet(indexing.flat_gather) + BRIDGES, lowering=True)
    _note_declines(module, run, "Gather", "GatherElements", "GatherND")
    return module


def _note_declines(module: Module, run: Run, *codes: str) -> None:
    for op in (op for op in module.graph.walk() if op.code in codes):
        for each in run.journal.declines.get(op.output, ()):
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
