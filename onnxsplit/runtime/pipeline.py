"""The parts of a model, as easy to use as the model was."""

import asyncio
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any
from weakref import WeakSet

from ..arguments import option, whole_number
from ..errors import InputError, RunError
from ..folder.manifest import FolderPath, open_folder
from ..inputs.corrections import parse_roles
from ..ort.feeds import Feeds
from ..ort.sessions import Libraries
from ..ort.values import owned
from .batches import MicroBatches
from .divisions import Divisions
from .engine import Engine
from .facts import SessionFacts
from .futures import Answer, LoopAnswer, refused
from .passage import Job, through
from .placement import Devices, Threads, is_on_cpus, open_chain
from .routing import Request
from .scheduler import Line
from .sequence import CachedSequence, OutputNames


class Pipeline(SessionFacts):
    """Runs a parts folder or a per-GPU export in place of an `onnxruntime.InferenceSession`.

    `devices` has one entry for each part, or fewer for neighbours to share: `"cpu"`, `"cuda:N"`,
    `"webgpu"`, or any provider as `(name, options)`. The default is an export's own devices, or
    else the CPU. `threads` is one number for all stages, or one for each. With `micro_batch`, a
    larger batch goes through the stages that many rows at a time. `session_options` is called with
    each stage's SessionOptions, and may change them. With `ray`, the address of a cluster, each
    stage is an actor there. `roles` corrects what the manifest says of some inputs, as in
    `plan_split`. With `max_batch`, one-token steps of different sequences that wait together run as
    one batch of at most that many rows. Several threads may call one pipeline.
    """

    def __init__(
        self,
        folder: FolderPath,
        devices: Devices | None = None,
        threads: Threads | None = None,
        *,
        micro_batch: int | None = None,
        session_options: Callable[[Any], object] | None = None,
        custom_ops: Libraries | None = None,
        ray: str | None = None,
        roles: Mapping[str, str] | None = None,
        max_batch: int | None = None,
    ) -> None:
        location, manifest = open_folder(folder)
        corrections, on_cpus = parse_roles(roles, manifest.inputs), is_on_cpus(manifest, devices)
        self._divisions = Divisions(location.absolute(), manifest, corrections, on_cpus)
        if corrections:
            _ = self._divisions.roles  # so that a wrong one is refused now
        self._batches = None
        if micro_batch is not None:
            rows = whole_number(option("micro_batch"), micro_batch)
            self._batches = MicroBatches(self._divisions, rows)
        placement = location.absolute(), devices, threads, custom_ops, ray, session_options
        most_rows = 1 if max_batch is None else whole_number(option("max_batch"), max_batch)
        self._engine = Engine(partial(open_chain, *placement), most_rows)

    def run(
        self, output_names: OutputNames, input_feed: Feeds, run_options: Any = None
    ) -> list[Any]:
        """Run one request in the calling thread, as `InferenceSession.run` does."""
        with self._engine.scheduler.call():
            request = self._engine.chain.request(output_names, input_feed, run_options)
            if not self._batches:
                return self._engine.chain.run(request)
        return self._engine.scheduler.run(self._job(request), Line())

    async def arun(
        self, output_names: OutputNames, input_feed: Feeds, run_options: Any = None
    ) -> list[Any]:
        """Run one request without blocking the event loop, however full the pipeline is."""
        answer = self._submit(output_names, input_feed, run_options, LoopAnswer(), wait=False)
        return await asyncio.wrap_future(answer)

    def submit(self, feeds: Feeds) -> Future[list[Any]]:
        """Start a request for all outputs. This waits while the pipeline is full.

        The feeds are copied, so the caller may refill them at once.
        """
        return self._submit(None, feeds, None, Answer(), wait=True)

    def map(self, many_feeds: Iterable[Feeds]) -> Generator[list[Any], None, None]:
        """Yield the outputs of each request in order, while the stages work on the next ones."""
        scheduler = self._engine.scheduler
        pending: deque[Future[list[Any]]] = deque()
        own: WeakSet[Future[list[Any]]] = WeakSet()
        try:
            for feeds in many_feeds:
                try:
                    pending.append(self.submit(feeds))
                except RunError as closed:  # which comes after the answers that were accepted
                    pending.append(refused(closed))
                    break
                own.add(pending[-1])
                while pending and (len(pending) >= scheduler.requests.room or pending[0].done()):
                    yield _take_first(pending)
            while pending:
                yield _take_first(pending)
        finally:
            scheduler.abandon(own)

    def sequence(
        self, states: Mapping[str, str] | None = None, chunk: int | None = None
    ) -> CachedSequence:
        """Hold one sequence's caches and states on the devices, from step to step.

        `states` names others to carry, each input with its output. With `chunk`, a long prompt goes
        through the stages that many tokens at a time, if that is proven to give the same outputs.
        """
        return CachedSequence(self._engine, self._divisions, states, chunk)

    def close(self) -> None:
        """Finish the calls under way, in any thread, then release the sessions."""
        self._engine.close()

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._engine.close(cancel=error is not None)

    def _submit(
        self, names: OutputNames, feeds: Feeds, options: Any, answer: Answer[list[Any]], wait: bool
    ) -> Future[list[Any]]:
        chain = self._engine.chain
        try:
            request = chain.request(names, owned(feeds, chain.manifest.inputs), options)
        except InputError as error:
            return refused(error)
        scheduler = self._engine.scheduler
        return scheduler.submit(self._job(request), scheduler.requests, answer, wait)

    def _job(self, request: Request) -> Job[list[Any]]:
        chain = self._engine.chain
        return self._batches.run(chain, request) if self._batches else through(chain, request)


def _take_first(pending: deque[Future[list[Any]]]) -> list[Any]:
    outputs = pending[0].result()  # it stays pending if the wait is interrupted
    pending.popleft()
    return outputs
