"""The types, ranks and sizes that parts declare."""

import onnx

from onnxsplit import split_onnx

from ..support import parse, passes_checker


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
