"""Mixtures of experts: each token goes through the few feed-forward networks that its logits choose."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...definition import Trait
from ...drawing import Draw, Instance
from ..elementwise import same_shape
from .declaring import contrib, in_float32

_ROUTED: dict[str, Any] = {
    **dict.fromkeys(
        ("use_sparse_mixer", "normalize_routing_weights", "swiglu_fusion", "swiglu_limit_after_activation"), 0
    ),
    "k": 1,
    "activation_type": "relu",
    "activation_alpha": 1.0,
    "activation_beta": 0.0,
    "swiglu_limit": math.inf,
}
_BYTE_STEP = 1 / 127


def _routed(d: Draw, width: int, experts: int, gated: bool) -> tuple[list[Any], dict[str, Any]]:
    in_float32(d)
    tokens = d.shape(1, 2, least=1)
    # Runtimes break a tie between experts either way.
    logits = d.numpy.permuted(np.tile(np.arange(experts) / 2, (math.prod(tokens), 1)), axis=1)
    settings: dict[str, Any] = {
        "k": d.between(1, 2),
        "normalize_routing_weights": d.flag(),
        "use_sparse_mixer": d.maybe(0),
    }
    if gated:
        settings |= {"activation_type": "swiglu", "swiglu_fusion": 1, "swiglu_limit": d.maybe(1.5)}
        settings |= {"activation_alpha": d.maybe(1.7), "activation_beta": d.maybe(1.0)}
    else:
        settings["activation_type"] = d.one_of(None, "gelu", "silu", "identity")
    return [d.within((*tokens, width), -1, 1), d.fixed(logits, 1)], settings


def _mixtures(d: Draw) -> Instance:
    (width, inner), experts, gated = d.several(2, 2, 4), d.between(2, 4), d.chance()
    given, settings = _routed(d, width, experts, gated)
    for rows, columns in (((1 + gated) * inner, width), (width, inner)):
        given += [d.within((experts, rows, columns), -1, 1), d.maybe(d.within((experts, rows), -1, 1))]
    return d.instance(*given, **settings)


def _quantized_mixtures(d: Draw) -> Instance:
    width, experts, bits, block = 32, d.between(2, 3), d.one_of(4, 4, 8), d.one_of(None, 16, 16)
    (given, settings), zeros = _routed(d, width, experts, gated=True), []
    for rows in (2 * width, width):
        scales = d.within((experts, rows, *([width // block] if block else [])), 0.01 / bits**2, 1 / bits**2)
        given += [
            d.within((experts, rows, width * bits // 8), 0, 255, 2),
            scales,
            d.maybe(d.within((experts, rows), -1, 1)),
        ]
        zeros.append(d.within((experts, rows, bits // 4), 0, 255, 2))
    given += [None, None, None, *zeros] if block and d.chance(0.3) else []
    return d.instance(*given, expert_weight_bits=bits, block_size=block, **settings)


_MIXES: dict[str, Any] = {"infer": same_shape, "terms": lambda op: 4 * op.input.shape[-1]}
contrib(
    "MoE",
    "T T T T? T T? T? T? -> T",
    Trait.CONTRACTS,
    Trait.TAKES_MASKS,
    Trait.CANCELS,
    attributes=_ROUTED,
    draw=_mixtures,
    **_MIXES,
)
contrib(
    "QMoE",
    "T T uint8 S? T? uint8 S? T? uint8? S? T? uint8? uint8? uint8? T? -> T",
    Trait.CONTRACTS,
    Trait.TAKES_MASKS,
    Trait.CANCELS,
    Trait.UNPACKS,
    variables={"S": "float32 float16"},
    attributes={
        **_ROUTED,
        **dict.fromkeys(
            ("block_size", "accuracy_level", *(f"fc{n}_expert_weight_bits" for n in (1, 2, 3))), 0
        ),
        "expert_weight_bits": 4,
        "weights_prepacked": -1,
        "quant_type": "int",
    },
    # With blocks of bytes, the CPU has only a kernel that rounds the tokens to bytes too.
    coarseness=lambda op: _BYTE_STEP if op.attr("expert_weight_bits") == 8 and op.attr("block_size") else 0,
    draw=_quantized_mixtures,
    **_MIXES,
)
