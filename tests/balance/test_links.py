"""The balancer with links, and the filler, against brute force."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxsplit.split.balance import links
from onnxsplit.split.balance.balancer import Limit, fullest_cuts
from onnxsplit.split.balance.links import Links, Transfers, best_cuts_with_links
from onnxsplit.split.balance.loads import Load

from .test_balancer import all_plans, amounts, fits, loads


def links_of(tensors, prices, size):
    """A tensor is its bytes, the step that makes it, and the later steps that read it."""
    received, sent = [], []
    for amount, made, reads in tensors:
        edges = [step + 1 for step in (made, *sorted(reads))]
        received += [(amount, *starts, starts[1], size + 1) for starts in pairwise(edges)]
        sent.append((amount, 0, edges[0], edges[0], edges[-1]))
    return Links(Transfers.of(received), Transfers.of(sent), prices)


def slowest(plan, work, speeds, tensors, prices):
    times = []
    for part, (start, stop) in enumerate(pairwise(plan)):
        received = sum(
            n
            for n, made, reads in tensors
            if made < start and any(start <= r < stop for r in reads)
        )
        sent = sum(n for n, made, reads in tensors if start <= made < stop <= max(reads))
        paid = received * [0, *prices][part] + sent * [*prices, 0][part]
        times.append(sum(work[start:stop]) / speeds[part] + paid)
    return max(times)


@settings(max_examples=400)
@given(st.data())
def test_plans_with_links_speeds_and_caps_equal_brute_force(data):
    size = data.draw(st.integers(2, 9))
    n_parts = data.draw(st.integers(1, min(size, 5)))

    def several(values, count):
        return data.draw(st.lists(values, min_size=count, max_size=count))

    work, speeds = several(amounts, size), several(st.sampled_from([1, 1, 0.3, 2.5]), n_parts)
    prices = several(st.sampled_from([0.1, 1, 4]), n_parts - 1)
    tensors = [
        (data.draw(amounts), made, data.draw(st.sets(st.integers(made + 1, size - 1), min_size=1)))
        for made in range(size - 1)
    ]
    (memory, need), caps = data.draw(loads(size)), several(st.integers(40, 300), n_parts)
    found = best_cuts_with_links(
        Load.of(work),
        speeds,
        [Limit(memory, caps)],
        [0] * (size + 1),
        links_of(tensors, prices, size),
    )
    feasible = [plan for plan in all_plans(size, n_parts) if fits(need, caps, plan)]
    assert found in feasible if feasible else found is None
    if feasible:
        best = min(slowest(plan, work, speeds, tensors, prices) for plan in feasible)
        assert slowest(found, work, speeds, tensors, prices) == pytest.approx(best)


def test_a_long_row_is_solved_nearly_as_well_on_a_sample(monkeypatch):
    random, size, speeds, prices = np.random.default_rng(0), 1500, [1] * 4, [1] * 3
    work, sizes = random.exponential(1, size), random.exponential(50, size - 1)
    tensors = [(amount, made, {made + 1}) for made, amount in enumerate(sizes)]
    problem = Load.of(work), speeds, [], [0, *sizes, 0], links_of(tensors, prices, size)
    sampled = best_cuts_with_links(*problem)
    monkeypatch.setattr(links, "MOST_POSITIONS", size)
    ours, best = (
        slowest(p, work, speeds, tensors, prices) for p in (sampled, best_cuts_with_links(*problem))
    )
    assert best <= ours <= 1.01 * best


@settings(max_examples=300)
@given(st.data())
def test_filling_gives_the_latest_cuts_that_fit(data):
    size = data.draw(st.integers(1, 9))
    caps = data.draw(st.lists(st.integers(10, 120), min_size=1, max_size=min(size, 4)))
    memory, need = data.draw(loads(size))
    feasible = [plan for plan in all_plans(size, len(caps)) if fits(need, caps, plan)]
    found = fullest_cuts(memory, [Limit(memory, caps)], [0] * (size + 1))
    assert found == max(feasible, default=None)
