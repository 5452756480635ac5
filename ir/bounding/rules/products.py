"""Sums of products, and recurrences."""

from __future__ import annotations

from functools import reduce

from ...dims import static
from ...dtypes import INT32
from ...errors import require
from ...graph import Op
from ...ops.products import equation
from ...ops.recurrent import DIRECTIONS
from ...shapes.sizes import Size
from ..padder import Padder
from ..uncoupled import along_other_axes
from ..values import FINITE_FILL, Padded, pads

_BY_ROWS = """Imputer LinearClassifier LinearRegressor SVMClassifier SVMRegressor TreeEnsemble TreeEnsembleClassifier
TreeEnsembleRegressor"""


def _contracted(p: Padder, a: Padded, a_axis: int, b: Padded, b_axis: int) -> tuple[Padded, Padded]:
    """Zeros on both sides, since a zero cancels only what is finite."""
    size = p.agreed(a.sizes[a_axis], b.sizes[b_axis])
    a, b = p.fitted_along(a, a_axis, size), p.fitted_along(b, b_axis, size)
    if a.fills.get(a_axis) is FINITE_FILL or (p.ranges[a.value].finite and b.fills.get(b_axis) == 0):
        return a, p.masked(b, [b_axis])
    if b.fills.get(b_axis) is FINITE_FILL or p.ranges[b.value].finite:
        return p.masked(a, [a_axis]), b
    return p.masked(a, [a_axis]), p.masked(b, [b_axis])


@pads("MatMul")
def matmul(op: Op, p: Padder, a: Padded, b: Padded) -> Padded:
    (a, b), batch = p.broadcast([a, b], behind=2)
    a, b = _contracted(p, a, a.rank - 1, b, max(b.rank - 2, 0))
    columns = b.sizes[-1:] if b.rank > 1 else ()
    return Padded(p.like(op, a.value, b.value)[0], (*batch, *a.sizes[-2:-1], *columns))


@pads("Gemm")
def gemm(op: Op, p: Padder, a: Padded, b: Padded, bias: Padded | None = None) -> Padded:
    a_axis, b_axis = a.rank - 1 - bool(op.attr("transA")), int(bool(op.attr("transB")))
    a, b = _contracted(p, a, a_axis, b, b_axis)
    sizes = (*a.sizes[:a_axis], *a.sizes[a_axis + 1 :], b.sizes[1 - b_axis])
    if bias is not None:
        for axis in range(bias.rank):
            bias = p.spread(bias, axis, sizes[axis - bias.rank])
    return Padded(p.like(op, a.value, b.value, *([bias.value] if bias else []))[0], sizes)


@pads("Einsum")
def einsum(op: Op, p: Padder, *operands: Padded) -> Padded:
    ones = [x.holding(p.full([1] * x.rank, 0, x.dtype)).value for x in operands]
    found, sizes = equation(op.rewired(ones)), dict[str, Size]()
    for label in found.sizes:
        having = (
            x.sizes[axis]
            for x, term in zip(operands, found.terms, strict=True)
            for axis, each in enumerate(term)
            if each == label
        )
        sizes[label] = reduce(p.broadcast_size, having)
    values = []
    for x, term in zip(operands, found.terms, strict=True):
        for axis, label in enumerate(term):
            x = p.spread(x, axis, sizes[label])
        values.append(
            p.masked(x, [axis for axis, label in enumerate(term) if label not in found.result]).value
        )
    return Padded(p.like(op, *values)[0], tuple(sizes[label] for label in found.result))


@pads("RNN GRU LSTM")
def recurrence(op: Op, p: Padder, *given: Padded | None) -> list[Padded]:
    """With the true length as that of each sequence, it starts backward at the true end, and stops there."""
    operands, layout = [*given, *[None] * (5 - len(given))], op.attr("layout", 0)
    x, lengths, states = operands[0], operands[4], operands[5:7]
    assert x is not None
    x = p.fixed(x, 2, static(op.operands[1].shape)[2])
    require(
        not any(each and each.padded_axes for each in (*operands[1:4], *operands[7:])),
        "its weights are padded",
    )
    steps = x.sizes[layout]
    others = [*([lengths.sizes[0]] if lengths else []), *(each.sizes[1 - layout] for each in states if each)]
    batch = p.agreed(x.sizes[1 - layout], *others)
    operands[0] = x = p.fitted_along(x, 1 - layout, batch)
    directions, hidden = DIRECTIONS[op.attr("direction")], static(op.operands[2].shape)[2]
    count = len(directions)
    state = (batch, count, hidden) if layout else (count, batch, hidden)
    operands[5:7] = [p.fitted(each, state) if each else None for each in states]
    values = [each.value if each else None for each in operands]
    if lengths is not None:
        values[4] = p.clip(p.harmless(p.fitted(lengths, [batch]), 1), 0, x.capacities[layout])
    elif layout in x.padded_axes and (any(directions) or any(op.outputs[1:])):
        length = p.cast(p.clip(p.tensor(steps), 0, x.capacities[layout]), INT32)
        values[4] = length if p.capacity(batch) == 1 else p.op("Expand", length, shape=[p.capacity(batch)])
    while values[-1] is None:
        values.pop()
    every_step = (batch, steps, count, hidden) if layout else (steps, count, batch, hidden)
    return [Padded(*pair) for pair in zip(p.like(op, *values), (every_step, state, state), strict=False)]


@pads("STFT", padded=1)
def spectrogram(op: Op, p: Padder, x: Padded, *others: Padded | None) -> Padded | list[Padded]:
    """A true frame reads only true samples."""
    if 1 not in x.padded_axes or 2 in x.padded_axes:
        return along_other_axes(op, p, x, *others)
    whole = Padded.whole(p.like(op, *op.inputs)[0])
    (step,), window = p.parameter(op, (x, *others), "frame_step"), others[1] if len(others) > 1 else None
    (length,) = p.parameter(op, (x, *others), "frame_length") or (window.sizes if window else ())
    p.solver.assume(x.sizes[1] - length, 0)
    return Padded(
        whole.value, (x.sizes[0], p.solver.quotient(x.sizes[1] - length, step) + 1, *whole.sizes[2:])
    )


@pads("Multinomial " + " ".join(f"ai.onnx.ml.{each}" for each in _BY_ROWS.split()))
def by_rows(op: Op, p: Padder, x: Padded) -> list[Padded]:
    require(x.rank == 2 and x.padded_axes == [0], "its features are padded")
    return [Padded.whole(value).along(0, x.sizes[0]) for value in p.like(op, x.value)]
