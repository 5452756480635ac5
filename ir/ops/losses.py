"""Losses."""

from __future__ import annotations

from ..definition import Trait, define
from ..dims import Shape, product
from ..drawing import Draw, Instance
from ..graph import Op


def _shapes(op: Op) -> list[Shape]:
    return [op.operands[1].shape if op.attr("reduction") == "none" else (), op.input.shape]


def _instances(d: Draw) -> Instance:
    batch, classes, *space = d.shape(2, 4, least=1)
    labels, ignored = d.numpy.integers(0, classes, (batch, *space)), d.one_of(None, None, 0, -100)
    if ignored == -100:
        labels[d.numpy.random(labels.shape) < 0.3] = ignored
    return d.instance(
        d.data((batch, classes, *space)),
        d.fixed(labels, 1),
        d.maybe(d.within([classes], 0.5, 2)),
        results=d.between(1, 2),
        reduction=d.option("reduction", "none", "sum", "mean"),
        ignore_index=ignored,
    )


define(
    "NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss",
    Trait.SOUND_BODY,
    Trait.OPEN_ON_INFINITY,
    Trait.CANCELS,
    Trait.CAN_FAIL,
    infer=_shapes,
    terms=lambda op: product(op.input.shape),
    draw=_instances,
)
