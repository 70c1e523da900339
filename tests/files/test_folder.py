"""A folder in, a loadable folder out."""

import json
import os
import shutil
from pathlib import Path

import pytest

from onnxsplit import (
    export_folder,
    inspect_model,
    merge_folder,
    plan_split,
    split_to_folder,
    verify_folder,
)

from ..support import link, snapshot

COMPANIONS = {
    name: name.encode()
    for name in ("tokenizer.json", "merges.txt", "spiece.model", "chat_template.jinja", "LICENSE")
}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def beside_the_parts(folder):
    files = snapshot(folder).items()
    return {name: data for name, data in files if not name.startswith(("part-", "manifest"))}


@pytest.fixture
def home(chain, tmp_path):
    return write(tmp_path / "tiny-1.5B", COMPANIONS | {"model.onnx": chain.read_bytes()})


def test_the_tokenizer_and_configs_come_along_and_other_weights_do_not(cli, home):
    write(home, dict.fromkeys(["model.safetensors", "pytorch_model.bin", "._model.onnx"], b"x"))
    status, out, _ = cli(home.name, "-n", 2)
    assert status == 0 and "\nVERIFIED\n" in out
    assert beside_the_parts("tiny-1.5B.parts") == COMPANIONS
    assert verify_folder("tiny-1.5B.parts", home).passed


def test_a_bare_file_is_split_alone_and_all_calls_take_a_folder(home, tmp_path):
    split_to_folder(home / "model.onnx", tmp_path / "out", 2, bare=True)
    assert beside_the_parts(tmp_path / "out") == {}
    assert str(plan_split(home, 2)) == str(plan_split(home / "model.onnx", 2))
    assert str(inspect_model(home)) == str(inspect_model(home / "model.onnx"))


@pytest.mark.parametrize("name", ["onnx/model_q4.onnx", "onnx/decoder/model.onnx", "other.onnx"])
def test_one_file_of_several_takes_the_repositorys_companions(cli, chain, home, name):
    write(home, {name: chain.read_bytes()})
    assert cli(home / name, "-n", 2, "-o", "out")[0] == cli("verify", "out")[0] == 0
    assert beside_the_parts("out") == COMPANIONS
    assert cli(home / name, "-n", 2, "-o", "out", "--force", "--bare")[0] == 0
    assert beside_the_parts("out") == {}


def test_a_file_in_no_repository_takes_nothing(chain, tmp_path):
    write(chain.parent, {"config.json": b'{"password": 1}', "notes.txt": b"mine"})
    split_to_folder(chain, tmp_path / "out", 2)
    assert beside_the_parts(tmp_path / "out") == {}


PRIVATE = [
    *("credentials.json", "hf_token.txt", "secrets.yaml", "aws_config.json", "api_tokens.json"),
    *("tokens.txt", "config.yaml", "README.md", "tokenizer_key.json", "vocab.json.bak"),
    *("01_raw/config.json", "email_templates/offer.txt", "tokenizer/password.txt", "a.onnx.json"),
    "tokenizer/config.json",
]


@pytest.mark.parametrize("given", ["", "runs/best/model.onnx"])
@pytest.mark.parametrize("config", [b'{"architecture": "arm", "key": 1}', b'{ // ours\n"key": 1}'])
def test_a_projects_own_files_stay_behind_and_are_named(home, tmp_path, given, config):
    write(home, dict.fromkeys(PRIVATE, b"mine") | {"config.json": config})
    (home / "runs/best").mkdir(parents=True)
    (home / "model.onnx").rename(home / "runs/best/model.onnx")
    plan = split_to_folder(home / given, out := tmp_path / "out", 2).plan
    assert beside_the_parts(out) == COMPANIONS and all(name in str(plan) for name in COMPANIONS)
    left = str(plan).rpartition("Left behind")[2]
    assert "Left behind" not in plan.to_html()
    named = [name if "tokenizer/" in name else "".join(name.partition("/")[:2]) for name in PRIVATE]
    assert all(repr(n) in left for n in [*named, "config.json"])
    assert "model.onnx" not in left and "runs" not in left


def test_a_file_that_a_config_names_comes_along(home, tmp_path):
    settings = {"vocab_file": "/old/words.bin", "auto_map": {"AutoTokenizer": ["own.Words", None]}}
    modules = [{"path": ""}, {"path": "2_Dense"}, {"path": "../source"}]
    configs = {"tokenizer_config.json": settings, "modules.json": modules}
    files = {name: json.dumps(content).encode() for name, content in configs.items()}
    files |= dict.fromkeys(["words.bin", "own.py", "2_Dense/config.json"], b"{}")
    write(home, files | {"other.py": b""})
    split_to_folder(home, tmp_path / "out", 2)
    assert beside_the_parts(tmp_path / "out") == COMPANIONS | files


def test_a_voices_json_belongs_to_it_in_any_folder(chain, tmp_path):
    own = {f"{chain.name}.json": b"{}"}
    write(chain.parent, own | {"other.onnx.json": b"{}"})
    for given in (chain, chain.parent):
        split_to_folder(given, tmp_path / "out", 2, force=True)
        assert beside_the_parts(tmp_path / "out") == own


def test_a_diffusers_component_takes_its_own_config(chain, tmp_path):
    config = {"config.json": b'{"_class_name": "UNet2DConditionModel"}'}
    write(tmp_path / "sd/unet", config | {"model.onnx": chain.read_bytes()})
    write(tmp_path / "sd", {"model_index.json": b"{}", "tokenizer/vocab.json": b"{}"})
    split_to_folder(tmp_path / "sd/unet/model.onnx", tmp_path / "out", 2)
    assert beside_the_parts(tmp_path / "out") == config


@pytest.mark.skipif(os.name == "nt", reason="files have no such modes there")
def test_what_was_private_stays_private(home, tmp_path):
    def modes(folder, pattern):
        return {path.stat().st_mode & 0o777 for path in (tmp_path / folder).rglob(pattern)}

    for name, mode in ("model.onnx", 0o600), ("tokenizer.json", 0o600), ("merges.txt", 0o664):
        (home / name).chmod(mode)
    split_to_folder(home, tmp_path / "out", 2)
    export_folder(tmp_path / "out", tmp_path / "more/boards", to="boards")
    merge_folder(tmp_path / "out", tmp_path / "more/whole.onnx")
    assert modes("out", "tokenizer.json") == modes("out", "*.onnx") == {0o600}
    assert modes("more", "*.onnx") == {0o600} and modes("out", "merges.txt") == {0o664}


def test_no_manifest_has_an_absolute_path_and_no_export_has_any(home, tmp_path):
    split_to_folder(home, tmp_path / "out", 2)
    export_folder(tmp_path / "out", tmp_path / "boards", to="boards")
    sources = [
        json.loads((tmp_path / name / "manifest.json").read_bytes())["source"]
        for name in ("out", "boards")
    ]
    assert sources == ["../tiny-1.5B/model.onnx", None]
    assert verify_folder(tmp_path / "out") and verify_folder(tmp_path / "boards", home)


@pytest.mark.parametrize("inside", ["srv/models/m", "srv/snapshots/m"])
def test_a_folder_named_blobs_is_no_cache(chain, tmp_path, inside):
    write(tmp_path, {"srv/blobs/key": b"secret", f"{inside}/model.onnx": chain.read_bytes()})
    link(tmp_path / inside / "vocab.txt", "../../blobs/key")
    split_to_folder(tmp_path / inside, tmp_path / "out", 2)
    assert beside_the_parts(tmp_path / "out") == {}


def test_a_model_with_its_own_vocabulary_takes_no_other_tokenizer(chain, home, tmp_path):
    write(home, {"reranker/model.onnx": chain.read_bytes(), "reranker/vocab.txt": b"own"})
    (home / "model.onnx").unlink()
    split_to_folder(home, tmp_path / "out", 2)
    names = beside_the_parts(tmp_path / "out").keys()
    assert names == {"vocab.txt", "LICENSE", "chat_template.jinja"}


def test_earlier_outputs_hide_only_their_own_files(home, tmp_path):
    write(home, {"tokenizer/vocab.json": b"far", "onnx/tokenizer/merges.txt": b"near"})
    model = (home / "model.onnx").rename(home / "onnx/model.onnx")
    split_to_folder(model, home, 2)
    split_to_folder(home, home / "parts", 2)
    merge_folder(home / "parts", home / "parts/merged.onnx")
    split_to_folder(home, tmp_path / "out", 2)
    assert {"tokenizer/vocab.json", "tokenizer/merges.txt"} < snapshot(tmp_path / "out").keys()


def test_a_files_parts_may_go_into_its_own_folder(home):
    for n_parts in (3, 2):
        split_to_folder(home / "model.onnx", home, n_parts, force=True)
    assert beside_the_parts(home).items() >= COMPANIONS.items() and verify_folder(home).passed


def test_modules_come_along_and_what_is_left_out_is_named(cli, home):
    modules = {"1_Pooling/config.json": b"mean", "tokenizer/vocab.txt": b"words"}
    write(home, modules | {"runs/args.json": b"{}", "2_Dense/model.safetensors": b"x"})
    write(home, {"train.json": b"{}", "vocab.json": b"{}"})
    status, out, _ = cli(home, "-n", 2, "-o", "out")
    assert beside_the_parts("out").keys() == {*COMPANIONS, *modules, "vocab.json"}
    assert status == 0 and all(name in out for name in ("'train.json'", "'runs/'", "'2_Dense/"))


@pytest.mark.skipif(os.name == "nt", reason="no name has a backslash there")
def test_a_backslash_from_a_windows_zip_is_a_subfolder(cli, home):
    write(home, {"1_Pooling\\config.json": b"mean", "a\\..\\..\\up.json": b"x"})
    status, out, _ = cli(home, "-n", 2, "-o", "out")
    assert status == cli("verify", "out")[0] == 0 and "up.json'" in out
    assert beside_the_parts("out") == COMPANIONS | {"1_Pooling/config.json": b"mean"}


def test_parts_beside_a_model_in_a_subfolder_do_not_hide_it(cli, home):
    (home / "onnx").mkdir()
    (home / "model.onnx").rename(home / "onnx/model.onnx")
    assert cli(home, "-n", 2, "-o", home / "onnx")[0] == cli(home, "-n", 3, "-o", "again")[0] == 0
    assert beside_the_parts("again") == COMPANIONS


def test_companions_may_be_edited_but_not_lost(home, tmp_path):
    split_to_folder(home, tmp_path / "out", 2)
    write(tmp_path / "out", {"tokenizer.json": b"tuned"})
    assert verify_folder(tmp_path / "out").passed
    (tmp_path / "out/tokenizer.json").unlink()
    assert "'tokenizer.json' is missing" in str(verify_folder(tmp_path / "out"))


def test_a_folder_that_moved_with_its_parts_is_found(awkward, home, tmp_path):
    (tmp_path / "a").mkdir()
    split_to_folder(home.rename(tmp_path / "a/tiny"), tmp_path / "a/out", 2)
    shutil.copy(awkward("unet_skips"), (tmp_path / "a").rename(tmp_path / "b") / "model.onnx")
    assert verify_folder(tmp_path / "b/out").passed


def test_force_replaces_the_companions_too(home, tmp_path):
    split_to_folder(home, tmp_path / "out", 3)
    (home / "merges.txt").unlink()
    split_to_folder(home, tmp_path / "out", 2, force=True)
    assert beside_the_parts(tmp_path / "out").keys() == COMPANIONS.keys() - {"merges.txt"}


def test_a_folder_is_never_written_over_itself(refused, home):
    assert "is not replaced" in refused(home, "-n", 2, "-o", home, "--force")
    assert "destroy" in refused(home, "-n", 2, "--report", home / "tokenizer.json")
    Path("out").mkdir()
    assert "destroy" in refused(home, "-n", 2, "-o", "out", "--report", "out/tokenizer.json")


def test_earlier_parts_inside_the_folder_are_not_models(cli, home, monkeypatch):
    write(home, {"onnx/config.json": b"near", "config.json": b"far"})
    (home / "model.onnx").rename(home / "onnx/model.onnx")
    monkeypatch.chdir(home)
    assert cli(".", "-n", 2)[0] == cli(".", "-n", 3, "--force")[0] == 0
    assert beside_the_parts("tiny-1.5B.parts") == COMPANIONS | {"config.json": b"near"}


def test_several_models_are_listed(refused, home):
    shutil.copy(home / "model.onnx", home / "model_q4.onnx")
    assert "'model.onnx', 'model_q4.onnx'" in refused(home, "-n", 2)


def test_no_model_and_parts_are_told_apart(refused, home, parts):
    (home / "model.onnx").unlink()
    assert "no .onnx file" in refused(home, "-n", 2)
    assert "parts already" in refused(parts, "-n", 2)


def test_another_programs_manifest_is_left_out_with_a_note(home, tmp_path):
    write(home, {"manifest.json": b"{}"})
    assert "Left behind: 'manifest.json'" in str(split_to_folder(home, tmp_path / "out", 2).plan)


def test_a_hubs_snapshot_is_copied_out_of_its_blobs(awkward, cli, tmp_path):
    source = awkward("external_one_file")
    cache, files = tmp_path / "models--a--b", snapshot(source.parent)
    revision = cache / "snapshots/abc"
    (revision / "onnx").mkdir(parents=True)
    named = {f"onnx/{name}": data for name, data in files.items()} | COMPANIONS
    for blob, (name, content) in enumerate(named.items()):
        write(cache, {f"blobs/{blob}": content})
        link(revision / name, Path("../" * (2 + name.count("/")), f"blobs/{blob}"))
    assert split_to_folder(cache, tmp_path / "out", 2).verification.passed
    assert cli(revision, "-n", 2)[0] == 0
    shutil.rmtree(cache)
    assert beside_the_parts("out") == beside_the_parts("b.parts") == COMPANIONS


@pytest.mark.parametrize("is_model_shared", [False, True])
def test_blobs_may_be_shared_within_a_cache(awkward, cli, refused, tmp_path, is_model_shared):
    source, repository = awkward("external_one_file"), tmp_path / "hub/models--a--b"
    files = {name: data for name, data in snapshot(source.parent).items() if ".npz" not in name}
    revision, blobs = repository / "snapshots/abc", repository / "blobs"
    write(tmp_path / "hub/blobs", {".huggingface-shared-blobs": b"1"})
    for folder in (revision, blobs):
        folder.mkdir(parents=True)
    for blob, (name, content) in enumerate((files | COMPANIONS).items()):
        if name == source.name and not is_model_shared:
            write(blobs, {str(blob): content})
        else:
            write(tmp_path / "hub/blobs", {f"{blob:02}/hash": content})
            link(blobs / str(blob), f"../../blobs/{blob:02}/hash")
        link(revision / name, f"../../blobs/{blob}")
    for given in (revision, revision / source.name):
        status, out, _ = cli(given, "-n", 2, "-o", "out", "--force")
        assert status == 0 and "\nVERIFIED\n" in out and beside_the_parts("out") == COMPANIONS
    (data,) = files.keys() - {source.name}
    (revision / data).unlink()
    link(revision / data, source.parent / data)
    assert data in refused(revision / source.name, "-n", 2)


def test_a_link_that_leads_elsewhere_is_not_followed(cli, refused, chain, home, tmp_path):
    write(tmp_path, {"private/key.json": b"secret"})
    link(home / "vocab.json", tmp_path / "private/key.json")
    link(home / "added_tokens.json", "gone.json")
    link(home / "more", tmp_path / "private")
    status, out, _ = cli(home, "-n", 2, "-o", "out")
    assert status == 0 and "'vocab.json' is not" in out and "'added_tokens.json' is not" in out
    assert beside_the_parts("out") == COMPANIONS
    (home / "model.onnx").unlink()
    link(home / "model.onnx", chain)
    assert "outside the folder" in refused(home, "-n", 2)


@pytest.mark.parametrize(
    ("model", "fault"),
    [
        ({"decoder": {"filename": "../source/plain_chain.onnx"}}, "outside the folder"),
        ({"decoder": {"filename": "gone.onnx"}}, "no such file"),
        ({"decoder": {"filename": 3}}, "model.decoder.filename"),
        ({"decoder": {"pipeline": [{}]}}, "a pipeline already"),
        ({"decoder": {"filename": "model.onnx"}, "vision": {"filename": "v.onnx"}}, "'v.onnx'"),
        ([], "model.decoder.filename"),
    ],
)
def test_a_genai_config_must_name_one_model_in_its_folder(refused, home, model, fault):
    write(home, {"genai_config.json": json.dumps({"model": model}).encode()})
    assert fault in refused(home, "-n", 2)


@pytest.mark.parametrize("content", [b"", b'{"model": ', b"\xff\xfe\xfd"])
def test_a_genai_config_that_is_no_json_is_named(refused, home, content):
    assert "is not JSON" in refused(write(home, {"genai_config.json": content}), "-n", 2)
