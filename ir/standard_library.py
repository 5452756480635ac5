"""What Python 3.10 lacks."""

import hashlib
import sys
from pathlib import Path

if sys.version_info >= (3, 11):
    from enum import StrEnum

    import tomllib
else:
    import tomli as tomllib
    from backports.strenum import StrEnum

__all__ = ["StrEnum", "file_digest", "tomllib"]


def file_digest(path: Path, algorithm: str) -> str:
    digest = hashlib.new(algorithm)
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
