"""Tiny models as today's torch exports them: `.ci/run decoders` writes them."""

import os
from pathlib import Path

import onnx
import pytest

from onnxsplit import split_to_folder
from onnxsplit.folder.manifest import open_folder

if "ONNXSPLIT_RECENT" not in os.environ:
    pytest.skip("runs under `.ci/run decoders`", allow_module_level=True)


def is_static(ports):
    return all(
        port.shape is not None and all(isinstance(size, int) for size in port.shape)
        for port in ports
    )


@pytest.mark.parametrize("n_parts", range(2, 9))
@pytest.mark.parametrize("name", ["static_llama", "qwen_vision", "sam", "flux"])
def test_it_is_verified_and_its_parts_are_as_valid_and_static(tmp_path, name, n_parts):
    path = Path(os.environ["ONNXSPLIT_RECENT"], name, "model.onnx")
    result = split_to_folder(path, tmp_path / "out", n_parts)
    assert result.verification.passed, str(result.verification)
    onnx.checker.check_model(path, full_check=True)
    _, manifest = open_folder(tmp_path / "out")
    for part in manifest.parts:
        onnx.checker.check_model(tmp_path / "out" / part.files[0], full_check=True)
        assert is_static(part.inputs + part.outputs) or not is_static(manifest.inputs)
