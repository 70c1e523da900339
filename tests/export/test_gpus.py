"""Per-GPU folders, and their runner."""

import json
import os
import shutil

import numpy as np
import pytest

from onnxsplit import Pipeline, export_folder, split_to_folder, verify_folder
from onnxsplit.ort.devices import count_gpus

from ..models.decoder import HEAD_SIZE, HEADS, fused_decoder
from ..support import ROOT, assert_same, feeds_of, link, python, run_model

SCRIPT = ROOT / "scripts/export_gpu_shards.py"
WITHOUT_ONNXSPLIT = """
import runpy, sys
sys.modules.update(dict.fromkeys(["onnxsplit", "onnx", "networkx", "tqdm"]))
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""
no_gpu = pytest.mark.skipif(count_gpus() > 0, reason="this machine has a GPU")


def runner(folder, *arguments):
    return python("-c", WITHOUT_ONNXSPLIT, folder / "run.py", *arguments)


@pytest.mark.parametrize("name", ["kv_cache", "external_symlinked", "odd_names"])
def test_the_runner_needs_only_onnxruntime_and_numpy(awkward, tmp_path, name):
    path, out = awkward(name), tmp_path / "gpus"
    python(SCRIPT, path, "--gpus", "3,0,1,2", "-o", out, check=True)
    assert {p.name for p in tmp_path.iterdir()} == {"source", "gpus"}
    result = runner(out, path.with_suffix(".inputs.npz"), tmp_path / "y.npz", "--cpu")
    assert result.returncode == 0, result.stderr
    assert_same(run_model(path, feeds_of(path)), dict(np.load(tmp_path / "y.npz")), 1e-5)
    (stage,) = json.loads((out / "gpu-3/stages.json").read_text())["stages"]
    assert (stage["part"], stage["provider_options"]) == (0, {"device_id": 3})


def test_the_command_and_the_example_script_write_the_same(chain, tmp_path):
    def written(folder):
        files = (path for path in folder.rglob("*") if path.is_file())
        return {path.relative_to(folder): path.read_bytes() for path in files}

    for out, caller in ("a", ["-m", "onnxsplit", "export-shards"]), ("b", [SCRIPT]):
        shown = python(*caller, chain, "--gpus", "0,1", "-o", tmp_path / out, check=True).stdout
        assert "VERIFIED" in shown.splitlines() and "gpu-1" in shown
    assert written(tmp_path / "a") == written(tmp_path / "b") != {}


def test_each_folder_runs_alone(chain, parts, tmp_path):
    values = chain.with_suffix(".inputs.npz")
    for folder in export_folder(parts, tmp_path / "gpus", [0, 1]):
        alone = shutil.move(folder, tmp_path / f"machine-{folder.name}")
        assert runner(alone, values, alone / "out.npz", "--cpu").returncode == 0
        values = alone / "out.npz"
    assert_same(run_model(chain, feeds_of(chain)), dict(np.load(values)), 1e-5)


def decoder_step(past):
    cache = np.ones((2, HEADS, past, HEAD_SIZE), np.float32)
    caches = {port.name: cache for port in fused_decoder().graph.input if "past" in port.name}
    mask = np.ones((2, past + 1), np.int64)
    return {"input_ids": np.array([[3], [5]]), "attention_mask": mask}, caches


@pytest.mark.parametrize("past", [0, 9])
def test_a_folder_hands_on_only_what_is_still_needed(tmp_path, past):
    split_to_folder(fused_decoder(), tmp_path / "parts", cut_points=["h1", "h2"])
    (feeds, caches), values, handed = decoder_step(past), tmp_path / "x.npz", []
    np.savez(values, **feeds, **(caches if past else {}))
    for folder in export_folder(tmp_path / "parts", tmp_path / "gpus", [0, 1, 2]):
        assert runner(folder, values, folder / "out.npz", "--cpu").returncode == 0
        values = folder / "out.npz"
        handed.append({name for name in np.load(values) if "key" in name})
    assert handed == [
        {"present_0_key", "past_1_key", "past_2_key"},
        {"present_0_key", "present_1_key", "past_2_key"},
        {"present_0_key", "present_1_key", "present_2_key"},
    ]
    assert_same(run_model(fused_decoder(), feeds | caches), dict(np.load(values)), 1e-5)


def test_caches_start_empty_unless_only_some_are_fed(cli, refused, tmp_path):
    split_to_folder(fused_decoder(), tmp_path / "parts", 3)
    export_folder("parts", "gpus", [0, 1])
    feeds, caches = decoder_step(0)
    np.savez("none.npz", **feeds)
    np.savez("some.npz", **feeds, past_0_key=caches["past_0_key"])
    assert cli("run", "parts", "--inputs", "none.npz", "-o", "a.npz")[0] == 0
    assert runner(tmp_path / "gpus", "none.npz", "b.npz", "--cpu").returncode == 0
    for outputs in ("a.npz", "b.npz"):
        assert_same(run_model(fused_decoder(), feeds | caches), dict(np.load(outputs)), 1e-5)
    assert "'past_0_value'" in refused("run", "parts", "--inputs", "some.npz", "-o", "c.npz")
    assert "'past_0_value'" in runner(tmp_path / "gpus", "some.npz", "c.npz", "--cpu").stderr


def test_misnamed_caches_are_not_taken_for_empty_ones(tmp_path):
    split_to_folder(fused_decoder(), tmp_path / "parts", 2)
    export_folder(tmp_path / "parts", tmp_path / "gpus", [0, 1])
    feeds, caches = decoder_step(4)
    np.savez(tmp_path / "x.npz", **feeds, **{f"my_{name}": each for name, each in caches.items()})
    result = runner(tmp_path / "gpus", tmp_path / "x.npz", tmp_path / "y.npz", "--cpu")
    assert result.returncode == 2 and "'my_past_0_key' is not an input" in result.stderr


@pytest.mark.parametrize(
    ("inputs", "outputs", "said"),
    [
        ("x.npz", "x.npz", "destroy"),
        ("x.npy", "y.npz", "np.savez"),
        ("x.npz", "no/y.npz", "folder"),
    ],
)
def test_the_runner_names_a_mistaken_file(chain, parts, tmp_path, inputs, outputs, said):
    export_folder(parts, tmp_path / "gpus", [0])
    np.savez(tmp_path / "x.npz", **feeds_of(chain))
    np.save(tmp_path / "x.npy", feeds_of(chain)["x"])
    result = runner(tmp_path / "gpus", tmp_path / inputs, tmp_path / outputs, "--cpu")
    assert result.returncode == 2 and said in result.stderr
    assert list(np.load(tmp_path / "x.npz")) == ["x"]


def flip_the_last_bit(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.mark.parametrize(
    ("damage", "name", "said"),
    [
        (shutil.rmtree, "gpu-3", "lacks part 3"),
        (shutil.rmtree, "gpu-1", "lacks part 1"),
        (os.remove, "gpu-3/stages.json", "lacks part 3"),
        (os.remove, "gpu-2/part-02.onnx.data", "part-02.onnx.data"),
        (flip_the_last_bit, "gpu-2/part-02.onnx.data", "checksum"),
        (flip_the_last_bit, "gpu-0/part-00.onnx", "checksum"),
        (flip_the_last_bit, "gpu-0/stages.json", "stages.json' is damaged"),
        (lambda path: shutil.copytree(path, path.with_name("gpu-7")), "gpu-0", "another export"),
    ],
)
def test_the_runner_refuses_a_missing_or_damaged_shard(chain, tmp_path, damage, name, said):
    split_to_folder(chain, tmp_path / "parts", 4, verify=False, external_data="always")
    export_folder(tmp_path / "parts", tmp_path / "gpus", [0, 1, 2, 3])
    damage(tmp_path / "gpus" / name)
    inputs, outputs = chain.with_suffix(".inputs.npz"), tmp_path / "y.npz"
    result = runner(tmp_path / "gpus", inputs, outputs, "--cpu")
    assert result.returncode == 2 and said in result.stderr and not outputs.exists()


def test_a_folder_that_is_run_out_of_turn_says_whose_outputs_it_needs(chain, parts, tmp_path):
    _, second = export_folder(parts, tmp_path / "gpus", [0, 1])
    result = runner(second, chain.with_suffix(".inputs.npz"), tmp_path / "y.npz", "--cpu")
    assert result.returncode == 2 and "folder that has part 1" in result.stderr


def test_an_export_is_a_parts_folder_too(chain, parts, tmp_path):
    out = tmp_path / "gpus"
    export_folder(parts, out, [0, 1, 2, 3])
    export_folder(parts, out, [4, 5], force=True)
    assert {p.name for p in out.iterdir()} == {"gpu-4", "gpu-5", "run.py", "manifest.json"}
    assert verify_folder(out, chain).passed
    with Pipeline(out, "cpu") as pipe:
        assert_same(
            run_model(chain, feeds_of(chain))["y"], pipe.run(None, feeds_of(chain))[0], 1e-5
        )


def test_more_gpus_than_parts_is_refused(refused, parts):
    assert "-n 5" in refused("export", parts, "-o", "gpus", "--gpus", "0,1,2,3,4")


def test_with_no_list_the_gpus_present_are_used(parts, tmp_path, monkeypatch):
    monkeypatch.setattr("onnxsplit.export.gpus.count_gpus", lambda: 8)
    assert [folder.name for folder in export_folder(parts, tmp_path / "g")] == [
        f"gpu-{k}" for k in range(4)
    ]


@no_gpu
def test_with_no_gpu_a_list_is_asked_for(refused, chain, parts, tmp_path):
    assert "--gpus" in refused("export", parts, "-o", "gpus")
    result = python(SCRIPT, chain, "-o", tmp_path / "gpus")
    assert result.returncode == 2 and "--gpus" in result.stderr


@no_gpu
def test_the_runner_never_falls_back_to_the_cpu(chain, parts, tmp_path):
    export_folder(parts, tmp_path / "gpus", [0])
    result = runner(tmp_path / "gpus", chain.with_suffix(".inputs.npz"), tmp_path / "y.npz")
    assert result.returncode == 2 and "--cpu" in result.stderr


def test_the_runner_never_writes_over_a_sample_that_it_reads_through_a_link(chain, parts, tmp_path):
    export_folder(parts, tmp_path / "boards", to="boards")
    for folder in ("all", "picked"):
        (tmp_path / folder).mkdir()
    np.savez(tmp_path / "all/0.npz", **feeds_of(chain))
    link(tmp_path / "picked/0.npz", tmp_path / "all/0.npz")
    result = runner(tmp_path / "boards", tmp_path / "picked", tmp_path / "all")
    assert result.returncode == 2 and "would destroy it" in result.stderr
    assert list(np.load(tmp_path / "all/0.npz")) == ["x"]


def test_the_runner_converts_samples_as_the_command_does(chain, parts, tmp_path):
    export_folder(parts, tmp_path / "boards", to="boards")
    doubles = feeds_of(chain)["x"].astype(np.float64)
    np.savez(tmp_path / "in.npz", x=doubles)
    assert runner(tmp_path / "boards", tmp_path / "in.npz", tmp_path / "y.npz").returncode == 0
    assert_same(run_model(chain, feeds_of(chain)), dict(np.load(tmp_path / "y.npz")), 1e-5)
    np.savez(tmp_path / "in.npz", x=doubles * 1e300)
    failed = runner(tmp_path / "boards", tmp_path / "in.npz", tmp_path / "y.npz")
    assert failed.returncode == 2 and "'x' holds float64 values" in failed.stderr
