"""The passes that make a module legal for a target, and their order."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from onnxlower.backend import BackendHandler, Cause, stored_facts, with_facts, without_adapters
from onnxlower.ir import (
    FLOAT,
    FLOAT16,
    INT64,
    KNOWN_OPSET,
    NEWEST_OPSET,
    OLDEST_REWRITTEN_OPSET,
    Declined,
    GraphBuilder,
    InputError,
    Module,
    NeedsOpset,
    Op,
    Range,
    Trait,
    Value,
    element_dtype,
    live,
    ordered,
    product,
    static,
    type_string,
)

from ..engine import Builder, Legality, Rule, RuleSet, Run, attempt, legalise, rewrite, select
from ..engine.attempts import Rewrite
from ..rules import bounded, catalogue, half_range
from ..rules.layout.placement import layout_of, placements
from ..rules.quantization import reads_packed
from ..rules.simplify import BRIDGES, FUSE, composites, identities
from ..transforms import promotion
from ..transforms.lookups import with_joined_lookups
from ..transforms.opsets import keeps_calls, with_opset, without_unused_functions
from ..transforms.spelling import plainly_spelt
from .built_in import BEFORE_LAYOUT, PASSES, built_in
from .checking import with_its_facts
from .composition import Pipeline, Step

# It has every op that the rules use, and onnxruntime has a kernel for all of its ops.
_ROOMY_OPSET = 18
_RICH_OPSET = 13
_PACKING_OPSET = 21  # the first whose DequantizeLinear reads 4 bits
_RMS_NORMS = ("ai.onnx.SimplifiedLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization")


_CANCELLING = BRIDGES + RuleSet(identities.decided_where)
_legalised = partial(legalise, preferred=catalogue.RESTATING)


def _target(run: Run) -> BackendHandler:
    if run.handler is None:
        raise InputError(f"the pass {run.pass_name} needs a target; give --target")
    return run.handler


class OpsetUnreachable(InputError):
    """The opset that was asked for has no way to say some op of the model."""


@built_in("move-opset")
def move_opset(module: Module, run: Run, to: int = 0) -> Module:
    """Move to opset `to` and stay there, or else to the nearest in which the target has every op."""
    if to:
        fix_opset(run, to)
    if run.fixed_opset is None:
        return with_opset(module, run, _best_opset(module, run, _target(run)))
    try:
        return with_opset(module, run, run.fixed_opset)
    except Declined as declined:
        raise OpsetUnreachable("; ".join(filter(None, (declined.reason, declined.hint)))) from None


def fix_opset(run: Run, opset: int) -> None:
    newest = min(KNOWN_OPSET, NEWEST_OPSET)
    if not OLDEST_REWRITTEN_OPSET <= opset <= newest:
        raise InputError(f"the opset has to be from {OLDEST_REWRITTEN_OPSET} to {newest}, not {opset}")
    run.fixed_opset = opset


def _best_opset(module: Module, run: Run, handler: BackendHandler) -> int:
    """The nearest opset that the model can move to, of those in which the target has the fewest refusals."""
    (low, high), opset = handler.opsets, module.opset
    legality = Legality(handler, frozenset({Cause.OPSET}))

    def refusals(candidate: Module, around: Run) -> int:
        refused = len(list(legality.refused(candidate, around)))
        return refused + (not low <= candidate.opset <= high)

    if not opset:  # all its ops are of other domains, and whatever replaces them needs an opset
        refused = any(Legality(handler, frozenset({Cause.OP, Cause.FORM, Cause.DTYPE})).refused(module, run))
        return min(max(_ROOMY_OPSET, low), high) if refused else opset
    if not (fewest := refusals(module, run)):
        return opset
    nearest = min(max(opset, low), high)
    # Further down, ops are taken apart for want of features, which helps no target that has later opsets.
    candidates = range(max(low, min(nearest, _RICH_OPSET), OLDEST_REWRITTEN_OPSET), high + 1)
    best, failure = opset, ""
    for candidate in sorted(set(candidates) - {opset}, key=lambda each: (abs(each - nearest), each)):
        trial = run.trial(module)
        try:
            if (count := refusals(with_opset(module, trial, candidate), trial)) < fewest:
                best, fewest = candidate, count
        except Declined as declined:
            failure = failure or declined.reason
        if not fewest:
            break
    if best == opset and failure:
        run.note("stayed", failure)
    return best


def _may_move_up(module: Module, run: Run, opset: int) -> bool:
    allowed = run.fixed_opset is None and module.opset < opset <= _target(run).opsets[1]
    return allowed and keeps_calls(module, run, opset)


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
        if _may_move_up(module, run, since) and handler.supported_dtypes(code, "X"):
            with suppress(Declined):
                module = with_opset(module, run, since) if _lacks_opset(each, module, run) else module
    return rewrite(module, run, FUSE, guard=Legality(handler, BEFORE_LAYOUT).takes_all)


def _attempts(each: Rule, module: Module, run: Run) -> Iterator[Rewrite | NeedsOpset]:
    """Where the rule would fire, or only the opset stands in its way."""
    run.focus(module)
    b = Builder(run.dialect, run)
    for op in (op for op in module.graph.walk() if op.code in each.codes):
        try:
            if made := attempt(each, op, b, lowering=False):
                yield made
        except Declined as declined:
            if isinstance(declined, NeedsOpset):
                yield declined


def _lacks_opset(each: Rule, module: Module, run: Run) -> bool:
    return any(isinstance(found, NeedsOpset) for found in _attempts(each, module, run))


@built_in("keep-in-range")
def keep_in_range(module: Module, run: Run) -> Module:
    """Where float32 is computed as float16 with no way out, give norms, factors and counts a form that fits."""
    precision = run.precision
    if not precision.halved or (precision.mixed and not (run.handler and run.handler.half_precision)):
        return module
    if run.handler and _has_rms_norms(module, run):
        module = _with_own_norm(module, run, run.handler)
    for rules in catalogue.IN_RANGE:
        module = rewrite(module, run, rules, lowering=True)
    return module


def _has_rms_norms(module: Module, run: Run) -> bool:
    refused = Legality(run.handler, BEFORE_LAYOUT).refused(module, run)
    return any(op.code in _RMS_NORMS for op in refused) or any(
        _attempts(half_range.rms_norm_in_range, module, run)
    )


def _with_own_norm(module: Module, run: Run, handler: BackendHandler) -> Module:
    """In an opset that has a norm of the target's own, which takes its squares in a wider type."""
    for since, code in ((23, "RMSNormalization"), (17, "LayerNormalization")):
        if handler.supported_dtypes(code, "X") and since <= handler.opsets[1]:
            with suppress(Declined):
                return with_opset(module, run, since) if _may_move_up(module, run, since) else module
    return module


@built_in("retype-regions")
def retype_regions(module: Module, run: Run) -> Module:
    """Move each region of ops with a refused dtype to one legal dtype."""
    _target(run)
    return promotion.retype_regions(module, run)


def _has_only_parts_to_narrow(op: Op) -> bool:
    """A quantized product with scales of its own, or a function that has no float16 form, as Celu has not."""
    dtypes = [dtype for each in op.operands if (dtype := element_dtype(each.type))]
    if op.has(Trait.CONTRACTS) or op.has(Trait.UNPACKS):
        return any(each.bits <= 8 for each in dtypes) and any(each.is_float for each in dtypes)
    function = op.kind.standard and op.has(Trait.UNARY) and not op.has(Trait.DECIDES) and dtypes == [FLOAT]
    return function and type_string(FLOAT16) not in op.kind.operand(0).allowed


@built_in("legalise-ops")
def legalise_ops(module: Module, run: Run, before_fp16: bool = False) -> Module:
    """Legalise ops, dtypes and attributes that the target refuses, whatever their ranks."""
    handler = _target(run)
    legality = Legality(handler, BEFORE_LAYOUT)

    def legalised(start: Module, borrow: bool = False) -> Module:
        wanted = _has_only_parts_to_narrow if before_fp16 else bool
        return _legalised(
            start,
            run,
            legality,
            catalogue.LEGALISING,
            _CANCELLING,
            bridges={"Cast"},
            borrow=borrow,
            wanted=wanted,
        )

    def left(result: Module) -> int:
        return sum(op.code != "Cast" for op in legality.refused(result, run))

    for patterns in catalogue.QUANTIZED_PATTERNS[: 1 if before_fp16 else None]:
        module = rewrite(module, run, patterns, lowering=True)
    packs = any(op.has(Trait.UNPACKS) for op in legality.refused(module, run))
    if packs and reads_packed(handler) and _may_move_up(module, run, _PACKING_OPSET):
        with suppress(Declined):
            module = with_opset(module, run, _PACKING_OPSET)
    if before_fp16:
        return legalised(module, borrow=True)
    run.needs_opset = False
    module = legalised(module)
    if run.needs_opset and _may_move_up(module, run, _ROOMY_OPSET) and (before := left(module)):
        with suppress(Declined):
            if left(moved := legalised(with_opset(module, run, _ROOMY_OPSET))) < before:
                return moved
            run.adopt(module)
    # Where a later opset is not to be had, its ops are taken apart in turn.
    return legalised(module, borrow=True) if run.needs_opset else module


@built_in("legalise-layout")
def legalise_layout(module: Module, run: Run) -> Module:
    """Legalise ranks, batches and dimensions, and then the Casts and Reshapes that are left between regions."""
    legalised = partial(_legalised, run=run, legality=Legality(_target(run)), cleanup=BRIDGES, borrow=True)
    module = legalised(
        module,
        rules=catalogue.LEGALISING,
        bridges={"Cast", "Reshape"},
        wanted=lambda op: op.code != "Reshape",
    )
    rules = catalogue.LEFTOVER_CASTS + catalogue.LEGALISING
    module = legalised(module, rules=rules, bridges={"Reshape"}, wanted=lambda op: op.code == "Cast")
    for transform in (promotion.without_refused_casts, with_joined_lookups):
        if (changed := transform(module, run)) is not module:
            module = legalised(
                changed, rules=rules, bridges={"Reshape"}, wanted=lambda op: op.code != "Reshape"
            )
    if not any(_can_be_respelt(op, run) for op in Legality(run.handler).refused(module, run)):
        return module
    return legalised(
        module, rules=catalogue.LEGALISING, cleanup=RuleSet(), wanted=lambda op: op.code == "Reshape"
    )


def _can_be_respelt(op: Op, run: Run) -> bool:
    """No rule helps a Reshape whose ranks or sizes the target has in no op."""
    handler = _target(run)
    if op.code != "Reshape":
        return False
    if not handler.adapts_shared_inputs and op.input in run.editor.inputs:
        return True
    causes = {each.cause for each in handler.refusals(op, run)}
    return Cause.FORM in causes or (op.output.known_shape == () and not handler.layout.refusal("", ()))


@built_in("choose-forms")
def choose_forms(module: Module, run: Run) -> Module:
    """Replace each legal op by legal ones that cost the target less."""
    return select(module, run, Legality(_target(run)), catalogue.LEGALISING, BRIDGES)


@built_in("finish")
def finish(module: Module, run: Run) -> Module:
    """Spell each op plainly, give each output a value of its own, order the ops as the target asks, and store the facts."""
    handler = _target(run)
    graph, b = (module := plainly_spelt(module, handler, run)).graph, Builder(run.dialect, run)
    inputs, outputs = {value: value.name for value in graph.inputs}, []
    for port, value in zip(graph.ports, graph.outputs, strict=True):
        aliased = value in outputs or inputs.get(value, port.name) != port.name
        # Otherwise the exporter would add an Identity, which the target may lack.
        if (
            aliased
            and value.known_shape is not None
            and not handler.is_dtype_supported("Identity", "input", value.dtype)
        ):
            value = replace(value) if value.tensor else _copied(b, value)
        if not handler.bare_outputs and (source := b.unreshaped(value)) in inputs:
            with suppress(Declined):
                value = _computed(b, source, value)
        if value.tensor is not None and not handler.constant_outputs:
            value = _made_by_a_node(b, handler, value)
        outputs.append(value)
    ops = (*graph.ops, *b.ops)
    graph = replace(
        graph, ops=ops if handler.bare_outputs else tuple(live(ops, outputs)), outputs=tuple(outputs)
    )
    if priority := handler.priority(graph):
        graph = replace(graph, ops=ordered(graph.ops, priority))
    if module.ir_version > (handler.max_ir_version or module.ir_version):
        module = replace(module, ir_version=0)  # the exporter then picks the oldest that will do
    return with_its_facts(without_unused_functions(module.with_graph(graph), run), handler, run)


def _copied(b: Builder, value: Value) -> Value:
    """By the first of these ways that the target takes."""
    ways: list[Callable[[], Value]] = [
        lambda: b.op("Reshape", value, shape=[0] * value.rank),
        lambda: b.op("Neg", b.op("Neg", value)),
        lambda: b.op("Max", value, value),
    ]
    before = len(b.ops)
    for way in ways:
        with suppress(Declined):
            if b.accepts(made := way()):
                return made
        del b.ops[before:]
    return ways[0]()


def _computed(b: Builder, source: Value, view: Value) -> Value:
    """The view of an input, by way of an op that changes nothing."""
    place = next(placements(layout_of(b), [product(view.shape)], like=[view.shape, source.shape]), None)
    inner = b.reshape(source, place.shape if place else view.shape)
    if (last := b.producer(view)) and last.input is source and inner is source:
        return b.like(last, b.op("Max", source, source), *last.inputs[1:])[0]
    return b.reshape(b.op("Max", inner, inner), view.shape)


def _made_by_a_node(b: Builder, handler: BackendHandler, constant: Value) -> Value:
    """An Identity, or else a Reshape that does change the shape. None is folded."""
    plain = GraphBuilder(b.dialect)
    if empty := [axis for axis, size in enumerate(constant.shape) if size == 0]:
        # Some runtimes take an empty initializer for an absent operand.
        with suppress(Declined):
            some = plain.constant(
                bounded.zeros([size or 1 for size in static(constant.shape)]), constant.dtype
            )
            plain.op("Slice", some, starts=[0] * len(empty), ends=[0] * len(empty), axes=empty)
            if handler.is_dtype_supported("Slice", "data", constant.dtype):
                b.ops.append(plain.ops[-1])
                return plain.ops[-1].output
    plain.op("Identity", constant)
    if any(handler.refusals(plain.ops[-1], b.transaction)) and 0 not in constant.shape:
        source = b.reshape(constant, (product(constant.shape), *([1] if constant.rank == 1 else [])))
        plain.op("Reshape", source, plain.constant(list(constant.shape), INT64))
    b.ops.append(plain.ops[-1])
    return plain.ops[-1].output


@built_in("adapt-io")
def adapt_io(module: Module, run: Run) -> Module:
    """Remove the Casts and Reshapes at the edges. The metadata then says how to feed and read the model."""
    adapted, stored = without_adapters(module), stored_facts(module).bounds
    run.adopt(adapted)
    kept = {
        value: ends
        for value, ends in stored.items()
        if adapted.graph.producer(value) or value in adapted.graph.inputs
    }
    for value, (low, high) in kept.items():
        run.ranges.narrow(value, Range(low, high))
    return with_facts(adapted, kept)


def lowering_pipeline(fp16: bool = False, half_first: bool = False) -> Pipeline:
    """The passes that `lower` runs. `half_first` is for a target that computes only in float16."""

    def steps(names: str) -> list[Step]:
        return [PASSES[name] for name in names.split()]

    # The model is narrowed before it is lowered, so that each rule sees the type that it is for. What lowering
    # then carries in float32 stays there, unless float16 holds it.
    early = [PASSES["legalise-ops"].with_options(before_fp16=True), PASSES["to-fp16"]] if fp16 else []
    late = [PASSES["to-fp16"].with_options(lossless=True)] if fp16 and not half_first else []
    return Pipeline(
        (
            *steps("simplify move-opset fuse keep-in-range"),
            *early,
            *steps("retype-regions legalise-ops simplify"),
            *late,
            *steps("choose-layouts simplify legalise-layout clean-up choose-forms regroup-qdq finish"),
        )
    )
