"""The types, ranks and sizes that parts declare."""

import numpy as np
import onnx
import pytest

from onnxsplit import merge_folder, split_onnx, split_to_folder
from onnxsplit.model.files.read import read_model
from onnxsplit.split.probe.workload import Workload

from .. import support
from ..support import assert_chain_equals, default_session, normal, parse, passes_checker, run_parts


def test_a_rank_that_the_feeds_decide_is_not_taken_from_the_file(awkward):
    model = onnx.load(awkward("unknown_rank"))
    for node in model.graph.node[:-2]:
        traced = onnx.helper.make_tensor_value_info(node.output[0], 1, [2, 3, 32])
        model.graph.value_info.append(traced)
    assert not split_onnx(model, 2)[1].graph.input[0].type.tensor_type.HasField("shape")


def test_an_old_reshape_keeps_its_rank():
    model = parse(
        """g (float[N,32] x) => (float[N,32] y) {
            s = Shape(x)  a = MatMul(x, v)  b = Reshape(a, s)  c = Relu(b)  y = MatMul(c, w) }""",
        opsets='"": 11',
        v=(32, 32),
        w=(32, 32),
    )
    assert (
        len(split_onnx(model, cut_points=["c"])[1].graph.input[0].type.tensor_type.shape.dim) == 2
    )


def test_torchs_repeat_keeps_its_rank():
    model = parse(
        """g (float[N,32] x) => (float[?,32] y) {
            a = MatMul(x, v)  times = Shape(x)  length = Shape(times)
            ones = ConstantOfShape<value = int64[1] {1}>(length)
            b = Expand(a, ones)  y = MatMul(b, w) }""",
        v=(32, 32),
        w=(32, 32),
    )
    assert all(map(passes_checker, split_onnx(model, cut_points=["b"])))


def declared_at(model, cut):
    """Return the dimensions that the part after a cut declares for it; None for no rank."""
    tensor = split_onnx(model, cut_points=[cut])[1].graph.input[0].type.tensor_type
    dims = [
        dim.dim_param or (dim.dim_value if dim.HasField("dim_value") else None)
        for dim in tensor.shape.dim
    ]
    return support.claimed(dims) if tensor.HasField("shape") else None


def around(body, inputs="float[b,32] x", hints="", functions=""):
    """Put nodes that make `s` of `a` between two others."""
    return parse(
        f"""g ({inputs}) => (float[?] y) {hints} {{
            a = Neg(x)  {body}  flat = Reshape(s, any)  y = Neg(flat) }} {functions}""",
        '"": 21, "local": 1, "com.microsoft": 1, "unknown": 1',
        any=np.int64([-1]),
        zero=np.int64([0]),
        one=np.int64([1]),
        three=np.int64(3),
        yes=True,
    )


def choice(then, otherwise):
    return f"""n = Shape<end=1>(a)  c = Equal(n, one)
        s = If(c)<then_branch = t () => (float[3,32] p) {{ p = {then} }},
            else_branch = e () => (float[3,32] q) {{ q = {otherwise} }}>"""


def loop(step, outputs="s", scanned=""):
    return f"""{outputs} = Loop(three, yes, a)<body = l (int64 i, bool go, float[3,32] h)
        => (bool on, float[3,32] next {scanned}) {{ on = Identity(go)  {step} }}>"""


FUNCTION = '<domain: "local", opset_import: ["": 21]> F<axis>(p) => (q) {{ q = {} }}'


@pytest.mark.parametrize(
    ("body", "function", "dims"),
    [
        (choice("Squeeze(a, zero)", "Identity(a)"), "", None),
        (choice("Concat<axis=1>(a, a)", "Identity(a)"), "", ["b", None]),
        (choice("Abs(a)", "Identity(a)"), "", ["b", 32]),
        (loop("next = Abs(h)"), "", ["b", 32]),
        (loop("next = Concat<axis=1>(h, a)"), "", ["b", None]),
        (loop("next = Unsqueeze(h, zero)"), "", None),
        (
            loop("next = Abs(h)  each = Neg(h)", "last, s", ", float[?,32] each"),
            "",
            [3, "b", 32],
        ),
        ("s = local.F(a)", "Squeeze(p)", None),
        ("s = local.F<axis=1>(a)", "Concat<axis: int = @axis>(p, p)", ["b", 64]),
        ("s = com.microsoft.Gelu(a)", "", ["b", 32]),
        ("s = com.microsoft.FusedMatMul<transB=1>(a, a)", "", [None, None]),
        ("s = unknown.Operator(a)", "", [None, None]),
        ("u = unknown.Operator(a)  s = Abs(u)", "", [None, None]),
        (
            "n = Shape<end=1>(a)  t = Concat<axis=0>(n, one, any)  s = Reshape(a, t)",
            "",
            ["b", 1, 32],
        ),
    ],
)
def test_only_what_holds_for_every_feed_is_declared_whatever_the_file_says(body, function, dims):
    functions = function and FUNCTION.format(function)
    model = around(body, hints="<float[3,32] s, float[3,32] u>", functions=functions)
    assert declared_at(model, "s") == dims


def test_a_branch_that_is_never_taken_does_not_count():
    model = around(choice("Squeeze(a, zero)", "Identity(a)"), "float[1,32] x")
    assert declared_at(model, "s") == [32]


def test_names_that_inference_invents_are_not_taken_for_the_models():
    model = around("s = NonZero(a)  f = Cast<to=1>(s)", "float[unk__0,unk__1] x")
    assert declared_at(model, "a") == ["unk__0", "unk__1"] and declared_at(model, "s") == [2, None]


@pytest.mark.parametrize("names", [("any", "any"), ("None", "?"), ("-1", "*")])
def test_a_name_that_means_any_size_is_not_passed_on(names):
    model = around("s = Abs(a)", "float[p,q] x")
    for dim, name in zip(model.graph.input[0].type.tensor_type.shape.dim, names, strict=True):
        dim.dim_param = name
    assert declared_at(model, "s") == [None, None]


def test_inner_value_info_keeps_only_what_holds():
    model = around("u = unknown.Operator(a)  s = Abs(u)", hints="<float[3,32] a, float[3,32] u>")
    hints = [onnx.helper.printable_value_info(v) for v in split_onnx(model, 1)[0].graph.value_info]
    assert hints == ["%a[FLOAT, bx32]", "%u[FLOAT, ?x?]"]


@pytest.mark.parametrize("element", ["float16", "bfloat16"])
def test_operators_with_no_kernel_for_bfloat16_are_typed_all_the_same(element):
    cache = f"{element}[b,2,past,64]"
    model = parse(
        f"""g ({element}[b,s,512] x, {element}[256] scale, {cache} k, {cache} v,
            int32[b] n, int32 total)
            => ({element}[b,s,256] y) {{
            a, k2, v2 = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>(
                x, "", "", k, v, n, total)
            s = com.microsoft.SkipSimplifiedLayerNormalization<epsilon=0.1>(a, a, scale)
            y = Identity(s) }}""",
        '"": 21, "com.microsoft": 1',
    )
    crossing = split_onnx(model, cut_points=["s"])[1].graph.input[0].type.tensor_type
    assert (crossing.elem_type, len(crossing.shape.dim)) == (
        getattr(onnx.TensorProto, element.upper()),
        3,
    )


@pytest.mark.parametrize(
    ("joining", "dims"),
    [("Add(a, k)", ("batch", "seq", 8)), ("Concat<axis=1>(a, k)", ("batch", None, 8))],
)
def test_a_name_on_two_inputs_is_kept_only_if_the_model_lines_them_up(joining, dims):
    model = parse(
        f"""g (float[batch,seq,8] q, float[batch,seq,8] k) => (float[?,?,8] y) {{
            a = Neg(q)  y = {joining} }}"""
    )
    assert Workload.of(()).analyse(read_model(model)).types["a"].dims == dims


@pytest.mark.parametrize(
    "nodes",
    [
        "n = Shape<end=1>(x)  c = Concat<axis=0>(n, rest)  s = Reshape(z, c)",
        "q = SplitToSequence<axis=1, keepdims=0>(x, one)  s = SequenceAt(q, one)",
    ],
)
def test_no_size_or_rank_follows_from_what_onnxruntime_does_not_enforce(nodes):
    model = parse(
        f"g (float[N,4] x, float[N,4] z) => (float y) {{ {nodes}  y = Neg(s) }}",
        rest=np.int64([-1]),
        one=np.int64(1),
    )
    model.graph.output[0].type.tensor_type.ClearField("shape")
    parts = split_onnx(model, cut_points=["s"])
    assert_chain_equals(model, parts, {"x": normal(2, 4), "z": normal(6, 4)})


def test_an_outputs_stale_size_does_not_mislead_the_nodes_that_read_it(tmp_path):
    model = parse(
        """g (float[b,4] x) => (float[1,4] o, int64[2] y) {
            e = com.microsoft.FusedMatMul(x, w)  o = Neg(e)  y = Shape(o) }""",
        '"": 21, "com.microsoft": 1',
        w=(4, 4),
    )
    split_to_folder(model, tmp_path / "out", cut_points=["e"], verify=False)
    outputs = run_parts(tmp_path / "out", {"x": normal(2, 4)}, opener=default_session)
    assert outputs["y"].tolist() == [2, 4]
    (merged,) = merge_folder(tmp_path / "out", tmp_path / "m.onnx")
    assert onnx.load(merged).graph.output == model.graph.output
