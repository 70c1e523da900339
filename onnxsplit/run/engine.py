"""A pipeline's sessions and scheduler, which belong to one process."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Sequence

from ..errors import RunError
from ..inputs.roles import Roles
from ..ort.stage import AnyStage, Stage
from .chain import Chain
from .decoder.batching import DecodeScheduler
from .decoder.kv_cache import KVCache
from .decoder.stepping import Decoder
from .jobs import Errand, Job
from .scheduler import Line, Scheduler


class Engine:
    """An open chain with its schedulers, of jobs and of decode batches."""

    def __init__(self, open_chain: Callable[[], Chain], max_batch: int = 1) -> None:
        self.max_batch = max_batch
        self._open_chain, self._opening = open_chain, threading.Lock()
        self._chain: Chain | None = open_chain()
        self.manifest = self._chain.manifest
        self.scheduler = Scheduler(len(self.manifest.parts))
        stages = self._chain.stages
        self._devices = _count_devices(stages)
        self.batches = DecodeScheduler(self.scheduler.workers, max_batch, self._devices)
        self._decoders: weakref.WeakValueDictionary[int, Decoder] = weakref.WeakValueDictionary()
        self._on_this_cpu = all(isinstance(s, Stage) and s.device.is_cpu for s in stages)
        self._has_thread_pools = any(isinstance(s, Stage) and s.threads != 1 for s in stages)
        if any(isinstance(s, Stage) and s.device.memory == "cuda" for s in stages):
            self.scheduler.workers.stay = True  # cuDNN's plans belong to the thread that made them
            weakref.finalize(self, self.scheduler.workers.release)
        _ENGINES.add(self)

    @property
    def chain(self) -> Chain:
        """The open chain. A forked child that lost it reopens it, if all stages are on this CPU."""
        with self._opening:
            if self._chain is None:
                if not self._on_this_cpu:
                    raise RunError(
                        "a pipeline on a GPU or on Ray does not survive a fork. Open it in the "
                        "child, or start processes with multiprocessing's 'spawn'."
                    )
                self._chain = self._open_chain()
            return self._chain

    def decoder(self, roles: Roles) -> Decoder:
        """Return the `Decoder` that all sequences with these roles share."""
        decoder = self._decoders.get(id(roles)) or Decoder(lambda: self.chain, roles)
        return self._decoders.setdefault(id(roles), decoder)

    def tidy(self, shared: KVCache | None) -> None:
        """Have the stages free what a sequence has dropped, perhaps a row of a `shared` cache."""
        if shared or not self._on_this_cpu:
            self.scheduler.offer(self._tidy([shared] if shared else []), Line())

    def _tidy(self, caches: list[KVCache]) -> Job[None]:
        def work() -> None:
            while caches:
                self.batches.tidy(caches.pop())
            for stage in self.chain.stages:
                stage.stack([])

        yield Errand(work)

    def close(self, cancel: bool = False) -> None:
        self.scheduler.close(cancel)
        if self._chain:
            self._chain.close()

    def after_fork(self) -> None:
        """Give a forked child new schedulers, and drop the chain if it is unsafe to use.

        The parent's other threads do not exist in the child, and what they had locked stays locked.
        """
        closed = self.scheduler.closed
        if self._has_thread_pools or not (self._on_this_cpu and self.scheduler.idle):
            # Never freed, since a session would wait for its threads to end.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._chain))
            self._chain = None
        self._opening, self.scheduler = threading.Lock(), Scheduler(len(self.manifest.parts))
        self.scheduler.closed = closed
        self.batches = DecodeScheduler(self.scheduler.workers, self.max_batch, self._devices)


def _count_devices(stages: Sequence[AnyStage]) -> int:
    """Return how many stages can work at once. On the CPU, each needs cores of its own for that."""
    local = [stage for stage in stages if isinstance(stage, Stage)]
    others = {
        (s.device.provider, s.device.options.get("device_id", "0"))
        for s in local
        if not s.device.is_cpu
    }
    cores = os.cpu_count() or 1
    threads = [stage.threads or cores for stage in local if stage.device.is_cpu]
    on_the_cpu = min(len(threads), max(cores // max(threads), 1)) if threads else 0
    return len(stages) - len(local) + len(others) + on_the_cpu


_ENGINES: weakref.WeakSet[Engine] = weakref.WeakSet()


def _after_fork() -> None:
    for engine in _ENGINES:
        engine.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
