"""Families of standard ops that inference, rules and targets treat alike."""


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


COMPARISONS = _ops("Equal Greater Less GreaterOrEqual LessOrEqual")
# Each element of the result comes from the same element of the first operand alone.
UNARY = _ops(
    """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Celu Clip Cos Cosh Elu Erf Exp
    Expm1 Floor Gelu HardSigmoid HardSwish IsInf IsNaN LeakyRelu Log Log1p Mish Neg Not Reciprocal
    Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh
    ThresholdedRelu"""
)
BROADCASTING = COMPARISONS | _ops(
    """Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Max Mean Min Mod Mul Or Pow PRelu Sub
    Sum Where Xor"""
)
ELEMENTWISE = UNARY | BROADCASTING
COMMUTATIVE = _ops("Add Mul And Or Xor Equal BitwiseAnd BitwiseOr BitwiseXor")
REDUCTIONS = _ops(
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare"""
)
SOFTMAXES = _ops("Softmax LogSoftmax Hardmax")
QUANTIZERS = _ops("QuantizeLinear DequantizeLinear")
# The elements stay in order; only the shape changes.
RESHAPES = _ops("Reshape Flatten Squeeze Unsqueeze")
GATHERS = _ops("Gather GatherElements GatherND")
# Every element of the result is an element of the first operand.
REARRANGING = (
    RESHAPES
    | GATHERS
    | _ops(
        """Identity Transpose Slice Split Expand Tile Compress DepthToSpace SpaceToDepth
        ReverseSequence"""
    )
)
RECURRENT = _ops("LSTM GRU RNN")
CONTROL_FLOW = _ops("If Loop Scan SequenceMap")
RANDOM = _ops("Bernoulli Dropout Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
# The result jumps when an operand crosses a threshold, however slightly.
DECIDING = COMPARISONS | _ops("ArgMax ArgMin TopK Hardmax Floor Ceil Round Sign NonMaxSuppression")
# Ops that rules name but that an older onnx package does not have.
RECENT = _ops("Expm1 Log1p")
# The standard does not say what these make of a NaN, and runtimes differ.
OPEN_ON_NAN = _ops(
    """ArgMax ArgMin Celu Clip Elu GlobalMaxPool Hardmax HardSigmoid HardSwish Max MaxPool Min QuantizeLinear
    ReduceLogSumExp ReduceMax ReduceMin Relu Selu Shrink Sign ThresholdedRelu TopK"""
)
# Whether an infinite or nearly infinite operand gives NaN depends on how these are implemented.
OPEN_ON_INFINITY = (
    RECURRENT
    | SOFTMAXES
    | (REDUCTIONS - _ops("ReduceMax ReduceMin"))
    | _ops(
        """AveragePool BatchNormalization Conv ConvTranspose Einsum Gelu Gemm GlobalAveragePool GlobalLpPool
        GlobalMaxPool GroupNormalization HardSwish InstanceNormalization LayerNormalization LpNormalization
        LpPool LRN MatMul MaxPool MeanVarianceNormalization Mish Resize RMSNormalization Softsign Upsample"""
    )
)
