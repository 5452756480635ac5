"""Small models in a short form of ONNX text."""

import re

import numpy as np
import onnx

import onnxlower

_LITERAL = re.compile(r"(?<![\w=\]>])(?<!= )(\[[-\d, ]*\]|W\([\d,]*\)|[#@][-\w.]+)")


def model(inputs, body, opset=21, outputs="y", constants="", ml=3):
    """In `body`, [1,2] is an int64 vector, @1 an int64 scalar, #0.5 a float, and W(2,3) random floats."""
    weights, rng = [], np.random.default_rng(0)

    def named(match):
        text = match[1]
        if text[0] in "#@":
            array = np.float32(text[1:]) if text[0] == "#" else np.int64(text[1:])
        else:
            numbers = [int(each) for each in re.findall(r"-?\d+", text)]
            array = (
                np.array(numbers, np.int64)
                if text[0] == "["
                else rng.uniform(0.2, 1, numbers).astype(np.float32)
            )
        weights.append(onnx.numpy_helper.from_array(np.asarray(array), f"k{len(weights)}"))
        return weights[-1].name

    body, _, functions = body.partition("FUNCTIONS")
    domains = "".join(f", {domain} : 1" for domain in set(re.findall(r'domain:("\w+")', functions)))
    domains += "".join(
        f', "{name}" : {n}' for name, n in {"com.microsoft": 1, "ai.onnx.ml": ml}.items() if name in body
    )
    header = f'<ir_version: 10, opset_import: ["" : {opset}{domains}]>'
    given = f"<{constants}>" if constants else ""
    proto = onnx.parser.parse_model(
        f"{header} g ({inputs}) => ({outputs}) {given} {{ {_LITERAL.sub(named, body)} }} {functions}"
    )
    proto.graph.initializer.extend(weights)
    return onnxlower.load(proto)


def assert_same(before, after, **options):
    onnxlower.verify(after)
    onnx.checker.check_model(onnxlower.to_proto(after), full_check=True)
    found = onnxlower.validate(before, after, **options)
    assert found, found


def lowered(module, target, **options):
    """Lower a module, which has to become legal and keep its results."""
    result = onnxlower.lower(module, target, **options)
    assert result.report.legal, str(result.report)
    assert_same(module, result.module)
    return result


def inner_dtypes(module):
    outputs = set(module.graph.outputs)
    return {str(value.dtype) for op in module.graph.walk() for value in op.results if value not in outputs}
