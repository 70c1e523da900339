"""Making the samples that a model is run on, chosen by the memory that their activations take."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
from onnx import TensorProto, TypeProto, helper

from ...arguments import option
from ...errors import MAX_SAMPLE_BYTES, InfeasibleError, RunError
from ...inputs.plain_steps import plain_value
from ...inputs.roles import COUNTS, HAS_PAST, MASK, POSITIONS, Role, Roles, StepSize
from ...model.files.store import byte_size, loaded
from ...model.graph.arithmetic import Array
from ...model.graph.flow import Flow, port_of
from ...model.graph.inference import Inference
from ...model.graph.value_type import Dim, Shape
from ...model.roles import names
from ...model.roles.readers import uses_of
from ...ort.feeds import Feeds
from ...progress import note
from ...units import format_shapes, format_size
from .dims import (
    IMAGE_STRIDE,
    LATENT_SIDE,
    PLANNING,
    SMALL,
    UNLIKE,
    Scale,
    Sizer,
    counts_rows,
    grid_scales,
    input_shapes,
    is_a_grid,
    scales_to_try,
)
from .host_memory import RunMemory, check_free, run_memory

_KEY_LISTS = ("keys_", "cats_", "pool_", "string_vocabulary", "int64_vocabulary")

MODEST = 1 << 26
"""The bytes of activations that a sample may take without a reason."""
_GROWTH = 8
"""How many times the first sample's activations a further one may take, if it is not modest."""
_MOST_FOR_AN_IMAGE = 1 << 30
_SMALLEST_SIDE = 8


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
        for node, place, _ in uses_of(self._flow, role.name):
            if node.op_type in ("Reshape", "Expand") and place == 1 and len(shape) == 1:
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


class Sampler:
    """The source of a model's samples: the caller's own, or generated ones that fit in memory."""

    def __init__(
        self,
        flow: Flow,
        roles: Roles,
        inference: Inference,
        dims: Mapping[str, int],
        given: Feeds | None,
        sessions: int,
    ) -> None:
        """`sessions` counts those on the CPU that run a sample, and each keep an arena for it."""
        self._flow, self._roles, self._inference = flow, roles, inference
        self._dims, self._given, self._sessions = dims, given, sessions
        self._estimates: dict[tuple[tuple[str, Shape], ...], RunMemory] = {}

    def planning_shapes(self) -> Mapping[str, Shape]:
        """Return the input shapes at which costs are estimated."""
        if self._given is not None:
            return shapes_of(self._given)
        return input_shapes(self._flow, self._roles, self._dims, self._planning_scale())

    def candidates(self, first: Iterable[Scale] = ()) -> Iterator[Feeds]:
        """Yield the caller's inputs, or else generated samples, starting with the scales `first`.

        Once all that fit are refused, raise InfeasibleError if there was one that did not fit.
        """
        if self._given is not None:
            self.check(shapes_of(self._given))
            return iter([self._given])
        scales = (
            s for scale in scales_to_try(self._flow, self._roles) for s in self._rising(scale)
        )
        return self._generated(chain(first, scales))

    def first_accepted(self, run: Callable[[Feeds], Any]) -> tuple[Feeds, Any]:
        """Return the first sample that `run` accepts, and what `run` gave for it.

        The shapes that costs are estimated at are tried first. Raise RunError if all are refused,
        and InfeasibleError if none fits in memory.
        """
        faults = []
        try:
            for feeds in self.candidates([self._planning_scale()]):
                try:
                    return feeds, run(feeds)
                except RunError as error:
                    note(f"a sample was refused: {error}")
                    faults.append(error)
        except InfeasibleError:
            if not faults:
                raise
        raise RunError(f"{faults[0]}. Pass {option('inputs')} that the model accepts.")

    def others(self, first: Feeds) -> Iterator[Iterable[Feeds]]:
        """Yield, for each way to differ from `first`, the samples to try until one is accepted.

        One sample is not enough, since a part may be right at one shape alone.
        """
        flow, roles = self._flow, self._roles
        flags = {
            name: np.array(~value)
            for name, value in first.items()
            if isinstance(value, np.ndarray) and value.dtype == bool and value.size == 1
        }
        if flags:
            yield [{**first, **flags}]
        axes, tried = FreeAxes(flow, roles, first), [shapes_of(first)]
        most = max(MODEST, _GROWTH * self.memory(tried[0]).activations)

        def is_new_and_fits(shapes: Mapping[str, Shape]) -> bool:
            if shapes in tried or self.memory(shapes).activations > most or not self.fits(shapes):
                return False
            tried.append(dict(shapes))
            return True

        def generated(*scales: Scale) -> Iterator[Feeds]:
            for sizer in (Sizer(flow, roles, {}, s) for each in scales for s in self._rising(each)):
                with suppress(InfeasibleError):  # an input has no type
                    if is_new_and_fits(sizer.shapes):
                        yield make_sample(flow, roles, sizer)

        def resized(*changes: tuple[int, bool]) -> Iterator[Feeds]:
            for shapes in (axes.resized(batch, grow) for batch, grow in changes):
                if is_new_and_fits(shapes):
                    yield axes.filled(shapes)

        if grids := grid_scales(flow, roles):
            yield generated(*grids)
        if axes.batch not in (None, 1):
            yield chain(resized((1, False)), generated(SMALL))
        # A decoder's lengths must agree with each other, which growing them would upset.
        batch, grow = axes.batch or 1, not roles.carried
        yield chain(generated(*UNLIKE), resized((2, grow), (batch, grow), (2 * batch, False)))
        # Reusing a buffer for a tensor of another size fails only if the buffer is the smaller of
        # the two, so the sizes are also tried in falling order.
        if input_shapes(flow, roles, {}, UNLIKE[0]) != input_shapes(flow, roles, {}, UNLIKE[1]):
            yield generated(UNLIKE[0]._replace(unlike="axes, falling"))

    def memory(self, shapes: Mapping[str, Shape]) -> RunMemory:
        """Return the estimated memory of a run at some input shapes."""
        if (key := tuple(shapes.items())) not in self._estimates:
            self._estimates[key] = run_memory(self._flow, self._inference, shapes)
        return self._estimates[key]

    def fits(self, shapes: Mapping[str, Shape], times: float = 1) -> bool:
        """Tell whether a run at some input shapes, or with `times` as many rows, fits in memory."""
        with suppress(InfeasibleError):
            self.check(shapes, times)
            return True
        return False

    def check(self, shapes: Mapping[str, Shape], times: float = 1) -> None:
        """Raise InfeasibleError, with the figures, unless such a run `fits`."""
        if self._sessions:
            check_free(
                self.memory(shapes).needed(times * self._sessions),
                f"a run at {format_shapes(shapes)}",
                f"Free some, or pass smaller sizes with {option('dims')} or {option('inputs')}.",
            )

    def _generated(self, scales: Iterable[Scale]) -> Iterator[Feeds]:
        """Yield a seeded sample for each scale that gives new shapes, and fits."""
        tried, too_large = [], None
        for sizer in (Sizer(self._flow, self._roles, self._dims, scale) for scale in scales):
            if sizer.shapes not in tried:
                tried.append(sizer.shapes)
                try:
                    self.check(sizer.shapes)
                    sample = make_sample(self._flow, self._roles, sizer)
                except InfeasibleError as error:
                    too_large = too_large or error
                else:
                    yield sample
        if too_large:
            raise too_large

    def _planning_scale(self) -> Scale:
        """Return the scale for costs. What is too heavy at an image's size is a latent."""
        latent = PLANNING._replace(image_side=LATENT_SIDE)
        return latent if self._is_heavy(PLANNING, latent, _MOST_FOR_AN_IMAGE) else PLANNING

    def _rising(self, scale: Scale) -> list[Scale]:
        """Return a scale with its sides halved until it is modest, and then each larger one."""
        half = scale._replace(image_side=scale.image_side // 2)
        if half.image_side >= _SMALLEST_SIDE and self._is_heavy(scale, half, MODEST):
            return [*self._rising(half), scale]
        return [scale]

    def _is_heavy(self, scale: Scale, smaller: Scale, limit: int) -> bool:
        """Tell whether a scale's activations pass a limit, and a `smaller` one has other shapes."""
        shapes, others = (input_shapes(self._flow, self._roles, {}, s) for s in (scale, smaller))
        if shapes == others:
            return False
        # Scores count however attention runs, so that fusing it does not change a model's samples.
        return max(self.memory(shapes).activations, self.memory(shapes).scores) > limit
