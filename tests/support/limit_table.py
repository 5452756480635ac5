"""Models that rules decline as too large, empty or malformed. The rows are as in guard_table.py."""

from small_targets import limiting

LONG = 5_000_000
TABLE, ROOM, EMPTY = {"reason": "a table of"}, {"reason": "needs a tensor of"}, {"reason": "empty"}
UNGROUPED = {"target": limiting("Conv", "attributes.group = 1")}
ML, MS = "ai.onnx.ml.", "com.microsoft."
IMAGE, ROWS = "float[1,1,4,4] x", "float[2,2] x"
STUMP = {
    "nodes_treeids": "[0,0,0]", "nodes_nodeids": "[0,1,2]", "nodes_featureids": "[0,0,0]", "nodes_values": "[0.5,0.0,0.0]",
    "nodes_modes": '["BRANCH_LEQ","LEAF","LEAF"]', "nodes_truenodeids": "[1,0,0]", "nodes_falsenodeids": "[2,0,0]",
}  # fmt: skip
REGRESSOR = STUMP | {
    "n_targets": 1,
    "target_treeids": "[0,0]",
    "target_nodeids": "[1,2]",
    "target_ids": "[0,0]",
    "target_weights": "[1.0,2.0]",
}
CLASSIFIER = STUMP | {
    "classlabels_int64s": "[0,1]",
    "class_treeids": "[0,0]",
    "class_nodeids": "[1,2]",
    "class_ids": "[0,1]",
    "class_weights": "[1.0,2.0]",
}
GRAMS = {
    "max_gram_length": 1,
    "min_gram_length": 1,
    "max_skip_count": 0,
    "mode": '"TFIDF"',
    "ngram_counts": "[0]",
    "ngram_indexes": "[0,1]",
    "pool_int64s": "[3,4]",
}
QKV = "float[1,2,16] q, float[1,2,16] k, int32[1] s"
PACKED = {"K": 32, "N": 1, "bits": 4, "block_size": 16}


def because(reason, **options):
    return {"reason": reason, **options}


def node(code, settings, operands="x", results="y", **changes):
    return f"{results}={code}<{','.join(f'{name}={item}' for name, item in (settings | changes).items())}>({operands})"


def forest(reason, inputs=ROWS, **changes):
    return inputs, node(f"{ML}TreeEnsembleRegressor", REGRESSOR, **changes), because(reason)


def grams(reason, **changes):
    return "int64[4] x", node("TfIdfVectorizer", GRAMS, **changes), because(reason)


def grouped(reason, more="", inputs=QKV, total=2, **changes):
    body = node(
        f"{MS}GroupQueryAttention",
        {"num_heads": 1, "kv_num_heads": 1},
        f"q,k,k,,,s,t{more}",
        "y,a,b",
        **changes,
    )
    return inputs, body, because(reason, constants=f"int32 t = {{{total}}}")


def packed(reason, operands="x,w,W(2)", inputs="float[1,32] x, uint8[1,2,8] w", constants="", **changes):
    return inputs, node(f"{MS}MatMulNBits", PACKED, operands, **changes), because(reason, constants=constants)


def resize(options, inputs=IMAGE, operands="x,,,[1,1,8,8]", **settings):
    return inputs, node("Resize", {"mode": '"nearest"'}, operands, **settings), options


BEYOND = {
    "three_dimensions_as_two": [("float[1,1,300,1,1] x", "y=Conv(x,W(1,1,299,1,1))", because("more than"))],
    "top_by_sorting": [
        ("float[4] x", "y,i=TopK(x,[0])", because("picks nothing")),
        (f"float[{2 * LONG}] x", f"y,i=TopK(x,[{LONG}])", TABLE),
    ],
    "sum_as_mean": [("float16[70000] x", "y=ReduceSum(x)", because("does not fit"))],
    "determinant_by_elimination": [("float[0,2,2] x", "y=Det(x)", because("only 1"))],
    "columns_folded_back": [
        ("float[0,4,9] x", "y=Col2Im(x,[4,4],[2,2])", EMPTY),
        (f"float[1,2,{LONG - 1}] x", f"y=Col2Im(x,[{LONG}],[2])", TABLE),
    ],
    "groups_as_branches": [("float[1,600,2,2] x", "y=Conv<group=600>(x,W(600,1,1,1))", because("more than", **UNGROUPED))],
    "groups_as_zeros": [("float[1,3000,2,2] x", "y=Conv<group=3000>(x,W(3000,1,1,1))", because("weights of more", assume=["finite"], **UNGROUPED))],
    "pool_with_separate_padding": [(IMAGE, "y=AveragePool<kernel_shape=[1,1],pads=[1,1,1,1]>(x)", because("all padding"))],
    "max_pool_as_reduction": [(IMAGE, "y=MaxPool<kernel_shape=[1,1],pads=[1,1,1,1]>(x)", because("all padding"))],
    "max_pool_positions": [(f"float[1,1,{LONG}] x", "z,y=MaxPool<kernel_shape=[1],strides=[999],storage_order=1>(x)", TABLE)],
    "unpool_by_comparing": [
        ("float[0,1,2] x, int64[0,1,2] i", "y=MaxUnpool<kernel_shape=[2]>(x,i)", EMPTY),
        ("float[1,1,2] x, int64[1,1,2] i", f"y=MaxUnpool<kernel_shape=[{LONG}]>(x,i)", TABLE),
    ],
    "scatter_rows_by_comparing": [
        ("float[3] x, int64[0,1] i, float[0] u", "y=ScatterND(x,i,u)", EMPTY),
        (f"float[{LONG}] x, int64[1,1] i, float[1] u", "y=ScatterND(x,i,u)", TABLE),
        ("bool[3] x, int64[1,1] i, bool[1] u", 'y=ScatterND<reduction="add">(x,i,u)', because("its reduction")),
    ],
    "scattered_mean_from_sums": [("int64[3] x, int64[2] u", 'y=ScatterElements<reduction="mean">(x,[1,1],u)', {"opset": 29} | because("its sums"))],
    "scatter_elements_by_comparing": [("float[3] x, int64[0] i, float[0] u", "y=ScatterElements(x,i,u)", EMPTY)],
    "constant_scatter_as_gather": [(f"float[{LONG}] x, float[1] u", "y=ScatterND(x,i,u)", {"constants": "int64[1,1] i = {0}"} | TABLE)],
    "cache_update_as_choice": [("float[1,4,0] x, float[1,1,0] u, int64[1] i", "y=TensorScatter(x,u,i)", {"opset": 24} | EMPTY)],
    "average_pool_as_conv": [("float[1,5000,32,32] x", "y=AveragePool<kernel_shape=[32,32]>(x)", because("weights of more"))],
    "global_pool_as_one_window": [(ROWS, "y=GlobalMaxPool(x)", because("no image"))],
    "nearest_as_gather": [
        resize({}, mode='"linear"'),
        resize(EMPTY, "float[1,1,0,4] x"),
        resize(because("two ends"), operands="x,W(3),,[1,1,8,8]", coordinate_transformation_mode='"tf_crop_and_resize"'),
    ],
    "interpolation_as_gathers": [
        resize(TABLE, operands=f"x,,,[1,1,4,{LONG}]", mode='"linear"'),
        resize(because("its mode"), mode='"bilinear"'),
    ],
    "interpolation_as_products": [resize(TABLE | {"assume": ["finite"]}, "float[1,1,4,3000] x", "x,,,[1,1,4,6000]", mode='"linear"')],
    "grid_sample_as_gather": [
        ("float[1,1,50000,50000] x, float[1,2,2,2] g", "y=GridSample(x,g)", because("the image is")),
    ],
    "affine_grid_as_sums": [
        ("float[1,2,3] x", "y=AffineGrid<align_corners=1>(x,[1,1,1,4])", because("two corners")),
        ("float[1,2,3] x", f"y=AffineGrid(x,[1,1,2,{LONG}])", TABLE),
    ],
    "roi_pool_as_masks": [("float[1,512,99,99] x, float[99,5] r", "y=MaxRoiPool<pooled_shape=[2,2]>(x,r)", ROOM)],
    "fourier_as_products": [("float[0,4,1] x", "y=DFT(x)", EMPTY), ("float[1,4099,1] x", "y=DFT(x)", TABLE)],
    "spectrogram_as_conv": [("float[0,8,1] x", "y=STFT(x,@2,,@4)", EMPTY)],
    "spectrogram_as_frames": [(f"float[1,{LONG},1] x", "y=STFT(x,@1,,@4)", TABLE)],
    "expand_by_doubling": [("float[1,0] x", "y=Expand(x,[2,0])", EMPTY)],
    "expand_as_gather": [("float[1] x", f"y=Expand(x,[{LONG}])", TABLE)],
    "concat_as_choices": [(f"float[{LONG}] x", "y=Concat<axis=0>(x,x)", TABLE)],
    "reversal_as_gather": [("float[0,2] x, int64[2] n", "y=ReverseSequence(x,n)", because("no steps"))],
    "dropout_keeps_all": [(ROWS, "z,y=Dropout(x)", because("before opset 12", opset=10))],
    "gather_as_product": [
        (f"float[{LONG}] x, int64[1] i", "y=Gather(x,i)", TABLE | {"ranges": {"x": (0, 1)}}),
        ("float[20000] x, int64[20000] i", "y=Gather(x,i)", ROOM | {"ranges": {"x": (0, 1)}}),
    ],
    "weights_as_floats": [
        ("", "y=DequantizeLinear(k,#2)", because("not made of integers", constants="float8e4m3fn[1] k = {1}")),
        ("", "y=DequantizeLinear<axis=0>(k,W(2),z)", because("one zero point", constants="int8[2] k = {1,2}, int8[3] z = {0,0,0}")),
    ],
    "dynamic_quantize_as_arithmetic": [("float[0] x", "y,s,z=DynamicQuantizeLinear(x)", EMPTY)],
    "cast_as_dequantize": [(f"{dtype}[2] x", "y=Cast<to=1>(x)", because(why)) for dtype, why in (("int4", "no quantizer"), ("int32", ""))],
    "normalizer_spelled_out": [
        ("float[2,2,2] x", f'y={ML}Normalizer<norm="L1">(x)', because("is not a t")),
    ],
    "one_hot_encoder_as_comparison": [
        (ROWS, f"y={ML}OneHotEncoder<cats_int64s=[1,1]>(x)", because("it has no ca")),
        (ROWS, f"y={ML}OneHotEncoder<cats_int64s=[1,16777217]>(x)", {}),
    ],
    "feature_vectorizer_as_concat": [(ROWS, f"y={ML}FeatureVectorizer<inputdimensions=[2]>(x,x)", because("one width"))],
    "label_encoder_as_lookup": [
        ("int64[2] x", f"y={ML}LabelEncoder<keys_int64s=[1,1],values_int64s=[2,3]>(x)", because("it has")),
        (ROWS, f"y={ML}LabelEncoder<keys_floats=[1.0,nan],values_int64s=[2,3]>(x)", because("in this version")),
    ],
    "n_grams_by_comparing": [
        grams("share a result", ngram_indexes="[0,0]"),
        grams("an n-gram is in", pool_int64s="[3,3]"),
        grams("runtimes disagree", ngram_indexes="[1,0]", weights="[1.0,2.0]"),
    ],
    "linear_regressor_as_matmul": [
        (ROWS, f"y={ML}LinearRegressor<coefficients=[1.0,2.0],{more}>(x)", because(why))
        for more, why in (("intercepts=[1.0,2.0]", "its int"), ('post_transform="PROBIT"', "approximate"), ('post_transform="LOGISTIC"', "disagree"))
    ],
    "linear_classifier_as_matmul": [
        (ROWS, f"y,z={ML}LinearClassifier<coefficients=[1.0,2.0],intercepts=[0.0],{more}>(x)", because(why))
        for more, why in (("classlabels_ints=[1,2,3]", "do not fit"), ('classlabels_ints=[1,2],post_transform="SOFTMAX"', "disagree"))
    ],
    "tree_regressor_as_gathers": [
        forest("no targets", n_targets=0),
        forest("it h", nodes_modes='["OTHER","LEAF","LEAF"]'),
        forest("base values", base_values="[1.0,2.0]"),
        forest("a vote is for", target_ids="[0,1]"),
        forest("a table of", n_targets=LONG),
        forest("", "int64[2,2] x"),
        forest("its lists d", nodes_values="[0.5]"),
        forest("", nodes_featureids="[7,0,0]"),
        forest("a cycle", nodes_truenodeids="[0,0,0]"),
    ],
    "tree_classifier_as_gathers": [(ROWS, node(f"{ML}TreeEnsembleClassifier", CLASSIFIER, results="y,z"), because("disagree on two"))],
    "simplified_norm_as_standard": [(ROWS, "y=SimplifiedLayerNormalization(x,W(2))", {"opset": 22})],
    "fused_conv_taken_apart": [
        (IMAGE, f'y={MS}FusedConv<activation="{name}">(x,W(1,1,1,1))', because(why)) for name, why in (("Cube", "is unknown"), ("Clip", "it"))
    ],
    "rotary_embedding_spelled_out": [
        ("float[1,1,2,8] x, int64[1,2] p", f"y={MS}RotaryEmbedding<rotary_embedding_dim={turned}>(x,p,W(4,{n}),W(4,{n}))", because(why))
        for turned, n, why in ((4, 4, "that it turns"), (0, 2, "its heads"), (16, 8, "its heads"))
    ],
    "attention_spelled_out": [
        ("float[1,3000,2] x", f"y={MS}Attention<num_heads=1,unidirectional=1>(x,W(2,6))", TABLE),
        ("float[1,2,2] x, int32[5] m", f"y={MS}Attention<num_heads=1>(x,W(2,6),,m)", because("neither one")),
    ],
    "multi_head_attention_spelled_out": [
        ("float[1,2,1,3,4] x", f"y={MS}MultiHeadAttention<num_heads=1>(x,x,x)", because("packed")),
        ("float[1,2,4] x, float[1,3,4] k", f"y={MS}MultiHeadAttention<num_heads=1,unidirectional=1>(x,k,k)", because("causal cross")),
    ],
    "grouped_attention_spelled_out": [
        grouped("too short", total=1),
        grouped("positions of a prompt", ",W(4,8),W(4,8),p", f"{QKV}, int64[1,2] p", do_rotary=1),
        grouped("window of 0", local_window_size=0),
    ],
    "packed_matmul_as_dequantize": [
        packed("not in the order", "x,w,W(2),,g", "float[1,32] x, uint8[1,2,8] w, int32[32] g"),
        packed("3 bits", inputs="float[1,32] x, uint8[1,2,6] w", bits=3),
        packed("do not fit its blocks", "x,w,W(3)"),
    ],
    "packed_gather_as_gathers": [
        ("uint8[16,2] x, int64[1] i", f"y={MS}GatherBlockQuantized<block_size=16,bits=8,quantize_axis=0>(x,i,W(1,2))", because("the axis that it gathers")),
        ("uint8[2,16] x", f"y={MS}GatherBlockQuantized<block_size=16,bits=8>(x,[2],W(2,1))", because("outside the table")),
    ],
    "integer_matmul_to_float_spelled_out": [
        ("uint8[2,2] x", f"y={MS}MatMulIntegerToFloat(x,x,W(2),#1)", because("more than one scale"))
    ],
    "quantized_pool_as_group": [
        ("uint8[1,1,3,3] x, uint8 z", f"y={MS}QLinearAveragePool<kernel_shape=[2,2],ceil_mode=1,count_include_pad=1>(x,#1,z,#1,z)", because("overhangs"))
    ],
    "quantized_product_as_group": [
        ("uint8[2,2,2] x, uint8 z", "y=QLinearMatMul(x,W(2,2,1),z,x,#1,z,#1,z)", because("each row of each matrix"))
    ],
    "power_from_logarithm": [("int32[2] x", "y=Pow(x,x)", {})],
    "equality_from_order": [("string[2] x", "y=Equal(x,x)", {})],
    "channels_in_halves": [
        ("float[1,8,2,2] x", "y=Conv<group=2>(x,W(2,4,1,1))", {"target": limiting("Conv", "sizes.X = { 1 = [1, 4] }")})
    ],
}  # fmt: skip
