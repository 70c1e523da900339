"""`split_to_folder`: from a model to a verified parts folder, top to bottom."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ..errors import InputError, VerificationError
from ..export.genai import pipeline_files
from ..folder.manifest import FolderPath, Manifest, real_path
from ..folder.publish import Destination, check_writable
from ..graph.interface import input_ports
from ..graph.types import loosened
from ..graph.value_type import ValueType
from ..model.companions import own_files
from ..model.contexts import check_context_files
from ..model.folder import GENAI_CONFIG, ModelFolder
from ..model.model import Model
from ..model.payload import FileRange, InMemory, Payload
from ..model.read import ModelSource, is_unloaded, read_to_split
from ..model.stream import write_files
from ..model.write import ExternalData
from ..ort.feeds import FeedSource
from ..ort.sessions import Libraries
from ..parts.build import build_parts
from ..parts.describe import describe, encode_parts
from ..plan.candidate import Candidate
from ..plan.goal import Balance, CutPoints, Names, Size, Strategy, make_goal
from ..plan.timing_loop import save_new_profile
from ..probe.workload import Providers, Workload
from ..progress import phase
from ..report.plan import Plan
from ..report.summary import summarise
from ..verify.checker import verify_new
from ..verify.declarations import Contradicted
from ..verify.verdict import Verification
from .plan import plan_model


@dataclass(frozen=True)
class SplitResult:
    """What `split_to_folder` planned, wrote and found."""

    plan: Plan
    files: list[Path]
    """All that was written: each part's files, any tokenizer and configs, then the manifest."""
    verification: Verification | None
    """None if it was turned off."""


def split_to_folder(
    model: ModelSource,
    folder: FolderPath,
    n_parts: int | None = None,
    cut_points: CutPoints | None = None,
    *,
    force: bool = False,
    verify: bool = True,
    strategy: Strategy = "auto",
    balance: Balance = "size",
    speeds: Iterable[float] | None = None,
    max_size: Size | None = None,
    max_memory: Size | Iterable[Size] | None = None,
    profile: str | os.PathLike[str] | None = None,
    slice: bool = False,
    dedupe: bool = False,
    strip: bool = False,
    relay: bool = False,
    external_data: ExternalData = "auto",
    inputs: FeedSource | None = None,
    dims: Mapping[str, int] | None = None,
    providers: Providers | None = None,
    custom_ops: Libraries | None = None,
    bandwidth: Size | Iterable[Size] | None = None,
    fill: bool = False,
    fix_dims: bool = False,
    roles: Mapping[str, str] | None = None,
    unsupported: Names | None = None,
    supported: Names | None = None,
    max_parts: int | None = None,
    bare: bool = False,
) -> SplitResult:
    """Split a model of any size into `folder`, with the options of `plan_split`.

    A model that is a folder, or a file in a model's repository, takes its tokenizer and configs
    along unless it is `bare`. The output appears whole or not at all. Parts that fail verification
    raise VerificationError, and are not kept. `force` replaces an earlier output.
    """
    source = read_to_split(model, bare)
    if unloaded := [item.proto for item in source.weights if is_unloaded(item.proto)]:
        raise InputError(
            f"{len(unloaded)} weights of the ModelProto are in external data that was not loaded. "
            "Pass the model's path instead."
        )
    check_context_files(source)
    source = _without_files_already_in(Path(folder), source)
    destination = Destination(Path(folder), "folder", force, source.files)
    goal = make_goal(
        n_parts,
        cut_points,
        strategy=strategy,
        balance=balance,
        speeds=speeds,
        max_size=max_size,
        max_memory=max_memory,
        profile=profile,
        slice=slice,
        dedupe=dedupe,
        strip=strip,
        relay=relay,
        external_data=external_data,
        bandwidth=bandwidth,
        fill=fill,
        fix_dims=fix_dims,
        unsupported=unsupported,
        supported=supported,
        max_parts=max_parts,
    )
    workload = Workload.of(input_ports(source), inputs, dims, providers, custom_ops, roles)
    if goal.profile and not goal.profile.exists():
        check_writable(goal.profile, Path(folder))
    original, chosen, origin = plan_model(source, goal, workload)
    check = partial(verify_new, source=original, workload=workload, goal=goal) if verify else None
    types = chosen.analysis.types
    while True:
        try:
            manifest, verification = _write(chosen, types, origin, destination, check)
            break
        except Contradicted as found:
            chosen, types = _loosen(chosen, types, found)
    save_new_profile(chosen, workload)
    return SplitResult(
        summarise(chosen), [Path(folder, name) for name in manifest.files], verification
    )


def _write(
    chosen: Candidate,
    types: Mapping[str, ValueType],
    origin: ModelFolder | None,
    destination: Destination,
    check: Callable[[Path, Manifest], tuple[Verification, Manifest]] | None,
) -> tuple[Manifest, Verification | None]:
    with phase("build parts"):
        parts = build_parts(chosen.partition, types)
        encoded = encode_parts(parts, chosen.goal.external_data)
        lean = bool(chosen.goal.max_memory)
        manifest = describe(chosen.partition, parts, encoded, chosen.rewrites, lean)
    companions = _companions(origin, manifest) if origin else {}
    editable = [name for name in companions if origin and name in origin.companions]
    manifest = replace(manifest, extra_files=list(companions), editable=editable)
    verification = None
    files = {name: data for part in encoded for name, data in part.files.items()} | companions
    with destination.staged(manifest.files, sum(data.size for data in files.values())) as staging:
        write_files(staging, files)
        if check:
            verification, manifest = check(staging, manifest)
            if verification.failed:
                raise VerificationError(
                    f"the parts differ from the model, so they were not kept.{_advice(manifest)}\n"
                    f"{verification}"
                )
        manifest.write(staging)
    return manifest, verification


def _without_files_already_in(output: Path, source: Model) -> Model:
    """The parts of a file may go into its own folder, or any other that has such files already."""
    contexts = source.context_files.items()
    elsewhere = {name: file for name, file in contexts if real_path(output / name) != file.path}
    folder, present = source.folder, {path.name for path in own_files(output)}
    for name, path in folder.companions.items() if folder and folder.is_implied else ():
        top = name.partition("/")[0]
        if (
            folder
            and top in present
            and (os.path.lexists(output / name) or (output / top).is_file())
        ):
            is_in_place = real_path(output / name) == real_path(path) and name != GENAI_CONFIG
            folder = folder.without(name, None if is_in_place else "their folder has one already")
    return replace(source, folder=folder, context_files=elsewhere)


def _companions(origin: ModelFolder, manifest: Manifest) -> dict[str, Payload]:
    others = (name for name in origin.companions if name not in manifest.part_files)
    files: dict[str, Payload] = {name: FileRange.of(origin.companions[name]) for name in others}
    if origin.genai_config:
        made = pipeline_files(origin.genai_config, manifest)
        files |= {name: InMemory(data) for name, data in made.items()}
    return files


def _advice(manifest: Manifest) -> str:
    crossing = (
        port for part in manifest.parts for port in part.inputs if port.from_part is not None
    )
    if half := next((port.name for port in crossing if port.type == "tensor(float16)"), None):
        return (
            f" A cut stores {half!r} as float16, where it may overflow, while the CPU would have "
            "kept it in float32: try another cut."
        )
    return ""


def _loosen(
    chosen: Candidate, types: Mapping[str, ValueType], found: Contradicted
) -> tuple[Candidate, dict[str, ValueType]]:
    crossing = {name for contents in chosen.partition.contents for name in contents.boundary}
    what = "sizes" if found.rank_holds else "rank"
    note = f"A run contradicted the inferred {what} of {found.name!r}, so no part declares that."
    types = loosened(chosen.analysis.flow, types, found.name, found.rank_holds, crossing)
    return replace(chosen, notes=(*chosen.notes, note)), types
