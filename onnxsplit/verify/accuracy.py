"""Measuring how far converted parts are from the originals: alone, chained, and at the outputs.

A *track* is the values of a sample on one route through the parts. The *true* track goes through
the original parts, and the *chained* track through the edited ones. Each edited part is also fed
the true values. If its outputs differ, they start a track of their own, which goes on through the
original parts and so shows what that part alone does to the model's outputs.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError, RunError
from ..folder.manifest import Manifest, PartEntry
from ..inputs.plain_steps import without_unwritten_rows
from ..inputs.roles import Roles
from ..ort.difference import arrays_in, difference, is_float
from ..ort.stage import Stage
from ..ort.values import Port, Values, element_of, numpy_type
from ..progress import phase
from ..run.chain import Request, Router
from ..run.in_turn import Waiting, on_sample

_TRUE, _CHAINED = "true", "chained"
"""The names of the tracks through the original parts, and through the edited ones."""


@dataclass
class Deviation:
    """The distance of some tensors from their true values, over all samples."""

    share: float = 0.0
    """The largest error, as a share of its tensor's range; or the share of labels that differ."""
    cause: str = ""
    """Why the error is infinite, if it is."""
    _signal: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    _noise: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def decibels(self) -> float | None:
        """The signal over the noise in the noisiest tensor, or None if no numbers differ."""
        ratios = (self._signal[name] / noise for name, noise in self._noise.items() if noise)
        return min(
            (10 * math.log10(ratio) if ratio else -math.inf for ratio in ratios), default=None
        )

    def add(self, name: str, true: Any, found: Any) -> None:
        """Add the error of one tensor in one sample."""
        true, found = ([_as_numbers(each) for each in arrays_in(value)] for value in (true, found))
        apart = difference(true, found)
        self.share = max(self.share, apart.error, apart.flipped / max(apart.labels, 1))
        if apart.error == math.inf:
            self._noise[name] = math.inf
            fault = "is NaN or infinite in other places" if apart.fits else "has another shape"
            self.cause = self.cause or f"{name!r} {fault}"
            return
        for theirs, ours in zip(true, found, strict=True):
            if is_float(theirs):
                finite = np.isfinite(theirs)
                theirs, ours = (each[finite].astype(np.float64) for each in (theirs, ours))
                self._signal[name] += float(np.square(theirs).sum())
                self._noise[name] += float(np.square(theirs - ours).sum())


class Side(NamedTuple):
    """The original parts, or the edited ones."""

    entries: Sequence[PartEntry]
    openers: Sequence[Callable[[], Stage]]
    draws: Sequence[bool]
    """Whether each part has random nodes, whose numbers repeat only in a new session."""


class Accuracy:
    """The errors of each edited part, measured with one part loaded at a time."""

    def __init__(
        self, manifest: Manifest, roles: Roles, samples: Sequence[str], waiting: Waiting
    ) -> None:
        """`waiting` holds each sample's feeds."""
        self._manifest, self._roles, self._router = manifest, roles, Router(manifest)
        self._samples, self._waiting = samples, waiting
        self._outputs = [port.name for port in manifest.outputs]
        self.alone = [Deviation() for _ in manifest.parts]
        self.chained = [Deviation() for _ in manifest.parts]
        self.at_outputs = [Deviation() for _ in manifest.parts]
        self.whole = Deviation()
        """The error in the model's outputs, through all the edited parts."""

    def measure(self, original: Side, edited: Side) -> None:
        """Run both sides, and fill in the errors."""
        for sample in self._samples:
            for track in (_TRUE, _CHAINED):
                self._waiting[f"{track}/{sample}"] = dict(self._waiting[sample])
        own: dict[str, Deviation] = {}
        with phase("compare", len(self._manifest.parts), "part") as advance:
            for index, entry in enumerate(self._manifest.parts):
                track = f"part {index}"
                self._advance(edited, index, {_TRUE: track, _CHAINED: _CHAINED})
                self._advance(original, index, {each: each for each in (_TRUE, *own)})
                made = {port.name for port in entry.outputs} - {port.name for port in entry.inputs}
                self._compare(track, made, self.alone[index])
                self._compare(_CHAINED, made, self.chained[index])
                if self.alone[index].share:
                    own[track] = self.at_outputs[index]
                else:
                    self._drop(track)
                advance(1)
        for track, error in (*own.items(), (_CHAINED, self.whole)):
            self._compare(track, self._outputs, error)

    def _advance(self, side: Side, index: int, tracks: Mapping[str, str]) -> None:
        """Take some tracks through a part. Each goes on under the name that `tracks` gives it."""
        groups = [[each] for each in tracks] if side.draws[index] else [list(tracks)]
        for group in groups:
            with closing(side.openers[index]()) as stage:
                run = partial(_run_as, self._manifest.parts[index], side.entries[index], stage)
                for track in group:
                    for sample in self._samples:
                        request = Request(dict(self._waiting[f"{track}/{sample}"]), self._outputs)
                        try:
                            self._router.advance(index, request, run)
                        except RunError as error:
                            raise on_sample(error, sample, self._samples) from error
                        self._waiting[f"{tracks[track]}/{sample}"] = request.values

    def _compare(self, track: str, names: Iterable[str], error: Deviation) -> None:
        """Add to `error` how far the tensors `names` on a track are from their true values."""
        for sample in self._samples:
            feeds = self._waiting[sample]
            true, found = (
                without_unwritten_rows(self._roles, feeds, self._waiting[f"{each}/{sample}"])
                for each in (_TRUE, track)
            )
            for name in (name for name in names if name in true):
                error.add(name, true[name], found[name])

    def _drop(self, track: str) -> None:
        for sample in self._samples:
            self._waiting[f"{track}/{sample}"] = {}


def check_convertible(original: PartEntry, edited: PartEntry) -> None:
    """Raise InputError if a port has a new type, and a cast would not give the same numbers."""
    types = {port.name: port.type for port in (*original.inputs, *original.outputs)}
    for port in (*edited.inputs, *edited.outputs):
        kinds = {_kind_of(each) for each in (port.type, types[port.name])}
        if port.type != types[port.name] and (len(kinds) > 1 or None in kinds):
            advice = (
                "A quantised boundary does not carry its scale, so quantise the part with its "
                "inputs and outputs left as they were."
                if element_of(port.type)
                else "Only a tensor is converted at a boundary, so keep this type or cut elsewhere."
            )
            raise InputError(
                f"{port.name!r} is a {port.type} in the edited {edited.files[0]!r}, and was a "
                f"{types[port.name]}. {advice}"
            )


def _kind_of(type_text: str) -> str | None:
    """Return "float" or "index" for a type that may be cast to others of its kind, or else None.

    Integers narrower than int32 have no kind, since they hold quantised numbers.
    """
    element = element_of(type_text)
    if element in ("float", "double", "float16", "bfloat16"):
        return "float"
    return "index" if element in ("int32", "int64") else None


def _run_as(original: PartEntry, entry: PartEntry, stage: Stage, inputs: Values) -> Values:
    """Run an original or edited part, taking and returning values in the types of `original`."""
    fed = {
        port.name: _cast(inputs[port.name], port) for port in entry.inputs if port.name in inputs
    }
    made = stage.run_to_host(fed)
    return {port.name: _cast(made[port.name], port) for port in original.outputs}


def _cast(value: Any, port: Port) -> Any:
    if not _kind_of(port.type):
        return value
    with np.errstate(over="ignore"):
        return value.astype(numpy_type(element_of(port.type) or ""), copy=False)


def _as_numbers(array: Any) -> Any:
    """Convert narrow integers to floats, so that they count as quantised numbers and not labels."""
    is_quantised = array.dtype.kind in "iu" and array.dtype.itemsize < 4
    return array.astype(np.float32) if is_quantised else array
