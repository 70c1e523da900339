"""Checking that the pieces of a tree ensemble hold the source's trees, and add up as they do.

The trees are compared array by array. The nodes that combine the pieces are checked by running them
and the source's node on made-up rows.
"""

import itertools
import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
from onnx import ModelProto, NodeProto, helper

from ..errors import MAX_SAMPLE_BYTES, RunError, VerificationError
from ..model.files.model import Weight, copy_of
from ..model.files.read import make_item
from ..model.files.store import Store, loaded, to_array
from ..model.files.write import encode_mapped
from ..model.graph.arithmetic import Array
from ..ort.devices import CPU
from ..ort.difference import FINE_ROUNDING
from ..ort.sessions import Settings
from ..ort.stage import Stage
from ..ort.values import Values
from .origins import Body, Value
from .verdict import Mismatch, largest_error

FORESTS = {"TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor"}
HIT_RATES = {"nodes_hitrates", "nodes_hitrates_as_tensor"}
"""Attributes that no kernel reads."""


_ROWS = 256
_TreeArrays = Mapping[str, Array]


def check_forest(source: Value, result: Value) -> list[Value]:
    """Raise VerificationError unless the nodes behind `result` compute what the `source` does.

    Return the input of each piece, which the caller must still compare with the forest's input.
    """
    body, store = result.body, result.body.model.store
    indices, weights = _behind(result)
    nodes = [copy_of(body.nodes[index]) for index in indices]
    pieces = [node for node in nodes if node.op_type in FORESTS]
    forest = _as_written(source)
    whole, parts = _arrays(forest, source.body.model.store), [_arrays(p, store) for p in pieces]
    same_trees = _same_by_root if "tree_roots" in whole else _same_by_id
    if not pieces or not same_trees(whole, parts):
        raise VerificationError(f"the pieces of {source.name!r} do not hold the model's trees")
    inputs = [Value(body, piece.input[0]) for piece in pieces]
    rows = _rows(whole)
    for node in (forest, *pieces):
        node.input[0] = "the rows"
    try:
        expected = _run(source.body, [forest], [], list(filter(None, forest.output)), rows)
        actual = _run(body, nodes, weights, [result.name], rows)[result.name]
        _compare(source.name, expected[source.name], actual, expected[forest.output[-1]])
    except (Mismatch, RunError) as error:
        raise VerificationError(f"the pieces of {source.name!r} do not add up: {error}") from error
    return inputs


def _behind(result: Value) -> tuple[list[int], list[Weight]]:
    """Return the indices of the nodes from the pieces to `result`, and the weights they read."""
    body, pending, indices, weights = result.body, [result.name], set(), {}
    while pending:
        name = pending.pop()
        if name in body.weights:
            weights[name] = body.weights[name]
        elif (index := body.producers[name]) not in indices:
            indices.add(index)
            if body.nodes[index].op_type not in FORESTS:
                pending += filter(None, body.nodes[index].input)
    return sorted(indices), list(weights.values())


def _as_written(source: Value) -> NodeProto:
    """Return a copy of the source's node, with any references to a call's attributes resolved."""
    body = source.body
    node = body.nodes[body.producers[source.name]]
    forest = helper.make_node(node.op_type, node.input, node.output, domain=node.domain)
    for name, held in body.attributes_of(node).items():
        forest.attribute.append(loaded(held.proto, body.model.store))
        forest.attribute[-1].name = name
    return forest


def _arrays(forest: NodeProto, store: Store) -> _TreeArrays:
    """Return the attributes that describe the trees, named as a regressor names them."""
    arrays = {}
    for held in forest.attribute:
        name = re.sub("^class_", "target_", held.name)
        if name.startswith(("nodes_", "target_", "leaf_", "tree_")) and name not in HIT_RATES:
            listed = loaded(held, store)
            elements = listed.ints or listed.floats or listed.strings
            array = to_array(held.t, store) if held.HasField("t") else np.array(elements[:])
            if array.size:
                arrays[name] = array
    return arrays


def _same_by_id(whole: _TreeArrays, pieces: Sequence[_TreeArrays]) -> bool:
    """Tell whether the pieces together hold the trees of `whole`, matched by tree id.

    Up to ai.onnx.ml 3, each node and each leaf has a row that names its tree.
    """
    if any(piece.keys() != whole.keys() for piece in pieces):
        return False
    joined = {name: np.concatenate([piece[name] for piece in pieces]) for name in whole}
    for prefix in ("nodes_", "target_"):
        ours, theirs = (
            np.argsort(each[f"{prefix}treeids"], kind="stable") for each in (joined, whole)
        )
        for name in (name for name in whole if name.startswith(prefix)):
            if not _equal(joined[name][ours], whole[name][theirs]):
                return False
    return True


def _same_by_root(whole: _TreeArrays, pieces: Sequence[_TreeArrays]) -> bool:
    """Tell whether the pieces hold the trees of `whole` in order, walking each from its root.

    From ai.onnx.ml 5 on, nodes are numbered anew in each piece, so rows cannot be compared.
    """
    roots = np.split(whole["tree_roots"], np.cumsum([len(piece["tree_roots"]) for piece in pieces]))
    return not len(roots[-1]) and all(map(partial(_same_trees, whole), roots, pieces))


def _same_trees(whole: _TreeArrays, roots: Array, piece: _TreeArrays) -> bool:
    """Tell whether a piece holds just the trees of `whole` at `roots`, comparing level by level."""

    def alike(prefix: str, theirs: Array, ours: Array) -> bool:
        names = [n for n in whole if n.startswith(prefix) and not n.endswith("nodeids")]
        return all(_equal(piece[name][ours], whole[name][theirs]) for name in names)

    if piece.keys() != whole.keys() or len(roots) != len(piece["tree_roots"]):
        return False
    level = np.stack([roots, piece["tree_roots"]])
    for _ in whole["nodes_featureids"]:  # no tree is deeper
        if not level.size or not alike("nodes_", *level):
            break
        below = []
        for side in ("true", "false"):
            ids = f"nodes_{side}nodeids"
            children = np.stack([whole[ids][level[0]], piece[ids][level[1]]])
            is_leaf = whole[f"nodes_{side}leafs"][level[0]] > 0
            if not alike("leaf_", *children[:, is_leaf]):
                return False
            below.append(children[:, ~is_leaf])
        level = np.unique(np.hstack(below), axis=1)
    return not level.size


def _equal(ours: Array, theirs: Array) -> bool:
    return np.array_equal(ours, theirs, equal_nan=ours.dtype.kind == theirs.dtype.kind == "f")


def _rows(trees: _TreeArrays) -> Array:
    """Make rows whose features lie just beside the thresholds that the trees test them with."""
    name = next(n for n in ("nodes_splits", "nodes_values_as_tensor", "nodes_values") if n in trees)
    features, random = trees["nodes_featureids"], np.random.default_rng(0)
    count = max(min(_ROWS, MAX_SAMPLE_BYTES // 64 // (int(features.max()) + 1)), 1)
    rows = np.zeros((count, features.max() + 1))
    for row in rows:
        tested = random.permutation(random.integers(0, len(features), min(len(features), 4096)))
        nudge = random.choice([-1e-3, 0, 1e-3], len(tested))
        row[features[tested]] = trees[name][tested] * (1 + nudge) + nudge
    with np.errstate(all="ignore"):
        return rows.astype(np.float32 if name == "nodes_values" else trees[name].dtype)


def _run(
    body: Body,
    nodes: Sequence[NodeProto],
    weights: Sequence[Weight],
    outputs: Sequence[str],
    rows: Array,
) -> Values:
    """Run some nodes of `body` on `rows`, as a model of their own, on one thread."""
    imports = itertools.starmap(helper.make_opsetid, body.opsets.items())
    header = ModelProto(ir_version=max(body.model.header.ir_version, 4), opset_import=imports)
    element = helper.np_dtype_to_tensor_dtype(rows.dtype)
    header.graph.input.append(helper.make_tensor_value_info("the rows", element, rows.shape))
    header.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
    store = body.model.store
    model = replace(
        body.model,
        header=header,
        nodes=[make_item(node, store) for node in nodes],
        weights=[make_item(weight, store) for weight in weights],
        functions=[],
    )
    with closing(
        Stage(encode_mapped(model), "the forest", CPU, Settings(exact=True, threads=1))
    ) as stage:
        return stage.run_to_host({"the rows": rows})


def _compare(name: str, expected: Array, actual: Array, scores: Array) -> None:
    """Raise Mismatch if a forest's output differs by more than rounding.

    A label may differ only where the two best `scores` are all but tied.
    """
    if expected.dtype.kind == "f" or expected.shape != actual.shape or scores.shape[-1] < 2:
        largest_error({name: expected}, {name: actual}, FINE_ROUNDING)
        return
    second, best = np.sort(scores)[:, -2:].T
    clear = best - second > FINE_ROUNDING * np.abs(scores).max()
    largest_error({name: expected[clear]}, {name: actual[clear]}, 0)
