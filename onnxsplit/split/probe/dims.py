"""Choosing sizes for a model's symbolic dimensions that agree with each other.

A `Scale` has a size for each sort of axis, and `Sizer` turns one into the shapes of the inputs. A
model may refuse those shapes, so `scales_to_try` offers one scale after another.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from onnx import TensorProto

from ...errors import InputError, suggest
from ...inputs.plain_steps import mask_width
from ...inputs.roles import (
    APPENDED_CACHE,
    CACHE,
    DATA,
    FIXED,
    FIXED_LENGTH_CACHE,
    MASK,
    TRIMMED_CACHE,
    Role,
    Roles,
    StepSize,
)
from ...model.files.model import attribute
from ...model.graph.flow import Flow, port_of
from ...model.graph.types import axis_names
from ...model.graph.value_type import Dim, Shape
from ...model.roles import names


class Scale(NamedTuple):
    """The sizes of free dimensions, by what they seem to be."""

    batch: int
    length: int
    past: int
    image_side: int
    audio_samples: int
    unlike: Literal["", "places", "axes", "axes, falling"] = ""
    """Whether sizes differ between the places in a shape, or between all free axes."""
    channels: int = 3
    long_axes: frozenset[tuple[str, int]] = frozenset()
    """The axes, by input and place, that get `audio_samples`. Other free axes then get `batch`."""
    pixels_per_latent: int = 1
    """How many times as long the sides of an image are, beside a latent's."""
    patches: int = 0
    """In a model with a grid, the size of every free axis but the grid's own; else 0."""


PLANNING = Scale(1, 32, 32, 224, 16000)
LATENT_SIDE = 64
_UNLIKE_PLANNING = Scale(2, 33, 35, 256, 8000, channels=4)
SMALL = Scale(1, 4, 4, 64, 4000)
UNLIKE = [
    Scale(2, 3, 6, 64, 4480, "axes"),
    Scale(2, 3, 6, 64, 4480, "places"),
    Scale(2, 1, 6, 64, 4480, "places"),
    Scale(1, 3, 6, 64, 4480, "places"),
]
_OTHERS = [
    Scale(1, 8, 8, 64, 4000),
    Scale(2, 8, 8, 64, 4000),
    Scale(1, 1, 8, 224, 16000),
    Scale(1, 8, 0, 32, 512),
    Scale(1, 128, 128, 256, 128),
]
_SINGLE = Scale(1, 1, 1, 1, 1)
"""The last resort. A 1 broadcasts to any built-in length, so it often runs but shows little."""
_UNLIKE_SIDES = (3, 5, 6, 7)
"""Sides that differ, in halves of a scale's. None is a power of two, as a first sample's is."""
_MOST_UNLIKE = len(_UNLIKE_SIDES)
_AUDIO_LENGTHS = (4000, 512, 576, 16000)
"""The lengths to try on an axis of audio. 512 is second, as it is one frame to most encoders."""
_MOST_TABLES = 3
_MOST_LONG_AXES, _WIDEST_WAVEFORM, IMAGE_STRIDE = 6, 8, 32


def input_shapes(
    flow: Flow, roles: Roles, dims: Mapping[str, int], scale: Scale
) -> dict[str, Shape]:
    """Return a shape for each required tensor input. `dims` fixes sizes by name."""
    return Sizer(flow, roles, dims, scale).shapes


def given_shapes(
    flow: Flow, roles: Roles, dims: Mapping[str, int]
) -> dict[str, tuple[int | None, ...]]:
    """Return the sizes that follow from `dims` and the model, and None for each mere guess."""
    first, second = (input_shapes(flow, roles, dims, each) for each in (PLANNING, _UNLIKE_PLANNING))
    return {
        name: tuple(a if a == b else None for a, b in zip(shape, second[name], strict=True))
        for name, shape in first.items()
    }


def scales_to_try(flow: Flow, roles: Roles) -> Iterator[Scale]:
    """Yield the scales to try until the model runs, since not every symbolic dimension is free.

    Audio needs hundreds of samples or frames, on an axis that may have any name or place.
    """
    yield from grid_scales(flow, roles)[:1]
    yield SMALL
    yield SMALL._replace(pixels_per_latent=8)  # as a ControlNet's inputs are
    for length in _built_in_lengths(flow):
        yield SMALL._replace(length=length, audio_samples=length)
    yield from grid_scales(flow, roles)[1:]
    yield from _OTHERS
    axes, widths = [], {}
    for name in flow.inputs:
        port = port_of(flow.declared_inputs[name])
        if port.type in ("tensor(float)", "tensor(float16)", "tensor(double)", "tensor(int16)"):
            shape = [None, None] if port.shape is None else port.shape
            free = [axis for axis, dim in enumerate(shape) if not isinstance(dim, int)]
            axes += [(name, axis) for axis in reversed(free)]
            widths[name] = math.prod(dim for dim in shape if isinstance(dim, int))
    for length in _AUDIO_LENGTHS:
        for name, axis in axes[:_MOST_LONG_AXES]:
            if length < 1000 or widths[name] <= _WIDEST_WAVEFORM:
                alone = frozenset({(name, axis)})
                with_its_mask = alone | {(mask.name, axis) for mask in roles.of_kind(MASK)}
                together = frozenset((other, axis) for other in flow.inputs)
                for long_axes in (alone, with_its_mask, together):
                    yield SMALL._replace(audio_samples=length, long_axes=long_axes)
    yield _SINGLE


def is_a_grid(role: Role, flow: Flow) -> bool:
    """Tell whether an input may list the sides of a grid of patches, as Qwen-VL's encoders take.

    That is two or three integers for each image, which index no table. The patches come flattened,
    so a model that takes whole images has no grid.
    """
    if any(len(port_of(flow.declared_inputs[name]).shape or ()) > 3 for name in flow.inputs):
        return False
    port = port_of(flow.declared_inputs[role.name])
    is_short = bool(port.shape and len(port.shape) < 3 and port.shape[-1] in (2, 3))
    return (
        is_short
        and port.type in ("tensor(int32)", "tensor(int64)")
        and role.kind == DATA
        and not role.limit
    )


def grid_scales(flow: Flow, roles: Roles) -> list[Scale]:
    """Return scales with a number of patches that makes an even grid, if the model may have one."""
    has_one = any(is_a_grid(roles.by_name[name], flow) for name in flow.inputs)
    return [SMALL._replace(patches=count) for count in (16, 24, 64)] if has_one else []


def _built_in_lengths(flow: Flow) -> list[int]:
    """Return the input lengths that a model's tables of positions may dictate.

    A table that is added whole, as Whisper's is, dictates the number of frames. Each length is
    offered with and without the strides of the model's 1-D convolutions.
    """
    added = (name for node in flow.nodes if node.op_type == "Add" for name in node.input)
    shapes = (flow.weights[name].proto.dims for name in added if name in flow.weights)
    rows = list(dict.fromkeys(dims[-2] for dims in shapes if len(dims) > 1 and dims[-2] > 1))
    strides = (attribute(node, "strides", [1]) for node in flow.nodes if node.op_type == "Conv")
    stride = math.prod(each[0] for each in strides if len(each) == 1)
    return list(dict.fromkeys(n * step for n in rows[:_MOST_TABLES] for step in (stride, 1)))


def counts_rows(role: Role, axis: int, dim: Dim) -> bool:
    """Tell whether an axis seems to count rows, so that a sample keeps it short.

    A model with one free axis has that as its batch, so a batch named for time does not count.
    """
    return names.may_count_rows(axis, dim) or (axis == role.batch and not names.is_along_time(dim))


class Sizer:
    """The size of a step and the shapes of a model's inputs, chosen one dimension at a time."""

    def __init__(self, flow: Flow, roles: Roles, dims: Mapping[str, int], scale: Scale) -> None:
        self._flow, self._roles, self._scale = flow, roles, scale
        self._declared: dict[str, list[Dim]] = {}
        for name in flow.inputs:
            if (value := flow.declared_inputs[name]).type.HasField("tensor_type"):
                shape = port_of(value).shape
                self._declared[name] = [None, None] if shape is None else shape
        channels = (dims[1] for dims in self._declared.values() if len(dims) > 3)
        self._has_a_latent = any(isinstance(count, int) and count > 3 for count in channels)
        self._names = axis_names(flow)
        self._sizes: dict[Dim, int] = {}
        for name, size in dims.items():
            self._fix(name, size)
        self._fixed = dict(self._sizes)
        self._free_axes = 0
        self.step = self._step_size()
        self.shapes: dict[str, Shape] = {}
        for name, declared in self._declared.items():
            role = roles.by_name[name]
            self.shapes[name] = tuple(self._size(role, *each) for each in enumerate(declared))

    def _fix(self, name: str, size: int) -> None:
        """Record a size that the caller gave. Raise InputError unless it names one dimension.

        A name may be shortened, as `seq` for `sequence_length`. `batch` also serves where no
        dimension has that name, if some input's first axis is free.
        """
        symbols = sorted({d for s in self._declared.values() for d in s if isinstance(d, str)})
        matches = [name] if name in symbols else [s for s in symbols if s.startswith(name)]
        batched = any(s and not isinstance(s[0], int) for s in self._declared.values())
        if len(matches) == 1:
            self._sizes[matches[0]] = size
        elif not matches and name == "batch" and batched:
            self._scale = self._scale._replace(batch=size)
        else:
            known = f"Its inputs name {', '.join(map(repr, symbols)) or 'none'}."
            fault = "several dimensions like" if matches else "no dimension"
            raise InputError(f"the model has {fault} {name!r}.{suggest(name, symbols)} {known}")

    def _step_size(self) -> StepSize:
        """Return the rows, past tokens and new tokens of the step.

        The caller or the model may settle the rows, the new tokens, and the past or the total. The
        scale gives the rest.
        """
        roles, scale = self._roles, self._scale
        rows = self._settled(roles.fed, "batch", scale.batch)
        new = self._settled(roles.fed, "tokens", scale.length)
        if not roles.carried:
            return StepSize(rows, 0, new)
        total = self._settled(roles.of_kind(MASK), "past", scale.past + new)
        past = self._settled(roles.of_kind(CACHE, TRIMMED_CACHE, APPENDED_CACHE), "past", -1)
        if past < 0:
            room = self._settled(roles.of_kind(FIXED_LENGTH_CACHE), "past", total)
            past = max(min(total, room) - new, 0)
        return StepSize(rows, past, new)

    def _settled(self, among: list[Role], axis: str, otherwise: int) -> int:
        """Return the first static or given size that some roles have on `axis`, or `otherwise`."""
        sizes = (self._asked_for(role, getattr(role, axis)) for role in among)
        return next((size for size in sizes if size is not None), otherwise)

    def _asked_for(self, role: Role, axis: int | None) -> int | None:
        """Return an axis's size, if it is static or the caller has named it.

        Exporters may give the past of a mask or a cache the name of the new tokens' axis. A size
        for that name does not apply to the past.
        """
        declared = self._declared.get(role.name, ())
        if axis is None or axis >= len(declared):
            return None
        dim = declared[axis]
        if isinstance(dim, int):
            return dim
        return None if axis == role.past and dim in self._token_names else self._fixed.get(dim)

    @property
    def _token_names(self) -> set[Dim]:
        places = ((self._declared.get(role.name), role.tokens) for role in self._roles.fed)
        return {dims[axis] for dims, axis in places if dims and axis is not None}

    def _size(self, role: Role, axis: int, dim: Dim) -> int:
        """Choose the size of one axis of an input, and remember it for other axes of that name."""
        size = self._asked_for(role, axis)
        if size is None:
            size = self._by_role(role, axis)
        if size is not None:
            return size
        label = role.shape[axis] if role.shape else dim
        if isinstance(label, int):
            return label
        if label in self._sizes:
            return self._sizes[label]
        last = axis == len(self._declared[role.name]) - 1
        size = (
            self._computed(dim)
            or self._demanded(role.name, axis, last)
            or self._free(role, axis, dim)
        )
        if label in self._names or label != dim:
            self._sizes[label] = size
        return size

    def _by_role(self, role: Role, axis: int) -> int | None:
        """Return the size that the step gives an axis, if the model has caches or states."""
        step = self.step
        if not self._roles.carried:
            return None
        if axis == role.batch:
            return step.rows * role.per_row
        if axis == role.tokens and not self._scale.long_axes:
            return step.new
        if axis != role.past or role.kind == FIXED:
            return None
        if role.kind == MASK:
            room = self._settled(self._roles.of_kind(FIXED_LENGTH_CACHE), "past", 0)
            return mask_width(role, self._roles, step, room)
        if role.kind == FIXED_LENGTH_CACHE:
            return self._settled(self._roles.of_kind(MASK), "past", step.total)
        return role.window or step.past

    def _computed(self, dim: Dim) -> int | None:
        """Return the size of an axis named like `past + 1` or `8*height`, if it is known."""
        for sign, combine in ("+", sum), ("*", math.prod):
            terms = [term.strip() for term in str(dim).split(sign)]
            if len(terms) > 1 and all(term.isdecimal() or term in self._sizes for term in terms):
                return combine(
                    int(term) if term.isdecimal() else self._sizes[term] for term in terms
                )
        return None

    def _demanded(self, name: str, axis: int, last: bool) -> int | None:
        """Return the size that a weight dictates, where the input meets one directly."""
        flow = self._flow
        for node in (flow.nodes[reader] for reader in flow.readers.get(name, ())):
            weight = flow.weights.get(node.input[1]) if len(node.input) > 1 else None
            if weight and len(dims := weight.proto.dims) > 1:
                if last and node.op_type in ("MatMul", "Gemm"):
                    return dims[-1] if attribute(node, "transB") else dims[-2]
                if axis == 1 and node.op_type == "Conv":
                    return dims[1] * int(attribute(node, "group", 1))
        return None

    def _free(self, role: Role, axis: int, dim: Dim) -> int:
        """Return the scale's size for an axis that nothing dictates, by what it seems to be."""
        name, scale, rank = role.name, self._scale, len(self._declared[role.name])
        is_float = self._flow.declared_inputs[name].type.tensor_type.elem_type == TensorProto.FLOAT
        if scale.patches:
            return 1 if is_a_grid(role, self._flow) else scale.patches
        if scale.long_axes:
            return scale.audio_samples if (name, axis) in scale.long_axes else scale.batch
        if counts_rows(role, axis, dim):
            return scale.batch
        if names.is_a_channel(dim):
            return scale.channels
        if is_float and axis == rank - 1 and names.is_audio(name):
            return scale.audio_samples
        earlier_places = sum(
            not isinstance(d, int) and not counts_rows(role, k, d)
            for k, d in enumerate(self._declared[name][:axis])
        )
        rising, falling = self._free_axes, max(_MOST_UNLIKE - 1 - self._free_axes, 0)
        by_kind = {"": 0, "places": earlier_places, "axes": rising, "axes, falling": falling}
        steps = by_kind[scale.unlike]
        self._free_axes += 1
        if rank > 3 and not names.is_along_time(dim):
            halves = _UNLIKE_SIDES[steps % _MOST_UNLIKE] if scale.unlike else 2
            is_an_image = self._has_a_latent and self._declared[name][1] in (1, 3)
            return scale.image_side // 2 * halves * (scale.pixels_per_latent if is_an_image else 1)
        return scale.length + 2 * steps
