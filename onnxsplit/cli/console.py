"""What a command tells its caller beside its result: progress on stderr, and the exit status."""

import ctypes
import logging
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TextIO

from ..progress import PUBLISHED, Advance, Bars, Observer, logger
from ..report.text import columns, printable_lines
from ..units import format_size

DONE = 0
DIFFERENT = 1
BAD_INPUT = 2
NOT_CHECKED = 3
UNFORESEEN = 4
INTERRUPTED = 130


_BAR_DELAY_SECONDS = 0.5


def warn(text: str) -> None:
    """Print a message on stderr. If its reader has gone, the work goes on without messages."""
    try:
        print(printable_lines(text), file=sys.stderr)
    except OSError:  # on Windows, a closed pipe is no BrokenPipeError
        discard(sys.stderr)


def discard(stream: TextIO) -> None:
    """Send the rest of a stream nowhere, so that no later write or flush fails."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextmanager
def showing_the_log() -> Iterator[None]:
    """Print the library's log on stderr within this."""
    handler, level, propagate = _ToStderr(), logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # or a handler of the root would print each line again
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


class _ToStderr(logging.Handler):
    """Prints each record, with any control codes in a model's names spelled out."""

    def emit(self, record: logging.LogRecord) -> None:
        warn(record.getMessage())


class Console(Observer):
    """An observer that draws bars on a terminal, and times the phases for `--timings`."""

    def __init__(self, quiet: bool, timed: bool) -> None:
        self._bars = Bars(_BAR_DELAY_SECONDS) if sys.stderr.isatty() and not quiet else Observer()
        self._timed = timed
        self._seconds: dict[str, float] = {}
        self._peaks: dict[str, int] = {}
        self._nested = [0.0]
        self._events: Counter[str] = Counter()

    @contextmanager
    def phase(self, name: str, total: int, unit: str) -> Iterator[Advance]:
        timing = self._timing(name) if self._timed else nullcontext()
        with timing, (self._bars if total else Observer()).phase(name, total, unit) as advance:
            yield advance

    def aside(self) -> AbstractContextManager[None]:
        return self._bars.aside()

    def count(self, event: str) -> None:
        self._events[event] += 1

    @property
    def published(self) -> bool:
        """Tell whether any output has taken its place."""
        return self._events[PUBLISHED] > 0

    def timings(self) -> str:
        """Return the table that `--timings` prints."""
        rows = [["phase", "seconds", "peak memory"]]
        rows += [[n, f"{s:.3f}", format_size(self._peaks[n])] for n, s in self._seconds.items()]
        hashed, hits = self._events["tensors hashed"], self._events["hash cache hits"]
        return "\n".join(
            [*columns(rows, "<>>"), f"hash cache: {hits} hits, {hashed} tensors hashed"]
        )

    @contextmanager
    def _timing(self, name: str) -> Iterator[None]:
        """Add up a phase's seconds, without those of the phases within it."""
        began = time.perf_counter()
        self._nested.append(0.0)
        try:
            yield
        finally:
            taken, within = time.perf_counter() - began, self._nested.pop()
            self._nested[-1] += taken
            self._seconds[name] = self._seconds.get(name, 0.0) + taken - within
            self._peaks[name] = _peak_memory()


def _peak_memory() -> int:
    """Return the most that the process has held so far."""
    if sys.platform == "win32":
        counters = (ctypes.c_size_t * 9)()  # PROCESS_MEMORY_COUNTERS; the peak follows two DWORDs
        this_process = ctypes.c_void_p(-1)
        ctypes.windll.psapi.GetProcessMemoryInfo(this_process, counters, ctypes.sizeof(counters))
        return int(counters[1])
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
