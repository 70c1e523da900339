"""The device path, on each provider that this machine has. `.ci/run` sets up WebGPU."""

import json
import os

import numpy as np
import onnxruntime
import pytest

from onnxsplit import DeviceError, Pipeline, split_to_folder, verify_folder
from onnxsplit.folder.manifest import open_folder
from onnxsplit.ort import devices, sessions
from onnxsplit.ort.stage import Stage
from onnxsplit.run.placement import open_chain

from ..models.decoder import causal_decoder, fused_decoder, greedy_steps, tiny_decoder
from ..run.crowd import decode_batches, mill_about
from ..support import assert_same, feeds_of, normal, parse, python, run_model, session


@pytest.fixture(params=["webgpu", "cuda"])
def device(request):
    try:
        devices.require(devices.parse_device(request.param))
    except DeviceError as error:
        if request.param in os.environ.get("ONNXSPLIT_DEVICES", "").split(","):
            raise
        pytest.skip(str(error).partition(". ")[0])
    return request.param


@pytest.mark.parametrize(
    "name",
    ["unet_skips", "kv_cache", "late_shape", "string_labels", "input_as_output", "sequence_value"],
)
def test_parts_verify_and_run_on_the_device(cli, awkward, device, name):
    path = awkward(name)
    status, out, _ = cli(path, "-n", 3, "-o", "out", "--providers", f"cpu,{device}", "--json")
    checks = {each["name"]: each for each in json.loads(out)["verification"]["checks"]}
    assert (status, checks[device]["status"]) == (0, "passed"), checks
    expected = session(path).run(None, feeds_of(path))
    for placed in ([device], [device, "cpu", device]):
        with Pipeline("out", placed) as pipe:
            for outputs in pipe.map([feeds_of(path)] * 5):
                assert_same(expected, outputs, 1e-2)


def test_tensors_stay_on_the_device_between_its_stages(chain, parts, device):
    placed = open_chain(*open_folder(parts), [device, device, "cpu", device], None)
    request, places = placed.request(None, feeds_of(chain)), []
    for index in range(4):
        placed.advance(index, request)
        places += [value.device_name() != "cpu" for value in request.values.values()]
    assert places == [True, False, False, False]
    assert_same(run_model(chain, feeds_of(chain))["y"], placed.results(request)[0], 1e-2)


OUTLIVE = """
import gc, sys, numpy
from onnxsplit.folder.manifest import open_folder
from onnxsplit.run.placement import open_chain

chain = open_chain(*open_folder(sys.argv[1]), [sys.argv[2]], None)
request = chain.request(None, dict(numpy.load(sys.argv[3])))
chain.advance(0, request)
chain.advance(1, request)
(tensor,) = request.values.values()
chain.close()
del chain, request
gc.collect()
print(tensor.device_name())
del tensor
"""


def test_a_tensor_on_the_device_may_outlive_the_stages_that_led_to_it(chain, parts, device):
    """glibc overwrites what is freed, so that a later use of it ends the process."""
    feeds, strict = chain.with_suffix(".inputs.npz"), os.environ | {"MALLOC_PERTURB_": "165"}
    ended = python("-c", OUTLIVE, parts, device, feeds, env=strict)
    assert ended.returncode == 0 and ended.stdout.strip() != "cpu", ended.stderr


@pytest.mark.parametrize("later", ["cpu", None])
def test_caches_stay_on_the_device_and_shape_readers_get_no_copy(
    tmp_path, device, later, monkeypatch
):
    split_to_folder(tiny_decoder(), tmp_path / "out", 4, strategy="single", verify=False)
    fed, run_bound = [], Stage._run_bound

    def spy(stage, binding, names, feeds, call):
        fed.append(feeds["past_0"])
        return run_bound(stage, binding, names, feeds, call)

    monkeypatch.setattr(Stage, "_run_bound", spy)
    with Pipeline(tmp_path / "out", [device, later or device]) as pipe, pipe.sequence() as sequence:
        for ids, logits in greedy_steps(tiny_decoder(), [1, 2, 3], 4):
            assert_same([logits], sequence.run(["logits"], {"input_ids": ids}), 2e-2)
        cache, _, _, measured = fed[-4:]
        assert cache.device_name() != "cpu" and cache.shape() == [1, 2, 5, 16]
        if later:
            assert isinstance(measured, np.ndarray) and measured.flags.owndata


def test_a_stage_on_the_device_measures_a_cache_held_on_the_cpu(tmp_path, device):
    split_to_folder(tiny_decoder(), tmp_path / "out", 4, strategy="single", verify=False)
    with Pipeline(tmp_path / "out", ["cpu", device]) as pipe, pipe.sequence() as sequence:
        for ids, logits in greedy_steps(tiny_decoder(), [5, 6], 3):
            assert_same([logits], sequence.run(["logits"], {"input_ids": ids}), 2e-2)


@pytest.mark.parametrize("make", [causal_decoder, fused_decoder])
@pytest.mark.parametrize("first", ["cpu", None])
@pytest.mark.filterwarnings("error")
def test_a_crowd_on_the_device_gets_what_each_gets_alone(
    tmp_path, device, make, first, monkeypatch
):
    split_to_folder(make(2), tmp_path / "out", 2, verify=False)
    seen = decode_batches(monkeypatch)
    with Pipeline(tmp_path / "out", [first or device, device], max_batch=4) as pipe:
        mill_about(pipe, make(2), seed=0, threads=4, moves=20, tolerance=2e-2)
    assert max(seen) > 1


def test_a_provider_that_ran_no_node_does_not_count(tmp_path, device):
    text = "g (float[2,3,3] x) => (float[2] y) { a = Det(x)  y = ai.onnx.ml.Binarizer(a) }"
    model = parse(text, '"": 21, "ai.onnx.ml": 3')
    split_to_folder(model, tmp_path / "out", 2, verify=False)
    verification = verify_folder(
        tmp_path / "out", model, inputs={"x": normal(2, 3, 3)}, providers=device
    )
    assert not verification.passed and "no node" in verification.checks[1].detail


@pytest.mark.skipif(devices.count_gpus() < 2, reason="needs two NVIDIA GPUs")
def test_a_tensor_passes_from_one_gpu_to_another(chain, parts):
    with Pipeline(parts, ["cuda:0", "cuda:1"]) as pipe:
        assert_same(
            session(chain).run(None, feeds_of(chain)), pipe.run(None, feeds_of(chain)), 1e-2
        )


@pytest.mark.skipif(devices.count_gpus() > 0, reason="this machine has a GPU")
class TestWithoutCuda:
    def test_asking_for_it_exits_3_and_says_what_to_install(self, cli, chain, parts):
        for command in ([chain, "-n", 2], ["verify", parts]):
            status, out, error = cli(*command, "--providers", "cpu,cuda")
            assert status == 3 and "onnxruntime-gpu" in error and "cuda      not run" in out

    def test_builds_that_overwrote_each_other_are_named(self, cli, parts, tmp_path, monkeypatch):
        record = tmp_path / "site/onnxruntime_gpu-1.0.dist-info"
        record.mkdir(parents=True)
        (record / "METADATA").write_text("Name: onnxruntime-gpu\nVersion: 1.0\n")
        monkeypatch.syspath_prepend(record.parent)
        status, _, error = cli("verify", parts, "--providers", "cuda")
        assert status == 3 and "overwrite each other" in error and "pip uninstall" in error

    @pytest.mark.filterwarnings("ignore:Specified provider")
    def test_a_silent_fallback_to_the_cpu_does_not_pass(self, cli, parts, monkeypatch):
        """Claim that all is there, so that onnxruntime really does fall back."""
        listed = [*onnxruntime.get_available_providers(), devices.CUDA_PROVIDER]
        monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: listed)
        monkeypatch.setattr(devices, "count_gpus", lambda: 1)
        status, out, error = cli("verify", parts, "--providers", "cuda")
        assert status == 3 and "NOT VERIFIED" in out and "could not start cuda" in error


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("OpenVINOExecutionProvider:device_type=AUTO:GPU", {"device_type": "AUTO:GPU"}),
        (r"QNNExecutionProvider:path=C:\qnn\a.dll:mode=1", {"path": r"C:\qnn\a.dll", "mode": "1"}),
        ("TensorrtExecutionProvider:shapes=ids:1", {"shapes": "ids:1"}),
        ("cuda:1:use_tf32=0", {"device_id": "1", "use_tf32": "0"}),
        ("cuda:use_tf32=0:1", {"device_id": "1", "use_tf32": "0"}),
    ],
)
def test_an_options_value_may_hold_colons(text, options):
    assert devices.parse_device(text).options == options


@pytest.mark.filterwarnings("error")
def test_a_trial_allows_for_a_devices_rounding(tmp_path, device):
    """The drift stands for TF32, whose rounding moves an output by 1e-2 with the batch's size."""
    model = parse(
        """g (float[batch,8] x) => (float[batch,8] y) {
            a = MatMul(x, w)  rows = Shape<end=1>(x)  count = Cast<to=1>(rows)
            drift = Pow(rate, count)  y = Mul(a, drift) }""",
        w=(8, 8),
        rate=np.float32(1.005),
    )
    split_to_folder(model, tmp_path / "out", 2, verify=False)
    feeds, options = {"x": normal(3, 8)}, {"micro_batch": 1, "assume_independent": True}
    with Pipeline(tmp_path / "out", device, **options) as pipe:
        assert_same(session(model).run(None, feeds), pipe.run(None, feeds), 2e-2)
    with Pipeline(tmp_path / "out", **options) as pipe, pytest.warns(match="pieces differed"):
        pipe.run(None, feeds)


@pytest.mark.parametrize("option", ["enable_cuda_graph", "trt_cuda_graph_enable"])
def test_captured_graphs_are_refused_by_name(parts, option):
    with pytest.raises(DeviceError, match=f"{option} cannot be used"):
        Pipeline(parts, [("CUDAExecutionProvider", {option: "1"})])
    assert devices.parse_device(("CUDAExecutionProvider", {option: "0"})).options[option] == "0"


def test_directml_gets_one_thread_at_a_time_and_no_memory_patterns():
    """DirectML is not here, so only what is asked of it is seen."""
    directml = devices.parse_device("DmlExecutionProvider")
    assert directml.runs_one_at_a_time and not devices.CPU.runs_one_at_a_time
    for each in (directml, devices.CPU):
        options = sessions._session_options(sessions.Settings(), each)
        assert options.enable_mem_pattern == each.is_cpu


def test_parts_for_the_cpu_only_stay_there(tmp_path, device):
    model = parse(
        "g (float[n,64] x) => (float[n,64] y) { a = MatMul(x, w)  b = Erf(a)  y = MatMul(b, w) }",
        w=(64, 64),
    )
    result = split_to_folder(model, tmp_path / "out", unsupported="Erf", providers=device)
    with Pipeline(tmp_path / "out", device) as pipe:
        assert [stage.device.is_cpu for stage in pipe._engine.chain.stages] == [False, True, False]
        feeds = {"x": normal(2, 64)}
        assert_same(session(model).run(None, feeds), pipe.run(None, feeds), 1e-2)
    assert result.verification.passed


class TestADeviceThatTakesNoNode:
    """The Azure provider has no kernel for these operators, and connects to nothing."""

    NAME = "AzureExecutionProvider"

    def test_it_is_an_error_wherever_parts_run(self, cli, chain, parts):
        with pytest.raises(DeviceError, match=r"takes no node of part-00\.onnx"):
            Pipeline(parts, [self.NAME, "cpu"])
        inputs = ["--inputs", chain.with_suffix(".inputs.npz"), "--devices", self.NAME]
        for command in (
            ["run", parts, "-o", "y.npz", *inputs],
            ["bench", parts, *inputs],
            ["compare", parts, parts, *inputs],
            ["verify", parts, "--providers", self.NAME],
        ):
            status, _, error = cli(*command)
            assert status and "takes no node" in error

    def test_a_part_that_computes_nothing_is_let_through_and_proves_nothing(self, tmp_path):
        model = parse("g (float[b,2,3] x) => (float[b,6] y) { a = Flatten(x)  y = Identity(a) }")
        result = split_to_folder(model, tmp_path / "out", 2, providers=self.NAME)
        assert not result.verification.passed
        with Pipeline(tmp_path / "out", self.NAME) as pipe:
            assert pipe.run(None, {"x": normal(1, 2, 3)})[0].shape == (1, 6)
