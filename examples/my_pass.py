"""A pass of one's own: onnxlower opt MODEL -o OUT --passes examples/my_pass.py:relu_after_pool"""

from onnxlower import Builder, Op, Value, rule


@rule("Relu -> MaxPool")
def relu_after_pool(relu: Op, pool: Op, b: Builder) -> Value | None:
    """max(relu(x)) = relu(max(x)), and after pooling there is less to do."""
    if len(pool.results) > 1 or b.is_shared(relu.output):
        return None
    return b.op("Relu", b.like(pool, relu.input)[0])
