"""The builder that rules get. Its Casts and Reshapes look through earlier ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from onnxlower.ir import (
    BOOL,
    INT64,
    NO_SIGNED_ZEROS,
    PLAIN,
    Declined,
    Dim,
    DType,
    NeedsOpset,
    Symbolic,
    TensorType,
    Value,
    broadcast,
    is_static,
    quotient,
)

from .scratch import Scratch


class Builder(Scratch):
    """Makes typed ops, for a rule or for a new model, and folds those that read only constants."""

    def carries(self, carrier: Value, original: Value) -> Value:
        """Cast `carrier`, which holds the numbers of `original`, back, such that readers see through it."""
        self.run.ranges.equate(carrier, original)
        return self.cast(carrier, original.dtype)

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
        return self.slices(value, {axis % value.rank: (start, end, step)})

    def slices(self, value: Value, bounds: Mapping[int, tuple[int, int, int]]) -> Value:
        """One Slice, with a start, end and step for each of some axes."""
        starts, ends, steps = zip(*bounds.values(), strict=True)
        strided = steps if set(steps) != {1} else None
        return self.op("Slice", value, starts=starts, ends=ends, axes=list(bounds), steps=strided)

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
