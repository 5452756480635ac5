"""A perturbed model in which whatever the standard leaves open, such as Max of a NaN, comes out at random.

The elements of an output that then vary are the ones on which correct models need not agree.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import replace

from onnxlower.ir import (
    DOUBLE,
    FLOAT,
    HALF,
    INT32,
    SINGLE,
    DType,
    GraphBuilder,
    Module,
    Op,
    Trait,
    Value,
    element_dtype,
    is_float,
)

from .instrument import Instrumenter, can_take_noise, is_setting, with_each_op, without_calls
from .rounding import LARGE_CONSTANT

# Whether a sum of values this near to the end of their type overflows depends on its order.
_HEADROOM = 16
# How an open result is drawn. The shares only have to make each kind turn up within the stall limit.
_SPECIAL_SHARE = 0.6  # of infinities and NaNs
_NAN_SHARES = (-0.25, _SPECIAL_SHARE)  # drawn for each run; below 0 there is none
_LOG_SIZES = (-8, 8)  # of the numbers, which float16 still holds
_LEAST_OF_ITS_TYPE_SHARE, _LEAST_SHARE = 0.2, 0.5  # of integers


def with_unspecified_results(module: Module, precision: frozenset[str], seed: int) -> Module | None:
    """None if the module has no op that leaves anything open."""
    module = without_calls(module)
    perturbed = _Unspecified(_in_opset_9(module) if module.opset < 9 else module, seed)
    perturbed.narrows_double = SINGLE in precision
    perturbed.converted = _converted_floats(perturbed.original) if HALF in precision else set()
    made = perturbed.made()
    return made if perturbed.changes else None


def _converted_floats(module: Module) -> set[Value]:
    """The integers that come from floats, and so may be anything."""
    found: set[Value] = set()
    for op in module.graph.walk():
        if (op.has(Trait.CONVERTS) and is_float(op.input)) or not found.isdisjoint(op.reads):
            found.update(value for value in op.results if not is_float(value))
    return found


def _in_opset_9(module: Module) -> Module:
    """For Where. Few other ops changed then, and with those the perturbed model fails to load."""
    b = GraphBuilder(module.dialect.with_opsets({"": 9}))

    def moved(op: Op) -> Iterator[Op]:
        if op.code == "Upsample" and "scales" in op.attrs:
            b.op("Upsample", op.input, **op.attrs)
            op = b.ops[-1].rewired(b.ops[-1].inputs, op.outputs)
        yield op

    return replace(with_each_op(module, moved), dialect=b.dialect)


def _takes_extremes(op: Op) -> bool:
    if op.has(Trait.SCATTERS):
        return op.attrs.get("reduction") in ("min", "max")
    return op.has(Trait.OPEN_ON_NAN) and op.code.endswith(("Max", "Min", "MaxPool")) and "Arg" not in op.code


class _Unspecified(Instrumenter):
    narrows_double = False
    converted: Collection[Value] = ()

    def operand(self, op: Op, slot: int, value: Value) -> Value:
        if is_setting(op, slot):
            return value
        if value.tensor is not None and value.tensor.size > LARGE_CONSTANT:
            return value
        made = element_dtype(op.outputs[0].type) if op.outputs and op.outputs[0] else None
        if op.has(Trait.CONVERTS) and made is not None and made.is_integer and not slot:
            x, (low, high) = self.widened(value), made.bounds
            inside = self._between(x, low - max(1, -low * FLOAT.epsilon), high + 1)
            return self.as_type(
                self.op("Where", inside, x, self._any_integer(x, made, value.dtype)), value.dtype
            )
        if op.has(Trait.OPEN_ON_INFINITY):
            x, limit = self.widened(value), value.dtype.bounds[1] / _HEADROOM
            # The queries, keys and values of an attention come first, and are no masks.
            masks = op.has(Trait.TAKES_MASKS) and not (op.definition.cache_slots and slot < 3)
            small = self.op("Less", x if masks else self.op("Abs", x), limit)
            return self._unless(small, x, value)
        if op.code == "TopK":  # a NaN may also come before an infinity that is beside it
            x = self.widened(value)
            clean = self.op("Greater", self.op("ReduceSum", self.op("Abs", x), axes=[op.attr("axis")]), -1)
            return self._unless(self.op("Or", self.op("Less", x, math.inf), clean), x, value)
        if (op.has(Trait.OPEN_ON_NAN) or _takes_extremes(op)) and (
            value.scalar is None or math.isnan(value.scalar)
        ):
            x = self.widened(value)
            return self._unless(self.op("Or", self.op("Less", x, 1), self.op("Greater", x, 0)), x, value)
        return value

    def result(self, op: Op, own: Value, value: Value) -> Value:
        """An overflow or underflow is a rounding error as large as the value."""
        if op.definition.specified and (written := op.definition.specified(op, self, op.outputs.index(own))):
            return self._unless(written, self.widened(value), value)
        if _takes_extremes(op) and own is op.outputs[0]:
            value = self._passing_on_nan(op, value)
        if op.has(Trait.CONVERTS) and op.input in self.converted:
            # What hardware makes of a NaN is infinite in float16, where even a weight of 0 passes it on.
            x = self.widened(value)
            value = self._unless(self.op("Less", self.op("Abs", x), -float(INT32.bounds[0])), x, value)
        if op.has(Trait.EXACT) or op.has(Trait.CONVERTS) or op.attrs.graphs:
            if value.dtype is not DOUBLE or not self.narrows_double:
                return value
            beyond = self._between(self.op("Abs", value), FLOAT.bounds[1], math.inf)
            return self._unless(self.op("Not", beyond), value, value)
        x = self.widened(value)
        size, held = (
            self.op("Abs", x),
            FLOAT if value.dtype is DOUBLE and self.narrows_double else value.dtype,
        )
        # Where float64 is narrowed, squares have to fit too.
        most = math.inf if held is value.dtype else math.sqrt(held.bounds[1])
        least = 4 / x.dtype.bounds[1] if held is value.dtype else 1 / most
        x = self.mul(x, self.op("Where", self.op("Less", size, least), self.uniform(x, 0, 2), 1))
        odd = self._odd(op, own, value, size, most)
        return self._unless(self.op("Not", odd), x, value)

    def _passing_on_nan(self, op: Op, value: Value) -> Value:
        """A kernel may skip a NaN or pass it on. Beside an infinity, no number in its place would show that."""

        def flagged(operand: Value | None, flag: float) -> Value | None:
            if operand is None or not can_take_noise(operand):
                return operand
            x = self.widened(operand)
            is_number = self.op("Or", self.op("Less", x, 1), self.op("Greater", x, 0))
            return self.op("Where", is_number, self.constant(0, x.dtype), flag)

        high, low = (self.like(op, *(flagged(each, flag) for each in op.inputs))[0] for flag in (1, -1))
        reached = self.op("Greater", self.sub(high, low), 0)
        return self._unless(self.op("Not", reached), self.widened(value), value)

    def _odd(self, op: Op, own: Value, value: Value, size: Value, most: float) -> Value:
        """Where the result may be anything."""
        odd = self.op("Not", self.op("Less", size, most))
        if op.has(Trait.ELEMENTWISE):  # what a special operand gives, as in 1 / 0, is well defined
            for each in filter(can_take_noise, op.operands):
                odd = self.op("And", odd, self._between(self.op("Abs", self.widened(each)), 0, math.inf))
            if not op.has(Trait.OPEN_ON_INFINITY):  # and so is the NaN of Sqrt(-1)
                odd = self.op("And", odd, self.op("Greater", size, 0))
        elif op.has(Trait.OPEN_ON_INFINITY):
            # A kernel may swallow a NaN that another passes on, so all that an odd operand reaches is open.
            inputs = [
                self.operand(op, slot, v) if v and can_take_noise(v) else v
                for slot, v in enumerate(op.inputs)
            ]
            gap = self.sub(self.widened(value), self.widened(self.like(op, *inputs)[op.outputs.index(own)]))
            odd = self.op("Or", odd, self.op("Greater", self.op("Abs", gap), 0))
        # A pivot of 0 may or may not be multiplied by an infinity beside it.
        if op.code == "Det":
            odd = self.op("Or", odd, self._has_a_special(op.input, axes=[-2, -1]))
        # A kernel may skip the zeros that stand for a missing state.
        if op.kind.type == "CausalConvWithState":
            odd = self.op("Or", odd, self._has_a_special(op.operands[1]))
        if op.code in ("ReduceProd", "CumProd"):  # in another order, the large factors may meet first
            large = self.op("Max", self.op("Abs", op.input), 1)
            odd = self.op(
                "Or",
                odd,
                self.op("Not", self.op("Less", self.widened(self.like(op, large, *op.inputs[1:])[0]), most)),
            )
        return odd

    def _has_a_special(self, value: Value, **along: list[int]) -> Value:
        total = self.op("ReduceSum", self.op("Abs", self.widened(value)), keepdims=0, **along)
        return self.op("Not", self.op("Less", total, math.inf))

    def _any_integer(self, like: Value, made: DType, held: DType) -> Value:
        """Of any size, and often the least of int32 or of its own type, which is what hardware tends to give."""
        low, high = max(made.bounds[0], held.bounds[0]), min(made.bounds[1], held.bounds[1])
        number = self.mul(
            self.uniform(like, low / 2, high / 2), self.op("Exp", self.uniform(like, -math.log(high), 0))
        )
        pick = self.uniform(like, 0, 1)
        least = self.op(
            "Where",
            self.op("Less", pick, _LEAST_OF_ITS_TYPE_SHARE),
            self.constant(low, like.dtype),
            float(max(low, -(2**31))),
        )
        return self.op("Where", self.op("Less", pick, _LEAST_SHARE), least, number)

    def _between(self, x: Value, low: float, high: float) -> Value:
        return self.op("And", self.op("Greater", x, float(low)), self.op("Less", x, float(high)))

    def _unless(self, ordinary: Value, x: Value, like: Value) -> Value:
        """`x` where it is ordinary. Elsewhere a number of any size and sign, an infinity or a NaN."""
        pick = self.uniform(x, 0, 1)
        number = self.mul(self.uniform(x, -1, 1), self.op("Exp", self.uniform(x, *_LOG_SIZES)))
        # The share of NaNs is drawn too, or among many elements there would always be one, and it hides the rest.
        nans = self.uniform(self.constant(0, x.dtype), *_NAN_SHARES)
        special = self.op("Where", self.op("Less", pick, nans), math.nan, self.mul(number, math.inf))
        anything = self.op("Where", self.op("Less", pick, _SPECIAL_SHARE), special, number)
        return self.as_type(self.op("Where", ordinary, x, anything), like.dtype)
