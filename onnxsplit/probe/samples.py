"""Making sample inputs for a model: anew, or by resizing a sample that it accepted."""

import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from onnx import TensorProto, TypeProto, helper

from ..arguments import option
from ..errors import InfeasibleError
from ..graph.arithmetic import Array
from ..graph.flow import Flow
from ..graph.interface import port_of
from ..graph.value_type import Dim, Shape
from ..inputs.plain import plain_value
from ..inputs.roles import COUNTS, HAS_PAST, MASK, POSITIONS, Role, Roles, StepSize
from ..limits import MAX_SAMPLE_BYTES
from ..model.lists import loaded
from ..model.tensors import byte_size
from ..ort.feeds import Feeds
from ..roles import names
from ..roles.uses import uses_of
from ..units import format_size
from .dims import IMAGE_STRIDE, Sizer, counts_rows, is_a_grid

_KEY_LISTS = ("keys_", "cats_", "pool_", "string_vocabulary", "int64_vocabulary")


def make_sample(flow: Flow, roles: Roles, sizer: Sizer) -> Feeds:
    """Return a seeded sample of the sizes that a `sizer` chose."""
    types, shapes = {name: flow.declared_inputs[name].type for name in flow.inputs}, sizer.shapes
    _check_size(sum(byte_size(types[n].tensor_type.elem_type, s) for n, s in shapes.items()))
    maker = _Maker(flow, roles, shapes, sizer.step)
    return {name: maker.value(name, types[name]) for name in flow.inputs}


def shapes_of(feeds: Feeds) -> dict[str, Shape]:
    return {name: value.shape for name, value in feeds.items() if isinstance(value, np.ndarray)}


def _check_size(size: int) -> None:
    if size > MAX_SAMPLE_BYTES:
        raise InfeasibleError(
            f"a sample of the model's inputs would take {format_size(size)}, and the limit for "
            f"generated inputs is {MAX_SAMPLE_BYTES >> 30} GiB. Pass {option('inputs')}, or "
            f"smaller sizes with {option('dims')}."
        )


def _with_rank(shape: Shape, rank: int) -> Shape:
    """Return a shape of as many elements, by merging or adding leading axes."""
    padded = (*[1] * (rank - len(shape)), *shape)
    merged = len(padded) - rank + 1
    return (math.prod(padded[:merged]), *padded[merged:])[:rank]


class _Maker:
    """A maker of one sample's values.

    Its ids are in range, and its masks, positions and counts agree with the shapes.
    """

    def __init__(
        self, flow: Flow, roles: Roles, shapes: Mapping[str, Shape], step: StepSize
    ) -> None:
        self._flow, self._roles, self._shapes, self._step = flow, roles, shapes, step
        self._random = np.random.default_rng(0)

    def value(self, name: str, declared: TypeProto) -> Any:
        """Make an input's value, which may be a tensor, a sequence, an optional or a map."""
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
        """Make a tensor whose elements suit an input's role, element type and readers."""
        if element not in helper.get_all_tensor_dtypes():
            raise InfeasibleError(f"the input {name!r} has no type to make a sample of.")
        dtype = helper.tensor_dtype_to_np_dtype(element)
        role = self._roles.by_name.get(name, Role(name))
        if keys := self._known_keys(name):
            values = self._random.choice(np.array(keys, dtype), shape)
        elif element == TensorProto.STRING:
            values = self._random.choice(np.array(["north", "south east", "west"], object), shape)
        elif role.kind in (MASK, POSITIONS, *COUNTS) and role.kind != HAS_PAST:
            values = plain_value(role, self._roles, shape, self._step_for(name))
        elif element == TensorProto.BOOL:
            values = np.ones(shape, bool)
        elif dtype.kind in "iu":
            values = self._integers(role, shape, dtype)
        elif math.prod(shape) <= 4:  # speeds and scales must be positive
            values = self._random.uniform(0.6, 1.0, shape)
        else:
            values = self._random.standard_normal(shape, np.float32) / 4
        return np.array(values, dtype, order="C")

    def _integers(self, role: Role, shape: Shape, dtype: np.dtype[Any]) -> Any:
        """Make an input's integers: a sample rate, ids in range, a shape, or small numbers."""
        if names.is_a_sample_rate(role.name):
            return np.full(shape, 16000)
        if role.limit:
            return self._random.integers(0, min(role.limit, np.iinfo(dtype).max), shape)
        for node, slot, _ in uses_of(self._flow, role.name):
            if node.op_type in ("Reshape", "Expand") and slot == 1 and len(shape) == 1:
                return _with_rank(self._shapes.get(node.input[0], ()), shape[0])
        if role.name in self._shapes and is_a_grid(role, self._flow):
            return np.broadcast_to(self._grid(role.name), shape)
        if math.prod(shape) == 1:
            return np.ones(shape)
        return self._random.integers(0, 100 if dtype.itemsize == 1 else 2, shape)

    def _grid(self, name: str) -> list[int]:
        """Return the sides of a grid whose product is its share of the largest input's patches.

        They are as equal as they can be, and even if they can be, since patches are merged in twos.
        """
        *images, sides = self._shapes[name]
        largest = max(
            (s for other, s in self._shapes.items() if other != name), key=math.prod, default=()
        )
        patches = max(math.prod(largest[:-1]) // max(math.prod(images), 1), 1)
        heights = [n for n in range(1, math.isqrt(patches) + 1) if patches % n == 0]
        height = max(heights, key=lambda n: (n % 2 == patches // n % 2 == 0, n))
        return [1, height, patches // height][-sides:]

    def _step_for(self, count: str) -> StepSize:
        """Return the step that a mask, a count or the positions should describe.

        If no input has an axis for tokens, the new tokens are axis 1 of the input that `count` is
        named after, or else of the first input with two or more axes.
        """
        if self._roles.has_tokens:
            return self._step
        long = [name for name, shape in self._shapes.items() if len(shape) > 1]
        measured = names.measured_by(count, long) or next(iter(long), None)
        return self._step._replace(new=self._shapes[measured][1] if measured else 1)

    def _known_keys(self, name: str) -> list[Any]:
        """Return some of the keys of an operator that reads an input, such as a LabelEncoder."""
        for use in uses_of(self._flow, name):
            for listed in use.node.attribute:
                if listed.name.startswith(_KEY_LISTS):
                    keys = loaded(listed, self._flow.model.store)
                    words = [key.decode(errors="replace") for key in keys.strings[:1000]]
                    return words or keys.ints[:1000] or keys.floats[:1000]
        return []


class FreeAxes:
    """The axes of a sample that the model does not fix."""

    def __init__(self, flow: Flow, roles: Roles, feeds: Feeds) -> None:
        self._feeds, self._roles, self._shapes = feeds, roles.by_name, shapes_of(feeds)
        self._axes: dict[tuple[str, int], Dim] = {}
        for name in (name for name in self._shapes if name in flow.inputs):
            declared = port_of(flow.declared_inputs[name]).shape or [None] * feeds[name].ndim
            self._axes |= {(name, k): d for k, d in enumerate(declared) if not isinstance(d, int)}
        batches = (
            self._shapes[name][axis]
            for (name, axis), dim in self._axes.items()
            if counts_rows(self._roles[name], axis, dim) and feeds[name].ndim > 1
        )
        self.batch = min(batches, default=None)

    def resized(self, batch: int, grow: bool) -> dict[str, Shape]:
        """Return the sample's shapes with another batch and, with `grow`, longer free axes."""
        shapes = {name: list(shape) for name, shape in self._shapes.items()}
        grown: dict[Hashable, int] = {}
        for (name, axis), dim in self._axes.items():
            size = shapes[name][axis]
            is_batch = size == self.batch and (
                dim is None or counts_rows(self._roles[name], axis, dim)
            )
            if size and is_batch:
                shapes[name][axis] = batch
            elif grow and size > 1:
                step = IMAGE_STRIDE if size % IMAGE_STRIDE == 0 else 2
                longer = size + step * (len(grown) % 6 + 1)
                shapes[name][axis] = grown.setdefault(dim or (axis, size), longer)
        return {name: tuple(shape) for name, shape in shapes.items()}

    def filled(self, shapes: Mapping[str, Shape]) -> Feeds:
        """Return the sample at other shapes, by repeating or dropping its elements."""
        feeds = dict(self._feeds)
        for name, axis in self._axes:
            if shapes[name][axis] != self._shapes[name][axis]:
                feeds[name] = feeds[name].take(range(shapes[name][axis]), axis, mode="wrap")
        return feeds
