"""Cuts by the names that people have, and the words in which a plan describes them."""

from itertools import permutations

import numpy as np
import onnx
import pytest

from onnxsplit import (
    InfeasibleError,
    InputError,
    OnnxSplitting,
    inspect_model,
    plan_split,
    split_to_folder,
)

from ..support import assert_chain_equals, normal, parse

MODULES = [f"{stack}.layers.{k}" for stack in ("encoder", "decoder") for k in (1, 15)]


def stacks(named_by):
    """Four residual layers, whose modules show only in one kind of name."""
    body = " ".join(f"m{k} = MatMul(x{k}, w{k})  x{k + 1} = Add(m{k}, x{k})" for k in range(4))
    weights = {f"w{k}": (8, 8) for k in range(4)}
    model = parse(f"g (float[N,8] x0) => (float[N,8] x4) {{ {body} }}", **weights)
    for index, node in enumerate(model.graph.node):
        module = f"model.{MODULES[index // 2]}"
        node.name = f"node_{index}"
        if named_by == "nodes":
            node.name = f"/{module.replace('.', '/', 2)}/{node.op_type}"
        elif named_by == "metadata":
            scopes = repr(["", "model", module, node.name])
            node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=scopes)
        elif node.op_type == "MatMul":
            node.input[1] = model.graph.initializer[index // 2].name = f"{module}.weight"
    return model


@pytest.mark.parametrize("named_by", ["nodes", "metadata", "weights"])
def test_a_scope_is_cut_after_its_last_node(named_by):
    model = stacks(named_by)
    plan = plan_split(model, cut_points=["decoder/layers/1", "encoder", "encoder.layers.1"])
    assert plan.boundaries == (("x1",), ("x2",), ("x3",))
    places = ["after encoder.layers.1", "after model.encoder", "after decoder.layers.1"]
    assert [cut.place for cut in plan.cuts] == places
    assert all(cut.articulation_point for cut in plan.cuts)
    assert places[0] in str(plan) and places[0] in plan.to_html()
    with pytest.raises(InputError, match=r"'encoder\.layers\.15', 'decoder\.layers\.15'"):
        plan_split(model, cut_points=["layers.15"])
    with pytest.raises(InputError, match="no tensor, node or scope 'coder'"):
        plan_split(model, cut_points=["coder"])


def test_a_tensor_wins_over_a_node_and_a_node_over_a_scope():
    model = stacks("nodes")
    model.graph.node[0].name, model.graph.node[4].name = "x1", "encoder"
    plan = plan_split(model, cut_points=["x1", "encoder"])
    assert plan.boundaries == (("x1",), ("m2", "x2"))
    assert [cut.kind for cut in plan.cuts] == ["articulation point", "wider cut"]


@pytest.mark.parametrize("heavy", ["abc", "a", ""])
def test_each_head_can_have_a_part(heavy, tmp_path):
    heads = " ".join(f"{h} = MatMul(f, w{h})" if h in heavy else f"{h} = Neg(f)" for h in "abc")
    model = parse(
        f"""g (float[N,8] x) => (float[N,8] a, float[N,8] b, float[N,8] c) {{
            f = MatMul(x, w)  {heads} }}""",
        **{f"w{name}": (8, 8) for name in ("", *heavy)},
    )
    result = split_to_folder(model, tmp_path / "out", cut_points=["f", "a", "b"])
    assert [part.outputs for part in result.plan.parts] == [("f",), ("a",), ("b",), ("c",)]
    assert result.verification.passed


def two_branches():
    def branch(tag):
        return f"""{tag} () => (float[N,8] {tag}3) {{
            ["/h.0/MatMul"] {tag}1 = MatMul(x, u)  ["/h.1/MatMul"] {tag}2 = MatMul({tag}1, v)
            ["/h.2/MatMul"] {tag}3 = MatMul({tag}2, w) }}"""

    return parse(
        f"""g (float[N,8] x, bool flag) => (float[N,8] y) {{
            z = If(flag)<then_branch = {branch("a")}, else_branch = {branch("b")}>
            y = Neg(z) }}""",
        **dict.fromkeys("uvw", (8, 8)),
    )


@pytest.mark.parametrize(
    ("cuts", "weights"),
    [
        (["a1"], [1, 2]),
        (["b2", "a1"], [1, 1, 1]),
        (["h.1"], [2, 1]),
        (["/h.0/MatMul", "a3"], [1, 2, 0]),
    ],
)
def test_a_cut_inside_an_if_opens_it(cuts, weights, tmp_path):
    model = two_branches()
    result = split_to_folder(model, tmp_path / "out", cut_points=cuts)
    assert result.verification.passed
    assert [len(onnx.load(file).graph.initializer) for file in result.files[:-1]] == weights
    for flag in (True, False):
        assert_chain_equals(model, tmp_path / "out", {"x": normal(2, 8), "flag": np.array(flag)})


def test_a_name_in_a_loop_says_where_to_cut_instead():
    model = parse(
        """g (float[8] x, int64 n) => (float[8] y) {
            z = Loop(n, "", x)<body = b (int64 i, bool c, float[8] h) => (bool d, float[8] k) {
                d = Identity(c)  inner = Neg(h)  k = Abs(inner) }>  y = Neg(z) }"""
    )
    with pytest.raises(InputError, match=r"within Loop.*Cut at 'z' instead"):
        plan_split(model, cut_points=["inner"])


def test_slicing_beside_named_cuts_is_not_passed_over_in_silence():
    assert "divided nothing" in str(plan_split(stacks("nodes"), cut_points=["x1"], slice=True))


def test_a_trunk_that_narrows_to_one_node_has_cut_points():
    body = " ".join(
        f"""a{k} = MatMul(n{k}, up{k})  b{k} = MatMul(a{k}, down{k})
        n{k + 1}, "", "", r{k + 1} = com.microsoft.SkipSimplifiedLayerNormalization(
            r{k}, b{k}, g)"""
        for k in range(6)
    )
    weights = {f"up{k}": (16, 32) for k in range(6)} | {f"down{k}": (32, 16) for k in range(6)}
    model = parse(
        f"g (float[1,4,16] r0) => (float[1,4,16] n6) {{ n0 = Mul(r0, g)  {body} }}",
        '"": 21, "com.microsoft": 1',
        g=(16,),
        **weights,
    )
    points = [point for point in inspect_model(model).cut_points if point.name[0] == "n"]
    points = [point for point in points if point.size == 2 * 256]
    assert [point.name for point in points] == [f"n{k}" for k in range(1, 6)]
    assert not {point.name for point in points} & set(OnnxSplitting(model).cutting_points)
    plan = plan_split(model, 3)
    assert [set(names) for names in plan.boundaries] == [{"n2", "r2"}, {"n4", "r4"}]
    assert all(cut.articulation_point for cut in plan.cuts)


def test_a_scope_may_run_on_into_an_if():
    model = two_branches()
    model.graph.node.insert(0, onnx.helper.make_node("Abs", ["flag_x"], ["x"], "/h.1/before/Abs"))
    model.graph.input[0].name = "flag_x"
    assert plan_split(model, cut_points=["h.1"]).cuts[0].place == "after h.1"


def test_branches_that_cannot_be_parted_at_a_name_say_so():
    model = two_branches()
    first, _, last = model.graph.node[0].attribute[1].g.node
    first.input[1], last.input[1] = "w", "u"
    with pytest.raises(InfeasibleError, match="different orders"):
        plan_split(model, cut_points=["a1"])


@pytest.mark.parametrize("names", [["a", "b"], ["side", "main"]])
def test_what_follows_an_end_node_on_a_light_head_comes_after_the_cut(names):
    model = parse(
        """g (float[N,8] x) => (float[N,8] p, float[N,8] y) {
            f = MatMul(x, u)  ["side"] a = Relu(f)  p = Sigmoid(a)
            ["main"] b = MatMul(f, v)  y = MatMul(b, w) }""",
        **dict.fromkeys("uvw", (8, 8)),
    )
    assert plan_split(model, cut_points=[names]).boundaries == (("a", "b"),)


def two_towers():
    layers = (f"{t}{k + 1} = MatMul({t}{k}, w{t}{k})" for t in "ab" for k in range(4))
    weights = {f"w{t}{k}": (8, 8) for t in "ab" for k in range(4)}
    body = f"a0 = Neg(x)  b0 = Abs(x)  {' '.join(layers)}  y = Add(a4, b4)"
    return parse(f"g (float[N,8] x) => (float[N,8] y) {{ {body} }}", **weights)


@pytest.mark.parametrize("cuts", list(permutations([["a1", "b1"], ["a2"], ["b2", "a3"], ["b3"]])))
def test_cuts_that_can_all_be_met_are_met_in_any_order(cuts):
    plan = plan_split(two_towers(), cut_points=cuts)
    assert sorted(names[0] for names in plan.boundaries) == ["a1", "a2", "b2", "b3"]
    assert plan.boundaries[0] == ("a1", "b1")


def test_cuts_that_cross_are_refused_as_such():
    with pytest.raises(InputError, match="do not cross each other"):
        plan_split(two_towers(), cut_points=[["a1", "b2"], ["a2", "b1"]])


def test_a_name_that_fix_dims_makes_a_constant_is_passed_over():
    model = parse(
        """g (int64[1,s] ids) => (float[1,s,8] y) {
            words = Gather(table, ids)  length = Shape<start=1>(ids)
            places = Slice(table, zero, length, zero)  both = Add(words, places)
            y = MatMul(both, w) }""",
        table=(50, 8),
        w=(8, 8),
        zero=np.int64([0]),
    )
    static = {"fix_dims": True, "dims": {"s": 5}}
    for names in (["words", "places"], ["length,words"]):
        assert plan_split(model, cut_points=[names], **static).boundaries == (("words",),)
    with pytest.raises(InputError, match="has made it a constant"):
        plan_split(model, cut_points=["places"], **static)
