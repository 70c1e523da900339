"""The multi-node cases of onnx's own backend tests, against their expected outputs."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from onnxsplit import InfeasibleError, split_onnx

from ..models.backend import node_cases
from ..support import assert_same, normal, run_model, run_parts, session

pytestmark = pytest.mark.slow

LIGHT = sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))


def outputs_as_expected(case):
    """Return onnxruntime's outputs for the whole model, if it runs it and gets them right."""
    try:
        outputs = run_model(case.model, case.feeds)
        for name, value in case.expected.items():
            np.testing.assert_allclose(outputs[name], value, case.rtol, case.atol)
    except Exception:
        return None
    return outputs


def test_expanded_function_bodies_split_into_equal_chains():
    cases, split = [case for case in node_cases() if len(case.model.graph.node) > 1], 0
    for case in cases:
        graph, feeds = case.model.graph, case.feeds
        if (whole := outputs_as_expected(case)) is None:
            continue
        halves = any(np.asarray(value).dtype == np.float16 for value in whole.values())
        for n_parts in (2, 3):
            try:
                parts = split_onnx(case.model, n_parts)
            except InfeasibleError:
                assert sum(node.op_type != "Constant" for node in graph.node) < 8, case.name
                continue
            try:
                assert_same(whole, run_parts(parts, feeds), 1e-2 if halves else 0)
            except Exception as error:
                raise AssertionError(f"{case.name} in {n_parts} parts") from error
            split += 1
    print(f"{split} splits of {len(cases)} cases")
    assert split > 100


@pytest.mark.parametrize("path", LIGHT, ids=lambda path: path.stem)
def test_light_models_compute_the_same_in_every_part(path):
    """Their weights are all alike, so their own output is the same for any image. What leads to
    it is not."""
    model = onnx.load(path)
    graph = model.graph
    (image,) = (v for v in graph.input if v.name not in {t.name for t in graph.initializer})
    shape = [dim.dim_value for dim in image.type.tensor_type.shape.dim]
    before_softmax = [node.input[0] for node in graph.node if node.op_type == "Softmax"]
    graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, before_softmax))
    parts = split_onnx(model, 4)
    crossing = [value.name for part in parts[:-1] for value in part.graph.output]
    graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, crossing))
    whole, names = session(model), [value.name for value in graph.output]
    feeds = {image.name: 1e15 * normal(*shape)}  # their normalisations damp anything smaller
    expected = dict(zip(names, whole.run(None, feeds), strict=True))
    assert_same(expected, run_parts(parts, feeds))
    on_zeros = dict(zip(names, whole.run(None, {image.name: 0 * normal(*shape)}), strict=True))
    for part in parts:
        made = [value.name for value in part.graph.output]
        assert any(not np.array_equal(expected[name], on_zeros[name]) for name in made)
