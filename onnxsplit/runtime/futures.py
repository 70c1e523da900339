"""The futures in which a pipeline or a sequence gives its results to callers."""

import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from ..errors import RunError

T = TypeVar("T")
Callback = Callable[[Future[Any]], object]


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
