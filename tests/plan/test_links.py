"""Plans that pay for what crosses their cuts."""

import json
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxsplit import InputError, demo_model, plan_split
from onnxsplit.units import parse_bandwidth

from ..support import parse


def row(widths):
    """Products in a row, whose tensors have the given widths."""
    body = " ".join(f"x{k + 1} = MatMul(x{k}, w{k})" for k in range(len(widths) - 1))
    weights = {f"w{k}": tuple(widths[k : k + 2]) for k in range(len(widths) - 1)}
    last = len(widths) - 1
    return parse(f"g (float[1,{widths[0]}] x0) => (float[1,?] x{last}) {{ {body} }}", **weights)


def profile_of(seconds, path):
    timed = {f"x{k + 1}": each for k, each in enumerate(seconds)}
    content = {"format": "onnxsplit-profile", "format_version": 1, "seconds": timed}
    path.write_text(json.dumps(content))
    return path


@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(8, 60)), min_size=4, max_size=7),
    st.lists(st.sampled_from([20, 200]), min_size=2, max_size=2),
    st.booleans(),
)
def test_the_plan_is_the_best_of_all_named_cuts(tmp_path_factory, layers, bandwidth, relay):
    seconds, widths = zip(*layers, strict=True)
    model, profile = row([8, *widths]), profile_of(seconds, tmp_path_factory.mktemp("p") / "p.json")
    options = {"balance": "time", "profile": profile, "bandwidth": bandwidth, "relay": relay}
    plan = plan_split(model, **options)

    def slowest(a, b):
        first, second = 4 * widths[a - 1] / bandwidth[0], 4 * widths[b - 1] / bandwidth[1]
        return max(
            sum(seconds[:a]) + first, first + sum(seconds[a:b]) + second, second + sum(seconds[b:])
        )

    best = min(slowest(*cuts) for cuts in combinations(range(1, len(layers)), 2))
    assert plan.heaviest == pytest.approx(best) and plan.lower_bound <= best * (1 + 1e-9)
    assert plan.speedup == pytest.approx(sum(seconds) / best)


def test_a_slow_link_moves_the_cut_and_shows_in_the_bound_and_the_report(tmp_path):
    model, profile = row([8, 10, 1000, 20, 8]), profile_of([1] * 4, tmp_path / "p.json")
    free, slow = (
        plan_split(model, 2, balance="time", profile=profile, bandwidth=rate)
        for rate in (None, "400B/s")
    )
    assert (free.boundaries, slow.boundaries) == ((("x2",),), (("x1",),))
    assert slow.heaviest == pytest.approx(3.1) and slow.lower_bound == pytest.approx(2.1)
    assert [part.link_cost for part in slow.parts] == pytest.approx([0.1, 0.1])
    assert "links" in str(slow) and "links" in slow.to_html() and "links" not in str(free)


def test_a_tensor_that_skips_a_stage_costs_it_nothing_unless_it_is_relayed():
    model = parse(
        "g (float[1,32] x) => (float[1,32] y) { a = MatMul(x, u)  b = MatMul(a, v)"
        "  c = MatMul(b, w)  d = MatMul(c, w)  y = Add(d, a) }",
        **dict.fromkeys("uvw", (32, 32)),
    )
    direct, relayed = (
        plan_split(model, cut_points=["a", "b", "c"], balance="flops", bandwidth=1e12, relay=relay)
        for relay in (False, True)
    )
    assert (direct.parts[2].link_cost, relayed.parts[2].link_cost) == (2 * 128, 4 * 128)
    assert any("1.00 TFLOP/s" in note for note in direct.notes)


@pytest.mark.parametrize(
    ("text", "rate"),
    [
        ("1GB/s", 1e9),
        ("10Gbit/s", 1.25e9),
        (" 8 Gb/s", 1e9),
        ("8gbps", 1e9),
        ("1 MiB/s", 2**20),
        (np.int64(5), 5),
    ],
)
def test_bandwidths_as_people_write_them(text, rate):
    assert parse_bandwidth(text) == rate


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"bandwidth": "1gb/s"}, "bits or bytes"),
        ({"bandwidth": "fast"}, "like 1GB/s"),
        ({"bandwidth": ["1GB/s"] * 4}, "one bandwidth for each cut"),
        ({"bandwidth": "1GB/s", "balance": "size"}, "balance='time'"),
    ],
)
def test_bad_bandwidths(options, cause):
    with pytest.raises(InputError, match=cause):
        plan_split(demo_model(), 4, **{"balance": "flops"} | options)
