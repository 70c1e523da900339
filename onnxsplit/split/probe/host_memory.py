"""The memory that a run of a model takes on the CPU, and the memory that the machine has free."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from onnx import NodeProto, TensorProto

from ...errors import InfeasibleError
from ...model.files.model import Model, attribute, weight_type
from ...model.files.store import byte_size
from ...model.graph.attention import score_count
from ...model.graph.flow import Flow
from ...model.graph.inference import Inference
from ...model.graph.shapes import least_types, sizes_of
from ...model.graph.value_type import Shape, ValueType
from ...ort.library import NO_MEMORY
from ...units import format_size
from ..balance.loads import span_totals

_FLOAT_BYTES = 4
_CGROUPS = {
    "": ("/sys/fs/cgroup", "memory.max", "anon"),
    "memory": ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
}
"""For each version of Linux's control groups: its root, its limit, and its figure for use."""


class RunMemory(NamedTuple):
    """The estimated bytes of one run, beyond the weights that stay in their files."""

    activations: float
    """The most that is alive at once, with the inputs and outputs."""
    outputs: float
    weight: float
    """The largest weight that the CPU must turn into float32 before it can use it."""
    scores: float
    """The largest matrix of fused attention's scores, even if it is computed in blocks."""

    def needed(self, times: float = 1) -> float:
        """Return the memory to have free for this run, or for one with `times` as many rows.

        An arena may take twice what is alive, and outputs are kept and compared with others.
        """
        return times * (2 * self.activations + 3 * self.outputs) + self.weight


def run_memory(flow: Flow, inference: Inference, fed: Mapping[str, Shape]) -> RunMemory:
    """Estimate the memory of a run at the input shapes in `fed`."""
    types, everywhere = least_types(flow, inference, fed)
    shapes = {name: sizes_of(typed, 1) for name, typed in types.items()}

    def size(name: str) -> float:
        return _bytes_on_the_cpu(types[name]) if name in types else 0

    def unpacked(task: int) -> Iterator[float]:
        node = flow.nodes[task]
        if flow.ops[task] == "MatMulNBits":
            yield _FLOAT_BYTES * attribute(node, "K", 0) * attribute(node, "N", 0)
        for name in flow.constants.intersection(flow.reads[task]):
            is_half = name in types and types[name].element == TensorProto.FLOAT16
            if name not in flow.weights or (is_half and flow.ops[task] != "Gather"):
                yield size(name)

    tasks, end = flow.tasks, len(flow.tasks)
    made = dict.fromkeys(flow.inputs, 0)
    made |= {name: place for place, task in enumerate(tasks) for name in flow.writes[task]}
    dropped = {name: place + 1 for place, task in enumerate(tasks) for name in flow.reads[task]}
    dropped |= dict.fromkeys([*flow.inputs, *flow.declared_outputs], end)
    stops = [dropped.get(name, place + 1) for name, place in made.items()]
    alive = span_totals(end, list(made.values()), stops, list(map(size, made)))
    in_a_body = 2 * max(map(_bytes_on_the_cpu, everywhere), default=0)  # an operand and a result
    for place, task in enumerate(tasks):
        node = flow.nodes[task]
        if task in flow.control_flow or (flow.functions.items and flow.functions.called_by(node)):
            alive[place] += in_a_body
        elif flow.ops[task].endswith("Attention") and not _runs_in_blocks(node):
            alive[place] += _FLOAT_BYTES * score_count(node, shapes)
    return RunMemory(
        float(alive.max()),
        sum(map(size, flow.declared_outputs)),
        max((each for task in tasks for each in unpacked(task)), default=0),
        _FLOAT_BYTES * max((score_count(flow.nodes[task], shapes) for task in tasks), default=0),
    )


def _bytes_on_the_cpu(typed: ValueType) -> float:
    """Return a value's bytes on the CPU, which computes float16 in float32."""
    element = TensorProto.FLOAT if typed.element == TensorProto.FLOAT16 else typed.element
    return min(byte_size(element, sizes_of(typed, 1)), 1 << 60)


def _runs_in_blocks(attention: NodeProto) -> bool:
    """Tell whether the CPU has flash attention for a node, and so never holds all its scores."""
    is_plain = not any([*attention.input[4:], *attention.output[1:]])  # no mask, bias or cache
    is_causal = attribute(attention, "unidirectional")
    return attention.op_type == "MultiHeadAttention" and is_plain and not is_causal


def loaded_size(model: Model) -> float:
    """Return the bytes that a default session on the CPU takes for a model's weights.

    It keeps float16 in float32, and holds each weight twice while it packs it.
    """
    sizes = [
        item.size * (1 + (weight_type(item.proto) == TensorProto.FLOAT16)) for item in model.weights
    ]
    return sum(sizes) + max(sizes, default=0)


def is_best_run_in_file_order(flow: Flow) -> bool:
    """Tell whether the file's order of nodes casts or dequantises each weight near its use.

    Some quantisers put all such nodes first. Only onnxruntime's default order runs those late, and
    it runs the others early.
    """
    place = {node: index for index, node in enumerate(flow.order)}
    starts, stops, sizes = [], [], []
    for name in flow.constants - flow.weights.keys():
        node = flow.producer[name]
        starts.append(place[node])
        stops.append(max(place[reader] for reader in (node, *flow.readers.get(name, ()))))
        sizes.append(sum(flow.weights[n].size for n in flow.reads[node] if n in flow.weights))
    waiting = span_totals(len(place), starts, stops, sizes).max() - max(sizes, default=0)
    return bool(waiting <= flow.model.size / 4)


def check_free(needed: float, what: str, advice: str = "Free some.") -> None:
    """Raise InfeasibleError, with the figures, unless some bytes are free for `what`."""
    if needed > (free := free_memory()):
        raise InfeasibleError(
            f"{NO_MEMORY}: {what} needs about {format_size(needed)}, and "
            f"{format_size(max(free, 0))} are free. {advice}"
        )


def free_memory() -> float:
    """Return the bytes that this process may still take, within any container's limit."""
    return float(min(psutil.virtual_memory().available, min(_free_in_cgroups(), default=math.inf)))


def _free_in_cgroups() -> Iterator[int]:
    """Yield what each control group of this process has left. Its cached files can be dropped."""
    listing = Path("/proc/self/cgroup")
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller in _CGROUPS:
            root, limit, used = _CGROUPS[controller]
            for group in (Path(root + str(each)) for each in (Path(path), *Path(path).parents)):
                with suppress(OSError, ValueError, KeyError):  # it is hidden, or has no limit
                    figures = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                    yield int((group / limit).read_text()) - int(figures[used])
