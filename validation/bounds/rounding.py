"""Monte Carlo arithmetic: a perturbed model in which each op has a random error, as another correct kernel could.

Noise on the operands stands for the error inside an op, so a sum that cancels gets the error of its terms.
Ops that never round get none, which is why a tie or a threshold before any rounding is judged exactly.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence, Set

import numpy as np
import onnx

from onnxlower.backend import Feed
from onnxlower.ir import (
    BOOL,
    DOUBLE,
    FLOAT,
    FLOAT16,
    HALF,
    HALF_THROUGHOUT,
    SINGLE,
    UNQUANTIZED,
    Counting,
    DType,
    Module,
    Op,
    Trait,
    Value,
    element_dtype,
    has_static_shape,
    is_quantizer,
    ops,
    shape_deciding_values,
    static,
    term_count,
)

from ..compare import SUBNORMAL_ERROR, Allowance
from .instrument import Instrumenter, can_take_noise, is_setting, without_calls

# The error of one op. Kernels approximate, and a rewrite may make several ops of one.
ULPS = 8
_ULPS_PER_ROOT_OF_TERMS = 3  # the errors of a sum's terms add up as a random walk does
# Half precision is only stored: ops compute in float32.
_HALF_ULPS = 0.75
_LEAST_HALF_ULPS = 3  # one store, with the margin of a bound
_USUAL_SIZE = 64  # of an axis whose size is open
# Noise on weights would be slow, and that on the data which they meet has the same effect.
LARGE_CONSTANT = 1 << 14
_SCALED_NORMS = ("LayerNormalization", "RMSNormalization")
# Ops with nested graphs are rebuilt, so ops are known by their results.
Results = Set[tuple[Value | None, ...]]
OpenSizes = Mapping[tuple[str, ...], int]  # what the products of these symbols are in a feed


def with_rounding_error(
    module: Module,
    precision: Collection[str],
    ulps: float,
    seed: int,
    counting: Results | None,
    sizes: OpenSizes,
) -> Module | None:
    """None if nothing in the module rounds. For a segment, the whole model tells which ops are `counting`."""
    perturbed = _Noisy(without_calls(module), precision, ulps, seed)
    perturbed.counting = counting_ops(perturbed.original, precision) if counting is None else counting
    perturbed.open_sizes = sizes
    made = perturbed.made()
    return made if perturbed.changes else None


def long_axes(module: Module, feed: Feed) -> dict[tuple[str, ...], int]:
    """The open sizes of the inputs that are beyond the usual one."""
    arrays = (
        (v.known_shape or (), np.shape(each))
        for v in module.graph.inputs
        if isinstance(each := feed.get(v.name), np.ndarray)
    )
    pairs = (pair for declared, fed in arrays for pair in zip(declared, fed, strict=False))
    return {
        dim.symbols: n // dim.coefficient for dim, n in pairs if not isinstance(dim, int) and n > _USUAL_SIZE
    }


def counting_ops(module: Module, precision: Collection[str]) -> Results:
    """Those that `--fp16` has to leave in float32."""
    if HALF not in precision or HALF_THROUGHOUT in precision:
        return set()
    quantized: set[Value] = set()  # integers, but data all the same
    for op in module.graph.walk():
        if is_quantizer(op) or not quantized.isdisjoint(() if op.has(Trait.READS_ONLY_SHAPE) else op.reads):
            quantized.update(op.results)
    return {op.outputs for op in Counting(module).ops if quantized.isdisjoint(op.results)}


def least_error(ops: Sequence[Op], half: bool, ulps: float, dtype: DType) -> Allowance:
    """It allows less than the noise on these ops would, so that it need not be run."""
    rounding = [op for op in ops if not _never_rounds(op)]
    terms = max((_terms(op, {}) for op in rounding if op.definition.terms), default=1)
    if half or dtype.bits <= 16:
        relative = _LEAST_HALF_ULPS * FLOAT16.epsilon if rounding or half else 0.0
    else:
        relative = (ulps + _ULPS_PER_ROOT_OF_TERMS * (math.sqrt(terms) - 1)) * dtype.epsilon * bool(rounding)
    cancels = any(op.has(Trait.CANCELS) for op in rounding)
    return Allowance(relative, terms > 1, cancels, SUBNORMAL_ERROR if half else 0.0)


class _Noisy(Instrumenter):
    def __init__(self, module: Module, precision: Collection[str], ulps: float, seed: int) -> None:
        super().__init__(module, seed)
        self.precision, self.ulps = precision, ulps
        self.noisy: dict[Value, float] = {}  # the relative noise that a value has been given
        self.whole: set[Value] = set()
        self.sums = {
            op.output: op for op in module.graph.walk() if op.has(Trait.CONTRACTS) and len(op.results) == 1
        }
        from_data = set(module.graph.inputs)
        for op in module.graph.walk():
            if not op.has(Trait.READS_ONLY_SHAPE) and (
                op.attrs.graphs or not from_data.isdisjoint(op.inputs)
            ):
                from_data.update(op.results)
            if self._gives_whole_numbers(op):
                self.whole.update(op.results)
        # Sizes are often computed in floats and rounded down.
        self.sizes = shape_deciding_values(module.graph) - from_data
        self.counting: Results = set()
        self.open_sizes: OpenSizes = {}

    def _is_whole(self, value: Value) -> bool:
        if not can_take_noise(value) or value.tensor is None:
            return value in self.whole or not can_take_noise(value)
        return value.tensor.size <= LARGE_CONSTANT and value.tensor.is_whole()

    def _gives_whole_numbers(self, op: Op) -> bool:
        if _is_stepwise(op) and not op.kind.attribute_types:  # Floor and its kind
            return True
        adds_up = op.has(Trait.WHOLE) and op.code != "Div"
        keeps = op.has(Trait.MOVES_DATA) or op.has(Trait.CONVERTS) or adds_up
        return keeps and all(v.type is not None and self._is_whole(v) for v in op.operands)

    def _stored_as(self, op: Op, value: Value) -> DType:
        """The narrowest type in which the user lets the value be held."""
        dtype = value.dtype
        if HALF_THROUGHOUT in self.precision:
            return FLOAT16
        if dtype is DOUBLE and (SINGLE in self.precision or _is_defined_in_float32(op)):
            dtype = FLOAT
        halved = HALF in self.precision and op.outputs not in self.counting
        return FLOAT16 if dtype is FLOAT and halved else dtype

    def _relative(self, op: Op, value: Value) -> float:
        stored = self._stored_as(op, value)
        if _never_rounds(op):
            return 0.0 if stored is value.dtype else stored.epsilon * _HALF_ULPS
        ulps = self.ulps + _ULPS_PER_ROOT_OF_TERMS * (math.sqrt(_terms(op, self.open_sizes)) - 1)
        if stored.bits > 16:
            return ulps * stored.epsilon
        stores = 1 if op.has(Trait.CORRECTLY_ROUNDED) else 2
        if op.code == "QuantizeLinear":
            stores = 3  # the operand, the scale and their quotient
        return ulps * FLOAT.epsilon + stores * _HALF_ULPS * stored.epsilon

    def operand(self, op: Op, slot: int, value: Value) -> Value:
        noisy = self._with_noise(op, slot, value)
        if op.has(Trait.CONVERTS) and element_dtype(op.output.type) is BOOL and op.inputs[slot] in self.sums:
            return self._cancelled(noisy, self._relative(self.sums[op.input], value))
        decides = op.has(Trait.ELEMENTWISE) and op.has(Trait.DECIDES)
        if decides and self._stored_as(op, value) is FLOAT16 and self.opset >= 11:
            # Noise alone makes no tie, and seldom reaches a step that rounding would.
            return self.rounded_to_half(noisy)
        return noisy

    def _with_noise(self, op: Op, slot: int, value: Value) -> Value:
        if not self._is_data(op, slot):
            return value
        relative = self._relative(op, value)
        if op.has(Trait.CONVERTS) or _is_stepwise(op):
            stored = self._stored_as(op, value)  # these read their operand exactly
            relative = 0.0 if stored is value.dtype else stored.epsilon * _HALF_ULPS
        if self._is_stripped(op) and not slot:
            step = self.op("ReduceMax", self.op("Abs", op.operands[1]), keepdims=0)
            value = self.add(value, self.mul(self.uniform(value, -1, 1), self.as_type(step, value.dtype)))
        if not slot and op.definition.coarseness and (share := op.definition.coarseness(op)):
            wide = self.widened(self._noised(op, value, relative, whole=False))
            peak = self.op("ReduceMax", self.op("Abs", wide), axes=None if op.has(Trait.RECURRENT) else [-1])
            return self.as_type(
                self.add(wide, self.mul(self.uniform(wide, -share, share), peak)), value.dtype
            )
        if _stays_constant(op, value):
            return value
        # Whole numbers have had no noise, and a sine of one is off by a share of its angle all the same.
        had = 0.0 if op.has(Trait.PERIODIC) and value in self.whole else self.noisy.get(value, 0.0)
        if relative <= had and (not relative or op.definition.terms is None):
            return value
        return self._noised(op, value, relative, whole=not self.whole.isdisjoint(op.results))

    def _is_data(self, op: Op, slot: int) -> bool:
        """As opposed to a size, a parameter or an exponent, which noise would make into something else."""
        if is_setting(op, slot) or op.has(Trait.READS_ONLY_SHAPE):
            return False
        return not op.attrs.graphs and self.sizes.isdisjoint(op.results) and not (op.code == "Pow" and slot)

    def _cancelled(self, total: Value, relative: float) -> Value:
        """Noise alone never gives exactly 0, which a sum that is tiny beside its neighbours may be."""
        wide = self.widened(total)
        size = self.op("Abs", wide)
        least = self.mul(self.uniform(wide, 0, relative), self.op("ReduceMax", size, keepdims=0))
        return self.as_type(
            self.mul(wide, self.as_type(self.op("Not", self.op("Less", size, least)), wide.dtype)),
            total.dtype,
        )

    def _with_subnormal_error(self, value: Value, scale: Value) -> Value:
        """The standard stores the normalised value in the operand's type before it is scaled."""
        wide = self.widened(value)
        error = self.mul(
            self.uniform(wide, -SUBNORMAL_ERROR, SUBNORMAL_ERROR), self.as_type(scale, wide.dtype)
        )
        return self.as_type(self.add(wide, error), value.dtype)

    def _is_stripped(self, op: Op) -> bool:
        dtype = element_dtype(op.output.type) if op.code == "QuantizeLinear" else None
        return UNQUANTIZED in self.precision and dtype is not None and dtype.bits == 16

    def result(self, op: Op, own: Value, value: Value) -> Value:
        relative = self._relative(op, value)
        if op.has(Trait.PERIODIC) and op.outputs in self.counting and value.dtype is FLOAT:
            relative += 2 * _HALF_ULPS * FLOAT16.epsilon  # it reads a count exactly, but its result is none
        if not relative or own in self.sizes or op.attrs.graphs:
            return value
        self.noisy[own] = relative
        weights = any(v.tensor and v.tensor.size > LARGE_CONSTANT for v in op.operands)
        if weights and all(v.tensor for v in op.operands) and _only_prepares_weights(op):
            return value
        if (
            _never_rounds(op)
            and not weights
            and any(map(can_take_noise, op.operands))
            and 0 not in op.kind.shaping_slots
            # an old Clip's bound, or a Pad's fill
            and not any(isinstance(item, float) for item in op.attrs.values())
        ):
            return value  # its operands had the noise
        return self._with_absolute_error(
            op, own, self._noised(op, value, relative, own in self.whole), relative
        )

    def _with_absolute_error(self, op: Op, value: Value, noisy: Value, relative: float) -> Value:
        """Some ops are off by more than a share of their result. `value` is that result in the original."""
        if op.code in ("Exp", "Softmax"):
            # what underflows to 0 here need not elsewhere, and a Log would tell
            wide = self.widened(noisy)
            noisy = self.as_type(self.add(wide, self.uniform(wide, 0, 4 / wide.dtype.bounds[1])), value.dtype)
        if op.code in _SCALED_NORMS and value is op.outputs[0] and self._stored_as(op, value) is FLOAT16:
            noisy = self._with_subnormal_error(noisy, op.operands[1])
        if op.has(Trait.RECURRENT) and op.definition.coarseness:  # its state is rounded as its operand is
            noisy = self.add(
                noisy, self.uniform(noisy, -op.definition.coarseness(op), op.definition.coarseness(op))
            )
        if op.has(Trait.SPREADS):
            wide, peak = (
                self.widened(noisy),
                self.op("ReduceMax", self.op("Abs", self.widened(op.input)), keepdims=0),
            )
            noisy = self.as_type(
                self.add(
                    wide,
                    self.mul(
                        self.uniform(wide, -relative, relative),
                        self.mul(peak, math.sqrt(_terms(op, self.open_sizes))),
                    ),
                ),
                value.dtype,
            )
        if op.has(Trait.CANCELS) or not op.kind.standard:  # of a user's op, nothing better is known
            wide = self.widened(noisy)
            error = self.uniform(wide, -relative, relative)
            if (slot := op.definition.gain) is not None and value is op.outputs[0]:
                error = self.mul(
                    error, self.add(self.op("Abs", self.as_type(op.operands[slot], wide.dtype)), 1)
                )
            wide = self.add(wide, error)
            # What is that small may also come out as exactly 0.
            kept = self.op("Greater", self.op("Abs", wide), self.uniform(wide, 0, relative))
            noisy = self.as_type(self.mul(wide, self.as_type(kept, wide.dtype)), value.dtype)
        return noisy

    def _noised(self, op: Op, value: Value, relative: float, whole: bool) -> Value:
        stored, x = self._stored_as(op, value), self.widened(value)
        if whole and self.opset < 9:
            return value
        noisy = self.mul(x, self.uniform(x, 1 - relative, 1 + relative))
        # The spacing of subnormals, away from 0: a root or a quotient would magnify a change of sign.
        if stored is FLOAT16 and self.opset >= 9:
            noisy = self.add(noisy, self.mul(self.op("Sign", x), self.uniform(x, 0, SUBNORMAL_ERROR)))
        if whole:
            noisy = self.op("Where", self.op("Less", self.op("Abs", x), stored.exact_bounds[1]), x, noisy)
        return self.as_type(noisy, value.dtype)


def _never_rounds(op: Op) -> bool:
    if op.has(Trait.CONVERTS):
        source, made = element_dtype(op.input.type), element_dtype(op.output.type)
        return source is not None and made is not None and (made.holds(source) or not made.is_float)
    scatters = ops.indexing.scatter_selects(op)
    return op.has(Trait.EXACT) or scatters or (op.has(Trait.RANDOM) and op.code != "Dropout")


def _is_stepwise(op: Op) -> bool:
    return op.has(Trait.UNARY) and op.has(Trait.DECIDES) and not op.has(Trait.QUANTIZES)


def _is_defined_in_float32(op: Op) -> bool:
    """Attributes are float32, and so are the constants and statistics in the standard's function bodies."""
    tainted = (
        op.has(Trait.PARTLY_SINGLE)
        or op.kind.has_body
        or onnx.AttributeProto.FLOAT in op.kind.attribute_types.values()
    )
    return tainted and not _never_rounds(op) and op.code not in ("Gemm", "CastLike")


def _terms(op: Op, sizes: OpenSizes) -> int:
    """An estimate, where the definition does not say."""
    if isinstance(terms := term_count(op), int):
        return max(1, terms)
    if terms is not None:
        fed = sizes.get(terms.symbols) or math.prod(sizes.get((each,), 1) for each in terms.symbols)
        return terms.coefficient * max(fed, _USUAL_SIZE)
    if op.has(Trait.ELEMENTWISE):
        return 1
    return max([_USUAL_SIZE, *(size for v in op.operands if has_static_shape(v) for size in static(v.shape))])


def _stays_constant(op: Op, value: Value) -> bool:
    # Where it unpacks, onnxruntime packs the scales with the weights, and misreads them otherwise.
    if value.tensor is None or op.has(Trait.CORRECTLY_ROUNDED) or op.has(Trait.UNPACKS):
        return value.tensor is not None
    meets_data = any(each.tensor is None for each in op.operands)
    return value.tensor.size > LARGE_CONSTANT and (
        meets_data or _never_rounds(op) or _only_prepares_weights(op)
    )


def _only_prepares_weights(op: Op) -> bool:
    """Whether every implementation of it gives the same. A curve such as Erf does not."""
    alike = _never_rounds(op) or any(map(op.has, (Trait.CORRECTLY_ROUNDED, Trait.CONVERTS, Trait.QUANTIZES)))
    return op.has(Trait.ELEMENTWISE) and alike
