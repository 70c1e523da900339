"""`CachedSequence`, which runs steps in order and leaves caches and states where they are made."""

import asyncio
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

import numpy as np

from ..arguments import option, whole_number
from ..errors import InputError, RunError
from ..inputs.corrections import parse_states
from ..inputs.proofs import REWIND, REWIND_WITHIN_A_STEP, Proof
from ..inputs.roles import DATA
from ..ort.feeds import Feeds
from ..ort.values import Values, owned
from .divisions import Divisions
from .engine import Engine
from .futures import Answer, LoopAnswer, refused
from .joining import Joining
from .passage import Job
from .prompts import Prompts
from .scheduler import Line
from .steps import Held, Stepper
from .trials import NoTrial, text_like, try_rewind

T = TypeVar("T")
OutputNames = Sequence[str] | None

_MOST_WAITING_STEPS = 8


class CachedSequence:
    """One sequence's caches and states, from step to step. `Pipeline.sequence` makes these.

    Its steps run in order, and one that fails changes nothing. It cannot be copied.
    """

    def __init__(
        self,
        engine: Engine,
        divisions: Divisions,
        states: Mapping[str, str] | None = None,
        chunk: int | None = None,
        logits_to_keep: int | None = None,
    ) -> None:
        self._engine, self._scheduler, self._manifest = engine, engine.scheduler, engine.manifest
        ports = self._manifest.inputs, self._manifest.outputs
        self._divisions = divisions.corrected(
            parse_states({} if states is None else states, *ports)
        )
        self._stepper = Stepper(engine, self._divisions.roles)
        self._run_step, self._keep = self._stepper.run, logits_to_keep
        if logits_to_keep is not None:
            self._keep = whole_number(option("logits_to_keep"), logits_to_keep)
        if chunk is not None:
            size = whole_number(option("chunk"), chunk)
            self._run_step = Prompts(engine, self._divisions, self._stepper, size, self._keep).run
        self._joining = None
        if engine.max_batch > 1:
            self._joining = Joining(engine, self._divisions, self._stepper, self._run_step)
            self._run_step = self._joining.run
        self._held = Held()
        self._last_feeds: Values = {}
        """The last step's feeds, from which a rewind's trial takes what it cannot make up."""
        self._order = Line(room=_MOST_WAITING_STEPS)

    @property
    def length(self) -> int | None:
        """The number of tokens in its finished steps, or None if fed states do not show that."""
        return self._held.length

    def run(
        self, output_names: OutputNames, input_feed: Feeds, run_options: Any = None
    ) -> list[Any]:
        """Run one step, after any that are under way.

        Args:
            output_names: The outputs to return, or None for all.
            input_feed: The step's inputs by name. A cache or a state needs no feed, and one that is
                fed replaces what the sequence holds. Masks, positions and counts that are left out
                are filled in.
            run_options: An ``onnxruntime.RunOptions``, which every stage is given.

        Returns:
            The values, in the order of `output_names`.

        Raises:
            InputError: A name or a feed does not fit the model, or contradicts the `length`.
            RunError: A part failed, or the pipeline is closed.
        """
        return self._run(self._step(output_names, input_feed, run_options))

    def submit(
        self, output_names: OutputNames, input_feed: Feeds, run_options: Any = None
    ) -> Future[list[Any]]:
        """Start a step, after those before it. This waits while eight of them are unfinished.

        Args:
            output_names: As for `run`.
            input_feed: As for `run`.
            run_options: As for `run`.

        Returns:
            A future of the values. It holds any error that `run` would raise for this step.

        Raises:
            RunError: The pipeline is closed.
        """
        return self._submit(output_names, input_feed, run_options, Answer(), wait=True)

    async def arun(
        self, output_names: OutputNames, input_feed: Feeds, run_options: Any = None
    ) -> list[Any]:
        """Run one step without blocking the event loop.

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

    def rewind(self, length: int) -> None:
        """Keep only the first tokens, once the steps under way are done.

        Args:
            length: The number of tokens to keep.

        Raises:
            InputError: The sequence is shorter, or the model's caches or states cannot be rewound.
            RunError: The pipeline is closed.
        """
        if whole_number("the length", length, least=0):
            self._run(self._rewind(length))
        else:
            self.reset()

    def reset(self) -> None:
        """Drop the caches and states, to start anew, once the steps under way are done."""
        self._engine.scheduler.run(self._reset(), self._line(), even_if_closed=True)

    def __enter__(self) -> "CachedSequence":
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        """Drop the caches without waiting: now, or else after the steps that are under way."""
        if not self._order.entries:
            self._drop()
            return
        with suppress(RunError):  # a closed pipeline has given everything back
            self._engine.scheduler.submit(self._reset(), self._line(), wait=False)

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(
            "a sequence cannot be copied, since the copies would share its caches. Feed its "
            "`present` outputs to a new sequence instead."
        )

    def _line(self) -> Line:
        """Return the line of this sequence's jobs, or raise RunError if a fork interrupted one."""
        if self._scheduler is not self._engine.scheduler:  # this process was forked
            if self._order.entries:
                raise RunError("a step of this sequence was under way at the fork. Open a new one.")
            self._scheduler = self._engine.scheduler
        return self._order

    def _run(self, job: Job[T]) -> T:
        return self._engine.scheduler.run(job, self._line())

    def _submit(
        self, names: OutputNames, feeds: Feeds, options: Any, answer: Answer[list[Any]], wait: bool
    ) -> Future[list[Any]]:
        try:
            copies = owned(feeds, self._manifest.inputs)
        except InputError as error:
            return refused(error)
        step = self._step(names and list(names), copies, options)
        return self._engine.scheduler.submit(step, self._line(), answer, wait)

    def _step(self, names: OutputNames, given: Feeds, options: Any) -> Job[list[Any]]:
        """Run one step, and update what the sequence holds only once the step has succeeded."""
        held = self._held
        if self._joining and self._joining.is_fed_caches(given):
            held = yield from self._joining.on_its_own(held)
        step = self._stepper.begin(held, given)
        results, self._held = yield from self._run_step(step, names, options)
        self._last_feeds = step.feeds
        if self._keep is None or step.size.new <= self._keep:
            return results
        wanted = names or [port.name for port in self._manifest.outputs]
        return [self._last_tokens(*each) for each in zip(wanted, results, strict=True)]

    def _last_tokens(self, name: str, value: Any) -> Any:
        """Return a copy of an output's last tokens, if it has a row for each token."""
        role = next((each for each in self._divisions.roles.outputs if each.name == name), None)
        axis = role and role.tokens
        if role and role.kind == DATA and axis is None and np.ndim(value) == 3:
            axis = 1  # its sizes could not be traced, as through an If, and logits have this layout
        if axis is None or not self._keep or value.shape[axis] <= self._keep:
            return value
        return value.take(range(-self._keep, 0), axis)

    def _rewind(self, length: int) -> Job[None]:
        if length != self._held.length or not self._divisions.roles.has_tokens:
            if self._joining:
                self._held = yield from self._joining.on_its_own(self._held)
                self._joining.give_up_seat()
            self._check_rewind(length)
            self._held = self._stepper.rewound(self._held, length)

    def _reset(self) -> Job[None]:
        yield from ()
        self._drop()

    def _drop(self) -> None:
        """Drop all that the sequence holds, and have the stages free that memory."""
        had_its_own = bool(self._held.values) and not self._held.is_seated
        self._held, self._last_feeds = Held(), {}
        if had_its_own:
            self._engine.tidy()
        if self._joining:
            self._joining.give_up_seat()

    def _check_rewind(self, length: int) -> None:
        """Raise InputError unless the sequence can be rewound to `length` tokens."""
        held, stepper = self._held, self._stepper
        if held.length is None or not stepper.roles.has_tokens:
            cause = "its caches and states do not show how many tokens they hold"
        elif length > held.length:
            raise InputError(f"cannot rewind to {length} tokens: the sequence has {held.length}.")
        else:
            causes = (c.cannot_rewind(held.values[c.input], held.length) for c in stepper.carriers)
            cause = next(filter(None, causes), "") or self._unproven_rewind(length)
        if cause:
            raise InputError(
                f"the sequence cannot be rewound to {length} tokens: {cause}. Use `reset`, and "
                "feed those tokens again."
            )

    def _unproven_rewind(self, length: int) -> str:
        """Return why a rewind to `length` tokens is not proven, or "" if it is.

        A rewind that ends within a step needs its own proof. Unless the model is causal, a token's
        cache depends on the later tokens of its step.
        """
        step = next((s for s in self._held.long_steps if s.start < length < s.stop), None)
        stepper, tolerance, within = self._stepper, self._divisions.tolerance, step is not None
        if step and (threshold := stepper.roles.threshold_in(step.start, step.stop)):
            return f"that is within a step which the model computed as one of {threshold} or more"

        def trial() -> Proof:
            text = text_like(stepper, self._last_feeds, self._held)
            return try_rewind(stepper, text, tolerance, within)

        try:
            fault = self._divisions.proof(
                REWIND_WITHIN_A_STEP if within else REWIND, (), trial
            ).fault
        except NoTrial as cause:
            return str(cause)
        return f"that is within a step, and {fault}" if fault and within else fault
