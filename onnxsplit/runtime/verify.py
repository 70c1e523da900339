"""Running a model and its parts on the same inputs, one session in memory at a time."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from ..devices import CPU, Device, InMemoryModel, Settings, require
from ..errors import DeviceError, InfeasibleError, RunError
from ..feeds import Feeds
from ..parts.manifest import Manifest
from ..progress import note, phase
from ..units import plural
from .outputs import Inconclusive, Mismatch, largest_error, says_something
from .stage import Stage, Values
from .verdict import Check

Opener = Callable[[], Path | InMemoryModel]
Samples = Callable[[], Iterable[Sequence[Feeds]]]
"""Gives batches of samples to try in turn. A batch counts if the model accepts its first."""

_DEVICE_TOLERANCE = 1e-3
_SAYS_NOTHING = "the model's outputs are all NaN or empty, which proves nothing. Pass --inputs."


@dataclass(frozen=True)
class _Reference:
    samples: list[Feeds]
    outputs: list[Values]


class RejectedInputs(Inconclusive):
    """The model loads, but runs on none of the samples."""


@dataclass
class Trial:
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
        tolerance = self.tolerance if device == CPU else max(self.tolerance, _DEVICE_TOLERANCE)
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
                            outputs = stage.run(feeds)
                            found.outputs.append({n: stage.fetch(v) for n, v in outputs.items()})
                            found.samples.append(feeds)
                    except RunError as error:
                        note(f"a sample was refused: {error}")
                        faults.append(RejectedInputs(f"{error}. Pass valid --inputs."))
                    if any(map(says_something, found.outputs)):
                        return found
                    if found.outputs:
                        faults.append(Inconclusive(_SAYS_NOTHING))
            except InfeasibleError as error:
                faults.append(Inconclusive(str(error)))
        raise faults[0]

    def _run_parts(self, device: Device, samples: Sequence[Feeds]) -> list[Values]:
        pools, used = [dict(feeds) for feeds in samples], False
        wanted = [port.name for port in self.manifest.outputs]
        with phase(f"run the parts on {device.name}", len(self.parts), "part") as advance:
            for entry, part in zip(self.manifest.parts, self.parts, strict=True):
                with closing(Stage(part(), entry.files[0], device, self.settings)) as stage:
                    used |= stage.uses_device
                    for pool in pools:
                        inputs = {i.name: pool[i.name] for i in entry.inputs if i.name in pool}
                        pool.update((n, stage.fetch(v)) for n, v in stage.run(inputs).items())
                advance(1)
        if not used:
            raise DeviceError(f"onnxruntime placed no node on {device.name}; all ran on the CPU")
        return [{name: pool[name] for name in wanted} for pool in pools]
