"""Checking what a manifest claims about the parts, since whoever runs the folder relies on it.

Each check raises VerificationError if a claim is false.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from ..cuts.unsupported import Unsupported
from ..errors import VerificationError
from ..folder.manifest import Manifest, PartEntry, Skeleton, real_path
from ..graph.operators import SHAPE_READERS
from ..inputs.initial import empty_shape
from ..inputs.roles import DATA, Roles
from ..model.model import Model, weight_name
from ..model.walk import every_node, names_read
from ..ort.feeds import Feeds
from ..ort.ports import Port
from ..ort.values import shape_of
from ..parts.read import read_part
from ..rewrite.fix_dims import FixDims

_OF_A_ROLE = ("kind", "output", "batch", "tokens", "past", "window", "additive", "limit")


def check_part(folder: Path, manifest: Manifest, entry: PartEntry, part: Model) -> None:
    """Check a part's shape-only inputs, overridable weights, CPU placement and data files."""
    name = entry.files[0]
    if unfilled := entry.shape_only_inputs:  # a pipeline feeds those an unfilled tensor
        read = [port.name for port in entry.outputs]
        for item in part.nodes:
            read += () if item.proto.op_type in SHAPE_READERS else names_read(item.proto)
        if wrong := unfilled.intersection(read):
            _false(f"{name!r} reads only the shape of {min(wrong)!r}, but it reads the data")
    held = {weight_name(item.proto) for item in part.weights}
    overridable = held.intersection(port.name for port in manifest.inputs)
    if ignored := overridable.difference(port.name for port in entry.inputs):
        raise VerificationError(
            f"{name!r} holds the weight {min(ignored)!r}, and would ignore a feed that overrides it"
        )
    if entry.cpu_only != bool(entry.forced_by):
        _false(f"{name!r} is for the CPU only, or is forced there, and not both")
    if absent := entry.forced_by and set(entry.forced_by) - {n.op_type for n in every_node(part)}:
        _false(f"{min(absent)} keeps {name!r} on the CPU, which has no such node")
    listed = entry.model.stamps if isinstance(entry, Skeleton) else entry.files
    if unlisted := set(part.data_files) - {real_path(folder / each) for each in listed}:
        raise VerificationError(f"the manifest does not list {min(unlisted).name!r}, of {name!r}")


def check_accelerators_parts(folder: Path, manifest: Manifest, unsupported: Unsupported) -> None:
    """Check that no part for the accelerator holds a node that the accelerator lacks."""
    for entry in (entry for entry in manifest.parts if not entry.cpu_only):
        part = read_part(folder, entry).model
        if found := unsupported.found_in([*part.nodes, *part.functions]):
            raise VerificationError(f"{entry.files[0]!r} holds the unsupported {found[0]}")


def check_sizes(folder: Path, manifest: Manifest) -> None:
    """Check that each part's files add up to the size that the manifest lists."""
    for entry in (entry for entry in manifest.parts if not isinstance(entry, Skeleton)):
        files = (folder / name for name in entry.files)
        if sum(path.stat().st_size for path in files if path.is_file()) != entry.size:
            raise VerificationError(f"{entry.files[0]!r} has another size than the manifest lists")


def check_wiring(manifest: Manifest) -> None:
    """Check which part each input comes from, and whether the parts relay as is claimed."""
    emitter: dict[str, int] = {}
    inputs, outputs = _names(manifest.inputs), _names(manifest.outputs)
    for index, part in enumerate(manifest.parts):
        for port in part.inputs:
            if port.from_part != emitter.get(port.name):
                _false(f"part {index} has {port.name!r} from another place than it does")
            is_relayed = port.from_part == index - 1 or port.is_a_weight or not index
            if manifest.relay and not is_relayed:
                _false(f"the parts relay, but part {index - 1} does not emit {port.name!r}")
        passed_on = _names(part.inputs) & _names(part.outputs)
        if not manifest.relay and (relayed := passed_on - (inputs & outputs)):
            _false(f"the parts do not relay, but part {index} passes {min(relayed)!r} on")
        emitter |= dict.fromkeys(_names(part.outputs), index)
    if manifest.relay and (early := outputs - _names(manifest.parts[-1].outputs)):
        _false(f"the parts relay, but the last does not emit {min(early)!r}")


def check_roles(manifest: Manifest, found: Roles) -> None:
    """Check the manifest's roles against those `found` in the model now, with its corrections.

    Roles of earlier rules are never used, and so claim nothing.
    """
    if not (recorded := manifest.current_roles):
        return
    for role in recorded.carried:
        actual = found.by_name[role.name]
        if actual.output not in (None, role.output):
            _false(f"{role.output!r} feeds {role.name!r}, and it is {actual.output!r}")
        if (said := empty_shape(role, recorded)) not in (None, shown := empty_shape(actual, found)):
            _false(f"{role.name!r} starts with the shape {said}, and not {shown}")
        if role.in_place and not actual.in_place:
            _false(f"{role.name!r} can be extended in place, and it cannot")
    if recorded.tolerance > found.tolerance:
        _false(f"outputs may move by {recorded.tolerance:g}, and not {found.tolerance:g}")
    if all(entry.kind != FixDims.kind for entry in manifest.rewrites):  # fixing hides axes
        _check_each_role(recorded, found)


def check_asked_sizes(
    manifest: Manifest, declared: Sequence[Port], dims: Mapping[str, int], feeds: Feeds | None
) -> None:
    """Check that the inputs of static parts have the sizes in the caller's `dims` or `feeds`."""
    symbols = {dim for port in declared for dim in port.shape or () if isinstance(dim, str)}
    asked = {symbol: n for name, n in dims.items() for symbol in _meant(name, symbols)}
    for port, fixed in zip(declared, manifest.inputs, strict=False):
        sizes = [asked.get(dim) if isinstance(dim, str) else None for dim in port.shape or ()]
        if feeds and feeds.get(port.name) is not None and fixed.type.startswith("tensor"):
            sizes = list(shape_of(feeds[port.name]))
        for axis, (wanted, size) in enumerate(zip(sizes, fixed.shape or (), strict=False)):
            if wanted not in (None, size) and not port.is_a_weight:
                raise VerificationError(
                    f"axis {axis} of {port.name!r} was to be fixed at {wanted}, and is {size!r} in "
                    "the parts"
                )


def _meant(name: str, symbols: set[str]) -> list[str]:
    """Return the dimensions that `name` selects: itself, or else all that start with it."""
    return [name] if name in symbols else [each for each in symbols if each.startswith(name)]


def _check_each_role(recorded: Roles, found: Roles) -> None:
    """Check each recorded role against what was found, field by field.

    A field that was not found is no fault. That happens without a library of custom operators.
    """
    pairs = zip(
        [*recorded.inputs, *recorded.outputs], [*found.inputs, *found.outputs], strict=False
    )
    for claimed, actual in pairs:
        for field in _OF_A_ROLE:
            said, shown = getattr(claimed, field), getattr(actual, field)
            if shown not in (said, None, DATA):
                _false(f"the {field} of {claimed.name!r} is {said!r}, and it is {shown!r}")


def _names(ports: Sequence[Port]) -> set[str]:
    return {port.name for port in ports}


def _false(claim: str) -> NoReturn:
    raise VerificationError(f"the manifest says that {claim}")
