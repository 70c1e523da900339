"""Running a model, or its parts one at a time, on some samples and with the same random numbers."""

import zlib
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from onnx import FunctionProto, NodeProto, helper

from ..arguments import option
from ..errors import DeviceError, InfeasibleError, RunError
from ..folder.manifest import Manifest, part_source
from ..inputs.plain_steps import without_unwritten_rows
from ..inputs.roles import Roles
from ..model.files.model import Item, Model, all_nodes, attribute, copy_of, every_node
from ..model.files.read import make_item, read_stored
from ..model.files.write import encode_mapped
from ..model.graph.attention import prepacked_kernels
from ..model.graph.flow import Flow
from ..model.graph.operators import is_random
from ..ort.devices import CPU, Device
from ..ort.difference import says_something
from ..ort.feeds import Feeds
from ..ort.library import NO_MEMORY
from ..ort.sessions import Settings
from ..ort.stage import Stage
from ..ort.values import Values
from ..progress import note, phase
from ..run.chain import Chain, Router
from ..run.in_turn import in_turn
from ..run.placement import open_all, shared_out
from ..split.probe.host_memory import check_free, is_best_run_in_file_order
from ..split.probe.samples import Sampler
from ..split.probe.workload import Workload
from .verdict import Inconclusive

Holder = TypeVar("Holder", NodeProto, FunctionProto)

Results = list[Values | str]
"""For each sample, the model's outputs, or onnxruntime's reason for refusing it."""


class RejectedInputs(Inconclusive):
    """The refusal of every sample by a model that did load."""


class Reference(NamedTuple):
    """The samples that the model accepted, and its outputs for each."""

    samples: list[Feeds]
    outputs: list[Values]


Then = Callable[[Callable[[Values], Values], Reference], None]
"""A callback that gets the model's run function and the reference, to reuse its open session."""


def exact_settings(source: Flow, workload: Workload) -> Settings:
    """Return the settings in which a model and its parts run as written, in little memory."""
    return Settings(
        exact=True,
        in_file_order=is_best_run_in_file_order(source),
        cuda_kernels=prepacked_kernels(source.model),
        custom_ops=workload.custom_ops,
    )


class Runs:
    """A runner of a model and of its parts, which gives their random nodes the same seeds."""

    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        source: Flow,
        roles: Roles,
        workload: Workload,
        is_a_file: bool = True,
    ) -> None:
        """`is_a_file` is false for a merged model, whose path is only that of one of its parts."""
        self._is_a_file = is_a_file
        self._folder, self._manifest = folder, manifest
        self._source, self._roles = source, roles
        self.sampler = workload.sampler(source, roles)
        self.sampler_for_devices = workload.sampler(source, roles, sessions=0)
        self._needs_seeds = needs_seeds(source.model)
        self._skipped = False
        """Whether the last search for a reference ran a sample that it did not keep."""

    def reference(self, device: Device, settings: Settings, then: Then | None = None) -> Reference:
        """Find a sample that the model accepts and then others unlike it, or raise Inconclusive.

        `then` is called before the model's session is closed.
        """
        with phase(f"run the model on {device.name}"):
            try:
                stage = self.open_model(device, settings)
            except RunError as error:
                raise Inconclusive(str(error)) from error
            with closing(stage):
                sampler = self.sampler if device.is_cpu else self.sampler_for_devices
                first, outputs = self._first_accepted(stage, sampler)
                found = Reference([first], [outputs])
                for alternatives in sampler.others(first):
                    for feeds in alternatives:
                        if not isinstance(result := self._attempt(stage.run_to_host, feeds), str):
                            found.samples.append(feeds)
                            found.outputs.append(result)
                            break
                        self._skipped = True
                if then:
                    then(stage.run_to_host, found)
        if self._skipped and has_random_nodes(self._source.model):
            # The samples that were passed over drew random numbers, which the parts will not.
            again = self.model(device, settings, found.samples)
            if reason := next((each for each in again if isinstance(each, str)), None):
                raise Inconclusive(reason)
            found.outputs[:] = [each for each in again if not isinstance(each, str)]
        return found

    def model(self, device: Device, settings: Settings, samples: Sequence[Feeds]) -> Results:
        """Run the model on each sample, in a new session."""
        with phase(f"run the model on {device.name}"):
            try:
                stage = self.open_model(device, settings)
            except RunError as error:
                return [str(error)] * len(samples)
            with closing(stage):
                return [self._attempt(stage.run_to_host, feeds) for feeds in samples]

    def parts(
        self,
        device: Device,
        settings: Settings,
        samples: Sequence[Feeds],
        watch: Callable[[int, Feeds, Values], None] | None = None,
    ) -> Results:
        """Run the samples through the parts as a pipeline does, with one part open at a time.

        `watch` is called with a part's index, the sample and the part's inputs before each run.
        Raise DeviceError if no node ran on `device`, and Inconclusive if a part does not fit.
        """
        router, devices, used = Router(self._manifest), self.placed_on(device), False
        requests = [router.request(None, feeds) for feeds in samples]
        faults: dict[int, str] = {}
        openers = [partial(self._open_part, *each, settings) for each in enumerate(devices)]
        try:
            with in_turn(openers, f"run the parts on {device.name}") as stages:
                for index, stage in stages:
                    used |= stage.uses_device and stage.device.provider == device.provider
                    for place in (place for place in range(len(samples)) if place not in faults):
                        if watch:
                            watch(index, samples[place], router.inputs(index, requests[place]))
                        try:
                            router.advance(index, requests[place], stage.run_to_host)
                        except RunError as error:
                            faults[place] = fault_of(error)
        except RunError as error:  # a part does not load
            return [fault_of(error)] * len(samples)
        if not used:
            raise DeviceError(f"onnxruntime placed no node on {device.name}; all ran on the CPU")
        return [
            faults.get(place)
            or without_unwritten_rows(
                self._roles, samples[place], {n: each.values[n] for n in each.wanted}
            )
            for place, each in enumerate(requests)
        ]

    def as_a_pipeline(
        self, device: Device, settings: Settings, samples: Sequence[Feeds]
    ) -> Results:
        """Run the samples with all parts open, so that tensors pass from device to device.

        If the parts do not fit together, they are run one at a time.
        """
        with phase(f"run the parts on {device.name}"):
            try:
                with closing(self.chain(device, settings)) as chain:
                    results = [self._attempt(chain.outputs_for, feeds) for feeds in samples]
            except RunError as error:
                results = [str(error)] * len(samples)
        if any(isinstance(result, str) and NO_MEMORY in result for result in results):
            return self.parts(device, settings, samples)
        return results

    def chain(self, device: Device, settings: Settings) -> Chain:
        """Open all parts at once, as a pipeline does."""
        places = enumerate(self.placed_on(device))
        openers = (partial(self._open_part, index, own, settings) for index, own in places)
        return Chain(self._manifest, open_all(openers))

    def placed_on(self, device: Device) -> list[Device]:
        """Return each part's device, as a pipeline would share `device` out."""
        devices = device.spread(len(self._manifest.placed_parts))
        return [own or CPU for own in shared_out(devices, self._manifest)]

    def _attempt(self, run: Callable[[Feeds], Values], feeds: Feeds) -> Values | str:
        """Return the outputs for one sample, or the reason why it was refused."""
        try:
            return without_unwritten_rows(self._roles, feeds, run(feeds))
        except RunError as error:
            note(f"a sample was refused: {error}")
            return str(error)

    def _first_accepted(self, stage: Stage, sampler: Sampler) -> tuple[Feeds, Values]:
        """Return the first sample whose outputs are not all NaN or empty, and those outputs."""
        refusal, ran, self._skipped = "", False, False
        try:
            for feeds in sampler.candidates():
                result = self._attempt(stage.run_to_host, feeds)
                if isinstance(result, str):
                    refusal = refusal or result
                elif says_something(result):
                    return feeds, result
                else:
                    ran = True
                self._skipped = True
        except InfeasibleError as error:
            if not self._skipped:
                raise Inconclusive(str(error)) from error
            note(f"a sample was not tried: {error}")
        if ran:
            raise Inconclusive(
                "the model's outputs are all NaN or empty, which proves nothing. "
                f"Pass {option('inputs')}."
            )
        if NO_MEMORY in refusal:
            raise Inconclusive(refusal)
        raise RejectedInputs(f"{refusal}. Pass valid {option('inputs')}.")

    def open_model(self, device: Device, settings: Settings) -> Stage:
        """Open a session of the model, with seeds if it needs them.

        The file itself is opened wherever possible, so that the proof does not rest on our reader.
        """
        model = self._source.model
        try:  # embedded weights are loaded, and for a moment twice
            check_free(2 * model.path.stat().st_size if model.path else 0, "loading the model")
        except InfeasibleError as error:
            raise RunError(str(error)) from error
        kernels = {*settings.cuda_kernels, *self._manifest.cuda_kernels}
        settings = replace(settings, cuda_kernels=kernels)
        if self._needs_seeds or not self._is_a_file:
            return Stage(encode_mapped(seeded(model)), "the model", device, settings)
        return Stage(model.path or encode_mapped(model), "the model", device, settings)

    def _open_part(self, index: int, device: Device, settings: Settings) -> Stage:
        entry = self._manifest.parts[index]
        stored = part_source(self._folder, entry)
        part = encode_mapped(seeded(read_stored(stored))) if self._needs_seeds else stored
        settings = replace(settings, cuda_kernels={*settings.cuda_kernels, *entry.cuda_kernels})
        return Stage(part, entry.files[0], device, settings, entry.shape_only_inputs)


def fault_of(error: RunError) -> str:
    """Return why a part failed. Raise Inconclusive if it only lacked memory, which is no fault."""
    if NO_MEMORY in str(error):
        raise Inconclusive(str(error)) from error
    return str(error)


def needs_seeds(model: Model) -> bool:
    """Tell whether any random node, in the graph or in a function, lacks a seed."""
    in_functions = any(_unseeded(item.proto) for item in model.functions)
    return in_functions or any(_unseeded(item.proto) for item in model.nodes)


def has_random_nodes(model: Model) -> bool:
    return any(map(is_random, every_node(model)))


def seeded(model: Model) -> Model:
    """Return the model with a seed for each random node that lacks one.

    The seed depends only on the node's operator, since rewrites change its names.
    """
    return replace(
        model,
        nodes=[_seed(model, item) for item in model.nodes],
        functions=[_seed(model, item) for item in model.functions],
    )


def _unseeded(holder: NodeProto | FunctionProto) -> list[NodeProto]:
    """Return the random nodes within a node or a function that have no seed of their own.

    A seed that refers to a function's attribute does not count, since a call may leave that out.
    """
    nodes = holder.node if isinstance(holder, FunctionProto) else [holder]
    return [n for n in all_nodes(nodes) if is_random(n) and attribute(n, "seed") is None]


def _seed(model: Model, item: Item[Holder]) -> Item[Holder]:
    """Return a node or a function with its random nodes seeded.

    Where a seed refers to an attribute of the function, that attribute gets a default instead.
    """
    if not _unseeded(item.proto):
        return item
    holder = copy_of(item.proto)
    for node in _unseeded(holder):
        number = zlib.crc32(node.op_type.encode()) % 2**20
        seed = number if "Dropout" in node.op_type else float(number)
        referred = next(
            (each.ref_attr_name for each in node.attribute if each.name == "seed"), None
        )
        if referred is None:
            node.attribute.append(helper.make_attribute("seed", seed))
        elif isinstance(holder, FunctionProto) and referred in holder.attribute:
            holder.attribute.remove(referred)
            holder.attribute_proto.append(helper.make_attribute(referred, seed))
    return make_item(holder, model.store)
