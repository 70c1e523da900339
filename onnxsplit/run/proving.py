"""In which pieces a model may run: its proofs, and the comparison that ends each trial.

A graph's proof takes the roles and onnxruntime's kernels to be right. A trial checks that.

Verification records the proofs in the manifest. One that is missing is made at its first use, from
the parts' graph and a trial, on a thread of its own.
"""

import os
import re
import threading
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from ..folder.manifest import Manifest
from ..inputs.proofs import OddAxis, Proof, ruled_out
from ..inputs.roles import CARRIED, Corrections, Roles
from ..ort.difference import COARSE_ROUNDING, FINE_ROUNDING, difference, says_something
from ..progress import note
from .jobs import Finished, Job

_WIDER_FOR_CACHES = 4
"""How much further coarse rounding may move a cache, since it builds up in deep layers."""

Trial = Callable[[float, Proof | None], Proof]
"""A function of the tolerance and of what the graph shows, or None for the caller's word."""


class NoTrial(Exception):
    """The error for a trial that could not be made. The message says why."""


def joined(pieces: Sequence[Any], axis: int | None, room: Callable[..., Any] = np.empty) -> Any:
    """Join pieces along an axis, in an array that `room` allocates, or raise ValueError.

    With no axis, the last piece is the whole.
    """
    if axis is None or len(pieces) == 1:
        return pieces[-1]
    if isinstance(pieces[0], list):
        return [row for piece in pieces for row in piece]
    shape = list(pieces[0].shape)
    if any(piece.ndim != len(shape) for piece in pieces) or axis >= len(shape):
        raise ValueError("the pieces have other ranks")
    shape[axis] = sum(piece.shape[axis] for piece in pieces)
    return np.concatenate(pieces, axis, out=room(tuple(shape), pieces[0].dtype))


def compared(
    shown: Proof | None,
    whole: Mapping[str, Any],
    pieces: Mapping[str, Sequence[Any]],
    roles: Roles,
    tolerance: float,
) -> Proof:
    """Return what is left of a proof once each output's joined pieces are compared with the whole.

    If nothing was `shown`, the pieces' shapes tell how they join.
    """
    axes = {name: _axis_that_adds_up(pieces[name], value) for name, value in whole.items()}
    proof, faults = shown or Proof(axes=axes), {}
    presents = {role.output for role in roles.of_kind(*CARRIED)}
    for name, axis in proof.axes.items():
        is_wider = name in presents and tolerance > FINE_ROUNDING
        try:
            apart = difference(whole[name], joined(pieces[name], axis))
        except ValueError:
            apart = difference(whole[name], None)
        if apart.is_beyond_rounding(tolerance * (_WIDER_FOR_CACHES if is_wider else 1)):
            faults[name] = f"in a trial, its pieces differed from the whole{apart.amount}"
        elif not (shown or says_something({name: whole[name]}) or name in presents):
            faults[name] = "in a trial it was all NaN or empty, which shows nothing"
    return proof.refuting(faults)


def refusal(what: str, error: Exception) -> Proof:
    """Return the proof of a trial whose pieces failed, with onnxruntime's own words."""
    words = re.split(r" failed: |Status Message: ", str(error))[-1].rstrip(".")
    return Proof(f"the model refuses {what} ({words})")


def _axis_that_adds_up(pieces: Sequence[Any], whole: Any) -> int | None:
    """Return the axis along which several pieces' sizes add up to the whole's, or None."""
    sizes, *extents = ((len(x),) if isinstance(x, list) else np.shape(x) for x in (whole, *pieces))
    if len(pieces) == 1 or any(len(extent) != len(sizes) for extent in extents):
        return None
    totals = (sum(extent[axis] for extent in extents) for axis in range(len(sizes)))
    return next((axis for axis, total in enumerate(totals) if total == sizes[axis] != 0), None)


class Graph(Protocol):
    """What a pipeline asks of its model's graph, where the manifest does not say."""

    def roles(self, corrections: Corrections) -> Roles: ...

    def prove(self, roles: Roles, way: str, odd: tuple[OddAxis, ...]) -> Proof: ...


class Proofs:
    """A model's roles and proofs, each of which is worked out once."""

    def __init__(
        self,
        graph: Graph,
        manifest: Manifest,
        corrections: Corrections,
        on_cpu: bool,
        is_assumed: bool = False,
    ) -> None:
        """With `is_assumed`, the caller's word stands for the graph's."""
        self._graph, self._manifest, self._corrections = graph, manifest, corrections
        self._on_cpu, self._is_assumed = on_cpu, is_assumed
        self._made: dict[Hashable, Proof] = {}
        self._making: dict[Hashable, Future[Proof]] = {}
        self._untried: set[Hashable] = set()
        self._corrected: dict[str, Proofs] = {}
        self._warned: dict[Hashable, object] = {}

    @cached_property
    def roles(self) -> Roles:
        return self._graph.roles(self._corrections)

    def corrected(self, corrections: Corrections) -> "Proofs":
        """Return the `Proofs` of the same model, with further corrections of its roles."""
        if not corrections:
            return self
        if (key := repr(corrections)) not in self._corrected:
            both, rest = {**self._corrections, **corrections}, (self._on_cpu, self._is_assumed)
            self._corrected[key] = Proofs(self._graph, self._manifest, both, *rest)
        return self._corrected[key]

    def known(self, way: str, odd: tuple[OddAxis, ...]) -> Proof | None:
        """Return the proof for feeds with some `odd` axes, if it is recorded or has been made."""
        if self.roles is self._manifest.roles and not (odd or self._is_assumed):
            return self._manifest.proofs.get(way) or self._made.get((way, odd))
        return self._made.get((way, odd))

    def make(self, way: str, odd: tuple[OddAxis, ...], trial: Trial) -> Job[Proof]:
        """Return a proof that is not yet `known`. The stages go on with other work meanwhile."""
        own: Future[Proof] = Future()
        key, process = (way, odd), os.getpid()  # a forked child lacks its parent's thread
        making = self._making.setdefault((key, process), own)

        def work() -> None:
            try:
                own.set_result(self._made.setdefault(key, self._prove(way, odd, trial)))
            except BaseException as error:
                own.set_exception(error)
            del self._making[key, process]

        if making is own:
            threading.Thread(target=work, name="onnxsplit proof", daemon=False).start()
        yield Finished(making)
        return making.result()

    def forget_untried(self) -> None:
        """Drop the proofs whose trials could not be made, since their feeds have now failed too."""
        while self._untried:
            self._made.pop(self._untried.pop(), None)

    def warn_once(self, what: str, cause: str) -> None:
        if self._warned.setdefault((what, cause), mark := object()) is mark:  # threads may race
            warnings.warn(f"{what}, since {cause}.", RuntimeWarning, stacklevel=2)

    def _prove(self, way: str, odd: tuple[OddAxis, ...], trial: Trial) -> Proof:
        note(f"the manifest has no proof of {way} for such feeds, so it is made now")
        if fault := ruled_out(way, self.roles):
            return Proof(fault)
        shown = None if self._is_assumed else self._graph.prove(self.roles, way, odd)
        tolerance = max(self.roles.tolerance, 0 if self._on_cpu else COARSE_ROUNDING)
        try:
            return checked(shown, trial, tolerance)
        except NoTrial as cause:
            self._untried.add((way, odd))
            return Proof(str(cause))


def checked(shown: Proof | None, trial: Trial, tolerance: float) -> Proof:
    """Return what a trial leaves of a graph's proof. One that allows nothing needs no trial."""
    is_empty = shown and (shown.fault or (shown.faults and not shown.axes))
    return shown if shown and is_empty else trial(tolerance, shown)
