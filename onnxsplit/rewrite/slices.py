"""Dividing an operator with a heavy weight by output channel, and joining the results.

A Gather table is divided by column, so each piece answers every index and the result is exact.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from onnx import NodeProto, TensorProto

from ..cuts.analysis import Analysis
from ..graph.flow import Flow
from ..graph.operators import MICROSOFT
from ..model.model import Item, copy_of, standard
from ..model.walk import attribute
from .constant_slices import ConstantSlicer
from .editor import Editor
from .records import Indivisible, Rewrite
from .rewriter import Slicer, grain_for, target_of

Take = Callable[[str, int, int], str]
"""A function that slices an operand from a start channel to a stop, and returns the new name."""

_NEGATIVE_AXES_FROM = 11
_LARGEST_GRAIN = 1024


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
