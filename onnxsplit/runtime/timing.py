"""Timing stages, chains and whole models."""

import time
from collections.abc import Callable, Sequence

LEAST_RUNS = 5


def time_alternately(calls: Sequence[Callable[[], object]], seconds: float) -> list[list[float]]:
    """Time the calls repeatedly for about `seconds`, and return the times of each.

    They alternate, after one warm-up each, so that a slow spell affects them alike.
    """
    times: list[list[float]] = [[] for _ in calls]
    for call in calls:
        call()
    deadline = time.perf_counter() + seconds
    while len(times[0]) < LEAST_RUNS or time.perf_counter() < deadline:
        for call, taken in zip(calls, times, strict=True):
            began = time.perf_counter()
            call()
            taken.append(time.perf_counter() - began)
    return times
