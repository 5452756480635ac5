"""Control flow, as straight-line code."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from onnxlower.backend import Cause
from onnxlower.ir import (
    BOOL,
    INT64,
    Declined,
    Graph,
    Op,
    TensorType,
    Trait,
    Value,
    flag,
    normal_axis,
    ops,
    product,
    require,
    static,
)

from ..analysis.unrolling import MAX_ITERATIONS
from ..engine import Builder, rule
from .functions import replayed
from .layout.placement import layout_of
from .tables import require_unrollable


def _stacked(b: Builder, values: Sequence[Value], axis: int = 0) -> Value:
    return b.concat([b.op("Unsqueeze", each, axes=[axis]) for each in values], axis)


def _unstacked(b: Builder, value: Value, axis: int) -> list[Value]:
    return [
        b.op("Squeeze", part, axes=[axis])
        for part in b.split(value, axis, [1] * static([value.shape[axis]])[0])
    ]


def _scanned(
    b: Builder, op: Op, state: Sequence[Value], columns: Sequence[Sequence[Value]]
) -> tuple[list[Value], list[Sequence[Value]]]:
    """The last state, and the slices of each scanned result."""
    scans = []
    for row in zip(*columns, strict=True):
        results = replayed(op.attr("body"), [*state, *row], b)
        state = results[: len(state)]
        scans.append(results[len(state) :])
    return list(state), list(zip(*scans, strict=True))


def _check_count(op: Op, count: int) -> None:
    require(
        count == 1 or not ops.creation.is_seeded(op),
        "each copy of a seeded op would start its sequence afresh",
    )
    if not 0 < count <= MAX_ITERATIONS:
        raise Declined(f"it runs {count} times, and only 1 to {MAX_ITERATIONS} are unrolled")


def _known(b: Builder, value: Value) -> Any:
    """The one number that a count or a condition can be, if there is just one."""
    found = b.range(value)
    return int(found.low) if found.low == found.high else None


def _require_harmless(op: Op, graphs: Sequence[Graph]) -> None:
    """For nested graphs that are going to run even when the model would not run them."""
    require(not ops.creation.is_seeded(op), "a seeded op would draw even when its turn has not come")
    for each in (inner for graph in graphs for inner in graph.walk()):
        for value in each.results:
            static(value.shape)
        risky = (
            each.has(Trait.CAN_FAIL)
            and each.operands[1].tensor is None
            and not each.operands[1].dtype.is_float
        )
        if risky or not each.kind.standard or each.code == "Loop":
            raise Declined(f"{each.code} {each.label!r} could fail in the branch that is not taken")


def _iteration(b: Builder, body: Graph, number: int, state: Sequence[Value]) -> list[Value]:
    header = zip((b.constant(number, INT64), b.constant(True, BOOL)), body.inputs, strict=False)
    return replayed(body, [*(b.reshape(value, formal.shape) for value, formal in header), *state], b)


@rule("Loop")
def unroll_loop(op: Op, b: Builder) -> list[Value]:
    """Repeat the body, if the number of iterations follows from constants."""
    b.faithful = True
    trips, condition, state = op.inputs[0], op.inputs[1], op.operands[sum(map(bool, op.inputs[:2])) :]
    limit = _known(b, trips) if trips else MAX_ITERATIONS + 1
    going = _known(b, condition) if condition else True
    scans: list[list[Value]] = []
    require_unrollable(op, b)
    while going and limit is not None and len(scans) < min(limit, MAX_ITERATIONS + 1):
        again, *results = _iteration(b, op.attr("body"), len(scans), state)
        going, state = again.scalar, results[: len(state)]
        scans.append(results[len(state) :])
    if limit is None or (going is None and len(scans) != limit):
        raise Declined("its number of iterations is known only at run time")
    _check_count(op, len(scans))
    return [*state, *(_stacked(b, each) for each in zip(*scans, strict=True))]


@rule("Loop", last_resort=True)
def unroll_bounded_loop(op: Op, b: Builder) -> list[Value] | None:
    """Repeat the body as often as it can run, and keep the state as it is once the loop would have ended."""
    body: Graph = op.attr("body")
    trips, condition, state = op.inputs[0], op.inputs[1], op.operands[sum(map(bool, op.inputs[:2])) :]
    if trips is None or len(op.outputs) > len(state):
        return None
    if (limit := int(b.range(trips).high)) > MAX_ITERATIONS:
        raise Declined(f"it may run more than {MAX_ITERATIONS} times", b.range_hint(trips))
    _require_harmless(op, [body])
    require_unrollable(op, b)
    going = b.reshape(condition, ()) if condition else b.constant(True, BOOL)
    for number in range(limit):
        going = b.op("And", going, b.op("Less", number, b.reshape(trips, ())))
        again, *results = _iteration(b, body, number, state)
        require([each.type for each in results] == [each.type for each in state], "its state changes shape")
        state = [b.op("Where", going, *pair) for pair in zip(results, state, strict=True)]
        going = b.op("And", going, b.reshape(again, ()))
    return state


@rule("Scan")
def unroll_batched_scan(op: Op, b: Builder) -> list[Value] | None:
    """In opset 8 every operand has a batch axis, and each item of the batch is scanned by itself."""
    if op.kind.version >= 9 or op.inputs[0] is not None:
        return None
    count, b.faithful = op.attr("num_scan_inputs"), True
    batch, length = static(op.operands[-1].shape[:2])
    _check_count(op, batch * length)
    require_unrollable(op, b)
    items = []
    for item in zip(*(_unstacked(b, each, 0) for each in op.operands), strict=True):
        pairs = zip(item[-count:], op.attr("directions") or [0] * count, strict=True)
        state, scans = _scanned(
            b, op, item[:-count], [_unstacked(b, x, 0)[:: -1 if back else 1] for x, back in pairs]
        )
        items.append([*state, *(_stacked(b, each) for each in scans)])
    return [_stacked(b, each) for each in zip(*items, strict=True)]


@rule("Scan")
def unroll_scan(op: Op, b: Builder) -> list[Value] | None:
    """Repeat the body for each slice."""
    if op.kind.version < 9:
        return None
    count, b.faithful = op.attr("num_scan_inputs"), True
    state, scanned = op.operands[:-count], op.operands[-count:]
    columns = []
    require_unrollable(op, b)
    for i, value in enumerate(scanned):
        axis = normal_axis((op.attr("scan_input_axes") or [0] * count)[i], value.rank)
        (length,) = static([value.shape[axis]])
        _check_count(op, length)
        columns.append(
            _unstacked(b, value, axis)[:: -1 if (op.attr("scan_input_directions") or [0] * count)[i] else 1]
        )
    state, scans = _scanned(b, op, state, columns)
    axes, backwards = (
        op.attr(name) or [0] * len(scans) for name in ("scan_output_axes", "scan_output_directions")
    )
    rows = zip(scans, axes, backwards, strict=True)
    return [*state, *(_stacked(b, each[:: -1 if back else 1], axis) for each, axis, back in rows)]


@rule("If")
def if_as_where(op: Op, b: Builder) -> list[Value]:
    """Compute both branches and select, if neither could fail when it is not taken."""
    branches = ops.control.branches(op)
    try:
        _require_harmless(op, branches)
        pairs = list(zip(*(replayed(branch, [], b) for branch in branches), strict=True))
        require(
            all(first.shape == second.shape for first, second in pairs), "its branches give different shapes"
        )
    except Declined as declined:
        if not b.is_input(op.input):
            raise
        raise Declined(
            declined.reason, f"choose a branch with {flag('--fix', f'{op.input.name}=1')} or =0"
        ) from None
    return [b.op("Where", b.reshape(op.input, ()), first, second) for first, second in pairs]


@rule("If", "Loop", mends=Cause.LAYOUT)
def flatten_across_boundary(op: Op, b: Builder) -> list[Value] | None:
    """A tensor of high rank enters and leaves a nested graph flat."""
    limit = layout_of(b).max_rank or 64

    def is_high(value: Value | None) -> bool:
        return value is not None and len(value.known_shape or ()) > limit

    def flat(value: Value) -> Value:
        return b.reshape(value, (product(value.shape),))

    # The results of a Loop line up with its body's after the condition.
    skipped, carried = (1, len(op.inputs) - 2) if op.code == "Loop" else (0, len(op.outputs))
    high = [slot for slot, value in enumerate(op.outputs) if is_high(value)]
    if not high or None in op.outputs:
        return None
    for slot in high:
        static(op.results[slot].shape[slot >= carried :])

    b.faithful = True

    def convert(graph: Graph) -> Graph:
        inputs = [
            Value(v.name, TensorType(v.dtype, (product(v.shape),)))
            if slot - 2 in high
            else Value(v.name, v.type)
            for slot, v in enumerate(graph.inputs)
        ]
        with b.apart() as inner:
            arguments = [
                new if new.type == old.type else b.reshape(new, old.shape)
                for old, new in zip(graph.inputs, inputs, strict=True)
            ]
            outputs = [
                flat(v) if slot - skipped in high else v
                for slot, v in enumerate(replayed(graph, arguments, b))
            ]
        return replace(graph, inputs=tuple(inputs), ops=tuple(inner), outputs=tuple(outputs))

    operands = [flat(v) if v and skipped and slot - 2 in high else v for slot, v in enumerate(op.inputs)]
    made = b.emit(op.kind, operands, op.attrs.with_graphs(convert), len(op.outputs))
    return [
        b.reshape(new, old.shape) if is_high(old) else new for old, new in zip(op.results, made, strict=True)
    ]
