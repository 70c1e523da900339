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
from typing import Any, NoReturn

import numpy as np

from ..errors import InfeasibleError, RunError
from ..model.files.model import Model
from ..model.graph.numerics import rounds_coarsely
from ..ort.devices import CPU, Device, require
from ..ort.difference import COARSE_ROUNDING, FINE_ROUNDING, OTHER_KERNELS, difference
from ..ort.feeds import Feeds
from ..ort.library import NO_MEMORY
from ..ort.sessions import Settings
from ..ort.values import Values
from ..progress import in_background
from ..split.probe.samples import shapes_of
from ..units import first_few, plural
from .runs import Reference, Results, Runs, Then
from .verdict import CannotRun, Inconclusive, Mismatch, largest_error

_PREPACKED_UP_TO = 2**28
"""The bytes of the largest model whose optimised sessions prepack, which loads the weights."""
_SMALL_RUNS = 2**28  # bytes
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
        self.accepted: dict[str, Feeds] = {}
        """For each device by name, a sample that the parts ran on there, however closely."""
        self.like_the_cpu: set[str] = set()
        """The devices on which the parts matched the model on the CPU."""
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
            # Sessions load on one core, so two are loaded at a time, if their runs are small.
            needs = (self.runs.sampler.memory(shapes_of(each)) for each in reference.samples)
            is_small = sum(need.needed() for need in needs) <= _SMALL_RUNS
            with in_background(optimised) if is_small else nullcontext(optimised) as finish:
                error, results = self._as_written(device, reference), finish()
        else:
            model_device, error = self._as_written_on(device)
            if model_device.is_cpu:
                self.like_the_cpu.add(device.name)
            reference = self._reference(model_device)
            against = f"{self._spread(device)}, against the model on {model_device.name}"
            results = self._run_optimised(device, reference)
        outputs = plural(len(reference.outputs[0]), "output")
        closeness = _closeness(error, self.tolerance_on(device))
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
    def ran_on_the_cpu(self) -> bool:
        return CPU.name in self._references

    @property
    def cpu_reference(self) -> Reference:
        """The model's samples and outputs on the CPU. It raises Inconclusive if there are none."""
        if not self.ran_on_the_cpu:
            raise Inconclusive("the model did not run on the CPU")
        return self._references[CPU.name]

    def _run_optimised(self, device: Device, reference: Reference) -> Results:
        run = self.runs.as_a_pipeline if device.memory == "cuda" else self.runs.parts
        return self._steady(run(device, self.optimised, reference.samples), reference)

    def _reference(self, device: Device) -> Reference:
        if device.name not in self._references:
            then = self.then if device.is_cpu else None
            self._references[device.name] = self.runs.reference(device, self.exact, then)
        return self._references[device.name]

    def tolerance_on(self, device: Device) -> float:
        return self.tolerance if device.is_cpu else max(self.tolerance, OTHER_KERNELS)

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
                if not self.ran_on_the_cpu:
                    self._only_run_parts(device, str(against_the_cpu), str(on_the_device))
                if isinstance(against_the_cpu, Inconclusive | CannotRun):
                    raise Inconclusive(str(against_the_cpu)) from None
                raise Inconclusive(_not_proven(against_the_cpu, str(on_the_device))) from None
        return device, self._as_written(device, reference)

    def _only_run_parts(self, device: Device, on_the_cpu: str, on_the_device: str) -> NoReturn:
        """Raise Inconclusive for a model that runs nowhere, and say whether its parts do."""
        reasons = ". ".join(dict.fromkeys(why.rstrip(".") for why in (on_the_device, on_the_cpu)))
        if NO_MEMORY not in on_the_device:
            raise Inconclusive(reasons)

        def run(feeds: Feeds) -> None:
            if isinstance(result := self.runs.parts(device, self.exact, [feeds])[0], str):
                raise RunError(result)

        try:
            sample, _ = self.runs.sampler_for_devices.first_accepted(run)
        except (RunError, InfeasibleError) as error:
            raise Inconclusive(str(error)) from None
        self.accepted[device.name] = sample
        raise Inconclusive(
            f"not proven: the parts run on {_described([sample])}{self._spread(device)}, but the "
            f"whole model runs nowhere to be compared with them: {reasons}"
        )

    def _spread(self, device: Device) -> str:
        """Return a clause that counts the GPUs which share the parts, if there are several."""
        gpus = {own.name for own in self.runs.placed_on(device) if not own.is_cpu}
        return f", over {len(gpus)} GPUs" if len(gpus) > 1 else ""

    def _as_written(self, device: Device, reference: Reference) -> float:
        """Run the parts in exact sessions, and return their largest error or raise Mismatch."""
        results = self.runs.parts(device, self.exact, reference.samples, self.watch)
        if not isinstance(results[0], str):
            self.accepted[device.name] = reference.samples[0]
        return max(
            _error(expected, result, self.tolerance_on(device))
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
        tolerance = max(self.tolerance_on(device), COARSE_ROUNDING if coarse else OTHER_KERNELS)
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


class Unsteady:
    """The outputs that differ between runs of a model on the same samples; false if none do."""

    def __init__(self, runs: Sequence[Sequence[Values]], parts: Sequence[Values]) -> None:
        """`runs` has the model's outputs by run and sample, and `parts` the parts' by sample.

        The parts' outputs are needed because unwritten memory may be alike in all runs, by chance.
        """
        self.rounding = 0.0
        """The largest difference between runs, among the outputs that differ only by rounding."""
        self._steady: dict[str, list[Any] | None] = {}
        """For each unsteady output, each sample's mask of what repeats, or None to omit it."""
        first, *again = runs
        for name in first[0]:
            pairs = ((a[name], b[name]) for run in again for a, b in zip(first, run, strict=True))
            differences = [difference(*pair) for pair in pairs]
            # Threads may add in another order at each run.
            if not any(each.exceeds(FINE_ROUNDING) for each in differences):
                self.rounding = max([self.rounding, *(each.error for each in differences)])
                continue
            by_sample = zip(*([each[name] for each in run] for run in (parts, *runs)), strict=True)
            masks = [_repeated(*values) for values in by_sample]
            self._steady[name] = masks if all(mask is not None for mask in masks) else None

    def __bool__(self) -> bool:
        return bool(self._steady or self.rounding)

    def __str__(self) -> str:
        notes = [f"the model's own runs differ by {self.rounding:.1e}"] if self.rounding else []
        for is_whole, what in (True, "was not compared"), (False, "was compared where it repeats"):
            found = [repr(name) for name, masks in self._steady.items() if (not masks) == is_whole]
            if found:
                notes.append(
                    f"what the model itself does not repeat, {first_few(found, 3)}, {what}"
                )
        return "; ".join(notes)

    def steady_part(self, sample: int, outputs: Values) -> Values:
        """Return one sample's outputs, less whatever the model does not repeat."""
        kept = {name: value for name, value in outputs.items() if name not in self._steady}
        for name, masks in self._steady.items():
            if masks:
                fits = np.shape(outputs[name]) == masks[sample].shape
                kept[name] = outputs[name][masks[sample]] if fits else outputs[name]
        return kept


def _repeated(from_the_parts: Any, first: Any, *again: Any) -> Any:
    """Return a mask of the elements that are equal in all the model's runs.

    Return None if there are none, if a shape differs, or if the parts give other values there.
    """
    values = (from_the_parts, *again)
    if not all(isinstance(v, np.ndarray) and v.shape == np.shape(first) for v in values):
        return None
    mask = np.logical_and.reduce([value == first for value in again])
    return mask if mask.any() and np.array_equal(from_the_parts[mask], first[mask]) else None
