"""`run_folder`: some samples through the parts, with their outputs and each part's feeds saved."""

import os
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, overload

from ..arguments import option
from ..errors import InputError, RunError
from ..folder.checksums import checksums_for, checksums_of
from ..folder.manifest import FolderPath, Manifest, part_names, source_of
from ..folder.paths import real_path
from ..folder.publish import check_result_file, file_in_the_way, not_ours, staged_files, whole_file
from ..ort.devices import Devices
from ..ort.feeds import FeedSource
from ..ort.sessions import Libraries
from ..ort.values import Values, element_of, numpy_lacks
from ..progress import phase, showing_progress
from ..run.in_turn import Samples, Waiting, on_sample, run_in_turn, waiting_room
from ..run.placement import Threads, stage_openers
from ..standalone import MARK, RAW_TYPES, mark_of, save
from .opening import open_to_run
from .pipeline import Pipeline

if TYPE_CHECKING:
    from typing_extensions import Unpack

Watch = Callable[[int, str, Values], None]


class _Placement(TypedDict, total=False):
    """The options of `run_folder` that do not change what it returns."""

    devices: Devices | None
    threads: Threads | None
    micro_batch: int | None
    custom_ops: Libraries | None
    ray: str | None
    force: bool
    progress: bool


@overload
def run_folder(
    folder: FolderPath,
    inputs: FeedSource,
    output: None = ...,
    *,
    boundaries: None = ...,
    **options: "Unpack[_Placement]",
) -> Values: ...
@overload
def run_folder(
    folder: FolderPath,
    inputs: FeedSource,
    output: FolderPath | None = ...,
    *,
    boundaries: FolderPath | None = ...,
    **options: "Unpack[_Placement]",
) -> list[Path]: ...
def run_folder(
    folder: FolderPath,
    inputs: FeedSource,
    output: FolderPath | None = None,
    *,
    boundaries: FolderPath | None = None,
    devices: Devices | None = None,
    threads: Threads | None = None,
    micro_batch: int | None = None,
    custom_ops: Libraries | None = None,
    ray: str | None = None,
    force: bool = False,
    progress: bool = False,
) -> Values | list[Path]:
    """Run samples through the parts, with only one part loaded at a time.

    A model that is larger than the device runs this way, as long as each part fits. Nothing is
    written unless every sample has run.

    Args:
        folder: The parts folder.
        inputs: One sample or many. One is a dict of arrays, an ``.npz``, an ``.npy`` or an ONNX
            ``test_data_set`` folder. Many are a folder of ``.npz`` files.
        output: The ``.npz`` for one sample's outputs, or the folder for those of many.
        boundaries: A folder in which to write ``part-NN/SAMPLE.npz``, with exactly the feeds of
            that part for that sample. A quantiser takes those as calibration data. The samples of
            any other split are removed from it.
        devices: Where the parts run, as for `Pipeline`.
        threads: The threads of all parts, or of each.
        micro_batch: Divide each batch as `Pipeline` does. All parts are then loaded at once.
        custom_ops: Libraries of custom operators.
        ray: The address of a Ray cluster to run on. All parts are then loaded at once.
        force: Replace files that do not show that onnxsplit wrote them.
        progress: Show each phase on stderr.

    Returns:
        The paths that were written, if `output` or `boundaries` is given. Otherwise the outputs by
        name or, for a folder of samples, a dict of those by the samples' names.

    Raises:
        InputError: A part is damaged, a sample does not fit the model, or a file is in the way.
        DeviceError: A device is not there.
        RunError: A part cannot be loaded, or fails on a sample.

    Example:
        >>> import numpy as np, onnxsplit
        >>> _ = onnxsplit.split_to_folder(onnxsplit.demo_model(), "parts", 4, verify=False)
        >>> ids = np.array([[5, 17, 3]])
        >>> feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        >>> onnxsplit.run_folder("parts", feeds)["logits"].shape
        (1, 3, 1000)
    """
    with showing_progress(progress), ExitStack() as stack:
        folder, manifest = parts = open_to_run(folder)
        samples = Samples(inputs)
        targets = _Targets(folder, manifest, samples, output, boundaries, force)
        save_outputs, watch, scratch = stack.enter_context(targets.staged())
        waiting = stack.enter_context(waiting_room(samples, scratch))
        samples.load_into(waiting, manifest.inputs, parts.roles({}))
        if micro_batch is None and ray is None:
            openers = stage_openers(folder, manifest, devices, threads, custom_ops)
            run_in_turn(manifest, openers, samples.names, waiting, watch)
        else:
            options: dict[str, Any] = {"micro_batch": micro_batch, "custom_ops": custom_ops}
            with Pipeline(parts, devices, threads, ray=ray, **options) as pipe:
                _run_in_pipeline(pipe, manifest, samples.names, waiting, watch)
        results = {}
        for sample in samples.names:
            values = waiting[sample]
            outputs = {port.name: values[port.name] for port in manifest.outputs}
            if output is not None:
                save_outputs(sample, outputs)
            elif boundaries is None:
                results[sample] = outputs
    return targets.paths or (results if samples.is_a_folder else results[samples.names[0]])


def _run_in_pipeline(
    pipe: Pipeline,
    manifest: Manifest,
    samples: Sequence[str],
    waiting: Waiting,
    watch: Watch | None,
) -> None:
    """Do what `run_in_turn` does, with all parts open."""
    parts = manifest.parts if watch else []
    crossing = [port for part in parts for port in part.inputs if port.from_part is not None]
    wanted = list({port.name: None for port in (*manifest.outputs, *crossing)})
    with phase("run", len(samples), "sample") as advance:
        for sample in samples:
            feeds = waiting[sample]
            try:
                values = feeds | dict(zip(wanted, pipe.run(wanted, feeds), strict=True))
            except RunError as error:
                raise on_sample(error, sample, samples) from error
            for index, part in enumerate(parts):
                fed = {port.name: values[port.name] for port in part.inputs if port.name in values}
                if watch:
                    watch(index, sample, fed)
            waiting[sample] = values
            advance(1)


class _Targets:
    """The files that a run is to write. Making this checks that none would destroy anything."""

    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        samples: Samples,
        output: FolderPath | None,
        boundaries: FolderPath | None,
        force: bool,
    ) -> None:
        self._output = None if output is None else Path(output)
        self._boundaries = None if boundaries is None else Path(boundaries)
        self._samples = samples
        self._parts = [Path(name).stem for name in part_names(len(manifest.parts))]
        self._in_folders: dict[str, tuple[Path, list[str]]] = {}
        """By the argument that names it, each folder with its files."""
        files = [f"{sample}.npz" for sample in samples.names]
        if self._output and samples.is_a_folder:
            self._in_folders["output"] = self._output, files
        if self._boundaries:
            _check_storable(manifest)
            names = [f"{part}/{file}" for part in self._parts for file in files]
            self._in_folders["boundaries"] = self._boundaries, names
        self.paths = [home / name for home, names in self._in_folders.values() for name in names]
        self._mark = _mark_of_the_split(folder, manifest) if self._boundaries else MARK
        found = self._boundaries.glob("part-*/*.npz") if self._boundaries else ()
        earlier = {path for path in found if path.parent.name.removeprefix("part-").isdecimal()}
        self._stale = sorted(p for p in earlier.difference(self.paths) if mark_of(p) != self._mark)
        """The boundaries of other splits, which would mislead a quantiser."""
        own = [folder / name for name in manifest.files]
        protected = [*samples.files, *_files_of_the_model(folder, manifest, force), *own]
        if not force and (foreign := [path for path in self._stale if not mark_of(path)]):
            raise InputError(
                f"{str(foreign[0])!r} would pass for a sample of these parts. Name another folder, "
                f"or pass {option('force', True)} to remove it."
            )
        _check_replaceable([*self.paths, *self._stale], protected, force)
        if self._output and not samples.is_a_folder:
            check_result_file(
                self._output, mark_of, force, lambda: [*protected, *self.paths], folder
            )
            self.paths.insert(0, self._output)

    @contextmanager
    def staged(self) -> Iterator[tuple[Callable[[str, Values], None], Watch | None, Path | None]]:
        """Yield what saves a sample's outputs, what saves a part's feeds, and a place on disk."""
        with ExitStack() as stack:
            stagings = {}
            for named_by, (home, names) in self._in_folders.items():
                stale = [str(p.relative_to(home)) for p in self._stale if named_by == "boundaries"]
                stagings[named_by] = stack.enter_context(
                    staged_files(home, names, 0, named_by, stale)
                )
            watch = partial(self._save_feeds, stagings["boundaries"]) if self._boundaries else None
            scratch = next(iter(stagings.values()), None)
            yield partial(self._save_outputs, stagings.get("output")), watch, scratch
        for home in {path.parent for path in self._stale}:
            with suppress(OSError):  # unless it is empty
                home.rmdir()

    def _save_outputs(self, staging: Path | None, sample: str, outputs: Values) -> None:
        if staging:
            _save(staging / f"{sample}.npz", outputs, MARK)
        elif self._output:
            with whole_file(self._output) as file:
                save(file, outputs)

    def _save_feeds(self, staging: Path, index: int, sample: str, feeds: Values) -> None:
        given = {name: value for name, value in feeds.items() if value is not None}
        _save(staging / self._parts[index] / f"{sample}.npz", given, self._mark)


def _mark_of_the_split(folder: Path, manifest: Manifest) -> str:
    """Return the mark for a split's boundaries, which differs from that of any other split."""
    names = manifest.part_files
    checksums = checksums_for(manifest, names) or checksums_of(folder, names)
    return f"{MARK} for the split {zlib.crc32(repr(checksums).encode()):08x}"


def _files_of_the_model(folder: Path, manifest: Manifest, force: bool) -> list[Path]:
    """Return the model's file and, where `force` might replace them, its data files."""
    source = source_of(folder, manifest)
    if source and force:
        from ..model.files.read import read_file  # only this needs onnx, which is slow to import

        with suppress(InputError):
            return read_file(source).files
    return [source] if source else []


def _save(path: Path, values: Mapping[str, Any], mark: str) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        save(file, dict(values), mark)


def _check_replaceable(
    paths: Sequence[Path], protected: Sequence[Path | None], force: bool
) -> None:
    """Raise InputError if a path is a folder, a file that is read or, without `force`, not ours."""
    taken = {real_path(path) for path in protected if path}
    for path in paths:
        if blocker := file_in_the_way(path.absolute().parent):
            raise InputError(f"{str(blocker)!r} is a file, and many samples need a folder.")
        if real_path(path) in taken or path.is_dir():
            raise InputError(f"writing {str(path)!r} would destroy it. Name another folder.")
        if os.path.lexists(path) and not (force or mark_of(path)):
            raise not_ours(path)
        taken.add(real_path(path))


def _check_storable(manifest: Manifest) -> None:
    """Raise InputError if a part reads a value that an .npz cannot hold."""
    for index, part in enumerate(manifest.parts):
        for port in part.inputs:
            held = port.type.removeprefix("optional(").replace("))", ")")
            if element_of(held) is None or (numpy_lacks(held) and held not in RAW_TYPES):
                raise InputError(
                    f"an .npz cannot hold {port.name!r}, the {port.type} that part {index} reads. "
                    f"Cut elsewhere, or leave out {option('boundaries')}."
                )
