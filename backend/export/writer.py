"""Writes a module to disk, streaming its weights. A failure leaves the old files as they were."""

from __future__ import annotations

import os
import secrets
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import onnx

from onnxlower.frontend import wire
from onnxlower.ir import InFile, InputError, Module, Payload, Tensor, collector_paused

from .exporter import Exporter, Priority, to_proto

PROTOBUF_LIMIT = 2**31 - 1
_PAGE = 4096  # runtimes can map external tensors that start on a page


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """A file that appears at `path` only once it is complete."""
    if path.exists() and not path.is_file():
        raise InputError(f"cannot write {path}: it is not a regular file")
    final = path.resolve()  # write through a link, not over it
    partial = final.with_name(f".{secrets.token_hex(6)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
        if final.exists():
            partial.chmod(final.stat().st_mode)
        partial.replace(final)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        if partial.exists():
            partial.unlink()


def save(
    module: Module,
    path: str | os.PathLike[str],
    *,
    external_data: bool = False,
    priority: Priority | None = None,
) -> None:
    """Write `.onnx`, or ONNX text for `.onnxtxt`.

    Weights go to `PATH.data` if `external_data` is set or the model is over 2 GB.
    """
    path = Path(path)
    with collector_paused():
        if path.suffix.lower() == ".onnxtxt":
            with atomic_file(path) as file:
                file.write(onnx.printer.to_text(to_proto(module, priority=priority)).encode())
            return
        exporter = Exporter(module, priority, defer=True)
        model, weights = exporter.model(), exporter.deferred
        graph = model.graph.SerializeToString()
        model.ClearField("graph")
        rest = model.SerializeToString()
        total = len(graph) + len(rest) + sum(h.ByteSize() + t.nbytes + 32 for h, t in weights)
        with atomic_file(path) as file:
            if not weights or not (external_data or total > PROTOBUF_LIMIT):
                _write_model(file, rest, graph, weights)
                return
            with atomic_file(_data_path(module, path, weights)) as data:
                graph += _write_external(data, f"{path.name}.data", weights)
                _write_model(file, rest, graph, [])
                file.flush()  # a full disk must show before either file is replaced


def _write_model(
    file: BinaryIO, rest: bytes, graph: bytes, weights: list[tuple[onnx.TensorProto, Tensor]]
) -> None:
    heads = []
    for header, tensor in weights:
        head = header.SerializeToString() + wire.field_header(wire.RAW_DATA_FIELD, tensor.nbytes)
        heads.append(wire.field_header(wire.INITIALIZER_FIELD, len(head) + tensor.nbytes) + head)
    length = len(graph) + sum(map(len, heads)) + sum(tensor.nbytes for _, tensor in weights)
    file.writelines([rest, wire.field_header(wire.GRAPH_FIELD, length), graph])
    placed = []
    for head, (_, tensor) in zip(heads, weights, strict=True):
        file.write(head)
        placed.append((file.tell(), tensor))
        file.seek(tensor.nbytes, os.SEEK_CUR)
    _fill_in(file, placed)


def _fill_in(file: BinaryIO, placed: list[tuple[int, Tensor]]) -> None:
    """Write each tensor at its offset. With two threads, one transposes or converts while the other writes."""
    lock = threading.Lock()
    if placed and hasattr(os, "posix_fallocate"):  # a file that has its blocks already fills much faster
        with suppress(OSError):
            os.posix_fallocate(file.fileno(), 0, placed[-1][0] + placed[-1][1].nbytes)

    def write(job: tuple[int, Tensor]) -> None:
        offset, tensor = job
        for piece in tensor.pieces():
            with lock:
                file.seek(offset)
                offset += file.write(piece)

    pool = ThreadPoolExecutor(2)
    try:
        list(pool.map(write, placed))
    finally:
        pool.shutdown(cancel_futures=True)


def _write_external(file: BinaryIO, location: str, weights: list[tuple[onnx.TensorProto, Tensor]]) -> bytes:
    """Write the payloads, and return the part of the graph message that points to them."""
    placed, end = [], 0
    for header, tensor in weights:
        offset = end + -end % (_PAGE if tensor.nbytes >= 16 * _PAGE else 64)
        placed.append((offset, tensor))
        end = offset + tensor.nbytes
        header.data_location = onnx.TensorProto.EXTERNAL
        entries = {"location": location, "offset": offset, "length": tensor.nbytes}
        for key, item in entries.items():
            header.external_data.add(key=key, value=str(item))
    _fill_in(file, placed)
    return onnx.GraphProto(initializer=[header for header, _ in weights]).SerializeToString()


def _data_path(module: Module, path: Path, weights: list[tuple[onnx.TensorProto, Tensor]]) -> Path:
    data = path.with_name(f"{path.name}.data")
    if data.exists() and path.resolve() != module.source:
        for _, tensor in weights:
            payload: Payload = tensor.payload
            while hasattr(payload, "source"):
                payload = payload.source
            if isinstance(payload, InFile) and payload.file.path.resolve() == data.resolve():
                raise InputError(f"cannot write {data}: it holds the weights of {module.source}")
    return data
