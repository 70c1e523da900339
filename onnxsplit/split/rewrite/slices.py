"""Dividing an operator with a heavy weight by output channel, and joining the results.

Where a constant is computed by a Transpose, a Cast, an Identity or a DequantizeLinear, the weight
behind it is sliced and that node is repeated for each slice. A Reshape of a weight is folded in.

A Gather table is divided by column, so each piece answers every index and the result is exact.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from onnx import NodeProto, TensorProto

from ...model.files.model import Item, attribute, constant_value, copy_of, standard
from ...model.files.payloads import Strided
from ...model.files.read import is_unloaded
from ...model.files.store import element_bits, from_payload, raw_bytes, to_array
from ...model.graph.flow import Flow
from ...model.graph.operators import MICROSOFT
from ..cuts.analysis import Analysis
from .editor import Editor
from .rewriter import Indivisible, Rewrite, Slicer, grain_for, target_of

_SHAPE_KEEPING = ("Cast", "DequantizeLinear", "Identity")

Take = Callable[[str, int, int], str]
"""A function that slices an operand from a start channel to a stop, and returns the new name."""

_NEGATIVE_AXES_FROM = 11
_LARGEST_GRAIN = 1024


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


@dataclass(frozen=True)
class _Recipe:
    """The way to divide one node: its number of channels, and how to slice its operands."""

    channels: int
    axis: int
    """The axis of the result along which the pieces are joined."""
    operands: dict[int, Take]
    counts: tuple[str, ...] = ()
    """Attributes that hold the number of channels."""


class SliceOperator(Slicer):
    """The rewrite that divides a product or a table by output channel."""

    kind = "slice"

    def handles(self, flow: Flow, task: int) -> bool:
        return True

    def looks_divisible(self, editor: Editor, node: NodeProto) -> bool:
        try:
            return _recipe(ConstantSlicer(editor), node).channels > 1
        except Indivisible:
            return False

    def finest(self, analysis: Analysis, editor: Editor, task: int, pieces: int) -> Rewrite:
        item = analysis.model.nodes[task]
        target = target_of(analysis.flow, task)
        typed = analysis.types.get(target)
        rank = {target: (typed.element, (None,) * len(typed.dims))} if typed and typed.dims else {}
        channels = _recipe(ConstantSlicer(editor), item.proto).channels
        grain, fault = grain_for(channels, pieces), Indivisible("it has only one channel")
        while grain < channels:  # find a grain that the weight's packing and blocks allow
            try:
                self.slice(editor, item, Rewrite(self.kind, target, (grain,), rank))
                return Rewrite(self.kind, target, tuple(range(grain, channels, grain)), rank)
            except Indivisible as error:
                if grain >= _LARGEST_GRAIN:
                    raise
                fault, grain = error, 2 * grain
        raise fault

    def slice(self, editor: Editor, item: Item[NodeProto], rewrite: Rewrite) -> list[str]:
        slicer, original = ConstantSlicer(editor), item.proto
        recipe = _recipe(slicer, original)
        axis = recipe.axis
        if axis < 0 and editor.opset() < _NEGATIVE_AXES_FROM:
            dims = rewrite.types.get(rewrite.target, (0, None))[1]
            if dims is None:
                raise Indivisible("its result has no known rank, which Concat needs in this opset")
            axis += len(dims)
        pieces = []
        for start, stop in pairwise([0, *rewrite.divide_at, recipe.channels]):
            node = copy_of(original)
            node.output[0] = editor.fresh(f"{rewrite.target}/channels_{start}_{stop}")
            node.name = editor.fresh(f"{node.output[0]}/{node.op_type}")
            for index, name in enumerate(original.input):
                if name and index in recipe.operands:
                    node.input[index] = recipe.operands[index](name, start, stop)
            for count in node.attribute:
                if count.name in recipe.counts:
                    count.i = stop - start
            slicer.nodes.append(node)
            pieces.append(node.output[0])
        editor.replace(
            item, [*slicer.nodes, editor.node("Concat", pieces, rewrite.target, axis=axis)]
        )
        return pieces


def _recipe(slicer: ConstantSlicer, node: NodeProto) -> _Recipe:
    """Return the recipe for a node's operator, or raise Indivisible."""
    match standard(node.domain), node.op_type:
        case "", "Gather":
            return _gather(slicer, node, attribute(node, "axis", 0))
        case "", "MatMul":
            return _product(slicer, node, -1, -1, {})
        case "", "MatMulInteger":
            return _product(slicer, node, -1, -1, {3: -1})
        case "", "Gemm":
            return _product(slicer, node, 0 if attribute(node, "transB") else 1, 1, {2: -1})
        case "", "Conv" | "ConvInteger" | "ConvTranspose":
            if attribute(node, "group", 1) != 1:
                raise Indivisible("it is a grouped convolution")
            extras = {3 if node.op_type == "ConvInteger" else 2: 0}
            return _product(slicer, node, int(node.op_type == "ConvTranspose"), 1, extras)
        case domain, "MatMulNBits" if domain == MICROSOFT:
            return _matmul_nbits(slicer, node)
        case domain, "GatherBlockQuantized" if domain == MICROSOFT:
            return _gather_blocks(slicer, node)
    raise Indivisible(f"no way to divide {node.op_type} is known")


def _per_channel(slicer: ConstantSlicer, axis: int, channels: int) -> Take:
    return lambda name, start, stop: slicer.take_scaled(name, axis, start, stop, channels)


def _product(
    slicer: ConstantSlicer, node: NodeProto, axis: int, result_axis: int, extras: dict[int, int]
) -> _Recipe:
    """Return the recipe for a product whose weight is input 1, with its channels along `axis`.

    `extras` maps the input index of a bias or a zero point to its channel axis.
    """
    dims = slicer.dims(node.input[1])
    if len(dims) < 2:
        raise Indivisible("its weight is a vector")
    per_channel = partial(_per_channel, slicer, channels=dims[axis])
    operands = {place: per_channel(along) for place, along in {1: axis, **extras}.items()}
    return _Recipe(dims[axis], result_axis, operands)


def _gather(slicer: ConstantSlicer, node: NodeProto, gathered: int) -> _Recipe:
    """Return the recipe that divides a table along its longest axis other than the `gathered`."""
    dims = slicer.dims(node.input[0])
    if len(dims) < 2:
        raise Indivisible("its table has a single column")
    gathered %= len(dims)
    axis = max((a for a in range(len(dims)) if a != gathered), key=dims.__getitem__)
    result_axis = axis if axis < gathered else axis - len(dims)
    return _Recipe(dims[axis], result_axis, {0: _per_channel(slicer, axis, dims[axis])})


def _matmul_nbits(slicer: ConstantSlicer, node: NodeProto) -> _Recipe:
    if attribute(node, "weight_prepacked"):
        raise Indivisible("its weight is packed for one device")
    channels = attribute(node, "N")
    operands = dict.fromkeys((1, 2, 3, 5), _per_channel(slicer, 0, channels))
    return _Recipe(channels, -1, operands, ("N",))


def _gather_blocks(slicer: ConstantSlicer, node: NodeProto) -> _Recipe:
    """Return the recipe that divides the table of a GatherBlockQuantized by column."""
    dims = slicer.dims(node.input[0])
    axes = attribute(node, "gather_axis", 0), attribute(node, "quantize_axis", 1)
    if len(dims) != 2 or [axis % 2 for axis in axes] != [0, 1]:
        raise Indivisible("its table is not quantised along its rows")
    # A uint8 table packs several elements in a byte, and its zero points likewise.
    table = slicer.source(node.input[0])
    in_bytes = isinstance(table, TensorProto) and table.data_type == TensorProto.UINT8
    packed = 8 // attribute(node, "bits", 4) if in_bytes else 1
    block = attribute(node, "block_size", 128)
    blocks = {0: packed, 2: block, 3: block * packed}
    operands: dict[int, Take] = {
        place: partial(_in_blocks, slicer, size) for place, size in blocks.items()
    }
    return _Recipe(dims[1] * packed, -1, operands)


def _in_blocks(slicer: ConstantSlicer, block: int, name: str, start: int, stop: int) -> str:
    return slicer.take_blocks(name, 1, start, stop, block)
