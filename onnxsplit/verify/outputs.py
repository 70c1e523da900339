"""Running a model and its parts on the same inputs, one session in memory at a time."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from ..arguments import option
from ..errors import DeviceError, InfeasibleError, RunError
from ..folder.manifest import Manifest
from ..ort.devices import CPU, Device, require
from ..ort.feeds import Feeds
from ..ort.sessions import InMemoryModel, Settings
from ..ort.stage import Stage, Values
from ..progress import note, phase
from ..runtime.routing import Router
from ..units import plural
from .compare import Inconclusive, Mismatch, largest_error, says_something
from .tolerances import DEVICE_TOLERANCE
from .verdict import Check

Opener = Callable[[], Path | InMemoryModel]
Samples = Callable[[], Iterable[Sequence[Feeds]]]
"""Gives batches of samples to try in turn. A batch counts if the model accepts its first."""


@dataclass(frozen=True)
class _Reference:
    """The samples that the model accepted, and its outputs for each."""

    samples: list[Feeds]
    outputs: list[Values]


class RejectedInputs(Inconclusive):
    """The model loads, but runs on none of the samples."""


@dataclass
class OutputCheck:
    """Compares the outputs of a chain of parts with those of its model."""

    manifest: Manifest
    model: Opener
    parts: Sequence[Opener]
    samples: Samples
    settings: Settings
    tolerance: float
    """On the CPU, where 0 asks for identical bits."""

    def __post_init__(self) -> None:
        self._references: dict[str, _Reference | Inconclusive] = {}

    def check(self, device: Device) -> Check:
        """Compare the chain on a device with the model on the CPU or, failing that, on the device.

        The model may well be too large for the device; but where it is not, and the device's own
        rounding sets it apart from the CPU, that is no fault of the parts.
        """
        faults: list[Exception] = []
        try:
            require(device)
            for model_device in [CPU] if device == CPU else [CPU, device]:
                try:
                    return self._compare(device, model_device)
                except (Inconclusive, Mismatch, RunError) as error:
                    faults.append(error)
        except DeviceError as error:
            return Check(device.name, "not run", str(error))
        # A provider that cannot run the model cannot be expected to run its parts.
        unable = isinstance(faults[-1], Inconclusive) and not isinstance(faults[0], Mismatch)
        blamed = next((fault for fault in faults if not isinstance(fault, Inconclusive)), faults[0])
        return Check(device.name, "not run" if unable else "failed", str(blamed))

    def reference(self, device: Device) -> _Reference:
        if device.name not in self._references:
            try:
                with phase(f"run the model on {device.name}"):
                    self._references[device.name] = self._run_model(device)
            except Inconclusive as error:
                self._references[device.name] = error
        found = self._references[device.name]
        if isinstance(found, Inconclusive):
            raise found
        return found

    def _compare(self, device: Device, model_device: Device) -> Check:
        reference = self.reference(model_device)
        tolerance = self.tolerance if device == CPU else max(self.tolerance, DEVICE_TOLERANCE)
        results = self._run_parts(device, reference.samples)
        error = max(map(largest_error, reference.outputs, results, [tolerance] * len(results)))
        outcome = f"within {error:.1e} (tolerance {tolerance:g})" if error else "bit-identical"
        outputs, samples = plural(len(results[0]), "output"), plural(len(results), "sample")
        against = "" if device == CPU else f", against the model on {model_device.name}"
        return Check(device.name, "passed", f"{outputs} {outcome} on {samples}{against}")

    def _run_model(self, device: Device) -> _Reference:
        try:
            stage = Stage(self.model(), "the model", device, self.settings)
        except RunError as error:
            raise Inconclusive(str(error)) from error
        faults: list[Inconclusive] = []
        with closing(stage):
            try:
                for batch in self.samples():
                    found = _Reference([], [])
                    try:
                        for feeds in batch:
                            found.outputs.append(stage.run_to_host(feeds))
                            found.samples.append(feeds)
                    except RunError as error:
                        note(f"a sample was refused: {error}")
                        faults.append(RejectedInputs(f"{error}. Pass valid {option('inputs')}."))
                    if any(map(says_something, found.outputs)):
                        return found
                    if found.outputs:
                        faults.append(_says_nothing())
            except InfeasibleError as error:
                faults.append(Inconclusive(str(error)))
        raise faults[0]

    def _run_parts(self, device: Device, samples: Sequence[Feeds]) -> list[Values]:
        router, used = Router(self.manifest), False
        requests = [router.request(None, feeds) for feeds in samples]
        with phase(f"run the parts on {device.name}", len(self.parts), "part") as advance:
            for index, (entry, part) in enumerate(
                zip(self.manifest.parts, self.parts, strict=True)
            ):
                with closing(Stage(part(), entry.files[0], device, self.settings)) as stage:
                    used |= stage.uses_device
                    for request in requests:
                        router.advance(index, request, stage.run_to_host)
                advance(1)
        if not used:
            raise DeviceError(f"onnxruntime placed no node on {device.name}; all ran on the CPU")
        return [{name: each.values[name] for name in each.wanted} for each in requests]


def _says_nothing() -> Inconclusive:
    return Inconclusive(
        f"the model's outputs are all NaN or empty, which proves nothing. Pass {option('inputs')}."
    )
