"""Key-value caches that a stage extends in place, in buffers that are longer than they are."""

from typing import Any, NamedTuple

_SHORTEST = 64  # tokens


class Buffer(NamedTuple):
    """A cache in the first `length` places of a tensor, whose first axis is the batch."""

    tensor: Any
    axis: int
    capacity: int
    length: int

    @property
    def shape(self) -> tuple[int, ...]:
        dims = self.tensor.shape()
        return (*dims[: self.axis], self.length, *dims[self.axis + 1 :])

    def with_length(self, length: int) -> "Buffer":
        return Buffer(self.tensor, self.axis, self.capacity, length)


class Extension(NamedTuple):
    """Asks for a cache's output to be written into its input's buffer."""

    present: str
    axis: int
    length: int
    """After this run."""
    room: int
    """After the whole step, of which this may be a chunk."""
    rows: range | None = None
    """Those of the buffer that the run is for, if not all."""


def capacity_for(tokens: int) -> int:
    """Buffers grow by doubling."""
    return power_of_two(max(tokens, _SHORTEST))


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def first(length: int, axis: int) -> tuple[slice, ...]:
    """Return the index of an array's first places along an axis."""
    return (*[slice(None)] * axis, slice(length))
