"""The trials of chunks, rewinds and decode batches, each on a few made-up tokens.

Each takes what the graph has `shown`, or None for the caller's word, and returns what is left of
that. It raises NoTrial if the model refuses the made-up tokens.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from ...errors import InputError, RunError
from ...inputs.made_up import MadeUpText
from ...inputs.plain_steps import empty_shape, without_unwritten_rows
from ...inputs.proofs import LEFT, RIGHT, Proof
from ...inputs.roles import FIXED_LENGTH_CACHE, WINDOWED_CACHE
from ...ort.values import Values
from ..jobs import run_here
from ..proving import NoTrial, compared, refusal
from .batching import DecodeBatch
from .kv_cache import Row
from .stepping import Decoder, Step

_CHUNKS, _SHORT_CHUNKS = (3, 5, 1), (2, 1, 1)
"""The lengths of a trial's chunks, unlike each other and the number of tokens before each."""
_KEPT, _DROPPED = 3, 2
"""The tokens that a trial's rewind keeps and drops."""
_PASTS = (1, 5)
"""The earlier tokens of the two rows of a batch. The first is mostly padding."""


def text_like(decoder: Decoder, row: Row, feeds: Values) -> MadeUpText:
    """Return made-up text of one row, modelled on a sequence and the feeds of one of its steps."""
    roles, cache = decoder.roles, row.cache
    held = (role for role in decoder.layout.carried if role.name in cache.tensors)
    shapeless = {r.name: cache.fetch(row, r) for r in held if empty_shape(r, roles) is None}
    return MadeUpText(roles, row.kept.values | feeds | shapeless, 1 if roles.has_rows else None)


def try_chunks(decoder: Decoder, text: MadeUpText, tolerance: float, shown: Proof | None) -> Proof:
    """Compare a prompt in chunks with the same in one step."""
    is_roomy = text.has_room(0, sum(_CHUNKS)) and not (shown and shown.why_not((), sum(_CHUNKS)))
    lengths, outputs = _CHUNKS if is_roomy else _SHORT_CHUNKS, _outputs(decoder, shown)
    feeds = text.step(0, sum(lengths))
    with _made_up():
        whole = _run(decoder, _first(decoder, text, feeds, outputs))
    try:
        pieces = run_here(decoder.run(_first(decoder, text, feeds, outputs), dict, lengths))
    except (RunError, InputError) as error:
        return refusal("a chunk", error)
    last = without_unwritten_rows(decoder.roles, feeds, {k: v[-1] for k, v in pieces.items()})
    pieces = {name: [*each[:-1], last[name]] for name, each in pieces.items()}
    return _with_caches(decoder, compared(shown, whole, pieces, decoder.roles, tolerance))


def try_rewind(
    decoder: Decoder, text: MadeUpText, tolerance: float, shown: Proof | None, within: bool
) -> Proof:
    """Compare a step after a rewind with the same step in a sequence that never went further.

    The rewind ends `within` a step, or else between two.
    """
    kept, new = decoder.roles.fixed_tokens or _KEPT, decoder.roles.fixed_tokens or 1
    stale = {role.output for role in decoder.roles.of_kind(FIXED_LENGTH_CACHE, WINDOWED_CACHE)}
    outputs = [name for name in _outputs(decoder, None) if name not in stale]
    other, after = text.unlike_from(kept), text.step(kept, kept + new)
    with _made_up():
        straight = _prefilled(decoder, text, [kept])
        expected = _run(decoder, decoder.prepare(straight, after, outputs, None))
        row = _prefilled(decoder, other, [kept + _DROPPED] if within else [kept, new])
        row.cache.rewind(row, kept, shown.cleared if shown else ())
        actual = _run(decoder, decoder.prepare(row, after, outputs, None))
    same = Proof(axes=dict.fromkeys(expected))
    found = compared(same, expected, {k: [v] for k, v in actual.items()}, decoder.roles, tolerance)
    return Proof(found.why_not(expected)) if found.faults else shown or Proof()


def try_batch(decoder: Decoder, text: MadeUpText, tolerance: float, shown: Proof | None) -> Proof:
    """Compare a batch of a short and a long sequence with each one's step alone."""
    sides = [shown.side] if shown else [RIGHT] if decoder.layout.in_place else [LEFT, RIGHT]
    outputs, roles = _outputs(decoder, shown), decoder.roles
    pasts = _PASTS if not (shown and shown.why_not((), max(_PASTS) + 1)) else (1, 2)

    def steps() -> Iterator[Step]:
        for each, past in zip((text, text.unlike_from(0)), pasts, strict=True):
            row = _after_tokens(decoder, each, past)
            yield decoder.prepare(row, each.step(past, past + 1), outputs, None)

    with _made_up():
        alone = [_run(decoder, step) for step in steps()]
    proofs = []
    for side in sides:
        try:
            short, _ = both = list(steps())
            batch = DecodeBatch(decoder, short.row.cache, both, [], side)
            batch.run_here()
            whole = batch.commit()
            presents = {k: short.row.cache.fetch(short.row, r) for k, r in decoder.presents.items()}
        except (RunError, InputError) as error:
            proofs.append(refusal("rows of unequal length", error))
            continue
        pieces = {name: [each[name] for each in alone] for name in whole}
        pieces |= {name: [alone[0][name]] for name in presents}
        whole |= without_unwritten_rows(roles, short.feeds, presents)
        proof = replace(compared(shown, whole, pieces, roles, tolerance), side=side)
        proofs.append(_with_caches(decoder, proof))
    return max(proofs, key=lambda proof: len(proof.axes))


@contextmanager
def _made_up() -> Iterator[None]:
    try:
        yield
    except (RunError, InputError) as error:
        raise NoTrial(f"the model refuses a made-up step: {error}") from error


def _outputs(decoder: Decoder, shown: Proof | None) -> list[str]:
    return [role.name for role in decoder.roles.outputs if not shown or role.name in shown.axes]


def _with_caches(decoder: Decoder, proof: Proof) -> Proof:
    """Refute a whole proof if it fails for a cache, which later steps read even if nobody asks."""
    fault = proof.why_not(role.output or "" for role in decoder.layout.carried)
    return Proof(fault) if fault else proof


def _first(decoder: Decoder, text: MadeUpText, feeds: Values, outputs: Sequence[str]) -> Step:
    step = decoder.prepare(decoder.empty_row(), feeds | text.empty_caches(), outputs, None)
    step.row.length = 0  # which states of a made-up shape would leave open
    return step


def _run(decoder: Decoder, step: Step) -> Values:
    outputs = {name: pieces[0] for name, pieces in run_here(decoder.run(step, dict)).items()}
    return without_unwritten_rows(decoder.roles, step.feeds, outputs)


def _prefilled(decoder: Decoder, text: MadeUpText, lengths: Sequence[int]) -> Row:
    """Return a sequence that has run the start of a text, in steps of some lengths."""
    outputs = [decoder.roles.outputs[0].name]
    _run(decoder, step := _first(decoder, text, text.step(0, lengths[0]), outputs))
    for length in lengths[1:]:
        feeds = text.step(step.size.total, step.size.total + length)
        _run(decoder, step := decoder.prepare(step.row, feeds, outputs, None))
    return step.row


def _after_tokens(decoder: Decoder, text: MadeUpText, length: int) -> Row:
    with suppress(RunError):  # some models take one token at a time
        return _prefilled(decoder, text, [length])
    return _prefilled(decoder, text, [1] * length)
