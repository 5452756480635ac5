"""One definition for each operator, in a file for each family. Importing a file registers its operators."""

from typing import TYPE_CHECKING

from ..definition import Trait, defer
from . import (
    activations,
    arithmetic,
    attention,
    casts,
    contrib,
    control,
    creation,
    elementwise,
    indexing,
    logic,
    losses,
    movement,
    normalisation,
    products,
    quantization,
    recurrent,
    reductions,
    sampling,
    sequences,
    signal,
    text,
    views,
    windows,
)

if TYPE_CHECKING:
    from . import ml
else:
    __getattr__ = defer(
        __name__, "ml", "ai.onnx.ml", Trait.EXACT, Trait.DECIDES, Trait.CANCELS, Trait.OPEN_ON_INFINITY
    )

__all__ = [
    "activations",
    "arithmetic",
    "attention",
    "casts",
    "contrib",
    "control",
    "creation",
    "elementwise",
    "indexing",
    "logic",
    "losses",
    "ml",
    "movement",
    "normalisation",
    "products",
    "quantization",
    "recurrent",
    "reductions",
    "sampling",
    "sequences",
    "signal",
    "text",
    "views",
    "windows",
]
