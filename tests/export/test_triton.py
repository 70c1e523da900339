"""Triton repositories. `.ci/run servers` also runs them in the real server."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from onnxsplit import InputError, Pipeline, export_folder, split_to_folder, verify_folder

from ..models.decoder import HEAD_SIZE, HEADS, fused_decoder
from ..support import (
    ROOT,
    assert_same,
    default_session,
    feeds_of,
    normal,
    parse,
    python,
    run_model,
    snapshot,
)

TOOLS = ROOT / "tests/tools/triton"
WEIGHTS = {"v": (4, 4), "w": (4, 4)}


def with_triton(repository, *client):
    """Run a client script beside the server, with no network, and give what it prints."""
    if "ONNXSPLIT_TRITON_PYTHON" not in os.environ:
        pytest.skip("runs under `.ci/run servers`")
    command = ["unshare", "--net", os.environ["ONNXSPLIT_TRITON_PYTHON"], TOOLS / "serve.py"]
    done = subprocess.run([*command, repository, *client], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    return done.stdout


def assert_triton_equals(model, feeds, tmp_path, n_parts=None, **options):
    split_to_folder(model, tmp_path / "parts", n_parts, verify=False, **options)
    export_folder(tmp_path / "parts", tmp_path / "models", to="triton")
    arrays = {n: v.astype(str) if v.dtype == object else v for n, v in feeds.items()}
    np.savez(tmp_path / "x.npz", **arrays)
    with_triton(tmp_path / "models", TOOLS / "client.py", tmp_path / "x.npz", tmp_path / "y.npz")
    expected, found = run_model(model, feeds), dict(np.load(tmp_path / "y.npz"))
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        wanted = np.atleast_1d(value.astype(str) if value.dtype == object else value)
        assert_same(wanted, found[name], 1e-3)


def config(repository, model):
    return (Path(repository) / model / "config.pbtxt").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "relay"),
    [
        *((name, False) for name in ("kv_cache", "external_one_file", "odd_names", "fp16")),
        *((name, False) for name in ("early_output", "input_as_output", "string_labels")),
        ("overridable_initializer", False),
        *((name, True) for name in ("unet_skips", "kv_cache", "unused_input")),
    ],
)
def test_the_server_gives_the_models_outputs(awkward, tmp_path, name, relay):
    path = awkward(name)
    assert_triton_equals(path, feeds_of(path), tmp_path, 3, relay=relay)


@pytest.mark.parametrize("relay", [False, True])
def test_the_server_needs_no_feed_for_a_weight(awkward, tmp_path, relay):
    path = awkward("overridable_initializer")
    assert_triton_equals(path, {"x": feeds_of(path)["x"]}, tmp_path, 3, relay=relay)


def test_the_server_carries_scalars_and_empty_caches(tmp_path):
    model, ids = fused_decoder(), np.array([[3, 1, 4]])
    empty = np.zeros((1, HEADS, 0, HEAD_SIZE), np.float32)
    caches = {port.name: empty for port in model.graph.input if "past" in port.name}
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    assert_triton_equals(model, feeds | caches, tmp_path, 3)
    assert 'input { name: "total" data_type: TYPE_INT32 dims: [1] }' in config(
        tmp_path / "models", "part-02"
    )


def test_the_server_reads_names_as_text(tmp_path):
    model = parse(
        "g (float[b,4] x, float k) => (float y) "
        "{ a = MatMul(x, v)  b = MatMul(a, w)  c = Mul(b, k)  y = ReduceSum<keepdims=0>(c) }",
        **WEIGHTS,
    )
    odd = 'a" } backend: "python" # \\ \n\t é中'
    model.graph.node[0].output[0] = model.graph.node[1].input[0] = odd
    feeds = {"x": normal(3, 4), "k": np.array(2, np.float32)}
    assert_triton_equals(model, feeds, tmp_path, cut_points=[[odd]])


def with_rows_apart(middle="b = Tanh(a)", weights=""):
    """One input and one output have nothing but the batch."""
    return parse(
        f"""g (float[batch,s,4] x, float[batch] k {weights})
            => (float[batch,s,4] y, float[batch] top) {{
            a = MatMul(x, v)  {middle}  c = MatMul(b, w)  tall = Unsqueeze(k, axes)
            y = Mul(c, tall)  top = ReduceMax<keepdims=0>(y, axes) }}""",
        axes=np.int64([1, 2]),
        **WEIGHTS,
    )


def test_the_server_joins_concurrent_requests_and_each_is_right(cli, tmp_path):
    model = with_rows_apart(weights=", float[4,4] w")
    split_to_folder(model, tmp_path / "parts", cut_points=[["a"], ["c"]])
    assert cli("export", "parts", "--to", "triton", "--max-batch", 8, "-o", "models")[0] == 0
    sizes = [(1 + k % 3, 2 + k // 60) for k in range(120)]
    many = [
        {"x": normal(b, s, 4, seed=k), "k": normal(b, seed=k)} for k, (b, s) in enumerate(sizes)
    ]
    sent = [{"x": feeds["x"].tolist(), "k": feeds["k"][:, None].tolist()} for feeds in many]
    (tmp_path / "requests.json").write_text(json.dumps(sent))
    found = json.loads(with_triton("models", TOOLS / "crowd.py", "requests.json"))
    for feeds, answer in zip(many, found["answers"], strict=True):
        expected = run_model(model, feeds)
        assert_same({"y": expected["y"], "top": expected["top"][:, None]}, answer, 1e-4)
    assert all(30 <= found["runs"][f"part-0{k}"] < len(many) for k in range(3)), found["runs"]


def test_batching_is_set_on_each_stage_and_dims_leave_out_the_batch(tmp_path):
    split_to_folder(with_rows_apart(), tmp_path / "parts", 2, verify=False)
    export_folder(tmp_path / "parts", models := tmp_path / "models", to="triton", max_batch=8)
    for name in ("part-00", "part-01", "ensemble"):
        assert "max_batch_size: 8" in config(models, name)
        assert ("dynamic_batching" in config(models, name)) == (name != "ensemble")
    assert '"x" data_type: TYPE_FP32 dims: [-1, 4]' in config(models, "ensemble")
    assert "dims: [1] reshape { shape: [] }" in config(models, "part-01")


FLIP = "Slice({}, last, first, zero, last)"
NUMBERS = "last = Constant<value_ints=[-1]>()  first = Constant<value_ints=[-99]>()"


@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize(
    ("middle", "cut", "cause"),
    [
        ("m = ReduceMean(a, zero)  b = Sub(a, m)", ["a"], "ReduceMean 'm' reduces over the rows"),
        ("t = Transpose<perm=[1,0,2]>(a)  b = Transpose<perm=[1,0,2]>(t)", ["t"], "'t', which"),
        ("t = Flatten<axis=2>(a)  size = Shape(x)  b = Reshape(t, size)", ["t"], "'size', which"),
        (
            f"{NUMBERS}  t = {FLIP.format('a')}  b = {FLIP.format('t')}",
            ["t"],
            "Slice 't'",
        ),
        ("q, r, z = DynamicQuantizeLinear(a)  b = DequantizeLinear(q, r, z)", ["a"], "'y'"),
    ],
)
def test_batching_is_refused_with_the_cause(refused, tmp_path, middle, cut, cause, verify):
    model = with_rows_apart(f"zero = Constant<value_ints=[0]>()  {middle}")
    split_to_folder(model, tmp_path / "parts", cut_points=[cut], verify=verify)
    assert cause in refused("export", "parts", "--to", "triton", "--max-batch", 8, "-o", "models")


@pytest.mark.parametrize(
    ("inputs", "body", "cause"),
    [
        ("float[1,4] x", "y = MatMul(a, w)", "'x' does not have the batch"),
        ("float[b,4] x, float[4] k", "b = Add(a, k)  y = MatMul(b, w)", "'k' does not have the"),
        (
            "float[n,4] x",
            "t = Pad(a, later)  u = Slice(t, zero, back)  y = Add(a, u)",
            "Pad",
        ),
    ],
)
def test_a_first_axis_that_is_no_batch_is_refused(refused, tmp_path, inputs, body, cause):
    numbers = {"later": np.int64([5, 0, 0, 0]), "zero": np.int64([0]), "back": np.int64([-5])}
    model = parse(
        f"g ({inputs}) => (float[?,4] y) {{ a = MatMul(x, v)  {body} }}", **WEIGHTS, **numbers
    )
    split_to_folder(model, tmp_path / "parts", cut_points=["a"])
    assert cause in refused("export", "parts", "--to", "triton", "--max-batch", 8, "-o", "models")


def test_only_triton_takes_a_batch_size(refused, parts):
    assert "--to triton" in refused("export", parts, "--gpus", 0, "--max-batch", 8, "-o", "gpus")
    assert "at least 1" in refused("export", parts, "--to", "triton", "--max-batch", 0, "-o", "m")


def test_each_part_is_a_model_on_its_gpu(cli, parts):
    status, out, _ = cli("export", parts, "--to", "triton", "--gpus", "2,0", "-o", "models")
    assert status == 0 and "tritonserver --model-repository models" in out
    for index, gpu in enumerate([2, 2, 0, 0]):
        assert f"kind: KIND_GPU gpus: [{gpu}]" in config("models", f"part-0{index}")
        assert Path(f"models/part-0{index}/1/model.onnx").is_file()
    assert "instance_group" not in config("models", "ensemble")
    assert Path("models/ensemble/1").is_dir()


def test_output_dims_are_the_sessions_where_it_knows_more_than_the_file(tmp_path):
    model = parse(
        "g (float[b,4] x) => (float[b,n] y) { a = MatMul(x, v)  y = MatMul(a, w) }", **WEIGHTS
    )
    split_to_folder(model, tmp_path / "parts", 2)
    export_folder(tmp_path / "parts", tmp_path / "models", to="triton")
    assert default_session(tmp_path / "parts/part-01.onnx").get_outputs()[0].shape == ["b", 4]
    for name in ("part-01", "ensemble"):
        assert '"y" data_type: TYPE_FP32 dims: [-1, 4]' in config(tmp_path / "models", name)


def test_a_repository_is_a_parts_folder_too_and_its_configs_may_be_tuned(awkward, tmp_path):
    path, models = awkward("external_one_file"), tmp_path / "models"
    split_to_folder(path, tmp_path / "parts", 3)
    export_folder(tmp_path / "parts", models, to="triton")
    tuned = config(models, "part-00").replace("count: 1 kind: KIND_CPU", "count: 2 kind: KIND_CPU")
    assert tuned != config(models, "part-00")
    (models / "part-00/config.pbtxt").write_text(tuned)
    assert verify_folder(models, path).passed
    (models / "part-01/config.pbtxt").unlink()
    assert verify_folder(models).failed
    export_folder(models, tmp_path / "gpus", [0])
    with Pipeline(tmp_path / "gpus", "cpu") as pipe:
        feeds = feeds_of(path)
        assert_same(run_model(path, feeds)["y"], pipe.run(None, feeds)[0], 1e-5)


@pytest.mark.parametrize(("first", "second"), [("always", "never"), ("never", "always")])
def test_replacing_leaves_no_stale_model_and_keeps_other_models(chain, tmp_path, first, second):
    models, fresh = tmp_path / "models", tmp_path / "fresh"
    split_to_folder(chain, tmp_path / "four", 4, external_data=first)
    split_to_folder(chain, tmp_path / "two", 2, external_data=second)
    export_folder(tmp_path / "four", models, to="triton")
    export_folder(tmp_path / "two", fresh, to="triton")
    for repository in (models, fresh):
        (repository / "mine").mkdir()
        (repository / "mine/config.pbtxt").write_text("mine")
        (repository / "part-00/labels.txt").write_text("cat")
    export_folder(tmp_path / "two", models, to="triton", force=True)
    assert snapshot(models) == snapshot(fresh)
    assert sorted(os.listdir(models)) == sorted(os.listdir(fresh))


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("s = SequenceConstruct(a)  b = ConcatFromSequence<axis=0>(s)", "seq(tensor(float))"),
        ("s = Cast<to=17>(a)  b = Cast<to=1>(s)", "float8e4m3fn"),
        ("s = Squeeze(a)  b = Identity(s)", "rank is unknown"),
    ],
)
def test_a_boundary_that_triton_cannot_carry_is_refused(refused, tmp_path, body, fault):
    text = f"g (float[n,4] x) => (float[n,4] y) {{ a = MatMul(x, v) {body} y = MatMul(b, w) }}"
    split_to_folder(parse(text, **WEIGHTS), tmp_path / "parts", cut_points=["s"], verify=False)
    error = refused("export", "parts", "--to", "triton", "-o", "models")
    assert all(words in error for words in ("'s'", fault, "--cut"))


def test_no_cut_is_advised_for_the_models_own_output(refused, awkward, tmp_path):
    split_to_folder(awkward("tree_ensemble_zipmap"), tmp_path / "parts", 2, verify=False)
    error = refused("export", "parts", "--to", "triton", "-o", "models")
    assert "of the model" in error and "--cut" not in error


def test_an_unknown_target_is_refused(parts, tmp_path):
    with pytest.raises(InputError, match="gpus, boards, triton"):
        export_folder(parts, tmp_path / "out", to="tritn")


@pytest.mark.parametrize(
    ("flags", "devices"), [("--gpus 1,0", ["cuda:1", "cuda:0"]), ("-n 3", [None] * 3)]
)
def test_the_command_exports_to_triton(chain, tmp_path, flags, devices):
    command, models = ["-m", "onnxsplit", "export-shards"], tmp_path / "models"
    python(*command, *flags.split(), chain.parent, "--to", "triton", "-o", models, check=True)
    manifest = json.loads((models / "manifest.json").read_text())
    assert [part["device"] for part in manifest["parts"]] == devices
    assert config(models, "ensemble").count("step {") == len(devices)


def test_a_gpus_weights_are_kept_out_of_its_arena(parts, tmp_path):
    key = 'key: "session.use_device_allocator_for_initializers" value { string_value: "1" }'
    export_folder(parts, tmp_path / "gpus", [0, 1], to="triton")
    export_folder(parts, tmp_path / "cpu", to="triton")
    assert all(key in config(tmp_path / "gpus", f"part-0{k}") for k in range(4))
    assert key not in config(tmp_path / "cpu", "part-00")
