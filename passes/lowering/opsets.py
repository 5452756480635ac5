"""Says an op again in another opset, knowing what changed between the two."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from onnxlower.ir import (
    BFLOAT16,
    FLOAT,
    FLOAT16,
    INT32,
    INT64,
    SLOTS,
    Declined,
    Dialect,
    FrozenMap,
    Graph,
    InputError,
    Module,
    NeedsOpset,
    Op,
    Value,
    Verbatim,
    element_dtype,
    expand,
    families,
    nested_graphs,
    operand_slots,
    product,
    softmax_axes,
    type_string,
)

from ..rewriting import Builder, RuleSet, Run, rewrite, rule

# Every change up to this opset is either in the table below or only adds types and attributes.
KNOWN_OPSET = 29
# Going below this would need negative axes and indices to be worked out.
LOWEST_DESTINATION = 13

Results = Sequence[Value | None]
Change = Callable[[Op, Builder], Results]
# By op code: the versions at which its meaning changed, and what to do on crossing one.
_CHANGES: dict[str, tuple[tuple[int, ...], Change]] = {}


def changed_at(versions: int | tuple[int, ...], *codes: str) -> Callable[[Change], Change]:
    def register(change: Change) -> Change:
        _CHANGES.update(
            dict.fromkeys(codes, ((versions,) if isinstance(versions, int) else versions, change))
        )
        return change

    return register


def restated(op: Op, b: Builder, inputs: Sequence[Value | None] | None = None, **changes: Any) -> Results:
    """The op in the builder's opset, with each parameter where that opset wants it."""
    kind, operands = b.dialect.kind(op.kind.type), list(op.inputs if inputs is None else inputs)
    if not kind.standard or (kind.schema and kind.schema.deprecated):
        raise NeedsOpset(f"opset {b.opset} has no {op.kind.type}")
    settings: dict[str, Any] = {}
    for name, slot in operand_slots(op.kind).items():
        if slot.position < len(operands):
            settings[name], operands[slot.position] = operands[slot.position], None
    for name, item in ({**op.kind.defaults, **op.attrs} | changes).items():
        known = name in kind.attribute_types or name in SLOTS.get(op.code, ())
        unsaid = item == op.kind.defaults.get(name) and (not known or item == kind.defaults.get(name))
        if not (unsaid or (isinstance(item, Verbatim) and name in operand_slots(kind))):
            settings[name] = item
    results = b.multi(op.kind.type, len(op.outputs), *operands, **settings)
    for position, value in enumerate(results):
        if (spelt := type_string(value.type)) and spelt not in kind.result(position).allowed:
            raise NeedsOpset(f"{op.kind.type} cannot give {value.type} in opset {b.opset}")
    return results


def _is_upward(op: Op, b: Builder) -> bool:
    return b.opset > op.kind.version


@changed_at(13, *families.SOFTMAXES)
def _softmax(op: Op, b: Builder) -> Results:
    x = op.input
    if op.attr("axis") == -1 or len(softmax_axes(op)) == 1:
        return [b.op(op.code, x, axis=-1)]
    axis = softmax_axes(op)[0]
    rows = b.reshape(x, (*x.shape[:axis], product(x.shape[axis:])))
    return [b.reshape(b.op(op.code, rows, axis=-1), x.shape)]


@changed_at(18, "Split")
def _split(op: Op, b: Builder) -> Results:
    if op.optional(1) or op.attrs.get("split"):
        return restated(op, b)
    if _is_upward(op, b):
        return restated(op, b, num_outputs=len(op.outputs))
    sizes = [value.shape[op.attr("axis")] for value in op.results]
    return restated(op, b, num_outputs=None, split=None if len(set(sizes)) == 1 else b.shape_operand(sizes))


@changed_at((11, 13), "Resize")
def _resize(op: Op, b: Builder) -> Results:
    if op.kind.version > 10:
        if op.attr("coordinate_transformation_mode") == "tf_half_pixel_for_nn":
            raise Declined("later opsets have no tf_half_pixel_for_nn")
        return restated(
            op, b, [None if value and value.known_shape == (0,) else value for value in op.inputs]
        )
    return _upsample(op, b)


@changed_at((9, 10), "Upsample")
def _upsample(op: Op, b: Builder) -> Results:
    scales = op.optional(1) or b.constant(op.attr("scales"), FLOAT)
    if op.attr("mode") == "nearest" and op.code == "Resize" and b.range(scales).low < 1:
        raise Declined("opset 10 does not say which element is nearest when shrinking")
    roi = None if b.opset >= 13 else b.constant(np.zeros(0), FLOAT)
    modes = {"mode": op.attr("mode"), "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return [b.op("Resize", op.input, roi, scales, **modes)]


@changed_at(11, "Scatter")
def _scatter(op: Op, b: Builder) -> Results:
    return [b.op("ScatterElements", *op.inputs, **op.attrs)]


@changed_at(16, "RoiAlign")
def _roi_align(op: Op, b: Builder) -> Results:
    if _is_upward(op, b):
        return restated(op, b, coordinate_transformation_mode="output_half_pixel")
    if op.attr("coordinate_transformation_mode") != "output_half_pixel":
        raise NeedsOpset("before opset 16, RoiAlign has no half_pixel mode")
    return restated(op, b, coordinate_transformation_mode=None)


@changed_at(20, "GridSample")
def _grid_sample(op: Op, b: Builder) -> Results:
    mode = op.attr("mode").removeprefix("bi")
    if not _is_upward(op, b) and op.input.rank != 4:
        raise NeedsOpset("before opset 20, GridSample takes only images")
    return restated(op, b, mode=mode if _is_upward(op, b) or mode == "nearest" else f"bi{mode}")


@changed_at(20, "DFT")
def _dft(op: Op, b: Builder) -> Results:
    return restated(op, b) if _is_upward(op, b) or op.optional(2) else restated(op, b, axis=op.input.rank - 2)


@changed_at((9, 14), "BatchNormalization")
def _batch_norm(op: Op, b: Builder) -> Results:
    if len(op.outputs) > 1:
        raise Declined("its training form differs between the opsets")
    return restated(op, b)


@changed_at((10, 12), "Dropout")
def _dropout(op: Op, b: Builder) -> Results:
    return [op.input]  # the mask, if anything reads it, changed type and meaning


@changed_at(19, "Pad")
def _pad(op: Op, b: Builder) -> Results:
    if op.attr("mode") == "wrap":
        raise NeedsOpset("before opset 19, Pad cannot wrap")
    return restated(op, b)


@changed_at(22, "MaxPool", "AveragePool", "LpPool")
def _pool(op: Op, b: Builder) -> Results:
    results = restated(op, b)
    if op.attr("ceil_mode") and any(
        new and old and new.shape[2:] != old.shape[2:] for old, new in zip(op.outputs, results, strict=True)
    ):
        raise Declined("with ceil_mode, the opsets count its last window differently")
    return results


@changed_at((18, 29), "ScatterND", "ScatterElements", "GatherND")
def _indexing(op: Op, b: Builder) -> Results:
    if op.attr("reduction") in ("min", "max") and b.opset < 18:
        raise NeedsOpset("before opset 18, a scatter cannot take the minimum or maximum")
    data, indices, *rest = op.operands
    narrow = indices.dtype is INT32 and op.code != "ScatterElements"
    return restated(op, b, [data, b.cast(indices, INT64) if narrow else indices, *rest])


@changed_at(28, "Mod")
def _mod(op: Op, b: Builder) -> Results:
    if op.input.dtype.is_float and not op.attr("fmod"):
        raise NeedsOpset("before opset 28, Mod of floats needs fmod")
    return restated(op, b)


@changed_at(28, "BitShift")
def _bit_shift(op: Op, b: Builder) -> Results:
    (shifted,), amount = restated(op, b), op.operands[1]
    if _is_upward(op, b) or b.range(amount).high < amount.dtype.bits:
        return [shifted]
    return [b.mul(shifted, b.cast(b.op("Less", amount, amount.dtype.bits), amount.dtype))]  # undefined before


@changed_at(29, "Gemm")
def _gemm(op: Op, b: Builder) -> Results:
    if not _is_upward(op, b) and op.input.rank != 2:
        raise NeedsOpset("before opset 29, Gemm takes only matrices")
    return restated(op, b, op.inputs if op.attr("beta") else op.inputs[:2])


@changed_at(21, "GroupNormalization")
@changed_at(29, "MeanVarianceNormalization")
@changed_at(9, "Scan")
def _changed_throughout(op: Op, b: Builder) -> Results:
    raise NeedsOpset(f"{op.code} means something else in opset {b.opset}")


def translated(op: Op, b: Builder) -> Results:
    """The results of an op of any opset, computed in the builder's."""
    old = op.kind
    new = b.dialect.kind(old.type, old.domain, old.overload)
    if new is old or not old.standard:
        return b.emit(new if new.function or not old.function else old, op.inputs, op.attrs, len(op.outputs))
    if "." in old.code or max(old.version, new.version if new.standard else 0) > KNOWN_OPSET:
        raise Declined(f"what changed in {old.type} between its versions is not known")
    if b.opset < min(old.version, LOWEST_DESTINATION):
        raise NeedsOpset(f"{old.type} is not moved below opset {LOWEST_DESTINATION}")
    versions, change = _CHANGES.get(old.code, ((), restated))
    low, high = sorted((old.version, b.opset))
    try:
        return change(op, b) if any(low < version <= high for version in versions) else restated(op, b)
    except Declined:
        for other_way in (_in_float32, _decomposed, inlined):
            with suppress(Declined):
                return other_way(op, b)
        raise


def _in_float32(op: Op, b: Builder) -> Results:
    """For an op that gained half precision in a later version."""
    halves = [value for value in op.operands if element_dtype(value.type) in (FLOAT16, BFLOAT16)]
    if not halves or op.attrs.graphs:
        raise Declined("it has no half precision operand")
    b.rounds()
    wide = translated(op.substituted({value: b.cast(value, FLOAT) for value in halves}), b)
    return [old and new and b.cast(new, old.dtype) for old, new in zip(op.outputs, wide, strict=True)]


def _decomposed(op: Op, b: Builder) -> Results:
    from .catalogue import DECOMPOSITIONS  # some of those rules move ops between opsets themselves

    for each in DECOMPOSITIONS[op.code]:
        with suppress(Declined):
            if each.codes and not each.last_resort and (found := each(op, b)) is not None:
                if each.rounds:
                    b.rounds()
                return [found] if isinstance(found, Value) else found
    raise Declined("no rule takes it apart")


def _replay(ops: Sequence[Op], values: dict[Value, Value], b: Builder) -> None:
    def nested(graph: Graph) -> Graph:
        outer, b.ops = b.ops, []
        try:
            inputs = tuple(replace(value) for value in graph.inputs)
            values.update(zip(graph.inputs, inputs, strict=True))
            _replay(graph.ops, values, b)
            return replace(
                graph, inputs=inputs, ops=tuple(b.ops), outputs=tuple(values.get(v, v) for v in graph.outputs)
            )
        finally:
            b.ops = outer

    for op in ops:
        copy = op.rewired([v and values.get(v, v) for v in op.inputs], None, op.attrs.with_graphs(nested))
        for old, new in zip(op.outputs, [*translated(copy, b), *[None] * len(op.outputs)], strict=False):
            if old is not None and new is None:
                raise Declined(f"a result of {op.code} has no form in opset {b.opset}")
            if old is not None and new is not None:
                values[old] = new


def replayed(graph: Graph, arguments: Sequence[Value], b: Builder) -> list[Value]:
    """Add a copy of a graph's ops on these arguments, and return its outputs."""
    values = dict(zip(graph.inputs, arguments, strict=True))
    _replay(graph.ops, values, b)
    return [values.get(value, value) for value in graph.outputs]


def inlined(op: Op, b: Builder) -> Results:
    """Add the body of a local or standard function."""
    try:
        ops, results = expand(op, b.dialect)
    except InputError as error:
        raise Declined(f"its function body is invalid: {error}") from None
    values: dict[Value, Value] = {}
    _replay(ops, values, b)
    return [value and values.get(value, value) for value in results]


@rule()
def change_opset(op: Op, b: Builder) -> Results | None:
    """Say an op in the opset that the model is moving to."""
    if op.kind.function is not None:
        return inlined(op, b)
    return translated(op, b) if _is_stale(op, b.run) else None


def _is_stale(op: Op, run: Run) -> bool:
    kind = op.kind
    return kind.function is not None or (
        kind.standard and run.dialect.kind(kind.type, kind.domain) is not kind
    )


def with_opset(module: Module, run: Run, opset: int) -> Module:
    """The module in another opset. Declines, naming the op, if one cannot be said there."""
    if opset == module.opset or run.stopped:
        return module
    dialect, fuel = run.dialect, run.fuel
    run.dialect, run.fuel = dialect.with_opsets({"": opset}), float("inf")  # a half-moved model is invalid
    try:
        moved = rewrite(
            replace(module, dialect=run.dialect),
            run,
            RuleSet(change_opset),
            tidy=False,
            lowering=True,
            sweeps=1,
        )
    finally:
        run.fuel = fuel
    stale = next((op for op in moved.graph.walk() if _is_stale(op, run)), None)
    if stale is not None or module.opset < 7:
        reasons = run.journal.declines.get(stale.results[0], []) if stale else []
        run.adopt(module)
        where = f"{stale.code} {stale.label!r}" if stale else "the model"
        raise Declined(
            f"{where} cannot move to opset {opset}" + "".join(f": {each.reason}" for each in reasons)
        )
    moved = without_unused_functions(moved, run)
    # 0 lets the exporter pick the IR version that the new opset needs.
    return replace(moved, ir_version=0 if module.ir_version >= 4 or opset > 8 else module.ir_version)


def without_unused_functions(module: Module, run: Run) -> Module:
    functions = module.dialect.functions
    if not functions:
        return module
    kinds = {op.kind for op in module.graph.walk()}
    called = {kind.function.key for kind in kinds if kind.function}
    pending = [node for key in called for node in functions[key].proto().node]
    while pending:
        node = pending.pop()
        pending += [inner for graph in nested_graphs(node) for inner in graph.node]
        if (key := (node.domain, node.op_type, node.overload)) in functions and key not in called:
            called.add(key)
            pending += functions[key].proto().node
    if len(called) == len(functions):
        return module
    gone = {key[0] for key in functions} - {key[0] for key in called} - {kind.domain for kind in kinds} - {""}
    opsets = FrozenMap({domain: v for domain, v in module.dialect.opsets.items() if domain not in gone})
    run.dialect = Dialect(opsets, FrozenMap({key: each for key, each in functions.items() if key in called}))
    return replace(module, dialect=run.dialect)
