"""Proving that a rewritten model computes what its source does, with none of the rewriting code.

Both are walked back from their outputs, side by side. Each value must come from the same operator,
with the same attributes, on operands of which the same holds, down to the inputs and the weights'
bytes. Dead nodes, merged duplicates, inlined calls and opened Ifs make no difference to that. Where
an operator was sliced, one value of the source is compared with several, one from each piece.

Throughout, `theirs` is the source's value, and `ours` is what stands for it in the merged parts.
"""

import itertools
import math
from collections.abc import Hashable, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto

from ..errors import VerificationError
from ..model.files.equality import same_attribute, same_tensor
from ..model.files.model import Weight, constant_value, copy_of, standard, weight_type
from ..model.files.payloads import InMemory, Joined, Payload
from ..model.files.store import Store, byte_size, raw_bytes, to_array
from ..model.graph.flow import Flow
from ..model.graph.operators import SHAPE_READERS, is_random
from ..progress import Advance
from .forests import FORESTS, HIT_RATES, check_forest
from .origins import Body, Value, origin, slot_of

_BLOCK = 4 << 20

_EXACT_WHEN_SLICED = {"ConvInteger", "Gather", "GatherBlockQuantized", "MatMulInteger"}
_SLICEABLE = {*_EXACT_WHEN_SLICED, "Conv", "ConvTranspose", "Gemm", "MatMul", "MatMulNBits"}
_PREPARE_WEIGHTS = {"Cast", "DequantizeLinear", "Transpose"}


class Equivalence:
    """The comparison of a source with the model that its parts make when merged."""

    def __init__(self, source: Flow, merged: Flow) -> None:
        self.reorders_sums = False
        """Whether a product or a forest was sliced, so that results may round differently."""
        self.fixed_shapes: dict[str, NDArray[Any]] = {}
        """The constants that stand for the outputs of Shape nodes."""
        self._source, self._merged = Body.of(source), Body.of(merged)
        self._pending: list[tuple[Value, Sequence[Value]]] = []
        self._paired_bodies = {(self._source, self._merged)}
        self._random_nodes: dict[Hashable, Hashable] = {}

    def check(self, advance: Advance) -> None:
        """Compare the two models, and raise VerificationError at the first difference."""
        for name in (*self._source.outputs, *self._source.inputs):
            self._pending.append((Value(self._source, name), [Value(self._merged, name)]))
        self._advance, seen = advance, set()
        while self._pending:
            source, pieces = self._pending.pop()
            try:
                theirs, ours = origin(source), tuple(map(origin, pieces))
                ours = ours[:1] if len(set(ours)) == 1 else ours
                fault = None if (theirs, ours) in seen else self._compare(theirs, ours)
            except LookupError as error:
                fault = f"is broken: {error}"
            if fault:
                raise VerificationError(f"what stands for {source.name!r} in the parts {fault}")
            seen.add((theirs, ours))

    def _compare(self, theirs: Value | None, found: Sequence[Value | None]) -> str | None:
        """Say how the values `found` differ from `theirs`, if they do, and queue their operands."""
        ours = [value for value in found if value]
        if theirs is None or len(ours) < len(found):
            return "is not left out just where it is in the model" if theirs or ours else None
        if not all(self._same_input(theirs, value) for value in ours):
            return "is not the same input as in the model"
        if self._is_a_fixed_shape(theirs, ours[0]):
            return None
        if theirs.tensor is not None or any(value.tensor is not None for value in ours):
            return self._compare_tensors(theirs, ours)
        nodes = [node for value in ours if (node := value.node) is not None]
        if (node := theirs.node) is None:
            return None
        if len(ours) == 1 and nodes[0].op_type != node.op_type:
            if node.op_type in FORESTS:
                self.reorders_sums = True
                self._pending.append(
                    (Value(theirs.body, node.input[0]), check_forest(theirs, ours[0]))
                )
                return None
            if node.op_type in _SLICEABLE and nodes[0].op_type == "Concat":
                self.reorders_sums |= node.op_type not in _EXACT_WHEN_SLICED
                self._pending.append(
                    (theirs, [Value(ours[0].body, name) for name in nodes[0].input])
                )
                return None
        return self._compare_nodes(theirs, node, list(zip(ours, nodes, strict=True)))

    def _same_input(self, theirs: Value, ours: Value) -> bool:
        """Tell whether both values are the same input, or neither is an input.

        The model's inputs are matched by name, and a subgraph's by position.
        """
        are_inputs = [name in body.inputs for body, name in (theirs, ours)]
        if not all(are_inputs):
            return not any(are_inputs)
        if (theirs.body, ours.body) not in self._paired_bodies:
            return False
        if theirs.body.outer is None:
            return theirs.name == ours.name
        return theirs.body.inputs.index(theirs.name) == ours.body.inputs.index(ours.name)

    def _is_a_fixed_shape(self, theirs: Value, ours: Value) -> bool:
        """Tell whether `ours` is a constant that stands for a Shape node, and record it if so.

        Only a run of the model can confirm its value, which `check_fixed_shapes` does later.
        """
        node, tensor = theirs.node, ours.tensor
        if node is None or node.op_type not in SHAPE_READERS or theirs.body is not self._source:
            return False
        if isinstance(tensor, TensorProto):
            self.fixed_shapes[theirs.name] = to_array(tensor, self._merged.model.store)
        return isinstance(tensor, TensorProto)

    def _compare_tensors(self, theirs: Value, ours: Sequence[Value]) -> str | None:
        """Say how `ours` fail to be copies or slices of the source's tensor, or return None."""
        store, our_store = self._source.model.store, self._merged.model.store
        whole = _reshaped(theirs)
        pieces = [tensor for value in ours if (tensor := value.tensor) is not None]
        if whole is None or len(pieces) < len(ours):
            return "is not a weight just where it is in the model"
        self._advance(byte_size(weight_type(whole), whole.dims))
        if all(piece.dims == whole.dims for piece in pieces):
            same = all(same_tensor(piece, our_store, whole, store) for piece in pieces)
            return None if same else "has other data"
        return slices_difference(pieces, our_store, whole, store)

    def _compare_nodes(
        self, theirs: Value, node: NodeProto, ours: Sequence[tuple[Value, NodeProto]]
    ) -> str | None:
        """Say how our nodes differ from `node`, if they do, and queue their operands."""
        if any(_form(value, piece) != _form(theirs, node) for value, piece in ours):
            return f"does not come from the same {node.op_type}"
        if len(ours) > 1 and node.op_type not in _SLICEABLE | _PREPARE_WEIGHTS:
            return f"comes from pieces of a {node.op_type}, which cannot be sliced"
        if is_random(node) and not self._draws_alone(theirs, ours[0][0]):
            return "does not draw its own random numbers, as the model does"
        wanted = theirs.body.attributes_of(node)
        given = [value.body.attributes_of(piece) for value, piece in ours]
        for name in sorted({*wanted, *itertools.chain(*given)} - HIT_RATES, key=str):
            if name not in wanted or not all(name in each for each in given):
                return f"does not have the attribute {name!r} just where the model does"
            held = wanted[name].proto
            if held.HasField("g") or held.graphs:
                same = self._pair_subgraphs(theirs, ours[0][0], name)
            elif (node.op_type, name) == ("MatMulNBits", "N"):
                same = sum(each[name].proto.i for each in given) == held.i
            else:
                our_store, store = self._merged.model.store, self._source.model.store
                same = all(
                    same_attribute(each[name].proto, our_store, held, store) for each in given
                )
            if not same:
                return f"has another {name!r}"
        operands = [[Value(value.body, name) for name in piece.input] for value, piece in ours]
        absent = Value(theirs.body, "")
        for source, *pieces in zip_longest(
            (Value(theirs.body, name) for name in node.input), *operands, fillvalue=absent
        ):
            self._pending.append((source, pieces))
        return None

    def _pair_subgraphs(self, theirs: Value, ours: Value, name: str) -> bool:
        """Queue the outputs of the subgraphs in attribute `name`, and tell whether they pair up.

        Of an If, only the output in question is queued, since an opened If spreads its outputs over
        pieces.
        """
        bodies = [body.subgraphs(body.producers[value], name) for body, value in (theirs, ours)]
        if [len(each.inputs) for each in bodies[0]] != [len(each.inputs) for each in bodies[1]]:
            return False
        for source, merged in zip(*bodies, strict=True):
            self._paired_bodies.add((source, merged))
            if theirs.node and theirs.node.op_type == "If":
                pairs = [(source.outputs[slot_of(theirs)], merged.outputs[slot_of(ours)])]
            else:
                pairs = list(zip_longest(source.outputs, merged.outputs, fillvalue=""))
            self._pending += [(Value(source, a), [Value(merged, b)]) for a, b in pairs]
        return True

    def _draws_alone(self, theirs: Value, ours: Value) -> bool:
        """Pair two random nodes, and tell whether neither is already paired with another.

        Random nodes that look alike still draw different numbers, so they must match one to one.
        """
        first, second = ((body, body.producers[name]) for body, name in (theirs, ours))
        pairs = self._random_nodes
        return (
            pairs.setdefault(first, second) == second and pairs.setdefault(second, first) == first
        )


def _reshaped(value: Value) -> Weight | None:
    """Return the tensor that a value is, also where Reshape nodes give it other dimensions."""
    node = value.node
    if node is None or (standard(node.domain), node.op_type, len(node.input)) != ("", "Reshape", 2):
        return value.tensor
    data, shape = (origin(Value(value.body, name)) for name in node.input)
    if not (data and shape) or any(name in body.inputs for body, name in (data, shape)):
        return None
    tensor, sizes = _reshaped(data), constant_value(shape.node) if shape.node else shape.tensor
    if not (isinstance(tensor, TensorProto) and isinstance(sizes, TensorProto)):
        return None
    wanted = to_array(sizes, value.body.model.store).tolist()
    kept = [tensor.dims[axis] if size == 0 else size for axis, size in enumerate(wanted)]
    view = copy_of(tensor)
    view.dims[:] = np.broadcast_to(0, tensor.dims[:]).reshape(kept).shape  # which allocates nothing
    return view


def _form(value: Value, node: NodeProto) -> Hashable:
    """Return what two nodes must agree on: the operator, its opset, and which output `value` is.

    The output's index and the number of outputs are left out for an If, which may have been opened.
    """
    domain = standard(node.domain)
    outputs = () if node.op_type == "If" else (slot_of(value), len(node.output))
    return domain, node.op_type, value.body.opsets.get(domain), *outputs


def slices_difference(
    slices: Sequence[Weight], our_store: Store, whole: Weight, store: Store
) -> str | None:
    """Say how `slices`, joined along their shorter axis, differ from `whole`, or return None."""
    dense = [each for each in slices if isinstance(each, TensorProto)]
    if len(dense) < len(slices) or not isinstance(whole, TensorProto):
        return "has another shape"
    if any(
        (each.data_type, len(each.dims)) != (whole.data_type, len(whole.dims)) for each in dense
    ):
        return "has another type or rank"
    axes = {
        axis for each in dense for axis, size in enumerate(each.dims) if size != whole.dims[axis]
    }
    axis = min(axes)
    if len(axes) > 1 or sum(each.dims[axis] for each in dense) != whole.dims[axis]:
        return "has slices that do not add up to its shape"
    rows, source = math.prod(whole.dims[:axis]), raw_bytes(whole, store)
    pieces = [raw_bytes(each, our_store) for each in dense]
    if (
        not rows
        or any(piece.size % rows for piece in pieces)
        or sum(p.size for p in pieces) != source.size
    ):
        return "has slices that do not divide at a byte"
    return None if _interleave_to(pieces, source, rows) else "has slices with other data"


def _interleave_to(pieces: Sequence[Payload], source: Payload, rows: int) -> bool:
    """Tell whether each row of `source` is the concatenation of the same row of every slice."""
    at_once = max(_BLOCK * rows // max(source.size, 1), 1)
    for first in range(0, rows, at_once):
        count = min(at_once, rows - first)
        expected, *blocks = (
            data.span(first * data.size // rows, (first + count) * data.size // rows)
            for data in (source, *pieces)
        )
        if count == 1:  # one row may be most of the weight
            joined: Payload = Joined(*blocks)
        else:
            columns = [
                np.frombuffer(block.whole(), np.uint8).reshape(count, -1) for block in blocks
            ]
            joined = InMemory(np.hstack(columns).tobytes())
        if not joined.equals(expected):
            return False
    return True
