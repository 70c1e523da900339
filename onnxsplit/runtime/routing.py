"""Routing the values of a request through the parts. Pipelines, timing and verification use it."""

from collections.abc import Callable, Collection, Mapping, Sequence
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
    skipped: Collection[int] = ()
    """The stages that it does not need."""


class Router:
    """The wiring that gives each part what it reads, and drops each value after its last reader."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._outputs = [port.name for port in manifest.outputs]
        self._inputs = {port.name for port in manifest.inputs}
        self.emitter = {p.name: k for k, part in enumerate(manifest.parts) for p in part.outputs}
        """The index of the last part to emit each value."""
        self._boundaries = {
            port.name for part in manifest.parts for port in part.inputs
        } - self._inputs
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
        for name in (wanted := list(output_names or self._outputs)):
            if name not in self.emitter:
                near = suggest(name, self._outputs) or suggest(name, self.emitter)
                raise InputError(f"the model has no output {name!r}, and no boundary has it.{near}")
        return Request(dict(feeds), wanted, options, skipped=self._unneeded(wanted, feeds))

    def _unneeded(self, wanted: Sequence[str], feeds: Feeds) -> set[int]:
        """Return the stages that are not between the feeds and the `wanted` values.

        Raise InputError if another lacks an input, or would make a fed boundary tensor anew.
        """
        parts, fed = self._manifest.parts, self._boundaries.intersection(feeds)
        needed_for = {self.emitter[name]: name for name in wanted if name not in fed}
        read: set[str] = set()
        for index in reversed(range(len(parts))):
            for port in parts[index].inputs if index in needed_for else ():
                read.add(port.name)
                if port.from_part is not None and port.name not in feeds:
                    needed_for.setdefault(port.from_part, port.name)
        for index, name in needed_for.items() if fed else ():
            if made := fed.intersection(p.name for p in parts[index].outputs) - self.reads[index]:
                raise InputError(
                    f"{min(made)!r} is fed, but part {index}, which makes it, would still have to "
                    f"run for {name!r}. Feed that too, or leave out {min(made)!r}."
                )
        ports = [p for p in self._manifest.inputs if p.name in read or p.name in feeds]
        unknown = any(name not in self._inputs and name not in fed for name in feeds)
        check_names(feeds.keys() - fed, self._manifest.inputs if unknown else ports)
        return set(range(len(parts))) - needed_for.keys()

    def inputs(self, index: int, request: Request) -> Values:
        """Return the values of a request that part `index` reads."""
        values = {**request.values, **request.placed.get(index, {}), **request.adapter}
        return {name: value for name, value in values.items() if name in self.reads[index]}

    def advance(self, index: int, request: Request, run: Callable[[Values], Values]) -> None:
        """Take a request through part `index`, which `run` runs, and drop the spent values."""
        if index not in request.skipped:
            request.values.update(run(self.inputs(index, request)))
        for name in self._spent[index].intersection(request.values):
            if name not in request.wanted and name not in request.kept:
                del request.values[name]
