"""Running a part on a device, as one stage of a pipeline."""

import copy
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

import numpy as np

from ..errors import DeviceError, RunError
from ..standalone import MOVE_DATA, Halves
from ..units import first_few
from .devices import Device
from .library import NO_MEMORY, brief, import_ort, plain_fields, run_options_with
from .sessions import InMemoryModel, Session, Settings, open_session, operators_left_to_the_cpu
from .stacks import DeviceStacker, Stack, place_of, shrinking, stack_on_the_host
from .values import (
    Port,
    Values,
    element_of,
    from_ml_dtypes,
    is_host_only,
    is_native,
    numpy_lacks,
    numpy_type,
    shape_of,
    to_host,
    unbind,
)


class Blank(NamedTuple):
    """A stand-in for a tensor of which only the shape is read."""

    shape: tuple[int, ...]


@dataclass(eq=False)
class InPlace:
    """A stage's caches, each in a buffer that is bound as both an input and an output."""

    buffers: Values
    """The buffers, by the names of the inputs."""
    presents: dict[str, str]
    """The name of each input's output."""
    rows: int | None
    """How many of the buffers' first rows are in use, or None for all."""


class Call(NamedTuple):
    """How a stage is to run one request."""

    stay: Collection[str] = ()
    """The outputs that remain in the stage's memory."""
    in_place: InPlace | None = None
    is_repeated: bool = False
    """Whether to leave the buffers bound for the next run."""
    options: Any = None
    """onnxruntime's RunOptions."""
    has_adapter: bool = False
    """Whether the options activate an adapter. The part's share of its weights is in the inputs."""


PLAIN = Call()


@dataclass
class _Bound:
    """An IOBinding that is left as it is for the next run, with what it binds besides buffers."""

    binding: Any
    inputs: set[str]
    outputs: list[str]

    def __del__(self) -> None:
        unbind(self.binding)


class AnyStage(Protocol):
    """What a chain needs of a stage, in this process or another."""

    extends_in_place: bool
    """Whether it can take a call's `in_place`."""

    def run(self, inputs: Mapping[str, Any], call: Call = PLAIN) -> Values:
        """Run the part, and return all of its outputs by name."""

    def stack(self, stacks: Sequence[Stack]) -> list[Any]:
        """Make each of the stacks. Then free unused memory, even if there were none to make."""

    def fetch(self, value: Any) -> Any:
        """Return an output as `InferenceSession.run` would."""

    def empty_array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        """Return an uninitialised array on the host, to hold an output."""

    def ask(self, method: str) -> Any:
        """Call a method of the session that takes no argument."""

    def shares_memory(self, other: "AnyStage") -> bool:
        """Tell whether an output may stay in this stage's memory for `other` to read."""

    def close(self) -> None: ...


class Stage:
    """A part, or a whole model, in an onnxruntime session of this process."""

    def __init__(
        self,
        model: Path | InMemoryModel,
        label: str,
        device: Device,
        settings: Settings,
        shape_only: Collection[str] = (),
        halves: Halves | None = None,
    ) -> None:
        """`label` names the part in messages. Of the `shape_only` inputs, it reads no data.

        On the CPU, each run is checked for an overflow of the `halves`.
        """
        self._halves = (
            halves if device.is_cpu and halves and (halves.sent or halves.received) else None
        )
        self.device, self.threads, self._shape_only = (
            device,
            None if settings.customise else settings.threads,
            shape_only,
        )
        self._lock = threading.Lock() if device.runs_one_at_a_time else device.lock
        self._label = f"{label} on {device.name}"
        self._bindings: WeakKeyDictionary[InPlace, _Bound] = WeakKeyDictionary()
        self._check_files = model.check_files if isinstance(model, InMemoryModel) else lambda: None
        try:
            self._session = open_session(model, device, settings)
        except RunError as error:
            raise RunError(f"onnxruntime cannot load {self._label}: {error}") from error
        finally:
            self._check_files()
        on_the_cpu = operators_left_to_the_cpu(self._session, device)
        self.uses_device = not on_the_cpu
        if (work := on_the_cpu - MOVE_DATA) and not device.asks_for_a_cpu:
            self.close()
            raise DeviceError(
                f"{device.name} takes no node of {label}, so the CPU would run all of it: "
                f"{first_few(sorted(work), 4)}. Put it on the CPU, or on a device that has those."
            )
        inputs = [*self._session.get_inputs(), *self._session.get_overridable_initializers()]
        self._types = {port.name: port.type for port in (*inputs, *self._session.get_outputs())}
        self._outputs = dict.fromkeys(port.name for port in self._session.get_outputs())
        self._host_only = {name for name, text in self._types.items() if is_host_only(text)}
        # WebGPU lets no kernel read and write one buffer. On the host, numpy must hold it.
        on_the_host = device.memory == "cpu" and not any(map(numpy_lacks, self._types.values()))
        self.extends_in_place = (on_the_host or device.memory == "cuda") and not self._host_only
        self._has_an_arena = device.memory == "cuda" or (
            device.is_cpu and self._session.get_session_options().enable_cpu_mem_arena
        )
        self._ran_out = False
        self._stacker = None if device.memory == "cpu" else DeviceStacker(device)
        self._on_the_host = _ports_on_the_host(self._session) if device.memory == "cuda" else set()

    @property
    def outputs(self) -> list[Port]:
        return [Port(port.name, port.type, port.shape) for port in self._session.get_outputs()]

    def run(self, inputs: Mapping[str, Any], call: Call = PLAIN) -> Values:
        # onnxruntime would alias what passes straight through, without keeping it alive.
        outputs = {name: value for name, value in inputs.items() if name in self._outputs}
        inputs = {k: v for k, v in inputs.items() if v is not None}  # an empty optional is left out
        binding, names = self._binding(call, inputs)
        names = [name for name in names if name not in outputs]
        bindable = self._host_only.isdisjoint([*inputs, *names])
        if not bindable and (lacking := [name for name in names if numpy_lacks(self._types[name])]):
            raise DeviceError(
                f"onnxruntime cannot return {lacking[0]!r}, a {self._types[lacking[0]]}, from "
                f"{self._label}, which also reads or makes strings or containers. Cut elsewhere."
            )
        self._check_files()  # to read a mapped file that has shrunk would end the process
        try:
            with self._lock:
                if self._stacker:
                    self._stacker.give_back()
                if self._ran_out and call.options is None:  # the arena keeps what that run took
                    call, self._ran_out = call._replace(options=shrinking(self.device)), False
                feeds = {name: self._feed(name, value) for name, value in inputs.items()}
                if not (names or call.in_place):
                    return outputs
                if bindable:
                    results = self._run_bound(binding, names, feeds, call)
                else:
                    results = self._run_unbound(names, feeds, call)
        except Exception as error:
            self._ran_out = self._has_an_arena and NO_MEMORY in brief(error)
            raise RunError(f"{self._label} failed: {brief(error)}") from error
        self._check_files()
        outputs |= zip(names, results, strict=True)
        try:
            if self._halves:
                self._halves.check(inputs, outputs, self.fetch)
        except OverflowError as error:
            raise RunError(str(error)) from None
        return outputs

    def stack(self, stacks: Sequence[Stack]) -> list[Any]:
        try:
            with self._lock:
                made = [self._stack(each) for each in stacks]
                if self._stacker:
                    self._stacker.give_back()
        except Exception as error:
            raise RunError(f"{self._label} cannot copy a cache: {brief(error)}") from error
        return made

    def run_to_host(self, inputs: Mapping[str, Any]) -> Values:
        """Run, and return copies of all outputs on the host.

        The outputs themselves would keep the session's arena alive.
        """
        outputs = self.run(inputs)
        return {name: copy.copy(self.fetch(outputs.pop(name))) for name in list(outputs)}

    def fetch(self, value: Any) -> Any:
        if not isinstance(value, import_ort().OrtValue):
            return value
        with self.device.lock:
            return to_host(value)

    def empty_array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        """Return an uninitialised array, from the session's arena where that is possible.

        Fresh memory is slow to touch.
        """
        in_arena = getattr(self._session, "create_ortvalue_from_shape_and_type", None)
        if in_arena and self.device.is_cpu and dtype == np.float32:
            return in_arena(shape, dtype, "cpu").numpy()
        return np.empty(shape, dtype)

    def upload(self, value: Any) -> Any:
        """Copy an array of numbers to a CUDA stage's GPU, where a previous stage would leave it.

        Any other value, or any value on another device, is returned as it is.
        """
        movable = isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.size
        if self.device.memory != "cuda" or not movable:
            return value
        return import_ort().OrtValue.ortvalue_from_numpy(value, "cuda", self.device.index)

    def ask(self, method: str) -> Any:
        return getattr(self._session, method)()

    def shares_memory(self, other: AnyStage) -> bool:
        return isinstance(other, Stage) and other.device.memory == self.device.memory

    def close(self) -> None:
        with self.device.lock:
            self._session = self._stacker = None
            self._bindings.clear()

    def _stack(self, stack: Stack) -> Any:
        """Make one stack, on the device if it is to stay there and Gather takes its type."""
        stack = stack._replace(element=element_of(self._types[stack.port]) or "")
        is_on_the_host = stack.port in self._on_the_host or not (stack.stays or stack.is_buffer)
        stacker = None if is_on_the_host or "float8" in stack.element else self._stacker
        return stacker.stack(stack) if stacker else stack_on_the_host(stack)

    def _run_unbound(self, names: list[str], feeds: Values, call: Call) -> list[Any]:
        """Run without IOBinding, for a part that reads or makes strings or containers.

        Such a run would add all of an adapter's weights, other parts' too, so it gets a copy of the
        options that has no adapter.
        """
        options = run_options_with(plain_fields(call.options)) if call.has_adapter else call.options
        # A sequence may hold the very arrays that were fed, which will be dropped.
        return list(copy.deepcopy(self._session.run(names, feeds, options)))

    def _binding(self, call: Call, inputs: Values) -> tuple[Any, list[str]]:
        """Return any binding that a call's buffers are in already, and the other outputs' names."""
        if not call.in_place:
            return None, list(self._outputs)
        bound = self._bindings.get(call.in_place) if call.is_repeated else None
        if bound and bound.inputs == inputs.keys():  # else it would feed an earlier run's value
            return bound.binding, bound.outputs
        presents = set(call.in_place.presents.values())
        return None, [name for name in self._outputs if name not in presents]

    def _bind_buffers(self, call: Call, names: list[str]) -> Any:
        """Return a new binding of a call's buffers, in which the outputs `names` come first."""
        binding, own = self._session.io_binding(), call.in_place
        for name in names if own else ():
            binding.bind_output(name)
        for past, buffer in own.buffers.items() if own else ():
            assert own
            if own.rows is None:
                binding.bind_ortvalue_input(past, buffer)
                binding.bind_ortvalue_output(own.presents[past], buffer)
            else:
                some = place_of(buffer, range(own.rows), self.device)
                binding.bind_input(past, *some)
                binding.bind_output(own.presents[past], *some)
        return binding

    def _run_bound(self, binding: Any, names: list[str], feeds: Values, call: Call) -> list[Any]:
        """Run with IOBinding, so that outputs can stay on the device and caches grow in place.

        Binding an output again makes onnxruntime allocate it anew, so earlier ones stay intact.
        """
        stays_bound = call.in_place if call.is_repeated else None
        if binding is None:
            binding = self._bind_buffers(call, names)
            if stays_bound:
                self._bindings[stays_bound] = _Bound(binding, set(feeds), names)
        try:
            for name, value in feeds.items():
                if isinstance(value, np.ndarray):  # bind_cpu_input refuses overridable weights
                    contiguous = value if value.flags.c_contiguous else value.copy()
                    value = import_ort().OrtValue.ortvalue_from_numpy(contiguous)
                binding.bind_ortvalue_input(name, value)
                feeds[name] = value  # which keeps it alive
            for name in names:
                stays = name in call.stay and name not in self._on_the_host
                place = (self.device.memory, self.device.index) if stays else ()
                binding.bind_output(name, *place)
            self._session.run_with_iobinding(binding, call.options)
            made = binding.get_outputs_as_ortvaluevector()
            return [import_ort().OrtValue(made[index]) for index in range(len(names))]
        finally:
            if not stays_bound:
                unbind(binding)

    def _feed(self, name: str, value: Any) -> Any:
        """Return an input's value in a form that the session accepts.

        If only its shape is read and its data is elsewhere, a new tensor of that shape stands in.
        """
        element = element_of(self._types[name])
        if element is None:
            return value
        if name in self._shape_only and element != "string" and not self._holds(value):
            return self._allocate(name, shape_of(value), element)
        if isinstance(value, import_ort().OrtValue):
            return value
        if not isinstance(value, np.ndarray):
            value = np.asarray(value, numpy_type(element))
        return value if is_native(element) else from_ml_dtypes(value, element)

    def _holds(self, value: Any) -> bool:
        """Tell whether a value is surely in this stage's memory, so feeding it copies nothing."""
        if isinstance(value, import_ort().OrtValue) and value.device_name() != "cpu":
            return self.device.memory == "webgpu" and value.device_name().lower() != "cuda"
        return self.device.memory == "cpu" and not isinstance(value, Blank)

    def _allocate(self, name: str, shape: tuple[int, ...], element: str) -> Any:
        """Return a tensor of arbitrary contents, for an input of which only the shape is read."""
        dtype, device = numpy_type(element), self.device
        if not is_native(element):
            return from_ml_dtypes(np.zeros(shape, dtype), element)
        if device.memory == "cpu" or name in self._on_the_host or 0 in shape:
            return np.empty(shape, dtype)  # its pages are never touched
        # The process's own arena, all that older versions offer, is never given back.
        fallback = import_ort().OrtValue.ortvalue_from_shape_and_type
        allocate = getattr(self._session, "create_ortvalue_from_shape_and_type", fallback)
        return allocate(shape, dtype, device.memory, device.index)


def _ports_on_the_host(session: Session) -> set[str]:
    """Return the names of the inputs and outputs that a CUDA session keeps in host memory.

    They belong to nodes that fell back to the CPU, as GroupQueryAttention does in float32.
    """
    ports = [*session.get_inputs(), *session.get_outputs()]
    places = [*session.get_input_memory_infos(), *session.get_output_memory_infos()]
    return {port.name for port, place in zip(ports, places, strict=True) if place.name == "Cpu"}
