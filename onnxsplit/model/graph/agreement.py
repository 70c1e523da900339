"""The output shapes on which onnx and onnxruntime agree, and those that one run can show.

An operator in `ALWAYS_AGREED` keeps its inferred shape. One in `PARTLY_AGREED` has a function that
replaces each doubtful size with None, or returns None if even the rank is in doubt.

`tests/graph/test_agreement.py` compares onnx with onnxruntime, over each operator's attributes. It
also checks that it covers every operator which onnxruntime loads. Any other, as of a newer opset,
keeps its inferred rank and no size.
"""

import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ..files.model import attribute, standard
from ..files.store import byte_size
from .arithmetic import Operation
from .operators import MICROSOFT, ML
from .value_type import Dim, ValueType

KnownDims = tuple[Dim, ...]

ALWAYS_AGREED = frozenset(
    re.findall(
        r"\w+",
        """
        Abs Acos Acosh Add AffineGrid And ArgMax ArgMin Asin Asinh Atan Atanh BatchNormalization
        Bernoulli Binarizer BitCast BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor
        BlackmanWindow Cast CastLike CategoryMapper CausalConvWithState Ceil Celu CenterCropPad Clip
        Col2Im Compress ConcatFromSequence Constant ConstantOfShape Conv ConvInteger Cos Cosh
        CumProd CumSum DFT DeformConv DepthToSpace DequantizeLinear Det Div Dropout
        DynamicQuantizeLinear Elu Equal Erf Exp Expand EyeLike Flatten Floor GRU Gather
        GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalLpPool GlobalMaxPool Greater
        GreaterOrEqual GridSample GroupNormalization HammingWindow HannWindow HardSigmoid HardSwish
        Hardmax Identity InstanceNormalization IsInf IsNaN LRN LSTM LabelEncoder LayerNormalization
        LeakyRelu Less LessOrEqual LinearAttention LinearClassifier Log LogSoftmax LpNormalization
        MatMul MatMulInteger Max MaxRoiPool MaxUnpool Mean MeanVarianceNormalization MelWeightMatrix
        Min Mish Mod Mul Multinomial Neg NegativeLogLikelihoodLoss NonMaxSuppression Not OneHot
        OneHotEncoder Optional OptionalGetElement OptionalHasElement Or Pad Pow QLinearConv
        QLinearMatMul QuantizeLinear RMSNormalization RNN RandomNormal RandomNormalLike
        RandomUniform RandomUniformLike Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp
        ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare RegexFullMatch Relu
        Reshape ReverseSequence RoiAlign RotaryEmbedding Round Scatter ScatterElements ScatterND
        Selu SequenceAt SequenceConstruct SequenceErase SequenceInsert SequenceLength Shape Shrink
        Sigmoid Sign Sin Sinh Size Softmax SoftmaxCrossEntropyLoss Softplus Softsign SpaceToDepth
        Split SplitToSequence Sqrt StringConcat StringNormalizer StringSplit Sub Sum Swish
        Tan Tanh TensorScatter TfIdfVectorizer ThresholdedRelu Tile TopK Transpose TreeEnsemble
        Trilu Unique Unsqueeze Where Xor
        """,
    )
)
_LEAST_OPEN_END = 2**31 - 1

_LARGEST_OPERANDS = 1 << 28  # bytes
_BY_SHAPES_ALONE = {
    *(("", op) for op in ("AveragePool", "Concat", "ConvTranspose", "Einsum", "LpPool", "MaxPool")),
    ("", "PRelu"),
    *((ML, op) for op in ("FeatureVectorizer", "LinearRegressor", "SVMClassifier", "SVMRegressor")),
    *(
        (MICROSOFT, op)
        for op in (
            *("Attention", "BiasAdd", "BiasSoftmax", "BiasSplitGelu", "DynamicQuantizeLSTM"),
            *("DynamicQuantizeMatMul", "EmbedLayerNormalization", "FusedConv", "FusedGemm"),
            *(
                "FusedMatMul",
                "GatherBlockQuantized",
                "GridSample",
                "MatMulIntegerToFloat",
                "MultiHeadAttention",
            ),
            *("QAttention", "QGemm", "QLinearAdd", "QLinearAveragePool", "QLinearConcat"),
            *("QLinearGlobalAveragePool", "QLinearLeakyRelu", "QLinearMul", "QLinearSigmoid"),
            *("QLinearSoftmax", "QLinearWhere"),
        )
    ),
}
_FIRST_OPERAND_THAT_MATTERS = {
    "Compress": 1,
    "MaxUnpool": 2,
    "Range": 0,
    "Resize": 1,
    "Slice": 1,
    "Squeeze": 1,
    "Upsample": 1,
}
"""For each operator, the operand from which on the elements also decide the output's shape."""


def agreed(operation: Operation, inferred: ValueType) -> ValueType:
    """Return as much of an inferred type as onnxruntime is sure to bear out."""
    op = operation.node.op_type
    if op == "SplitToSequence" and operation.operand(1):  # the two then differ on `keepdims`
        return inferred if attribute(operation.node, "keepdims", 1) else inferred.element_only()
    if op in ALWAYS_AGREED:
        return inferred
    if op not in PARTLY_AGREED or inferred.dims is None:
        return inferred.rank_only()
    return inferred._replace(dims=PARTLY_AGREED[op](operation, inferred.dims))


def _concat(operation: Operation, dims: KnownDims) -> KnownDims:
    """Keep the size of the joined axis, and each other size that the operands all have.

    onnxruntime lets an empty operand have any shape. So if some operands are known not to be empty,
    only those are compared.
    """
    shapes = [operation.dims(place) for place in range(len(operation.node.input))]
    filled = [s for s in shapes if s and all(isinstance(size, int) and size for size in s)]
    witnesses = [s if s and len(s) == len(dims) else (None,) * len(dims) for s in filled or shapes]
    along = attribute(operation.node, "axis", 0) % max(len(dims), 1)
    return tuple(
        dim if axis == along or all(shape[axis] == dim for shape in witnesses) else None
        for axis, dim in enumerate(dims)
    )


def _conv_transpose(operation: Operation, dims: KnownDims) -> KnownDims | None:
    """Drop the spatial sizes under SAME padding, and all but the batch under `output_shape`.

    onnx and onnxruntime differ on SAME with `output_padding`, and onnx drops axes from some
    `output_shape`s.
    """
    node, image = operation.node, operation.dims(0)
    if attribute(node, "output_shape"):
        return image and (image[0], *[None] * (len(image) - 1))
    if attribute(node, "auto_pad", b"").startswith(b"SAME"):
        return (*dims[:2], *[None] * len(dims[2:]))
    return dims


def _einsum(operation: Operation, dims: KnownDims) -> KnownDims:
    """Keep only the sizes that are numbers above 1.

    onnx takes each axis from the first operand that has it, whereas onnxruntime broadcasts.
    """
    return tuple(dim if isinstance(dim, int) and dim > 1 else None for dim in dims)


def _non_zero(operation: Operation, dims: KnownDims) -> KnownDims:
    """Drop the sizes if the input may be a scalar, which onnxruntime treats as a vector."""
    return dims if operation.dims(0) else (None, None)


def _pool(operation: Operation, dims: KnownDims) -> KnownDims:
    """Keep the batch, the channels, and each spatial size that is sure to be right.

    onnxruntime drops a last window that starts in the padding, and ignores dilations when it pads
    for SAME.
    """
    node, rank = operation.node, len(dims) - 2
    image = operation.dims(0) or (None,) * len(dims)
    ones = [1] * rank
    strides, dilations = attribute(node, "strides", ones), attribute(node, "dilations", ones)
    kernel, pads = attribute(node, "kernel_shape", ones), attribute(node, "pads", [0] * 2 * rank)
    same, ceil = attribute(node, "auto_pad", b"").startswith(b"SAME"), attribute(node, "ceil_mode")

    def agree(axis: int, before: Dim, after: Dim) -> bool:
        if not (isinstance(before, int) and isinstance(after, int)):
            return False
        if same:
            return not ceil and dilations[axis] == 1
        window = (kernel[axis] - 1) * dilations[axis] + 1
        fits = window <= before + pads[axis] + pads[rank + axis]
        return bool(fits and (after - 1) * strides[axis] < before + pads[axis])

    sizes = enumerate(zip(image[2:], dims[2:], strict=True))
    return (
        *dims[:2],
        *(after if agree(axis, before, after) else None for axis, (before, after) in sizes),
    )


def _prelu(operation: Operation, dims: KnownDims) -> KnownDims | None:
    """Keep the sizes that the slope cannot enlarge.

    onnxruntime also broadcasts the input to the slope, which onnx does not expect.
    """
    slope = operation.dims(1)
    if slope is None or len(slope) > len(dims):
        return None
    padded = (*[1] * (len(dims) - len(slope)), *slope)
    return tuple(
        dim if other in (1, dim) or (isinstance(dim, int) and dim > 1) else None
        for dim, other in zip(dims, padded, strict=True)
    )


def _range(operation: Operation, dims: KnownDims) -> KnownDims:
    """Drop the length of a range of floats, which onnx and onnxruntime round differently."""
    return dims if all(value.dtype.kind in "iu" for value in operation.values.values()) else (None,)


def _resize(operation: Operation, dims: KnownDims) -> KnownDims:
    """Keep the sizes that are given outright, are not scaled, or are the same in both precisions.

    onnxruntime multiplies by a scale in single precision, and onnx in double.
    """
    node, image = operation.node, operation.dims(0)
    axes = attribute(node, "axes", range(len(dims)))
    if (
        attribute(node, "keep_aspect_ratio_policy", b"stretch") != b"stretch"
        or min(axes, default=0) < 0
    ):
        return (None,) * len(dims)
    if operation.elements(3):
        return dims
    scales = attribute(node, "scales") or operation.elements(2 if len(node.input) > 2 else 1)
    if not (image and scales and len(scales) == len(axes)):
        return (None,) * len(dims)
    sizes = list(image)
    for axis, scale in zip(axes, scales, strict=True):
        size = image[axis]
        if scale != 1:
            scaled = (
                np.floor(np.float32(scale) * np.float32(size)) if isinstance(size, int) else None
            )
            sizes[axis] = dims[axis] if dims[axis] == scaled else None
    return tuple(sizes)


def _slice(operation: Operation, dims: KnownDims) -> KnownDims:
    """Drop the size of a sliced axis if its end or step is unknown, or onnx may be wrong.

    With a negative step, onnxruntime takes a very large end to mean the start of the axis. At
    opset 10, onnx lets a sliced axis keep its name.
    """
    node = operation.node
    ends = attribute(node, "ends") or operation.elements(2)
    axes = (
        operation.elements(3)
        if operation.operand(3)
        else attribute(node, "axes", range(len(ends or ())))
    )
    steps = operation.elements(4) if operation.operand(4) else [1] * len(ends or ())
    data = operation.dims(0)
    if not (data and axes and all(isinstance(axis, int) for axis in axes)):
        return (None,) * len(dims)
    if not (ends and steps) or not all(isinstance(n, int) for n in (*ends, *steps)):
        sliced = {axis % len(data) for axis in axes}
        return tuple(None if axis in sliced else dim for axis, dim in enumerate(data))
    sizes = list(dims)
    for axis, end, step in zip(axes, ends, steps, strict=False):
        if isinstance(dims[axis], str) or (step < 0 and end >= _LEAST_OPEN_END):
            sizes[axis] = None
    return tuple(sizes)


def _squeeze(operation: Operation, dims: KnownDims) -> KnownDims | None:
    """Drop the rank if the list of axes is empty: it means none to onnx, and all to onnxruntime."""
    return None if [] in (operation.elements(1), attribute(operation.node, "axes")) else dims


PARTLY_AGREED: Mapping[str, Callable[[Operation, KnownDims], KnownDims | None]] = {
    "AveragePool": _pool,
    "Concat": _concat,
    "ConvTranspose": _conv_transpose,
    "Einsum": _einsum,
    "LpPool": _pool,
    "MaxPool": _pool,
    "NonZero": _non_zero,
    "PRelu": _prelu,
    "Range": _range,
    "Resize": _resize,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Upsample": _resize,
}


def can_be_measured(operation: Operation, inferred: Sequence[ValueType | None]) -> bool:
    """Tell whether a run on zeros would add sizes that hold for every feed."""
    node, operands = operation.node, operation.types.values()
    op, first = (standard(node.domain), node.op_type), _FIRST_OPERAND_THAT_MATTERS.get(node.op_type)
    elements_known = operation.whole_values.keys() >= set(filter(None, node.input[first:]))
    if not (op in _BY_SHAPES_ALONE or (not op[0] and first is not None and elements_known)):
        return False
    outputs = (typed for typed, name in zip(inferred, node.output, strict=False) if name)
    if all(typed and typed.is_static for typed in outputs):
        return False
    return all(typed and typed.is_static for typed in operands) and (
        sum(byte_size(t.element, t.sizes) for t in operands if t) <= _LARGEST_OPERANDS
    )
