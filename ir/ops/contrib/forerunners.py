"""Operators that say nearly what one of the standard's does."""

from __future__ import annotations

from ...definition import Trait, definition_of
from ...dims import Shape
from ...drawing import Draw, Fixed, Instance
from ...errors import expect
from ...graph import Op
from .. import recurrent, sampling
from ..elementwise import same_shape
from .declaring import contrib, in_float32

assert sampling  # which defines the standard's GridSample


def _grid_samples(d: Draw) -> Instance:
    in_float32(d)
    return d.instance(
        d.data((1, *d.several(3, 2, 4))),
        d.within((1, *d.several(2, 1, 3), 2), -1.6, 1.6, 1),
        mode=d.one_of(None, "nearest", "bicubic"),
        padding_mode=d.one_of(None, "border", "reflection"),
        align_corners=d.flag(),
    )


contrib(
    "GridSample",
    "T T -> T",
    *definition_of("GridSample").traits,
    attributes={"mode": "bilinear", "padding_mode": "zeros", "align_corners": 0},
    infer=definition_of("GridSample").infer,
    terms=lambda op: 16,
    draw=_grid_samples,
)


def _triangles(d: Draw) -> Instance:
    in_float32(d)
    return d.instance(d.data(d.shape(2, least=1)), d.maybe(d.fixed(d.between(-2, 2), 1)), upper=d.flag())


contrib(
    "Trilu",
    "T int64? -> T",
    Trait.EXACT,
    variables={"T": "float32 float16 float64 int64"},
    attributes={"upper": 1},
    infer=same_shape,
    draw=_triangles,
)


def _recurrent_shapes(op: Op) -> list[Shape]:
    expect(op.attr("direction") in recurrent.DIRECTIONS, "its direction is unknown")
    (steps, batch, _), (directions, hidden, _) = op.input.shape, op.operands[2].shape
    return [(steps, directions, batch, hidden), *[(directions, batch, hidden)] * 2]


def _quantized_lstms(d: Draw) -> Instance:
    in_float32(d)
    (steps, batch, width, hidden), direction = d.several(4, 1, 3), d.one_of(*recurrent.DIRECTIONS)
    count, (low, high) = len(recurrent.DIRECTIONS[direction]), d.dtype(1).bounds
    each = d.one_of((count,), (count, 4 * hidden))
    middle = int(low + high + 1) // 2

    def scaling(slot: int) -> list[Fixed]:
        return [d.within(each, 0.002, 0.008, slot), d.within(each, middle, middle, slot + 1)]

    return d.instance(
        d.within((steps, batch, width), -2, 2),
        *(d.within((count, rows, 4 * hidden), middle - 63, middle + 63, 1) for rows in (width, hidden)),
        d.maybe(d.within((count, 8 * hidden), -1, 1)),
        None,
        *(d.maybe(d.within((count, batch, hidden), -1, 1)) for _ in "hc"),
        None,
        *scaling(8),
        *scaling(10),
        results=d.between(1, 3),
        hidden_size=hidden,
        direction=direction,
    )


contrib(
    "DynamicQuantizeLSTM",
    "T W W T? int32? T? T? T? T W T W -> T? T? T?",
    Trait.RECURRENT,
    Trait.CONTRACTS,
    Trait.CANCELS,
    variables={"T": "float32"},
    attributes={
        "hidden_size": int,
        "direction": "forward",
        "input_forget": 0,
        "clip": float,
        "activations": list[str],
        "activation_alpha": list[float],
        "activation_beta": list[float],
    },
    infer=_recurrent_shapes,
    terms=lambda op: op.operands[1].shape[1] * op.operands[2].shape[1],
    coarseness=lambda op: 1 / 127,  # it rounds its operand and its state to bytes at each step
    draw=_quantized_lstms,
)
