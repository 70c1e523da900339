"""What a pipeline knows of its model: the roles, and which divisions of a run are proven.

A *division* is a way to run in portions or with others: micro-batches, chunks, a rewind or joined
steps. Verification records a proof of each in the manifest. The *peculiarity* of some feeds lists
the ways in which they differ from those that verification tries, such as padding or special tokens.
A proof holds only for feeds of one peculiarity.
"""

import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from ..folder.manifest import Manifest
from ..inputs.corrections import Corrections, given_in
from ..inputs.proofs import Proof
from ..inputs.roles import Roles
from ..ort.values import shape_of
from ..progress import note

_ON_ANOTHER_DEVICE = 5e-2
"""The least tolerance off the CPU. TF32, CUDA's default, moves outputs by about 1e-2."""


class Divisions:
    """A model's roles and proofs. A proof that the manifest lacks comes from a trial, run once."""

    def __init__(
        self, folder: Path, manifest: Manifest, corrections: Corrections, on_cpu: bool
    ) -> None:
        self._folder, self._manifest, self._corrections = folder, manifest, corrections
        self._on_cpu = on_cpu
        self._tried: dict[Hashable, Proof] = {}
        self._corrected: dict[str, Divisions] = {}
        self._warned: dict[Hashable, object] = {}

    @cached_property
    def roles(self) -> Roles:
        return roles_of(self._folder, self._manifest, self._corrections)

    @property
    def tolerance(self) -> float:
        """The distance by which a division may move an output, on the pipeline's devices."""
        return max(self.roles.tolerance, 0 if self._on_cpu else _ON_ANOTHER_DEVICE)

    def corrected(self, corrections: Corrections) -> "Divisions":
        """Return the `Divisions` of the same model, with further corrections of its roles."""
        if not corrections:
            return self
        if (key := repr(corrections)) not in self._corrected:
            both = {**self._corrections, **corrections}
            self._corrected[key] = Divisions(self._folder, self._manifest, both, self._on_cpu)
        return self._corrected[key]

    def proof(
        self, division: str, peculiarity: tuple[Hashable, ...], trial: Callable[[], Proof]
    ) -> Proof:
        """Return the proof of a division for feeds of a peculiarity, calling `trial` if need be.

        The manifest's record serves feeds with no peculiarity, and all feeds if it held for no
        output. It is ignored if the roles are not the manifest's.
        """
        recorded = self._manifest.divisions if self.roles is self._manifest.roles else {}
        record = recorded.get(division)
        if record and not (peculiarity and record.held):
            return record
        key = division, peculiarity
        if key not in self._tried:
            note(f"the manifest records no proof of {division} for such feeds, so a trial is run")
            self._tried.setdefault(key, _with_faults_of(record, trial()))
        return self._tried[key]

    def why_unproven(self, proof: Proof, wanted: Sequence[str]) -> str | None:
        """Return why the `wanted` values cannot be had from a divided run, or None if they can."""
        outputs = {port.name for port in self._manifest.outputs}
        if inner := next((name for name in wanted if name not in outputs), None):
            return f"{inner!r} is a boundary tensor, and trials compare only the model's outputs"
        return proof.unproven(wanted)

    def warn_once(self, cause: Hashable, message: str) -> None:
        if self._warned.setdefault(cause, mark := object()) is mark:  # threads may race here
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def roles_of(folder: Path, manifest: Manifest, corrections: Corrections) -> Roles:
    """Return the roles of a folder's model.

    They are the manifest's, unless it has no current ones, the caller corrects them or a part has
    changed.
    """
    if manifest.current_roles and not corrections and not manifest.is_edited:
        return manifest.current_roles
    note("the roles are worked out anew, from the parts")
    from ..parts.roles import roles_from_parts  # only this needs onnx, which is slow to import

    return roles_from_parts(folder, manifest, {**given_in(manifest.roles), **corrections})


def single_axes(roles: Roles, feeds: Mapping[str, Any]) -> tuple[tuple[str, int], ...]:
    """Return the free axes of size 0 or 1, other than the batch and the past, as (input, axis).

    Along such an axis, a trial cannot see whether an output's portions are in the right order.
    """
    return tuple(
        (role.name, axis)
        for role in roles.fed
        if role.shape and feeds.get(role.name) is not None
        for axis, (dim, size) in enumerate(
            zip(role.shape, shape_of(feeds[role.name]), strict=False)
        )
        if size < 2 and not isinstance(dim, int) and axis not in (role.batch, role.past)
    )


def _with_faults_of(record: Proof | None, proof: Proof) -> Proof:
    """Add the recorded faults to a new proof.

    An output that differed once may differ again, even though one trial did not show it.
    """
    for name, fault in record.faults.items() if record else ():
        proof = proof.refuting([name], fault)
    return proof
