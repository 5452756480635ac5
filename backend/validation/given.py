"""The inputs that a user gives."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np

from onnxlower.ir import STRING, InputError, Module, TensorType, note_read, unknown_name

from ..runtime.interface import Feed


def read_arrays(path: str | os.PathLike[str]) -> Any:
    """The array of a .npy file, or those of a .npz file by name."""
    note_read(Path(path), "the inputs")
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            return dict(loaded)
    except Exception as error:  # numpy passes on whatever zipfile, zlib and its header's parser raise
        raise InputError(
            f"cannot read the inputs in {path}: {getattr(error, 'strerror', None) or error}"
        ) from None


def read_feed(path: str | os.PathLike[str]) -> dict[str, Any]:
    if not isinstance(arrays := read_arrays(path), dict):
        raise InputError(f"{path} holds one array without a name; save the inputs with numpy.savez")
    return arrays


def conformed(module: Module, feed: Feed) -> dict[str, Any]:
    """A user's feed in the model's dtypes. Raises InputError if it does not fit the inputs."""
    inputs = {value.name: value for value in module.graph.inputs}
    for name in feed.keys() - inputs.keys():
        raise unknown_name("input", name, inputs)
    result = dict(feed)
    for name, value in inputs.items():
        if name not in feed and value not in module.graph.defaults:
            raise InputError(f"the given inputs lack {name!r}")
        if name in feed and isinstance(value.type, TensorType):
            array, shape = np.asarray(feed[name]), value.known_shape
            if array.dtype.kind == "V" and array.itemsize == value.dtype.numpy.itemsize:
                array = array.view(value.dtype.numpy)  # how .npz keeps the types that numpy lacks
            fits = shape is None or (
                len(shape) == array.ndim
                and all(not isinstance(d, int) or d == n for d, n in zip(shape, array.shape, strict=True))
            )
            text = array.dtype.kind in "OSU"
            if fits and text == (value.dtype is STRING):
                result[name] = array.astype(value.dtype.numpy)
                fits = value.dtype.is_float or text or np.array_equal(result[name], array)
            if not fits or text != (value.dtype is STRING):
                raise InputError(
                    f"input {name!r} is {value.type}, but was given {array.dtype}{list(array.shape)}"
                )
    return result
