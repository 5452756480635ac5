"""All that turns bytes into IR: files, messages and the bodies of functions."""

from . import wire
from .files import data_locations, open_model, text_format
from .functions import expand, local_function
from .model import load
from .sources import ModelSource

__all__ = [
    "ModelSource",
    "data_locations",
    "expand",
    "load",
    "local_function",
    "open_model",
    "text_format",
    "wire",
]
