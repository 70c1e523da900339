"""What a sequence carries from step to step: key-value caches, and states that the caller names."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import InputError, InputTypeError, suggest
from ..folder.manifest import CacheEntry, Manifest
from ..ort.feeds import Feeds
from ..ort.ports import element_of, numpy_type
from ..ort.values import shape_of


def named_states(manifest: Manifest, states: Mapping[str, str]) -> dict[str, str]:
    """Return each state's output by its input. A `*` in both names stands for the same text."""
    names = [*states, *states.values()] if isinstance(states, Mapping) else [None]
    if not all(isinstance(name, str) for name in names):
        raise InputTypeError(f"states maps each input's name to an output's, not {states!r}.")
    inputs, outputs = ([port.name for port in each] for each in (manifest.inputs, manifest.outputs))
    found = {}
    for fed, made in states.items():
        pattern = "(.*)".join(map(re.escape, fed.split("*", 1)))
        matches = [match for name in inputs if (match := re.fullmatch(pattern, name))]
        if not matches:
            raise InputError(f"the model has no input {fed!r}.{suggest(fed, inputs)}")
        for match in matches:
            output = found[match[0]] = made.replace("*", match[1], 1) if "*" in fed else made
            if output not in outputs:
                raise InputError(f"the model has no output {output!r}.{suggest(output, outputs)}")
    return found


def empty_cache(manifest: Manifest, cache: CacheEntry, feeds: Feeds) -> Any:
    if cache.empty_shape is None:
        raise InputError(
            f"the model does not declare the whole shape of the cache {cache.input!r}. "
            "Feed the caches in the first step."
        )
    return _zeros(
        manifest, cache.input, [_batch(feeds) if d is None else d for d in cache.empty_shape]
    )


def zero_state(manifest: Manifest, name: str, feeds: Feeds) -> Any:
    """A free axis has the size that a feed gives its name; or else it grows, or is the batch."""
    sizes = {
        dim: size
        for port in manifest.inputs
        if port.name in feeds and port.shape
        for dim, size in zip(port.shape, shape_of(feeds[port.name]), strict=False)
        if isinstance(dim, str)
    }
    declared = next(port.shape for port in manifest.inputs if port.name == name)
    dims = [sizes.get(dim, dim) if isinstance(dim, str) else dim for dim in declared or ()]
    dims = [0 if re.search("past|len|time|seq|cache", str(dim).lower()) else dim for dim in dims]
    if declared is None or sum(not isinstance(dim, int) for dim in dims) > 1:
        raise InputError(
            f"the model does not declare the whole shape of the state {name!r}. "
            "Feed it in the first step."
        )
    return _zeros(manifest, name, [dim if isinstance(dim, int) else _batch(feeds) for dim in dims])


def _batch(feeds: Feeds) -> int:
    return next((shape[0] for value in feeds.values() if len(shape := shape_of(value)) > 1), 1)


def _zeros(manifest: Manifest, name: str, dims: list[int]) -> Any:
    declared = next(port.type for port in manifest.inputs if port.name == name)
    return np.zeros(dims, numpy_type(element_of(declared) or "float"))
