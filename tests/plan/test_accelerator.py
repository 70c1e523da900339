"""Cutting around the operators that an accelerator lacks."""

import itertools
import json
import random
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnxsplit import (
    InfeasibleError,
    InputError,
    Pipeline,
    export_folder,
    plan_split,
    split_onnx,
    split_to_folder,
    verify_folder,
)
from onnxsplit.run.placement import one_for_each_part

from ..support import assert_same, normal, parse, part_files, python, run_model, saved, session


def row(*steps):
    """A number is a product with that many columns, and a name an operator on one tensor."""
    lines, weights, width = [], {}, 256
    for k, step in enumerate(steps):
        if isinstance(step, int):
            weights[f"w{k}"], width = (width, step), step
        call = f"MatMul(x{k}, w{k})" if isinstance(step, int) else f"{step}(x{k})"
        lines.append(f'["/block.{k // 2}/inner/n{k}"] x{k + 1} = {call}')
    ports = f"(float[n,256] x0) => (float[n,{width}] x{len(steps)})"
    return parse(f"g {ports} {{ {' '.join(lines)} }}", **weights)


LAYERS = row(256, "Erf", 256, "Softmax", 256)


def sides(plan):
    return [",".join(part.forced_by) or "+" for part in plan.parts]


def operators_in(path):
    return {node.op_type for node in onnx.load(path).graph.node}


def test_the_table_the_report_the_json_and_the_manifest_say_whose_each_part_is(cli, tmp_path):
    path = saved(LAYERS, tmp_path / "m.onnx")
    status, out, _ = cli(path, "--unsupported", "Erf,Softmax", "--report", "r.html")
    assert status == 0 and "\nVERIFIED\n" in out
    for text in (out, Path("r.html").read_text("utf-8")):
        assert "CPU: Softmax" in text and "runs 99.0% of the FLOPs, in 3 parts" in text
    printed = json.loads(cli(path, "--unsupported", "Erf,Softmax", "--dry-run", "--json")[1])
    for record in (printed, json.loads(Path("m.parts/manifest.json").read_text())):
        assert [part["cpu_only"] for part in record["parts"]] == [False, True, False, True, False]
        assert record["parts"][1]["forced_by"] == ["Erf"]
        assert record["accelerator_share"] == pytest.approx(0.99, abs=1e-3)


@pytest.mark.parametrize(
    "names",
    [
        *({"unsupported": name} for name in ("Erf", "ai.onnx:Erf", "ai.onnx::Erf", "ai.onnx.Erf")),
        *({"unsupported": [name]} for name in ("/block.0/inner/n1", "x2")),
        {"unsupported": " Erf , LSTM,com.microsoft:Gelu,"},
        {"supported": ["MatMul", "ai.onnx:Softmax"]},
        {"supported": "MatMul,Softmax,Erf", "unsupported": "x2"},
    ],
)
def test_ways_to_name_a_node(names):
    assert sides(plan_split(LAYERS, **names)) == ["+", "Erf", "+"]


def test_a_domain_tells_operators_apart_and_a_scope_means_all_of_that_name():
    assert sides(plan_split(LAYERS, unsupported="com.microsoft:Gelu")) == ["+"]
    assert sides(plan_split(LAYERS, unsupported="block.1")) == ["+", "MatMul,Softmax", "+"]
    assert plan_split(LAYERS, unsupported="inner").accelerator_share == 0


def test_a_file_as_people_save_it(cli, refused, tmp_path):
    path, names = saved(LAYERS, tmp_path / "m.onnx"), tmp_path / "not, here.txt"
    names.write_bytes(b"\xef\xbb\xbf# from the compiler\r\nErf \r\n\r\n")
    status, out, _ = cli(path, "--unsupported", f"@{names}", "--unsupported", "x4", "--dry-run")
    assert status == 0 and "in 5 parts" in out
    assert len(split_onnx(LAYERS, unsupported=[f"@{names}"])) == 3
    names.write_text("Erf", "utf-16")
    assert "not UTF-8" in refused(path, "--supported", f"@{names}")
    assert "gone.txt" in refused(path, "--supported", "@gone.txt")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--unsupported Softmx", "Did you mean 'Softmax'"),
        ("--unsupported erf", "Did you mean 'Erf'"),
        ("--unsupported /block.0/inner/m1", "'/block.0/inner/n1'"),
        ("--supported Matmul,Erf", "Did you mean 'MatMul'"),
        ("--max-parts 3", "--unsupported or --supported"),
        ("--unsupported Erf --max-parts 0", "at least 1"),
        ("--unsupported Erf --max-parts 2 -n 3", "-n asks for more than --max-parts"),
        ("--unsupported Erf --cut x1", "Leave out --cut"),
    ],
)
def test_what_is_refused(refused, tmp_path, flags, words):
    assert words in refused(saved(LAYERS, tmp_path / "m.onnx"), *flags.split())


def test_a_slip_in_a_table_that_does_not_matter_is_only_noted():
    plan = plan_split(LAYERS, supported="MatMul,Erf,Softmax,ai.onnx:Argmax")
    assert sides(plan) == ["+"] and "Did you mean 'ArgMax'" in plan.notes[0]


def test_light_islands_go_back_until_they_hold_one_percent():
    model = row(2048, 256, *["Erf", "Neg"] * 12, "Erf", 2048)
    plan = plan_split(model, unsupported="Erf")
    there = plan_split(model, unsupported="Erf", max_parts=3).accelerator_share
    assert sides(plan) == ["+", "Erf", "+"] and plan.accelerator_share == there
    for width, n_parts in [(1024, 2), (256, 3)]:  # a Neg at the start holds 0.2% or 0.8%
        assert len(plan_split(row("Neg", "Erf", width, 256), unsupported="Erf").parts) == n_parts
    heavier = row(256, *["Erf", "Neg"] * 6, "Erf", 256)  # each Neg holds 0.7%
    assert len(plan_split(heavier, unsupported="Erf").parts) == 13


@pytest.mark.parametrize(
    ("most", "expected"),
    [(4, "Erf + Erf +"), (3, "Erf + Erf"), (2, "Erf +"), (1, "Erf")],
)
def test_fewer_parts_keep_the_heaviest_islands(most, expected):
    model = row(64, "Erf", 1024, 512, "Erf", 256, "Erf", 1024)
    assert sides(plan_split(model, unsupported="Erf", max_parts=most)) == expected.split()


def test_parallel_branches_share_their_islands():
    towers = (f"{t}1 = MatMul(x, w)  {t}2 = Erf({t}1)  {t}3 = MatMul({t}2, w)" for t in "abc")
    model = parse(
        f"g (float[n,64] x) => (float[n,64] y) {{ {' '.join(towers)} y = Sum(a3, b3, c3) }}",
        w=(64, 64),
    )
    assert sides(plan_split(model, unsupported="Erf")) == ["+", "Erf", "+"]


def test_light_nodes_go_where_less_crosses():
    model = parse(
        """g (float[1,2048] x, float[1] k) => (float[1,2048] y) {
            wide = Expand(k, size)  a = MatMul(x, w)  b = Erf(a)  top = ReduceMax(b)
            late = Add(wide, top)  y = MatMul(late, w) }""",
        w=np.zeros((2048, 2048), np.float32),
        size=np.int64([1, 2048]),
    )
    model.graph.node.insert(2, onnx.helper.make_node("MatMul", ["a", "w"], ["again"]))
    model.graph.node[3].input[0] = "again"
    assert plan_split(model, unsupported="Erf").boundaries == (("again",), ("top",))


def fewest_by_brute_force(reads, lacking):
    for count, first in itertools.product(range(1, 10), (0, 1)):
        choices = [[k for k in range(count) if (k + first) % 2 == each] for each in lacking]
        for parts in itertools.product(*choices):
            if all(parts[s] <= parts[node] for node, sources in enumerate(reads) for s in sources):
                return count
    return None


@pytest.mark.parametrize("seed", range(30))
def test_a_random_graph_has_the_fewest_parts_and_is_verified(tmp_path, seed):
    draw = random.Random(seed)
    reads = [draw.sample(range(node), min(node, draw.randint(0, 2))) for node in range(8)]
    lacking = [draw.random() < 0.4 for _ in reads]
    lines = (
        f"v{k} = {'Max' if lacking[k] else 'Sum'}({', '.join(['x', *(f'v{s}' for s in sources)])})"
        for k, sources in enumerate(reads)
    )
    outputs = ", ".join(f"float[n,8] v{k}" for k in range(8))
    model = parse(f"g (float[n,8] x) => ({outputs}) {{ {' '.join(lines)} }}")
    result = split_to_folder(model, tmp_path / "out", unsupported="Max", relay=seed % 2)
    assert result.verification.passed
    assert len(result.plan.parts) == fewest_by_brute_force(reads, lacking)
    for path, part in zip(part_files(tmp_path / "out"), result.plan.parts, strict=True):
        assert operators_in(path) == {"Max" if part.cpu_only else "Sum"}


HIDDEN = {
    "in a constant": "bent = Erf(w)  b = MatMul(a, bent)",
    "in a subgraph": """b = If<then_branch=t() => (float[n,64] p) { p = Erf(a) },
        else_branch=e() => (float[n,64] q) { q = Neg(a) }>(yes)""",
    "in a function": "b = local.Outer(a, w)",
    "in an unused constant": "b = Neg(a)  spare = Erf(w)",
}


@pytest.mark.parametrize("middle", HIDDEN.values(), ids=HIDDEN)
@pytest.mark.parametrize("names", [{"unsupported": "Erf"}, {"supported": "MatMul,Neg,If"}])
def test_an_accelerators_part_holds_none_at_any_depth(tmp_path, middle, names):
    functions = """<domain: "local", opset_import: ["": 21, "local": 1]>
        Outer(p, m) => (r) { q = local.Inner(p)  r = MatMul(q, m) }
        <domain: "local", opset_import: ["": 21]> Inner(p) => (q) { q = Erf(p) }"""
    model = parse(
        f"""g (float[n,64] x) => (float[n,64] y) {{ a = MatMul(x, w)  {middle}  y = MatMul(b, w) }}
            {functions if "local" in middle else ""}""",
        '"": 21, "local": 1',
        w=(64, 64),
        yes=True,
    )
    result = split_to_folder(model, tmp_path / "out", **names)
    assert result.verification.passed and result.plan.accelerator_share > 0.3
    assert result.plan.accelerator_share > 0.95 or "local" not in middle
    for path, part in zip(part_files(tmp_path / "out"), result.plan.parts, strict=True):
        assert (b"Erf" in path.read_bytes()) == part.cpu_only


@pytest.mark.parametrize("options", [{}, {"n_parts": 3}, {"max_size": "20kB"}])
@pytest.mark.parametrize("name", ["bad", "Block", "local.Block"])
def test_a_name_within_a_call_keeps_the_call_whole_and_on_the_cpu(name, options):
    model = parse(
        """g (float[n,64] x) => (float[n,64] y) {
            t = MatMul(x, u)  b = local.Block(t, v)  y = MatMul(b, w) }
            <domain: "local", opset_import: ["": 21]>
            Block(p, m) => (r) { ["bad"] t = Erf(p)  r = MatMul(t, m) }""",
        '"": 21, "local": 1',
        **dict.fromkeys("uvw", (64, 64)),
    )
    assert sides(plan_split(model, unsupported=name, **options)) == ["+", "Block", "+"]


def test_one_part_is_always_possible():
    model = parse(
        "g (float[n,8] x) => (float[n,8] y, float[n,8] z) { y = MatMul(x, w)  z = Erf(x) }",
        w=(8, 8),
    )
    assert sides(plan_split(model, unsupported="Erf", max_parts=1)) == ["Erf"]


def test_a_dead_node_that_would_be_a_part_is_named():
    model = row(256, 256)
    model.graph.node.append(onnx.helper.make_node("Erf", ["x2"], ["dead"]))
    with pytest.raises(InfeasibleError, match=r"'dead'.*strip"):
        plan_split(model, unsupported="Erf")
    assert sides(plan_split(model, unsupported="Erf", strip=True)) == ["+"]


def test_a_quantised_operator_stays_whole_also_where_a_dequantiser_is_shared(tmp_path):
    def quantised(k, call):
        return f"f{k} = {call}  q{k} = QuantizeLinear(f{k}, s)  d{k} = DequantizeLinear(q{k}, s)"

    calls = ["Abs(x)", "MatMul(d0, w)", "Softmax(d1)", "MatMul(d2, w)", "Add(d3, d0)"]
    model = parse(
        f"""g (float[n,64] x) => (float[n,64] d4) {{ w = DequantizeLinear(steps, s)
            {" ".join(itertools.starmap(quantised, enumerate(calls)))} }}""",
        steps=np.int8(10 * normal(64, 64)),
        s=np.float32(0.05),
    )
    result = split_to_folder(model, tmp_path / "out", unsupported="Softmax")
    assert result.verification.passed and sides(result.plan) == ["+", "Softmax", "+"]
    assert [set(names) for names in result.plan.boundaries] == [{"q0", "q1"}, {"q0", "q2"}]
    assert "Add" in sides(plan_split(model, unsupported="d0"))


@pytest.mark.parametrize(
    "options", [{"max_size": "300kB"}, {"max_memory": "300kB"}, {"n_parts": 4}]
)
def test_caps_and_a_number_of_parts_divide_the_islands_further(tmp_path, options):
    model = row(256, 256, "Erf", 256)
    result = split_to_folder(model, tmp_path / "out", unsupported="Erf", **options)
    assert result.verification.passed and sides(result.plan) == ["+", "+", "Erf", "+"]


def test_a_cap_and_a_most_that_conflict():
    model = row(256, 256, "Erf", 256)
    assert len(plan_split(model, unsupported="Erf", max_size="300kB", max_parts=3).parts) == 3
    with pytest.raises(InfeasibleError, match="max_parts"):
        plan_split(model, unsupported="Erf", max_size="300kB", max_parts=2)
    with pytest.raises(InfeasibleError, match="alone needs"):
        plan_split(model, unsupported="Erf", max_size="100kB", max_parts=30)


@pytest.fixture
def placed(tmp_path):
    split_to_folder(
        LAYERS, tmp_path / "out", unsupported="Erf,Softmax", fix_dims=True, dims={"n": 2}
    )
    return tmp_path / "out"


def test_a_pipeline_deals_the_devices_among_the_other_parts(placed):
    with Pipeline(placed) as pipe:
        feeds, manifest = {"x0": normal(2, 256)}, pipe._engine.manifest
        assert_same(session(LAYERS).run(None, feeds), pipe.run(None, feeds), 1e-4)
    assert one_for_each_part(manifest, "cuda") == ["cuda", "cpu", "cuda", "cpu", "cuda"]
    assert one_for_each_part(manifest, list("abc")) == ["a", "cpu", "b", "cpu", "c"]
    assert one_for_each_part(manifest, ["a", "cpu@x", *"bcd"]) == ["a", "cpu@x", "b", "cpu", "d"]
    with pytest.raises(InputError, match="4 devices given for 3 parts"):
        Pipeline(placed, ["cpu"] * 4)


def test_exports_put_those_parts_on_the_cpu(placed, tmp_path):
    homes = export_folder(placed, tmp_path / "gpus", [0, 1, 2])
    stages = [s for home in homes for s in json.loads((home / "stages.json").read_text())["stages"]]
    assert [s["provider_options"].get("device_id") for s in stages] == [0, None, 1, None, 2]
    assert stages[1]["provider"] == "CPUExecutionProvider"
    np.savez(tmp_path / "x.npz", x0=normal(2, 256))
    python(tmp_path / "gpus/run.py", tmp_path / "x.npz", tmp_path / "y.npz", "--cpu", check=True)
    assert_same(run_model(LAYERS, {"x0": normal(2, 256)}), dict(np.load(tmp_path / "y.npz")), 1e-4)
    models = export_folder(placed, tmp_path / "models", [0, 1], to="triton")[:-1]
    on_the_cpu = ["KIND_CPU" in (model / "config.pbtxt").read_text() for model in models]
    assert on_the_cpu == [False, True, False, True, False]


@pytest.mark.parametrize("claim", [{"cpu_only": False}, {"forced_by": ["Conv"]}])
def test_a_false_claim_of_a_part_fails(placed, claim):
    manifest = json.loads((placed / "manifest.json").read_text())
    manifest["parts"][1].update(claim)
    (placed / "manifest.json").write_text(json.dumps(manifest))
    assert verify_folder(placed, LAYERS).failed
