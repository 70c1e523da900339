"""tract, which lacks onnxruntime's own operators, judges the parts that are meant for it."""

import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnxsplit import split_to_folder

from ..models.decoder import step_feeds
from ..support import assert_same, normal, part_files, run_model, session

if "small-gqa" not in os.environ.get("ONNXSPLIT_REQUIRED", ""):
    pytest.skip("runs under `.ci/run decoders`", allow_module_level=True)

import tract

LACKING = [
    *("GroupQueryAttention", "SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization"),
]


def in_tract(path):
    return tract.onnx().load(str(path)).into_model().into_runnable()


def test_tract_runs_every_accelerator_part_of_a_decoder_that_it_refuses_whole(tmp_path):
    path = Path(os.environ["ONNXSPLIT_MODELS"], "small-gqa/model.onnx")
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
            in_tract(model)
    result = split_to_folder(path, tmp_path / "out", unsupported=LACKING, **static)
    assert result.verification.passed and result.plan.accelerator_share > 0.95
    values = dict(feeds)
    for file, part in zip(part_files(tmp_path / "out"), result.plan.parts, strict=True):
        graph = onnx.load(file, load_external_data=False).graph
        given = {port.name: np.array(values[port.name]) for port in graph.input}
        if part.cpu_only:
            values |= run_model(file, given)
        else:
            made = in_tract(file).run(list(given.values()))
            values |= {
                p.name: each.to_numpy().copy() for p, each in zip(graph.output, made, strict=True)
            }
    assert_same(run_model(path, feeds), values, 1e-4)
