import importlib.util
from importlib.metadata import EntryPoint, EntryPoints

import numpy as np
import onnx
import pytest
from helpers import assert_same, inner_dtypes, lowered, model
from hypothesis import given
from hypothesis import strategies as st
from small_targets import limiting

import onnxlower
from onnxlower import DType, InputError, get_target
from onnxlower.backend import ExecutionError

FACTS = {"assume": ["finite", "no-signed-zeros"]}


def reasons(module, target):
    return " ".join(reason for each in onnxlower.check(module, target).illegal for reason in each.reasons)


def test_dtypes_are_asked_by_role_and_denied_by_default():
    old, new = get_target("ascend-910b"), get_target("ascend-950")
    assert {str(d) for d in old.supported_dtypes("Gather", "data")} == {
        "float16",
        "float32",
        "int16",
        "int32",
    }
    assert new.is_dtype_supported("Gather", "data", DType.INT8) and new.is_dtype_supported(
        "Gather", "indices", DType.INT16
    )
    assert not old.is_dtype_supported("Gather", "indices", DType.INT16)
    assert not new.is_dtype_supported("Gather", "nonsense", DType.FLOAT) and not new.is_dtype_supported(
        "Erf", "input", DType.FLOAT
    )
    assert "Add does not take int8 as A; it takes float32, int16, int32, float16" in reasons(
        model("int8[2] x", "y=Add(x,x)"), old
    )


def test_int16_indices_need_16_bit_data_and_the_950():
    half = model("float16[4,5,3] x, int64[2,6,3] i", "y=GatherElements<axis=1>(x,i)").granting({"i": (-5, 4)})
    narrow = lowered(half, "ascend-950").module
    assert [str(op.operands[1].dtype) for op in narrow.graph.ops if op.code == "onnxlower.FlatGather"] == [
        "int16"
    ]
    reloaded = onnxlower.load(onnxlower.to_proto(narrow)).granting({"i": (-5, 4)})
    assert onnxlower.check(reloaded, "ascend-950").legal and "int16 as indices" in reasons(
        reloaded, "ascend-910b"
    )
    assert "Gather" in lowered(reloaded, "ascend-910b").module.op_counts()
    single = model("float[4,5] x, int64[2,5] i", "y=GatherElements(x,i)")
    assert "int16" not in inner_dtypes(lowered(single, "ascend-950").module)


@given(
    st.lists(st.integers(1, 3), min_size=1, max_size=6),
    st.sampled_from(["Gather", "GatherElements", "GatherND"]),
    st.randoms(),
)
def test_flat_gather_agrees_with_numpy(shape, code, random):
    rng, axis = np.random.default_rng(random.randrange(99)), random.randrange(len(shape))
    data = rng.normal(size=shape).astype(np.float32)
    if code == "GatherND":
        indices = np.stack([rng.integers(-size, size, (2, 3)) for size in shape[: axis + 1]], -1)
        expected = data[tuple(np.moveaxis(indices, -1, 0))]
    elif code == "Gather":
        expected = np.take(data, indices := rng.integers(-shape[axis], shape[axis], (2, 2)), axis)
    else:
        indices = rng.integers(-shape[axis], shape[axis], [random.randint(1, size) for size in shape])
        expected = data[
            tuple(indices if a == axis else each for a, each in enumerate(np.indices(indices.shape)))
        ]
    b = onnxlower.Builder()
    operands = b.input("x", DType.FLOAT, shape), b.input("i", DType.INT64, indices.shape)
    flat = onnxlower.pipeline("lower-gather")(
        b.module({"y": b.op(code, *operands, axis=None if code == "GatherND" else axis)})
    )
    assert [op.input.rank for op in flat.graph.ops if op.code.startswith("Gather")] == [1]
    np.testing.assert_array_equal(onnxlower.execute(flat, {"x": data, "i": indices})[0], expected)


def test_casts_stand_only_at_the_edges_of_a_region():
    module = model("bfloat16[2,3] x", "a=Add(x,x) t=Transpose(a) m=Mul(t,t) y=Sub(m,t)")
    assert onnxlower.lower(module, "onnxruntime").module.op_counts()["Cast"] == 2


def _runs(module):
    feed = {value.name: np.ones(value.shape, value.dtype.numpy) for value in module.graph.inputs}
    try:
        return bool(onnxlower.execute(module, feed))
    except ExecutionError:
        return False


@pytest.mark.parametrize(
    ("inputs", "body", "opset"),
    [
        ("float[1,1,5,5] x", 'y=Conv<auto_pad="SAME_LOWER",dilations=[2,2]>(x,W(1,1,3,3))', 17),
        ("float[N,1,5,5] x", 'y=Conv<auto_pad="SAME_UPPER",dilations=[2,2]>(x,W(1,1,3,3))', 17),
        ("float[1,4,3,3] x", "y=LRN<size=2>(x)", 13),
        ("float[1,4,3] x", "y=LRN<size=3>(x)", 13),
        ("float16[3] x, float16[2] u", 'y=ScatterElements<reduction="mul">(x,[1,1],u)', 18),
        ("double[2,1,2] x, double[1,6,2] w", "y=GRU<hidden_size=2>(x,w,w)", 17),
    ],
)
def test_a_form_that_the_runtime_cannot_run_is_not_legal(inputs, body, opset):
    module = model(inputs, body, opset)
    assert not onnxlower.check(module, "onnxruntime").legal
    result = onnxlower.lower(module, "onnxruntime")
    assert result.report.legal and onnxlower.validate(result.module, result.module, baseline="onnxruntime")


@pytest.mark.parametrize(
    "dtype",
    ["float", "double", "float16", "bfloat16", "int8", "uint8", "int16", "int32", "int64", "uint64", "bool"],
)
def test_the_runtime_handler_agrees_with_loading_a_session(dtype):
    handler, compared = get_target("onnxruntime"), 0
    schemas = [each for each in onnx.defs.get_all_schemas() if not each.domain and 0 < each.min_input < 4]
    for schema in schemas:
        for opset in (13, 21, 28):
            operands = ",".join(
                "c" if each.name == "condition" else "x" for each in schema.inputs[: schema.min_input]
            )
            try:
                module = model(f"{dtype}[2,2,2,2] x, bool[2] c", f"y={schema.name}({operands})", opset)
                onnx.checker.check_model(onnxlower.to_proto(module), full_check=True)
            except (InputError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
                continue
            objections = handler.ask_backend(module)
            if not objections and not _runs(module):
                continue  # the made-up node or its operands may be at fault
            if not objections or "NOT_IMPLEMENTED" in objections[0]:
                assert onnxlower.check(module, handler).legal == (not objections), (
                    schema.name,
                    opset,
                    objections,
                )
                compared += 1
    assert compared > 20


@pytest.mark.parametrize(
    ("inputs", "body", "opset"),
    [
        ("bool[2] c, int16[2] x", "n=Abs(x) y=Where(c,x,n)", 21),
        ("int64[3] x", "y=Relu(x)", 21),
        ("double[3] x", "y=Erf(x)", 21),
        ("float[3] x", "q=QuantizeLinear(x,#0.1) y=DequantizeLinear(q,#0.1)", 28),
        ("float[2,2,3] x", "e=Expm1(x) y=Gemm(e,W(3,2))", 29),
    ],
)
def test_models_that_onnxruntime_cannot_load_are_cured(inputs, body, opset):
    result = lowered(model(inputs, body, opset), "onnxruntime")
    assert get_target("onnxruntime").ask_backend(result.module) == []


def test_a_model_that_loads_keeps_its_ops_and_opset():
    module = model("float16[2,3] x", "a=Softmax(x) y=HardSwish(a)", 14)
    assert onnxlower.lower(module, "onnxruntime").module.same_as(module)


def test_a_chain_of_linear_layers_does_not_transpose_back_and_forth():
    body = "a=MatMul(x,W(8,6)) b=Add(a,W(6)) s=Sigmoid(b) c=Mul(b,s) d=MatMul(c,W(6,6)) e=Add(d,c) y=MatMul(e,W(6,4))"
    counts = lowered(model("float[2,5,8] x", body), "dla").module.op_counts()
    assert (counts["Conv"], counts["Transpose"], counts["Add"]) == (3, 2, 1)


def test_quantized_groups_survive():
    body = """q=QuantizeLinear(x,#0.05,zp) d=DequantizeLinear(q,#0.05,zp) k=DequantizeLinear(w,s) m=MatMul(d,k)
        r=QuantizeLinear(m,#0.1,zp) y=DequantizeLinear(r,#0.1,zp)"""
    module = model(
        "float[2,4,2] x", body, constants="int8 zp={0}, int8[2,3] w={1,2,3,4,5,6}, float[3] s={0.1,0.2,0.3}"
    )
    graph = lowered(module, "dla").module.graph
    (conv,) = (op for op in graph.ops if op.code == "Conv")
    assert [graph.producer(each).code for each in conv.operands] == ["DequantizeLinear"] * 2
    assert graph.producer(conv.operands[1]).attr("axis") == 0
    assert [use.op.code for use in graph.uses(conv.output)] == ["QuantizeLinear"]


def test_adapters_go_to_the_ends_and_can_be_left_to_the_caller():
    module = model("float[2,3] x, int64[3] n", "a=Relu(x) f=Cast<to=1>(n) y=Add(a,f)", outputs="a, y")
    codes = [op.code for op in lowered(module, "dla").module.graph.ops]
    assert codes[codes.index("Relu") + 1] == "Add"
    bare = lowered(module, "dla", adapt_io=True)
    assert set(bare.module.op_counts()) == {"Relu", "Add"}
    assert bare.report.io["inputs"][1]["steps"] == [{"cast": "float32"}, {"reshape": [1, 1, 1, 3]}]
    assert onnxlower.validate(module, onnxlower.load(onnxlower.to_proto(bare.module)))


def test_an_input_that_needs_no_cast_keeps_the_range_on_which_legality_rests():
    module = model("int64[1,4] i", "y=Gather(W(12,3),i)")
    result = lowered(module, "ncnn", ranges={"i": (0, 11)}, adapt_io=True)
    assert onnxlower.check(onnxlower.load(onnxlower.to_proto(result.module)), "ncnn").legal


def test_an_embedding_and_a_mask_of_the_same_tokens_are_one_lookup():
    body = "e=Gather(W(12,3),i) f=Cast<to=1>(i) m=Min(f,#1) u=Unsqueeze(m,[2]) y=Mul(e,u)"
    result = lowered(model("int64[1,4] i", body), "ncnn", ranges={"i": (0, 10)})
    assert result.module.op_counts()["Gather"] == 1


def test_two_tables_of_the_same_tokens_are_one_lookup():
    module = model("int64[1,4] i", "e=Gather(W(12,3),i) s=Gather(W(12,1),i) y=Mul(e,s)")
    assert lowered(module, "ncnn", ranges={"i": (0, 10)}).module.op_counts()["Gather"] == 1


def test_integers_that_a_target_cannot_make_of_a_float_stay_in_it():
    body = "c=Clip(x,#-9,#9) r=Round(c) i=Cast<to=6>(r) p=Relu(i) t=Transpose<perm=[1,0]>(p) y=Cast<to=1>(t)"
    assert inner_dtypes(lowered(model("float[2,3] x", body), "ncnn", **FACTS).module) == {"float32"}


def test_clean_up_leaves_an_op_that_keeps_two_others_apart():
    body = "m=MatMul(x,W(4,4)) r=Reshape(m,[1,3,2,2]) y=Softmax(r)"
    assert lowered(model("float[1,3,4] x", body), "ncnn").module.op_counts()["Add"] == 1


def test_a_single_infinity_reaches_ncnn_as_a_tensor():
    result = lowered(model("float[2,3] x", "m=Min(x,#-inf) y=Max(m,x)"), "ncnn")
    constants = [each.tensor for each in result.module.graph.captures]
    assert constants and all(each.size > 1 for each in constants)


def test_a_step_of_decoding_writes_its_cache_without_a_lookup():
    inputs = (
        "float[1,1,16] q, float[1,1,8] k, float[1,1,8] v, float[1,1,4,8] pk, float[1,1,4,8] pv, int32[1] n"
    )
    body = "y,z,w=com.microsoft.GroupQueryAttention<num_heads=2,kv_num_heads=1>(q,k,v,pk,pv,n,total)"
    module = model(inputs, body, outputs="y, z, w", constants="int32 total={4}")
    target = limiting("Gather", 'unless = "indices is variable"')
    assert {"Slice", "Concat"}.isdisjoint(lowered(module, target, ranges={"n": (0, 3)}).module.op_counts())


def test_on_rknn_an_input_has_one_free_reshape():
    body = "a=Reshape(x,[1,2,3,5]) c=Reshape(x,[1,1,1,30]) y=Softmax(a) z=Softmax(c)"
    module = model("float[2,3,5] x", body, opset=17, outputs="y, z")
    assert not onnxlower.check(module, "rknn").legal
    graph = lowered(module, "rknn").module.graph
    assert len(graph.uses(graph.inputs[0])) == 1


def test_a_wholly_masked_row_is_found_on_qnn_without_comparing_infinities():
    inputs = "float[1,2,3,4] q, float[1,2,3,4] k, float[1,2,3,4] v, bool[3,3] m"
    result = lowered(model(inputs, "y=Attention<is_causal=1>(q,k,v,m)", opset=23), "qnn")
    assert "Equal" not in result.module.op_counts()
    assert not onnxlower.lower(model("float[3] x", "y=IsInf(x)"), "qnn").report.legal


def test_the_standard_opset_is_imported_first():
    text = (
        '<ir_version: 8, opset_import: ["ai.onnx.ml": 1, "": 17]> g (float[2] x) => (float[2] y) {y=Tanh(x)}'
    )
    result = lowered(onnxlower.load(onnx.parser.parse_model(text)), "rknn")
    assert onnxlower.to_proto(result.module).opset_import[0].domain == ""


@pytest.mark.parametrize(("size", "legal"), [(2, False), (3, True)])
def test_a_window_that_is_dropped_is_told_from_one_that_is_cut(size, legal):
    module = model(
        f"float[1,1,{size},{size}] x", "y=MaxPool<kernel_shape=[1,1],strides=[2,2],ceil_mode=1>(x)", opset=22
    )
    assert ("start in the padding" not in reasons(module, "mnn")) == legal
    lowered(module, "mnn")


@pytest.mark.parametrize(
    ("target", "inputs", "body", "gone"),
    [
        ("mnn", "float[1,1,2,4] x", "y=Less(x,#-1.5)", "Less"),
        (
            "qnn",
            "float[1,2,5,5] x",
            "y=AveragePool<kernel_shape=[2,2],strides=[2,2],ceil_mode=1>(x)",
            "ceil_mode=1",
        ),
        ("ncnn", "float[2,2,4,4] x", "c=Conv(x,W(4,2,1,1)) y=Softmax<axis=0>(c)", "Transpose"),
        ("ncnn", "float[1,2,4,4] x", "c=Conv(x,W(2,2,1,1)) y=Concat<axis=0>(c,x)", "Transpose"),
    ],
)
def test_a_form_that_the_backend_gets_wrong_is_got_round(target, inputs, body, gone):
    module = model(inputs, body, opset=17)
    assert not onnxlower.check(module, target).legal
    assert gone not in [word for op in lowered(module, target).module.graph.ops for word in _words(op)]


def test_a_norm_gets_a_bias_where_the_converter_needs_one():
    module = model("float[1,2,4] x", "y=LayerNormalization<axis=-1,epsilon=1e-6>(x,W(4))", opset=17)
    (norm,) = lowered(module, "ncnn").module.graph.ops
    assert len(norm.operands) == 3


@pytest.mark.parametrize(
    ("directions", "attribute", "after"),
    [(1, "", ["Squeeze"]), (2, ',direction="bidirectional"', ["Transpose", "Reshape"])],
)
def test_a_recurrence_is_kept_with_the_ops_by_which_the_converter_knows_it(directions, attribute, after):
    weights = f"W({directions},16,3),W({directions},16,4),W({directions},32)"
    zeros = f"z=Expand(#0,[{directions},2,4])"
    body = f"{zeros} r,h,c=LSTM<hidden_size=4{attribute}>(x,{weights},,z,z) y=Transpose<perm=[2,0,1,3]>(r)"
    codes = [op.code for op in lowered(model("float[5,2,3] x", body, opset=17), "ncnn").module.graph.ops]
    assert codes[: 1 + len(after)] == ["LSTM", *after]


def _words(op):
    return [op.code, *(f"{name}={item}" for name, item in op.attrs.items())]


@pytest.mark.parametrize(("target", "quantizers"), [("tract", 1), ("openvino", 3)])
def test_pairs_that_only_repeat_a_quantizer_stay_where_quantizers_are_fast(target, quantizers):
    def pair(x, y):
        return f"{y}q=QuantizeLinear({x},step,zero) {y}=DequantizeLinear({y}q,step,zero)"

    halves = "a=Slice(d,[0],[32],[1]) b=Slice(d,[32],[64],[1])"
    module = model(
        "float[1,64,8,8] x",
        f"{pair('x', 'd')} {halves} {pair('a', 'e')} {pair('b', 'f')} y=Mul(e,f)",
        constants="float step={0.1}, int8 zero={0}",
    )
    assert lowered(module, target).module.op_counts()["QuantizeLinear"] == quantizers


def test_an_output_that_repeats_another_needs_no_identity():
    result = lowered(model("float[1,2,2,2] x", "y=Relu(x) z=Relu(x)", outputs="y, z"), "dla")
    assert "Identity" not in [node.op_type for node in onnxlower.to_proto(result.module).graph.node]


def test_data_dependent_shapes_are_traced_to_their_node():
    report = onnxlower.lower(model("float[2,3] x", "m=MatMul(x,W(3,3)) n=NonZero(m) y=Neg(n)"), "dla").report
    assert report.dynamic == ["NonZero 'n'"] and "Conv" in report.after.ops


@pytest.mark.parametrize(
    ("shape", "body", "refusal"),
    [
        ("1,2,40,40", "y=Conv<strides=[16,16]>(x,W(3,2,16,16))", "strides has 16"),
        ("1,2,6,6", "y=Conv<pads=[2,2,2,2]>(x,W(3,2,2,2))", "smaller than the kernel"),
        ("1,2,4,4", "y=ConvTranspose<pads=[1,1,1,1],strides=[2,2]>(x,W(2,2,3,3))", "pads has 1"),
        ("1,2,14,14", "y=MaxPool<kernel_shape=[13,13],pads=[6,6,6,6]>(x)", "kernel_shape has 13"),
        ("1,2,4,4", "y=Concat<axis=3>(x,x)", "axis has 3"),
        ("1,2,4,4", "y=Slice(x,[0],[4],[2],[2])", "steps has 2"),
        ("1,2,4,4", 'y=Resize(x,"","",[1,2,8,8])', "four whole scales"),
        ("1,1,2,9000", "y=Relu(x)", "dimension above 8192"),
        ("1,2,9,9", "y=GlobalAveragePool(x)", "not supported"),
    ],
)
def test_orin_limits_are_refused_and_mended(shape, body, refusal):
    module = model(f"float[{shape}] x", body)
    assert refusal in reasons(module, "dla-orin")
    lowered(module, "dla-orin", **FACTS)


def test_orin_reports_the_pieces_that_are_left():
    report = onnxlower.lower(model("float[1,2,4,4] x", "a=Relu(x) l=Log(a) y=Tanh(l)"), "dla-orin").report
    assert [(piece["on_target"], piece["cut_by"]) for piece in report.pieces] == [
        (True, []),
        (False, ["l"]),
        (True, []),
    ]


def test_a_dimension_limit_falls_back_on_branches():
    module = model(
        "float[2,6,6,6] x", "r=Reshape(x,[2,2,3,6,6]) t=Transpose<perm=[1,0,2,4,3]>(r) y=Reshape(t,[2,6,6,6])"
    )
    result = onnxlower.pipeline("lower-rank{max-dim=6}")(module)
    assert all(v.rank <= 4 and max(v.shape) <= 6 for op in result.graph.ops for v in op.results)
    assert_same(module, result)
    limited = model(
        "float[4,4,3,3] x", "r=Reshape(x,[2,2,4,3,3]) t=Transpose<perm=[1,0,4,3,2]>(r) y=Reshape(t,[4,3,3,4])"
    )
    assert_same(limited, onnxlower.pipeline("lower-rank{max-dim=4}")(limited))


def test_qnn_needs_int64_to_be_proved_small():
    module = model("int64[2] x", "y=Add(x,x)")
    assert "computed as int32" in reasons(module, "qnn")
    assert onnxlower.check(module.granting({"x": (0, 99)}), "qnn").legal


@pytest.mark.parametrize("code", ["Max", "Min"])
def test_qnn_picks_between_integers_with_a_where(code):
    module = model("int32[4] x, int32[4] z", f"y={code}(x,z)")
    assert "clamped" in reasons(module, "qnn")
    assert code not in {op.code for op in lowered(module, "qnn").module.graph.ops}


@pytest.mark.parametrize(("indices", "updates"), [("1,1,3,1,4", "1,1,3,1"), ("1,3,1", "1,3,3,5,7")])
def test_qnn_scatters_up_to_rank_four(indices, updates):
    module = model(f"float[2,3,5,7] x, int64[{indices}] i, float[{updates}] u", "y=ScatterND(x,i,u)")
    assert "rank > 4" in reasons(module.granting({"i": (0, 1)}), "qnn")


QNN_PROBES = [
    (
        "float[1,8,576] x",
        "p=Pow(x,#2) m=ReduceMean(p,[-1]) a=Add(m,#1e-6) s=Sqrt(a) r=Reciprocal(s) n=Mul(x,r) y=Mul(W(576),n)",
        False,
    ),
    (
        "float[96] x",
        "r=Reshape(x,[2,3,2,2,2,2]) a=Relu(r) t=Transpose<perm=[0,2,4,1,5,3]>(a) y=Reshape(t,[96])",
        False,
    ),
    (
        "int64[1] x",
        "a=Max(x,[-2]) b=Min(a,[2]) c=Less([0,1,2],b) d=Cast<to=1>(c) e=Cast<to=1>(a) y=Add(d,e)",
        False,
    ),
    ("float[2,3,2,4,4] x", "a=Greater(x,#0) y=Cast<to=1>(a)", False),
    ("int32[2,3,2,4,4] x", "y=Tile(x,[1,2,1,1,1])", False),
    ("int32[2,3,2,4,4] x", "y=Transpose<perm=[0,2,1,4,3]>(x)", False),
    ("float[1,8] x", "y=Erf(x)", False),
    ("float[4,4] x", "y=Trilu(x)", False),
    ("float[1,8] x", "y=Softsign(x)", False),
    ("float[1,8] x", "f=Floor(x) y=Cast<to=7>(f)", False),
    ("float[1,8] x", "a=Greater(x,#0) b=Less(x,#1) y=Where(a,b,a)", False),
    ("float[1,2,4,4] x", "c=Conv(x,W(3,2,3,3)) y=Gelu(c)", True),
    ("float[2,3,4] x", "m=MatMul(x,W(4,4)) s=Softmax(m) y=LayerNormalization(s,W(4))", True),
]


@pytest.mark.skipif(not importlib.util.find_spec("onnxruntime_qnn"), reason="needs the qnn extra")
@pytest.mark.parametrize(("inputs", "body", "taken"), QNN_PROBES)
def test_the_qnn_profile_against_the_real_compiler(inputs, body, taken):
    handler, module = get_target("qnn"), model(inputs, body).granting({"x": (-3, 3)})
    assert onnxlower.check(module, handler).legal == (not handler.ask_backend(module)) == taken
    result = lowered(module, handler)
    assert handler.ask_backend(result.module) == []
    assert onnxlower.validate(module, result.module, executor="qnn", styles=["plain"])


BASE = 'format = 1\n[[ops]]\nnames = ["Relu", "Add"]\ndtypes = ["float32"]\n'


@pytest.mark.parametrize("spelling", ["float32", "FLOAT", "fp32", "f32", "tensor(float)"])
def test_a_target_file_as_windows_saves_it(tmp_path, spelling):
    (path := tmp_path / "my target.toml").write_bytes(
        BASE.replace("float32", spelling).replace("\n", "\r\n").encode("utf-8-sig")
    )
    assert get_target(path).supported_dtypes("Add", "B") == [DType.FLOAT]


def test_a_target_file_extends_another(tmp_path):
    (path := tmp_path / "t.toml").write_text(
        'format = 1\nextends = "dla"\nwithout = "Sigmoid"\n[layout]\nmax_dim = 64\n'
    )
    assert get_target(path).layout.leading == "one"
    assert "Sigmoid" not in lowered(model("float[200] x", "y=Sigmoid(x)"), path).module.op_counts()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASE.replace("dtypes", "dtype"), "ops: entry 1: unknown key 'dtype'; did you mean 'dtypes'"),
        (BASE.replace("float32", "flaot32"), "dtypes: unknown dtype 'flaot32'; did you mean 'float32'"),
        (BASE.replace("Relu", "relu"), "did you mean 'Relu'"),
        (BASE + 'constant = "b"', "constant: unknown role 'b'; did you mean 'B'"),
        (BASE + '[layout]\nmax_rank = "4"', "layout: max_rank: has to be a whole number"),
        (BASE.replace("1", "2", 1), "format: is 2"),
        ('format = 1\nextends = "t.toml"', "extends itself"),
    ],
)
def test_a_mistake_in_a_target_file_is_named(tmp_path, text, message):
    (path := tmp_path / "t.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        get_target(path)


def test_the_cheaper_lowering_is_taken(tmp_path):
    text = 'format = 1\n[[ops]]\nnames = "Reshape Div ReduceSum"\ndtypes = "f32"\n[[ops]]\nnames = "GlobalAveragePool"\ndtypes = "f32"\n'
    for cost, expected in ((1, "GlobalAveragePool"), (50, "ReduceSum")):
        (path := tmp_path / f"{cost}.toml").write_text(f"{text}cost = {cost}")
        assert expected in lowered(model("float[4,8] x", "y=ReduceMean(x,[1])"), path).module.op_counts()


class OnlyHalf(onnxlower.BackendHandler):
    name, adapters = "only-half", frozenset({"Cast"})

    def is_dtype_supported(self, op, role, dtype):
        return op in ("Mul", "Max", "Sub") and dtype is DType.FLOAT16


def test_another_package_registers_a_handler(monkeypatch):
    entry = EntryPoint("only-half", f"{__name__}:OnlyHalf", "onnxlower.targets")
    monkeypatch.setattr(
        "onnxlower.backend.targets.entry_points", lambda **which: EntryPoints([entry]).select(**which)
    )
    module = model("float[3] x", "r=Relu(x) y=Neg(r)")
    assert onnxlower.lower(module, "only-half").report.illegal[0].next_step == "try --fp16"
    lowered(module, "only-half", fp16=True)


def test_an_entry_may_be_free_of_the_layout(tmp_path):
    ops = '[[ops]]\nnames = "Relu Reshape"\ndtypes = "float32"\n'
    free = '[[ops]]\nnames = "Relu"\ndtypes = "float32"\nany_layout = true\nunless = "X.size < 10"\n'
    (path := tmp_path / "t.toml").write_text(
        f'format = 1\nadapters = "Reshape"\n[layout]\nmax_rank = 2\n{ops}{free}'
    )
    assert onnxlower.check(model("float[2,3,4] x", "y=Relu(x)"), path).legal
    assert "Reshape" in lowered(model("float[2,2,2] x", "y=Relu(x)"), path).module.op_counts()


def test_a_cast_without_an_illegal_neighbour_is_not_blamed_on_one():
    result = onnxlower.lower(model("double[3] x, float z", "y=CastLike(x,z)"), "qnn")
    assert result.report.illegal[0].next_step.startswith("run it on the host")


@pytest.mark.parametrize(("weights", "kept"), [("64,-64", True), ("65,0", False), ("0,-65", False)])
def test_openvino_multiplies_bytes_only_where_two_products_fit_16_bits(weights, kept):
    body = "d=DequantizeLinear(x,#0.5) w=DequantizeLinear(q,#0.25) y=Conv(d,w)"
    module = model("uint8[1,2,3,3] x", body, opset=17, constants=f"int8[1,2,1,1] q = {{{weights}}}")
    result = onnxlower.lower(module, "openvino")
    assert result.module.op_counts()["DequantizeLinear"] == 1 + kept
    assert result.report.legal and onnxlower.validate(module, result)


@pytest.mark.parametrize(
    ("body", "kept"),
    [
        ("y=MatMul(x,w)", True),
        ("n=QuantizeLinear(x,#0.5) d=DequantizeLinear(n,#0.5) r=Relu(d) y=MatMul(r,w)", False),
        ("n,s,z=DynamicQuantizeLinear(x) d=DequantizeLinear(n,s,z) y=MatMul(d,w)", False),
    ],
)
def test_openvino_keeps_any_weights_where_no_activation_is_a_byte(body, kept):
    module = model(
        "float[3,2] x", f"w=DequantizeLinear(q,#0.25) {body}", constants="int8[2,1] q = {127,-128}"
    )
    result = onnxlower.lower(module, "openvino")
    weights = [
        op.input for op in result.module.graph.ops if op.code == "DequantizeLinear" and op.input.tensor
    ]
    assert bool(weights) == kept
    assert onnxlower.check(result.module, "openvino").legal and onnxlower.validate(module, result)


def test_bytes_that_a_later_pass_brings_in_count_as_activations():
    @onnxlower.rule("Softsign")
    def in_bytes(op, b):
        return b.op(
            "DequantizeLinear",
            b.op("QuantizeLinear", op.input, b.constant(0.5, onnxlower.DType.FLOAT)),
            b.constant(0.5, onnxlower.DType.FLOAT),
        )

    body = "w=DequantizeLinear(q,#0.25) s=Softsign(x) y=MatMul(s,w)"
    module = model("float[3,2] x", body, constants="int8[2,1] q = {127,-128}")
    legalise = onnxlower.pipeline("legalise-ops")
    result = onnxlower.run(module, legalise >> legalise >> in_bytes >> legalise, target="openvino")
    assert result.report.legal and result.module.op_counts()["DequantizeLinear"] == 1


@pytest.mark.parametrize(("op", "shape"), [("QLinearConv", "1,2,1,1"), ("QLinearMatMul", "2,1")])
@pytest.mark.parametrize(("weights", "kept"), [("64,-64", True), ("127,0", False), ("0,-128", False)])
def test_the_same_holds_of_openvinos_quantized_operators(op, shape, weights, kept):
    constants = f"int8[{shape}] w = {{{weights}}}, uint8 z = {{0}}, int8 wz = {{0}}"
    module = model("uint8[1,2,2,2] x", f"y={op}(x,#0.5,z,w,#0.25,wz,#16.0,z)", opset=17, constants=constants)
    result = onnxlower.lower(module, "openvino")
    assert (op in result.module.op_counts()) == kept
    assert result.report.legal and onnxlower.validate(module, result)
