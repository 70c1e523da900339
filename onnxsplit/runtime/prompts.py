"""Cutting a decoder's ids, masks and positions into chunks, and joining the logits."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ..arguments import option
from ..errors import InputError
from ..folder.manifest import Manifest
from ..ort.ports import Port, is_an_encoders
from ..ort.stage import AnyStage
from ..ort.values import Values, owned, shape_of


class Prompt:
    """The feeds of one step, without the states, and the number of tokens that precede them."""

    def __init__(self, manifest: Manifest, feeds: Values, past: int) -> None:
        self._feeds, self.past = feeds, past
        self._ports = [p for p in manifest.inputs if p.name in feeds and not is_an_encoders(p.name)]
        ranked = [
            p for p in self._ports if len(shape_of(feeds[p.name])) > 1 and "mask" not in p.name
        ]
        tokens = [p for p in ranked if "input" in p.name or "token" in p.name] or ranked
        self.batch, self.length = shape_of(feeds[tokens[0].name])[:2] if tokens else (1, 0)
        self._axis_name = tokens[0].shape[1] if tokens and tokens[0].shape else None

    @cached_property
    def is_unpadded(self) -> bool:
        """Tell whether each mask covers just the cached and the new tokens, and hides none.

        GroupQueryAttention writes a cache at the place that it counts from the mask.
        """
        masks = [self._feeds[port.name] for port in self._ports if "mask" in port.name]
        arrays = [np.asarray(mask.numpy() if hasattr(mask, "numpy") else mask) for mask in masks]
        total = (self.past + self.length,)
        return all(mask.shape[-1:] == total and (mask.ndim > 2 or mask.all()) for mask in arrays)

    @property
    def is_divisible(self) -> bool:
        """A merged decoder's branch for later steps may have been traced with one token."""
        return self.is_unpadded and "use_cache_branch" not in self._feeds

    def chunk(self, start: int, stop: int) -> Values:
        lists = {n: v for n, v in self._feeds.items() if not isinstance(v, np.ndarray)}
        feeds = self._feeds | owned(lists, self._ports)
        for port in self._ports:
            if isinstance(value := feeds[port.name], np.ndarray):
                feeds[port.name] = np.array(self._cut(port, value, start, stop))
        return feeds

    def joined(
        self, port: Port, pieces: Sequence[Any], lengths: Sequence[int], stage: AnyStage
    ) -> Any:
        """Join the pieces of a stage's output along the axis that has each chunk's tokens."""
        shapes = [np.shape(piece) for piece in pieces]
        axes = [k for k in range(len(shapes[0])) if [shape[k] for shape in shapes] == list(lengths)]
        axes = [k for k in axes if not (port.shape and isinstance(port.shape[k], int))]
        named = [k for k in axes if port.shape and port.shape[k] == self._axis_name]
        axis = next(iter(named or [k for k in axes if k]), None)
        if axis is not None and len({(*s[:axis], *s[axis + 1 :]) for s in shapes}) == 1:
            shape = (*shapes[0][:axis], sum(lengths), *shapes[0][axis + 1 :])
            return np.concatenate(pieces, axis, out=stage.empty_array(shape, pieces[0].dtype))
        if "logits" in port.name and len(set(shapes)) == 1:  # those of the last token alone
            return pieces[-1]
        raise InputError(
            f"the output {port.name!r} has no row for each token, so its chunks cannot be joined. "
            f"Do not ask for it, or leave out {option('chunk')}."
        )

    def _cut(self, port: Port, value: Any, start: int, stop: int) -> Any:
        name = port.name
        if "mask" in name:
            value = value[..., : self.past + stop]
            return value[..., start:stop, :] if value.ndim > 2 and value.shape[-2] > 1 else value
        if value.ndim < 2 and "len" in name:  # a count of the cached tokens, or of all
            return value + start if "past" in name else value - (self.length - stop)
        declared = port.shape or [None] * value.ndim
        free = [k for k, dim in enumerate(declared) if not isinstance(dim, int)]
        fitting = [k for k in free if k < value.ndim and value.shape[k] == self.length]
        named = [k for k in fitting if declared[k] == self._axis_name and (k or value.ndim == 1)]
        unnamed = [k for k in fitting if k or "position" in name]
        axis = next(iter(named or unnamed[-1:]), None)
        return value if axis is None else np.take(value, range(start, stop), axis)
