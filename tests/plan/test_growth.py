"""Work grows in step with the model. It is counted in Python's function calls, not timed."""

import cProfile
import pstats
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from onnxsplit import plan_split, split_onnx, split_to_folder

from ..models.net import LOCAL, Net
from ..support import assert_chain_equals, normal, parse, saved


def calls_made(*arguments, **options):
    with cProfile.Profile() as profile:
        plan = plan_split(*arguments, **options)
    return pstats.Stats(profile).total_calls, plan


def constant_chain(links):
    body = " ".join(
        f"c{k + 1} = Neg(c{k})  x{k + 1} = MatMul(x{k}, c{k + 1})" for k in range(links)
    )
    return parse(
        f"g (float[N,8] x0) => (float[N,8] x{links}) {{ {body} }}", c0=np.eye(8, dtype="f")
    )


def many_calls(count, head_is_a_call=False):
    net = Net("calls", Path())
    x = net.input(value=normal(2, 8), shape=["batch", 8])
    for index in range(count + 1):
        net.function(f"Layer{index}", ["a", "w"], lambda g, a, w: g.dense(a, w))
    for index in range(count):
        x = net.op(f"Layer{index}", x, net.weight(8, 8), domain=LOCAL)
    head = net.weight(8, 40_000)
    y = net.op(f"Layer{count}", x, head, domain=LOCAL) if head_is_a_call else net.dense(x, head)
    net.finish(y, shape=["batch", 40_000])
    return net.model()


def test_a_chain_of_constants():
    small, large = (calls_made(constant_chain(links), 4)[0] for links in (500, 2000))
    assert large < 5 * small
    model = constant_chain(300)
    assert_chain_equals(model, split_onnx(model, 4), {"x0": normal(2, 8)})


@pytest.mark.parametrize("head_is_a_call", [False, True])
def test_only_the_call_that_breaks_a_cap_is_opened(head_is_a_call):
    (small, _), (large, plan) = (
        calls_made(many_calls(count, head_is_a_call), max_size="1MB", slice=True)
        for count in (100, 400)
    )
    assert large < 5 * small and len(plan.rewrites) == 1 + head_is_a_call


@pytest.mark.slow
def test_calls_that_must_all_be_opened():
    small, large = (calls_made(many_calls(count), count + 20)[0] for count in (50, 200))
    assert large < 8 * small


def test_slicing_under_a_small_cap_costs_about_what_a_number_of_parts_does():
    layers = " ".join(f"x{k + 1} = MatMul(x{k}, w{k})" for k in range(8))
    weights = {f"w{k}": (256, 256) for k in range(8)}
    model = parse(f"g (float[N,256] x0) => (float[N,256] x8) {{ {layers} }}", **weights)
    capped, plan = calls_made(model, max_size="100kB", slice=True)
    assert capped < 5 * calls_made(model, len(plan.parts), slice=True)[0]


def test_timing_does_not_load_sliced_weights(tmp_path):
    model = parse("g (float[N,2048] x) => (float[N,8192] y) { y = MatMul(x, w) }", w=(2048, 8192))
    path = saved(model, tmp_path / "m.onnx")  # 67 MB
    tracemalloc.start()
    plan, (_, peak) = (
        plan_split(path, 2, balance="time", slice=True),
        tracemalloc.get_traced_memory(),
    )
    tracemalloc.stop()
    assert plan.rewrites and peak < 20e6


def test_verifying_a_value_that_is_handed_on_from_node_to_node(tmp_path):
    def calls_to_verify(links):
        body = " ".join(
            f"x{k + 1} = Add(x{k}, m{k})  m{k + 1} = Identity(m{k})" for k in range(links)
        )
        model = parse(f"g (float[8] x0, float[8] m0) => (float[8] x{links}) {{ {body} }}")
        with cProfile.Profile() as profile:
            split_to_folder(model, tmp_path / str(links), 2, strip=True)
        return pstats.Stats(profile).total_calls

    assert calls_to_verify(800) < 5 * calls_to_verify(200)
