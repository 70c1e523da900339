"""The parts of a model, as easy to use as the model was."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..errors import InputError, RunError
from ..folder.manifest import FolderPath
from ..ort.feeds import Feeds
from ..ort.ports import Port
from ..ort.sessions import Libraries
from .chain import Chain
from .placement import Devices, open_chain
from .queues import QUEUE_LENGTH, StageQueues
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
        self._chain = open_chain(folder, devices, threads, custom_ops, ray)
        self._queues = StageQueues(self._chain)
        self._closed = False

    def get_inputs(self) -> list[Port]:
        """Return the model's inputs, without the weights that a feed may override."""
        ports = self._chain.manifest.inputs
        return [port for port in ports if not port.optional or port.type.startswith("optional")]

    def get_outputs(self) -> list[Port]:
        return list(self._chain.manifest.outputs)

    def run(self, output_names: Sequence[str] | None, input_feed: Feeds) -> list[Any]:
        """Run one request in the calling thread, as `InferenceSession.run` does."""
        chain = self._open_chain()
        return chain.run(chain.request(output_names, input_feed))

    def submit(self, feeds: Feeds) -> Future[list[Any]]:
        """Start a request for all outputs. This waits while the pipeline is full."""
        try:
            # The caller is free to refill its arrays as soon as this returns.
            own = {name: v.copy() if isinstance(v, np.ndarray) else v for name, v in feeds.items()}
            return self._queues.submit(self._open_chain().request(None, own))
        except InputError as error:
            refused: Future[list[Any]] = Future()
            refused.set_exception(error)
            return refused

    def map(self, many_feeds: Iterable[Feeds]) -> Generator[list[Any], None, None]:
        """Yield the outputs of each request in order, while the stages work on the next ones."""
        window = len(self._chain.stages) + QUEUE_LENGTH
        pending: deque[Future[list[Any]]] = deque()
        try:
            for feeds in many_feeds:
                pending.append(self.submit(feeds))
                while pending and (len(pending) >= window or pending[0].done()):
                    yield _take_first(pending)
            while pending:
                yield _take_first(pending)
        finally:
            self._queues.abandon(pending)

    @contextmanager
    def sequence(self) -> Iterator[CachedSequence]:
        """Hold one sequence's key-value caches on the devices, from step to step."""
        sequence = CachedSequence(self._open_chain)
        try:
            yield sequence
        finally:
            sequence.reset()

    def close(self) -> None:
        """Finish the requests under way, then release the threads and the sessions."""
        self._closed = True
        self._queues.drain()
        for stage in self._chain.stages:
            stage.close()

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._closed = True
        self._queues.drain(cancel=error is not None)
        self.close()

    def _open_chain(self) -> Chain:
        if self._closed:
            raise RunError("the pipeline is closed. Open a new one.")
        return self._chain


def _take_first(pending: deque[Future[list[Any]]]) -> list[Any]:
    outputs = pending[0].result()  # it stays pending if the wait is interrupted
    pending.popleft()
    return outputs
