"""Opens model files, and finds the weights that they hold or point to."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.json_format import Error as JsonError
from google.protobuf.message import DecodeError
from google.protobuf.text_format import Error as TextError

from onnxlower.ir import (
    MODEL,
    InFile,
    InputError,
    LateFile,
    SourceFile,
    Tensor,
    file_digest,
    note_read,
    protos,
    require_text,
)

from . import wire

# Each file that is held takes two descriptors, or its whole size in memory.
_MAX_HELD_FILES = 64
_HEAD_BYTES = 4096
# The formats of other runtimes, which no library of signatures has.
_FLATBUFFERS = {b"ORTM": "onnxruntime's own ORT format", b"TFL3": "TensorFlow Lite", b"ET12": "ExecuTorch"}


def text_format(path: Path) -> str | None:
    """The format that onnx takes this suffix to mean, unless that is the binary one."""
    suffix = path.suffix.lower().replace(".onnxtext", ".onnxtxt")
    found: str | None = onnx.serialization.registry.get_format_from_file_extension(suffix)
    return None if found == "protobuf" else found


class Weights:
    """Reads tensors as views of the model's file or of its external data files."""

    def __init__(self, model_file: SourceFile | None, folder: Path | None, mapped: bool) -> None:
        self.model_file, self.folder, self.mapped = model_file, folder, mapped
        self._files: dict[str, SourceFile] = {}
        self._digests: dict[Path, str] = {}
        self.reads = [note_read(model_file.path, MODEL)] if model_file else []

    def __call__(self, proto: onnx.TensorProto) -> Tensor:
        if not proto.external_data and proto.data_location != onnx.TensorProto.EXTERNAL:
            return protos.read_tensor(proto)
        entries = {entry.key: entry.value for entry in proto.external_data}
        dtype, shape, count = protos.tensor_header(proto)
        if proto.data_location == onnx.TensorProto.EXTERNAL:
            file = self._data_file(entries.get("location", ""), proto.name)
            if "checksum" in entries:
                self._require_checksum(file, entries["checksum"])
            offset = _whole_number(entries, "offset", 0, proto.name)
            length = _whole_number(entries, "length", 0, proto.name) or (count * dtype.bits + 7) // 8
            if offset + length > file.size:
                raise InputError(
                    f"{file.path} has {file.size} bytes, but tensor {proto.name!r} "
                    f"ends at byte {offset + length}"
                )
        elif self.model_file is not None and wire.REGION_KEY in entries:
            file = self.model_file
            offset, length = map(int, entries[wire.REGION_KEY].split(":"))
            if not length:
                return protos.read_tensor(proto)
        else:
            return protos.read_tensor(proto)
        protos.check_length(proto, dtype, count, length)
        return Tensor(dtype, shape, InFile(dtype, count, file, offset, length))

    def embed(self, proto: onnx.TensorProto) -> None:
        """Bring external data into a message that the IR keeps serialised."""
        if proto.data_location == onnx.TensorProto.EXTERNAL:
            proto.raw_data = self(proto).to_bytes()
            proto.ClearField("external_data")
            proto.ClearField("data_location")

    def _require_checksum(self, file: SourceFile, declared: str) -> None:
        """The standard's is the SHA-1 of the whole file."""
        if file.path not in self._digests:
            self._digests[file.path] = file_digest(file.path, "sha1")
        if self._digests[file.path] != declared.strip().lower():
            raise InputError(f"{file.path} is not the data of this model: its checksum differs")

    def _data_file(self, location: str, tensor: str) -> SourceFile:
        if location not in self._files:
            require_text(location)
            about = f"the data of tensor {tensor!r} is in {location!r}"
            if self.folder is None:
                raise InputError(f"{about}; load the model by its path, so that it can be found")
            relative = Path(location.replace("\\", "/"))
            path = self.folder / relative
            try:
                if relative.is_absolute() or ".." in relative.parts or not self._is_near(path):
                    raise InputError(f"{about}, which is outside the model's folder")
                if not path.is_file():
                    raise InputError(f"{about}, but there is no such file in {self.folder}")
                held = len(self._files) < _MAX_HELD_FILES
                self._files[location] = SourceFile(path, self.mapped) if held else LateFile(path)
            except OSError as error:
                raise InputError(f"{about}, which cannot be read: {error.strerror}") from None
            self.reads.append(note_read(path, "the weights of a model that is being read"))
        return self._files[location]

    def _is_near(self, path: Path) -> bool:
        """Links may lead to the model's folder, or to that of the file which the model links to."""
        folders = [self.folder, self.model_file and self.model_file.path.resolve().parent]
        if "\0" in str(path):
            return False
        return any(each and Path(os.path.realpath(path)).is_relative_to(each.resolve()) for each in folders)


def _whole_number(entries: dict[str, str], key: str, default: int, tensor: str) -> int:
    text = entries.get(key, str(default))
    if not isinstance(text, str) or not text.isdecimal() or len(text) > 20:
        raise InputError(f"the external data of tensor {tensor!r} has {key} {text!r}")
    return int(text)


def open_model(path: Path, mapped: bool) -> tuple[onnx.ModelProto, Weights]:
    """The model without its large payloads, and the means to read those."""
    try:
        if path.is_char_device() or path.is_block_device():
            raise InputError(f"{path} is a device, not a model")
        file = SourceFile(path, mapped)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if not file.size:
        raise InputError(f"{path} is empty")
    if bytes(file.view(0, 23)) == b"version https://git-lfs":
        raise InputError(f"{path} is a Git LFS pointer, not the model; run `git lfs pull`")
    if spelling := text_format(path):
        proto = _parse_text(path, spelling)
    else:
        try:
            proto = onnx.ModelProto.FromString(wire.without_payloads(file))
        except (InputError, DecodeError) as error:
            raise not_a_model(file, str(error)) from None
        file.release(0, file.size)
    return proto, Weights(file, path.parent, mapped)


def not_a_model(file: SourceFile, cause: str) -> InputError:
    """Names what the file is instead, if that can be told from its first bytes."""
    import puremagic

    path, head = file.path, bytes(file.view(0, _HEAD_BYTES))
    kind = _FLATBUFFERS.get(head[4:8])
    with suppress(puremagic.PureError, ValueError):
        signed = [each for each in puremagic.magic_string(head.lstrip()) if len(each.byte_match) > 1]
        signed.sort(key=lambda each: each.extension != ".zip")  # many formats are one, and have its signature
        kind = kind or next((f"{each.name} ({each.mime_type or each.extension})" for each in signed), None)
    if kind:
        return InputError(f"{path} is not an ONNX model, but another kind of file: {kind}")
    return InputError(f"{path} is truncated or not an ONNX model: {cause}")


def _parse_text(path: Path, spelling: str) -> onnx.ModelProto:
    try:
        text = path.read_text(encoding="utf-8-sig")
        if spelling == "onnxtxt":
            return onnx.parser.parse_model(text)
        model: onnx.ModelProto = onnx.serialization.registry.get(spelling).deserialize_proto(
            text, onnx.ModelProto()
        )
        return model
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text") from None
    except (
        onnx.parser.ParseError,
        JsonError,
        TextError,
        DecodeError,
        ValueError,
        IndexError,
        RuntimeError,
    ) as error:
        cause = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error
        raise InputError(f"{path} is not valid ONNX text: {cause}") from None


def data_locations(path: Path) -> set[str]:
    """The data files that a model refers to. None, if the file is not a model."""
    try:
        message = onnx.ModelProto.FromString(wire.without_payloads(SourceFile(path)))
    except (OSError, InputError, DecodeError):
        return set()
    pending: list[Any] = [message]
    found: set[str] = set()
    while pending:
        if isinstance(message := pending.pop(), onnx.TensorProto):
            found.update(str(each.value) for each in message.external_data if each.key == "location")
            continue
        for field, item in message.ListFields():
            if field.message_type and field.message_type.name != "ValueInfoProto":
                pending += [item] if hasattr(item, "ListFields") else item
    return found
