"""What a folder records and exports about CUDA's kernels. `test_stand_in_cuda` runs them."""

import json
import os

import numpy as np
import pytest

from onnxsplit import InputError, Pipeline, RunError, export_folder, split_to_folder
from onnxsplit.folder.manifest import open_folder
from onnxsplit.ort import sessions as cuda_kernels

from ..models.attention import attention_twice, prepacked
from ..models.decoder import fused_decoder, in_float16
from ..support import ROOT, parse, python

XQA, EFFICIENT = "ORT_ENABLE_XQA", "ORT_DISABLE_MEMORY_EFFICIENT_ATTENTION"


def unfused(head):
    return parse(
        f"""g (float[b,2,s,{head}] x) => (float[b,2,s,{head}] y) {{ k = Transpose<perm=[0,1,3,2]>(x)
            scores = MatMul(x, k)  shares = Softmax(scores)  y = MatMul(shares, x) }}"""
    )


@pytest.mark.parametrize(
    ("model", "kernels"),
    [
        (attention_twice(64), []),
        (attention_twice(80), ["efficient_attention"]),
        (attention_twice(128, "float16"), []),
        (attention_twice(256, "float16"), ["efficient_attention"]),
        (unfused(64), []),
        (unfused(128), ["efficient_attention"]),
        (in_float16(fused_decoder()), ["xqa"]),
        (prepacked(), ["prepacked_matmul"]),
    ],
)
def test_a_part_lists_the_kernels_that_it_may_use(tmp_path, model, kernels):
    split_to_folder(model, tmp_path / "out", 1, verify=False)
    assert open_folder(tmp_path / "out")[1].parts[0].cuda_kernels == kernels


def test_a_folder_that_lists_none_may_use_either_attention():
    _, manifest = open_folder(ROOT / "tests/fixtures/v1/proven-in-place/parts")
    assert manifest.cuda_kernels == {"xqa", "efficient_attention"}


def test_a_kernel_is_turned_off_on_other_gpus_than_its_first_unless_the_caller_has_set_it(
    monkeypatch,
):
    def seen(gpu, *kernels):
        with cuda_kernels.kernels_for(gpu, kernels):
            return os.environ.get(XQA), os.environ.get(EFFICIENT)

    monkeypatch.setattr(cuda_kernels, "_first_gpu", {})
    assert seen(0) == seen(2, "xqa") == seen(1) == seen(1, "efficient_attention") == (None, None)
    assert seen(1, "xqa", "efficient_attention") == ("0", None)
    assert seen(2, "xqa", "efficient_attention") == (None, "1")
    assert not {XQA, EFFICIENT} & os.environ.keys()
    monkeypatch.setenv(XQA, "1")
    assert seen(1, "xqa") == ("1", None) and os.environ[XQA] == "1"


def test_triton_keeps_wide_heads_from_efficient_attention_on_its_second_gpu(tmp_path):
    for head, gpus, expected in (128, [2, 3], [0, 1]), (128, [2], [0, 0]), (64, [2, 3], [0, 0]):
        split_to_folder(attention_twice(head), tmp_path / "out", 2, verify=False, force=True)
        models = export_folder(tmp_path / "out", tmp_path / "models", gpus, to="triton", force=True)
        configs = [(home / "config.pbtxt").read_text() for home in models[:2]]
        assert [text.count('key: "sdpa_kernel" value: "25"') for text in configs] == expected


def test_the_cpu_is_never_given_weights_that_are_packed_for_cuda(tmp_path):
    verdict = split_to_folder(prepacked(), tmp_path / "out", 2, providers="cpu").verification
    assert not (verdict.passed or verdict.failed) and "packed for CUDA" in verdict.checks[1].detail
    with pytest.raises(RunError, match="packed for CUDA"):
        Pipeline(tmp_path / "out")
    with pytest.raises(InputError, match="only CUDA can read"):
        export_folder(tmp_path / "out", tmp_path / "models", to="triton")
    export_folder(tmp_path / "out", tmp_path / "gpus", [0])
    np.savez(tmp_path / "x.npz", x0=np.ones((1, 2, 256), np.float16))
    done = python(tmp_path / "gpus/run.py", tmp_path / "x.npz", tmp_path / "y.npz", "--cpu")
    assert done.returncode == 2 and "only CUDA can read" in done.stderr


def test_the_runner_too_refuses_a_device_that_takes_no_node(parts, chain, tmp_path):
    """The Azure provider has no kernel for these operators, and connects to nothing."""
    first, *_ = export_folder(parts, tmp_path / "boards", to="boards")
    wiring = json.loads((first / "stages.json").read_text())
    wiring["stages"][0]["provider"] = "AzureExecutionProvider"
    (first / "stages.json").write_text(json.dumps(wiring))
    done = python(first / "run.py", chain.with_suffix(".inputs.npz"), tmp_path / "y.npz")
    assert done.returncode == 2 and "takes no node of part-00.onnx" in done.stderr
