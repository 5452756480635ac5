"""A gather from a flat buffer with indices narrower than ONNX allows."""

from functools import cache

import onnx

from onnxlower.frontend import local_function
from onnxlower.ir import Function

FLAT_GATHER = "onnxlower.FlatGather"


@cache
def flat_gather_function(opset: int) -> Function:
    """A backend takes the call as one instruction. Any other runtime can run its body."""
    text = f"""
        <domain: "onnxlower", opset_import: ["" : {opset}]>
        FlatGather (data, indices) => (output) {{
            positions = Cast<to = 6>(indices)
            output = Gather<axis = 0>(data, positions)
        }}"""
    return local_function(onnx.parser.parse_function(text))
