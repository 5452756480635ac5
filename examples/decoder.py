"""Writes an int4 decoder with random weights, laid out as onnxruntime's model builder does: decoder.py FOLDER"""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

BLOCK, POSITIONS = 32, 256


class Decoder:
    """Each weight goes to the data file as it is drawn, so a model may be larger than memory."""

    def __init__(self, data, width, heads, shared_heads):
        self.data, self.width, self.heads, self.shared = data, width, heads, shared_heads
        self.head, self.rng = width // heads, np.random.default_rng(0)
        self.nodes, self.weights, self.caches, self.presents = [], [], [], []

    def weight(self, array):
        dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = TensorProto(name=f"weight{len(self.weights)}", data_type=dtype, dims=array.shape)
        tensor.data_location = TensorProto.EXTERNAL
        for key, item in {
            "location": "model.onnx.data",
            "offset": self.data.tell(),
            "length": array.nbytes,
        }.items():
            tensor.external_data.add(key=key, value=str(item))
        self.data.write(array.tobytes())
        self.weights.append(tensor)
        return tensor.name

    def op(self, code, *inputs, outputs=None, **attributes):
        domain, _, op_type = code.rpartition(".")
        outputs = outputs or [f"{op_type}{len(self.nodes)}"]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, domain=domain, **attributes))
        return outputs[0]

    def integers(self, items):
        return self.op("Constant", value=onnx.numpy_helper.from_array(np.array(items, np.int64)))

    def linear(self, x, depth, columns, outputs=None):
        steps = np.frombuffer(self.rng.bytes(columns * depth // 2), np.uint8).reshape(columns, -1, BLOCK // 2)
        scales = (self.rng.random(steps.shape[:2], np.float32) - 0.5) / depth**0.5
        sizes = {"K": depth, "N": columns, "bits": 4, "block_size": BLOCK}
        return self.op(
            "com.microsoft.MatMulNBits", x, self.weight(steps), self.weight(scales), outputs=outputs, **sizes
        )

    def norm(self, x):
        return self.op(
            "SimplifiedLayerNormalization", x, self.weight(np.ones(self.width, np.float32)), axis=-1
        )

    def layer(self, number, x, lengths_and_angles):
        past, present = (
            [f"{age}.{number}.{part}" for part in ("key", "value")] for age in ("past_key_values", "present")
        )
        self.caches += past
        self.presents += present
        packed = self.linear(self.norm(x), self.width, (self.heads + 2 * self.shared) * self.head)
        mixed = self.op(
            "com.microsoft.GroupQueryAttention", packed, "", "", *past, *lengths_and_angles,
            outputs=[f"mixed{number}", *present], num_heads=self.heads, kv_num_heads=self.shared, do_rotary=1,
        )  # fmt: skip
        x = self.op("Add", x, self.linear(mixed, self.width, self.width))
        normed, inner = self.norm(x), 3 * self.width
        gate, up = (self.linear(normed, self.width, inner) for _ in "gu")
        gated = self.op("Mul", self.op("Mul", gate, self.op("Sigmoid", gate)), up)
        return self.op("Add", x, self.linear(gated, inner, self.width))

    def graph(self, layers, vocabulary):
        ones = self.op("ReduceSum", "attention_mask", self.integers([1]), keepdims=0)
        room = self.op("Gather", self.op("Shape", "attention_mask"), self.integers(1))
        lengths = [
            self.op("Cast", each, to=TensorProto.INT32)
            for each in (self.op("Sub", ones, self.integers([1])), room)
        ]
        angles = np.outer(np.arange(POSITIONS), 1e4 ** -np.linspace(0, 1, self.head // 2)).astype(np.float32)
        shared = [*lengths, self.weight(np.cos(angles)), self.weight(np.sin(angles))]
        x = self.op(
            "Gather", self.weight(self.rng.standard_normal((vocabulary, self.width), np.float32)), "input_ids"
        )
        for number in range(layers):
            x = self.layer(number, x, shared)
        self.linear(self.norm(x), self.width, vocabulary, ["logits"])

        def declared(name, dtype, *dims):
            return helper.make_tensor_value_info(name, dtype, ["batch_size", *dims])

        def caches(names, length):
            return [declared(name, TensorProto.FLOAT, self.shared, length, "kv_cache_dim") for name in names]

        inputs = [
            declared("input_ids", TensorProto.INT64, "sequence_length"),
            declared("attention_mask", TensorProto.INT64, "total_sequence_length"),
            *caches(self.caches, "past_sequence_length"),
        ]
        outputs = [
            declared("logits", TensorProto.FLOAT, "sequence_length", vocabulary),
            *caches(self.presents, "total_sequence_length"),
        ]
        return helper.make_graph(self.nodes, "decoder", inputs, outputs, self.weights)


def write(folder, layers=2, width=64, heads=4, shared_heads=2, vocabulary=256):
    Path(folder).mkdir(parents=True, exist_ok=True)
    with Path(folder, "model.onnx.data").open("wb") as data:
        graph = Decoder(data, width, heads, shared_heads).graph(layers, vocabulary)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    Path(folder, "model.onnx").write_bytes(
        helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
    )
    return Path(folder, "model.onnx")


if __name__ == "__main__":
    print(write(sys.argv[1]))
