"""Per-GPU folders, and their runner."""

import json
import shutil

import numpy as np
import pytest

from onnxsplit import Pipeline, export_folder, verify_folder
from onnxsplit.ort.devices import count_gpus

from ..support import ROOT, assert_same, feeds_of, python, run_model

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


def test_each_folder_runs_alone(chain, parts, tmp_path):
    values = chain.with_suffix(".inputs.npz")
    for folder in export_folder(parts, tmp_path / "gpus", [0, 1]):
        alone = shutil.move(folder, tmp_path / f"machine-{folder.name}")
        assert runner(alone, values, alone / "out.npz", "--cpu").returncode == 0
        values = alone / "out.npz"
    assert_same(run_model(chain, feeds_of(chain)), dict(np.load(values)), 1e-5)


def test_an_export_is_a_parts_folder_too(chain, parts, tmp_path):
    out = tmp_path / "gpus"
    export_folder(parts, out, [0, 1, 2, 3])
    export_folder(parts, out, [4, 5], force=True)
    assert {p.name for p in out.iterdir()} == {"gpu-4", "gpu-5", "run.py", "manifest.json"}
    assert verify_folder(out).passed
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
