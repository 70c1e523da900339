"""Inferred types against what onnxruntime really makes, operator by operator."""

import os

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from onnxsplit.model.files.read import read_model
from onnxsplit.model.graph.agreement import ALWAYS_AGREED, PARTLY_AGREED
from onnxsplit.model.graph.arithmetic import OPERATORS, evaluate
from onnxsplit.model.graph.value_type import value_type
from onnxsplit.split.probe.workload import Workload

from ..models.backend import node_cases
from ..models.operators import RECIPES, draw_model
from ..support import normal, parse, run_model

DRAWS = 3 * int(os.environ.get("ONNXSPLIT_EXAMPLES", 60))
NEWEST_OPSET = 28
"""The newest that onnxruntime loads."""


def our_types(model):
    return Workload.of(()).analyse(read_model(model)).types


def onnx_types(model):
    outputs = onnx.shape_inference.infer_shapes(model).graph.output
    return {value.name: value_type(value.type) for value in outputs}


def outputs_of(model, feeds):
    """Return the tensors that a model gives, or none if it is not valid."""
    try:
        outputs = run_model(model, feeds, threads=1)
    except Exception:
        return {}
    return {name: value for name, value in outputs.items() if isinstance(value, np.ndarray)}


def holds(types, model, feeds, outputs):
    sizes = {
        dim.dim_param: size
        for value in model.graph.input
        if isinstance(feeds.get(value.name), np.ndarray)
        for dim, size in zip(
            value.type.tensor_type.shape.dim, feeds[value.name].shape, strict=False
        )
    }
    for name, array in outputs.items():
        if (typed := types.get(name)) and typed.dims is not None:
            claimed = [sizes.get(dim, dim) for dim in typed.dims]
            pairs = zip(claimed, array.shape, strict=False)
            if len(claimed) != array.ndim or any(dim not in (None, size) for dim, size in pairs):
                return False
    return True


@pytest.mark.parametrize("op_type", RECIPES)
def test_what_we_infer_holds_over_an_operators_attributes(op_type):
    ran = ranked = 0
    for seed in range(DRAWS if op_type in PARTLY_AGREED else DRAWS // 3):
        model, feeds = draw_model(op_type, seed)
        if outputs := outputs_of(model, feeds):
            types = our_types(model)
            assert holds(types, model, feeds, outputs), onnx.printer.to_text(model)
            ran, ranked = ran + 1, ranked + ("out0" in types and types["out0"].ranked)
    assert ran >= 3 and ranked > ran / 2


@pytest.mark.parametrize("op_type", PARTLY_AGREED)
def test_onnx_alone_is_wrong_wherever_we_doubt_it(op_type):
    """If this fails, a newer onnx or onnxruntime has mended it. The rule stays for older ones."""
    cases = (draw_model(op_type, seed) for seed in range(3000))
    assert not all(holds(onnx_types(m), m, feeds, outputs_of(m, feeds)) for m, feeds in cases)


SEQUENCES = [
    "s = SplitToSequence<axis=1>(x, two)  y = SequenceAt(s, last)",
    "s = SplitToSequence<axis=1, keepdims=0>(x)  y = SequenceAt(s, last)",
    "s = SplitToSequence(x, two)  y = SequenceAt(s, last)",
    "t = Transpose(x)  s = SequenceConstruct(x, t)  y = SequenceAt(s, last)",
    "s = SequenceConstruct(x, x)  r = SequenceErase(s)  y = ConcatFromSequence<axis=1>(r)",
    "s = SequenceEmpty()  r = SequenceInsert(s, x)  y = ConcatFromSequence<axis=0, new_axis=1>(r)",
    "t = Transpose(x)  s = SequenceConstruct(x)  r = SequenceInsert(s, t)  y = SequenceAt(r, last)",
    "s = SequenceConstruct(x)  y = SequenceLength(s)",
    "o = Optional(x)  y = OptionalGetElement(o)",
    "o = Optional(x)  y = OptionalHasElement(o)",
]
SET_ASIDE = {
    "CastMap": "it reads a map, so only its rank is kept",
    "DictVectorizer": "it reads a map, so only its rank is kept",
    "ImageDecoder": "onnxruntime has no kernel for it",
    "SequenceMap": "it gives sequences, whose sizes are not kept",
    "SwiGLU": "onnxruntime has no kernel for the Swish of its opset, into which it expands",
    "ZipMap": "it gives a sequence of maps, which has no shape",
}
BY_THE_DATA = {
    "Compress",
    "Loop",
    "NonMaxSuppression",
    "NonZero",
    "StringNormalizer",
    "StringSplit",
    "Unique",
}
"""The operators whose outputs may have open sizes though their inputs have none."""


def through_a_container(body, dims="3,4"):
    model = parse(
        f"g (float[{dims}] x) => (float y) {{ {body} }}", two=np.int64(2), last=np.int64(-1)
    )
    model.graph.output[0].ClearField("type")
    return model


@pytest.mark.parametrize("body", SEQUENCES)
@pytest.mark.parametrize("dims", ["3,4", "n,4", "3,?"])
def test_what_we_infer_holds_through_sequences_and_optionals(body, dims):
    model, feeds = through_a_container(body, dims), {"x": normal(3, 4)}
    assert (outputs := outputs_of(model, feeds)) and holds(our_types(model), model, feeds, outputs)


def test_even_pieces_of_a_static_tensor_are_static():
    assert our_types(through_a_container(SEQUENCES[0]))["y"].dims == (3, 2)


def prepared(case):
    """Return a case that onnxruntime may load, with its small inputs as constants."""
    model, feeds = onnx.ModelProto(), dict(case.feeds)
    model.CopyFrom(case.model)
    model.ir_version = min(model.ir_version, 13)
    for opset in model.opset_import:
        opset.version = min(opset.version, NEWEST_OPSET)
    for value in model.graph.output:
        value.ClearField("type")
    for value in list(model.graph.input):
        if isinstance(feed := feeds[value.name], np.ndarray) and feed.size < 9 and feed.ndim < 2:
            model.graph.initializer.append(
                numpy_helper.from_array(feeds.pop(value.name), value.name)
            )
            model.graph.input.remove(value)
    return model, feeds


def with_open_sizes(model):
    """Yield a model with the sizes of each input unknown, and then with all sizes named."""
    inputs = range(len(model.graph.input))
    for chosen, is_named in [*(([k], False) for k in inputs), (inputs, True)]:
        (opened := onnx.ModelProto()).CopyFrom(model)
        for k in chosen:
            for axis, dim in enumerate(opened.graph.input[k].type.tensor_type.shape.dim):
                dim.Clear()
                if is_named:
                    dim.dim_param = f"size_{k}_{axis}"
        yield opened


@pytest.mark.slow
def test_every_operator_that_onnxruntime_loads_is_compared_with_it_or_set_aside():
    compared = {name.rpartition(":")[2] for name in RECIPES}
    compared.update(
        node.op_type for body in SEQUENCES for node in through_a_container(body).graph.node
    )
    for case in node_cases():
        model, feeds = prepared(case)
        if outputs := outputs_of(model, feeds):
            types, operators = our_types(model), {node.op_type for node in model.graph.node}
            assert holds(types, model, feeds, outputs), case.name
            compared |= operators
            if len(model.graph.node) == 1:
                is_static = all(name in types and types[name].is_static for name in outputs)
                is_scan_8 = case.name == "test_scan_sum"  # which is fed its sequences' lengths
                assert is_static or is_scan_8 or operators <= BY_THE_DATA, case.name
                for each in with_open_sizes(model):
                    assert holds(our_types(each), each, feeds, outputs), case.name
    loaded = {(each.domain, each.name) for each in get_all_operator_schema()}
    operators = {s.name for s in onnx.defs.get_all_schemas() if (s.domain, s.name) in loaded}
    assert operators - compared == SET_ASIDE.keys()
    assert compared >= {*ALWAYS_AGREED, *PARTLY_AGREED}


ARITHMETIC = [
    *(f"{op}(a, b)" for op in ("Add", "Sub", "Mul", "Div", "Mod", "Mod<fmod=1>", "Max", "Min")),
    *(f"{op}(a, b)" for op in ("Equal", "Less", "Greater", "Concat<axis=0>")),
    *("Abs(a)", "Neg(a)", "Identity(a)", "Transpose(a)", "ReduceProd(a)", "Cast<to=1>(a)"),
    *("Ceil(f)", "Floor(f)", "Sqrt(f)", "Cast<to=7>(f)", "Div(f, f)", "Not(c)", "Where(c, a, b)"),
    *(
        "Gather(a, i)",
        "Unsqueeze(a, zero)",
        "Squeeze(i, zero)",
        "Reshape(a, any)",
        "Expand(i, four)",
    ),
    *("And(c, c)", "Or(c, c)", "GreaterOrEqual(a, b)", "LessOrEqual(a, b)", "Clip(b, p, q)"),
    *("Flatten<axis=0>(a)", "Reciprocal(f)", "Round(f)", "Tile(b, four)", "Split(a, four)"),
    *("ReduceMax(b)", "ReduceMin<keepdims=0>(b)", "ReduceSum(b, zero)"),
    *("Slice(a, i, j, zero, k)", "ConstantOfShape(four)", "Range(p, q, r)"),
]


def test_shape_arithmetic_gives_what_onnxruntime_does():
    random, evaluated = np.random.default_rng(0), set()
    for text in ARITHMETIC * 12:
        values = {
            "a": random.integers(-9, 9, 4) * random.choice([1, 2**55]),
            "b": random.choice([-4, -1, 2, 3], 4),
            "f": np.abs(normal(4, seed=int(random.integers(99)))) * 9,
            "c": random.random(4) < 0.5,
            **{name: random.integers(-6, 6, 1) for name in "ij"},
            "k": random.choice([-2, -1, 1, 3], 1),
            **{name: np.array(random.choice([-3, -1, 2, 5])) for name in "pqr"},
            "zero": np.int64([0]),
            "any": np.int64([-1, 2]),
            "four": np.int64([4]),
        }
        if "Prod" in text or "fmod" in text:
            values["a"] = random.integers(-9, 9, 4)
        model = parse(f"g () => (float y) {{ y = {text} }}", **values)
        model.graph.output[0].ClearField("type")
        (node,) = model.graph.node
        ours, theirs = evaluate(node, [values[name] for name in node.input]), outputs_of(model, {})
        if ours is not None and theirs:
            np.testing.assert_array_equal(ours, theirs["y"], text, strict=True)
            evaluated.add(node.op_type)
    assert evaluated == OPERATORS.keys()
