"""The timing loop's correction, given times that the test chooses."""

import pytest

from onnxsplit.model.files.read import read_model
from onnxsplit.split.plan.goal import Goal
from onnxsplit.split.plan.planner import choose_plan
from onnxsplit.split.plan.timing_loop import correct_until_even
from onnxsplit.split.probe.workload import Workload


def test_measured_parts_correct_a_profile_that_misleads(chain):
    workload = Workload.of(())
    start = choose_plan(
        workload.analyse(read_model(chain)), Goal(2, balance="flops"), workload, None
    )
    profiled, true = [1.0] * 16, [2.0] * 8 + [1.0] * 8
    timed = []

    def time_parts(candidate):
        timed.append([sum(true[s] for s in part.tasks) for part in candidate.partition.contents])
        return timed[-1]

    best = correct_until_even(start, profiled, time_parts)
    assert timed[0] == [16, 8] and timed[-1] == [12, 12]
    assert best.partition.positions == [0, 6, 16] and best.max_load == pytest.approx(12)


def test_the_most_even_plan_that_was_timed_wins_over_a_later_one(chain):
    workload = Workload.of(())
    start = choose_plan(
        workload.analyse(read_model(chain)), Goal(2, balance="flops"), workload, None
    )
    times = iter([[12, 6], *[[1, 30]] * 8])
    best = correct_until_even(start, [1.0] * 16, lambda candidate: next(times))
    assert best.partition.positions == [0, 8, 16] and len(list(times)) < 8
