"""The inputs that a user gives."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnxlower.backend import Feed
from onnxlower.ir import STRING, InputError, Module, TensorType, note_read, unknown_name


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
        raise InputError(
            f"{path} holds one array without a name; give NAME={path}, or save the inputs with numpy.savez"
        )
    return arrays


def read_inputs(
    module: Module, *sources: str | os.PathLike[str], fixed: Collection[str] = ()
) -> list[dict[str, Any]]:
    """Feeds from FEED.npz, from folders of such or of ONNX test data, and from NAME=FILE.npy, of which different names make one.

    Inputs that are `fixed` are left out, so that one file serves before and after.
    """
    names = [value.name for value in module.graph.inputs]
    feeds: list[dict[str, Any]] = []
    loose: list[dict[str, Any]] = []
    for source in map(str, sources):
        splits = [(source[:at], source[at + 1 :]) for at, letter in enumerate(source) if letter == "="]
        if os.path.isdir(source):
            is_test_data = any(chain(Path(source).glob("input_*.pb"), Path(source).glob("test_data_set_*")))
            samples = [] if is_test_data else _samples(Path(source), module)
            feeds += samples or _test_data(Path(source), module, bool(fixed))
        elif splits and not os.path.exists(source):
            name, path = next((each for each in splits if each[0] in (*names, *fixed)), splits[0])
            if (feed := next((each for each in loose if name not in each), None)) is None:
                loose.append(feed := {})
            feed[name] = _one_array(Path(path).expanduser())[1]
        else:
            feeds.append(read_feed(source))
    return [
        conformed(module, {n: item for n, item in feed.items() if n not in fixed}) for feed in feeds + loose
    ]


def _one_array(path: Path) -> tuple[str, Any]:
    """With the name that a TensorProto gives it."""
    if path.suffix.lower() != ".pb":
        if isinstance(array := read_arrays(path), dict):
            raise InputError(f"{path} holds arrays by name, so give it without NAME=")
        return "", array
    note_read(path, "the inputs")
    try:
        tensor = onnx.load_tensor(path)
        return tensor.name, onnx.numpy_helper.to_array(tensor, str(path.parent))
    except Exception as error:  # protobuf's, onnx's and numpy's have no common base
        raise InputError(
            f"cannot read a tensor in {path}: {getattr(error, 'strerror', None) or error}"
        ) from None


def _samples(folder: Path, module: Module) -> list[dict[str, Any]]:
    """A feed for each .npz file, and for each .npy file if the model has one input."""
    needed = [value.name for value in module.graph.inputs if value not in module.graph.defaults]
    files = [
        each
        for each in folder.iterdir()
        if each.suffix.lower() in (".npz", ".npy") and not each.name.startswith(".")
    ]
    feeds = []
    for path in sorted(files, key=lambda each: (len(each.name), each.name)):
        if not isinstance(arrays := read_arrays(path), dict) and len(needed) != 1:
            raise InputError(
                f"{path} holds one array, but the model has {len(needed)} inputs; save them with numpy.savez"
            )
        feeds.append(arrays if isinstance(arrays, dict) else {needed[0]: arrays})
    return feeds


def _test_data(folder: Path, module: Module, some_are_fixed: bool) -> list[dict[str, Any]]:
    """The files input_N.pb go by name if each has an input's, and else by position."""
    numbered = {
        int(found[1]): path
        for path in folder.iterdir()
        if (found := re.fullmatch(r"input_(\d+)\.pb", path.name))
    }
    if not numbered:
        sets = sorted(folder.glob("test_data_set_*/"), key=lambda path: (len(path.name), path.name))
        if not sets:
            raise InputError(
                f"{folder} has no .npz or .npy file, no input_0.pb and no folder test_data_set_0"
            )
        return [feed for each in sets for feed in _test_data(each, module, some_are_fixed)]
    graph, arrays = module.graph, {slot: _one_array(path) for slot, path in numbered.items()}
    named = dict(arrays.values())
    needed = [value.name for value in graph.inputs if value not in graph.defaults]
    if "" not in named and named.keys() >= set(needed):
        return [named]
    names = needed if len(arrays) == len(needed) else [value.name for value in graph.inputs]
    if some_are_fixed and len(arrays) != len(names):
        raise InputError(
            f"the tensors in {folder} have no names, and with --fix their positions do not tell them"
        )
    if max(arrays) >= len(names):
        raise InputError(f"{folder} has input_{max(arrays)}.pb, but the model has {len(names)} inputs")
    return [{names[slot]: array for slot, (_, array) in arrays.items()}]


def conformed(module: Module, feed: Feed) -> dict[str, Any]:
    """A user's feed in the model's dtypes. Raises InputError if it does not fit the inputs."""
    inputs = {value.name: value for value in module.graph.inputs}
    if unknown := feed.keys() - inputs.keys():
        raise unknown_name("input", min(unknown), inputs)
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


def as_feeds(inputs: Feed | Sequence[Feed] | None) -> Sequence[Feed]:
    return () if inputs is None else inputs if isinstance(inputs, Sequence) else [inputs]
