"""Rules and passes that are wrong on purpose."""

import os
import time
from dataclasses import replace

from onnxlower import DType, module_pass, rule


@rule("Sub")
def swaps_operands(op, b):
    return None if op.origin else b.sub(*op.operands[::-1])


@rule("Relu")
def relu_as_abs(op, b):
    return b.op("Abs", op.input)


@rule("Transpose")
def forgets_to_transpose(op, b):
    return b.reshape(op.input, op.output.shape)


@rule("Cast -> Cast")
def skips_a_lossy_cast(first, second, b):
    return b.op("Cast", first.input, to=second.output.dtype)


@rule("Div")
def rounds_down(op, b):
    if op.output.dtype.is_integer:
        return b.cast(
            b.op("Floor", b.div(*(b.cast(each, DType.FLOAT) for each in op.operands))), op.output.dtype
        )


@rule("Where")
def multiplies_a_mask(op, b):
    if op.output.dtype.is_float:
        mask = b.cast(op.input, op.output.dtype)
        return b.add(b.mul(mask, op.operands[1]), b.mul(b.sub(1, mask), op.operands[2]))


@rule("Softmax")
def wrong_axis(op, b):
    return None if op.origin else b.op("Softmax", op.input, axis=0)


@rule("Conv")
def drops_the_bias(op, b):
    return b.like(op, *op.operands[:2]) if op.optional(2) else None


@rule("Greater")
def not_strict(op, b):
    return b.op("Not", b.op("Less", *op.operands))


@rule("Concat")
def reverses_parts(op, b):
    return None if op.origin else b.like(op, *op.operands[::-1])


@rule("Sigmoid")
def slightly_off(op, b):
    return b.op("HardSigmoid", op.input, alpha=0.25)


@module_pass
def dies_on_relu(module):
    if "Relu" in module.op_counts():
        os.abort()
    return module


@module_pass
def hangs_on_relu(module):
    time.sleep(60 * ("Relu" in module.op_counts()))
    return module


@module_pass
def raises_on_relu(module):
    assert "Relu" not in module.op_counts()
    return module


@module_pass
def label(module, text="none", times=1):
    return replace(module, metadata={"label": text * times})
