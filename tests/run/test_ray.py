"""Pipelines on a two-node Ray cluster: scripts/loopback-ray pytest tests/run/test_ray.py"""

import asyncio
import os
import signal
import socket

import numpy as np
import onnxruntime
import pytest

from onnxsplit import DeviceError, InputError, Pipeline, RunError, load, split_to_folder

from ..models.decoder import causal_decoder, fused_decoder, greedy_steps, step_feeds, tiny_decoder
from ..support import assert_same, feeds_of, normal, python, session
from .crowd import decode_batches, mill_about, together, users_of
from .test_adapters import adaptable, tuned

if not os.environ.get("RAY_USAGE_STATS_REPORT_URL") or len(socket.if_nameindex()) > 1:
    pytest.skip("Ray is started only under scripts/loopback-ray", allow_module_level=True)

import ray
from ray.cluster_utils import Cluster

from onnxsplit.run.ray_stages import RemoteStage

BOTH_NODES = ["cpu@left", "cpu@right"]


@pytest.fixture(scope="module")
def address():
    memory = {"num_cpus": 1, "object_store_memory": 200 << 20}
    cluster = Cluster(
        True, head_node_args={"resources": {"left": 1}, "include_dashboard": False, **memory}
    )
    cluster.add_node(resources={"right": 1}, num_gpus=4, **memory)
    yield cluster.address
    ray.shutdown()
    cluster.shutdown()


def living_actors():
    return [a for a in ray._private.state.actors().values() if a["State"] == "ALIVE"]


@pytest.mark.parametrize("name", ["unet_skips", "string_labels", "optional_value"])
def test_stages_on_two_nodes_give_the_models_outputs(address, awkward, tmp_path, name):
    path = awkward(name)
    split_to_folder(path, tmp_path / "out", 3, verify=False)
    expected = session(path).run(None, feeds_of(path))
    with Pipeline(tmp_path / "out", BOTH_NODES, ray=address) as pipe:
        assert len({actor["Address"]["NodeID"] for actor in living_actors()}) == 2
        for outputs in [pipe.run(None, feeds_of(path)), *pipe.map([feeds_of(path)] * 4)]:
            assert_same(expected, outputs, 1e-4)


def test_order_is_kept_and_activations_skip_the_driver(address, chain, parts, monkeypatch):
    many = [{"x": normal(2000, 32, seed=seed)} for seed in range(12)]
    fetched, get = [], ray.get

    def spy(*arguments, **options):
        fetched.append(get(*arguments, **options))
        return fetched[-1]

    with Pipeline(parts, BOTH_NODES * 2, ray=address) as pipe:
        monkeypatch.setattr(ray, "get", spy)
        assert_same([session(chain).run(None, feeds) for feeds in many], list(pipe.map(many)), 1e-4)
        assert sum(isinstance(value, np.ndarray) for value in fetched) == len(many)
        with pytest.raises(RunError, match=r"part-00\.onnx"):
            pipe.run(None, {"x": normal(2, 5)})
        assert pipe.run(None, many[0])[0].shape == (2000, 32)


def test_an_adapter_applies_on_each_node(address, tmp_path):
    (options, _adapter), feeds = tuned(tmp_path / "a.onnx_adapter"), {"x0": normal(2, 8)}
    split_to_folder(adaptable(), tmp_path / "out", 2, verify=False)
    with Pipeline(tmp_path / "out", BOTH_NODES, ray=address) as pipe:
        expected = session(adaptable()).run(None, feeds, options)
        assert_same(expected, pipe.run(None, feeds, options), 1e-4)


def test_a_part_is_sent_to_a_node_that_does_not_share_its_path(
    address, awkward, tmp_path, monkeypatch
):
    path = awkward("external_one_file")
    split_to_folder(path, tmp_path / "out", 2, verify=False)
    # This path names the folder in the driver alone, since each process has its own /proc/self.
    monkeypatch.chdir(tmp_path)
    with Pipeline("/proc/self/cwd/out", BOTH_NODES, ray=address) as pipe:
        assert_same(session(path).run(None, feeds_of(path)), pipe.run(None, feeds_of(path)), 1e-4)


@pytest.fixture
def fetched(monkeypatch):
    """A list that grows with each value that the driver fetches."""

    def spy(stage, value, fetch=RemoteStage.fetch):
        values.append(fetch(stage, value))
        return values[-1]

    values = []
    monkeypatch.setattr(RemoteStage, "fetch", spy)
    return values


def test_caches_stay_in_their_actors(address, tmp_path, fetched):
    split_to_folder(tiny_decoder(), tmp_path / "out", 4, verify=False)
    with Pipeline(tmp_path / "out", BOTH_NODES, ray=address) as pipe, pipe.sequence() as sequence:
        for ids, logits in greedy_steps(tiny_decoder(), [1, 2, 3], 5):
            assert_same([logits], sequence.run(["logits"], {"input_ids": ids}), 1e-4)
    assert [value.ndim for value in fetched] == [3] * 5  # the logits


@pytest.mark.parametrize("make", [causal_decoder, fused_decoder])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_batches_leave_the_caches_in_their_actors(address, tmp_path, make, monkeypatch, fetched):
    split_to_folder(make(), tmp_path / "out", 2)
    seen = decode_batches(monkeypatch)
    with Pipeline(tmp_path / "out", BOTH_NODES, ray=address, max_batch=4) as pipe:
        users = users_of(pipe, make(), [3, 62, 9, 1, 20, 7])
        for some in (users, users, users[1:], users):
            together(some)
            users[2].rewind(5)
        assert max(seen) > 1 and {value.ndim for value in fetched} == {3}  # logits
        mill_about(pipe, make(), seed=0, threads=4, moves=25)


@pytest.mark.parametrize("make", [causal_decoder, fused_decoder])
def test_chunks_buffers_and_rewinding(address, tmp_path, make):
    split_to_folder(make(), tmp_path / "out", 2, verify=False)
    prompt = [k % 20 for k in range(62)]
    with (
        Pipeline(tmp_path / "out", BOTH_NODES, ray=address) as pipe,
        pipe.sequence(chunk=25) as seq,
    ):
        seq.submit(None, step_feeds(pipe, [*prompt[:4], 9, 9], 0))
        seq.rewind(4)
        past = 4
        for step, (ids, logits) in enumerate(greedy_steps(make(), prompt, 5)):
            new = ids[:, 0 if step else 4 :]
            (found,) = asyncio.run(seq.arun(["logits"], step_feeds(pipe, new, past)))
            assert_same(logits[:, -new.shape[1] :], found, 1e-4)
            past += new.shape[1]


def test_micro_batches_and_controls(address, chain, parts):
    def customise(options):
        options.logid = "mine"

    stop, feeds = onnxruntime.RunOptions(), {"x": normal(5, 32)}
    options = {"micro_batch": 2, "session_options": customise, "ray": address}
    with Pipeline(parts, BOTH_NODES, [1, 2, 1, 2], **options) as pipe:
        for _ in range(2):
            assert_same(session(chain).run(None, feeds), pipe.run(None, feeds, stop), 1e-4)
        assert pipe.get_modelmeta().graph_name == session(chain).get_modelmeta().graph_name
        assert pipe.get_providers() == ["CPUExecutionProvider"]
        assert pipe.get_session_options().logid == "mine"
        stop.terminate = True
        with pytest.raises(RunError, match="terminate"):
            pipe.run(None, feeds, stop)


def test_a_killed_actor_gives_an_error_that_names_its_part(address, chain, parts):
    with Pipeline(parts, BOTH_NODES, ray=address) as pipe:
        actor = pipe._engine.chain.stages[2]._actor
        os.kill(ray.get(actor.__ray_call__.remote(lambda self: os.getpid())), signal.SIGKILL)
        for _ in range(2):
            with pytest.raises(RunError, match=r"actor of part-02\.onnx died"):
                pipe.submit(feeds_of(chain)).result(60)


@pytest.mark.parametrize("device", ["cuda@nowhere", "cpu@nowhere"])
def test_a_resource_that_no_node_has_is_refused(address, parts, device):
    with pytest.raises(DeviceError, match="no node"):
        Pipeline(parts, device, ray=address)


@pytest.mark.parametrize(("ids", "share"), [((0, 1, 2, 3), 1), ((0, 0, 1, 1), 0.5)])
def test_stages_share_a_gpu_only_if_they_name_the_same_one(address, parts, monkeypatch, ids, share):
    """Ray is told of four GPUs, which are not there, so nothing is loaded."""
    monkeypatch.setattr(RemoteStage, "load", lambda *arguments: None)
    placed = [("CUDAExecutionProvider", {"device_id": k}) for k in ids]
    with Pipeline(parts, placed, ray=address) as pipe:
        assert [stage._demands for stage in pipe._engine.chain.stages] == [{"GPU": share}] * 4


def test_another_version_of_ray_is_an_error_that_says_so(address, parts):
    code = "import ray, sys; ray.__version__ = '2.0.0'; from onnxsplit.cli.main import main; "
    said = python("-c", code + "sys.exit(main(sys.argv[1:]))", "bench", parts, "--ray", address)
    assert said.returncode == 2 and "Version mismatch" in said.stderr


def test_the_command_attaches_to_a_cluster(address, chain, parts, tmp_path):
    arguments = ["--inputs", chain.with_suffix(".inputs.npz"), "-o", tmp_path / "y.npz"]
    python("-m", "onnxsplit", "run", parts, *arguments, "--ray", address, check=True)
    assert_same(
        session(chain).run(None, feeds_of(chain))[0], np.load(tmp_path / "y.npz")["y"], 1e-4
    )


def test_a_model_runs_in_place_only_on_nodes_that_see_its_files(address, chain, monkeypatch):
    with load(chain, BOTH_NODES, ray=address) as pipe:
        assert_same(
            session(chain).run(None, feeds_of(chain)), pipe.run(None, feeds_of(chain)), 1e-4
        )
    monkeypatch.setattr("onnxsplit.run.ray_stages.fingerprint", lambda path: "as only we see it")
    with pytest.raises(InputError, match="a folder that all nodes share"):
        load(chain, BOTH_NODES, ray=address)
