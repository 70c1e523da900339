"""A parts folder of each released format version opens, whole, in every later release.

The folders in `fixtures/` are never written again: a new format version adds a new one.
"""

from pathlib import Path

import numpy as np
import pytest

from onnxsplit import Pipeline, export_folder, merge_folder, verify_folder
from onnxsplit.parts.manifest import FORMAT_VERSION

from .support import assert_same, run_model

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_an_earlier_folder_verifies_runs_merges_and_exports(version, tmp_path):
    folder, model = FIXTURES / f"v{version}/parts", FIXTURES / f"v{version}/model.onnx"
    feeds = {"ids": np.int64([3, -1]), "flag": np.array(False)}
    expected = run_model(model, feeds)
    assert verify_folder(folder).passed
    with Pipeline(folder) as pipe:
        assert_same(list(expected.values()), pipe.run(None, feeds), 1e-5)
    merge_folder(folder, tmp_path / "merged.onnx")
    assert_same(expected, run_model(tmp_path / "merged.onnx", feeds))
    export_folder(folder, tmp_path / "gpus", [0, 1])
    assert verify_folder(tmp_path / "gpus", model).passed
