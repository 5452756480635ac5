"""The builder that rules get. Its Casts and Reshapes look through earlier ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from onnxlower.ir import (
    BOOL,
    INT64,
    NO_ATTRIBUTES,
    NO_SIGNED_ZEROS,
    NONEMPTY,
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
    static,
    type_string,
)

from .rewriter import Rewriter


class Builder(Rewriter):
    """Makes typed ops, for a rule or for a new model, and folds those that read only constants."""

    def carries(self, carrier: Value, original: Value) -> Value:
        """Cast `carrier`, which holds the numbers of `original`, back, such that readers see through it."""
        if carrier in self.transaction.made:
            self.transaction.facts_asked += 1
            self.transaction.ranges.narrow(carrier, self.transaction.ranges[original])
        if carrier.dtype in self.run.precision.halved and not original.dtype.is_float:
            self.require_fit(carrier.dtype, original)
        return self.cast(carrier, original.dtype)

    def fork(self) -> Builder:
        """Another builder for the same target, to ask it about ops that are not to be kept."""
        return Builder(self.dialect, self.run)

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
        if not (self._holds(middle, source) and (alike or self._holds(dtype, source))):
            return None
        if source.dtype.is_float and dtype.is_float and not middle.is_float:
            source = self.without_negative_zero(source)
        return self.cast(source, dtype)

    def without_negative_zero(self, value: Value) -> Value:
        if not self.transaction.range(value).may_be_negative_zero or self.assumes(NO_SIGNED_ZEROS):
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
        if is_static(shape) and 0 not in shape:
            # the commonest op of all, so it skips the parsing of parameters
            operands = (source, self.transaction.constants.vector(static(shape)))
            return self._known_to_have(self.emit(self._kind("Reshape"), operands, NO_ATTRIBUTES)[0], shape)
        for each in (source, value):
            if (entries := self.reshape_entries(each, shape)) is not None:
                result = self.op("Reshape", each, shape=entries, allowzero=1 if 0 in shape else None)
                break
        else:
            result = self._reshape_at_run_time(source, shape)
        return self._known_to_have(result, shape)

    def reshape_entries(self, source: Value, shape: Sequence[Dim]) -> list[int] | None:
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
        if entries.count(-1) > 1:
            return None
        # Beside a size that turns out to be 0, nothing can be inferred.
        copied = [dim for entry, dim in zip(entries, shape, strict=True) if entry == 0]
        return entries if -1 not in entries or all(map(self._is_positive, copied)) else None

    def _is_positive(self, dim: Dim) -> bool:
        """Even a named size may be 0, as that of an empty cache is, unless the user grants otherwise."""
        if isinstance(dim, int):
            return dim > 0
        sources = [self.transaction.size_source(Symbolic(1, (symbol,))) for symbol in dim.symbols]
        inputs = self.run.editor.inputs
        return all(each is not None and each[0] in inputs for each in sources) and self.assumes(NONEMPTY)

    def _reshape_at_run_time(self, value: Value, shape: tuple[Dim, ...]) -> Value:
        if self.opset >= 14 or 0 in shape:
            return self.op("Reshape", value, self.shape_operand(shape), allowzero=1)
        # Here a size that turns out to be 0 means "copy", which is right only if the copy is 0 too.
        given = value.known_shape or ()
        for axis, dim in enumerate(shape):
            if isinstance(dim, Symbolic):
                copy_agrees = (
                    axis < len(given) and quotient(given[axis], Symbolic(1, dim.symbols)) is not None
                )
                if not copy_agrees and not self._is_positive(dim):
                    raise NeedsOpset(
                        "before opset 14, Reshape cannot take a size that may be 0",
                        f"try --assume {NONEMPTY}",
                    )
        return self.op("Reshape", value, self.shape_operand(shape))

    def _known_to_have(self, value: Value, shape: tuple[Dim, ...]) -> Value:
        if value.tensor is not None or value.known_shape == shape:
            return value
        typed = replace(value, type=TensorType(value.dtype, shape))
        op = self.ops.pop()
        self.include(op.rewired(op.inputs, [typed]))
        return typed

    def can_rename(self, value: Value) -> bool:
        """Whether the opset can give the value a second name. Older ones cannot for a sequence."""
        if value.type is None or isinstance(value.type, TensorType):
            return True
        return type_string(value.type) in self.dialect.kind("Identity").operand(0).allowed

    def shape_operand(self, dims: Sequence[Dim]) -> Value:
        """An int64 vector of these dimensions, computed at run time where they are symbolic."""
        if is_static(dims):
            return self.constant(list(dims), INT64)
        parts = [self._size_of(d) if isinstance(d, Symbolic) else self.constant([d], INT64) for d in dims]
        return self.concat(parts, 0)

    def _size_of(self, dim: Symbolic) -> Value:
        """The product of sizes that tensors have, as a vector of one element."""
        editor, unit = self.run.editor, Symbolic(1, dim.symbols)
        related = dict.fromkeys(each for symbol in dim.symbols for each in editor.sizes_with(symbol))
        related |= dict.fromkeys(Symbolic(1, (symbol,)) for symbol in dim.symbols)  # of a value made just now
        parts: list[Value] = []
        left: Dim = dim
        for known in sorted(related, key=lambda each: (each != dim, each != unit, each.coefficient)):
            while (
                isinstance(left, Symbolic)
                and (rest := quotient(left, Symbolic(1, known.symbols))) is not None
            ):
                if (source := self.transaction.size_source(known) or self._made_with(known)) is None:
                    break
                size = self.op("Gather", self.op("Shape", source[0]), self.constant([source[1]], INT64))
                exact = quotient(rest, known.coefficient)
                parts.append(size if exact is not None else self.div(size, known.coefficient))
                left = rest if exact is None else exact
        if isinstance(left, Symbolic):
            raise Declined(f"no tensor tells the size {dim}", "pin it with --shape or --dim")
        result = parts[0] if left == 1 else self.mul(parts[0], left)
        for part in parts[1:]:
            result = self.mul(result, part)
        return result

    def _made_with(self, dim: Symbolic) -> tuple[Value, int] | None:
        made = (value for op in self.ops for value in op.results if dim in (value.known_shape or ()))
        return next(((value, value.shape.index(dim)) for value in made), None)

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
