"""`split_onnx`, `OnnxSplitting` and `OnnxSegment`."""

import onnx
import pytest

import onnxsplit
from onnxsplit import OnnxSplitError, OnnxSplitting, split_onnx

from ..support import assert_chain_equals, feeds_of, normal, parse


@pytest.fixture
def model():
    return parse(
        """g (float[N,32] x) => (float[N,32] y) {
            a = MatMul(x, u)  b = Relu(a)  left = MatMul(b, v)  c = Add(b, left)
            y = MatMul(c, w) }""",
        **dict.fromkeys("uvw", (32, 32)),
    )


def test_segments_lie_between_the_cutting_points(model):
    splitting = OnnxSplitting(model)
    assert splitting.cutting_points == ["a", "b", "c"]
    ends = [(segment.begin, segment.end) for segment in splitting.segments]
    assert ends == [(None, "a"), ("a", "b"), ("b", "c"), ("c", None)]
    third = splitting.segments[2]
    assert third.nodes == [(2, model.graph.node[2]), (3, model.graph.node[3])]
    assert third.involved == {"b", "v", "left", "c"} and 4096 < third.size < 4200


def test_segments_are_grouped_and_built(model):
    splitting = OnnxSplitting(model)
    assert (
        splitting.split_segment(3) == splitting.split_segment(cut_points=["c", "b"]) == [0, 2, 3, 4]
    )
    assert splitting.split_segment(1) == [0, 4]
    assert_chain_equals(model, splitting.make_onnx([0, 1, 3, 4]), {"x": normal(2, 32)})
    with pytest.raises(RuntimeError, match="at most 4"):
        splitting.split_segment(5)
    with pytest.raises(ValueError, match="not a cutting point"):
        splitting.split_segment(cut_points=["left"])
    with pytest.raises(ValueError, match="must rise from 0 to 4"):
        splitting.make_onnx([0, 3, 1, 4])


@pytest.mark.parametrize("name", ["plain_chain", "unet_skips", "constant_weights"])
def test_stats_follow_the_cuts_in_use(awkward, name):
    path = awkward(name)
    parts, stats = split_onnx(path, 3, stats=True)
    assert set(stats) == {"split", "segments", "cutting_points", "extremities", "split_points"}
    assert stats["split_points"] == [part.graph.output[0].name for part in parts[:-1]]
    assert stats["split_points"] == [part.graph.input[0].name for part in parts[1:]]
    assert stats["extremities"][-1] == len(stats["segments"])
    assert sum(segment["nodes"] for segment in stats["segments"]) == len(onnx.load(path).graph.node)
    assert stats["split"].make_onnx(stats["extremities"]) == parts
    assert_chain_equals(path, parts, feeds_of(path))


def test_a_named_cut_takes_along_whatever_else_must_cross(model):
    first, second = split_onnx(model, cut_points=["left"])
    assert [value.name for value in first.graph.output] == ["left", "b"]
    assert split_onnx(model, cut_points=[["b", "left"]])[1].graph.input[0].name == "b"
    assert_chain_equals(model, [first, second], {"x": normal(2, 32)})


def test_external_data_that_was_not_loaded_stays_a_reference(awkward, tmp_path):
    model = onnx.load(awkward("external_one_file"), load_external_data=False)
    parts = split_onnx(model, 3)
    assert [w for part in parts for w in part.graph.initializer] == list(model.graph.initializer)
    assert [len(part.graph.initializer) for part in parts] == [2, 2, 2]
    with pytest.raises(ValueError, match="Pass the model's path"):
        onnxsplit.split_to_folder(model, tmp_path / "out", 3)


def test_it_prints_only_when_asked(model, capsys):
    lines = []
    split_onnx(model, 2, fLOG=lines.append)
    assert not lines
    split_onnx(model, 2, verbose=1, fLOG=lines.append)
    assert lines and capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({}, ValueError, "say how to split"),
        ({"n_parts": 2, "cut_points": ["a"]}, ValueError, "not both"),
        ({"n_parts": "2"}, TypeError, "integer"),
        ({"n_parts": 2.0}, TypeError, "integer"),
        ({"n_parts": True}, TypeError, "integer"),
        ({"cut_points": "a"}, TypeError, "list"),
        ({"cut_points": [1]}, TypeError, "list"),
        ({"cut_points": ["lefty"]}, ValueError, "Did you mean 'left'"),
        ({"n_parts": 6}, RuntimeError, "at most 5"),
        ({"n_parts": 2, "strategy": "fast"}, ValueError, "auto, single, best"),
        ({"n_parts": 2, "onnx_model": b"bytes"}, TypeError, "ModelProto or a path"),
    ],
)
def test_errors_have_one_root_and_a_built_in_kind(model, arguments, kind, message):
    with pytest.raises(kind, match=message) as raised:
        split_onnx(**{"onnx_model": model, **arguments})
    assert isinstance(raised.value, OnnxSplitError)


def test_a_model_of_constants_alone_is_one_part():
    model = parse("g () => (float[4] y) { y = Neg(w) }", w=(4,))
    assert_chain_equals(model, split_onnx(model, 1), {})
    assert len(OnnxSplitting(model).segments) == 1
    with pytest.raises(RuntimeError, match="at most 1"):
        split_onnx(model, 2)
