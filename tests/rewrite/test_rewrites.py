"""Opening wrappers, deduplicating and stripping."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper

from onnxsplit import plan_split, split_onnx, split_to_folder, verify_folder
from onnxsplit.model.files.read import read_model
from onnxsplit.progress import Observer, observing
from onnxsplit.split.probe.workload import Workload
from onnxsplit.split.rewrite.apply import apply_rewrites
from onnxsplit.split.rewrite.rewriter import DuplicateFinder, Rewrite

from ..models.net import LOCAL, Net
from ..support import assert_chain_equals, normal, parse, passes_checker, saved


def merged_model(then_layers, else_layers, weights=8):
    """One If. Each branch applies some of the shared weights, or (for None) one of its own."""
    net = Net("merged", Path())
    x, shared = net.input(), [net.weight() for _ in range(weights)]

    def branch(layers):
        scope, states = net.scope("branch"), [x]
        for layer in layers:
            mixed = scope.dense(states[-1], None if layer is None else shared[layer])
            states.append(scope.op("Add", states[-1], mixed))
        scope.output(scope.op("Reshape", states[-1], scope.op("Shape", states[1]), out="y"))
        scope.output(states[1])
        return scope.graph

    bodies = {"then_branch": branch(then_layers), "else_branch": branch(else_layers)}
    for name in net.op("If", net.input("flag", True, []), out=["y", "z"], **bodies):
        net.output(name)
    return net.model()


def both_ways(model, parts):
    for flag in (True, False):
        assert_chain_equals(model, parts, {"x": normal(5, 32), "flag": np.array(flag)})


def test_a_merged_model_is_opened_with_each_weight_in_one_part(tmp_path):
    model = merged_model(range(8), [0, 1, 3, 4, 6, 7])
    result = split_to_folder(saved(model, tmp_path / "m.onnx"), tmp_path / "out", 4)
    assert result.plan.rewrites == ("opened If 'y' into 4 pieces",)
    parts = [onnx.load(path) for path in result.files[:-1]]
    assert [len(part.graph.initializer) for part in parts] == [2] * 4
    assert all(map(passes_checker, parts)) and verify_folder(tmp_path / "out").passed
    assert json.loads(result.files[-1].read_text())["rewrites"][0]["kind"] == "open"
    both_ways(model, parts)


layer_lists = st.lists(st.none() | st.integers(0, 3), min_size=1, max_size=5)


@pytest.mark.slow
@given(layer_lists, layer_lists, st.integers(2, 3))
def test_any_if_opens_into_an_equal_chain(then_layers, else_layers, n_parts):
    model = merged_model([None, None, *then_layers], else_layers, weights=4)
    parts = split_onnx(model, n_parts)
    assert all(map(passes_checker, parts))
    both_ways(model, parts)


@given(st.integers(2, 5), st.booleans(), st.booleans(), st.integers(2, 3))
def test_any_heavy_call_inlines_into_an_equal_chain(depth, nested, own_weights, n_parts):
    net = Net("calls", Path())

    def body(g, h, w):
        for _ in range(depth):
            h = g.op("LeakyRelu", g.op("MatMul", h, g.constant(g.matrix()) if own_weights else w))
            g.graph.node[-1].attribute.append(
                onnx.AttributeProto(name="alpha", type="FLOAT", ref_attr_name="slope")
            )
        return h

    net.function("Inner", ["a", "w"], body).attribute_proto.append(
        helper.make_attribute("slope", 0.3)
    )
    net.function("Outer", ["a", "w"], lambda g, a, w: g.op("Inner", a, w, domain=LOCAL, slope=0.7))
    net.op("Outer" if nested else "Inner", net.input(), net.weight(), domain=LOCAL, out="y")
    net.output("y")
    parts = split_onnx(net.model(), n_parts)
    assert all(map(passes_checker, parts))
    assert_chain_equals(net.model(), parts, net.feeds)


def test_only_the_calls_that_a_cut_falls_in_are_inlined():
    net = Net("calls", Path())
    net.function("Pair", ["a", "v", "w"], lambda g, a, v, w: g.dense(g.dense(a, v), w))
    h = net.input()
    for _ in range(3):
        h = net.op("Pair", h, net.weight(), net.weight(), domain=LOCAL)
    net.finish(h)
    plan = plan_split(net.model(), 2)
    assert len(plan.rewrites) == 1 and plan.gap < 0.05
    assert not plan_split(net.model(), 3).rewrites


class TestDedupe:
    def test_duplicates_are_stored_once_per_part(self, awkward):
        parts = split_onnx(awkward("duplicate_initializers"), 2, dedupe=True)
        assert all(len(part.graph.initializer) <= 2 for part in parts)

    def test_the_subexpressions_that_result_are_merged(self):
        weight = normal(32, 32)
        model = parse(
            """g (float[N,32] x) => (float[N,32] y) {
                s = Transpose(v)  t = Transpose(w)  a = MatMul(x, s)  b = MatMul(x, t)
                c = Tanh(a)  d = Tanh(b)  y = Add(c, d) }""",
            v=weight,
            w=weight,
        )
        (part,) = split_onnx(model, 1, dedupe=True)
        assert [node.op_type for node in part.graph.node] == ["Transpose", "MatMul", "Tanh", "Add"]
        assert_chain_equals(model, [part], {"x": normal(2, 32)})

    def test_overridable_weights_random_nodes_and_other_forms_are_kept(self):
        ones = np.ones((32, 32), np.float32)
        model = parse(
            """g (float[32,32] fed) => (float[32,32] y, float[1024] flat, int32[32,32] ints) {
                a = RandomNormalLike(v)  b = RandomNormalLike(w)  y = Sum(a, b, fed) }""",
            v=ones,
            w=ones,
            fed=ones,
            flat=ones.ravel(),
            ints=ones.view(np.int32),
        )
        (part,) = split_onnx(model, 1, dedupe=True)
        assert [tensor.name for tensor in part.graph.initializer] == ["v", "fed", "flat", "ints"]
        assert len(part.graph.node) == 3

    def test_equal_hashes_are_confirmed_on_bytes(self, chain, monkeypatch):
        monkeypatch.setattr("zlib.crc32", lambda data, start: 0)
        assert len(split_onnx(chain, 1, dedupe=True)[0].graph.initializer) == 8

    def test_duplicates_in_two_branches_are_stored_once(self):
        net = Net("branches", Path())
        x, values = net.input(), net.matrix()
        arms = (
            lambda g: g.dense(x, g.init(values)),
            lambda g: g.op("MatMul", x, g.constant(values)),
        )
        net.finish(net.choose(net.input("flag", True, []), *arms))
        (part,) = split_onnx(net.model(), 1, dedupe=True)
        assert part.ByteSize() < 1.3 * values.nbytes and passes_checker(part)
        both_ways(net.model(), [part])

    def test_only_tensors_of_one_form_are_hashed_and_each_only_once(self, awkward):
        events = Counter()
        observer = Observer()
        observer.count = lambda event: events.update([event])
        model = read_model(awkward("tied_transpose"))  # six 32 x 32 weights and one table
        with observing(observer):
            analysis = Workload.of(()).analyse(model)
            apply_rewrites(analysis, [Rewrite("dedupe")] * 3, DuplicateFinder(model.store))
        assert events == {"tensors hashed": 6, "hash cache hits": 12}


class TestStrip:
    def test_dead_nodes_and_unused_weights_go(self, cli, awkward):
        result = json.loads(cli(awkward("dead_nodes"), "-n", 2, "--strip", "--json")[1])
        assert result["rewrites"] == ["strip saved 65.7 kB"]  # two 32 x 256 weights and four nodes
        assert result["verification"]["passed"]
        assert sum(part["nodes"] for part in result["parts"]) == 12

    @pytest.mark.parametrize("name", ["if_outer_scope", "tree_ensemble_zipmap", "local_functions"])
    def test_remarks_and_hit_rates_go_at_every_depth(self, awkward, name):
        model = onnx.load(awkward(name))
        helper.set_model_props(model, {"labels": "kept"})
        clean = split_onnx(model, 1)
        inner = [n for node in model.graph.node for a in node.attribute for n in a.g.node]
        for node in (*model.graph.node, *inner, *(n for f in model.functions for n in f.node)):
            node.doc_string = "Traceback"
            node.metadata_props.add(key="pkg.torch.onnx.stack_trace", value="File ...")
            if node.op_type == "TreeEnsembleRegressor":
                node.attribute.append(helper.make_attribute("nodes_hitrates", [1.0] * 1536))
        assert split_onnx(model, 1, strip=True) == clean


@pytest.mark.parametrize("state", ["x", "v"])
def test_a_name_that_a_loop_body_shadows_keeps_its_meaning(state):
    weight = normal(32, 32)
    model = parse(
        f"""g (float[N,32] x, bool flag) => (float[N,32] y) {{
            y = If(flag)<then_branch = t () => (float[N,32] c) {{
                a = MatMul(x, v)
                b = Loop(two, flag, a)<body = l (int64 i, bool go, float[N,32] {state})
                    => (bool on, float[N,32] h) {{ on = Identity(go)  h = MatMul({state}, w) }}>
                c = MatMul(b, u)
            }}, else_branch = e () => (float[N,32] d) {{ d = Neg(x) }}> }}""",
        v=weight,
        w=weight,
        u=(32, 32),
        two=np.int64(2),
    )
    both_ways(model, split_onnx(model, 2))
    both_ways(model, split_onnx(model, 1, dedupe=True))
