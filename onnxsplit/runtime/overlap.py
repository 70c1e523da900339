"""Running the micro-batches or chunks of one request, each a stage behind the one before it."""

import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from .chain import Chain
from .routing import Request
from .scheduler import Turns


class Overlap:
    """Gives each stage a thread, which takes the requests in order and so keeps to one core."""

    def __init__(self, chain: Chain, requests: Sequence[Request]) -> None:
        self.chain, self.requests = chain, requests
        self._passed = [[threading.Event() for _ in chain.stages] for _ in requests]
        self._stopped = False

    def run(self, turns: Sequence[Turns]) -> list[list[Any]]:
        """Return each request's results."""
        with ThreadPoolExecutor(len(turns), "onnxsplit") as pool:
            try:
                for stage in [pool.submit(self._work, *each) for each in enumerate(turns)]:
                    stage.result()
            finally:
                self._stop()
        return [self.chain.results(request) for request in self.requests]

    def prepare(self, number: int, stage: int) -> None:
        """Complete a request's values, just before a stage reads them."""

    def wait_for(self, number: int, stage: int) -> None:
        """Return once a request has passed a stage."""
        self._passed[number][stage].wait()
        if self._stopped:
            raise CancelledError

    def _work(self, stage: int, turn: Turns) -> None:
        stages = len(self.chain.stages)
        try:
            with suppress(CancelledError):  # the stage that failed has the error
                for number, request in enumerate(self.requests):
                    if stage:
                        self.wait_for(number, stage - 1)
                    elif number > stages:  # running further ahead would only take memory
                        self.wait_for(number - stages - 1, stages - 1)
                    self.prepare(number, stage)
                    # Only now does it join the line, so that nobody waits for two of them.
                    with turn.take():
                        self.chain.advance(stage, request)
                    self._passed[number][stage].set()
        except BaseException:
            self._stop()
            raise

    def _stop(self) -> None:
        self._stopped = True
        for events in self._passed:
            for event in events:
                event.set()
