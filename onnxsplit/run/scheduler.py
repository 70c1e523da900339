"""Admitting jobs in order, driving them from stage to stage, and answering their futures.

A job is *accepted* into a line, and *admitted* once it is near enough to the front of that line. It
then begins on the first stage's worker, and is resumed by whichever worker ends its wait. A job
that has the stages to itself may run in its caller's thread instead.
"""

import contextvars
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator
from concurrent import futures
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from ..errors import RunError
from .jobs import Awaited, Job, Workers, error_of

T = TypeVar("T")
Callback = Callable[[Future[Any]], object]

_BACKLOG = 2
"""The number of requests that are accepted before they may begin, and so can still be cancelled."""
_PATIENCE_SECONDS = 1.0
"""The seconds to wait for work whose answer nobody wants."""


class _Condition(type(threading.RLock())):  # type: ignore[misc]
    """A `threading.Condition` that is its own lock, which `with` takes in one step.

    The standard one takes its lock in Python code. Ctrl-C there leaves the lock held, and the
    worker that settles the future would wait for it for ever.
    """

    wait, notify, notify_all = (
        threading.Condition.wait,
        threading.Condition.notify,
        threading.Condition.notify_all,
    )

    def __init__(self) -> None:
        self._waiters: deque[object] = deque()


class Answer(Future[T]):
    """A future whose callbacks hold up no stage, and that a forked child does not wait for."""

    def __init__(self) -> None:
        super().__init__()
        self._condition = _Condition()
        self._process = os.getpid()
        self._settler: threading.Thread | None = None
        self._due: list[Callback] = []

    def result(self, timeout: float | None = None) -> T:
        self._check_process()
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._check_process()
        return super().exception(timeout)

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        """Add a callback. If `settle` triggers it, it is put off until `call_back`."""

        def call_or_put_off(future: Any) -> None:
            if future._settler is threading.current_thread():
                future._due.append(fn)
            else:
                fn(future)

        super().add_done_callback(call_or_put_off)

    def settle(self, result: T, error: BaseException | None) -> bool:
        """Set the result or the error, and tell whether there are callbacks for `call_back`."""
        self._settler = threading.current_thread()
        self.set_result(result) if error is None else self.set_exception(error)
        self._settler = None
        return bool(self._due)

    def call_back(self) -> None:
        """Call the callbacks that `settle` has put off."""
        while self._due:
            super().add_done_callback(self._due.pop(0))  # which calls it, and logs what it raises

    def _check_process(self) -> None:
        if self._process != os.getpid() and not self.done():
            raise RunError(
                "this request was under way at the fork, in the parent. Submit it again."
            )


class LoopAnswer(Answer[T]):
    """A future for asyncio alone, whose callback never blocks and so needs no thread."""

    add_done_callback = Future.add_done_callback


def refused(error: Exception) -> Future[Any]:
    """Return a future that has already failed with `error`."""
    future: Future[Any] = Future()
    future.set_exception(error)
    return future


@dataclass(eq=False)
class Line:
    """Jobs that begin in order, `width` at a time. Submitting waits while `room` are unfinished."""

    width: int = 1
    room: int = 1
    entries: dict["_Entry", None] = field(default_factory=dict)


@dataclass(eq=False)
class _Entry:
    """A job that has been accepted."""

    job: Job[Any]
    line: Line
    answer: Answer[Any]
    context: contextvars.Context = field(default_factory=contextvars.copy_context)
    admitted: bool = False
    awaited: Awaited | None = None
    stopped: bool = False
    is_with_workers: bool = False
    ended: SimpleQueue[None] = field(default_factory=SimpleQueue)
    """The signal to wait on for the job's end. Ctrl-C could leave the answer's own lock held."""


class Scheduler:
    """The driver of jobs on the stages' workers, which also tracks the calls under way.

    A future's callbacks get a thread of their own once its job has ended, so they may do anything.
    """

    def __init__(self, stages: int) -> None:
        self.requests = Line(stages + 1, stages + 1 + _BACKLOG)
        """The line of a pipeline's own requests. Each sequence has another."""
        self.workers = Workers(stages, lambda: not self._entries)
        self._lock = self.workers.lock
        self._changed = threading.Condition(self._lock)
        # These are sets, since Ctrl-C could leave a count off by one.
        self._calls: set[object] = set()
        self._entries: set[_Entry] = set()
        self._calling_back: list[threading.Thread] = []
        self.closed = False

    @property
    def idle(self) -> bool:
        return not (self._calls or self._entries)

    @contextmanager
    def call(self) -> Iterator[None]:
        """Register a call that works in the caller's own thread, so that `close` waits for it.

        Raise RunError if the pipeline is closed.
        """
        token = object()
        try:
            with self._lock:
                self._check_open()
                self._calls.add(token)
            yield
        finally:
            with self._lock:
                self._calls.discard(token)
                self._changed.notify_all()

    def submit(
        self, job: Job[T], line: Line, answer: Answer[T] | None = None, wait: bool = True
    ) -> Future[T]:
        """Add a job to a line, and return its future.

        With `wait`, block while the line is full. Without it, the job is accepted all the same.
        """
        entry = _Entry(job, line, answer or Answer())
        try:
            with self._lock:
                self._check_open()
                if wait and len(line.entries) >= line.room:
                    with self.call():
                        self._changed.wait_for(lambda: len(line.entries) < line.room)
                self._accept(entry)
        except BaseException:
            self._withdraw(entry)
            raise
        return entry.answer

    def offer(self, job: Job[None], line: Line) -> None:
        """Add a job that only frees memory, unless the pipeline is closed or stays locked.

        The garbage collector may call this in a new thread, which the lock's holder waits for, or
        as the interpreter ends, when no thread can start.
        """
        try:
            if not sys.is_finalizing() and self._lock.acquire(timeout=_PATIENCE_SECONDS):
                with suppress(RunError):
                    self.submit(job, line, wait=False)
        finally:
            with suppress(RuntimeError):  # it was not acquired
                self._lock.release()

    def run(self, job: Job[T], line: Line, even_if_closed: bool = False) -> T:
        """Run a job and return its result. If no other is under way, it starts in this thread."""
        answer: Answer[T] = Answer()
        entry = _Entry(job, line, answer)
        try:
            with self._lock:
                if not even_if_closed:
                    self._check_open()
                is_alone = entry.admitted = not self._entries
                self._accept(entry)
            if is_alone:
                self._begin(entry, here=True)
            entry.ended.get()
        except BaseException:
            self._withdraw(entry)
            if entry in self._entries:  # a step that is past stopping counts before this returns
                with suppress(Empty):
                    entry.ended.get(timeout=_PATIENCE_SECONDS)
            raise
        return answer.result()

    def abandon(self, answers: Collection[Future[Any]]) -> None:
        """Cancel the requests of `answers`, and give those that have begun a moment to end.

        The wait is bounded, since the garbage collector may call this while any lock is held.
        """
        unwanted = list(answers)
        for answer in unwanted:
            answer.cancel()
        futures.wait(unwanted, _PATIENCE_SECONDS)
        self.workers.dismiss(_PATIENCE_SECONDS)

    def close(self, cancel: bool = False) -> None:
        """Refuse new calls, and wait for those under way.

        With `cancel`, the pipeline's own requests that have not been admitted are cancelled first.
        """
        with self._lock:
            self.closed = True
            backlog = [entry for entry in self.requests.entries if cancel and not entry.admitted]
        for entry in backlog:
            entry.answer.cancel()
        with self._lock:
            self._changed.wait_for(lambda: self.idle)
            threads = list(self._calling_back)
        self.workers.release()
        self.workers.dismiss(None)
        if threading.current_thread() not in threads:  # one callback may be waiting for another
            for thread in threads:
                thread.join(_PATIENCE_SECONDS if cancel else None)

    def _check_open(self) -> None:
        if self.closed:
            raise RunError("the pipeline is closed. Open a new one.")

    def _withdraw(self, entry: _Entry) -> None:
        """Withdraw a job whose caller has had Ctrl-C. One that has begun fails at its next wait."""
        entry.stopped = True
        if entry.awaited:
            entry.awaited.stop()
        elif entry.answer.cancel():
            self._finish(entry, None, None)

    def _accept(self, entry: _Entry) -> None:
        self._entries.add(entry)
        entry.line.entries[entry] = None
        if not entry.admitted:
            self.workers.start()
            self._admit(entry.line)

    def _admit(self, line: Line) -> None:
        """Queue the beginning of each job that has newly come within the line's `width`."""
        for entry in islice(line.entries, line.width):
            if not entry.admitted:
                self.workers.post(0, partial(self._begin, entry))
                entry.admitted = True

    def _begin(self, entry: _Entry, here: bool = False) -> None:
        """Begin a job, unless it was cancelled. `here` says that this is the caller's thread."""
        try:
            with self._lock:
                is_wanted = entry in self._entries and entry.answer.set_running_or_notify_cancel()
                if not is_wanted:
                    self._finish(entry, None, None)
            self._resume(entry, None, here)
        except BaseException as interrupt:  # only the caller's thread can be interrupted
            self._fail(entry, interrupt, here)

    def _resume(self, entry: _Entry, error: BaseException | None, here: bool = False) -> None:
        """Run a job up to its next wait in the queues. `error` is how its last wait ended."""
        try:
            while entry in self._entries:
                resume = partial(entry.job.throw, error) if error else partial(next, entry.job)
                entry.awaited = awaited = entry.context.run(resume)
                if entry.stopped:
                    error = CancelledError()
                elif here and awaited.may_run_here:
                    error = error_of(awaited)
                elif here:
                    self.workers.start()
                    self.workers.post(0, partial(self._take_over, entry, awaited))
                    break
                else:
                    awaited.start(self.workers, partial(self._resume, entry))
                    break
            else:
                entry.job.close()  # it was given up during its wait, and frees what it had taken
        except StopIteration as end:
            self._finish(entry, end.value, None)
        except BaseException as failure:
            self._fail(entry, failure, here)

    def _take_over(self, entry: _Entry, awaited: Awaited) -> None:
        """Start what a job in its caller's thread waits for, unless Ctrl-C has ended the job."""
        with self._lock:
            entry.is_with_workers = entry in self._entries
        if entry.is_with_workers:
            awaited.start(self.workers, partial(self._resume, entry))

    def _fail(self, entry: _Entry, failure: BaseException, here: bool) -> None:
        """End a job with an error. Once the workers have it, its caller may only ask it to stop."""
        with self._lock:
            if here and entry.is_with_workers:
                raise failure
            self._finish(entry, None, failure)

    def _finish(self, entry: _Entry, result: Any, error: BaseException | None) -> None:
        """Take a job out of its line, admit the next, settle its answer and start its callbacks."""
        with self._lock:
            entry.awaited = None
            entry.line.entries.pop(entry, None)
            self._admit(entry.line)
            self._entries.discard(entry)
            self._changed.notify_all()
            has_callbacks = not entry.answer.done() and entry.answer.settle(result, error)
            entry.ended.put(None)
            if not has_callbacks:
                return
            thread = threading.Thread(target=entry.answer.call_back, name="onnxsplit", daemon=False)
            self._calling_back = [each for each in self._calling_back if each.is_alive()]
            with suppress(RuntimeError):  # no more threads, or the interpreter is exiting
                thread.start()
                self._calling_back.append(thread)
                return
        entry.answer.call_back()
