"""A parts folder of each released format version opens, whole, in every later release.

The folders in `fixtures/` are never written again: a new format version adds new ones.
"""

import json
import shutil

import numpy as np
import onnxruntime
import pytest

from onnxsplit import Pipeline, export_folder, merge_folder, verify_folder
from onnxsplit.folder.manifest import FORMAT_VERSION
from onnxsplit.split.rewrite.apply import REWRITERS

from ..models.decoder import greedy_steps, step_feeds
from ..support import ROOT, assert_same, feeds_of, python, run_model

FIXTURES = ROOT / "tests/fixtures"
FOLDERS = sorted(path.parent for path in FIXTURES.rglob("parts/manifest.json"))


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def test_every_version_and_every_rewrite_has_a_folder():
    manifests = list(map(manifest_of, FOLDERS))
    assert {each["format_version"] for each in manifests} == set(range(1, FORMAT_VERSION + 1))
    kinds = {rewrite["kind"] for each in manifests for rewrite in each["rewrites"]}
    assert kinds == REWRITERS.keys()


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda path: str(path.parent.relative_to(FIXTURES)))
def test_an_earlier_folder_verifies_runs_merges_and_exports(folder, tmp_path):
    if folder.parent.name == "slice-dequantized" and onnxruntime.__version__.startswith("1.23."):
        pytest.skip("this onnxruntime aborts when it optimises the model itself")
    model = folder.with_name("model.onnx")
    feeds = feeds_of(model)
    expected = run_model(model, feeds)
    assert verify_folder(folder).passed
    with Pipeline(folder, "cpu") as pipe:
        assert_same(list(expected.values()), pipe.run(None, feeds), 1e-5)
    merge_folder(folder, tmp_path / "merged.onnx")
    assert_same(expected, run_model(tmp_path / "merged.onnx", feeds), 1e-5)
    export_folder(folder, tmp_path / "gpus", [0, 1])
    assert verify_folder(tmp_path / "gpus", model).passed


def test_an_earlier_folders_caches_are_held_from_step_to_step():
    home = FIXTURES / "v1/caches"
    with Pipeline(home / "parts") as pipe, pipe.sequence() as sequence:
        for ids, logits in greedy_steps(home / "model.onnx", [1, 2, 3], 3):
            assert_same([logits], sequence.run(["logits"], {"input_ids": ids}), 1e-4)


@pytest.mark.parametrize("name", ["in-place", "masked"])
def test_an_earlier_folder_takes_chunks_and_is_rewound(name, recwarn):
    home = FIXTURES / "v1" / name
    (prompt, logits), (token, next_logits) = greedy_steps(home / "model.onnx", range(9), 2)
    with Pipeline(home / "parts") as pipe, pipe.sequence(chunk=4) as sequence:
        assert_same([logits], sequence.run(["logits"], step_feeds(pipe, prompt, 0)), 1e-4)
        sequence.run(["logits"], step_feeds(pipe, [7, 7], 9))
        sequence.rewind(9)
        assert_same([next_logits], sequence.run(["logits"], step_feeds(pipe, token, 9)), 1e-4)
    assert not recwarn


def test_an_earlier_exports_runner_still_runs(tmp_path):
    home, outputs = FIXTURES / "v1/export", tmp_path / "y.npz"
    python(home / "parts/run.py", home / "model.inputs.npz", outputs, "--cpu", check=True)
    model = home / "model.onnx"
    assert_same(run_model(model, feeds_of(model)), dict(np.load(outputs)), 1e-5)


def test_a_rewrite_of_an_unknown_kind_is_not_run_as_another(refused, tmp_path):
    home = shutil.copytree(FIXTURES / "v1/slice-matmul", tmp_path / "copy")
    manifest = manifest_of(home / "parts")
    manifest["rewrites"][0]["kind"] = "transpose"
    (home / "parts/manifest.json").write_text(json.dumps(manifest))
    assert "'transpose', which this onnxsplit does not know" in refused("verify", home / "parts")
