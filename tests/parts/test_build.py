"""What a part keeps of its model."""

import onnx

from onnxsplit import split_onnx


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
