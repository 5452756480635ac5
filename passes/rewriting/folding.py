"""Evaluates ops on constants with numpy, wherever the standard leaves no doubt of the result."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from onnxlower.ir import (
    BOOL,
    PLAIN,
    Array,
    Declined,
    Op,
    Sparse,
    Tensor,
    axis_of,
    families,
    normal_axis,
    padding,
    parameter,
    permutation,
    picked,
    reduced_axes,
    slices,
    softmax_axes,
    static,
)

MAX_FOLDED_ELEMENTS = 1 << 26
Kernel = Callable[..., Any]


def _on_values(function: Kernel) -> Kernel:
    return lambda op, *arrays: function(*arrays)


def _chained(function: Kernel) -> Kernel:
    return lambda op, *arrays: reduce(function, arrays)


def _reduction(function: Kernel) -> Kernel:
    return lambda op, x, *_: function(x, axis=reduced_axes(op), keepdims=bool(op.attr("keepdims")))


def _require(condition: Any) -> None:
    if not condition:
        raise Declined("the result is not defined")


def _divide(op: Op, a: Array, b: Array) -> Any:
    if op.input.dtype.is_float:
        return a / b
    _require(b.all())
    return (a - np.fmod(a, b)) // b


def _mod(op: Op, a: Array, b: Array) -> Any:
    _require(op.input.dtype.is_float or b.all())
    return np.fmod(a, b) if op.attr("fmod") else np.mod(a, b)


def _power(op: Op, a: Array, b: Array) -> Any:
    result = np.power(a.astype(np.float64), b.astype(np.float64))
    if not op.input.dtype.is_float:
        _require(
            (result == np.floor(result)).all() and (abs(result) <= min(op.input.dtype.bounds[1], 2**53)).all()
        )
    return result


def _clip(op: Op, x: Array, *_: Any) -> Any:
    low, high = parameter(op, "min"), parameter(op, "max")
    _require(not np.isinf(x).any() if op.input.dtype.is_float else True)
    x = x if low is None else np.where(x < low, low, x)
    return x if high is None else np.where(x > high, high, x)


def _slice(op: Op, x: Array, *_: Any) -> Any:
    index = [slice(None)] * x.ndim
    for axis, bounds in slices(op).items():
        taken = picked(x.shape[axis], *bounds)
        index[axis] = (
            slice(taken.start, taken.stop if taken.stop >= 0 else None, taken.step) if taken else slice(0)
        )
    return x[tuple(index)]


def _split(op: Op, x: Array, *_: Any) -> Any:
    axis = axis_of(op)
    sizes = [static(value.shape)[axis] for value in op.results]
    return np.split(x, np.cumsum(sizes)[:-1], axis)


def _pad(op: Op, x: Array, *_: Any) -> Any:
    pads, mode = padding(op), op.attr("mode")
    _require(
        all(
            0 <= each < (size if mode == "reflect" else math.inf)
            for pair, size in zip(pads, x.shape, strict=True)
            for each in pair
        )
    )
    fill = {"constant_values": parameter(op, "value", 0)} if mode == "constant" else {}
    return np.pad(x, pads, mode, **fill)


def _gather_elements(op: Op, x: Array, indices: Array) -> Any:
    index: list[Any] = list(np.indices(indices.shape, sparse=True))
    index[axis_of(op)] = indices
    return x[tuple(index)]


def _gather_nd(op: Op, x: Array, indices: Array) -> Any:
    _require(not op.attr("batch_dims"))
    return x[tuple(np.moveaxis(indices, -1, 0))]


def _scatter_nd(op: Op, x: Array, indices: Array, updates: Array) -> Any:
    _require(op.attr("reduction", "none") == "none")
    result = x.copy()
    result[tuple(np.moveaxis(indices, -1, 0))] = updates
    return result


def _range(op: Op, start: Array, limit: Array, step: Array) -> Any:
    _require(start == np.floor(start) and step == np.floor(step))  # else runtimes round differently
    return start.item() + np.arange(static(op.output.shape)[0]) * step.item()


def _cumulative(op: Op, x: Array, _: Array) -> Any:
    axis = axis_of(op)
    flipped = (axis,) if op.attr("reverse") else ()
    sums = np.cumsum(np.flip(x, flipped), axis, x.dtype)
    if op.attr("exclusive"):
        sums = np.delete(np.insert(sums, 0, 0, axis), -1, axis)
    return np.flip(sums, flipped)


def _softmax(op: Op, x: Array) -> Any:
    axes = tuple(softmax_axes(op))
    powers = np.exp(x.astype(np.float64) - x.max(axes, keepdims=True))
    return powers / powers.sum(axes, keepdims=True)


def _position(function: Kernel) -> Kernel:
    def find(op: Op, x: Array) -> Any:
        _require(not op.attr("select_last_index"))
        return function(x, axis_of(op), keepdims=bool(op.attr("keepdims")))

    return find


def _quantize(op: Op, x: Array, scale: Array, zero: Array | None = None) -> Any:
    _require(op.output.dtype.is_integer and x.dtype == scale.dtype == np.float32)
    _require(not op.attr("block_size") and not op.attr("precision"))
    shape = [
        -1 if scale.size > 1 and axis == normal_axis(op.attr("axis", 1), x.ndim) else 1
        for axis in range(x.ndim)
    ]
    steps = np.rint(x / scale.reshape(shape)) + (0 if zero is None else zero.reshape(shape))
    return np.clip(steps, *op.output.dtype.bounds)


def _mean(op: Op, x: Array, *_: Any) -> Any:
    _require(op.input.dtype.is_float)
    return _reduction(np.mean)(op, x.astype(np.float64))


def _fill(op: Op, _: Array) -> Any:
    element = op.attrs["value"].array().reshape(()) if "value" in op.attrs else 0
    return np.broadcast_to(element, static(op.output.shape))


def _plain(**functions: Kernel) -> dict[str, Kernel]:
    return {code: _on_values(function) for code, function in functions.items()}


# These only move elements, so they fold in any dtype.
_MOVES: dict[str, Kernel] = {
    **_plain(Tile=np.tile, Where=np.where),
    "Concat": lambda op, *arrays: np.concatenate(arrays, axis_of(op)),
    "ConstantOfShape": _fill,
    "Expand": lambda op, x, _: np.broadcast_to(x, static(op.output.shape)),
    "Gather": lambda op, x, indices: np.take(x, indices, axis_of(op)),
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "ScatterND": _scatter_nd,
    "Slice": _slice,
    "Split": _split,
}
_EXACT: dict[str, Kernel] = {
    **_plain(Add=np.add, Sub=np.subtract, Mul=np.multiply, Neg=np.negative, Abs=np.abs, Sign=np.sign),
    **_plain(Ceil=np.ceil, Floor=np.floor, Round=np.rint, Reciprocal=np.reciprocal, Sqrt=np.sqrt),
    **_plain(And=np.logical_and, Or=np.logical_or, Xor=np.logical_xor, Not=np.logical_not, IsNaN=np.isnan),
    **_plain(BitwiseAnd=np.bitwise_and, BitwiseOr=np.bitwise_or, BitwiseXor=np.bitwise_xor),
    **_plain(Equal=np.equal, Greater=np.greater, Less=np.less, BitwiseNot=np.invert),
    **_plain(GreaterOrEqual=np.greater_equal, LessOrEqual=np.less_equal),
    "ArgMax": _position(np.argmax),
    "ArgMin": _position(np.argmin),
    "Clip": _clip,
    "Div": _divide,
    "Max": _chained(np.maximum),
    "Min": _chained(np.minimum),
    "Mod": _mod,
    "Pad": _pad,
    "QuantizeLinear": _quantize,
    "Range": _range,
    "ReduceMax": _reduction(np.max),
    "ReduceMin": _reduction(np.min),
    "Relu": lambda op, x: np.where(x < 0, 0, x),
    "Trilu": lambda op, x, *_: (np.triu if op.attr("upper") else np.tril)(x, parameter(op, "k", 0)),
}
# In floats, these may round otherwise than a runtime does.
_ROUNDING: dict[str, Kernel] = {
    **_plain(Exp=np.exp, Log=np.log, Tanh=np.tanh, Erf=np.vectorize(math.erf, [float]), MatMul=np.matmul),
    **_plain(Sin=np.sin, Cos=np.cos, Tan=np.tan, Atan=np.arctan),
    "CumSum": _cumulative,
    "Pow": _power,
    "ReduceMean": _mean,
    "ReduceProd": _reduction(np.prod),
    "ReduceSum": _reduction(np.sum),
    "Sigmoid": lambda op, x: 1 / (1 + np.exp(-x.astype(np.float64))),
    "Softmax": _softmax,
    "Sum": _chained(np.add),
}
_VIEWS = families.RESHAPES | {"Identity", "Transpose", "Cast"}
FOLDABLE = frozenset({*_VIEWS, *_MOVES, *_EXACT, *_ROUNDING})


def may_round(op: Op) -> bool:
    return op.code in _ROUNDING and op.output.dtype.is_float


def evaluate(op: Op) -> Sequence[Tensor] | None:
    """The results of an op whose operands are all constants, or None if it has to be left."""
    tensors = [value.tensor if value else None for value in op.inputs]
    if None in op.outputs or any(t and isinstance(t.payload, Sparse) for t in tensors):
        return None
    try:
        shapes = [static(value.shape) for value in op.results]
        if op.code in _VIEWS:
            assert tensors[0] is not None
            return [_view(op, tensors[0], shapes[0])]
        if max(map(math.prod, shapes)) > MAX_FOLDED_ELEMENTS:
            return None
        arrays = _compute(op, tensors)
        if [np.shape(array) for array in arrays] != shapes:
            return None
        with np.errstate(all="ignore"):
            return [
                Tensor.of(np.asarray(a).astype(v.dtype.numpy, copy=False), v.dtype)
                for a, v in zip(arrays, op.results, strict=True)
            ]
    except (Declined, ValueError, IndexError, OverflowError):  # it would fail at run time too
        return None
    finally:
        for tensor in filter(None, tensors):
            tensor.payload.release()


def _compute(op: Op, tensors: Sequence[Tensor | None]) -> list[Any]:
    _require(op.code in _MOVES or all(value.dtype in PLAIN for value in (*op.operands, *op.results)))
    arrays = [tensor.array() if tensor else None for tensor in tensors]
    if op.code in families.OPEN_ON_NAN:
        _require(not any(np.isnan(array).any() for array in arrays if array is not None))
    with np.errstate(all="ignore"):
        result = (_MOVES.get(op.code) or _EXACT.get(op.code) or _ROUNDING[op.code])(op, *arrays)
    return list(result) if op.code == "Split" else [result]


def _view(op: Op, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Ops whose results are described now and made when they are written."""
    if op.code == "Transpose":
        return tensor.transposed(permutation(op))
    if op.code != "Cast" or op.output.dtype is tensor.dtype:
        _require(math.prod(shape) == tensor.size)
        return tensor.reshaped(shape)
    dtype = op.output.dtype
    _require(dtype in PLAIN and (tensor.dtype in PLAIN or tensor.dtype.is_integer))
    if tensor.dtype.is_float and not dtype.is_float and dtype is not BOOL:
        low, high = dtype.bounds
        _require(all(low - 1 < float(b.min()) and float(b.max()) < high + 1 for b in tensor.blocks()))
    return tensor.cast(dtype)
