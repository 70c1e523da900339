"""Dividing a batch into micro-batches that overlap in the stages, and joining their outputs."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import numpy as np

from ..arguments import option
from ..errors import InputError
from ..inputs.made_up import take_rows
from ..inputs.proofs import ROWS, Proof
from ..inputs.roles import SETTING, WINDOWED_CACHE
from ..ort.difference import difference
from ..ort.values import Values, with_arrays
from .chain import Chain
from .divisions import Divisions, single_axes
from .passage import Job, Passage, through
from .portions import UNLIKE_SHAPES, joined
from .routing import Request
from .trials import NoTrial, row_lengths, try_rows


class MicroBatches:
    """A runner that takes a request a few rows at a time, if that is proven to change no output."""

    def __init__(self, divisions: Divisions, rows: int) -> None:
        self._divisions, self._roles, self._rows = divisions, divisions.roles, rows
        self._batched = [role for role in self._roles.inputs if role.batch is not None]
        self._most_rows_compared: dict[str, int] = {}
        if not self._batched:
            raise InputError(
                f"no input of the model has a free batch axis. Leave out {option('micro_batch')}."
            )

    def run(self, chain: Chain, request: Request) -> Job[list[Any]]:
        """Run a request in micro-batches, and return its joined outputs.

        Raise InputError if the rows are shown to affect each other. If a trial proves nothing
        either way, run the batch whole, with a warning.
        """
        feeds = with_arrays(request.values, chain.manifest.inputs)
        rows = self._roles.rows_in(feeds)
        if rows <= self._rows or not self._is_one_batch(feeds, rows):
            return (yield from through(chain, request))
        run = partial(chain.outputs_for, options=request.call.options)
        trial = partial(try_rows, run, self._roles, feeds, self._divisions.tolerance)
        try:
            proof = self._divisions.proof(ROWS, self._peculiarity(feeds, rows), trial)
            if fault := proof.fault_for(request.wanted):
                _refuse(fault)
            if reason := self._divisions.why_unproven(proof, request.wanted):
                raise NoTrial(reason)
        except NoTrial as cause:
            results = yield from through(chain, request)  # warn only if the feeds are valid
            self._divisions.warn_once(ROWS, f"a batch runs whole, since {cause}.")
            return results
        # Equal sizes keep the stages in step, and cuDNN plans a convolution anew for each size.
        batches = [each.tolist() for each in np.array_split(range(rows), -(-rows // self._rows))]
        if len(batches[-1]) == 1:
            _check_single_rows(proof, request.wanted)
        requests = [replace(request, values=take_rows(self._roles, feeds, b)) for b in batches]
        passage = Passage(chain, requests)
        yield passage
        portions = zip(*passage.results(), strict=True)
        named = zip(request.wanted, portions, strict=True)
        outputs = {name: self._join(name, each, proof) for name, each in named}
        if doubted := self._doubted(request.wanted, proof, rows):
            whole = yield from through(chain, replace(request, values=feeds, wanted=doubted))
            for name, expected in zip(doubted, whole, strict=True):
                apart = difference(expected, outputs[name])
                if apart.is_beyond_rounding(self._divisions.tolerance):
                    _refuse(f"{name!r} differs from the whole batch's")
                if apart.flipped:
                    outputs[name] = expected
                else:
                    self._most_rows_compared[name] = rows
        return [outputs[name] for name in request.wanted]

    def _doubted(self, wanted: Sequence[str], proof: Proof, rows: int) -> list[str]:
        """Return the wanted outputs that must still be compared with a run of the whole batch.

        If only a trial of three rows shows an output's batch axis, more rows may behave otherwise.
        So the output is compared whenever a batch is larger than any for which it has matched.
        """
        roles = self._roles
        return [
            role.name
            for role in roles.outputs
            if role.name in wanted and proof.joins[role.name] is not None
            if roles.batch_is_guessed or role.batch is None
            if rows > self._most_rows_compared.get(role.name, 0) and role.kind != WINDOWED_CACHE
        ]

    def _is_one_batch(self, feeds: Values, rows: int) -> bool:
        """Tell whether each fed input with a batch axis is an array of `rows` rows, or of one.

        One row is broadcast. Any other number is left for onnxruntime to accept or refuse.
        """
        fed = [role for role in self._batched if feeds.get(role.name) is not None]
        return all(
            isinstance(feeds[role.name], np.ndarray)
            and role.size_in(feeds, role.batch) in (1, rows * role.per_row)
            for role in fed
        )

    def _peculiarity(self, feeds: Values, rows: int) -> tuple[Hashable, ...]:
        """Return the ways in which a batch differs from the one that verification tries."""
        roles = self._roles
        broadcast = [r.name for r in self._batched if r.size_in(feeds, r.batch) == 1]
        flags = [
            (role.name, feeds[role.name].tobytes())
            for role in roles.of_kind(SETTING)
            if role.batch is None and getattr(feeds.get(role.name), "dtype", None) == np.bool_
        ]
        padded = ["padded"] if np.ptp(row_lengths(roles, feeds)) else []
        return (*single_axes(roles, feeds), *broadcast, *flags, *padded, *roles.special_in(feeds))

    def _join(self, name: str, portions: Sequence[Any], proof: Proof) -> Any:
        """Join an output's portions, or raise InputError if they do not fit together.

        An output with no batch axis must be the same in every portion, which is checked each time.
        """
        axis = proof.joins[name]
        try:
            whole = joined(portions, axis)
        except ValueError:
            _refuse(f"{name!r} {UNLIKE_SHAPES}")
        tolerance = self._divisions.tolerance
        if axis is None and any(
            difference(whole, portion).exceeds(tolerance) for portion in portions
        ):
            _refuse(f"{name!r} differs from one micro-batch to the next")
        return whole


def _check_single_rows(proof: Proof, wanted: Sequence[str]) -> None:
    """Raise InputError if a wanted output has another shape in a micro-batch of one row."""
    if name := next((name for name in wanted if name in proof.need_two_rows), None):
        raise InputError(
            f"a micro-batch of one row cannot give {name!r} in the shape that more rows do. Choose "
            f"a {option('micro_batch')} that leaves none such, or leave it out."
        )


def _refuse(fault: str) -> NoReturn:
    raise InputError(
        f"in micro-batches, {fault}: the model's rows affect each other, as with a mean over the "
        f"batch, dynamic quantisation or random numbers. Leave out {option('micro_batch')}."
    )
