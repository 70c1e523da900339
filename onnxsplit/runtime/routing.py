"""Routing the values of a request through the parts. Pipelines, timing and verification use it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import InputError, suggest
from ..folder.manifest import Manifest
from ..ort.feeds import Feeds, check_names
from ..ort.stage import InPlace
from ..ort.values import Values


@dataclass
class Request:
    """One run of the model, on its way through the parts."""

    values: Values
    """The feeds at first, and then also each part's outputs, for as long as they are needed."""
    wanted: Sequence[str]
    options: Any = None
    """onnxruntime's RunOptions."""
    kept: Mapping[str, str] = field(default_factory=dict)
    """The outputs that a sequence keeps as caches or states, each with the input that it feeds."""
    placed: Mapping[int, Values] = field(default_factory=dict)
    """For some stages, inputs that are on their devices already."""
    in_place: Mapping[int, InPlace] = field(default_factory=dict)
    """For some stages, the caches to extend in place."""
    is_repeated: bool = False
    """Whether more like it will follow, so that the stages had better keep those caches bound."""
    adapter: Values = field(default_factory=dict)
    """The adapter weights that the run options activate. As in onnxruntime, they override feeds."""


class Router:
    """The wiring that gives each part what it reads, and drops each value after its last reader."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._outputs = [port.name for port in manifest.outputs]
        self._emitted = {port.name for part in manifest.parts for port in part.outputs}
        last_use = {
            port.name: index
            for index, part in enumerate(manifest.parts)
            for port in (*part.inputs, *part.outputs)
        }
        self.reads = [{port.name for port in part.inputs} for part in manifest.parts]
        self._spent: list[set[str]] = [set() for _ in manifest.parts]
        for name, index in last_use.items():
            self._spent[index].add(name)

    def request(
        self, output_names: Sequence[str] | None, feeds: Feeds, options: Any = None
    ) -> Request:
        """Return a new request, or raise InputError if the names of feeds or outputs do not fit."""
        check_names(feeds, self._manifest.inputs)
        for name in (wanted := list(output_names or self._outputs)):
            if name not in self._emitted:
                near = suggest(name, self._outputs) or suggest(name, self._emitted)
                raise InputError(f"the model has no output {name!r}, and no boundary has it.{near}")
        return Request(dict(feeds), wanted, options)

    def inputs(self, index: int, request: Request) -> Values:
        """Return the values of a request that part `index` reads."""
        values = {**request.values, **request.placed.get(index, {}), **request.adapter}
        return {name: value for name, value in values.items() if name in self.reads[index]}

    def advance(self, index: int, request: Request, run: Callable[[Values], Values]) -> None:
        """Take a request through part `index`, which `run` runs, and drop the spent values."""
        request.values.update(run(self.inputs(index, request)))
        for name in self._spent[index].intersection(request.values):
            if name not in request.wanted and name not in request.kept:
                del request.values[name]
