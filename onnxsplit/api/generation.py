"""Timing many users who each feed a prompt, and then one token after another."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..inputs.made_up import MadeUpText
from ..ort.values import Values
from .pipeline import Pipeline

_NEW_TOKENS = 32


class Generation(NamedTuple):
    """The tokens a second of all users together, and the seconds that a user waits for a token."""

    tokens_per_second: float
    time_to_first_token: float
    median_between_tokens: float
    p99_between_tokens: float


def time_generation(
    pipe: Pipeline, example: Values, users: int, chunk: int | None, seconds: float
) -> Generation:
    """Time `users` concurrent users who generate tokens for about `seconds`.

    The prompts have from half of the example's tokens to all. A user who is done starts anew.
    """
    roles = pipe._proofs.roles
    text = MadeUpText(roles, example, 1 if roles.has_rows else None)
    longest = roles.tokens_in(example) or 1
    prompts = [longest - longest * user // (2 * users) for user in range(users)]
    steps = {length: _steps(text, length) for length in set(prompts)}
    presents = roles.presents
    names = [role.name for role in roles.outputs if role.name not in presents]
    stopped = threading.Event()

    def answer(feeds: Sequence[Values]) -> list[float]:
        """Run one sequence, and return the time of its start and of each token."""
        moments = [time.perf_counter()]
        with pipe.sequence(chunk=chunk) as sequence:
            for step in (step for step in feeds if not stopped.is_set()):
                sequence.run(names, step)
                moments.append(time.perf_counter())
        return moments

    def user(prompt: int) -> list[list[float]]:
        answers = [answer(steps[prompt])]
        while time.perf_counter() < began + seconds and not stopped.is_set():
            answers.append(answer(steps[prompt]))
        return answers

    answer(steps[longest][:2])  # a warm-up, so that no trial is timed
    with ThreadPoolExecutor(users) as pool:
        began = time.perf_counter()
        try:
            answers = [each for own in pool.map(user, prompts) for each in own]
        finally:
            stopped.set()
    gaps = [later - earlier for each in answers for earlier, later in pairwise(each[1:])] or [0.0]
    return Generation(
        sum(len(each) - 1 for each in answers) / (max(each[-1] for each in answers) - began),
        float(np.median([each[1] - each[0] for each in answers])),
        float(np.median(gaps)),
        float(np.percentile(gaps, 99)),
    )


def _steps(text: MadeUpText, prompt: int) -> list[Values]:
    """Return the feeds of each step: a prompt of `prompt` tokens, and then the new tokens."""
    each = text.roles.fixed_tokens or 1
    stops = [(text.roles.fixed_tokens or prompt) + each * k for k in range(_NEW_TOKENS)]
    first, *later = pairwise([0, *stops])
    tokens = (text.step(*span) for span in later if text.has_room(*span))
    return [text.step(*first) | text.empty_caches(), *tokens]
