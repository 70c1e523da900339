"""Following an input to the operators that read it, which show what kind of input it is."""

import re
from collections import deque
from collections.abc import Callable, Collection, Container, Iterator
from functools import cached_property
from typing import NamedTuple

from onnx import NodeProto

from ...inputs.roles import (
    COUNTS,
    HAS_PAST,
    LAST_INDEX,
    MASK,
    NEW_COUNT,
    PAST_COUNT,
    POSITIONS,
    TOTAL_COUNT,
)
from ...ort.values import Port, element_of
from ..files.model import attribute, dense_constant
from ..graph.flow import Flow
from ..graph.operators import BIAS, COMPARE, SHAPE_READERS, expected_in
from . import names

REARRANGE = frozenset(
    {
        *("Cast", "Concat", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze"),
        *("Transpose", "Unsqueeze", "Where"),
    }
)
"""Operators that keep the values of their data."""
COMPUTE_MASKS = REARRANGE | {
    *("Add", "And", "CastLike", "Clip", "Equal", "Gather", "GatherND", "Greater", "GreaterOrEqual"),
    *("Less", "LessOrEqual", "Log", "Max", "Min", "Mul", "Neg", "Not", "Or", "Range", "ReduceMax"),
    *("ReduceSum", "ScatterND", "Split", "Sub", "Tile", "Trilu"),
}
"""`REARRANGE`, and the operators with which models work on masks, counts and positions."""
_FIRST_IS_THE_DATA = {"Expand", "Gather", "GatherND", "Reshape", "Slice", "Squeeze", "Tile"}
_FIRST_IS_THE_DATA |= {"ReduceMax", "ReduceSum", "Split", "Trilu", "Unsqueeze"}
_FARTHEST = 32  # nodes; what goes on for longer is the model's trunk

_PROJECT = re.compile("MatMul|Gemm|Normalization")
_SAY_LITTLE = {"Cos", "Range", "ScatterElements", "ScatterND", "Sin", "Softmax"}
"""Operators whose places are no evidence outside a decoder, where they read all sorts of values."""


class Use(NamedTuple):
    """A node that reads an input's values, and the operators that they passed on their way."""

    node: NodeProto
    place: int
    path: tuple[str, ...]


def uses_of(
    flow: Flow,
    name: str,
    through: Container[str] = REARRANGE,
    ends: Callable[[NodeProto], bool] = lambda node: False,
) -> Iterator[Use]:
    """Yield the uses of a value, the nearest first.

    The value is followed through the operators in `through`, but not past a node for which `ends`
    is true. Nodes that read only its shape are left out.
    """
    pending: deque[tuple[str, tuple[str, ...]]] = deque([(name, ())])
    seen = {name}
    while pending:
        name, path = pending.popleft()
        for reader in flow.readers.get(name, ()):
            node = flow.nodes[reader]
            if name not in node.input or node.op_type in SHAPE_READERS:
                continue
            place = list(node.input).index(name)
            yield Use(node, place, path)
            passes = node.op_type in through and not (place and node.op_type in _FIRST_IS_THE_DATA)
            if passes and len(path) < _FARTHEST and not ends(node):
                unseen = [made for made in flow.writes[reader] if made not in seen]
                seen.update(unseen)
                pending.extend((made, (*path, node.op_type)) for made in unseen)


def table_rows(flow: Flow, name: str) -> int | None:
    """Return the rows of the smallest table of weights that an input indexes."""
    return min(filter(None, (_rows(flow, use) for use in uses_of(flow, name))), default=None)


def _rows(flow: Flow, use: Use) -> int | None:
    """Return the number of rows in the constant table that a use indexes, if it indexes one."""
    node = use.node
    if node.op_type == "EmbedLayerNormalization" and use.place < 2:
        return next(iter(_dims(flow, node.input[2 + 2 * use.place])), None)
    if node.op_type in ("Gather", "GatherBlockQuantized") and use.place == 1:
        # A quantised table may be reshaped first, and has a row of scales for each of its own.
        dims = _dims(flow, node.input[0]) or _dims(flow, "".join(node.input[2:3]))
        axis = attribute(node, "axis" if node.op_type == "Gather" else "gather_axis", 0)
        return dims[axis] if -len(dims) <= axis < len(dims) else None
    return None


def _dims(flow: Flow, name: str) -> list[int]:
    """Return the dims of a stored tensor, perhaps cast, dequantised or transposed; or else `[]`."""
    if name in flow.weights:
        return list(flow.weights[name].proto.dims)
    node = flow.nodes[flow.producer[name]] if name in flow.producer else NodeProto()
    if (tensor := dense_constant(node)) is not None:
        return list(tensor.dims)
    if name in flow.constants and node.op_type in ("Cast", "DequantizeLinear", "Transpose"):
        return _dims(flow, node.input[0])[:: -1 if node.op_type == "Transpose" else 1]
    return []


class Readers:
    """The evidence on one input: the places that its values reach and, failing those, its name."""

    def __init__(self, flow: Flow, port: Port, in_a_decoder: bool) -> None:
        self._flow, self._port, self._in_a_decoder = flow, port, in_a_decoder
        element = element_of(port.type) or ""
        self.is_bool, self.is_integer = element == "bool", "int" in element
        self.is_float = "float" in element or element == "double"
        self._named = names.suggested_kind(port.name)

    @cached_property
    def limit(self) -> int | None:
        """The rows of the smallest table that an integer input indexes, if it indexes one."""
        return table_rows(self._flow, self._port.name) if self.is_integer else None

    @cached_property
    def is_named_a_mask(self) -> bool:
        """Whether the input is named as a mask, and its uses do not contradict that.

        Ids, embeddings and rotated positions are not masks, whatever they are called.
        """
        if self._named != MASK or self.limit:
            return False
        if not self._in_a_decoder:
            return True
        uses = uses_of(self._flow, self._port.name, REARRANGE - {"Where"} | {"Add"})
        is_projected = any(_PROJECT.search(use.node.op_type) and not use.place for use in uses)
        return (self._port.shape is None or len(self._port.shape) > 1) and not (
            is_projected or self.are_positions
        )

    @cached_property
    def as_a_mask(self) -> Use | None:
        """The use that shows the input to be a mask, if there is one.

        A model may also make a mask from ids or positions, so an input that indexes a table or is
        soon compared does not count.
        """
        if self.limit or len(self._port.shape or ()) < 2:
            return None
        return next(
            (
                use
                for kind, use in self._slots
                if kind in (MASK, BIAS, LAST_INDEX) and COMPARE.isdisjoint(use.path[:3])
            ),
            None,
        )

    @property
    def is_additive(self) -> bool:
        """Whether the input, as a mask, is added to the scores.

        It is if it reaches them as it is or, where no use shows that, if it has the rank of scores.
        """
        if not self.is_float:
            return False
        if use := self.as_a_mask:
            is_bias = expected_in(use.node.domain, use.node.op_type, use.place) == BIAS
            return is_bias and not {"Log", "Mul", "Sub", "Equal"}.intersection(use.path)
        return self._in_a_decoder and len(self._port.shape or ()) > 2

    @property
    def are_positions(self) -> bool:
        """Whether the input holds the tokens' positions, by its name or by its uses."""
        if not self.is_integer:
            return False
        rotated = any(kind == POSITIONS for kind, _ in self._slots)
        compared = any(kind == BIAS and COMPARE & {*use.path} for kind, use in self._slots)
        return self._named == POSITIONS or ((rotated or compared) and not self.limit)

    def count(self, presents: Collection[str]) -> str | None:
        """Return the kind of count that the input is, or None.

        The input must have at most one number for each row. `presents` are the outputs that feed
        inputs at the next step.
        """
        if self.is_bool:
            chosen = (name for use in self._uses if not use.place for name in use.node.output)
            picks_a_branch = any(name in presents for name in chosen)
            is_one = presents and (picks_a_branch or self._named == HAS_PAST)
            return HAS_PAST if is_one else None
        if not self.is_integer:
            return None
        for kind, use in self._slots:
            if kind in (LAST_INDEX, TOTAL_COUNT, POSITIONS) and "Add" in use.path:
                return PAST_COUNT
            if kind == LAST_INDEX and "Sub" in use.path:
                return TOTAL_COUNT
            if kind in COUNTS:
                return kind
        if self._named in COUNTS and self._named != HAS_PAST:
            return self._named
        if self._named == POSITIONS and self._in_a_decoder and not self.limit:
            return PAST_COUNT  # the place at which a step writes
        direct = [use for use in self._uses if REARRANGE.issuperset(use.path)]
        if not self._in_a_decoder or self.limit:
            return None
        if any(use.node.op_type in COMPARE for use in direct):
            return NEW_COUNT
        offsets = (use.node.op_type == "Add" or use.node.op_type == "Slice" for use in direct)
        return PAST_COUNT if any(offsets) else None

    @cached_property
    def _uses(self) -> list[Use]:
        if self._port.is_a_weight or not (self._in_a_decoder or self.is_integer):
            return []
        through = COMPUTE_MASKS if self._in_a_decoder else REARRANGE
        return list(uses_of(self._flow, self._port.name, through))

    @cached_property
    def _slots(self) -> list[tuple[str, Use]]:
        """The uses whose place implies a kind of input, each after that kind."""
        return [
            (kind, use)
            for use in self._uses
            if (kind := expected_in(use.node.domain, use.node.op_type, use.place))
            if self._in_a_decoder or use.node.op_type not in _SAY_LITTLE
        ]
