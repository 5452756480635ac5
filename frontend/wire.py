"""The only code that knows protobuf's wire format. It keeps weights out of protobuf's hands."""

from __future__ import annotations

import secrets
from collections.abc import Iterable, Iterator
from functools import lru_cache

import onnx

from onnxlower.ir import InputError, SourceFile

# The key of the `external_data` entry that stands in for a payload. No file can guess it.
REGION_KEY = secrets.token_hex(8)
LARGE_BYTES = 1024

GRAPH_FIELD, INITIALIZER_FIELD, RAW_DATA_FIELD = 7, 5, 9
_NODE_FIELD, _VALUE_INFO_FIELD = 1, 13
# For each message on the way to a tensor: the fields to enter, and the messages that they hold.
_PATHS = {
    "model": {GRAPH_FIELD: "graph"},
    "graph": {_NODE_FIELD: "node", INITIALIZER_FIELD: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
    "tensor": {RAW_DATA_FIELD: "payload"},
}
_FIXED_WIDTHS = {1: 8, 5: 4}
_MAX_DEPTH = 100  # protobuf's own limit


@lru_cache(maxsize=1024)
def _encoded(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _encoded(number >> 7)


@lru_cache(maxsize=1024)
def field_header(number: int, length: int) -> bytes:
    """What precedes `length` bytes of a message or bytes field."""
    return _encoded(number << 3 | 2) + _encoded(length)


def delimited(text: str) -> bytes:
    """A string as it follows its tag."""
    data = text.encode()
    return _encoded(len(data)) + data


def nodes(parts: Iterable[tuple[Iterable[bytes], Iterable[bytes], bytes, bytes]]) -> bytes:
    """A graph's nodes, from the `delimited` inputs, outputs and name, and the rest of each. Protobuf takes twice as long."""
    bodies = [
        b"\x0a".join([b"", *inputs]) + b"\x12".join([b"", *outputs]) + (name and b"\x1a" + name) + rest
        for inputs, outputs, name, rest in parts
    ]
    return b"".join([field_header(_NODE_FIELD, len(body)) + body for body in bodies])


def value_infos(parts: Iterable[tuple[bytes, bytes]]) -> bytes:
    """A graph's value infos, from the `delimited` name and the rest of each."""
    return b"".join(
        [
            field_header(_VALUE_INFO_FIELD, 1 + len(name) + len(rest)) + b"\x0a" + name + rest
            for name, rest in parts
        ]
    )


def without_payloads(file: SourceFile) -> bytes:
    """The serialised model, with each large `raw_data` replaced by its place in the file."""
    try:
        return _strip(file, file.view(0, file.size), 0, file.size, "model", 0)
    except IndexError:
        raise InputError("a field runs past its end") from None


def _strip(file: SourceFile, data: memoryview, start: int, end: int, kind: str, depth: int) -> bytes:
    if depth > _MAX_DEPTH:
        raise InputError("its messages are nested too deeply")
    parts: list[bytes | memoryview] = []
    copied = start
    # Every `raw_data` is taken from a large tensor, because the last one written counts.
    least = 0 if kind == "tensor" else LARGE_BYTES
    for number, head, body, stop in _long_fields(data, start, end, least):
        inner = _PATHS[kind].get(number)
        if inner is None:
            continue
        parts.append(bytes(data[copied:head]))
        if inner == "payload":
            entry = onnx.StringStringEntryProto(key=REGION_KEY, value=f"{body}:{stop - body}")
            parts.append(onnx.TensorProto(external_data=[entry]).SerializeToString())
            file.release(head, 0)
        else:
            stripped = _strip(file, data, body, stop, inner, depth + 1)
            parts += (field_header(number, len(stripped)), stripped)
        copied = stop
    return b"".join([*parts, data[copied:end]])


def _long_fields(
    data: memoryview, position: int, end: int, least: int
) -> Iterator[tuple[int, int, int, int]]:
    """Number, start, start of body and end of each delimited field of `least` bytes or more."""
    while position < end:
        head, tag = position, data[position]
        position += 1
        if tag > 0x7F:
            tag, position = _varint(data, head)
        form = tag & 7
        if form == 2:
            length = data[position]
            length, body = (length, position + 1) if length < 0x80 else _varint(data, position)
            position = body + length
            if length >= least and position <= end:
                yield tag >> 3, head, body, position
        elif form == 0:
            _, position = _varint(data, position)
        elif form in _FIXED_WIDTHS:
            position += _FIXED_WIDTHS[form]
        else:
            raise InputError("it has a field of a kind that ONNX does not use")
    if position > end:
        raise IndexError


def _varint(data: memoryview, position: int) -> tuple[int, int]:
    number = 0
    for index in range(10):
        byte = data[position + index]
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, position + index + 1
    raise InputError("it has a number that is too long")
