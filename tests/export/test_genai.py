"""The config for onnxruntime-genai. `end_to_end/test_servers.py` runs it in that program."""

import json

import pytest

from onnxsplit import plan_split, split_to_folder, verify_folder

from ..models.decoder import fused_decoder, tiny_decoder
from ..support import default_session, saved


def genai_folder(folder, model=None, kind="llama", encoding="utf-8"):
    folder.mkdir()
    saved(model or fused_decoder(), folder / "decoder.onnx")
    (folder / "another.onnx").write_bytes(b"not the one that the config names")
    decoder = {"filename": "decoder.onnx", "session_options": {"log_id": "modèle"}}
    config = {"model": {"type": kind, "decoder": decoder}, "search": {"top_k": 7}}
    (folder / "genai_config.json").write_text(json.dumps(config, ensure_ascii=False), encoding)
    return folder


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_config_lists_the_parts_and_keeps_the_rest(tmp_path, encoding):
    out = tmp_path / "out"
    split_to_folder(genai_folder(tmp_path / "m", encoding=encoding), out, 3)
    config = json.loads((out / "genai_config.json").read_text("utf-8"))
    (stages,) = config["model"]["decoder"].pop("pipeline")
    assert config == {
        "model": {"type": "decoder-pipeline", "decoder": {"session_options": {"log_id": "modèle"}}},
        "search": {"top_k": 7},
    }
    assert [stage["filename"] for stage in stages.values()] == [f"part-0{k}.onnx" for k in range(3)]
    for stage in stages.values():
        part = default_session(out / stage["filename"])
        assert stage["inputs"] == [port.name for port in part.get_inputs()]
        assert stage["outputs"] == [port.name for port in part.get_outputs()]


def test_tuning_the_config_is_no_damage(tmp_path):
    split_to_folder(genai_folder(tmp_path / "m"), tmp_path / "out", 2)
    path = tmp_path / "out/genai_config.json"
    path.write_bytes(path.read_bytes().replace(b'"top_k": 7', b'"top_k": 50'))
    assert b'"top_k": 50' in path.read_bytes() and verify_folder(tmp_path / "out").passed


@pytest.mark.parametrize("flags", ["--relay", "--relay --dry-run", "--fix-dims --dim batch=1"])
def test_options_that_genai_cannot_run_are_refused(refused, tmp_path, flags):
    error = refused(genai_folder(tmp_path / "m"), "-n", 2, *flags.split())
    assert "onnxruntime-genai cannot" in error and flags.split()[0] in error


def test_a_cache_may_not_cross_a_cut(cli, refused, tmp_path):
    folder = genai_folder(tmp_path / "m", tiny_decoder())
    assert "'present_1'" in refused(folder, "--cut", "present_1")
    assert cli(folder / "decoder.onnx", "--cut", "present_1")[0] == 0


def test_what_genai_does_by_the_models_type_is_refused_or_noted(refused, tmp_path):
    assert "'gpt2' model in parts" in refused(genai_folder(tmp_path / "a", kind="gpt2"), "-n", 2)
    assert "4,096 tokens" in plan_split(genai_folder(tmp_path / "b", kind="phi3"), 2).notes[-1]
