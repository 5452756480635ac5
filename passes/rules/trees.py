"""Tree ensembles, as tensor arithmetic.

Every test of every tree is made at once, which tells each node its successor. Following successors to the
leaves doubles its stride each time, so the number of ops grows with the log of the depth.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from onnxlower.backend import Cause
from onnxlower.ir import DOUBLE, FLOAT, INT32, Array, DType, Op, Value, ops, require, static

from ..engine import Builder, rule
from . import bounded
from .facts import counted, counter
from .features import as_rows, listed
from .predictors import labelled, transformed, two_classes
from .tables import gathered, require_room, require_table

_LEQ, _LT, _GTE, _GT, _EQ, _NEQ, _MEMBER, _LEAF = range(8)
_MODES = (
    "BRANCH_LEQ",
    "BRANCH_LT",
    "BRANCH_GTE",
    "BRANCH_GT",
    "BRANCH_EQ",
    "BRANCH_NEQ",
    "BRANCH_MEMBER",
    "LEAF",
)
_GATHERS_PER_LEVEL = 5
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")


class _Forest(NamedTuple):
    """Arrays with an entry for each node. A leaf is its own successor."""

    modes: Array
    features: Array
    splits: Array
    if_true: Array
    if_false: Array
    missing_is_true: Array
    roots: Array
    votes: tuple[Array, Array, Array]  # nodes, targets and weights


def _numbered_forest(op: Op, prefix: str) -> _Forest:
    """From the lists in which a node is known by its tree and its number there."""
    trees, modes = op.attr("nodes_treeids", ()), op.attr("nodes_modes", ())
    require(
        modes and set(modes) <= set(_MODES) - {"BRANCH_MEMBER"}, "it has no nodes, or one of an unknown kind"
    )
    places = {key: place for place, key in enumerate(zip(trees, op.attr("nodes_nodeids"), strict=True))}
    numbered = np.array([_MODES.index(each) for each in modes])

    def found(owners: Sequence[int], nodes: Sequence[int]) -> Array:
        return np.array([places.get(key, -1) for key in zip(owners, nodes, strict=True)], int)

    sides = [
        np.where(numbered == _LEAF, bounded.arange(len(trees)), found(trees, op.attr(f"nodes_{side}nodeids")))
        for side in ("true", "false")
    ]
    voters = found(op.attr(f"{prefix}_treeids", ()), op.attr(f"{prefix}_nodeids", ()))
    return _Forest(
        numbered,
        listed(op, "nodes_featureids"),
        listed(op, "nodes_values_as_tensor", "nodes_values"),
        sides[0],
        sides[1],
        np.resize(listed(op, "nodes_missing_value_tracks_true"), len(trees)) > 0,
        np.sort(np.unique(trees, return_index=True)[1]),
        (voters, listed(op, f"{prefix}_ids"), listed(op, f"{prefix}_weights_as_tensor", f"{prefix}_weights")),
    )


def _flat_forest(op: Op) -> _Forest:
    """From the lists that have the leaves apart. A test for membership becomes a chain of tests for equality."""
    modes, splits = listed(op, "nodes_modes").tolist(), listed(op, "nodes_splits").tolist()
    features, weights = list(op.attr("nodes_featureids")), listed(op, "leaf_weights")
    missing = (np.resize(listed(op, "nodes_missing_value_tracks_true"), len(modes)) > 0).tolist()
    count, leaves = len(modes), bounded.arange(len(weights)) + len(modes)
    if_true, if_false = (
        [*(listed(op, f"nodes_{side}nodeids") + count * listed(op, f"nodes_{side}leafs")), *leaves]
        for side in ("true", "false")
    )
    for column, filler in ((modes, _LEAF), (splits, 0), (features, 0), (missing, False)):
        column += [filler] * len(leaves)
    members = iter(listed(op, "membership_values").tolist())
    for node in [each for each in range(count) if modes[each] == _MEMBER]:
        first, *others = [*takewhile(lambda each: not math.isnan(each), members)] or [math.nan]
        modes[node], splits[node] = _EQ, first
        for member in others:
            row = (_EQ, member, features[node], False, if_true[node], if_false[node])
            for column, item in zip((modes, splits, features, missing, if_true, if_false), row, strict=True):
                column.append(item)
            if_false[node] = len(modes) - 1
    arrays = [np.array(each) for each in (modes, features, splits, if_true, if_false, missing)]
    return _Forest(*arrays, listed(op, "tree_roots"), (leaves, listed(op, "leaf_targetids"), weights))  # type: ignore[call-arg, arg-type]


def _depth(forest: _Forest, width: int) -> int:
    count, nodes, depth = len(forest.modes), forest.roots, 0
    require(all(len(each) == count for each in forest[:6]), "its lists differ in length")
    named = np.concatenate([forest.if_true, forest.if_false, nodes, forest.votes[0]])
    used = forest.features[forest.modes != _LEAF]
    require(
        ((named >= 0) & (named < count)).all() and ((used >= 0) & (used < width)).all(),
        "it names a node or feature that is not there",
    )
    while (nodes := nodes[forest.modes[nodes] != _LEAF]).size:
        nodes, depth = np.union1d(forest.if_true[nodes], forest.if_false[nodes]), depth + 1
        require(depth <= count, "a tree has a cycle")
    return depth


def _splits_in(dtype: DType, forest: _Forest) -> Array:
    """Thresholds that order every value of the type as the forest's own do, which may be more precise."""
    with np.errstate(over="ignore"):
        near = forest.splits.astype(dtype.numpy)
    downward = np.isin(forest.modes, (_LEQ, _GT))
    beyond = np.where(downward, near > forest.splits, near < forest.splits)
    moved_on = np.nextafter(near, np.where(downward, -np.inf, np.inf).astype(dtype.numpy))
    return np.where(
        (near != forest.splits) & np.isin(forest.modes, (_EQ, _NEQ)), np.nan, np.where(beyond, moved_on, near)
    )


def _successors(b: Builder, rows: Value, forest: _Forest, nodes: Value | None = None) -> Value:
    """For each row, of these nodes or else of all. The outcome of a test is a sum over the ways in which two numbers relate."""

    def at_nodes(column: Array, dtype: DType) -> Value:
        table = b.constant(column, dtype)
        return table if nodes is None else b.op("Gather", table, nodes)

    features, jump = np.where(forest.modes == _LEAF, 0, forest.features), forest.if_true - forest.if_false
    if nodes is None:
        x = gathered(b, rows, features, 1)
    else:
        x = b.op(
            "GatherElements",
            rows,
            b.expand(at_nodes(features, INT32), (rows.shape[0], nodes.shape[1])),
            axis=1,
        )
    sign, unequal = np.where(np.isin(forest.modes, (_GTE, _GT)), -1, 1), forest.modes == _NEQ
    x = b.mul(x, at_nodes(sign, rows.dtype)) if sign.min() < 0 else x
    splits = at_nodes(_splits_in(rows.dtype, forest) * sign, rows.dtype)
    outcomes = [
        (partial(b.op, "Less", x, splits), np.isin(forest.modes, (_LEQ, _LT, _GTE, _GT))),
        (partial(b.op, "Equal", x, splits), np.isin(forest.modes, (_LEQ, _GTE, _EQ)) * 1 - unequal),
        (partial(b.op, "IsNaN", x), forest.missing_is_true & ~unequal & b.range(rows).may_be_nan),
    ]
    dtype = counter(b, 2 * len(jump))
    total = at_nodes(forest.if_false + jump * unequal, dtype)
    for test, counts in outcomes:
        if (jump * counts).any():
            total = b.add(total, b.mul(b.cast(test(), dtype), at_nodes(jump * counts, dtype)))
    return b.cast(counted(b, b.expand(total, x.shape), 0, len(jump) - 1), INT32)


def _leaves(b: Builder, x: Value, forest: _Forest) -> Value:
    """(rows, trees): where each row ends in each tree."""
    rows = as_rows(b, x)
    if rows.dtype not in (FLOAT, DOUBLE):
        b.require_fit(FLOAT, rows)
        rows = b.cast(rows, FLOAT)
    depth = _depth(forest, static(rows.shape[1:])[0])
    require_table(len(forest.modes))
    if depth * len(forest.roots) * _GATHERS_PER_LEVEL < len(forest.modes) * depth.bit_length():
        nodes = b.constant(forest.roots[None], INT32)  # walk down, and test only the nodes on each row's way
        for _ in range(depth):
            nodes = _successors(b, rows, forest, nodes)
        return nodes
    require_room(rows.shape[0], len(forest.modes))
    successors = _successors(b, rows, forest)
    for _ in range(max(depth - 1, 0).bit_length()):
        successors = b.op("GatherElements", successors, successors, axis=1)
    return gathered(b, successors, forest.roots, 1)


def _scores(b: Builder, leaves: Value, forest: _Forest, count: int, aggregate: str, dtype: DType) -> Value:
    """(rows, targets). A target for which no leaf votes gets 0."""
    nodes, targets, weights = forest.votes
    require(
        aggregate in _AGGREGATES and len(nodes) == len(targets) == len(weights), "its votes cannot be read"
    )
    require(((targets >= 0) & (targets < count)).all(), "a vote is for a target that is not there")
    require_table(len(forest.modes) * count)
    combine, nothing = {"MIN": (np.minimum, np.inf), "MAX": (np.maximum, -np.inf)}.get(
        aggregate, (np.add, 0.0)
    )
    table = bounded.full((len(forest.modes), count), nothing)
    combine.at(table, (nodes, targets.astype(int)), weights)
    code = {"MIN": "ReduceMin", "MAX": "ReduceMax", "SUM": "ReduceSum", "AVERAGE": "ReduceMean"}[aggregate]
    total = b.reduce(code, b.op("Gather", b.constant(table, dtype), leaves), [1], keep=False)
    return b.op("Where", b.op("Equal", total, nothing), 0, total) if nothing else total


def _with_base(b: Builder, op: Op, scores: Value) -> Value:
    base = listed(op, "base_values_as_tensor", "base_values")
    require(len(base) in (0, scores.shape[1]), "its base values do not fit its scores")
    return b.add(scores, base) if base.any() else scores


_ENSEMBLE: dict[str, Any] = {
    "mends": Cause,
    "rounds": True,
    "within": 8,
    "ignores": "nodes_hitrates nodes_hitrates_as_tensor",
}


@rule("ai.onnx.ml.TreeEnsemble(x, n_targets=count)", **_ENSEMBLE)
def tree_ensemble_as_gathers(op: Op, x: Value, count: int, b: Builder) -> Value:
    """Make every test, follow the successors to the leaves, and combine their weights."""
    forest, aggregate, transform = _flat_forest(op), op.attr("aggregate_function"), op.attr("post_transform")
    require(count and aggregate in range(4), "a setting is unknown")
    require(not transform, "runtimes disagree on which transform its number means")
    return _scores(b, _leaves(b, x, forest), forest, count, _AGGREGATES[aggregate], x.dtype)


@rule("ai.onnx.ml.TreeEnsembleRegressor(x, n_targets=count)", **_ENSEMBLE)
def tree_regressor_as_gathers(op: Op, x: Value, count: int, b: Builder) -> Value:
    """The same for the older regressor, which has base values."""
    require(count, "it has no targets")
    forest = _numbered_forest(op, "target")
    scores = _scores(b, _leaves(b, x, forest), forest, count, op.attr("aggregate_function"), FLOAT)
    return transformed(b, _with_base(b, op, scores), op.attr("post_transform"))


@rule("ai.onnx.ml.TreeEnsembleClassifier(x)", **_ENSEMBLE)
def tree_classifier_as_gathers(op: Op, x: Value, b: Builder) -> list[Value]:
    """The same, and then the class with the highest score among those that a leaf voted for."""
    forest, count = _numbered_forest(op, "class"), len(ops.ml.class_labels(op))
    leaves, (nodes, targets, weights) = _leaves(b, x, forest), forest.votes
    if count <= 2:
        require(
            count == 2 and not targets.any(),
            "runtimes disagree on two classes, unless all votes go to the first",
        )
        probability = bool((weights >= 0).all())
        score = _with_base(b, op, _scores(b, leaves, forest, 1, "SUM", FLOAT))
        return two_classes(b, op, score, threshold=probability / 2, total=probability)
    scores = ranked = _with_base(b, op, _scores(b, leaves, forest, count, "SUM", FLOAT))
    everyone = len(set(zip(nodes, targets, strict=True))) == count * (forest.modes == _LEAF).sum()
    if not everyone and not listed(op, "base_values_as_tensor", "base_values").size:
        voted = _scores(
            b, leaves, forest._replace(votes=(nodes, targets, bounded.ones(len(nodes)))), count, "SUM", FLOAT
        )
        ranked = b.op("Where", b.op("Less", 0, voted), scores, FLOAT.bounds[0])
    return [
        labelled(b, op, b.op("ArgMax", ranked, axis=1)),
        transformed(b, scores, op.attr("post_transform")),
    ]
