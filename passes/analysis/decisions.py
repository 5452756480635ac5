"""Values that every runtime computes alike, and on whose last bit a decision or an integer depends."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from onnxlower.ir import Op, Trait, Value, element_dtype, is_float

# The order of their steps is open, but they are exact on the whole numbers that are commonly put through them.
_EXACT_ON_WHOLE_NUMBERS = frozenset(
    "Pow Sum Mean CumSum ReduceSum ReduceMean ReduceProd ReduceL1 ReduceSumSquare AveragePool GlobalAveragePool".split()
)
_REQUANTIZING = ("DynamicQuantize", "QLinear", "QGemm")


def _decides(op: Op) -> bool:
    """A quantizer does not count: a neighbouring step is an error that its model is made for."""
    if op.has(Trait.CONVERTS):
        return not is_float(op.output)
    return op.has(Trait.DECIDES) and not (op.has(Trait.QUANTIZES) or op.kind.type.startswith(_REQUANTIZING))


def _passes_bits_on(op: Op) -> bool:
    if op.has(Trait.CONVERTS):
        source, made = element_dtype(op.input.type), element_dtype(op.output.type)
        return source is not None and made is not None and (made.holds(source) or not source.is_float)
    exact = op.has(Trait.EXACT) or op.has(Trait.CORRECTLY_ROUNDED) or op.code in _EXACT_ON_WHOLE_NUMBERS
    return (exact and not op.has(Trait.READS_ONLY_SHAPE)) or bool(op.attrs.graphs)


def leading_to(ops: Sequence[Op], ends: Iterable[Value], decisions: bool = True) -> set[Value]:
    """The floats whose every bit reaches one of `ends`, or a decision among the ops."""
    found = set(ends)
    for op in reversed(ops):
        if (decisions and _decides(op)) or (not found.isdisjoint(op.outputs) and _passes_bits_on(op)):
            found.update(filter(is_float, op.operands))
            found.update(value for graph in op.attrs.graphs for value in graph.outputs if is_float(value))
    return found


def decisive_values(ops: Sequence[Op], is_whole: Callable[[Value], bool]) -> set[Value]:
    """Of ops in order, each after those of its bodies."""
    if not (found := leading_to(ops, ())):
        return found
    rounded: set[Value] = set()
    for op in ops:
        if _decides(op) and not op.has(Trait.SELECTS):
            continue
        exact = rounded.isdisjoint(op.operands) and (
            _passes_bits_on(op)
            or op.has(Trait.CONVERTS)
            or (op.has(Trait.CONTRACTS) and op.results[0] in found and all(map(is_whole, op.operands)))
        )
        if not exact:
            rounded.update(filter(is_float, op.results))
    return found - rounded
