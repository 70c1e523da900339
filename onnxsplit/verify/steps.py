"""The `steps` check, which compares a sequence with the model and tries each division.

The whole model is run on a few steps of made-up text in a plain *loop*, with its caches fed back by
hand. A `CachedSequence` of the parts must then give the same outputs at each step. Trials then show
which divisions hold, such as chunks and rewinds, and must not refute what the manifest records.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import InputError, RunError
from ..folder.manifest import ROLES_VERSION, Manifest
from ..inputs.initial import initial_values
from ..inputs.made_up import MadeUpText
from ..inputs.plain import without_unwritten_rows
from ..inputs.proofs import (
    CHUNKS,
    CHUNKS_OF_ROWS,
    JOINED_STEPS,
    REWIND,
    REWIND_WITHIN_A_STEP,
    ROWS,
    Proof,
)
from ..inputs.roles import APPENDED_CACHE, FIXED, STATE, Roles
from ..ort.devices import CPU, Device
from ..ort.difference import bytes_in, says_something
from ..ort.feeds import Feeds
from ..ort.sessions import Settings
from ..ort.values import Values, shape_of
from ..probe.samples import shapes_of
from ..progress import in_background, phase
from ..runtime.divisions import Divisions, single_axes
from ..runtime.engine import Engine
from ..runtime.portions import judge, limits_for
from ..runtime.sequence import CachedSequence
from ..runtime.steps import Stepper
from ..runtime.trials import NoTrial, Run, try_chunks, try_joining, try_rewind, try_rows
from .compare import CannotRun, Inconclusive, Mismatch, largest_error
from .runs import Reference, Runs, fault_of

_UNLIKE, _COINCIDING, _ONE_BY_ONE = (5, 1, 1), (2, 1), (1, 1, 1)
"""The number of tokens in each step of a loop.

`_COINCIDING` is run with two rows, so that in its second step the batch and the past have one size.
"""
_LARGEST_ROWS_TRIAL = 1 << 26  # bytes of a sample's inputs and outputs
_WORDS = {
    CHUNKS: "chunks",
    CHUNKS_OF_ROWS: "chunks of several rows",
    REWIND: "rewinding",
    REWIND_WITHIN_A_STEP: "rewinding within a step",
    JOINED_STEPS: "joined steps",
    ROWS: "micro-batches",
}


class _Loop(NamedTuple):
    """Some steps of a text, and what the whole model gave for each."""

    text: MadeUpText
    feeds: list[Values]
    outputs: list[Values]


class StepsCheck:
    """The comparison of a sequence with the model, and the proofs of the divisions tried."""

    def __init__(self, folder: Path, manifest: Manifest, roles: Roles, runs: Runs) -> None:
        self._folder, self._roles = folder, roles
        self._manifest = replace(manifest, roles=roles, roles_version=ROLES_VERSION)
        self._runs = runs
        self.divisions: dict[str, Proof] = {}
        self._loops: list[_Loop] = []
        self._refusal = self._single_pass = ""

    def describe_match(self, reference: Reference, settings: Settings, tolerance: float) -> str:
        """Run the model and then the parts in steps, and say what matched and what may be divided.

        Raise Mismatch if a step differs, and Inconclusive if the steps cannot be run.
        """
        runs, self.divisions = self._runs, {}
        open_parts: Callable[[], Engine] = partial(Engine, partial(runs.chain, CPU, settings))
        with ExitStack() as stack:
            if not settings.exact:  # the model is small then, and a session loads on one core
                open_parts = stack.enter_context(in_background(open_parts))
            with phase("run the model in steps"), closing(runs.open_model(CPU, settings)) as model:
                self._run_loops(model.run_to_host, reference.samples[0])
                self.try_rows(model.run_to_host, reference)
            if not self._loops:
                raise Inconclusive(self._refusal)
            engine = open_parts()
        with phase("run the parts in steps"), closing(engine):
            error = max(self._follow(engine, loop, tolerance) for loop in self._loops)
            self._try_divisions(Stepper(engine, self._roles))
        return f"{self._match(error)} the model in a loop{self._single_pass}; {self._divided()}"

    def describe_match_on(
        self, device: Device, example: Feeds, settings: Settings, tolerance: float
    ) -> str:
        """Say how closely a sequence on GPUs matches the same parts in a plain loop there.

        The parts' single runs are compared with the model elsewhere, so this needs room only for
        them. It shows what a sequence adds: caches that stay on their GPUs and grow in place, and
        the kernels for those. Raise as `describe_match` does.
        """
        with (
            phase(f"run the parts in steps on {device.name}"),
            closing(Engine(partial(self._runs.chain, device, settings))) as engine,
        ):
            self._run_loops(engine.chain.outputs_for, example)
            if not self._loops:
                raise Inconclusive(self._refusal)
            error = max(self._follow(engine, loop, tolerance) for loop in self._loops)
        return f"{self._match(error)} the parts in a loop"

    def _match(self, error: float) -> str:
        """Return the start of a sentence on the steps that were compared, and their error."""
        feeds, roles = self._loops[0].feeds, self._roles
        lengths = "+".join(str(roles.tokens_in(each)) for each in feeds)
        steps = f"{lengths} tokens" if roles.has_tokens else f"{len(feeds)} steps"
        return f"{steps} within {error:.1e} of" if error else f"{steps} bit-identical to"

    def false_claim(self) -> str | None:
        """Say which division the manifest records as proven but the trials refute, if any."""
        for division, proof in self.divisions.items():
            recorded = self._manifest.divisions.get(division, Proof(False))
            moved = (n for n, axis in recorded.joins.items() if proof.joins.get(n, axis) != axis)
            other_axis = next((f"{name!r} joins on another axis" for name in moved), None)
            other_side = recorded.side != proof.side and f"rows are padded on the {proof.side}"
            single = set(proof.need_two_rows) & recorded.joins.keys() - {*recorded.need_two_rows}
            squeezed = single and f"{min(single)!r} has another shape in a single row"
            fault = proof.fault_for(recorded.joins) or other_axis or other_side or squeezed
            if recorded.held and fault:
                return f"the manifest allows {_WORDS[division]}, but {fault}"
        return None

    def _run_loops(self, run: Run, example: Feeds) -> None:
        """Record a loop of the model with one row and, if it takes a batch, another with two."""
        self._loops = []
        has_rows = any(role.batch is not None for role in self._roles.fed)
        text = MadeUpText(self._roles, example, 1 if has_rows else None)
        plans = [(text.fixed_length,) * 3] if text.fixed_length else [_UNLIKE, _ONE_BY_ONE]
        if loop := next(filter(None, (self._loop(run, text, plan) for plan in plans)), None):
            self._loops.append(loop)
            self._single_pass = self._compare_with_single_pass(run, loop)
            plan = (text.fixed_length,) * 2 if text.fixed_length else _COINCIDING
            pair = has_rows and self._loop(run, MadeUpText(self._roles, example, 2), plan)
            self._loops += [pair] if pair else []

    def _loop(self, run: Run, text: MadeUpText, lengths: Sequence[int]) -> _Loop | None:
        """Run the model in steps of `lengths` tokens, as far as it has room, feeding caches back.

        If that fails or proves nothing, keep the reason in `_refusal` and return None.
        """
        roles, spans = self._roles, pairwise([0, *accumulate(lengths)])
        loop = _Loop(text, [text.step(*span) for span in spans if text.has_room(*span)], [])
        try:
            if len(loop.feeds) < 2:
                raise InputError("its caches have no room for a second step")
            caches = text.empty_caches()
            caches |= initial_values(roles, self._manifest.inputs, loop.feeds[0] | caches)
            for feeds in loop.feeds:
                self._check_fixed_sizes(caches)
                made = run(feeds | caches)
                loop.outputs.append(without_unwritten_rows(roles, feeds, made))
                caches = _next_caches(roles, feeds | caches, made)
        except (RunError, InputError) as error:
            self._refusal = f"the model does not run in steps: {error}"
            return None
        if not all(map(says_something, loop.outputs)):
            self._refusal = "in steps, the model's outputs are all NaN or empty"
            return None
        return loop

    def _check_fixed_sizes(self, caches: Values) -> None:
        """Raise InputError if a cache does not have the sizes that the manifest fixes.

        The model's file stays dynamic and would accept it, while its parts may have been made
        static.
        """
        for port in (port for port in self._manifest.inputs if port.name in caches):
            sizes = zip(port.shape or (), shape_of(caches[port.name]), strict=False)
            if any(isinstance(fixed, int) and fixed != size for fixed, size in sizes):
                raise InputError(f"{port.name!r} outgrows its fixed shape, {port.shape}")

    def _compare_with_single_pass(self, run: Run, loop: _Loop) -> str:
        """Run all of a loop's tokens at once, and return a clause on whether the outputs agree.

        The clause is empty if there is nothing to compare.
        """
        roles, text = self._roles, loop.text
        total = sum(roles.tokens_in(feeds) or 0 for feeds in loop.feeds)
        if text.fixed_length or not total:
            return ""
        feeds = text.step(0, total) | text.empty_caches()
        try:
            made = run(feeds | initial_values(roles, self._manifest.inputs, feeds))
        except RunError:
            return ""
        presents = {role.output for role in roles.carried}
        whole = {name: value for name, value in made.items() if name not in presents}
        portions = {name: [outputs[name] for outputs in loop.outputs] for name in whole}
        limits = limits_for(roles, roles.tolerance)
        if faults := judge(whole, portions, limits, "that of its single pass").faults:
            return f", though the model's own {next(iter(faults))!r} is another in a single pass"
        return ", and equal to its single pass" if whole else ""

    def _follow(self, engine: Engine, loop: _Loop, tolerance: float) -> float:
        """Repeat a loop's steps in a sequence of the parts, and return the largest error."""
        divisions = Divisions(self._folder, self._manifest, {}, on_cpu=True)
        sequence, error = CachedSequence(engine, divisions), 0.0
        for number, (feeds, expected) in enumerate(zip(loop.feeds, loop.outputs, strict=True)):
            try:
                results = sequence.run(
                    list(expected), feeds | ({} if number else loop.text.empty_caches())
                )
                actual = without_unwritten_rows(
                    self._roles, feeds, dict(zip(expected, results, strict=True))
                )
                error = max(error, largest_error(expected, actual, tolerance))
            except InputError as refusal:
                raise Inconclusive(f"a sequence refuses step {number + 1}: {refusal}") from refusal
            except RunError as fault:
                raise CannotRun(f"in step {number + 1} of a sequence, {fault_of(fault)}") from fault
            except Mismatch as fault:
                raise Mismatch(f"in step {number + 1} of a sequence, {fault}") from fault
        return error

    def _try_divisions(self, stepper: Stepper) -> None:
        """Try chunks, rewinds and joined steps on the parts, and record each proof.

        Chunks of several rows are rare and slow to try. So they are left to their first use, unless
        the manifest already lists them or the first loop has several rows.
        """
        tolerance, text = self._roles.tolerance, self._loops[0].text
        if not self._roles.has_tokens or single_axes(self._roles, text.step(0, 2)):
            return
        trials = {CHUNKS if text.rows == 1 else CHUNKS_OF_ROWS: partial(try_chunks, stepper, text)}
        if len(self._loops) > 1 and CHUNKS_OF_ROWS in self._manifest.divisions:
            trials[CHUNKS_OF_ROWS] = partial(try_chunks, stepper, self._loops[1].text)
        if states := self._roles.of_kind(STATE):
            fault = f"the state {states[0].name!r} keeps no row for each token"
            self.divisions |= dict.fromkeys([REWIND, REWIND_WITHIN_A_STEP], Proof(False, fault))
        else:
            trials[REWIND_WITHIN_A_STEP] = partial(try_rewind, stepper, text, within=True)
            trials[REWIND] = partial(try_rewind, stepper, text, within=False)
        if text.rows == 1 and any(role.batch is not None for role in self._roles.fed):
            trials[JOINED_STEPS] = partial(try_joining, stepper, text)
        for division, trial in trials.items():
            harder = self.divisions.get(REWIND_WITHIN_A_STEP) if division == REWIND else None
            with suppress(NoTrial):
                self.divisions[division] = harder if harder and harder.held else trial(tolerance)

    def try_rows(self, run: Run, reference: Reference) -> None:
        """Try micro-batches on the smallest sample that allows a trial, and record the proof.

        The trial runs the whole model, which the parts are shown to equal.
        """
        roles = self._roles
        if not any(role.batch is not None for role in roles.inputs):
            return
        sized = [
            (bytes_in(feeds) + bytes_in(made), feeds)
            for feeds, made in zip(*reference, strict=True)
        ]
        examples = [
            feeds
            for size, feeds in sorted(sized, key=lambda each: each[0])
            if size <= _LARGEST_ROWS_TRIAL
            if self._runs.sampler.fits(shapes_of(feeds), 3 / max(roles.rows_in(feeds), 1))
        ]
        if self._loops:  # GroupQueryAttention takes several rows of several tokens only in step 1
            loop = self._loops[0]
            first = loop.feeds[0] | loop.text.empty_caches()
            examples.append(first | initial_values(roles, self._manifest.inputs, first))
        for feeds in (each for each in examples if not single_axes(roles, each)):
            with suppress(NoTrial):
                self.divisions[ROWS] = try_rows(run, roles, dict(feeds), roles.tolerance)
                return

    def _divided(self) -> str:
        """Name the divisions that hold for every output, and give the cause for each other one."""
        outputs = [role.name for role in self._roles.outputs]
        tried = [division for division in _WORDS if division in self.divisions]
        faults = {d: self.divisions[d].fault_for(outputs) for d in tried}
        held = [_WORDS[division] for division, fault in faults.items() if not fault]
        phrases = [f"proven: {', '.join(held)}"] if held else []
        for fault in dict.fromkeys(filter(None, faults.values())):
            refused = [_WORDS[division] for division in tried if faults[division] == fault]
            phrases.append(f"no {' or '.join(refused)}, since {fault}")
        return "; ".join(phrases) or "no division was tried"


def _next_caches(roles: Roles, fed: Values, made: Values) -> Values:
    """Return the caches for the next step, from what this step was `fed` and what it `made`."""
    caches = {}
    for role in roles.carried:
        value = made[role.output or ""]
        if role.kind == APPENDED_CACHE and role.past is not None:
            new = roles.tokens_in(fed) or value.shape[role.past]
            rows = value.take(range(-new, 0), role.past)
            value = np.concatenate([fed[role.name], rows], role.past)
            if role.capacity is not None:
                value = value.take(range(-role.capacity, 0), role.past)
        caches[role.name] = fed[role.name] if role.kind == FIXED and not value.size else value
    return caches
