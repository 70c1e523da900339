"""Facts about operators: their domains, which are random, and what they expect in each place.

A *place* is an index into a node's inputs.
"""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from onnx import NodeProto, defs

from ...inputs.roles import LAST_INDEX, MASK, NEW_COUNT, PAST_COUNT, POSITIONS, TOTAL_COUNT
from ..files.model import attribute, standard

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

WRITE_IN_PLACE = {
    *("GroupQueryAttention", "SparseAttention", "DynamicSparseAttention"),
    "DecoderMaskedMultiHeadAttention",
}
"""Operators that write new tokens where a count says, so a cache may have room to spare."""

COMPARE = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual"}

BIAS = "bias"
"""A mask that is added to the scores."""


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


class Keeper(NamedTuple):
    """The layout of an operator that reads a cache or a state, and outputs its next value."""

    pairs: Mapping[int, int]
    """For the place of each cache or state, the index of the output that has its next value."""
    past: int | None
    """A cache's axis for the past. A state has none."""
    batch: int = 0
    """The batch axis of the caches or states."""
    new: tuple[int, int] = (0, 1)
    """The axes of its first input for the batch and for the new tokens."""


_RECURRENT = Keeper({5: 1, 6: 2}, None, batch=1, new=(1, 0))
_STACKED = Keeper({4: 1}, 3, batch=1)  # keys and values in one tensor
_KEEPERS = {
    "Attention": Keeper({4: 1, 5: 2}, 2, new=(0, -2)),
    "com.microsoft.Attention": _STACKED,
    "com.microsoft.QAttention": _STACKED._replace(pairs={8: 1}),
    "GroupQueryAttention": Keeper({3: 1, 4: 2}, 2),
    "SparseAttention": Keeper({3: 1, 4: 2}, 2),
    "DynamicSparseAttention": Keeper({3: 1, 4: 2}, 2),
    "MultiHeadAttention": Keeper({6: 1, 7: 2}, 2),
    "DecoderMaskedMultiHeadAttention": Keeper({5: 1, 6: 2}, 2),
    "CausalConvWithState": Keeper({3: 1}, None, new=(0, -1)),
    "LinearAttention": Keeper({3: 1}, None),
    "GatedDeltaNet": Keeper({6: 1}, None),
    "NGramHashMapping": Keeper({3: 1}, None),
    **dict.fromkeys(["LSTM", "DynamicQuantizeLSTM", "GRU", "RNN"], _RECURRENT),
}


_KIND_BY_PLACE = {
    "GroupQueryAttention": {5: LAST_INDEX, 6: TOTAL_COUNT, 9: POSITIONS, 10: BIAS},
    "MultiHeadAttention": {4: MASK, 5: BIAS, 8: PAST_COUNT},
    "DecoderMaskedMultiHeadAttention": {3: MASK, 4: BIAS, 7: PAST_COUNT},
    "Attention": {3: BIAS, 6: TOTAL_COUNT},
    "com.microsoft.Attention": {3: MASK, 5: BIAS, 6: PAST_COUNT},
    "com.microsoft.QAttention": {5: MASK},
    "EmbedLayerNormalization": {7: MASK, 8: POSITIONS},
    "RotaryEmbedding": {3: POSITIONS},
    "com.microsoft.RotaryEmbedding": {1: POSITIONS},
    "MRotaryEmbedding": {1: POSITIONS},
    "RMSNormRotary": {2: POSITIONS},
    **{op: {0: POSITIONS} for op in ("Cos", "Sin")},
    **{op: {1: POSITIONS} for op in ("ScatterND", "ScatterElements")},
    **{op: {4: NEW_COUNT} for op, keeps in _KEEPERS.items() if keeps is _RECURRENT},
    "TensorScatter": {2: PAST_COUNT},
    "Range": {0: PAST_COUNT, 1: TOTAL_COUNT},
    "Softmax": {0: BIAS},
}


def keeper(domain: str, op_type: str) -> Keeper | None:
    """Return an operator's layout if it keeps a cache or a state, and otherwise None."""
    return _KEEPERS.get(f"{domain}.{op_type}") or _KEEPERS.get(op_type)


def expected_in(domain: str, op_type: str, place: int) -> str | None:
    """Return the kind of input that an operator takes in a place, if the place implies one."""
    return (_KIND_BY_PLACE.get(f"{domain}.{op_type}") or _KIND_BY_PLACE.get(op_type, {})).get(place)
