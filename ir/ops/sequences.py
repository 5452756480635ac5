"""Sequences and optionals. onnx infers their types."""

from __future__ import annotations

import onnx

from ..definition import Param, Trait, define
from ..drawing import Draw, Instance, Made
from ..dtypes import FLOAT, INT64
from ..graph import Verbatim

_ELEMENTS = (FLOAT, INT64)


def drawn_sequence(d: Draw, shape: tuple[int, ...] | None = None) -> Made:
    """Two or three tensors of one shape."""
    shape = d.shape(1, 3, least=1) if shape is None else shape
    return Made("SequenceConstruct", tuple(d.values(shape, d.dtype()) for _ in range(d.between(2, 3))))


def _of_numbers(d: Draw) -> Draw:
    """The schemas of containers list no plain tensors to choose from."""
    d.dtypes.setdefault(d.kind.operand(0).variable, d.one_of(*_ELEMENTS))
    return d


def _position(d: Draw) -> int:
    return d.one_of(0, 1, -1)


def _joins(d: Draw) -> Instance:
    shape = d.shape(1, 3, least=1)
    return d.instance(drawn_sequence(_of_numbers(d), shape), axis=d.axis(len(shape)), new_axis=d.flag())


def _splits(d: Draw) -> Instance:
    shape = d.shape(1, 3, least=2)
    axis = d.axis(len(shape))
    given = d.one_of(None, d.sizes(d.between(1, 2)), d.sizes([1, shape[axis] - 1]))
    return d.instance(d.data(shape), given, axis=axis, keepdims=d.flag() if given is None else None)


def _insertions(d: Draw) -> Instance:
    held = drawn_sequence(_of_numbers(d))
    return d.instance(held, held.operands[0], d.maybe(d.sizes(_position(d))))


def _optionals(d: Draw) -> Instance:
    if d.chance():
        return d.instance(_of_numbers(d).data(d.shape()))
    type_ = onnx.helper.make_attribute("type", onnx.helper.make_tensor_type_proto(FLOAT, [2]))
    return d.instance(type=Verbatim(type_.SerializeToString()))


def _held(d: Draw) -> Instance:
    return d.instance(Made("Optional", (_of_numbers(d).data(d.shape()),)))


_COUPLES = (Trait.EXACT, Trait.COUPLES_TYPES)
define("SequenceConstruct", *_COUPLES, draw=lambda d: d.instance(*drawn_sequence(d).operands))
define("SequenceEmpty", Trait.EXACT, draw=lambda d: d.instance(dtype=d.option("dtype", *map(int, _ELEMENTS))))
define("SequenceInsert", *_COUPLES, draw=_insertions)
define(
    "SequenceAt",
    Trait.EXACT,
    draw=lambda d: d.instance(drawn_sequence(_of_numbers(d)), d.sizes(_position(d))),
)
define(
    "SequenceErase",
    Trait.EXACT,
    draw=lambda d: d.instance(drawn_sequence(_of_numbers(d)), d.maybe(d.sizes(_position(d)))),
)
define(
    "SequenceLength",
    Trait.EXACT,
    infer=lambda op: (),
    draw=lambda d: d.instance(drawn_sequence(_of_numbers(d))),
)
define("ConcatFromSequence", Trait.EXACT, draw=_joins)
define("SplitToSequence", *_COUPLES, parameters=[Param("split")], draw=_splits)
define("Optional", *_COUPLES, draw=_optionals)
define("OptionalGetElement", Trait.EXACT, draw=_held)
define("OptionalHasElement", Trait.EXACT, infer=lambda op: (), draw=_held)
