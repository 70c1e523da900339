"""Inputs that a model accepts, made from its declarations and from what reads them."""

import math
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, TypeProto, helper

from ..arguments import option
from ..errors import InfeasibleError
from ..graph.arithmetic import Array
from ..graph.caches import find_caches
from ..graph.flow import Flow
from ..graph.operators import SHAPE_READERS
from ..graph.shapes import Shape
from ..limits import MAX_SAMPLE_BYTES
from ..model.lists import loaded
from ..model.tensors import byte_size
from ..model.walk import attribute, dense_constant
from ..ort.feeds import Feeds
from ..units import format_size
from .dims import Scale, input_shapes, past_length

_KEEP_VALUES = {"Cast", "Concat", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Transpose"}
_KEEP_VALUES |= {"Expand", "Unsqueeze", "Where"}
_KEY_LISTS = ("keys_", "cats_", "pool_", "string_vocabulary", "int64_vocabulary")


def generated(flow: Flow, dims: Mapping[str, int], scales: Iterable[Scale]) -> Iterator[Feeds]:
    """Yield a sample for each scale that gives new shapes."""
    tried = []
    for scale in scales:
        if (shapes := input_shapes(flow, dims, scale)) not in tried:
            tried.append(shapes)
            yield _sample(flow, shapes)


def _sample(flow: Flow, shapes: Mapping[str, Shape]) -> dict[str, Any]:
    """Make one seeded sample: ids in range, masks of ones, positions and lengths that agree."""
    types = {name: flow.declared_inputs[name].type for name in flow.inputs}
    _check_size(sum(byte_size(types[n].tensor_type.elem_type, s) for n, s in shapes.items()))
    maker = _Maker(flow, shapes)
    return {name: maker.value(name, types[name]) for name in flow.inputs}


def _check_size(size: int) -> None:
    if size > MAX_SAMPLE_BYTES:
        raise InfeasibleError(
            f"a sample of the model's inputs would take {format_size(size)}, and the limit for "
            f"generated inputs is 1 GiB. Pass {option('inputs')}, or smaller sizes with "
            f"{option('dims')}."
        )


def _with_rank(shape: Shape, rank: int) -> Shape:
    """Return a shape of as many elements, by merging or adding leading axes."""
    padded = (*[1] * (rank - len(shape)), *shape)
    merged = len(padded) - rank + 1
    return (math.prod(padded[:merged]), *padded[merged:])[:rank]


class _Maker:
    """Makes seeded values for inputs of known shapes."""

    def __init__(self, flow: Flow, shapes: Mapping[str, Shape]) -> None:
        self._flow, self._shapes = flow, shapes
        self._past = past_length(find_caches(flow), shapes)
        self._random = np.random.default_rng(0)

    def value(self, name: str, declared: TypeProto) -> Any:
        match declared.WhichOneof("value"):
            case "sequence_type":
                return [self.value(name, declared.sequence_type.elem_type) for _ in range(2)]
            case "optional_type":
                return self.value(name, declared.optional_type.elem_type)
            case "map_type":
                textual = declared.map_type.key_type == TensorProto.STRING
                keys = self._known_keys(name) or (["a", "b"] if textual else [0, 1])
                values = self._tensor("", declared.map_type.value_type.tensor_type.elem_type, (4,))
                return dict(zip(keys, values.tolist(), strict=False))
        tensor = declared.tensor_type
        inner = tuple(dim.dim_value if dim.dim_value > 0 else 2 for dim in tensor.shape.dim)
        shape = self._shapes.get(name, inner)
        _check_size(byte_size(tensor.elem_type, shape))
        return self._tensor(name, tensor.elem_type, shape)

    def _tensor(self, name: str, element: int, shape: Shape) -> Array:
        if element not in helper.get_all_tensor_dtypes():
            raise InfeasibleError(f"the input {name!r} has no type to make a sample of.")
        dtype = helper.tensor_dtype_to_np_dtype(element)
        if keys := self._known_keys(name):
            values = self._random.choice(np.array(keys, dtype), shape)
        elif element == TensorProto.STRING:
            values = self._random.choice(np.array(["north", "south east", "west"], object), shape)
        elif element == TensorProto.BOOL or "mask" in name.lower():
            values = np.ones(shape, bool)
        elif dtype.kind in "iu":
            values = self._integers(name, shape, dtype)
        elif math.prod(shape) <= 4:  # speeds and scales must be positive
            values = self._random.uniform(0.6, 1.0, shape)
        else:
            values = self._random.standard_normal(shape, np.float32) / 4
        return np.array(values, dtype, order="C")

    def _integers(self, name: str, shape: Shape, dtype: np.dtype[Any]) -> Any:
        label = name.lower()
        if "position" in label and shape:
            return np.broadcast_to(self._past + np.arange(shape[-1]), shape)
        if re.search("len(gth)?s?($|_)|seqlen", label) and len(shape) < 2:
            return np.full(shape, self._length(label))
        if re.fullmatch("sr|sampl(e|ing)_rate", label):
            return np.full(shape, 16000)
        for node, place in self._uses(name):
            if rows := self._table_rows(node, place):
                return self._random.integers(0, min(rows, np.iinfo(dtype).max), shape)
            if node.op_type in ("Reshape", "Expand") and place == 1 and len(shape) == 1:
                return _with_rank(self._shapes.get(node.input[0], ()), shape[0])
        if math.prod(shape) == 1:
            return np.ones(shape)
        return self._random.integers(0, 100 if dtype.itemsize == 1 else 2, shape)

    def _length(self, label: str) -> int:
        """A `length` input gives that of the sequence it is named after, or of the first."""
        sequences = {n: s for n, s in self._shapes.items() if len(s) > 1}
        named = [shape for n, shape in sequences.items() if label.startswith(n.lower())]
        length = next((shape[1] for shape in (*named, *sequences.values())), 1)
        if "past" in label:
            return self._past
        if "seqlens_k" in label:  # GroupQueryAttention wants the last token's position
            return self._past + length - 1
        return self._past + length if "total" in label else length

    def _uses(self, name: str) -> Iterator[tuple[NodeProto, int]]:
        """Yield the nodes that read an input's values, through those that only rearrange them."""
        flow, pending, seen = self._flow, deque([name]), {name}
        while pending:
            name = pending.popleft()
            for reader in flow.readers.get(name, ()):
                node = flow.nodes[reader]
                if name in node.input and node.op_type not in SHAPE_READERS:
                    yield node, list(node.input).index(name)
                    if node.op_type in _KEEP_VALUES and node.output[0] not in seen:
                        seen.add(node.output[0])
                        pending.append(node.output[0])

    def _table_rows(self, node: NodeProto, place: int) -> int | None:
        if node.op_type == "EmbedLayerNormalization" and place < 2:
            return next(iter(self._dims(node.input[2 + 2 * place])), None)
        if node.op_type in ("Gather", "GatherBlockQuantized") and place == 1:
            dims = self._dims(node.input[0])
            axis = attribute(node, "axis" if node.op_type == "Gather" else "gather_axis", 0)
            return dims[axis] if dims else None
        return None

    def _dims(self, name: str) -> list[int]:
        flow = self._flow
        if name in flow.weights:
            return list(flow.weights[name].proto.dims)
        node = flow.nodes[flow.producer[name]] if name in flow.producer else NodeProto()
        if (tensor := dense_constant(node)) is not None:
            return list(tensor.dims)
        if name in flow.constants and node.op_type in ("Cast", "DequantizeLinear", "Transpose"):
            return self._dims(node.input[0])[:: -1 if node.op_type == "Transpose" else 1]
        return []

    def _known_keys(self, name: str) -> list[Any]:
        """Return some of the keys of the encoder that an input goes to."""
        for node, _ in self._uses(name):
            for listed in node.attribute:
                if listed.name.startswith(_KEY_LISTS):
                    keys = loaded(listed, self._flow.model.store)
                    words = [key.decode(errors="replace") for key in keys.strings[:1000]]
                    return words or keys.ints[:1000] or keys.floats[:1000]
        return []
