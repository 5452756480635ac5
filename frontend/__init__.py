"""All that turns bytes into IR: files, messages and the bodies of functions."""

from . import wire
from .files import open_model
from .functions import expand, local_function
from .model import ModelSource, load

__all__ = ["ModelSource", "expand", "load", "local_function", "open_model", "wire"]
