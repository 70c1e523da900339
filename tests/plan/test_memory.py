"""Caps on memory: filling devices, and the sessions that keep to the estimate."""

import sys

import pytest

from onnxsplit import InfeasibleError, InputError, plan_split, split_to_folder

from ..support import parse, python, saved
from .test_links import row

LAYER = 4 * 100 * 100
MEASURE = """
import sys, numpy, onnxruntime, onnxsplit
def held(key):
    return next(int(line.split()[1]) * 1024 for line in open("/proc/self/status") if key in line)
Pipeline, before = onnxsplit.Pipeline, held("VmRSS")
Pipeline(sys.argv[1], threads=1).run(None, {"x0": numpy.ones((1, 512, 7, 7), "f")})
print(held("VmHWM") - before)
"""


def layers_in(plan):
    return [part.size // LAYER for part in plan.parts]


@pytest.mark.parametrize(
    ("options", "layers"),
    [
        ({"max_memory": [7.5 * LAYER, 1e9]}, [7, 3]),
        ({"max_memory": 4.5 * LAYER}, [4, 4, 2]),
        ({"max_memory": [2.5 * LAYER, 1e9, 1e9], "speeds": [1, 1, 9]}, [2, 8]),
        ({"max_memory": [1e9, 1e9]}, [10]),
        ({"max_memory": 1e9, "n_parts": 3}, [8, 1, 1]),
    ],
)
def test_each_device_takes_all_that_fits(options, layers):
    assert layers_in(plan_split(row([100] * 11), fill=True, **options)) == layers


def test_filling_needs_caps_that_hold_the_model():
    with pytest.raises(InputError, match="max_memory"):
        plan_split(row([100] * 11), 2, fill=True)
    with pytest.raises(InfeasibleError, match="in 2 parts"):
        plan_split(row([100] * 11), max_memory=[4.5 * LAYER] * 2, fill=True)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_pipeline_keeps_to_the_cap_that_it_was_planned_under(tmp_path):
    body = " ".join(f"x{k + 1} = Conv<pads=[1,1,1,1]>(x{k}, w{k})" for k in range(16))
    weights = {f"w{k}": (512, 512, 3, 3) for k in range(16)}
    model = parse(f"g (float[1,512,7,7] x0) => (float[?,?,?,?] x16) {{ {body} }}", **weights)
    path = saved(model, tmp_path / "m.onnx")
    plan = split_to_folder(path, tmp_path / "out", max_memory="80MB", verify=False).plan
    peak = int(python("-c", MEASURE, tmp_path / "out", check=True).stdout)
    assert 0.6 <= peak / sum(part.memory for part in plan.parts) <= 1.15


def test_a_decoder_says_its_context_and_what_a_token_adds():
    model = parse(
        """g (float[b,2,seq,8] x, float[b,2,past,8] past_key)
            => (float[?,2,?,8] y, float[b,2,total,8] present_key) {
            k = MatMul(x, v)  present_key = Concat<axis=2>(past_key, k)
            y = MatMul(present_key, w) }""",
        v=(8, 8),
        w=(8, 8),
    )
    plan = plan_split(model, 2, dims={"seq": 1, "past": 99})
    assert plan.context == 100 and "context of 100 tokens" in str(plan)
    assert sum(part.memory_per_token for part in plan.parts) == 2 * (2 * 8 * 4)
    assert plan_split(row([8] * 3), 2).context is None
