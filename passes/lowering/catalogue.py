"""The rules that the legaliser may try. A new rule in any of these modules is found by itself."""

from ..layout import along_axes, elementwise, matmul, spatial, transposes
from ..retyping import booleans, dtypes
from ..rewriting import RuleSet
from ..simplify import identities
from . import activations, control, gathers, movement, normalisation, products, recurrent, reductions, windows

DECOMPOSITIONS = RuleSet(
    activations, normalisation, reductions, products, windows, movement, gathers, recurrent
)
LAYOUT = RuleSet(elementwise, transposes, along_axes, matmul, spatial)
_LOGIC = RuleSet(
    *(each for each in RuleSet(booleans) if each not in (booleans.carry_in_float, booleans.cast_of_mask))
)
_RETYPING = RuleSet(dtypes.change_dtype, dtypes.narrow_double, dtypes.truncate_in_float)
_TRIVIAL = RuleSet(identities.identity, identities.dropout_at_inference, identities.cast_like_as_cast)
MENDING = _TRIVIAL + _RETYPING + _LOGIC + DECOMPOSITIONS + LAYOUT + RuleSet(control)
# These wait until the bridges that can cancel have done so.
LEFTOVER_CASTS = RuleSet(dtypes.route_cast, booleans.cast_of_mask)
