"""Sizes for a model's symbolic dimensions that agree with each other."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from onnx import TensorProto

from ..errors import InputError, suggest
from ..graph.axis_names import axis_names
from ..graph.caches import Cache, find_caches
from ..graph.flow import Flow
from ..graph.interface import port_of
from ..graph.shapes import Shape
from ..graph.value_type import Dim
from ..model.walk import attribute
from ..ort.ports import is_an_encoders


class Scale(NamedTuple):
    """The sizes of free dimensions, by what they seem to be."""

    batch: int
    length: int
    past: int
    image_side: int
    audio_samples: int
    unlike: Literal["", "places", "axes", "axes, falling"] = ""
    """Make the sizes differ between the places in a shape, or between all free axes."""
    channels: int = 3
    long_axes: frozenset[tuple[str, int]] = frozenset()
    """Axes, by input and place, that get `audio_samples`. All others then get `batch`."""


PLANNING = Scale(1, 32, 32, 224, 16000)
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
    Scale(1, 1, 1, 1, 1),
]
_MOST_UNLIKE = 4
_AUDIO_LENGTHS = (512, 576, 4000, 16000)
_MOST_LONG_AXES, _WIDEST_WAVEFORM, IMAGE_STRIDE = 6, 8, 32

_ALONG_TIME = re.compile("seq|len|time|frame|token|sample|past|total")
_AUDIO = re.compile("audio|wav|speech|signal|pcm|input_values")


def input_shapes(flow: Flow, dims: Mapping[str, int], scale: Scale) -> dict[str, Shape]:
    """Return a shape for each required tensor input. `dims` fixes sizes by name."""
    return _Sizer(flow, dims, scale).shapes()


def given_shapes(flow: Flow, dims: Mapping[str, int]) -> dict[str, tuple[int | None, ...]]:
    """Return the sizes that follow from `dims` and the model, and None for each mere guess."""
    first, second = (input_shapes(flow, dims, scale) for scale in (PLANNING, _UNLIKE_PLANNING))
    return {
        name: tuple(a if a == b else None for a, b in zip(shape, second[name], strict=True))
        for name, shape in first.items()
    }


def scales_to_try(flow: Flow) -> Iterator[Scale]:
    """A symbolic dimension is not always free, so sizes are tried until the model runs.

    Audio needs hundreds of samples or frames, on an axis that may have any name or place.
    """
    yield from (SMALL, *_OTHERS)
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
                with_its_mask = frozenset(
                    (other, axis) for other in flow.inputs if other == name or "mask" in other
                )
                together = frozenset((other, axis) for other in flow.inputs)
                for long_axes in (alone, with_its_mask, together):
                    yield SMALL._replace(audio_samples=length, long_axes=long_axes)


def is_batch(axis: int, dim: Dim) -> bool:
    label = str(dim or "").lower()
    return "batch" in label or (axis == 0 and not _ALONG_TIME.search(label))


def past_length(caches: Sequence[Cache], shapes: Mapping[str, Shape]) -> int:
    own = (cache for cache in caches if not is_an_encoders(cache.past) and cache.past in shapes)
    return next((shapes[cache.past][cache.axis] for cache in own if cache.axis is not None), 0)


class _Sizer:
    """Chooses the shapes of a model's inputs, one dimension at a time."""

    def __init__(self, flow: Flow, dims: Mapping[str, int], scale: Scale) -> None:
        self._flow, self._scale = flow, scale
        self._declared: dict[str, list[Dim]] = {}
        for name in flow.inputs:
            if (value := flow.declared_inputs[name]).type.HasField("tensor_type"):
                shape = port_of(value).shape
                self._declared[name] = [None, None] if shape is None else shape
        self._names = axis_names(flow)
        self._sizes: dict[Dim, int] = {}
        for name, size in dims.items():
            self._fix(name, size)
        self._fixed = dict(self._sizes)
        self._caches = {cache.past: cache for cache in find_caches(flow)}
        grows = any(cache.axis is not None for cache in self._caches.values())
        self._masks = [
            name
            for name, shape in self._declared.items()
            if grows and "mask" in name and not is_an_encoders(name) and len(shape) > 1
        ]
        self._shapes: dict[str, Shape] = {}
        self._free_axes = 0

    def shapes(self) -> dict[str, Shape]:
        """A decoder's mask covers its cache and its new tokens, so it is sized last."""
        declared, shapes = self._declared, self._shapes
        for name in sorted(declared, key=lambda name: (name in self._masks, name in self._caches)):
            shapes[name] = tuple(self._size(name, *dim) for dim in enumerate(declared[name]))
        total = self._new_length() + past_length(list(self._caches.values()), shapes)
        for mask in self._masks:
            if not isinstance(declared[mask][-1], int):
                shapes[mask] = (*shapes[mask][:-1], total)
        return {name: shapes[name] for name in declared}

    def _fix(self, name: str, size: int) -> None:
        """A name may be shortened, as `seq` for `sequence_length`."""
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

    def _size(self, name: str, axis: int, dim: Dim) -> int:
        if isinstance(dim, int):
            return dim
        if dim in self._sizes:
            return self._sizes[dim]
        cache, last = self._caches.get(name), axis == len(self._declared[name]) - 1
        if cache and axis == cache.axis:
            size = self._scale.length if is_an_encoders(name) else self._cache_length()
        elif cache and last and cache.head_size:
            size = cache.head_size
        else:
            size = self._sum(dim) or self._demanded(name, axis, last) or self._free(name, axis, dim)
        if dim in self._names:
            self._sizes[dim] = size
        return size

    def _new_length(self) -> int:
        names = [n for n in self._shapes if "ids" in n or "embeds" in n] or list(self._shapes)
        tokens = [self._shapes[n] for n in names if not re.search("encoder|mask", n)]
        return next((shape[1] for shape in tokens if len(shape) > 1), self._scale.length)

    def _cache_length(self) -> int:
        totals = [self._fixed.get(self._declared[mask][-1]) for mask in self._masks]
        return next((max(t - self._new_length(), 0) for t in totals if t), self._scale.past)

    def _sum(self, dim: Dim) -> int | None:
        terms = [term.strip() for term in str(dim).split("+")]
        if len(terms) > 1 and all(term.isdecimal() or term in self._sizes for term in terms):
            return sum(int(term) if term.isdecimal() else self._sizes[term] for term in terms)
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

    def _free(self, name: str, axis: int, dim: Dim) -> int:
        label, scale, rank = str(dim or "").lower(), self._scale, len(self._declared[name])
        is_float = self._flow.declared_inputs[name].type.tensor_type.elem_type == TensorProto.FLOAT
        if scale.long_axes:
            return scale.audio_samples if (name, axis) in scale.long_axes else scale.batch
        if is_batch(axis, dim):
            return scale.batch
        if "channel" in label:
            return scale.channels
        if is_float and axis == rank - 1 and _AUDIO.search(name.lower()):
            return scale.audio_samples
        earlier_places = sum(
            not isinstance(d, int) and not is_batch(k, d)
            for k, d in enumerate(self._declared[name][:axis])
        )
        rising, falling = self._free_axes, max(_MOST_UNLIKE - 1 - self._free_axes, 0)
        by_kind = {"": 0, "places": earlier_places, "axes": rising, "axes, falling": falling}
        steps = by_kind[scale.unlike]
        self._free_axes += 1
        if rank > 3 and not _ALONG_TIME.search(label):
            return scale.image_side + IMAGE_STRIDE * (steps % _MOST_UNLIKE + bool(scale.unlike))
        return scale.length + 2 * steps
