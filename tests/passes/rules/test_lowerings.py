"""Every operator reaches a few primitives, in a number of ops that hardly grows with its sizes."""

import numpy as np
import pytest
from helpers import lowered, model
from onnx.reference import ReferenceEvaluator
from small_targets import faults, lacking

import onnxlower
from onnxlower.ir import FLOAT, Dialect, FrozenMap, GraphBuilder

FINITE = {"assume": ["finite"]}
OPERATORS = """AffineGrid ArgMax BitwiseAnd BitwiseOr BitwiseXor Col2Im ConvInteger ConvTranspose DFT DeformConv Det
DynamicQuantizeLinear GridSample MatMulInteger MaxPool MaxRoiPool MaxUnpool Mod NegativeLogLikelihoodLoss Pow QLinearConv
QLinearMatMul ReverseSequence RoiAlign STFT ScatterElements ScatterND TensorScatter TopK ai.onnx.ml.LinearRegressor
ai.onnx.ml.Normalizer ai.onnx.ml.SVMRegressor ai.onnx.ml.Scaler ai.onnx.ml.TreeEnsembleRegressor"""


@pytest.mark.parametrize("code", OPERATORS.split())
def test_an_operator_arrives(code):
    found, count = faults(code, lacking(""), 4)
    assert count and not found, found[0]


GROWING = [
    ("float[1,{n}] x", "y,at=TopK(x,[5])", "y, at", 1200),
    ("float[1,{n},1] x", "y=DFT(x)", "y", 30),
    ("float[1,1,4,{n}] x", 'y=Resize<mode="cubic">(x, , ,[1,1,7,333])', "y", 30),
    ("float[1,1,4,{n}] x", "m,at=MaxPool<kernel_shape=[2,2], strides=[2,2]>(x) y=MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(m,at)", "y", 60),
    ("float[1,1,4,{n}] x", "m,at=MaxPool<kernel_shape=[2,3]>(x) y=MaxUnpool<kernel_shape=[2,3]>(m,at)", "y", 90),
    ("float[1,2,{n}] x", "y=ConvTranspose<strides=[3]>(x,W(2,2,5))", "y", 30),
    ("float[2,{n}] x", "y=CumSum(x,@1)", "y", 60),
]  # fmt: skip


@pytest.mark.parametrize(("inputs", "body", "outputs", "most"), GROWING, ids=[row[1] for row in GROWING])
def test_a_long_axis_takes_few_ops(inputs, body, outputs, most):
    result = lowered(model(inputs.format(n=1500), body, outputs=outputs), lacking(""))
    assert result.module.op_counts().total() <= most


def test_a_reversal_without_gather_takes_few_ops():
    target = onnxlower.get_target("dla-orin")
    result = lowered(model("float[1,1,2,1000] x", "y=Slice(x,[-1],[-9999],[3],[-1])"), target)
    assert result.module.op_counts().total() < 150


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC"])
@pytest.mark.parametrize("weights", [(0.1, 0.3, 0.8), (-0.4, 0.3, 0.8)])
def test_a_forest_with_one_score_for_two_classes(transform, weights):
    b = GraphBuilder(Dialect(FrozenMap({"ai.onnx.ml": 3})))
    label, scores = b.multi(
        "ai.onnx.ml.TreeEnsembleClassifier", 2, b.input("x", FLOAT, [4, 1]), nodes_treeids=[0] * 5, nodes_nodeids=range(5),
        nodes_modes=["BRANCH_LEQ", "LEAF", "BRANCH_LT", "LEAF", "LEAF"], nodes_featureids=[0] * 5, nodes_values=[0, 0, 1, 0, 0],
        nodes_truenodeids=[1, 0, 3, 0, 0], nodes_falsenodeids=[2, 0, 4, 0, 0], class_treeids=[0] * 3, class_nodeids=[1, 3, 4],
        class_ids=[0] * 3, class_weights=weights, classlabels_int64s=[5, 7], base_values=[0.1], post_transform=transform,
    )  # fmt: skip
    forest = b.module({"label": label, "scores": scores})
    result = onnxlower.lower(forest, "dla")
    feed = {"x": np.float32([[0], [0.5], [1], [np.nan]])}
    assert result.report.legal and onnxlower.validate(forest, result.module, inputs=feed)


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        ("float[1,8,3,3] x", "a=Relu(x) y=DepthToSpace<blocksize=2>(a)"),
        ("float[2,3,4,5] x", "a=Relu(x) y=Transpose<perm=[0,2,3,1]>(a)"),
        ("float[2,3,4,5,2] x", "a=Transpose<perm=[4,2,0,3,1]>(x) y=Relu(a)"),
        ("float[2,3,4,5,2] x", "y=Transpose<perm=[4,2,0,3,1]>(x)"),
        ("int8[1,1,5,1] x", "y=DequantizeLinear(x,#0.5)"),
    ],
)
def test_an_op_at_the_edge_stays_lowered(inputs, body):
    result = lowered(model(inputs, body), "dla").module
    assert onnxlower.check(onnxlower.lower(result, "dla").module, "dla").legal


def test_positions_stay_float32_in_a_half_precision_model():
    module = model("float[1,1,70,70] x, float[1,3,3,2] grid", "y=GridSample(x,grid)")
    result = onnxlower.lower(module, "dla", fp16=True, **FINITE)
    assert result.report.legal and onnxlower.validate(module, result.module)


@pytest.mark.parametrize(
    ("settings", "together"),
    [("", True), (',activations=["Sigmoid","Tanh","Tanh","Sigmoid","Relu","Tanh"]', False)],
)
def test_two_directions_share_their_cells_if_they_are_alike(settings, together):
    module = model(
        "float[5,2,4] x, int32[2] n, float[2,2,3] h",
        f'y,last=LSTM<hidden_size=3,direction="bidirectional"{settings}>(x,W(2,12,4),W(2,12,3),W(2,24),n,h,h,W(2,9))',
        outputs="y, last",
    )
    result = lowered(
        module, "dla", ranges={"n": (0, 5), "x": (-4, 4), "h": (-1, 1)}, assume=["finite", "no-signed-zeros"]
    )
    assert result.module.op_counts()["Sigmoid"] == (15 if together else 30)


@pytest.mark.parametrize("target", ["onnxruntime", "dla", "qnn"])
@pytest.mark.parametrize(
    ("dtype", "expected"), [("float", [-5 / 3, 2.5, 3]), ("float16", [-5 / 3, 2.5, 3]), ("int32", [-2, 2, 3])]
)
def test_a_scattered_mean_counts_the_data_and_rounds_integers_down(dtype, expected, target):
    module = model(
        f"{dtype}[3] x, {dtype}[3] u", 'y=ScatterElements<reduction="mean">(x,[0,1,0],u)', opset=29
    )
    held = module.graph.inputs[0].dtype.numpy
    feed = {"x": np.array([1, 2, 3], held), "u": np.array([-2, 3, -4], held)}
    proto = onnxlower.to_proto(lowered(module.granting({"x": (-9, 9), "u": (-9, 9)}), target).module)
    assert np.allclose(ReferenceEvaluator(proto).run(None, feed)[0], expected, 1e-3)


def test_a_remainder_takes_the_steps_of_the_type_in_which_it_is_computed():
    module = model("double[1,1,1,4] x, double[1,1,1,4] d", "y=Mod<fmod=1>(x,d)")
    result = lowered(module, "dla", ranges={"x": (-1e-30, 1e-30)})
    assert len(result.module.graph.ops) < 1000


def test_a_zero_among_constant_divisors_adds_no_steps_to_a_remainder():
    module = model("float[1,1,1,3] x", "y=Mod<fmod=1>(x,d)", constants="float[3] d={0,0.5,-3}")
    assert len(lowered(module, "dla", ranges={"x": (1, 9)}).module.graph.ops) < 100
