"""Dividing a tree ensemble into pieces that each hold some of its trees.

Each piece only sums the votes of its trees. Standard operators then add the pieces up, and apply
the average, the base values, the choice of a label and the transform once.
"""

from itertools import pairwise
from typing import Any

import numpy as np
from onnx import AttributeProto, NodeProto, TensorProto, helper, numpy_helper

from ...model.files.model import Item, attribute
from ...model.files.store import Store, loaded, to_array
from ...model.graph.arithmetic import Array
from ...model.graph.flow import Flow
from ...model.graph.operators import ML
from ..cuts.analysis import Analysis
from .editor import Editor
from .rewriter import Indivisible, Rewrite, Slicer, grain_for, target_of

_FORESTS = ("TreeEnsembleRegressor", "TreeEnsembleClassifier", "TreeEnsemble")

_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_OPERATORS = {"NONE": "Identity", "SOFTMAX": "Softmax", "LOGISTIC": "Sigmoid"}
_BROADCASTING_FROM, _OLDEST_FOR_LABELS, _AXES_ARE_INPUTS_FROM = 7, 8, 18
# Equal votes summed in another order differ in the last place; they must still tie.
_TIE = np.float32(4e-6)  # as a fraction of the votes


class Trees:
    """The attributes of one tree ensemble, as arrays."""

    def __init__(self, node: NodeProto, store: Store) -> None:
        self.arrays: dict[str, Array] = {}
        self._tensors = set()
        for each in node.attribute:
            if each.type == AttributeProto.TENSOR:
                self._tensors.add(each.name)
                self.arrays[each.name] = to_array(each.t, store)
            elif each.ints or each.floats or each.strings:
                self.arrays[each.name] = _elements(loaded(each, store))
        self._by_id = "tree_roots" not in self.arrays
        if self._by_id:
            if "class_treeids" in self.arrays:  # a regressor can hold a classifier's leaves
                self.arrays = {_as_target(name): array for name, array in self.arrays.items()}
                self._tensors = set(map(_as_target, self._tensors))
            ids, self._node_trees = np.unique(self.arrays["nodes_treeids"], return_inverse=True)
            self._leaf_trees = np.searchsorted(ids, self.arrays["target_treeids"])
            self.count = len(ids)
        else:
            self.count = len(self.arrays["tree_roots"])

    def attributes(self, start: int, stop: int) -> list[AttributeProto]:
        """Return the attributes that describe the trees from `start` to `stop`."""
        chosen = (
            self._select_by_id(start, stop) if self._by_id else self._select_by_root(start, stop)
        )
        return [
            helper.make_attribute(name, numpy_helper.from_array(values))
            if name in self._tensors
            else _list_attribute(name, values)
            for name, values in chosen.items()
            if len(values)
        ]

    def _select_by_id(self, start: int, stop: int) -> dict[str, Array]:
        """Select the rows of some trees. Up to ai.onnx.ml 3, each node and leaf names its tree."""
        owners = {"nodes_": self._node_trees, "target_": self._leaf_trees}
        return {
            name: values[chosen]
            for prefix, trees in owners.items()
            for chosen in [(start <= trees) & (trees < stop)]
            for name, values in self.arrays.items()
            if name.startswith(prefix) and len(values)
        }

    def _select_by_root(self, start: int, stop: int) -> dict[str, Array]:
        """Select the nodes and leaves that some roots reach, and number them anew.

        In ai.onnx.ml 5, nodes refer to each other and to leaves by position.
        """
        arrays = self.arrays
        if len(arrays.get("membership_values", ())):
            raise Indivisible("its trees test set membership")
        nodes = np.zeros(len(arrays["nodes_featureids"]), bool)
        leaves = np.zeros(len(arrays["leaf_targetids"]), bool)
        links = [
            (f"nodes_{side}nodeids", arrays[f"nodes_{side}leafs"] > 0) for side in ("true", "false")
        ]
        front = roots = arrays["tree_roots"][start:stop]
        while len(front):
            nodes[front] = True
            for name, to_leaf in links:
                leaves[arrays[name][front[to_leaf[front]]]] = True
            front = np.unique(np.concatenate([arrays[n][front[~leaf[front]]] for n, leaf in links]))
            front = front[~nodes[front]]
        chosen = {name: v[nodes] for name, v in arrays.items() if name.startswith("nodes_")}
        chosen |= {name: v[leaves] for name, v in arrays.items() if name.startswith("leaf_")}
        new_node, new_leaf = np.cumsum(nodes) - 1, np.cumsum(leaves) - 1
        for name, to_leaf in links:
            old = chosen[name]
            as_leaf, as_node = new_leaf.take(old, mode="clip"), new_node.take(old, mode="clip")
            chosen[name] = np.where(to_leaf[nodes], as_leaf, as_node)
        return chosen | {"tree_roots": new_node[roots]}


def _as_target(name: str) -> str:
    return name.replace("class_", "target_", 1)


def _elements(attribute: AttributeProto) -> Array:
    if attribute.strings:
        return np.array(attribute.strings[:], object)
    return np.array(attribute.ints or attribute.floats, np.int64 if attribute.ints else np.float32)


def _list_attribute(name: str, values: Array) -> AttributeProto:
    """Make a list attribute directly. `helper.make_attribute` would inspect every element."""
    field = {"i": "ints", "f": "floats", "O": "strings"}[values.dtype.kind]
    return AttributeProto(name=name, type=field.upper(), **{field: values.tolist()})


class _Tail:
    """The nodes that replace a forest: its pieces, and the nodes that combine them."""

    def __init__(self, editor: Editor, stem: str) -> None:
        self._editor, self._stem = editor, stem
        self.nodes: list[NodeProto] = []

    def add(self, op_type: str, *inputs: Any, out: str = "", **attributes: Any) -> str:
        """Append a node, and return its output. An input that is not a name becomes a weight."""
        editor = self._editor
        names = [
            x if isinstance(x, str) else editor.add_array(f"{self._stem}/constant", x)
            for x in inputs
        ]
        out = out or editor.fresh(f"{self._stem}/{op_type.lower()}_{len(self.nodes)}")
        self.nodes.append(editor.node(op_type, names, out, **attributes))
        return out

    def row_maximum(self, matrix: str) -> str:
        if self._editor.opset() < _AXES_ARE_INPUTS_FROM:
            return self.add("ReduceMax", matrix, axes=[1])
        return self.add("ReduceMax", matrix, np.array([1], np.int64))


class SliceForest(Slicer):
    """The rewrite that divides a tree ensemble by trees."""

    kind = "forest"
    version = 2  # in version 1, the margin for a tie was absolute

    def handles(self, flow: Flow, task: int) -> bool:
        return flow.ops[task] in _FORESTS

    def looks_divisible(self, editor: Editor, node: NodeProto) -> bool:
        try:
            _aggregate_and_transform(editor, node)
        except Indivisible:
            return False
        return True

    def finest(self, analysis: Analysis, editor: Editor, task: int, pieces: int) -> Rewrite:
        item = analysis.model.nodes[task]
        count, target = Trees(item.proto, editor.store).count, target_of(analysis.flow, task)
        if count < 2:
            raise Indivisible("it has only one tree")
        grain = grain_for(count, pieces)
        self.slice(editor, item, Rewrite(self.kind, target, (grain,)))  # a trial, which may raise
        return Rewrite(self.kind, target, tuple(range(grain, count, grain)))

    def slice(self, editor: Editor, item: Item[NodeProto], rewrite: Rewrite) -> list[str]:
        node, trees = item.proto, Trees(item.proto, editor.store)
        aggregate, transform = _aggregate_and_transform(editor, node)
        arrays = trees.arrays
        base = arrays.get("base_values", arrays.get("base_values_as_tensor", np.zeros(0)))
        labels = arrays.get("classlabels_int64s", arrays.get("classlabels_strings"))
        columns = attribute(node, "n_targets") if labels is None else len(labels)
        if labels is not None and len(labels) < 3:
            if (
                len(labels) < 2
                or arrays["target_ids"].any()
                or len(base) > 1
                or transform == "SOFTMAX"
            ):
                raise Indivisible("runtimes disagree on how this kind of binary classifier scores")
            columns = 1
        elif labels is not None and not len(base) and not _scores_every_class(trees, columns):
            raise Indivisible("a class that no leaf votes for cannot win, which a sum would hide")

        tail, pieces, scores = _Tail(editor, rewrite.target), [], ""
        op_type = "TreeEnsemble" if node.op_type == "TreeEnsemble" else "TreeEnsembleRegressor"
        for start, stop in pairwise([0, *rewrite.divide_at, trees.count]):
            pieces.append(tail.add(op_type, node.input[0], domain=ML, n_targets=columns))
            tail.nodes[-1].attribute.extend(trees.attributes(start, stop))
            # A running sum, so that one tensor crosses a cut and each piece brings its own Add.
            scores = tail.add("Add", scores, pieces[-1]) if scores else pieces[-1]
        number = arrays["leaf_weights"].dtype.type if "leaf_weights" in arrays else np.float32
        if aggregate == "AVERAGE":
            scores = tail.add("Div", scores, number(trees.count))
        votes = scores
        if len(base):
            scores = tail.add("Add", scores, base.astype(number))
        if labels is not None:
            scores = _classify(tail, node, trees, votes, scores, labels, transform)
        options = {"axis": 1} if transform == "SOFTMAX" else {}
        if labels is None and columns == 1 and transform != "NONE":
            raise Indivisible("runtimes disagree on how a single score is transformed")
        tail.add(_OPERATORS[transform], scores, out=node.output[-1], **options)
        editor.replace(item, tail.nodes)
        return pieces


def _aggregate_and_transform(editor: Editor, node: NodeProto) -> tuple[str, str]:
    """Return a forest's aggregate and transform, if they can be applied after summing the pieces.

    Otherwise raise Indivisible. The standard opset is imported if the model lacks it.
    """
    aggregate = _choice(attribute(node, "aggregate_function", b"SUM"), _AGGREGATES)
    transform = _choice(attribute(node, "post_transform", b"NONE"), _TRANSFORMS)
    if aggregate not in ("SUM", "AVERAGE"):
        raise Indivisible(f"its trees are combined by {aggregate}, not summed")
    if transform != "NONE" and node.op_type == "TreeEnsemble":
        raise Indivisible("onnxruntime numbers its transforms otherwise than ONNX does")
    if transform not in _OPERATORS:
        raise Indivisible(f"no standard operator equals its {transform} transform")
    if not editor.opset():
        editor.import_opset(helper.make_opsetid("", _OLDEST_FOR_LABELS))
    if editor.opset() < (_OLDEST_FOR_LABELS if len(node.output) > 1 else _BROADCASTING_FROM):
        raise Indivisible("the model's opset is too old to combine the pieces")
    return aggregate, transform


def _choice(value: int | bytes, names: tuple[str, ...]) -> str:
    """Return the name of an option that an attribute gives by number or by name."""
    return names[value] if isinstance(value, int) else value.decode()


def _scores_every_class(trees: Trees, classes: int) -> bool:
    """Tell whether summing the pieces cannot make a class without votes win.

    That holds if every class always gets a vote. It also holds if no weight is negative, since a
    class without votes then scores zero and loses in any case.
    """
    arrays = trees.arrays
    if (_leaf_weights(trees) >= 0).all():
        return True
    leaves = np.stack([arrays["target_treeids"], arrays["target_nodeids"]])
    if np.unique(leaves, axis=1).shape[1] * classes == leaves.shape[1]:
        return True
    pairs = np.unique(np.stack([arrays["target_treeids"], arrays["target_ids"]]), axis=1)
    one_class_a_tree = pairs.shape[1] == trees.count
    return bool(one_class_a_tree and len(np.unique(pairs[1])) == classes)


def _leaf_weights(trees: Trees) -> Array:
    arrays = trees.arrays
    return arrays["target_weights" if "target_weights" in arrays else "target_weights_as_tensor"]


def _majority(trees: Trees) -> np.float32:
    """Return the score above which the second class of a binary classifier wins.

    It is just beside one half, so that a tie goes the way that adding its votes one by one rounds.
    """
    vote, half = np.float32(_leaf_weights(trees).max()), np.float32(0.5)
    tie = np.cumsum(np.full(trees.count // 2, vote))[-1]
    margin = half * _TIE
    return half - margin if half < tie < half + 10 * margin else half + margin


def _classify(
    tail: _Tail,
    node: NodeProto,
    trees: Trees,
    votes: str,
    scores: str,
    labels: Array,
    transform: str,
) -> str:
    """Add the nodes that choose the label, and return the scores with one column for each class.

    `votes` are the scores without their base values.
    """
    if len(labels) == 2:
        positive = bool((_leaf_weights(trees) >= 0).all())
        above = tail.add("Greater", scores, _majority(trees) if positive else np.float32(0))
        winner = tail.add(
            "Reshape", tail.add("Cast", above, to=TensorProto.INT64), np.array([-1], np.int64)
        )
        if positive and transform != "NONE":
            raise Indivisible("runtimes disagree on how this kind of binary classifier scores")
        other = tail.add("Sub", np.float32(1), scores) if positive else tail.add("Neg", scores)
        scores = tail.add("Concat", other, scores, axis=1)
    else:
        # Min levels the classes that nearly tie with the best, so ArgMax takes the first of them.
        margin = tail.add("Mul", tail.row_maximum(tail.add("Abs", votes)), _TIE)
        tied = tail.add("Min", scores, tail.add("Sub", tail.row_maximum(scores), margin))
        winner = tail.add("ArgMax", tied, axis=1, keepdims=0)
    if node.output[0]:
        tail.add("Gather", labels, winner, out=node.output[0])
    return scores
