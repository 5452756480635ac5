"""Linear models and support vector machines, as matrix products."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxlower.backend import Cause
from onnxlower.ir import FLOAT, INT32, INT64, Array, Dim, Op, Value, ops, require, static

from ..engine import Builder, rule
from .facts import choice, flag
from .features import as_rows
from .tables import require_room, with_axis

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC")


def transformed(b: Builder, scores: Value, transform: str) -> Value:
    require(transform in TRANSFORMS, f"runtimes approximate the transform {transform} in different ways")
    require(
        transform == "NONE" or scores.shape[1] != 1, "runtimes disagree on the transform of a single score"
    )
    if transform == "NONE":
        return scores
    return b.op("Softmax", scores, axis=1) if transform == "SOFTMAX" else b.op("Sigmoid", scores)


def labelled(b: Builder, op: Op, classes: Value) -> Value:
    """The label of each class number."""
    require(op.output.dtype is INT64, "its labels are text")
    labels, classes = ops.ml.class_labels(op), b.reshape(classes, op.output.shape)
    if labels == tuple(range(len(labels))):
        return b.cast(classes, INT64)
    return b.op("Gather", b.constant(labels, INT64), b.cast(classes, INT32))


def two_classes(b: Builder, op: Op, score: Value, threshold: float, total: float) -> list[Value]:
    """A classifier with one score, which is that of its second class. The two sum to `total`."""
    transform = op.attr("post_transform")
    require(transform in ("NONE", "LOGISTIC"), f"runtimes disagree on {transform} of a single score")
    both = b.concat([b.sub(total * (transform == "NONE"), score), score], 1)
    return [
        labelled(b, op, flag(b, "Greater", score, threshold, INT64)),
        b.cast(transformed(b, both, transform), FLOAT),
    ]


def _matrix(items: Sequence[float], features: Dim) -> Array:
    """(features, rows), of a list that has one row after the other."""
    (width,) = static([features])
    require(items and len(items) % width == 0, "its coefficients do not fit its features")
    return np.reshape(items, (-1, width)).T


def _linear_scores(b: Builder, op: Op) -> Value:
    rows = b.cast(as_rows(b, op.input), FLOAT)
    scores, intercepts = (
        b.op("MatMul", rows, _matrix(op.attr("coefficients"), rows.shape[1])),
        op.attr("intercepts"),
    )
    require(
        not intercepts or len(intercepts) == scores.shape[1], "its intercepts do not fit its coefficients"
    )
    return b.add(scores, intercepts) if intercepts else scores


@rule("ai.onnx.ml.LinearRegressor", mends=Cause, rounds=True, within=4)
def linear_regressor_as_matmul(op: Op, b: Builder) -> Value:
    """x W + intercepts."""
    scores = _linear_scores(b, op)
    require(scores.shape[1] == op.attr("targets"), "its coefficients do not fit its targets")
    return transformed(b, scores, op.attr("post_transform"))


@rule("ai.onnx.ml.LinearClassifier", mends=Cause, rounds=True, within=4, ignores="multi_class")
def linear_classifier_as_matmul(op: Op, b: Builder) -> list[Value]:
    """x W + intercepts, and the class with the highest score."""
    scores, count = _linear_scores(b, op), len(ops.ml.class_labels(op))
    if (scores.shape[1], count) == (1, 2):
        return two_classes(b, op, scores, threshold=0, total=1)
    require(scores.shape[1] == count > 1, "its coefficients do not fit its classes")
    return [
        labelled(b, op, b.op("ArgMax", scores, axis=1)),
        transformed(b, scores, op.attr("post_transform")),
    ]


def _kernels(b: Builder, op: Op, rows: Value) -> Value:
    """(rows, support vectors)."""
    vectors, kind = _matrix(op.attr("support_vectors"), rows.shape[1]), op.attr("kernel_type")
    gamma, offset, degree = op.attr("kernel_params") or (0, 0, 0)
    if kind == "RBF":  # from the differences, since |x|^2 - 2 x v + |v|^2 would cancel
        require_room(rows.shape[0], vectors.size)
        gaps = b.sub(with_axis(b, rows, 2), vectors)
        return b.op("Exp", b.mul(b.reduce("ReduceSumSquare", gaps, [1], keep=False), -gamma))
    products = b.op("MatMul", rows, vectors)
    if kind == "LINEAR":
        return products
    scaled = b.add(b.mul(products, gamma), offset)
    return b.op("Pow", scaled, degree) if kind == "POLY" else b.op("Tanh", scaled)


@rule(
    "ai.onnx.ml.SVMRegressor(x, post_transform='NONE')",
    mends=Cause,
    rounds=True,
    within=8,
    ignores="kernel_type kernel_params",
)
def support_vectors_as_matmul(op: Op, x: Value, b: Builder) -> Value:
    """The kernel with each support vector, weighed and summed."""
    rows = b.cast(as_rows(b, x), FLOAT)
    terms = _kernels(b, op, rows) if op.attr("n_supports") else rows
    score = b.add(
        b.op("MatMul", terms, _matrix(op.attr("coefficients"), terms.shape[1])), op.attr("rho", (0,))[:1]
    )
    return choice(b, b.op("Greater", score, 0), 1, -1, FLOAT) if op.attr("one_class") else score
