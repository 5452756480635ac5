"""Changes of the element type."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..definition import Trait, define
from ..drawing import Draw, Instance
from ..dtypes import BFLOAT16, BOOL, PLAIN, DType
from ..errors import require
from ..graph import Op
from ..intervals import ANYTHING, Lookup, Range, whole
from ..payloads import Array
from ..protos import read_dtype
from ..shapes.contents import Entry
from ..tensor import Tensor
from .elementwise import no_axes, same_shape, unary


def named_dtype(op: Op, name: str) -> DType | None:
    """The element type that an attribute names, if it is given."""
    return read_dtype(number) if (number := op.attr(name)) else None


def _truncates(op: Op) -> bool:
    return op.input.dtype.is_float and op.output.dtype.is_integer


def _out_of_range(op: Op, x: Array, *_: Any) -> Any:
    if not _truncates(op):
        return False
    low, high = op.output.dtype.bounds
    wide = x.astype(np.float64)
    return ~((wide > low - 1) & (wide < high + 1))


def _require_plain(op: Op) -> None:
    source = op.input.dtype
    require(
        op.output.dtype in PLAIN and (source in PLAIN or source.is_integer), "it saturates, packs or spells"
    )


def _converted(op: Op, x: Array, *_: Any) -> Array:
    _require_plain(op)
    return x


def _converted_lazily(op: Op, tensor: Tensor) -> Tensor:
    if op.output.dtype is tensor.dtype:
        return tensor
    _require_plain(op)
    if _truncates(op):
        require(
            not any(_out_of_range(op, block).any() for block in tensor.blocks()), "a value is out of range"
        )
    return tensor.cast(op.output.dtype)


def _converted_entries(op: Op, _: tuple[int, ...]) -> list[Entry] | None:
    entries = op.input.content
    if entries is None or op.attr("to") != BOOL:
        return entries and list(entries)  # type: ignore[return-value]
    return [int(each != 0) if isinstance(each, int) else None for each in entries]


def _converted_range(op: Op, of: Lookup) -> Range:
    a, source, dtype = of(op.input), op.input.dtype, op.output.dtype
    if dtype is BOOL:
        return whole(int(not a.has_zero), int(a.may_be_nan or a.magnitude > 0))
    if source not in PLAIN and not source.is_integer:
        return ANYTHING
    if dtype.is_float:
        underflows = a.low < 0 and not a.integral and not dtype.holds(source)
        return a._replace(may_be_negative_zero=a.may_be_negative_zero or underflows)
    return whole(math.trunc(a.low), math.trunc(a.high)) if a.finite else ANYTHING


def _source(d: Draw, dtype: DType) -> Any:
    shape = d.shape()
    in_range = d.dtype().is_float and dtype.is_integer
    return d.within(shape, max(dtype.bounds[0], -9), 9) if in_range else d.data(shape)


def _for_float8(d: Draw) -> dict[str, Any]:
    return {"saturate": d.option("saturate", 0), "round_mode": d.option("round_mode", "down")}


def _casts(d: Draw) -> Instance:
    return d.instance(_source(d, d.result_dtype()), to=int(d.result_dtype()), **_for_float8(d))


def _bit_casts(d: Draw) -> Instance:
    source = d.dtype()
    alike = [each for each in sorted(PLAIN - {BFLOAT16, BOOL}) if each.bits == source.bits]
    return d.instance(d.data(d.shape()), to=int(d.one_of(*alike)))


# `saturate` and `round_mode` apply only to the 8-bit floats, which no rule converts.
unary(
    "Cast",
    None,
    Trait.CONVERTS,
    Trait.CORRECTLY_ROUNDED,
    dtype=lambda op: read_dtype(op.attr("to")),
    contents=_converted_entries,
    fold=_converted,
    view=_converted_lazily,
    undefined=_out_of_range,
    ranges=_converted_range,
    draw=_casts,
    told_by_types=("to", "saturate", "round_mode"),
)
define(
    "CastLike",
    Trait.COUPLES_TYPES,
    Trait.CORRECTLY_ROUNDED,
    infer=same_shape,
    fold=_converted,
    undefined=_out_of_range,
    coupled_axes=no_axes,
    draw=lambda d: d.instance(_source(d, d.dtype(1)), d.data(d.shape(), 1), **_for_float8(d)),
)
define(
    "BitCast",
    Trait.COUPLES_TYPES,
    Trait.EXACT,
    dtype=lambda op: read_dtype(op.attr("to")),
    infer=same_shape,
    fold=lambda op, x: np.array(x).view(op.output.dtype.numpy),
    coupled_axes=no_axes,
    draw=_bit_casts,
    told_by_types=("to",),
)
