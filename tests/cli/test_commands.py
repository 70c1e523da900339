"""The commands, as a user sees them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnxsplit import __version__

from ..support import assert_same, feeds_of, parse, part_files, python, run_model, saved


def test_a_split_ends_with_a_table_and_a_verdict(cli, chain):
    status, out, error = cli(chain, "-n", 4)
    assert (status, error) == (0, "")
    for text in ("25.0%", "tanh_", "lower bound", "\nVERIFIED\n", "bit-identical", "cuda"):
        assert text in out
    assert len(part_files("plain_chain.parts")) == 4


def test_json_is_all_that_stdout_holds(cli, chain):
    result = json.loads(cli(chain, "-n", 2, "--json", "-v", "--timings")[1])
    assert len(result["parts"]) == 2 and result["verification"]["passed"]
    assert all(Path(name).is_file() for name in result["files"])
    assert result["parts"][0]["outputs"] == result["boundaries"][0]


def test_a_dry_run_writes_nothing_and_quiet_prints_nothing(cli, chain, tmp_path):
    assert "NOT VERIFIED" in cli(chain, "-n", 2, "--dry-run")[1]
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
    assert cli(chain, "-n", 2, "-q") == (0, "", "")


def test_cuts_are_named_in_any_order_and_may_hold_commas(cli, awkward):
    cuts = ["--cut", 'say "hi", x=1', "--cut", "a/b"]
    result = json.loads(cli(awkward("odd_names"), *cuts, "--json")[1])
    assert result["boundaries"] == [["a/b"], ['say "hi", x=1']]


@pytest.mark.parametrize(
    ("name", "mode", "count"),
    [
        ("plain_chain", "auto", 0),
        ("plain_chain", "always", 2),
        ("external_one_file", "auto", 2),
        ("external_one_file", "never", 0),
    ],
)
def test_external_data_follows_the_source_unless_told(cli, awkward, name, mode, count):
    cli(awkward(name), "-n", 2, "-o", "out", "--external-data", mode)
    assert len(list(Path("out").glob("part-0?.onnx.data"))) == count
    assert all(onnx.load(path).graph.initializer[0].raw_data for path in part_files("out"))


def test_dims_set_the_shapes_and_may_be_shortened(cli, awkward):
    result = json.loads(
        cli(awkward("shared_mask"), "-n", 2, "--dim", "batch=3, len=7", "--json")[1]
    )
    assert result["input_shapes"] == {"x": [3, 7, 32], "mask": [3, 7]}
    assert result["parts"][0]["crossing_bytes"] == 3 * 7 * 33 * 4


def test_inspect_lists_cut_points_weights_and_plans(cli, awkward):
    path = awkward("tied_transpose")
    found = json.loads(cli("inspect", path, "--json")[1])
    assert next(iter(found["heaviest"])) == "table" and len(found["plans"]["4"]["parts"]) == 4
    text = cli("inspect", path, "-v")[1]
    assert found["cut_points"] and all(point["name"] in text for point in found["cut_points"])


def test_the_demo_can_be_run_twice_and_verified(cli):
    assert [cli("demo")[0], cli("demo")[0], cli("verify", "demo.parts")[0]] == [0, 0, 0]


def test_the_demo_replaces_no_other_parts(refused, parts):
    assert "--force" in refused("demo", "-o", parts)


@pytest.mark.parametrize("name", ["string_labels", "odd_names"])
def test_run_writes_outputs_that_need_no_pickle(cli, awkward, name):
    path = awkward(name)
    cli(path, "-n", 3, "-o", "out")
    assert cli("run", "out", "--inputs", path.with_suffix(".inputs.npz"), "-o", "y.npz")[0] == 0
    outputs = {
        k: v.astype(object) if v.dtype.kind == "U" else v for k, v in np.load("y.npz").items()
    }
    assert_same(run_model(path, feeds_of(path)), outputs, 1e-5)


@pytest.mark.slow
def test_bench_reports_the_pipeline_beside_the_model(cli, parts):
    found = json.loads(cli("bench", parts, "--threads", 1, "--json")[1])
    assert min(found[key] for key in ("latency", "throughput", "model_latency")) > 0
    assert len(found["busy"]) == 4 and all(0 < share <= 1 for share in found["busy"])


def test_merge_replaces_a_file_only_with_force(cli, refused, chain, parts):
    assert cli("merge", parts, "-o", "whole.onnx", "--external-data", "always")[0] == 0
    assert_same(run_model(chain, feeds_of(chain)), run_model("whole.onnx", feeds_of(chain)))
    assert "--force" in refused("merge", parts, "-o", "whole.onnx")
    assert "one of the parts" in refused("merge", parts, "-o", parts / "part-00.onnx", "--force")
    assert cli("merge", parts, "-o", "whole.onnx", "--force")[0] == 0
    assert onnx.load("whole.onnx").graph == onnx.load(chain).graph


def test_timings_name_each_phase_and_the_hash_cache(cli, awkward):
    error = cli(awkward("duplicate_initializers"), "-n", 2, "--dedupe", "--timings")[2]
    assert all(word in error for word in ("read", "rewrite", "write", "MB", "6 tensors hashed"))


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_help_imports_neither_onnx_nor_onnxruntime(flag):
    result = python("-X", "importtime", "-m", "onnxsplit", flag)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "argparse" in imported and not imported & {"onnx", "onnxruntime", "numpy"}
    assert (
        result.returncode == 0 and ("inspect" if flag == "--help" else __version__) in result.stdout
    )


def test_bytes_do_not_depend_on_the_hash_seed(awkward, tmp_path):
    path, written = awkward("kv_cache"), []
    for seed in "12":
        arguments = [
            path,
            "-n",
            5,
            "--relay",
            "--strip",
            "--dedupe",
            "--slice",
            "-o",
            tmp_path / seed,
        ]
        python("-m", "onnxsplit", *arguments, env=os.environ | {"PYTHONHASHSEED": seed}, check=True)
        written.append([file.read_bytes() for file in sorted((tmp_path / seed).iterdir())])
    assert written[0] == written[1]


def test_progress_bars_appear_on_terminals_only(cli, chain, monkeypatch):
    monkeypatch.setattr("onnxsplit.cli.console._BAR_DELAY_SECONDS", 0)
    assert cli(chain, "-n", 2, "-o", "a")[2] == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "write:" in cli(chain, "-n", 2, "-o", "b")[2]


def test_common_flags_may_stand_anywhere(cli, parts):
    for arguments in (["-q", "verify", parts], ["verify", "-q", parts], ["verify", parts, "-q"]):
        assert cli(*arguments) == (0, "", "")


def test_timings_show_the_peak_memory(cli, chain):
    assert " MB" in cli(chain, "-n", 2, "--dry-run", "--timings")[2]


def test_a_reader_that_has_gone_is_no_error(chain):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "onnxsplit", "inspect", chain]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, timeout=300)
    os.close(writing)
    assert (done.returncode, done.stderr) == (0, b"")


def test_timing_a_model_that_refuses_its_inputs_leaves_no_trace(refused, tmp_path, monkeypatch):
    model = parse(
        "g (float[N] x) => (float[2] y) { a = Neg(x)  y = Reshape(a, s) }", s=np.int64([2])
    )
    np.save("x.npy", np.ones(3, np.float32))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    arguments = ["-n", 2, "--balance", "time", "--inputs", "x.npy"]
    assert "--inputs that the model accepts" in refused(saved(model, "m.onnx"), *arguments)
