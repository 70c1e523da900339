"""Nothing of the user's is replaced, and nothing damaged is run."""

import json
import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnxsplit import (
    InputError,
    Pipeline,
    export_folder,
    run_folder,
    split_to_folder,
    verify_folder,
)

from ..export.test_gpus import runner
from ..support import normal, parse, saved, snapshot


def products(seed=0):
    body = " ".join(f"x{k + 1} = MatMul(x{k}, w{k})" for k in range(4))
    weights = {f"w{k}": normal(32, 32, seed=seed + k) for k in range(4)}
    return parse(f"g (float[b,32] x0) => (float[b,32] x4) {{ {body} }}", **weights)


@pytest.fixture(autouse=True)
def work(cli):
    """A model, its two parts and three samples, in the folder where `cli` runs."""
    split_to_folder(saved(products(), Path("m.onnx")), "p", 2)
    Path("samples").mkdir()
    for number in range(3):
        np.savez(f"samples/{number}.npz", x0=normal(2, 32, seed=number))


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("index.html", "m.onnx -n 2 --dry-run --report index.html"),
        ("index.html", "inspect m.onnx --report index.html"),
        ("train.npz", "run p --inputs samples/0.npz -o train.npz"),
        ("labels/1.npz", "run p --inputs samples -o labels"),
        ("b/part-01/1.npz", "run p --inputs samples --boundaries b"),
        ("b/part-07/mine.npz", "run p --inputs samples --boundaries b"),
    ],
)
def test_only_a_file_that_shows_it_is_ours_is_replaced_without_force(cli, refused, name, line):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    with open(name, "wb") as file:
        np.savez(file, labels=[1]) if name.endswith("npz") else file.write(b"<!doctype html>")
    before = snapshot(".")
    assert "--force" in refused(*line.split()) and snapshot(".") == before
    assert cli(*line.split(), "--force")[0] == 0 and snapshot(".").get(name) != before[name]
    status, out, _ = cli(*line.split())
    assert status == 0 and "Nothing was written" not in out


@pytest.mark.parametrize("target", ["m.onnx", "samples/0.npz", "p/part-00.onnx"])
def test_force_replaces_nothing_that_is_read(refused, target):
    refused("run", "p", "--inputs", "samples/0.npz", "-o", target, "--force")


@pytest.mark.parametrize(
    ("inputs", "outputs", "name"),
    [("samples/0.npz", "train.npz", "train.npz"), ("samples", "labels", "labels/1.npz")],
)
def test_the_runner_asks_for_force_too(inputs, outputs, name):
    export_folder("p", "boards", to="boards")
    Path("labels").mkdir()
    np.savez(name, labels=[1])
    line = [Path("boards").absolute(), Path(inputs).absolute(), Path(outputs).absolute()]
    assert "--force" in runner(*line).stderr and np.load(name).files == ["labels"]
    assert runner(*line, "--force").returncode == runner(*line).returncode == 0
    assert np.load(name).files == ["x4"]


def test_boundaries_keep_this_splits_samples_and_no_others():
    split_to_folder("m.onnx", "four", 4)
    run_folder("four", "samples", boundaries="b")
    split_to_folder("m.onnx", "p", 2, verify=False, force=True)
    for number in (0, 1):
        run_folder("p", f"samples/{number}.npz", boundaries="b")
        assert verify_folder("p")  # which records the checksums
    assert list(snapshot("b")) == [f"part-0{part}/{n}.npz" for part in (0, 1) for n in (0, 1)]
    assert sorted(os.listdir("b")) == ["part-00", "part-01"]


@pytest.mark.parametrize("damage", ["a hole", "a hole at the start", "another fine-tune"])
@pytest.mark.parametrize("external_data", ["never", "always"])
def test_a_damaged_part_does_not_run(refused, damage, external_data):
    for model, folder in (products(), "p"), (products(seed=9), "other"):
        split_to_folder(model, folder, 2, external_data=external_data, force=True)
    path = Path("p", "part-01.onnx" + ".data" * (external_data == "always"))
    if damage == "another fine-tune":
        shutil.copy(Path("other", path.name), path)
    else:
        with path.open("r+b") as file:
            file.seek(1000 if damage == "a hole" else 0)
            file.write(bytes(1000))
    with pytest.raises(InputError, match=f"'{path.name}' does not match its checksum"):
        Pipeline("p")
    for flags in ([], ["--micro-batch", 1]):
        assert "checksum" in refused("run", "p", "--inputs", "samples", "-o", "y", *flags)


@pytest.mark.parametrize("name", ["part-01.onnx", "part-01.onnx.data"])
@pytest.mark.filterwarnings("ignore:NOT VERIFIED")
def test_another_size_alone_makes_no_conversion(name):
    (other := products(seed=9)).producer_version = "2.10.0"
    for model, folder in (products(), "p"), (other, "other"):
        split_to_folder(model, folder, 2, external_data="always", force=True)
    Path("p", name).write_bytes(
        Path("other", name).read_bytes() + bytes(512 * name.endswith("data"))
    )
    with pytest.raises(InputError, match="does not match its checksum"):
        Pipeline("p")


def test_force_spares_the_models_data_and_other_folders_of_the_boundaries(cli, refused):
    onnx.save(products(), "e.onnx", save_as_external_data=True, location="e.data")
    split_to_folder("e.onnx", "p", 2, force=True)
    assert "destroy" in refused("run", "p", "--inputs", "samples/0.npz", "-o", "e.data", "--force")
    shutil.copytree("samples", "b/part-time")
    assert cli("run", "p", "--inputs", "samples", "--boundaries", "b", "--force")[0] == 0
    assert snapshot("b/part-time") == snapshot("samples")


def test_a_part_that_was_changed_on_purpose_runs_from_an_export_that_allows_it():
    split_to_folder(products(seed=9), "other", 2)
    shutil.copy("other/part-01.onnx", "p")
    with pytest.warns(UserWarning, match="NOT VERIFIED"):
        export_folder("p", "boards", to="boards", allow_edited=True)
    assert run_folder("boards", "samples/0.npz")["x4"].shape == (2, 32)
    with Path("boards/board-1/part-01.onnx").open("r+b") as file:
        file.seek(1000)
        file.write(bytes(1000))
    with pytest.raises(InputError, match="checksum"):
        Pipeline("boards")


def test_a_boards_runner_is_verified_and_its_wiring_may_be_edited(cli):
    export_folder("p", "boards", to="boards")
    for name, status in ("stages.json", 0), ("run.py", 1):
        with Path("boards/board-0", name).open("a") as file:
            file.write("\n")
        assert cli("verify", "boards", "--model", "m.onnx")[0] == status


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"name"', '"nmae"', "'name' is missing or misspelt"),
        ('"provider_options"', '"options"', "'provider_options' is missing or misspelt"),
        ('"lean"', '"threads": 2, "lean"', "'threads' is unknown"),
        ('"provider_options": {}', '"provider_options": []', "an object"),
    ],
)
def test_a_mistyped_wiring_is_named(old, new, cause):
    first, _ = export_folder("p", Path("boards").absolute(), to="boards")
    path = first / "stages.json"
    path.write_text(json.dumps(json.loads(path.read_text())).replace(old, new))
    said = runner(first, Path("samples/0.npz").absolute(), first / "y.npz").stderr
    assert "stages.json" in said and cause in said


@pytest.mark.skipif(os.name == "nt", reason="these are the names and the shell of POSIX")
class TestNames:
    def test_a_printed_command_is_quoted(self, cli):
        out = cli("export", "p", "--to", "triton", "-o", "R&D; it's $HOME")[1]
        assert shlex.split(out.rpartition("Run it with: ")[2])[-1] == "R&D; it's $HOME"

    def test_a_merged_models_name_must_be_utf_8(self, refused):
        assert "not UTF-8" in refused("merge", "p", "-o", os.fsdecode(b"caf\xe9.onnx"))
