"""Opening each part of a folder on its device."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from ..arguments import listed, option, whole_number
from ..errors import MAX_THREADS, InputError, InputTypeError
from ..folder.checksums import checked_meanwhile, checksums_for
from ..folder.manifest import Manifest, part_halves, part_source
from ..ort.devices import Devices, DeviceSpec, is_a_cpu, listed_devices, parse_device, require
from ..ort.sessions import Libraries, Settings, library_paths
from ..ort.stage import Stage
from ..progress import note
from ..units import plural
from .chain import Chain

T = TypeVar("T")
Threads = int | Sequence[int]


def open_chain(
    folder: Path,
    manifest: Manifest,
    devices: Devices | None,
    threads: Threads | None,
    custom_ops: Libraries | None = None,
    ray: str | None = None,
    session_options: Callable[[Any], object] | None = None,
) -> Chain:
    """Open every part of a folder on its device, in this process or on the Ray cluster `ray`."""
    if not (session_options is None or callable(session_options)):
        raise InputTypeError("session_options is a function that changes a stage's SessionOptions.")
    specs = one_for_each_part(manifest, devices)
    note(f"the parts are opened on {', '.join(map(str, specs))}")
    if ray is not None:
        settings = _settings(manifest, threads, custom_ops, session_options)
        from .ray_stages import open_remote_stages

        return Chain(manifest, open_remote_stages(ray, folder, manifest, specs, settings))
    openers = stage_openers(folder, manifest, devices, threads, custom_ops, session_options)
    return Chain(manifest, open_all(openers))


def open_all(openers: Iterable[Callable[[], Stage]]) -> list[Stage]:
    """Open every stage. If one fails, close those that are already open."""
    with ExitStack() as on_failure:
        stages = [on_failure.enter_context(closing(open_stage())) for open_stage in openers]
        on_failure.pop_all()
    return stages


def stage_openers(
    folder: Path,
    manifest: Manifest,
    devices: Devices | None,
    threads: Threads | None,
    custom_ops: Libraries | None,
    session_options: Callable[[Any], object] | None = None,
) -> list[Callable[[], Stage]]:
    """Return a function for each part that opens it, and compares it with its checksums.

    That every device and file is there is checked first.
    """
    parsed = [parse_device(spec) for spec in one_for_each_part(manifest, devices)]
    settings = _settings(manifest, threads, custom_ops, session_options)
    for device in parsed:
        require(device)
    sources = [part_source(folder, part) for part in manifest.parts]

    def open_stage(index: int) -> Stage:
        part, halves = manifest.parts[index], part_halves(manifest.parts, index)
        with ExitStack() as on_damage:
            with checked_meanwhile(folder, checksums_for(manifest, part.files)):
                own = parsed[index], settings[index], part.shape_only_inputs, halves
                stage = on_damage.enter_context(closing(Stage(sources[index], part.files[0], *own)))
            on_damage.pop_all()
        return stage

    return [partial(open_stage, index) for index in range(len(sources))]


def _settings(
    manifest: Manifest,
    threads: Threads | None,
    custom_ops: Libraries | None,
    session_options: Callable[[Any], object] | None,
) -> list[Settings]:
    common = Settings(custom_ops=library_paths(custom_ops), customise=session_options)
    counts = zip(manifest.parts, threads_for_each_part(manifest, threads), strict=True)
    return [part.settings(replace(common, threads=count)) for part, count in counts]


def one_for_each_part(manifest: Manifest, devices: Devices | None) -> list[DeviceSpec]:
    """Return each part's device, from the caller's `devices` or else from the manifest.

    Neighbours share a device if there are fewer than parts. A `cpu_only` part always gets a CPU.
    """
    if devices is None:
        return [part.device or "cpu" for part in manifest.parts]
    specs = listed_devices(devices)
    count, placed = len(manifest.parts), len(manifest.placed_parts)
    if len(specs) == count > placed:  # on Ray, a CPU part may be given its node
        pairs = zip(specs, manifest.parts, strict=True)
        return [spec if is_a_cpu(spec) or not part.cpu_only else "cpu" for spec, part in pairs]
    if not 0 < len(specs) <= max(placed, 1):
        others = "" if placed == count else " that need not be on the CPU"
        raise InputError(
            f"{plural(len(specs), 'device')} given for {plural(placed, 'part')}{others}. "
            "Give one for each part, or fewer for them to share."
        )
    return [spec or "cpu" for spec in shared_out(specs, manifest)]


def is_on_cpus(manifest: Manifest, devices: Devices | None) -> bool:
    return all(map(is_a_cpu, one_for_each_part(manifest, devices)))


def shared_out(devices: Sequence[T], manifest: Manifest) -> list[T | None]:
    """Return each part's device, or None if it is `cpu_only`. Neighbours may have to share one."""
    placed = manifest.placed_parts
    dealt = {index: devices[k * len(devices) // len(placed)] for k, index in enumerate(placed)}
    return [dealt.get(index) for index in range(len(manifest.parts))]


def threads_for_each_part(manifest: Manifest, threads: Threads | None) -> list[int | None]:
    """Check the caller's `threads`, and return each part's number, or None for the default."""
    parts = len(manifest.parts)
    if threads is None:
        return [None] * parts
    several = isinstance(threads, Iterable) and not isinstance(threads, str)
    counts = listed("threads", threads) if several else [threads] * parts
    if len(counts) != parts:
        raise InputError(
            f"{option('threads')} has {plural(len(counts), 'number')} for {plural(parts, 'part')}. "
            "Give one for all, or one for each."
        )
    return [whole_number(option("threads"), count, most=MAX_THREADS) for count in counts]
