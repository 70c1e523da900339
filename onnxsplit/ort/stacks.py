"""Making one cache out of patches of others, on the host or on the device that holds them.

A *patch* is a region of a cache: some rows and some tokens. A *stack* is a tensor into which
patches are copied, such as the caches of several sequences in a row each. On the host numpy does
the copying. On a device, tiny models of Gather and Concat do.
"""

import math
import mmap
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .devices import Device
from .library import import_ort
from .sessions import InMemoryModel, Session, Settings, open_session
from .values import as_array, as_ort_value, numpy_type, shape_of, unbind

_CUT = """cut ({type}[] x, int64[n] rows, int64 start, int64 stop, int64 low, int64 high)
    => ({type}[] y) {{
    one = Constant<value = int64 {{1}}>()
    counted = Range(start, stop, one)
    places = Clip(counted, low, high)
    chosen = Gather<axis={batch}>(x, rows)
    y = Gather<axis={past}>(chosen, places) }}"""
_ROWS = "rows ({type}[] x, int64[n] rows) => ({type}[] y) {{ y = Gather<axis={batch}>(x, rows) }}"
_JOIN = "join ({type}[] a, {type}[] b) => ({type}[] y) {{ y = Concat<axis={batch}>(a, b) }}"
_DATA = {"x", "a", "b"}


class Patch(NamedTuple):
    """Some rows and tokens of a value, and the row and the token at which they go in a stack."""

    value: Any
    rows: range
    tokens: range = range(0)
    row: int = 0
    offset: int = 0


class Stack(NamedTuple):
    """A description of a tensor to make from patches, with `rows` rows of `width` tokens.

    What no patch covers will hold finite numbers.
    """

    port: str
    """An input or output of the stage, whose type and place in memory the tensor is to have."""
    batch: int
    past: int | None
    """The axis for the past. If it is None, the patches' tokens and the width are ignored."""
    rows: int
    width: int
    patches: Sequence[Patch]
    """The regions to copy. Unless this is a buffer, they are in order and cover all rows."""
    is_buffer: bool = False
    into: Any = None
    """An existing buffer of this size to write the patches into, instead of a new one."""
    stays: bool = True
    """Whether it is to be in the stage's memory, rather than on the host."""
    element: str = ""
    """The element type, which the stage fills in from `port`."""

    @property
    def shape(self) -> list[int]:
        return self.resized(shape_of(self.patches[0].value), self.rows, self.width)

    def with_values(self, change: Callable[[Any], Any]) -> "Stack":
        """Return a copy in which `change` is applied to each patch's value, and to `into`."""
        patches = [patch._replace(value=change(patch.value)) for patch in self.patches]
        return self._replace(patches=patches, into=None if self.into is None else change(self.into))

    def resized(self, shape: Sequence[int], rows: int, tokens: int) -> list[int]:
        """Return a shape with new sizes on the axes for the batch and the past."""
        sizes = {self.batch: rows, self.past: tokens}
        return [sizes.get(axis, size) for axis, size in enumerate(shape)]


def stack_on_the_host(stack: Stack) -> Any:
    """Make a stack with numpy. Return an array, or an OrtValue if the stack is a buffer."""
    if stack.into is not None:
        target = stack.into.numpy()
    else:
        target = (_own_pages if stack.is_buffer else np.zeros)(
            stack.shape, numpy_type(stack.element)
        )

    def part(array: Any, row: int, rows: int, token: int, tokens: int) -> Any:
        slices = {stack.batch: slice(row, row + rows), stack.past: slice(token, token + tokens)}
        return array[tuple(slices.get(axis, slice(None)) for axis in range(array.ndim))]

    for value, rows, tokens, row, offset in stack.patches:
        source = part(as_array(value), rows.start, len(rows), tokens.start, len(tokens))
        part(target, row, len(rows), offset, len(tokens))[...] = source
    if stack.into is not None:
        return stack.into
    return as_ort_value(target, stack.element) if stack.is_buffer else target


def _own_pages(shape: Sequence[int], dtype: np.dtype[Any]) -> Any:
    """Return zeros that take memory only where they are written, and release it all when freed."""
    pages = mmap.mmap(-1, max(math.prod(shape), 1) * dtype.itemsize, access=mmap.ACCESS_COPY)
    return np.frombuffer(pages, dtype, math.prod(shape)).reshape(shape)


def place_of(tensor: Any, rows: range, device: Device) -> tuple[Any, ...]:
    """Return the arguments with which IOBinding binds some rows of a tensor, without a copy."""
    count, *rest = tensor.shape()
    address = tensor.data_ptr() + rows.start * (tensor.tensor_size_in_bytes() // count)
    memory = ("cpu", 0) if tensor.device_name() == "cpu" else (device.memory, device.index)
    return *memory, tensor.element_type(), [len(rows), *rest], address


def shrinking(device: Device) -> Any:
    """Return RunOptions with which a session gives back its arena's unused memory after a run."""
    options = import_ort().RunOptions()
    arena = f"gpu:{device.index}" if device.memory == "cuda" else "cpu:0"
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", arena)
    return options


class DeviceStacker:
    """A maker of stacks on a device.

    Python cannot copy within a device, so tiny models do. Each has its own session, whose arena can
    be given back.
    """

    def __init__(self, device: Device) -> None:
        self._device = device.plain_cuda(arena_extend_strategy="kSameAsRequested") or device
        self._gone: set[str] = set()
        """The tiny models that have had an output dropped since memory was last given back."""
        self._sessions: dict[str, Session] = {}
        self._tiny_feeds: dict[str, dict[str, Any]] = {}

    def stack(self, stack: Stack) -> Any:
        """Make a stack on the device, and return it as an OrtValue."""
        if not stack.is_buffer:
            return self._joined(stack, [self._cut(stack, patch) for patch in stack.patches])
        target = stack.into
        if target is None:
            zero = np.zeros(stack.resized(stack.shape, 1, 1), numpy_type(stack.element))
            target = self._cut(stack, Patch(zero, range(1), range(1)), repeats=stack.rows)
        for patch in (each for each in stack.patches if each.tokens):
            rows = range(patch.row, patch.row + len(patch.rows))
            self._cut(stack, patch, into=place_of(target, rows, self._device))
        return target

    def give_back(self) -> None:
        """Free the memory of the stacks that have been dropped, on CUDA.

        onnxruntime shrinks an arena only after a run, so each model concerned runs on tiny feeds.
        """
        while self._gone and self._device.memory == "cuda":
            graph = self._gone.pop()
            self._run(graph, self._tiny_feeds[graph], options=shrinking(self._device))

    def _cut(self, stack: Stack, patch: Patch, repeats: int = 1, into: Any = None) -> Any:
        """Return a patch as wide as the stack, padded with its own first and last tokens."""
        feeds = {"x": patch.value, "rows": np.array([*patch.rows] * repeats, np.int64)}
        if stack.past is None:
            return self._apply(_ROWS, stack, feeds, into)
        start, tokens = patch.tokens.start - patch.offset, patch.tokens
        numbers = {
            "start": start,
            "stop": start + stack.width,
            "low": tokens[0],
            "high": tokens[-1],
        }
        feeds |= {name: np.array(number, np.int64) for name, number in numbers.items()}
        return self._apply(_CUT, stack, feeds, into)

    def _joined(self, stack: Stack, values: Sequence[Any]) -> Any:
        """Concatenate values along the batch axis, two at a time."""
        if len(values) == 1:
            return values[0]
        halves = values[: len(values) // 2], values[len(values) // 2 :]
        first, second = (self._joined(stack, half) for half in halves)
        return self._apply(_JOIN, stack, {"a": first, "b": second})

    def _apply(self, template: str, stack: Stack, feeds: dict[str, Any], into: Any = None) -> Any:
        """Run the tiny model that a template gives for a stack, opening it at first use."""
        graph = template.format(type=stack.element, batch=stack.batch, past=stack.past)
        if graph not in self._sessions:
            self._sessions[graph] = self._open(graph)
            self._tiny_feeds[graph] = _tiny_feeds(stack, feeds)
        values = {name: as_ort_value(feeds[name], stack.element) for name in _DATA & feeds.keys()}
        made = self._run(graph, feeds | values, into)
        if into is None:
            weakref.finalize(made, self._gone.add, graph).atexit = False
        return made

    def _open(self, graph: str) -> Session:
        from onnx import parser  # slow to import, and needed only on a device

        model = parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}')
        encoded = InMemoryModel(model.SerializeToString(), None)
        return open_session(encoded, self._device, Settings(exact=True, threads=1))

    def _run(self, graph: str, feeds: dict[str, Any], into: Any = None, options: Any = None) -> Any:
        binding = self._sessions[graph].io_binding()
        try:
            for name, value in feeds.items():
                bind = binding.bind_ortvalue_input if name in _DATA else binding.bind_cpu_input
                bind(name, value)
            binding.bind_output("y", *(into or (self._device.memory, self._device.index)))
            self._sessions[graph].run_with_iobinding(binding, options)
            return import_ort().OrtValue(binding.get_outputs_as_ortvaluevector()[0])
        finally:
            unbind(binding)


def _tiny_feeds(stack: Stack, names: Iterable[str]) -> dict[str, Any]:
    """Return the smallest feeds on which one of the tiny models can run."""
    one = as_ort_value(np.zeros([1] * len(stack.shape), numpy_type(stack.element)), stack.element)
    numbers = {"rows": [0], "start": 0, "stop": 1, "low": 0, "high": 0}
    return {name: one if name in _DATA else np.array(numbers[name], np.int64) for name in names}
