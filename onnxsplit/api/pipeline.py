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
from ..inputs.roles import parse_roles, parse_states
from ..ort.devices import CPU_PROVIDER, Devices
from ..ort.feeds import Feeds
from ..ort.sessions import Libraries
from ..ort.values import Port, owned
from ..run.chain import Request
from ..run.decoder.sequence import CachedSequence, OutputNames
from ..run.engine import Engine
from ..run.jobs import Job, through
from ..run.micro_batches import MicroBatches
from ..run.placement import Threads, is_on_cpus, open_chain
from ..run.proving import Proofs
from ..run.scheduler import Answer, Line, LoopAnswer, refused
from .opening import OpenParts, open_to_run

if TYPE_CHECKING:
    from ..report.summary import Plan


class SessionFacts:
    """The base of `Pipeline`, which answers from the manifest or else from the stages' sessions."""

    _engine: Engine

    def get_inputs(self) -> list[Port]:
        """List the model's inputs, without the weights that a feed may override."""
        return [port for port in self._engine.manifest.inputs if not port.is_a_weight]

    def get_overridable_initializers(self) -> list[Port]:
        """List the weights that a feed may override."""
        return [port for port in self._engine.manifest.inputs if port.is_a_weight]

    def get_outputs(self) -> list[Port]:
        """List the model's outputs."""
        return list(self._engine.manifest.outputs)

    def get_modelmeta(self) -> Any:
        """Read the model's metadata.

        Returns:
            onnxruntime's ``ModelMetadata``, as the first part holds it.
        """
        return self._ask(0, "get_modelmeta")

    def get_providers(self) -> list[str]:
        """List the execution providers of all stages.

        Returns:
            Their names, with the CPU's last.
        """
        found = dict.fromkeys(name for names in self._ask_all("get_providers") for name in names)
        return sorted(found, key=lambda name: name == CPU_PROVIDER)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """Read the options of the execution providers.

        Returns:
            Each provider's options by its name, as the first stage that uses it has them.
        """
        stages = reversed(self._ask_all("get_provider_options"))
        return {name: options for providers in stages for name, options in providers.items()}

    def get_session_options(self) -> Any:
        """Read the session options.

        Returns:
            The first stage's ``SessionOptions``.
        """
        return self._ask(0, "get_session_options")

    def get_profiling_start_time_ns(self) -> int:
        """Tell when profiling began.

        Returns:
            The earliest time among the stages, in nanoseconds.
        """
        return int(min(self._ask_all("get_profiling_start_time_ns")))

    def end_profiling(self) -> list[str]:
        """End the profiling that `session_options` turned on.

        Returns:
            The path of each stage's profile, on that stage's machine.
        """
        return self._ask_all("end_profiling")

    def get_tuning_results(self) -> list[Any]:
        """Read the results of onnxruntime's tunable operators.

        Returns:
            Those of all stages, in one list.
        """
        return [each for results in self._ask_all("get_tuning_results") for each in results]

    def get_provider_graph_assignment_info(self) -> list[Any]:
        """Tell which provider was given which nodes.

        Returns:
            The assigned subgraphs of all stages, in one list.

        Raises:
            RunError: The pipeline is closed, or runs on Ray.
        """
        stages = self._ask_all("get_provider_graph_assignment_info")
        return [subgraph for subgraphs in stages for subgraph in subgraphs]

    def get_input_memory_infos(self) -> list[Any]:
        """Tell in which memory the inputs are wanted.

        Returns:
            For each input, the ``OrtMemoryInfo`` of the first stage that reads it.

        Raises:
            RunError: The pipeline is closed, or runs on Ray.
        """
        return self._by_port(self.get_inputs(), "get_inputs", "get_input_memory_infos")

    def get_input_epdevices(self) -> list[Any]:
        """Tell on which devices the inputs are wanted.

        Returns:
            For each input, the ``OrtEpDevice`` of the first stage that reads it.

        Raises:
            RunError: The pipeline is closed, or runs on Ray.
        """
        return self._by_port(self.get_inputs(), "get_inputs", "get_input_epdevices")

    def get_output_memory_infos(self) -> list[Any]:
        """Tell in which memory the outputs are made.

        Returns:
            For each output, the ``OrtMemoryInfo`` of the first stage that gives it.

        Raises:
            RunError: The pipeline is closed, or runs on Ray.
        """
        return self._by_port(self.get_outputs(), "get_outputs", "get_output_memory_infos")

    def _by_port(self, ports: list[Port], listing: str, method: str) -> list[Any]:
        """Return what `method` gives for each port, at the first stage that has that port.

        `listing` is the session's method that lists the ports in the order of those answers.
        """
        found: dict[str, Any] = {}
        for listed, answers in zip(self._ask_all(listing), self._ask_all(method), strict=True):
            found = dict(zip((port.name for port in listed), answers, strict=False)) | found
        return [found[port.name] for port in ports]

    def _ask(self, index: int, method: str) -> Any:
        with self._engine.scheduler.call():
            return self._engine.chain.stages[index].ask(method)

    def _ask_all(self, method: str) -> list[Any]:
        return [self._ask(index, method) for index in range(len(self._engine.manifest.parts))]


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
