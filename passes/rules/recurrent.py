"""LSTM, GRU and RNN, unrolled."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from onnxlower.backend import Cause
from onnxlower.ir import Declined, Op, Operand, Trait, Value, ops, static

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


def _are_alike(op: Op) -> bool:
    """Whether two directions would have the same activations."""
    lists = [op.attr(name, ()) for name in ("activations", "activation_alpha", "activation_beta")]
    return all(each[: len(each) // 2] == each[len(each) // 2 :] for each in lists)


def _activation(b: Builder, code: str, settings: dict[str, float | None]) -> Activation:
    if code == "Affine":
        return lambda x: b.add(b.mul(x, settings["alpha"]), settings["beta"])
    if code == "ScaledTanh":
        return lambda x: b.mul(b.op("Tanh", b.mul(x, settings["beta"])), settings["alpha"])
    return lambda x: b.op(code, x, **settings)


def _part(b: Builder, value: Value, index: int) -> Value:
    return b.reshape(b.slice(value, 0, index, index + 1), value.shape[1:])


class _Cell:
    """One direction, or both at once. Gates are columns of (batch, gates * hidden) matrices, or of a stack of two."""

    def __init__(self, op: Op, b: Builder, directions: range, activations: list[Activation]) -> None:
        self.op, self.b, self.directions, self.activations = op, b, directions, activations
        self.stack = (len(directions),) if len(directions) > 1 else ()
        self.backward = ops.recurrent.DIRECTIONS[op.attr("direction")][directions[0]]
        (self.hidden,) = static(op.operands[2].shape[2:])
        self.recurrence = b.transpose(self.own(op.operands[2]), (0, 2, 1) if self.stack else (1, 0))
        self.bias = self.late_bias = None
        if given := op.optional(3):
            width = static(given.shape[1:])[0] // 2
            self.bias, recurrent = b.split(self.own(given), -1, [width, width])
            if op.attr("linear_before_reset"):  # this part is scaled by the reset gate
                early, self.late_bias = b.split(recurrent, -1, [2 * self.hidden, self.hidden])
                zeros = b.constant(bounded.zeros(static(self.late_bias.shape)), early.dtype)
                recurrent = b.concat([early, zeros], -1)
            self.bias = b.add(self.bias, recurrent)
        peepholes = op.optional(7)
        self.peepholes = b.split(self.own(peepholes), -1, [self.hidden] * 3) if peepholes else None
        if op.code == "GRU":
            self.gate_recurrence, self.new_recurrence = b.split(
                self.recurrence, -1, [2 * self.hidden, self.hidden]
            )

    def own(self, value: Value) -> Value:
        """Its part of an operand that has one for each direction. In a stack, a vector becomes a row."""
        if self.stack:
            return value if value.rank == 3 else self.b.reshape(value, (value.shape[0], 1, value.shape[1]))
        return _part(self.b, value, self.directions[0])

    def projections(self, x: Value) -> list[Value]:
        """For each step, the input's share of the gates."""
        b, (steps, batch, width) = self.b, static(x.shape)
        shares = []
        for place, direction in enumerate(self.directions):
            weights = b.transpose(_part(b, self.op.operands[1], direction), (1, 0))
            share = b.op("MatMul", b.reshape(x, (steps * batch, width)), weights)
            bias = self.bias and (_part(b, self.bias, place) if self.stack else self.bias)
            shares.append(b.add(share, bias) if bias else share)
        if not self.stack:
            return b.split(shares[0], 0, [batch] * steps)[:: -1 if self.backward else 1]
        forward, backward = (
            b.split(b.reshape(each, (steps, batch, each.shape[1])), 0, [1] * steps) for each in shares
        )
        return [b.concat(pair, 0) for pair in zip(forward, backward[::-1], strict=True)]

    def sequence(self, outputs: list[Value]) -> Value:
        """The steps' results in the order of the inputs, as (steps, directions, batch, hidden)."""
        b = self.b
        parts = [outputs[:: -1 if self.backward else 1]]
        if self.stack:
            forward, backward = zip(*(b.split(each, 0, [1, 1]) for each in outputs), strict=True)
            parts = [list(forward), list(backward[::-1])]
        shape = (len(outputs), 1, *outputs[0].shape[-2:])
        return b.concat([b.reshape(b.concat(each, 0), shape) for each in parts], 1)

    def time(self, step: int, steps: int) -> Operand:
        """Which input a step takes."""
        if self.stack:
            return np.reshape([step, steps - 1 - step], (2, 1, 1))
        return steps - 1 - step if self.backward else step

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
        gates, new = b.split(projected, -1, [2 * size, size])
        update, reset = b.split(
            self.activated(0, b.add(gates, b.op("MatMul", h, self.gate_recurrence))), -1, [size] * 2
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
            early, new = b.split(gates, -1, [3 * size, size])
            entry, out, forget = b.split(self.activated(0, early), -1, [size] * 3)
        else:
            entry, out, forget, new = b.split(gates, -1, [size] * 4)
            entry = self.activated(0, b.add(entry, b.mul(self.peepholes[0], c)))
            forget = self.activated(0, b.add(forget, b.mul(self.peepholes[2], c)))
        forget = b.sub(1, entry) if self.op.attr("input_forget") else forget
        c = b.add(b.mul(forget, c), b.mul(entry, self.activated(1, new)))
        if self.peepholes is not None:
            out = self.activated(0, b.add(out, b.mul(self.peepholes[1], c)))
        return [b.mul(out, self.activations[2](c)), c]


@rule(Trait.RECURRENT, rounds=True, within=4, mends=(Cause.OP, Cause.FORM, Cause.OPSET), last_resort=True)
def unroll_recurrence(op: Op, b: Builder) -> list[Value | None]:
    """One cell for each step, after one product of all inputs with their weights. Two directions share their cells."""
    batch_first = op.attr("layout")
    x = b.transpose(op.input, (1, 0, 2)) if batch_first else op.input
    steps, batch, _ = static(x.shape)
    if not 0 < steps <= MAX_STEPS or not batch:
        raise Declined(f"it has {steps} steps, and at most {MAX_STEPS} are unrolled")
    require_unrollable(op, b)
    backwards = ops.recurrent.DIRECTIONS[op.attr("direction")]
    activations = list(_activations(op, b, len(backwards)))
    count = len(activations) // len(backwards)
    lengths = op.optional(4)
    lengths = None if lengths is None or uniform(lengths) == steps else b.reshape(lengths, (batch, 1))
    sequences, finals = [], []
    together = _are_alike(op) and len(backwards) > 1
    for directions in [range(2)] if together else [range(each, each + 1) for each in range(len(backwards))]:
        cell = _Cell(op, b, directions, activations[directions[0] * count :][:count])
        state = [
            cell.own(b.transpose(given, (1, 0, 2)) if batch_first else given)
            if given
            else b.constant(bounded.zeros((*cell.stack, batch, cell.hidden)), x.dtype)
            for given in map(op.optional, (5, 6) if op.code == "LSTM" else (5,))
        ]
        outputs, state = _unrolled(cell, x, state, lengths, b)
        sequences.append(cell.sequence(outputs))
        finals.append([b.reshape(each, (len(directions), batch, cell.hidden)) for each in state])
    results = [b.concat(sequences, 1), *(b.concat(each, 0) for each in zip(*finals, strict=True))]
    if batch_first:
        results = [
            b.transpose(results[0], (2, 0, 1, 3)),
            *(b.transpose(each, (1, 0, 2)) for each in results[1:]),
        ]
    return [*results]


def _unrolled(
    cell: _Cell, x: Value, state: list[Value], lengths: Value | None, b: Builder
) -> tuple[list[Value], list[Value]]:
    """The output of each step, and the last state."""
    (steps,) = static(x.shape[:1])
    outputs = []
    for step, projected in enumerate(cell.projections(x)):
        new = cell.step(projected, state)
        outputs.append(new[0])
        if lengths is not None:  # past its end, an item keeps its state and gives zeros
            running = b.op("Greater", lengths, cell.time(step, steps))
            outputs[-1] = b.op("Where", running, new[0], 0)
            new = [b.op("Where", running, *pair) for pair in zip(new, state, strict=True)]
        state = new
    if lengths is not None and b.range(lengths).low < 1:
        state = [b.op("Where", b.op("Greater", lengths, 0), each, 0) for each in state]
    return outputs, state


@rule(Trait.RECURRENT, mends=Cause.FORM)
def time_axis_first(op: Op, b: Builder) -> list[Value | None] | None:
    """Transpose around an op whose batch comes first."""
    if not op.attr("layout"):
        return None
    inputs = [b.transpose(v, (1, 0, 2)) if v and slot in (0, 5, 6) else v for slot, v in enumerate(op.inputs)]
    sequence, *states = b.like(op, *inputs, layout=None)
    return [b.transpose(sequence, (2, 0, 1, 3)), *(b.transpose(each, (1, 0, 2)) for each in states)]


@rule(Trait.RECURRENT, mends=Cause.FORM)
def zero_states_left_out(op: Op, b: Builder) -> list[Value] | None:
    """An initial state of zeros is the default. Final states that nothing reads go too."""
    zeros = [slot for slot in (5, 6) if uniform(op.optional(slot)) == 0]
    inputs = [None if slot in zeros else each for slot, each in enumerate(op.inputs)]
    count = len(op.outputs) if any(each and b.is_read(each) for each in op.outputs[1:]) else 1
    return b.multi(op.code, count, *inputs, **op.attrs) if zeros else None
