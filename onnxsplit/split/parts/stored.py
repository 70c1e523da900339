"""Reading parts back from their folder, as they were written or as another tool has left them."""

import posixpath
import warnings
from collections.abc import Sequence
from dataclasses import fields, replace
from itertools import chain
from pathlib import Path
from typing import NoReturn, TypeVar

from ...arguments import option
from ...errors import InputError
from ...folder.checksums import changed_file, checksums_of
from ...folder.manifest import Manifest, PartEntry, Skeleton, from_ranges, has_grown_or_shrunk
from ...model.files.data_files import check_context_files, context_names, context_nodes
from ...model.files.model import Model
from ...model.files.read import read_file, read_stored
from ...model.graph.attention import prepacked_kernels
from ...model.graph.flow import input_ports, output_ports
from ...model.graph.numerics import sources_of_infinity
from ...ort.sessions import ONE_GPU_KERNELS
from ...ort.values import Port
from ...units import first_few
from .writer import Part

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


def read_part(folder: Path, entry: PartEntry) -> Part:
    """Return a part with its places in the model, or raise InputError if it is not as listed."""
    model = read_stored(entry.model if isinstance(entry, Skeleton) else folder / entry.files[0])
    if fault := _unlike_its_entry(entry, model):
        raise InputError(f"{fault}. Split the model again.")
    return placed(entry, model)


def is_converted(folder: Path, entry: PartEntry) -> bool:
    """Tell whether a part has another size, and other ports or numbers of nodes or weights.

    A part that is damaged, or is of another fine-tune, may differ in size too, but in no more.
    """
    try:
        resized = has_grown_or_shrunk(folder, entry)
        return resized and bool(_unlike_its_entry(entry, read_file(folder / entry.files[0])))
    except InputError:
        return False


def placed(entry: PartEntry, model: Model) -> Part:
    """Return an unedited part, with the indices that its nodes and weights have in the model."""
    nodes, weights = (list(chain(*from_ranges(text))) for text in (entry.nodes, entry.weights))
    return Part(model, nodes, weights)


class StoredParts:
    """All the parts of a folder, read in order to be copied or merged."""

    def __init__(self, folder: Path, manifest: Manifest, allow_edited: bool) -> None:
        """Read the parts, and raise InputError if one has changed.

        With `allow_edited`, a changed part is accepted as long as its ports still fit.
        """
        self.folder = folder
        self._may_hide_edits = allow_edited and not manifest.checksums
        self.models = [read_file(folder / entry.files[0]) for entry in manifest.parts]
        self._checksums = checksums_of(folder, manifest.part_files) if manifest.checksums else {}
        entries = []
        for entry, model in zip(manifest.parts, self.models, strict=True):
            fault = _unlike_its_entry(entry, model) or changed_file(
                manifest, entry.files, self._checksums
            )
            if fault or entry.edited:
                if not allow_edited:
                    raise _refusal(folder, entry, fault)
                entry = edited_entry(folder, entry, model)
            entries.append(_with_its_contexts(folder, entry, model))
        self.manifest = replace(manifest, parts=entries)
        """The manifest, with each part's files and ports as they are now."""
        if self.manifest.is_edited:
            self.manifest = with_edited_parts(manifest, entries)

    def checksums(self) -> dict[str, str]:
        """Return the checksum that each file of the parts has now."""
        if unread := [name for name in self.manifest.part_files if name not in self._checksums]:
            self._checksums |= checksums_of(self.folder, unread)
        return self._checksums

    def warn_if_edited(self) -> None:
        """Warn that the result is not verified, if parts were edited or may have been."""
        if names := [repr(part.files[0]) for part in self.manifest.parts if part.edited]:
            warnings.warn(
                f"NOT VERIFIED: the edits to {first_few(names, 4)} are unverified, so the result "
                "may differ from the model.",
                stacklevel=3,
            )
        elif self._may_hide_edits:
            warnings.warn(
                "NOT VERIFIED: the parts have no checksums to show edits by, so the result may "
                "differ from the model.",
                stacklevel=3,
            )


def _refusal(folder: Path, entry: PartEntry, fault: str | None) -> InputError:
    """Return the error for a part that is not as it was written, naming the flag that allows it."""
    flag = option("allow_edited", True)
    if entry.edited and not entry.nodes:  # as an export of converted parts lists it
        return InputError(f"{entry.files[0]!r} in {str(folder)!r} is an edited part. Pass {flag}.")
    fault = fault or f"{entry.files[0]!r} has another size than the manifest lists"
    return InputError(
        f"{str(folder)!r} is damaged: {fault}. Copy it again or, if you converted that part, pass "
        f"{flag}."
    )


def _unlike_its_entry(entry: PartEntry, part: Model) -> str | None:
    """Say if a part's ports, or its numbers of nodes and weights, differ from its entry's."""
    counts = [sum(map(len, from_ranges(text))) for text in (entry.nodes, entry.weights)]
    if counts != [len(part.nodes), len(part.weights)]:
        what = "nodes or weights"
    elif input_ports(part) != _plain(entry.inputs) or output_ports(part) != entry.outputs:
        what = "inputs or outputs"
    else:
        return None
    return f"{entry.files[0]!r} has other {what} than the manifest lists: it was edited or swapped"


def _with_its_contexts(folder: Path, entry: PartEntry, part: Model) -> PartEntry:
    """Return the entry with any files of compiled code that the part names and the entry lacks.

    No manifest lists those files where they are the model's own.
    """
    home, files, size = (folder / entry.files[0]).parent, list(entry.files), entry.size
    check_context_files(part)
    for name in context_names(context_nodes(part)):
        if name not in entry.beside:
            files.append((home / name).relative_to(folder).as_posix())
            size += (home / name).stat().st_size
    return replace(entry, files=files, size=size)


def _plain(ports: Sequence[Port]) -> list[Port]:
    """Return the ports as plain `Port` objects, without the fields that a subclass adds."""
    return [Port(*(getattr(port, field.name) for field in fields(Port))) for port in ports]
