"""Models just outside what a rule is for. The rows are as in guard_table.py."""

from guard_table import Narrow
from limit_table import EMPTY, GRAMS, IMAGE, ML, MS, QKV, ROWS, because, forest, node, resize
from rule_table import LOOP, QDQ
from small_targets import limiting

# So long that a table has to be declined before it is made.
HUGE, TABLE = 40_000_000, {"reason": "more than 4,194,304 elements"}
TEXT, MASKS = "string[2] x, string[2] z", "bool[2] x, bool[2] z"
FINITE = {"assume": ["finite", "no-signed-zeros"]}
MANY = because("the model's loops")
STEPS = " ".join(f"t{i + 1}=Sin(t{i})" for i in range(400))
LONG_LOOP = f"body=l(int64 i, bool go, t0)=>(bool on, t400){{on=Identity(go) {STEPS}}}"
LONG_SCAN = f"y=Scan<num_scan_inputs=1,body=l(t0)=>(t400){{{STEPS}}}>"
SCANNING = "body=l(int64 i, bool go, s)=>(bool on, t, u){on=Identity(go) t=Add(s,x) u=Neg(t)}"
UNEVEN = "then_branch=t()=>(a){a=Neg(x)},else_branch=e()=>(b){b=Concat<axis=0>(x,x)}"
GROWING = "body=l(int64 i, bool go, s)=>(bool on, t){on=Identity(go) t=Concat<axis=0>(x,x)}"
COUNTED = "float[1] x, int64 n"
CUBE, RANK_4 = "float[1,1,4,4,4] x", {"target": Narrow(max_rank=4)}
NORM = "c=Conv(x,W(2,1,1,1)) y{}=BatchNormalization{}(c,W({size}),W({size}),W({size}),W({size}))"
TREE = {
    "nodes_featureids": "[0]", "nodes_modes": "uint8[1] {0}", "nodes_splits": "float[1] {0.5}", "nodes_truenodeids": "[0]",
    "nodes_trueleafs": "[1]", "nodes_falsenodeids": "[1]", "nodes_falseleafs": "[1]", "tree_roots": "[0]",
    "leaf_targetids": "[0,0]", "leaf_weights": "float[2] {1,2}", "n_targets": 1,
}  # fmt: skip


def within(codes, limits, **options):
    return {"target": limiting(codes, limits), **options}


OUTSIDE = {
    "known_sequence": [
        ("float[2] x, int64 i", "s=SequenceConstruct(x,x) y=SequenceAt(s,i)", {"silent": True}),
        ("", "s=SequenceEmpty() y=ConcatFromSequence<axis=0>(s)", {"silent": True}),
    ],
    "batch_norm_into_conv": [(IMAGE, NORM.format("", "<spatial=0>", size="2,4,4"), {"opset": 7}), (IMAGE, "c=Conv(x,W(2,1,1,1)) y=BatchNormalization<training_mode=1>(c,k,k,k,k)", {"constants": "float[2] k = {1,2}", "silent": True})],
    "matmul_add_as_gemm": [("int32[2,2] x, int32[2] z", "m=MatMul(x,x) y=Add(m,z)", {}), (ROWS, "m=MatMul(x,x) y=Add(m,W(2))", {"outputs": "y,m"})],
    "gemm_between_reshapes": [("float[2,3,4] x", "r=Reshape(x,[6,4]) g=Gemm(r,W(4,5),W(6,5)) y=Reshape(g,[2,3,5])", {}), ("float[2,3,4] x", "r=Reshape(x,[6,4]) g=Gemm(r,W(4,5)) y=Reshape(g,[2,3,5])", {"outputs": "y,g"})],
    "equality_from_order": [(inputs, "y=Equal(x,z)", {"silent": True}) for inputs in (TEXT, MASKS)],
    "equality_from_weak_order": [(inputs, "y=Equal(x,z)", {"silent": True}) for inputs in (TEXT, MASKS)],
    "where_as_blend": [(f"bool[2] c, {inputs}", "y=Where(c,x,z)", {"silent": True}) for inputs in (TEXT, MASKS)],
    "power_from_logarithm": [("int32[2] x", "y=Pow(x,x)", {"silent": True}), ("float[2] x, int32[2] z", "y=Pow(x,z)", {"silent": True})],
    "modulo_by_long_division": [("int32[2] x", "y=Mod<fmod=1>(x,x)", {"silent": True})],
    "erf_as_polynomial": [("int32[2] x", "y=Erf(x)", because("for floats", opset=9))],
    "batch_norm_in_training": [(IMAGE, NORM.format("", "<training_mode=1>", size=2), because("three results"))],
    "mean_as_global_pool": [("int32[2,2] x", "y=ReduceMean(x)", {"silent": True}), (ROWS, "y=ReduceMean(x,[0])", {"silent": True})],
    "top_by_sorting": [("float[5000000] x", "y,i=TopK(x,[5000000])", TABLE)],
    "constant_product_as_conv": [("float[2,2] x", "y=Gemm<alpha=2.0>(x,k)", {"target": "dla", "silent": True, "constants": "float[2,2] k = {1,2,3,4}"})],
    "matmul_in_blocks": [("float[4] x", "y=MatMul(x,W(4,4))", within("MatMul", "sizes.A.-1 = { max = 2 }", silent=True))],
    "convolution_as_matmul": [("float[1,1,2000000] x, float[1,1,1000000] w", "y=Conv(x,w)", TABLE)],
    "columns_folded_back": [("float[1,1,2] x", f"y=Col2Im<strides=[{HUGE - 1}]>(x,[{HUGE}],[1])", TABLE)],
    "unpool_by_comparing": [
        ("float[0,1,4] x", "p,i=MaxPool<kernel_shape=[2],strides=[2]>(x) y=MaxUnpool<kernel_shape=[2],strides=[2]>(p,i)", because("the tensor is empty")),
        ("float[1,1,7000,7000] x", "p,i=MaxPool<kernel_shape=[2,2],strides=[2,2]>(x) y=MaxUnpool<kernel_shape=[2,2],strides=[2,2]>(p,i)", TABLE),
    ],
    "gather_by_bisection": [("float[3000000000] x, int64[1] i", "y=Gather(x,i)", because("is the limit"))],
    "gather_as_product": [("float[0] x, int64[1] i", "y=Gather(x,i)", because("the axis is empty", **FINITE))],
    "nearest_as_gather": [
        resize({"silent": True}, mode='"linear"', coordinate_transformation_mode='"asymmetric"'),
        (IMAGE, "y=Resize(x,,s)", because("disagree", constants="float[4] s = {1,1,1.1,1}")),
    ],
    "interpolation_as_gathers": [resize({"reason": "a table"}, f"float[1,1,1,{HUGE}] x", "x,,,[1,1,1,2]", mode='"linear"', antialias=1)],
    "spectrogram_as_frames": [("float[1,2000000,1] x", "y=STFT(x,@1,,@1000000)", TABLE)],
    "triangle_as_mask": [("float[9000,9000] x", "y=Trilu(x)", because("its mask"))],
    "expand_as_gather": [("float[1] x", f"y=Expand(x,[{HUGE}])", TABLE)],
    "concat_in_halves": [(ROWS, "y=Concat<axis=1>(x,x,x)", within("Concat", "attributes.axis = 0"))],
    "concat_as_choices": [("float[0] x", "y=Concat<axis=0>(x,x)", EMPTY), (f"float[{HUGE}] x", "y=Concat<axis=0>(x,x)", TABLE)],
    "crop_before_padding": [(ROWS, f"y=Pad(x,{pads})", {"silent": True}) for pads in ("[0,1,0,1]", "[0,-3,0,4]")],
    "one_hot_as_comparison": [("int64[2] x, int64 n", f"y=OneHot(x,{depth},W(2))", because("its depth")) for depth in ("n", f"@{HUGE}")],
    "constant_scatter_as_gather": [
        (f"float[{HUGE}] x, float[1] u", "y=ScatterElements(x,[0],u)", TABLE),
        ("float[2] x, float[1,2] u", "y=ScatterND(x,i,u)", because("tuples are empty", constants="int64[1,0] i = {}")),
    ],
    "one_hot_encoder_as_comparison": [("string[2] x", f"y={ML}OneHotEncoder<cats_int64s=[1,2]>(x)", because("is text"))],
    "n_grams_by_comparing": [("int64[5000000] x", node("TfIdfVectorizer", GRAMS), TABLE)],
    "linear_regressor_as_matmul": [(ROWS, f"y={ML}LinearRegressor<coefficients=[1.0,2.0,3.0]>(x)", because("do not fit"))],
    "linear_classifier_as_matmul": [(ROWS, f'y,z={ML}LinearClassifier<coefficients=[1.0,2.0,3.0,4.0],intercepts=[0.0,0.0],classlabels_strings=["a","b"]>(x)', because("are text"))],
    "tree_ensemble_as_gathers": [(ROWS, node(f"{ML}TreeEnsemble", TREE, aggregate_function=7), because("a setting", ml=5))],
    "tree_regressor_as_gathers": [forest("its votes", target_weights="[1.0]")],
    "simplified_norm_as_standard": [(ROWS, "y=SimplifiedLayerNormalization(x,W(2))", {"silent": True})],
    "fused_conv_taken_apart": [(IMAGE, f'y={MS}FusedConv<activation="Clip">(x,W(1,1,1,1))', because("the settings"))],
    "grouped_attention_spelled_out": [(f"{QKV}, int32 t", f"y,a,b={MS}GroupQueryAttention<num_heads=1,kv_num_heads=1>(q,k,k,,,s,t)", because("its total length"))],
    "packed_gather_as_gathers": [("int4[4,16] x, int64[1] i", f"y={MS}GatherBlockQuantized<block_size=16>(x,i,W(4,1))", because("not in bytes"))],
    "merge_elementwise_axes": [("float[7,7,7] x", "y=Add(x,x)", {"target": Narrow(max_rank=2, max_dim=8)})],
    "merge_around_axis": [("float[7,7,7,7] x", "y=Softmax<axis=1>(x)", because("do not fit", target=Narrow(max_rank=3, max_dim=8)))],
    "branch_along_axis": [("float[300,300,300] x", "y=Relu(x)", because("no axis of", target=Narrow(max_rank=2)))],
    "halve_a_long_axis": [("float[2,8] x", "y=Softmax(x)", within("Softmax", "sizes.input.-1 = { max = 4 }", silent=True))],
    "three_dimensions_as_two": [(CUBE, 'y=Conv<auto_pad="SAME_UPPER">(x,W(1,1,3,3,3))', RANK_4 | {"silent": True})],
    "pool_depth_separately": [(CUBE, "y,i=MaxPool<kernel_shape=[2,2,2]>(x)", RANK_4 | {"silent": True, "outputs": "y,i"}), (IMAGE, "y=MaxPool<kernel_shape=[2,2]>(x)", {"target": Narrow(max_rank=3), "silent": True})],
    "unroll_loop": [("float[1] x", f"y=Loop<{LONG_LOOP}>(@500,,x)", MANY)],
    "unroll_bounded_loop": [
        (COUNTED, f"y=Loop<{LONG_LOOP}>(n,,x)", MANY | {"ranges": {"n": (0, 500)}}),
        (COUNTED, f"z,y=Loop<{SCANNING}>(n,,x)", {"ranges": {"n": (0, 3)}, "silent": True}),
        (COUNTED, f"y=Loop<{GROWING}>(n,,x)", because("changes shape", ranges={"n": (0, 3)})),
        ("float[1] x, bool go0", f'y=Loop<{LOOP}>("",go0,x)', {"silent": True}),
    ],
    "unroll_batched_scan": [("float[1,500,1] x", f'{LONG_SCAN}("",x)', MANY | {"opset": 8})],
    "if_as_where": [("float[1] x", f"c=Less(x,x) y=If<{UNEVEN}>(c)", because("different shapes"))],
    "reshape_through_padded_rows": [("float[1,1,5000005,3] x", "y=Reshape(x,[1,1,3000003,5])", within("Reshape", 'unless = "data.rank > 0"', **TABLE))],
    "widen_before_reshape": [(f"{ROWS}, float[2,2] z", "c=Less(x,z) r=Reshape(c,[4]) y=Cast<to=11>(r)", {"target": "dla"})],
    "sign_from_ramps": [("int32[2] x", "y=Sign(x)", because("wrap around"))],
    "weights_outside_the_group": [("int8[2,2] x", "a=DequantizeLinear(x,#0.5) y=LeakyRelu(a)", {"target": "qnn", "silent": True})],
    "unroll_scan": [("float[500,1] x", f"{LONG_SCAN}(x)", MANY)],
    "bias_of_zeros": [(IMAGE, "y=Conv<strides=[2,2]>(x,W(1,1,1,1))", within("Conv", "attributes.strides = 1"))],
    "reduce_a_unit_axis_too": [(ROWS, "y=ReduceSum(x,[0])", within("ReduceSum", "attributes.keepdims = 0"))],
    "cast_as_lookup": [("int8[2] x", "y=Cast<to=1>(x)", {"silent": True}), ("int32[2] x", "y=Cast<to=1>(x)", because("too many", ranges={"x": (0, 1 << 20)}))],
    "cast_as_dequantize": [(ROWS, "y=Cast<to=10>(x)", {"silent": True})],
    "group_as_quantized_product": [
        ("int8[2,2] x", "a=DequantizeLinear<axis=1>(x,W(2)) b=DequantizeLinear(x,step,zp) m=MatMul(a,b) y=QuantizeLinear(m,step,zp)", QDQ | because("another axis"))
    ],
}  # fmt: skip
