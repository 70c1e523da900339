"""Handing the caches from each chunk of a prompt to the next."""

from collections.abc import Sequence

from ..ort.stage import Blank
from ..ort.values import shape_of
from .chain import Chain
from .overlap import Overlap
from .routing import Request


class Chunks(Overlap):
    """Requests that each read the caches which the one before is still making."""

    def __init__(self, chain: Chain, requests: Sequence[Request], pasts: Sequence[int]) -> None:
        """`pasts` has the number of tokens before each request."""
        super().__init__(chain, requests)
        self._pasts, first = pasts, requests[0]
        self._shapes = {name: shape_of(first.values[name]) for name in first.kept.values()}

    def prepare(self, number: int, stage: int) -> None:
        if not number:
            return
        self._take_caches(number, stage)
        if stage == len(self.chain.stages) - 1:  # by now, every stage has taken its own
            before = self.requests[number - 1]
            for name in before.kept:
                before.values.pop(name, None)

    def _take_caches(self, number: int, stage: int) -> None:
        """A part that only measures a cache need not wait for it: its length is known."""
        manifest, (before, request) = self.chain.manifest, self.requests[number - 1 : number + 1]
        part = manifest.parts[stage]
        read, measured = {port.name for port in part.inputs}, part.shape_only_inputs
        for cache in (cache for cache in manifest.caches if cache.input in read):
            if cache.input in measured and cache.axis is not None:
                dims = list(self._shapes[cache.input])
                dims[cache.axis] = self._pasts[number]
                request.values[cache.input] = Blank(tuple(dims))
            else:
                self.wait_for(number - 1, self.chain.emitter[cache.output])
                request.values[cache.input] = before.values[cache.output]
