"""Each way of dividing an operator, against the operator itself."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from onnxsplit import InfeasibleError, plan_split, split_onnx, split_to_folder, verify_folder
from onnxsplit.model.files.read import read_model
from onnxsplit.model.files.write import to_proto
from onnxsplit.split.probe.workload import Workload
from onnxsplit.split.rewrite.apply import apply_rewrites, divider_of
from onnxsplit.split.rewrite.editor import Editor
from onnxsplit.split.rewrite.rewriter import DuplicateFinder

from ..support import (
    assert_chain_equals,
    assert_same,
    normal,
    parse,
    passes_checker,
    run_model,
    saved,
)

OPSETS = '"": 21, "com.microsoft": 1'
INT4 = helper.tensor_dtype_to_np_dtype(TensorProto.INT4)


def integers(shape, dtype, high=100):
    return np.random.default_rng(1).integers(0, high, shape).astype(dtype)


def assert_divides(data, body, x, tolerance=1e-5, opsets=OPSETS, **weights):
    """Divide the last node at some of the places where it can be divided."""
    element = TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(x.dtype)).lower()
    declared = f"{element}{list(x.shape) if x.ndim else ''}"
    model = parse(f"g ({declared} x) => (float[?] z) {{ {body} }}", opsets, **weights)
    model.graph.output[0].CopyFrom(helper.make_empty_tensor_value_info("y"))
    analysis = Workload.of(()).analyse(read_model(model))
    last = len(model.graph.node) - 1
    request = divider_of(analysis.flow, last).finest(analysis, Editor(analysis.model), last, 8)
    cuts = sorted(data.draw(st.sets(st.sampled_from(request.divide_at), min_size=1, max_size=3)))
    requests = [replace(request, divide_at=tuple(cuts))]
    divided = to_proto(apply_rewrites(analysis, requests, DuplicateFinder(analysis.model.store))[0])
    assert (
        sum(n.op_type == model.graph.node[-1].op_type for n in divided.graph.node) == len(cuts) + 1
    )
    stored = [sum(len(t.raw_data) for t in m.graph.initializer) for m in (model, divided)]
    assert stored[0] == stored[1]
    assert_same(run_model(model, {"x": x}), run_model(divided, {"x": x}), tolerance)


@given(
    st.data(),
    st.sampled_from([(40, 9), (40, 3, 11), (12, 40)]),
    st.sampled_from([(), (5,), (2, 3)]),
)
def test_gather_is_bit_identical_with_negative_indices(data, shape, index_shape):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    indices = np.asarray(integers(index_shape, np.int64, 2 * shape[axis]) - shape[axis])
    opsets = f'"": {data.draw(st.sampled_from([9, 11, 21]))}'
    assert_divides(data, f"y = Gather<axis={axis}>(w, x)", indices, 0, opsets, w=shape)


@given(
    st.data(),
    st.sampled_from([(24,), (3, 24), (2, 3, 24)]),
    st.sampled_from([(24, 37), (2, 24, 37)]),
)
def test_matmul(data, x, w):
    assert_divides(data, "y = MatMul(x, w)", normal(*x), w=w)


@given(st.data(), st.integers(0, 1), st.sampled_from([(), (1,), (37,), (3, 1), (3, 37)]))
def test_gemm(data, transposed, bias):
    body = f"y = Gemm<transB={transposed}, alpha=0.5, beta=2.0>(x, w, b)"
    assert_divides(
        data, body, normal(3, 24), w=(37, 24) if transposed else (24, 37), b=normal(*bias)
    )


@given(st.data(), st.sampled_from([("Conv", (20, 4, 3, 3)), ("ConvTranspose", (4, 20, 3, 3))]))
def test_convolutions(data, case):
    assert_divides(
        data, f"y = {case[0]}<strides=[2,1]>(x, w, b)", normal(2, 4, 6, 6), w=case[1], b=(20,)
    )


@given(st.data(), st.sampled_from([(), (37,)]))
def test_matmul_integer(data, zero_shape):
    weights = {
        "w": integers((24, 37), np.uint8),
        "z": integers(zero_shape, np.uint8),
        "a": np.uint8(3),
    }
    assert_divides(data, "y = MatMulInteger(x, w, a, z)", integers((3, 24), np.uint8), 0, **weights)


@given(
    st.data(),
    st.sampled_from(
        [
            ("axis=1", ()),
            ("axis=0", (64,)),
            ("axis=1", (32,)),
            ("axis=0, block_size=16", (4, 32)),
            ("axis=1, block_size=16", (64, 2)),
        ]
    ),
    st.sampled_from([np.int8, INT4]),
    st.booleans(),
)
def test_behind_dequantize_cast_and_transpose(data, case, dtype, transposed):
    attributes, scales = case
    assume(dtype is np.int8 or scales != (64, 2))  # two zero points in one byte cannot be parted
    body = f"""a = DequantizeLinear<{attributes}>(w, s, z)  b = Cast<to=11>(a)  c = Cast<to=1>(b)
        d = {"Transpose" if transposed else "Identity"}(c)  y = MatMul(x, d)"""
    weights = {
        "w": integers((64, 32), dtype, 7),
        "s": normal(*scales),
        "z": integers(scales, dtype, 3),
    }
    assert_divides(data, body, normal(3, 32 if transposed else 64), 1e-4, **weights)


@given(st.data(), st.booleans(), st.booleans())
def test_matmul_nbits(data, flat, with_extras):
    weights = {"w": integers((20, 3, 8), np.uint8, 256), "s": (60,) if flat else (20, 3)}
    extras = (
        {"z": integers((40,) if flat else (20, 2), np.uint8, 256), "b": (20,)}
        if with_extras
        else {}
    )
    operands = 'x, w, s, z, "", b' if with_extras else "x, w, s"
    body = f"y = com.microsoft.MatMulNBits<K=48, N=20, bits=4, block_size=16>({operands})"
    assert_divides(data, body, normal(3, 48), 1e-4, **weights, **extras)


@given(st.data(), st.sampled_from([(INT4, 96, 6), (np.uint8, 48, 3)]), st.booleans())
def test_gather_block_quantized(data, case, with_zeros):
    dtype, width, zeros = case
    weights = {"w": integers((30, width), dtype, 7), "s": (30, 6)}
    weights |= {"z": integers((30, zeros), dtype, 7)} if with_zeros else {}
    body = f"y = com.microsoft.GatherBlockQuantized<block_size=16>(w, x, s{', z' * with_zeros})"
    assert_divides(data, body, np.int64([[0, -1, 17]]), 0, **weights)


@pytest.fixture
def embedding():
    return parse(
        """g (int64[N] ids) => (float[N,256] y) {
            a = Gather(table, ids)  b = MatMul(a, v)  c = Relu(b)  y = MatMul(c, w) }""",
        table=(1536, 256),
        v=(256, 256),
        w=(256, 256),
    )


def test_without_slice_the_plan_says_what_it_would_give(embedding):
    plan = plan_split(embedding, 4)
    promised = f" {plan_split(embedding, 4, slice=True).heaviest / plan.heaviest:.0%} "
    assert (
        "'table'" in plan.held_by and "`slice=True`" in plan.notes[0] and promised in plan.notes[0]
    )


@pytest.mark.parametrize("external_data", ["always", "never"])
def test_an_operator_is_cut_into_no_more_pieces_than_it_needs(embedding, tmp_path, external_data):
    path, out = saved(embedding, tmp_path / "m.onnx"), tmp_path / "out"
    result = split_to_folder(path, out, 4, slice=True, external_data=external_data)
    assert result.plan.rewrites == ("sliced Gather 'a' into 3 pieces",) and result.plan.gap < 0.02
    assert result.plan.held_by is None and result.plan.lower_bound == result.plan.size / 4
    assert "bit-identical" in verify_folder(out).checks[1].detail
    assert all(passes_checker(file) for file in result.files if file.suffix == ".onnx")
    table = numpy_helper.to_array(embedding.graph.initializer[0]).copy()
    table[1535, 255] += 1
    embedding.graph.initializer[0].raw_data = table.tobytes()
    assert verify_folder(out, embedding).failed


def test_an_even_plan_is_not_sliced(chain):
    assert not plan_split(chain, 4, slice=True).rewrites


def test_slicing_meets_a_cap_that_one_weight_breaks(embedding):
    parts = split_onnx(embedding, max_size="800kB", slice=True)
    assert len(parts) == 3 and all(part.ByteSize() <= 800_000 for part in parts)
    assert_chain_equals(embedding, parts, {"ids": np.int64([-1, 0, 383])}, 1e-5)


def test_what_cannot_be_divided_is_left_whole_with_the_reason(embedding):
    embedding.graph.input.append(helper.make_tensor_value_info("table", 1, [1536, 256]))
    plan = plan_split(embedding, 2, slice=True)
    assert not plan.rewrites and "left whole: a feed may override its weight" in plan.notes[0]


@pytest.mark.parametrize(
    "options", [{"max_memory": ["1.6MB", "1GB"], "speeds": [20, 1]}, {"max_size": 99}]
)
def test_slicing_is_not_offered_where_it_gives_nothing(embedding, options):
    try:
        said = str(plan_split(embedding, **options))
    except InfeasibleError as refusal:
        said = str(refusal)
    assert "slice" not in said


@pytest.mark.parametrize("shape", [[32768, 64], [0, -1]])
def test_a_tied_int4_table_behind_a_reshape(shape, tmp_path):
    model = parse(
        """g (int64[b,s] ids) => (float[b,s,32768] y) {
            table = Reshape(packed, shape)
            e = com.microsoft.GatherBlockQuantized<bits=4, block_size=32>(table, ids, scales)
            y = com.microsoft.MatMulNBits<K=128, N=32768, bits=4, block_size=32>(
                e, packed, scales) }""",
        OPSETS,
        packed=integers((32768, 4, 16), np.uint8, 256),
        scales=(32768, 4),
        shape=np.int64(shape),
    )
    result = split_to_folder(model, tmp_path / "out", 4, slice=True)
    sizes = [part.size for part in result.plan.parts]
    assert result.verification.passed and max(sizes) <= 1.1 * np.mean(sizes)
