"""Providers that are plugins, tried with Qualcomm's, which emulates its NPU."""

import json

import numpy as np
import pytest

from onnxsplit import export_folder, split_to_folder

from ..support import parse, python

pytest.importorskip("onnxruntime_qnn", reason="runs under `.ci/run runtimes`")

RUN = """
import sys, numpy as np, onnxruntime, onnxruntime_qnn as plugin, onnxsplit
folder, backend, when = sys.argv[1:]
name, feeds = plugin.get_ep_name(), {"x": np.ones((2, 32), np.float32)}
if when == "before":
    onnxruntime.register_execution_provider_library(name, plugin.get_library_path())
for _ in range(2):
    with onnxsplit.Pipeline(folder, (name, {"backend_type": backend})) as pipe:
        actual = pipe.run(None, feeds)[0]
    if when == "after":
        when = onnxruntime.register_execution_provider_library(name, plugin.get_library_path())
np.testing.assert_allclose(actual, onnxsplit.Pipeline(folder).run(None, feeds)[0], atol=0.05)
"""


def run(tmp_path, rows, backend, when="never"):
    """A registration lasts as long as its process, so each case has its own."""
    port = f"float[{rows},32]"
    text = f"g ({port} x) => ({port} y) {{ a = MatMul(x, v)  y = MatMul(a, w) }}"
    split_to_folder(parse(text, v=(32, 32), w=(32, 32)), tmp_path / "out", 2, verify=False)
    return python("-c", RUN, tmp_path / "out", backend, when)


@pytest.mark.parametrize("when", ["never", "before", "after"])
def test_a_plugin_is_a_device_whenever_the_caller_registers_it(tmp_path, when):
    done = run(tmp_path, 2, "htp", when)
    assert done.returncode == 0, done.stderr


def test_an_npu_that_takes_no_dynamic_part_is_an_error(tmp_path):
    assert "takes no node of part-00.onnx" in run(tmp_path, "b", "htp").stderr


def test_a_back_end_for_the_cpu_may_leave_all_to_the_cpu(tmp_path):
    assert run(tmp_path, "b", "cpu").returncode == 0


def test_a_boards_runner_takes_a_plugin(tmp_path):
    run(tmp_path, 2, "htp")
    for board in export_folder(tmp_path / "out", tmp_path / "boards", to="boards"):
        wiring = json.loads((board / "stages.json").read_text())
        npu = {"provider": "QNNExecutionProvider", "provider_options": {"backend_type": "htp"}}
        (board / "stages.json").write_text(
            json.dumps(wiring | {"stages": [wiring["stages"][0] | npu]})
        )
    np.savez(tmp_path / "x.npz", x=np.ones((2, 32), np.float32))
    python(tmp_path / "boards/run.py", tmp_path / "x.npz", tmp_path / "y.npz", check=True)
    assert np.load(tmp_path / "y.npz")["y"].shape == (2, 32)
