"""Running a batch as micro-batches that overlap in the stages, where that is proven."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..arguments import option
from ..errors import InputError, RunError
from ..inputs.made_up import take_rows, varied
from ..inputs.plain_steps import is_plain_batch, without_unwritten_rows
from ..inputs.proofs import MICRO_BATCHES, Proof, odd_axes
from ..inputs.roles import Roles
from ..ort.values import Values, with_arrays
from .chain import Chain, Request
from .jobs import Job, Passage, through
from .proving import NoTrial, Proofs, compared, joined, refusal

Run = Callable[[Values], Values]


class MicroBatches:
    """A runner that takes a request a few rows at a time, and otherwise whole, with a warning."""

    def __init__(self, proofs: Proofs, rows: int) -> None:
        self._proofs, self._roles, self._rows = proofs, proofs.roles, rows
        self._batched = [role for role in self._roles.inputs if role.batch is not None]
        if not self._batched:
            raise InputError(
                f"no input of the model has a free batch axis. Leave out {option('micro_batch')}."
            )

    def run(self, chain: Chain, request: Request) -> Job[list[Any]]:
        """Run a request, and return its joined outputs."""
        feeds, roles = with_arrays(request.values, chain.manifest.inputs), self._roles
        rows = roles.rows_in(feeds)
        if rows <= self._rows:
            return (yield from through(chain, request))
        required = (port.name for port in chain.manifest.inputs if not port.optional)
        if not (
            feeds.keys() <= {role.name for role in roles.inputs}
            and all(name in feeds for name in required)
        ):
            cause = "it is fed a boundary tensor, or only some of the model's inputs"
        elif odd := next(
            (r for r in self._batched if not isinstance(feeds.get(r.name), np.ndarray)), None
        ):
            cause = f"{odd.name!r} has rows, and is not fed as an array"
        else:
            run = partial(chain.outputs_for, options=request.options)
            key = MICRO_BATCHES, odd_axes(roles, feeds)
            proof = self._proofs.known(*key)
            proof = proof or (
                yield from self._proofs.make(*key, partial(try_rows, run, roles, feeds))
            )
            is_plain, tokens = is_plain_batch(roles, feeds) if proof.otherwise else (True, 0)
            if not (cause := proof.why_not(request.wanted, tokens, is_plain)):
                return (yield from self._in_micro_batches(chain, request, feeds, rows, proof))
        try:
            results = yield from through(chain, request)
        except RunError:
            self._proofs.forget_untried()
            raise
        self._proofs.warn_once("a batch runs whole", cause)
        return results

    def _in_micro_batches(
        self, chain: Chain, request: Request, feeds: Values, rows: int, proof: Proof
    ) -> Job[list[Any]]:
        # Equal sizes keep the stages in step, and cuDNN plans a convolution anew for each size.
        batches = [each.tolist() for each in np.array_split(range(rows), -(-rows // self._rows))]
        requests = [replace(request, values=take_rows(self._roles, feeds, b)) for b in batches]
        passage = Passage(chain, requests)
        yield passage
        named = zip(request.wanted, zip(*passage.results(), strict=True), strict=True)
        with suppress(ValueError):
            return [joined(pieces, proof.axes[name]) for name, pieces in named]
        self._proofs.warn_once("a batch runs whole", "its micro-batches' outputs do not join")
        return (yield from through(chain, request))


def try_rows(run: Run, roles: Roles, feeds: Values, tolerance: float, shown: Proof | None) -> Proof:
    """Compare a batch of three unlike rows with the same in micro-batches of two rows and one."""
    random, count = np.random.default_rng(0), roles.rows_in(feeds)
    rows = take_rows(roles, feeds, [0, count // 2, count - 1])
    divided = (role for role in roles.inputs if role.size_in(rows, role.batch) == 3 * role.per_row)
    unlike = rows | {role.name: varied(role, rows[role.name], random) for role in divided}

    def defined(batch: Values, some: Sequence[int]) -> Values:
        """Run some rows, and cut each windowed cache to a token that is surely written."""
        own = take_rows(roles, batch, list(some))
        return without_unwritten_rows(roles, own, run(own), most=1)

    for batch in (unlike, rows):
        try:
            whole = defined(batch, range(3))
        except RunError:
            continue
        try:
            made = [defined(batch, some) for some in ([0, 1], [2])]
        except RunError as error:
            return refusal("a micro-batch", error)
        pieces = {name: [each[name] for each in made] for name in whole}
        return compared(shown, whole, pieces, roles, tolerance)
    raise NoTrial("the model refuses a trial of three rows")
