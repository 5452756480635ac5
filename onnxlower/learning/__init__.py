"""Finds out what a backend does by running it: a whole target file, or what one model trips over."""

from .learner import learn
from .repairing import repair

__all__ = ["learn", "repair"]
