"""Choosing the samples that a model is run on, by the memory that their activations would take."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from ..arguments import option
from ..errors import InfeasibleError, RunError
from ..graph.flow import Flow
from ..graph.inference import Inference
from ..graph.value_type import Shape
from ..inputs.roles import Roles
from ..ort.feeds import Feeds
from ..progress import note
from ..units import format_shapes
from .dims import (
    LATENT_SIDE,
    PLANNING,
    SMALL,
    UNLIKE,
    Scale,
    Sizer,
    grid_scales,
    input_shapes,
    scales_to_try,
)
from .host_memory import RunMemory, check_free, run_memory
from .samples import FreeAxes, make_sample, shapes_of

MODEST = 1 << 26
"""The bytes of activations that a sample may take without a reason."""
_GROWTH = 8
"""How many times the first sample's activations a further one may take, if it is not modest."""
_MOST_FOR_AN_IMAGE = 1 << 30
_SMALLEST_SIDE = 8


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
        return shapes != others and self.memory(shapes).activations > limit
