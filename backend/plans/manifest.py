"""The pieces of a partition as files, with a list of them in running order."""

from __future__ import annotations

import json
import os
import re
import secrets
from collections.abc import Iterable, Sequence, Set
from contextlib import suppress
from pathlib import Path

import onnx

from onnxlower.frontend import data_locations
from onnxlower.ir import InputError

from ..export.destinations import alone_in, atomic_file, require_ours, require_writable
from ..export.writer import save
from .partitions import Piece

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
# With the part's number, the mark of a new name, and the suffix of its weights.
_OWN_NAME = re.compile(r"part_(\d+)(\.[0-9a-f]{8})?\.onnx((?:\.[0-9a-f]{8})?\.data)?")


def is_part_of_a_split(path: Path, folder: Path) -> bool:
    return path.parent.resolve() == folder.resolve() and (
        path.name == MANIFEST or bool(_OWN_NAME.fullmatch(path.name))
    )


def save_pieces(pieces: Sequence[Piece], folder: Path, external_data: bool = False) -> None:
    """At every moment the manifest lists either the old parts or the new ones, and they are whole.

    So the parts first get new names, and the manifest is replaced to list those. Only then do the old parts go,
    and the new ones take their names in the same way.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write {folder}: {getattr(error, 'strerror', None) or error}") from None
    mark = secrets.token_hex(4)
    usual, fresh = (
        [folder / f"part_{number}{each}.onnx" for number in range(len(pieces))] for each in ("", f".{mark}")
    )
    with alone_in(folder):
        old = _own_files(folder)
        for path in usual:
            require_ours(path, path in old)
        for path in (folder / MANIFEST, *(each for each in old if each.suffix == ".onnx")):
            require_writable(path)
        try:
            for piece, path in zip(pieces, fresh, strict=True):
                save(piece.module, path, external_data=external_data)
            _put_manifest(folder, pieces, fresh, replaced={path.name for path in (*old, *usual)})
        except BaseException:
            if fresh[0].name not in _listed(folder / MANIFEST):
                _remove(folder.glob(f"part_*.{mark}.onnx*"))
            raise
        _remove(old)
        with suppress(OSError, InputError):  # as where there are no hard links; the split is whole as it is
            for source, path in zip(fresh, usual, strict=True):
                _link(source, path)
            _put_manifest(folder, pieces, usual)
            _remove(folder.glob(f"part_*.{mark}.onnx*"))


def _remove(paths: Iterable[Path]) -> None:
    for path in list(paths):
        path.unlink(missing_ok=True)


def _link(source: Path, path: Path) -> None:
    """The same part under a second name, with its weights."""
    if not data_locations(source):
        os.link(source, path)
        return
    data, model = path.with_name(f"{path.name}.data"), onnx.load(source, load_external_data=False)
    os.link(source.with_name(f"{source.name}.data"), data)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = data.name if entry.key == "location" else entry.value
    with atomic_file(path) as file:
        file.write(model.SerializeToString())


def _put_manifest(
    folder: Path, pieces: Sequence[Piece], paths: Sequence[Path], replaced: Set[str] = frozenset()
) -> None:
    """`replaced` names the files that are still ours if the command ends before it has put them in order."""
    parts = [
        {
            "file": path.name,
            "legal": piece.on_target,
            "inputs": [value.name for value in piece.module.graph.inputs],
            "outputs": [port.name for port in piece.module.graph.ports],
        }
        for piece, path in zip(pieces, paths, strict=True)
    ]
    document = {"format": FORMAT_VERSION, "parts": parts} | (
        {"replaced": sorted(replaced)} if replaced else {}
    )
    with atomic_file(folder / MANIFEST) as file:
        file.write(json.dumps(document, indent=1).encode())


def _listed(manifest: Path) -> set[str]:
    """The parts of an earlier split into this folder. Another program's manifest is not replaced."""
    try:
        document = json.loads(manifest.read_bytes())
        names = [*(each["file"] for each in document["parts"]), *document.get("replaced", ())]
        return set(filter(_OWN_NAME.fullmatch, names))
    except FileNotFoundError:
        return set()
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"cannot write {manifest}: it is not the manifest of an earlier split") from None


def _own_files(folder: Path) -> set[Path]:
    """The listed parts with their weights, and what a split that was killed has left under new names."""
    names = _listed(folder / MANIFEST)
    names |= {data for name in names for data in data_locations(folder / name) if data.startswith(name)}
    matches = filter(None, map(_OWN_NAME.fullmatch, os.listdir(folder)))
    return {folder / each[0] for each in matches if each[0] in names or each[2]}
