"""Making a model static: its inputs get sizes, and the shapes that it reads become constants."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from onnx import GraphProto, TensorShapeProto, ValueInfoProto, numpy_helper

from ...model.files.model import copy_of, standard
from ...model.graph.arithmetic import measure
from ...model.graph.operators import SHAPE_READERS
from ...model.graph.value_type import Dim
from ...units import plural
from .editor import Editor
from .rewriter import Applied, Rewrite, Rewriter, Workspace


class FixDims(Rewriter):
    """The rewrite that fixes the sizes of some inputs, and folds the Shape nodes that it can."""

    kind = "fix_dims"

    def apply(self, workspace: Workspace, rewrite: Rewrite) -> Applied:
        header = copy_of((model := workspace.model()).header)
        for value in header.graph.input:
            if value.name in rewrite.types:
                _fix(value, rewrite.types[value.name][1])
        if header.graph.input != model.header.graph.input:
            _update_hints(header.graph, model.header.graph)
        types = workspace.analyse(replace(model, header=header)).types
        for value in header.graph.output:
            if value.name in types:
                _fix(value, types[value.name].dims)
        editor, folded = Editor(replace(model, header=header)), 0
        for item in model.nodes:
            node = item.proto
            if node.op_type not in SHAPE_READERS or standard(node.domain):
                continue
            typed = types.get(node.input[0])
            shape = None if typed is None or typed.dims is None else measure(node, typed.dims)
            if shape is not None and shape.dtype == np.int64:
                constant = editor.node(
                    "Constant", [], node.output[0], value=numpy_helper.from_array(shape)
                )
                constant.name = node.name
                editor.replace(item, [constant])
                folded += 1
        workspace.restart(editor.finish())
        shapes = f", and made constants of {plural(folded, 'Shape node')}" if folded else ""
        return Applied(rewrite, f"fixed the sizes of {plural(len(rewrite.types), 'input')}{shapes}")


def _update_hints(graph: GraphProto, dynamic: GraphProto) -> None:
    """Give the `value_info` the inputs' new sizes, and drop those that a traced run may have left.

    A static model's is believed after a vendor's operator.
    """
    fixed = {
        old.dim_param: new.dim_value
        for before, after in zip(dynamic.input, graph.input, strict=True)
        for old, new in zip(_dims(before), _dims(after), strict=False)
        if old.dim_param and new.HasField("dim_value")
    }
    for dims in map(_dims, graph.value_info):
        is_traced = not any(dim.dim_param in fixed for dim in dims)
        for dim in dims:
            if dim.dim_param in fixed:
                dim.dim_value = fixed[dim.dim_param]
            elif is_traced:
                dim.Clear()


def _dims(value: ValueInfoProto) -> Sequence[TensorShapeProto.Dimension]:
    return value.type.tensor_type.shape.dim


def _fix(value: ValueInfoProto, dims: tuple[Dim, ...] | None) -> None:
    """Declare the known sizes among `dims` on a value. Its other axes keep what they declare."""
    if dims is None:
        return
    shape = value.type.tensor_type.shape
    shape.SetInParent()
    if len(shape.dim) != len(dims):
        del shape.dim[:]
        shape.dim.extend(TensorShapeProto.Dimension() for _ in dims)
    for declared, size in zip(shape.dim, dims, strict=True):
        if isinstance(size, int):
            declared.dim_value = size
