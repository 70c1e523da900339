"""Deciding when one run of a node on static operands shows sizes that inference leaves open."""

from collections.abc import Sequence

from ..model.model import standard
from ..model.tensors import byte_size
from .operation import Operation
from .operators import MICROSOFT, ML
from .value_type import ValueType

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
