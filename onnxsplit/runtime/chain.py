"""The stages of a pipeline in a row, and which of their outputs stay on the device."""

import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from ..folder.manifest import Manifest
from ..ort.feeds import Feeds
from ..ort.stage import AnyStage
from .routing import Request, Router
from .scheduler import Turns


class Chain:
    """Open stages, one for each part of a manifest."""

    def __init__(self, manifest: Manifest, stages: Sequence[AnyStage]) -> None:
        self.manifest, self.stages = manifest, stages
        self.busy = [0.0] * len(stages)
        """The seconds that each stage has worked."""
        self._router = Router(manifest)
        self._emitter: dict[str, AnyStage] = {}
        readers: dict[str, list[AnyStage]] = defaultdict(list)
        for part, stage in zip(manifest.parts, stages, strict=True):
            self._emitter |= {port.name: stage for port in part.outputs}
            for port in part.inputs:
                if not port.shape_only:
                    readers[port.name].append(stage)

        def stays(name: str, *also_read_as: str) -> bool:
            stage = self._emitter[name]
            return all(stage.shares_memory(r) for n in (name, *also_read_as) for r in readers[n])

        self._passed_in_place = {name for name in self._emitter if readers[name] and stays(name)}
        self._kept_in_place = {c.output for c in manifest.caches if stays(c.output, c.input)}

    def request(self, output_names: Sequence[str] | None, feeds: Feeds) -> Request:
        return self._router.request(output_names, feeds)

    def advance(self, index: int, request: Request) -> None:
        """Run one stage."""
        began = time.perf_counter()
        stay = (self._passed_in_place - request.kept) | (self._kept_in_place & request.kept)
        run = partial(self.stages[index].run, stay=stay.difference(request.wanted))
        self._router.advance(index, request, run)
        self.busy[index] += time.perf_counter() - began

    def results(self, request: Request) -> list[Any]:
        return [self._emitter[name].fetch(request.values[name]) for name in request.wanted]

    def run(self, request: Request, turns: Sequence[Turns] = ()) -> list[Any]:
        """With `turns`, each stage works on one such request at a time."""
        for index in range(len(self.stages)):
            with turns[index].take() if turns else nullcontext():
                self.advance(index, request)
        return self.results(request)

    def close(self) -> None:
        for stage in self.stages:
            stage.close()
