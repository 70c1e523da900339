"""`compare_folders`: which converted part lost the accuracy."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..errors import InputError
from ..folder.manifest import NAME, FolderPath, Manifest, PartEntry, open_folder
from ..inputs.roles import Roles
from ..model.files.model import Model
from ..model.files.read import read_file
from ..model.files.write import encode_mapped
from ..model.graph.flow import Flow
from ..ort.devices import Devices, parse_device, require
from ..ort.feeds import Feeds, FeedSource
from ..ort.sessions import Libraries, Settings
from ..ort.stage import Stage
from ..progress import showing_progress
from ..report.comparison import ComparedPart, Comparison
from ..run.in_turn import Samples, run_in_turn, waiting_room
from ..run.placement import one_for_each_part
from ..split.parts.merging import graph_of_parts, roles_from_parts
from ..split.parts.stored import StoredParts, edited_entry
from ..split.probe.workload import Workload
from ..verify.accuracy import Accuracy, Side, check_convertible
from ..verify.runs import has_random_nodes, needs_seeds, seeded


def compare_folders(
    folder: FolderPath,
    edited: FolderPath,
    *,
    inputs: FeedSource | None = None,
    dims: Mapping[str, int] | None = None,
    devices: Devices | None = None,
    custom_ops: Libraries | None = None,
    progress: bool = False,
) -> Comparison:
    """Measure the accuracy that each part has lost, in a copy where some were converted.

    Both sides run in default sessions, one part at a time. A boundary that has become float16 is
    converted on the way in and out. This reports errors, and does not judge them.

    Args:
        folder: The parts as onnxsplit wrote them. They run on the CPU.
        edited: A folder with a file of the same name for each part.
        inputs: One sample or a folder of them, as for `run_folder`. By default one is made up.
        dims: Instead of `inputs`, sizes for the named dimensions of the made-up sample.
        devices: Where the edited parts run, as for `Pipeline`. The default is the CPU.
        custom_ops: Libraries of custom operators.
        progress: Show each phase on stderr.

    Returns:
        The errors of each part, and which is the worst.

    Raises:
        InputError: An edited part has other inputs or outputs, or a quantised boundary; or
            `folder` is itself edited.
        DeviceError: A device is not there.
        RunError: A part cannot be loaded, or fails on a sample.

    Example:
        >>> import shutil, onnxsplit
        >>> _ = onnxsplit.split_to_folder(onnxsplit.demo_model(), "parts", 2, verify=False)
        >>> copy = shutil.copytree("parts", "copy")
        >>> [part.alone for part in onnxsplit.compare_folders("parts", copy).parts]
        [0.0, 0.0]
    """
    with showing_progress(progress):
        folder, manifest = open_folder(folder)
        workload = Workload.of(manifest.inputs, inputs, dims, None, custom_ops)
        originals = _as_written(folder, manifest)
        home, entries, models = _read_edited(manifest, Path(edited))
        settings = Settings(custom_ops=workload.custom_ops)
        original_side = _side(folder, manifest, originals, "cpu", settings)
        edited_side = _side(
            home, replace(manifest, parts=entries), models, devices or "cpu", settings
        )
        roles = manifest.current_roles or roles_from_parts(folder, manifest, {})
        samples = Samples(
            _made_up(folder, manifest, roles, workload, original_side) if inputs is None else inputs
        )
        with waiting_room(samples) as waiting:
            samples.load_into(waiting, manifest.inputs, roles)
            found = Accuracy(manifest, roles, samples.names, waiting)
            found.measure(original_side, edited_side)
        errors = zip(entries, found.alone, found.chained, found.at_outputs, strict=True)
        parts = tuple(
            ComparedPart(
                entry.files[0], a.share, a.decibels, c.share, c.decibels, o.share, o.decibels
            )
            for entry, a, c, o in errors
        )
        whole, causes = found.whole, zip(found.alone, found.at_outputs, strict=True)
        notes = tuple(
            f"With part {index} edited, {cause}, which counts as an infinite error."
            for index, (alone, at_outputs) in enumerate(causes)
            if (cause := alone.cause or at_outputs.cause)
        )
        return Comparison(
            parts, whole.share, whole.decibels, len(samples.names), inputs is None, notes
        )


def _as_written(folder: Path, manifest: Manifest) -> list[Model]:
    """Read the original parts, or raise InputError if they are not as onnxsplit wrote them."""
    stored = StoredParts(folder, manifest, allow_edited=True)
    if changed := [part.files[0] for part in stored.manifest.parts if part.edited]:
        raise InputError(
            f"{changed[0]!r} in {str(folder)!r} is edited or damaged. Name first the parts as they "
            "were written, and then the edited copy."
        )
    return stored.models


def _read_edited(manifest: Manifest, home: Path) -> tuple[Path, list[PartEntry], list[Model]]:
    """Read the edited parts, and check that each can stand for its original.

    An export has its own manifest, which says where its files are. A plain folder needs none.
    """
    if not home.is_dir():
        raise InputError(f"{str(home)!r} is not a folder. Give an edited copy of the parts.")
    listed = manifest.parts
    if (home / NAME).exists():
        listed = open_folder(home)[1].parts
    if len(listed) != len(manifest.parts):
        raise InputError(
            f"{str(home)!r} has {len(listed)} parts, and the original {len(manifest.parts)}. "
            "Give an edited copy of the same split."
        )
    entries, models = [], []
    for original, name in zip(manifest.parts, (part.files[0] for part in listed), strict=True):
        if not (home / name).is_file():
            raise InputError(
                f"{name!r} is missing from {str(home)!r}. Copy the whole parts folder, and save "
                "each converted part under its own name."
            )
        models.append(read_file(home / name))
        entry = edited_entry(home, replace(original, files=[name]), models[-1])
        entries.append(replace(entry, prepack=original.prepack))
        check_convertible(original, entry)
    return home, entries, models


def _side(
    folder: Path, manifest: Manifest, models: Sequence[Model], devices: Devices, settings: Settings
) -> Side:
    """Prepare to open some parts on their devices, with fixed seeds for their random nodes."""
    openers = []
    specs = one_for_each_part(manifest, devices)
    for entry, model, device in zip(manifest.parts, models, map(parse_device, specs), strict=True):
        require(device)
        path = folder / entry.files[0]
        source = encode_mapped(seeded(model)) if needs_seeds(model) else path
        openers.append(partial(Stage, source, str(path), device, entry.settings(settings)))
    return Side(manifest.parts, openers, [has_random_nodes(model) for model in models])


def _made_up(
    folder: Path, manifest: Manifest, roles: Roles, workload: Workload, side: Side
) -> Feeds:
    """Return a sample that the original parts accept."""

    def run(feeds: Feeds) -> None:
        run_in_turn(manifest, side.openers, [""], {"": dict(feeds)})

    return workload.sampler(Flow(graph_of_parts(folder, manifest)), roles).first_accepted(run)[0]
