"""The values that an attribute may have, where a schema says so only in prose."""

from __future__ import annotations

from .errors import InputError
from .graph import Op

# Some kernels take any other number for true, and some for false.
_FLAGS = frozenset(
    """align_corners allowzero antialias ceil_mode center_point_box channels_last count_include_pad detect_negative
    detect_positive do_rotary exclude_outside exclusive fmod input_forget interleaved inverse is_causal keepdims largest
    layout linear_before_reset noop_with_empty_axes onesided periodic reverse rotary_interleaved saturate select_last_index
    sorted storage_order training_mode transA transB transBatchA transBatchB unidirectional upper""".split()
)
_ANY_NUMBER_IS_TRUE = ("Gemm", "GroupedMatMul")  # the standard says so
_POOLS = "AveragePool Conv ConvInteger ConvTranspose LpPool MaxPool QLinearConv"
_PREDICTORS = (
    "LinearClassifier LinearRegressor SVMClassifier SVMRegressor TreeEnsembleClassifier TreeEnsembleRegressor"
)
_COORDINATES = """half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric tf_half_pixel_for_nn
    tf_crop_and_resize"""
# Kernels disagree on which word a misspelt one stands for. The words are those of any version of the op.
_WORDS = {
    (code, name): tuple(words.split())
    for codes, name, words in (
        (_POOLS, "auto_pad", "NOTSET SAME_UPPER SAME_LOWER VALID"),
        (_PREDICTORS, "post_transform", "NONE SOFTMAX LOGISTIC SOFTMAX_ZERO PROBIT"),
        ("BitShift", "direction", "LEFT RIGHT"),
        ("Cast CastLike", "round_mode", "up down nearest"),
        ("DepthToSpace SpaceToDepth", "mode", "DCR CRD"),
        ("GRU LSTM RNN", "direction", "forward reverse bidirectional"),
        ("Gelu GeGLU", "approximate", "none tanh"),
        ("GridSample", "mode", "nearest linear cubic bilinear bicubic"),
        ("GridSample", "padding_mode", "zeros border reflection"),
        ("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", "reduction", "none sum mean"),
        ("Normalizer", "norm", "MAX L1 L2"),
        ("Pad", "mode", "constant reflect edge wrap"),
        ("Resize Upsample", "mode", "nearest linear cubic bilinear"),
        ("Resize", "coordinate_transformation_mode", _COORDINATES),
        ("Resize", "keep_aspect_ratio_policy", "stretch not_larger not_smaller"),
        ("Resize", "nearest_mode", "round_prefer_floor round_prefer_ceil floor ceil"),
        ("RoiAlign", "coordinate_transformation_mode", "half_pixel output_half_pixel"),
        ("RoiAlign", "mode", "avg max"),
        ("SVMClassifier SVMRegressor", "kernel_type", "LINEAR POLY RBF SIGMOID"),
        ("ScatterElements ScatterND", "reduction", "none add mul max min mean"),
        ("TensorScatter", "mode", "linear circular"),
        ("TfIdfVectorizer", "mode", "TF IDF TFIDF"),
        ("TreeEnsembleRegressor", "aggregate_function", "AVERAGE SUM MIN MAX"),
    )
    for code in codes.split()
}


def check_attributes(op: Op) -> None:
    """Raises InputError if an attribute is missing or means nothing."""
    for name in op.kind.required_attributes:
        if name not in op.attrs:
            raise InputError(f"its attribute {name!r} is missing")
    for name in op.attrs:
        item = op.attrs[name]
        is_flag = name in _FLAGS and op.code not in _ANY_NUMBER_IS_TRUE
        if is_flag and isinstance(item, int) and item not in (0, 1):
            raise InputError(f"its attribute {name!r} is {item}, but has to be 0 or 1")
        # A runtime may cut it to 32 bits.
        if name == "axis" and isinstance(item, int) and abs(item) >= 1 << 31:
            raise InputError(f"no tensor has an axis {item}")
        words = _WORDS.get((op.kind.type, name)) if op.kind.version <= op.definition.version else None
        # Exporters write an empty `auto_pad` for NOTSET.
        if words and item not in words and (item or name != "auto_pad"):
            raise InputError(f"its attribute {name!r} is {item!r}, but has to be one of {', '.join(words)}")
