"""`Pipeline`, which runs the parts in a folder as a session runs the whole model."""

import asyncio
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from ..arguments import option, whole_number
from ..errors import InputError, RunError
from ..folder.manifest import FolderPath
from ..inputs.corrections import parse_roles, parse_states
from ..ort.devices import Devices
from ..ort.feeds import Feeds
from ..ort.sessions import Libraries
from ..ort.values import owned
from ..runtime.batches import MicroBatches
from ..runtime.decoder.sequence import CachedSequence, OutputNames
from ..runtime.engine import Engine
from ..runtime.futures import Answer, LoopAnswer, refused
from ..runtime.passage import Job, through
from ..runtime.placement import Threads, is_on_cpus, open_chain
from ..runtime.proving import Proofs
from ..runtime.routing import Request
from ..runtime.scheduler import Line
from .facts import SessionFacts
from .opening import OpenParts, open_to_run

if TYPE_CHECKING:
    from ..report.plan import Plan


class Pipeline(SessionFacts):
    """Runs the parts in a folder, in place of an ``onnxruntime.InferenceSession`` of the model.

    It has a session's `run` and its ``get_...`` methods. It has none of the methods that bind or
    return OrtValues, change providers, or tune and capture graphs, nor ``run_async``: use `submit`
    or `arun` for that. Several threads may call one pipeline. Close it, or open it with ``with``.

    Args:
        folder: A parts folder, or an export of one.
        devices: One for each part, or fewer for neighbours to share: ``"cpu"``, ``"cuda:N"``,
            ``"webgpu"``, or any provider as ``(name, options)``. The default is an export's own
            devices, or else the CPU.
        threads: The threads of all stages, or of each. By default each may use every core.
        micro_batch: Send a larger batch through the stages at most this many rows at a time.
        session_options: A function that is called with each stage's ``SessionOptions``, and may
            change them.
        custom_ops: The paths of libraries of custom operators.
        ray: The address of a Ray cluster, on which each stage then is an actor.
        roles: Corrections of what the manifest says that some inputs are.
        max_batch: Run one-token steps of different sequences that wait together as one batch, of
            at most this many rows.
        assume_independent: Take your word that micro-batches, chunks, batches and rewinds change
            no output, where the graph does not show it. A small trial must still agree.

    Attributes:
        plan: The `Plan` that `load` chose, or None for a parts folder.

    Raises:
        InputError: The folder cannot be read, a part is damaged, or an argument cannot be used.
        DeviceError: A device is not there.
        RunError: A part cannot be loaded.

    Example:
        >>> import numpy as np, onnxsplit
        >>> _ = onnxsplit.split_to_folder(onnxsplit.demo_model(), "parts", 2, verify=False)
        >>> ids = np.array([[5, 17, 3]])
        >>> feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        >>> with onnxsplit.Pipeline("parts") as pipe:
        ...     (logits,) = pipe.run(["logits"], feeds)
        >>> logits.shape
        (1, 3, 1000)
    """

    def __init__(
        self,
        folder: FolderPath | OpenParts,
        devices: Devices | None = None,
        threads: Threads | None = None,
        *,
        micro_batch: int | None = None,
        session_options: Callable[[Any], object] | None = None,
        custom_ops: Libraries | None = None,
        ray: str | None = None,
        roles: Mapping[str, str] | None = None,
        max_batch: int | None = None,
        assume_independent: bool = False,
    ) -> None:
        parts = folder if isinstance(folder, OpenParts) else open_to_run(folder)
        self._folder, manifest = parts
        self.plan: Plan | None = None
        corrections, on_cpus = parse_roles(roles, manifest.inputs), is_on_cpus(manifest, devices)
        self._proofs = Proofs(parts, manifest, corrections, on_cpus, assume_independent)
        if corrections:
            _ = self._proofs.roles  # so that a wrong correction is refused now
        self._batches = None
        if micro_batch is not None:
            rows = whole_number(option("micro_batch"), micro_batch)
            self._batches = MicroBatches(self._proofs, rows)
        placement = *parts, devices, threads, custom_ops, ray, session_options
        most_rows = 1 if max_batch is None else whole_number(option("max_batch"), max_batch)
        self._engine = Engine(partial(open_chain, *placement), most_rows)

    def run(
        self, output_names: OutputNames, input_feed: Feeds, run_options: Any = None
    ) -> list[Any]:
        """Run one request in the calling thread, as ``InferenceSession.run`` does.

        Only the stages between what is fed and what is asked for run, and need their inputs.

        Args:
            output_names: The outputs to return, or None for all. Boundary tensors count too.
            input_feed: The inputs by name. Boundary tensors count too.
            run_options: An ``onnxruntime.RunOptions``, which every stage is given.

        Returns:
            The values, in the order of `output_names`.

        Raises:
            InputError: A name or a feed does not fit the model.
            RunError: A part failed, or the pipeline is closed.
        """
        with self._engine.scheduler.call():
            request = self._engine.chain.request(output_names, input_feed, run_options)
            if not self._batches:
                return self._engine.chain.run(request)
        return self._engine.scheduler.run(self._job(request), Line())

    async def arun(
        self, output_names: OutputNames, input_feed: Feeds, run_options: Any = None
    ) -> list[Any]:
        """Run one request without blocking the event loop, however full the pipeline is.

        Args:
            output_names: As for `run`.
            input_feed: As for `run`.
            run_options: As for `run`.

        Returns:
            The values, in the order of `output_names`.

        Raises:
            InputError: A name or a feed does not fit the model.
            RunError: A part failed, or the pipeline is closed.
        """
        answer = self._submit(output_names, input_feed, run_options, LoopAnswer(), wait=False)
        return await asyncio.wrap_future(answer)

    def submit(self, feeds: Feeds) -> Future[list[Any]]:
        """Start a request for all outputs. This waits only while the pipeline is full.

        Args:
            feeds: The inputs by name. They are copied, so the caller may refill them at once.

        Returns:
            A future of the outputs. It holds any error that `run` would raise for these feeds.

        Raises:
            RunError: The pipeline is closed.
        """
        return self._submit(None, feeds, None, Answer(), wait=True)

    def map(self, many_feeds: Iterable[Feeds]) -> Generator[list[Any], None, None]:
        """Run many requests, so that the stages work on different ones at once.

        Args:
            many_feeds: The inputs by name, for each request. They are taken as there is room.

        Yields:
            All outputs of each request, in the order of the requests.

        Raises:
            InputError: A feed does not fit the model. That ends the iteration.
            RunError: A part failed, or the pipeline is closed.
        """
        scheduler = self._engine.scheduler
        pending: deque[Future[list[Any]]] = deque()
        own: WeakSet[Future[list[Any]]] = WeakSet()
        try:
            for feeds in many_feeds:
                try:
                    pending.append(self.submit(feeds))
                except RunError as closed:  # raised only after the earlier answers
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
        self,
        states: Mapping[str, str] | None = None,
        chunk: int | None = None,
        logits_to_keep: int | None = None,
    ) -> CachedSequence:
        """Start a sequence, whose caches and states stay on the devices from step to step.

        Args:
            states: Further inputs to carry, each with the output that feeds it in the next step.
                They start from zeros. A ``*`` stands for the same text in both names.
            chunk: Send a longer step through the stages this many tokens at a time, if that is
                proven to give the same outputs.
            logits_to_keep: Return only this many of a step's last tokens, of each output that has a
                row for each token. With `chunk`, the others are never held.

        Returns:
            An empty sequence. Open it with ``with``, to give its memory back at the end.

        Raises:
            InputError: `states` names no input or output of the model, or a number is below 1.
        """
        proofs = self._proofs.corrected(parse_states(states, self._engine.manifest.inputs))
        return CachedSequence(self._engine, proofs, chunk, logits_to_keep)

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
        """Submit a request on copies of the feeds. An InputError is put in the returned future."""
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
