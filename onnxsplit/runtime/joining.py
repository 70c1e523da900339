"""Running a sequence's one-token steps in a batch with those of others, where that is proven.

Such a step waits in the `lobby` for a `joint_step`. Afterwards the sequence is *seated*: its caches
and states are rows of `blocks`, which it may share. For any other step it first takes copies of
those rows, and then runs singly.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..errors import InputError, RunError
from ..inputs.plain import follows_from_size, spans_of, why_not_plain
from ..inputs.proofs import JOINED_STEPS, Proof
from ..inputs.roles import CACHE, FIXED_LENGTH_CACHE, SETTING
from ..ort.feeds import Feeds
from ..progress import note
from .blocks import copy_of, own_places
from .divisions import Divisions, single_axes
from .engine import Engine
from .joint_step import JointStep, Row, Seating, absent_row, apart, row_shapes, states_of
from .lobby import Seat, Ticket
from .passage import Errand, Job
from .steps import Held, Step, Stepper
from .trials import NoTrial, text_like, try_joining

StepResult = tuple[list[Any], Held]
Singly = Callable[[Step, Sequence[str] | None, Any], Job[StepResult]]


class Joining:
    """The runner of one sequence's steps, which joins them with those of others where it can."""

    def __init__(
        self, engine: Engine, divisions: Divisions, stepper: Stepper, singly: Singly
    ) -> None:
        """`singly` runs a step that is not to be joined."""
        self._engine, self._divisions, self._stepper = engine, divisions, stepper
        self._roles, self._singly = divisions.roles, singly
        self._seat = Seat()
        self._proof: Proof | None = None
        self._cache_shapes: Hashable = None
        self._state_shapes: Hashable = None
        self._has_fixed_lengths = bool(self._roles.of_kind(FIXED_LENGTH_CACHE))
        self._carried = dict.fromkeys(role.name for role in self._roles.carried)

    def run(self, step: Step, names: Sequence[str] | None, options: Any) -> Job[StepResult]:
        """Run a step, joined if possible, and return its outputs and what is then held."""
        wanted = self._engine.chain.request(names, self._carried | step.feeds).wanted
        has_begun = step.held.length != 0 and not self.is_fed_caches(step.given)
        cause, proof = "", self._proof
        if not (self._roles.has_tokens and self._roles.carried):
            cause = "the model has no caches or states, or no axis for its tokens"
        elif has_begun and step.size.new == 1:
            step = step._replace(feeds=self._stepper.as_arrays(step.feeds))
            if not (cause := self._why_unlike_a_trial(step)):
                proof = proof or self._proven(step)
                cause = self._divisions.why_unproven(proof, wanted) or ""
                if not cause:
                    self._proof = proof
                    return (yield from self._joined(step, wanted, options, proof))
        step = step._replace(held=(yield from self.on_its_own(step.held)))
        # Run before warning, since the feeds may be at fault.
        outcome = yield from self._singly(step, names, options)
        if cause:
            self._divisions.warn_once(cause, f"steps run singly, not joined, since {cause}.")
        self._proof = proof
        self.give_up_seat()
        return outcome

    def is_fed_caches(self, given: Feeds) -> bool:
        """Tell whether the caller's feeds include a cache or a state."""
        return not self._carried.keys().isdisjoint(given)

    def on_its_own(self, held: Held) -> Job[Held]:
        """Return `held` with its own copy of each cache and state that is in a block."""
        if not held.is_seated:
            return held
        chain, seat, copies = self._engine.chain, self._seat, dict[str, Any]()

        def copy(stage: int) -> None:
            self._engine.lobby.forget(seat)
            for place in (place for shelf, place in seat.places.items() if shelf.stage == stage):
                copies.update(copy_of(chain, place, held.length or 0))

        yield Errand(chain, copy)
        return replace(held, values=copies | held.values, is_seated=False)

    def give_up_seat(self) -> None:
        """Free the sequence's rows, and soon afterwards any block that is then mostly unused.

        The garbage collector may call this in the middle of the lobby's work, so the lobby is not
        told.
        """
        blocks = [place.block for place in self._seat.places.values()]
        self._seat = Seat()
        if blocks:
            self._engine.tidy(blocks)

    def _why_unlike_a_trial(self, step: Step) -> str:
        """Return why a trial of joined steps says nothing about this step, or "" if it applies."""
        roles, feeds, held = self._roles, step.feeds, step.held.values
        if step.held.length is None:
            return "a sequence was fed caches or states that do not show their number of tokens"
        rows_held = (
            role.size_in(held, role.batch) not in (None, role.per_row) for role in roles.carried
        )
        if step.size.rows > 1 or any(rows_held):
            return "a sequence has several rows"
        if step.not_plain:
            return why_not_plain(step.not_plain)
        if special := roles.special_in(feeds):
            return f"{special[0][0]!r} holds a value that the model looks for"
        # The row of an absent sequence takes one token more.
        furthest = max(stop for _, stop in spans_of(roles, feeds, step.size)) + 1
        if threshold := roles.threshold_in(0, furthest):
            return f"a sequence has {threshold} tokens, from which the model computes otherwise"
        for name, value in feeds.items():
            role = roles.by_name[name]
            is_one_row = role.batch is None or role.size_in(feeds, role.batch) == role.per_row
            if not (isinstance(value, np.ndarray) and value.dtype != object and is_one_row):
                return f"{name!r} is no tensor of numbers for one row"
            if role.kind == SETTING and role.batch is not None:
                return f"nothing says what {name!r} should be in a padded row"
        return ""

    def _proven(self, step: Step) -> Proof:
        """Return the proof of joined steps for such feeds, or a failed one if NoTrial is raised."""
        stepper, roles = self._stepper, self._roles
        single = single_axes(roles, step.feeds)
        try:
            return self._divisions.proof(
                JOINED_STEPS,
                tuple((name, axis) for name, axis in single if axis != roles.by_name[name].tokens),
                lambda: try_joining(
                    stepper, text_like(stepper, step.feeds, step.held), self._divisions.tolerance
                ),
            )
        except NoTrial as cause:
            return Proof(False, str(cause))

    def _joined(
        self, step: Step, wanted: Sequence[str], options: Any, proof: Proof
    ) -> Job[StepResult]:
        """Run a step through the lobby, and return its outputs and what the sequence then holds."""
        seat, lobby, past = self._seat, self._engine.lobby, step.size.past
        places = seat.places or own_places(
            self._stepper.shelves(proof.side), step.held.values, past
        )
        row = Row(step.feeds, past, places, wanted, kept=step.feeds.keys() & step.held.values)
        join = partial(self._join, proof, options)
        ticket = Ticket(lobby, seat, row, self._kind(step, options), join)
        try:
            joint, number = yield from self._turn(ticket)
            if joint is None:
                return (yield from self._stepper.run(step, wanted, options))
            outputs = joint.outputs_of(number, proof.joins)
            values = {name: v for name, v in step.held.values.items() if name not in self._carried}
            seat.places, self._state_shapes = joint.places_of(number), joint.state_shapes
            held = replace(step.held, values=values, length=past + 1, is_seated=True)
            return [outputs[name] for name in wanted], held
        finally:
            lobby.leave(ticket)

    def _turn(self, ticket: Ticket) -> Job[tuple[JointStep | None, int]]:
        """Wait for the ticket's turn, and return the joint step that ran and the ticket's row.

        None in place of the joint step means that the sequence's step is still to run, alone.
        """
        try:
            yield ticket
            return ticket.joint, ticket.number
        except (RunError, InputError, MemoryError) as error:
            note(f"a joint step failed, so this sequence's step runs again alone: {error}")
        # Any row may be at fault, so each tries by itself, where its caches are.
        ticket.joint = ticket.join([ticket], apart(1)) if ticket.seat.places else None
        if ticket.joint:
            yield ticket.joint
        return ticket.joint, 0

    def _join(
        self, proof: Proof, options: Any, seated: Sequence[Ticket | Seat], seating: Seating
    ) -> JointStep:
        """Return the joint step of the rows `seated`, in which a `Seat` is an absent sequence."""
        like = next(each.row for each in seated if isinstance(each, Ticket))
        rows = [
            each.row
            if isinstance(each, Ticket)
            else absent_row(self._roles, like, each.length, each.places)
            for each in seated
        ]
        return JointStep(self._engine.chain, self._roles, proof.side, rows, seating, options)

    def _kind(self, step: Step, options: Any) -> Hashable:
        """Return all that two steps must have in common to be joined."""
        roles, held = self._roles, step.held
        if not held.is_seated:
            self._cache_shapes = row_shapes(roles.of_kind(CACHE), held.values)
            self._state_shapes = row_shapes(states_of(roles), held.values)
        traits = [id(self._proof), id(options), self._cache_shapes, self._state_shapes]
        for name, value in sorted(step.feeds.items()):
            role, shape = roles.by_name[name], list(value.shape)
            if role.past is not None and follows_from_size(role) and not self._has_fixed_lengths:
                shape[role.past] = 0
            is_shared = role.batch is None and not follows_from_size(role)
            traits.append((name, value.dtype, *shape, value.tobytes() if is_shared else None))
        return tuple(traits)
