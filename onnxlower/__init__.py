"""A compiler middle-end for ONNX. The names in `__all__` are the public interface."""

from importlib import import_module
from typing import TYPE_CHECKING

from ._version import __version__ as __version__

if TYPE_CHECKING:
    from ._public import *  # noqa: F403


# Importing onnx takes longer than the command line may spend on --help.
def __getattr__(name: str) -> object:
    # A submodule is left to the import system, which asks here first.
    if (name.startswith("_") and name != "__all__") or name == "api":
        raise AttributeError(name)
    public = import_module("._public", __name__)
    globals().update({each: getattr(public, each) for each in ["__all__", *public.__all__]})
    if name not in globals():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals()[name]


def __dir__() -> list[str]:
    return list(import_module("._public", __name__).__all__)
