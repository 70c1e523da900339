"""How the library tells an observer what it is doing. With no observer, this costs nothing."""

from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")
Advance = Callable[[int], object]

PUBLISHED = "outputs published"
"""The event that an observer hears of each time that an output takes its place."""


class Observer:
    """Hears of phases and notes. This one ignores them."""

    def phase(self, name: str, total: int, unit: str) -> AbstractContextManager[Advance]:
        return nullcontext(lambda amount: None)

    def note(self, text: str) -> None:
        pass

    def count(self, event: str) -> None:
        pass


_SILENT = Observer()
_observer: ContextVar[Observer] = ContextVar("observer", default=_SILENT)


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def phase(name: str, total: int = 0, unit: str = "B") -> AbstractContextManager[Advance]:
    """Enter a phase of `total` units; the value is a function that counts units as done."""
    return _observer.get().phase(name, total, unit)


def note(text: str) -> None:
    _observer.get().note(text)


def count(event: str) -> None:
    _observer.get().count(event)


class _Stoppable(Observer):
    """Hears nothing of work in the background, but ends it at its next step when told to."""

    stopped = False

    def phase(self, name: str, total: int, unit: str) -> AbstractContextManager[Advance]:
        return nullcontext(self._advance)

    def _advance(self, amount: int) -> None:
        if self.stopped:
            raise CancelledError


@contextmanager
def in_background(work: Callable[[], T]) -> Iterator[Callable[[], T]]:
    """Start some work in another thread, and yield the function that waits for its result."""
    observer = _Stoppable()

    def observed() -> T:
        with observing(observer):
            return work()

    with ThreadPoolExecutor(1, "onnxsplit-background") as pool:
        try:
            yield pool.submit(observed).result
        finally:
            observer.stopped = True
