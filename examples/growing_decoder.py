"""Writes a decode step with random weights that concatenates its cache, as Optimum's do: growing_decoder.py FILE"""

import sys

import numpy as np
import onnx

STEP = """
<ir_version: 9, opset_import: ["" : 18]>
step (int64[1,1] input_ids, float[1,2,past,8] past_key, float[1,2,past,8] past_value)
    => (float[1,1,64] logits, float[1,2,total,8] present_key, float[1,2,total,8] present_value)
    <int64[4] heads = {1,2,1,8}, int64[3] merged = {1,1,16}, float scale = {0.35}> {
  position = Shape<start=2, end=3>(past_key)
  word = Gather(words, input_ids)
  place = Gather(places, position)
  x = Add(word, place)
  q = MatMul(x, queries)
  k = MatMul(x, keys)
  v = MatMul(x, values)
  query = Reshape(q, heads)
  key = Reshape(k, heads)
  value = Reshape(v, heads)
  present_key = Concat<axis=2>(past_key, key)
  present_value = Concat<axis=2>(past_value, value)
  turned = Transpose<perm=[0,1,3,2]>(present_key)
  scores = MatMul(query, turned)
  scaled = Mul(scores, scale)
  weights = Softmax<axis=-1>(scaled)
  mixed = MatMul(weights, present_value)
  attended = Reshape(mixed, merged)
  y = Add(x, attended)
  logits = MatMul(y, head)
}
"""
SHAPES = {"words": (64, 16), "places": (128, 16), "head": (16, 64)} | dict.fromkeys(
    ("queries", "keys", "values"), (16, 16)
)


def write(path):
    model, rng = onnx.parser.parse_model(STEP), np.random.default_rng(0)
    for name, shape in SHAPES.items():
        weights = rng.normal(0, 0.5, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    onnx.save(model, path)


if __name__ == "__main__":
    write(sys.argv[1])
