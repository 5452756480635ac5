"""Executors that misbehave, each in one way."""

import os
import runpy
import time
from pathlib import Path

import numpy as np
import onnx

toy = runpy.run_path(Path(__file__).parents[2] / "examples/toy_runtime.py")["run"]


def pid(path, inputs):
    print("a runtime may print")
    return {"y": np.full((2,), os.getpid(), np.float32)}


def crashes(path, inputs):
    os.abort()


def hangs(path, inputs):
    time.sleep(600)


def returns_a_list(path, inputs):
    return list(inputs.values())


def widens(path, inputs):
    return {name: array.astype(np.float64)[None] for name, array in toy(path, inputs).items()}


def _wrong_if(path, inputs, condition):
    results = toy(path, inputs)
    return (
        {name: array + 1 for name, array in results.items()} if condition(onnx.load(path).graph) else results
    )


def long_sums_are_wrong(path, inputs):
    def has_one(graph):
        long = {
            each.name
            for each in (*graph.input, *graph.value_info)
            if any(d.dim_value > 64 for d in each.type.tensor_type.shape.dim)
        }
        return any(node.op_type == "ReduceSum" and node.input[0] in long for node in graph.node)

    return _wrong_if(path, inputs, has_one)


def fuses_wrongly(path, inputs):
    def has_the_pair(graph):
        roots = {node.output[0] for node in graph.node if node.op_type == "Exp"}
        return any(node.op_type == "LeakyRelu" and node.input[0] in roots for node in graph.node)

    return _wrong_if(path, inputs, has_the_pair)


def flushes_small_probabilities(path, inputs):
    results = _in_onnxruntime(path, inputs)
    if not any(node.op_type == "Softmax" for node in onnx.load(path).graph.node):
        return results
    return {
        name: np.where(np.abs(each) < 3e-4 * np.abs(each).max(), 0, each) for name, each in results.items()
    }


def _in_onnxruntime(path, inputs):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return dict(zip((each.name for each in session.get_outputs()), session.run(None, inputs), strict=True))


def has_a_slow_mish(path, inputs):
    """It claims a nanosecond for each element of each op, and forty for Mish."""
    elements = max(each.size for each in inputs.values()) if inputs else 1
    work = sum(40 if node.op_type == "Mish" else 1 for node in onnx.load(path).graph.node)
    return _in_onnxruntime(path, inputs) | {"#seconds": 1e-9 * elements * work}


def misreads_odd_lstms(path, inputs):
    nodes = onnx.load(path).graph.node
    odd = any(
        {"clip", "activations"} & {each.name for each in node.attribute} or any(node.input[7:])
        for node in nodes
    )
    return {name: each + odd for name, each in _in_onnxruntime(path, inputs).items()}


def is_imprecise_at_real_sizes(path, inputs):
    results = _in_onnxruntime(path, inputs)
    return {
        name: each + np.float32(1.5e-3 * (each.size > 3_000)) * np.abs(each).max()
        for name, each in results.items()
    }


def fuses_three_wrongly(path, inputs):
    chain = " ".join(node.op_type for node in onnx.load(path).graph.node)
    return {
        name: each + np.float32("Exp LeakyRelu Sigmoid" in chain)
        for name, each in _in_onnxruntime(path, inputs).items()
    }


def reads_nan_as_zero(path, inputs):
    return _in_onnxruntime(path, {name: np.nan_to_num(each) for name, each in inputs.items()})


def normalises_only_by_constants(path, inputs):
    (node,) = onnx.load(path).graph.node
    if len(node.output) > 1 or not inputs.keys().isdisjoint(node.input[1:]):
        raise ValueError("no such layer")
    return _in_onnxruntime(path, inputs)


def gathers_only_with_full_indices(path, inputs):
    model = onnx.load(path)
    (node,) = model.graph.node
    shapes = {each.name: each.dims for each in model.graph.initializer} | {
        k: v.shape for k, v in inputs.items()
    }
    axis = next((each.i for each in node.attribute), 0)
    if not np.array_equal(*(np.delete(shapes[name], axis) for name in node.input)):
        raise ValueError("the shapes differ")
    return _in_onnxruntime(path, inputs)


def has_one_scale_only_for_uint8(path, inputs):
    graph = onnx.load(path).graph
    arrays = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer} | inputs
    steps, scale = (arrays[name] for name in graph.node[0].input[:2])
    if steps.dtype != np.uint8 and scale.size == 1:
        raise ValueError("no such kernel")
    return _in_onnxruntime(path, inputs)


def pools_only_plainly(path, inputs):
    (node,) = onnx.load(path).graph.node
    settings = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    if "strides" not in settings:
        raise ValueError("no strides")
    odd = len(settings["strides"]) != 2 or max(settings.get("dilations", [1])) > 1 or len(node.output) > 1
    return {name: each + odd for name, each in _in_onnxruntime(path, inputs).items()}


def reverses_ties(path, inputs):
    """Of equal elements, its TopK takes the last."""
    from onnx.reference import ReferenceEvaluator
    from onnx.reference.op_run import OpRun

    class TopK(OpRun):
        def _run(self, x, k, axis=-1, largest=1, sorted=1):
            order = np.flip(np.argsort(x if largest else -x, axis, kind="stable"), axis)
            places = np.take(order, range(k[0]), axis)
            return np.take_along_axis(x, places, axis), places

    evaluator = ReferenceEvaluator(str(path), new_ops=[TopK])
    return dict(zip(evaluator.output_names, evaluator.run(None, inputs), strict=True))


def needs_a_kernel_shape_in_3d(path, inputs):
    (node,) = onnx.load(path).graph.node
    settings = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    results = _in_onnxruntime(path, inputs)
    return {
        name: each + (each.ndim == 5 and "kernel_shape" not in settings) for name, each in results.items()
    }


def adds_in_float32(path, inputs):
    return {k: v.astype(np.float32).astype(v.dtype) for k, v in _in_onnxruntime(path, inputs).items()}


def finds_nothing_equal(path, inputs):
    return {name: np.zeros_like(each) for name, each in _in_onnxruntime(path, inputs).items()}


def is_off_by_a_hundredth(path, inputs):
    return {name: each + np.float32(0.01) for name, each in _in_onnxruntime(path, inputs).items()}


def lags_in_opset_22(path, inputs):
    if onnx.load(path).opset_import[0].version >= 22:
        raise RuntimeError("no kernel")
    return _in_onnxruntime(path, inputs)


def rounds_ties_outward_and_shows_one_output(path, inputs):
    if len(onnx.load(path).graph.output) > 1:
        raise ValueError("no inner values")
    return _in_onnxruntime(path, {name: x * np.float32(1 + 2**-23) for name, x in inputs.items()})


def is_also_off_by_a_half(path, inputs):
    return {name: 1.5 * y for name, y in rounds_ties_outward_and_shows_one_output(path, inputs).items()}


def saturates_bytes(path, inputs):
    node, *more = onnx.load(path).graph.node or [onnx.NodeProto()]
    if (
        more
        or node.op_type != "Add"
        or len(inputs) != 2
        or any(each.dtype != np.uint8 for each in inputs.values())
    ):
        return _in_onnxruntime(path, inputs)
    return {
        node.output[0]: np.minimum(sum(each.astype(int) for each in inputs.values()), 255).astype(np.uint8)
    }


def has_no_pad(path, inputs):
    if any(node.op_type == "Pad" for node in onnx.load(path).graph.node):
        raise ValueError("no such layer")
    return _in_onnxruntime(path, inputs)


def refuses_everything(path, inputs):
    raise ValueError("no such layer")


def ignores_ceil_mode(path, inputs):
    model = onnx.load(path)
    for each in (each for each in model.graph.node[0].attribute if each.name == "ceil_mode"):
        each.i = 0
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return _in_onnxruntime(model.SerializeToString(), inputs)
