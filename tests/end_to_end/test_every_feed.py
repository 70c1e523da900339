"""Generated models that mislead about their shapes, run as parts on shapes that no check saw."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import assume, event, given
from hypothesis import strategies as st
from onnx import helper

from onnxsplit import InfeasibleError, InputError, split_to_folder

from ..models.net import BOOL, LOCAL, MS, Net
from ..support import assert_same, default_session, normal, part_files, run_model, run_parts

CHANNELS = 8
AXIS_NAMES = ["h", "w", "unk__0", "unk__1", "unk__2", "?", "None", None, None, "a b", "model:h"]
UNSEEN_SHAPES = [(1, 13, 10), (3, 10, 17), (4, 1, 21)]


def spatial_layers(draw):
    """Each takes a graph and an image, and gives an image."""

    def ints(count, low, high):
        return [draw(st.integers(low, high)) for _ in range(count)]

    def kernel(g, side):
        return g.constant(g.normal(CHANNELS, CHANNELS, side, side, scale=0.3 / side))

    def conv(g, x):
        padding = draw(st.sampled_from([{"pads": [1] * 4}, {"auto_pad": "SAME_UPPER"}]))
        return g.op("Tanh", g.op("Conv", x, kernel(g, 3), strides=ints(2, 1, 2), **padding))

    def conv_transpose(g, x):
        padding = draw(st.sampled_from([{}, {"auto_pad": "SAME_LOWER"}]))
        return g.op("ConvTranspose", x, kernel(g, 1), strides=ints(2, 1, 2), **padding)

    def pool(g, x):
        window = {"kernel_shape": [2, 2], "strides": ints(2, 1, 3), "pads": [1] * 4}
        kind = draw(st.sampled_from(["MaxPool", "AveragePool"]))
        return g.op(kind, x, ceil_mode=draw(st.integers(0, 1)), **window)

    def resize(g, x):
        factors = [draw(st.sampled_from([0.7, 0.9, 1, 1.3, 2])) for _ in range(2)]
        return g.op("Resize", x, "", g.constant(np.float32([1, 1, *factors])))

    def flatten_and_back(g, x):
        flat = g.op("Reshape", x, g.constant(np.int64([0, CHANNELS, -1])))
        return g.op("Reshape", g.op("Softmax", flat, axis=1), g.op("Shape", x))

    def gelu(g, x):
        return g.op("Gelu", x, domain=MS)

    return [conv, conv_transpose, pool, resize, flatten_and_back, gelu]


@st.composite
def clean_models(draw):
    net = Net("misleading", Path())
    net.opsets[""] = draw(st.sampled_from([15, 17, 19, 21, 22]))
    simple = st.sampled_from(spatial_layers(draw))

    def untyped(graph):
        for value in (*graph.input[2:], *graph.output):
            if value.type.tensor_type.elem_type != BOOL:
                value.type.tensor_type.ClearField("shape")

    def choose(flag, then, otherwise):
        result = net.choose(flag, then, otherwise)
        for branch in net.graph.node[-1].attribute:
            untyped(branch.g)
        return result

    def is_single(x):
        return net.op("Equal", net.op("Shape", x, end=1), net.ints([1]))

    def restored(x, squeezed):
        return net.op("Reshape", net.op("Tanh", squeezed), net.op("Shape", x))

    def squeezing_if(x):
        squeeze = lambda g: g.op("Squeeze", x, net.ints([0]))  # noqa: E731
        return restored(x, choose(is_single(x), squeeze, lambda g: g.op("Identity", x)))

    def call(x, build):
        name = net.fresh("Function")
        net.function(name, ["a"], build)
        return net.op(name, x, domain=LOCAL)

    def growing_loop(x):
        result = net.repeat(2, x, lambda g, state: g.op("Concat", state, x, axis=2))
        untyped(net.graph.node[-1].attribute[0].g)
        return result

    layers = [
        *[lambda x: draw(simple)(net, x)] * 4,
        squeezing_if,
        lambda x: restored(x, call(x, lambda g, a: g.op("Squeeze", a))),
        lambda x: call(x, lambda g, a: draw(simple)(g, draw(simple)(g, a))),
        lambda x: choose(is_single(x), lambda g: draw(simple)(g, x), lambda g: draw(simple)(g, x)),
        growing_loop,
    ]
    names = draw(st.permutations(AXIS_NAMES))
    batch, means = names.pop(), []
    for name in ("x", "z")[: draw(st.integers(1, 2))]:
        height, width = names.pop(), names.pop()
        sides = draw(st.sampled_from([(height, width), (height, height), (10, 5), (5, width)]))
        x = net.declare(name, [batch, CHANNELS, *sides])
        for _ in range(draw(st.integers(1, 5))):
            x = draw(st.sampled_from(layers))(x)
        means.append(net.op("GlobalAveragePool", x))
    net.finish(net.op("Sum", x, *means), shape=[None] * 4)
    net.opsets[MS] = 1
    return net.model()


def feeds_at(model, batch, height, width):
    feeds = {}
    for index, value in enumerate(model.graph.input):
        wanted = (batch, CHANNELS, height + 2 * index, width + 5 * index)
        dims = value.type.tensor_type.shape.dim
        feeds[value.name] = normal(*(d.dim_value or n for d, n in zip(dims, wanted, strict=True)))
    return feeds


def with_value_info(draw, clean):
    """Declare the shapes of one traced run, or false ones."""
    model, exposed = onnx.ModelProto(), onnx.ModelProto()
    model.CopyFrom(clean)
    exposed.CopyFrom(clean)
    names = [node.output[0] for node in clean.graph.node[:-1]]
    exposed.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    traced = attempt(run_model, exposed, feeds_at(clean, draw(st.integers(1, 3)), 12, 12))
    style = draw(st.sampled_from(["none", "traced", "named", "false"]))
    for name in names if traced and style != "none" else ():
        dims = list(traced[name].shape)
        if style == "named" and len(dims) > 1:
            dims = [f"unk__{axis}" if axis != 1 else size for axis, size in enumerate(dims)]
        elif style == "false" and len(dims) > 1:
            dims = draw(st.sampled_from([dims, dims[1:], [*dims[:-1], 3], [None] * len(dims)]))
        element = helper.np_dtype_to_tensor_dtype(traced[name].dtype)
        model.graph.value_info.append(helper.make_tensor_value_info(name, element, dims))
    return model


def attempt(call, *arguments):
    try:
        return call(*arguments)
    except Exception:
        return None


def run_by_default(model, feeds):
    return default_session(model).run(None, feeds)[0]


@pytest.mark.slow
@given(clean_models(), st.data(), st.booleans())
def test_parts_run_in_default_sessions_wherever_their_model_does(clean, data, verify):
    model = with_value_info(data.draw, clean)
    computed = [node.output[0] for node in clean.graph.node[:-1] if node.op_type != "Constant"]
    how = data.draw(
        st.fixed_dictionaries({"n_parts": st.integers(2, 6)})
        | st.fixed_dictionaries({"cut_points": st.tuples(st.sampled_from(computed))})
    )
    with tempfile.TemporaryDirectory() as scratch:
        try:
            result = split_to_folder(model, Path(scratch, "out"), verify=verify, **how)
        except (InfeasibleError, InputError) as error:
            assert "at most" in str(error) or "cut at" in str(error)
            assume(False)
        assert not any("contradicted" in note for note in result.plan.notes)
        parts = part_files(Path(scratch, "out"))
        for shape in UNSEEN_SHAPES:
            feeds = feeds_at(model, *shape)
            expected, usual = (
                attempt(run_model, clean, feeds),
                attempt(run_by_default, model, feeds),
            )
            if expected and usual is not None and close(usual, expected["y"]):
                event("a shape was compared")
                assert_same(expected, run_parts(parts, feeds, opener=default_session), 1e-4)


def close(actual, expected):
    return actual.shape == expected.shape and np.allclose(actual, expected, atol=1e-5)
