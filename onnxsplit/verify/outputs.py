"""Comparing the outputs of the parts with the model's, on one device at a time.

The parts are run twice. *As written*, in exact sessions, they must match the model within a strict
tolerance. *Optimised*, in the default sessions that people use, fusions change the rounding, so the
tolerance is wider and allows for how far optimising moves the model's own outputs.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..model.model import Model
from ..ort.devices import CPU, Device, require
from ..ort.difference import bytes_in
from ..ort.feeds import Feeds
from ..ort.sessions import Settings
from ..ort.values import Values
from ..progress import in_background
from ..units import plural
from .compare import Inconclusive, Mismatch, largest_error
from .repeatable import Unsteady
from .runs import Reference, Results, Runs, Then
from .tolerances import ANOTHER_DEVICE, OPTIMISED, OPTIMISED_COARSELY, rounds_coarsely

_PREPACKED_UP_TO = 2**28
"""The bytes of the largest model whose optimised sessions prepack, which loads the weights."""
_SMALL_OUTPUTS = 2**24
_AS_FAR_AS_THE_MODEL = 10
"""How many times as far as the model's own outputs the parts' may move, if optimised or rerun."""


@dataclass
class OutputCheck:
    """The comparison of the outputs of a chain of parts with those of its model."""

    runs: Runs
    model: Model
    exact: Settings
    tolerance: float
    """The tolerance on the CPU with optimisations off, where 0 asks for identical bits."""
    watch: Callable[[int, Feeds, Values], None] | None = None
    then: Then | None = None
    """More work for the model's session on the CPU, to be done while it is open."""

    def __post_init__(self) -> None:
        self._references: dict[str, Reference] = {}
        self.unsteady: Unsteady | None = None
        """The outputs that vary between runs of the model on the CPU, sought after a mismatch."""

    def describe_match(self, device: Device) -> str:
        """Compare the outputs on a device, and say how closely they match.

        Raise Mismatch if they differ, and Inconclusive or DeviceError if nothing is proven.
        """
        require(device)
        try:
            match = self._describe_match(device)
        except Mismatch as fault:
            if isinstance(fault, CannotRun) or not device.is_cpu or not self._find_unsteady():
                raise
            match = self._describe_match(device)
        return f"{match}; {self.unsteady}" if self.unsteady else match

    def _find_unsteady(self) -> bool:
        """Run the model twice more, and tell whether its outputs vary from run to run.

        If they do, the reference keeps only what repeats, and the tolerance allows for the rounding
        that was seen. Raise Inconclusive if nothing repeats.
        """
        samples, outputs = self._reference(CPU)
        results = [self.runs.model(CPU, self.exact, samples) for _ in range(2)]
        results.append(self.runs.parts(CPU, self.exact, samples))
        *again, parts = ([each for each in run if not isinstance(each, str)] for run in results)
        if any(len(run) < len(samples) for run in (*again, parts)):
            return False
        self.unsteady = Unsteady([outputs, *again], parts)
        self.tolerance = max(self.tolerance, _AS_FAR_AS_THE_MODEL * self.unsteady.rounding)
        outputs[:] = [self.unsteady.steady_part(*each) for each in enumerate(outputs)]
        if not outputs[0]:
            raise Inconclusive("the model differs from itself from run to run, in every output")
        return bool(self.unsteady)

    def _steady(self, results: Results, reference: Reference) -> Results:
        """Drop from `results` what the model does not repeat, if `reference` is the CPU's."""
        if not self.unsteady or reference is not self._references[CPU.name]:
            return results
        steady = self.unsteady.steady_part
        return [
            each if isinstance(each, str) else steady(k, each) for k, each in enumerate(results)
        ]

    def _describe_match(self, device: Device) -> str:
        """Compare the parts as written and then optimised, and say how closely each matches."""
        if device.is_cpu:
            reference, against = self._reference(CPU), ""
            optimised = partial(self._run_optimised, device, reference)
            # Sessions load on one core, so two are loaded at a time, if their outputs are small.
            is_small = sum(map(bytes_in, reference.outputs)) <= _SMALL_OUTPUTS
            with in_background(optimised) if is_small else nullcontext(optimised) as finish:
                error, results = self._as_written(device, reference), finish()
        else:
            model_device, error = self._as_written_on(device)
            reference = self._reference(model_device)
            against = f", against the model on {model_device.name}"
            results = self._run_optimised(device, reference)
        outputs = plural(len(reference.outputs[0]), "output")
        closeness = _closeness(error, self._tolerance(device))
        as_written = f"{outputs} {closeness} on {_described(reference.samples)}{against}"
        return f"{as_written}; {self._judge_optimised(device, reference, results)}"

    @property
    def optimised(self) -> Settings:
        """The settings of a default session, but without TF32, and for a large model no prepacking.

        TF32 would move outputs by about 1e-2, and so hide a fault or be taken for one.
        """
        prepack = self.model.size <= _PREPACKED_UP_TO
        return replace(self.exact, exact=False, tf32=False, prepack=prepack)

    @property
    def cpu_reference(self) -> Reference:
        """The model's samples and outputs on the CPU. It raises Inconclusive if there are none."""
        if CPU.name not in self._references:
            raise Inconclusive("the model did not run on the CPU")
        return self._references[CPU.name]

    def _run_optimised(self, device: Device, reference: Reference) -> Results:
        return self._steady(self.runs.parts(device, self.optimised, reference.samples), reference)

    def _reference(self, device: Device) -> Reference:
        if device.name not in self._references:
            then = self.then if device.is_cpu else None
            self._references[device.name] = self.runs.reference(device, self.exact, then)
        return self._references[device.name]

    def _tolerance(self, device: Device) -> float:
        return self.tolerance if device.is_cpu else max(self.tolerance, ANOTHER_DEVICE)

    def _as_written_on(self, device: Device) -> tuple[Device, float]:
        """Compare the parts on `device` with the model on the CPU or, failing that, on `device`.

        Return where the model ran, and the error. The CPU comes first, since the model may be too
        large for the device. But if the model fits, and the device's own rounding sets it apart
        from the CPU, that is no fault of the parts.
        """
        try:
            return CPU, self._as_written(device, self._reference(CPU))
        except (Inconclusive, Mismatch) as against_the_cpu:
            try:
                reference = self._reference(device)
            except Inconclusive as on_the_device:
                if isinstance(against_the_cpu, Inconclusive | CannotRun):
                    raise Inconclusive(str(against_the_cpu)) from None
                raise Inconclusive(_not_proven(against_the_cpu, str(on_the_device))) from None
        return device, self._as_written(device, reference)

    def _as_written(self, device: Device, reference: Reference) -> float:
        """Run the parts in exact sessions, and return their largest error or raise Mismatch."""
        results = self.runs.parts(device, self.exact, reference.samples, self.watch)
        return max(
            _error(expected, result, self._tolerance(device))
            for expected, result in zip(
                reference.outputs, self._steady(results, reference), strict=True
            )
        )

    def _judge_optimised(self, device: Device, reference: Reference, results: Results) -> str:
        """Say how closely the optimised parts match, or raise Mismatch or Inconclusive.

        Fusions round differently. So if `results` exceed the tolerance, the model is run optimised
        too, to see whether it moves as far.
        """
        where = "in default sessions" + ("" if self.optimised.prepack else " without prepacking")
        coarse = rounds_coarsely(self.model)
        tolerance = max(self._tolerance(device), OPTIMISED_COARSELY if coarse else OPTIMISED)
        error = max(map(_distance, reference.outputs, results))
        if error <= tolerance:
            return f"{where}, {_closeness(error, tolerance)}"
        own = self._steady(self.runs.model(device, self.optimised, reference.samples), reference)
        apart = max(
            math.inf if isinstance(theirs, str) else _distance(theirs, ours)
            for theirs, ours in zip(own, results, strict=True)
        )
        if apart <= tolerance:
            return f"{where}, {_closeness(apart, tolerance)}, with the model optimised too"
        for expected, result, own_result in zip(reference.outputs, results, own, strict=True):
            if isinstance(result, str) and not isinstance(own_result, str):
                raise CannotRun(f"{where}, {result}")
            if isinstance(own_result, str) and not device.is_cpu:
                try:
                    _error(expected, result, tolerance)
                except Mismatch as fault:
                    raise Inconclusive(f"{where}, {_not_proven(fault, own_result)}") from fault
            try:
                _check_against_the_models_own(expected, result, own_result, tolerance)
            except Mismatch as fault:
                if device.is_cpu and not coarse:
                    raise Mismatch(f"{where}, {fault}") from fault
                raise Inconclusive(f"{where}, {fault}, which rounding may explain") from fault
        if any(isinstance(result, str) for result in results):
            return f"{where}, the parts run on each sample that the model itself runs on"
        ours, theirs = _amount(error), _amount(max(map(_distance, reference.outputs, own)))
        return f"{where}, off by {ours}, as the model itself is by {theirs}"


class CannotRun(Mismatch):
    """The failure of a part to load, or to run a sample that the model accepts."""


def _error(expected: Values, result: Values | str, tolerance: float) -> float:
    if isinstance(result, str):
        raise CannotRun(result)
    return largest_error(expected, result, tolerance)


def _distance(expected: Values, result: Values | str) -> float:
    """Return the largest error, or infinity if there is no result, or shapes or labels differ."""
    try:
        return _error(expected, result, math.inf)
    except (Mismatch, Inconclusive):
        return math.inf


def _check_against_the_models_own(
    expected: Values, result: Values | str, own: Values | str, tolerance: float
) -> None:
    """Raise Mismatch if an output of the parts moves much further than it does in `own`.

    `own` is the result of the optimised model.
    """
    for name, value in expected.items():
        allowed = max(tolerance, _AS_FAR_AS_THE_MODEL * _distance({name: value}, own))
        if allowed < math.inf:
            _error({name: value}, result, allowed)


def _not_proven(fault: Mismatch, reason: str) -> str:
    return (
        f"not proven: against the CPU, {fault}. The device's own rounding may explain that, but "
        f"the whole model cannot run there to show it: {reason}"
    )


def _closeness(error: float, tolerance: float) -> str:
    return f"within {error:.1e} (tolerance {tolerance:g})" if error else "bit-identical"


def _amount(error: float) -> str:
    return f"{error:.1e}" if error < math.inf else "a label or a shape"


def _described(samples: Sequence[Feeds]) -> str:
    """Count the samples, and give the shapes of the input that varies most among them."""
    shapes = {
        name: list(dict.fromkeys(str(list(np.shape(feeds.get(name, value)))) for feeds in samples))
        for name, value in samples[0].items()
        if isinstance(value, np.ndarray)
    }
    counted = plural(len(samples), "sample")
    name = max(shapes, key=lambda name: len(shapes[name]), default=None)
    return counted if name is None else f"{counted} ({name} {', '.join(shapes[name])})"
