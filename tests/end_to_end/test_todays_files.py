"""What current exporters and quantisers write: new operators and types, and marks for devices."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from onnxsplit import (
    InputError,
    export_folder,
    plan_split,
    run_folder,
    split_to_folder,
)

from ..support import (
    assert_chain_equals,
    normal,
    parse,
    part_files,
    passes_checker,
    python,
    run_model,
    saved,
)


def declared_inputs(path):
    return {
        port.name: [dim.dim_value or None for dim in port.type.tensor_type.shape.dim]
        for port in onnx.load(path).graph.input
    }


@pytest.mark.parametrize(("rows", "declared"), [("2", [2, 8]), ("n", [None, None])])
def test_after_a_vendors_operator_the_files_word_is_taken(tmp_path, rows, declared):
    model = parse(
        f"""g (float[{rows},8] x) => (float[{rows},8] y) <float[2,8] q> {{
            q = trt.Plugin(x)  h = MatMul(q, a)  y = MatMul(h, b) }}""",
        '"": 21, "trt": 1',
        a=(8, 8),
        b=(8, 8),
    )
    result = split_to_folder(model, tmp_path / "out", cut_points=["q"], verify=False)
    assert declared_inputs(result.files[1]) == {"q": declared}
    assert all(map(passes_checker, part_files(tmp_path / "out")))
    assert "Nothing here can infer or run Plugin" in " ".join(str(result).split())


def test_a_sample_has_a_grid_whose_product_is_its_patches(tmp_path):
    model = parse(
        """g (float[patches,24] pixel_values, int64[images,3] image_grid_thw)
            => (float[?,?,?,8] y) {
            rows = MatMul(pixel_values, a)  grid = Gather(image_grid_thw, first)
            merged = Div(grid, merge)  sizes = Concat<axis=0>(merged, width)
            blocks = Reshape(rows, sizes)  y = MatMul(blocks, b) }""",
        a=(24, 16),
        b=(64, 8),
        first=np.int64(0),
        merge=np.int64([1, 2, 2]),
        width=np.int64([64]),
    )
    assert split_to_folder(model, tmp_path / "out", 2).verification.passed


def narrowed(kind):
    """A model whose tensor `q` has a type that numpy lacks."""
    body = "q = QuantizeLinear(h, scale, zero)  d = DequantizeLinear(q, scale, zero)"
    weights = {"scale": np.float32(0.05), "zero": np.zeros((), kind)}
    if kind is ml_dtypes.bfloat16:
        body, weights = "q = Cast<to=16>(h)  d = Cast<to=1>(q)", {}
    text = f"g (float[n,8] x) => (float[n,8] y) {{ h = MatMul(x, a)  {body}  y = MatMul(d, b) }}"
    return parse(text, a=(8, 8), b=(8, 8), **weights)


@pytest.mark.parametrize("kind", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_the_runner_and_boundaries_carry_types_that_numpy_lacks(tmp_path, kind):
    model, feeds, out = narrowed(kind), {"x": normal(3, 8)}, tmp_path / "out"
    np.savez(sample := tmp_path / "in.npz", **feeds)
    split_to_folder(model, out, cut_points=["q"])
    export_folder(out, tmp_path / "boards", to="boards")
    python(tmp_path / "boards/run.py", sample, tmp_path / "y.npz", check=True)
    expected = run_model(model, feeds)["y"]
    np.testing.assert_allclose(np.load(tmp_path / "y.npz")["y"], expected, atol=1e-6)
    run_folder(out, sample, boundaries=tmp_path / "fed")
    (fed,) = (tmp_path / "fed/part-01").glob("*.npz")
    alone = split_to_folder(part_files(out)[1], tmp_path / "alone", 1, verify=False)
    assert np.load(fed)["q"].view(kind).shape == (3, 8) and alone.files
    np.testing.assert_allclose(run_folder(tmp_path / "alone", fed)["y"], expected, atol=1e-6)


def test_an_export_refuses_a_boundary_that_its_runner_cannot_carry(tmp_path):
    split_to_folder(narrowed(ml_dtypes.int4), tmp_path / "out", cut_points=["q"], verify=False)
    with pytest.raises(InputError, match="int4"):
        export_folder(tmp_path / "out", tmp_path / "boards", to="boards")


def marked(stages):
    """A stack of products, each in a pipeline stage and with its weight sharded."""
    body = " ".join(f"x{k + 1} = MatMul(x{k}, w{k})" for k in range(len(stages)))
    text = f"g (float[n,64] x0) => (float[n,64] x{len(stages)}) {{ {body} }}"
    model = parse(text, ir_version=11, **{f"w{k}": (64, 64) for k in range(len(stages))})
    model.configuration.add(name="two", num_devices=2)
    for node, stage in zip(model.graph.node, stages, strict=True):
        placed = node.device_configurations.add(configuration_id="two", pipeline_stage=stage)
        placed.sharding_spec.add(tensor_name=node.input[1], device=[0, 1])
    return model


def test_a_files_pipeline_stages_are_its_default_cuts(tmp_path):
    model = marked([0, 1, 1, 1, 4])
    result = split_to_folder(model, tmp_path / "out")
    assert [len(onnx.load(path).graph.node) for path in part_files(tmp_path / "out")] == [1, 3, 1]
    assert "the file's own pipeline stages" in " ".join(str(result).split())
    assert_chain_equals(model, tmp_path / "out", {"x0": normal(2, 64)})
    assert len(plan_split(model, 2).parts) == 2


def test_stages_that_run_backwards_are_refused():
    with pytest.raises(InputError, match="of a later stage"):
        plan_split(marked([1, 0]))


@pytest.mark.parametrize("option", ["slice", "dedupe"])
def test_a_sharding_spec_names_only_tensors_that_its_node_has(tmp_path, option):
    model = marked([0, 0, 0])
    model.graph.initializer[2].raw_data = model.graph.initializer[0].raw_data
    split_to_folder(model, tmp_path / "out", 4 if option == "slice" else 2, **{option: True})
    nodes = [node for path in part_files(tmp_path / "out") for node in onnx.load(path).graph.node]
    for node in nodes:
        (placed,) = node.device_configurations
        assert all(spec.tensor_name in node.input for spec in placed.sharding_spec)


def test_the_word_split_and_an_operator_that_the_model_lacks(cli, tmp_path):
    path = saved(marked([0] * 4), tmp_path / "m.onnx")
    status, out, _ = cli("split", path, "--unsupported", "Softmax", "-n", 3)
    assert status == 0 and "VERIFIED" in out and len(part_files(tmp_path / "m.parts")) == 3


@pytest.mark.parametrize(("hint", "declared"), [("1,8", [None, None]), ("n,8", [4, 8])])
def test_fixing_the_inputs_makes_no_traced_size_believed(tmp_path, hint, declared):
    model = parse(
        f"""g (float[n,8] x) => (float[n,8] y) <float[{hint}] q> {{
            q = trt.Plugin(x)  h = MatMul(q, a)  y = MatMul(h, a) }}""",
        '"": 21, "trt": 1',
        a=(8, 8),
    )
    options = {"fix_dims": True, "dims": {"n": 4}, "verify": False}
    result = split_to_folder(model, tmp_path / "out", cut_points=["q"], **options)
    assert declared_inputs(result.files[1]) == {"q": declared}


def test_a_vendors_operator_in_a_function_leaves_a_static_boundary(tmp_path):
    model = parse(
        """g (float[2,8] x) => (float[2,8] y) <float[2,8] q> { q = local.f(x)  y = MatMul(q, a) }
        <domain: "local", opset_import: ["trt": 1]> f (u) => (v) { v = trt.Plugin(u) }""",
        '"": 21, "trt": 1, "local": 1',
        a=(8, 8),
    )
    result = split_to_folder(model, tmp_path / "out", cut_points=["q"], verify=False)
    assert declared_inputs(result.files[1]) == {"q": [2, 8]}


def test_the_caches_of_a_prefill_cross_with_their_sizes(tmp_path):
    model = parse(
        """g (float[1,3,16] x) => (float[1,2,3,8] y) {
            h, k, v = Attention<q_num_heads=2, kv_num_heads=2>(x, x, x)
            y = Attention(k, k, v) }""",
        '"": 24',
    )
    result = split_to_folder(model, tmp_path / "out", cut_points=[["k", "v"]])
    assert declared_inputs(result.files[1]) == {"k": [1, 2, 3, 8], "v": [1, 2, 3, 8]}


def test_a_cap_chooses_its_own_cuts_in_a_marked_file():
    assert len(plan_split(marked([0, 0, 0, 1]), max_size="20kB").parts) == 4


def test_a_detectors_target_sizes_are_no_grid(tmp_path):
    model = parse(
        """g (float[n,3,8,8] images, int64[n,2] sizes) => (float[n,3,8,8] y, int64[n,2] z) {
            h = Relu(images)  y = Neg(h)  z = Neg(sizes) }"""
    )
    assert "images [1, 3, 8, 8]" in str(split_to_folder(model, tmp_path / "out", 2).verification)
