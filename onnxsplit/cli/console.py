"""Showing the library's progress on stderr: bars, notes and timings."""

import ctypes
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ..progress import PUBLISHED, Advance, Observer
from ..report.text import columns, printable_lines
from ..units import format_size

_BAR_DELAY_SECONDS = 0.5


def warn(text: str) -> None:
    print(printable_lines(text), file=sys.stderr)


class Console(Observer):
    """An observer that shows progress on stderr."""

    def __init__(self, quiet: bool, verbose: bool, timed: bool) -> None:
        self._bars = sys.stderr.isatty() and not quiet
        self._verbose, self._timed = verbose and not quiet, timed
        self._seconds: dict[str, float] = {}
        self._peaks: dict[str, int] = {}
        self._nested = [0.0]
        self._events: Counter[str] = Counter()

    @contextmanager
    def phase(self, name: str, total: int, unit: str) -> Iterator[Advance]:
        self.note(f"{name}...")
        with ExitStack() as stack:
            if self._timed:
                stack.enter_context(self._timing(name))
            if self._bars and total:
                from tqdm import tqdm

                scaled, delay = unit == "B", _BAR_DELAY_SECONDS
                bar = tqdm(None, name, total, False, unit=unit, unit_scale=scaled, delay=delay)
                yield stack.enter_context(bar).update
            else:
                yield lambda amount: None

    def note(self, text: str) -> None:
        if self._verbose:
            warn(text)

    def count(self, event: str) -> None:
        self._events[event] += 1

    @property
    def published(self) -> bool:
        """Tell whether any output has taken its place."""
        return self._events[PUBLISHED] > 0

    def timings(self) -> str:
        rows = [["phase", "seconds", "peak memory"]]
        rows += [[n, f"{s:.3f}", format_size(self._peaks[n])] for n, s in self._seconds.items()]
        hashed, hits = self._events["tensors hashed"], self._events["hash cache hits"]
        return "\n".join(
            [*columns(rows, "<>>"), f"hash cache: {hits} hits, {hashed} tensors hashed"]
        )

    @contextmanager
    def _timing(self, name: str) -> Iterator[None]:
        """A phase is not charged for the phases within it."""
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
