"""Resizes whose form is beyond a target's limits."""

from __future__ import annotations

from onnxlower.backend import Cause
from onnxlower.ir import Op, Value, static

from ..engine import Builder, rule
from .layout.spatial import plain_factors, resized_like


@rule("Resize", mends=Cause.FORM)
def sizes_as_scales(op: Op, b: Builder) -> Value | None:
    """Sizes that are whole multiples say the same as scales."""
    kind, sizes = plain_factors(op)
    ratios = [size / old for size, old in zip(sizes, static(op.input.shape), strict=True)]
    return (
        resized_like(b, op, op.input, "scales", ratios)
        if kind == "sizes" and all(r == int(r) for r in ratios)
        else None
    )


@rule(
    "Resize",
    "Upsample",
    mends=Cause,
    last_resort=True,
    ignores="roi cubic_coeff_a exclude_outside extrapolation_value",
)
def nearest_as_repetition(op: Op, b: Builder) -> Value | None:
    """Enlarging by whole factors with the nearest element repeats each one."""
    modes = (op.attr("coordinate_transformation_mode", "asymmetric"), op.attr("nearest_mode", "floor"))
    repeats = modes == ("asymmetric", "floor") or (modes[0] == "half_pixel" and modes[1].startswith("round"))
    before, after = static(op.input.shape), static(op.output.shape)
    if op.attr("mode") != "nearest" or not repeats or 0 in before:
        return None
    kind, factors = plain_factors(op)
    ratios = [f / size if kind == "sizes" else f for f, size in zip(factors, before, strict=True)]
    if any(ratio != int(ratio) for ratio in ratios):
        return None
    spaced = b.reshape(op.input, [each for size in before for each in (size, 1)])
    return b.reshape(
        b.expand(spaced, [e for size, r in zip(before, ratios, strict=True) for e in (size, int(r))]), after
    )
