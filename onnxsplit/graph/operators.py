"""Facts about operators: their domains, which are random, and what they read."""

from functools import cache

from onnx import NodeProto, defs

from ..model.model import standard
from ..model.walk import attribute

MICROSOFT, ML = "com.microsoft", "ai.onnx.ml"
SHAPE_READERS = frozenset({"Shape", "Size"})
NEED_PREPACKING = frozenset({"DequantizeLinear", "MatMulNBits"})
"""Operators whose products, without prepacking, turn the whole weight into floats at every run."""
_RANDOM = frozenset(
    {
        "Bernoulli",
        "BiasDropout",
        "BitmaskBiasDropout",
        "BitmaskDropout",
        "Multinomial",
        "RandomNormal",
        "RandomNormalLike",
        "RandomUniform",
        "RandomUniformLike",
    }
)


def is_random(node: NodeProto) -> bool:
    """Tell whether a node may draw random numbers, as a Dropout with a `training_mode` may."""
    if standard(node.domain) not in ("", MICROSOFT):
        return False
    may_train = node.op_type == "Dropout" and len(node.input) > 2 and bool(node.input[2])
    return may_train or node.op_type in _RANDOM


@cache
def is_standard(domain: str, op_type: str) -> bool:
    """Tell whether onnx itself defines an operator."""
    return isinstance(op_type, str) and defs.has(op_type, standard(domain))


def head_size(attention: NodeProto, width: int) -> int:
    """Return the size of an attention node's heads, given the `width` of its first input.

    A GroupQueryAttention's first input also holds any packed keys and values.
    """
    packed = 0 if any(attention.input[1:2]) else 2 * attribute(attention, "kv_num_heads", 0)
    return width // max(int(attribute(attention, "num_heads", 1) + packed), 1)
