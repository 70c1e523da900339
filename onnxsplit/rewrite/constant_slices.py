"""Slicing the constant operands of a node that is divided into pieces.

Where a constant is computed by a Transpose, a Cast, an Identity or a DequantizeLinear, the weight
behind it is sliced and that node is repeated for each slice. A Reshape of a weight is folded in.
"""

import math

from onnx import NodeProto, TensorProto

from ..model.model import copy_of
from ..model.payload import Strided
from ..model.read import is_unloaded
from ..model.tensors import element_bits, from_payload, raw_bytes, to_array
from ..model.walk import attribute, constant_value
from .editor import Editor
from .records import Indivisible

_SHAPE_KEEPING = ("Cast", "DequantizeLinear", "Identity")


class ConstantSlicer:
    """The slices of the constants that one node reads. Each slice is made only once."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._taken: dict[tuple[str, int, int, int], str] = {}
        self.nodes: list[NodeProto] = []
        """The nodes made so far, in order."""

    def dims(self, name: str) -> list[int]:
        source = self.source(name)
        if isinstance(source, TensorProto):
            return list(source.dims)
        dims = self.dims(source.input[0])
        return dims if source.op_type in _SHAPE_KEEPING else [dims[a] for a in _perm(source, dims)]

    def take(self, name: str, axis: int, start: int, stop: int) -> str:
        """Return the name of a new constant that is `name[start:stop]` along `axis`."""
        key = name, axis % len(self.dims(name)), start, stop
        if key not in self._taken:
            result = self._taken[key] = self._editor.fresh(f"{name}/axis{key[1]}_{start}_{stop}")
            source = self.source(name)
            if isinstance(source, TensorProto):
                self._editor.add_weight(self._of_tensor(source, result, *key[1:]))
            else:
                self.nodes.append(self._of_node(source, result, *key[1:]))
        return self._taken[key]

    def take_scaled(self, name: str, axis: int, start: int, stop: int, length: int) -> str:
        """Slice a constant that has some entries for each of `length` channels, or one for all."""
        dims = self.dims(name)
        if math.prod(dims) == 1 or dims[axis] == 1:
            return name
        if start * dims[axis] % length or stop * dims[axis] % length:
            raise Indivisible("its quantisation blocks do not divide evenly")
        return self.take(name, axis, start * dims[axis] // length, stop * dims[axis] // length)

    def take_blocks(self, name: str, axis: int, start: int, stop: int, block: int) -> str:
        """Slice a constant with one entry for each `block` channels. The last may be short."""
        if start % block:
            raise Indivisible("its quantisation blocks do not divide evenly")
        return self.take(name, axis, start // block, -(-stop // block))

    def source(self, name: str) -> TensorProto | NodeProto:
        """Return a constant's tensor or the node that computes it, or raise Indivisible."""
        editor = self._editor
        if name in editor.weights:
            weight = editor.weights[name].proto
            if editor.is_overridable(name):
                raise Indivisible("a feed may override its weight")
            if isinstance(weight, TensorProto) and not is_unloaded(weight):
                return weight
        elif name in editor.producers:
            node = editor.producers[name].proto
            if isinstance(tensor := constant_value(node), TensorProto):
                return tensor
            if node.op_type in (*_SHAPE_KEEPING, "Transpose"):
                return node
            if node.op_type == "Reshape" and (reshaped := self._reshaped(node)) is not None:
                return reshaped
        raise Indivisible(f"its operand {name!r} is not a plain weight")

    def _reshaped(self, node: NodeProto) -> TensorProto | None:
        """Return the output of a Reshape as its weight's bytes with other dimensions, or None."""
        if len(node.input) < 2:
            return None
        data, shape = (self.source(name) for name in node.input)
        if not (isinstance(data, TensorProto) and isinstance(shape, TensorProto)):
            return None
        sizes = to_array(shape, self._editor.store).tolist()
        dims = [size or data.dims[axis] for axis, size in enumerate(sizes)]
        rest = math.prod(data.dims) // max(math.prod(size for size in dims if size != -1), 1)
        view = copy_of(data)
        view.dims[:] = [rest if size == -1 else size for size in dims]
        return view

    def _of_tensor(
        self, tensor: TensorProto, name: str, axis: int, start: int, stop: int
    ) -> TensorProto:
        """Return a slice of a tensor, whose payload is a view of the tensor's own bytes."""
        dims, store = list(tensor.dims), self._editor.store
        bits = element_bits(tensor.data_type) * math.prod(dims[axis + 1 :])
        if tensor.data_type == TensorProto.STRING:
            raise Indivisible("its weight holds strings")
        if any(edge * bits % 8 for edge in (start, stop, dims[axis])):
            raise Indivisible("its packed elements do not divide at a byte")
        width = (stop - start) * bits // 8
        data, rows = raw_bytes(tensor, store), math.prod(dims[:axis])
        if rows == 1:
            data = data.span(start * bits // 8, stop * bits // 8)
        else:
            data = Strided(data, dims[axis] * bits // 8, start * bits // 8, width, rows * width)
        dims[axis] = stop - start
        return from_payload(name, tensor.data_type, dims, data, store)

    def _of_node(
        self, original: NodeProto, name: str, axis: int, start: int, stop: int
    ) -> NodeProto:
        """Return a copy of a node that computes a slice of its output from slices of its inputs."""
        node = copy_of(original)
        node.name, node.output[0] = self._editor.fresh(f"{name}/{node.op_type}"), name
        dims = self.dims(node.input[0])
        inner = _perm(node, dims)[axis] if node.op_type == "Transpose" else axis
        node.input[0] = self.take(node.input[0], inner, start, stop)
        along = attribute(node, "axis", 1) % len(dims) == axis
        for index, operand in enumerate(node.input[1:], 1):  # the scale and the zero point
            if operand and (block := attribute(node, "block_size", 0)):
                node.input[index] = self.take_blocks(
                    operand, axis, start, stop, block if along else 1
                )
            elif operand and along:
                node.input[index] = self.take_scaled(operand, 0, start, stop, dims[axis])
        return node


def _perm(transpose: NodeProto, dims: list[int]) -> list[int]:
    return list(attribute(transpose, "perm") or reversed(range(len(dims))))
