"""The `steps` check, which compares a sequence with the model and proves its pieces.

The whole model is run on a few steps of made-up text in a plain *loop*, with its caches fed back by
hand. A `CachedSequence` of the parts must then give the same outputs at each step. The graph and a
trial then show whether it may run in chunks, in batches or rewound. The manifest may claim no more.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from ..errors import InputError, RunError
from ..folder.manifest import ROLES_VERSION, Manifest
from ..inputs.made_up import MadeUpText
from ..inputs.plain_steps import initial_values, without_unwritten_rows
from ..inputs.proofs import (
    CHUNKS,
    DECODE_BATCHES,
    MICRO_BATCHES,
    REWIND,
    REWIND_WITHIN_A_STEP,
    REWINDS,
    OddAxis,
    Proof,
    odd_axes,
)
from ..inputs.roles import APPENDED_CACHE, FIXED, Corrections, Roles
from ..model.independence.prove import Prover
from ..ort.devices import CPU, Device
from ..ort.difference import bytes_in, says_something
from ..ort.feeds import Feeds
from ..ort.sessions import Settings
from ..ort.values import Values, shape_of
from ..progress import in_background, phase
from ..run.decoder.sequence import CachedSequence
from ..run.decoder.stepping import Decoder
from ..run.decoder.trials import try_batch, try_chunks, try_rewind
from ..run.engine import Engine
from ..run.micro_batches import Run, try_rows
from ..run.proving import NoTrial, Proofs, Trial, checked, compared
from ..split.probe.samples import shapes_of
from .runs import Reference, Runs, fault_of
from .verdict import CannotRun, Inconclusive, Mismatch, largest_error

# The number of tokens in each step of a loop.
_UNLIKE = 5, 1, 1
"""A prompt whose length is no other size of the step, and two tokens."""
_ONE_BY_ONE = 1, 1, 1
"""For a model that takes no prompt."""
_COINCIDING = 2, 1
"""With two rows, so that in the second step the batch and the past have one size."""
_LARGEST_ROWS_TRIAL = 1 << 26  # bytes of a sample's inputs and outputs
_WORDS = {
    CHUNKS: "chunks",
    REWIND: "rewinding",
    REWIND_WITHIN_A_STEP: "rewinding within a step",
    DECODE_BATCHES: "decode batches",
    MICRO_BATCHES: "micro-batches",
}


class _Loop(NamedTuple):
    """Some steps of a text, and what the whole model gave for each."""

    text: MadeUpText
    feeds: list[Values]
    outputs: list[Values]


class StepsCheck:
    """The comparison of a sequence with the model, and the proofs of its pieces."""

    def __init__(self, manifest: Manifest, roles: Roles, runs: Runs, prover: Prover) -> None:
        self._roles = roles
        self._manifest = replace(manifest, roles=roles, roles_version=ROLES_VERSION)
        self._runs, self._prover = runs, prover
        self.proofs: dict[str, Proof] = {}
        self._loops: list[_Loop] = []
        self._refusal = self._single_pass = ""

    def roles(self, corrections: Corrections) -> Roles:
        return self._roles

    def prove(self, roles: Roles, way: str, odd: tuple[OddAxis, ...]) -> Proof:
        return self._prover.prove(way, odd)

    def describe_match(self, reference: Reference, settings: Settings, tolerance: float) -> str:
        """Run the model and then the parts in steps, and say what matched and what is proven.

        Raise Mismatch if a step differs, and Inconclusive if the steps cannot be run.
        """
        runs, self.proofs = self._runs, {}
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
            self._prove_steps(engine.decoder(self._roles))
        return f"{self._match(error)} the model in a loop{self._single_pass}; {self._proven()}"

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
        """Say which of the manifest's proofs allows more than the graph and a trial do, if any."""
        for way, recorded in self._manifest.proofs.items():
            found = self.proofs.get(way) or (self._prover.prove(way) if way in _WORDS else None)
            if not found or recorded.fault:
                continue
            fault = found.why_not(recorded.axes, recorded.longest or 2**63, recorded.needs_plain)
            is_alike = recorded.axes.items() <= found.axes.items() and recorded.side == found.side
            if fault or not (is_alike and recorded.cleared == found.cleared):
                return f"the manifest allows {_WORDS[way]}, but {fault or 'not as it says'}"
        return None

    def _run_loops(self, run: Run, example: Feeds) -> None:
        """Record a loop of the model with one row and, if it takes a batch, another with two."""
        self._loops = []
        has_rows = any(role.batch is not None for role in self._roles.fed)
        text = MadeUpText(self._roles, example, 1 if has_rows else None)
        plans = (
            [(text.roles.fixed_tokens,) * 3] if text.roles.fixed_tokens else [_UNLIKE, _ONE_BY_ONE]
        )
        if loop := next(filter(None, (self._loop(run, text, plan) for plan in plans)), None):
            self._loops.append(loop)
            self._single_pass = self._compare_with_single_pass(run, loop)
            plan = (text.roles.fixed_tokens,) * 2 if text.roles.fixed_tokens else _COINCIDING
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
        if text.roles.fixed_tokens or not total:
            return ""
        feeds = text.step(0, total) | text.empty_caches()
        try:
            made = run(feeds | initial_values(roles, self._manifest.inputs, feeds))
        except RunError:
            return ""
        presents = roles.presents
        whole = {name: value for name, value in made.items() if name not in presents}
        pieces = {name: [outputs[name] for outputs in loop.outputs] for name in whole}
        if faults := compared(None, whole, pieces, roles, roles.tolerance).faults:
            return f", though the model's own {next(iter(faults))!r} differs in a single pass"
        return ", and equal to its single pass" if whole else ""

    def _follow(self, engine: Engine, loop: _Loop, tolerance: float) -> float:
        """Repeat a loop's steps in a sequence of the parts, and return the largest error."""
        proofs = Proofs(self, self._manifest, {}, on_cpu=True)
        sequence, error = CachedSequence(engine, proofs), 0.0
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

    def _prove_steps(self, decoder: Decoder) -> None:
        """Prove chunks, rewinds and decode batches, with a trial of each on the parts."""
        text = self._loops[0].text
        self._prove(CHUNKS, partial(try_chunks, decoder, text))
        self._prove(REWIND_WITHIN_A_STEP, partial(try_rewind, decoder, text, within=True))
        harder = self.proofs.get(REWIND_WITHIN_A_STEP)
        if harder and not (harder.fault or harder.otherwise):
            self.proofs[REWIND] = harder
        else:
            self._prove(REWIND, partial(try_rewind, decoder, text, within=False))
        self._prove(DECODE_BATCHES, partial(try_batch, decoder, text))

    def _prove(self, way: str, trial: Trial) -> None:
        with suppress(NoTrial):
            self.proofs[way] = checked(self._prover.prove(way), trial, self._roles.tolerance)

    def try_rows(self, run: Run, reference: Reference) -> None:
        """Prove micro-batches, with a trial on the smallest sample that allows one.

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
        for feeds in (each for each in examples if not odd_axes(roles, each)):
            if MICRO_BATCHES not in self.proofs:
                self._prove(MICRO_BATCHES, partial(try_rows, run, roles, dict(feeds)))

    def _proven(self) -> str:
        """Name the ways that are proven for every output, and give the cause for each other one."""
        outputs = [role.name for role in self._roles.outputs]
        made = {way: self.proofs[way] for way in _WORDS if way in self.proofs}
        faults = {
            way: proof.why_not(() if way in REWINDS else outputs) for way, proof in made.items()
        }
        held = [_with_limit(_WORDS[way], made[way]) for way, fault in faults.items() if not fault]
        phrases = [f"proven: {', '.join(held)}"] if held else []
        for fault in dict.fromkeys(filter(None, faults.values())):
            refused = [_WORDS[way] for way in made if faults[way] == fault]
            phrases.append(f"no {' or '.join(refused)}, since {fault}")
        return "; ".join(phrases) or "no trial of pieces could be made"


def _with_limit(words: str, proof: Proof) -> str:
    return f"{words} up to {proof.longest} tokens" if proof.longest else words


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
