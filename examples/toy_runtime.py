"""A runtime with limits and faults that it tells nobody of, to try `--executor examples/toy_runtime.py:run`."""

import onnx
import onnxruntime

KERNELS = "Add Sub Mul Div Max Exp Sqrt Less Equal Where Cast MatMul Gather ReduceSum ReduceMax Reshape Transpose Softmax LeakyRelu"


def run(path, inputs):
    model = onnx.load(path)
    if model.opset_import[0].version > 18:
        raise RuntimeError("unsupported model")
    for node in model.graph.node:
        if node.op_type not in KERNELS.split():
            raise RuntimeError("unsupported model")
        if node.op_type in ("LeakyRelu", "Softmax"):
            node.ClearField("attribute")  # so alpha and axis are silently the defaults
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return dict(zip([each.name for each in session.get_outputs()], session.run(None, inputs), strict=True))
