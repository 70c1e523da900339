"""Published models. Five are downloaded; the others run where they have been exported:

python -m tests.models.real DIR resnet50 smollm2-kv smollm2-gqa smollm2-int4 t5-merged
ONNXSPLIT_MODELS=DIR pytest -m slow tests/end_to_end/test_real_models.py
"""

import json
import os
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from onnxsplit import OnnxSplitting, Pipeline, inspect_model, load, plan_split, split_to_folder

from ..models import real
from ..models.decoder import greedy_steps
from ..support import (
    ROOT,
    as_written,
    assert_chain_equals,
    assert_same,
    feeds_of,
    part_files,
    passes_checker,
    run_model,
    session,
)

pytestmark = pytest.mark.slow

BEST_OF_FOUR = {
    "resnet50": 1.06,
    "piper": 1.06,
    "kokoro": 1.09,
    "kokoro-int8": 1.09,
    "smollm2-kv": 1.27,
    "smollm2-gqa": 1.27,
    "minilm": 2.13,
}
LAYERS = {"smollm2-kv": 30, "smollm2-gqa": 30, "small-kv": 4, "small-gqa": 4}
DECODERS = list(LAYERS)
SLOW = ["kokoro", "kokoro-int8"]


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")

    def find(name):
        for root in (Path(os.environ.get("ONNXSPLIT_MODELS", folder)), folder):
            if (root / name / "model.inputs.npz").exists():
                return root / name / "model.onnx"
        if name not in real.DOWNLOADS:
            assert name not in os.environ.get("ONNXSPLIT_REQUIRED", "").split()
            pytest.skip(f"{name} must be exported with torch first: see this file's docstring")
        if name in SLOW and "ONNXSPLIT_MODELS" not in os.environ:
            pytest.skip(f"{name} is slow, and runs under `.ci/run decoders`")
        pytest.importorskip("huggingface_hub")
        try:
            return real.build(name, folder)
        except OSError as error:
            pytest.skip(f"{name} cannot be downloaded: {type(error).__name__}")

    yield find
    shutil.rmtree(folder)


@pytest.fixture
def out(tmp_path):
    yield tmp_path / "out"
    shutil.rmtree(tmp_path / "out", ignore_errors=True)


@pytest.mark.parametrize("n_parts", [2, 3, 4, 8])
@pytest.mark.parametrize("name", real.MODELS)
def test_it_splits_and_verifies_with_no_other_flag(cli, published, out, name, n_parts):
    path = published(name)
    status, text, _ = cli(path, "-n", n_parts, "-o", out)
    assert status == 0 and "\nVERIFIED\n" in text
    assert_chain_equals(path, out, feeds_of(path))
    # Its STFT breaks the specification, which onnx sees only where no contrib operator precedes it.
    full = name != "kokoro-int8"
    assert not passes_checker(path, full) or all(passes_checker(p, full) for p in part_files(out))


@pytest.mark.parametrize("name", real.MODELS)
def test_it_loads_on_three_devices(published, name):
    feeds = feeds_of(path := published(name))
    with load(path, ["cpu"] * 3, session_options=as_written) as pipe:
        assert_same(session(path).run(None, feeds), pipe.run(None, feeds))


@pytest.mark.parametrize(("name", "most"), BEST_OF_FOUR.items())
def test_the_best_of_four_is_near_a_quarter(published, out, name, most):
    path = published(name)
    plan = split_to_folder(path, out, 4, strategy="best", external_data="never", verify=False).plan
    whole = sum(file.stat().st_size for file in path.parent.glob("model.onnx*"))
    assert max(file.stat().st_size for file in part_files(out)) <= most * whole / 4
    assert max(map(len, plan.boundaries)) <= 16
    assert name != "minilm" or "word_embeddings" in plan.held_by


def test_resnet_is_cut_at_single_tensors(published):
    assert len(OnnxSplitting(published("resnet50")).cutting_points) == 37
    for n_parts in (2, 4):
        assert {len(names) for names in plan_split(published("resnet50"), n_parts).boundaries} == {
            1
        }


@pytest.mark.parametrize("n_parts", [2, 3, 4, 8])
@pytest.mark.parametrize("name", DECODERS)
def test_each_cache_lives_in_one_part_and_ranks_are_known(published, out, name, n_parts):
    split_to_folder(published(name), out, n_parts, verify=False)
    manifest = json.loads((out / "manifest.json").read_text())
    presents = {r["name"]: r["output"] for r in manifest["roles"]["inputs"] if r["output"]}
    assert len(presents) == 2 * LAYERS[name]
    for part in manifest["parts"]:
        read = {presents.get(port["name"]) for port in part["inputs"] if not port["shape_only"]}
        assert read - {None} == {port["name"] for port in part["outputs"]} & set(presents.values())
        assert all(port["shape"] is not None for port in part["inputs"])


@pytest.mark.parametrize("name", DECODERS)
def test_the_example_generates_the_models_tokens(published, out, name):
    generate = runpy.run_path(str(ROOT / "scripts/generate_text.py"))["generate"]
    path, prompt = published(name), [504, 3575, 282, 4649, 314]
    split_to_folder(path, out, 4, verify=False)
    expected = [int(logits[0, -1].argmax()) for _, logits in greedy_steps(path, prompt, 16, 3, 64)]
    with Pipeline(out) as pipe:
        assert list(generate(pipe, prompt, 16)) == expected


@pytest.mark.parametrize("name", ["smollm2-gqa", "small-gqa"])
def test_a_fused_decoder_is_cut_at_its_articulation_nodes(published, name):
    path = published(name)
    assert len(inspect_model(path).cut_points) >= 2 * LAYERS[name]
    plan = plan_split(path, 4)
    assert max(part.crossing_bytes for part in plan.parts) <= 150e3
    assert all(cut.articulation_point and cut.place.startswith("after") for cut in plan.cuts)


def test_slicing_is_not_offered_where_a_cap_holds_the_plan_back(published):
    plan = plan_split(published("smollm2-gqa"), max_memory=["550MB", "64GB"], speeds=[20, 1])
    assert "slice" not in str(plan)


@pytest.mark.parametrize(
    ("name", "scope"),
    [
        *((name, "layers.2") for name in DECODERS),
        ("minilm-int8", "layer.2"),
        *((name, "block.2") for name in ("t5-merged", "small-merged")),
    ],
)
def test_a_cut_after_a_scope(published, name, scope):
    assert plan_split(published(name), cut_points=[scope]).cuts[0].place == f"after {scope}"


@pytest.mark.parametrize("name", ["smollm2-int4", "small-int4"])
def test_an_int4_decoder_is_sliced_evenly(published, name):
    sizes = [part.size for part in plan_split(published(name), 8, slice=True).parts]
    assert max(sizes) <= 1.1 * np.mean(sizes)


@pytest.mark.parametrize("name", ["minilm-int8", *DECODERS])
def test_fixed_dimensions_give_static_parts(published, out, name):
    path = published(name)
    assert split_to_folder(path, out, 4, fix_dims=True, inputs=feeds_of(path)).verification.passed
    for part in json.loads((out / "manifest.json").read_text())["parts"]:
        assert {type(d) for port in part["inputs"] + part["outputs"] for d in port["shape"]} == {
            int
        }


@pytest.mark.parametrize("name", ["t5-merged", "small-merged"])
def test_a_merged_decoder_splits_in_four(published, out, name):
    path = published(name)
    split_to_folder(path, out, 4)
    shares = [file.stat().st_size / path.stat().st_size for file in part_files(out)]
    assert sum(shares) <= 1.05 and max(shares) <= 0.37
    feeds = feeds_of(path)
    for cached in (True, False):
        assert_chain_equals(path, out, feeds | {"use_cache_branch": np.array([cached])})
    with Pipeline(out) as pipe, pipe.sequence() as sequence:
        (first,) = sequence.run(["logits"], feeds)
        step = {name: value for name, value in feeds.items() if "past" not in name}
        (second,) = sequence.run(["logits"], step)
    whole = run_model(path, feeds)
    grown = {n: whole[n.replace("past_key_values", "present")] for n in feeds if ".decoder." in n}
    assert_same([whole["logits"], run_model(path, feeds | grown)["logits"]], [first, second], 1e-3)


@pytest.mark.parametrize(
    ("name", "n_parts"),
    [
        *((name, n) for name in ("minilm", "minilm-int8") for n in (4, 8)),
        *((name, 8) for name in DECODERS),
    ],
)
def test_slicing_evens_out_heavy_weights(published, out, name, n_parts):
    path, sizes = published(name), []
    for sliced in (False, True):
        options = {"slice": sliced, "verify": sliced, "external_data": "never", "force": True}
        result = split_to_folder(path, out, n_parts, **options)
        sizes.append([file.stat().st_size for file in part_files(out)])
    assert max(sizes[1]) <= 1.10 * np.mean(sizes[1]) and sum(sizes[1]) <= 1.02 * sum(sizes[0])
    assert result.verification.passed


def table_of(name):
    """Return the operators in one of the tables that onnxruntime ships."""
    text = (Path(onnxruntime.__file__).parent / "tools/mobile_helpers" / name).read_text("utf-8")
    return re.findall(r"^\|([\w.]+:\w+)", text, re.MULTILINE)


@pytest.mark.parametrize(
    ("name", "table", "most", "share"),
    [
        ("minilm", "coreml_supported_mlprogram_ops.md", 15, 0.97),
        ("kokoro", "coreml_supported_mlprogram_ops.md", 7, 0.90),
        ("piper", "nnapi_supported_ops.md", 7, 0.55),
        ("smollm2-gqa", None, None, 0.98),
    ],
)
def test_most_flops_go_to_an_accelerator(published, tmp_path, name, table, most, share):
    names = {"supported": table_of(table)} if table else {"unsupported": "GroupQueryAttention"}
    result = split_to_folder(published(name), tmp_path / "out", max_parts=most, **names)
    assert result.verification.passed and result.plan.accelerator_share >= share
    assert len(result.plan.parts) <= (most or 62)
