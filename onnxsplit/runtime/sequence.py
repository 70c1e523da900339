"""Steps of one generated sequence, with the caches left where they are made."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import InputError
from ..folder.manifest import CacheEntry, Manifest
from ..ort.feeds import Feeds
from ..ort.ports import element_of, numpy_type
from ..ort.stage import Values, shape_of
from .chain import Chain
from .engine import Engine


class CachedSequence:
    """One sequence's caches, from step to step."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._caches: Values = {}

    def run(self, output_names: Sequence[str] | None, input_feed: Feeds) -> list[Any]:
        """Run one step. Caches need no feed: they start empty, and each step extends them.

        A cache that is fed replaces the held one. A step that fails changes nothing.
        """
        with self._engine.scheduler.call():
            return self._step(self._engine.chain, output_names, input_feed)

    def _step(
        self, chain: Chain, output_names: Sequence[str] | None, input_feed: Feeds
    ) -> list[Any]:
        caches, feeds = chain.manifest.caches, {**self._caches, **input_feed}
        for cache in caches:
            if cache.input not in feeds:
                feeds[cache.input] = _empty(chain.manifest, cache, input_feed)
        request = chain.request(output_names, feeds)
        request.kept = frozenset(cache.output for cache in caches)
        results = chain.run(request)
        for cache in caches:
            extended = request.values[cache.output]
            # A merged decoder returns an empty tensor for a cache that did not change.
            unchanged = 0 in shape_of(extended)
            self._caches[cache.input] = feeds[cache.input] if unchanged else extended
        return results

    def reset(self) -> None:
        """Drop the caches, to start a new sequence."""
        self._caches = {}


def _empty(manifest: Manifest, cache: CacheEntry, feeds: Feeds) -> Any:
    batches = [shape[0] for value in feeds.values() if len(shape := shape_of(value)) > 1]
    if cache.empty_shape is None:
        raise InputError(
            f"the model does not declare the whole shape of the cache {cache.input!r}. "
            "Feed the caches in the first step."
        )
    declared = next(port.type for port in manifest.inputs if port.name == cache.input)
    dims = [next(iter(batches), 1) if dim is None else dim for dim in cache.empty_shape]
    return np.zeros(dims, numpy_type(element_of(declared) or "float"))
