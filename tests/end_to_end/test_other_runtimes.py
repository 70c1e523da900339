"""The parts in OpenVINO, tract and onnxruntime-web, and the manual's page on quantising.

They run under `.ci/run runtimes`, which keeps OpenVINO off the network.
"""

import json
import os
import subprocess
import threading
from functools import cache, partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnxsplit import compare_folders, demo_model, split_to_folder

from ..models.awkward import CASES
from ..models.decoder import step_feeds
from ..support import (
    ROOT,
    assert_same,
    feeds_of,
    normal,
    part_files,
    run_model,
    run_parts,
    session,
)
from ..test_docs import blocks, follow

if "ONNXSPLIT_NODE_MODULES" not in os.environ:
    pytest.skip("runs under `.ci/run runtimes`", allow_module_level=True)

import tract

MODELS = Path(os.environ["ONNXSPLIT_MODELS"])
REFUSED_WHOLE = {
    "openvino": """function_in_branch local_functions optional_value scan_body sparse_initializer
        string_labels tree_ensemble_zipmap unknown_rank""",
    "tract": """contrib_ops function_in_branch input_as_output local_functions nested_control_flow
        optional_value qdq_contrib_int16 sequence_value sparse_initializer stale_value_info
        string_labels tree_ensemble_zipmap unet_skips unknown_rank""",
}
ABORTS_WHOLE = {("tract", "empty_optional_names")}
EXCEPTIONS = {
    ("openvino", "sequence_value", 2): "Sequence",
    ("tract", "late_shape", 2): "TDim",
    ("tract", "late_shape", 4): "TDim",
}
"""The manual lists these."""
LACKING = [
    *("GroupQueryAttention", "SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization"),
]


def ports_of(path):
    graph = onnx.load(path, load_external_data=False).graph
    weights = {weight.name for weight in graph.initializer}
    return [p.name for p in graph.input if p.name not in weights], [p.name for p in graph.output]


def in_tract(path, values, restating=False):
    (inputs, outputs), model = ports_of(path), tract.onnx().load(str(path))
    for place, port in enumerate(session(path).get_inputs() if restating else ()):
        element = {"tensor(float)": "f32", "tensor(int64)": "i64"}[port.type]
        model.set_input_fact(place, ",".join([*map(str, port.shape), element]))
    runnable = model.into_model().into_runnable()
    made = runnable.run([np.array(values[name]) for name in inputs])
    return {name: each.to_numpy().copy() for name, each in zip(outputs, made, strict=True)}


@cache
def openvino_core():
    import openvino

    return openvino.Core()


def in_openvino(path, values):
    inputs, outputs = ports_of(path)
    model = openvino_core().compile_model(str(path), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    made = model({port: np.array(values[min(port.names & {*inputs})]) for port in model.inputs})
    return {name: np.array(made[place]) for place, name in enumerate(outputs)}


RUNTIMES = {"openvino": in_openvino, "tract": in_tract}
REFUSALS = (RuntimeError, ValueError, tract.TractError)


def assert_parts_agree(run, path, out, n_parts, **options):
    values = feeds_of(path)
    split_to_folder(path, out, n_parts, verify=False, force=True, **options)
    for part in part_files(out):
        values |= run(part, values)
    is_coarse = path.stem in ("fp16", "qdq_contrib_int16")  # one step of the latter is 2.4e-4
    assert_same(whole_in(run, path), values, 5e-3 if is_coarse else 1e-4)


@cache
def whole_in(run, path):
    return run(path, feeds_of(path))


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("name", [*CASES, "minilm"])
def test_parts_load_and_agree_wherever_the_model_does(awkward, tmp_path, runtime, name):
    if (runtime, name) in ABORTS_WHOLE:
        pytest.skip("the whole model ends the process")
    path, run = awkward(name) if name in CASES else MODELS / name / "model.onnx", RUNTIMES[runtime]
    if name in REFUSED_WHOLE[runtime].split():
        with pytest.raises(REFUSALS):
            whole_in(run, path)
        return
    for n_parts in (2, 4):
        if message := EXCEPTIONS.get((runtime, name, n_parts)):
            with pytest.raises(REFUSALS, match=message):
                assert_parts_agree(run, path, tmp_path / "out", n_parts)
        else:
            assert_parts_agree(run, path, tmp_path / "out", n_parts)


def test_the_manuals_ways_round_tracts_refusals(awkward, tmp_path):
    path, out = awkward("shared_mask"), tmp_path / "out"
    with pytest.raises(tract.TractError, match="without a determined fact"):
        assert_parts_agree(in_tract, path, out, 4, relay=True)
    assert_parts_agree(partial(in_tract, restating=True), path, out, 4, relay=True)
    path = awkward("late_shape")
    assert_parts_agree(in_tract, path, out, 4, fix_dims=True, inputs=feeds_of(path))


def test_tract_runs_every_accelerator_part_of_a_decoder_that_it_refuses_whole(tmp_path):
    path = MODELS / "small-gqa/model.onnx"
    whole = session(path)
    feeds = step_feeds(whole, [5, 17, 3], 4)
    pasts = [port for port in whole.get_inputs() if port.name not in feeds]
    config = json.loads(path.with_name("genai_config.json").read_text())
    head_size = config["model"]["decoder"]["head_size"]
    feeds |= {p.name: normal(1, p.shape[1], 4, head_size, seed=k) for k, p in enumerate(pasts)}
    static = {"fix_dims": True, "inputs": feeds}
    split_to_folder(path, tmp_path / "whole", 1, verify=False, **static)
    for model in (path, *part_files(tmp_path / "whole")):
        with pytest.raises(tract.TractError):
            in_tract(model, feeds)
    result = split_to_folder(path, tmp_path / "out", unsupported=LACKING, **static)
    assert result.verification.passed and result.plan.accelerator_share > 0.95
    values = dict(feeds)
    for file, part in zip(part_files(tmp_path / "out"), result.plan.parts, strict=True):
        values |= run_parts([file], values) if part.cpu_only else in_tract(file, values)
    assert_same(run_model(path, feeds), values, 1e-4)


@pytest.mark.parametrize("external_data", ["never", "always"])
def test_the_manuals_javascript_runs_the_parts(tmp_path, external_data):
    split_to_folder(demo_model(), tmp_path / "parts", 3, verify=False, external_data=external_data)
    (loop,) = blocks(ROOT / "docs/other-runtimes.rst", "javascript")
    call = """
        const ids = (values) => new ort.Tensor("int64", BigInt64Array.from(values), [1, 3]);
        const feeds = { input_ids: ids([5n, 17n, 3n]), attention_mask: ids([1n, 1n, 1n]) };
        const { logits } = await runParts(process.argv[2], feeds);
        console.log(JSON.stringify([...logits.data]));"""
    (tmp_path / "run.mjs").write_text(loop + call)
    (tmp_path / "node_modules").symlink_to(os.environ["ONNXSPLIT_NODE_MODULES"])
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            command = ["node", tmp_path / "run.mjs", f"http://127.0.0.1:{server.server_port}/parts"]
            printed = subprocess.check_output(command, timeout=120)
        finally:
            server.shutdown()
    ids = np.array([[5, 17, 3]])
    expected = run_model(demo_model(), {"input_ids": ids, "attention_mask": np.ones_like(ids)})
    assert_same(expected["logits"].ravel(), np.float32(json.loads(printed)), 1e-4)


def test_the_page_on_quantising_runs_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("parts").mkdir()
    Path("parts/manifest.json").touch()  # as the tutorial leaves the folder
    printed = follow(ROOT / "docs/quantise.rst")
    assert printed.count("Worst: part") == 2
    found = compare_folders("float", "int8", inputs="samples")
    assert [part.alone > 0 for part in found.parts] == [False, False, True, True]
    assert found.worst in (2, 3) and found.error_db > 10
    assert Path("minilm-int8.onnx").stat().st_size < 82e6
    feeds = dict(np.load("samples/1.npz"))
    assert_same(run_model("minilm-int8.onnx", feeds), run_parts(Path("int8"), feeds))


def test_the_tutorial_runs_as_written_and_prints_what_it_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = ROOT / "docs/tutorial.rst"
    printed, shown = follow(page), blocks(page, "text")
    assert shown and [text for text in shown if text not in printed] == []
