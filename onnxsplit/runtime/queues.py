"""Overlapping requests: one thread and one bounded queue for each stage."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

from .chain import Chain
from .routing import Request

QUEUE_LENGTH = 2
_LINGER_SECONDS = 0.1


@dataclass
class _Job:
    """A request, and the future that will hold its outputs."""

    request: Request
    future: Future[list[Any]]


class _StageQueue:
    """One stage's waiting jobs. Its thread lives only while there is work."""

    def __init__(self, name: str, handle: Callable[[_Job], None]) -> None:
        self._name, self._handle = name, handle
        self._jobs: deque[_Job] = deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._running = self._retiring = False

    def put(self, job: _Job) -> None:
        with self._changed:
            self._changed.wait_for(lambda: len(self._jobs) < QUEUE_LENGTH)
            if not self._running:
                self._thread = threading.Thread(target=self._work, name=self._name)
                self._thread.start()
                self._running, self._retiring = True, False
            self._jobs.append(job)
            self._changed.notify_all()

    def retire(self) -> None:
        """Wait for the thread to finish what is queued, and end."""
        with self._changed:
            self._retiring, thread = True, self._thread
            self._changed.notify_all()
        if thread and thread is not threading.current_thread():
            thread.join()

    def _work(self) -> None:
        while job := self._next():
            self._handle(job)
            del job

    def _next(self) -> _Job | None:
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._retiring, _LINGER_SECONDS)
            self._running = bool(self._jobs)
            self._changed.notify_all()
            return self._jobs.popleft() if self._jobs else None


class StageQueues:
    """Passes requests from one stage's queue to the next."""

    def __init__(self, chain: Chain) -> None:
        self._chain = chain
        self._queues = [
            _StageQueue(f"onnxsplit-stage-{index}", partial(self._advance, index))
            for index in range(len(chain.stages))
        ]
        self._unfinished: set[Future[list[Any]]] = set()

    def submit(self, request: Request) -> Future[list[Any]]:
        """Queue a request, waiting while the first queue is full."""
        future: Future[list[Any]] = Future()
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        try:
            self._queues[0].put(_Job(request, future))
        except BaseException:
            future.cancel()
            raise
        return future

    def abandon(self, futures: Iterable[Future[list[Any]]]) -> None:
        """Drop some requests, and end the threads unless others keep them busy."""
        for future in [future for future in futures if not future.cancel()]:
            future.exception()
        if all(future.done() for future in self._unfinished.copy()):
            self.drain()

    def drain(self, cancel: bool = False) -> None:
        for future in self._unfinished.copy() if cancel else ():
            future.cancel()
        for queue in self._queues:
            queue.retire()

    def _advance(self, index: int, job: _Job) -> None:
        if index == 0 and not job.future.set_running_or_notify_cancel():
            return
        try:
            self._chain.advance(index, job.request)
            if index + 1 < len(self._queues):
                self._queues[index + 1].put(job)
            else:
                job.future.set_result(self._chain.results(job.request))
        except Exception as error:
            job.future.set_exception(error)
