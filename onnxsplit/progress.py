"""How the library tells an observer what it is doing. With no observer, this costs nothing."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

Advance = Callable[[int], object]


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
