"""Making more samples that differ from one that the model accepted.

One sample is not enough, since a part may be right at one shape alone.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress

import numpy as np

from ..errors import InfeasibleError
from ..graph.flow import Flow
from ..graph.interface import port_of
from ..graph.value_type import Dim, Shape
from ..inputs.roles import Roles
from ..ort.feeds import Feeds
from .dims import IMAGE_STRIDE, SMALL, UNLIKE, counts_rows, input_shapes
from .samples import generated


def other_samples(flow: Flow, roles: Roles, first: Feeds) -> Iterator[Iterable[Feeds]]:
    """Yield, for each way to differ from `first`, the samples to try until one is accepted."""
    flags = {
        name: np.array(~value)
        for name, value in first.items()
        if isinstance(value, np.ndarray) and value.dtype == bool and value.size == 1
    }
    if flags:
        yield [{**first, **flags}]
    axes, tried = _FreeAxes(flow, roles, first), [_shapes(first)]

    def new(*makers: Callable[[], Iterable[Feeds]]) -> Iterator[Feeds]:
        for make in makers:
            with suppress(InfeasibleError):  # too large to make
                for feeds in make():
                    if _shapes(feeds) not in tried:
                        tried.append(_shapes(feeds))
                        yield feeds

    if axes.batch not in (None, 1):
        yield new(lambda: [axes.resized(batch=1)], lambda: generated(flow, roles, {}, [SMALL]))
    # A decoder's lengths must agree with each other, which resizing would upset.
    grow = not roles.carried
    yield new(
        lambda: generated(flow, roles, {}, UNLIKE),
        lambda: [axes.resized(2, grow)],
        lambda: [axes.resized(axes.batch or 1, grow)],
        lambda: [axes.resized(2 * (axes.batch or 1))],
    )
    # Reusing a buffer for a tensor of another size fails only if the buffer is the smaller of the
    # two, so the sizes are also tried in falling order.
    if input_shapes(flow, roles, {}, UNLIKE[0]) != input_shapes(flow, roles, {}, UNLIKE[1]):
        yield new(lambda: generated(flow, roles, {}, [UNLIKE[0]._replace(unlike="axes, falling")]))


class _FreeAxes:
    """The axes of a sample that the model does not fix."""

    def __init__(self, flow: Flow, roles: Roles, feeds: Feeds) -> None:
        self._feeds, self._roles = feeds, roles.by_name
        self._axes: dict[tuple[str, int], Dim] = {}
        for name, value in feeds.items():
            if isinstance(value, np.ndarray) and name in flow.inputs:
                declared = port_of(flow.declared_inputs[name]).shape or [None] * value.ndim
                self._axes |= {
                    (name, k): d for k, d in enumerate(declared) if not isinstance(d, int)
                }
        batches = (
            self._size(*at)
            for at, dim in self._axes.items()
            if counts_rows(self._roles[at[0]], at[1], dim) and feeds[at[0]].ndim > 1
        )
        self.batch = min(batches, default=None)

    def resized(self, batch: int, grow: bool = False) -> Feeds:
        """Repeat or drop rows to make another batch, and perhaps lengthen the other free axes."""
        feeds = dict(self._feeds)
        grown: dict[Hashable, int] = {}
        for (name, axis), dim in self._axes.items():
            size = wanted = self._size(name, axis)
            if size == self.batch and (dim is None or counts_rows(self._roles[name], axis, dim)):
                wanted = batch
            elif grow and size > 1:
                step = IMAGE_STRIDE if size % IMAGE_STRIDE == 0 else 2
                wanted = grown.setdefault(dim or (axis, size), size + step * (len(grown) % 6 + 1))
            if size and wanted != size:
                feeds[name] = feeds[name].take(range(wanted), axis, mode="wrap")
        return feeds

    def _size(self, name: str, axis: int) -> int:
        return int(self._feeds[name].shape[axis])


def _shapes(feeds: Feeds) -> dict[str, Shape]:
    return {name: value.shape for name, value in feeds.items() if isinstance(value, np.ndarray)}
