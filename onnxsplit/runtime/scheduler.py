"""Admitting jobs in order, driving them from stage to stage, and closing when all are done."""

import contextvars
import threading
from collections.abc import Collection, Iterator
from concurrent import futures
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from queue import SimpleQueue
from typing import Any, TypeVar

from ..errors import RunError
from .futures import Answer
from .passage import Awaited, Job
from .workers import Workers

T = TypeVar("T")

_BACKLOG = 2
"""Requests that are accepted before they may begin, and so can still be cancelled."""
_PATIENCE = 1.0
"""Seconds to wait for work whose answer nobody wants."""


@dataclass(eq=False)
class Line:
    """Jobs that begin in order, `width` at a time. Submitting waits while `room` are unfinished."""

    width: int = 1
    room: int = 1
    tasks: dict["_Task", None] = field(default_factory=dict)


@dataclass(eq=False)
class _Task:
    """A job that has been accepted."""

    job: Job[Any]
    line: Line
    answer: Answer[Any]
    context: contextvars.Context = field(default_factory=contextvars.copy_context)
    admitted: bool = False
    awaited: Awaited | None = None
    stopped: bool = False
    ended: SimpleQueue[None] = field(default_factory=SimpleQueue)
    """To wait on. Ctrl-C in a wait for the answer could leave that locked."""


class Scheduler:
    """Runs jobs on the stages' workers, and counts the calls under way.

    A future's callbacks get a thread of their own once its job has left, so they may do anything.
    """

    def __init__(self, stages: int) -> None:
        self.requests = Line(stages + 1, stages + 1 + _BACKLOG)
        """The line of a pipeline's own requests. Each sequence has another."""
        self.workers = Workers(stages, lambda: not self._tasks)
        self._lock = self.workers.lock
        self._changed = threading.Condition(self._lock)
        # Sets rather than counts, which Ctrl-C could leave one off.
        self._calls: set[object] = set()
        self._tasks: set[_Task] = set()
        self._calling_back: list[threading.Thread] = []
        self.closed = False

    @property
    def idle(self) -> bool:
        return not (self._calls or self._tasks)

    @contextmanager
    def call(self) -> Iterator[None]:
        """Count a call in the caller's own thread, which closing then waits for."""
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
        """Start a job. While its line is full, `wait` here, or else in the line."""
        task = _Task(job, line, answer or Answer())
        with self.call(), self._lock, self._withdrawn_on_failure(task):
            self._changed.wait_for(lambda: not wait or len(line.tasks) < line.room)
            self._accept(task)
        return task.answer

    def run(self, job: Job[T], line: Line, even_if_closed: bool = False) -> T:
        """Do a job and wait for it. One that has the stages to itself starts in this thread."""
        answer: Answer[T] = Answer()
        task = _Task(job, line, answer)
        with self._withdrawn_on_failure(task):
            with self._lock:
                if not even_if_closed:
                    self._check_open()
                is_alone = task.admitted = not self._tasks
                self._accept(task)
            if is_alone:
                self._begin(task, here=True)
            task.ended.get()
        return answer.result()

    def abandon(self, answers: Collection[Future[Any]]) -> None:
        """Cancel some requests, and give the others a moment to end.

        The wait is bounded, since the collector may call this while any lock is held.
        """
        unwanted = list(answers)
        for answer in unwanted:
            answer.cancel()
        futures.wait(unwanted, _PATIENCE)
        self.workers.dismiss(_PATIENCE)

    def close(self, cancel: bool = False) -> None:
        """Refuse new calls, and wait for those under way."""
        with self._lock:
            self.closed = True
            backlog = [task for task in self.requests.tasks if cancel and not task.admitted]
        for task in backlog:
            task.answer.cancel()
        with self._lock:
            self._changed.wait_for(lambda: self.idle)
            threads = list(self._calling_back)
        self.workers.dismiss(None)
        if threading.current_thread() not in threads:  # one callback may be waiting for another
            for thread in threads:
                thread.join(_PATIENCE if cancel else None)

    def _check_open(self) -> None:
        if self.closed:
            raise RunError("the pipeline is closed. Open a new one.")

    @contextmanager
    def _withdrawn_on_failure(self, task: _Task) -> Iterator[None]:
        """After Ctrl-C, a job that has begun fails at its next wait, and so changes nothing."""
        try:
            yield
        except BaseException:
            task.stopped = True
            if task.awaited:
                task.awaited.stop()
            elif task.answer.cancel():
                self._finish(task, None, None)
            raise

    def _accept(self, task: _Task) -> None:
        self._tasks.add(task)
        task.line.tasks[task] = None
        if not task.admitted:
            self.workers.start()
            self._admit(task.line)

    def _admit(self, line: Line) -> None:
        for task in islice(line.tasks, line.width):
            if not task.admitted:
                self.workers.post(0, partial(self._begin, task))
                task.admitted = True

    def _begin(self, task: _Task, here: bool = False) -> None:
        try:
            with self._lock:
                is_wanted = task in self._tasks and task.answer.set_running_or_notify_cancel()
                if not is_wanted:
                    self._finish(task, None, None)
            self._resume(task, None, here)
        except BaseException as interrupt:  # only the caller's own thread gets one
            self._finish(task, None, interrupt)

    def _resume(self, task: _Task, error: BaseException | None, here: bool = False) -> None:
        """Run a job up to its next wait in the queues. `error` is how its last wait ended."""
        try:
            while task in self._tasks:
                resume = partial(task.job.throw, error) if error else partial(next, task.job)
                task.awaited = awaited = task.context.run(resume)
                if task.stopped:
                    error = CancelledError()
                elif here and awaited.may_run_here:
                    error = _error_of(awaited)
                else:
                    self.workers.start()
                    awaited.start(self.workers, partial(self._resume, task))
                    break
            else:
                task.job.close()  # it was given up during its wait, and frees what it had taken
        except StopIteration as end:
            self._finish(task, end.value, None)
        except BaseException as failure:
            if task.awaited:
                task.awaited.stop()
            self._finish(task, None, failure)

    def _finish(self, task: _Task, result: Any, error: BaseException | None) -> None:
        with self._lock:
            task.awaited = None
            task.line.tasks.pop(task, None)
            self._admit(task.line)
            self._tasks.discard(task)
            self._changed.notify_all()
            has_callbacks = not task.answer.done() and task.answer.settle(result, error)
            task.ended.put(None)
            if not has_callbacks:
                return
            thread = threading.Thread(target=task.answer.call_back, name="onnxsplit", daemon=False)
            self._calling_back = [each for each in self._calling_back if each.is_alive()]
            with suppress(RuntimeError):  # no more threads, or the interpreter is exiting
                thread.start()
                self._calling_back.append(thread)
                return
        task.answer.call_back()


def _error_of(awaited: Awaited) -> Exception | None:
    try:
        awaited.run_here()
    except Exception as error:
        return error
    return None
