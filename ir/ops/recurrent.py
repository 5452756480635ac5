"""RNN, GRU and LSTM."""

from __future__ import annotations

from ..definition import Trait, define
from ..dims import Shape
from ..drawing import Draw, Instance
from ..errors import expect
from ..graph import Op

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
DEFAULT_ACTIVATIONS = {"RNN": ("Tanh",), "GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh")}
# For each direction, whether it runs backwards.
DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


def _shapes(op: Op) -> list[Shape]:
    expect(op.attr("direction") in DIRECTIONS, "its direction is unknown")
    directions, hidden = (
        len(DIRECTIONS[op.attr("direction")]),
        op.attr("hidden_size") or op.operands[2].shape[2],
    )
    if op.attr("layout"):
        batch, steps, _ = op.input.shape
        return [(batch, steps, directions, hidden), *[(batch, directions, hidden)] * 2]
    steps, batch, _ = op.input.shape
    return [(steps, directions, batch, hidden), *[(directions, batch, hidden)] * 2]


def _instances(d: Draw) -> Instance:
    steps, batch, width, hidden = d.several(4, 1, 3)
    direction, batch_first = d.option("direction", *DIRECTIONS), d.has("layout") and d.chance(0.2)
    count, rows = len(DIRECTIONS[direction or "forward"]), GATES[d.kind.type] * hidden
    state = (batch, count, hidden) if batch_first else (count, batch, hidden)
    activations = {}
    if d.chance(0.3):
        names = ["HardSigmoid", *DEFAULT_ACTIVATIONS[d.kind.type][1:]] * count
        activations = {
            "activations": names,
            "activation_alpha": [0.3] * count,
            "activation_beta": [0.4] * count,
        }
    return d.instance(
        d.within((batch, steps, width) if batch_first else (steps, batch, width), -2, 2),
        d.within((count, rows, width), -1, 1),
        d.within((count, rows, hidden), -1, 1),
        d.maybe(d.within((count, 2 * rows), -1, 1)),
        d.within([batch], 1, steps, 4) if d.chance(0.3) else None,
        d.maybe(d.within(state, -1, 1)),
        d.maybe(d.within(state, -1, 1)),
        d.maybe(d.within((count, 3 * hidden), -1, 1)),
        results=d.between(1, 3),
        hidden_size=hidden,
        direction=direction,
        layout=1 if batch_first else None,
        clip=d.one_of(None, None, 0.8),
        input_forget=d.one_of(None, None, 1),
        linear_before_reset=d.flag(),
        **activations,
    )


define(
    "RNN GRU LSTM",
    Trait.RECURRENT,
    Trait.CONTRACTS,
    Trait.CANCELS,
    infer=_shapes,
    terms=lambda op: op.operands[1].shape[2] * op.operands[2].shape[2],
    draw=_instances,
    told_by_types=("hidden_size",),
)
