"""Opening each part of a folder on its device."""

from collections.abc import Sequence
from contextlib import ExitStack

from ..arguments import listed, option, whole_number
from ..errors import InputError
from ..folder.manifest import FolderPath, Manifest, open_folder, part_path
from ..limits import MAX_THREADS
from ..ort.devices import DeviceSpec, parse_device, require
from ..ort.sessions import Libraries, Settings, library_paths
from ..ort.stage import AnyStage, Stage
from ..units import plural
from .chain import Chain

Devices = DeviceSpec | Sequence[DeviceSpec]


def open_chain(
    location: FolderPath,
    devices: Devices | None,
    threads: int | None,
    custom_ops: Libraries | None = None,
    ray: str | None = None,
) -> Chain:
    folder, manifest = open_folder(location)
    specs = one_for_each_part(manifest, devices)
    threads = (
        None if threads is None else whole_number(option("threads"), threads, most=MAX_THREADS)
    )
    settings = Settings(threads=threads, custom_ops=library_paths(custom_ops))
    if ray is not None:
        from .remote import open_remote_stages

        return Chain(manifest, open_remote_stages(ray, folder, manifest, specs, settings))
    parsed = [parse_device(spec) for spec in specs]
    for device in parsed:
        require(device)
    stages: list[AnyStage] = []
    with ExitStack() as on_failure:
        for entry, device in zip(manifest.parts, parsed, strict=True):
            path = part_path(folder, entry)
            own = entry.settings(settings)
            stages.append(Stage(path, entry.files[0], device, own, entry.shape_only_inputs))
            on_failure.callback(stages[-1].close)
        on_failure.pop_all()
    return Chain(manifest, stages)


def one_for_each_part(manifest: Manifest, devices: Devices | None) -> list[DeviceSpec]:
    """With fewer devices than parts, neighbouring parts share one."""
    if devices is None:
        return [part.device or "cpu" for part in manifest.parts]
    is_pair = isinstance(devices, tuple) and len(devices) == 2 and isinstance(devices[1], dict)
    specs = listed("devices", [devices] if isinstance(devices, str) or is_pair else devices)
    count = len(manifest.parts)
    if not 0 < len(specs) <= count:
        raise InputError(
            f"{plural(len(specs), 'device')} given for {plural(count, 'part')}. "
            "Give one for each part, or fewer for them to share."
        )
    return [specs[index * len(specs) // count] for index in range(count)]
