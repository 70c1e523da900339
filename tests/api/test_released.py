"""What the manual shows keeps working: its names, arguments, flags and JSON keys.

A release adds to this file. Taking anything out needs an upgrade step in the changelog.
"""

import inspect
import json
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxsplit

from ..models.decoder import tiny_decoder
from ..support import (
    ROOT,
    assert_chain_equals,
    assert_same,
    custom_ops_library,
    feeds_of,
    normal,
    python,
    run_model,
)

PLAN_KEYS = {
    *("model", "size", "balance", "parts", "boundaries", "heaviest", "lower_bound", "held_by"),
    *("speedup", "input_shapes", "rewrites", "notes", "gap"),
    *("cuts", "context"),
}
PART_KEYS = {"nodes", "size", "memory", "cost", "speed", "inputs", "outputs", "crossing_bytes"}
PART_KEYS |= {"link_cost", "memory_per_token"}
PORT_KEYS = {"name", "type", "shape", "optional"}
INSPECTION_KEYS = {
    *("model", "size", "nodes", "inputs", "outputs", "cut_points", "heaviest", "most_parts"),
    "plans",
    "places",
}
CUT_POINT_KEYS = {"name", "share_before", "size"}
VERDICT_KEYS = {"passed", "failed", "checks"}
CHECK_KEYS = {"name", "status", "detail"}
BENCH_KEYS = {"latency", "throughput", "busy", "model_latency", "model_throughput"}

POSITIONAL_ARGUMENTS = {
    "plan_split": "model n_parts cut_points",
    "split_to_folder": "model folder n_parts cut_points",
    "split_onnx": "onnx_model n_parts cut_points verbose stats fLOG",
    "OnnxSplitting": "onnx_model verbose fLOG",
    "inspect_model": "model",
    "verify_folder": "folder model",
    "export_folder": "folder output gpus",
    "merge_folder": "folder output",
    "bench_folder": "folder model",
    "Pipeline": "folder devices threads",
    "SplitResult": "plan files verification",
    "Verification": "checks",
    "optimum_session": "folder devices threads",
    "load": "model devices threads",
    "run_folder": "folder inputs output",
    "compare_folders": "folder edited",
}
PLANNING_KEYWORDS = """strategy balance speeds max_size max_memory profile slice dedupe strip relay
    external_data inputs dims providers custom_ops bandwidth fill fix_dims roles unsupported
    supported max_parts estimate_for progress"""
KEYWORD_ARGUMENTS = {
    "plan_split": f"bare {PLANNING_KEYWORDS}",
    "split_onnx": f"verify {PLANNING_KEYWORDS}",
    "split_to_folder": f"force verify bare {PLANNING_KEYWORDS}",
    "export_folder": "force to max_batch allow_edited progress",
    "bench_folder": "inputs dims devices threads custom_ops ray seconds micro_batch chunk "
    "sequences max_batch progress",
    "run_folder": "boundaries devices threads micro_batch custom_ops ray progress",
    "compare_folders": "inputs dims devices custom_ops progress",
    "merge_folder": "external_data force allow_edited progress",
    "inspect_model": "balance inputs dims custom_ops roles progress",
    "verify_folder": "inputs dims providers custom_ops progress",
    "Pipeline": "micro_batch session_options custom_ops ray roles max_batch assume_independent",
    "load": "n_parts cut_points verify micro_batch session_options ray max_batch progress",
}
PIPELINE_METHODS = {
    **dict.fromkeys(["run", "arun"], "output_names input_feed run_options"),
    "submit": "feeds",
    "map": "many_feeds",
    "sequence": "states chunk logits_to_keep",
    **dict.fromkeys(
        """close end_profiling get_input_epdevices get_input_memory_infos get_inputs get_modelmeta
        get_output_memory_infos get_outputs get_overridable_initializers get_profiling_start_time_ns
        get_provider_graph_assignment_info get_provider_options get_providers get_session_options
        get_tuning_results""".split(),  # noqa: SIM905
        "",
    ),
}
SEQUENCE_METHODS = {
    **dict.fromkeys(["run", "arun", "submit"], "output_names input_feed run_options"),
    "rewind": "length",
    "reset": "",
}


def has(thing, names):
    return all(hasattr(thing, name) for name in names)


@pytest.fixture
def planning(tmp_path):
    return {
        "strategy": "best",
        "balance": "time",
        "speeds": [1, 3],
        "max_size": "1MB",
        "max_memory": [10**6, "2 MiB"],
        "profile": tmp_path / "profile.json",
        "slice": True,
        "dedupe": True,
        "strip": True,
        "relay": True,
        "external_data": "never",
        "inputs": None,
        "dims": {"batch": 2},
        "providers": ["cpu"],
        "custom_ops": [],
    }


@pytest.mark.parametrize(("name", "arguments"), POSITIONAL_ARGUMENTS.items())
def test_arguments_keep_their_places(name, arguments):
    parameters = inspect.signature(getattr(onnxsplit, name)).parameters.values()
    in_order = [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
    assert name in onnxsplit.__all__ and in_order[: len(arguments.split())] == arguments.split()


@pytest.mark.parametrize(("name", "arguments"), KEYWORD_ARGUMENTS.items())
def test_keyword_arguments_keep_their_names(name, arguments):
    assert inspect.signature(getattr(onnxsplit, name)).parameters.keys() >= set(arguments.split())


def test_the_types_of_results_can_be_imported():
    names = """Benchmark CachedSequence Check ComparedPart Comparison CutPoint Inspection Plan
        PlannedCut PlannedPart Port Role Roles"""
    assert all(inspect.isclass(getattr(onnxsplit, name)) for name in names.split())


def test_methods_keep_their_names_and_arguments(tmp_path):
    onnxsplit.split_to_folder(tiny_decoder(), tmp_path / "out", 2, verify=False)
    with onnxsplit.Pipeline(tmp_path / "out") as pipe, pipe.sequence() as sequence:
        for holder, methods in (pipe, PIPELINE_METHODS), (sequence, SEQUENCE_METHODS):
            for name, arguments in methods.items():
                parameters = list(inspect.signature(getattr(holder, name)).parameters)
                assert parameters[: len(arguments.split())] == arguments.split()


@pytest.mark.parametrize(
    ("name", "built_in"),
    [
        ("InputError", ValueError),
        ("InputTypeError", TypeError),
        ("InfeasibleError", RuntimeError),
        ("DeviceError", RuntimeError),
        ("RunError", RuntimeError),
        ("VerificationError", RuntimeError),
    ],
)
def test_errors(name, built_in):
    assert {built_in, onnxsplit.OnnxSplitError} <= set(getattr(onnxsplit, name).__mro__)


def test_planning(chain, planning):
    plan = onnxsplit.plan_split(model=chain, n_parts=2, cut_points=None, **planning)
    assert (
        isinstance(plan, onnxsplit.Plan) and has(plan, PLAN_KEYS) and has(plan.parts[0], PART_KEYS)
    )
    assert (plan.balance, plan.parts[1].speed, plan.input_shapes) == ("time", 3, {"x": (2, 32)})
    assert plan.to_dict().keys() >= PLAN_KEYS and plan.to_dict()["parts"][0].keys() >= PART_KEYS
    assert "in 2 parts" in str(plan) and "<svg" in plan._repr_html_()
    assert "a verdict" in plan.to_html(verification="a verdict") and "<svg" in plan.to_html()
    named = onnxsplit.plan_split(chain, None, ["tanh_3", ["tanh_13"]], inputs=feeds_of(chain))
    assert named.boundaries == (("tanh_3",), ("tanh_13",))
    assert isinstance(onnxsplit.demo_model(), onnx.ModelProto) and onnxsplit.__version__


def test_splitting_to_a_folder(chain, parts, planning):
    result = onnxsplit.split_to_folder(
        model=chain, folder=parts, n_parts=2, cut_points=None, force=True, verify=True, **planning
    )
    assert isinstance(result, onnxsplit.SplitResult) and isinstance(result.plan, onnxsplit.Plan)
    assert [path.name for path in result.files] == ["part-00.onnx", "part-01.onnx", "manifest.json"]
    assert isinstance(result.verification, onnxsplit.Verification)
    assert result.verification and result.verification.passed and not result.verification.failed
    manifest = json.loads(result.files[-1].read_text())
    assert manifest.keys() >= {
        *("format", "format_version", "source", "relay", "inputs", "outputs", "roles"),
        *("rewrites", "parts", "extra_files"),
    }
    assert manifest["rewrites"][0].keys() >= {"kind", "summary", "target", "cuts", "types"}
    part = manifest["parts"][1]
    assert part.keys() >= {"files", "size", "inputs", "outputs", "nodes", "weights", "device"}
    assert part["inputs"][0].keys() >= PORT_KEYS | {"from_part", "shape_only"}
    assert manifest.keys() >= {"editable", "checksums"} and part.keys() >= {"lean", "prepack"}
    assert has(result.plan.cuts[0], ["articulation_point", "place"])


def test_splitting_in_memory(chain, planning):
    lines = []
    parts, stats = onnxsplit.split_onnx(
        onnx_model=chain, n_parts=2, verbose=1, stats=True, fLOG=lines.append, **planning
    )
    assert len(parts) == 2 and lines and isinstance(stats["split"], onnxsplit.OnnxSplitting)
    assert stats.keys() >= {"split", "segments", "cutting_points", "extremities", "split_points"}
    assert stats["segments"][0].keys() >= {"size", "nodes", "involved"}
    splitting = onnxsplit.OnnxSplitting(onnx_model=chain, verbose=0, fLOG=None)
    segment = splitting.segments[0]
    assert isinstance(segment, onnxsplit.OnnxSegment)
    assert has(segment, ["begin", "end", "size", "involved", "nodes"])
    assert splitting.split_segment(n_parts=None, cut_points=splitting.cutting_points[:1])[1] == 1
    assert len(splitting.make_onnx(extremities=splitting.split_segment(n_parts=3))) == 3


def test_inspecting(chain):
    found = onnxsplit.inspect_model(
        model=chain, balance="flops", inputs=None, dims={"batch": 2}, custom_ops=None
    )
    assert has(found, INSPECTION_KEYS) and found.to_dict().keys() >= INSPECTION_KEYS
    name, share_before, size = found.cut_points[0]
    assert has(found.cut_points[0], CUT_POINT_KEYS) and (size, 0 < share_before < 1) == (256, True)
    assert name in found.to_text(every_cut=True) and name in str(found) and name in found.to_html()
    assert list(found.plans) == [1, 2, 3, 4, 6, 8] and has(found.inputs[0], PORT_KEYS)


def test_calls_on_a_folder(chain, parts, tmp_path):
    workload = {"inputs": feeds_of(chain), "dims": None, "custom_ops": None}
    verification = onnxsplit.verify_folder(folder=parts, model=chain, providers="cpu", **workload)
    assert [(c.name, c.status) for c in verification.checks] == [
        ("contents", "passed"),
        ("cpu", "passed"),
    ]
    assert has(verification.checks[0], CHECK_KEYS) and str(verification).startswith("VERIFIED\n")
    out, whole = tmp_path / "gpus", tmp_path / "whole.onnx"
    exported = onnxsplit.export_folder(folder=parts, output=out, gpus=[0, 1], force=True)
    assert exported == [out / "gpu-0", out / "gpu-1"]
    wiring = json.loads((out / "gpu-1/stages.json").read_text())
    assert wiring.keys() >= {"parts", "model_outputs", "stages"}
    stage_keys = {"part", "file", "provider", "provider_options", "inputs", "outputs"}
    assert wiring["stages"][0].keys() >= stage_keys
    merged = onnxsplit.merge_folder(folder=parts, output=whole, external_data="never", force=True)
    assert merged == [whole]
    placement = {"devices": ["cpu"], "threads": 1, "ray": None}
    found = onnxsplit.bench_folder(folder=parts, model=chain, seconds=0, **placement, **workload)
    assert has(found, BENCH_KEYS) and len(found.busy) == 4


def test_a_pipeline(chain, parts):
    feeds, devices = feeds_of(chain), ["cpu", ("CPUExecutionProvider", {})]
    pipe = onnxsplit.Pipeline(folder=parts, devices=devices, threads=1, custom_ops=None, ray=None)
    with pipe:
        assert has(pipe.get_inputs()[0], PORT_KEYS) and pipe.get_outputs()[0].name == "y"
        future = pipe.submit(feeds=feeds)
        assert isinstance(future, Future)
        ran, mapped = pipe.run(output_names=["y"], input_feed=feeds), pipe.map(many_feeds=[feeds])
        for outputs in (ran, future.result(), *mapped):
            assert_same([run_model(chain, feeds)["y"]], outputs, 1e-5)
    pipe.close()


def test_a_sequence(tmp_path):
    onnxsplit.split_to_folder(tiny_decoder(), tmp_path / "out", 2, verify=False)
    step = {"output_names": ["present_0"], "input_feed": {"input_ids": np.int64([[1]])}}
    with onnxsplit.Pipeline(tmp_path / "out") as pipe, pipe.sequence() as sequence:
        assert [sequence.run(**step)[0].shape[2] for _ in range(2)] == [1, 2]
        sequence.reset()
        assert sequence.run(**step)[0].shape[2] == 1


@pytest.fixture
def command(cli, chain, parts):
    """Run a line that must succeed, and give its stdout."""
    library = custom_ops_library()
    paths = {"MODEL": chain, "DIR": parts, "NPZ": chain.with_suffix(".inputs.npz"), "LIB": library}

    def run(line):
        status, out, error = cli(*(paths.get(word, word) for word in line.split()))
        assert status == 0, error
        return out

    return run


def plan_of(command, flags):
    return json.loads(command(f"MODEL {flags} --dry-run --json"))


def sizes_of(plan, key="size"):
    return [part[key] for part in plan["parts"]]


def test_the_flags_that_say_how_many_parts(command):
    assert len(plan_of(command, "-n 3")["parts"]) == 3
    cuts = plan_of(command, "--cut tanh_3 --cut tanh_13")["boundaries"]
    assert cuts == [["tanh_3"], ["tanh_13"]]
    assert 10_000 < max(sizes_of(plan_of(command, "--max-size 20kB"))) <= 20_000
    assert 10_000 < max(sizes_of(plan_of(command, "--max-memory 20kB"), "memory")) <= 20_000
    first, second = sizes_of(plan_of(command, "--max-memory 30kB,30kB --fill"))
    assert first > 2 * second
    first, second = sizes_of(plan_of(command, "--speeds 1,3"))
    assert second > 2 * first
    parts = plan_of(command, "--unsupported Tanh --max-parts 3")["parts"]
    assert len(parts) <= 3 and {"Tanh"} == {op for part in parts for op in part["forced_by"]}
    assert len(plan_of(command, "--supported MatMul")["parts"]) > 3


def test_the_flags_that_say_what_to_balance(command):
    plan = plan_of(
        command, "-n 2 --balance flops --bandwidth 1GB/s --dim batch=5 --strategy single"
    )
    assert (plan["balance"], plan["input_shapes"]) == ("flops", {"x": [5, 32]})
    assert all(sizes_of(plan, "link_cost")) and len(plan["boundaries"][0]) == 1
    timed = plan_of(command, "-n 2 --balance time --profile p.json")
    assert timed["balance"] == "time" and json.loads(Path("p.json").read_text())["seconds"]
    assert min(sizes_of(plan_of(command, "-n 2 --estimate-for cuda"), "memory")) > 500e6
    assert "x" in plan_of(command, "-n 2 --inputs NPZ --custom-ops LIB")["input_shapes"]


def test_the_flags_that_say_what_to_write(command, chain):
    def manifest(flags):
        command(f"MODEL {flags} -o a --force")
        assert_chain_equals(chain, Path("a"), feeds, 1e-5)
        return json.loads(Path("a/manifest.json").read_text())

    feeds = {"x": normal(2, 32)}
    assert command("MODEL -n 2 -q") == "" and Path("plain_chain.parts/part-01.onnx").exists()
    assert manifest("-n 3 --relay")["relay"] and not manifest("-n 2 --no-verify")["checksums"]
    assert manifest("-n 2 --verify --providers cpu --bare")["checksums"]
    assert manifest("-n 2 --external-data always")["parts"][0]["files"][1] == "part-00.onnx.data"
    assert manifest("-n 2 --fix-dims --dim batch=2")["inputs"][0]["shape"] == [2, 32]
    rewrites = manifest("-n 12 --slice --dedupe --strip")["rewrites"]
    assert {each["kind"] for each in rewrites} == {"slice", "dedupe", "strip"}


@pytest.mark.parametrize("line", ["MODEL -n 2 --dry-run", "demo -o a", "inspect MODEL"])
def test_a_report_draws_the_plan(command, line):
    command(f"{line} --report r.html")
    assert "<svg" in Path("r.html").read_text("utf-8")


def test_the_flags_that_say_more(cli, chain):
    assert "chose 2 parts" in cli(chain, "-n", 2, "--dry-run", "-v")[2]
    assert "choose cuts" in "".join(cli(chain, "-n", 2, "--dry-run", "--timings")[1:])


@pytest.mark.parametrize(
    "line",
    [
        "export DIR -o a --gpus 0,cuda:1 --force",
        "export DIR -o a --to boards --allow-edited",
        "export-shards MODEL -o a --gpus 0,1",
    ],
)
@pytest.mark.filterwarnings("ignore:NOT VERIFIED")
def test_an_export_runs_alone(command, chain, line):
    command(line)
    python("a/run.py", chain.with_suffix(".inputs.npz"), "y.npz", "--cpu", check=True)
    assert_same(run_model(chain, feeds_of(chain)), dict(np.load("y.npz")), 1e-5)


def test_the_other_commands_on_a_folder(command, chain):
    expected = run_model(chain, feeds_of(chain))
    for flags in (
        "--devices cpu --threads 1 --custom-ops LIB",
        "--threads 1,1,1,1 --micro-batch 1",
    ):
        command(f"run DIR --inputs NPZ --output y.npz {flags}")
        assert_same(expected, dict(np.load("y.npz")), 1e-5)
    command("run DIR --inputs NPZ --boundaries fed")
    assert_same(feeds_of(chain), dict(np.load(next(Path("fed/part-00").iterdir()))))
    command("merge DIR -o m.onnx --external-data always --force")
    assert_same(expected, run_model("m.onnx", feeds_of(chain)))
    command("export DIR -o models --to triton")
    assert Path("m.onnx.data").exists() and Path("models/ensemble/config.pbtxt").exists()


@pytest.mark.parametrize(
    "line", ["run --ray auto", "bench --ray auto", "bench --ray auto --micro-batch 1 --chunk 2"]
)
def test_flags_that_need_a_cluster_are_known(refused, line):
    """The folder is missing, so nothing is attached to."""
    files = ["--inputs", "in.npz", *(["-o", "y.npz"] if line.startswith("run") else [])]
    assert "is not a folder" in refused(*line.split(), "gone", *files)


def test_json_keys(command):
    split = json.loads(command("MODEL -n 2 --json"))
    assert split.keys() >= PLAN_KEYS | {"files", "verification"}
    assert split["parts"][0].keys() >= PART_KEYS
    line = "verify DIR --model MODEL --providers cpu --dim batch=2 --custom-ops LIB --json"
    for verdict in (split["verification"], json.loads(command(line))):
        assert verdict.keys() >= VERDICT_KEYS and verdict["checks"][0].keys() >= CHECK_KEYS
    found = json.loads(command("inspect MODEL --inputs NPZ --json"))
    assert found.keys() >= INSPECTION_KEYS and found["plans"]["2"].keys() >= PLAN_KEYS
    assert (
        found["cut_points"][0].keys() >= CUT_POINT_KEYS and found["inputs"][0].keys() >= PORT_KEYS
    )
    line = "bench DIR --model MODEL --dim batch=2 --devices cpu --threads 1 --custom-ops LIB --json"
    assert json.loads(command(line)).keys() >= BENCH_KEYS


def test_a_profile_keeps_its_keys(chain, tmp_path):
    seconds = {node.output[0]: 1 for node in onnx.load(chain).graph.node}
    profile = {"format": "onnxsplit-profile", "format_version": 1, "device": "cpu"}
    (tmp_path / "p.json").write_text(json.dumps(profile | {"seconds": seconds}))
    assert onnxsplit.plan_split(chain, 2, balance="time", profile=tmp_path / "p.json").heaviest == 8


def test_the_example_script_exports_for_each_gpu(chain, tmp_path):
    def script(*flags):
        arguments = [chain, "--gpus", "0,1", "--output", tmp_path / "out", *flags]
        return python(ROOT / "scripts/export_gpu_shards.py", *arguments, cwd=tmp_path)

    assert "VERIFIED" in script().stdout.splitlines() and (tmp_path / "out/gpu-1/run.py").exists()
    assert "cannot fit" in script("--force", "--max-memory", "1MB").stderr
    assert (script().returncode, script("--force").returncode) == (2, 0)
