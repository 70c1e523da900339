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

    def aside(self) -> AbstractContextManager[None]:
        """Keep out of the way of whatever is printed within this."""
        return nullcontext()

    def count(self, event: str) -> None:
        pass


class Bars(Observer):
    """Shows the innermost phase in one line of stderr, with a bar if its length is known."""

    def __init__(self, delay: float = 0) -> None:
        self._delay = delay
        self._bar: Any = None

    @contextmanager
    def phase(self, name: str, total: int, unit: str) -> Iterator[Advance]:
        from tqdm import tqdm

        with (
            self.aside(),
            tqdm(
                desc=name,
                total=total,
                unit=unit,
                unit_scale=unit == "B",
                bar_format=None if total else "{desc}...",
                delay=self._delay,
                leave=False,
                position=0,
            ) as bar,
        ):
            outer, self._bar = self._bar, bar
            try:
                yield bar.update
            finally:
                self._bar = outer

    @contextmanager
    def aside(self) -> Iterator[None]:
        if self._bar is not None:
            self._bar.clear()
        yield
        if self._bar is not None and not self._delay:  # a delayed bar returns at its next advance
            self._bar.refresh()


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
    _log(f"{name}...")
    return _observer.get().phase(name, total, unit)


def note(text: str) -> None:
    """Log a choice that was made, or a fallback that was taken."""
    _log(text)


def _log(text: str) -> None:
    if logger.isEnabledFor(logging.INFO):
        with _observer.get().aside():
            logger.info("%s", text, stacklevel=3)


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
