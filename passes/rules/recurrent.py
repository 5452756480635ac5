"""LSTM, GRU and RNN, unrolled."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from onnxlower.backend import Cause
from onnxlower.ir import Declined, Op, Trait, Value, ops, static

from ..analysis.unrolling import MAX_STEPS
from ..engine import Builder, rule
from . import bounded
from .simplify.identities import uniform
from .tables import require_unrollable

Activation = Callable[[Value], Value]
# The parameters that each activation consumes.
_PARAMETERS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"), ()),
    **dict.fromkeys(("LeakyRelu", "ThresholdedRelu", "Elu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "Affine", "ScaledTanh"), ("alpha", "beta")),
}


def _activations(op: Op, b: Builder, directions: int) -> Iterator[Activation]:
    defaults = ops.recurrent.DEFAULT_ACTIVATIONS[op.code]
    names = op.attr("activations") or defaults * directions
    given = {name: iter(op.attr(f"activation_{name}", ())) for name in ("alpha", "beta")}
    for name in (*names, *names)[: len(defaults) * directions]:
        code = next((each for each in _PARAMETERS if each.lower() == name.lower()), None)
        if code is None:
            raise Declined(f"its activation {name} is unknown")
        settings = {each: next(given[each], None) for each in _PARAMETERS[code]}
        if None in settings.values():
            raise Declined(f"runtimes disagree on the default parameters of {name}")
        yield _activation(b, code, settings)


def _activation(b: Builder, code: str, settings: dict[str, float | None]) -> Activation:
    if code == "Affine":
        return lambda x: b.add(b.mul(x, settings["alpha"]), settings["beta"])
    if code == "ScaledTanh":
        return lambda x: b.mul(b.op("Tanh", b.mul(x, settings["beta"])), settings["alpha"])
    return lambda x: b.op(code, x, **settings)


class _Cell:
    """One direction. Gates are columns of (batch, gates * hidden) matrices."""

    def __init__(self, op: Op, b: Builder, direction: int, activations: list[Activation]) -> None:
        self.op, self.b, self.direction, self.activations = op, b, direction, activations
        (self.hidden,) = static(op.operands[2].shape[2:])
        self.recurrence = b.transpose(self.own(op.operands[2]), (1, 0))
        self.weights = b.transpose(self.own(op.operands[1]), (1, 0))
        self.bias = self.late_bias = None
        if given := op.optional(3):
            width = static(given.shape[1:])[0] // 2
            self.bias, recurrent = b.split(self.own(given), 0, [width, width])
            if op.attr("linear_before_reset"):  # this part is scaled by the reset gate
                early, self.late_bias = b.split(recurrent, 0, [2 * self.hidden, self.hidden])
                recurrent = b.concat([early, b.constant(bounded.zeros(self.hidden), early.dtype)], 0)
            self.bias = b.add(self.bias, recurrent)
        peepholes = op.optional(7)
        self.peepholes = b.split(self.own(peepholes), 0, [self.hidden] * 3) if peepholes else None
        if op.code == "GRU":
            self.gate_recurrence, self.new_recurrence = b.split(
                self.recurrence, 1, [2 * self.hidden, self.hidden]
            )

    def own(self, value: Value) -> Value:
        return self.b.reshape(self.b.slice(value, 0, self.direction, self.direction + 1), value.shape[1:])

    def activated(self, which: int, x: Value) -> Value:
        limit = self.op.attr("clip")
        return self.activations[which](x if limit is None else self.b.op("Clip", x, min=-limit, max=limit))

    def step(self, projected: Value, state: list[Value]) -> list[Value]:
        b, h = self.b, state[0]
        if self.op.code == "GRU":
            return [self._gated(projected, h)]
        gates = b.add(projected, b.op("MatMul", h, self.recurrence))
        return [self.activated(0, gates)] if self.op.code == "RNN" else self._with_memory(gates, state[1])

    def _gated(self, projected: Value, h: Value) -> Value:
        b, size = self.b, self.hidden
        gates, new = b.split(projected, 1, [2 * size, size])
        update, reset = b.split(
            self.activated(0, b.add(gates, b.op("MatMul", h, self.gate_recurrence))), 1, [size] * 2
        )
        if self.op.attr("linear_before_reset"):
            recalled = b.op("MatMul", h, self.new_recurrence)
            recalled = b.mul(reset, b.add(recalled, self.late_bias) if self.late_bias else recalled)
        else:
            recalled = b.op("MatMul", b.mul(reset, h), self.new_recurrence)
        return b.add(b.mul(b.sub(1, update), self.activated(1, b.add(new, recalled))), b.mul(update, h))

    def _with_memory(self, gates: Value, c: Value) -> list[Value]:
        b, size = self.b, self.hidden
        if self.peepholes is None:
            early, new = b.split(gates, 1, [3 * size, size])
            entry, out, forget = b.split(self.activated(0, early), 1, [size] * 3)
        else:
            entry, out, forget, new = b.split(gates, 1, [size] * 4)
            entry = self.activated(0, b.add(entry, b.mul(self.peepholes[0], c)))
            forget = self.activated(0, b.add(forget, b.mul(self.peepholes[2], c)))
        forget = b.sub(1, entry) if self.op.attr("input_forget") else forget
        c = b.add(b.mul(forget, c), b.mul(entry, self.activated(1, new)))
        if self.peepholes is not None:
            out = self.activated(0, b.add(out, b.mul(self.peepholes[1], c)))
        return [b.mul(out, self.activations[2](c)), c]


@rule(Trait.RECURRENT, rounds=True, within=4, mends=(Cause.OP, Cause.FORM, Cause.OPSET), last_resort=True)
def unroll_recurrence(op: Op, b: Builder) -> list[Value | None]:
    """One cell for each step and direction, after one product of all inputs with their weights."""
    batch_first = op.attr("layout")
    x = b.transpose(op.input, (1, 0, 2)) if batch_first else op.input
    steps, batch, width = static(x.shape)
    if not 0 < steps <= MAX_STEPS or not batch:
        raise Declined(f"it has {steps} steps, and at most {MAX_STEPS} are unrolled")
    require_unrollable(op, b)
    backwards = ops.recurrent.DIRECTIONS[op.attr("direction")]
    activations = list(_activations(op, b, len(backwards)))
    count = len(activations) // len(backwards)
    lengths = op.optional(4)
    lengths = None if lengths is None or uniform(lengths) == steps else b.reshape(lengths, (batch, 1))
    sequences, finals = [], []
    for direction, backward in enumerate(backwards):
        cell = _Cell(op, b, direction, activations[direction * count : (direction + 1) * count])
        projected = b.op("MatMul", b.reshape(x, (steps * batch, width)), cell.weights)
        rows = b.split(b.add(projected, cell.bias) if cell.bias else projected, 0, [batch] * steps)
        state = [
            cell.own(b.transpose(given, (1, 0, 2)) if batch_first else given)
            if given
            else b.constant(bounded.zeros((batch, cell.hidden)), x.dtype)
            for given in map(op.optional, (5, 6) if op.code == "LSTM" else (5,))
        ]
        outputs = {}
        for step in reversed(range(steps)) if backward else range(steps):
            new = cell.step(rows[step], state)
            outputs[step] = new[0]
            if lengths is not None:  # past its end, an item keeps its state and gives zeros
                running = b.op("Greater", lengths, step)
                outputs[step] = b.op("Where", running, new[0], 0)
                new = [b.op("Where", running, *pair) for pair in zip(new, state, strict=True)]
            state = new
        if lengths is not None and b.range(lengths).low < 1:
            state = [b.op("Where", b.op("Greater", lengths, 0), each, 0) for each in state]
        joined = b.concat([outputs[step] for step in range(steps)], 0)
        sequences.append(b.reshape(joined, (steps, 1, batch, cell.hidden)))
        finals.append([b.reshape(each, (1, batch, cell.hidden)) for each in state])
    results = [b.concat(sequences, 1), *(b.concat(each, 0) for each in zip(*finals, strict=True))]
    if batch_first:
        results = [
            b.transpose(results[0], (2, 0, 1, 3)),
            *(b.transpose(each, (1, 0, 2)) for each in results[1:]),
        ]
    return [*results]


@rule(Trait.RECURRENT, mends=Cause.FORM)
def time_axis_first(op: Op, b: Builder) -> list[Value | None] | None:
    """Transpose around an op whose batch comes first."""
    if not op.attr("layout"):
        return None
    inputs = [b.transpose(v, (1, 0, 2)) if v and slot in (0, 5, 6) else v for slot, v in enumerate(op.inputs)]
    sequence, *states = b.like(op, *inputs, layout=None)
    return [b.transpose(sequence, (2, 0, 1, 3)), *(b.transpose(each, (1, 0, 2)) for each in states)]
