"""Reports, outputs and profiles appear whole and replace only their own kind; statuses are true."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnxsplit import export_folder

from ..support import normal, python, snapshot

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX links and limits")


def with_a_small_disk(*arguments):
    def cap():
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

    return python("-B", *arguments, preexec_fn=cap)


@pytest.fixture
def inputs(cli):
    np.savez("small.npz", x=normal(2, 32))
    np.savez("large.npz", x=normal(2000, 32))


def test_an_earlier_report_or_npz_is_replaced(cli, chain, parts, inputs):
    for n_parts in (2, 3):
        assert cli(chain, "-n", n_parts, "--force", "--report", "r.html")[0] == 0
        assert f"in {n_parts} parts" in Path("r.html").read_text()
    for name in ("small", "large"):
        assert cli("run", parts, "--inputs", f"{name}.npz", "-o", "y.npz")[0] == 0
    assert len(np.load("y.npz")["y"]) == 2000


@posix_only
def test_a_write_that_fails_keeps_the_earlier_file(cli, chain, parts, inputs, tmp_path):
    export_folder(parts, "gpus", [0])
    cli("run", parts, "--inputs", "small.npz", "-o", "y.npz")
    cli("inspect", chain, "--report", "r.html")
    before = snapshot(tmp_path)
    for command in (
        ["-m", "onnxsplit", "run", parts, "--inputs", "large.npz", "-o", "y.npz"],
        ["gpus/run.py", "large.npz", "y.npz", "--cpu"],
        ["-m", "onnxsplit", "demo", "-o", "new/demo", "--report", "r.html"],
    ):
        result = with_a_small_disk(*command)
        assert result.returncode == 2 and "too large" in result.stderr
        assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    "name", ["out", "out/part-00.onnx", "out/part-01.onnx.data", "out/manifest.json"]
)
@pytest.mark.parametrize("flags", [["--report"], ["--balance", "time", "--profile"]])
def test_no_report_or_profile_goes_where_the_parts_do(refused, chain, name, flags):
    if "/" in name:
        os.mkdir("out")
    assert "where the parts go" in refused(chain, "-n", 2, "-o", "out", *flags, name)


@posix_only
def test_a_model_or_its_data_is_not_replaced_under_another_name(refused, chain, parts, inputs):
    os.symlink(chain, "r.html")
    os.symlink(parts / "manifest.json", "y.npz")
    onnx.save(onnx.load(chain), "m.onnx", save_as_external_data=True, location="weights.npz")
    assert "destroy" in refused("inspect", "m.onnx", "--report", "r.html")
    assert "destroy" in refused("m.onnx", "-n", 2, "--report", "weights.npz")
    assert "Name another file" in refused("run", parts, "--inputs", "small.npz", "-o", "y.npz")


def test_the_runner_replaces_only_earlier_outputs(chain, parts, inputs, tmp_path):
    export_folder(parts, "gpus", [0])
    for _ in range(2):
        python("gpus/run.py", "small.npz", "outputs", "--cpu", check=True)
    before = snapshot(tmp_path)
    for target in (chain, "gpus/manifest.json", "gpus/gpu-0/part-00.onnx"):
        assert python("gpus/run.py", "small.npz", target, "--cpu").returncode == 2
    assert snapshot(tmp_path) == before


def test_a_split_that_is_refused_leaves_no_profile_and_no_folder(refused, chain):
    Path("out").mkdir()
    Path("out/part-00.onnx").write_text("mine")
    assert "not replaced" in refused(
        chain, "-n", 2, "-o", "out", "--balance", "time", "--profile", "p.json"
    )


def test_inputs_that_are_refused_leave_no_folder(refused, awkward):
    np.save("ids.npy", np.array([5000]))
    assert "Gather" in refused(
        awkward("tied_transpose"), "-n", 2, "--inputs", "ids.npy", "-o", "a/b/c"
    )


def test_an_error_after_the_parts_are_written_is_not_status_2(cli, chain, monkeypatch):
    def disk_full(path, page):
        raise OSError(28, "No space left on device", str(path))

    monkeypatch.setattr("onnxsplit.cli.commands.write_report", disk_full)
    status, _, error = cli(chain, "-n", 2, "-o", "out", "--report", "r.html")
    assert status == 4 and "was written" in error and cli("verify", "out")[0] == 0


def test_an_unforeseen_error_has_a_status_of_its_own(cli, chain, monkeypatch):
    monkeypatch.setattr("onnxsplit.api.split.plan_model", lambda *arguments: 1 / 0)
    status, _, error = cli(chain, "-n", 2)
    assert status == 4 and "ZeroDivisionError" in error and "Traceback" not in error
    assert "Traceback" in cli(chain, "-n", 2, "-v")[2]


@posix_only
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("merge DIR -o .", "is a folder"),
        ("merge DIR -o loop", "exists"),
        ("MODEL -n 99999999999999999999", "at most"),
        ("MODEL -n 60000000", "at most 16"),
        ("MODEL -n 2 --dim batch=99999999999999999999", "at most"),
        ("MODEL -n 2 -o loop", "not a folder"),
        ("MODEL -n 2 --report loop", "loop"),
        ("export DIR -o loop --gpus 0", "not a folder"),
        ("verify loop", "not a folder"),
        ("run DIR --inputs record.npz -o y.npz", "do not fit"),
        ("run DIR --inputs small.npz -o y.npz --threads 99999999999", "at most 4,096"),
    ],
)
def test_odd_arguments_get_a_plain_error(refused, chain, parts, inputs, line, cause):
    os.symlink("loop", "loop")
    np.savez("record.npz", x=np.zeros((2, 32), "f4,f4"))
    assert cause in refused(*({"MODEL": chain, "DIR": parts}.get(w, w) for w in line.split()))


def test_a_manifest_with_absurd_indices_is_damaged(refused, parts):
    manifest = json.loads((parts / "manifest.json").read_text())
    manifest["parts"][0]["nodes"] = "0-" + "9" * 20
    (parts / "manifest.json").write_text(json.dumps(manifest))
    assert "is damaged" in refused("verify", parts)


def test_a_result_replaces_only_a_file_of_its_own_kind(chain, parts, cli, refused):
    inputs = chain.with_suffix(".inputs.npz")
    assert "would destroy" in refused("inspect", chain, "--report", inputs)
    for _ in range(2):
        assert cli("inspect", chain, "--report", "PLAN")[0] == 0
        assert cli("run", parts, "--inputs", inputs, "-o", "outputs")[0] == 0
    assert "would destroy" in refused("run", parts, "--inputs", inputs, "-o", "PLAN")
