"""A decoder's context: how long it was taken to be, and what each further token costs."""

from ..cuts.analysis import Analysis
from ..inputs.roles import CACHE
from ..model.tensors import byte_size


def context_of(analysis: Analysis) -> int | None:
    """Return the cached and the new tokens, at the estimated shapes."""
    lengths = [shape[axis] for shape, axis in _growing_caches(analysis).values()]
    return max(lengths, default=None)


def bytes_per_token(analysis: Analysis) -> dict[str, int]:
    """Return that by each cache's output. A step holds the cache twice: as past and as present."""
    return {
        name: 2 * byte_size(analysis.types[name].element, (*shape[:axis], *shape[axis + 1 :]))
        for name, (shape, axis) in _growing_caches(analysis).items()
    }


def _growing_caches(analysis: Analysis) -> dict[str, tuple[tuple[int, ...], int]]:
    """Return each one's output, with its shape and the axis along which it grows."""
    return {
        cache.output: (shape, cache.past)
        for cache in analysis.roles.of_kind(CACHE)
        if cache.past is not None and cache.output and cache.output in analysis.types
        if len(shape := analysis.shapes.get(cache.output, ())) > cache.past
    }
