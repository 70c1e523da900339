"""Running the chunks of one step, each a stage behind the one before it."""

import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

from ..errors import RunError
from ..ort.stage import Blank, Values, shape_of
from .chain import Chain
from .routing import Request
from .scheduler import Turns, side_by_side


class _Chunk:
    """A request that reads the caches which the chunk before it is still making."""

    def __init__(self, chain: Chain, request: Request, past: int, before: "_Chunk | None") -> None:
        self._chain, self.request, self._past, self._before = chain, request, past, before
        self._passed = [threading.Event() for _ in chain.stages]
        self._failed = False

    def run(self, turns: Sequence[Turns], first_caches: Values) -> list[Any]:
        try:
            for index, passed in enumerate(self._passed):
                if self._before:
                    self._take_caches(index, self._before, first_caches)
                # Only now does it join the line, so that no other sequence waits for two chunks.
                with turns[index].take():
                    self._chain.advance(index, self.request)
                passed.set()
            return self._chain.results(self.request)
        except BaseException:
            self._failed = True
            raise
        finally:
            for passed in self._passed:
                passed.set()
            if self._before and not self._failed:
                self._before.release()

    def release(self) -> None:
        """Drop the caches, which the next chunk has extended."""
        for name in self.request.kept.keys() - set(self.request.wanted):
            self.request.values.pop(name, None)

    def _take_caches(self, index: int, before: "_Chunk", first_caches: Values) -> None:
        """A part that only measures a cache need not wait for it: its length is known."""
        chain, part = self._chain, self._chain.manifest.parts[index]
        read, measured = {port.name for port in part.inputs}, part.shape_only_inputs
        before._passed[index].wait()
        for cache in (cache for cache in chain.manifest.caches if cache.input in read):
            if cache.input in measured and cache.axis is not None:
                dims = list(shape_of(first_caches[cache.input]))
                dims[cache.axis] = self._past
                self.request.values[cache.input] = Blank(tuple(dims))
                continue
            before._passed[chain.emitter[cache.output]].wait()
            if before._failed:
                break
            self.request.values[cache.input] = before.request.values[cache.output]
        if before._failed:
            raise RunError("an earlier chunk failed.")


def run_chunks(
    chain: Chain, turns: Sequence[Turns], requests: Sequence[Request], pasts: Sequence[int]
) -> list[list[Any]]:
    """Return each request's results. `pasts` has the number of tokens before each."""
    chunks: list[_Chunk] = []
    for request, past in zip(requests, pasts, strict=True):
        chunks.append(_Chunk(chain, request, past, chunks[-1] if chunks else None))
    first_caches = {name: requests[0].values[name] for name in requests[0].kept.values()}
    return side_by_side([partial(chunk.run, turns, first_caches) for chunk in chunks], len(turns))
