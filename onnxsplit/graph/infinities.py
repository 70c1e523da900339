"""Finding the infinities that a model makes on purpose, to tell them from an overflow."""

from collections.abc import Iterator

import numpy as np
from onnx import TensorProto

from ..model.model import Model
from ..model.tensors import byte_size, to_array
from ..model.walk import all_tensors, every_node
from ..runner import infinities_from

_FLOATS = (TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE)
_MULTIPLY = ("Conv", "ConvTranspose", "Gemm", "MatMul", "MatMulNBits", "NhwcConv")
_LARGEST_TABLE = 1 << 26  # bytes; a larger constant is an embedding, and no mask


def own_infinities(model: Model) -> list[str]:
    """Return "-inf" and "inf", as far as a model's constants or its logarithms can make them."""
    found = {each for value in _constants(model) for each in infinities_from(value)}
    if any(node.op_type in ("Log", "LogSoftmax") for node in every_node(model)):
        found.add("-inf")
    return sorted(found)


def _constants(model: Model) -> Iterator[np.ndarray]:
    """Yield the float constants that may be a mask or its fill. A product's weights are not."""
    nodes = list(every_node(model))
    read = {name for node in nodes if node.op_type not in _MULTIPLY for name in node.input}
    weights = (item.proto for item in model.weights if isinstance(item.proto, TensorProto))
    for tensor in (*(each for each in weights if each.name in read), *all_tensors(nodes)):
        is_small = byte_size(tensor.data_type, tensor.dims) <= _LARGEST_TABLE
        if tensor.data_type in _FLOATS and is_small:
            yield to_array(tensor, model.store)
    for node in (node for node in nodes if node.op_type == "Constant"):
        yield np.array([value for held in node.attribute for value in (held.f, *held.floats)])
