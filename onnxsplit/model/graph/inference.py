"""Inferring the output types of one node, with onnx or with onnxruntime."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np
from onnx import (
    ModelProto,
    NodeProto,
    TensorProto,
    TypeProto,
    ValueInfoProto,
    checker,
    helper,
    numpy_helper,
    shape_inference,
)

from ...errors import DeviceError, RunError
from ...ort.devices import CPU
from ...ort.feeds import Feeds
from ...ort.sessions import Settings
from ...ort.stage import Stage
from ...ort.values import shape_of
from ...progress import note
from ..files.model import Model, all_nodes, all_subgraphs, copy_of, rename, standard
from ..files.read import make_item
from ..files.store import list_has_marker, loaded
from ..files.write import encode_mapped
from .arithmetic import Array, Operation
from .value_type import ValueType, forget_shape, parse_type, value_type

Types = Sequence[ValueType | None]
AskOnnxruntime = Callable[[Model, Mapping[str, Array] | None], Types]
"""A function that gives the element types and ranks of a model's outputs.

With feeds it gives their whole shapes. If onnxruntime fails, it gives an empty list.
"""

_INFERENCE_ERRORS = (shape_inference.InferenceError, checker.ValidationError, ValueError)
_OURS = "model:"
"""A prefix that tells the model's axis names from those that inference invents (`unk__0`)."""


class Inference:
    """Type inference for one node at a time.

    Each node is put in a model of its own, so that nothing that the file declares can mislead.
    """

    def __init__(self, model: Model, ask_onnxruntime: AskOnnxruntime) -> None:
        self._model, self._ask = model, ask_onnxruntime
        self._unloadable: set[Hashable] = set()

    def by_onnx(
        self,
        node: NodeProto,
        opsets: Mapping[str, int],
        types: Mapping[str, ValueType | None],
        values: Mapping[str, Array],
    ) -> Types:
        """Return a node's output types as onnx infers them, with None where it cannot.

        `types` has every value that the node reads, and `values` the elements of the known ones.
        """
        alone, names = self._alone(node, types)
        model = _header(self._model, opsets)
        model.graph.node.append(alone)
        for name, typed in types.items():
            if name in values:
                model.graph.initializer.append(numpy_helper.from_array(values[name], names[name]))
            elif typed:
                dims = typed.dims and tuple(
                    _OURS + d if isinstance(d, str) else d for d in typed.dims
                )
                model.graph.input.append(typed._replace(dims=dims).declare(names[name]))
        try:
            inferred = shape_inference.infer_shapes(model).graph.value_info
        except _INFERENCE_ERRORS:
            return [None] * len(alone.output)
        found = {value.name: _read(value.type) for value in inferred}
        return [found.get(name) for name in alone.output]

    def by_onnxruntime(
        self, node: NodeProto, opsets: Mapping[str, int], types: Mapping[str, ValueType | None]
    ) -> Types:
        """Return the element types and ranks that onnxruntime infers for a node's outputs.

        Its sizes are left out, since they are often wrong.
        """
        known = {name: typed for name, typed in types.items() if typed}
        kernel = node.domain, node.op_type, *(typed.element for typed in known.values())
        if len(known) == len(types) and kernel not in self._unloadable:
            if found := self._load(node, opsets, known) or self._load_as_half(node, opsets, known):
                return found
            self._unloadable.add(kernel)
        return [None] * len(node.output)

    def by_running(self, operation: Operation) -> Types:
        """Run a node and return its output types. Operands of unknown value are fed zeros."""
        types = {name: typed for name, typed in operation.types.items() if typed}
        feeds = {
            name: np.zeros(typed.sizes, helper.tensor_dtype_to_np_dtype(typed.element))
            for name, typed in types.items()
        }
        return self._load(operation.node, operation.opsets, types, feeds | operation.whole_values)

    def _load(
        self,
        node: NodeProto,
        opsets: Mapping[str, int],
        types: Mapping[str, ValueType],
        feeds: Mapping[str, Array] | None = None,
    ) -> Types:
        """Load a node alone in onnxruntime, run it on any `feeds`, and return its output types.

        The list is empty if onnxruntime fails.
        """
        alone, names = self._alone(node, types)
        header = _header(self._model, opsets)
        header.graph.input.extend(typed.declare(names[name]) for name, typed in types.items())
        header.graph.output.extend(ValueInfoProto(name=name) for name in alone.output if name)
        nodes = [make_item(alone, self._model.store)]
        model = replace(self._model, header=header, nodes=nodes, weights=[], functions=[])
        found = list(self._ask(model, feeds and {names[name]: feeds[name] for name in feeds}))
        return found and [found.pop(0) if name else None for name in alone.output]

    def _load_as_half(
        self, node: NodeProto, opsets: Mapping[str, int], types: Mapping[str, ValueType]
    ) -> Types:
        """Load a node with float16 in place of bfloat16, and swap them back in its output types.

        The CPU has few kernels for bfloat16, and operators treat the two types alike.
        """
        brain, half = TensorProto.BFLOAT16, TensorProto.FLOAT16
        elements = {typed.element for typed in types.values()}
        if brain not in elements or half in elements:
            return []
        as_half = {name: _swapped(typed, brain, half) for name, typed in types.items()}
        return [
            typed and _swapped(typed, half, brain) for typed in self._load(node, opsets, as_half)
        ]

    def _alone(self, original: NodeProto, reads: Iterable[str]) -> tuple[NodeProto, dict[str, str]]:
        """Return a copy of a node with plain names and no declared shapes, and the new names."""
        node = copy_of(original)
        node.domain = standard(node.domain)
        values = [*reads, *filter(None, node.output)]
        names = {name: f"value {index}" for index, name in enumerate(values)}
        rename(node, names)
        for graph in all_subgraphs([node]):
            for value in (*graph.input, *graph.output, *graph.value_info):
                forget_shape(value.type)
        for inner in all_nodes([node]):
            if any(map(list_has_marker, inner.attribute)):
                self._shorten_or_load_lists(inner)
        return node, names

    def _shorten_or_load_lists(self, node: NodeProto) -> None:
        """Make the lengths of a node's list attributes agree, where some were left in the file.

        Lists whose length says nothing of the output are cut to one element. The rest are loaded.
        """
        mapper = node.op_type in ("LabelEncoder", "CategoryMapper")
        for attribute in node.attribute:
            if mapper or attribute.name.startswith(("nodes_", "target_", "class_", "leaf_")):
                del attribute.ints[1:], attribute.floats[1:], attribute.strings[1:]
            elif list_has_marker(attribute):
                attribute.CopyFrom(loaded(attribute, self._model.store))


def _header(model: Model, opsets: Mapping[str, int]) -> ModelProto:
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    return ModelProto(ir_version=max(model.header.ir_version, 4), opset_import=imports)


def _read(proto: TypeProto) -> ValueType | None:
    """Read an inferred type, keeping only the model's own axis names."""
    ours = [dim.dim_param for dim in proto.tensor_type.shape.dim if dim.dim_param.startswith(_OURS)]
    typed = value_type(proto, ours, is_inferred=True)
    if typed and typed.dims:
        dims = (dim.removeprefix(_OURS) if isinstance(dim, str) else dim for dim in typed.dims)
        return typed._replace(dims=tuple(dims))
    return typed


def _swapped(typed: ValueType, old: int, new: int) -> ValueType:
    return typed._replace(element=new) if typed.element == old else typed


def ort_types(
    custom_ops: Sequence[str], model: Model, feeds: Feeds | None
) -> list[ValueType | None]:
    """Return the types and ranks of a model's untyped outputs or, with `feeds`, their shapes.

    The list is empty if onnxruntime cannot load or run the model.
    """
    settings = Settings(exact=True, threads=1, custom_ops=custom_ops)
    try:
        with closing(Stage(encode_mapped(model), "a node", CPU, settings)) as stage:
            ports, made = stage.outputs, stage.run(feeds) if feeds else {}
    except (RunError, DeviceError) as error:
        note(f"onnxruntime cannot add types: {error}")
        return []
    found = []
    for port in ports:
        typed = value_type(parse_type(port.type))
        if typed and port.name in made:
            typed = typed._replace(dims=shape_of(made[port.name]))
        elif typed and typed.element and port.shape:  # [] is a scalar and an unknown rank alike
            typed = typed._replace(dims=(None,) * len(port.shape))
        found.append(typed)
    return found
