"""Articulation points, and where cuts fall."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxsplit import OnnxSplitting, demo_model, plan_split

from ..models.net import Net
from ..support import parse


def separates(model, removed):
    """Search the graph, in both directions, for a way from x to y that avoids one tensor."""
    weights = {tensor.name for tensor in model.graph.initializer}
    seen, pending = {"x", removed}, ["x"]
    while pending:
        name = pending.pop()
        for node in model.graph.node:
            if name in (touched := {*node.input, *node.output} - weights):
                pending += touched - seen
                seen |= touched
    return "y" not in seen


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3), st.booleans()), max_size=12),
    st.booleans(),
)
def test_cutting_points_are_exactly_the_tensors_that_separate_start_from_end(layers, weighted):
    net = Net("random", Path())
    tied, bias = net.weight(), net.init(net.normal(1))

    def layer(x):
        return net.op("MatMul", x, tied) if weighted else net.op("Add", x, bias)

    values = [layer(net.input())]
    for first, second, is_join in layers:
        left, right = (values[max(len(values) - 1 - back, 0)] for back in (first, second))
        values.append(net.op("Add", left, right) if is_join else layer(left))
    read = {name for node in net.graph.node for name in node.input}
    net.output(net.op("Sum", *(name for name in values if name not in read), out="y"))
    model = net.model()
    assert OnnxSplitting(model).cutting_points == [v for v in values if separates(model, v)]


def test_a_mask_that_every_layer_reads_hides_no_cutting_point():
    points = OnnxSplitting(demo_model()).cutting_points
    inner = [f"layer{index}.{name}" for index in range(8) for name in ("attended", "out")]
    assert points == ["embedded", *inner, "final_norm"]
    assert plan_split(demo_model(), 2).boundaries[0][1:] == ("mask_bias",)


def test_a_shape_read_early_and_used_late_hides_no_cutting_point(awkward):
    assert len(OnnxSplitting(awkward("late_shape")).cutting_points) >= 12


def test_two_heads_with_weight_are_both_ends():
    model = parse(
        """g (float[N,32] x) => (float[N,32] y, float[N,32] z) {
            stem = MatMul(x, a)  left = MatMul(stem, b)  y = MatMul(left, c)
            right = MatMul(stem, d)  z = Relu(right) }""",
        **dict.fromkeys("abcd", (32, 32)),
    )
    assert OnnxSplitting(model).cutting_points == ["stem"]


def test_wider_cuts_serve_where_no_articulation_point_does(awkward):
    path = awkward("unet_skips")
    narrow, best = (plan_split(path, 2, strategy=s) for s in ("single", "best"))
    assert len(narrow.boundaries[0]) == 1 < len(best.boundaries[0])
    assert plan_split(path, 2).heaviest == best.heaviest < narrow.heaviest / 1.15


def test_interleaved_branches_are_not_dragged_across_a_cut():
    net = Net("branches", Path())
    x = net.input()
    tips = [net.dense(x) for _ in range(40)]
    for _ in range(2):
        tips = [net.dense(tip) for tip in tips]
    total = tips[0]
    for tip in tips[1:]:
        total = net.op("Add", total, tip)
    net.finish(total)
    assert max(map(len, plan_split(net.model(), 4).boundaries)) <= 2


@pytest.mark.parametrize("n_parts", [2, 3, 4, 6])
def test_quantised_groups_are_cut_between_q_and_dq(awkward, n_parts):
    plan = plan_split(awkward("qdq_per_channel"), n_parts)
    assert all(names[0].startswith("quantizelinear") for names in plan.boundaries)


def test_a_product_stays_with_its_activation(chain):
    assert all(names[0].startswith("tanh") for names in plan_split(chain, 8).boundaries)


@pytest.mark.parametrize("n_parts", [2, 3, 4])
def test_a_cache_is_read_and_extended_in_one_part(awkward, n_parts):
    for part in plan_split(awkward("kv_cache"), n_parts).parts:
        pasts = {name.replace("past", "present") for name in part.inputs if "past" in name}
        assert pasts == {name for name in part.outputs if "present" in name}


def test_shape_arithmetic_before_the_first_weight_is_not_the_trunk():
    model = parse(
        """g (float[N,32] x) => (float[N,32] y) {
            a = Shape(x)  b = Abs(a)  c = Abs(b)  flat = Reshape(x, c)  y = MatMul(flat, w) }""",
        w=(32, 32),
    )
    assert OnnxSplitting(model).cutting_points == ["flat"]
