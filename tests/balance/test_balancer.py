"""The balancer against brute force."""

from itertools import combinations, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxsplit.split.balance.balancer import Limit, best_cuts, fewest_parts, least_max_load
from onnxsplit.split.balance.loads import AS_LIGHT, Load

amounts = st.integers(0, 30)


@st.composite
def loads(draw, size):
    """Give a Load, and the same cost written out plainly."""
    own = draw(st.lists(amounts, min_size=size, max_size=size))
    users = st.sets(st.integers(0, size - 1), min_size=1)
    shared = draw(st.lists(st.tuples(amounts, users.map(list)), max_size=3))
    peaks = draw(st.none() | st.lists(amounts, min_size=size, max_size=size))

    def cost(start, stop):
        once = sum(amount for amount, steps in shared if any(start <= s < stop for s in steps))
        return sum(own[start:stop]) + once + (max(peaks[start:stop]) if peaks else 0)

    return Load.of(own, shared, peaks), cost


def all_plans(size, n_parts):
    return [[0, *cuts, size] for cuts in combinations(range(1, size), n_parts - 1)]


def fits(cost, caps, plan):
    return all(cost(*run) <= cap for run, cap in zip(pairwise(plan), caps, strict=False))


@settings(max_examples=600)
@given(st.data())
def test_plans_with_speeds_and_caps_equal_brute_force(data):
    size = data.draw(st.integers(1, 9))
    n_parts = data.draw(st.integers(1, min(size, 5)))

    def each_part(values):
        return data.draw(st.lists(values, min_size=n_parts, max_size=n_parts))

    (load, cost), (memory, need) = data.draw(loads(size)), data.draw(loads(size))
    speeds, caps = each_part(st.sampled_from([1, 1, 0.3, 2.5])), each_part(st.integers(20, 300))
    penalties = data.draw(st.lists(amounts, min_size=size + 1, max_size=size + 1))
    limits = [Limit(memory, caps)]

    def max_load(plan):
        return max(cost(*run) / speed for run, speed in zip(pairwise(plan), speeds, strict=True))

    feasible = [plan for plan in all_plans(size, n_parts) if fits(need, caps, plan)]
    found = best_cuts(load, speeds, limits, penalties)
    if not feasible:
        assert found is None and least_max_load(load, speeds, limits) is None
        return
    best = min(map(max_load, feasible))
    assert least_max_load(load, speeds, limits) == pytest.approx(best, abs=1e-9)
    near = [plan for plan in feasible if max_load(plan) <= best * AS_LIGHT + 1e-9]
    assert found in near
    alone = [cost(step, step + 1) for step in range(size)]
    if n_parts < 3 or len(set(speeds)) > 1 or max(alone) <= sum(alone) / n_parts:
        assert sum(penalties[c] for c in found) == min(
            sum(penalties[c] for c in plan) for plan in near
        )


@given(st.data())
def test_the_fewest_parts_equal_brute_force(data):
    size = data.draw(st.integers(1, 8))
    (load, cost), caps = data.draw(loads(size)), [data.draw(st.integers(10, 150))] * size
    counts = (n for n in range(1, size + 1) for p in all_plans(size, n) if fits(cost, caps, p))
    assert fewest_parts([Limit(load, caps)]) == next(counts, None)


@given(st.data())
def test_merging_steps_keeps_the_cost_of_every_run(data):
    load, cost = data.draw(loads(8))
    points = sorted({0, 8, *data.draw(st.sets(st.integers(1, 7)))})
    merged = load.merged(np.array(points))
    for start, stop in combinations(range(len(points)), 2):
        assert merged.between(start, stop) == cost(points[start], points[stop])
    assert merged.alone.tolist() == [cost(*run) for run in pairwise(points)]


def test_a_slow_device_is_not_left_with_a_heavy_segment():
    assert best_cuts(Load.of([1, 1, 8, 1]), [8, 1, 8], [], [0] * 5) == [0, 1, 2, 4]


def test_the_rest_is_levelled_when_one_segment_decides_the_heaviest_part():
    cheap_at_the_end = [0, 5, 5, 5, 5, 0, 0, 0]
    load = Load.of([100, *[10] * 6])
    assert best_cuts(load, [1] * 4, [], cheap_at_the_end) == [0, 1, 3, 5, 7]


@given(st.data())
def test_no_part_contains_a_forbidden_run(data):
    load, cost = data.draw(loads(7))
    forbidden = data.draw(st.lists(st.sampled_from(list(combinations(range(8), 2))), max_size=3))

    def allowed(plan):
        return not any(a <= c and d <= b for a, b in pairwise(plan) for c, d in forbidden)

    heaviest = [max(cost(*run) for run in pairwise(p)) for p in all_plans(7, 3) if allowed(p)]
    found = least_max_load(load, [1] * 3, [Limit(load, [np.inf] * 3, forbidden)])
    assert found == min(heaviest, default=None)
