"""Values whose elements depend on how many samples there are. They may size a tensor, and nothing else."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxlower.ir import Dim, Op, Trait, Value, require

# The operands that say only how large the result is. Shape inference then shows where the batch went.
_SIZES = {
    "Reshape": 1,
    "Expand": 1,
    "Tile": 1,
    "ConstantOfShape": 0,
    "Resize": 3,
    "AffineGrid": 1,
    "MaxUnpool": 2,
}


class Tallies:
    def __init__(self, has_batch: Callable[[Dim | None], bool]) -> None:
        self._has_batch = has_batch
        self._sizes: set[Value] = set()
        self._positions: set[Value] = set()  # of a MaxPool, which counts through the whole batch

    def __contains__(self, value: Value) -> bool:
        return value in self._sizes or value in self._positions

    def follow(self, op: Op) -> None:
        """Takes in the next op, typed for a symbolic batch. Declines if a sample's result would see a tally."""
        batched = any(map(self._is_batched, op.results))
        if op.has(Trait.READS_ONLY_SHAPE):
            self._mark(op.results if self._is_batched(op.input) or op.input in self._sizes else ())
            return
        yielded = [value for graph in op.attrs.graphs for value in graph.outputs]
        if op.code == "MaxUnpool" and batched:
            require(op.operands[1] in self._positions, "its positions count through the whole batch")
        else:
            counted = not self._positions.isdisjoint([*op.operands, *yielded])
            require(not counted, "it reads the positions of a MaxPool, which count through the whole batch")
        if op.code == "MaxPool" and batched:
            self._positions.update(op.results[1:])
        data = [v for slot, v in enumerate(op.inputs) if v and not (batched and slot == _SIZES.get(op.code))]
        if not self._sizes.isdisjoint([*data, *yielded]):
            require(not batched, "it computes with the number of samples")
            self._mark(op.results)

    def _is_batched(self, value: Value) -> bool:
        return any(map(self._has_batch, value.known_shape or ()))

    def _mark(self, values: Sequence[Value]) -> None:
        self._sizes.update(
            value
            for value in values
            if value.content is None or any(dim is None or self._has_batch(dim) for dim in value.content)
        )
