"""`split_onnx`, `OnnxSplitting` and `OnnxSegment`: the interface of onnxcustom's splitter."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal, overload

import numpy as np
from onnx import ModelProto, NodeProto

from ..arguments import listed, whole_number
from ..balance.balancer import best_cuts
from ..balance.load import Span
from ..cuts.ordering import Ordering, Orderings
from ..cuts.partition import Partition
from ..cuts.preferences import penalties_at
from ..errors import InfeasibleError, InputError, suggest
from ..graph.interface import input_ports
from ..model.read import ModelSource, read_model
from ..model.write import ExternalData, node_proto, to_proto
from ..ort.feeds import FeedSource
from ..ort.sessions import Libraries
from ..parts.build import build_parts
from ..plan.goal import Balance, CutPoints, Names, Size, Strategy, make_goal
from ..plan.planner import choose_plan
from ..plan.timing_loop import save_new_profile
from ..probe.workload import Providers, Workload
from ..report.summary import summarise
from ..units import format_size, plural

Log = Callable[[str], object]


class OnnxSegment:
    """The nodes between two neighbouring places where a cut may fall."""

    def __init__(self, ordering: Ordering, span: Span, begin: str | None, end: str | None) -> None:
        self._analysis, constants = ordering.analysis, ordering.analysis.task_constants
        self._items = constants.items_of(ordering.order[slice(*span)])
        self._items.update(constants.leftovers if span[1] == len(ordering) else ())
        self.begin, self.end = begin, end
        """The tensors at its ends; None at the ends of the model."""
        self.size = sum(item.size for item in self._items)
        """Bytes of nodes and weights."""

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
    """A model as a row of segments between its articulation points.

    The model is a ModelProto or a path, and is never changed. If `verbose` is set, `fLOG` (or
    `print`) receives a line at each step.
    """

    def __init__(self, onnx_model: ModelSource, verbose: int = 0, fLOG: Log | None = None) -> None:
        ordering = Orderings(Workload.of(()).analyse(read_model(onnx_model))).first
        self._adopt(ordering, _segment_ends(ordering), _logger(verbose, fLOG))

    def _adopt(self, ordering: Ordering, ends: Mapping[int, str], log: Log) -> None:
        """`ends` gives the main tensor at each position between two segments."""
        self._ordering, self._ends, self._log = ordering, ends, log
        self._positions = [0, *sorted(ends), len(ordering)]
        self.cutting_points = list(_articulation_tensors(ordering))
        """The articulation tensors, in order."""
        self.segments = [
            OnnxSegment(ordering, span, *map(ends.get, span)) for span in pairwise(self._positions)
        ]
        found = plural(len(self.cutting_points), "cutting point")
        log(f"[onnxsplit] {found}, {plural(len(self.segments), 'segment')}")

    def split_segment(
        self, n_parts: int | None = None, cut_points: CutPoints | None = None
    ) -> list[int]:
        """Return the indices `[0, ..., len(segments)]` at which the parts begin and end."""
        goal = make_goal(n_parts, cut_points)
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

    def make_onnx(self, extremities: Iterable[int]) -> list[ModelProto]:
        """Return the parts between the given segment indices."""
        count = len(self.segments)
        indices = [whole_number("an extremity", i, 0) for i in listed("extremities", extremities)]
        if indices[:1] != [0] or indices[-1] != count or indices != sorted(set(indices)):
            raise InputError(f"extremities must rise from 0 to {count}, not {indices}.")
        positions = [self._positions[index] for index in indices]
        named = [[self._ends[position]] for position in positions[1:-1]]
        return _protos(Partition(self._ordering, positions, named), self._log)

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
    strategy: Strategy = ...,
    balance: Balance = ...,
    speeds: Iterable[float] | None = ...,
    max_size: Size | None = ...,
    max_memory: Size | Iterable[Size] | None = ...,
    profile: str | os.PathLike[str] | None = ...,
    slice: bool = ...,
    dedupe: bool = ...,
    strip: bool = ...,
    relay: bool = ...,
    external_data: ExternalData = ...,
    inputs: FeedSource | None = ...,
    dims: Mapping[str, int] | None = ...,
    providers: Providers | None = ...,
    custom_ops: Libraries | None = ...,
    bandwidth: Size | Iterable[Size] | None = ...,
    fill: bool = ...,
    fix_dims: bool = ...,
    roles: Mapping[str, str] | None = ...,
    unsupported: Names | None = ...,
    supported: Names | None = ...,
    max_parts: int | None = ...,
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
    strategy: Strategy = ...,
    balance: Balance = ...,
    speeds: Iterable[float] | None = ...,
    max_size: Size | None = ...,
    max_memory: Size | Iterable[Size] | None = ...,
    profile: str | os.PathLike[str] | None = ...,
    slice: bool = ...,
    dedupe: bool = ...,
    strip: bool = ...,
    relay: bool = ...,
    external_data: ExternalData = ...,
    inputs: FeedSource | None = ...,
    dims: Mapping[str, int] | None = ...,
    providers: Providers | None = ...,
    custom_ops: Libraries | None = ...,
    bandwidth: Size | Iterable[Size] | None = ...,
    fill: bool = ...,
    fix_dims: bool = ...,
    roles: Mapping[str, str] | None = ...,
    unsupported: Names | None = ...,
    supported: Names | None = ...,
    max_parts: int | None = ...,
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
) -> list[ModelProto] | tuple[list[ModelProto], dict[str, Any]]:
    """Split a ModelProto or a path into `n_parts`, or at `cut_points`, and return the parts.

    The options are those of `plan_split`, but for `bare`. With `stats`, a dict that describes the
    split comes second. The parts are held in memory and not verified: `split_to_folder` suits large
    models.
    """
    source, log = read_model(onnx_model), _logger(verbose, fLOG)
    goal = make_goal(
        n_parts,
        cut_points,
        strategy=strategy,
        balance=balance,
        speeds=speeds,
        max_size=max_size,
        max_memory=max_memory,
        profile=profile,
        slice=slice,
        dedupe=dedupe,
        strip=strip,
        relay=relay,
        external_data=external_data,
        bandwidth=bandwidth,
        fill=fill,
        fix_dims=fix_dims,
        unsupported=unsupported,
        supported=supported,
        max_parts=max_parts,
    )
    workload = Workload.of(input_ports(source), inputs, dims, providers, custom_ops, roles)
    chosen = choose_plan(workload.analyse(source), goal, workload)
    save_new_profile(chosen, workload)
    if verbose:
        for line in str(summarise(chosen)).splitlines():
            log(line)
    parts = _protos(chosen.partition, log)
    return (parts, _stats(chosen.partition, log)) if stats else parts


def _stats(partition: Partition, log: Log) -> dict[str, Any]:
    """Segments here end at the cuts in use, wider ones included, and at articulation points."""
    mains = [next(iter(contents.boundary), "") for contents in partition.contents[:-1]]
    ends = {p: name for p, name in _segment_ends(partition.ordering).items() if name not in mains}
    ends |= zip(partition.positions[1:-1], mains, strict=True)
    splitting = OnnxSplitting.__new__(OnnxSplitting)
    splitting._adopt(partition.ordering, ends, log)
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
    """Each articulation point gets the position, of those that it spans, where least crosses."""

    def crossing(position: int) -> tuple[float, float]:
        return ordering.crossing_bytes[position], ordering.crossing_count[position]

    points = _articulation_tensors(ordering)
    return {min(positions, key=crossing): name for name, positions in points.items()}


def _protos(partition: Partition, log: Log) -> list[ModelProto]:
    protos = []
    for index, part in enumerate(build_parts(partition)):
        log(f"[onnxsplit] part {index}: {plural(len(part.nodes), 'node')}")
        protos.append(to_proto(part.model))
    return protos


def _logger(verbose: int, fLOG: Log | None) -> Log:
    return (fLOG or print) if verbose else lambda text: None
