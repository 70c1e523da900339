"""Running a long step in chunks where that is proven, and otherwise whole, with a warning."""

from collections.abc import Sequence
from typing import Any

from ..arguments import option
from ..errors import InputError, RunError
from ..inputs.plain import spans_of, why_not_plain
from ..inputs.proofs import CHUNKS, CHUNKS_OF_ROWS, Proof
from ..inputs.roles import SETTING
from .divisions import Divisions, single_axes
from .engine import Engine
from .passage import Job
from .portions import joined
from .steps import Held, Step, Stepper
from .trials import NoTrial, text_like, try_chunks


class _RunsWhole(Exception):
    """The refusal to divide a step into chunks. The message says why."""


class Prompts:
    """A runner of steps like a `Stepper`, which takes `size` tokens at a time where it can."""

    def __init__(
        self, engine: Engine, divisions: Divisions, stepper: Stepper, size: int, keep: int | None
    ) -> None:
        """With `keep`, an output need only have that many of the last tokens."""
        self._keep = keep
        self._engine, self._divisions, self._stepper, self._size = engine, divisions, stepper, size
        self._roles = divisions.roles
        if not self._roles.has_tokens:
            raise InputError(
                "only a model with caches or states, and an axis for its tokens, can take a prompt "
                f"in chunks. Leave out {option('chunk')}, or name them with {option('roles')}."
            )

    def run(
        self, step: Step, names: Sequence[str] | None, options: Any
    ) -> Job[tuple[list[Any], Held]]:
        """Run a step, in chunks if possible, and return its outputs and what is then held."""
        if step.size.new <= self._size:
            return (yield from self._stepper.run(step, names, options))
        wanted = self._engine.chain.request(names, step.held.values | step.feeds).wanted
        try:
            self._check_plain(step)
            return (yield from self._in_chunks(step, wanted, options, self._proof(step, wanted)))
        except (_RunsWhole, NoTrial) as refusal:
            cause = str(refusal)
        # Run before warning, since the feeds may be at fault.
        outcome = yield from self._stepper.run(step, names, options)
        self._divisions.warn_once(cause, f"a step runs whole, not in chunks, since {cause}.")
        return outcome

    def _check_plain(self, step: Step) -> None:
        """Raise _RunsWhole unless the step is like the plain steps on which proofs are made."""
        if odd := step.not_plain:
            raise _RunsWhole(why_not_plain(odd))
        for span in spans_of(self._roles, step.feeds, step.size):
            if threshold := self._roles.threshold_in(*span):
                raise _RunsWhole(
                    f"it reaches {threshold} tokens, from which the model computes otherwise"
                )
        for role in self._roles.fed:
            if role.kind == SETTING and role.name in step.feeds:
                raise _RunsWhole(
                    f"nothing says what {role.name!r} should be in a chunk. If it stays the same, "
                    f"give it the role 'fixed' with {option('roles')}"
                )
            if role.size_in(step.feeds, role.tokens) not in (None, step.size.new):
                raise _RunsWhole(f"{role.name!r} has another number of tokens than the rest")

    def _proof(self, step: Step, wanted: Sequence[str]) -> Proof:
        """Return the proof of chunks, or raise _RunsWhole unless it covers all of `wanted`."""
        stepper, tolerance = self._stepper, self._divisions.tolerance
        proof = self._divisions.proof(
            CHUNKS if step.size.rows == 1 else CHUNKS_OF_ROWS,
            (*single_axes(self._roles, step.feeds), *self._roles.special_in(step.feeds)),
            lambda: try_chunks(stepper, text_like(stepper, step.feeds, step.held), tolerance),
        )
        if cause := self._divisions.why_unproven(proof, wanted):
            raise _RunsWhole(f"in a trial of chunks, {cause}")
        return proof

    def _in_chunks(
        self, step: Step, wanted: Sequence[str], options: Any, proof: Proof
    ) -> Job[tuple[list[Any], Held]]:
        """Run a step in chunks and join its outputs, or raise _RunsWhole if that fails."""
        new, chain = step.size.new, self._engine.chain
        lengths = [min(self._size, new - start) for start in range(0, new, self._size)]
        last_tokens = {name: 1 for name in wanted if proof.joins[name] is None}
        if self._keep:
            presents = {role.output for role in self._roles.carried}
            last_tokens = {
                name: self._keep for name in wanted if name not in presents
            } | last_tokens
        try:
            portions, held = yield from self._stepper.run_in_chunks(
                step, lengths, wanted, options, last_tokens
            )
            room = {name: chain.stages[chain.emitter[name]].empty_array for name in wanted}
            outputs = [joined(portions[name], proof.joins[name], room[name]) for name in wanted]
        except (RunError, ValueError) as error:
            raise _RunsWhole(f"a chunk was refused: {error}") from error
        for each in self._stepper.carriers:
            if each.lost_tokens(held.values[each.input], step.size.total):
                raise _RunsWhole(f"the model drops tokens from {each.input!r}, as no trial's did")
        return outputs, held
