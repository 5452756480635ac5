"""The domain ai.onnx.ml: classical models, and the preparation of their features."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..definition import Trait, define
from ..dims import Dim, Shape, product, unknown
from ..drawing import Draw, Instance, Made
from ..dtypes import FLOAT, INT64, STRING, UINT8, DType
from ..graph import Op
from ..tensor import Tensor
from .elementwise import same_shape

_KNOWN_VERSION = 5
_FEATURES = 3


def _ml(name: str, *traits: Trait, **parts: Any) -> None:
    define(f"ai.onnx.ml.{name}", *traits, version=_KNOWN_VERSION, **parts)


def _rows(op: Op) -> Dim:
    return op.input.shape[0] if op.input.rank > 1 else 1


def _features(d: Draw) -> Any:
    d.dtypes.setdefault(d.kind.operand(0).variable, FLOAT)
    return d.within((d.between(1, 4), _FEATURES), -2, 2)


def _numbers(d: Draw, count: int) -> list[float]:
    return [round(d.rng.uniform(-2, 2), 2) for _ in range(count)]


def _selected_shape(op: Op) -> Shape:
    return *(op.input.shape[:-1] or (1,)), product(op.operands[1].shape)


def _imputers(d: Draw) -> Instance:
    if d.chance(0.7):
        replaced = d.one_of(None, float("nan"))
        values = _numbers(d, d.one_of(1, _FEATURES))
        return d.instance(
            d.values((2, _FEATURES), FLOAT), imputed_value_floats=values, replaced_value_float=replaced
        )
    return d.instance(
        d.values((2, _FEATURES), INT64), imputed_value_int64s=[7], replaced_value_int64=d.maybe(2)
    )


def _scalers(d: Draw) -> Instance:
    count = d.one_of(1, _FEATURES)
    return d.instance(_features(d), offset=_numbers(d, count), scale=_numbers(d, count))


def _category_count(op: Op) -> int:
    return len(op.attr("cats_int64s") or op.attr("cats_strings", ()))


def _one_hot_encoders(d: Draw) -> Instance:
    dtype = d.one_of(INT64, FLOAT, STRING)
    categories = {"cats_strings": ["a", "7"]} if dtype is STRING else {"cats_int64s": [0, 1, 5]}
    return d.instance(d.values(d.shape(1, 2, least=1), dtype), zeros=d.maybe(1), **categories)


_ml(
    "ArrayFeatureExtractor",
    Trait.EXACT,
    infer=_selected_shape,
    draw=lambda d: d.instance(_features(d), d.within([2], 0, 2, 1)),
)
_ml(
    "Binarizer",
    Trait.EXACT,
    Trait.DECIDES,
    infer=same_shape,
    draw=lambda d: d.instance(_features(d), threshold=d.maybe(0.5)),
)
_ml("Imputer", Trait.EXACT, infer=same_shape, draw=_imputers)
_ml("Scaler", infer=same_shape, draw=_scalers)
_ml(
    "Normalizer",
    Trait.OPEN_ON_INFINITY,
    infer=same_shape,
    draw=lambda d: d.instance(_features(d), norm=d.option("norm", "MAX", "L1", "L2")),
)
_ml(
    "OneHotEncoder",
    Trait.EXACT,
    infer=lambda op: (*op.input.shape, _category_count(op)),
    draw=_one_hot_encoders,
)
_ml(
    "FeatureVectorizer",
    Trait.EXACT,
    infer=lambda op: (_rows(op), sum(op.attr("inputdimensions", ()))),
    draw=lambda d: d.instance(*[_features(d)] * 2, inputdimensions=[_FEATURES, d.between(2, 4)]),
)


def _encoded_dtype(op: Op) -> DType:
    if op.kind.version == 1:
        return INT64 if op.input.dtype is STRING else STRING
    if tensor := op.attr("values_tensor"):
        return DType(tensor.dtype)
    return STRING if op.attr("values_strings") else INT64 if op.attr("values_int64s") else FLOAT


def _label_encoders(d: Draw) -> Instance:
    defaults = {"default_int64": d.maybe(9), "default_string": d.maybe("?"), "default_float": d.maybe(0.5)}
    if d.kind.version == 1:
        return d.instance(d.values([3], STRING), classes_strings=["a", "7"], **defaults)
    if d.has("keys_tensor") and d.chance(0.3):
        tables = {
            f"{name}_tensor": Tensor.of(items, INT64)
            for name, items in (("keys", [1, 2]), ("values", [5, 6]), ("default", [0]))
        }
        return d.instance(d.values([4], INT64), **tables)
    lists: dict[DType, tuple[str, list[Any]]] = {
        INT64: ("int64s", [1, 2]),
        FLOAT: ("floats", [1.0, 0.5]),
        STRING: ("strings", ["a", "7"]),
    }
    source, (result, values) = d.one_of(*lists), d.one_of(*lists.values())
    return d.instance(
        d.values([4], source),
        **{f"keys_{lists[source][0]}": lists[source][1], f"values_{result}": values},
        **defaults,
    )


def _category_mappers(d: Draw) -> Instance:
    defaults = {"default_int64": d.maybe(9), "default_string": d.maybe("?")}
    return d.instance(
        d.values([3], d.one_of(INT64, STRING)), cats_int64s=[1, 2], cats_strings=["a", "7"], **defaults
    )


_ml("LabelEncoder", Trait.EXACT, dtype=_encoded_dtype, infer=same_shape, draw=_label_encoders)
_ml("CategoryMapper", Trait.EXACT, dtype=_encoded_dtype, infer=same_shape, draw=_category_mappers)


def _labels(d: Draw, count: int, name: str = "classlabels_ints") -> dict[str, Any]:
    return d.one_of(
        {name: [3, 1, 8][:count]}, {name: [0, 1, 2][:count]}, {"classlabels_strings": ["a", "b", "c"][:count]}
    )


def _dictionaries(d: Draw) -> Instance:
    keys: dict[str, Any] = d.one_of({"int64_vocabulary": [1, 0]}, {"string_vocabulary": ["1", "0"]})
    return d.instance(Made("map", (INT64 if "int64_vocabulary" in keys else STRING,)), **keys)


def _cast_maps(d: Draw) -> Instance:
    sparse = {"map_form": "SPARSE", "max_map": 4} if d.chance() else {}
    return d.instance(Made("map", (INT64,)), cast_to=d.option("cast_to", "TO_INT64", "TO_STRING"), **sparse)


_ml(
    "ZipMap",
    Trait.EXACT,
    draw=lambda d: d.instance(_features(d), **_labels(d, _FEATURES, "classlabels_int64s")),
)
_ml("DictVectorizer", Trait.EXACT, draw=_dictionaries)
_ml("CastMap", Trait.EXACT, draw=_cast_maps)


def class_labels(op: Op) -> tuple[Any, ...]:
    found: tuple[Any, ...] = (
        op.attr("classlabels_strings") or op.attr("classlabels_ints") or op.attr("classlabels_int64s", ())
    )
    return found


def _label_dtype(op: Op) -> DType:
    return STRING if op.attr("classlabels_strings") else INT64


def _classified_shapes(op: Op) -> list[Shape]:
    return [(_rows(op),), (_rows(op), len(class_labels(op)))]


def _transform(d: Draw) -> str | None:
    return d.option("post_transform", "NONE", "SOFTMAX", "LOGISTIC")


def _linear_regressors(d: Draw) -> Instance:
    targets = d.between(1, 2)
    weights, intercepts = _numbers(d, targets * _FEATURES), d.maybe(_numbers(d, targets))
    return d.instance(
        _features(d),
        coefficients=weights,
        intercepts=intercepts,
        targets=targets,
        post_transform=d.maybe("NONE"),
    )


def _linear_classifiers(d: Draw) -> Instance:
    count = d.between(2, 3)
    return d.instance(
        _features(d),
        results=2,
        coefficients=_numbers(d, count * _FEATURES),
        intercepts=_numbers(d, count),
        multi_class=d.flag(),
        post_transform=_transform(d),
        **_labels(d, count),
    )


def _machines(d: Draw) -> dict[str, Any]:
    return {
        "support_vectors": _numbers(d, 2 * _FEATURES),
        "coefficients": _numbers(d, 2),
        "rho": _numbers(d, 1),
        "kernel_type": d.option("kernel_type", "LINEAR", "POLY", "RBF", "SIGMOID"),
        "kernel_params": [0.5, 1.0, 2.0],
        "post_transform": d.maybe("NONE"),
    }


def _support_classifiers(d: Draw) -> Instance:
    probabilities = {"prob_a": [-1.0], "prob_b": [0.1]} if d.chance() else {}
    return d.instance(
        _features(d), results=2, vectors_per_class=[1, 1], **_labels(d, 2), **probabilities, **_machines(d)
    )


_MODELS = (Trait.OPEN_ON_INFINITY, Trait.CANCELS)
_CLASSIFIES: dict[str, Any] = {"dtype": _label_dtype, "infer": _classified_shapes}
_ml("LinearRegressor", *_MODELS, infer=lambda op: (_rows(op), op.attr("targets")), draw=_linear_regressors)
_ml("LinearClassifier", *_MODELS, Trait.DECIDES, draw=_linear_classifiers, **_CLASSIFIES)
_ml(
    "SVMRegressor",
    *_MODELS,
    infer=lambda op: (_rows(op), 1),
    draw=lambda d: d.instance(_features(d), n_supports=2, one_class=d.flag(), **_machines(d)),
)
_ml(
    "SVMClassifier",
    *_MODELS,
    Trait.DECIDES,
    dtype=_label_dtype,
    infer=lambda op: [(_rows(op),), (_rows(op), unknown())],  # a score for each class, or for each pair
    draw=_support_classifiers,
)

_BRANCHES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ")


def _forest(d: Draw, prefix: str, targets: int) -> dict[str, Any]:
    """Trees of five nodes, of which 0 and 2 branch."""
    trees = d.between(1, 3)
    leaves = [
        (tree, node, target) for tree in range(trees) for node in (1, 3, 4) for target in range(targets)
    ]
    floats = {
        "nodes_values": [d.one_of(0.0, 0.5, -1.0) for _ in range(5 * trees)],
        "nodes_hitrates": [1.0] * 5 * trees,
        f"{prefix}_weights": _numbers(d, len(leaves)),
        "base_values": _numbers(d, targets),
    }
    as_tensors = d.has("nodes_values_as_tensor") and d.chance(0.3)
    return {
        "nodes_treeids": [tree for tree in range(trees) for _ in range(5)],
        "nodes_nodeids": [*range(5)] * trees,
        "nodes_modes": [d.one_of(*_BRANCHES) if node in (0, 2) else "LEAF" for node in [*range(5)] * trees],
        "nodes_featureids": d.several(5 * trees, 0, _FEATURES - 1),
        "nodes_truenodeids": [1, 0, 3, 0, 0] * trees,
        "nodes_falsenodeids": [2, 0, 4, 0, 0] * trees,
        "nodes_missing_value_tracks_true": d.maybe(d.several(5 * trees, 0, 1)),
        **dict(
            zip(
                (f"{prefix}_treeids", f"{prefix}_nodeids", f"{prefix}_ids"),
                zip(*leaves, strict=True),
                strict=True,
            )
        ),
        **(
            {f"{name}_as_tensor": Tensor.of(items, FLOAT) for name, items in floats.items()}
            if as_tensors
            else floats
        ),
        "post_transform": _transform(d) if targets > 1 else None,
    }


def _tree_features(d: Draw) -> Any:
    return d.values((d.between(1, 6), _FEATURES), FLOAT)


def _tree_regressors(d: Draw) -> Instance:
    targets, aggregate = d.between(1, 2), d.option("aggregate_function", "SUM", "AVERAGE", "MIN", "MAX")
    return d.instance(
        _tree_features(d), n_targets=targets, aggregate_function=aggregate, **_forest(d, "target", targets)
    )


def _tree_ensembles(d: Draw) -> Instance:
    trees, targets = d.between(1, 3), d.between(1, 2)
    modes = d.several(2 * trees, 0, 6)
    members = [each for mode in modes if mode == 6 for each in (0.0, 1.0, np.nan)]
    return d.instance(
        _tree_features(d),
        tree_roots=[2 * tree for tree in range(trees)],
        nodes_modes=Tensor.of(modes, UINT8),
        nodes_featureids=d.several(2 * trees, 0, _FEATURES - 1),
        nodes_splits=Tensor.of([d.one_of(0.0, 0.5, -1.0) for _ in modes], FLOAT),
        nodes_trueleafs=[1, 1] * trees,
        nodes_truenodeids=[3 * tree + leaf for tree in range(trees) for leaf in (0, 1)],
        nodes_falseleafs=[0, 1] * trees,
        nodes_falsenodeids=[each for tree in range(trees) for each in (2 * tree + 1, 3 * tree + 2)],
        nodes_missing_value_tracks_true=d.maybe(d.several(2 * trees, 0, 1)),
        nodes_hitrates=d.maybe(Tensor.of([1] * len(modes), FLOAT)),
        membership_values=Tensor.of(members, FLOAT) if members else None,
        leaf_targetids=d.several(3 * trees, 0, targets - 1),
        leaf_weights=Tensor.of(_numbers(d, 3 * trees), FLOAT),
        n_targets=targets,
        aggregate_function=d.option("aggregate_function", 0, 1, 2, 3),
        post_transform=d.option("post_transform", 0, 1, 2) if targets > 1 else None,
    )


_TREES = (Trait.DECIDES, Trait.CANCELS)
_REGRESSES: dict[str, Any] = {"infer": lambda op: (_rows(op), op.attr("n_targets") or unknown())}
_ml("TreeEnsemble", *_TREES, draw=_tree_ensembles, **_REGRESSES)
_ml("TreeEnsembleRegressor", *_TREES, draw=_tree_regressors, **_REGRESSES)
_ml(
    "TreeEnsembleClassifier",
    *_TREES,
    draw=lambda d: d.instance(
        _tree_features(d), results=2, **_labels(d, 3, "classlabels_int64s"), **_forest(d, "class", 3)
    ),
    **_CLASSIFIES,
)
