"""Key-value caches: the inputs that a decoder extends and hands back as outputs."""

import re
from typing import NamedTuple

from onnx import TensorProto, ValueInfoProto

from ..model.walk import attribute
from .flow import Flow
from .operators import head_size

_PAST = re.compile(r"(?<![a-z])past(_key_values)?(?![a-z])", re.IGNORECASE)
_PRESENT_SPELLINGS = ("present", "present_key_values", "new")
_ATTENTION_SLOTS = {  # (input, output) places of the key and of the value
    "GroupQueryAttention": [(3, 1), (4, 2)],
    "MultiHeadAttention": [(6, 1), (7, 2)],
    "Attention": [(4, 1), (5, 2)],
}


class Cache(NamedTuple):
    """A key-value cache, by the names of its input and its output."""

    past: str
    present: str
    axis: int | None
    """Along which it grows, if its declared shape shows that."""
    head_size: int | None
    """What a symbolic last dimension must be, if the operator that reads it says."""


def find_caches(flow: Flow) -> list[Cache]:
    caches = []
    for past in flow.inputs:
        if present := _by_name(flow, past) or _by_operator(flow, past):
            axis = _growing_axis(flow.declared_inputs[past])
            caches.append(Cache(past, present, axis, _head_size(flow, past)))
    return caches


def extends_in_place(flow: Flow, cache: Cache) -> bool:
    """GroupQueryAttention takes the length from its other inputs, so the buffer may be longer.

    No other node may see that buffer.
    """
    step = flow.producer.get(cache.present)
    if step is None or flow.ops[step] != "GroupQueryAttention" or cache.present in flow.readers:
        return False
    element = flow.declared_inputs[cache.past].type.tensor_type.elem_type
    usual = element in (TensorProto.FLOAT, TensorProto.FLOAT16) and cache.axis == 2
    return (
        usual and flow.readers.get(cache.past) == [step] and cache.past not in flow.declared_outputs
    )


def _by_name(flow: Flow, past: str) -> str | None:
    spellings = (_PAST.sub(present, str(past), count=1) for present in _PRESENT_SPELLINGS)
    return next(
        (name for name in spellings if name != past and name in flow.declared_outputs), None
    )


def _by_operator(flow: Flow, past: str) -> str | None:
    for reader in flow.readers.get(past, ()):
        node = flow.nodes[reader]
        # A Concat extends a cache if what it gives is both returned and attended to.
        extends = node.op_type == "Concat" and node.output[0] in flow.readers
        is_keys = len(flow.declared_inputs[past].type.tensor_type.shape.dim) == 4
        slots = [(0, 0)] if extends and is_keys and "cache" in past.lower() else []
        for read, written in _ATTENTION_SLOTS.get(node.op_type, slots):
            present = next(iter(node.output[written:]), "")
            if node.input[read : read + 1] == [past] and present in flow.declared_outputs:
                return present
    return None


def _growing_axis(value: ValueInfoProto) -> int | None:
    dims = value.type.tensor_type.shape.dim
    free = [axis for axis, dim in enumerate(dims) if dim.dim_value <= 0]
    named = [axis for axis in free if re.search("past|seq|len", dims[axis].dim_param.lower())]
    return next(iter(named or free[1:]), None)


def _head_size(flow: Flow, past: str) -> int | None:
    for reader in flow.readers.get(past, ()):
        node = flow.nodes[reader]
        if node.op_type == "GroupQueryAttention" and (width := _width(flow, node.input[0])):
            return head_size(node, width)
    return None


def _width(flow: Flow, name: str) -> int | None:
    """Return the columns of the projection that a value comes from."""
    while name in flow.producer:
        node = flow.nodes[flow.producer[name]]
        if columns := attribute(node, "N"):
            return int(columns)
        if node.op_type == "MatMul" and node.input[1] in flow.weights:
            return flow.weights[node.input[1]].proto.dims[-1]
        if node.op_type in ("MatMul", "Split", "Slice"):
            return None
        name = next((read for read in node.input if read not in flow.constants), "")
    return None
