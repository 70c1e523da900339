"""Routing the values of one request through the stages."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import InputError, suggest
from ..feeds import Feeds, check_names
from ..parts.manifest import Manifest
from .stage import AnyStage, Values


@dataclass
class Request:
    values: Values
    wanted: Sequence[str]
    kept: frozenset[str] = frozenset()
    """Outputs that outlive the request where they are: a sequence's caches."""


class Chain:
    def __init__(self, manifest: Manifest, stages: Sequence[AnyStage]) -> None:
        self.manifest, self.stages = manifest, stages
        self.busy = [0.0] * len(stages)
        """The seconds that each stage has worked."""
        parts = manifest.parts
        self._outputs = [port.name for port in manifest.outputs]
        self._emitter = {p.name: index for index, part in enumerate(parts) for p in part.outputs}
        self._last_use = dict(self._emitter)
        readers: dict[str, list[AnyStage]] = defaultdict(list)
        for index, part in enumerate(parts):
            for inlet in part.inputs:
                self._last_use[inlet.name] = index
                if not inlet.shape_only:
                    readers[inlet.name].append(stages[index])

        def stays(name: str, *also_read_as: str) -> bool:
            stage = stages[self._emitter[name]]
            return all(stage.shares_memory(r) for n in (name, *also_read_as) for r in readers[n])

        self._passed_in_place = {name for name in self._emitter if readers[name] and stays(name)}
        self._kept_in_place = {c.output for c in manifest.caches if stays(c.output, c.input)}
        self._spent: list[list[str]] = [[] for _ in parts]
        for name, index in self._last_use.items():
            self._spent[index].append(name)

    def request(self, output_names: Sequence[str] | None, feeds: Feeds) -> Request:
        check_names(feeds, self.manifest.inputs)
        for name in output_names or ():
            if name not in self._outputs:
                raise InputError(f"the model has no output {name!r}.{suggest(name, self._outputs)}")
        return Request(dict(feeds), output_names or self._outputs)

    def advance(self, index: int, request: Request) -> None:
        """Run one stage, and drop the values that no later one reads."""
        values, began = request.values, time.perf_counter()
        inlets = self.manifest.parts[index].inputs
        inputs = {inlet.name: values[inlet.name] for inlet in inlets if inlet.name in values}
        stay = (self._passed_in_place - request.kept) | (self._kept_in_place & request.kept)
        values.update(self.stages[index].run(inputs, stay.difference(request.wanted)))
        for name in self._spent[index]:
            if name not in request.wanted and name not in request.kept:
                values.pop(name, None)
        self.busy[index] += time.perf_counter() - began

    def results(self, request: Request) -> list[Any]:
        return [self.stages[self._emitter[n]].fetch(request.values[n]) for n in request.wanted]

    def run(self, request: Request) -> list[Any]:
        for index in range(len(self.stages)):
            self.advance(index, request)
        return self.results(request)
