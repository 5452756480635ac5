"""Bounded shapes: each size that varies becomes a capacity and a small tensor, and no padding reaches a true element."""

from . import rules
from .interface import open_dimensions, with_padding
from .walk import NoRule

__all__ = ["NoRule", "open_dimensions", "rules", "with_padding"]
