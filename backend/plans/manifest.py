"""The pieces of a partition as files, with a list of them in running order."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path

from onnxlower.ir import InputError

from ..export.destinations import atomic_file, require_writable
from ..export.writer import save
from .partitions import Piece

FORMAT_VERSION = 1


def save_pieces(pieces: Sequence[Piece], folder: Path, external_data: bool = False) -> None:
    """The old manifest goes first and the new one comes last, so one that is there lists parts that fit each other."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write {folder}: {getattr(error, 'strerror', None) or error}") from None
    manifest, paths = (
        folder / "manifest.json",
        [folder / f"part_{number}.onnx" for number in range(len(pieces))],
    )
    stale = [folder / name for name in _listed(manifest)]
    for path in (manifest, *paths, *stale):
        require_writable(path)
    manifest.unlink(missing_ok=True)
    for piece, path in zip(pieces, paths, strict=True):
        save(piece.module, path, external_data=external_data)
    for path in set(stale) - set(paths):
        path.unlink(missing_ok=True)
    parts = [
        {
            "file": path.name,
            "legal": piece.on_target,
            "inputs": [value.name for value in piece.module.graph.inputs],
            "outputs": [port.name for port in piece.module.graph.ports],
        }
        for piece, path in zip(pieces, paths, strict=True)
    ]
    with atomic_file(manifest) as file:
        file.write(json.dumps({"format": FORMAT_VERSION, "parts": parts}, indent=1).encode())


def _listed(manifest: Path) -> list[str]:
    """The parts of an earlier split into this folder. Another program's manifest is not replaced."""
    try:
        names = [each["file"] for each in json.loads(manifest.read_bytes())["parts"]]
        return [name for name in names if re.fullmatch(r"part_\d+\.onnx", name)]
    except FileNotFoundError:
        return []
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"cannot write {manifest}: it is not the manifest of an earlier split") from None
