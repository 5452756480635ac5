"""If, Loop, Scan and SequenceMap, and the types across the boundaries of their graphs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..definition import Statement, Trait, VersionStep, define
from ..dims import Dim, Symbolic, unknown
from ..drawing import Body, Draw, Instance
from ..dtypes import BOOL, FLOAT, INT64, DType
from ..errors import InputError, NeedsOpset
from ..graph import Graph, Op, Value
from ..intervals import Lookup, Range, union
from ..types import ContainerType, TensorType, Type, either, map_dims, without_shape
from .sequences import drawn_sequence

Types = list[Type | None]


def _given(op: Op) -> Types:
    return [value.type if value else None for value in op.inputs]


def _escaped(op: Op, values: Sequence[Value]) -> Types:
    """The types of a body's values, seen from outside: an unknown made inside stands for one iteration only."""
    outside = {dim for value in op.reads for dim in value.known_shape or ()}

    def renewed(dim: Dim) -> Dim:
        return unknown() if isinstance(dim, Symbolic) and dim.anonymous and dim not in outside else dim

    return [map_dims(value.type, renewed) for value in values]


def _stacked(type_: Type | None, axis: int, length: Dim) -> Type | None:
    if not isinstance(type_, TensorType) or type_.shape is None:
        return type_
    axis %= len(type_.shape) + 1
    return TensorType(type_.dtype, (*type_.shape[:axis], length, *type_.shape[axis:]))


def branches(op: Op) -> tuple[Graph, Graph]:
    return op.attr("then_branch"), op.attr("else_branch")


def _branch_results(op: Op) -> list[tuple[Value, Value]]:
    return list(zip(*(graph.outputs for graph in branches(op)), strict=False))


def _branch_ranges(op: Op, of: Lookup) -> list[Range]:
    return [union(map(of, pair)) for pair in _branch_results(op)]


def _ifs(d: Draw) -> Instance:
    x = d.values(d.shape(), FLOAT)

    def branch(code: str) -> Body:
        return Body((), lambda b: [b.op(code, b.captured(x))])

    return d.instance(d.data(d.one_of((), (1,))), then_branch=branch("Neg"), else_branch=branch("Abs"))


define(
    "If",
    Trait.CONTROL_FLOW,
    Trait.EXACT,
    infer=lambda op: [either(a.type, b.type) for a, b in _branch_results(op)],
    ranges=_branch_ranges,
    draw=_ifs,
)


def _scalar(declared: Type | None, dtype: DType) -> Type:
    one_long = isinstance(declared, TensorType) and declared.shape and len(declared.shape) == 1
    return TensorType(dtype, (1,) if one_long else ())


def _loop_inputs(op: Op, declared: Types) -> Types:
    counter, condition = [*declared, None, None][:2]
    return [_scalar(counter, INT64), _scalar(condition, BOOL), *_given(op)[2:]]


def _covers(carried: Value, result: Value, initial: Value | None) -> bool:
    if carried.type in (result.type, without_shape(carried.type)):
        return True
    now, after, first = carried.known_shape, result.known_shape, initial.known_shape if initial else None
    if now is None or after is None or first is None or not len(now) == len(after) == len(first):
        return False
    # A dimension that no longer equals the initial one has been widened already.
    return all(a == b or a != c for a, b, c in zip(now, after, first, strict=True))


def _widened_loop_inputs(op: Op, body: Graph) -> Types | None:
    """Input types that also cover what the body feeds back, or None if they already do."""
    types = [value.type for value in body.inputs]
    changed = False
    for slot, result in zip(range(2, len(types)), body.outputs[1:], strict=False):
        if not _covers(body.inputs[slot], result, op.optional(slot)):
            types[slot], changed = either(types[slot], result.type), True
    return types if changed else None


def _container(type_: Type | None) -> str:
    return type_.kind if isinstance(type_, ContainerType) else ""


def _loop_types(op: Op) -> Types:
    body: Graph = op.attr("body")
    results = _escaped(op, body.outputs[1:])
    # An optional that the body unwraps comes out unwrapped.
    carried = [
        first if _container(first) == _container(last) else without_shape(last)
        for first, last in zip(_escaped(op, body.inputs[2:]), results, strict=False)
    ]
    return carried + [_stacked(each, 0, unknown()) for each in results[len(carried) :]]


def _loops(d: Draw) -> Instance:
    shape = d.shape(least=1)

    def step(b: Any, counter: Value, going: Value, total: Value) -> list[Value]:
        grown = b.add(total, b.op("Cast", counter, to=FLOAT))
        return [b.op("Identity", going), grown, b.op("Neg", grown)]

    body = Body(((INT64, ()), (BOOL, ()), (FLOAT, shape)), step)
    return d.instance(
        d.sizes(d.between(1, 3)), d.fixed(True, 1), d.values(shape, FLOAT), results=2, body=body
    )


define(
    "Loop",
    Trait.CONTROL_FLOW,
    Trait.EXACT,
    infer=_loop_types,
    body_inputs=_loop_inputs,
    widened_inputs=_widened_loop_inputs,
    draw=_loops,
    shaped_by=("M", "cond"),
)


def _without_axis(type_: Type | None, axis: int) -> Type | None:
    if not isinstance(type_, TensorType) or not type_.shape:
        return without_shape(type_)
    axis %= len(type_.shape)
    return TensorType(type_.dtype, type_.shape[:axis] + type_.shape[axis + 1 :])


def _scan_inputs(op: Op, declared: Types) -> Types:
    if op.kind.version < 9:
        return declared
    given, scanned = _given(op), op.attr("num_scan_inputs", 0)
    if not 0 < scanned <= len(given):
        raise InputError(f"a Scan of {len(given)} operands cannot scan {scanned}")
    states = len(given) - scanned
    return given[:states] + list(
        map(_without_axis, given[states:], op.attr("scan_input_axes") or (0,) * scanned)
    )


def _scan_types(op: Op) -> Types:
    results = _escaped(op, op.attr("body").outputs)
    if op.kind.version < 9:  # the lengths come first, and every operand has a batch axis
        kept, (batch, length, *_) = _given(op)[1 : -op.attr("num_scan_inputs")], op.operands[-1].shape
        return kept + [_stacked(_stacked(each, 0, length), 0, batch) for each in results[len(kept) :]]
    states = len(op.inputs) - op.attr("num_scan_inputs")
    scanned = op.operands[states].known_shape
    length = scanned[(op.attr("scan_input_axes") or (0,))[0]] if scanned else unknown()
    axes = op.attr("scan_output_axes") or (0,) * (len(results) - states)
    stacked = [_stacked(each, a, length) for each, a in zip(results[states:], axes, strict=False)]
    return [value.type for value in op.operands[:states]] + stacked


def _batch_axis_changed(s: Statement) -> None:
    raise NeedsOpset("Scan has a batch axis only in opset 8")


def _scans(d: Draw) -> Instance:
    shape, length = d.shape(1, 2, least=1), d.between(1, 3)

    def step(b: Any, total: Value, row: Value) -> list[Value]:
        grown = b.add(total, row)
        return [grown, b.op("Neg", grown)]

    body = Body(((FLOAT, shape),) * 2, step)
    if d.kind.version < 9:
        state, rows = d.values((1, *shape), FLOAT), d.values((1, length, *shape), FLOAT)
        return d.instance(None, state, rows, results=2, body=body, num_scan_inputs=1, directions=d.maybe([1]))
    axis = d.between(0, len(shape))
    return d.instance(
        d.values(shape, FLOAT),
        d.values((*shape[:axis], length, *shape[axis:]), FLOAT),
        results=2,
        body=body,
        num_scan_inputs=1,
        scan_input_axes=[axis] if axis else None,
        scan_output_axes=d.maybe([d.between(0, len(shape))]),
        scan_input_directions=d.maybe([1]),
        scan_output_directions=d.maybe([1]),
    )


define(
    "Scan",
    Trait.CONTROL_FLOW,
    Trait.EXACT,
    steps=[VersionStep(9, _batch_axis_changed, _batch_axis_changed)],
    infer=_scan_types,
    body_inputs=_scan_inputs,
    draw=_scans,
)


def _mapped_inputs(op: Op, declared: Types) -> Types:
    return [without_shape(t.element) if isinstance(t, ContainerType) else t for t in _given(op)]


def _maps(d: Draw) -> Instance:
    shape = d.shape(1, 2, least=1)
    d.dtypes[d.kind.operand(0).variable] = FLOAT
    return d.instance(drawn_sequence(d, shape), body=Body(((FLOAT, shape),), lambda b, x: [b.op("Neg", x)]))


define(
    "SequenceMap",
    Trait.SOUND_BODY,
    Trait.CONTROL_FLOW,
    Trait.EXACT,
    infer=lambda op: [
        ContainerType("sequence", without_shape(value.type)) for value in op.attr("body").outputs
    ],
    body_inputs=_mapped_inputs,
    draw=_maps,
)
