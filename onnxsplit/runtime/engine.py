"""A pipeline's sessions and scheduler, which belong to one process."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress

from ..errors import RunError
from ..ort.stage import Stage
from .blocks import Block, thin_out
from .chain import Chain
from .lobby import Lobby
from .passage import Errand, Job
from .scheduler import Line, Scheduler


class Engine:
    """An open chain with its scheduler and lobby."""

    def __init__(self, open_chain: Callable[[], Chain], max_batch: int = 1) -> None:
        self.max_batch = max_batch
        self._open_chain, self._opening = open_chain, threading.Lock()
        self._chain: Chain | None = open_chain()
        self.manifest = self._chain.manifest
        self.scheduler = Scheduler(len(self.manifest.parts))
        self.lobby = Lobby(self.scheduler.workers, max_batch)
        stages = self._chain.stages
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

    def tidy(self, blocks: list[Block] | None = None) -> None:
        """Queue a job in which the stages free the memory that a sequence has dropped.

        `blocks` are the blocks in which the sequence had rows.
        """
        if blocks or not self._on_this_cpu:
            with suppress(RunError):  # a closed pipeline has given everything back
                self.scheduler.submit(self._tidy(blocks or []), Line())

    def _tidy(self, blocks: list[Block]) -> Job[None]:
        chain = self.chain

        def at_stage(stage: int) -> None:
            while own := next((block for block in blocks if block.shelf.stage == stage), None):
                blocks.remove(own)
                thin_out(chain, own)
            chain.stages[stage].stack([])

        yield Errand(chain, at_stage)

    def close(self, cancel: bool = False) -> None:
        self.scheduler.close(cancel)
        if self._chain:
            self._chain.close()

    def after_fork(self) -> None:
        """Give a forked child a new scheduler and lobby, and drop the chain if it is unsafe to use.

        The parent's other threads do not exist in the child, and what they had locked stays locked.
        """
        closed = self.scheduler.closed
        if self._has_thread_pools or not (self._on_this_cpu and self.scheduler.idle):
            # Never freed, since a session would wait for its threads to end.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._chain))
            self._chain = None
        self._opening, self.scheduler = threading.Lock(), Scheduler(len(self.manifest.parts))
        self.scheduler.closed = closed
        self.lobby = Lobby(self.scheduler.workers, self.max_batch)


_ENGINES: weakref.WeakSet[Engine] = weakref.WeakSet()


def _after_fork() -> None:
    for engine in _ENGINES:
        engine.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
