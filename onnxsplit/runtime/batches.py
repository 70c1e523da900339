"""Dividing a batch into micro-batches that overlap in the stages, and joining their outputs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..arguments import option
from ..errors import InputError
from ..folder.manifest import Manifest
from ..ort.stage import Values, owned
from .chain import Chain
from .routing import Request
from .scheduler import Turns, side_by_side

_ROUNDING, _HALF_ROUNDING = 1e-4, 1e-2
"""Of an output's largest ordinary magnitude. Kernels sum otherwise for another number of rows."""
_MASKS_FROM = 1e4


class _Joint(NamedTuple):
    """How an output's pieces make the whole batch's."""

    axis: int | None
    """None where every piece is the whole."""
    fault: str = ""


class MicroBatches:
    """Runs requests a few rows at a time, having seen that this gives the whole batch's outputs."""

    def __init__(self, manifest: Manifest, rows: int) -> None:
        self._manifest, self._rows = manifest, rows
        self._axes = batch_axes(manifest)
        self._joints: dict[str, _Joint] = {}
        self._is_half = any(
            "float16" in p.type for part in manifest.parts for p in (*part.inputs, *part.outputs)
        )
        if not self._axes:
            raise InputError(
                f"no input of the model has a free batch axis. Leave out {option('micro_batch')}."
            )

    def run(self, chain: Chain, request: Request, turns: Sequence[Turns]) -> list[Any]:
        pieces = self._divided(request.values)
        if len(pieces) < 2:
            return chain.run(request, turns)
        for name in request.wanted:
            self._check(name, self._joints.get(name))
        runs = [partial(chain.run, replace(request, values=dict(each)), turns) for each in pieces]
        results = list(zip(*side_by_side(runs, len(turns)), strict=True))
        if self._joints.keys() >= set(request.wanted):
            joints = map(self._joints.__getitem__, request.wanted)
            return [_joined(each, joint.axis) for each, joint in zip(results, joints, strict=True)]
        whole = chain.run(request, turns)
        for name, outputs, expected in zip(request.wanted, results, whole, strict=True):
            joint = _joint(outputs, expected, _HALF_ROUNDING if self._is_half else _ROUNDING)
            if joint.fault or self._rows_differ(pieces):
                self._joints[name] = joint
            self._check(name, joint)
        return whole

    def _divided(self, feeds: Values) -> list[Values]:
        """An input with one row is taken to broadcast, and goes to every piece."""
        listed = {name: feeds[name] for name in self._axes if feeds.get(name) is not None}
        others = {
            name: value for name, value in listed.items() if not isinstance(value, np.ndarray)
        }
        arrays = listed | owned(others, self._manifest.inputs)
        if any(array.ndim <= self._axes[name] for name, array in arrays.items()):
            return [feeds]  # for onnxruntime to refuse
        sizes = {name: array.shape[self._axes[name]] for name, array in arrays.items()}
        batch = next((size for size in sizes.values() if size != 1), 1)
        return [
            feeds
            | {
                name: np.take(array, range(start, min(start + self._rows, batch)), self._axes[name])
                for name, array in arrays.items()
                if sizes[name] == batch
            }
            for start in range(0, batch, self._rows)
        ]

    def _rows_differ(self, pieces: Sequence[Values]) -> bool:
        """Rows that are alike, as in a warm-up, would not show how they affect each other."""
        first, second = pieces[:2]
        return any(
            not np.array_equal(np.take(first[name], 0, axis), np.take(second[name], 0, axis))
            for name, axis in self._axes.items()
            if first.get(name) is not second.get(name)
        )

    def _check(self, name: str, joint: _Joint | None) -> None:
        if joint and joint.fault:
            raise InputError(
                f"in micro-batches, {name!r} {joint.fault}: the model's rows affect each other, as "
                "with a mean over the batch, dynamic quantisation or random numbers. Leave out "
                f"{option('micro_batch')}."
            )


def batch_axes(manifest: Manifest) -> dict[str, int]:
    """Find the batch by its name, or else take it to be the first input's first free axis."""
    shapes = {port.name: port.shape for port in manifest.inputs if port.shape}
    dims = [dim for shape in shapes.values() for dim in shape]
    named: set[str | None] = {
        dim for dim in dims if isinstance(dim, str) and "batch" in dim.lower()
    }
    leading = [dim for dim, *_ in shapes.values() if not isinstance(dim, int)]
    names = named or set(leading[:1])
    axes = {}
    for name, shape in shapes.items():
        found = [axis for axis, dim in enumerate(shape) if dim is not None and dim in names]
        if found or shape[0] is None or (not named and not isinstance(shape[0], int)):
            axes[name] = found[0] if found else 0
    return axes


def _joined(pieces: Sequence[Any], axis: int | None) -> Any:
    if axis is None:
        return pieces[0]
    if isinstance(pieces[0], list):
        return [row for piece in pieces for row in piece]
    return np.concatenate(pieces, axis)


def _joint(pieces: Sequence[Any], whole: Any, tolerance: float) -> _Joint:
    """An output carries the batch on the one axis where a piece is shorter than the whole."""
    if isinstance(whole, list):
        axis = 0 if len(pieces[0]) < len(whole) else None
    else:
        sizes = zip(np.shape(pieces[0]), np.shape(whole), strict=False)
        axis = next((axis for axis, (ours, theirs) in enumerate(sizes) if ours != theirs), None)
    try:
        candidates = pieces if axis is None else [_joined(pieces, axis)]
        error = max(_difference(each, whole) for each in candidates)
    except ValueError:
        error = np.inf
    amount = f" by {error:.2g} of its range" if error < np.inf else ""
    return _Joint(axis, "" if error <= tolerance else f"differs from the whole batch's{amount}")


def _difference(ours: Any, theirs: Any) -> float:
    """Raise ValueError where the two have other shapes."""
    if isinstance(theirs, dict):
        ours, theirs = np.array(list(ours.values())), np.array(list(theirs.values()))
    if isinstance(theirs, list):
        return max((_difference(*pair) for pair in zip(ours, theirs, strict=True)), default=0)
    if np.shape(ours) != np.shape(theirs):
        raise ValueError
    if theirs is None or "float" not in theirs.dtype.name:
        return 0 if np.array_equal(ours, theirs) else np.inf
    unequal = (ours != theirs) & ((ours == ours) | (theirs == theirs))
    ours, differing = (np.asarray(each[unequal], np.float64) for each in (ours, theirs))
    magnitudes = np.abs(theirs)
    scale = np.maximum(
        float(magnitudes[magnitudes < _MASKS_FROM].max(initial=1e-30)), abs(differing)
    )
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(abs(ours - differing) / scale, nan=np.inf).max(initial=0))
