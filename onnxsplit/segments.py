"""`split_onnx`, `OnnxSplitting` and `OnnxSegment`: the split in memory, segment by segment."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Literal, overload

import numpy as np
from onnx import ModelProto, NodeProto

from .arguments import listed, whole_number
from .errors import InfeasibleError, InputError, suggest
from .graph.analysis import Analysis
from .graph.partition import Share, partition
from .model.read import ModelSource
from .model.write import node_proto, to_proto
from .parts.build import build_parts
from .plan.balance import balance as balance_segments
from .plan.goal import Balance, CutPoints, Strategy, make_goal
from .plan.line import Line
from .plan.search import Search, tolls_at
from .split import decide, load
from .units import format_size, plural
from .workload import Workload

Log = Callable[[str], object]


class OnnxSegment:
    """The nodes between two neighbouring places where a cut may fall."""

    def __init__(
        self, line: Line, run: tuple[int, int], begin: str | None, end: str | None
    ) -> None:
        self._analysis, self._steps = line.analysis, line.order[slice(*run)]
        luggage, nodes = line.analysis.luggage, line.analysis.model.nodes
        self._items = {nodes[step] for step in self._steps}
        self._items.update(item for step in self._steps for item in luggage.of.get(step, ()))
        self._items.update(luggage.leftovers if run[1] == len(line) else ())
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


@dataclass(frozen=True)
class _Division:
    """A line, and the positions that divide it into segments, each with its main tensor."""

    line: Line
    names: dict[int, str]
    relay: bool = False

    @cached_property
    def points(self) -> list[int]:
        return [0, *sorted(self.names), len(self.line)]


class OnnxSplitting:
    """A model as a row of segments between its articulation points.

    The model is a ModelProto or a path, and is never changed. If `verbose` is set, `fLOG` (or
    `print`) receives a line at each step.
    """

    def __init__(self, onnx_model: ModelSource, verbose: int = 0, fLOG: Log | None = None) -> None:
        analysis = Workload.of(()).analyse(load(onnx_model))
        self._adopt(_at_articulations(Search(analysis).first_line), _logger(verbose, fLOG))

    def _adopt(self, division: _Division, log: Log) -> None:
        self._division, self._log = division, log
        line, points = division.line, division.points
        self.cutting_points = [
            name for name, span in line.articulations.items() if line.possible[span].any()
        ]
        """The articulation tensors, in order."""
        self.segments = [
            OnnxSegment(line, run, *map(division.names.get, run)) for run in pairwise(points)
        ]
        found = plural(len(self.cutting_points), "cutting point")
        log(f"[onnxsplit] {found}, {plural(len(self.segments), 'segment')}")

    def split_segment(
        self, n_parts: int | None = None, cut_points: CutPoints | None = None
    ) -> list[int]:
        """Return the indices `[0, ..., len(segments)]` at which the parts begin and end."""
        goal, division = make_goal(n_parts, cut_points), self._division
        if goal.cuts is not None:
            return sorted({0, len(self.segments), *(self._index_of(cut[0]) for cut in goal.cuts)})
        if (count := goal.n_parts or 1) > len(self.segments):
            raise InfeasibleError(
                f"cannot make {count} parts: the articulation points allow at most "
                f"{len(self.segments)}. Ask for fewer, or use split_onnx, which also cuts wider."
            )
        points = np.array(division.points)
        if count == 1:
            return [0, len(self.segments)]
        load = division.line.size.merged(points)
        return balance_segments(load, [1.0] * count, [], tolls_at(division.line, points)) or []

    def make_onnx(self, extremities: Iterable[int]) -> list[ModelProto]:
        """Return the parts between the given segment indices."""
        division, count = self._division, len(self.segments)
        indices = [whole_number("an extremity", i, 0) for i in listed("extremities", extremities)]
        if indices[:1] != [0] or indices[-1] != count or indices != sorted(set(indices)):
            raise InputError(f"extremities must rise from 0 to {count}, not {indices}.")
        cuts = [division.points[index] for index in indices]
        analysis = division.line.analysis
        groups = [division.line.order[start:stop] for start, stop in pairwise(cuts)]
        named = [[division.names[cut]] for cut in cuts[1:-1]]
        depth = analysis.trunk.depth
        shares = partition(analysis.flow, analysis.luggage, groups, depth, division.relay, named)
        return _protos(analysis, shares, self._log)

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
    **options: Any,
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
    **options: Any,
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
    **options: Any,
) -> list[ModelProto] | tuple[list[ModelProto], dict[str, Any]]:
    """Split a ModelProto or a path into `n_parts`, or at `cut_points`, and return the parts.

    The options are those of `plan_split`. With `stats`, a dict that describes the split comes
    second. The parts are held in memory and not verified: `split_to_folder` suits large models.
    """
    model, log = load(onnx_model), _logger(verbose, fLOG)
    decision = decide(model, n_parts, cut_points, strategy=strategy, balance=balance, **options)
    layout = decision.layout
    if verbose:
        for text in str(decision.plan()).splitlines():
            log(text)
    parts = _protos(layout.analysis, layout.shares, log)
    if not stats:
        return parts
    cuts = list(accumulate(len(share.steps) for share in layout.shares[:-1]))
    mains = [next(iter(share.boundary), "") for share in layout.shares[:-1]]
    names = _at_articulations(layout.choice.line).names
    names = {place: name for place, name in names.items() if name not in mains}
    division = _Division(
        layout.choice.line, names | dict(zip(cuts, mains, strict=True)), decision.draft.goal.relay
    )
    splitting = OnnxSplitting.__new__(OnnxSplitting)
    splitting._adopt(division, log)
    return parts, {
        "split": splitting,
        "segments": [
            {"size": each.size, "nodes": len(each._indices), "involved": each.involved}
            for each in splitting.segments
        ],
        "cutting_points": splitting.cutting_points,
        "extremities": [0, *map(division.points.index, cuts), len(splitting.segments)],
        "split_points": mains,
    }


def _at_articulations(line: Line) -> _Division:
    """Each cutting point gets the position, of those that it spans, where least crosses."""
    names = {}
    for name, span in line.articulations.items():
        if places := [place for place in span if line.possible[place]]:
            names[min(places, key=lambda p: (line.crossing_bytes[p], line.crossing_count[p]))] = (
                name
            )
    return _Division(line, names)


def _protos(analysis: Analysis, shares: Sequence[Share], log: Log) -> list[ModelProto]:
    protos = []
    for index, part in enumerate(build_parts(analysis, shares)):
        log(f"[onnxsplit] part {index}: {plural(len(part.nodes), 'node')}")
        protos.append(to_proto(part.model))
    return protos


def _logger(verbose: int, fLOG: Log | None) -> Log:
    return (fLOG or print) if verbose else lambda text: None
