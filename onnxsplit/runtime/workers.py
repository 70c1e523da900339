"""The workers that run the stages: a thread and a queue for each."""

import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue

from ..errors import RunError

Item = Callable[[], None]
"""Some work for a stage, as a function that must not raise."""

_LINGER = 0.05
"""The seconds for which a worker outlasts its work, so that a caller's next step finds it there."""


class Workers:
    """A thread for each stage, which works through its queue and ends when the pipeline is idle."""

    def __init__(self, stages: int, is_idle: Callable[[], bool]) -> None:
        self.queues: list[SimpleQueue[Item | None]] = [SimpleQueue() for _ in range(stages)]
        self._is_idle = is_idle
        self.lock = threading.RLock()
        """The lock, shared with the scheduler: a finalizer could take two in the wrong order."""
        self._threads: dict[int, threading.Thread] = {}
        self._alarms: dict[Item, float] = {}
        self.stay = False
        """Whether idle workers wait for more work, until they are released or the program ends."""

    def start(self) -> None:
        """Start every worker that is not running.

        They start together, since none may be able to start later, while the interpreter exits.
        """
        with self.lock:
            for stage in range(len(self.queues)):
                if stage not in self._threads:
                    thread = threading.Thread(
                        target=self._work, args=(stage,), name="onnxsplit", daemon=False
                    )
                    try:
                        thread.start()
                    except RuntimeError as error:
                        raise RunError(f"cannot start the request: {error}.") from error
                    self._threads[stage] = thread

    def post(self, stage: int, item: Item) -> None:
        self.queues[stage].put(item)

    def post_behind(self, stage: int, item: Item) -> None:
        """Queue an item behind those that wait, and also behind the items that they post."""
        self.post(stage, lambda: self.post(stage, item))

    def set_alarm(self, item: Item, moment: float) -> None:
        """Queue an item for the first stage at `moment`, a time of `time.perf_counter`.

        Only that stage's worker may call this.
        """
        self._alarms[item] = moment

    def release(self) -> None:
        self.stay = False

    def dismiss(self, patience: float | None) -> None:
        """End the workers now, unless there is work or they are to stay.

        Wait up to `patience` seconds for each to end, or without a limit if that is None.
        """
        threads = {} if self.stay else dict(self._threads)
        for stage in threads:
            self.queues[stage].put(None)
        for thread in threads.values():
            deadline = None if patience is None else time.monotonic() + patience
            while thread.is_alive() and thread is not threading.current_thread():
                if not self._is_idle() or (deadline and time.monotonic() > deadline):
                    return
                thread.join(_LINGER)

    def _work(self, stage: int) -> None:
        with self.lock:  # Ctrl-C may have kept `start` from recording this thread
            if self._threads.get(stage) is not threading.current_thread():
                return
        while True:
            if item := self._next(stage):
                item()
                del item  # to free the request's values
                continue
            if self.stay and threading.main_thread().is_alive():
                continue
            with self.lock:
                if self._is_idle() and self.queues[stage].empty():
                    del self._threads[stage]
                    return

    def _next(self, stage: int) -> Item | None:
        """Queue any alarm that is due, and return a stage's next item, or None after a wait."""
        timeout = _LINGER
        if stage == 0 and self._alarms:
            soonest = min(self._alarms, key=self._alarms.__getitem__)
            timeout = min(timeout, self._alarms[soonest] - time.perf_counter())
            if timeout <= 0:
                del self._alarms[soonest]
                self.post(0, soonest)
        try:
            return self.queues[stage].get(timeout=max(timeout, 0))
        except Empty:
            return None
