"""One function for each op of target.toml. Each takes the op's attributes and its operands."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import mlx.core as mx

Attributes = dict[str, Any]
Kernel = Callable[..., mx.array]
DTYPES = {1: mx.float32, 6: mx.int32, 7: mx.int64}  # by ONNX's numbers


def plain(function: Kernel) -> Kernel:
    return lambda _, *operands: function(*operands)


def variadic(function: Kernel) -> Kernel:
    return lambda _, *operands: reduce(function, operands)


def reduction(function: Kernel) -> Kernel:
    def kernel(attributes: Attributes, x: mx.array, axes: mx.array | None = None) -> mx.array:
        chosen = [] if axes is None else axes.tolist()
        if not chosen and attributes["noop_with_empty_axes"]:
            return x
        return function(x, axis=chosen or None, keepdims=bool(attributes["keepdims"]))

    return kernel


def conv(attributes: Attributes, x: mx.array, weights: mx.array, bias: mx.array | None = None) -> mx.array:
    pads = attributes.get("pads", (0, 0, 0, 0))
    y = mx.conv_general(  # mlx keeps the channels last
        x.transpose(0, 2, 3, 1),
        weights.transpose(0, 2, 3, 1),
        stride=attributes.get("strides", (1, 1)),
        padding=(pads[:2], pads[2:]),
        kernel_dilation=attributes.get("dilations", (1, 1)),
        groups=attributes["group"],
    )
    return (y if bias is None else y + bias).transpose(0, 3, 1, 2)


def slice_(
    _: Attributes, x: mx.array, starts: mx.array, ends: mx.array, axes: Any = None, steps: Any = None
) -> mx.array:
    for i, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        axis = i if axes is None else axes[i].item()
        kept = range(x.shape[axis])[start : end : None if steps is None else steps[i].item()]
        x = mx.take(x, mx.array(list(kept), mx.int32), axis)
    return x


def reshape(attributes: Attributes, x: mx.array, shape: mx.array) -> mx.array:
    copies = not attributes["allowzero"]
    return x.reshape([x.shape[i] if size == 0 and copies else size for i, size in enumerate(shape.tolist())])


KERNELS: dict[str, Kernel] = {
    "Add": plain(mx.add),
    "Sub": plain(mx.subtract),
    "Mul": plain(mx.multiply),
    "Div": plain(mx.divide),
    "Max": variadic(mx.maximum),
    "Min": variadic(mx.minimum),
    "Exp": plain(mx.exp),
    "Sqrt": plain(mx.sqrt),
    "Erf": plain(mx.erf),
    "Tanh": plain(mx.tanh),
    "MatMul": plain(mx.matmul),
    "ReduceSum": reduction(mx.sum),
    "ReduceMax": reduction(mx.max),
    "Cast": lambda attributes, x: x.astype(DTYPES[attributes["to"]]),
    "Reshape": reshape,
    "Transpose": lambda attributes, x: mx.transpose(x, attributes.get("perm")),
    "Slice": slice_,
    "Concat": lambda attributes, *parts: mx.concatenate(list(parts), attributes["axis"]),
    "Expand": lambda _, x, shape: mx.broadcast_to(x, mx.broadcast_shapes(x.shape, tuple(shape.tolist()))),
    "Gather": lambda attributes, x, indices: mx.take(x, indices, attributes["axis"]),
    "Conv": conv,
}
