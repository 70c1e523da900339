"""`CachedSequence`, which runs steps in order and leaves caches and states where they are made."""

import asyncio
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NoReturn, TypeVar

import numpy as np

from ...arguments import option, whole_number
from ...errors import InputError, RunError
from ...inputs import proofs as ways
from ...inputs import roles as kinds
from ...inputs.plain_steps import why_not_plain
from ...inputs.proofs import OddAxis, Proof, odd_axes
from ...ort.feeds import Feeds
from ...ort.values import Values, owned, shape_of
from ..engine import Engine
from ..jobs import Errand, Job
from ..proving import Proofs, joined
from ..scheduler import Answer, Line, LoopAnswer, refused
from .batching import Decode
from .kv_cache import Row, form_of
from .stepping import Pieces, Step
from .trials import text_like, try_batch, try_chunks, try_rewind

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
        proofs: Proofs,
        chunk: int | None = None,
        logits_to_keep: int | None = None,
    ) -> None:
        self._engine, self._scheduler, self._proofs = engine, engine.scheduler, proofs
        self._decoder, self._roles = engine.decoder(proofs.roles), proofs.roles
        self._chunk = None if chunk is None else whole_number(option("chunk"), chunk)
        self._logits_to_keep = logits_to_keep
        if logits_to_keep is not None:
            self._logits_to_keep = whole_number(option("logits_to_keep"), logits_to_keep)
        if chunk and not self._roles.has_tokens:
            raise InputError(
                "only a model with caches or states, and an axis for its tokens, can take a prompt "
                f"in chunks. Leave out {option('chunk')}, or name them with {option('roles')}."
            )
        self._row = self._decoder.empty_row()
        self._last_feeds: Values = {}
        """The last step's feeds, from which a rewind's trial takes what it cannot make up."""
        self._odd: tuple[Hashable, tuple[OddAxis, ...]] = None, ()
        """The form of the last decode step's feeds, and their odd axes."""
        self._order = Line(room=_MOST_WAITING_STEPS)

    @property
    def length(self) -> int | None:
        """The number of tokens in its finished steps, or None if fed states do not show that."""
        return self._row.length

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
        if self._order.entries:
            self._engine.scheduler.offer(self._reset(), self._line())
        else:
            self._drop()

    def __del__(self) -> None:
        if hasattr(self, "_row") and self._row.cache.is_shared:  # the others' cache may shrink
            self._drop()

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
            copies = owned(feeds, self._decoder.ports)
        except InputError as error:
            return refused(error)
        step = self._step(names and list(names), copies, options)
        return self._engine.scheduler.submit(step, self._line(), answer, wait)

    def _step(self, names: OutputNames, given: Feeds, options: Any) -> Job[list[Any]]:
        """Run one step: in a batch if it decodes, in chunks if it is long, and else whole."""
        if self._decoder.is_fed_caches(given):
            yield from self._leave_batch(self._row)
        step = self._decoder.prepare(self._row, given, names, options)
        outputs, warning = None, None
        if self._engine.max_batch > 1 and self._may_decode(step):
            outputs, cause = yield from self._in_a_batch(step)
            warning = ("steps run singly, not in batches", cause) if cause else None
        elif self._chunk and step.size.new > self._chunk:
            outputs, cause = yield from self._in_chunks(step, self._chunk)
            warning = ("a step runs whole, not in chunks", cause) if cause else None
        if outputs is None:
            outputs = yield from self._whole(step, warning)
        self._row, self._last_feeds = step.row, step.feeds
        return outputs

    def _whole(self, step: Step, warning: tuple[str, str] | None) -> Job[list[Any]]:
        def finish(pieces: Pieces) -> list[Any]:
            if warning:  # only now, since the feeds might have been at fault
                self._proofs.warn_once(*warning)
            return [self._last_tokens(step, name, pieces[name][0]) for name in step.wanted]

        yield from self._leave_batch(step.row)
        try:
            return (yield from self._decoder.run(step, finish))
        except RunError:
            self._proofs.forget_untried()
            raise

    def _may_decode(self, step: Step) -> bool:
        """Tell whether a step has one token at most, and goes on from earlier ones."""
        row = step.row
        is_due = row.length is None or row.length >= max(row.single_until, 1)
        return step.size.new <= 1 and row is self._row and (is_due or not self._roles.has_tokens)

    def _in_a_batch(self, step: Step) -> Job[tuple[list[Any] | None, str]]:
        """Return a step's outputs from a batch; or else None, and any cause to warn of."""
        form = form_of(step.feeds, self._roles), step.kept.form
        is_new = form != self._odd[0]
        if is_new and (cause := ways.ruled_out(ways.DECODE_BATCHES, self._roles)):
            return None, cause
        if step.row.length is None:
            return None, "a sequence was fed states that do not show their number of tokens"
        if None in form or not (step.size.new and step.row.cache.fits(step.size)):
            return None, "a sequence has several rows, or a feed that is no tensor of numbers"
        if step.not_plain:
            return None, why_not_plain(step.not_plain)
        if is_new:
            self._odd = form, odd_axes(self._roles, step.kept.values | step.feeds)
        proof = self._proofs.known(ways.DECODE_BATCHES, self._odd[1])
        proof = proof or (
            yield from self._prove(
                ways.DECODE_BATCHES, try_batch, step.row, step.kept.values | step.feeds
            )
        )
        if cause := proof.why_not(step.wanted, step.size.total, not step.history.unlike):
            return None, cause
        kind = form, id(proof), id(step.options)
        decode = Decode(self._engine.batches, self._decoder, step, proof, kind)
        yield decode
        return decode.outputs, ""

    def _in_chunks(self, step: Step, size: int) -> Job[tuple[list[Any] | None, str]]:
        """Return a step's outputs from its chunks; or else None, and the cause."""
        if step.not_plain:
            return None, why_not_plain(step.not_plain)
        yield from self._leave_batch(step.row)
        proof = yield from self._prove(
            ways.CHUNKS, try_chunks, step.row, step.kept.values | step.feeds
        )
        is_counted = step.row.length is not None and not step.history.unlike
        tokens = step.size.total if step.row.length is not None else 2**63
        if cause := proof.why_not(step.wanted, tokens, is_counted):
            return None, cause
        new, chain = step.size.new, self._engine.chain
        last_tokens = {name: 1 for name in step.wanted if proof.axes[name] is None}
        if self._logits_to_keep:
            per_token = (name for name in step.wanted if self._tokens_axis(name) is not None)
            last_tokens = dict.fromkeys(per_token, self._logits_to_keep) | last_tokens

        def finish(pieces: Pieces) -> list[Any]:
            outputs = []
            for name in step.wanted:
                empty_array = chain.stages[chain.emitter[name]].empty_array
                whole = joined(pieces[name], proof.axes[name], empty_array)
                outputs.append(self._last_tokens(step, name, whole))
            return outputs

        lengths = [min(size, new - start) for start in range(0, new, size)]
        try:
            return (yield from self._decoder.run(step, finish, lengths, last_tokens)), ""
        except RunError as error:
            return None, f"a chunk was refused: {error}"

    def _prove(self, way: str, trial: Callable[..., Proof], row: Row, feeds: Values) -> Job[Proof]:
        """Return the proof for a step's feeds. If it needs a trial, that is modelled on them."""
        odd = odd_axes(self._roles, row.kept.values | feeds)
        if proof := self._proofs.known(way, odd):
            return proof
        yield from self._leave_batch(row)
        text = text_like(self._decoder, row, feeds)
        return (yield from self._proofs.make(way, odd, partial(trial, self._decoder, text)))

    def _leave_batch(self, row: Row) -> Job[None]:
        if row.cache.is_shared:
            yield Errand(partial(self._engine.batches.release, row))

    def _tokens_axis(self, name: str, rank: int | None = None) -> int | None:
        """Return an output's axis for the tokens. If it was not traced, `rank` 3 marks logits."""
        role = next((each for each in self._roles.outputs if each.name == name), None)
        if role is None:
            return None
        return 1 if role.kind == kinds.DATA and rank == 3 else role.tokens

    def _last_tokens(self, step: Step, name: str, value: Any) -> Any:
        """Return an output, or a copy of its last `logits_to_keep` tokens if it has more."""
        if not self._logits_to_keep or step.size.new <= self._logits_to_keep:
            return value
        axis = self._tokens_axis(name, np.ndim(value))
        if axis is None or value.shape[axis] <= self._logits_to_keep:
            return value
        return value.take(range(-self._logits_to_keep, 0), axis)

    def _reset(self) -> Job[None]:
        yield from ()
        self._drop()

    def _drop(self) -> None:
        """Drop all that the sequence holds, and have the stages free that memory."""
        was_used = bool(self._row.cache.tensors)
        shared = self._row.cache if self._row.cache.is_shared else None
        self._row, self._last_feeds = self._decoder.empty_row(), {}
        if was_used:
            self._engine.tidy(shared)

    def _rewind(self, length: int) -> Job[None]:
        row = self._row
        if length == row.length and self._roles.has_tokens:
            return
        if row.length is not None and length > row.length and self._roles.has_tokens:
            raise InputError(f"cannot rewind to {length} tokens: the sequence has {row.length}.")
        yield from self._leave_batch(row)
        step = next((s for s in row.long_steps if s.tokens.start < length < s.tokens.stop), None)
        way = ways.REWIND_WITHIN_A_STEP if step else ways.REWIND
        if not (cause := ways.ruled_out(way, self._roles) or _why_lost(row, self._roles)):
            trial = partial(try_rewind, within=step is not None)
            proof = yield from self._prove(way, trial, row, self._last_feeds)
            cause = proof.why_not((), row.length or 0, not row.history.unlike)
            cause = cause or (why_not_plain(step.not_plain) if step and step.not_plain else "")
            if not cause:
                return row.cache.rewind(row, length, proof.cleared)
        within = "that is within a step, and " if step else ""
        raise InputError(
            f"the sequence cannot be rewound to {length} tokens: {within}{cause}. Use `reset`, and "
            "feed those tokens again."
        )


def _why_lost(row: Row, roles: kinds.Roles) -> str:
    """Return why a row no longer has a slot for each of its tokens, or "" if it has."""
    if row.length is None:
        return "its caches and states do not show how many tokens they hold"
    for role in roles.of_kind(kinds.TRIMMED_CACHE, kinds.WINDOWED_CACHE, kinds.FIXED_LENGTH_CACHE):
        if (room := shape_of(row.cache.tensors[role.name])[role.past or 0]) < row.length:
            return f"{role.name!r} holds a window of {room} tokens, and has dropped earlier ones"
    return ""
