"""Rewrites that make any model smaller, whatever its target."""

from ...engine import RuleSet
from . import calls, composites, discarding, fusions, identities, reshapes, slicing

# What cancels the Casts and Reshapes that lowering rules leave between them.
BRIDGES = RuleSet(
    identities.cast_chain,
    reshapes.reshape_chain,
    reshapes.view_of_quantized_weights,
    reshapes.cast_through_reshape,
    reshapes.widen_before_reshape,
)
SIMPLIFY = RuleSet(identities, reshapes, slicing, fusions, calls, discarding)
FUSE = RuleSet(composites)
