"""Import and export."""

import hashlib
import os
import random

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from helpers import assert_same, model
from onnx import TensorProto, helper, numpy_helper

import onnxlower
from onnxlower import DType, InputError
from onnxlower.frontend import wire
from onnxlower.ir import InFile, SourceFile


def text(body, inputs="float[N,4] x", outputs="float[N,4] y", extra="", ir=9, opset=18):
    return onnx.parser.parse_model(
        f'<ir_version: {ir}, opset_import: ["" : {opset}]> g ({inputs}) => ({outputs}) {extra} {{ {body} }}'
    )


def heavy(count=2_000_000):
    proto = text("p = Gather(w, i) y = Add(x, p)", extra="<int64[4] i = {0,1,2,-1}>")
    proto.graph.initializer.append(numpy_helper.from_array(np.arange(count, dtype=np.float32), "w"))
    return proto


def through_a_file(proto, tmp_path, **options):
    onnx.save(proto, tmp_path / "in.onnx")
    onnxlower.save(onnxlower.load(tmp_path / "in.onnx"), tmp_path / "out.onnx", **options)
    return onnx.load(tmp_path / "out.onnx")


@pytest.mark.parametrize("dtype", list(DType), ids=str)
@pytest.mark.parametrize("count", [3, 9001])
def test_every_dtype_round_trips(dtype, count, tmp_path):
    data = (
        np.array(["é"] * count, object)
        if dtype is DType.STRING
        else (np.arange(count) % 2 + (dtype is DType.FLOAT8E8M0)).astype(dtype.numpy)
    )
    graph = helper.make_graph(
        [],
        "g",
        [],
        [helper.make_tensor_value_info("w", dtype, [count])],
        [numpy_helper.from_array(data, "w")],
    )
    (weight,) = through_a_file(helper.make_model(graph), tmp_path).graph.initializer
    assert weight.data_type == dtype and numpy_helper.to_array(weight).tolist() == data.tolist()


def test_names_and_metadata_are_kept(tmp_path):
    proto = text("a = Neg(x) y = Abs(a)")
    proto.doc_string, proto.producer_name, proto.graph.doc_string = "model", "maker", "graph"
    helper.set_model_props(proto, {"key": "value"})
    proto.graph.node[0].name, proto.graph.node[0].doc_string = "first", "node"
    proto.graph.node[0].metadata_props.add(key="line", value="7")
    proto.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    result = through_a_file(proto, tmp_path)
    assert [info.name for info in result.graph.value_info] == ["a"]
    del result.graph.value_info[:]
    for side in (proto, result):
        for node in side.graph.node:
            node.ClearField("domain")
    assert result == proto


def test_containers_custom_ops_and_sparse_weights_pass_through(tmp_path):
    proto = text(
        "s = SequenceConstruct(x) o = Optional(s) y = my.Op(o, m, w)",
        inputs="float[N,4] x, map(int64, float) m",
    )
    proto.opset_import.add(domain="my", version=3)
    parts = numpy_helper.from_array(np.float32([5]), "w"), numpy_helper.from_array(np.int64([2]))
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [4]))
    result = through_a_file(proto, tmp_path)
    assert (
        result.graph.sparse_initializer == proto.graph.sparse_initializer
        and result.graph.input == proto.graph.input
    )
    assert [node.op_type for node in result.graph.node] == ["SequenceConstruct", "Optional", "Op"]


def test_ir_version_3_lists_constants_as_inputs(tmp_path):
    proto = text(
        "y = Add(x, w)", inputs="float[N,4] x, float[1] w", extra="<float[1] w = {2}>", ir=3, opset=8
    )
    assert [value.name for value in onnxlower.load(proto).graph.inputs] == ["x"]
    result = through_a_file(proto, tmp_path)
    assert (result.ir_version, [info.name for info in result.graph.input]) == (3, ["x", "w"])


def test_a_function_of_another_opset_is_translated_as_it_is_inlined():
    body = 'y=local.F(x) FUNCTIONS <domain:"local", opset_import:["":11]> F(a)=>(b){b=Softmax(a)}'
    inlined = onnxlower.pipeline("simplify")(model("float[2,3,4] x", body))
    assert not inlined.dialect.functions
    assert_same(model("float[2,3,4] x", "y=Softmax(x)", opset=11), inlined)


def test_priority_orders_ready_nodes_and_captures_still_come_first():
    module = model(
        "float[2] x, bool c",
        "a=Neg(x) b=Abs(x) i=If<then_branch=t()=>(p){p=Sin(b)}, else_branch=e()=>(q){q=Cos(b)}>(c) y=Add(a,i)",
    )
    proto = onnxlower.to_proto(module, priority=lambda op: {"If": 2, "Abs": 1}.get(op.code, 0))
    assert [node.op_type for node in proto.graph.node] == ["Abs", "If", "Neg", "Add"]


def test_bytes_are_deterministic_and_unused_weights_go():
    proto = text("n = NonZero(x) y = Cast<to=1>(n)", outputs="float[2,?] y", extra="<float unused = {1}>")
    first, second = (onnxlower.to_proto(onnxlower.load(proto)) for _ in range(2))
    assert first.SerializeToString() == second.SerializeToString() and not first.graph.initializer


@pytest.mark.parametrize("external", [False, True])
def test_weights_stay_in_the_file_which_can_be_its_own_output(tmp_path, external):
    path = tmp_path / "mödel one.onnx"
    onnx.save(heavy(), path)
    for _ in range(2):
        module = onnxlower.load(path)
        assert any(isinstance(value.tensor.payload, InFile) for value in module.graph.captures)
        onnxlower.save(module, path, external_data=external)
    assert len(list(tmp_path.iterdir())) == 1 + external
    assert_same(module, onnxlower.load(heavy()), original_file=path)


def test_overwriting_a_mapped_file_in_place_is_an_error_not_a_crash(tmp_path):
    onnx.save(heavy(), path := tmp_path / "m.onnx")
    module = onnxlower.load(path)
    path.write_bytes(b"")
    with pytest.raises(InputError, match="overwritten"):
        onnxlower.to_proto(module)


def test_the_data_of_another_model_is_not_overwritten(tmp_path):
    onnx.save(heavy(), tmp_path / "a.onnx", save_as_external_data=True, location="b.onnx.data")
    before = (tmp_path / "b.onnx.data").read_bytes()
    onnxlower.save(onnxlower.load(tmp_path / "a.onnx"), tmp_path / "b.onnx", external_data=True)
    assert (tmp_path / "b.onnx.data").read_bytes() == before
    assert_same(onnxlower.load(heavy()), onnxlower.load(tmp_path / "b.onnx"))


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_nothing_behind(tmp_path, monkeypatch, failure):
    def fail(_):
        yield b"start"
        raise failure

    (path := tmp_path / "out.onnx").write_bytes(b"old")
    module = onnxlower.load(heavy())
    monkeypatch.setattr(onnxlower.Tensor, "pieces", fail)
    with pytest.raises((InputError, KeyboardInterrupt)):
        onnxlower.save(module, path, external_data=True)
    assert os.listdir(tmp_path) == ["out.onnx"] and path.read_bytes() == b"old"


def test_pins():
    proto = text("y = Add(x, z)", inputs="float[N,-1] x, float[N,4] z")
    assert str(onnxlower.load(proto, {"x": (3, 4)}).graph.inputs[1].type) == "float32[3,4]"
    assert str(onnxlower.load(proto, dims={"N": 2}).graph.outputs[0].type) == "float32[2,4]"
    for shapes, dims, words in (
        ({"x": (3, 4)}, {"N": 2}, "both"),
        ({"z": (1, 5, 1)}, {}, "of rank 2"),
        ({}, {"n": 1}, "'N'"),
    ):
        with pytest.raises(InputError, match=words):
            onnxlower.load(proto, shapes, dims)


def nested(depth):
    return (
        "y = Neg(x)"
        if not depth
        else f"y = If<then_branch=t()=>(y){{{nested(depth - 1)}}}, else_branch=e()=>(y){{y = Abs(x)}}>(c)"
    )


def doubling(levels):
    header = '<domain:"l", opset_import:["":18,"l":1]>'
    functions = [f"{header} F{i}(a)=>(c){{b=l.F{i + 1}(a) c=l.F{i + 1}(b)}}" for i in range(levels)]
    return onnx.parser.parse_model(
        '<ir_version:9, opset_import:["":18,"l":1]> g(float x)=>(float y){y=l.F0(x)}' + " ".join(functions)
    )


def external(location):
    proto = text("y = Add(x, w)")
    weight = proto.graph.initializer.add(name="w", data_type=1, dims=[4], data_location=TensorProto.EXTERNAL)
    weight.external_data.add(key="location", value=location)
    return proto


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        (text("y = Neg(x)").SerializeToString()[:-9], "truncated"),
        (text("a = Add(x, b) b = Neg(a) y = Relu(b)"), "cycle"),
        (text("y = Add(x, nowhere)"), "nowhere"),
        (text("y = Neg(x) y = Abs(x)"), "'y' is defined twice"),
        (text("y = Add(x, k)", extra="<int64 k = {1}>"), "int64"),
        (text(nested(26), inputs="float[N,4] x, bool c"), "nested more than 24"),
        (doubling(30), "expands to more than"),
        (external("absent.bin"), "absent.bin"),
        (external("../outside.bin"), "outside the model's folder"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_bad_files_are_refused_with_their_cause(data, words, tmp_path):
    (path := tmp_path / "bad.onnx").write_bytes(data if isinstance(data, bytes) else data.SerializeToString())
    with pytest.raises(InputError, match=words):
        onnxlower.load(path)


def restored(proto, data):
    """Put back the payloads that the scanner left in the file."""
    tensors = [
        *proto.graph.initializer,
        *(a.t for node in proto.graph.node for a in node.attribute if a.HasField("t")),
    ]
    for tensor in tensors:
        for entry in [entry for entry in tensor.external_data if entry.key == wire.REGION_KEY]:
            offset, length = map(int, entry.value.split(":"))
            tensor.raw_data = data[offset : offset + length]
            tensor.external_data.remove(entry)
    return proto


def test_the_wire_scanner_agrees_with_protobuf_or_refuses(tmp_path):
    proto = heavy(300)
    proto.graph.node.append(
        helper.make_node("Constant", [], ["c"], value=numpy_helper.from_array(np.ones(260, np.float32)))
    )
    good, rng, agreed = proto.SerializeToString(), random.Random(0), 0
    structure = [*range(160), *range(len(good) - 1400, len(good))]  # the rest is one payload
    for _ in range(1500):
        data, at = bytearray(good), rng.choice(structure)
        data[at : at + rng.randrange(3)] = rng.randbytes(rng.randrange(3))
        (path := tmp_path / "m.onnx").write_bytes(data)
        try:
            ours = onnx.ModelProto.FromString(wire.without_payloads(SourceFile(path)))
        except (InputError, DecodeError):
            continue
        assert restored(ours, bytes(data)) == onnx.ModelProto.FromString(bytes(data))
        agreed += 1
        try:
            onnxlower.to_proto(onnxlower.load(path))
        except InputError:
            continue
    assert agreed > 300


FUNCTION = 'FUNCTIONS <domain:"local", opset_import:["":21, "com.microsoft":1]> '


def test_omitted_results_of_a_call_keep_their_slots():
    module = model("float[3] x", f'y,"" = local.f(x) {FUNCTION} f(x)=>(o,p){{o=Abs(x) p=Neg(x)}}')
    assert onnxlower.execute(module, {"x": np.float32([-1, 2, 3])})[0].tolist() == [1, 2, 3]


def test_sizes_are_not_shared_between_calls_or_elements_of_a_sequence():
    body = f"p=local.f(a) q=local.f(b) u=Shape(p) v=Shape(q) y=Sub(u,v) {FUNCTION} f(x)=>(o)<float[K] t>{{t=com.microsoft.Gelu(x) o=Neg(t)}}"
    assert "Sub" in onnxlower.pipeline("simplify")(model("float[A] a, float[B] b", body)).op_counts()
    body = "p=SequenceAt(s,@0) q=SequenceAt(s,@1) v=Shape(q) y=Expand(p,v)"
    result = onnxlower.pipeline("simplify")(model("seq(float[?]) s", body))
    assert onnxlower.execute(result, {"s": [np.ones(1, np.float32), np.ones(5, np.float32)]})[0].shape == (5,)


def test_a_function_attribute_may_default_to_a_graph():
    branch = "e()=>(float[1] b){b=Neg(x)}"
    proto = onnxlower.to_proto(
        model(
            "bool c, float[1] x",
            f"y=local.f(c,x) {FUNCTION} f(c,x)=>(o){{o=If<then_branch={branch}, else_branch={branch}>(c)}}",
        )
    )
    chosen = proto.functions[0].node[0].attribute[0]
    proto.functions[0].attribute_proto.append(helper.make_attribute("g", chosen.g))
    chosen.ClearField("g")
    chosen.ref_attr_name = "g"
    assert onnxlower.pipeline("simplify")(onnxlower.load(proto)).op_counts()["Neg"] == 2


def test_training_info_goes_once_the_graph_changes():
    proto = onnxlower.to_proto(model("float[2,3] x", "y=MatMul(x,W(3,3))"))
    proto.training_info.add().algorithm.name = "step"
    module = onnxlower.load(proto)
    assert onnxlower.to_proto(onnxlower.run(module, "")).training_info
    result = onnxlower.lower(module, "dla")
    assert not onnxlower.to_proto(result).training_info and "training_info" in str(result.report)


def test_a_checksum_of_external_data_is_checked(tmp_path):
    path, data = tmp_path / "m.onnx", tmp_path / "m.onnx.data"
    onnxlower.save(model("float[1,64] x", "y=MatMul(x,W(64,64))"), path, external_data=True)
    proto = onnx.load(path, load_external_data=False)
    proto.graph.initializer[0].external_data.add(
        key="checksum", value=hashlib.sha1(data.read_bytes()).hexdigest()
    )
    path.write_bytes(proto.SerializeToString())
    assert onnxlower.load(path, mapped=False).graph.ops
    data.write_bytes(bytes(data.stat().st_size))
    with pytest.raises(onnxlower.InputError, match="checksum"):
        onnxlower.load(path)


def test_a_model_is_not_parted_from_its_providers_binary(tmp_path):
    body = 'y=com.microsoft.EPContext<embed_mode=0,ep_cache_context="graph.bin">(x)'
    onnxlower.save(model("float[2] x", body, outputs="float[2] y"), tmp_path / "m.onnx")
    (tmp_path / "graph.bin").write_bytes(b"compiled")
    (tmp_path / "far").mkdir()
    module = onnxlower.load(tmp_path / "m.onnx")
    onnxlower.save(module, tmp_path / "near.onnx")
    with pytest.raises(onnxlower.InputError, match=r"graph\.bin"):
        onnxlower.save(module, tmp_path / "far/m.onnx")
