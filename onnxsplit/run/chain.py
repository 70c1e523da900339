"""The stages in a row: routing a request's values through them, and which stay on the device.

A LoRA adapter's weights are routed like feeds, since onnxruntime ignores adapters in a run with
IOBinding, and a part refuses another's weights.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from ..errors import InputError, RunError, suggest
from ..folder.manifest import Manifest
from ..inputs.roles import Role
from ..ort.devices import CPU, Device
from ..ort.feeds import Feeds, check_names
from ..ort.library import brief
from ..ort.sessions import InMemoryModel, Settings, open_session
from ..ort.stacks import Patch, Stack
from ..ort.stage import AnyStage, Call, InPlace, Stage
from ..ort.values import Port, Values, element_of, to_host

_NO_ADAPTERS_SHAPE = [0, 7, 0]


class AdapterReader:
    """A session that reads out the weights of active adapters, without copying them.

    Its model has no nodes, and returns its overridable weights. One that no adapter overrides keeps
    a default of the unlikely shape `_NO_ADAPTERS_SHAPE`.
    """

    def __init__(self, inputs: Sequence[Port], device: Device) -> None:
        """`device` must be one that the run options are meant for, as they may name its arena."""
        from onnx import TensorProto, helper  # slow to import, and needed only with run options

        weights = [port for port in inputs if port.is_a_weight] or [Port("none", "", None)]
        self._names = [port.name for port in weights]
        spelled = [(element_of(port.type) or "float").upper() for port in weights]
        elements = map(TensorProto.DataType.Value, spelled)
        defaults = [
            TensorProto(name=name, data_type=element, dims=_NO_ADAPTERS_SHAPE)
            for name, element in zip(self._names, elements, strict=True)
        ]
        ports = [helper.make_tensor_value_info(d.name, d.data_type, None) for d in defaults]
        graph = helper.make_graph([], "adapters", ports, ports, defaults)
        model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
        encoded = InMemoryModel(model.SerializeToString(), None)
        self._session = open_session(encoded, device, Settings(threads=1))

    def weights(self, options: Any) -> Values:
        """Return the weights of the adapters that some RunOptions activate, by input name.

        The arrays are the adapters' own memory, and last only as long as the adapters do.
        """
        if options.terminate:  # the first stage will report this
            return {}
        try:
            values = self._session.run_with_ort_values(self._names, {}, options)
        except Exception as error:
            raise RunError(f"the run options do not fit the model: {brief(error)}") from error
        found = zip(self._names, values, strict=True)
        return {name: to_host(each) for name, each in found if each.shape() != _NO_ADAPTERS_SHAPE}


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
