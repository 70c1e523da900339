"""Verification runs the parts on several shapes, and as people run them."""

import json
import re
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from onnxsplit import VerificationError, split_to_folder, verify_folder
from onnxsplit.model.graph import types
from onnxsplit.model.graph.value_type import ValueType
from onnxsplit.verify import outputs
from onnxsplit.verify.verdict import Mismatch

from .. import support
from ..support import assert_chain_equals, normal, parse, python, saved


def two_layers(dims="batch,rows,columns"):
    text = f"g (float[{dims},32] x) => (float[?,?,?,32] y) {{ a = MatMul(x, v)  y = MatMul(a, w) }}"
    return parse(text, v=(32, 32), w=(32, 32))


def shapes_in(verification):
    return [json.loads(found) for found in re.findall(r"\[.*?\]", verification.checks[1].detail)]


def redeclare(folder, dims):
    """Make the second part, and the manifest, declare other dimensions for its input."""
    part, manifest = (
        onnx.load(folder / "part-01.onnx"),
        json.loads((folder / "manifest.json").read_text()),
    )
    part.graph.input[0].CopyFrom(helper.make_tensor_value_info(part.graph.input[0].name, 1, dims))
    manifest["parts"][1]["inputs"][0]["shape"] = dims
    onnx.save(part, folder / "part-01.onnx")
    (folder / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("dims", ["batch,rows,columns", "?,?,?"])
@pytest.mark.parametrize(
    "options", [{}, {"inputs": {"x": normal(4, 4, 4, 32)}}, {"dims": {"batch": 4}}]
)
def test_batch_one_and_axes_that_all_differ_are_run(dims, options, tmp_path):
    verification = split_to_folder(two_layers(dims), tmp_path / "out", 2, **options).verification
    shapes = shapes_in(verification)
    assert verification.passed and "in default sessions" in verification.checks[1].detail
    assert any(shape[0] == 1 for shape in shapes) and any(len(set(s)) == 4 for s in shapes)
    assert shapes[0][0] == (4 if options else 1)


def test_a_users_inputs_are_resized_where_generated_ones_are_refused(tmp_path):
    model = parse(
        """g (float[batch,32] x, int64[2] shape) => (float[?,?] y) {
            a = MatMul(x, v)  sizes = Sub(shape, offset)  y = Reshape(a, sizes) }""",
        v=(32, 32),
        offset=np.int64([1000, 1000]),
    )
    inputs = {"x": normal(4, 32), "shape": np.int64([999, 1016])}
    verification = split_to_folder(model, tmp_path / "out", 2, inputs=inputs).verification
    assert shapes_in(verification) == [[4, 32], [1, 32], [8, 32]]


@pytest.mark.parametrize("dims", [[1, None, None, 32], [2, None, None, 32], [None, 64, None, 32]])
def test_a_stored_part_that_accepts_only_some_shapes_fails(dims, tmp_path):
    path = saved(two_layers(), tmp_path / "m.onnx")
    split_to_folder(path, tmp_path / "out", 2, verify=False)
    redeclare(tmp_path / "out", dims)
    assert "invalid dimensions" in verify_folder(tmp_path / "out").checks[1].detail


def test_a_stored_part_that_crashes_only_in_a_default_session_fails(tmp_path):
    """One name on two sizes makes onnxruntime fold their Shape nodes, or reuse a buffer."""
    model = parse(
        """g (float[b,m,16] x, float[b,n,16] z) => (float[b,16] y) {
            p = MatMul(x, w)  q = MatMul(z, w)
            p1 = Tanh(p)  p2 = Softmax(p1)  p3 = MatMul(p2, w)
            p4 = ReduceMean<axes=[1], keepdims=0>(p3)
            q1 = Tanh(q)  q2 = Softmax(q1)  q3 = MatMul(q2, w)
            q4 = ReduceMean<axes=[1], keepdims=0>(q3)
            y = Add(p4, q4) }""",
        '"": 17',
        w=(16, 16),
    )
    split_to_folder(
        saved(model, tmp_path / "m.onnx"), tmp_path / "out", cut_points=[["p", "q"]], verify=False
    )
    redeclare(tmp_path / "out", ["b", "n", 16])
    assert "Shape mismatch" in verify_folder(tmp_path / "out").checks[1].detail


@pytest.mark.parametrize(
    ("claimed", "declared"),
    [
        ((1, None, None, 32), [None] * 4),
        (("batch", "rows", "rows", 32), [None] * 4),
        ((None, 32), None),
    ],
)
def test_a_declaration_that_a_run_contradicts_is_loosened(claimed, declared, tmp_path, monkeypatch):
    monkeypatch.setattr(types, "agreed", lambda operation, inferred: ValueType(1, claimed))
    result = split_to_folder(two_layers(), tmp_path / "out", 2)
    assert result.verification.passed and "contradicted" in result.plan.notes[0]
    port = json.loads(result.files[-1].read_text())["parts"][1]["inputs"][0]
    assert support.claimed(port["shape"]) == declared
    assert_chain_equals(two_layers(), tmp_path / "out", {"x": normal(3, 4, 5, 32)})


def test_a_declaration_that_stays_contradicted_ends_the_split(tmp_path, monkeypatch):
    monkeypatch.setattr(types, "agreed", lambda operation, inferred: ValueType(1, (None, 32)))
    monkeypatch.setattr("onnxsplit.api.split.loosened", lambda flow, types, *_: types)
    with pytest.raises(VerificationError, match="keep contradicting"):
        split_to_folder(two_layers(), tmp_path / "out", 2)
    assert not (tmp_path / "out").exists()


def test_a_failure_never_advises_skipping_the_check(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(types, "agreed", lambda operation, inferred: ValueType(7, inferred.dims))
    status, _, error = cli(saved(two_layers(), tmp_path / "m.onnx"), "-n", 2)
    assert status == 1 and "cannot load" in error and "no-verify" not in error


def test_parts_that_only_optimising_sets_apart_fail(tmp_path):
    """A false shape misleads the optimiser alone, which folds the Shape node."""
    model = parse(
        """g (float[batch,32] x) => (float[?,32] y) {
            a = MatMul(x, w)  b = Neg(a)  s = Shape<end=1>(b)
            n = Cast<to=1>(s)  y = Mul(b, n) }""",
        w=(32, 32),
    )
    out = tmp_path / "out"
    split_to_folder(saved(model, tmp_path / "m.onnx"), out, cut_points=["a"], verify=False)
    part = onnx.load(out / "part-01.onnx")
    part.graph.value_info.append(helper.make_tensor_value_info("b", 1, [7, 32]))
    onnx.save(part, out / "part-01.onnx")
    check = verify_folder(out).checks[1]
    assert check.status == "failed" and check.detail.startswith("in default sessions, 'y' differs")


@pytest.mark.parametrize(
    ("shape", "rearranged"),
    [
        ("batch,sequence", "Unsqueeze(x, one)"),
        ("?,?", "Unsqueeze(x, one)"),
        ("n", "Unsqueeze(x, both)"),
        ("?,1,?", "Identity(x)"),
        ("?,?,1", "Transpose<perm=[1,2,0]>(x)"),
    ],
)
def test_an_audio_model_gets_enough_samples(shape, rearranged, tmp_path):
    model = parse(
        f"""g (float[{shape}] x, float[4,?,1] state) => (float[?,4,?] y) {{
            u = {rearranged}  c = Conv<strides=[128]>(u, k)  s = Transpose<perm=[1,0,2]>(state)
            y = Concat<axis=2>(c, s) }}""",
        one=np.int64([1]),
        both=np.int64([0, 1]),
        k=(4, 1, 400),
    )
    verification = split_to_folder(model, tmp_path / "out", 2).verification
    assert verification.passed and len(shapes_in(verification)) > 1, str(verification)


def test_a_random_model_that_refuses_some_samples_still_verifies(tmp_path):
    model = parse(
        """g (float[batch,length] x) => (float[?,4] y) {
            noise = RandomNormalLike(x)  a = Add(x, noise)  b = Reshape(a, rows)  y = Neg(b) }""",
        rows=np.int64([-1, 4]),
    )
    assert split_to_folder(model, tmp_path / "out", 3).verification.passed


@pytest.mark.parametrize("place", ["constant", "branch", "function"])
def test_half_precision_is_found_wherever_it_lies(place, tmp_path):
    def layers(x):
        return f"m = MatMul({x}, w)  t = Tanh(m)  n = MatMul(t, w)  y = Tanh(n)"

    source = {
        "constant": "w = Constant<value=float16[1] {0}>()",
        "branch": """w = If(flag)<then_branch = t () => (float16[?,?] k) {
            k = Constant<value=float16[1] {0}>() },
            else_branch = e () => (float16[?,?] l) { l = Constant<value=float16[1] {0}>() }>""",
        "function": "w = local.Weight()",
    }[place]
    model = parse(
        f"""g (int64[b,s] ids, bool flag) => (float16[b,s,32] y) {{
            {source}  x = Gather(w, ids)  {layers("x")} }}
            <domain: "local", opset_import: ["": 21]>
            Weight() => (k) {{ k = Constant<value=float16[1] {{0}}>() }}""",
        '"": 21, "local": 1',
    )
    inner = [n for node in model.graph.node for a in node.attribute for n in a.g.node]
    for node in (*model.graph.node, *inner, *model.functions[0].node):
        if node.op_type == "Constant":
            node.attribute[0].t.CopyFrom(numpy_helper.from_array((normal(32, 32) / 6).astype("f2")))
    verification = split_to_folder(model, tmp_path / "out", cut_points=["m", "n"]).verification
    assert verification.passed and "tolerance 0.01" in verification.checks[1].detail


@pytest.mark.parametrize("spelling", ["cpu", "CPU", "CPUExecutionProvider", "cpu:0"])
def test_the_cpu_is_held_to_identical_bits_by_any_name(spelling, tmp_path, monkeypatch):
    model = parse(
        """g (float[N,32] x) => (float[N,32] y) {
            a = MatMul(x, w)  noise = RandomUniformLike<high=1e-5>(a)  y = Add(a, noise) }""",
        w=(32, 32),
    )
    monkeypatch.setattr("onnxsplit.verify.runs.needs_seeds", lambda model: False)
    with pytest.raises(VerificationError, match=r"not\s+bit-identical"):
        split_to_folder(model, tmp_path / "out", 3, providers=spelling)


def test_a_manifest_that_would_feed_an_unfilled_tensor_fails(cli, parts):
    manifest = json.loads((parts / "manifest.json").read_text())
    manifest["parts"][1]["inputs"][0]["shape_only"] = True
    (parts / "manifest.json").write_text(json.dumps(manifest))
    status, out, _ = cli("verify", parts)
    assert status == 1 and "reads the data" in " ".join(out.split())


def test_a_manifest_that_mixes_up_caches_fails(awkward, tmp_path):
    path = split_to_folder(awkward("kv_cache"), tmp_path / "out", 2, verify=False).files[-1]
    manifest = json.loads(path.read_text())
    first, second, *_ = (role for role in manifest["roles"]["inputs"] if role["output"])
    first["output"], second["output"] = second["output"], first["output"]
    path.write_text(json.dumps(manifest))
    assert verify_folder(path).failed


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_memory_does_not_grow_with_the_number_of_parts(tmp_path):
    layers = " ".join(f"x{k + 1} = MatMul(x{k}, w)" for k in range(40))
    model = parse(
        f"g (float[32768,64] x0) => (float[32768,64] x40) {{ {layers} }}", w=np.eye(64, dtype="f")
    )
    code = """import sys, onnxsplit
assert onnxsplit.split_to_folder(sys.argv[1], sys.argv[2], int(sys.argv[3])).verification
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])"""
    path = saved(model, tmp_path / "m.onnx")
    few, many = (
        int(python("-c", code, path, tmp_path / n, n, check=True).stdout) for n in ("4", "40")
    )
    assert many < 1.3 * few  # keeping each crossing tensor would take 330 MB more


def test_a_tied_quantised_weight_that_only_a_part_fuses_is_verified(tmp_path):
    model = parse(
        """g (float[b,256] x) => (float[b,256] y) {
            w = DequantizeLinear<block_size=32, axis=0>(q, s)
            a = MatMul(x, w)  y = MatMul(a, w) }""",
        q=np.random.default_rng(0).integers(-7, 7, (256, 256), np.int8),
        s=np.abs(normal(8, 256)) / 30,
    )
    assert split_to_folder(model, tmp_path / "out", cut_points=["a"]).verification.passed


def test_a_label_that_optimising_flips_excuses_no_other_output():
    expected = {"label": np.int64([1, 2, 3]), "score": np.float32([4])}
    own = {"label": np.int64([1, 2, 4]), "score": np.float32([4])}
    outputs._check_against_the_models_own(expected, own, own, 1e-3)
    with pytest.raises(Mismatch, match="'score'"):
        outputs._check_against_the_models_own(expected, own | {"score": np.float32([3])}, own, 1e-3)
