"""Dividing a tree ensemble into pieces that each hold some of its trees.

Each piece only sums the votes of its trees. Standard operators then add the pieces up, and apply
the average, the base values, the choice of a label and the transform once.
"""

from itertools import pairwise
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper

from ..cuts.analysis import Analysis
from ..graph.arithmetic import Array
from ..graph.flow import Flow
from ..graph.operators import ML
from ..model.model import Item
from ..model.walk import attribute
from .editor import Editor
from .records import Indivisible, Rewrite
from .rewriter import Slicer, grain_for, target_of
from .trees import Trees

_FORESTS = ("TreeEnsembleRegressor", "TreeEnsembleClassifier", "TreeEnsemble")

_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_OPERATORS = {"NONE": "Identity", "SOFTMAX": "Softmax", "LOGISTIC": "Sigmoid"}
_BROADCASTING_FROM, _OLDEST_FOR_LABELS, _AXES_ARE_INPUTS_FROM = 7, 8, 18
# Equal votes summed in another order differ in the last place; they must still tie.
_TIE = np.float32(4e-6)  # as a fraction of the votes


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
