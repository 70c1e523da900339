"""Static parts: of static models, and of dynamic ones at fixed sizes."""

import json

import numpy as np
import onnx
import pytest

from onnxsplit import (
    InputError,
    VerificationError,
    bench_folder,
    split_onnx,
    split_to_folder,
    verify_folder,
)
from onnxsplit.model.graph.flow import port_of
from onnxsplit.split.rewrite import fix_dims

from ..support import assert_chain_equals, default_session, normal, parse, run_model, run_parts

OPSETS = '"": 21, "com.microsoft": 1'


def heads():
    return parse(
        """g (float[batch,seq,32] x) => (float[batch,seq,32] y) {
            s = Shape<end=2>(x)  apart = Concat<axis=0>(s, split)  joined = Concat<axis=0>(s, rest)
            a = MatMul(x, v)  b = Reshape(a, apart)  c = Softmax(b)
            d = Reshape(c, joined)  y = MatMul(d, w) }""",
        v=(32, 32),
        w=(32, 32),
        split=np.int64([4, 8]),
        rest=np.int64([-1]),
    )


def shapes_of(part):
    return [port_of(value).shape for value in (*part.graph.input, *part.graph.output)]


@pytest.mark.parametrize(
    "sizes", [{"dims": {"batch": 2, "seq": 5}}, {"inputs": {"x": normal(2, 5, 32)}}]
)
def test_the_parts_are_static_and_no_shape_crosses(sizes, tmp_path):
    model, out = heads(), tmp_path / "out"
    result = split_to_folder(model, out, cut_points=["c"], fix_dims=True, **sizes)
    first, second = map(onnx.load, result.files[:2])
    assert shapes_of(first) == [[2, 5, 32], [2, 5, 4, 8]] == shapes_of(second)[::-1]
    assert result.verification.passed and verify_folder(out, model, **sizes).passed
    assert not result.plan.notes
    assert_chain_equals(model, out, {"x": normal(2, 5, 32)})


def test_a_size_that_was_not_given_stays_open(tmp_path):
    result = split_to_folder(heads(), tmp_path / "out", 2, fix_dims=True, dims={"batch": 1})
    assert shapes_of(onnx.load(result.files[0]))[0] == [1, "seq", 32]
    assert result.verification.passed and "'seq'" in result.plan.notes[-1]
    with pytest.raises(InputError, match="needs sizes for 'x'"):
        split_onnx(heads(), 2, fix_dims=True)


def test_a_size_that_depends_on_the_data_stays_open(tmp_path):
    model = parse("g (float[N] x) => (int64[1,?] y) { r = Relu(x)  a = NonZero(r)  y = Neg(a) }")
    result = split_to_folder(
        model, tmp_path / "out", cut_points=["a"], fix_dims=True, dims={"N": 9}
    )
    assert shapes_of(onnx.load(result.files[0])) == [[9], [1, "unk__boundary_0"]]
    assert result.verification.passed and "depends on the data" in result.plan.notes[-1]


def test_a_wrong_constant_for_a_shape_is_caught(tmp_path, monkeypatch):
    """The outputs would not show it: only the rank of `s` is used."""
    model = parse(
        "g (float[N,4] x) => (float[N,4] y) { a = Neg(x)  s = Shape(a)  z = Sub(s, s)"
        "  t = ReduceSum(z)  f = Cast<to=1>(t)  y = Add(a, f) }"
    )
    monkeypatch.setattr(fix_dims, "measure", lambda node, dims: np.int64([7, 4]))
    with pytest.raises(VerificationError, match=r"'s' is \[3, 4\] in the model"):
        split_to_folder(model, tmp_path / "out", 2, fix_dims=True, dims={"N": 3})


def test_a_manifest_cannot_fix_a_size_that_the_model_fixes_otherwise(tmp_path):
    split_to_folder(heads(), tmp_path / "out", 2, fix_dims=True, dims={"batch": 1, "seq": 2})
    manifest = json.loads((path := tmp_path / "out/manifest.json").read_text())
    manifest["inputs"][0]["shape"][2] = 16
    path.write_text(json.dumps(manifest))
    assert verify_folder(tmp_path / "out", heads()).failed


@pytest.mark.parametrize(
    "nodes",
    [
        "s = MaxPool<kernel_shape=[2,2], strides=[3,3], pads=[1,1,1,1], ceil_mode=1>(x)",
        's = ConvTranspose<auto_pad="SAME_UPPER", strides=[2,2], output_padding=[1,1]>(x, k)',
        's = Resize<keep_aspect_ratio_policy="not_larger", axes=[2,3]>(x, "", "", sides)',
        "s = com.microsoft.FusedConv(x, k)",
        "n = Shape(x)  a, b = Split<num_outputs=2>(n)  p = ReduceSum(b)  q = Concat<axis=0>(p, a)"
        "  s = ConstantOfShape(q)",
    ],
)
def test_a_static_model_gives_static_parts_where_inference_is_in_doubt(nodes):
    model = parse(
        f"g (float[1,2,5,7] x) => (float y) {{ {nodes}  y = ReduceSum<keepdims=0>(s) }}",
        OPSETS,
        k=(2, 2, 3, 3),
        sides=np.int64([9, 9]),
    )
    parts, feeds = split_onnx(model, cut_points=["s"]), {"x": normal(1, 2, 5, 7)}
    assert shapes_of(parts[1])[0] == list(
        run_parts(parts, feeds, opener=default_session)["s"].shape
    )


@pytest.mark.parametrize(("past", "buffer"), [(3, 3), (3, 9)])
def test_group_query_attention_is_static(past, buffer):
    cache = f"float[1,2,{buffer},16]"
    model = parse(
        f"""g (float[1,2,128] x, {cache} k, {cache} v, int32[1] n)
            => (float[?,?,?] y, float[?,?,?,?] k2, float[?,?,?,?] v2) {{
            a, k2, v2 = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>(
                x, "", "", k, v, n, total)
            y = Neg(a) }}""",
        OPSETS,
        total=np.int32(past + 2),
    )
    feeds = {"x": normal(1, 2, 128), "n": np.int32([past + 1])} | dict.fromkeys(
        "kv", normal(1, 2, buffer, 16)
    )
    made = run_model(model, feeds)
    first, _ = split_onnx(model, cut_points=["a"], fix_dims=True)
    assert shapes_of(first)[-3:] == [list(value.shape) for value in made.values()]


def test_only_the_axis_that_a_feed_slices_stays_open():
    model = parse(
        """g (float[N,8] x, int64[1] end) => (float[N,?] y) {
            r = RandomNormalLike(x)  s = Slice(r, zero, end, one)  y = Neg(s) }""",
        zero=np.int64([0]),
        one=np.int64([1]),
    )
    _, second = split_onnx(model, cut_points=["s"], fix_dims=True, dims={"N": 2})
    assert shapes_of(second) == [[2, "unk__boundary_0"], [2, None]]


def test_static_parts_are_timed_at_their_own_sizes(tmp_path):
    split_to_folder(heads(), tmp_path / "out", 2, fix_dims=True, dims={"batch": 3, "seq": 7})
    assert bench_folder(tmp_path / "out", heads(), seconds=0.01).model_latency
