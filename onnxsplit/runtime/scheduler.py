"""Overlapping requests. Each has a thread of its own, and waits for its turn at each stage."""

import os
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from ..errors import RunError

T = TypeVar("T")

_BACKLOG = 2
"""Requests that are accepted before they have a thread, and so can still be cancelled."""
_PATIENCE = 1.0
"""Seconds to wait for a thread whose answer nobody wants."""


class _Future(Future[T]):
    """A future that a forked child does not wait for in vain."""

    def __init__(self) -> None:
        super().__init__()
        self._process = os.getpid()

    def result(self, timeout: float | None = None) -> T:
        self._check_process()
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._check_process()
        return super().exception(timeout)

    def _check_process(self) -> None:
        if self._process != os.getpid() and not self.done():
            raise RunError(
                "this request was under way at the fork, in the parent. Submit it again."
            )


class Turns:
    """A lock that is granted in the order in which it was asked for."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._line: dict[object, None] = {}

    def __len__(self) -> int:
        return len(self._line)

    def join(self, ticket: object, shorter_than: int | None = None) -> None:
        """Take a place in the line, perhaps waiting for it to get short enough."""
        with self._lock:
            self._changed.wait_for(lambda: shorter_than is None or len(self) < shorter_than)
            self._line.setdefault(ticket)

    def leave(self, ticket: object) -> None:
        with self._lock:
            self._line.pop(ticket, None)
            self._changed.notify_all()

    @contextmanager
    def take(self, ticket: object = None) -> Iterator[None]:
        """Hold the lock, from the place of a ticket that has joined, or else from the back."""
        ticket = ticket or object()
        try:
            with self._lock:
                self.join(ticket)
                self._changed.wait_for(lambda: next(iter(self._line)) is ticket)
            yield
        finally:
            self.leave(ticket)


class Scheduler:
    """Counts the calls under way, and runs a bounded number of them in the background.

    A future is resolved after its request has left the pipeline, so its callbacks may do anything.
    """

    def __init__(self, stages: int) -> None:
        self.turns = [Turns() for _ in range(stages)]
        self._most_running = stages + 1
        self.capacity = self._most_running + _BACKLOG
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        # Sets rather than counts, which Ctrl-C could leave one off.
        self._calls: set[object] = set()
        self._running: set[object] = set()
        self._backlog: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._threads: dict[threading.Thread, Future[Any]] = {}
        self.closed = False

    @property
    def idle(self) -> bool:
        return not (self._calls or self._running)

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

    def submit(self, work: Callable[[], T], wait: bool = True) -> Future[T]:
        """Start some work. While the pipeline is full, `wait` here, or else in the backlog."""
        future: Future[T] = _Future()
        with self.call(), self._lock:
            self._changed.wait_for(lambda: not (wait and self._is_full))
            self._backlog.append((future, work))
            self._start_next()
        return future

    @property
    def _is_full(self) -> bool:
        return len(self._running) + len(self._backlog) >= self.capacity

    def start(self, work: Callable[[], T]) -> Future[T]:
        """Start some work at once, however full the pipeline is. Its caller bounds their number."""
        future: Future[T] = _Future()
        with self._lock:
            self._check_open()
            self._start(future, work, self._calls)
        return future

    def abandon(self, futures: Collection[Future[Any]]) -> None:
        """Cancel some requests, and give the threads of the others a moment to end.

        The wait is bounded, since the collector may call this while any lock is held.
        """
        for future in list(futures):
            future.cancel()
        for thread, future in self._others().items():
            if future in futures:
                thread.join(_PATIENCE)

    def close(self, cancel: bool = False) -> None:
        """Refuse new calls, and wait for those under way."""
        with self._lock:
            self.closed = True
            waiting = [future for future, _ in self._backlog if cancel]
        for future in waiting:
            future.cancel()
        with self._lock:
            self._changed.wait_for(lambda: self.idle)
        for thread in self._others():
            thread.join(_PATIENCE if cancel else None)

    def _check_open(self) -> None:
        if self.closed:
            raise RunError("the pipeline is closed. Open a new one.")

    def _start_next(self) -> None:
        while self._backlog and len(self._running) < self._most_running:
            self._start(*self._backlog.popleft(), self._running)

    def _start(self, future: Future[T], work: Callable[[], T], counted_in: set[object]) -> None:
        thread = threading.Thread(
            target=self._work, args=(future, work), name="onnxsplit", daemon=False
        )
        self._threads = {t: f for t, f in self._threads.items() if t.is_alive()}
        try:
            counted_in.add(future)
            self._threads[thread] = future
            thread.start()
        except RuntimeError as error:  # no more threads, or the interpreter is exiting
            counted_in.discard(future)
            if future.set_running_or_notify_cancel():
                future.set_exception(RunError(f"cannot start the request: {error}."))
        except KeyboardInterrupt:
            if future.cancel():
                counted_in.discard(future)
            raise

    def _work(self, future: Future[T], work: Callable[[], T]) -> None:
        resolve: Callable[[], None] | None = None
        try:
            if future.set_running_or_notify_cancel():
                resolve = partial(future.set_result, work())
        except BaseException as error:
            resolve = partial(future.set_exception, error)
        with self._lock:
            self._running.discard(future)
            self._calls.discard(future)
            self._start_next()
            self._changed.notify_all()
        if resolve:
            resolve()

    def _others(self) -> dict[threading.Thread, Future[Any]]:
        """Return the threads to wait for. A callback waits for none, since one may wait for it."""
        with self._lock:
            threads = {
                thread: future for thread, future in self._threads.items() if thread.is_alive()
            }
        return {} if threading.current_thread() in threads else threads


def refused(error: Exception) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_exception(error)
    return future
