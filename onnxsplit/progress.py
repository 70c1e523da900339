"""How the library tells what it is doing: in the log, and to an observer that may draw bars."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")
Advance = Callable[[int], object]
"""Counts some units of a phase as done."""

PUBLISHED = "outputs published"
"""The event that an observer hears of each time that an output takes its place."""

logger = logging.getLogger("onnxsplit")


class Observer:
    """Hears of phases and events. This one ignores them."""

    def phase(self, name: str, total: int, unit: str) -> AbstractContextManager[Advance]:
        return nullcontext(lambda amount: None)

    def count(self, event: str) -> None:
        pass


class Bars(Observer):
    """Shows the innermost phase in one line of stderr, with a bar if its length is known."""

    def __init__(self, delay: float = 0) -> None:
        self._delay = delay
        self._open: list[Any] = []

    @contextmanager
    def phase(self, name: str, total: int, unit: str) -> Iterator[Advance]:
        from tqdm import tqdm

        bar = tqdm(
            desc=name,
            total=total,
            unit=unit,
            unit_scale=unit == "B",
            bar_format=None if total else "{desc}...",
            delay=self._delay,
            leave=False,
            position=0,
        )
        self._open.append(bar)
        try:
            yield bar.update
        finally:
            self._open.pop().close()
            if self._open and not self._delay:
                self._open[-1].refresh()


_SILENT = Observer()
_observer: ContextVar[Observer] = ContextVar("observer", default=_SILENT)


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Report to an observer within this, in the present thread."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def showing_progress(progress: bool) -> AbstractContextManager[None]:
    """Draw bars within this, if a public function was called with `progress=True`."""
    return observing(Bars()) if progress else nullcontext()


def phase(name: str, total: int = 0, unit: str = "B") -> AbstractContextManager[Advance]:
    """Log the start of a phase of `total` units, and enter it."""
    logger.info("%s...", name, stacklevel=2)
    return _observer.get().phase(name, total, unit)


def note(text: str) -> None:
    """Log a choice that was made, or a fallback that was taken."""
    logger.info("%s", text, stacklevel=2)


def count(event: str) -> None:
    """Tell the observer of one more event of a kind."""
    _observer.get().count(event)


class _Stoppable(Observer):
    """Shows nothing of work in the background, but ends it at its next advance when told to."""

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
