"""Writes a module to disk, streaming its weights. A failure leaves the old files as they were."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.message import EncodeError

from onnxlower.frontend import text_format, wire
from onnxlower.ir import HasModule, InputError, Module, Tensor, collector_paused, module_of

from .destinations import PendingFile, atomic_file, draft_of, write_with_data
from .exporter import Exporter, Priority, to_proto
from .sharing import shared_weights

PROTOBUF_LIMIT = 2**31 - 1
_PAGE = 4096  # runtimes can map external tensors that start on a page


def save(
    module: Module | HasModule,
    path: str | os.PathLike[str],
    *,
    external_data: bool = False,
    priority: Priority | None = None,
    share_weights: str | os.PathLike[str] | None = None,
) -> None:
    """Write a binary model, or text if the suffix says so, as `.onnxtxt` does.

    Weights go to `PATH.data` if `external_data` is set or the model is over 2 GB. If another model may still read
    that file, they get a name of their own. Those that the model `share_weights` has too are read from its data file.
    """
    with drafted(module_of(module), Path(path), external_data, priority, share_weights) as draft:
        draft.put()


@contextmanager
def drafted(
    module: Module,
    path: Path,
    external_data: bool,
    priority: Priority | None = None,
    shared: str | os.PathLike[str] | None = None,
) -> Iterator[PendingFile]:
    """Like `save`, but `path` stays as it is until `put` is called. So what is validated need not be written twice."""
    _require_binaries(module, path)
    if spelling := text_format(path):
        if shared is not None:
            raise InputError("a model that is written as text cannot share its weights")
        yield PendingFile(None, lambda: _write_text(to_proto(module, priority=priority), path, spelling))
        return
    with collector_paused():
        exporter = Exporter(module, priority, defer=True)
        model, weights = exporter.model(), exporter.deferred
    if shared is not None:
        pointers, weights = shared_weights(weights, path, Path(shared))
        model.graph.initializer.extend(pointers)
    graph = model.graph.SerializeToString()
    model.ClearField("graph")
    rest = model.SerializeToString()
    total = len(graph) + len(rest) + sum(h.ByteSize() + t.nbytes + 32 for h, t in weights)
    if weights and (external_data or total > PROTOBUF_LIMIT):
        yield PendingFile(None, lambda: _write_apart(path, rest, graph, weights))
        return
    with draft_of(path, lambda file: _write_model(file, rest, graph, weights)) as draft:
        yield draft


def _require_binaries(module: Module, path: Path) -> None:
    """An EPContext node may name a provider's binary, which lies beside its model."""
    folders = {each.path.parent for each in module.files}
    for op in (
        op for op in module.graph.ops if op.kind.type == "EPContext" and op.attrs.get("embed_mode") == 0
    ):
        name = str(op.attrs.get("ep_cache_context"))
        if any(os.path.isfile(each / name) for each in folders) and not os.path.isfile(path.parent / name):
            raise InputError(
                f"{op.label!r} needs {name} beside its model: copy that to the folder of {path} first"
            )


def _write_text(model: onnx.ModelProto, path: Path, spelling: str) -> None:
    with atomic_file(path, is_model=True) as file:
        file.write(_as_text(model, spelling))


def _write_apart(
    path: Path, rest: bytes, graph: bytes, weights: list[tuple[onnx.TensorProto, Tensor]]
) -> None:
    placed = _placed([tensor for _, tensor in weights])

    def model_for(location: str) -> bytes:
        whole = graph + _pointers([header for header, _ in weights], placed, location)
        return rest + wire.field_header(wire.GRAPH_FIELD, len(whole)) + whole

    write_with_data(path, lambda file: _fill_in(file, placed), model_for)


def _as_text(model: onnx.ModelProto, spelling: str) -> bytes:
    try:
        if spelling == "onnxtxt":
            return onnx.printer.to_text(model).encode()
        return bytes(onnx.serialization.registry.get(spelling).serialize_proto(model))
    except (ValueError, RuntimeError, TypeError, EncodeError) as error:
        raise InputError(f"the model cannot be written as text: {error}") from None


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


def _placed(tensors: list[Tensor]) -> list[tuple[int, Tensor]]:
    placed, end = [], 0
    for tensor in tensors:
        offset = end + -end % (_PAGE if tensor.nbytes >= 16 * _PAGE else 64)
        placed.append((offset, tensor))
        end = offset + tensor.nbytes
    return placed


def _pointers(headers: list[onnx.TensorProto], placed: list[tuple[int, Tensor]], location: str) -> bytes:
    """The part of the graph message that points to the data."""
    part = onnx.GraphProto(initializer=headers)
    for header, (offset, tensor) in zip(part.initializer, placed, strict=True):
        header.data_location = onnx.TensorProto.EXTERNAL
        for key, item in {"location": location, "offset": offset, "length": tensor.nbytes}.items():
            header.external_data.add(key=key, value=str(item))
    return part.SerializeToString()
