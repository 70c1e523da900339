"""Overlapping requests. Each has a thread of its own, and waits for its turn at each stage."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from ..errors import RunError

T = TypeVar("T")

WAITING = 2
"""Requests under way, beyond one for each stage."""


class Turns:
    """A lock that is granted in the order in which it was asked for."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._line: deque[object] = deque()

    @contextmanager
    def take(self) -> Iterator[None]:
        ticket = object()
        try:
            with self._lock:
                self._line.append(ticket)
                self._changed.wait_for(lambda: self._line[0] is ticket)
            yield
        finally:
            with self._lock:
                self._line.remove(ticket)
                self._changed.notify_all()


class Scheduler:
    """Counts the calls under way, and runs a bounded number of them in the background.

    A future is resolved after its request has left the pipeline, so its callbacks may do anything.
    """

    def __init__(self, stages: int) -> None:
        self.turns = [Turns() for _ in range(stages)]
        self.capacity = stages + WAITING
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        # Sets rather than counts, which Ctrl-C could leave one off.
        self._calls: set[object] = set()
        self._running: set[Future[Any]] = set()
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
        future: Future[T] = Future()
        with self._lock:
            self._changed.wait_for(lambda: len(self._running) < self.capacity or not wait)
            self._check_open()
            self._backlog.append((future, work))
            self._start_next()
        return future

    def abandon(self, futures: Iterable[Future[Any]]) -> None:
        """Cancel some requests, and wait for the threads of those that have started."""
        started = {future for future in futures if not future.cancel()}
        self._join(lambda future: future in started or future.done())

    def close(self, cancel: bool = False) -> None:
        """Refuse new calls, and wait for those under way."""
        with self._lock:
            self.closed = True
            waiting = [future for future, _ in self._backlog if cancel]
        for future in waiting:
            future.cancel()
        with self._lock:
            self._changed.wait_for(lambda: self.idle)
        self._join(lambda future: True)

    def _check_open(self) -> None:
        if self.closed:
            raise RunError("the pipeline is closed. Open a new one.")

    def _start_next(self) -> None:
        while self._backlog and len(self._running) < self.capacity:
            future, work = self._backlog.popleft()
            thread = threading.Thread(target=self._work, args=(future, work), name="onnxsplit")
            self._threads = {t: f for t, f in self._threads.items() if t.is_alive()}
            try:
                self._running.add(future)
                self._threads[thread] = future
                thread.start()
            except RuntimeError as error:  # no more threads, or the interpreter is exiting
                self._running.discard(future)
                if future.set_running_or_notify_cancel():
                    future.set_exception(RunError(f"cannot start the request: {error}."))
            except KeyboardInterrupt:
                if future.cancel():
                    self._running.discard(future)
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
            self._start_next()
            self._changed.notify_all()
        if resolve:
            resolve()

    def _join(self, chosen: Callable[[Future[Any]], bool]) -> None:
        """A callback waits for no other, since that one may be waiting for it."""
        with self._lock:
            threads = dict(self._threads)
        if threading.current_thread() not in threads:
            for thread, future in threads.items():
                if thread.is_alive() and chosen(future):
                    thread.join()
