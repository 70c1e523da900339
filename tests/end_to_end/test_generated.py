"""Random graphs, with each plan and each chain checked by an independent validator."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from onnxsplit import InfeasibleError, plan_split, split_onnx
from onnxsplit.model.files.read import read_model
from onnxsplit.model.files.write import to_proto

from ..models.awkward import shuffle_nodes
from ..models.net import FLOAT, LOCAL, WIDTH, Net
from ..support import assert_chain_equals, normal, passes_checker


@st.composite
def models(draw):
    net = Net("generated", Path())
    net.function("Blend", ["a", "b"], lambda g, a, b: g.op("Tanh", g.op("Sub", a, b)))
    values, weights = [net.input("x"), net.input("z")], [net.weight()]
    flag = net.input("flag", draw(st.booleans()), [])

    def pick(pool=values):
        return pool[-1 - draw(st.integers(0, len(pool) - 1))]

    def fresh_weight():
        weights.append(net.constant(net.matrix()) if draw(st.booleans()) else net.weight())
        return weights[-1]

    def halves():
        left, right = net.op("Split", pick(), out=2, axis=1, num_outputs=2)
        return net.op("Concat", right, left, axis=1)

    def reshaped():
        rows = net.op("Gather", net.op("Shape", pick()), net.ints([0]))
        shape = net.op("Concat", rows, net.ints([-1]), axis=0)
        return net.op("Reshape", net.op("Reshape", pick(), net.ints([-1])), shape)

    layers = [
        lambda: net.dense(pick(), fresh_weight()),
        lambda: net.dense(pick(), pick(weights)),
        lambda: net.dense(pick(), net.op("Transpose", pick(weights))),
        lambda: net.op("Add", pick(), pick()),
        lambda: net.op("Blend", pick(), pick(), domain=LOCAL),
        halves,
        reshaped,
        lambda: net.choose(
            flag,
            lambda g: g.dense(g.dense(pick(), pick(weights)), g.weight()),
            lambda g: g.op("Mul", g.dense(pick(), pick(weights)), pick()),
        ),
        lambda: net.repeat(2, pick(), lambda g, state: g.op("Sub", g.dense(state), pick())),
    ]
    for _ in range(draw(st.integers(2, 14))):
        values.append(draw(st.sampled_from(layers))())
    for name in dict.fromkeys([values[-1], *draw(st.lists(st.sampled_from(values), max_size=2))]):
        net.output(name, ["batch", WIDTH], FLOAT)
    if draw(st.booleans()):
        shuffle_nodes(net)
    return net.model(), net.feeds


def check_wiring(model, parts, plan, relay):
    given_so_far = {value.name for value in model.graph.input}
    for index, part in enumerate(parts):
        inputs, outputs = ([v.name for v in side] for side in (part.graph.input, part.graph.output))
        assert (tuple(inputs), tuple(outputs)) == (
            plan.parts[index].inputs,
            plan.parts[index].outputs,
        )
        assert outputs and given_so_far.issuperset(inputs)
        given_so_far = set(outputs) if relay else given_so_far | set(outputs)
    for cut, boundary in enumerate(plan.boundaries):
        made = {v.name for part in parts[: cut + 1] for v in part.graph.output}
        assert set(boundary) == made & {v.name for p in parts[cut + 1 :] for v in p.graph.input}


def check_contents(model, parts, plan):
    held = [node for part in parts for node in part.graph.node]
    assert all(node in model.graph.node for node in held)
    for node in model.graph.node:
        assert held.count(node) == 1 or (node.op_type in ("Constant", "Transpose") and node in held)
    for part, planned in zip(parts, plan.parts, strict=True):
        items = [*part.graph.node, *part.graph.initializer, *part.functions]
        assert abs(sum(item.ByteSize() for item in items) - planned.size) <= 16 * len(items)
    assert plan.lower_bound <= max(part.size for part in plan.parts)


@pytest.mark.slow
@given(models(), st.integers(1, 6), st.sampled_from(["auto", "single", "best"]), st.booleans())
def test_any_graph_splits_into_an_equal_chain(case, n_parts, strategy, relay):
    (model, feeds), options = case, {"strategy": strategy, "relay": relay}
    before = model.SerializeToString()
    try:
        plan, parts = plan_split(model, n_parts, **options), split_onnx(model, n_parts, **options)
    except InfeasibleError as error:
        most = int(str(error).split("at most ")[1].split()[0].rstrip(".,"))
        assert most < n_parts and len(split_onnx(model, most, **options)) == most
        return
    assert model.SerializeToString() == before and len(parts) == n_parts
    check_wiring(model, parts, plan, relay)
    if not plan.rewrites:
        check_contents(model, parts, plan)
    if strategy == "single":
        assert all(len(boundary) == 1 for boundary in plan.boundaries)
    assert all(map(passes_checker, parts))
    wider = feeds | {"x": normal(5, WIDTH), "z": normal(5, WIDTH, seed=1), "flag": ~feeds["flag"]}
    for sample in (feeds, {name: np.asarray(value) for name, value in wider.items()}):
        assert_chain_equals(model, parts, sample, relay=relay)


@given(models(), st.data())
def test_any_tensor_that_is_read_can_be_cut_at(case, data):
    model, feeds = case
    names = [node.output[0] for node in model.graph.node if node.op_type == "MatMul"]
    assume(names)
    name = data.draw(st.sampled_from(names))
    try:
        first, second = split_onnx(model, cut_points=[name])
    except ValueError as error:
        assert "no node after the cut reads it" in str(error) or "nothing to compute" in str(error)
        return
    assert first.graph.output[0].name == second.graph.input[0].name == name
    assert_chain_equals(model, [first, second], feeds)


@given(models())
def test_stripping_and_deduplicating_keep_the_results(case):
    model, feeds = case
    assert to_proto(read_model(model)) == model
    assert_chain_equals(model, split_onnx(model, 1, strip=True, dedupe=True), feeds)
