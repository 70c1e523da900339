"""Buffers with room to spare, in which a stage extends key-value caches in place."""

from typing import Any, NamedTuple

_SHORTEST = 64  # tokens


class Buffer(NamedTuple):
    """A cache in the first `length` places along `axis` of a tensor, whose axis 0 is the batch."""

    tensor: Any
    axis: int
    capacity: int
    length: int

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the cache, without the spare room."""
        dims = self.tensor.shape()
        return (*dims[: self.axis], self.length, *dims[self.axis + 1 :])

    def with_length(self, length: int) -> "Buffer":
        return Buffer(self.tensor, self.axis, self.capacity, length)


class Extension(NamedTuple):
    """An instruction to write a cache's output, `present`, into its input's buffer."""

    present: str
    axis: int
    length: int
    """The cache's length after this run."""
    room: int
    """The cache's length after the whole step, of which this run may be one chunk."""
    rows: range | None = None
    """The rows of the buffer that this run is for, or None for all."""


def capacity_for(tokens: int) -> int:
    """Return the capacity of a buffer for some tokens: a power of two, so that buffers double."""
    return power_of_two(max(tokens, _SHORTEST))


def power_of_two(least: int) -> int:
    """Return the smallest power of two that is at least `least`."""
    return 1 << (least - 1).bit_length()


def first(length: int, axis: int) -> tuple[slice, ...]:
    """Return the index of an array's first places along an axis."""
    return (*[slice(None)] * axis, slice(length))
