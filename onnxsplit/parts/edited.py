"""Checking that parts which another tool has converted still fit, and updating their manifest."""

import posixpath
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn, TypeVar

from ..errors import InputError
from ..folder.manifest import Manifest, PartEntry
from ..graph.attention import prepacked_kernels
from ..graph.infinities import sources_of_infinity
from ..graph.interface import input_ports, output_ports
from ..model.model import Model
from ..model.read import read_file
from ..ort.cuda_kernels import ONE_GPU_KERNELS
from ..ort.ports import Port

P = TypeVar("P", bound=Port)


def as_edited(folder: Path, manifest: Manifest) -> Manifest:
    """Read the parts that are marked as edited, and return the manifest that describes them."""
    entries = [
        edited_entry(folder, entry, read_file(folder / entry.files[0])) if entry.edited else entry
        for entry in manifest.parts
    ]
    return with_edited_parts(manifest, entries)


def edited_entry(folder: Path, entry: PartEntry, part: Model) -> PartEntry:
    """Describe a converted part, or raise InputError if its ports do not fit those of `entry`.

    The part may have dropped inputs, and gained outputs, which are ignored. Its ports may have
    other types.
    """
    name, home = entry.files[0], posixpath.dirname(entry.files[0])
    inputs = {port.name: port for port in input_ports(part)}
    outputs = {port.name: port for port in output_ports(part)}
    known = {port.name for port in entry.inputs}
    for port in inputs.values():
        if port.name not in known and not port.optional:
            _refuse(f"{name!r} has a new input, {port.name!r}, which nothing feeds")
    for port in entry.outputs:
        if port.name not in outputs:
            _refuse(f"{name!r} has lost its output {port.name!r}")
    data = (posixpath.normpath(posixpath.join(home, each)) for each in part.data_locations)
    files = list(dict.fromkeys([name, *data]))
    halves = [port.name for port in outputs.values() if port.type == "tensor(float16)"]
    return replace(
        entry,
        files=files,
        size=sum((folder / each).stat().st_size for each in files),
        inputs=[
            replace(_as_declared(name, port, inputs[port.name]), shape_only=False)
            for port in entry.inputs
            if port.name in inputs
        ],
        outputs=[_as_declared(name, port, outputs[port.name]) for port in entry.outputs],
        nodes="",
        weights="",
        prepack=True,  # quantised weights need it
        cuda_kernels=[*ONE_GPU_KERNELS, *prepacked_kernels(part)],
        infinities=sources_of_infinity(part, halves),
        edited=True,
    )


def with_edited_parts(manifest: Manifest, entries: Sequence[PartEntry]) -> Manifest:
    """Return the manifest of some converted parts, or raise InputError if they do not chain."""
    givers: dict[str, tuple[Port, str]] = {}
    """For each value, the port that emits it or else first takes it, and that part's file."""
    inputs = {port.name: port for port in manifest.inputs}
    for entry in entries:
        name = entry.files[0]
        for port in entry.inputs:
            given, giver = givers.setdefault(port.name, (port, name))
            if given.type != port.type:
                _refuse(
                    f"{port.name!r} is a {given.type} in {giver!r}, and a {port.type} in {name!r}",
                    "Convert both alike, or keep the types of the parts' inputs and outputs.",
                )
            if port.from_part is None:
                shape = _common_shape(name, inputs[port.name], port)
                inputs[port.name] = replace(inputs[port.name], type=port.type, shape=shape)
        givers |= {port.name: (port, name) for port in entry.outputs}
    # A converter may have made a constant of a weight that a feed could override.
    kept = {name: port for name, port in inputs.items() if name in givers or not port.is_a_weight}
    roles = manifest.roles
    return replace(
        manifest,
        inputs=list(kept.values()),
        roles=roles and replace(roles, inputs=[r for r in roles.inputs if r.name in kept]),
        outputs=[replace(port, type=givers[port.name][0].type) for port in manifest.outputs],
        parts=list(entries),
        proofs={},
    )


def _as_declared(part: str, original: P, edited: Port) -> P:
    """Return the original port with the edited one's type, fixed sizes and `optional` flag."""
    shape = _common_shape(part, original, edited)
    return replace(original, type=edited.type, shape=shape, optional=edited.optional)


def _common_shape(part: str, original: Port, edited: Port) -> list[int | str | None] | None:
    """Return the original's shape, with any sizes that the edited port has fixed.

    Raise InputError if the two differ in rank or in a fixed size.
    """
    if original.shape is None or edited.shape is None:
        return edited.shape if original.shape is None else original.shape
    pairs = list(zip(original.shape, edited.shape, strict=False))
    conflicts = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)
    if conflicts or len(original.shape) != len(edited.shape):
        _refuse(f"{edited.name!r} has the shape {edited.shape} in {part!r}, not {original.shape}")
    return [ours if isinstance(ours, int) else theirs for theirs, ours in pairs]


def _refuse(
    fault: str, advice: str = "Convert it again, and keep its inputs and outputs as they were."
) -> NoReturn:
    raise InputError(f"{fault}. {advice}")
