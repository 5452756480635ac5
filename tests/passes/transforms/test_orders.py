"""Orders of elements that are chosen across products, convolutions and norms."""

import math
import random

import pytest
from helpers import assert_same, lowered, model

import onnxlower


def block(batch):
    """Attention and a feed-forward layer, each behind a norm."""
    heads = f"[{batch},6,4,8]"
    return model(
        f"float[{batch},6,32] t",
        f"""x=MatMul(t,W(32,32)) n=LayerNormalization(x,W(32),W(32)) small=Mul(n,#0.1)
        q=MatMul(small,W(32,32)) q2=Reshape(q,{heads}) q3=Transpose<perm=[0,2,1,3]>(q2)
        k=MatMul(small,W(32,32)) key=Reshape(k,{heads}) keys=Transpose<perm=[0,2,3,1]>(key)
        v=MatMul(small,W(32,32)) v2=Reshape(v,{heads}) v3=Transpose<perm=[0,2,1,3]>(v2)
        s=MatMul(q3,keys) masked=Add(s,W({batch},1,6,6)) p=Softmax(masked) a=MatMul(p,v3)
        a2=Transpose<perm=[0,2,1,3]>(a) a3=Reshape(a2,[{batch},6,32]) o=MatMul(a3,W(32,32)) r=Add(x,o)
        m=LayerNormalization(r,W(32)) f=MatMul(m,W(32,64)) g=Relu(f) h=MatMul(g,W(64,32)) z=Add(r,h)
        y=MatMul(z,W(32,32))""",
    )


@pytest.mark.parametrize(("batch", "inner"), [(1, 3), (2, 5)])
def test_a_transformer_stays_channels_first(batch, inner):
    counts = lowered(block(batch), "dla").module.op_counts()
    assert counts["Transpose"] == inner + 2
    assert not counts["LayerNormalization"]


def test_a_norm_stays_whole_in_float16():
    assert lowered(block(1), "dla", fp16=True).module.op_counts()["LayerNormalization"] == 2


def test_a_norm_stays_whole_if_nothing_may_round():
    module = model(
        "float[1,8,5,1] x",
        """c=Conv(x,W(8,8,1,1)) t=Transpose<perm=[0,2,3,1]>(c) n=LayerNormalization(t,W(8))
        u=Transpose<perm=[0,3,1,2]>(n) y=Conv(u,W(8,8,1,1))""",
    )
    assert not lowered(module, "dla").module.op_counts()["Transpose"]
    assert lowered(module, "dla", exact=True).module.op_counts()["LayerNormalization"] == 1
    assert lowered(module, "qnn").module.op_counts()["LayerNormalization"] == 1


@pytest.mark.parametrize(
    "conv", ["Conv<pads=[1,1,1,1]>(t,W(3,3,3,3))", "Conv<strides=[2,2],pads=[0,0,3,3]>(t,W(3,3,1,1))"]
)
def test_only_a_conv_of_single_pixels_takes_them_in_another_order(conv):
    swap = "Transpose<perm=[0,1,3,2]>"
    assert (
        lowered(model("float[1,3,4,4] x", f"t={swap}(x) c={conv} y={swap}(c)"), "dla").module.op_counts()[
            "Transpose"
        ]
        == 2
    )
    single = model("float[1,3,4,4] x", f"t={swap}(x) c=Conv(t,W(3,3,1,1)) y={swap}(c)")
    assert not lowered(single, "dla").module.op_counts()["Transpose"]


def drawn_chain(rng):
    """Ops of each kind that can change its order, between Transposes."""
    b = onnxlower.Builder(18)
    x = first = b.input(
        "x", onnxlower.DType.FLOAT, rng.choice([(2, 3, 4, 6), (1, 4, 6, 6), (4, 1, 3, 2), (2, 2, 2, 2)])
    )
    outputs = {}

    def weights(*shape):
        return b.constant([rng.uniform(-1, 1) for _ in range(math.prod(shape))], x.dtype)

    def shaped(*shape):
        return b.reshape(weights(*shape), shape)

    def extended(x):
        axis, shape = rng.randrange(4), x.shape
        return rng.choice(
            [
                *[lambda: b.transpose(x, rng.sample(range(4), 4))] * 5,
                lambda: b.reshape(x, rng.sample(shape, 4)),
                lambda: b.add(x, shaped(*(rng.choice([1, size]) for size in shape))),
                lambda: (
                    b.mul(x, b.reshape(first, shape)) if math.prod(shape) == math.prod(first.shape) else x
                ),
                lambda: b.sub(x, b.reduce("ReduceMax", x, [axis])),
                lambda: b.slice(x, axis, -1, -99, -1),
                lambda: (
                    b.concat(b.split(x, axis, [1, shape[axis] - 1])[::-1], axis) if shape[axis] > 1 else x
                ),
                lambda: b.op("Softmax", x, axis=axis),
                lambda: b.op("LayerNormalization", x, shaped(*shape[axis:]), shaped(shape[3]), axis=axis),
                lambda: b.op("MatMul", x, b.transpose(x, (0, 1, 3, 2))),
                lambda: b.op("Conv", x, shaped(3, shape[1], 1, 1)),
                lambda: b.add(x, b.op("GlobalAveragePool", x)),
            ]
        )()

    for step in range(12):
        x = extended(x)
        if rng.random() < 0.1:
            outputs[f"y{step}"] = b.op("Tanh", x)
    return b.module({**outputs, "y": b.op("Tanh", x)})


def test_drawn_chains_keep_their_results():
    changed = 0
    for seed in range(40):
        module = drawn_chain(random.Random(seed))
        result = onnxlower.run(module, "choose-layouts,simplify", target="dla")
        assert_same(module, result.module, styles=["plain"])
        changed += "change_order" in str(result.report.to_json())
    assert changed >= 10
