"""`split_onnx`, `OnnxSplitting` and `OnnxSegment`: the interface of onnxcustom's splitter."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, overload

import numpy as np
from onnx import ModelProto, NodeProto

from ..arguments import listed, whole_number
from ..errors import InfeasibleError, InputError, suggest
from ..model.files.read import ModelSource, read_model
from ..model.files.write import ExternalData, node_proto, to_proto
from ..model.graph.flow import Flow, input_ports
from ..ort.feeds import FeedSource
from ..ort.sessions import Libraries
from ..progress import showing_progress
from ..report.summary import summarise
from ..split.balance.balancer import best_cuts
from ..split.balance.loads import Span
from ..split.cuts.ordering import Ordering, Partition, penalties_at
from ..split.parts.writer import build_parts
from ..split.plan.candidate import Candidate
from ..split.plan.goal import (
    Balance,
    CutPoints,
    Goal,
    Names,
    Options,
    Size,
    Strategy,
    make_goal,
    options_among,
    plain_goal,
)
from ..split.plan.timing_loop import save_new_profile
from ..split.probe.workload import EstimateFor, Providers, Workload
from ..split.rewrite.rewriter import DuplicateFinder
from ..units import format_size, plural
from .plan import plan_model, workload_of
from .split import verified_types

if TYPE_CHECKING:
    from typing_extensions import Unpack

Log = Callable[[str], object]


class OnnxSegment:
    """The nodes between two neighbouring places where a cut may fall. `OnnxSplitting` makes these.

    Attributes:
        begin: The tensor at its start, or None at the start of the model.
        end: The tensor at its end, or None at the end of the model.
        size: The bytes of its nodes and weights.
    """

    def __init__(self, ordering: Ordering, span: Span, begin: str | None, end: str | None) -> None:
        self._analysis, constants = ordering.analysis, ordering.analysis.task_constants
        self._items = constants.items_of(ordering.order[slice(*span)])
        self._items.update(constants.leftovers if span[1] == len(ordering) else ())
        self.begin, self.end = begin, end
        self.size = sum(item.size for item in self._items)

    @cached_property
    def involved(self) -> set[str]:
        """The names that its nodes read or write."""
        flow = self._analysis.flow
        return {
            name for index in self._indices for name in (*flow.reads[index], *flow.writes[index])
        }

    @cached_property
    def nodes(self) -> list[tuple[int, NodeProto]]:
        """Its nodes, with their indices in the model."""
        model = self._analysis.model
        return [(index, node_proto(model.nodes[index], model.store)) for index in self._indices]

    @cached_property
    def _indices(self) -> list[int]:
        places = self._analysis.flow.places
        return sorted(places[item] for item in self._items if item in places)

    def __repr__(self) -> str:
        nodes = plural(len(self._indices), "node")
        return f"OnnxSegment({self.begin!r} to {self.end!r}, {nodes}, {format_size(self.size)})"


class OnnxSplitting:
    """A model as a row of segments between its articulation points, to cut by hand.

    This keeps the interface of onnxcustom's splitter. `split_onnx` can also cut elsewhere.

    Args:
        onnx_model: A ``ModelProto``, or the path of a model. It is never changed.
        verbose: If not 0, print a line on the segments, and one for each part.
        fLOG: A function that receives those lines instead of ``print``.

    Attributes:
        cutting_points: The articulation points that are single tensors, in order.
        segments: The `OnnxSegment` before, between and after those.

    Raises:
        InputError: The model cannot be read.

    Example:
        >>> import onnxsplit
        >>> splitting = onnxsplit.OnnxSplitting(onnxsplit.demo_model())
        >>> extremities = splitting.split_segment(cut_points=["layer3.out"])
        >>> len(splitting.make_onnx(extremities))
        2
    """

    def __init__(self, onnx_model: ModelSource, verbose: int = 0, fLOG: Log | None = None) -> None:
        model = read_model(onnx_model)
        workload = Workload.of(input_ports(model))
        analysis = workload.analyse(model)
        whole = Candidate.of(analysis, Goal(n_parts=1), DuplicateFinder(model.store))
        builder = _Builder(analysis.flow, workload, _logger(verbose, fLOG))
        self._adopt(whole, _segment_ends(whole.partition.ordering), builder)

    def _adopt(self, planned: Candidate, ends: Mapping[int, str], builder: "_Builder") -> None:
        """Divide a plan's ordering into segments. `ends` has the main tensor between each two."""
        ordering, log = planned.partition.ordering, builder.log
        self._planned, self._ordering, self._ends, self._builder = planned, ordering, ends, builder
        self._positions = [0, *sorted(ends), len(ordering)]
        self.cutting_points = list(_articulation_tensors(ordering))
        self.segments = [
            OnnxSegment(ordering, span, *map(ends.get, span)) for span in pairwise(self._positions)
        ]
        found = plural(len(self.cutting_points), "cutting point")
        log(f"[onnxsplit] {found}, {plural(len(self.segments), 'segment')}")

    def split_segment(
        self, n_parts: int | None = None, cut_points: CutPoints | None = None
    ) -> list[int]:
        """Choose the segments at which parts begin.

        Args:
            n_parts: The number of parts, which are then as equal in size as can be.
            cut_points: Instead of `n_parts`, some of the `cutting_points`.

        Returns:
            Rising indices of segments, from 0 to ``len(segments)``, to give to `make_onnx`.

        Raises:
            InputError: Both arguments are given, or neither, or a name is no cutting point.
            InfeasibleError: There are fewer segments than parts.
        """
        goal = plain_goal(n_parts, cut_points)
        if goal.named_cuts is not None:
            return sorted(
                {0, len(self.segments), *(self._index_of(cut[0]) for cut in goal.named_cuts)}
            )
        if (count := goal.n_parts or 1) > len(self.segments):
            raise InfeasibleError(
                f"cannot make {count} parts: the articulation points allow at most "
                f"{len(self.segments)}. Ask for fewer, or use split_onnx, which also cuts wider."
            )
        if count == 1:
            return [0, len(self.segments)]
        positions = np.array(self._positions)
        load = self._ordering.size.merged(positions)
        penalties = penalties_at(self._ordering, positions)
        return best_cuts(load, [1.0] * count, [], penalties) or []

    def make_onnx(self, extremities: Iterable[int], *, verify: bool = True) -> list[ModelProto]:
        """Build the parts, and verify them as `split_onnx` does.

        Args:
            extremities: Rising indices of segments, as `split_segment` returns them.
            verify: Compare the parts with the model, and warn if nothing could be proven.

        Returns:
            One model for each pair of neighbouring indices.

        Raises:
            InputError: The indices do not rise from 0 to ``len(segments)``.
            VerificationError: The parts differ from the model.
        """
        count = len(self.segments)
        indices = [whole_number("an extremity", i, 0) for i in listed("extremities", extremities)]
        if indices[:1] != [0] or indices[-1] != count or indices != sorted(set(indices)):
            raise InputError(f"extremities must rise from 0 to {count}, not {indices}.")
        positions = [self._positions[index] for index in indices]
        named = [[self._ends[position]] for position in positions[1:-1]]
        partition, goal = (
            Partition(self._ordering, positions, named),
            Goal(relay=self._ordering.relay),
        )
        return self._builder.parts(replace(self._planned, best_fit=partition, goal=goal), verify)

    def _index_of(self, name: str) -> int:
        ends = [segment.end for segment in self.segments]
        if name not in ends:
            raise InputError(
                f"{name!r} is not a cutting point.{suggest(name, self.cutting_points)} "
                "split_onnx can cut at any tensor."
            )
        return ends.index(name) + 1


@overload
def split_onnx(
    onnx_model: ModelSource,
    n_parts: int | None = ...,
    cut_points: CutPoints | None = ...,
    verbose: int = ...,
    stats: Literal[False] = ...,
    fLOG: Log | None = ...,
    *,
    verify: bool = ...,
    progress: bool = ...,
    **options: "Unpack[Options]",
) -> list[ModelProto]: ...
@overload
def split_onnx(
    onnx_model: ModelSource,
    n_parts: int | None = ...,
    cut_points: CutPoints | None = ...,
    verbose: int = ...,
    *,
    stats: Literal[True],
    fLOG: Log | None = ...,
    verify: bool = ...,
    progress: bool = ...,
    **options: "Unpack[Options]",
) -> tuple[list[ModelProto], dict[str, Any]]: ...
def split_onnx(
    onnx_model: ModelSource,
    n_parts: int | None = None,
    cut_points: CutPoints | None = None,
    verbose: int = 0,
    stats: bool = False,
    fLOG: Log | None = None,
    *,
    strategy: Strategy = "auto",
    balance: Balance = "size",
    speeds: Iterable[float] | None = None,
    max_size: Size | None = None,
    max_memory: Size | Iterable[Size] | None = None,
    profile: str | os.PathLike[str] | None = None,
    slice: bool = False,
    dedupe: bool = False,
    strip: bool = False,
    relay: bool = False,
    external_data: ExternalData = "auto",
    inputs: FeedSource | None = None,
    dims: Mapping[str, int] | None = None,
    providers: Providers | None = None,
    custom_ops: Libraries | None = None,
    bandwidth: Size | Iterable[Size] | None = None,
    fill: bool = False,
    fix_dims: bool = False,
    roles: Mapping[str, str] | None = None,
    unsupported: Names | None = None,
    supported: Names | None = None,
    max_parts: int | None = None,
    estimate_for: EstimateFor | None = None,
    verify: bool = True,
    progress: bool = False,
) -> list[ModelProto] | tuple[list[ModelProto], dict[str, Any]]:
    """Split a model, verify the parts, and return them in memory.

    It takes the options of `plan_split`, where they are described, but for ``bare``. The parts
    hold their weights in memory, so for a large model use `split_to_folder`.
    External data that a ``ModelProto`` has not loaded stays a reference.

    Args:
        onnx_model: A ``ModelProto``, or the path of a model. It is never changed.
        n_parts: The number of parts.
        cut_points: Instead of `n_parts`, the names at which to cut.
        verbose: If not 0, print the plan and a line for each part.
        stats: Also return a description of the split.
        fLOG: A function that receives those lines instead of ``print``.
        verify: Compare the parts with the model, and warn if nothing could be proven.
        progress: Show each phase on stderr.

    Returns:
        The parts, in running order. With `stats`, a pair of those and a dict. The dict has
        ``split`` (an `OnnxSplitting`), ``segments`` (dicts of ``size``, ``nodes`` and
        ``involved``), ``cutting_points``, ``extremities`` and ``split_points``. Its segments end
        at the cuts in use, as well as at articulation points.

    Raises:
        InputError: The model cannot be read, or an option cannot be used.
        InfeasibleError: No plan meets the options.
        DeviceError: The balance is by time, and the device to measure on is not there.
        RunError: The balance is by time, and onnxruntime cannot run the model.
        VerificationError: The parts differ from the model.

    Example:
        >>> import onnxsplit
        >>> first, second = onnxsplit.split_onnx(onnxsplit.demo_model(), cut_points=["layer3"])
        >>> [value.name for value in second.graph.input]
        ['layer3.out', 'mask_bias']
    """
    options, log = options_among(locals()), _logger(verbose, fLOG)
    with showing_progress(progress):
        source = replace(read_model(onnx_model), folder=None)
        goal = make_goal(source, n_parts, cut_points, options)
        workload = workload_of(source, options)
        original, chosen, _ = plan_model(source, goal, workload)
        if verbose:
            for line in str(summarise(chosen)).splitlines():
                log(line)
        builder = _Builder(original, workload, log)
        parts = builder.parts(chosen, verify)
        save_new_profile(chosen, workload)
        return (parts, _stats(chosen, builder)) if stats else parts


class _Builder(NamedTuple):
    """What turns plans of one model into parts in memory."""

    original: Flow
    workload: Workload
    log: Log

    def parts(self, chosen: Candidate, verify: bool) -> list[ModelProto]:
        types = verified_types(chosen, self.original, self.workload) if verify else None
        protos = []
        for index, part in enumerate(build_parts(chosen.partition, types)):
            self.log(f"[onnxsplit] part {index}: {plural(len(part.nodes), 'node')}")
            protos.append(to_proto(part.model))
        return protos


def _stats(chosen: Candidate, builder: _Builder) -> dict[str, Any]:
    """Describe a split. Its segments end at articulation points and at the cuts in use."""
    partition = chosen.partition
    mains = [next(iter(contents.boundary), "") for contents in partition.contents[:-1]]
    ends = {p: name for p, name in _segment_ends(partition.ordering).items() if name not in mains}
    ends |= zip(partition.positions[1:-1], mains, strict=True)
    splitting = OnnxSplitting.__new__(OnnxSplitting)
    splitting._adopt(chosen, ends, builder)
    return {
        "split": splitting,
        "segments": [
            {"size": each.size, "nodes": len(each._indices), "involved": each.involved}
            for each in splitting.segments
        ],
        "cutting_points": splitting.cutting_points,
        "extremities": [
            0,
            *map(splitting._positions.index, partition.positions[1:-1]),
            len(splitting.segments),
        ],
        "split_points": mains,
    }


def _articulation_tensors(ordering: Ordering) -> dict[str, list[int]]:
    points = ordering.articulation_points
    return {point[0]: positions for point, positions in points.items() if len(point) == 1}


def _segment_ends(ordering: Ordering) -> dict[int, str]:
    """Return each articulation tensor by its position: the one, of several, where least crosses."""

    def crossing(position: int) -> tuple[float, float]:
        return ordering.crossing_bytes[position], ordering.crossing_count[position]

    points = _articulation_tensors(ordering)
    return {min(positions, key=crossing): name for name, positions in points.items()}


def _logger(verbose: int, fLOG: Log | None) -> Log:
    return (fLOG or print) if verbose else lambda text: None
