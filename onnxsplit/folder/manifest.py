"""Reading and writing `manifest.json`, which lists a folder's parts and how they are wired.

docs/manifest.rst describes the format.
"""

import json
import os
import posixpath
import sys
import types
from collections.abc import Sequence
from dataclasses import MISSING, asdict, dataclass, field, fields, is_dataclass, replace
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any, get_args, get_origin, get_type_hints

from ..arguments import worded
from ..errors import InputError, InputTypeError
from ..inputs.proofs import Proof
from ..inputs.roles import Roles
from ..ort.sessions import ONE_GPU_KERNELS, InMemoryModel, Settings
from ..ort.values import Port
from ..standalone import FROM_THE_PART, Halves
from .paths import blob_stores, real_path

NAME = "manifest.json"
FORMAT, FORMAT_VERSION = "onnxsplit", 1
ROLES_VERSION = 2
FolderPath = str | os.PathLike[str]

_hints = cache(get_type_hints)


@dataclass(frozen=True)
class PartInput(Port):
    """An input of a part, and where it comes from."""

    from_part: int | None = None
    """The earlier part that emits it; None for an input of the model."""
    shape_only: bool = False
    """Whether the part reads only its shape."""


@dataclass(frozen=True)
class PartEntry:
    """One part: its files, its ports and its place in the model."""

    files: list[str]
    """The .onnx file, then any data file, and the files that its EPContext nodes name."""
    size: int
    inputs: list[PartInput]
    outputs: list[Port]
    nodes: str
    """The indices of its nodes in the rewritten model, as ranges such as `0-2,7`."""
    weights: str
    """The indices of its weights, likewise."""
    device: str | None = None
    lean: bool = False
    """Whether it was planned under a cap on memory, which its session must keep to."""
    prepack: bool = True
    cuda_kernels: list[str] = field(default_factory=lambda: list(ONE_GPU_KERNELS))
    """The CUDA kernels to set its session up for. If nothing is recorded, it may use any."""
    infinities: dict[str, list[str]] = field(default_factory=dict)
    """For each float16 boundary tensor, what may put an infinity in it by right, as a mask does."""
    cpu_only: bool = False
    forced_by: list[str] = field(default_factory=list)
    """The types of its nodes that the accelerator lacks."""
    edited: bool = False
    """Whether another tool has changed it, so that what was proven of it no longer holds."""

    def settings(self, common: Settings) -> Settings:
        """Return the `common` session settings with this part's own."""
        return replace(common, lean=self.lean, prepack=self.prepack, cuda_kernels=self.cuda_kernels)

    @property
    def beside(self) -> list[str]:
        """Its files other than the .onnx file, by their paths relative to that file's folder."""
        home = PurePosixPath(self.files[0]).parent
        return [posixpath.relpath(name, home) for name in self.files[1:]]

    @property
    def shape_only_inputs(self) -> set[str]:
        return {port.name for port in self.inputs if port.shape_only}


@dataclass(frozen=True, kw_only=True)
class Skeleton(PartEntry):
    """A part that is in memory and in no folder, with its weights left in the model's own files.

    No manifest on disk holds one, so that no folder can point a session at other files.
    """

    model: InMemoryModel


@dataclass(frozen=True)
class TypeEntry:
    """A type that a rewrite was made with."""

    name: str
    element: int
    shape: list[int | None] | None


@dataclass(frozen=True)
class RewriteEntry:
    """A rewrite made before the model was cut. Its target, cuts and types are only a record."""

    kind: str
    version: int = 1
    summary: str = ""
    target: str = ""
    cuts: list[int] = field(default_factory=list)
    types: list[TypeEntry] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """All that is needed to run, verify or merge a parts folder."""

    source: str | None = None
    relay: bool = False
    inputs: list[Port]
    outputs: list[Port]
    roles: Roles | None = None
    """The roles of the model's inputs and outputs; None in a folder that predates roles."""
    roles_version: int = 1
    """The version of the rules that found the roles. Those of earlier rules are found anew."""
    proofs: dict[str, Proof] = field(default_factory=dict)
    """The proofs from verification, by way of running. Any other is made at its first use."""
    accelerator_share: float | None = None
    """In a split for an accelerator, the share of the FLOPs in parts that are not `cpu_only`."""
    rewrites: list[RewriteEntry] = field(default_factory=list)
    parts: list[PartEntry]
    extra_files: list[str] = field(default_factory=list)
    """The files that onnxsplit wrote in the folder, besides the parts' and the manifest."""
    editable: list[str] = field(default_factory=list)
    """The extra files that people may tune, and which therefore have no checksum."""
    checksums: dict[str, str] | None = None
    """The checksum of each file. Empty until the files are read; None in an older folder."""

    @property
    def current_roles(self) -> Roles | None:
        """The recorded roles, unless a part has changed or today's rules might find others."""
        return self.roles if self.roles_version == ROLES_VERSION and not self.is_edited else None

    @property
    def placed_parts(self) -> list[int]:
        """The indices of the parts that are given a device, which are those not `cpu_only`."""
        return [index for index, part in enumerate(self.parts) if not part.cpu_only]

    @property
    def cuda_kernels(self) -> set[str]:
        """The CUDA kernels to set a session of the whole model up for."""
        return {kernel for part in self.parts for kernel in part.cuda_kernels}

    @property
    def part_ports(self) -> list[Port]:
        return [port for part in self.parts for port in (*part.inputs, *part.outputs)]

    @property
    def is_edited(self) -> bool:
        return any(part.edited for part in self.parts)

    @property
    def part_files(self) -> list[str]:
        return list({name: None for part in self.parts for name in part.files})

    @property
    def files(self) -> list[str]:
        """All the files that onnxsplit wrote in the folder, with the manifest last."""
        return [*self.part_files, *self.extra_files, NAME]

    @property
    def checksummed_files(self) -> list[str]:
        return [name for name in self.files if name not in (NAME, *self.editable)]

    def encoded(self) -> bytes:
        return encoded({"format": FORMAT, "format_version": FORMAT_VERSION, **asdict(self)})

    def write(self, folder: Path) -> None:
        (folder / NAME).write_bytes(self.encoded())


def encoded(content: dict[str, Any]) -> bytes:
    return (json.dumps(content, indent=1) + "\n").encode()


def open_folder(location: FolderPath) -> tuple[Path, Manifest]:
    """Return a parts folder and its manifest, given the path of either.

    Raise InputError if the manifest is missing, damaged or too new. A part whose files no longer
    have the recorded size is marked as `edited`.
    """
    if not isinstance(location, str | os.PathLike):
        raise InputTypeError(f"a parts folder is a path, not {type(location).__name__}.")
    folder = Path(location).parent if Path(location).name == NAME else Path(location)
    path = folder / NAME
    if not path.is_file():
        fault = f"has no {NAME}" if folder.is_dir() else "is not a folder"
        writer = worded("split_to_folder", "onnxsplit MODEL -n N")
        raise InputError(f"{str(folder)!r} {fault}. Give a folder that `{writer}` wrote.")
    try:
        content = json.loads(path.read_bytes())
        if _parse(dict, content, NAME).get("format") != FORMAT:
            raise ValueError("onnxsplit did not write it")
        version = _parse(int, content.get("format_version"), "format_version")
        if version > FORMAT_VERSION:
            raise InputError(
                f"{str(path)!r} has format version {version}, and this onnxsplit reads up to "
                f"{FORMAT_VERSION}: a newer one wrote it. Upgrade onnxsplit."
            )
        manifest: Manifest = _parse(Manifest, content, "the manifest")
        _check_files(folder, manifest)
        _check_wiring(manifest)
        if manifest.roles:
            manifest.roles.check(manifest.inputs, manifest.outputs)
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{str(path)!r} is damaged: {error}. Restore it, or split the model again."
        ) from error
    parts = [
        replace(part, edited=True) if has_grown_or_shrunk(folder, part) else part
        for part in manifest.parts
    ]
    return folder, replace(manifest, parts=parts)


def has_grown_or_shrunk(folder: Path, part: PartEntry) -> bool:
    """Tell whether a part's size has changed, which shows a conversion without reading the part.

    A part with a missing file does not count. Whatever reads it will report that.
    """
    paths = [folder / name for name in part.files]
    return all(map(os.path.isfile, paths)) and sum(map(os.path.getsize, paths)) != part.size


def is_parts_folder(folder: Path) -> bool:
    """Tell whether a folder has a valid manifest of ours. Other programs use that file name too."""
    try:
        open_folder(folder)
    except (InputError, OSError):
        return False
    return True


def part_halves(parts: Sequence[PartEntry], index: int) -> Halves:
    """Return the float16 tensors that a part gets from earlier parts, and gives to later ones."""

    def received(part: PartEntry) -> dict[str, int]:
        halves = (port for port in part.inputs if port.type == "tensor(float16)")
        return {p.name: p.from_part for p in halves if p.from_part is not None and not p.shape_only}

    sent = {name for part in parts[index + 1 :] for name, k in received(part).items() if k == index}
    sources = {name: parts[index].infinities.get(name, [FROM_THE_PART]) for name in sorted(sent)}
    return Halves(index, received(parts[index]), sources)


def part_names(count: int) -> list[str]:
    """Return the parts' file names, which sort in running order."""
    digits = max(2, len(str(count - 1)))
    return [f"part-{index:0{digits}}.onnx" for index in range(count)]


def part_source(folder: Path, entry: PartEntry) -> Path | InMemoryModel:
    """Return a part's .onnx file or its skeleton. Raise InputError if a file is missing."""
    if isinstance(entry, Skeleton):
        return entry.model
    for name in entry.files:
        if not (folder / name).is_file():
            raise InputError(f"{name!r} is missing from {str(folder)!r}. Copy the whole folder.")
    return folder / entry.files[0]


def to_ranges(indices: list[int]) -> str:
    """Spell [0, 1, 2, 7] as `0-2,7`."""
    spans: list[list[int]] = []
    for index in indices:
        if spans and spans[-1][1] + 1 == index:
            spans[-1][1] = index
        else:
            spans.append([index, index])
    return ",".join(f"{first}-{last}" if last > first else str(first) for first, last in spans)


def from_ranges(text: str) -> list[range]:
    """Read `0-2,7` as a list of ranges. Raise ValueError if the text is not of that form."""
    ends = [span.partition("-") for span in text.split(",") if span]
    ranges = [range(int(first), int(last or first) + 1) for first, _, last in ends]
    if any(span.stop > sys.maxsize for span in ranges):
        raise ValueError(f"no model has the indices {text[:40]!r}")
    return ranges


def _parse(expected: Any, value: Any, where: str) -> Any:
    """Check JSON against a type hint, building the dataclasses that it names, with defaults."""
    if get_origin(expected) is types.UnionType:
        options = get_args(expected)
        fitting = (option for option in options if type(value) is (get_origin(option) or option))
        return _parse(next(fitting, options[0]), value, where)
    if type(value) is not (dict if is_dataclass(expected) else get_origin(expected) or expected):
        raise ValueError(f"{where} is missing or has the wrong type")
    if isinstance(expected, type) and is_dataclass(expected):
        required = {f.name for f in fields(expected) if f.default is f.default_factory is MISSING}
        return expected(
            **{
                name: _parse(hint, value.get(name), repr(name))
                for name, hint in _hints(expected).items()
                if name in value or name in required
            }
        )
    if isinstance(value, dict) and get_args(expected):
        return {key: _parse(get_args(expected)[1], item, repr(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_parse(get_args(expected)[0], item, f"an entry of {where}") for item in value]
    return value


def _check_files(folder: Path, manifest: Manifest) -> None:
    """Raise ValueError if a file that the manifest lists would lie outside the folder."""
    root = real_path(folder)
    # In a model hub's cache, the manifest and the parts are all links to blobs.
    roots = root, real_path(folder / NAME).parent, *blob_stores(root)
    for name in manifest.files:
        relative = PurePosixPath(name)
        plain = relative.parts and ".." not in relative.parts and not relative.is_absolute()
        real = real_path(root / name)
        if not plain or "\\" in name or not any(map(real.is_relative_to, roots)):
            raise ValueError(f"the file {name!r} lies outside its folder")


def _check_wiring(manifest: Manifest) -> None:
    """Raise ValueError unless the parts are well formed and every value has a source."""
    emitted: dict[int | None, set[str]] = {None: {port.name for port in manifest.inputs}}
    if not manifest.parts:
        raise ValueError("it lists no parts")
    for index, part in enumerate(manifest.parts):
        from_ranges(f"{part.nodes},{part.weights}")
        if not part.files:
            raise ValueError(f"part {index} has no file")
        for port in part.inputs:
            if port.name not in emitted.get(port.from_part, ()):
                raise ValueError(f"nothing before part {index} gives its input {port.name!r}")
        emitted[index] = {port.name for port in part.outputs}
    del emitted[None]
    if missing := {port.name for port in manifest.outputs}.difference(*emitted.values()):
        raise ValueError(f"nothing gives {min(missing)!r}")


def path_from(folder: Path, model: Path) -> str:
    """Return the `source` that a folder's manifest is to have: the model's path, relative to it."""
    try:
        return Path(os.path.relpath(real_path(model.parent) / model.name, folder)).as_posix()
    except ValueError:  # it is on another drive
        return model.name


def source_of(folder: Path, manifest: Manifest) -> Path | None:
    """Find the source model where it was, or below the folder's parent if both have moved."""
    if manifest.source is None:
        return None
    source = Path(os.path.normpath(real_path(folder) / manifest.source))
    tails = (Path(*source.parts[start:]) for start in range(1, len(source.parts)))
    moved = (folder.absolute().parent / tail for tail in tails)
    return next((path for path in (source, *moved) if os.path.isfile(path)), None)
