"""Reading the trees of a tree ensemble as arrays, and selecting some of them for a piece."""

import numpy as np
from onnx import AttributeProto, NodeProto, helper, numpy_helper

from ..graph.arithmetic import Array
from ..model.lists import loaded
from ..model.store import Store
from ..model.tensors import to_array
from .records import Indivisible


class Trees:
    """The attributes of one tree ensemble, as arrays."""

    def __init__(self, node: NodeProto, store: Store) -> None:
        self.arrays: dict[str, Array] = {}
        self._tensors = set()
        for attribute in node.attribute:
            if attribute.type == AttributeProto.TENSOR:
                self._tensors.add(attribute.name)
                self.arrays[attribute.name] = to_array(attribute.t, store)
            elif attribute.ints or attribute.floats or attribute.strings:
                self.arrays[attribute.name] = _elements(loaded(attribute, store))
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
