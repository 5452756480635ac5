"""Models for single guards. A row is (inputs, body, options), as in rule_table.py.

The option `reason` is part of what the rule has to say when it declines. With `silent` it has to say nothing,
since a reason from a rule that is not for the op would clutter reports.
"""

from rule_table import CALL, DLA, LOOP, NORM, QDQ, TRUTH, X3, X4, X

import onnxlower
from onnxlower import Layout


class Narrow(onnxlower.BackendHandler):
    """Takes every op within a layout."""

    name = "narrow"

    def __init__(self, **limits):
        self.layout = Layout(**limits)

    def is_dtype_supported(self, op, role, dtype):
        return True


class HalfOnly(onnxlower.BackendHandler):
    name = "half only"

    def is_dtype_supported(self, op, role, dtype):
        return dtype is onnxlower.DType.FLOAT16


SEQUENCE = f"{X}, int64 n"
RANDOM_LOOP = (
    "body=l(int64 i, bool go, s)=>(bool on, t){on=Identity(go) r=RandomNormalLike<seed=1.0>(x) t=Add(s,r)}"
)
RANDOM_IF = "then_branch=t()=>(a){a=RandomNormalLike<seed=1.0>(x)}, else_branch=e()=>(b){b=Abs(x)}"
UNEVEN_IF = "then_branch=t()=>(a){a=Transpose(x)}, else_branch=e()=>(b){b=Abs(x)}"
RNN = "y=RNN<hidden_size=2{}>(x,W(1,2,4),W(1,2,2))"
SHORT = {"target": Narrow(max_rank=2, max_dim=4), "reason": "do not fit"}
SMALL_INTEGERS = {**DLA, "ranges": {"x": (1, 9), "z": (1, 9)}}

NEVER = {
    "view_chain": [("float[6,6,6] x", "a=Reshape(x,[2,3,36]) t=Transpose<perm=[1,0,2]>(a) r=Reshape(t,[6,2,3,6]) u=Transpose<perm=[3,2,1,0]>(r) v=Reshape(u,[2,3,36]) y=Transpose<perm=[1,2,0]>(v)", {})],
    "shuffle_as_gather": [(X, "r=Reshape(x,[3,2]) y=Transpose(r)", {}), ("float[1,6] x", "y=Transpose(x)", {}), ("float[4,4] x", "r=Reshape(x,[2,2,2,2]) y=Transpose<perm=[1,0,3,2]>(r)", {})],
    "factor_transpose": [(X3, "y=Transpose(x)", {"target": Narrow(max_rank=2), "reason": "three free axes"})],
    "view_of_quantized_weights": [("int8[2,3] x, float z", "d=DequantizeLinear(w,z) y=Transpose(d)", QDQ)],
    "whole_slice": [(X, "y=Slice(x,[0],[2],[1])", {})],
    "slices_as_split": [("float[4] x", "a=Slice(x,[0],[2]) b=Slice(x,[3],[1],[0],[-1]) y=Add(a,b)", {}), ("float[4,4] x", "a=Slice(x,[0,0],[2,2]) b=Slice(x,[2,0],[4,2]) y=Add(a,b)", {})],
    "split_of_concat": [("float[2,3] x, float[2,3] z", "c=Concat<axis=0>(x,z) a,y=Split<axis=1>(c,[1,2])", {})],
    "known_sequence": [
        (X, "s=SequenceEmpty() y=ConcatFromSequence<axis=0>(s)", {}),
        (SEQUENCE, "s=SequenceConstruct(x,x) y=SequenceAt(s,n)", {}),
        (SEQUENCE, "s=SequenceConstruct(x,x) t=SequenceInsert(s,x,n) y=SequenceLength(t)", {}),
        (SEQUENCE, "s=SplitToSequence(x,n) y=SequenceLength(s)", {}),
    ],
    "constant_into_conv": [
        (f"{X4}, float[1,2,4,4] z", "c=Conv(x,w) d=Conv(z,w) m=Mul(c,#2) y=Add(m,d)", {"constants": "float[1,2,1,1] w={1,2}"}),
        (X4, "c=Conv(x,W(3,2,1,1)) t=Transpose<perm=[0,2,3,1]>(c) r=Reshape(t,[6,8]) y=Add(r,W(8))", {}),
    ],
    "inline_function": [(X, CALL, {"target": Narrow()})],
    "fuse_layer_norm": [("double[2,3] x", NORM.format(-1).replace("#1e-5", "small"), {"constants": "double small={1e-5}"})],
    "change_dtype": [
        (X, "y=LogSoftmax(x)", {"target": "ncnn"}),
        (X, "y=Neg(x)", {}),
        ("int32[2] z", "y=Add(z,z)", {**DLA, "reason": "which float"}),
        ("int32[2] x, int32[2] z", "y=Pow(x,z)", SMALL_INTEGERS),
        ("int32[2] x, int32[2] z", "y=Mod(x,z)", {**SMALL_INTEGERS, "reason": "Mod needs integers"}),
        ("int32[0] x", "y=ReduceMax(x)", SMALL_INTEGERS),
        ("float8e4m3fn[2] x", "y=Transpose(x)", {**DLA, "reason": "no exact Cast"}),
        ("float[N] x, int64[2] i", "y=Gather(x,i)", DLA),
    ],
    "truncate_in_float": [(X, "y=Cast<to=7>(x)", {"ranges": {"x": (0, 9)}})],
    "cast_as_lookup": [("uint64[5] x", "y=Cast<to=1>(x)", {})],
    "route_cast": [(X, "y=Cast<to=7>(x)", {}), ("int32[5] x", "y=Cast<to=3>(x)", {"target": "ascend-910b", "reason": "every route"})],
    "where_on_booleans": [("bool[2] c, int32[2] x", "y=Where(c,x,x)", {})],
    "where_as_product": [("bool[2,3] c, float[2,3] x", "y=Where(c,x,#0)", {"assume": ["no-signed-zeros"]})],
    "batch_norm_as_affine": [(X3, "y,m,v,n,w=BatchNormalization(x,W(3),W(3),W(3),W(3))", {"opset": 9})],
    "mean_as_global_pool": [("float[4,0,2] x", "y=ReduceMean(x,[2])", {})],
    "constant_product_as_conv": [("float[2,N] x", "y=MatMul(x,W(0,3))", DLA)],
    "max_pool_in_steps": [("float[2,1,1] x", "y=MaxPool<kernel_shape=[3],strides=[3]>(x)", {})],
    "expand_function": [("float[1,2,3] x", "y=AffineGrid(x,[1,1,4,3])", {}), (X, "y=Bernoulli(x)", {})],
    "mean_as_sum": [("int32[65536,65536] x", "y=ReduceMean(x)", {"reason": "does not fit"}), ("float[2,0] x", "y=ReduceMean(x,[1])", {})],
    "position_by_comparing": [("float[N] x", "y=ArgMax(x)", {"assume": ["finite"]})],
    "gemm_as_matmul": [("int32[2,2] x", "y=Gemm<alpha=0.5>(x,x)", {"reason": "scales integers"})],
    "sizes_as_scales": [(X4, 'y=Resize<keep_aspect_ratio_policy="not_larger",axes=[2,3]>(x,"","",[8,12])', {"reason": "keeps the aspect"})],
    "triangle_as_mask": [("float[8193,8192] x", "y=Trilu(x)", {})],
    "expand_as_product": [("float[1] x", "y=Expand(x,[4194305])", {})],
    "split_as_slices": [(X, 'y,""=Split<axis=1>(x,[1,2])', {})],
    "slice_as_gather": [("float[4194306] x", "y=Slice(x,[-1],[0],[0],[-1])", {})],
    "pad_as_concat": [(X, 'y=Pad<mode="edge">(x,[-3,0,2,0])', {"reason": "crops more"})],
    "eye_as_constant": [("float[2049,2048] x", "y=EyeLike(x)", {})],
    "gather_nd_as_rows": [
        ("float[1,3,4] x, int64[2,1] i", "y=GatherND<batch_dims=1>(x,i)", {}),
        ("float[4097,4097] x, int64[2,2] i", "y=GatherND(x,i)", {**DLA, "reason": "beyond the whole numbers"}),
        ("float[0,4] x, int64[0,1] i", "y=GatherND(x,i)", {"reason": "is empty"}),
    ],
    "constant_gather_as_slices": [(X, f"y=Gather(x,{[0] * 257})", {})],
    "constant_scatter_as_gather": [("float[4194305] x, float[1] z", "y=ScatterElements(x,[3],z)", {})],
    "quantize_as_arithmetic": [(X, "y=QuantizeLinear<output_dtype=17>(x,#2)", {"reason": "does not hold"}), (X, "y=QuantizeLinear<precision=10>(x,#2)", {"opset": 23, "reason": "precision of its own"})],
    "dequantize_as_arithmetic": [
        ("float8e4m3fn[2] x", "y=DequantizeLinear(x,#2)", {}),
        ("int16[2] x", "y=DequantizeLinear(x,#2)", {"target": HalfOnly()}),
    ],
    "one_scale_for_a_product": [
        ("float16[2,2] x, float16[2,2] z", "s=Cast<to=10>(#0.5) a=Mul(x,s) c=Mul(z,s) y=MatMul(a,c)", {}),
        ("float[2,2] x, float[2,2] z", "a=Mul(x,#0.5) c=Mul(z,#0.5) m=MatMul(a,c) y=Add(m,c)", {}),
        ("float[2,2] x, float[2] z", "s=Reshape(#0.5,[1,1,1]) a=Mul(x,#0.5) c=Mul(z,s) y=MatMul(a,c)", {}),
    ],
    "unroll_recurrence": [
        ("float[0,1,4] x", RNN.format(""), {"reason": "0 steps"}),
        (X3, RNN.format(',activations=["Cube"]'), {"reason": "is unknown"}),
        ("float[4096,1,4] x", " ".join(f"r{i}=LSTM<hidden_size=2>(x,W(1,8,4),W(1,8,2))" for i in range(4)) + " y=Sum(r0,r1,r2,r3)", {"reason": "loops would take"}),
        (X3, RNN.format(',activations=["LeakyRelu"]'), {"reason": "runtimes disagree"}),
    ],
    "merge_expanded_axes": [("float[7,1] x", "y=Expand(x,[7,7])", SHORT)],
    "fill_in_allowed_shape": [("float[7,7] x", "s=Shape(x) y=ConstantOfShape(s)", SHORT)],
    "merge_reduced_axes": [("float[7,7] x", "y=ReduceSum(x,[1])", SHORT)],
    "merge_untiled_axes": [("float[7,7] x", "y=Tile(x,[1,2])", SHORT)],
    "merge_around_axis": [("float[2,0,2,2,2] x", "y=Softmax(x)", {**DLA, "reason": "is empty"})],
    "batch_as_groups": [("float[600,8,8,8] x", "y=Conv(x,W(8,8,3,3))", DLA)],
    "batch_as_branches": [("float[257,2,2,2] x", "y=LRN<size=3>(x)", DLA)],
    "unroll_loop": [
        (f"{X}, bool c", f"y=Loop<{LOOP}>(@3,c,x)", {"reason": "only at run time"}),
        (X, f"y=Loop<{RANDOM_LOOP}>(@3,yes,x)", TRUTH),
        (X, f"y=Loop<{LOOP}>(@1025,yes,x)", TRUTH),
    ],
    "if_as_where": [(f"{X}, bool c", f"y=If<{RANDOM_IF}>(c)", {}), ("float[1,3] x, bool c", f"y=If<{UNEVEN_IF}>(c)", {})],
}  # fmt: skip

# Here the rule does fire, and a guard decides what it makes.
ALSO = {
    "shuffle_as_gather": [
        ("float[24,2] x", "r=Reshape(x,[2,3,4,2]) y=Transpose<perm=[2,0,1,3]>(r)", {}),
        ("float[2,1,24] x", "r=Reshape(x,[4,2,1,3,2]) y=Transpose<perm=[0,3,2,1,4]>(r)", {}),
    ],
    "expand_function": [
        ("uint8[2,1,0] x", "y=Pack<axis=-2,output_type=12,radix=3,group_size=2>(x)", {"opset": 29})
    ],
    "gemm_as_matmul": [(X, "y=Gemm<beta=0.0>(x,W(3,2),#inf)", {})],
}
