"""Checking what a manifest, the parts' ports and genai's files claim, since others rely on it.

Each check raises VerificationError if a claim is false.
"""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from ..errors import RunError, VerificationError
from ..folder.manifest import Manifest, PartEntry, Skeleton
from ..folder.paths import real_path
from ..inputs.plain_steps import empty_shape
from ..inputs.roles import DATA, Roles
from ..model.files.companions import GENAI_CONFIG, POSITIONS_STAGE
from ..model.files.model import Model, every_node, names_read, weight_name
from ..model.graph.operators import SHAPE_READERS
from ..ort.devices import CPU
from ..ort.feeds import Feeds
from ..ort.sessions import Settings
from ..ort.stage import Stage
from ..ort.values import Port, Values, element_of, numpy_type, shape_of
from ..split.cuts.unsupported import Unsupported
from ..split.parts.stored import read_part
from ..split.rewrite.fix_dims import FixDims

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


class Contradicted(Exception):
    """A tensor that crosses a cut with another shape than is declared for it."""

    def __init__(self, name: str, rank_holds: bool) -> None:
        super().__init__(name)
        self.name, self.rank_holds = name, rank_holds


def check_declarations(manifest: Manifest, index: int, feeds: Feeds, inputs: Values) -> None:
    """Raise Contradicted if a tensor that part `index` gets from another is not as declared.

    `feeds` is the sample, and `inputs` what the part is about to read. An axis that shares its
    name with an axis of the model's inputs must have that axis's size in the sample.
    """
    named_sizes = defaultdict(set)
    for port in manifest.inputs:
        if port.shape and port.name in feeds:
            for dim, size in zip(port.shape, shape_of(feeds[port.name]), strict=True):
                named_sizes[dim].add(size)
    given = {port.name for port in manifest.inputs}
    for port in manifest.parts[index].inputs:
        if port.shape is None or port.name in given:
            continue
        shape = shape_of(inputs[port.name])
        if len(shape) != len(port.shape):
            raise Contradicted(port.name, rank_holds=False)
        for dim, size in zip(port.shape, shape, strict=True):
            declared = named_sizes.get(dim, {size}) if isinstance(dim, str) else {dim}
            if dim is not None and declared != {size}:
                raise Contradicted(port.name, rank_holds=True)


def check_genai_files(folder: Path, manifest: Manifest) -> None:
    """Raise VerificationError unless genai's config chains the parts, after any positions' model.

    The rest of the config is the user's to tune. A file that is missing is reported elsewhere.
    """
    if GENAI_CONFIG not in manifest.extra_files or not (folder / GENAI_CONFIG).is_file():
        return
    try:
        (pipeline,) = json.loads((folder / GENAI_CONFIG).read_bytes())["model"]["decoder"][
            "pipeline"
        ]
        stages = [(s["filename"], s["inputs"], s["outputs"]) for s in pipeline.values()]
        if POSITIONS_STAGE in manifest.extra_files:
            name, (plain,), (repeated,) = stages.pop(0)
            if name != POSITIONS_STAGE:
                raise ValueError
            _check_positions(folder, manifest, plain, repeated)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        stages = []
    parts = [
        (part.files[0], [port.name for port in part.inputs], [port.name for port in part.outputs])
        for part in manifest.parts
    ]
    if stages != parts:
        raise VerificationError(f"the pipeline in {GENAI_CONFIG!r} does not chain these parts")


def _check_positions(folder: Path, manifest: Manifest, plain: str, repeated: Any) -> None:
    """Raise VerificationError unless the positions' model repeats its input along a first axis."""
    port = {port.name: port for port in manifest.inputs}[repeated]
    count = next((size for size in (port.shape or ())[:1] if isinstance(size, int)), 3)
    positions = np.arange(10, dtype=numpy_type(element_of(port.type) or "")).reshape(2, 5)
    try:
        path, settings = folder / POSITIONS_STAGE, Settings(exact=True, threads=1)
        with closing(Stage(path, repr(POSITIONS_STAGE), CPU, settings)) as stage:
            made = stage.run_to_host({plain: positions}).get(repeated, ())
    except RunError as error:
        raise VerificationError(str(error)) from error
    if not np.array_equal(made, [positions] * count):
        raise VerificationError(f"{POSITIONS_STAGE!r} does not repeat each token's position")
