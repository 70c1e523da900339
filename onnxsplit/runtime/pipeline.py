"""The parts of a model, as easy to use as the model was."""

import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any

from ..errors import InputError
from ..folder.manifest import FolderPath
from ..ort.feeds import Feeds
from ..ort.ports import Port
from ..ort.sessions import Libraries
from ..ort.stage import owned
from .engine import Engine
from .placement import Devices, open_chain
from .sequence import CachedSequence


class Pipeline:
    """Runs a parts folder or a per-GPU export in place of an `onnxruntime.InferenceSession`.

    `devices` has one entry for each part, or fewer for neighbours to share: `"cpu"`, `"cuda:N"`,
    `"webgpu"`, or any provider as `(name, options)`. The default is an export's own devices, or
    else the CPU. `threads` is the number for each stage. With `ray`, the address of a cluster,
    each stage is an actor there. Several threads may call one pipeline.
    """

    def __init__(
        self,
        folder: FolderPath,
        devices: Devices | None = None,
        threads: int | None = None,
        *,
        custom_ops: Libraries | None = None,
        ray: str | None = None,
    ) -> None:
        location = os.path.abspath(folder) if isinstance(folder, str | os.PathLike) else folder
        self._engine = Engine(partial(open_chain, location, devices, threads, custom_ops, ray))

    def get_inputs(self) -> list[Port]:
        """Return the model's inputs, without the weights that a feed may override."""
        ports = self._engine.manifest.inputs
        return [port for port in ports if not port.optional or port.type.startswith("optional")]

    def get_outputs(self) -> list[Port]:
        return list(self._engine.manifest.outputs)

    def run(self, output_names: Sequence[str] | None, input_feed: Feeds) -> list[Any]:
        """Run one request in the calling thread, as `InferenceSession.run` does."""
        with self._engine.scheduler.call():
            chain = self._engine.chain
            return chain.run(chain.request(output_names, input_feed))

    def submit(self, feeds: Feeds) -> Future[list[Any]]:
        """Start a request for all outputs. This waits while the pipeline is full.

        The feeds are copied, so the caller may refill them at once.
        """
        chain, scheduler = self._engine.chain, self._engine.scheduler
        try:
            request = chain.request(None, owned(feeds, chain.manifest.inputs))
        except InputError as error:
            refused: Future[list[Any]] = Future()
            refused.set_exception(error)
            return refused
        return scheduler.submit(partial(chain.run, request, scheduler.turns))

    def map(self, many_feeds: Iterable[Feeds]) -> Generator[list[Any], None, None]:
        """Yield the outputs of each request in order, while the stages work on the next ones."""
        scheduler = self._engine.scheduler
        pending: deque[Future[list[Any]]] = deque()
        try:
            for feeds in many_feeds:
                pending.append(self.submit(feeds))
                while pending and (len(pending) >= scheduler.capacity or pending[0].done()):
                    yield _take_first(pending)
            while pending:
                yield _take_first(pending)
        finally:
            scheduler.abandon(pending)

    @contextmanager
    def sequence(self) -> Iterator[CachedSequence]:
        """Hold one sequence's key-value caches on the devices, from step to step."""
        sequence = CachedSequence(self._engine)
        try:
            yield sequence
        finally:
            sequence.reset()

    def close(self) -> None:
        """Finish the calls under way, in any thread, then release the sessions."""
        self._engine.close()

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._engine.close(cancel=error is not None)


def _take_first(pending: deque[Future[list[Any]]]) -> list[Any]:
    outputs = pending[0].result()  # it stays pending if the wait is interrupted
    pending.popleft()
    return outputs
