"""The files of compiled code that EPContext nodes name. No such code runs here."""

import json

import onnx
import pytest

from onnxsplit import (
    InputError,
    export_folder,
    merge_folder,
    plan_split,
    split_to_folder,
    verify_folder,
)

from ..support import link, parse, saved, snapshot

CODE = {"first.bin": b"1" * 20_000, "npu/second.bin": b"2" * 30_000}


def compiled(folder, names=tuple(CODE), main=(1, 1)):
    nodes = (
        f"""y{k} = com.microsoft.EPContext<source="QNN", embed_mode=0, main_context={main[k]},
            ep_cache_context="-">(x{k})  x{k + 1} = Softmax(y{k})"""
        for k in range(2)
    )
    model = parse(
        f"""g (float[1,8] x0) => (float[1,8] x2) <float[1,8] y0, float[1,8] y1> {{
            {" ".join(nodes)} }}""",
        '"": 21, "com.microsoft": 1',
    )
    for node, name in zip(model.graph.node[::2], names, strict=True):
        node.attribute[-1].s = name.encode()
    (folder / "npu").mkdir(parents=True)
    for name, code in CODE.items():
        (folder / name).write_bytes(code)
    return saved(model, folder / "m.onnx")


@pytest.fixture
def out(tmp_path):
    split_to_folder(compiled(tmp_path / "source"), tmp_path / "out", 2)
    return tmp_path / "out"


def test_each_file_goes_with_its_part_and_is_counted_and_checksummed(out):
    manifest = json.loads((out / "manifest.json").read_text())
    assert [part["files"][1:] for part in manifest["parts"]] == [[name] for name in CODE]
    for part, (name, code) in zip(manifest["parts"], CODE.items(), strict=True):
        assert (out / name).read_bytes() == code and name in manifest["checksums"]
        assert part["size"] == len(code) + (out / part["files"][0]).stat().st_size


def test_a_cap_counts_the_code(tmp_path):
    assert len(plan_split(compiled(tmp_path / "source"), max_size="40kB").parts) == 2


@pytest.mark.parametrize("with_the_model", [True, False])
def test_other_code_fails(out, tmp_path, with_the_model):
    (out / "first.bin").write_bytes(b"0" + CODE["first.bin"][1:])
    if not with_the_model:
        (tmp_path / "source/m.onnx").unlink()
    verification = verify_folder(out)
    assert verification.failed and "'first.bin'" in str(verification)


def test_exports_and_a_merged_model_have_their_code_beside_them(out, tmp_path):
    first, second = export_folder(out, tmp_path / "gpus", [0, 1])
    assert (first / "first.bin").is_file() and (second / "npu/second.bin").is_file()
    split_to_folder(tmp_path / "source/m.onnx", tmp_path / "one", 1)
    export_folder(tmp_path / "one", tmp_path / "models", to="triton")
    (part,) = (path for path in (tmp_path / "models").rglob("*.onnx") if path.is_file())
    assert snapshot(part.parent).items() >= CODE.items()
    (tmp_path / "merged").mkdir()
    merge_folder(out, tmp_path / "merged/m.onnx")
    assert snapshot(tmp_path / "merged").items() >= CODE.items()


@pytest.mark.parametrize(
    "name", ["../private.bin", "{private}", "linked.bin", "gone.bin", "manifest.json", "a\\b.bin"]
)
def test_a_name_is_confined_to_the_models_folder(refused, tmp_path, name):
    (private := tmp_path / "private.bin").write_bytes(b"secret")
    path = compiled(tmp_path / "source", ["first.bin", name.format(private=private)])
    if name == "linked.bin":
        link(path.parent / name, private)
    assert "m.onnx" in refused(path, "-n", 2)


def test_a_file_that_two_parts_share_counts_once_and_goes_to_both_gpus(tmp_path):
    path = compiled(tmp_path / "source", ["first.bin"] * 2)
    assert split_to_folder(path, tmp_path / "out", 2, max_size="22kB").plan.size < 22_000
    for home in export_folder(tmp_path / "out", tmp_path / "gpus", [0, 1]):
        assert (home / "first.bin").read_bytes() == CODE["first.bin"]


def test_in_the_models_own_folder_the_code_stays_the_models(tmp_path):
    path = compiled(home := tmp_path / "source")
    for n_parts in (1, 2):
        split_to_folder(path, home, n_parts, force=True)
    assert snapshot(home).items() >= CODE.items() and not verify_folder(home).failed
    assert (export_folder(home, tmp_path / "gpus", [0, 1])[0] / "first.bin").is_file()
    assert not verify_folder(tmp_path / "gpus").failed
    assert len(merge_folder(home, tmp_path / "m.onnx")) == 3


def test_planning_needs_no_code_and_merging_does_not_write_over_it(out, tmp_path):
    (tmp_path / "source/first.bin").unlink()
    assert len(plan_split(tmp_path / "source/m.onnx", 2).parts) == 2
    with pytest.raises(InputError, match="compiled code"):
        merge_folder(out, tmp_path / "first.bin")


def test_a_model_in_memory_has_no_folder_to_find_them_in(tmp_path):
    with pytest.raises(InputError, match=r"'first\.bin'.*path"):
        split_to_folder(onnx.load(compiled(tmp_path / "source")), tmp_path / "out", 2)


def test_a_node_that_is_cut_off_from_its_main_context_is_noted(tmp_path):
    path = compiled(tmp_path / "source", ["first.bin", ""], main=(1, 0))
    assert "EPContext nodes of part 1" in str(plan_split(path, cut_points=["x1"]))
    assert "main node" not in " ".join(plan_split(path, cut_points=["y1"]).notes)
