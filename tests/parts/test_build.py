"""What a part keeps of its model."""

import onnx
import pytest

from onnxsplit import split_onnx, split_to_folder

from ..support import parse, part_files


def test_parts_keep_the_models_identity(chain):
    model = onnx.load(chain)
    model.producer_name, model.doc_string, model.model_version = "maker", "about", 7
    onnx.helper.set_model_props(model, {"labels": "a,b"})
    for part in split_onnx(model, 2):
        part.graph.CopyFrom(model.graph)
        assert part == model


def test_a_part_holds_only_the_functions_that_it_calls(awkward):
    parts = split_onnx(awkward("function_in_branch"), 3)
    assert sorted(len(part.functions) for part in parts) == [0, 0, 1]


@pytest.mark.parametrize("name", ["contrib_ops", "local_functions", "sparse_initializer"])
def test_a_parts_fields_are_in_the_order_that_protobuf_writes(awkward, tmp_path, name):
    split_to_folder(awkward(name), tmp_path / "out", 2, verify=False)
    for path in part_files(tmp_path / "out"):
        assert path.read_bytes() == onnx.load(path).SerializeToString()


def test_each_open_axis_at_a_boundary_has_a_name_of_its_own():
    text = """g (float[n,4] x) => (float[m,4] y) {
        where = NonZero(x) a = Cast<to=1>(where) b = Transpose(a) c = Neg(a) d = Abs(b)
        e = MatMul(c, d) y = MatMul(e, w) }"""
    first, second = split_onnx(parse(text, w=(2, 4)), cut_points=[["a", "b"]])
    assert second.graph.input == first.graph.output
    _, third = split_onnx(second, cut_points=[["c", "d"]])
    ports = [*second.graph.input, *third.graph.input]
    dims = [dim for port in ports for dim in port.type.tensor_type.shape.dim if not dim.dim_value]
    assert all(dim.dim_param for dim in dims) and dims[0] != dims[1]
