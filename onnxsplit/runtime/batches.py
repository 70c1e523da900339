"""Dividing a batch into micro-batches that overlap in the stages, and joining their outputs."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..arguments import option
from ..errors import InputError, RunError
from ..folder.manifest import Manifest
from ..ort.values import Values, owned
from .chain import Chain
from .overlap import Overlap
from .routing import Request
from .scheduler import Turns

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
        self._joints: dict[frozenset[str], dict[str, _Joint]] = {}
        """What is known of each output, by the inputs that are divided."""
        is_half = any(
            "float16" in p.type for part in manifest.parts for p in (*part.inputs, *part.outputs)
        )
        self._tolerance = _HALF_ROUNDING if is_half else _ROUNDING
        if not self._axes:
            raise InputError(
                f"no input of the model has a free batch axis. Leave out {option('micro_batch')}."
            )

    def run(self, chain: Chain, request: Request, turns: Sequence[Turns]) -> list[Any]:
        batch = self._batch(request.values)
        if batch is None:
            return chain.run(request, turns)
        joints = self._joints.setdefault(frozenset(batch), {})
        for name in request.wanted:
            self._check(name, joints.get(name))
        if not joints.keys() >= set(request.wanted):
            return self._try_out(chain, request, turns, batch, joints)
        outputs = []
        for name, pieces in zip(
            request.wanted, self._run_divided(chain, request, turns, batch), strict=True
        ):
            if joints[name].axis is None:
                self._check(name, _joint(pieces, pieces[0], self._tolerance))
            outputs.append(_joined(pieces, joints[name].axis))
        return outputs

    def _try_out(
        self,
        chain: Chain,
        request: Request,
        turns: Sequence[Turns],
        batch: Values,
        joints: dict[str, _Joint],
    ) -> list[Any]:
        """Run a batch both ways, and return the whole one's outputs.

        Rows that are alike, as in a warm-up, hide how they affect each other. Then a batch of
        scrambled ones is tried too.
        """

        def compare(rows: Values) -> list[Any]:
            trial = replace(request, values=request.values | rows)
            divided = self._run_divided(chain, trial, turns, rows)
            whole = chain.run(trial, turns)
            conclusive = self._rows_differ(rows)
            for name, pieces, expected in zip(request.wanted, divided, whole, strict=True):
                if (joint := _joint(pieces, expected, self._tolerance)).fault or conclusive:
                    joints[name] = joint
                self._check(name, joint)
            return whole

        outputs = compare(batch)
        if not self._rows_differ(batch) and self._rows_differ(scrambled := _scrambled(batch)):
            with suppress(RunError):
                compare(scrambled)
        return outputs

    def _batch(self, feeds: Values) -> Values | None:
        """Return the inputs that carry the batch, if it is worth dividing. One row broadcasts."""
        listed = {name: feeds[name] for name in self._axes if feeds.get(name) is not None}
        others = {name: each for name, each in listed.items() if not isinstance(each, np.ndarray)}
        arrays = listed | owned(others, self._manifest.inputs)
        if any(array.ndim <= self._axes[name] for name, array in arrays.items()):
            return None  # for onnxruntime to refuse
        sizes = {name: array.shape[self._axes[name]] for name, array in arrays.items()}
        rows = next((size for size in sizes.values() if size != 1), 1)
        return {n: arrays[n] for n in arrays if sizes[n] == rows} if rows > self._rows else None

    def _run_divided(
        self, chain: Chain, request: Request, turns: Sequence[Turns], batch: Values
    ) -> list[Sequence[Any]]:
        """Return each output's pieces."""
        split = {
            name: np.split(
                array,
                range(self._rows, array.shape[self._axes[name]], self._rows),
                self._axes[name],
            )
            for name, array in batch.items()
        }
        pieces = (dict(zip(split, each, strict=True)) for each in zip(*split.values(), strict=True))
        requests = [replace(request, values=request.values | each) for each in pieces]
        return list(zip(*Overlap(chain, requests).run(turns), strict=True))

    def _rows_differ(self, batch: Values) -> bool:
        """Tell whether no two rows are alike, in some input and in each one of floats."""
        distinct = {}
        for name, array in batch.items():
            rows = np.moveaxis(array, self._axes[name], 0)
            distinct[name] = len(
                {repr(r.tolist()) if rows.dtype == object else r.tobytes() for r in rows[:, None]}
            ) == len(rows)
        data = [name for name, array in batch.items() if _is_float_data(name, array)]
        return any(distinct.values()) and all(distinct[name] for name in data)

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


def _is_float_data(name: str, array: Any) -> bool:
    return array.dtype.kind == "f" and array.size > 0 and "mask" not in name


def _scrambled(batch: Values) -> Values:
    """Add noise to floats, and draw integers anew from those that are there. Masks stay."""
    random, scrambled = np.random.default_rng(0), dict(batch)
    for name, array in batch.items():
        if _is_float_data(name, array):
            noise = random.random(array.shape) * (np.abs(array).mean() or 1)
            scrambled[name] = (array + noise).astype(array.dtype)
        elif array.dtype.kind in "iu" and array.size and "mask" not in name:
            scrambled[name] = random.choice(array.ravel(), array.shape)
    return scrambled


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
