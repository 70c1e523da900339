"""What onnxsplit assumes of protobuf, onnx and onnxruntime."""

import onnx
import pytest

from onnxsplit.model.files import wire
from onnxsplit.model.files.model import copy_of
from onnxsplit.model.files.payloads import InMemory
from onnxsplit.model.files.store import Content, Store

from ..support import normal, parse, run_model, session


def test_a_marker_survives_parsing_copying_and_editing():
    store, content = Store(), Content(InMemory(b"data"), wire.RAW_DATA)
    tensor = copy_of(onnx.TensorProto.FromString(store.add(content)))
    tensor.name = "renamed"
    assert store.content_of(tensor) == content


def test_onnxruntime_reports_a_scalar_and_an_unknown_rank_alike():
    model = parse(
        "g (float[4] x, int64[N] s) => (float a) { a = ReduceSum<keepdims=0>(x) b = Reshape(x, s) }"
    )
    model.graph.output.add(name="b")
    assert [output.shape for output in session(model).get_outputs()] == [[], []]


def test_a_stale_size_is_harmless_inside_a_model_and_fatal_on_an_input():
    inside = parse("g (float[N,4] x) => (float[N,4] y) <float[1,4] a> { a = Neg(x)  y = Abs(a) }")
    assert run_model(inside, {"x": normal(3, 4)})["y"].shape == (3, 4)
    with pytest.raises(Exception, match="invalid dimensions"):
        run_model(parse("g (float[1,4] a) => (float[N,4] y) { y = Abs(a) }"), {"a": normal(3, 4)})


def test_onnx_infers_no_rank_for_a_reshape_before_opset_14():
    def ranked(opset):
        text = "g (float[N] x, int64[2] s) => (float[?,?] y) { a = Reshape(x, s)  y = Neg(a) }"
        inferred = onnx.shape_inference.infer_shapes(parse(text, f'"": {opset}'))
        return inferred.graph.value_info[0].type.tensor_type.HasField("shape")

    assert not ranked(13) and ranked(14)


def test_a_seeded_random_node_repeats_in_a_fresh_session_only():
    model = parse("g () => (float[4] y) { y = RandomNormal<shape=[4], seed=3.0>() }")
    used = session(model)
    first, second, fresh = (each.run(None, {})[0].tolist() for each in (used, used, session(model)))
    assert first == fresh != second
