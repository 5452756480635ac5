"""The `padding` of each operator's definition. Importing a file registers its rules."""

from . import (
    control,
    creation,
    elementwise,
    indexing,
    movement,
    products,
    reductions,
    sampling,
    selection,
    sequences,
    suppression,
    views,
    windows,
)

__all__ = [
    "control",
    "creation",
    "elementwise",
    "indexing",
    "movement",
    "products",
    "reductions",
    "sampling",
    "selection",
    "sequences",
    "suppression",
    "views",
    "windows",
]
