"""What an op costs on a backend. It decides between lowerings that are all legal."""

from __future__ import annotations

import math
from functools import lru_cache

from onnxlower.ir import Dim, Op, TensorType, Trait, Value, term_count

# Starting a kernel costs about as much as moving this many bytes.
_LAUNCH = 64.0
# A matrix unit does about this many multiplications in the time that moving their result takes.
_PRODUCTS_PER_MOVE = 16
# What a size that is known only at run time is taken to be.
_USUAL_SIZE = 16
# Two ops move twice the bytes of one, so an op that costs less than twice its estimate has no cheaper form.
_DEAR = 2.0


class Costs:
    def cost(self, op: Op) -> float:
        """An estimate of run time, to choose between legal lowerings. The unit is a byte moved."""
        if op.has(Trait.RESHAPES):
            return 1.0
        work = sum(map(_bytes, op.results))
        if op.has(Trait.CONTRACTS):
            work *= 1 + _estimate(term_count(op) or 1) / _PRODUCTS_PER_MOVE
        return _LAUNCH + work + sum(map(_bytes, op.operands))

    def is_dear(self, op: Op) -> bool:
        """Whether the backend is so slow at it that other ops could be faster."""
        return self.cost(op) >= _DEAR * Costs.cost(self, op)


def _estimate(dim: Dim) -> int:
    return dim if isinstance(dim, int) else _USUAL_SIZE * dim.coefficient


def _bytes(value: Value) -> float:
    return _bytes_of(value.type) if type(value.type) is TensorType else 0.0


@lru_cache(maxsize=1024)
def _bytes_of(type_: TensorType) -> float:
    return 0.0 if type_.shape is None else math.prod(map(_estimate, type_.shape)) * type_.dtype.bits / 8
