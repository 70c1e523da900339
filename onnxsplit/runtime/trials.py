"""Small runs that show whether a division gives the same outputs. Verification uses them too.

Each public `try_` function runs a small input both divided and undivided, and returns a `Proof` of
which outputs agreed. It raises NoTrial if nothing could be learnt.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..errors import InputError, RunError
from ..inputs.made_up import MadeUpText, may_be_lengths, take_rows, varied
from ..inputs.plain import without_unwritten_rows
from ..inputs.proofs import LEFT, Proof
from ..inputs.roles import (
    APPENDED_CACHE,
    CARRIED,
    COUNTS,
    FIXED,
    FIXED_LENGTH_CACHE,
    MASK,
    POSITIONS,
    TOKENS,
    TRIMMED_CACHE,
    WINDOWED_CACHE,
    Roles,
)
from ..ort.difference import difference, says_something
from ..ort.values import Values
from .blocks import own_places
from .joint_step import JointStep, Row, apart
from .passage import run_here
from .portions import UNLIKE_SHAPES, judge, limits_for
from .steps import Held, Step, Stepper

Run = Callable[[Values], Values]

_CHUNKS = (3, 5, 1)
"""The lengths of a trial's chunks, unlike each other and the number of tokens before each.

A last chunk of one token shows the most faults.
"""
_COINCIDING_CHUNKS = (2, 2, 1)
"""The lengths for a trial with several rows, or with too little room for `_CHUNKS`.

With two rows, the second chunk's batch, past and new tokens are all of one size.
"""
_KEPT, _DROPPED = 3, 2
"""The tokens that a trial's rewind keeps and drops.

An odd number is kept, so that the rewind ends within any block of tokens.
"""

_JOINED_PASTS = (1, 5)
"""The numbers of earlier tokens in the two rows of a trial of joined steps.

The first row is mostly padding, whose effect then shows even under a wide tolerance.
"""

# Faults that the graph shows, and that a small trial can miss.
_BOUNDED = "has a row for each token only up to some length"
_SHARED_SCALE = "is quantised with one scale for all rows and tokens"


class NoTrial(Exception):
    """The error for a trial that could not be made, or proved nothing. The message says why."""


def text_like(stepper: Stepper, feeds: Values, held: Held) -> MadeUpText:
    """Return made-up text for a trial, modelled on a step's feeds, in at most two rows."""
    roles = stepper.roles
    example = stepper.as_arrays(feeds) | stepper.examples_of_caches(held)
    return MadeUpText(roles, example, min(roles.rows_in(example), 2) if roles.has_rows else None)


def try_chunks(stepper: Stepper, text: MadeUpText, tolerance: float) -> Proof:
    """Compare a prompt in chunks with the same in one step."""
    if text.fixed_length is not None:
        return Proof(False, f"the model takes {text.fixed_length} tokens at a time")
    is_long = text.rows == 1 and text.has_room(0, sum(_CHUNKS))
    lengths, roles = _CHUNKS if is_long else _COINCIDING_CHUNKS, stepper.roles
    feeds, outputs = text.step(0, sum(lengths)), [role.name for role in roles.outputs]
    try:
        whole, _ = _step(stepper, _start(text), feeds, outputs)
    except (RunError, InputError) as error:
        raise NoTrial(f"the model refuses a made-up prompt: {error}") from error
    try:
        step = stepper.begin(_start(text), feeds)
        portions, _ = run_here(stepper.run_in_chunks(step, lengths, outputs, None))
    except (RunError, InputError) as error:
        return Proof(False, f"the model refuses a chunk ({_reason(error)})")
    last = without_unwritten_rows(roles, feeds, {name: each[-1] for name, each in portions.items()})
    portions = {name: [*each[:-1], last[name]] for name, each in portions.items()}
    other = text.unlike_from(lengths[0]).step(0, sum(lengths))
    proof = judge(
        whole,
        portions,
        limits_for(roles, tolerance),
        "the whole step's",
        lambda: _step(stepper, _start(text), other, outputs)[0],
    )
    bounded = {role.name for role in roles.outputs if role.kind == FIXED}
    proof = proof.refuting([n for n in bounded if proof.joins.get(n) is not None], _BOUNDED)
    proof = proof.refuting(roles.dynamically_quantised, _SHARED_SCALE)
    # Later steps read the caches, whether or not the caller asks for them.
    presents = [role.output for role in roles.of_kind(*CARRIED) if role.output]
    fault = proof.fault_for([name for name in outputs if name in proof.faults]) or ""
    if proof.fault_for(presents):
        return Proof(False, fault)
    if not proof.joins.keys() - {*presents} and not proof.faults and len(outputs) > len(presents):
        raise NoTrial("a trial's outputs were all NaN or empty, which proves nothing")
    return proof


def try_rewind(stepper: Stepper, text: MadeUpText, tolerance: float, within: bool) -> Proof:
    """Compare a step after a rewind with the same step in a sequence that never went further.

    The rewind ends `within` a step, or else between two.
    """
    kept, new = text.fixed_length or _KEPT, text.fixed_length or 1
    if within and text.fixed_length:
        return Proof(False, f"the model takes {text.fixed_length} tokens at a time")
    scaled = stepper.roles.dynamically_quantised
    if within and (caches := [r.output for r in stepper.roles.carried if r.output in scaled]):
        return Proof(False, f"{caches[0]!r} {_SHARED_SCALE}")
    other, outputs = text.unlike_from(kept), [role.name for role in stepper.roles.outputs]
    try:
        _, held = _step(stepper, _start(text), text.step(0, kept), outputs[:1])
        expected, _ = _step(stepper, held, text.step(kept, kept + new), outputs)
        if within:
            _, held = _step(stepper, _start(text), other.step(0, kept + _DROPPED), outputs[:1])
        else:
            for start in range(kept, kept + _DROPPED * new, new):
                _, held = _step(stepper, held, other.step(start, start + new), outputs[:1])
        actual, _ = _step(
            stepper, stepper.rewound(held, kept), text.step(kept, kept + new), outputs
        )
    except (RunError, InputError) as error:
        raise NoTrial(f"the model refuses a made-up step: {error}") from error
    stale = {role.output for role in stepper.roles.of_kind(FIXED_LENGTH_CACHE, WINDOWED_CACHE)}
    results = {name: expected[name] for name in outputs if name not in stale} or expected
    if not says_something(results):
        raise NoTrial("a trial's outputs were all NaN or empty, which proves nothing")
    limits = limits_for(stepper.roles, tolerance)
    for name, value in results.items():
        if (apart := difference(value, actual[name])).is_beyond_rounding(limits[name]):
            return Proof(False, f"in a trial {name!r} then differed{apart.amount}")
        if apart.flipped:
            raise NoTrial(f"rounding flipped some of {name!r} in a trial, which proves nothing")
    return Proof(True)


def try_joining(stepper: Stepper, text: MadeUpText, tolerance: float) -> Proof:
    """Compare a joint step of a short and a long sequence with each one's step alone.

    Padding is tried on either side if need be, and the proof that covers more outputs is returned.
    """
    if fault := _why_never_joined(stepper.roles, text):
        return Proof(False, fault)
    outputs, rows, alone = [role.name for role in stepper.roles.outputs], [], []
    try:
        for each, past in zip((text, text.unlike_from(0)), _JOINED_PASTS, strict=True):
            held = _after_tokens(stepper, each, past)
            rows.append(stepper.begin(held, each.step(past, past + 1)))
            alone.append(_step(stepper, held, rows[-1].feeds, outputs)[0])
    except (RunError, InputError) as error:
        raise NoTrial(f"the model refuses a made-up step: {error}") from error
    other = [rows[0], stepper.begin(held, text.step(past, past + 1))]
    proofs = []
    for side in stepper.sides:
        proofs.append(_try_side(stepper, side, rows, other, alone, tolerance))
        if proofs[-1].held and not proofs[-1].faults:
            break
    return max(proofs, key=lambda proof: len(proof.joins))


def _why_never_joined(roles: Roles, text: MadeUpText) -> str:
    """Return why the model's steps cannot be joined whatever a trial shows, or else ""."""
    if text.fixed_length not in (None, 1):
        return f"the model takes {text.fixed_length} tokens at a time"
    for role in roles.inputs:
        if role.batch is None and (role.output or role.kind in (TOKENS, POSITIONS)):
            return f"{role.name!r} has no free axis for the batch"
        if role.kind in (TRIMMED_CACHE, APPENDED_CACHE):
            return f"the rows of the {role.kind.replace('_', ' ')} {role.name!r} cannot be padded"
    return ""


def _after_tokens(stepper: Stepper, text: MadeUpText, length: int) -> Held:
    """Return what a sequence holds after the first `length` tokens of a text."""
    names, held = [stepper.roles.outputs[0].name], _start(text)
    with suppress(RunError):  # some models take one token at a time
        return _step(stepper, held, text.step(0, length), names)[1]
    for start in range(length):
        _, held = _step(stepper, held, text.step(start, start + 1), names)
    return held


def _try_side(
    stepper: Stepper,
    side: str,
    steps: Sequence[Step],
    other_steps: Sequence[Step],
    alone: Sequence[Values],
    tolerance: float,
) -> Proof:
    """Compare `steps`, joined and padded on `side`, with their outputs when run `alone`.

    `other_steps` are the same steps with another token in the second row.
    """
    roles, limits = stepper.roles, limits_for(stepper.roles, tolerance)
    presents = {role.output or "": role for role in roles.of_kind(*CARRIED)}
    if side == LEFT and roles.numbers_its_tokens:
        return Proof(False, "the model treats a token by its place, which padding would move")

    def joined(steps: Sequence[Step], wanted: Sequence[str]) -> JointStep:
        shelves = stepper.shelves(side)
        rows = [
            Row(s.feeds, s.size.past, own_places(shelves, s.held.values, s.size.past), wanted)
            for s in steps
        ]
        joint = JointStep(stepper.chain, roles, side, rows, apart(len(rows)))
        joint.run_here()
        return joint

    try:
        joint = joined(steps, list(alone[0]))
        portions = {name: [each[name] for each in alone] for name in joint.outputs}
        altered = partial(joined, other_steps, list(portions))
        proof = judge(joint.outputs, portions, limits, "its own", lambda: altered().outputs)
    except (RunError, InputError) as error:
        return Proof(False, f"the model refuses rows of unequal length ({_reason(error)})")
    proof = replace(proof, joins=proof.joins | {n: role.batch for n, role in presents.items()})
    for number, (step, expected) in enumerate(zip(steps, alone, strict=True)):
        made = without_unwritten_rows(roles, step.feeds, joint.presents_of(number))
        differing = [n for n in made if difference(expected[n], made[n]).exceeds(limits[n])]
        proof = proof.refuting(differing, "differs from its own")
    shared = [name for name, axis in proof.joins.items() if axis is None]
    proof = proof.refuting(shared, "has no place for each row")
    proof = proof.refuting(roles.dynamically_quantised, _SHARED_SCALE)
    faults = {name: f"{fault}, in a trial of joined rows" for name, fault in proof.faults.items()}
    proof = replace(proof, faults=faults, side=side)
    # Later steps read the caches, whether or not the caller asks for them.
    if proof.fault_for(presents):
        return Proof(False, proof.fault_for(alone[0]) or "")
    return proof


def try_rows(run: Run, roles: Roles, feeds: Values, tolerance: float) -> Proof:
    """Compare a batch of three unlike rows with the same in micro-batches of two rows and one."""
    rows = take_rows(roles, feeds, _unlike_rows(roles, feeds))
    for batch in (_varied(roles, rows, seed=0), rows):
        if _rows_differ(roles, batch):
            with suppress(RunError):
                proof = _try_batch(partial(_defined, run, roles), roles, batch, tolerance)
                return proof.refuting(roles.dynamically_quantised, _SHARED_SCALE)
    raise NoTrial("no trial of unlike rows could be made of it")


def _try_batch(run: Run, roles: Roles, batch: Values, tolerance: float) -> Proof:
    """Compare a batch of three rows with its micro-batches, and note what needs two rows in each.

    A micro-batch that the model refuses is a fault. RunError means that it refuses a whole batch.
    """
    whole = run(batch)

    def altered() -> Values:
        other = _varied(roles, batch, seed=1)
        both = {r.name: np.concatenate([batch[r.name], other[r.name]], r.batch) for r in divided}
        return run(take_rows(roles, batch | both, [0, 1, 5]))

    def in_portions(*portions: list[int]) -> Proof:
        try:
            made = [run(take_rows(roles, batch, portion)) for portion in portions]
        except RunError as error:
            return Proof(False, f"the model refuses a micro-batch ({_reason(error)})")
        rows = [row for portion in portions for row in portion]
        expected = whole if len(rows) == 3 else run(take_rows(roles, batch, rows))
        by_output = {name: [each[name] for each in made] for name in whole}
        return judge(
            expected, by_output, limits_for(roles, tolerance), "the whole batch's", altered
        )

    divided = [r for r in roles.inputs if r.size_in(batch, r.batch) == 3 * r.per_row]
    proof = in_portions([0, 1], [2])
    if not (proof.fault or UNLIKE_SHAPES in proof.faults.values()):
        return proof
    in_pairs = in_portions([0, 1], [2, 0])  # a Squeeze may have taken the axis of a single row
    need_two = [name for name in in_pairs.joins if name not in proof.joins]
    return replace(in_pairs, need_two_rows=need_two) if need_two else proof


def _defined(run: Run, roles: Roles, feeds: Values) -> Values:
    """Run the model, and cut from its windowed caches what may be unwritten.

    Each is cut to one token at most, so that all portions are cut alike.
    """
    return without_unwritten_rows(roles, feeds, run(feeds), most=1)


def row_lengths(roles: Roles, feeds: Mapping[str, Any]) -> Any:
    """Return a number for each row, which differs between rows that are padded differently."""
    rows = roles.rows_in(feeds)
    lengths = np.zeros(rows)
    for role in roles.fed:
        tells = role.kind in (MASK, *COUNTS) or may_be_lengths(role, feeds.get(role.name))
        if tells and role.batch is not None and role.size_in(feeds, role.batch) == rows:
            value = (
                feeds[role.name] if role.kind != MASK else (feeds[role.name] == 0) == role.additive
            )
            lengths += np.moveaxis(value, role.batch, 0).reshape(rows, -1).sum(1)
    return lengths


def _unlike_rows(roles: Roles, feeds: Values) -> list[int]:
    """Return the indices of a batch's shortest row, a middling one and the longest."""
    order = np.argsort(row_lengths(roles, feeds), kind="stable").tolist()
    return [order[0], order[len(order) // 2], order[-1]]


def _varied(roles: Roles, feeds: Values, seed: int) -> Values:
    """Return the feeds with seeded random changes to the inputs that have all rows of the batch."""
    random, rows = np.random.default_rng(seed), roles.rows_in(feeds)
    divided = (r for r in roles.inputs if r.size_in(feeds, r.batch) == rows * r.per_row)
    return feeds | {role.name: varied(role, feeds[role.name], random) for role in divided}


def _rows_differ(roles: Roles, batch: Values) -> bool:
    """Tell whether a batch's three rows differ enough for a trial.

    Rows that are alike, as in a warm-up, hide how they affect each other.
    """
    rows = [take_rows(roles, batch, [row]) for row in range(3)]
    divided = [r.name for r in roles.inputs if r.size_in(batch, r.batch) == 3 * r.per_row]
    contents = {tuple(_content(row[name]) for name in divided) for row in rows}
    return len(contents) == 3 or (len(contents) == 2 and not _can_vary(batch, divided))


def _can_vary(batch: Values, names: Sequence[str]) -> bool:
    return any(batch[name].dtype.kind == "f" and batch[name].size for name in names)


def _content(array: Any) -> object:
    return repr(array.tolist()) if array.dtype == object else array.tobytes()


def _reason(error: Exception) -> str:
    """Return onnxruntime's own words in an error, without the part and the node."""
    return re.split(r" failed: |Status Message: ", str(error))[-1].rstrip(".")


def _start(text: MadeUpText) -> Held:
    return Held(text.empty_caches())


def _step(stepper: Stepper, held: Held, feeds: Values, names: Sequence[str]) -> tuple[Values, Held]:
    """Run a step in this thread, and return its outputs by name and what is then held."""
    results, after = run_here(stepper.run(stepper.begin(held, feeds), names, None))
    return without_unwritten_rows(
        stepper.roles, feeds, dict(zip(names, results, strict=True))
    ), after
