"""How a caller feeds and reads a model of bounded shapes, as its metadata says."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from onnxlower.ir import EXCEEDED, PADDING_METADATA, Array, InputError

FORMAT_VERSION = 1


class BoundExceeded(ValueError):
    """A size is larger than its bound, so the model's results would mean nothing."""


@dataclass(frozen=True)
class Padding:
    """Pads a feed and crops the results, around whatever runs the static model."""

    bounds: Mapping[str, int]  # of the input dimensions
    inputs: Mapping[str, Sequence[str | int]]  # each shape, with the names of those dimensions
    outputs: Mapping[str, bool]  # whether each comes with a `.shape`
    grants: Mapping[str, int]
    sizes: Sequence[Mapping[str, Any]] = ()  # for the report

    @staticmethod
    def of(metadata: Mapping[str, str]) -> Padding | None:
        """From a module's metadata, or a session's. None if the model is not padded."""
        if PADDING_METADATA not in metadata:
            return None
        try:
            found = json.loads(metadata[PADDING_METADATA])
            if (version := found.pop("format")) == FORMAT_VERSION:
                return Padding(**found)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"the metadata entry {PADDING_METADATA!r} is damaged") from None
        raise InputError(f"the metadata entry {PADDING_METADATA!r} has format {version}; upgrade onnxlower")

    def as_metadata(self) -> dict[str, str]:
        return {PADDING_METADATA: json.dumps({"format": FORMAT_VERSION, **asdict(self)})}

    def pad(
        self, feed: Mapping[str, Any], fill: Callable[[tuple[int, ...], np.dtype[Any]], Array] = np.zeros
    ) -> dict[str, Any]:
        """Each input in the corner of `fill(shape, dtype)`, and the true sizes. Raises BoundExceeded."""
        padded, sizes = dict(feed), dict[str, int]()
        for name in (name for name in self.inputs if name in feed):
            array, dims = np.asarray(feed[name]), self.inputs[name]
            if array.ndim != len(dims) or any(
                d != n for d, n in zip(dims, array.shape, strict=True) if isinstance(d, int)
            ):
                raise InputError(f"the input {name!r} has shape {list(array.shape)}, not {list(dims)}")
            for dim, size in zip(dims, array.shape, strict=True):
                if isinstance(dim, str) and sizes.setdefault(dim, size) != size:
                    raise InputError(f"{dim} is {sizes[dim]} in one input, and {size} in {name!r}")
                if isinstance(dim, str) and size > self.bounds[dim]:
                    raise BoundExceeded(f"{dim} is {size}, and its bound is {self.bounds[dim]}")
            shape = tuple(self.bounds[dim] if isinstance(dim, str) else dim for dim in dims)
            if shape != array.shape:
                padded[name] = (
                    np.full(shape, "", object) if array.dtype.kind in "OUS" else fill(shape, array.dtype)
                )
                padded[name][corner(array.shape)] = array
        return padded | {f"{dim}.size": np.array([size], np.int64) for dim, size in sizes.items()}

    def crop(self, results: Mapping[str, Any]) -> dict[str, Any]:
        """The true corner of each of the original's outputs. Raises BoundExceeded."""
        if self.grants and np.any(results[EXCEEDED]):
            grants = ", ".join(f"{name}={bound}" for name, bound in self.grants.items())
            raise BoundExceeded(f"a size is larger than was granted: {grants}")
        return {
            name: results[name][corner(np.ravel(results[f"{name}.shape"]))] if varies else results[name]
            for name, varies in self.outputs.items()
        }


def corner(shape: Any) -> tuple[slice, ...]:
    return tuple(slice(int(size)) for size in shape)
