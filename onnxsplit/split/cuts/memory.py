"""The memory model: what a part needs while it runs, beyond the nodes and weights in its files."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from ...model.files.model import attribute
from ...model.files.store import LARGE, byte_size
from ...model.graph.attention import cuda_kernels, score_count
from ...ort.sessions import EFFICIENT_ATTENTION
from ..balance.loads import Floats, span_totals
from .analysis import Analysis

_SLACK_FROM, _MOST_SLACK = 1e6, 24e6
"""The live bytes from which slack is added, and the most slack in bytes.

onnxruntime's arena cannot reuse every gap between large tensors.
"""
_CUDA_ARENA = 3
"""CUDA's arena over the most that is alive. It grows by regions that each are twice the last."""
_UNPACKED_AT_ONCE = 32768
"""The rows that MatMulNBits unpacks at a time, of a weight that has over twice as many."""
CUDA_CONTEXT = 500e6
"""An allowance for what the driver, cuBLAS and cuDNN keep on each GPU."""

Held = list[tuple[float, Sequence[int]]]


class WorkingMemory(NamedTuple):
    """The bytes that tasks need while they run, by the tasks' indices in one ordering."""

    held: Held
    """Amounts, each with some tasks. A part with any of the tasks holds the amount throughout."""
    peaks: Floats
    """The bytes needed only while each task runs. A part needs the highest of its tasks' peaks."""


def working_memory(
    analysis: Analysis,
    index_of: Mapping[int, int],
    made: Mapping[str, int],
    last_read: Mapping[str, int],
) -> WorkingMemory:
    """Estimate the working memory of tasks that run in a given order, on the analysis's device.

    The model's inputs and outputs are held, and so are the constants that onnxruntime computes
    from weights. Any other value counts from the task that `made` it to the one that `last_read`
    it.
    """
    flow, sizes = analysis.flow, analysis.sizes
    folded = [n for n in flow.constants - flow.weights.keys() if flow.reads[flow.producer[n]]]
    held: Held = [
        (sizes[name], [index_of[task] for task in flow.readers.get(name, ()) if task in index_of])
        for name in (*flow.inputs, *folded)
        if sizes.get(name, 0) >= LARGE
    ]
    outputs: Held = [(sizes.get(n, 0), [made[n]]) for n in flow.declared_outputs if n in made]
    inner = [name for name in made if name not in flow.declared_outputs]
    live = span_totals(
        len(index_of),
        [made[name] for name in inner],
        [last_read.get(name, made[name]) + 1 for name in inner],
        [sizes.get(name, 0) for name in inner],
    )[:-1]
    on_the_device = _on_cuda if analysis.is_for_cuda else _on_the_cpu
    more, peaks = on_the_device(analysis, index_of, outputs, live)
    return WorkingMemory(held + more, peaks)


def _on_the_cpu(
    analysis: Analysis, index_of: Mapping[int, int], outputs: Held, live: Floats
) -> WorkingMemory:
    """Add some slack for the arena, and what prepacking takes."""
    flow, held = analysis.flow, list(outputs)
    peaks = live + np.clip(2 * (live - _SLACK_FROM), 0, _MOST_SLACK)
    # Prepacking copies a weight for a moment, and keeps two more tables the size of its scales.
    for task, index in index_of.items():
        if flow.ops[task] == "MatMulNBits":
            peaks[index] += analysis.task_constants.task_sizes[task]
            held += [
                (2 * analysis.sizes.get(name, 0), [index]) for name in flow.nodes[task].input[2:3]
            ]
    return WorkingMemory(held, peaks)


def _on_cuda(
    analysis: Analysis, index_of: Mapping[int, int], outputs: Held, live: Floats
) -> WorkingMemory:
    """Add the kernels' scratch space, the arena's growth and CUDA's context.

    Outputs count twice, since they come from the arena, or from a cache's buffer that doubles.
    """
    needed = live.copy()
    for task, index in index_of.items():
        needed[index] += _scratch_on_cuda(analysis, task)
    held = [(2 * size, tasks) for size, tasks in outputs]
    return WorkingMemory(held, _CUDA_ARENA * needed + CUDA_CONTEXT)


def _scratch_on_cuda(analysis: Analysis, task: int) -> float:
    """Return the bytes that a task's kernel takes from the arena while it runs."""
    flow, shapes, types = analysis.flow, analysis.shapes, analysis.types
    node, op = flow.nodes[task], flow.ops[task]
    if op != "MatMulNBits" and not op.endswith("Attention"):
        return 0
    element = types[node.output[0]].element if node.output[0] in types else TensorProto.FLOAT
    if op == "MatMulNBits":  # a prompt has it unpack its weight
        rows = 0 if attribute(node, "weight_prepacked") else attribute(node, "N", 0)
        rows = _UNPACKED_AT_ONCE if rows > 2 * _UNPACKED_AT_ONCE else rows
        return byte_size(element, (rows, attribute(node, "K", 0)))
    copies = 2 * analysis.sizes.get(node.output[0], 0)  # of the queries, keys and values
    may_be_unfused = EFFICIENT_ATTENTION in cuda_kernels(flow, [task], types, shapes)
    # Flash attention takes GroupQueryAttention, and holds no scores.
    if may_be_unfused and op != "GroupQueryAttention":
        return copies + 2 * byte_size(element, [score_count(node, shapes)])
    return copies
