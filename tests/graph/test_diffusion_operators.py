"""The operators that onnxruntime's optimiser writes into diffusion models, which the CPU lacks."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from onnxsplit import split_onnx

from ..support import claimed, normal, parse, run_model

OPSETS = '"": 17, "com.microsoft": 1'
ATTENTION = "MultiHeadAttention<num_heads=2>"


def boundary(inputs, node, **weights):
    """Give the element type and the shape with which a node's output crosses a cut."""
    text = f"g ({inputs}) => (float16 z) {{ {node}  z = Neg(y) }}"
    halves = {name: np.float16(normal(*shape)) for name, shape in weights.items()}
    model = parse(text, OPSETS, 8, **halves)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    _, later = split_onnx(model, cut_points=["y"])
    tensor = later.graph.input[0].type.tensor_type
    return tensor.elem_type, claimed([d.dim_param or d.dim_value for d in tensor.shape.dim])


@given(
    st.tuples(st.integers(5, 9), st.integers(5, 9)),
    st.tuples(st.integers(1, 3), st.integers(1, 3)),
    st.lists(st.integers(1, 3), min_size=2, max_size=2),
    st.lists(st.integers(1, 2), min_size=2, max_size=2),
    st.lists(st.integers(0, 2), min_size=4, max_size=4) | st.sampled_from(["SAME_UPPER", "VALID"]),
)
def test_a_convolution_with_channels_last_has_the_sizes_of_a_plain_one(
    sides, kernel, strides, dilations, pads
):
    assume(pads != "SAME_UPPER" or dilations == [1, 1])  # which the CPU refuses
    padding = f'auto_pad="{pads}"' if isinstance(pads, str) else f"pads={pads}"
    attributes, (high, wide) = f"<strides={strides}, dilations={dilations}, {padding}>", sides
    plain = parse(
        f"g (float[2,4,{high},{wide}] x) => (float[?,?,?,?] y) {{ y = Conv{attributes}(x, w) }}",
        w=(6, 4, *kernel),
    )
    expected = run_model(plain, {"x": normal(2, 4, *sides)})["y"].transpose(0, 2, 3, 1).shape
    node = f"y = com.microsoft.NhwcConv{attributes}(x, w)"
    assert boundary(f"float16[2,{high},{wide},4] x", node, w=(6, *kernel, 4)) == (10, [*expected])


@pytest.mark.parametrize(
    ("inputs", "node", "shape"),
    [
        ("float16[b,h,w,8] x", "y = NhwcConv<pads=[1,1,1,1]>(x, k)", ["b", "h", "w", 6]),
        ("float16[b,h,w,8] x", "y = NhwcConv<strides=[2,2]>(x, k)", ["b", None, None, 6]),
        (
            "float16[b,h,w,8] x",
            "y = GroupNorm<groups=2, activation=1>(x, c, c)",
            ["b", "h", "w", 8],
        ),
        (
            "float16[b,h,w,8] x",
            "n, y = SkipGroupNorm<groups=2, activation=1>(x, c, c, x)",
            ["b", "h", "w", 8],
        ),
        ("float16[b,s,8] x", "y = BiasAdd(x, c, x)", ["b", "s", 8]),
        ("float16[b,s,8] x", "y = BiasSplitGelu(x, c)", ["b", "s", 4]),
        ("float16[b,s,2,3,4] x", f"y = {ATTENTION}(x)", ["b", "s", 8]),
        ("float16[3,s,8] x, float16[3,t,2,2,4] v", f"y = {ATTENTION}(x, v)", [3, "s", 8]),
        ("float16[3,5,8] x, float16[3,5,6] v", f"y = {ATTENTION}(x, x, v)", [3, 5, 6]),
        ("float16[3,s,8] x, float16[3,2,t,4] v", f"y = {ATTENTION}(x, v, v)", [3, "s", 8]),
    ],
)
def test_a_boundary_after_one_has_its_type_and_shape(inputs, node, shape):
    node = node.replace("= ", "= com.microsoft.", 1)
    assert boundary(inputs, node, k=(6, 3, 3, 8), c=(8,)) == (10, shape)
