"""Forests divided by trees keep their predictions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from onnxsplit import VerificationError, plan_split, split_onnx, split_to_folder
from onnxsplit.split.rewrite.forest import Trees

from ..support import (
    assert_chain_equals,
    assert_same,
    normal,
    parse,
    passes_checker,
    run_model,
    run_parts,
)

X = normal(400, 6)
SCORE = X[:, 0] * X[:, 1] + X[:, 2] + normal(400, seed=1)
TARGETS = {
    "number": SCORE,
    "binary": SCORE > 0,
    "classes": np.digitize(SCORE, [-1, 0, 1]),
    "words": np.array(["low", "middle", "high"])[np.digitize(SCORE, [-0.5, 0.5])],
}


@pytest.mark.parametrize(
    ("estimator", "target", "zipmap"),
    [
        ("RandomForestRegressor", "number", None),
        ("GradientBoostingRegressor", "number", None),
        ("RandomForestClassifier", "binary", False),
        ("RandomForestClassifier", "classes", False),
        ("ExtraTreesClassifier", "words", True),
        ("GradientBoostingClassifier", "binary", True),
        ("GradientBoostingClassifier", "classes", False),
    ],
)
def test_scikit_learn_forests_keep_their_labels_and_probabilities(
    estimator, target, zipmap, tmp_path
):
    ensemble, skl2onnx = map(pytest.importorskip, ["sklearn.ensemble", "skl2onnx"])
    labels = TARGETS[target].astype(int) if target == "binary" else TARGETS[target]
    forest = getattr(ensemble, estimator)(n_estimators=40, random_state=0).fit(X, labels)
    options = None if zipmap is None else {"zipmap": zipmap}
    model = skl2onnx.to_onnx(forest, X[:1], target_opset={"": 18, "ai.onnx.ml": 3}, options=options)
    result = split_to_folder(model, tmp_path / "out", 4, slice=True)
    assert result.verification.passed and result.plan.gap < 0.15
    feeds = {"X": normal(2000, 6, seed=2)}  # enough rows for the votes to tie
    outputs = run_parts(tmp_path / "out", feeds)
    assert_same(run_model(model, feeds, threads=1), outputs, 1e-5)
    assert all(map(passes_checker, result.files[:-1])) or not passes_checker(model)


def forest_model(op_type, version, columns, **attributes):
    node = helper.make_node(
        op_type, ["x"], ["y"], domain="ai.onnx.ml", n_targets=columns, **attributes
    )
    x, y = (
        helper.make_tensor_value_info(n, TensorProto.FLOAT, ["N", w])
        for n, w in (("x", 6), ("y", columns))
    )
    opsets = [helper.make_opsetid("ai.onnx.ml", version)]
    return helper.make_model(
        helper.make_graph([node], "g", [x], [y]), ir_version=10, opset_imports=opsets
    )


def stumps(trees, columns, **attributes):
    ids = np.arange(trees)
    return forest_model(
        "TreeEnsembleRegressor",
        3,
        columns,
        nodes_treeids=(ids * 2).repeat(3).tolist(),
        nodes_nodeids=[0, 1, 2] * trees,
        nodes_modes=["BRANCH_LEQ", "LEAF", "LEAF"] * trees,
        nodes_featureids=(ids % 6).repeat(3).tolist(),
        nodes_values=normal(3 * trees).tolist(),
        nodes_truenodeids=[1, 0, 0] * trees,
        nodes_falsenodeids=[2, 0, 0] * trees,
        target_treeids=(ids * 2).repeat(2).tolist(),
        target_nodeids=[1, 2] * trees,
        target_ids=(ids % columns).repeat(2).tolist(),
        target_weights=normal(2 * trees, seed=3).tolist(),
        **attributes,
    )


@pytest.mark.slow
@given(
    st.integers(8, 40),
    st.sampled_from(["SUM", "AVERAGE"]),
    st.sampled_from(["NONE", "SOFTMAX", "LOGISTIC"]),
    st.booleans(),
)
def test_base_values_averaging_and_the_transform_are_applied_once(
    trees, aggregate, transform, based
):
    base = {"base_values": [0.5, -1.0, 2.0]} if based else {}
    model = stumps(trees, 3, aggregate_function=aggregate, post_transform=transform, **base)
    parts = split_onnx(model, 3, slice=True)
    assert all(map(passes_checker, parts))
    assert_chain_equals(model, parts, {"x": X}, 1e-5)


def positioned_trees(trees, aggregate=1):
    ids = np.arange(trees)  # each tree is a root, one inner node and three leaves
    return forest_model(
        "TreeEnsemble",
        5,
        2,
        aggregate_function=aggregate,
        tree_roots=(2 * ids).tolist(),
        nodes_featureids=(np.arange(2 * trees) % 6).tolist(),
        nodes_splits=numpy_helper.from_array(normal(2 * trees)),
        nodes_modes=numpy_helper.from_array(np.zeros(2 * trees, np.uint8)),
        nodes_truenodeids=np.stack([2 * ids + 1, 3 * ids], 1).ravel().tolist(),
        nodes_trueleafs=[0, 1] * trees,
        nodes_falsenodeids=np.stack([3 * ids + 1, 3 * ids + 2], 1).ravel().tolist(),
        nodes_falseleafs=[1, 1] * trees,
        leaf_targetids=(np.arange(3 * trees) % 2).tolist(),
        leaf_weights=numpy_helper.from_array(normal(3 * trees, seed=4)),
    )


@pytest.mark.slow
@given(st.integers(8, 30), st.integers(0, 1))
def test_the_newer_operator_divides_too(trees, aggregate):
    model = positioned_trees(trees, aggregate)
    assert_chain_equals(model, split_onnx(model, 3, slice=True), {"x": X}, 1e-5)


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [({"aggregate_function": "MAX"}, "MAX"), ({"post_transform": "PROBIT"}, "PROBIT")],
)
def test_what_cannot_be_summed_is_left_whole_with_the_reason(attributes, reason):
    model = stumps(20, 2, **attributes)
    with pytest.raises(RuntimeError, match=reason):
        plan_split(model, 2, slice=True)
    model.graph.node.append(helper.make_node("Neg", ["y"], ["z"]))
    model.graph.output[0].name = "z"
    model.opset_import.add(domain="", version=18)
    assert reason in plan_split(model, 2, slice=True).notes[0]


def voting_stumps(trees, scale=1.0, **attributes):
    """A classifier of three classes, whose leaves give votes of about `scale`."""
    node = stumps(trees, 3).graph.node[0]
    described = {
        each.name.replace("target_", "class_"): helper.get_attribute_value(each)
        for each in node.attribute
        if each.name != "n_targets"
    }
    described["class_weights"] = (np.abs(described["class_weights"]) * scale).tolist()
    model = parse(
        """g (float[N,6] x) => (int64[N] label, float[N,3] votes) {
            label, votes = ai.onnx.ml.TreeEnsembleClassifier<classlabels_int64s=[0,1,2]>(x) }""",
        '"": 18, "ai.onnx.ml": 3',
    )
    model.graph.node[0].attribute.extend(
        helper.make_attribute(*each) for each in (described | attributes).items()
    )
    return model


@pytest.mark.parametrize("scale", [1e-9, 1e-5, 1, 1e6])
@pytest.mark.parametrize("base", [0, 100])
def test_labels_do_not_depend_on_the_scale_of_the_votes(scale, base, tmp_path):
    model = voting_stumps(30, scale, base_values=[float(base * scale)] * 3)
    assert split_to_folder(model, tmp_path / "out", 3, slice=True).verification.passed
    feeds = {"x": normal(2000, 6)}
    assert_same(run_model(model, feeds)["label"], run_parts(tmp_path / "out", feeds)["label"])


def test_a_piece_of_the_newer_operator_with_a_wrong_leaf_fails(tmp_path, monkeypatch):
    assert split_to_folder(positioned_trees(12), tmp_path / "a", 3, slice=True).verification.passed
    original = Trees._select_by_root

    def select(self, start, stop):
        chosen = original(self, start, stop)
        chosen["leaf_weights"][-1] *= np.float32(1.000001)
        return chosen

    monkeypatch.setattr(Trees, "_select_by_root", select)
    with pytest.raises(VerificationError, match="do not hold the model's trees"):
        split_to_folder(positioned_trees(12), tmp_path / "b", 3, slice=True)
