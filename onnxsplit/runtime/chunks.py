"""Handing the caches and states from each chunk of a step to the next."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..inputs.roles import CACHE, StepSize
from ..ort.stage import Blank
from ..ort.values import Values, shape_of
from .carriers import Carrier
from .chain import Chain
from .passage import Passage
from .routing import Request


class Chunks(Passage):
    """The passage of a step's chunks, each of which reads the caches that the one before makes.

    A chunk enters a stage once the chunk before it has made the caches and states which that stage
    reads. So the chunks overlap in the stages.
    """

    def __init__(
        self,
        chain: Chain,
        requests: Sequence[Request],
        sizes: Sequence[StepSize],
        carriers: Sequence[Carrier],
        held: Mapping[str, Any],
    ) -> None:
        super().__init__(chain, requests)
        self._sizes, self._carriers = sizes, carriers
        self._held: list[Values] = [dict(held), *({} for _ in requests[1:])]
        """The caches and states that each chunk starts from, filled in as stages need them."""
        self._feeds = [dict(request.values) for request in requests]
        """Each chunk's feeds. A `Request` drops them as it goes, but later caches need the mask."""
        growing = (each.input for each in carriers if each.role.kind == CACHE)
        self._shapes = {name: shape_of(held[name]) for name in growing if name in held}
        names = ({port.name for port in part.inputs} for part in chain.manifest.parts)
        self._read = [[each for each in carriers if each.input in read] for read in names]
        self._last_makers = [self._last_maker(stage) for stage in range(len(chain.stages))]

    def is_ready(self, number: int, stage: int) -> bool:
        has_caches = self.passed[self._last_makers[stage]] >= number
        return has_caches and super().is_ready(number, stage)

    def advance(self, number: int, stage: int) -> None:
        """Give chunk `number` the caches and states that a stage reads, and run that stage.

        At the last stage, also drop what the chunk before it no longer needs to hold.
        """
        size, values = self._sizes[number], self.requests[number].values
        for each in self._read[stage]:
            if number and self._is_only_measured(each, stage):
                dims = list(self._shapes[each.input])
                dims[each.axis] = size.past
                values[each.input] = Blank(tuple(dims))
            elif (held := self._held_before(number, each)) is not None:
                values[each.input] = each.feed(held, size, self._feeds[number])
        if number and stage == len(self.chain.stages) - 1:  # every stage has its caches by now
            before = self.requests[number - 1]
            for each in self._carriers:
                self._held_before(number, each)
            for each in self._carriers:
                if each.output not in before.wanted:
                    before.values.pop(each.output, None)
            self._held[number - 1] = {}
        super().advance(number, stage)

    def held_before_the_last(self) -> Values:
        """Return the caches and states that the last chunk started from."""
        return self._held[-1]

    def _is_only_measured(self, carrier: Carrier, stage: int) -> bool:
        """Tell whether a stage reads only the shape of a growing cache.

        Such a stage need not wait for the cache, whose length is known in advance.
        """
        return carrier.input in self._shapes and stage not in self.chain.readers[carrier.input]

    def _last_maker(self, stage: int) -> int:
        """Return the last stage that a chunk must pass before `stage` can take the next chunk."""
        needed = (each for each in self._read[stage] if not self._is_only_measured(each, stage))
        return max((self.chain.emitter[each.output] for each in needed), default=stage)

    def _held_before(self, number: int, carrier: Carrier) -> Any:
        """Return the value of a cache or a state that chunk `number` starts from, or None."""
        held = self._held[number]
        if number and carrier.input not in held:
            before = self._held_before(number - 1, carrier)
            made = self.requests[number - 1].values[carrier.output]
            held[carrier.input] = carrier.keep(
                before, made, self._sizes[number - 1], self.chain.fetch
            )
        return held.get(carrier.input)
