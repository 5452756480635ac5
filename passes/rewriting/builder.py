"""The builder that rules get: it can also look backwards, and ask what is proved or granted."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxlower.backend import BackendHandler, Cause
from onnxlower.ir import (
    BOOL,
    FLOAT,
    FLOAT16,
    INT64,
    NO_SIGNED_ZEROS,
    PLAIN,
    Attributes,
    Declined,
    Dialect,
    Dim,
    DType,
    Function,
    GraphBuilder,
    NeedsOpset,
    Op,
    OpKind,
    Origin,
    Symbolic,
    Tensor,
    TensorType,
    Value,
    broadcast,
    families,
    is_static,
    quotient,
)

from ..analysis.interval import Range
from .folding import FOLDABLE, evaluate, may_round
from .run import Note, Run

# What a node costs in a file, at the least. Folding one away earns this back.
_NODE_BYTES = 48
# A lowering may make constants of this size outside the folding budget.
_FREE_BYTES = 1 << 20
_MAX_READERS = 32


class Builder(GraphBuilder):
    """Makes typed ops, folding those that read only constants. Nothing counts until a rule returns."""

    def __init__(self, opset: int | Dialect = 21, run: Run | None = None) -> None:
        super().__init__(opset)
        self.run = run or Run(self.module({}))
        self.root: Op | None = None
        self.lowering = run is None  # whether its constants are needed, rather than an optimisation
        self.grounds: set[str] = set()
        self.notes: list[Note] = []
        self.rounded = False
        self.growth = 0
        self.functions: list[Function] = []

    def start(self, root: Op, rule: str, lowering: bool) -> None:
        """Forget the last attempt, and begin one to replace `root`."""
        if self.ops or self.grounds or self.notes or self.functions:
            self.ops, self.grounds, self.notes, self.functions = [], set(), [], []
        self.root, self._rule, self.lowering = root, rule, lowering
        self.rounded, self.growth, self._origin = False, 0, None
        self.dialect = self.run.dialect

    def _name(self, what: str) -> str:
        if self.root is None:
            return what
        if self._origin is None:
            node, rules = self.root.origin or (self.root.label, ())
            self._origin = Origin(node, (*rules, self._rule))
        return f"{self._origin.node}/{what}"

    # Looking backwards

    def producer(self, value: Value | None, *codes: str) -> Op | None:
        """The op that makes `value`, if it is one of `codes`, or any op when none are given."""
        op = self.run.producers.get(value) if value else None
        return op if op and (not codes or op.kind.code in codes) else None

    def is_shared(self, value: Value) -> bool:
        """Whether something else reads the value too. This may decide what pays, never what is right."""
        return self.run.uses.get(value, 0) > 1

    def readers(self, value: Value) -> list[Op]:
        """The ops that read the value when the sweep began. Like `is_shared`, it is only advice."""
        graph = self.run.swept
        return [use.op for use in graph.uses(value)[:_MAX_READERS] if use.op] if graph else []

    def unreshaped(self, value: Value) -> Value:
        """The earliest value with the same elements in the same order."""
        producers = self.run.producers
        while (op := producers.get(value)) and op.kind.code in families.RESHAPES:
            value = op.input
        return value

    # Facts

    def range(self, value: Value) -> Range:
        """What is proved of a value. The grants behind it are reported if the rule fires."""
        found = self.run.ranges[value]
        self.grounds |= found.grounds
        return found

    def assumes(self, fact: str) -> bool:
        granted = fact in self.run.grants.assumptions
        if granted:
            self.grounds.add(f"--assume {fact}")
        return granted

    def rounds(self) -> None:
        """Declare that the rewrite may change rounding. Declines under `--exact`."""
        if self.run.grants.exact:
            raise Declined("it may change rounding", "drop --exact")
        self.rounded = True

    def note(self, topic: str, text: str) -> None:
        self.notes.append(Note(topic, text))

    def range_hint(self, value: Value) -> str:
        """Advice that names an unbounded input which `value` depends on."""
        seen, pending = {value}, [value]
        while pending and len(seen) < 256:
            each = pending.pop()
            if op := self.producer(each):
                pending += [v for v in op.operands if v not in seen and v.tensor is None]
                seen.update(op.operands)
            elif each.tensor is None and each.name not in self.run.grants.ranges:
                return f"bound the input with --range {each.name}=LO:HI"
        return "bound the inputs with --range NAME=LO:HI"

    def require_finite(self, *values: Value, infinite_ok: bool = False) -> None:
        for value in values:
            found = self.range(value)
            if found.may_be_nan or (found.may_be_infinite and not infinite_ok):
                what = "NaN" if infinite_ok else "NaN or infinite"
                granted = "finite" in self.run.grants.assumptions
                hint = "" if granted else f"try --assume finite, or {self.range_hint(value)}"
                raise Declined(f"{value.name!r} may be {what}", hint)

    def require_fit(self, dtype: DType, *values: Value) -> None:
        """Decline unless `dtype` holds every element exactly."""
        for value in values:
            if not self.fits(value, dtype):
                found = self.run.ranges[value]
                raise Declined(
                    f"{value.name!r} is {found}, which {dtype} does not hold", self.range_hint(value)
                )

    def fits(self, value: Value, dtype: DType) -> bool:
        if dtype.holds(value.dtype):
            return True
        return dtype in PLAIN and self.run.ranges[value].fits(dtype) and bool(self.range(value))

    def carries(self, carrier: Value, original: Value) -> Value:
        """Cast `carrier`, which holds the numbers of `original`, back, such that readers see through it."""
        self.run.ranges.equate(carrier, original)
        return self.cast(carrier, original.dtype)

    # The target

    @property
    def handler(self) -> BackendHandler | None:
        return self.run.handler

    @property
    def real(self) -> DType:
        """The float type in which booleans and integers are carried."""
        return real_dtype(self.handler)

    def accepts(self, value: Value, *causes: Cause) -> bool:
        """Whether the target has none of these objections, or none at all, to the op just made."""
        op = self.producer(value)
        if op is None or self.handler is None:
            return True
        return not any(not causes or each.cause in causes for each in self.handler.refusals(op, self.run))

    # Making ops

    def constant(self, data: Any, dtype: DType | None = None) -> Value:
        if dtype is INT64 and isinstance(data, np.ndarray) and data.ndim == 1 and data.size <= 16:
            key = ("vector", *data.tolist())  # the same few shapes and axes are asked for again and again
            if key not in self.run.folded:
                self.run.folded[key] = [self.run.canonical(super().constant(data, dtype))]
            return self.run.folded[key][0]
        return self.run.canonical(super().constant(data, dtype))

    def emit(
        self, kind: OpKind, inputs: Sequence[Value | None], attrs: Attributes, count: int = 1
    ) -> list[Value]:
        if (
            kind.version < 8
            and kind.code in ("Max", "Min", "Sum", "Mean")
            and len({v and v.type for v in inputs}) > 1
        ):
            raise NeedsOpset(f"before opset 8, {kind.code} does not broadcast")
        op = self._typed(kind, tuple(inputs), attrs, count)
        if (constants := self.fold(op)) is not None:
            return constants
        self.include(op)
        return op.results

    def include(self, op: Op) -> None:
        """Add an op that is already typed."""
        self.ops.append(op)
        for value in op.outputs:
            if value is not None:
                self.run.producers[value] = op

    def call(self, function: Function, *operands: Value) -> Value:
        """Call a model-local function, which is added to the model."""
        self.functions.append(function)
        self.dialect = self.dialect.with_function(function)
        return self.emit(self.dialect.kind(function.name, function.domain), operands, Attributes())[0]

    def fold(self, op: Op) -> list[Value] | None:
        """The results as constants, if they are known and the file can afford them."""
        run, first = self.run, op.outputs[0]
        if (
            first is not None
            and first.content is not None
            and is_static(first.content)
            and len(op.outputs) == 1
        ):
            tensor = Tensor.of(first.content, first.dtype).reshaped(
                [d for d in first.shape if isinstance(d, int)]
            )
            return [run.canonical(Value.constant(tensor, first.name, first.notes))]
        if op.kind.code not in FOLDABLE or any(v is not None and v.tensor is None for v in op.inputs):
            return None
        key = (op.kind, op.attrs.key, op.inputs, len(op.outputs))
        if key not in run.folded:
            growth = self._growth(op)
            if growth is None or (growth > 0 and self.growth + growth > run.budget):
                return None
            if (run.grants.exact and may_round(op)) or (tensors := evaluate(op)) is None:
                return None
            self.growth += growth
            pairs = zip(tensors, op.results, strict=True)
            run.folded[key] = [run.canonical(Value.constant(t, v.name, v.notes)) for t, v in pairs]
        return run.folded[key]

    def _growth(self, op: Op) -> int | None:
        made = count = 0
        for value in op.results:
            shape = value.known_shape
            if shape is None or not is_static(shape):
                return None
            size = math.prod(dim for dim in shape if isinstance(dim, int))
            count, made = count + size, made + (size * value.dtype.bits + 7) // 8
        tensors = {value: value.tensor for value in op.operands if value.tensor}
        if self.lowering:
            converts = op.code in ("Cast", "Not") and count <= sum(t.size for t in tensors.values())
            if made <= _FREE_BYTES or converts:
                return 0
        freed = sum(tensor.nbytes for value, tensor in tensors.items() if not self.is_shared(value))
        return made - freed - _NODE_BYTES

    def cast(self, value: Value, dtype: DType) -> Value:
        """Convert, looking through an earlier Cast that lost nothing."""
        if value.dtype is dtype:
            return value
        return self.recast(value, dtype) or self.op("Cast", value, to=dtype)

    def recast(self, value: Value, dtype: DType) -> Value | None:
        """`value` as `dtype`, straight from the source of the Cast that made it, if that is the same."""
        earlier = self.producer(value, "Cast")
        if earlier is None or not isinstance(earlier.input.type, TensorType):
            return None
        source, middle = earlier.input, value.dtype
        if not PLAIN.issuperset((source.dtype, middle, dtype)):
            return None
        # Out of range, a Cast from an integer wraps, but one from a float is undefined.
        alike = dtype.is_float or dtype is BOOL or source.dtype.is_float == middle.is_float
        if not (self.fits(source, middle) and (alike or self.fits(source, dtype))):
            return None
        if source.dtype.is_float and dtype.is_float and not middle.is_float:
            source = self.without_negative_zero(source)
        return self.cast(source, dtype)

    def without_negative_zero(self, value: Value) -> Value:
        if not self.run.ranges[value].may_be_negative_zero or self.assumes(NO_SIGNED_ZEROS):
            return value
        return self.add(value, 0)

    def reshape(self, value: Value, shape: Sequence[Dim]) -> Value:
        """Reshape to dimensions that may be symbolic, looking through earlier Reshapes."""
        shape = tuple(shape)
        if value.known_shape == shape:
            return value
        source = self.unreshaped(value)
        if source.known_shape == shape:
            return source
        for each in (source, value):
            if (entries := reshape_entries(each, shape)) is not None:
                result = self.op("Reshape", each, shape=entries, allowzero=1 if 0 in shape else None)
                break
        else:
            result = self._reshape_at_run_time(source, shape)
        return self._known_to_have(result, shape)

    def _reshape_at_run_time(self, value: Value, shape: tuple[Dim, ...]) -> Value:
        if self.opset >= 14 or 0 in shape:
            return self.op("Reshape", value, self.shape_operand(shape), allowzero=1)
        # Here a size that turns out to be 0 would mean "copy". The inputs' own are taken to be positive.
        open_axis = max(range(len(shape)), key=lambda axis: _obscurity(shape[axis]))
        sizes = [-1 if axis == open_axis else dim for axis, dim in enumerate(shape)]
        for dim in (dim for dim in sizes if isinstance(dim, Symbolic) and dim.anonymous):
            if dim not in self.run.dim_sources or self.producer(self.run.dim_sources[dim][0]):
                raise NeedsOpset("before opset 14, Reshape cannot take a computed size that may be 0")
        return self.op("Reshape", value, self.shape_operand(sizes))

    def _known_to_have(self, value: Value, shape: tuple[Dim, ...]) -> Value:
        if value.tensor is not None or value.known_shape == shape:
            return value
        typed = replace(value, type=TensorType(value.dtype, shape))
        op = self.ops.pop()
        self.include(op.rewired(op.inputs, [typed]))
        return typed

    def shape_operand(self, dims: Sequence[Dim]) -> Value:
        """An int64 vector of these dimensions, computed at run time where they are symbolic."""
        if is_static(dims):
            return self.constant(list(dims), INT64)
        parts = [self._size_of(d) if isinstance(d, Symbolic) else self.constant([d], INT64) for d in dims]
        return self.concat(parts, 0)

    def _size_of(self, dim: Symbolic) -> Value:
        sources = self.run.dim_sources
        parts: list[Value] = []
        left: Dim = dim
        unit = Symbolic(1, dim.symbols)
        for known in [dim] if dim in sources else sorted(sources, key=lambda d: (d != unit, d.coefficient)):
            while (
                isinstance(left, Symbolic)
                and (rest := quotient(left, Symbolic(1, known.symbols))) is not None
            ):
                value, axis = sources[known]
                size = self.op("Gather", self.op("Shape", value), self.constant([axis], INT64))
                exact = quotient(rest, known.coefficient)
                parts.append(size if exact is not None else self.div(size, known.coefficient))
                left = rest if exact is None else exact
        if isinstance(left, Symbolic):
            raise Declined(f"no tensor tells the size {dim}", "pin it with --shape or --dim")
        result = parts[0] if left == 1 else self.mul(parts[0], left)
        for part in parts[1:]:
            result = self.mul(result, part)
        return result

    def transpose(self, value: Value, perm: Sequence[int]) -> Value:
        moved = [axis for axis in perm if value.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(value, [value.shape[axis] for axis in perm])
        return self.op("Transpose", value, perm=perm)

    def expand(self, value: Value, shape: Sequence[Dim]) -> Value:
        shape = broadcast(value.shape, shape)
        if [d for d in shape if d != 1] == [d for d in value.shape if d != 1]:
            return self.reshape(value, shape)
        given = (1,) * (len(shape) - value.rank) + value.shape
        # A symbolic size that the operand has already need not be computed.
        needed = [1 if isinstance(d, Symbolic) and d == g else d for d, g in zip(shape, given, strict=True)]
        return self._known_to_have(self.op("Expand", value, self.shape_operand(needed)), shape)

    def slice(self, value: Value, axis: int, start: int, end: int, step: int = 1) -> Value:
        if (start, end, step) == (0, value.shape[axis], 1):
            return value
        steps = None if step == 1 else [step]
        return self.op("Slice", value, starts=[start], ends=[end], axes=[axis % value.rank], steps=steps)

    def split(self, value: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
        if len(sizes) == 1:
            return [value]
        return self.multi("Split", len(sizes), value, axis=axis % value.rank, split=sizes)

    def concat(self, values: Sequence[Value], axis: int) -> Value:
        return values[0] if len(values) == 1 else self.op("Concat", *values, axis=axis % values[0].rank)

    def reduce(self, code: str, value: Value, axes: Sequence[int], keep: bool = True) -> Value:
        """Reduce along `axes`. None at all leaves the value as it is."""
        axes = sorted(axis % value.rank for axis in axes)
        return self.op(code, value, axes=axes, keepdims=int(keep)) if axes else value


def real_dtype(handler: BackendHandler | None) -> DType:
    if handler is None:
        return FLOAT
    probes = (("Mul", "A"), ("Add", "A"), ("Conv", "X"), ("MatMul", "A"))
    single, half = (any(handler.is_dtype_supported(*p, dtype) for p in probes) for dtype in (FLOAT, FLOAT16))
    return FLOAT16 if half and not single else FLOAT


def reshape_entries(source: Value, shape: Sequence[Dim]) -> list[int] | None:
    """A constant shape operand that gives `shape`, using 0 to copy and -1 to infer."""
    if is_static(shape):
        return [dim for dim in shape if isinstance(dim, int)]
    if 0 in shape:
        return None
    given = source.known_shape or ()
    entries = [
        dim if isinstance(dim, int) else 0 if axis < len(given) and given[axis] == dim else -1
        for axis, dim in enumerate(shape)
    ]
    # Beside a computed size that turns out to be 0, nothing can be inferred.
    ambiguous = -1 in entries and any(
        e == 0 and isinstance(d, Symbolic) and d.anonymous for e, d in zip(entries, shape, strict=True)
    )
    return entries if entries.count(-1) <= 1 and not ambiguous else None


def _obscurity(dim: Dim) -> int:
    return 0 if isinstance(dim, int) else len(dim.symbols) + 8 * dim.anonymous
