"""The operators that prepare features for a classical model, as tensor arithmetic."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from onnxlower.backend import Cause
from onnxlower.ir import (
    DOUBLE,
    FLOAT,
    INT32,
    INT64,
    PLAIN,
    Array,
    Op,
    Tensor,
    Value,
    padded,
    product,
    require,
    static,
)

from ..engine import Builder, rule
from . import bounded
from .facts import counter, flag
from .retyping import truncated
from .tables import gathered, require_room, require_table, with_axis


def _numbers(x: Value) -> Value:
    require(x.dtype in PLAIN, "its operand is text")
    return x


def as_rows(b: Builder, x: Value) -> Value:
    """(rows, features). A vector is one row."""
    require(x.rank in (1, 2) and 0 not in x.shape, "its operand is not a table of features")
    return b.reshape(_numbers(x), padded(x.shape, 2))


def _per_feature(items: Sequence[float], x: Value) -> Array:
    require(
        len(items) == 1 or (x.rank in (1, 2) and len(items) == x.shape[-1]),
        "it has not one value for each feature",
    )
    return np.array(items[0] if len(items) == 1 else items)


@rule("ai.onnx.ml.Scaler(x, offset=offset, scale=scale)", mends=Cause, rounds=True, within=2)
def scaler_spelled_out(x: Value, offset: Any, scale: Any, b: Builder) -> Value:
    """(x - offset) scale."""
    real = x if x.dtype is DOUBLE else b.cast(x, FLOAT)
    return b.cast(b.mul(b.sub(real, _per_feature(offset or [0], x)), _per_feature(scale or [1], x)), FLOAT)


@rule("ai.onnx.ml.Binarizer(x, threshold=threshold)", mends=Cause)
def binarizer_as_comparison(x: Value, threshold: float, b: Builder) -> Value:
    """1 above the threshold."""
    return flag(b, "Greater", x, threshold if x.dtype.is_float else math.floor(threshold), x.dtype)


@rule("ai.onnx.ml.Normalizer(x, norm=norm)", mends=Cause, rounds=True, within=4)
def normalizer_spelled_out(x: Value, norm: str, b: Builder) -> Value:
    """Each row over its norm, unless that is 0."""
    rows = b.cast(as_rows(b, x), FLOAT)
    size = b.reduce("ReduceMax" if norm == "MAX" else f"Reduce{norm}", rows, [1])
    return b.reshape(b.div(rows, b.add(size, flag(b, "Equal", size, 0, FLOAT))), x.shape)


def _matches(b: Builder, x: Value, keys: Array) -> Value:
    """Along a new last axis, whether each element is each key. Here a NaN is a NaN."""
    require_room(product(x.shape), len(keys))
    column = with_axis(b, _numbers(x), -1)
    hit = b.op("Equal", column, keys)
    if x.dtype.is_float and np.isnan(keys).any():
        hit = b.op("Or", hit, b.op("And", b.op("IsNaN", column), np.isnan(keys)))
    return hit


@rule("ai.onnx.ml.Imputer(x)", mends=Cause)
def imputer_as_choice(op: Op, x: Value, b: Builder) -> Value:
    """Where the element is the one to replace."""
    kind = "float" if x.dtype.is_float else "int64"
    missing = b.reshape(_matches(b, x, np.array([op.attr(f"replaced_value_{kind}")])), x.shape)
    return b.op("Where", missing, _per_feature(op.attr(f"imputed_value_{kind}s", ()), x), x)


@rule("ai.onnx.ml.ArrayFeatureExtractor(x, places)", mends=Cause)
def feature_extractor_as_gather(op: Op, x: Value, places: Value, b: Builder) -> Value:
    """A Gather along the last axis."""
    return b.reshape(
        b.op("Gather", x, b.reshape(places, [product(places.shape)]), axis=x.rank - 1), op.output.shape
    )


@rule("ai.onnx.ml.OneHotEncoder(x)", mends=Cause, ignores="zeros")
def one_hot_encoder_as_comparison(op: Op, x: Value, b: Builder) -> Value:
    """Compare with every category. A float counts as its whole part."""
    keys = np.array(op.attr("cats_int64s", ()), np.int64)
    require(_numbers(x) and len(set(keys)) == len(keys) > 0, "it has no categories, or one twice")
    require(
        not x.dtype.is_float or np.abs(keys).max() < b.precision(x).exact_bounds[1],
        "a category is too large for a float",
    )
    return b.cast(_matches(b, truncated(b, x) if x.dtype.is_float else b.cast(x, INT64), keys), FLOAT)


@rule("ai.onnx.ml.FeatureVectorizer", mends=Cause)
def feature_vectorizer_as_concat(op: Op, b: Builder) -> Value:
    """Each operand is cut or padded to its width, and they are joined."""
    parts = []
    for x, width in zip(op.operands, op.attr("inputdimensions", ()), strict=False):
        rows = b.cast(as_rows(b, x), FLOAT)
        parts.append(
            b.op("Pad", rows, pads=[0, 0, 0, width - static(rows.shape[1:])[0]])
            if rows.shape[1] != width
            else rows
        )
    require(len(parts) == len(op.operands), "it has not one width for each operand")
    return b.concat(parts, 1)


def listed(op: Op, *names: str) -> Array:
    """The first of these attributes that is there, whether it is a list or a tensor."""
    found = [item for name in names if (item := op.attr(name)) not in (None, ())]
    return (
        bounded.zeros(0)
        if not found
        else found[0].array()
        if isinstance(found[0], Tensor)
        else np.array(found[0])
    )


@rule("ai.onnx.ml.LabelEncoder(x)", mends=Cause, ignores="default_string")
def label_encoder_as_lookup(op: Op, x: Value, b: Builder) -> Value:
    """Find the key by comparing, and gather its value."""
    dtype = _numbers(op.output).dtype
    keys, values = (
        listed(op, *(f"{side}_{kind}" for kind in ("tensor", "int64s", "floats")))
        for side in ("keys", "values")
    )
    defaults = {kind: op.attr(f"default_{kind}") for kind in ("int64", "float")}
    default = listed(op, "default_tensor").reshape(-1).tolist() or [
        defaults["float" if dtype.is_float else "int64"]
    ]
    require(len(np.unique(keys)) == len(keys) == len(values) > 0, "it has no keys, or one twice")
    require(
        op.kind.version >= 4 or not np.isnan(keys).any(),
        "in this version, runtimes disagree on a NaN as a key",
    )
    found = b.reduce(
        "ReduceMax",
        b.mul(b.cast(_matches(b, x, keys), counter(b, len(keys))), bounded.arange(len(keys)) + 1),
        [-1],
        keep=False,
    )
    return b.op("Gather", b.constant([*default, *values], dtype), b.cast(found, INT32))


@rule("TfIdfVectorizer(x, mode=mode)", mends=Cause, within=2)
def n_grams_by_comparing(op: Op, x: Value, mode: str, b: Builder) -> Value:
    """For each length, compare every spaced run of tokens with every n-gram of the pool, and count."""
    rows, pool, starts = as_rows(b, x), np.array(op.attr("pool_int64s", ())), op.attr("ngram_counts")
    (length,), targets = static(rows.shape[1:]), list(op.attr("ngram_indexes"))
    shortest, longest, skips = (
        op.attr(name) for name in ("min_gram_length", "max_gram_length", "max_skip_count")
    )
    require(len(set(targets)) == len(targets), "two n-grams share a result")
    parts = []
    for size, (start, end) in enumerate(pairwise([*starts, len(pool)]), 1):
        grams = pool[start:end].reshape(-1, size)
        require(len(np.unique(grams, axis=0)) == len(grams), "an n-gram is in the pool twice")
        steps = range(1, 2 + min(skips, length) * (size > 1)) if shortest <= size <= longest else ()
        require_table(len(steps) * length * size)
        runs = np.array(
            [
                bounded.arange(size) * step + first
                for step in steps
                for first in range(length - (size - 1) * step)
            ]
        )
        if len(runs) and len(grams):
            require_room(rows.shape[0], runs.size, len(grams))
            same = flag(b, "Equal", with_axis(b, gathered(b, b.cast(rows, INT64), runs, 1), 2), grams, FLOAT)
            parts.append(b.reduce("ReduceSum", b.reduce("ReduceMin", same, [3], keep=False), [1], keep=False))
        elif len(grams):
            parts.append(b.expand(b.constant(0, FLOAT), (rows.shape[0], len(grams))))
    sources = bounded.full(max(targets) + 1, len(targets))
    sources[targets] = bounded.arange(len(targets))
    counts = gathered(b, b.op("Pad", b.concat(parts, 1), pads=[0, 0, 0, 1]), sources, 1)
    counts, weights = b.op("Min", counts, 1) if mode == "IDF" else counts, op.attr("weights")
    if weights and mode != "TF":
        require(
            targets == list(range(len(weights))), "runtimes disagree on which weight goes with which result"
        )
        b.rounds()
        counts = b.mul(counts, weights)
    return b.reshape(counts, op.output.shape)
