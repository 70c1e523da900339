"""The memory model: what a part needs while it runs, beyond the nodes and weights in its files."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..balance.load import Floats, span_totals
from ..model.tensors import LARGE
from .analysis import Analysis

_SLACK_FROM, _MOST_SLACK = 1e6, 24e6
"""The live bytes from which slack is added, and the most slack in bytes.

onnxruntime's arena cannot reuse every gap between large tensors.
"""


class WorkingMemory(NamedTuple):
    """The bytes that tasks need while they run, by the tasks' indices in one ordering."""

    held: list[tuple[float, Sequence[int]]]
    """Amounts, each with some tasks. A part with any of the tasks holds the amount throughout."""
    peaks: Floats
    """The bytes needed only while each task runs. A part needs the highest of its tasks' peaks."""


def working_memory(
    analysis: Analysis,
    index_of: Mapping[int, int],
    made: Mapping[str, int],
    last_read: Mapping[str, int],
) -> WorkingMemory:
    """Estimate the working memory of tasks that run in a given order.

    The model's inputs and outputs are held, and so are the constants that onnxruntime computes
    from weights. Any other value counts from the task that `made` it to the one that `last_read`
    it, with some slack for the arena.
    """
    flow, sizes = analysis.flow, analysis.sizes
    folded = [n for n in flow.constants - flow.weights.keys() if flow.reads[flow.producer[n]]]
    held: list[tuple[float, Sequence[int]]] = [
        (sizes[name], [index_of[task] for task in flow.readers.get(name, ()) if task in index_of])
        for name in (*flow.inputs, *folded)
        if sizes.get(name, 0) >= LARGE
    ]
    held += [(sizes.get(name, 0), [made[name]]) for name in flow.declared_outputs if name in made]
    inner = [name for name in made if name not in flow.declared_outputs]
    live = span_totals(
        len(index_of),
        [made[name] for name in inner],
        [last_read.get(name, made[name]) + 1 for name in inner],
        [sizes.get(name, 0) for name in inner],
    )[:-1]
    peaks = live + np.clip(2 * (live - _SLACK_FROM), 0, _MOST_SLACK)
    # Prepacking copies a weight for a moment, and keeps two more tables the size of its scales.
    for task, index in index_of.items():
        if flow.ops[task] == "MatMulNBits":
            peaks[index] += analysis.task_constants.task_sizes[task]
            held += [(2 * sizes.get(scales, 0), [index]) for scales in flow.nodes[task].input[2:3]]
    return WorkingMemory(held, peaks)
