"""The stages of a pipeline in a row, and which of their outputs stay on the device."""

import time
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

from ..folder.manifest import Manifest
from ..inputs.roles import Role
from ..ort.adapters import AdapterReader
from ..ort.devices import CPU
from ..ort.feeds import Feeds
from ..ort.stacks import Patch, Stack
from ..ort.stage import AnyStage, Call, Stage
from ..ort.values import Values
from .routing import Request, Router


class Chain:
    """Open stages, one for each part of a manifest."""

    def __init__(self, manifest: Manifest, stages: Sequence[AnyStage]) -> None:
        self.manifest, self.stages = manifest, stages
        self.busy = [0.0] * len(stages)
        """The seconds that each stage has worked."""
        self._router = Router(manifest)
        self.reads = self._router.reads
        """The names of each part's inputs."""
        self.emitter = self._router.emitter
        self.readers: dict[str, list[int]] = defaultdict(list)
        """The indices of the parts that read each value's data, and not just its shape."""
        for index, part in enumerate(manifest.parts):
            for port in part.inputs:
                if not port.shape_only:
                    self.readers[port.name].append(index)
        self._staying: dict[tuple[str, str], bool] = {}
        self._passed_in_place = {n for n in self.emitter if self.readers[n] and self._stays(n, n)}

    def request(
        self, output_names: Sequence[str] | None, feeds: Feeds, options: Any = None
    ) -> Request:
        return self._router.request(output_names, feeds, options)

    def advance(self, index: int, request: Request) -> None:
        """Run stage `index` on a request, leaving in its memory the outputs that can stay there."""
        began = time.perf_counter()
        if index == 0 and request.options is not None:
            request.adapter = self._adapters.weights(request.options)
        stay = self._passed_in_place.difference(request.kept)
        stay.update(name for name, fed in request.kept.items() if self._stays(name, fed))
        stay.difference_update(request.wanted)
        in_place = request.in_place.get(index)
        call = Call(stay, in_place, request.is_repeated, request.options, bool(request.adapter))
        self._router.advance(index, request, partial(self.stages[index].run, call=call))
        self.busy[index] += time.perf_counter() - began

    def fetch(self, name: str, value: Any) -> Any:
        """Bring the value of the output `name` to the host."""
        return self.stages[self.emitter[name]].fetch(value)

    def upload(self, index: int, name: str, array: Any) -> Any:
        """Return an input as stage `index` can read it again and again, with no further copy."""
        stage = self.stages[index]
        if isinstance(stage, Stage) and stage.device.memory == "cpu":
            return array
        whole = [Patch(array, range(len(array)))]
        return stage.stack([Stack(name, 0, None, len(array), 0, whole)])[0]

    def keeper(self, role: Role) -> int:
        """Return the index of the stage that copies a cache or a state.

        That is the first stage to read its data or, if none does, the one that emits it.
        """
        return min(self.readers[role.name], default=self.emitter[role.output or ""])

    def stack_for(
        self,
        role: Role,
        batch: int,
        past: int | None,
        rows: int,
        width: int,
        patches: Sequence[Patch],
    ) -> Stack:
        """Return the `Stack` that copies a cache or a state to where its readers can take it."""
        stays = self._stays(role.output or "", role.name)
        port = role.name if self.readers[role.name] else role.output or ""
        return Stack(port, batch, past, rows, width, patches, stays=stays)

    def results(self, request: Request) -> list[Any]:
        """Return a finished request's wanted values, on the host."""
        return [self.fetch(name, request.values[name]) for name in request.wanted]

    def run(self, request: Request) -> list[Any]:
        """Take a request through all stages in this thread, and return its results."""
        for index in range(len(self.stages)):
            self.advance(index, request)
        return self.results(request)

    def outputs_for(
        self, feeds: Feeds, options: Any = None, names: Sequence[str] | None = None
    ) -> Values:
        """Run some feeds in this thread, and return the model's outputs, or `names`, by name."""
        request = self.request(names, feeds, options)
        return dict(zip(request.wanted, self.run(request), strict=True))

    def close(self) -> None:
        for stage in self.stages:
            stage.close()
        vars(self).pop("_adapters", None)

    @cached_property
    def _adapters(self) -> AdapterReader:
        first = self.stages[0]
        device = first.device.plain_cuda() if isinstance(first, Stage) else None
        return AdapterReader(self.manifest.inputs, device or CPU)

    def _stays(self, name: str, read_as: str) -> bool:
        """Tell whether an output can stay in its stage's memory, since all its readers share that.

        The readers of the input `read_as`, which the output feeds, count too.
        """
        if (name, read_as) not in self._staying:
            stage, readers = self.stages[self.emitter[name]], self.readers
            others = (self.stages[index] for index in (*readers[name], *readers[read_as]))
            self._staying[name, read_as] = all(map(stage.shares_memory, others))
        return self._staying[name, read_as]
