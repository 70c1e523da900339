"""Sorting the waiting one-token steps of many sequences into joint steps.

Each sequence has a *seat*, and each of its waiting steps a *ticket*. A *group* is a set of
sequences that keep their rows from one joint step to the next. There is a group for each stage, so
that all stages have work, or more if the groups would be too large. A sequence that was answered
lately is *expected* back, and a group that lacks it waits for a moment.

The lobby only says which row each sequence is to have. The joint step moves the caches.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import NamedTuple
from weakref import WeakSet, WeakValueDictionary

from .blocks import Block, Places, Shelf
from .joint_step import JoinedFeeds, JointStep, Row, Seating
from .passage import Done
from .workers import Workers

_PATIENCE_SHARE, _MOST_PATIENCE = 0.1, 0.01
"""The longest wait for expected sequences: as a fraction of a step's time, and in seconds.

Callers that were answered together come back one by one. The shorter of the two limits applies.
"""
_ROUNDS_MISSED = 2
"""The rounds, of a step for each group, after which a sequence is no longer expected back."""


@dataclass(eq=False)
class Group:
    """Sequences that keep their rows from one joint step to the next, so that no cache moves."""

    seats: WeakValueDictionary[int, "Seat"] = field(default_factory=WeakValueDictionary)
    blocks: WeakValueDictionary[Shelf, Block] = field(default_factory=WeakValueDictionary)
    feeds: JoinedFeeds = field(default_factory=dict)


@dataclass(eq=False)
class Seat:
    """What the lobby knows of one sequence. The sequence frees its row by dropping this."""

    places: Places = field(default_factory=dict)
    """Where its caches and states are. This is empty while the sequence holds them by itself."""
    group: Group | None = None
    kind: Hashable = None
    """The kind of its last step."""
    length: int = 0
    """An upper bound on the number of tokens in its row."""
    answered: int = 0
    """The number of steps that had been started when it was last answered."""


@dataclass(eq=False)
class Ticket:
    """A waiting step. When it is resumed, it has run in `joint`, or else is to run alone."""

    lobby: "Lobby"
    seat: Seat
    row: Row
    kind: Hashable
    """What steps must have in common to be joined."""
    join: Callable[[Sequence["Ticket | Seat"], Seating], JointStep]
    joint: JointStep | None = None
    number: int = 0
    """Its row in `joint`."""
    since: float = 0.0
    """The time at which it began to wait, and later to run. It is 0 unless it enters the lobby."""
    stopped: bool = False

    @property
    def may_run_here(self) -> bool:
        return not self.seat.places

    def run_here(self) -> None:
        """Do nothing: with no other job under way, the step may run alone at once."""

    def start(self, workers: Workers, done: Done) -> None:
        self._done = done
        self.lobby.enter(self)

    def stop(self) -> None:
        self.stopped = True

    def resume(self, error: BaseException | None) -> None:
        self._done(CancelledError() if self.stopped else error)


class _Choice(NamedTuple):
    """The steps that are to run next."""

    tickets: list[Ticket]
    group: Group
    size: int
    """The number of rows that the group should have, if all groups are to be of one size."""
    may_grow: bool
    """Whether a sequence that belongs in the group is expected back."""


class Lobby:
    """The waiting room for steps, which keeps up to one joint step under way for each stage.

    A joint step has at most `most_rows` sequences. Only workers take the lobby's lock or move its
    seats, since a caller's thread may be interrupted anywhere.
    """

    def __init__(self, workers: Workers, most_rows: int) -> None:
        self._workers, self._stages, self._most_rows = workers, len(workers.queues), most_rows
        self._lock = threading.RLock()
        self._arrivals: deque[Ticket] = deque()
        self._waiting: list[Ticket] = []
        self._running: dict[Ticket, Group] = {}
        self._expected: WeakSet[Seat] = WeakSet()
        self._started = 0
        self._last_answer = self._patience = 0.0

    def enter(self, ticket: Ticket) -> None:
        """Add a ticket, for the first stage's worker to consider. Any thread may call this."""
        ticket.since = time.perf_counter()
        self._arrivals.append(ticket)
        self._workers.post(0, self._start_next)

    def leave(self, ticket: Ticket) -> None:
        """Note that a ticket's step has ended, well or not, and expect its sequence back."""
        if not ticket.since:
            return
        with self._lock:
            if (group := self._running.pop(ticket, None)) is None:
                return
            ticket.seat.answered, self._last_answer = self._started, time.perf_counter()
            self._patience = min(
                _PATIENCE_SHARE * (self._last_answer - ticket.since), _MOST_PATIENCE
            )
            self._expected.add(ticket.seat)
            if self._waiting and group not in self._running.values():
                self._workers.post(0, self._start_next)

    def forget(self, seat: Seat) -> None:
        """Stop expecting a sequence, and free its row for the next one that needs a row."""
        with self._lock:
            self._expected.discard(seat)
            _unseat(seat)

    def _start_next(self) -> None:
        """Start the next joint step if there is room, or set an alarm if more rows are expected."""
        with self._lock:
            self._let_in()
            if not self._waiting or len(set(self._running.values())) >= self._stages:
                return
            tickets, group, size, may_grow = self._choose()
            moment = max(self._last_answer, min(each.since for each in tickets)) + self._patience
            if may_grow and time.perf_counter() < moment:
                self._workers.set_alarm(self._start_next, moment)
                return
            self._waiting = [ticket for ticket in self._waiting if ticket not in tickets]
            self._running |= dict.fromkeys(tickets, group)
            self._started += 1
            joint, error = None, None
            try:
                if len(tickets) > 1 or tickets[0].seat.places:
                    joint = self._joint_step(tickets, group, size)
            except Exception as failure:
                error = failure
            for ticket in tickets:
                ticket.since, ticket.joint = time.perf_counter(), joint
            if self._waiting:
                self._workers.post(0, self._start_next)
        if joint:
            joint.enter(self._workers, partial(_resume_all, tickets))
        else:
            _resume_all(tickets, error)

    def _let_in(self) -> None:
        while self._arrivals:
            self._waiting.append(ticket := self._arrivals.popleft())
            ticket.seat.kind = ticket.kind
            self._expected.discard(ticket.seat)

    def _choose(self) -> _Choice:
        """Choose the steps that are to run together next, and their group.

        They are of the same kind as the oldest step whose group is not running. The active
        sequences are spread evenly over as many groups as there should be. A move copies a row, so
        a sequence stays in its group unless there are too many groups, or too few.
        """
        busy = set(self._running.values())
        oldest = next((t for t in self._waiting if t.seat.group not in busy), self._waiting[0])
        alike = [ticket for ticket in self._waiting if ticket.kind == oldest.kind]
        expected = self._still_expected(oldest.kind)
        running = (ticket.seat for ticket in self._running if ticket.kind == oldest.kind)
        active = [*(ticket.seat for ticket in alike), *expected, *running]
        due_groups = self._groups_for(len(active))
        size = math.ceil(len(active) / due_groups)
        surplus = len({seat.group for seat in active} - {None}) - due_groups
        ready = (t.seat.group for t in alike if t.seat.group and t.seat.group not in busy)
        home = next(ready, None) if surplus >= 0 or oldest.seat.group else None  # None: a new group

        def is_welcome(seat: Seat) -> bool:
            has_missed_its_group = home is None and seat.group in busy
            return seat.group in (home, None) or has_missed_its_group or surplus > 0

        welcome = [ticket for ticket in alike if is_welcome(ticket.seat)]
        own = [ticket for ticket in welcome if ticket.seat.group is home]
        others = sorted((t for t in welcome if t not in own), key=lambda t: bool(t.seat.group))
        tickets = [*own, *others][:size]
        lacks_its_own = len(own) < size and any(seat.group is home for seat in expected)
        has_room = len(tickets) < size and any(not home or is_welcome(seat) for seat in expected)
        return _Choice(tickets, home or Group(), size, lacks_its_own or has_room)

    def _groups_for(self, sequences: int) -> int:
        return max(min(self._stages, sequences), math.ceil(sequences / self._most_rows))

    def _still_expected(self, kind: Hashable) -> list[Seat]:
        """Forget the sequences that have stayed away too long, and return the others of `kind`."""
        everyone = len(self._expected) + len(self._waiting) + len(self._running)
        rounds = _ROUNDS_MISSED * max(self._stages, self._groups_for(everyone))
        for seat in list(self._expected):
            if self._started - seat.answered > rounds:
                self.forget(seat)
        return [seat for seat in self._expected if seat.kind == kind]

    def _joint_step(self, tickets: Sequence[Ticket], group: Group, size: int) -> JointStep:
        """Seat the tickets in a group, and return their joint step.

        Its batch reaches from the first of their rows to the last, with any absent sequence
        between.
        """
        present = {ticket.seat: ticket for ticket in tickets}
        seats = self._rearranged(group, tickets, size)
        rows = {seat: row for row, seat in seats.items() if seat in present}
        start, stop = min(rows.values()), max(rows.values()) + 1
        for seat, ticket in present.items():
            seat.length, ticket.number = ticket.row.past + 1, rows[seat] - start
        batch = [present.get(seats[row], seats[row]) for row in range(start, stop)]
        return tickets[0].join(batch, Seating(group.blocks, start, self._most_rows, group.feeds))

    def _rearranged(self, group: Group, tickets: Sequence[Ticket], size: int) -> dict[int, Seat]:
        """Give each ticket a row in a group, and return the group's seats by row.

        An absent sequence that is expected back keeps its row, if the group has room and the caches
        are extended in place. Moving it would then cost a copy.
        """
        present, first = [ticket.seat for ticket in tickets], tickets[0]
        is_in_place = any(shelf.in_place for shelf in first.row.places)
        absent = [seat for _, seat in sorted(group.seats.items()) if seat not in present]
        keeping = [s for s in absent if s in self._expected and s.places and s.kind == first.kind]
        for seat in set(absent) - {*keeping[: size - len(tickets) if is_in_place else 0]}:
            _unseat(seat)
        for seat in (seat for seat in present if seat.group is not group):
            _seat(seat, group)
        for _, seat in sorted(group.seats.items(), reverse=True):
            if seat in present:
                _seat(seat, group)  # this closes the gaps between rows
        return dict(group.seats)


def _seat(seat: Seat, group: Group) -> None:
    """Give a sequence the first free row of a group, which may be the one that it had."""
    _unseat(seat)
    group.seats[next(row for row in count() if row not in group.seats)] = seat
    seat.group = group


def _unseat(seat: Seat) -> None:
    for row, other in list(seat.group.seats.items()) if seat.group else ():
        if other is seat and seat.group:
            del seat.group.seats[row]
    seat.group = None


def _resume_all(tickets: Sequence[Ticket], error: BaseException | None) -> None:
    for ticket in tickets:
        ticket.resume(error)
