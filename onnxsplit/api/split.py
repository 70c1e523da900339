"""`split_to_folder`: from a model to a verified parts folder."""

import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from ..errors import InputError, VerificationError
from ..export.genai import pipeline_files
from ..folder.manifest import FolderPath, Manifest, path_from
from ..folder.paths import real_path
from ..folder.publish import Destination, check_writable
from ..model.files.companions import GENAI_CONFIG, ModelFolder, own_files
from ..model.files.data_files import check_context_files
from ..model.files.model import Model
from ..model.files.payloads import FileRange, InMemory, Payload, write_files
from ..model.files.read import ModelSource, is_unloaded, read_to_split
from ..model.files.write import ExternalData
from ..model.graph.flow import Flow
from ..model.graph.types import loosened
from ..model.graph.value_type import ValueType
from ..ort.feeds import FeedSource
from ..ort.sessions import Libraries
from ..progress import note, phase, showing_progress
from ..report.summary import Plan, summarise
from ..split.parts.writer import build_parts, describe, encode_parts
from ..split.plan.candidate import Candidate
from ..split.plan.goal import Balance, CutPoints, Names, Size, Strategy, make_goal, options_among
from ..split.plan.timing_loop import save_new_profile
from ..split.probe.workload import EstimateFor, Providers, Workload
from ..verify.checker import verify_new
from ..verify.claims import Contradicted
from ..verify.verdict import Verification
from .plan import plan_model, workload_of

T = TypeVar("T")
Verify = Callable[[Path, Manifest], tuple[Verification, Manifest]]
"""Checks the parts in a folder, and returns their manifest with what it has learnt."""


@dataclass(frozen=True)
class SplitResult:
    """What `split_to_folder` planned, wrote and found.

    Attributes:
        plan: The chosen cuts.
        files: All that was written: each part's files, any tokenizer and configs, and last the
            manifest.
        verification: The verdict, or None if verification was turned off.
    """

    plan: Plan
    files: list[Path]
    verification: Verification | None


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
    estimate_for: EstimateFor | None = None,
    bare: bool = False,
    progress: bool = False,
) -> SplitResult:
    """Split a model of any size into a parts folder, and verify that the parts equal it.

    It takes every option of `plan_split`, where they are described. A model that is a folder, or a
    file in a model's repository, takes its tokenizer and configs along. The output appears whole or
    not at all.

    Args:
        model: The path of an ``.onnx`` file or of a model's folder, or a ``ModelProto``.
        folder: The parts folder to write.
        n_parts: The number of parts.
        cut_points: Instead of `n_parts`, the names at which to cut.
        force: Replace an earlier output in `folder`.
        verify: Compare the parts with the model, byte by byte and in onnxruntime.
        progress: Show each phase on stderr.

    Returns:
        The plan, the files and the verdict.

    Raises:
        InputError: The model cannot be read, an option cannot be used, or `folder` is in the way.
        InfeasibleError: No plan meets the options.
        DeviceError: The balance is by time, and the device to measure on is not there.
        RunError: The balance is by time, and onnxruntime cannot run the model.
        VerificationError: The parts differ from the model. They are not kept.

    Example:
        >>> import onnxsplit
        >>> result = onnxsplit.split_to_folder(onnxsplit.demo_model(), "halves", n_parts=2)
        >>> result.verification.passed
        True
        >>> [path.name for path in result.files]
        ['part-00.onnx', 'part-01.onnx', 'manifest.json']
    """
    options = options_among(locals())
    with showing_progress(progress):
        source = read_to_split(model, bare)
        check_complete(source)
        source = _without_files_already_in(Path(folder), source)
        destination = Destination(Path(folder), "folder", force, source.files)
        goal = make_goal(source, n_parts, cut_points, options)
        workload = workload_of(source, options)
        if goal.profile and not goal.profile.exists():
            check_writable(goal.profile, Path(folder))
        original, chosen, origin = plan_model(source, goal, workload)
        check = partial(verify_new, source=original, workload=workload, goal=goal)
        write = partial(_write, origin, destination, check if verify else None)
        chosen, _, (manifest, verification) = until_borne_out(chosen, write)
        save_new_profile(chosen, workload)
        files = [Path(folder, name) for name in manifest.files]
        return SplitResult(summarise(chosen, origin), files, verification)


def verified_types(
    chosen: Candidate, original: Flow, workload: Workload
) -> Mapping[str, ValueType]:
    """Verify a plan's parts in a temporary folder, and return the types that they may declare.

    Raise VerificationError if they differ from the model, and warn if nothing could be proven.
    """
    try:
        check_complete(original.model)
    except InputError as error:
        warnings.warn(f"NOT VERIFIED: {error}", stacklevel=4)
        return chosen.analysis.types
    check = partial(verify_new, source=original, workload=workload, goal=chosen.goal)
    with tempfile.TemporaryDirectory(prefix="onnxsplit-", ignore_cleanup_errors=True) as scratch:
        destination = Destination(Path(scratch, "parts"), "folder", force=False)
        write = partial(_write, None, destination, check)
        _, types, (_, verification) = until_borne_out(chosen, write)
    if not verification:
        warnings.warn(str(verification), stacklevel=4)
    return types


def check_complete(source: Model) -> None:
    """Refuse a model whose weights or compiled code cannot be found, and so cannot be copied."""
    if unloaded := [item.proto for item in source.weights if is_unloaded(item.proto)]:
        raise InputError(
            f"{len(unloaded)} weights of the ModelProto are in external data that was not loaded. "
            "Pass the model's path instead."
        )
    check_context_files(source)


def until_borne_out(
    chosen: Candidate, make: Callable[[Candidate, Mapping[str, ValueType]], T]
) -> tuple[Candidate, Mapping[str, ValueType], T]:
    """Make the parts, and again without each declared shape that verification contradicts.

    A boundary tensor can lose its sizes and then its rank, which bounds the number of attempts.
    """
    crossing = {name for contents in chosen.partition.contents for name in contents.boundary}
    types = chosen.analysis.types
    for _ in range(2 * len(crossing) + 1):
        try:
            return chosen, types, make(chosen, types)
        except Contradicted as found:
            name, what = found.name, "sizes" if found.rank_holds else "rank"
            types = loosened(chosen.analysis.flow, types, name, found.rank_holds, crossing)
        remark = f"A run contradicted the inferred {what} of {name!r}, so no part declares that."
        note(remark)
        chosen = replace(chosen, notes=(*chosen.notes, remark))
    raise VerificationError(
        f"runs keep contradicting the shape that is declared for {name!r}, so the parts were not "
        "kept. Try another cut."
    )


def _write(
    origin: ModelFolder | None,
    destination: Destination,
    verify: Verify | None,
    chosen: Candidate,
    types: Mapping[str, ValueType],
) -> tuple[Manifest, Verification | None]:
    """Write the parts to a work folder, verify them there, and then move them into place."""
    with phase("build parts"):
        parts = build_parts(chosen.partition, types)
        encoded = encode_parts(parts, chosen.goal.external_data)
        manifest = describe(chosen.partition, parts, encoded, chosen.rewrites, chosen.is_lean)
    companions = _companions(origin, manifest) if origin else {}
    copied = (
        {n: path for n, path in origin.companions.taken.items() if n in companions}
        if origin
        else {}
    )
    model = chosen.analysis.model
    source = path_from(destination.folder, model.path) if model.path else None
    manifest = replace(manifest, source=source, extra_files=list(companions), editable=list(copied))
    verification = None
    files = {name: data for part in encoded for name, data in part.files.items()} | companions
    with destination.staged(manifest.files, sum(data.size for data in files.values())) as staging:
        write_files(staging, files, [model.path] if model.path else [])
        for name, path in copied.items():
            shutil.copymode(path, staging / name)
            if "/" in name:  # its subfolder must stay ours to move and to remove
                (staging / name).parent.chmod(path.parent.stat().st_mode | 0o700)
        if verify:
            verification, manifest = verify(staging, manifest)
            if verification.failed:
                raise VerificationError(
                    f"the parts differ from the model, so they were not kept.{_advice(manifest)}\n"
                    f"{verification}"
                )
        manifest.write(staging)
    return manifest, verification


def _without_files_already_in(output: Path, source: Model) -> Model:
    """Leave out the files that the output folder has already, as the model's own folder does.

    This applies to compiled code, and to the companions of a model that was named by its file.
    """
    contexts = source.context_files.items()
    elsewhere = {name: file for name, file in contexts if real_path(output / name) != file.path}
    source, folder = replace(source, context_files=elsewhere), source.folder
    if not (folder and folder.is_implied):
        return source
    present = {path.name for path in own_files(output)}
    for name, path in folder.companions.taken.items():
        top = name.partition("/")[0]
        if top in present and (os.path.lexists(output / name) or (output / top).is_file()):
            is_in_place = real_path(output / name) == real_path(path) and name != GENAI_CONFIG
            folder = folder.without(name, None if is_in_place else "their folder has one already")
    return replace(source, folder=folder)


def _companions(origin: ModelFolder, manifest: Manifest) -> dict[str, Payload]:
    """Return the files that go beside the parts, with genai's config adapted to them."""
    taken = origin.companions.taken
    others = (name for name in taken if name not in manifest.part_files)
    files: dict[str, Payload] = {name: FileRange.of(taken[name]) for name in others}
    if origin.genai_config:
        made = pipeline_files(origin.genai_config, manifest)
        files |= {name: InMemory(data) for name, data in made.items()}
    return files


def _advice(manifest: Manifest) -> str:
    """Return a sentence on the likely cause of a failed verification, if one is known."""
    crossing = (
        port for part in manifest.parts for port in part.inputs if port.from_part is not None
    )
    if half := next((port.name for port in crossing if port.type == "tensor(float16)"), None):
        return (
            f" A cut stores {half!r} as float16, where it may overflow, while the CPU would have "
            "kept it in float32: try another cut."
        )
    return ""
