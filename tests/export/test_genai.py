"""The config for onnxruntime-genai. `end_to_end/test_deploy.py` runs it in that program."""

import json

import numpy as np
import onnx
import pytest

from onnxsplit import plan_split, split_to_folder, verify_folder

from ..models.decoder import fused_decoder, tiny_decoder
from ..support import default_session, parse, run_parts, saved


def genai_folder(folder, model=None, kind="llama", encoding="utf-8", **settings):
    folder.mkdir()
    saved(model or fused_decoder(), folder / "decoder.onnx")
    (folder / "another.onnx").write_bytes(b"not the one that the config names")
    decoder = {"filename": "decoder.onnx", "session_options": {"log_id": "modèle"}} | settings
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


@pytest.mark.slow
def test_the_planner_keeps_to_cuts_that_no_cache_crosses(tmp_path):
    def crossing(plan):
        return {name for boundary in plan.boundaries for name in boundary if "present" in name}

    folder = genai_folder(tmp_path / "m", tiny_decoder())
    free = (plan_split(folder, n_parts, bare=True) for n_parts in range(2, 20))
    n_parts = len(next(filter(crossing, free)).parts)
    plan = plan_split(folder, n_parts)
    assert len(plan.parts) == n_parts and not crossing(plan)


def test_what_genai_does_by_the_models_type_is_refused_or_noted(refused, tmp_path):
    assert "'gpt2' model in parts" in refused(genai_folder(tmp_path / "a", kind="gpt2"), "-n", 2)
    assert "4,096 tokens" in plan_split(genai_folder(tmp_path / "b", kind="phi3"), 2).notes[-1]


def on(provider):
    return {"session_options": {"provider_options": [{provider: {}}]}}


WINDOWED = {"sliding_window": {"window_size": 8, "slide_inputs": False}}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (on("webgpu"), "names 'webgpu'"),
        (on("DML"), "names 'DML'"),
        (on("cuda") | WINDOWED, "windowed caches on CUDA"),
        (on("cuda"), None),
        (WINDOWED, None),
    ],
)
def test_what_genai_does_not_do_for_parts_is_noted(tmp_path, settings, words):
    notes = plan_split(genai_folder(tmp_path / "m", **settings), 2).notes
    assert [words in note for note in notes if "genai" in note] == ([True] if words else [])


@pytest.mark.parametrize("settings", [{}, {"adapter_filename": "a.onnx_adapter"}])
def test_a_model_that_takes_adapters_gets_no_folder_for_genai(refused, tmp_path, settings):
    model = fused_decoder()
    if not settings:
        model.graph.input.append(onnx.helper.make_tensor_value_info("w2", 1, [32, 96]))
    folder = genai_folder(tmp_path / "m", model, **settings)
    assert "Pipeline applies them" in refused(folder, "-n", 2)
    split_to_folder(folder / "decoder.onnx", tmp_path / "out", 2, verify=False)
    assert not (tmp_path / "out/genai_config.json").exists()


@pytest.mark.parametrize(
    ("kind", "context", "capped"),
    [
        ("phi3", 131072, 4096),
        ("phi3", 2048, 2048),
        ("phi3small", 9000, 8192),
        ("llama", 9000, 9000),
    ],
)
def test_the_context_ends_where_genai_would_treat_the_model_anew(tmp_path, kind, context, capped):
    path = genai_folder(tmp_path / "m", kind=kind) / "genai_config.json"
    config = json.loads(path.read_bytes())
    config["model"]["context_length"] = config["search"]["max_length"] = context
    path.write_text(json.dumps(config))
    split_to_folder(path.parent, tmp_path / "out", 2, verify=False)
    config = json.loads((tmp_path / "out/genai_config.json").read_bytes())
    assert config["model"]["context_length"] == config["search"]["max_length"] == capped


def test_a_config_that_no_longer_chains_the_parts_fails(tmp_path):
    split_to_folder(genai_folder(tmp_path / "m"), tmp_path / "out", 3, verify=False)
    path = tmp_path / "out/genai_config.json"
    for text in (path.read_bytes().replace(b"part-01.onnx", b"part-02.onnx"), b"[]"):
        path.write_bytes(text)
        assert "does not chain these parts" in str(verify_folder(tmp_path / "out"))


def decoder_config(folder):
    return json.loads((folder / "genai_config.json").read_bytes())["model"]["decoder"]


@pytest.mark.parametrize("slides", [False, True])
def test_a_window_stays_in_the_config_only_if_the_inputs_slide(tmp_path, slides):
    window = {"window_size": 8, "slide_inputs": slides}
    split_to_folder(genai_folder(tmp_path / "m", sliding_window=window), tmp_path / "out", 2)
    assert ("sliding_window" in decoder_config(tmp_path / "out")) == slides


def test_positions_on_three_axes_get_a_stage_before_the_parts(tmp_path):
    model = parse(
        """g (int64[b,s] input_ids, int64[3,b,s] position_ids) => (float[3,b,s,8] logits) {
            e = Gather(table, input_ids)  p = Gather(places, position_ids)  logits = Add(e, p) }""",
        table=(20, 8),
        places=(200, 8),
    )
    result = split_to_folder(genai_folder(tmp_path / "m", model), out := tmp_path / "out", 2)
    decoder, plain = decoder_config(out), np.int64([[4, 5], [0, 1]])
    first = next(iter(decoder["pipeline"][0].values()))
    made = run_parts([out / first["filename"]], {decoder["inputs"]["position_ids"]: plain})
    assert made["position_ids"].tolist() == [plain.tolist()] * 3
    assert "not for images" in result.plan.notes[-1] and verify_folder(out).passed
    split_to_folder(tmp_path / "m", out, 2, verify=False, force=True)
    doubling = onnx.load(out / "positions.onnx")
    doubling.graph.node[0].op_type = "Tile"
    doubling.graph.initializer[0].int64_data[2] = 2
    for content in (b"junk", doubling.SerializeToString()):
        (out / "positions.onnx").write_bytes(content)
        assert verify_folder(out).failed and "positions.onnx" in str(verify_folder(out))


@pytest.mark.parametrize(("name", "relay"), [("decoder.onnx", True), ("variant.onnx", False)])
def test_a_named_file_is_split_without_a_config_that_cannot_describe_it(tmp_path, name, relay):
    folder = genai_folder(tmp_path / "m")
    saved(fused_decoder(), folder / "variant.onnx")
    result = split_to_folder(folder / name, tmp_path / "out", 2, relay=relay, verify=False)
    assert "'genai_config.json' is not copied" in result.plan.notes[-1]
    assert not (tmp_path / "out/genai_config.json").exists()
